//! The gateway's network namespace, and its device.

use std::fs::File;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::os::fd::AsRawFd;

use pvisor_protocol::net::Kind;
use pvisor_protocol::net::LOOPBACK;
use pvisor_protocol::net::netlink::{CREATE, Message, Netlink};
use pvisor_protocol::net::socket::{self, set_option};
use rustix::io::Errno;
use rustix::net::{self, SocketFlags};
use rustix::thread::UnshareFlags;

const NAME: &str = "eth0";
/// Each packet is copied twice, so they are as large as can be.
const MTU: u32 = 65520;

// From the range for benchmarks, which no site uses, and from a unique local one.
pub const NAME_SERVER: Ipv4Addr = Ipv4Addr::new(198, 19, 255, 1);
const OWN: (Ipv4Addr, Ipv6Addr) =
    (Ipv4Addr::new(198, 19, 255, 2), Ipv6Addr::new(0xfd70, 0x7669, 0x736f, 0, 0, 0, 0, 2));
/// Where redirected connections seem to come from.
const PHANTOM: (Ipv4Addr, Ipv6Addr) =
    (Ipv4Addr::new(198, 19, 255, 3), Ipv6Addr::new(0xfd70, 0x7669, 0x736f, 0, 0, 0, 0, 3));

fn in_family_of(other: SocketAddr, (v4, v6): (Ipv4Addr, Ipv6Addr)) -> IpAddr {
    if other.is_ipv4() { v4.into() } else { v6.into() }
}

pub fn is_own(address: SocketAddr) -> bool {
    address.ip() == in_family_of(address, OWN)
}

pub fn phantom(family: SocketAddr) -> IpAddr {
    in_family_of(family, PHANTOM)
}

/// Moves the calling thread into a new one.
pub fn create() -> io::Result<File> {
    // SAFETY: only unsharing the descriptor table can invalidate a descriptor.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }?;
    Netlink::open(0)?.change(libc::RTM_SETLINK, 0, &Message::link(LOOPBACK, true))?;
    File::open("/proc/thread-self/ns/net")
}

pub struct Device {
    pub tun: File,
    /// Takes the redirected connections of both families.
    pub listener: TcpListener,
    pub port: u16,
}

impl Device {
    pub fn create() -> io::Result<Self> {
        let tun = File::options().read(true).write(true).open("/dev/net/tun")?;
        crate::tap::name_device(&tun, NAME, libc::IFF_TUN | libc::IFF_NO_PI)?;
        // It then goes with the namespace, in the background. Removing it takes a grace period.
        // SAFETY: TUNSETPERSIST takes a number.
        unsafe { libc::ioctl(tun.as_raw_fd(), libc::TUNSETPERSIST, 1) };
        let netlink = Netlink::open(0)?;
        let index = netlink.link_named(NAME.as_bytes())?.index;
        netlink.forbid_own_address(index)?;
        let up = Message::link(index, true).number(libc::IFLA_MTU, MTU);
        netlink.change(libc::RTM_SETLINK, 0, &up)?;
        configure(&netlink, index, libc::AF_INET, &OWN.0.octets())?;
        // The host may have no IPv6.
        let any = match configure(&netlink, index, libc::AF_INET6, &OWN.1.octets()) {
            Ok(()) => SocketAddr::from((Ipv6Addr::UNSPECIFIED, 0)),
            Err(_) => SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0)),
        };
        let listener = socket::open(socket::family(any), Kind::Stream, SocketFlags::empty())?;
        if any.is_ipv6() {
            set_option(&listener, libc::SOL_IPV6, libc::IPV6_V6ONLY, 0)?;
        }
        net::bind(&listener, &any)?;
        net::listen(&listener, libc::SOMAXCONN)?;
        let listener = TcpListener::from(listener);
        Ok(Self { tun, port: listener.local_addr()?.port(), listener })
    }
}

/// Gives the link an address, and the default route.
fn configure(netlink: &Netlink, link: u32, family: i32, address: &[u8]) -> Result<(), Errno> {
    let (family, bits) = (family as u8, address.len() as u8 * 8);
    let header = [[family, bits, libc::IFA_F_NODAD as u8, 0], link.to_ne_bytes()].concat();
    let request = Message::new(&header).with(libc::IFA_LOCAL, address);
    netlink.change(libc::RTM_NEWADDR, CREATE, &request)?;
    let (table, origin, kind) = (libc::RT_TABLE_MAIN, libc::RTPROT_STATIC, libc::RTN_UNICAST);
    let header = [family, 0, 0, 0, table, origin, libc::RT_SCOPE_LINK, kind, 0, 0, 0, 0];
    netlink.change(libc::RTM_NEWROUTE, CREATE, &Message::new(&header).number(libc::RTA_OIF, link))
}
