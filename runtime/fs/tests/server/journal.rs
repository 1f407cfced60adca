//! Records that the guest's kernel would never post, and those that fail on the host.

use std::sync::Arc;

use pvisor_fs::{Caching, Memory};
use rustix::io::Errno;
use vm_memory::{Bytes, MmapRegion, VolatileMemory, VolatileSlice};
use zerocopy::IntoBytes;

use crate::abi::{GUEST_ID, InitIn, InitOut, Post, board, feature, op, set};
use crate::client::{Client, named, parse};
use crate::snapshot::Checkpoint;

const RING: usize = 4096;
const RING_SIZE: usize = 1 << 16;

struct Ram(MmapRegion);

impl Memory for Ram {
    fn slice(&self, address: u64, len: u64) -> Option<VolatileSlice<'_>> {
        self.0.get_slice(address as usize, len as usize).ok()
    }
}

struct Poster {
    client: Client,
    ram: Arc<Ram>,
    head: usize,
}

/// Whether the server takes a journal at these addresses.
fn offer(client: &Client, board: u64, ring: u64, size: u32) -> bool {
    let init = InitIn { major: 7, minor: 41, max_readahead: 0, flags: u32::MAX };
    let body = [init.as_bytes(), &[0xff; 4], [board, ring].as_bytes(), size.as_bytes()].concat();
    let reply: InitOut = parse(&client.call(op::INIT, 0, &body).unwrap());
    u64::from(reply.flags2) << 32 & feature::JOURNAL != 0
}

impl Poster {
    fn new(caching: Caching) -> Poster {
        let client = Client::new(caching);
        let ram = Arc::new(Ram(MmapRegion::new(RING + RING_SIZE).unwrap()));
        client.server.use_memory(ram.clone());
        assert!(offer(&client, 0, RING as u64, RING_SIZE as u32));
        client.node(1, "e");
        Poster { client, ram, head: 0 }
    }

    fn board(&self, field: usize) -> u32 {
        self.ram.0.as_volatile_slice().read_obj(field).unwrap()
    }

    fn post_bytes(&mut self, bytes: &[u8]) {
        let ram = self.ram.0.as_volatile_slice();
        for byte in bytes {
            ram.write_obj(*byte, RING + self.head % RING_SIZE).unwrap();
            self.head += 1;
        }
        ram.write_obj([self.head as u32; 2], board::HEAD).unwrap();
    }

    fn post(&mut self, post: Post, payload: &[u8]) {
        let mut bytes = [Post { len: payload.len() as u32, ..post }.as_bytes(), payload].concat();
        bytes.resize(bytes.len().next_multiple_of(8), 0);
        self.post_bytes(&bytes);
    }

    fn create(&mut self, dir: u64, name: &str, serial: u64, data: &[u8]) -> u64 {
        self.create_with(libc::O_TRUNC, dir, name, serial, data)
    }

    fn create_with(&mut self, flags: i32, dir: u64, name: &str, serial: u64, data: &[u8]) -> u64 {
        let (node, mode) = (GUEST_ID | serial, libc::S_IFREG | 0o644);
        let flags = (libc::O_WRONLY | flags) as u32;
        let file = Post { dir, node, value: node, mode, flags, ..Post::default() };
        self.post(Post { opcode: op::CREATE, ..file }, &named(&(), name));
        self.post(Post { opcode: op::WRITE, value: 0, ..file }, data);
        self.post(Post { opcode: op::RELEASE, ..file }, &[]);
        node
    }
}

#[test]
fn a_journal_outside_memory_or_of_an_odd_size_is_declined() {
    let Poster { client, .. } = Poster::new(Caching::Private);
    for (board, ring, size) in [(u64::MAX - 7, 0, 64), (4, 0, 64), (0, 8192, 1 << 16), (0, 0, 96)] {
        assert!(!offer(&client, board, ring, size), "{board} {ring} {size}");
    }
}

