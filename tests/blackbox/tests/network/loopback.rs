//! Host processes in the container's network namespace, such as a port forwarder.

use crate::checks::{REFUSED, ping, tcp_and_udp};
use crate::party::{Party, port};

#[test]
fn loopback_works_both_ways_without_any_other_network() {
    let container = Party::podman("--net none");
    let beside = container.beside();
    container.gets("sh ls /sys/class/net", "lo");
    container.gets("connect c stream 192.0.2.1:80", "error NetworkUnreachable");
    for (client, server) in [(&container, &beside), (&beside, &container)] {
        client.gets("connect c stream 127.0.0.1:9", REFUSED);
        tcp_and_udp(client, server, "127.0.0.1", "127.0.0.1");
        tcp_and_udp(client, server, "[::1]", "[::1]");
        tcp_and_udp(client, server, "[::]", "127.0.0.1");
    }
}

#[test]
fn a_process_beside_the_container_reaches_its_address_and_the_bridge() {
    let container = Party::podman("--ip 10.88.1.1");
    let (beside, host) = (container.beside(), Party::on_host(""));
    tcp_and_udp(&beside, &container, "0.0.0.0", "10.88.1.1");
    tcp_and_udp(&beside, &host, "10.88.0.1", "10.88.0.1");
    beside.gets("sh busybox ping -c1 -W30 10.88.0.1 | grep -c 'bytes from'", "1");
    ping(&container, "10.88.0.1");
}

#[test]
fn a_port_is_taken_on_both_sides_or_on_neither() {
    let container = Party::podman("--net none");
    let beside = container.beside();
    for (first, second) in [(&container, &beside), (&beside, &container)] {
        for open in ["listen l stream", "bind l dgram"] {
            let taken = port(&first.does(&format!("{open} 127.0.0.1:0")));
            second.gets(&format!("{open} 0.0.0.0:{taken}"), "error AddrInUse");
            first.does("close l");
            first.does(&format!("{open} 127.0.0.1:{taken}"));
        }
    }
}

#[test]
fn a_reset_is_not_mistaken_for_the_end() {
    let container = Party::podman("--net none");
    let beside = container.beside();
    let address = beside.does("listen l stream 127.0.0.1:0");
    container.does(&format!("connect c stream {address}"));
    beside.does("accept l s");
    beside.does("reset s");
    container.gets("recv c", "error ConnectionReset");
}

#[test]
fn many_connections_at_once_each_keep_their_own_data() {
    let container = Party::podman("--net none");
    let beside = container.beside();
    for (client, server) in [(&container, &beside), (&beside, &container)] {
        let address = server.does("listen l stream 127.0.0.1:0");
        for n in 0..200 {
            client.does(&format!("begin c{n} stream {address}"));
        }
        for n in 0..200 {
            server.does(&format!("accept l s{n}"));
            server.does(&format!("send s{n} {n}"));
        }
        let read = |n| loop {
            match client.tries(&format!("recv c{n}")).as_str() {
                "error WouldBlock" => std::thread::sleep(std::time::Duration::from_millis(10)),
                text => break text.parse::<u32>().unwrap(),
            }
        };
        let mut got: Vec<_> = (0..200).map(read).collect();
        got.sort_unstable();
        assert!(got.into_iter().eq(0..200));
    }
}
