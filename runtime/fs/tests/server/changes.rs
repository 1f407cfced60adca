//! What the server tells a guest that takes notifications.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use pvisor_fs::Caching;
use rustix::fs::inotify::ReadFlags as In;
use rustix::io::Errno;
use zerocopy::IntoBytes;

use crate::abi::{ChangeOut, FOPEN_KEEP_CACHE, MkdirIn, SetattrIn, op, set, stale};
use crate::client::{Client, Sent, named};
use crate::descriptors_under;

/// Overflows an inotify queue.
pub const FLOOD: &str =
    "exec 3>x 4>y; for i in $(seq $(cat /proc/sys/fs/inotify/max_queued_events))
    do echo >&3; echo >&4; done";

/// Whether any of `changes` makes all of `what` stale in `node`.
pub fn stales(changes: &[(ChangeOut, String)], node: u64, what: u32) -> bool {
    changes.iter().any(|(change, _)| change.node == node && change.stale & what == what)
}

#[test]
fn the_hosts_changes_come_with_their_events() {
    let guest = Client::new(Caching::Private);
    guest.on_host("touch known");
    let known = guest.node(guest.root, "known");
    guest.changes();
    guest.on_host("echo a >new; chmod 600 known; mv known moved; mkdir d");
    assert!(guest.is_woken_within(0));

    let changes = guest.changes();
    let events: Vec<_> = changes.iter().filter(|(change, _)| change.dir_events != 0).collect();
    let seen: Vec<_> = events.iter().map(|(c, name)| (name.as_str(), c.dir_events)).collect();
    let wanted = [
        ("new", In::CREATE),
        ("new", In::MODIFY),
        ("new", In::CLOSE_WRITE),
        ("known", In::ATTRIB),
        ("known", In::MOVED_FROM),
        ("moved", In::MOVED_TO),
        ("d", In::CREATE | In::ISDIR),
    ];
    assert_eq!(seen, wanted.map(|(name, events)| (name, events.bits())));
    assert!(events[4].0.cookie != 0 && events[4].0.cookie == events[5].0.cookie);
    assert_eq!(guest.node(guest.root, "moved"), known);

    guest.on_host("rm moved");
    assert!(stales(&guest.changes(), known, stale::NAME | stale::GONE));
    assert!(!guest.is_woken_within(0));
}

#[test]
fn the_guests_own_changes_are_not_sent_back() {
    for caching in [Caching::Private, Caching::Shared] {
        let guest = Client::new(caching);
        let root = guest.root;
        guest.call(op::MKDIR, root, &named(&MkdirIn { mode: 0o755, umask: 0 }, "d")).unwrap();
        let dir = guest.node(root, "d");
        let (file, handle) = guest.create(dir, "f").unwrap();
        let (other, other_handle) = guest.create(root, "g").unwrap();
        guest.write(file, handle, 0, b"abc").unwrap();
        for valid in [set::MODE, set::UID, set::SIZE, set::MTIME, set::ATIME | set::MTIME] {
            let change = SetattrIn { valid, mode: 0o600, uid: 3, size: 1, ..Default::default() };
            guest.call(op::SETATTR, file, change.as_bytes()).unwrap();
        }
        guest.call(op::SETXATTR, file, &named(&[0u32; 4], "user.a")).unwrap();
        guest.call(op::LINK, root, &named(&file, "l")).unwrap();
        guest.call(op::RENAME, dir, &[named(&root, "f"), named(&(), "g")].concat()).unwrap();
        guest.write(other, other_handle, 0, b"to a replaced file").unwrap();
        guest.release(other, other_handle);
        guest.release(file, handle);
        guest.call(op::UNLINK, root, &named(&(), "l")).unwrap();
        guest.call(op::RMDIR, root, &named(&(), "d")).unwrap();
        guest.send(op::FORGET, dir, u64::MAX.as_bytes());

        assert!(guest.server.sync(Duration::ZERO));
        assert_eq!(guest.changes(), []);
        assert_eq!(guest.open(file, libc::O_RDONLY).unwrap().flags, FOPEN_KEEP_CACHE);
    }
}

#[test]
fn sync_returns_only_once_the_guest_asks_for_more() {
    let guest = Client::new(Caching::Private);
    guest.on_host("touch f");
    assert!(!guest.server.sync(Duration::ZERO));
    let Sent::Parked(poll) = guest.send(op::AWAIT_CHANGES, 1, &[]) else { panic!() };
    guest.wait(poll).unwrap();
    assert!(!guest.server.sync(Duration::ZERO));

    let server = guest.server.clone();
    let waiter = std::thread::spawn(move || server.sync(Duration::from_secs(30)));
    guest.changes();
    assert!(waiter.join().unwrap());
}

