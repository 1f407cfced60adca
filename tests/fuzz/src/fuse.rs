//! Requests, journal records, changes on the host and checkpoints, against a real file server.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use pvisor_fs::{Caching, Memory, Outcome, Saved, Server, Ticket};
use vm_memory::{Bytes, MmapRegion, VolatileMemory, VolatileSlice};
use zerocopy::FromBytes;

use crate::Target;
use crate::abi::*;
use crate::exports::{Exports, READ_ONLY, SECRET, WRITABLE};
use crate::forge::forge;
use crate::input::{Input, bytes, join};

pub const TARGET: Target = Target { run: |bytes| play(Input(bytes), Input(&[])), seeds };

const REQUEST: u8 = 0;
const POST: u8 = 1;
const HOST: u8 = 2;
const CHECKPOINT: u8 = 3;
const RAW_REQUEST: u8 = 4;
const POKE: u8 = 5;
const REST: u8 = 6;

/// The journal follows its board.
const RING: u64 = board::SIZE;
const RING_SIZE: u32 = 2048;
/// The byte that stands for the one opcode above 255.
const AWAIT_CHANGES: u32 = 0;

struct Ram(MmapRegion);

impl Memory for Ram {
    fn slice(&self, address: u64, len: u64) -> Option<VolatileSlice<'_>> {
        self.0.get_slice(address as usize, len as usize).ok()
    }
}

struct Guest {
    server: Arc<Server>,
    ram: Arc<Ram>,
    head: u32,
    unique: u64,
    /// The room for each reply that is yet to come.
    parked: HashMap<Ticket, usize>,
    successes: usize,
}

/// A node or handle. Those with the top bit are the guest's own.
fn id(input: &mut Input<'_>) -> u64 {
    let byte = u64::from(input.u8());
    (byte & 0x1f) | ((byte << 56) & GUEST_ID)
}

fn check_reply(reply: &[u8]) -> bool {
    let (header, body) = OutHeader::read_from_prefix(reply).unwrap();
    assert_eq!(header.len as usize, reply.len());
    assert!(header.error == 0 || (body.is_empty() && (-511..0).contains(&header.error)));
    assert!(!body.starts_with(SECRET), "a file outside the exports was read");
    header.error == 0
}

impl Guest {
    fn new(server: Arc<Server>) -> Self {
        let ram = Arc::new(Ram(MmapRegion::new(4096).unwrap()));
        server.use_memory(ram.clone());
        Self { server, ram, head: 0, unique: 0, parked: HashMap::new(), successes: 0 }
    }

    fn send(&mut self, mut request: Vec<u8>, room: usize, piece: usize) {
        let mut reply = vec![0; room];
        let input: Vec<_> = request.chunks_mut(piece).map(VolatileSlice::from).collect();
        let output: Vec<_> = reply.chunks_mut(piece).map(VolatileSlice::from).collect();
        match self.server.handle(&input, &output) {
            Outcome::Done(0) => {}
            Outcome::Done(len) => self.successes += usize::from(check_reply(&reply[..len])),
            Outcome::Parked(ticket) => _ = self.parked.insert(ticket, room),
        }
    }

    fn request(&mut self, mut step: Input<'_>) {
        let opcode = Some(step.u8().into()).filter(|&opcode| opcode != AWAIT_CHANGES);
        let (opcode, node) = (opcode.unwrap_or(op::AWAIT_CHANGES), id(&mut step));
        let user = step.choose(&[0, 1000, u32::MAX]);
        let (room, piece) = step.choose(&[(4200, 4096), (400, 33), (140, 7), (16, 16), (3, 64)]);
        self.unique += 1;
        let (len, unique) = ((size_of::<InHeader>() + step.0.len()) as u32, self.unique);
        let header =
            InHeader { len, opcode, unique, node, uid: user, gid: user, ..Default::default() };
        self.send(bytes![header, step.0], room, piece);
    }