#[test]
fn the_guests_own_changes_are_not_reported_back_to_it() {
    let mut poster = Poster::new(Caching::Private);
    let (root, dir) = (poster.client.root, GUEST_ID | 9000);
    let mkdir = Post { opcode: op::MKDIR, dir: root, node: dir, mode: 0o40755, ..Post::default() };
    poster.post(mkdir, b"d\0");
    // Several times round the ring.
    for serial in 1..600 {
        let node = poster.create(root, "t", serial, b"data");
        let file = Post { dir: root, node, ..Post::default() };
        poster.post(Post { opcode: op::SETATTR, flags: set::MODE, mode: 0o600, ..file }, &[0; 16]);
        poster.post(Post { opcode: op::RENAME, value: dir, ..file }, b"t\0f\0");
        if serial % 50 == 0 {
            poster.client.server.before_output();
        }
    }
    poster.client.server.before_output();

    poster.client.on_host("[ \"$(stat -c '%a %Y' d/f) $(cat d/*)\" = '600 0 data' ]");
    assert_eq!(poster.client.changes(), []);
    assert_eq!(poster.board(board::TAIL), poster.head as u32);
}

#[test]
fn a_change_that_fails_is_reported_and_takes_no_good_file_with_it() {
    crate::enter_private_mounts();
    let mut poster = Poster::new(Caching::Private);
    let disk = poster.client.scratch.path().join("disk");
    let _mount = crate::Submount::new("tmpfs", &disk, "size=16k");
    std::fs::write(disk.join("precious"), "old").unwrap();
    let dir = poster.client.export("small", &disk, false);
    let precious = poster.client.node(dir, "precious");
    assert_eq!(poster.board(board::ROOMY), 0);

    let node = poster.create(dir, "new", 1, &[1; 20_000]);
    poster.post(
        Post { opcode: op::RENAME, dir, node, value: dir, ..Post::default() },
        b"new\0precious\0",
    );
    poster.post(Post { opcode: op::UNLINK, dir, node: precious, ..Post::default() }, b"precious\0");

    assert_eq!(poster.client.create(dir, "next"), Err(Errno::NOSPC));
    assert!(poster.client.create(dir, "next").is_ok());
    // The writer may not be the one who heard of it.
    let rename = [dir.as_bytes(), b"new\0precious\0"].concat();
    assert_eq!(poster.client.call(op::RENAME, dir, &rename), Err(Errno::NOSPC));
    assert_eq!(std::fs::read(disk.join("precious")).unwrap(), b"old");
    let changes = poster.client.changes();
    assert!(changes.iter().any(|(c, _)| (c.node, c.error) == (node, libc::ENOSPC as u32)));
    assert!(["new", "precious"].iter().all(|name| changes.iter().any(|(_, n)| n == name)));
    assert_eq!(poster.client.server.counters().lost, 3);
}

#[test]
fn a_change_that_the_host_overtakes_is_no_loss() {
    let mut poster = Poster::new(Caching::Private);
    poster.client.on_host("mkdir doomed");
    let (root, doomed) = (poster.client.root, poster.client.node(poster.client.root, "doomed"));
    poster.client.changes();
    poster.create(doomed, "f", 1, b"data");
    poster.create(root, "both", 2, b"guest");
    poster.create_with(libc::O_APPEND, root, "log", 3, b"guest");
    poster.client.on_host("rmdir doomed; echo from the host >both; printf host, >>log");

    assert_eq!(poster.client.server.counters().lost, 0);
    poster.client.on_host("[ $(cat both) = guest ]; [ $(cat log) = host,guest ]");
}

#[test]
fn a_write_to_a_file_that_the_host_moves_away_arrives_or_is_a_loss() {
    for (flags, lost, text) in [(libc::O_APPEND, 0, "ab"), (libc::O_TRUNC, 1, "a")] {
        let mut poster = Poster::new(Caching::Private);
        let node = poster.create_with(flags, poster.client.root, "log", 1, b"a");
        poster.client.server.drain();
        let file =
            Post { node, flags: (libc::O_WRONLY | libc::O_APPEND) as u32, ..Post::default() };
        poster.post(Post { opcode: op::OPEN, value: GUEST_ID | 2, ..file }, &[]);
        poster.post(Post { opcode: op::WRITE, value: 1, ..file }, b"b");
        poster.client.on_host("mkdir old; mv log old");

        assert_eq!(poster.client.server.counters().lost, lost);
        poster.client.on_host(&format!("[ $(cat old/log) = {text} ]"));
    }
}

#[test]
fn nothing_posted_changes_a_volume_or_a_read_only_export() {
    for (caching, read_only) in [(Caching::Shared, false), (Caching::Private, true)] {
        let mut poster = Poster::new(caching);
        let dir = poster.client.export("other", &poster.client.host, read_only);
        poster.create(dir, "f", 1, b"data");
        poster.client.server.drain();
        poster.client.on_host("[ ! -e f ]");
    }
}