#[test]
fn a_write_between_the_guests_own_is_not_taken_for_an_echo() {
    let guest = Client::new(Caching::Private);
    let (file, handle) = guest.create(guest.root, "f").unwrap();
    let host = File::options().write(true).open(guest.host.join("f")).unwrap();
    guest.write(file, handle, 0, b"aaaa").unwrap();
    host.write_all_at(b"b", 1).unwrap();
    guest.write(file, handle, 2, b"c").unwrap();

    assert_eq!(guest.open(file, libc::O_RDONLY).unwrap().flags, 0);
    assert!(stales(&guest.changes(), file, stale::DATA));
    guest.write(file, handle, 2, b"d").unwrap();
    assert!(stales(&guest.changes(), file, stale::DATA), "an echo may hide the other writer");
}

#[test]
fn files_that_their_directory_does_not_report_on_are_watched_themselves() {
    let guest = Client::new(Caching::Shared);
    guest.on_host("touch ../single linked rotated; ln linked ../elsewhere");
    let single = guest.export("single", &guest.scratch.path().join("single"), false);
    let [linked, rotated] = ["linked", "rotated"].map(|name| guest.node(guest.root, name));
    let handle = guest.open(rotated, libc::O_RDONLY).unwrap().handle;
    guest.on_host("mv rotated ..");
    guest.changes();
    guest.call(op::GETATTR, rotated, &[0; 16]).unwrap();

    guest.on_host("echo a | tee ../single ../elsewhere >../rotated");
    let changes = guest.changes();
    assert_eq!(
        [single, linked, rotated].map(|node| stales(&changes, node, stale::DATA)),
        [true; 3]
    );
    assert_eq!(guest.read(rotated, handle).unwrap(), b"a\n");
}

#[test]
fn a_write_through_one_export_is_a_change_in_another() {
    let guest = Client::new(Caching::Shared);
    let (file, handle) = guest.create(guest.root, "f").unwrap();
    let twin = guest.node(guest.export("twin", &guest.host, true), "f");
    guest.write(file, handle, 0, b"a").unwrap();
    let changes = guest.changes();
    assert_eq!([file, twin].map(|node| stales(&changes, node, stale::DATA)), [false, true]);
}

#[test]
fn lost_events_make_everything_stale_and_keep_the_nodes() {
    let guest = Client::new(Caching::Shared);
    guest.on_host("mkdir d");
    let dir = guest.node(guest.root, "d");
    guest.on_host(FLOOD);
    assert!(stales(&guest.changes(), 0, stale::ALL));
    assert_eq!(guest.node(guest.root, "d"), dir);
}

#[test]
fn an_unwatched_file_system_gets_brief_leases_and_its_open_files_are_polled() {
    let remote = crate::mounted::Mounted::new();
    remote.sh("echo a >f");
    let guest = Client::new(Caching::Shared);
    let entry = guest.lookup(guest.export("remote", &remote.guest, false), "f").unwrap();
    assert_eq!((entry.entry_valid, entry.attr_valid), (1, 1));
    assert!(guest.lookup(guest.root, "absent").unwrap().entry_valid > 3600);
    assert_eq!(guest.open(entry.node, libc::O_RDONLY).unwrap().flags, 0);

    remote.sh("echo more >>f");
    let noticed =
        |_| guest.is_woken_within(30) && stales(&guest.changes(), entry.node, stale::DATA);
    assert!((0..10).any(noticed));
    guest.lookup(guest.node(1, "remote"), "f").unwrap();
    assert!(!guest.server.sync(Duration::ZERO));
    assert!(stales(&guest.changes(), 0, stale::BRIEF));
}

#[test]
fn a_file_that_the_host_replaces_serves_those_who_looked_it_up() {
    let guest = Client::new(Caching::Shared);
    guest.on_host("echo old >f; ln -s old l");
    let [file, link] = ["f", "l"].map(|name| guest.node(guest.root, name));
    guest.on_host("echo new >g; mv g f; ln -s new k; mv -T k l");

    let handle = guest.open(file, libc::O_RDONLY).unwrap().handle;
    assert_eq!(guest.read(file, handle).unwrap(), b"old\n");
    assert_eq!(guest.call(op::READLINK, link, &[]).unwrap(), b"old");
    assert_eq!(guest.call(op::READLINK, guest.node(guest.root, "l"), &[]).unwrap(), b"new");
}

#[test]
fn forgotten_nodes_take_their_descriptors_along() {
    let guest = Client::new(Caching::Shared);
    guest.on_host("mkdir -p a/b; touch a/b/f");
    let dir = guest.node(guest.root, "a");
    let inner = guest.node(dir, "b");
    let file = guest.node(inner, "f");
    for node in [dir, inner] {
        guest.send(op::FORGET, node, 1u64.as_bytes());
    }
    guest.call(op::GETATTR, file, &[0; 16]).unwrap();
    guest.send(op::FORGET, file, 1u64.as_bytes());

    assert_eq!(guest.call(op::GETATTR, dir, &[0; 16]), Err(Errno::STALE));
    assert_eq!(descriptors_under(&guest.host.join("a")), 0);
}
