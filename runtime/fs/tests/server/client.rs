//! Plays the guest kernel, one raw request at a time.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::path::PathBuf;

use pvisor_fs::{Caching, Outcome, Server, Ticket};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use tempfile::TempDir;
use vm_memory::VolatileSlice;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::abi::{
    ChangeOut, CreateIn, EntryOut, InHeader, InitIn, OpenIn, OpenOut, OutHeader, TransferIn, op,
};

pub type Reply = Result<Vec<u8>, Errno>;

#[derive(Debug, PartialEq)]
pub enum Sent {
    Answered(Reply),
    Parked(Ticket),
    Silent,
}

pub struct Client {
    pub server: std::sync::Arc<Server>,
    /// The exported directory, and its node.
    pub host: PathBuf,
    pub root: u64,
    pub user: u32,
    pub last_unique: Cell<u64>,
    finished: RefCell<HashMap<Ticket, Reply>>,
    poll: Cell<Option<Ticket>>,
    pub scratch: TempDir,
}

pub fn named(fixed: &(impl IntoBytes + Immutable + ?Sized), name: &str) -> Vec<u8> {
    [fixed.as_bytes(), name.as_bytes(), &[0]].concat()
}

pub fn parse<T: FromBytes>(bytes: &[u8]) -> T {
    T::read_from_prefix(bytes).expect("the reply is too short").0
}

fn parse_reply(bytes: &[u8]) -> Reply {
    let (header, body) = OutHeader::read_from_prefix(bytes).unwrap();
    assert_eq!(header.len as usize, bytes.len());
    if header.error == 0 {
        return Ok(body.to_vec());
    }
    assert!(body.is_empty() && (-511..0).contains(&header.error), "{header:?}");
    Err(Errno::from_raw_os_error(-header.error))
}

impl Client {
    pub fn new(caching: Caching) -> Client {
        Client::with(caching, 1000)
    }

    pub fn with(caching: Caching, descriptors: usize) -> Client {
        let scratch = tempfile::tempdir().unwrap();
        let host = scratch.path().join("host");
        std::fs::create_dir(&host).unwrap();
        let mut client = Client {
            server: Server::new(caching, descriptors).unwrap().into(),
            host,
            root: 0,
            user: 0,
            last_unique: Cell::new(0),
            finished: RefCell::default(),
            poll: Cell::new(None),
            scratch,
        };
        client.init();
        client.root = client.export("e", &client.host, false);
        client
    }

    /// Puts a new server in the old one's place, with `host` as its export. Nothing is restored yet.
    pub fn replace_server(&mut self, caching: Caching, host: PathBuf) {
        self.server = Server::new(caching, 1000).unwrap().into();
        self.server.export("e", crate::reference(&host), false).unwrap();
        self.host = host;
    }

    /// Offers every feature.
    pub fn init(&self) {
        let offer = InitIn { major: 7, minor: 41, max_readahead: 0, flags: u32::MAX };
        self.call(op::INIT, 0, &[offer.as_bytes(), &[0xff; 48]].concat()).unwrap();
    }

    pub fn export(&self, name: &str, path: &std::path::Path, read_only: bool) -> u64 {
        self.server.export(name, crate::reference(path), read_only).unwrap();
        self.node(1, name)
    }

    /// Runs a script on the host, in the exported directory.
    #[track_caller]
    pub fn on_host(&self, script: &str) {
        let mut shell = std::process::Command::new("/bin/sh");
        assert!(shell.args(["-ec", script]).current_dir(&self.host).status().unwrap().success());
    }

    /// Sends bytes as they are, in pieces of `piece` bytes both ways.
    pub fn send_raw(&self, request: &mut [u8], room: usize, piece: usize) -> Sent {
        let mut reply = vec![0; room];
        let input: Vec<_> = request.chunks_mut(piece).map(VolatileSlice::from).collect();
        let output: Vec<_> = reply.chunks_mut(piece).map(VolatileSlice::from).collect();
        match self.server.handle(&input, &output) {
            Outcome::Done(0) => Sent::Silent,
            Outcome::Done(len) => Sent::Answered(parse_reply(&reply[..len])),
            Outcome::Parked(ticket) => Sent::Parked(ticket),
        }
    }

