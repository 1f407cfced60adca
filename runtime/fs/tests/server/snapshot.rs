//! Saving a server, and restoring it onto the same, copied and changed files.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use ciborium::Value;
use pvisor_fs::{Caching, Saved, Server, Ticket};
use rustix::fs::{FlockOperation, fcntl_lock, flock};
use rustix::io::Errno;
use zerocopy::{FromBytes, IntoBytes};

use crate::abi::{
    Attr, AttrOut, CreateIn, Dirent, EntryOut, FileLock, LK_FLOCK, LockIn, MknodIn, OpenOut,
    TransferIn, op, stale,
};
use crate::changes::stales;
use crate::client::{Client, Sent, named, parse};
use crate::{Submount, enter_private_mounts};

const GRANTED: Sent = Sent::Answered(Ok(Vec::new()));
const EXCLUSIVE: FlockOperation = FlockOperation::NonBlockingLockExclusive;

pub struct Checkpoint {
    state: Vec<u8>,
    contents: Vec<u8>,
}

impl Checkpoint {
    pub fn of(guest: &Client) -> Checkpoint {
        let (mut state, mut contents) = (Vec::new(), Vec::new());
        let saved = guest.server.hold(Instant::now()).unwrap().save(&mut contents).unwrap();
        ciborium::into_writer(&saved, &mut state).unwrap();
        Checkpoint { state, contents }
    }

    pub fn restore(&self, guest: &Client) -> io::Result<()> {
        let saved: Saved = ciborium::from_reader(&self.state[..]).unwrap();
        let mut contents = &self.contents[..];
        guest.server.restore(&saved, &mut contents)?;
        assert!(contents.is_empty());
        Ok(())
    }

    fn restore_onto(&self, guest: &mut Client, host: PathBuf) -> io::Result<()> {
        guest.replace_server(Caching::Shared, host);
        self.restore(guest)
    }
}

/// Copies the export and deletes the original, whose inode numbers the host may then reuse.
pub fn copy(guest: &Client) -> PathBuf {
    guest.on_host("cp -a . \"$PWD.copy\"; rm -r \"$PWD\"");
    guest.host.with_added_extension("copy")
}

fn move_to_copy(guest: &mut Client) {
    let checkpoint = Checkpoint::of(guest);
    checkpoint.restore_onto(guest, copy(guest)).unwrap();
}

fn open(guest: &Client, path: &str) -> (u64, u64) {
    let node = guest.node(guest.root, path);
    // A lock is granted only to a guest that is up to date.
    guest.changes();
    (node, guest.open(node, libc::O_RDWR).unwrap().handle)
}

fn unlink(guest: &Client, name: &str) {
    guest.call(op::UNLINK, guest.root, &named(&(), name)).unwrap();
}

fn attr(guest: &Client, node: u64) -> Attr {
    parse::<AttrOut>(&guest.call(op::GETATTR, node, &[0; 16]).unwrap()).attr
}

fn lock(guest: &Client, (node, handle): (u64, u64), owner: u64, flags: u32, kind: i32) -> Sent {
    let lock = FileLock { start: 3, end: 5, kind: kind as u32, pid: 7 };
    let request = LockIn { handle, owner, lock, flags, ..Default::default() };
    guest.send(op::SETLKW, node, request.as_bytes())
}

fn opendir(guest: &Client, dir: u64) -> u64 {
    parse::<OpenOut>(&guest.call(op::OPENDIR, dir, &[0; 8]).unwrap()).handle
}

/// The names in one small reply. Moves `offset` past them.
fn readdir(guest: &Client, dir: u64, handle: u64, offset: &mut u64) -> Vec<String> {
    let request = TransferIn { handle, offset: *offset, size: 256, ..Default::default() };
    let reply = guest.call(op::READDIR, dir, request.as_bytes()).unwrap();
    let (mut rest, mut names) = (&reply[..], Vec::new());
    while let Ok((entry, after)) = Dirent::read_from_prefix(rest) {
        let len = entry.name_len as usize;
        names.push(String::from_utf8(after[..len].to_vec()).unwrap());
        (*offset, rest) = (entry.next, &after[len.next_multiple_of(8)..]);
    }
    names
}

fn on_host(guest: &Client, name: &str) -> File {
    File::options().read(true).write(true).open(guest.host.join(name)).unwrap()
}

