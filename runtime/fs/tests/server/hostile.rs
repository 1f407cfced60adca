//! Requests that no honest kernel sends.

use std::fs;
use std::path::Path;
use std::process::Command;

use pvisor_fs::Caching;
use rustix::io::Errno;
use zerocopy::IntoBytes;

use crate::abi::{self, MkdirIn, SetattrIn, op, set};
use crate::client::{Client, Sent, named};
use crate::descriptors_under;

/// Every name, mode, size and ctime under `dir`.
pub fn fingerprint(dir: &Path) -> String {
    let find = Command::new("find").arg(dir).args(["-printf", "%p %m %s %C@\n"]).output().unwrap();
    String::from_utf8(find.stdout).unwrap()
}

#[test]
fn a_name_cannot_leave_its_directory() {
    let guest = Client::new(Caching::Shared);
    guest.on_host("mkdir d; touch ../secret f");
    for name in ["", ".", "..", "../secret", "d/..", "/"] {
        assert_eq!(guest.lookup(guest.root, name), Err(Errno::INVAL), "{name}");
        assert_eq!(guest.create(guest.root, name), Err(Errno::INVAL), "{name}");
        let rename = [named(&guest.root, "f"), named(&(), name)].concat();
        assert_eq!(guest.call(op::RENAME, guest.root, &rename), Err(Errno::INVAL), "{name}");
    }
    assert_eq!(guest.lookup(guest.root, &"n".repeat(256)), Err(Errno::NAMETOOLONG));
}

#[test]
fn links_are_never_followed_and_special_files_never_opened() {
    let guest = Client::new(Caching::Shared);
    guest.on_host("mkdir ../out; touch ../out/f; ln -s ../out d; ln -s ../out/f f");
    guest.on_host("ln -s ../out/new dangling; mkfifo fifo; mknod null c 1 3");
    let before = fingerprint(&guest.scratch.path().join("out"));

    assert_eq!(guest.lookup(guest.node(guest.root, "d"), "f"), Err(Errno::NOTDIR));
    for name in ["f", "dangling", "fifo", "null"] {
        let node = guest.node(guest.root, name);
        assert_eq!(guest.open(node, libc::O_RDWR), Err(Errno::PERM), "{name}");
        assert_eq!(guest.call(op::OPENDIR, node, &[0; 8]), Err(Errno::NOTDIR), "{name}");
        assert_eq!(guest.create(guest.root, name), Err(Errno::STALE), "{name}");
    }
    let link = guest.node(guest.root, "f");
    let change = |valid| {
        let change = SetattrIn { valid, uid: 9, size: 9, ..Default::default() };
        guest.call(op::SETATTR, link, change.as_bytes()).err()
    };
    let wanted = [Some(Errno::OPNOTSUPP), Some(Errno::PERM), None, None];
    assert_eq!([set::MODE, set::SIZE, set::UID, set::MTIME].map(change), wanted);
    let xattr = named(&[0u32; 4], "user.a");
    assert_eq!(guest.call(op::SETXATTR, link, &xattr), Err(Errno::PERM));
    guest.call(op::LINK, guest.root, &named(&link, "again")).unwrap();
    assert!(guest.host.join("again").is_symlink());
    assert_eq!(fingerprint(&guest.scratch.path().join("out")), before);
}

fn check_that_what_moves_out_is_out_of_reach(guest: &Client, meanwhile: &str) {
    guest.on_host("mkdir -p a/b/c kept/k unseen; touch a/b/f g kept/k/here");
    let [deep, file, top_file, kept] =
        ["a/b/c", "a/b/f", "g", "kept/k"].map(|p| guest.node(guest.root, p));
    guest.on_host("mv kept unseen/");
    guest.node(kept, "here");
    guest.on_host(meanwhile);
    guest.on_host("mv a g ..; ln -s ../a a; touch ../a/b/c/secret");

    assert_eq!(guest.lookup(deep, "secret"), Err(Errno::STALE));
    assert_eq!(guest.create(deep, "planted"), Err(Errno::STALE));
    assert_eq!(guest.open(file, libc::O_RDONLY), Err(Errno::STALE));
    assert_eq!(guest.open(top_file, libc::O_RDONLY), Err(Errno::STALE));
}