    pub fn request(&self, opcode: u32, node: u64, body: &[u8]) -> Vec<u8> {
        self.last_unique.set(self.last_unique.get() + 2);
        let (len, unique) = ((size_of::<InHeader>() + body.len()) as u32, self.last_unique.get());
        let (uid, gid) = (self.user, self.user);
        let header = InHeader { len, opcode, unique, node, uid, gid, ..Default::default() };
        [header.as_bytes(), body].concat()
    }

    pub fn send(&self, opcode: u32, node: u64, body: &[u8]) -> Sent {
        self.send_raw(&mut self.request(opcode, node, body), 16384, 1000)
    }

    /// The reply to a parked request, if it is there yet.
    pub fn finished(&self, ticket: Ticket) -> Option<Reply> {
        let replies = self.server.finished().into_iter();
        let mut finished = self.finished.borrow_mut();
        finished.extend(replies.map(|(ticket, bytes)| (ticket, parse_reply(&bytes))));
        finished.remove(&ticket)
    }

    pub fn is_woken_within(&self, tv_sec: i64) -> bool {
        let mut wakeup = [PollFd::from_borrowed_fd(self.server.wakeup_fd(), PollFlags::IN)];
        poll(&mut wakeup, Some(&Timespec { tv_sec, tv_nsec: 0 })).unwrap() == 1
    }

    pub fn wait(&self, ticket: Ticket) -> Reply {
        for _ in 0..300 {
            if let Some(reply) = self.finished(ticket) {
                return reply;
            }
            assert!(self.is_woken_within(30), "the server never woke for {ticket:?}");
        }
        panic!("{ticket:?} was never answered");
    }

    pub fn call(&self, opcode: u32, node: u64, body: &[u8]) -> Reply {
        match self.send(opcode, node, body) {
            Sent::Answered(reply) => reply,
            Sent::Parked(ticket) => self.wait(ticket),
            Sent::Silent => panic!("no reply to {}", op::name(opcode)),
        }
    }

    pub fn lookup(&self, dir: u64, name: &str) -> Result<EntryOut, Errno> {
        self.call(op::LOOKUP, dir, &named(&(), name)).map(|reply| parse(&reply))
    }

    #[track_caller]
    pub fn node(&self, dir: u64, path: &str) -> u64 {
        let node = path.split('/').fold(dir, |dir, name| self.lookup(dir, name).unwrap().node);
        assert_ne!(node, 0, "{path} does not exist");
        node
    }

    pub fn open(&self, node: u64, flags: i32) -> Result<OpenOut, Errno> {
        let open = OpenIn { flags: flags as u32, open_flags: 0 };
        self.call(op::OPEN, node, open.as_bytes()).map(|reply| parse(&reply))
    }

    /// Returns the node and the handle.
    pub fn create(&self, dir: u64, name: &str) -> Result<(u64, u64), Errno> {
        let create = CreateIn { flags: libc::O_RDWR as u32, mode: 0o644, ..Default::default() };
        let reply = self.call(op::CREATE, dir, &named(&create, name))?;
        Ok((parse(&reply), parse(&reply[size_of::<EntryOut>()..])))
    }

    pub fn write(&self, node: u64, handle: u64, offset: u64, data: &[u8]) -> Reply {
        let write = TransferIn { handle, offset, size: data.len() as u32, ..Default::default() };
        self.call(op::WRITE, node, &[write.as_bytes(), data].concat())
    }

    pub fn read(&self, node: u64, handle: u64) -> Reply {
        self.call(
            op::READ,
            node,
            TransferIn { handle, size: 4096, ..Default::default() }.as_bytes(),
        )
    }

    pub fn release(&self, node: u64, handle: u64) {
        self.call(op::RELEASE, node, [handle, 0, 0].as_bytes()).unwrap();
    }

    /// Takes and acknowledges every change that the server has for the guest.
    pub fn changes(&self) -> Vec<(ChangeOut, String)> {
        let mut changes = Vec::new();
        loop {
            let ticket = self.poll.take().unwrap_or_else(|| {
                let Sent::Parked(ticket) = self.send(op::AWAIT_CHANGES, 1, &[]) else { panic!() };
                ticket
            });
            let Some(batch) = self.finished(ticket) else {
                self.poll.set(Some(ticket));
                return changes;
            };
            let mut batch = &batch.unwrap()[..];
            while let Ok((change, rest)) = ChangeOut::read_from_prefix(batch) {
                let len = change.name_len as usize;
                changes.push((change, String::from_utf8_lossy(&rest[..len]).into_owned()));
                batch = &rest[len.next_multiple_of(8)..];
            }
        }
    }
}
