//! `--isolation process`: the command runs on the host's kernel, in namespaces of its own.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use pvisor_protocol::{Channel, WindowSize, describe, fork_below_init};
use pvisor_workspace::record::Confinement;
use rustix::fs::{CWD, Mode};
use rustix::mount::{MountFlags, mount, mount_bind};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, OptionalActions};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space};

use super::confine::confine;
use super::user::HOST_NAME;
use super::{CANNOT_EXECUTE, Job, NOT_FOUND};
use crate::container::launch::{launch, report};
use crate::error::Context;
use crate::mounting::{self, Root, attach, change_root, copy_tree};
use crate::process::ProcessId;
use crate::{Error, Result, log, sys};

const DEVICES: [&str; 6] = ["null", "zero", "full", "random", "urandom", "tty"];
/// Root could write these, or read from them what is the host's.
const SEALED: [&str; 5] = ["sys", "sysrq-trigger", "irq", "bus", "fs"];
const MASKED: [&str; 4] = ["keys", "kcore", "timer_list", "kpageflags"];

/// A command that only has to be let go.
pub struct Prepared {
    pub init: ProcessId,
    pub confinement: Confinement,
    /// Master and slave.
    pub terminal: Option<[OwnedFd; 2]>,
    command: Channel,
}

impl Prepared {
    pub fn new(job: &Job<'_>, lifeline: OwnedFd) -> Result<Self> {
        let (ours, theirs) = Channel::pair().cannot("create a socket pair")?;
        let init = launch(
            |_| Ok(()),
            || {
                sys::unshare(UnshareFlags::NEWPID).cannot("create a pid namespace")?;
                let init = sys::fork(|| run(job, lifeline.as_fd(), &theirs));
                Ok(init.cannot("fork")?.as_raw_pid())
            },
        )?;
        drop(theirs);
        let init = ProcessId::of(init).cannot("find the sandbox's init")?;
        let (outcome, fds) =
            ours.recv_with::<Result<_, String>>().cannot("set up the sandbox's process")?;
        let confinement: Confinement =
            outcome.map_err(Error::Reported).inspect_err(|_| init.reap())?;
        if confinement.landlock.is_none() {
            log::warn(
                "this kernel has no Landlock, so only namespaces and seccomp confine the command",
            );
        }
        Ok(Self { init, confinement, terminal: fds.try_into().ok(), command: ours })
    }

    pub fn start(&self) -> Result<()> {
        self.command.send(&()).cannot("start the command")
    }
}

/// Begins as the PID 1, and ends as the command.
fn run(job: &Job<'_>, lifeline: BorrowedFd<'_>, creator: &Channel) -> u8 {
    let set_up = || {
        enter(job)?;
        sys::close_all_but([lifeline.as_raw_fd(), creator.as_fd().as_raw_fd()]);
        rustix::process::setsid().cannot("start a session")?;
        let terminal =
            job.has_terminal.then(take_terminal).transpose().cannot("allocate a terminal")?;
        fork_below_init(lifeline).cannot("fork")?;
        Ok((confine(job.tree, job.user)?, terminal))
    };
    let (confinement, terminal) = match set_up() {
        Ok(done) => done,
        Err(error) => {
            report(creator, Err::<(), _>(error));
            return 1;
        }
    };
    let fds: Vec<_> = terminal.iter().flatten().map(AsFd::as_fd).collect();
    let told = creator.send_with(&Ok::<_, String>(confinement), &fds);
    if told.and_then(|()| creator.recv::<()>()).is_err() {
        return 1;
    }
    rustix::process::umask(Mode::from_raw_mode(job.user.umask));
    let (program, env) = (&job.command[0], job.env.iter().cloned());
    let error = Command::new(program).args(&job.command[1..]).env_clear().envs(env).exec();
    eprintln!("pvisor: error: cannot run {program:?} in the sandbox: {}", describe(&error));
    if error.kind() == ErrorKind::NotFound { NOT_FOUND } else { CANNOT_EXECUTE }
}

