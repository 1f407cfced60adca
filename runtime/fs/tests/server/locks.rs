//! Locks against the host and among the guest's processes.

use std::fs::File;

use pvisor_fs::Caching;
use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::io::Errno;
use zerocopy::IntoBytes;

use crate::abi::{FileLock, FlushIn, LK_FLOCK, LockIn, op, stale};
use crate::changes::stales;
use crate::client::{Client, Sent, parse};
use crate::mounted::Mounted;

const GRANTED: Sent = Sent::Answered(Ok(Vec::new()));

/// A file that the guest has open.
struct Locked {
    guest: Client,
    node: u64,
    handle: u64,
}

impl Locked {
    fn new() -> Locked {
        let guest = Client::new(Caching::Shared);
        let (node, handle) = guest.create(guest.root, "f").unwrap();
        Locked { guest, node, handle }
    }

    /// Asks for byte `at` as the process `pid`.
    fn send(&self, opcode: u32, pid: u32, kind: i32, at: u64) -> Sent {
        let lock = FileLock { start: at, end: at, kind: kind as u32, pid };
        let request = LockIn { handle: self.handle, owner: pid.into(), lock, ..Default::default() };
        self.guest.send(opcode, self.node, request.as_bytes())
    }

    fn flock(&self) -> Sent {
        let lock = FileLock { kind: libc::F_WRLCK as u32, ..Default::default() };
        let request = LockIn { handle: self.handle, lock, flags: LK_FLOCK, ..Default::default() };
        self.guest.send(op::SETLKW, self.node, request.as_bytes())
    }

    fn on_host(&self) -> File {
        File::options().read(true).write(true).open(self.guest.host.join("f")).unwrap()
    }
}

#[test]
fn flock_holds_both_ways_and_a_wait_ends_by_signal_or_unlock() {
    let fs = Mounted::new();
    fs.sh("touch l; exec 3<l; flock 3; flock -n $HOST/l true && exit 1; flock -u 3; flock -n $HOST/l true");
    fs.sh("exec 3<$HOST/l; flock -s 3; flock -ns l true; ! flock -n l true");
    assert_eq!(fs.sh("exec 3<$HOST/l; flock 3; timeout 0.2 flock l true 3<&- || echo $?"), "124");
    fs.sh("exec 3<$HOST/l; flock 3; flock l true 3<&- & sleep 0.1; flock -u 3; wait $!");
}

#[test]
fn locks_on_a_private_mount_stay_in_the_guest() {
    let fs = Mounted::with(Caching::Private, 100);
    assert_eq!(
        fs.sh("exec 3>l; flock 3; flock -n $HOST/l true; flock -n l true || echo busy"),
        "busy"
    );
}

#[test]
fn range_locks_hold_against_the_host_until_their_owner_closes() {
    let file = Locked::new();
    let (host, exclusive) = (file.on_host(), FlockOperation::NonBlockingLockExclusive);
    assert_eq!(file.send(op::SETLK, 7, libc::F_WRLCK, 5), GRANTED);
    assert_eq!(file.send(op::SETLK, 8, libc::F_RDLCK, 5), Sent::Answered(Err(Errno::AGAIN)));
    assert_eq!(fcntl_lock(&host, exclusive), Err(Errno::AGAIN));
    let Sent::Answered(Ok(holder)) = file.send(op::GETLK, 8, libc::F_RDLCK, 5) else { panic!() };
    assert_eq!(parse::<FileLock>(&holder), FileLock { start: 5, end: 5, kind: 1, pid: 7 });

    let flush = FlushIn { handle: file.handle, lock_owner: 7, ..Default::default() };
    file.guest.call(op::FLUSH, file.node, flush.as_bytes()).unwrap();
    assert_eq!(fcntl_lock(&host, exclusive), Ok(()));
    let Sent::Answered(Ok(holder)) = file.send(op::GETLK, 8, libc::F_RDLCK, 5) else { panic!() };
    let whole = FileLock { start: 0, end: i64::MAX as u64, kind: 1, pid: 0 };
    assert_eq!(parse::<FileLock>(&holder), whole);
}

#[test]
fn a_read_lock_survives_its_owners_first_write_lock_through_another_handle() {
    let mut file = Locked::new();
    let writer = file.handle;
    file.handle = file.guest.open(file.node, libc::O_RDONLY).unwrap().handle;
    assert_eq!(file.send(op::SETLK, 7, libc::F_RDLCK, 1), GRANTED);
    file.handle = writer;
    assert_eq!(file.send(op::SETLK, 7, libc::F_WRLCK, 2), GRANTED);
    assert_eq!(file.send(op::SETLK, 8, libc::F_WRLCK, 1), Sent::Answered(Err(Errno::AGAIN)));
}

