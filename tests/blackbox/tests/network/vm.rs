//! What only a VM does to a namespace.

use crate::checks::{ping, tcp_and_udp};
use crate::party::{Later, Party, eventually, run};

/// A namespace that outlives its containers, at 10.`net`.0.2 on a link to the host.
fn lasting_namespace(net: u8) -> (String, Later) {
    let name = format!("lasting{net}");
    run(&format!("ip netns add {name}"));
    run(&format!("ip link add link{net} up type veth peer name eth0 netns {name}"));
    run(&format!("ip addr add 10.{net}.0.1/24 dev link{net}"));
    for change in
        ["link set lo up", "link set eth0 up", &format!("addr add 10.{net}.0.2/24 dev eth0")]
    {
        run(&format!("ip -n {name} {change}"));
    }
    (name.clone(), Later(format!("ip netns del {name}")))
}

#[test]
fn a_namespace_is_left_as_it_was_found() {
    let (name, _namespace) = lasting_namespace(211);
    let inside = Party::on_host(&format!("ip netns exec {name}"));
    let look = || {
        inside.does(
            "sh ls /sys/class/net; tc qdisc; ss -Htuln; \
             cat /proc/sys/net/ipv4/ip_local_port_range /proc/sys/net/ipv4/tcp_tw_reuse",
        )
    };
    let before = look();
    let mut container = Party::podman(&format!("--net ns:/run/netns/{name}"));
    container.does("listen l stream 0.0.0.0:80");
    ping(&container, "10.211.0.1");
    assert_ne!(look(), before);
    container.wait();
    eventually(&before, look);
}

#[test]
fn a_namespace_works_again_after_its_monitor_was_killed() {
    let (name, _namespace) = lasting_namespace(212);
    let first = Party::podman(&format!("--net ns:/run/netns/{name}"));
    let monitor = run(&format!("pgrep -f ^pvisor-monitor.{}", first.inspect("{{.Id}}")));
    run(&format!("kill -KILL {monitor}"));
    drop(first);
    let second = Party::podman(&format!("--net ns:/run/netns/{name}"));
    ping(&second, "10.212.0.1");
}

#[test]
fn an_interface_that_cannot_be_tapped_is_relayed() {
    let (name, _namespace) = lasting_namespace(213);
    let index = run(&format!("ip netns exec {name} cat /sys/class/net/eth0/ifindex"));
    run(&format!("ip -n {name} tuntap add pvtap{index} mode tun"));
    let (container, host) =
        (Party::podman(&format!("--net ns:/run/netns/{name}")), Party::on_host(""));
    tcp_and_udp(&container, &host, "0.0.0.0", "10.213.0.1");
    tcp_and_udp(&host, &container, "0.0.0.0", "10.213.0.2");
}