#[test]
fn nodes_numbers_handles_and_watches_survive_a_chain_of_copies() {
    let mut guest = Client::new(Caching::Shared);
    guest.on_host("mkdir -p a/b; echo one >a/b/f; ln a/b/f link; ln -s a/b/f s; mkfifo p");
    let paths = ["a", "a/b", "a/b/f", "link", "s", "p"];
    let look = |guest: &Client| {
        paths.map(|path| guest.node(guest.root, path)).map(|node| (node, attr(guest, node).ino))
    };
    let (before, (file, handle)) = (look(&guest), open(&guest, "link"));
    guest.changes();

    for round in 0..3 {
        move_to_copy(&mut guest);
        assert!(stales(&guest.changes(), 0, stale::ALL));
        guest.write(file, handle, 0, &[b'0' + round]).unwrap();
        guest.on_host(&format!("[ $(cat a/b/f) = {round}ne ]; touch a/b/new{round}"));
        assert!(guest.changes().iter().any(|(_, name)| *name == format!("new{round}")));
        assert_eq!(look(&guest), before);
        assert_eq!(guest.node(1, "e"), guest.root);
    }
}

#[test]
fn no_new_file_gets_a_number_that_a_restored_one_has_kept() {
    enter_private_mounts();
    let mut guest = Client::new(Caching::Shared);
    let (old, new) = (guest.scratch.path().join("old"), guest.scratch.path().join("new"));
    // Each tmpfs counts its inodes from the start.
    let _mounts = [&old, &new].map(|at| Submount::new("tmpfs", at, ""));
    guest.server.unexport("e");
    (guest.root, guest.host) = (guest.export("e", &old, false), old);
    guest.on_host("touch kept ../new/other ../new/kept");
    let kept = guest.lookup(guest.root, "kept").unwrap().attr.ino;

    Checkpoint::of(&guest).restore_onto(&mut guest, new).unwrap();

    assert_eq!(guest.lookup(guest.root, "kept").unwrap().attr.ino, kept);
    assert_ne!(guest.lookup(guest.root, "other").unwrap().attr.ino, kept);
}

#[test]
fn caches_stay_warm_if_nothing_has_changed() {
    let mut guest = Client::new(Caching::Shared);
    guest.on_host("mkdir d; echo data >d/f; sleep 0.03");
    let (file, handle) = open(&guest, "d/f");
    guest.changes();

    let host = guest.host.clone();
    Checkpoint::of(&guest).restore_onto(&mut guest, host).unwrap();

    assert!(guest.server.sync(Duration::ZERO));
    assert_eq!(guest.changes(), []);
    assert_eq!(guest.read(file, handle).unwrap(), b"data\n");
}

#[test]
fn a_changed_volume_gives_fresh_data_or_estale() {
    let keeping_mtime = "touch -r d/f ../t; echo new >d/f; touch -r ../t d/f";
    for (change, wanted) in [
        (keeping_mtime, Ok(&b"new\n"[..])),
        ("echo new >d/g; mv d/g d/f", Ok(b"new\n")),
        ("rm -r d", Err(Errno::STALE)),
        ("rm d/f; mkdir d/f", Err(Errno::STALE)),
        ("mv d ../out; ln -s ../out d", Err(Errno::STALE)),
    ] {
        let mut guest = Client::new(Caching::Shared);
        guest.on_host("mkdir d; echo old >d/f; sleep 0.03");
        let (file, handle) = open(&guest, "d/f");
        assert_eq!(lock(&guest, (file, handle), 1, 0, libc::F_WRLCK), GRANTED);
        let (checkpoint, host) = (Checkpoint::of(&guest), guest.host.clone());
        guest.on_host(change);

        checkpoint.restore_onto(&mut guest, host).unwrap();

        assert!(stales(&guest.changes(), 0, stale::ALL), "{change}");
        assert_eq!(guest.read(file, handle), wanted.map(<[u8]>::to_vec), "{change}");
        guest.release(file, handle);
    }
}