#[test]
fn random_records_neither_crash_the_server_nor_leave_the_export() {
    let opcodes = [
        op::CREATE,
        op::MKDIR,
        op::SYMLINK,
        op::LINK,
        op::UNLINK,
        op::RMDIR,
        op::RENAME,
        op::WRITE,
        op::SETATTR,
        op::OPEN,
        op::OPENDIR,
        op::RELEASE,
        op::FORGET,
        op::READ,
    ];
    let names = ["a", "b", "c", "..", "../outside", "../victim", "", "out"];
    for seed in 0..10 {
        let (mut poster, mut random) =
            (Poster::new(Caching::Private), fastrand::Rng::with_seed(seed));
        poster.client.on_host("umask 22; echo safe >../victim; ln -s ../victim out");
        let known = [
            0,
            1,
            poster.client.root,
            poster.client.root,
            poster.client.node(poster.client.root, "out"),
        ];
        for _ in 0..1500 {
            let mut id = || match random.bool() {
                true => known[random.usize(..known.len())],
                false => GUEST_ID | random.u64(..12),
            };
            let (dir, node, value) = (id(), id(), id());
            let (time, mode, flags) = (random.i64(..), random.u32(..), random.u32(..));
            let opcode = opcodes[random.usize(..opcodes.len())];
            let mut name = || names[random.usize(..names.len())];
            let payload = format!("{}\0{}\0{:16}", name(), name(), "");
            let post = Post { opcode, dir, node, value, time, mode, flags, ..Post::default() };
            poster.post(post, payload.as_bytes());
            if random.u8(..50) == 0 {
                poster.post_bytes(&[random.u8(..); 100][..random.usize(..100)]);
            }
            if random.u8(..3) == 0 {
                // This takes the report of any loss, which would hold up the changes that follow.
                let _ = poster.client.call(op::FSYNC, 0, &[0; 16]);
            }
        }
        poster.client.server.drain();
        assert_eq!(poster.board(board::TAIL), poster.head as u32);
        poster.client.on_host(
            "cd ..; [ \"$(echo *) $(stat -c '%a %h' victim) $(cat victim)\" = 'host victim 644 1 safe' ]",
        );
    }
}

#[test]
fn a_journal_goes_on_from_where_it_was_saved() {
    let mut poster = Poster::new(Caching::Private);
    let root = poster.client.root;
    let node = poster.create(root, "before", 1, b"one");
    let checkpoint = Checkpoint::of(&poster.client);
    let copy = crate::snapshot::copy(&poster.client);

    poster.client.replace_server(Caching::Private, copy);
    poster.client.server.use_memory(poster.ram.clone());
    checkpoint.restore(&poster.client).unwrap();
    let board = [board::AWAKE, board::ROOMY, board::BEHIND].map(|field| poster.board(field));
    assert_eq!(board, [0, 0, 1]);
    poster.create(root, "after", 2, b"two");
    poster.client.server.before_output();

    poster.client.on_host("[ $(cat before after) = onetwo ]");
    let entry = poster.client.lookup(root, "before").unwrap();
    assert_eq!((entry.node, entry.attr.ino), (node, crate::abi::guest_ino(node)));
    assert_eq!(poster.client.server.counters().lost, 0);
}

#[test]
fn a_held_server_leaves_the_guests_memory_alone() {
    let mut poster = Poster::new(Caching::Private);
    let server = poster.client.server.clone();
    let mut held = server.hold(std::time::Instant::now()).unwrap();
    poster.client.on_host("touch news");
    held.save(&mut std::io::sink()).unwrap();
    poster.create(poster.client.root, "late", 1, b"data");

    std::thread::scope(|scope| {
        scope.spawn(|| server.before_output());
        let soon = std::time::Instant::now() + std::time::Duration::from_millis(20);
        assert!(server.hold(soon).is_none());
        let board = poster.ram.0.as_volatile_slice();
        assert_eq!(
            [board::TAIL, board::BEHIND].map(|at| board.read_obj::<u32>(at).unwrap()),
            [0; 2]
        );
        drop(held);
    });
    assert_eq!(poster.board(board::BEHIND), 1);
    assert_eq!(poster.board(board::TAIL), poster.head as u32);
}