fn enter(job: &Job<'_>) -> Result<()> {
    move_into_link_name_space(job.network, Some(LinkNameSpaceType::Network))
        .cannot("enter the sandbox's network")?;
    sys::unshare(UnshareFlags::NEWIPC | UnshareFlags::NEWUTS).cannot("create namespaces")?;
    rustix::system::sethostname(HOST_NAME.as_bytes()).cannot("set the host name")?;
    mounting::go_private()?;
    std::env::set_current_dir(&job.tree.path).cannot("enter the sandbox's root")?;
    mount_devices().cannot("make the sandbox's /dev")?;
    mount_kernel_files().cannot("mount the sandbox's /proc")?;
    change_root().cannot("change to the sandbox's root")?;
    std::env::set_current_dir(job.directory).cannot(format_args!("enter {:?}", job.directory))
}

/// Being read-only keeps a device's mode as it is, and lets data pass.
fn bind_read_only(from: &Path, to: &Path, is_dir: bool) -> io::Result<()> {
    let root = Root { dir: fs::File::open(".")?.into(), owner: (None, None) };
    let tree = copy_tree(CWD, from, true)?;
    sys::set_mount_attributes(tree.as_fd(), true, libc::MOUNT_ATTR_RDONLY, 0)?;
    attach(&tree, &root.make(to, is_dir)?)
}

fn mount_devices() -> io::Result<()> {
    let inert = MountFlags::NOSUID | MountFlags::NODEV;
    mount("tmpfs", "dev", "tmpfs", inert, c"mode=755")?;
    for device in DEVICES.map(|name| Path::new("/dev").join(name)) {
        bind_read_only(&device, &device, false)?;
    }
    ["dev/pts", "dev/shm"].into_iter().try_for_each(fs::create_dir)?;
    mount("devpts", "dev/pts", "devpts", MountFlags::NOSUID, c"ptmxmode=0666,mode=0620")?;
    mount("tmpfs", "dev/shm", "tmpfs", inert, c"mode=1777")?;
    let links = [("ptmx", "pts/ptmx"), ("fd", "/proc/self/fd")].into_iter();
    let mut links = links.chain([("stdin", "fd/0"), ("stdout", "fd/1"), ("stderr", "fd/2")]);
    links.try_for_each(|(name, target)| symlink(target, Path::new("dev").join(name)))
}

fn mount_kernel_files() -> io::Result<()> {
    let inert = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    mount("proc", "proc", "proc", inert, None)?;
    let present = |name: &str| Some(Path::new("proc").join(name)).filter(|path| path.exists());
    SEALED
        .into_iter()
        .filter_map(present)
        .try_for_each(|path| bind_read_only(&path, &path, false))?;
    MASKED.into_iter().filter_map(present).try_for_each(|path| mount_bind("dev/null", path))?;
    // Tools only ask it about the CPUs, and do without.
    if mount("sysfs", "sys", "sysfs", inert | MountFlags::RDONLY, None).is_ok() {
        let _ = mount("tmpfs", "sys/firmware", "tmpfs", inert | MountFlags::RDONLY, None);
    }
    Ok(())
}

/// A terminal of its own, like the user's. With the user's own it could go on reading that.
fn take_terminal() -> io::Result<[OwnedFd; 2]> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = pty::openpt(flags)?;
    pty::unlockpt(&master)?;
    let slave = pty::ioctl_tiocgptpeer(&master, flags)?;
    termios::tcsetattr(&slave, OptionalActions::Now, &termios::tcgetattr(io::stdin())?)?;
    WindowSize::of(io::stdin()).unwrap_or_default().apply(&master)?;
    rustix::process::ioctl_tiocsctty(&slave)?;
    crate::process::detach_stdio(&slave, termios::isatty(io::stderr()))?;
    Ok([master, slave])
}