#[test]
fn a_deadlock_is_refused_and_an_unlock_ends_the_wait() {
    let file = Locked::new();
    assert_eq!(file.send(op::SETLK, 7, libc::F_WRLCK, 1), GRANTED);
    assert_eq!(file.send(op::SETLK, 8, libc::F_WRLCK, 2), GRANTED);
    let Sent::Parked(wait) = file.send(op::SETLKW, 7, libc::F_WRLCK, 2) else { panic!() };
    assert_eq!(file.send(op::SETLKW, 8, libc::F_WRLCK, 1), Sent::Answered(Err(Errno::DEADLK)));
    assert_eq!(file.guest.finished(wait), None);
    assert_eq!(file.send(op::SETLK, 8, libc::F_UNLCK, 2), GRANTED);
    assert_eq!(file.guest.finished(wait), Some(Ok(Vec::new())));
}

#[test]
fn an_interrupt_counts_even_if_it_overtakes_its_request() {
    let file = Locked::new();
    let host = file.on_host();
    host.lock().unwrap();
    let next_but_one = file.guest.last_unique.get() + 4;
    assert_eq!(file.guest.send(op::INTERRUPT, 0, next_but_one.as_bytes()), Sent::Silent);
    assert_eq!(file.flock(), Sent::Answered(Err(Errno::INTR)));

    let Sent::Parked(wait) = file.flock() else { panic!() };
    file.guest.server.unexport("e");
    assert_eq!(file.guest.finished(wait), Some(Err(Errno::STALE)));
}

#[test]
fn a_lock_is_granted_only_once_the_guest_has_the_last_holders_writes() {
    let file = Locked::new();
    file.guest.on_host("flock f sh -c 'echo a >other'");
    let Sent::Parked(wait) = file.flock() else { panic!("granted too early") };
    assert_eq!(file.guest.finished(wait), None);
    file.guest.changes();
    assert_eq!(file.guest.finished(wait), Some(Ok(Vec::new())));
}

#[test]
fn a_read_lock_becomes_a_write_lock_through_another_handle() {
    let mut file = Locked::new();
    let writer = file.handle;
    file.handle = file.guest.open(file.node, libc::O_RDONLY).unwrap().handle;
    assert_eq!(file.send(op::SETLK, 7, libc::F_RDLCK, 1), GRANTED);
    file.handle = writer;
    assert_eq!(file.send(op::SETLK, 7, libc::F_WRLCK, 1), GRANTED);
    assert_eq!(file.send(op::SETLK, 8, libc::F_RDLCK, 1), Sent::Answered(Err(Errno::AGAIN)));
}

#[test]
fn locks_exclude_across_two_exports_of_a_directory_and_pass_on_the_writes() {
    for (flags, end) in [(0, 5), (LK_FLOCK, 0)] {
        let Locked { guest, node, handle } = Locked::new();
        let twin = guest.node(guest.export("twin", &guest.host, false), "f");
        let twin_handle = guest.open(twin, libc::O_RDWR).unwrap().handle;
        let send = |opcode, node, handle, kind: i32| {
            let lock = FileLock { start: 0, end, kind: kind as u32, pid: 7 };
            let request = LockIn { handle, owner: handle, lock, flags, ..Default::default() };
            guest.send(opcode, node, request.as_bytes())
        };
        assert_eq!(send(op::SETLK, node, handle, libc::F_WRLCK), GRANTED);
        let refused = Sent::Answered(Err(Errno::AGAIN));
        assert_eq!(send(op::SETLK, twin, twin_handle, libc::F_RDLCK), refused);
        let Sent::Parked(wait) = send(op::SETLKW, twin, twin_handle, libc::F_WRLCK) else {
            panic!("granted twice")
        };

        guest.write(node, handle, 0, b"a").unwrap();
        assert_eq!(send(op::SETLK, node, handle, libc::F_UNLCK), GRANTED);
        assert_eq!(guest.finished(wait), None);
        assert!(stales(&guest.changes(), twin, stale::DATA));
        assert_eq!(guest.finished(wait), Some(Ok(Vec::new())));
        assert_eq!(send(op::SETLK, node, handle, libc::F_RDLCK), refused);
    }
}
