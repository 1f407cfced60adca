//! What only the kvm engine does.

use std::hash::{DefaultHasher, Hasher};
use std::io::{Read, Write};
use std::sync::{Mutex, mpsc};
use std::time::Duration;

use pvisor_vmm::{Barrier, Config, Engine, Error, Stop, Vm};

use crate::guest::*;

fn kvm(vcpus: u32) -> Config {
    Config { engine: Engine::Kvm, vcpus, ..config() }
}

fn checksum(barrier: &Barrier<'_>) -> u64 {
    let (mut hasher, mut bytes) = (DefaultHasher::new(), vec![0u8; MIB as usize]);
    for addr in (0..config().max_memory).step_by(bytes.len()) {
        barrier.ram().slice(addr, MIB).unwrap().copy_to(&mut bytes);
        hasher.write(&bytes);
    }
    hasher.finish()
}

#[test]
#[ignore = "needs KVM"]
fn no_byte_of_memory_changes_under_the_barrier() {
    let guest = Guest::boot(kvm(2));
    let _spinner = guest.start_sh("while :; do i=$((i + 1)); done");
    let mut echo = guest.start("echo");
    echo.write_all(b"a").unwrap();
    echo.read_exact(&mut [0]).unwrap();

    let barrier = guest.vm.barrier(PATIENCE).unwrap();
    let before = checksum(&barrier);
    echo.write_all(b"b").unwrap();
    let late = guest.start("echo");
    std::thread::sleep(Duration::from_millis(200));
    assert_eq!(checksum(&barrier), before);

    drop(barrier);
    assert_eq!(exchange(&echo, b"c"), b"bc");
    assert_eq!(exchange(&late, b"d"), b"d");
}

#[test]
#[ignore = "needs KVM"]
fn racing_barriers_strand_no_vcpu_and_lose_no_byte() {
    let guest = Guest::boot(kvm(2));
    let input = random_bytes(1, 2 * MIB);

    std::thread::scope(|scope| {
        for seed in 0..2 {
            let (vm, mut rng) = (&guest.vm, fastrand::Rng::with_seed(seed));
            scope.spawn(move || {
                for _ in 0..100 {
                    // One that is given up at once leaves its wake-ups for the next to trip over.
                    drop(vm.barrier(Duration::ZERO));
                    drop(vm.barrier(PATIENCE).unwrap());
                    std::thread::sleep(Duration::from_micros(rng.u64(..3000)));
                }
            });
        }
        assert!(guest.run("echo", &input) == input);
    });
}

#[test]
#[ignore = "needs KVM"]
fn a_stuck_device_makes_the_barrier_give_up_and_the_guest_runs_on() {
    let ((entered, stuck), (release, released)) = (mpsc::channel(), mpsc::channel::<()>());
    let released = Mutex::new(released);
    let block = move |_, _| entered.send(()).is_ok() && released.lock().unwrap().recv().is_ok();
    let vm = Vm::start(kvm(1), block).unwrap();
    let release = release;
    stuck.recv_timeout(PATIENCE).unwrap();

    let error = vm.barrier(Duration::from_secs(3)).err().unwrap();
    assert!(matches!(error, Error::BarrierDeadline { waiting_for: "the devices", .. }), "{error}");

    // Only a running guest can give up on its connection, and die of that.
    drop(release);
    assert!(matches!(vm.wait(), Stop::Panic(_)));
    assert!(matches!(vm.barrier(PATIENCE), Err(Error::Stopped(_))));
}

#[test]
#[ignore = "needs KVM"]
fn kicks_and_interrupts_never_exit_to_user_space() {
    let guest = Guest::boot(kvm(1));
    let before = guest.vm.counters();

    assert_eq!(guest.run("echo", &[0; MIB as usize]).len() as u64, MIB);

    let after = guest.vm.counters();
    assert!(after.devices["vsock"].interrupts > before.devices["vsock"].interrupts);
    assert!(after.exits["total"] > before.exits["total"]);
    for kind in ["user_io", "user_mmio"] {
        assert_eq!(after.exits[kind], before.exits[kind], "{kind}");
    }
}
