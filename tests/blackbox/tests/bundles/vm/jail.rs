//! The jail, as the host's `/proc` shows it of a running monitor.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use pvisor_blackbox::{Bundle, on_kvm};

fn field(task: &Path, name: &str) -> String {
    let status = fs::read_to_string(task.join("status")).unwrap();
    status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(":\t")).unwrap().into()
}

fn entries(dir: PathBuf) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path())
}

#[test]
fn the_monitor_has_only_what_it_needs() {
    let bundle = Bundle::idle().with_volume(&["bind"]).started();
    bundle.exec("touch /v/a /b").ok();
    let monitor = PathBuf::from(format!("/proc/{}", super::inspect(&bundle)["monitor_pid"]));

    for kind in ["ipc", "mnt", "net", "pid", "uts"] {
        let of = |process: &Path| process.join("ns").join(kind).read_link().unwrap();
        assert_ne!(of(&monitor), of(Path::new("/proc/self")), "{kind}");
    }
    assert!(field(&monitor, "NSpid").ends_with("\t1"));

    // CHOWN, DAC_OVERRIDE, FOWNER, FSETID, SETGID, SETUID, MKNOD and SETFCAP; then NET_BIND_SERVICE,
    // NET_ADMIN and SYS_ADMIN; then SYS_PTRACE.
    let (files, networks, ptrace) = (0x8800_00db, 0x20_1400, 0x8_0000);
    let ptrace = if on_kvm() && !Path::new("/dev/userfaultfd").exists() { ptrace } else { 0 };
    let (mut kinds, mut helpers) = (BTreeSet::new(), Vec::new());
    for task in entries(monitor.join("task")) {
        let name = field(&task, "Name");
        let (kind, most) = match name.split(['-', '0', '1']).next().unwrap() {
            "vcpu" => ("vcpu", 0),
            "fs" | "vsock" | "net" | "entropy" | "balloon" | "qemu" => ("device", files),
            _ => ("control", files | networks | ptrace),
        };
        let held = u64::from_str_radix(&field(&task, "CapPrm"), 16).unwrap();
        assert_eq!(held & !most, 0, "{name} has the capabilities {held:#x}");
        assert_eq!(["NoNewPrivs", "Seccomp"].map(|it| field(&task, it)), ["1", "2"], "{name}");
        kinds.insert(kind);
        helpers.extend(
            (name == "qemu").then(|| bundle.sh(&format!("pgrep -P {}", field(&monitor, "Pid")))),
        );
    }
    assert_eq!((kinds.len(), helpers.len()), if on_kvm() { (3, 0) } else { (2, 1) });
    for qemu in helpers.iter().map(|pid| Path::new("/proc").join(pid.ok())) {
        let wanted = ["0000000000000000", "1", "2"];
        assert_eq!(["CapPrm", "NoNewPrivs", "Seccomp"].map(|it| field(&qemu, it)), wanted);
        assert!(!qemu.join("root/etc/passwd").exists());
    }

    let look = format!(
        "cd {monitor:?}; awk '$6 ~ /^rw/ {{ print $5 }}' mountinfo | sort
        for path in etc/passwd proc/sys/kernel proc/1 proc/processes/1 proc/self/{{exe,map_files,mem}} $OLDPWD run; do
            ! test -e root/$path || echo $path; done
        awk '/core file/ {{ print $6 }} /open files/ {{ print $5 <= 65536 }}' limits
        tr -d '\\0' <environ
        for fd in 0 1 2; do grep \"^$(sed -n 's/^mnt_id:.//p' fdinfo/$fd) \" mountinfo | cut -d' ' -f5; done"
    );
    bundle.sh(&look).prints("/proc/sys/net\n0\n1\n/dev/null\n/dev/null\n/dev/null");

    // Each directory that it holds ends at its own top, and opens no device.
    bundle.sh("mknod volume/zero c 1 5; mknod rootfs/zero c 1 5").ok();
    let mut exports = 0;
    for held in entries(monitor.join("fd")).filter(|fd| fd.is_dir()) {
        let up = held.join("../../../../../../../..");
        assert!(
            !up.join(bundle.path("config.json").strip_prefix("/").unwrap()).exists(),
            "{held:?}"
        );
        if held.join("zero").exists() {
            assert!(fs::File::open(held.join("zero")).is_err(), "{held:?}");
            exports += 1;
        }
    }
    assert!(exports >= 2, "it holds {exports} exports");
}

#[test]
fn a_guest_that_resets_a_device_does_not_run_into_the_filter_of_its_vcpu() {
    let unbind =
        "mount -o remount,rw /sys; cd /sys/bus/virtio/drivers/vmw_vsock*; ls | grep virtio >unbind";
    let bundle = Bundle::running(unbind).with_capabilities(&["CAP_SYS_ADMIN"]);
    bundle.run().fails(255, &["the connection to the guest broke"]);
    bundle.assert_nothing_left_behind();
}
