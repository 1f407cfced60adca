//! The kernel's command line, each argument with its reason. The engines add their own.

use crate::layout::{FIRST_IRQ, VIRTIO_LEN};
use crate::{Config, Error};

/// `COMMAND_LINE_SIZE` on x86, less the terminator.
const MAX_LEN: usize = 2047;

const COMMON: &[&str] = &[
    // Each byte printed costs two exits, so only errors are. This must come before the console.
    "quiet",
    // Messages leave by the early console alone, which needs no driver and no interrupt.
    "earlyprintk=ttyS0,keep",
    "8250.nr_uarts=0",
    // Init's own output goes to /dev/kmsg without a level. Count it as errors, and drop none.
    "sysctl.kernel.printk=\"4 3\"",
    "printk.devkmsg=on",
    // A triple fault is the one way out that needs no device. An oops leaves a kernel that may
    // hang, so it ends the guest too.
    "reboot=t",
    "panic=-1",
    "oops=panic",
    // No device needs bounce buffers, which take 64 MiB once RAM passes 4 GiB.
    "swiotlb=noforce",
    // The cross-check of the vCPUs' counters spins at boot, and the watchdog ticks for ever.
    "tsc=reliable",
    // With one vCPU, Linux would patch out thousands of lock prefixes, each with a TLB flush.
    "noreplace-smp",
    // An ordinary grace period takes tens of milliseconds. Boot, mounts and cgroups wait for many.
    "rcupdate.rcu_expedited=1",
    // The check of the timer interrupt fails when the host is busy.
    "no_timer_check",
    // Proactive compaction wakes an idle guest twice a second.
    "sysctl.vm.compaction_proactiveness=0",
    // Report free runs from 32 KiB. The default of 2 MiB returns little from a fragmented guest.
    "page_reporting.page_reporting_order=3",
];

/// `devices` are the addresses of the virtio-mmio transports, in the order of their interrupts.
pub fn build(
    config: &Config,
    engine: &[&str],
    devices: impl Iterator<Item = u64>,
) -> Result<String, Error> {
    let mut line = [COMMON, engine].concat().join(" ");
    for (base, irq) in devices.zip(FIRST_IRQ..) {
        line += &format!(" virtio_mmio.device={VIRTIO_LEN}@{base:#x}:{irq}");
    }
    let (extra, room) = (&config.kernel_args, MAX_LEN - line.len() - 1);
    if extra.len() > room || extra.contains('\0') {
        return Err(Error::Config {
            what: format!("the kernel arguments {extra:?}"),
            rule: format!("give at most {room} bytes, none of them NUL"),
        });
    }
    Ok(format!("{line} {extra}"))
}
