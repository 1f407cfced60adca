//! Random requests, while a thread on the host swaps the names that they use for symbolic links.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::time::Duration;

use fastrand::Rng;
use pvisor_fs::Caching;
use rustix::fs::{CWD, RenameFlags, renameat_with};
use zerocopy::IntoBytes;

use crate::abi::{CreateIn, EntryOut, MkdirIn, SetattrIn, TransferIn, op, set};
use crate::client::{Client, named, parse};
use crate::hostile::fingerprint;

const NAMES: [&str; 4] = ["a", "b", "c", "f"];
/// Only a file outside every export has this name, and these contents.
const SECRET: &str = "secret";

fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

/// Works only at the top of `export` and of `yard`, so it follows no link itself. It returns
/// once `stop` is disconnected.
fn race(export: &Path, yard: &Path, mut random: Rng, swaps: &AtomicUsize, stop: Receiver<()>) {
    let outside = yard.with_file_name("out");
    let links = ["", "f", SECRET, "ro", "ro/f"];
    for (name, target) in links.into_iter().enumerate() {
        symlink(outside.join(target), yard.join(name.to_string())).unwrap();
    }
    while stop.try_recv() == Err(TryRecvError::Empty) {
        let [a, b] = [(); 2].map(|()| export.join(pick(&mut random, &NAMES)));
        let link = yard.join(random.usize(..links.len()).to_string());
        let swap = |other| renameat_with(CWD, &a, CWD, other, RenameFlags::EXCHANGE).is_ok();
        match random.u8(..8) {
            0 => _ = fs::create_dir(&a),
            1 => _ = fs::File::create_new(&a),
            2 => _ = fs::rename(&a, b),
            // There and back, so that the guest mostly finds real files.
            _ if swap(&link) => {
                std::thread::sleep(Duration::from_micros(10));
                let number = swaps.fetch_add(1, Relaxed);
                if !swap(&link) {
                    fs::rename(&link, yard.join(format!("lost-{number}"))).unwrap();
                    symlink(outside.join(pick(&mut random, &links)), link).unwrap();
                }
            }
            _ => {}
        }
        std::thread::sleep(Duration::from_micros(random.u64(..50)));
    }
}

/// Sends one request about the nodes that the guest knows, and returns its opcode if it succeeds.
fn ask(guest: &Client, random: &mut Rng, roots: &[u64], nodes: &mut Vec<u64>) -> Option<u32> {
    let mut some_node = || match random.u8(..3) {
        0 => pick(random, roots),
        _ => pick(random, &nodes[nodes.len().saturating_sub(8)..]),
    };
    let (node, other) = (some_node(), some_node());
    let (name, new) = (pick(random, &NAMES), pick(random, &NAMES));
    let flags = (libc::O_RDWR | libc::O_TRUNC) as u32;
    let valid = pick(random, &[set::MODE, set::UID, set::SIZE, set::MTIME]);
    let change = SetattrIn { valid, mode: 0o777, uid: 9, size: 9, ..Default::default() };
    let (opcode, body) = match random.u8(..16) {
        0 => (op::CREATE, named(&CreateIn { flags, mode: 0o644, ..Default::default() }, name)),
        1 => (op::MKDIR, named(&MkdirIn { mode: 0o755, umask: 0 }, name)),
        2 => (op::SYMLINK, [named(&(), name), named(&(), "../out")].concat()),
        3 => (op::LINK, named(&other, name)),
        4 => (op::RENAME, [named(&other, name), named(&(), new)].concat()),
        5 => (pick(random, &[op::UNLINK, op::RMDIR]), named(&(), name)),
        6 => (op::SETATTR, change.as_bytes().into()),
        7 => (op::SETXATTR, named(&[0u32; 4], "user.a")),
        8 | 9 => (op::OPEN, pick(random, &[libc::O_RDONLY as u64, flags.into()]).as_bytes().into()),
        10 => {
            assert!(!guest.lookup(node, SECRET).is_ok_and(|entry| entry.node != 0));
            return None;
        }
        _ => (op::LOOKUP, named(&(), name)),
    };
    let reply = guest.call(opcode, node, &body).ok()?;
    match opcode {
        op::OPEN => {
            let handle = parse(&reply);
            assert!(
                !guest.read(node, handle).is_ok_and(|data| data.starts_with(SECRET.as_bytes()))
            );
            let write = TransferIn { handle, size: 1, ..Default::default() };
            let written = guest.call(op::WRITE, node, &named(&write, ""));
            guest.release(node, handle);
            return written.ok().map(|_| op::WRITE);
        }
        op::LOOKUP | op::CREATE | op::MKDIR => {
            nodes.extend(Some(parse::<EntryOut>(&reply).node).filter(|&node| node != 0));
        }
        _ => {}
    }
    Some(opcode)
}

#[test]
fn no_request_leaves_an_export_or_writes_a_read_only_one_while_the_host_swaps_in_links() {
    let mut succeeded = BTreeSet::new();
    for seed in 0..8 {
        // With few descriptors, the server must find its nodes again by name.
        let caching = [Caching::Shared, Caching::Private][seed % 2];
        let guest = Client::with(caching, [32, 1000][seed / 2 % 2]);
        guest.on_host("mkdir -p a/b b ../yard ../out/a ../out/ro/a; touch f a/f ../out/ro/a/f");
        guest.on_host("echo secret | tee ../out/secret >../out/f; echo kept >../out/ro/f");
        let [outside, yard] = ["out", "yard"].map(|name| guest.scratch.path().join(name));
        let roots = [guest.root, guest.root, guest.export("ro", &outside.join("ro"), true)];
        let (before, mut random) = (fingerprint(&outside), Rng::with_seed(seed as u64));

        let swaps = &AtomicUsize::new(0);
        std::thread::scope(|scope| {
            let ((_go_on, stop), own, export) = (mpsc::channel(), random.fork(), &guest.host);
            let host = scope.spawn(|| race(export, &yard, own, swaps, stop));
            // On a busy machine, either thread may seldom run.
            let (mut nodes, mut requests) = (roots.to_vec(), 0);
            while (requests < 2000 || swaps.load(Relaxed) < 100) && !host.is_finished() {
                succeeded.extend(ask(&guest, &mut random, &roots, &mut nodes));
                requests += 1;
            }
        });
        assert_eq!(fingerprint(&outside), before, "seed {seed}");
        assert_eq!(fs::read(outside.join("ro/f")).unwrap(), b"kept\n", "seed {seed}");
    }
    for opcode in [op::CREATE, op::MKDIR, op::LINK, op::RENAME, op::SETATTR, op::WRITE] {
        assert!(succeeded.contains(&opcode), "no {} succeeded", op::name(opcode));
    }
}
