//! As much of rtnetlink as it takes to copy a namespace's layout.
//!
//! Most attributes pass from the host's kernel to the guest's unread, so they stay bytes here.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::{Errno, retry_on_intr};
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

pub const CREATE: u16 = libc::NLM_F_CREATE as u16;
pub const EXCLUSIVE: u16 = libc::NLM_F_EXCL as u16;
pub const APPEND: u16 = libc::NLM_F_APPEND as u16;

/// The size of `struct nlmsghdr`.
const HEADER: usize = 16;
/// The size of `struct ifinfomsg`.
const LINK_HEADER: usize = 16;
/// The kernel fills no more than this for one read of a dump.
const LARGEST_REPLY: usize = 32 << 10;

// From linux/if_link.h.
const IFLA_INET6_ADDR_GEN_MODE: u16 = 8;
const IN6_ADDR_GEN_MODE_NONE: u8 = 1;

/// A socket in the network namespace of the thread that opened it.
pub struct Netlink(OwnedFd);

impl Netlink {
    /// `groups` is a mask of the notifications to receive. A socket with any makes no requests.
    pub fn open(groups: u32) -> io::Result<Self> {
        let socket =
            net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
        net::bind(&socket, &SocketAddrNetlink::new(0, groups))?;
        Ok(Self(socket))
    }

    /// Discards the notifications that have arrived, and tells whether there were any.
    pub fn drain(&self) -> bool {
        let next = || net::recv(&self.0, &mut [0u8; 1][..], RecvFlags::DONTWAIT).map(drop);
        std::iter::repeat_with(next)
            .take_while(|got| matches!(got, Ok(()) | Err(Errno::NOBUFS)))
            .count()
            > 0
    }

    pub fn change(&self, kind: u16, flags: u16, request: &Message) -> Result<(), Errno> {
        self.exchange(kind, flags | libc::NLM_F_ACK as u16, request, |_| {}).map(drop)
    }

    /// What `parse` makes of each object of a kind, at one moment.
    pub fn dump<T>(
        &self,
        kind: u16,
        mut parse: impl FnMut(&[u8]) -> Option<T>,
    ) -> Result<Vec<T>, Errno> {
        // Zeros select everything, whichever header they stand for.
        let request = Message::new(&[0; LINK_HEADER]);
        let mut attempts = 0;
        loop {
            let mut found = Vec::new();
            let flags = libc::NLM_F_DUMP as u16;
            let consistent =
                self.exchange(kind, flags, &request, |body| found.extend(parse(body)))?;
            attempts += 1;
            if consistent || attempts == 8 {
                return Ok(found);
            }
        }
    }

    pub fn link_named(&self, name: &[u8]) -> Result<LinkInfo, Errno> {
        let request = Message::link(0, false).text(libc::IFLA_IFNAME, name);
        let mut found = None;
        let flags = libc::NLM_F_ACK as u16;
        self.exchange(libc::RTM_GETLINK, flags, &request, |body| found = LinkInfo::parse(body))?;
        found.ok_or(Errno::NODEV)
    }

    /// Stops a link that is still down from giving itself an IPv6 address.
    pub fn forbid_own_address(&self, index: u32) -> Result<(), Errno> {
        let mode = Message::default().with(IFLA_INET6_ADDR_GEN_MODE, &[IN6_ADDR_GEN_MODE_NONE]);
        let families = Message::default().nest(libc::AF_INET6 as u16, mode);
        let request = Message::link(index, false).nest(libc::IFLA_AF_SPEC, families);
        match self.change(libc::RTM_SETLINK, 0, &request) {
            Err(Errno::AFNOSUPPORT) => Ok(()),
            other => other,
        }
    }

