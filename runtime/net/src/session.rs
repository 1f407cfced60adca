//! The connection to the guest's relay, and the event queue that every socket here is on.
//!
//! Nothing in it blocks, so a guest that stops reading holds up neither the thread nor its own sends.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use pvisor_protocol::net::{Answer, ToGuest};
use pvisor_protocol::{GUEST_PORT, Open};
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Machine;

/// Room for the largest datagram.
const MAX_INCOMING: usize = 66 << 10;
/// Datagrams are dropped while this much waits for the guest.
const CONGESTED: usize = 256 << 10;
/// Only a guest that keeps asking and never reads gets this far.
const MAX_OUTGOING: usize = 4 << 20;

/// What an event is about. A number tells sockets of one kind apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    Bell,
    Guest,
    Netlink,
    Mirror(u64),
    Dial(u64),
    Flow(u64),
    Unix(u64),
    /// Answers to DNS queries.
    Names,
}

impl Source {
    fn encode(self) -> u64 {
        match self {
            Self::Bell => 0,
            Self::Guest => 1,
            Self::Netlink => 2,
            Self::Mirror(number) => number << 3 | 3,
            Self::Dial(number) => number << 3 | 4,
            Self::Flow(number) => number << 3 | 5,
            Self::Unix(number) => number << 3 | 6,
            Self::Names => 7,
        }
    }

    fn decode(data: u64) -> Self {
        match data & 7 {
            0 => Self::Bell,
            1 => Self::Guest,
            2 => Self::Netlink,
            3 => Self::Mirror(data >> 3),
            4 => Self::Dial(data >> 3),
            5 => Self::Flow(data >> 3),
            6 => Self::Unix(data >> 3),
            _ => Self::Names,
        }
    }
}

pub struct Session {
    pub machine: Arc<dyn Machine>,
    epoll: OwnedFd,
    socket: UnixStream,
    incoming: Vec<u8>,
    /// How much of `incoming` has been handed out.
    taken: usize,
    outgoing: VecDeque<u8>,
    wants_room: bool,
    numbers: u64,
}

impl Session {
    pub fn open(machine: Arc<dyn Machine>, container: String) -> io::Result<Self> {
        let (socket, far) = UnixStream::pair()?;
        machine.connect(GUEST_PORT, far.into());
        let mut session = Self {
            machine,
            epoll: epoll::create(CreateFlags::CLOEXEC)?,
            socket,
            incoming: Vec::new(),
            taken: 0,
            outgoing: VecDeque::new(),
            wants_room: false,
            numbers: 0,
        };
        session.watch(&session.socket, Source::Guest, EventFlags::IN)?;
        session.enqueue(&Open::Network { container });
        session.flush()?;
        Ok(session)
    }

    /// A number that is never given out again.
    pub fn number(&mut self) -> u64 {
        self.numbers += 1;
        self.numbers
    }

    pub fn watch(&self, fd: impl AsFd, source: Source, flags: EventFlags) -> Result<(), Errno> {
        epoll::add(&self.epoll, fd, EventData::new_u64(source.encode()), flags)
    }

    pub fn unwatch(&self, fd: impl AsFd) {
        let _ = epoll::delete(&self.epoll, fd);
    }

    pub fn wait(&self, limit: Option<Duration>) -> io::Result<Vec<Source>> {
        let limit = limit.and_then(|limit| limit.try_into().ok());
        let mut events = Vec::with_capacity(32);
        match epoll::wait(&self.epoll, spare_capacity(&mut events), limit.as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(errno) => return Err(errno.into()),
        }
        Ok(events.iter().map(|event| Source::decode({ event.data }.u64())).collect())
    }

    pub fn send(&mut self, message: ToGuest) {
        let may_be_lost = matches!(message, ToGuest::Datagram(_) | ToGuest::Undeliverable { .. });
        if may_be_lost && self.outgoing.len() >= CONGESTED {
            // A failure shows again at the next flush.
            let _ = self.flush();
        }
        if !may_be_lost || self.outgoing.len() < CONGESTED {
            self.enqueue(&message);
        }
    }

    pub fn answer(&mut self, question: u64, outcome: Result<Answer, Errno>) {
        let answer = outcome.unwrap_or_else(|errno| Answer::Failed(errno.raw_os_error()));
        self.send(ToGuest::Answer(question, answer));
    }

    fn enqueue(&mut self, message: &impl Serialize) {
        let body = postcard::to_stdvec(message).expect("a message is plain data");
        self.outgoing.extend((body.len() as u32).to_le_bytes());
        self.outgoing.extend(body);
    }

    pub fn flush(&mut self) -> io::Result<()> {
        while !self.outgoing.is_empty() {
            let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
            match net::send(&self.socket, self.outgoing.as_slices().0, flags) {
                Ok(count) => drop(self.outgoing.drain(..count)),
                Err(Errno::AGAIN) => break,
                Err(errno) => return Err(errno.into()),
            }
        }
        if self.outgoing.len() > MAX_OUTGOING {
            return Err(io::Error::other("the guest has stopped reading"));
        }
        if self.wants_room == self.outgoing.is_empty() {
            self.wants_room = !self.wants_room;
            let room = if self.wants_room { EventFlags::OUT } else { EventFlags::empty() };
            let data = EventData::new_u64(Source::Guest.encode());
            epoll::modify(&self.epoll, &self.socket, data, EventFlags::IN | room)?;
            self.outgoing.shrink_to(4096);
        }
        Ok(())
    }

    /// Reads once. Call [`Self::message`] until it has nothing before reading again.
    pub fn read(&mut self) -> io::Result<()> {
        self.incoming.drain(..std::mem::take(&mut self.taken));
        self.incoming.reserve(16 << 10);
        match net::recv(&self.socket, spare_capacity(&mut self.incoming), RecvFlags::DONTWAIT) {
            Ok((0, _)) => Err(io::Error::new(io::ErrorKind::UnexpectedEof, "connection closed")),
            Ok(_) | Err(Errno::AGAIN) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }

    pub fn message<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        let Some((header, rest)) = self.incoming[self.taken..].split_first_chunk() else {
            return Ok(None);
        };
        let length = u32::from_le_bytes(*header) as usize;
        if length > MAX_INCOMING {
            let problem = format!("a message of {length} bytes; the limit is {MAX_INCOMING}");
            return Err(io::Error::new(io::ErrorKind::InvalidData, problem));
        }
        let Some(body) = rest.get(..length) else { return Ok(None) };
        self.taken += 4 + length;
        let message = postcard::from_bytes(body);
        message.map(Some).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
    }
}
