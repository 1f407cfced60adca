//! The VM peer: QEMU's microvm with pvisor's kernel, and its root on virtiofsd or on a disk.
//!
//! It has no ACPI, option ROMs, initramfs, agent or container: the workload is the kernel's init.
//! A kernel option that speeds up pvisor's boot belongs here too. It runs on KVM or, where pvisor
//! emulates, with the options of pvisor's emulated engine.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::process::{Resource, getrlimit};
use tempfile::TempDir;

use crate::host::Host;
use crate::network::{Namespace, TAP};
use crate::process::Process;

pub const PROGRAM: &str = "qemu-system-x86_64";
pub const VOLUME_TAG: &str = "volume";
const VIRTIOFSD: &str = "/usr/lib/qemu/virtiofsd";
/// Its fastest: the guest caches everything for a day and keeps locks to itself, there are no
/// extended attributes to ask for, and no request is handed to another thread.
const VIRTIOFSD_OPTIONS: [&str; 3] = [
    "--thread-pool-size=0",
    "-o",
    "cache=always,writeback,readdirplus,no_xattr,no_flock,no_posix_lock,sandbox=chroot",
];
const MACHINE: &str = "microvm,acpi=off,x-option-roms=off,rtc=on,memory-backend=ram";
const ON_KVM: [&str; 6] = ["-accel", "kvm", "-cpu", "host", "-M", "pit=off,pic=off"];
const EMULATED: [&str; 6] = [
    "-accel",
    "tcg,tb-size=128",
    "-cpu",
    "max,erms=off,fsrm=off",
    "-M",
    "pit=on,pic=on,dump-guest-core=off,mem-merge=off",
];
const KERNEL_OPTIONS: &str = "console=ttyS0 loglevel=0 panic=-1 reboot=t tsc=reliable \
    no_timer_check noreplace-smp swiotlb=noforce rcupdate.rcu_expedited=1 rw";

/// A virtio-net device on the tap of a namespace.
pub struct Nic<'a> {
    pub namespace: &'a Namespace,
    /// Whether the host's kernel moves the packets instead of QEMU.
    pub vhost: bool,
}

pub enum Root<'a> {
    /// A directory, on virtiofsd.
    Shared(&'a Path),
    /// An ext4 image, on virtio-blk. Writes go to a temporary file, which is never flushed.
    Disk(&'a Path),
}

pub struct Machine<'a> {
    pub root: Root<'a>,
    /// A directory that virtiofsd serves as `VOLUME_TAG`.
    pub volume: Option<&'a Path>,
    pub memory_mib: u64,
    /// The console's input.
    pub stdin: Stdio,
    pub nic: Option<Nic<'a>>,
}

/// A running guest, which ends on drop.
pub struct Guest {
    /// QEMU, whose stdout is the guest's console.
    pub console: Process,
    _file_servers: Vec<Process>,
    _directory: TempDir,
}

impl Guest {
    /// Boots the busybox root file system.
    pub fn start(host: &Host, init: &str, nic: Option<Nic>) -> Result<Self> {
        let (root, memory_mib) = (Root::Shared(&host.rootfs), host.memory_mib);
        Self::boot(
            host,
            init,
            Machine { root, volume: None, memory_mib, stdin: Stdio::null(), nic },
        )
    }

    /// `init` is a program and its arguments, which the kernel splits at spaces.
    pub fn boot(host: &Host, init: &str, machine: Machine) -> Result<Self> {
        let directory = host.scratch_directory()?;
        let memory = format!("{}M", machine.memory_mib);
        let mut qemu = match &machine.nic {
            Some(nic) => nic.namespace.command(PROGRAM),
            None => Command::new(PROGRAM),
        };
        qemu.args(["-M", MACHINE, "-m", &memory])
            .args(if host.emulator.is_some() { EMULATED } else { ON_KVM })
            .args(["-smp", &format!("{0},sockets=1,cores={0}", host.vcpus)])
            .args(["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none"])
            .args(["-serial", "stdio", "-global", "virtio-mmio.force-legacy=false"])
            .args(["-object", &format!("memory-backend-memfd,id=ram,size={memory},share=on")])
            .arg("-kernel")
            .arg(&host.kernel);

        let mut file_servers = Vec::new();
        let root = match machine.root {
            Root::Shared(source) => {
                file_servers.push(share(&mut qemu, directory.path(), "root", source)?);
                "root=root rootfstype=virtiofs"
            }
            Root::Disk(image) => {
                let drive = "if=none,id=root,format=raw,cache=writeback,snapshot=on";
                qemu.env("TMPDIR", directory.path())
                    .args(["-drive", &format!("{drive},file={}", image.display())])
                    .args(["-device", "virtio-blk-device,drive=root"]);
                "root=/dev/vda rootfstype=ext4"
            }
        };
        if let Some(source) = machine.volume {
            file_servers.push(share(&mut qemu, directory.path(), VOLUME_TAG, source)?);
        }
        if let Some(Nic { vhost, .. }) = machine.nic {
            let vhost = if vhost { "on" } else { "off" };
            let tap = format!("tap,id=net,ifname={TAP},script=no,downscript=no,vhost={vhost}");
            qemu.args(["-netdev", &tap, "-device", "virtio-net-device,netdev=net"]);
        }
        let engine = host.emulator.as_ref().map_or("", |emulator| &emulator.kernel_options);
        qemu.args(["-append", &format!("{KERNEL_OPTIONS} {engine} {root} init={init}")]);
        let console = Process::spawn_with_stdin(&mut qemu, machine.stdin)?;
        Ok(Self { console, _file_servers: file_servers, _directory: directory })
    }
}

/// Starts virtiofsd on `source`, and adds its device to `qemu`.
fn share(qemu: &mut Command, directory: &Path, tag: &str, source: &Path) -> Result<Process> {
    let socket = directory.join(tag);
    // Given a socket that already listens, both programs can start at once.
    let listener = OwnedFd::from(UnixListener::bind(&socket)?);
    qemu.args(["-chardev", &format!("socket,id={tag},path={}", socket.display())])
        .args(["-device", &format!("vhost-user-fs-device,chardev={tag},tag={tag}")]);
    // It holds a descriptor for each file that the guest remembers.
    let descriptors = getrlimit(Resource::Nofile).maximum.unwrap_or(0);
    let mut virtiofsd = Command::new(VIRTIOFSD);
    virtiofsd
        .args(["--fd=0", &format!("--rlimit-nofile={descriptors}")])
        .args(VIRTIOFSD_OPTIONS)
        .args(["-o", &format!("source={}", source.display())]);
    Process::spawn_with_stdin(&mut virtiofsd, listener.into())
}

/// What a guest needs when QEMU emulates its CPU. pvisor's emulated engine gives the reasons.
pub struct Emulator {
    kernel_options: String,
}

impl Emulator {
    pub fn calibrate() -> Self {
        // SAFETY: every x86-64 processor has the instruction, and it touches no memory.
        let sample = || (Instant::now(), unsafe { std::arch::x86_64::_rdtsc() });
        let (started, first) = sample();
        std::thread::sleep(Duration::from_millis(200));
        let (ended, last) = sample();
        let khz = u128::from(last.wrapping_sub(first)) * 1_000_000 / (ended - started).as_nanos();
        Self { kernel_options: format!("tsc_early_khz={khz} init_on_alloc=1") }
    }
}