    /// Returns false if the objects changed while they were being listed.
    fn exchange(
        &self,
        kind: u16,
        flags: u16,
        request: &Message,
        mut each: impl FnMut(&[u8]),
    ) -> Result<bool, Errno> {
        let mut buffer = Vec::with_capacity(LARGEST_REPLY);
        buffer.extend(((HEADER + request.0.len()) as u32).to_ne_bytes());
        buffer.extend(kind.to_ne_bytes());
        buffer.extend((flags | libc::NLM_F_REQUEST as u16).to_ne_bytes());
        buffer.extend([0; 8]);
        buffer.extend(&request.0);
        retry_on_intr(|| net::send(&self.0, &buffer, SendFlags::empty()))?;

        let mut consistent = true;
        loop {
            buffer.clear();
            retry_on_intr(|| {
                net::recv(&self.0, rustix::buffer::spare_capacity(&mut buffer), RecvFlags::empty())
            })?;
            let mut rest = &buffer[..];
            while let Some(length) = number(rest, 0) {
                let body = rest.get(HEADER..length as usize).ok_or(Errno::BADMSG)?;
                let field = |at| i32::from(u16::from_ne_bytes([rest[at], rest[at + 1]]));
                consistent &= field(6) & libc::NLM_F_DUMP_INTR == 0;
                if matches!(field(4), libc::NLMSG_ERROR | libc::NLMSG_DONE) {
                    return match number(body, 0).unwrap_or(0) as i32 {
                        0.. => Ok(consistent),
                        negated => Err(Errno::from_raw_os_error(-negated)),
                    };
                }
                each(body);
                rest = rest.get((length as usize).next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }
}

impl AsFd for Netlink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A fixed header, if any, and then attributes.
#[derive(Clone, Debug, Default)]
pub struct Message(pub Vec<u8>);

impl Message {
    pub fn new(header: &[u8]) -> Self {
        Self(header.to_vec())
    }

    /// Begins a request about a link, which it brings up if asked to.
    pub fn link(index: u32, up: bool) -> Self {
        let flags = if up { libc::IFF_UP as u32 } else { 0 };
        Self([0, index, flags, flags].map(u32::to_ne_bytes).concat())
    }

    pub fn with(mut self, kind: u16, value: &[u8]) -> Self {
        self.0.extend((4 + value.len() as u16).to_ne_bytes());
        self.0.extend(kind.to_ne_bytes());
        self.0.extend(value);
        self.0.resize(self.0.len().next_multiple_of(4), 0);
        self
    }

    pub fn number(self, kind: u16, value: u32) -> Self {
        self.with(kind, &value.to_ne_bytes())
    }

    pub fn text(self, kind: u16, value: &[u8]) -> Self {
        self.with(kind, &[value, b"\0"].concat())
    }

    pub fn nest(self, kind: u16, inner: Self) -> Self {
        self.with(kind | libc::NLA_F_NESTED as u16, &inner.0)
    }

    /// Appends those of `attributes` whose kind is `wanted`.
    pub fn copy(self, attributes: Attributes<'_>, wanted: &[u16]) -> Self {
        attributes
            .filter(|(kind, _)| wanted.contains(kind))
            .fold(self, |message, (kind, value)| message.with(kind, value))
    }
}

/// Yields each attribute's kind and value.
#[derive(Clone)]
pub struct Attributes<'a>(pub &'a [u8]);

impl<'a> Attributes<'a> {
    pub fn get(&self, wanted: u16) -> Option<&'a [u8]> {
        self.clone().find(|(kind, _)| *kind == wanted).map(|(_, value)| value)
    }

    pub fn number(&self, wanted: u16) -> Option<u32> {
        number(self.get(wanted)?, 0)
    }

    pub fn text(&self, wanted: u16) -> Option<&'a [u8]> {
        self.get(wanted)?.split(|byte| *byte == 0).next()
    }
}

impl<'a> Iterator for Attributes<'a> {
    type Item = (u16, &'a [u8]);

    fn next(&mut self) -> Option<Self::Item> {
        let [a, b, c, d] = *self.0.first_chunk()?;
        let length = usize::from(u16::from_ne_bytes([a, b]));
        let value = self.0.get(4..length)?;
        self.0 = self.0.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some((u16::from_ne_bytes([c, d]) & libc::NLA_TYPE_MASK as u16, value))
    }
}

pub fn number(bytes: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?))
}

#[derive(Clone, Debug)]
pub struct LinkInfo {
    pub index: u32,
    pub name: Vec<u8>,
    /// Only Ethernet links have one.
    pub mac: Option<[u8; 6]>,
    pub mtu: u32,
    pub up: bool,
    /// Whether it is a port of a bridge or bond.
    pub is_port: bool,
    /// Whether software made it, as opposed to a device's driver.
    pub is_virtual: bool,
}

impl LinkInfo {
    pub fn parse(body: &[u8]) -> Option<Self> {
        let attributes = Attributes(body.get(LINK_HEADER..)?);
        let ethernet = u16::from_ne_bytes([body[2], body[3]]) == libc::ARPHRD_ETHER;
        let address = attributes.get(libc::IFLA_ADDRESS).filter(|_| ethernet);
        Some(Self {
            index: number(body, 4)?,
            name: attributes.text(libc::IFLA_IFNAME)?.to_vec(),
            mac: address.and_then(|bytes| bytes.try_into().ok()),
            mtu: attributes.number(libc::IFLA_MTU)?,
            up: number(body, 8)? & libc::IFF_UP as u32 != 0,
            is_port: attributes.get(libc::IFLA_MASTER).is_some(),
            is_virtual: attributes.get(libc::IFLA_LINKINFO).is_some(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn attributes_of_any_length_read_back() {
        let values: Vec<Vec<u8>> = (0..9).map(|length| vec![length; length.into()]).collect();
        let message = (1..).zip(&values).fold(Message::default(), |m, (kind, v)| m.with(kind, v));
        let read: Vec<_> = Attributes(&message.0).map(|(_, value)| value.to_vec()).collect();
        assert_eq!(read, values);
    }

    #[test]
    fn a_dump_and_a_lookup_agree_on_the_loopback_device() {
        let netlink = Netlink::open(0).unwrap();
        let links = netlink.dump(libc::RTM_GETLINK, LinkInfo::parse).unwrap();
        let lo = netlink.link_named(b"lo").unwrap();
        assert_eq!((lo.index, lo.mac), (1, None));
        assert!(links.iter().any(|link| link.index == 1 && link.name == b"lo"));
        assert_eq!(netlink.link_named(b"no-such-link").unwrap_err(), Errno::NODEV);
    }
}
