//! These need root: each makes a network namespace for its taps.

use std::fs::File;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, UdpSocket};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::process::Command;

use crate::guest::*;

fn in_new_network(test: impl FnOnce() + Send + 'static) {
    let thread = std::thread::spawn(|| {
        // SAFETY: this changes only the network namespace, and only for this thread.
        assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNET) }, 0, "this test needs root");
        test();
    });
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
}

/// A tap named `tapN`, with the address 10.0.N.1.
fn tap(n: u16, mtu: u32) -> OwnedFd {
    let mut options = File::options();
    let tun = options.read(true).write(true).custom_flags(libc::O_NONBLOCK).open("/dev/net/tun");
    let (tun, name, mut request) =
        (tun.unwrap(), format!("tap{n}"), [0u8; size_of::<libc::ifreq>()]);
    let flags = (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR) as u16;
    request[..name.len()].copy_from_slice(name.as_bytes());
    request[libc::IFNAMSIZ..][..2].copy_from_slice(&flags.to_ne_bytes());
    // SAFETY: the request reads and writes one `ifreq`, which is the size of the buffer.
    assert_eq!(unsafe { libc::ioctl(tun.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()) }, 0);
    let up = format!("ip addr add 10.0.{n}.1/24 dev {name}; ip link set {name} mtu {mtu} up");
    output(Command::new("/bin/busybox").args(["sh", "-ec", &up]));
    tun.into()
}

/// Gives the guest the address 10.0.N.2 on VLAN N.
fn add_vlan(guest: &Guest, n: u16, mtu: u32) {
    let script = format!(
        "ip link set eth0 mtu 65000 up; ip link add link eth0 name v{n} type vlan id {n}; \
         ip link set v{n} address 02:00:00:00:00:{n:02x}; ip link set v{n} mtu {mtu} up; \
         ip addr add 10.0.{n}.2/24 dev v{n}"
    );
    assert_eq!(guest.sh(&script), "");
}

/// Sends `input` over TCP to an echo in the guest, and returns what comes back.
fn tcp_echo(guest: &Guest, n: u16, input: &[u8]) -> Vec<u8> {
    let listener = TcpListener::bind(format!("10.0.{n}.1:0")).unwrap();
    let timeout = rustix::net::sockopt::Timeout::Recv;
    rustix::net::sockopt::set_socket_timeout(&listener, timeout, Some(PATIENCE)).unwrap();
    let port = listener.local_addr().unwrap().port();
    let _echo = guest.start_sh(&format!("nc 10.0.{n}.1 {port} -e /busybox dd bs=64k status=none"));
    let mut stream = &listener.accept().unwrap().0;
    stream.set_write_timeout(Some(PATIENCE)).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            stream.write_all(input).unwrap();
            stream.shutdown(Shutdown::Write).unwrap();
        });
        read_all(stream)
    })
}

/// The bytes and packets that the host has received on a tap, then those that it has sent.
fn traffic(n: u16) -> [u64; 4] {
    let table = std::fs::read_to_string("/proc/thread-self/net/dev").unwrap();
    let row: Vec<_> = table.split_once(&format!("tap{n}:")).unwrap().1.split_whitespace().collect();
    [0, 1, 8, 9].map(|column| row[column].parse().unwrap())
}

#[test]
fn tcp_crosses_each_vlan_whole_and_unsegmented() {
    in_new_network(|| {
        let guest = Guest::boot(config());
        for (n, mtu) in [(1, 1500), (200, 65000)] {
            guest.vm.attach_tap(n, tap(n, mtu)).unwrap();
            add_vlan(&guest, n, mtu);
            let input = random_bytes(n.into(), 4 * MIB);

            assert!(tcp_echo(&guest, n, &input) == input, "the echo on VLAN {n} differs");

            let [received, received_packets, sent, sent_packets] = traffic(n);
            assert!(received / received_packets > 1514 && sent / sent_packets > 1514);
        }
    });
}

#[test]
fn a_datagram_as_large_as_the_mtu_goes_both_ways() {
    in_new_network(|| {
        let guest = Guest::boot(config());
        guest.vm.attach_tap(3, tap(3, 65000)).unwrap();
        add_vlan(&guest, 3, 65000);
        let socket = UdpSocket::bind("10.0.3.1:0").unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        let mut server = guest.start("udp-echo");
        server.read_exact(&mut [0]).unwrap();

        for len in [1, 1400, 1500, 65000 - 28] {
            let (input, mut reply) = (random_bytes(len, len), [0; 65536]);
            socket.send_to(&input, "10.0.3.2:7").unwrap();
            let len = socket.recv(&mut reply).unwrap();
            assert!(reply[..len] == input);
        }
    });
}

#[test]
fn a_tap_gets_only_its_own_vlan_and_can_be_replaced() {
    in_new_network(|| {
        let guest = Guest::boot(config());
        guest.vm.attach_tap(1, tap(1, 1500)).unwrap();
        guest.vm.attach_tap(2, tap(2, 1500)).unwrap();
        add_vlan(&guest, 2, 1500);
        add_vlan(&guest, 3, 1500);

        // Untagged and on a VLAN with no tap. The echo after them shows that they were handled.
        guest.sh("for dev in eth0 v3; do arping -D -c 1 -w 1 -I $dev 10.0.1.1; done");
        assert_eq!(tcp_echo(&guest, 2, b"one"), b"one");
        assert_eq!(traffic(1)[1], 0);

        let error = guest.vm.attach_tap(2, tap(4, 1500)).unwrap_err().to_string();
        assert_eq!(error, "cannot attach a tap as VLAN 2: it has one; detach that first");
        assert!(guest.vm.attach_tap(4095, tap(4, 1500)).is_err());
        assert!(guest.vm.attach_tap(5, File::open("/dev/null").unwrap().into()).is_err());

        // The name is free again only if the old tap was closed.
        guest.vm.detach_tap(2);
        guest.vm.attach_tap(2, tap(2, 1500)).unwrap();
        assert_eq!(guest.sh("ip link set v2 down; ip link set v2 up"), "");
        assert_eq!(tcp_echo(&guest, 2, b"two"), b"two");
    });
}
