//! Podman's bridges.

use crate::checks::{ping, tcp_and_udp};
use crate::party::{Party, eventually, network, run};

const LAYOUT: &str = "sh cat /proc/net/route; busybox ip -o addr | grep -o 'eth[0-9] *inet[^/]*/[0-9]*' | sort; \
    busybox ip -6 route | grep -o '^[^ ]* [^ ]* [^ ]*' | grep -v 'ff00\\|multicast' | sort; \
    for i in eth0 eth1; do busybox ip link show $i | grep -o 'mtu [0-9]*\\|ether [^ ]*'; done";

#[test]
fn neighbours_on_a_bridge_reach_each_other_in_both_families() {
    let (name, _network) = network("podman", "--subnet 10.201.0.0/24 --subnet fd00:201::/64");
    let [a, b] = [2, 3]
        .map(|n| Party::podman(&format!("--net {name} --ip 10.201.0.{n} --ip6 fd00:201::{n}")));
    tcp_and_udp(&a, &b, "0.0.0.0", "10.201.0.3");
    ping(&a, "10.201.0.3");
    ping(&b, "-s 4000 10.201.0.2");
    // On runc a new IPv6 address takes a moment to become usable.
    eventually("1", || a.does("sh ping -c1 -W1 fd00:201::3 2>&1 | grep -c 'bytes from'"));
    tcp_and_udp(&b, &a, "[::]", "[fd00:201::2]");
}

#[test]
fn each_interface_has_the_addresses_routes_and_mtu_that_the_engine_gave_it() {
    let (first, _first) =
        network("podman", "--subnet 10.202.0.0/24 --subnet fd00:202::/64 -o mtu=1300");
    let (second, _second) = network("podman", "--subnet 10.203.0.0/24 -o mtu=9000");
    let container = Party::podman(&format!("--net {first} --net {second}"));
    let beside = container.beside();
    eventually("same", || {
        let (inside, outside) = (container.does(LAYOUT), beside.does(LAYOUT));
        let sorted = |text: &str| {
            text.split(' ').map(String::from).collect::<std::collections::BTreeSet<_>>()
        };
        if sorted(&inside) == sorted(&outside) {
            "same".into()
        } else {
            format!("{inside} <> {outside}")
        }
    });
    let layout = container.does(LAYOUT);
    assert!(layout.contains("mtu 1300") && layout.contains("mtu 9000"), "{layout}");
    ping(&container, "10.202.0.1");
    ping(&container, "-s 8900 10.203.0.1");

    beside.gets("sh ip route add 192.0.2.0/24 via 10.203.0.1", "");
    let route = || container.does("sh ip route | grep -c 192.0.2.0");
    eventually("1", route);
    beside.gets("sh ip route del 192.0.2.0/24", "");
    eventually("0", route);
}

#[test]
fn published_ports_reach_the_container_even_in_the_ephemeral_range() {
    let container = Party::podman("-p 18201:80 -p 18202:62000 -p 18202:62000/udp");
    let host = Party::on_host("");
    for (outside, inside) in [(18201, 80), (18202, 62000)] {
        container.does(&format!("listen l stream 0.0.0.0:{inside}"));
        host.does(&format!("connect c stream 127.0.0.1:{outside}"));
        container.does("accept l s");
        crate::checks::stream(&host, &container);
    }
    container.does("bind u dgram 0.0.0.0:62000");
    host.does("connect u dgram 10.88.0.1:18202");
    host.does("send u hello");
    container.gets("recv u", "hello");
}

#[test]
fn a_network_made_between_create_and_start_is_there_for_the_first_instruction() {
    let parent = std::env::var("TEST_CGROUP_PARENT").unwrap();
    let maps = "--uidmap 0:200000:65536 --gidmap 0:200000:65536";
    let routes = run(&format!("podman run --rm --cgroup-parent {parent} {maps} busybox ip route"));
    assert!(routes.starts_with("default via 10.88.0.1 dev eth0"), "{routes}");
}

#[test]
fn a_shared_network_outlives_the_container_that_had_it_first() {
    let mut first = Party::podman("");
    let second = Party::podman(&format!("--net container:{}", first.name));
    tcp_and_udp(&first, &second, "127.0.0.1", "127.0.0.1");
    ping(&second, "10.88.0.1");
    let beside = second.beside();
    first.wait();
    tcp_and_udp(&beside, &second, "127.0.0.1", "127.0.0.1");
    drop(second);
}