#[test]
fn deleted_files_keep_their_data_attributes_and_holes() {
    let mut guest = Client::new(Caching::Shared);
    guest.on_host("echo head >f; chown 5:6 f; chmod 4750 f; mkfifo p; mkdir d");
    let ((file, handle), root) = (open(&guest, "f"), guest.root);
    guest.write(file, handle, 1 << 32, b"tail").unwrap();
    let (fifo, dir) = (guest.node(root, "p"), guest.node(root, "d"));
    ["f", "p"].into_iter().for_each(|name| unlink(&guest, name));
    guest.call(op::RMDIR, root, &named(&(), "d")).unwrap();
    let create = CreateIn { flags: libc::O_RDWR as u32, mode: 0o600, ..Default::default() };
    let reply = guest.call(op::TMPFILE, root, create.as_bytes()).unwrap();
    let temporary: u64 = parse(&reply);
    guest.write(temporary, parse(&reply[size_of::<EntryOut>()..]), 0, b"later").unwrap();
    let look = |guest: &Client| {
        [file, fifo, dir].map(|node| Attr {
            blocks: 0,
            atime: 0,
            atimensec: 0,
            ..attr(guest, node)
        })
    };
    let before = look(&guest);

    assert!(Checkpoint::of(&guest).contents.len() < 1 << 20);
    move_to_copy(&mut guest);
    move_to_copy(&mut guest);

    assert_eq!(look(&guest), before);
    assert!(guest.read(file, handle).unwrap().starts_with(b"head\n\0"));
    let tail = TransferIn { handle, offset: 1 << 32, size: 9, ..Default::default() };
    assert_eq!(guest.call(op::READ, file, tail.as_bytes()).unwrap(), b"tail");
    guest.call(op::LINK, root, &named(&temporary, "t")).unwrap();
    guest.on_host("[ $(ls -A) = t ]; [ $(cat t) = later ]");
}

#[test]
fn an_open_file_stays_one_with_a_link_that_the_guest_never_saw() {
    let mut guest = Client::new(Caching::Shared);
    guest.on_host("mkdir -p d/e; echo old >f; ln f d/e/unseen");
    let (file, handle) = open(&guest, "f");
    unlink(&guest, "f");

    move_to_copy(&mut guest);

    guest.write(file, handle, 0, b"new").unwrap();
    guest.on_host("[ $(cat d/e/unseen) = new ]");
    assert_eq!(guest.node(guest.root, "d/e/unseen"), file);
}

#[test]
fn a_socket_that_an_archive_of_the_root_left_out_is_made_again() {
    let mut guest = Client::new(Caching::Private);
    let socket = MknodIn { mode: libc::S_IFSOCK | 0o660, ..Default::default() };
    let made: EntryOut = parse(&guest.call(op::MKNOD, guest.root, &named(&socket, "s")).unwrap());
    let checkpoint = Checkpoint::of(&guest);
    guest.on_host("rm s");

    guest.replace_server(Caching::Private, copy(&guest));
    checkpoint.restore(&guest).unwrap();

    let found = guest.lookup(guest.root, "s").unwrap();
    assert_eq!((found.node, found.attr.mode), (made.node, socket.mode));
}

#[test]
fn a_half_read_directory_gives_each_name_once_on_another_file_system() {
    enter_private_mounts();
    let mut guest = Client::new(Caching::Shared);
    let new = guest.scratch.path().join("new");
    let _mount = Submount::new("tmpfs", &new, "");
    guest.on_host("touch $(seq 50); cp * ../new");
    let (root, handle, mut offset) = (guest.root, opendir(&guest, guest.root), 0);
    let mut names = readdir(&guest, root, handle, &mut offset);

    Checkpoint::of(&guest).restore_onto(&mut guest, new).unwrap();
    while let more @ [_, ..] = &readdir(&guest, root, handle, &mut offset)[..] {
        names.extend_from_slice(more);
    }

    assert_eq!((names.len(), BTreeSet::from_iter(names).len()), (52, 52));
}

#[test]
fn a_new_mount_of_an_overlay_keeps_numbers_streams_and_deleted_files() {
    enter_private_mounts();
    let mut guest = Client::new(Caching::Shared);
    guest
        .on_host("mkdir lower upper work; cd lower; touch $(seq 50); echo old >f; touch forgotten");
    let (layers, top) = (guest.host.clone(), guest.scratch.path().join("top"));
    let options =
        format!("lowerdir={0}/lower,upperdir={0}/upper,workdir={0}/work", layers.display());
    let mount = Submount::new("overlay", &top, &options);
    guest.server.unexport("e");
    guest.root = guest.export("e", &top, false);
    let forgotten = guest.lookup(guest.root, "forgotten").unwrap();
    guest.send(op::FORGET, forgotten.node, 1u64.as_bytes());
    let file = guest.node(guest.root, "f");
    let reader = guest.open(file, libc::O_RDONLY).unwrap().handle;
    unlink(&guest, "f");
    let (root, handle, mut offset) = (guest.root, opendir(&guest, guest.root), 0);
    let mut names = readdir(&guest, root, handle, &mut offset);
    names.iter().filter(|name| name.parse::<u8>().is_ok()).for_each(|name| unlink(&guest, name));

    let checkpoint = Checkpoint::of(&guest);
    guest.replace_server(Caching::Shared, layers);
    drop(mount);
    // Takes the device number that the overlay had.
    let _other = Submount::new("tmpfs", &guest.scratch.path().join("other"), "");
    let _mount = Submount::new("overlay", &top, &options);
    checkpoint.restore_onto(&mut guest, top).unwrap();

    assert_eq!(guest.read(file, reader).unwrap(), b"old\n");
    assert_eq!(guest.lookup(root, "forgotten").unwrap().attr.ino, forgotten.attr.ino);
    while let more @ [_, ..] = &readdir(&guest, root, handle, &mut offset)[..] {
        names.extend_from_slice(more);
    }
    assert_eq!((names.len(), BTreeSet::from_iter(names).len()), (53, 53));
}