#[test]
fn what_the_host_moves_out_of_an_export_is_out_of_reach() {
    check_that_what_moves_out_is_out_of_reach(&Client::new(Caching::Shared), ":");
}

#[test]
fn what_moves_out_while_events_are_lost_is_out_of_reach() {
    let guest = Client::new(Caching::Shared);
    check_that_what_moves_out_is_out_of_reach(&guest, crate::changes::FLOOD);
}

#[test]
fn what_moves_out_of_an_unwatched_file_system_is_out_of_reach() {
    let remote = crate::mounted::Mounted::new();
    remote.sh("mkdir inner");
    let mut guest = Client::new(Caching::Shared);
    guest.host = remote.guest.join("inner");
    guest.root = guest.export("remote", &guest.host, false);
    check_that_what_moves_out_is_out_of_reach(&guest, ":");
}

#[test]
fn nothing_moves_or_links_out_of_a_read_only_export() {
    let guest = Client::new(Caching::Shared);
    guest.on_host("mkdir ../ro; touch ../ro/f mine");
    let read_only = guest.export("ro", &guest.scratch.path().join("ro"), true);
    let file = guest.node(read_only, "f");
    let rename = |from, to: u64, name| {
        guest.call(op::RENAME, from, &[named(&to, name), named(&(), "new")].concat())
    };

    assert_eq!(guest.call(op::LINK, guest.root, &named(&file, "l")), Err(Errno::XDEV));
    assert_eq!(rename(read_only, guest.root, "f"), Err(Errno::ROFS));
    assert_eq!(rename(guest.root, read_only, "mine"), Err(Errno::XDEV));
    assert_eq!(guest.open(file, libc::O_WRONLY), Err(Errno::ROFS));
    let reader = guest.open(file, libc::O_RDONLY | libc::O_TRUNC).unwrap().handle;
    assert_eq!(guest.write(file, reader, 0, b"x"), Err(Errno::BADF));
    assert_eq!(
        guest.call(op::MKDIR, read_only, &named(&MkdirIn::default(), "d")),
        Err(Errno::ROFS)
    );
}

/// A request with the right shape for some opcode, and small numbers that often name something.
fn random_body(random: &mut fastrand::Rng, opcode: u32, newest: u64) -> Vec<u8> {
    let words = match opcode {
        op::LOOKUP | op::UNLINK | op::RMDIR | op::SYMLINK | op::REMOVEXATTR => 0,
        op::MKDIR | op::LINK | op::RENAME | op::GETXATTR => 1,
        op::MKNOD | op::CREATE | op::RENAME2 | op::SETXATTR => 2,
        _ => 11,
    };
    let mut body = Vec::new();
    for _ in 0..words {
        let word = match random.u32(..10) {
            0 => random.u64(..),
            1 => [u64::MAX, i64::MAX as u64, 1 << 32, 0o010644, 0o100644][random.usize(..5)],
            2..5 => random.u64(..4),
            5 => 4096,
            _ => random.u64(..newest + 2),
        };
        body.extend(word.to_le_bytes());
    }
    for _ in 0..2 {
        let names = ["f", "d", "out", "n", "fifo", "..", "../out", "user.a", "e", "ro"];
        body.extend(named(&(), names[random.usize(..names.len())]));
    }
    body
}

