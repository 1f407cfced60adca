//! The session that joins one host network namespace to its twin in the guest.
//!
//! The host opens every connection here too. For a relayed stream the guest names a vsock port on
//! which it waits for that stream alone, and the host splices its own socket to that port.

pub mod netlink;
pub mod packet;
pub mod records;
pub mod socket;

use std::net::SocketAddr;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

/// The ephemeral ports of the host's side of a tapped interface. The guest picks none of them.
pub const HOST_PORTS: RangeInclusive<u16> = 61000..=65535;

/// The device group of the guest's links that have no tap.
pub const RELAYED_GROUP: u32 = 0x7076;

/// The index of `lo` in every namespace.
pub const LOOPBACK: u32 = 1;

#[derive(Debug, Serialize, Deserialize)]
pub enum ToGuest {
    /// The whole layout, each time. Answered by [`ToHost::Configured`].
    Configure(Layout),
    Answer(u64, Answer),
    /// A connection to a mirrored listener. Answered by a [`ToHost::Deliver`] with the same number.
    Accepted(u64, Arrival),
    Datagram(Datagram),
    /// A datagram of the guest's met this errno.
    Undeliverable {
        from: SocketAddr,
        to: SocketAddr,
        errno: i32,
    },
    /// The last container has exited. Answered by [`ToHost::Finished`] once its data has left.
    Finish,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ToHost {
    /// Success lists the entries that the guest's kernel rejected.
    Configured(Result<Vec<String>, String>),
    /// Answered by a [`ToGuest::Answer`] with the same number.
    Ask(u64, Question),
    /// The socket with this number is gone.
    Closed(u64),
    /// The vsock port that waits for an accepted connection, unless the guest refuses it.
    Deliver(u64, Option<u32>),
    Datagram(Datagram),
    Finished,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Question {
    Bind(Binding),
    /// Binds too, if the socket is new.
    Listen(Binding),
    /// `path` is below the root of the shared file system.
    BindUnix {
        socket: u64,
        kind: Kind,
        inode: u64,
        path: Vec<u8>,
    },
    ListenUnix {
        socket: u64,
    },
    Dial {
        to: SocketAddr,
        vsock_port: u32,
    },
    DialUnix {
        kind: Kind,
        inode: u64,
        user: User,
        vsock_port: u32,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Answer {
    Done,
    Failed(i32),
    /// The file that was dialled is the mirror of this socket of the guest's.
    Own(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Kind {
    Stream,
    Datagram,
    Sequenced,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Binding {
    pub socket: u64,
    pub kind: Kind,
    pub address: SocketAddr,
    pub v6_only: bool,
    pub reuse: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Arrival {
    Tcp { peer: SocketAddr, local: SocketAddr },
    Unix { socket: u64, kind: Kind, user: User },
}

/// Effective ids, as the other end of a unix socket learns them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
}

/// IPv4 addresses are never mapped into IPv6 here.
#[derive(Debug, Serialize, Deserialize)]
pub struct Datagram {
    pub from: SocketAddr,
    pub to: SocketAddr,
    #[serde(with = "serde_bytes")]
    pub data: Vec<u8>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout {
    /// All but `lo`.
    pub links: Vec<Link>,
    /// In an order in which they can be added.
    pub entries: Vec<Entry>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Link {
    /// The host's index.
    pub index: u32,
    pub name: Vec<u8>,
    pub mac: Option<[u8; 6]>,
    pub mtu: u32,
    /// Without one the link carries no frames, and its TCP and UDP are relayed.
    pub vlan: Option<u16>,
}

/// An address, route, rule or neighbour, as the netlink request that adds it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Entry {
    /// The request's `RTM_NEW*` type.
    pub kind: u16,
    /// The host's index of its link. The guest puts its own into the request.
    pub link: Option<u32>,
    #[serde(with = "serde_bytes")]
    pub request: Vec<u8>,
}