    fn post(&mut self, mut step: Input<'_>) {
        let (is_due, opcode) = (step.u8() % 2 == 1, step.u8().into());
        let (dir, node, value) = (id(&mut step), id(&mut step), id(&mut step));
        let (uid, mode, flags) = (step.u8().into(), step.u32(), step.u32());
        let (time, len) = (step.u64() as i64, step.0.len() as u32);
        let post = Post { len, opcode, dir, node, value, time, mode, uid, gid: uid, flags };
        let mut record = bytes![post];
        push_name(&mut record, step.0);
        let ram = self.ram.0.as_volatile_slice();
        for byte in record {
            ram.write_obj(byte, RING as usize + (self.head % RING_SIZE) as usize).unwrap();
            self.head += 1;
        }
        ram.write_obj([self.head; 2], board::HEAD).unwrap();
        if is_due {
            self.server.before_output();
        }
    }

    /// Goes on with a new server, unless that refuses the state.
    fn move_to(&mut self, server: impl FnOnce() -> Arc<Server>, edits: Input<'_>) -> Option<()> {
        let mut contents = Vec::new();
        let saved = self.server.hold(Instant::now())?.save(&mut contents).ok()?;
        let saved = forge(&saved, edits)?;
        self.server = server();
        self.server.use_memory(self.ram.clone());
        self.server.restore(&saved, &mut &contents[..]).ok()
    }
}

/// `edits` are made to the state at each checkpoint.
pub(crate) fn play(mut input: Input<'_>, edits: Input<'_>) -> bool {
    let (exports, mut setup) = (Exports::new(), input.step());
    let (caching, descriptors) =
        (setup.choose(&[Caching::Private, Caching::Shared]), setup.choose(&[1000, 32]));
    let mut guest = Guest::new(exports.server(caching, descriptors));
    let mut checkpoints = 0..2;
    for mut step in input.steps() {
        match step.u8() % 8 {
            POST => guest.post(step),
            HOST => {
                exports.change(&mut step);
                guest.server.before_input();
            }
            CHECKPOINT if checkpoints.next().is_some() => {
                if guest.move_to(|| exports.server(caching, descriptors), edits).is_none() {
                    return false;
                }
            }
            RAW_REQUEST => guest.send(step.0.into(), 4200, 64),
            POKE => {
                let at = usize::from(step.u16()) % 4096;
                guest.ram.0.as_volatile_slice().offset(at).unwrap().copy_from(step.0);
                guest.server.drain();
            }
            REST => guest.server.rest(),
            _ => guest.request(step),
        }
        for (ticket, reply) in guest.server.finished() {
            // Forged state can have any reply waiting, which the device cuts to size.
            if edits.0.is_empty() {
                assert!(reply.len() <= guest.parked.remove(&ticket).expect("it was parked"));
                check_reply(&reply);
            }
        }
    }
    guest.server.close_journal();
    guest.successes >= 8
}

/// The body of an INIT that offers every feature, and a journal with its board at `board`.
pub(crate) fn offer(board: u64) -> Vec<u8> {
    let init = InitIn { major: MAJOR, minor: MINOR, max_readahead: 0, flags: u32::MAX };
    bytes![init, u32::MAX, board, (board + RING), RING_SIZE]
}

fn request(opcode: u32, node: u8, body: &[u8]) -> Vec<u8> {
    bytes![[REQUEST, opcode as u8, node, 0, 0], body]
}

fn post(opcode: u32, [dir, node, value]: [u8; 3], mode: u32, flags: u32, data: &[u8]) -> Vec<u8> {
    bytes![[POST, 0, opcode as u8, dir, node, value, 0], mode, flags, 7u64, data]
}

/// What every seed begins with.
fn start(shared: u8, root: u8) -> Vec<Vec<u8>> {
    let flags = if root == WRITABLE { libc::O_RDWR } else { libc::O_RDONLY } as u64;
    vec![
        vec![shared, shared],
        request(op::INIT, 0, &offer(0)),
        request(op::LOOKUP, 1, if root == WRITABLE { b"rw\0" } else { b"ro\0" }),
        request(op::LOOKUP, root, b"f\0"),
        request(op::LOOKUP, root, b"d\0"),
        request(op::LOOKUP, root, b"l\0"),
        request(op::LOOKUP, root, b"p\0"),
        request(op::OPEN, FILE, &bytes![flags]),
        request(op::OPENDIR, root, &[0; 8]),
        request(AWAIT_CHANGES, 1, &[]),
    ]
}

fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = with_checkpoints();
    for (shared, root) in [(0, WRITABLE), (1, WRITABLE), (0, READ_ONLY)] {
        seeds.extend(scenes(root).map(|scene| join(&[start(shared, root), scene].concat())));
    }
    seeds
}

/// Each scene, before and after a checkpoint.
pub(crate) fn with_checkpoints() -> Vec<Vec<u8>> {
    let (save, end) = ([vec![CHECKPOINT]], [request(op::DESTROY, 0, &[])]);
    let twice =
        |shared, scene: &[_]| join(&[&start(shared, WRITABLE), scene, &save, scene, &end].concat());
    scenes(WRITABLE).iter().flat_map(|scene| [twice(0, scene), twice(1, scene)]).collect()
}

/// The state and the contents of a server whose guest has written to a file without a name.
pub(crate) fn saved() -> (Saved, Vec<u8>) {
    let (exports, mut contents) = (Exports::new(), Vec::new());
    let mut guest = Guest::new(exports.server(Caching::Shared, 32));
    let create = CreateIn { flags: libc::O_RDWR as u32, ..Default::default() };
    for step in [
        request(op::INIT, 0, &offer(u64::from(u32::MAX))),
        request(op::LOOKUP, WRITABLE, b"d\0"),
        request(op::TMPFILE, WRITABLE, &bytes![create, b"/\0"]),
        request(
            op::WRITE,
            5,
            &bytes![TransferIn { handle: 1, size: 4, ..Default::default() }, b"data"],
        ),
    ] {
        guest.request(Input(&step[1..]));
    }
    let saved = guest.server.hold(Instant::now()).unwrap().save(&mut contents).unwrap();
    assert!(!contents.is_empty());
    (saved, contents)
}

/// The nodes that the start of a seed looks up. The file has handle 1 and the root has handle 2.
const FILE: u8 = 4;
const DIR: u8 = 5;
const LINK: u8 = 6;

