//! `--network host`.

use crate::checks::{tcp, tcp_and_udp};
use crate::party::{Party, run};

/// Another machine at 10.`net`.0.2 and fd00:`net`::2, on a link to the host.
pub fn remote(net: u8) -> Party {
    let remote = Party::on_host("unshare --net");
    run(&format!("ip link add link{net} type veth peer name eth0 netns {}", remote.pid()));
    let configure = |link: &str, last| {
        format!(
            "sh ip link set {link} up; ip addr add 10.{net}.0.{last}/24 dev {link}; \
             ip addr add fd00:{net}::{last}/64 dev {link} nodad"
        )
    };
    Party::on_host("").gets(&configure(&format!("link{net}"), 1), "");
    remote.gets(&configure("eth0", 2), "");
    remote
}

#[test]
fn the_container_talks_to_the_host_and_to_other_machines_as_the_host() {
    let (remote, host) = (remote(206), Party::on_host(""));
    let container = Party::podman("--net host");
    container.gets("sh ip -o addr show link206 | grep -c '10.206.0.1/24\\|fd00:206::1/64'", "2");
    for (any, own, other) in
        [("0.0.0.0", "10.206.0.1", "10.206.0.2"), ("[::]", "[fd00:206::1]", "[fd00:206::2]")]
    {
        tcp_and_udp(&container, &remote, any, other);
        tcp_and_udp(&remote, &container, any, own);
        tcp_and_udp(&container, &host, any, own);
    }
    tcp(&host, &container, "127.0.0.1", "127.0.0.1");
    container.gets("bind b dgram 10.206.0.2:0", "error AddrNotAvailable");
}

#[test]
fn a_listener_does_not_catch_connections_for_the_same_port_elsewhere() {
    let remote = remote(207);
    let container = Party::podman("--net host");
    for (party, name) in [(&container, "own"), (&remote, "far")] {
        party.does(&format!("listen {name} stream 0.0.0.0:18207"));
    }
    container.does("connect c stream 10.207.0.2:18207");
    remote.does("accept far s");
    remote.does("send s far");
    container.gets("recv c", "far");
}

#[test]
fn an_absent_machine_is_unreachable_and_answers_no_ping() {
    let _remote = remote(208);
    let container = Party::podman("--net host");
    container.does("begin pending stream 10.208.0.3:80");
    container.gets("connect c stream 10.208.0.3:80", "error HostUnreachable");
    container.gets("connect c stream 192.0.2.1:80", "error NetworkUnreachable");
    container.gets("sh ping -c1 -W1 10.208.0.3 2>&1 | grep -c 'bytes from'", "0");
}

#[test]
fn data_written_just_before_exit_arrives() {
    let (host, mut container) = (Party::on_host(""), Party::podman("--net host"));
    let address = host.does("listen l stream 127.0.0.1:0");
    container.does(&format!("connect c stream {address}"));
    host.does("accept l s");
    container.begins("pour c 8000000");
    container.dismiss();
    host.gets("drink s", "8000000");
    container.wait();
}
