//! The wire format, from Linux's `include/uapi/linux/virtio_vsock.h`.

use serde::{Deserialize, Serialize};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const HOST_CID: u64 = 2;
/// No two guests share an address space, so all can have the first free address.
pub const GUEST_CID: u64 = 3;
pub const TYPE_STREAM: u16 = 1;
pub const HEADER_LEN: usize = size_of::<Header>();
pub const MAX_PAYLOAD: usize = 64 << 10;

pub mod op {
    pub const REQUEST: u16 = 1;
    pub const RESPONSE: u16 = 2;
    pub const RESET: u16 = 3;
    pub const SHUTDOWN: u16 = 4;
    pub const DATA: u16 = 5;
    pub const CREDIT_UPDATE: u16 = 6;
    pub const CREDIT_REQUEST: u16 = 7;
}

/// Flags of a shutdown: what its sender will do no more.
pub const NO_RECEIVE: u32 = 1;
pub const NO_SEND: u32 = 2;
pub const CLOSED: u32 = NO_RECEIVE | NO_SEND;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Ports {
    pub host: u32,
    pub guest: u32,
}

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    pub src_cid: U64,
    pub dst_cid: U64,
    pub src_port: U32,
    pub dst_port: U32,
    pub len: U32,
    pub kind: U16,
    pub op: U16,
    pub flags: U32,
    pub buf_alloc: U32,
    pub fwd_cnt: U32,
}

impl Header {
    pub fn to_guest(ports: Ports, op: u16) -> Self {
        Self {
            src_cid: HOST_CID.into(),
            dst_cid: GUEST_CID.into(),
            src_port: ports.host.into(),
            dst_port: ports.guest.into(),
            kind: TYPE_STREAM.into(),
            op: op.into(),
            ..Self::default()
        }
    }

    /// The ports of a packet from the guest.
    pub fn ports(&self) -> Ports {
        Ports { host: self.dst_port.get(), guest: self.src_port.get() }
    }
}