fn scenes(root: u8) -> [Vec<Vec<u8>>; 6] {
    let transfer = |handle, size| TransferIn { handle, size, ..Default::default() };
    let lock = |owner, kind: i32, flags| {
        let lock = FileLock { start: owner, end: 9, kind: kind as u32, pid: 1 };
        bytes![LockIn { handle: 1, owner, lock, flags, padding: 0 }]
    };
    let (file, dir) = (u64::from(FILE), u64::from(DIR));
    let create = CreateIn { flags: libc::O_RDWR as u32, mode: 0o644, ..Default::default() };
    let valid = set::MODE | set::UID | set::SIZE | set::MTIME;
    let attributes = SetattrIn { valid, size: 9, mode: 0o4755, uid: 1, ..Default::default() };
    let copy = CopyIn {
        handle: 1,
        to_node: file,
        to_handle: 1,
        to_offset: 9,
        length: 2,
        ..Default::default()
    };
    let (made, made_dir, writes) = (0x81, 0x82, libc::O_RDWR as u32);
    let names = vec![
        request(op::CREATE, root, &bytes![create, b"n\0"]),
        request(op::TMPFILE, DIR, &bytes![create, b"/\0"]),
        request(op::MKDIR, DIR, &bytes![[0o755u32, 0], b"m\0"]),
        request(op::MKNOD, root, &bytes![[libc::S_IFSOCK, 0, 0, 0], b"s\0"]),
        request(op::SYMLINK, root, b"m\0../out/f\0"),
        request(op::LINK, DIR, &bytes![file, b"n\0"]),
        request(op::RENAME, root, &bytes![dir, b"n\0n\0"]),
        request(op::RENAME2, root, &bytes![dir, 2u64, b"l\0m\0"]),
        request(op::UNLINK, DIR, b"n\0"),
        request(op::RMDIR, root, b"l\0"),
        request(op::BATCH_FORGET, 0, &bytes![[1, dir, 1]]),
    ];
    let data = vec![
        request(op::WRITE, FILE, &bytes![transfer(1, 4), b"data"]),
        request(op::READ, FILE, &bytes![transfer(1, 99)]),
        request(op::FALLOCATE, FILE, &bytes![[1u64, 4096, 4096, 0]]),
        request(op::COPY_FILE_RANGE, FILE, &bytes![copy]),
        request(op::LSEEK, FILE, &bytes![[1, 0, libc::SEEK_HOLE as u64]]),
        request(op::UNLINK, root, b"f\0"),
        request(op::UNLINK, DIR, b"f\0"),
        request(op::FSYNC, FILE, &bytes![[1u64, 0]]),
        request(op::SYNCFS, root, &[0; 8]),
    ];
    let metadata = vec![
        request(op::READDIR, root, &bytes![TransferIn { offset: 1, ..transfer(2, 400) }]),
        request(op::READDIRPLUS, root, &bytes![transfer(2, 400)]),
        request(op::READDIR, root, &bytes![transfer(2, 64)]),
        request(op::GETATTR, FILE, &[0; 16]),
        request(op::SETATTR, FILE, &bytes![attributes]),
        request(op::SETXATTR, FILE, &bytes![[1u32, 0, 0, 0], b"user.a\0v"]),
        request(op::GETXATTR, FILE, &bytes![64u64, b"system.posix_acl_access\0"]),
        request(op::LISTXATTR, FILE, &bytes![64u64]),
        request(op::REMOVEXATTR, FILE, b"security.capability\0"),
        request(op::CREATE, LINK, &bytes![create, b"n\0"]),
        request(op::READLINK, LINK, &[]),
        request(op::STATFS, root, &[]),
        request(op::FORGET, LINK, &bytes![1u64]),
    ];
    let locks = vec![
        request(op::SETLK, FILE, &lock(1, libc::F_WRLCK, 0)),
        request(op::GETLK, FILE, &lock(2, libc::F_RDLCK, 0)),
        request(op::SETLKW, FILE, &lock(2, libc::F_RDLCK, 0)),
        request(op::SETLKW, FILE, &lock(3, libc::F_WRLCK, 0)),
        request(op::INTERRUPT, 0, &bytes![13u64]),
        request(op::SETLK, FILE, &lock(4, libc::F_WRLCK, LK_FLOCK)),
        request(op::FLUSH, FILE, &bytes![[1u64, 0, 1]]),
        request(op::RELEASEDIR, root, &bytes![[2u64, 0, 0]]),
    ];
    let journal = vec![
        post(op::MKDIR, [root, made_dir, 0], libc::S_IFDIR | 0o755, 0, b"m\0"),
        post(op::CREATE, [root, made, made], libc::S_IFREG | 0o644, writes, b"n\0"),
        post(op::WRITE, [0, made, 0], 0, 0, b"data"),
        post(op::SETATTR, [0, made, 0], 0o600, valid, &[1; 16]),
        post(op::RELEASE, [0, made, made], 0, 0, &[]),
        post(op::LINK, [DIR, made, 0], 0, 0, b"n\0"),
        post(op::RENAME, [root, made, made_dir], 0, 0, b"n\0f\0"),
        post(op::SYMLINK, [made_dir, 0x83, 0], libc::S_IFLNK, 0, b"l\0../../out\0"),
        post(op::OPEN, [0, FILE, 0x84], 0, writes, &[]),
        post(op::UNLINK, [made_dir, made, 0], 0, 0, b"f\0"),
        post(op::FORGET, [0, made, 1], 0, 0, &[]),
        vec![REST],
    ];
    let host = vec![
        vec![HOST, 5, 0, 0],
        request(AWAIT_CHANGES, 1, &[]),
        vec![HOST, 1, 1, 2],
        request(op::LOOKUP, DIR, b"f\0"),
        vec![HOST, 0, 0, 3],
        vec![HOST, 3, 0, 0, 1],
        request(AWAIT_CHANGES, 1, &[]),
        request(op::OPEN, FILE, &bytes![2u64]),
        vec![HOST, 2, 2, 0],
    ];
    [names, data, metadata, locks, journal, host]
}
