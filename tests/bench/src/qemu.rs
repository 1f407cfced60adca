//! The VM peer: QEMU's microvm on KVM, with pvisor's kernel and its root on virtiofsd.
//!
//! It has no ACPI, option ROMs, initramfs, agent or container: the workload is the kernel's init.
//! A kernel option that speeds up pvisor's boot belongs here too.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::process::Command;

use anyhow::Result;
use tempfile::TempDir;

use crate::host::Host;
use crate::network::{Namespace, TAP};
use crate::process::Process;

pub const PROGRAM: &str = "qemu-system-x86_64";
const VIRTIOFSD: &str = "/usr/lib/qemu/virtiofsd";
const MACHINE: &str =
    "microvm,acpi=off,x-option-roms=off,pit=off,pic=off,rtc=on,memory-backend=ram";
const KERNEL_OPTIONS: &str = "console=ttyS0 loglevel=0 panic=-1 reboot=t tsc=reliable \
    no_timer_check noreplace-smp swiotlb=noforce rcupdate.rcu_expedited=1 \
    root=root rootfstype=virtiofs rw";

/// A virtio-net device on the tap of a namespace.
pub struct Nic<'a> {
    pub namespace: &'a Namespace,
    /// Whether the host's kernel moves the packets instead of QEMU.
    pub vhost: bool,
}

/// A running guest, which ends on drop.
pub struct Guest {
    /// QEMU, whose stdout is the guest's console.
    pub console: Process,
    _file_server: Process,
    _directory: TempDir,
}

impl Guest {
    /// `init` is a program and its arguments, which the kernel splits at spaces.
    pub fn start(host: &Host, init: &str, nic: Option<Nic>) -> Result<Self> {
        let directory = host.scratch_directory()?;
        let socket = directory.path().join("fs");
        // Given a socket that already listens, both programs can start at once.
        let listener = OwnedFd::from(UnixListener::bind(&socket)?);
        let mut virtiofsd = Command::new(VIRTIOFSD);
        virtiofsd
            .args(["--fd=0", "--rlimit-nofile=0", "-o", "cache=always,sandbox=chroot", "-o"])
            .arg(format!("source={}", host.rootfs.display()));
        let file_server = Process::spawn_with_stdin(&mut virtiofsd, listener.into())?;

        let memory = format!("{}M", host.memory_mib);
        let mut qemu = match &nic {
            Some(nic) => nic.namespace.command(PROGRAM),
            None => Command::new(PROGRAM),
        };
        qemu.args(["-accel", "kvm", "-cpu", "host", "-M", MACHINE, "-m", &memory])
            .args(["-smp", &host.vcpus.to_string()])
            .args(["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none"])
            .args(["-serial", "stdio", "-global", "virtio-mmio.force-legacy=false"])
            .args(["-object", &format!("memory-backend-memfd,id=ram,size={memory},share=on")])
            .args(["-chardev", &format!("socket,id=fs,path={}", socket.display())])
            .args(["-device", "vhost-user-fs-device,chardev=fs,tag=root"])
            .args(["-append", &format!("{KERNEL_OPTIONS} init={init}")])
            .arg("-kernel")
            .arg(&host.kernel);
        if let Some(Nic { vhost, .. }) = nic {
            let vhost = if vhost { "on" } else { "off" };
            let tap = format!("tap,id=net,ifname={TAP},script=no,downscript=no,vhost={vhost}");
            qemu.args(["-netdev", &tap, "-device", "virtio-net-device,netdev=net"]);
        }
        let console = Process::spawn(&mut qemu)?;
        Ok(Self { console, _file_server: file_server, _directory: directory })
    }
}