#[test]
fn random_requests_get_sound_replies_and_touch_nothing_outside() {
    crate::enter_private_mounts();
    let mut succeeded = std::collections::BTreeSet::new();
    for seed in 0..40 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut guest = Client::with(Caching::Shared, 32);
        // Bounds what a random fallocate can take.
        guest.host = guest.scratch.path().join("small");
        let _small = crate::Submount::new("tmpfs", &guest.host, "size=1m");
        guest.on_host("mkdir -p d ../out/ro/d; echo a | tee f ../out/f >../out/ro/f");
        guest.on_host("ln -s ../out out; ln -s .. ../out/ro/out; mkfifo fifo");
        let outside = guest.scratch.path().join("out");
        let before = fingerprint(&outside);
        let roots = [(&guest.host, false), (&outside.join("ro"), true)];
        for (name, (path, read_only)) in ["rw", "ro"].into_iter().zip(roots) {
            let root = guest.export(name, path, read_only);
            let flags = if read_only { libc::O_RDONLY } else { libc::O_RDWR };
            guest.open(guest.node(root, "f"), flags).unwrap();
            guest.call(op::OPENDIR, root, &[0; 8]).unwrap();
        }

        for _ in 0..2000 {
            let opcode = if random.u32(..50) == 0 { op::AWAIT_CHANGES } else { random.u32(..54) };
            if opcode == op::DESTROY || (opcode == op::SYNCFS && seed > 0) {
                continue;
            }
            let body = random_body(&mut random, opcode, 8);
            let mut request = guest.request(opcode, random.u64(..14), &body);
            match random.u32(..20) {
                0 => request.truncate(random.usize(..request.len())),
                1 => request[..4].copy_from_slice(&random.u32(..200).to_le_bytes()),
                2 => request[24..32].fill(0xff),
                _ => {}
            }
            let room = if random.u32(..10) == 0 { random.usize(..200) } else { 8192 };
            if let Sent::Answered(Ok(_)) = guest.send_raw(&mut request, room, random.usize(9..99)) {
                succeeded.insert(abi::op::name(opcode));
            }
        }
        assert!(descriptors_under(guest.scratch.path()) <= 32 - 5, "seed {seed}");
        assert_eq!(fingerprint(&outside), before, "seed {seed}");

        guest.init();
        guest.node(guest.node(1, "ro"), "f");
        assert_eq!(fs::read(outside.join("ro/f")).unwrap(), b"a\n");
    }
    for deep in ["CREATE", "RENAME", "LINK", "WRITE", "SETATTR", "READDIRPLUS", "UNLINK"] {
        assert!(succeeded.contains(deep), "no {deep} succeeded, only {succeeded:?}");
    }
}

#[test]
fn a_late_watch_does_not_vouch_for_what_has_moved_out() {
    let guest = Client::new(Caching::Shared);
    guest.on_host("mkdir -p ../late/a; touch ../late/a/secret");
    let late = guest.scratch.path().join("late");
    guest.server.export("late", crate::reference(&late), false).unwrap();
    // Node ids can be guessed, so the root need not be looked up, which is what starts its watch.
    let root = guest.root + 1;
    let dir = guest.node(root, "a");
    guest.on_host("mv ../late/a ..");

    assert_eq!(guest.node(1, "late"), root);
    assert_eq!(guest.lookup(dir, "secret"), Err(Errno::STALE));
}

#[test]
fn a_request_longer_than_the_longest_write_is_not_served() {
    let guest = Client::new(Caching::Shared);
    guest.on_host("touch f");
    let file = guest.node(guest.root, "f");
    let forget_in_batch_of = |count: usize| {
        let body = [vec![count as u64], [file, 1].repeat(count)].concat();
        let mut request = guest.request(op::BATCH_FORGET, 0, body.as_bytes());
        guest.send_raw(&mut request, 0, 1 << 20);
        guest.call(op::GETATTR, file, &[0; 16]).err()
    };
    assert_eq!(forget_in_batch_of(abi::MAX_TRANSFER / 8), None);
    assert_eq!(forget_in_batch_of(abi::MAX_TRANSFER / 16), Some(Errno::STALE));
}