#[test]
fn locks_are_taken_again_unless_another_holds_them() {
    let mut guest = Client::new(Caching::Shared);
    guest.on_host("mkdir d; touch d/f");
    let file = open(&guest, "d/f");
    assert_eq!(lock(&guest, file, 1, 0, libc::F_RDLCK), GRANTED);
    assert_eq!(lock(&guest, file, 0, LK_FLOCK, libc::F_WRLCK), GRANTED);
    let checkpoint = Checkpoint::of(&guest);
    guest.host = copy(&guest);
    let (host, rival) = (guest.host.clone(), on_host(&guest, "d/f"));

    flock(&rival, EXCLUSIVE).unwrap();
    assert_eq!(
        checkpoint.restore_onto(&mut guest, host.clone()).unwrap_err().to_string(),
        "cannot restore the lock on \"e/d/f\": another process holds it; \
         end that process and try again"
    );
    flock(&rival, FlockOperation::Unlock).unwrap();
    checkpoint.restore_onto(&mut guest, host).unwrap();

    assert_eq!([flock(&rival, EXCLUSIVE), fcntl_lock(&rival, EXCLUSIVE)], [Err(Errno::AGAIN); 2]);
    assert_eq!(lock(&guest, file, 1, 0, libc::F_UNLCK), GRANTED);
    assert_eq!(fcntl_lock(&rival, EXCLUSIVE), Ok(()));
}

#[test]
fn parked_requests_are_answered_under_their_old_tickets() {
    let mut guest = Client::new(Caching::Shared);
    let file = guest.create(guest.root, "f").unwrap();
    assert_eq!(lock(&guest, file, 1, 0, libc::F_WRLCK), GRANTED);
    let Sent::Parked(wait) = lock(&guest, file, 2, 0, libc::F_WRLCK) else { panic!() };
    let Sent::Parked(sync) = guest.send(op::FSYNC, file.0, [file.1, 0].as_bytes()) else {
        panic!()
    };

    move_to_copy(&mut guest);

    assert_eq!(guest.wait(sync), Ok(Vec::new()));
    guest.changes();
    assert_eq!(guest.finished(wait), None);
    assert_eq!(lock(&guest, file, 1, 0, libc::F_UNLCK), GRANTED);
    guest.changes();
    assert_eq!(guest.wait(wait), Ok(Vec::new()));
}

#[test]
fn a_template_takes_exports_after_its_restore() {
    let mut guest = Client::new(Caching::Private);
    guest.server.unexport("e");
    guest.changes();
    let template = Checkpoint::of(&guest);
    assert!(template.state.len() < 1024 && template.contents.is_empty());

    guest.server = Server::new(Caching::Private, 100).unwrap().into();
    template.restore(&guest).unwrap();

    assert_eq!(guest.changes(), []);
    guest.create(guest.export("other", &guest.host, false), "f").unwrap();
}

#[test]
fn a_failed_save_leaves_the_server_working() {
    let guest = Client::new(Caching::Shared);
    let (file, handle) = guest.create(guest.root, "f").unwrap();
    guest.write(file, handle, 0, b"data").unwrap();
    unlink(&guest, "f");

    let failure = guest.server.hold(Instant::now()).unwrap().save(&mut &mut [0; 8][..]);

    assert!(failure.unwrap_err().to_string().starts_with("cannot save a deleted file of \"e\""));
    assert_eq!(guest.read(file, handle).unwrap(), b"data");
}

