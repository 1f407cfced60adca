//! `sendmsg` and `recvmsg` with the control messages of IP, which `rustix` does not know.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};

use pvisor_protocol::net::netlink::number;
use pvisor_protocol::net::socket::errno;
use rustix::io::Errno;
use rustix::net::SocketAddrAny;

/// `struct cmsghdr`: a `usize` length, then the level and the type.
const HEADER: usize = size_of::<libc::cmsghdr>();
const WORD: usize = size_of::<usize>();

pub struct Received {
    /// The sender, or for an error the destination that failed.
    pub address: SocketAddr,
    pub destination: Option<IpAddr>,
    pub errno: Option<i32>,
    pub data: Vec<u8>,
}

fn header(name: (*mut u8, usize), data: &mut libc::iovec, control: &mut [u8]) -> libc::msghdr {
    // SAFETY: zeros are a valid `msghdr`.
    let mut header: libc::msghdr = unsafe { std::mem::zeroed() };
    (header.msg_name, header.msg_namelen) = (name.0.cast(), name.1 as _);
    (header.msg_iov, header.msg_iovlen) = (data, 1);
    (header.msg_control, header.msg_controllen) = (control.as_mut_ptr().cast(), control.len() as _);
    header
}

pub fn send(
    fd: &OwnedFd,
    source: Option<IpAddr>,
    to: SocketAddr,
    data: &[u8],
) -> Result<(), Errno> {
    let entry = |level: i32, kind: i32, value: &[u8]| {
        let length = (HEADER + value.len()).to_ne_bytes();
        [&length[..], &level.to_ne_bytes(), &kind.to_ne_bytes(), value].concat()
    };
    // These are `struct in_pktinfo` and `struct in6_pktinfo`.
    let mut control = match source {
        Some(IpAddr::V4(ip)) => {
            entry(libc::SOL_IP, libc::IP_PKTINFO, &[[0; 4], ip.octets(), [0; 4]].concat())
        }
        Some(IpAddr::V6(ip)) => {
            entry(libc::SOL_IPV6, libc::IPV6_PKTINFO, &[&ip.octets()[..], &[0; 4]].concat())
        }
        None => Vec::new(),
    };
    let to = SocketAddrAny::from(to);
    let mut data = libc::iovec { iov_base: data.as_ptr().cast_mut().cast(), iov_len: data.len() };
    let name = (to.as_ptr().cast_mut().cast(), to.addr_len() as usize);
    let header = header(name, &mut data, &mut control);
    // SAFETY: the header describes buffers that outlive the call, which only reads them.
    let sent = unsafe { libc::sendmsg(fd.as_raw_fd(), &header, 0) };
    if sent < 0 { Err(errno(&io::Error::last_os_error())) } else { Ok(()) }
}

pub fn receive(fd: &OwnedFd, flags: i32) -> Result<Received, Errno> {
    let mut data = Vec::<u8>::with_capacity(1 << 16);
    let (mut name, mut control) = ([0u8; size_of::<libc::sockaddr_in6>()], [0; 256]);
    let mut room = libc::iovec { iov_base: data.as_mut_ptr().cast(), iov_len: data.capacity() };
    let mut header = header((name.as_mut_ptr(), name.len()), &mut room, &mut control);
    // SAFETY: the header describes writable buffers that outlive the call.
    let length = unsafe { libc::recvmsg(fd.as_raw_fd(), &mut header, flags & !libc::MSG_TRUNC) };
    let length = usize::try_from(length).map_err(|_| errno(&io::Error::last_os_error()))?;
    // SAFETY: without MSG_TRUNC the result is the number of bytes that the kernel wrote.
    unsafe { data.set_len(length) };

    let v4 = i32::from(u16::from_ne_bytes([name[0], name[1]])) == libc::AF_INET;
    let ip = if v4 { ip_at::<4>(&name, 4) } else { ip_at::<16>(&name, 8) };
    let address = SocketAddr::new(ip.ok_or(Errno::INVAL)?, u16::from_be_bytes([name[2], name[3]]));
    let mut received = Received { address, destination: None, errno: None, data };

    let mut rest = &control[..header.msg_controllen as _];
    while let Some(length) = rest.first_chunk().map(|word| usize::from_ne_bytes(*word))
        && let Some(value) = rest.get(HEADER..length)
    {
        let field = |at| number(rest, at).unwrap_or(0) as i32;
        match (field(WORD), field(WORD + 4)) {
            (libc::SOL_IP, libc::IP_PKTINFO) => received.destination = ip_at::<4>(value, 8),
            (libc::SOL_IPV6, libc::IPV6_PKTINFO) => received.destination = ip_at::<16>(value, 0),
            (libc::SOL_IP, libc::IP_RECVERR) | (libc::SOL_IPV6, libc::IPV6_RECVERR) => {
                received.errno = number(value, 0).map(|errno| errno as i32);
            }
            _ => {}
        }
        rest = rest.get(length.next_multiple_of(WORD)..).unwrap_or_default();
    }
    Ok(received)
}

fn ip_at<const N: usize>(bytes: &[u8], offset: usize) -> Option<IpAddr>
where
    IpAddr: From<[u8; N]>,
{
    Some(IpAddr::from(*bytes.get(offset..)?.first_chunk::<N>()?))
}
