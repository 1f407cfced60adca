use std::io::{BufRead, BufReader, Read, Write};
use std::path::Path;
use std::process::{Command, Stdio};

use pvisor_vmm::{Config, Engine, Error, Stop, Vm, spare_memory_blocks};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, Signal, kill_process, pidfd_open};

use crate::guest::*;

fn refusal(config: Config) -> String {
    Vm::start(config, |_, _| false).err().expect("the VM started").to_string()
}

#[test]
fn a_healthy_guest_prints_nothing_and_has_entropy_and_the_time() {
    let guest = Guest::boot(config());

    let random = read_all(guest.start_sh("head -c 1024 /dev/hwrng"));
    let blocks: std::collections::HashSet<_> = random.chunks(16).collect();
    assert_eq!(blocks.len(), 64);
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
    assert!(guest.sh("date +%s").trim().parse::<u64>().unwrap().abs_diff(now) < PATIENCE.as_secs());
    assert_eq!(guest.vm.console_tail(), "");

    let _rebooter = guest.start("reboot");
    assert_eq!(guest.vm.wait(), Stop::Reset);
}

#[test]
fn a_panic_is_reported_with_the_last_messages() {
    let guest = Guest::boot(config());

    let _killer = guest.start_sh("kill 1");

    let reason = "Attempted to kill init! exitcode=0x00000f00";
    assert_eq!(guest.vm.wait(), Stop::Panic(reason.into()));
    assert!(guest.vm.console_tail().contains("init says goodbye \\x1b[2J\n"));
}

#[test]
fn vcpus_are_cores_of_one_package() {
    let guest = Guest::boot(Config { vcpus: 3, ..config() });

    let lists = "cd /sys/devices/system/cpu; cat online cpu*/topology/package_cpus_list \
                 cpu*/topology/core_cpus_list";
    assert_eq!(guest.sh(lists), "0-2\n0-2\n0-2\n0-2\n0\n1\n2\n");
    // Interrupts follow their affinity.
    guest.sh("for irq in /proc/irq/[5-9]; do echo 4 >$irq/smp_affinity; done");
    assert_eq!(guest.run("echo", b"moved"), b"moved");
    assert_eq!(guest.vm.console_tail(), "");
}

#[test]
fn spare_memory_is_hidden_until_added_and_then_usable_above_4_gib() {
    let (memory, max_memory) = (130 * MIB, 4096 * MIB);
    let guest = Guest::boot(Config { memory, max_memory, ..config() });
    let total = || guest.sh("awk '/MemTotal/ {print $2}' /proc/meminfo").trim().parse::<u64>();
    let before = total().unwrap() << 10;
    assert!(before < memory);

    let blocks = spare_memory_blocks(memory, max_memory);
    let (first, last) = (blocks[0], blocks[blocks.len() - 1]);
    assert!(last > 4 << 30);
    let probe =
        format!("for at in {first} {last}; do echo $at >/sys/devices/system/memory/probe; done");
    assert_eq!(guest.sh(&probe), "");

    assert_eq!(total().unwrap() << 10, before + 256 * MIB);
    // The highest zone is used first, so these pass through buffers above 4 GiB.
    let input = random_bytes(1, MIB);
    assert!(guest.run("echo", &input) == input);
}

#[test]
fn memory_freed_in_small_pieces_goes_back_to_the_host() {
    let guest = Guest::boot(config());
    let mut hog = guest.start("fragment 64");
    hog.read_exact(&mut [0]).unwrap();
    let resident = || guest.vm.resident_memory().unwrap();
    let full = resident();
    assert!(full > 64 * MIB);

    hog.write_all(b"-").unwrap();

    eventually("most of it is back", || resident() < full - 48 * MIB);
}

#[test]
fn a_bad_shape_is_refused_by_name() {
    assert_eq!(
        refusal(Config { vcpus: 65, ..config() }),
        "cannot start a VM with 65 vCPUs; ask for 1 to 64"
    );
    assert!(refusal(Config { memory: 101 * MIB, ..config() }).contains("a multiple of 2 MiB"));
    assert!(refusal(Config { max_memory: 130 * MIB, ..config() }).contains("multiple of 128 MiB"));
    let kernel_args = "x".repeat(2048);
    assert!(refusal(Config { kernel_args, ..config() }).contains("the kernel arguments"));
}

#[test]
fn a_bad_kernel_is_refused_with_the_reason() {
    let dir = tempfile::tempdir().unwrap();
    let kernel = dir.path().join("vmlinux");
    let refusal = || refusal(Config { kernel: kernel.clone(), ..config() });
    assert!(refusal().contains("No such file"));

    let start = &std::fs::read(config().kernel).unwrap()[..4096];
    for (bytes, reason) in [
        (&[7; 100][..], "not an x86-64 ELF"),
        (start, "cut short"),
        (config().init, "no PVH entry"),
    ] {
        std::fs::write(&kernel, bytes).unwrap();
        assert!(refusal().contains(reason), "{}", refusal());
    }
}

#[test]
fn qemu_is_reported_when_missing_or_killed_and_ends_with_the_vm() {
    let missing = Engine::Emulated { qemu: "/nonexistent".into() };
    assert!(refusal(Config { engine: missing, ..config() }).ends_with("install qemu-system-x86"));

    let start = || Vm::start(Config { engine: emulated(), ..config() }, |_, _| false).unwrap();
    let vm = start();
    let saved = vm.barrier(PATIENCE).unwrap().save(&mut std::io::sink());
    assert!(matches!(saved, Err(Error::SnapshotUnsupported)));
    kill_process(Pid::from_raw(vm.helper_pid().unwrap() as i32).unwrap(), Signal::KILL).unwrap();
    assert_eq!(vm.wait(), Stop::Engine("QEMU ended with signal: 9 (SIGKILL)".into()));

    let pid = start().helper_pid().unwrap();
    assert!(!Path::new(&format!("/proc/{pid}")).exists());
}

#[test]
fn qemu_dies_with_a_process_that_is_killed() {
    const ROLE: &str = "PVISOR_TEST_OWNS_QEMU";
    if std::env::var_os(ROLE).is_some() {
        let vm = Vm::start(Config { engine: emulated(), ..config() }, |_, _| true).unwrap();
        println!("\nqemu {}", vm.helper_pid().unwrap());
        read_all(std::io::stdin());
        return;
    }
    let mut owner = Command::new(std::env::current_exe().unwrap())
        .args(["--nocapture", "qemu_dies_with_a_process_that_is_killed"])
        .env(ROLE, "yes")
        .env("PVISOR_KERNEL", config().kernel)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(owner.stdout.as_mut().unwrap()).lines();
    let pid = lines.find_map(|line| line.unwrap().strip_prefix("qemu ")?.parse().ok()).unwrap();
    let qemu = pidfd_open(Pid::from_raw(pid).unwrap(), PidfdFlags::empty()).unwrap();

    owner.kill().unwrap();
    owner.wait().unwrap();

    let ended = poll(&mut [PollFd::new(&qemu, PollFlags::IN)], Some(&PATIENCE.try_into().unwrap()));
    assert_eq!(ended, Ok(1));
}