#[test]
fn a_missing_export_is_named() {
    let mut guest = Client::new(Caching::Shared);
    guest.export("volume", &guest.host, true);
    let host = guest.host.clone();

    assert_eq!(
        Checkpoint::of(&guest).restore_onto(&mut guest, host).unwrap_err().to_string(),
        "cannot restore the file server: the export \"volume\" is missing; \
         restore with the mounts of the checkpoint"
    );
}

/// The tree of `fixtures/format-1`. That checkpoint's guest has `d/f` open and locked, waits for
/// the same lock as another owner, has deleted an open file, and has the root open.
const FIXTURE_TREE: &str = "mkdir d; echo named >d/f; ln d/f link";
const FIXTURE_NAMED: (u64, u64) = (4, 1);
const FIXTURE_DELETED: (u64, u64) = (5, 2);
const FIXTURE_WAIT: Ticket = Ticket(3);

fn fixture() -> (Client, Checkpoint) {
    let guest = Client::new(Caching::Shared);
    guest.on_host(FIXTURE_TREE);
    let state = include_bytes!("fixtures/format-1.cbor").to_vec();
    (guest, Checkpoint { state, contents: include_bytes!("fixtures/format-1.contents").to_vec() })
}

#[test]
fn a_checkpoint_of_the_first_format_still_restores() {
    let (mut guest, checkpoint) = fixture();
    let host = guest.host.clone();
    checkpoint.restore_onto(&mut guest, host).unwrap();

    assert_eq!(guest.node(guest.root, "link"), FIXTURE_NAMED.0);
    assert_eq!(guest.read(FIXTURE_NAMED.0, FIXTURE_NAMED.1).unwrap(), b"named\n");
    assert_eq!(guest.read(FIXTURE_DELETED.0, FIXTURE_DELETED.1).unwrap(), b"deleted");
    assert_eq!(fcntl_lock(on_host(&guest, "link"), EXCLUSIVE), Err(Errno::AGAIN));
    assert_eq!(lock(&guest, FIXTURE_NAMED, 1, 0, libc::F_UNLCK), GRANTED);
    guest.changes();
    assert_eq!(guest.wait(FIXTURE_WAIT), Ok(Vec::new()));
}

fn leaves<'a>(value: &'a mut Value, found: &mut Vec<&'a mut Value>) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| leaves(item, found)),
        Value::Map(fields) => fields.iter_mut().for_each(|(_, field)| leaves(field, found)),
        leaf => found.push(leaf),
    }
}

#[test]
fn damaged_state_is_refused_or_harmless() {
    let (mut guest, checkpoint) = fixture();
    let (mut random, mut refused) = (fastrand::Rng::with_seed(6), 0);
    for _ in 0..400 {
        let mut state: Value = ciborium::from_reader(&checkpoint.state[..]).unwrap();
        let mut all = Vec::new();
        leaves(&mut state, &mut all);
        for _ in 0..2 {
            let leaf = all.swap_remove(random.usize(..all.len()));
            *leaf = match leaf {
                Value::Bool(was) => Value::Bool(!*was),
                Value::Bytes(_) => {
                    random.choice(["", "..", "d", "a/b", "\0"]).unwrap().as_bytes().into()
                }
                _ => random.choice([0, 1, 2, 3, 4, 5, 0o40000, 1 << 63, u64::MAX]).unwrap().into(),
            };
        }
        let Ok(saved) = state.deserialized::<Saved>() else { continue };
        guest.replace_server(Caching::Shared, guest.host.clone());
        if let Err(error) = guest.server.restore(&saved, &mut &checkpoint.contents[..]) {
            assert!(error.to_string().starts_with("cannot restore "), "{error}");
            refused += 1;
            continue;
        }
        for (node, handle) in [FIXTURE_NAMED, FIXTURE_DELETED] {
            let _ = (guest.lookup(guest.root, "link"), guest.read(node, handle));
            guest.send(op::RELEASE, node, [handle, 0, 0].as_bytes());
        }
        Checkpoint::of(&guest);
    }
    assert!(refused > 50, "{refused}");
}

#[test]
fn truncated_contents_are_refused() {
    let (mut guest, mut checkpoint) = fixture();
    assert!(!checkpoint.contents.is_empty());
    while checkpoint.contents.pop().is_some() {
        let host = guest.host.clone();
        let error = checkpoint.restore_onto(&mut guest, host).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::UnexpectedEof, "{error}");
    }
}
