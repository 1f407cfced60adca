//! QEMU's command line. Files reach it as descriptors, so it needs no directory and leaves nothing.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use rustix::io::FdFlags;
use rustix::process::{Signal, getpid, getppid, set_parent_process_death_signal};
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities};

use crate::layout::{VIRTIO_BASE, VIRTIO_LEN, boot_ranges};
use crate::virtio::{Kind, Spec};
use crate::{Config, Error, cmdline};

/// MiB of translated code. The default is 1 GiB; this holds a compiler's working set.
const CODE_CACHE: u32 = 128;

pub struct Descriptors<'a> {
    pub kernel: BorrowedFd<'a>,
    pub initrd: BorrowedFd<'a>,
    pub ram: BorrowedFd<'a>,
    pub console: BorrowedFd<'a>,
    /// Each device with QEMU's end of its vhost-user socket.
    pub devices: Vec<(&'a Spec, Socket)>,
}

pub enum Socket {
    Inherited(UnixStream),
    Abstract(String),
}

/// The descriptors must stay open until the command has been spawned.
pub fn build(qemu: &Path, config: &Config, fds: &Descriptors<'_>) -> Result<Command, Error> {
    let path = |fd: BorrowedFd<'_>| format!("/proc/self/fd/{}", fd.as_raw_fd());
    let socket = |id: &str, fd: BorrowedFd<'_>| format!("socket,id={id},fd={}", fd.as_raw_fd());
    let size = format!("{}M", config.max_memory >> 20);

    let mut command = Command::new(qemu);
    command.args(["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none"]);
    let mut option = |name: &str, value: &str| _ = command.args([name, value]);
    option("-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny");
    option("-accel", &format!("tcg,tb-size={CODE_CACHE}"));
    // Told that `rep movsb` is fast, the guest would copy a byte at a time.
    option("-cpu", "max,erms=off,fsrm=off");
    option("-smp", &format!("{0},sockets=1,cores={0}", config.vcpus));
    option(
        "-machine",
        "microvm,acpi=off,pit=on,pic=on,rtc=on,x-option-roms=off,auto-kernel-cmdline=off,\
         memory-backend=ram,dump-guest-core=off,mem-merge=off",
    );
    option("-m", &size);
    option(
        "-object",
        &format!("memory-backend-file,id=ram,size={size},share=on,mem-path={}", path(fds.ram)),
    );
    option("-kernel", &path(fds.kernel));
    option("-initrd", &path(fds.initrd));
    option("-append", &kernel_args(config, fds.devices.len() + 1)?);
    option("-chardev", &socket("console", fds.console));
    option("-serial", "chardev:console");
    option("-global", "virtio-mmio.force-legacy=false");

    let mut inherited = vec![fds.kernel, fds.initrd, fds.ram, fds.console];
    let mut transport = (0..).map(|index| format!("bus=virtio-mmio-bus.{index},queue_reset=off"));
    let mut place = |device: &str| format!("{device},{}", transport.next().unwrap_or_default());
    for (index, (spec, link)) in fds.devices.iter().enumerate() {
        let id = format!("device{index}");
        let chardev = match link {
            Socket::Inherited(stream) => {
                inherited.push(stream.as_fd());
                socket(&id, stream.as_fd())
            }
            Socket::Abstract(name) => format!("socket,id={id},abstract=on,path={name}"),
        };
        option("-chardev", &chardev);
        let device = match &spec.kind {
            Kind::Entropy => format!("vhost-user-rng,chardev={id}"),
            Kind::Vsock => format!("vhost-user-vsock-device,chardev={id},seqpacket=off"),
            Kind::Fs { tag } => format!("vhost-user-fs-device,chardev={id},tag={tag}"),
            Kind::Net => {
                option("-netdev", &format!("vhost-user,id=net,chardev={id},vhostforce=on"));
                "virtio-net-device,netdev=net,ctrl_vq=off,ctrl_rx=off,ctrl_rx_extra=off,\
                 ctrl_vlan=off,ctrl_mac_addr=off,ctrl_guest_offloads=off,guest_announce=off"
                    .to_owned()
            }
            Kind::Balloon => unreachable!("vhost-user has no balloon, so QEMU's own is used"),
        };
        option("-device", &place(&device));
    }
    option("-device", &place("virtio-balloon-device,free-page-reporting=on"));

    confine(&mut command, inherited.iter().map(|fd| fd.as_raw_fd()).collect());
    Ok(command)
}

/// Leaves QEMU nothing of ours but `inherited`, and has it die with the thread that spawns it.
fn confine(command: &mut Command, inherited: Vec<RawFd>) {
    command.env_clear().stdin(Stdio::null()).stdout(Stdio::null());
    let parent = getpid();
    let prepare = move || {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        // A parent outside the child's pid namespace shows as none.
        if getppid().is_some_and(|pid| pid != parent) {
            return Err(io::ErrorKind::NotFound.into());
        }
        // Signals from our terminal are not for QEMU.
        rustix::process::setsid()?;
        crate::stop::confine(crate::Role::Emulator)?;
        // Without the first, running a program would give root all of them back.
        rustix::thread::set_no_new_privs(true)?;
        let none = CapabilitySet::empty();
        set_capabilities(
            None,
            CapabilitySets { effective: none, permitted: none, inheritable: none },
        )?;
        // SAFETY: this only sets a flag. A kernel too old for it leaves the flags as they were.
        unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
        for &fd in &inherited {
            // SAFETY: the caller of `build` keeps these open until the spawn.
            rustix::io::fcntl_setfd(unsafe { BorrowedFd::borrow_raw(fd) }, FdFlags::empty())?;
        }
        Ok(())
    };
    // SAFETY: the closure makes only system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(prepare) };
}

fn kernel_args(config: &Config, devices: usize) -> Result<String, Error> {
    let ram_end = boot_ranges(config.memory).last().map_or(0, |range| range.end);
    let args = [
        // QEMU announces all of RAM, the spare blocks too.
        &format!("mem={}K", ram_end >> 10),
        // The guest's counter is the host's. Timing it against the PIT fails on a busy host.
        &format!("tsc_early_khz={}", tsc_khz()),
        // QEMU does not see our devices write, and would run what it translated from a page's old
        // contents. The guest clearing each page before use makes it forget that.
        "init_on_alloc=1",
    ];
    cmdline::build(config, &args, (0..devices as u64).map(|i| VIRTIO_BASE + i * VIRTIO_LEN))
}

fn tsc_khz() -> u128 {
    // SAFETY: every x86-64 processor has the instruction, and it touches no memory.
    let ticks = || unsafe { std::arch::x86_64::_rdtsc() };
    // Of several readings of both clocks, the one least disturbed.
    let sample = || {
        let readings = [(); 16].map(|()| (ticks(), Instant::now(), ticks()));
        let spread = |(before, _, after): &(u64, Instant, u64)| after.wrapping_sub(*before);
        let best = readings.into_iter().min_by_key(spread).unwrap_or(readings[0]);
        (best.0, best.1)
    };
    let start = sample();
    std::thread::sleep(Duration::from_millis(3));
    let end = sample();
    u128::from(end.0.wrapping_sub(start.0)) * 1_000_000 / (end.1 - start.1).as_nanos()
}
