//! What Docker does differently.

use crate::checks::{ping, tcp_and_udp};
use crate::party::{Party, network, run};

#[test]
fn a_running_container_gains_and_loses_a_network() {
    let (name, _network) = network("docker", "--subnet 10.204.0.0/24");
    let (container, host) = (Party::docker(""), Party::on_host(""));
    let address = || run(&format!("docker exec {} ip -4 addr", container.name));
    for last in [7, 8] {
        run(&format!("docker network connect --ip 10.204.0.{last} {name} {}", container.name));
        assert!(address().contains(&format!("inet 10.204.0.{last}/24")));
        tcp_and_udp(&host, &container, "0.0.0.0", &format!("10.204.0.{last}"));
        run(&format!("docker network disconnect {name} {}", container.name));
        assert!(!address().contains("10.204.0."));
        ping(&container, "172.17.0.1");
    }
}

#[test]
fn the_embedded_dns_knows_neighbours_and_forwards_the_rest() {
    let (name, _network) = network("docker", "--subnet 10.205.0.0/24");
    let container =
        Party::docker(&format!("--net {name} --ip 10.205.0.9 --net-alias web --dns 10.205.0.1"));
    // A resolver of the container's own must not get in the way.
    container.does("bind own dgram 0.0.0.0:53");
    container.gets("sh nslookup -type=a web. | grep -c 10.205.0.9", "1");

    let upstream = std::net::UdpSocket::bind("10.205.0.1:53").unwrap();
    upstream.set_read_timeout(Some(std::time::Duration::from_secs(60))).unwrap();
    container.begins("sh nslookup -type=a elsewhere.test. | grep -c 192.0.2.7");
    let mut query = [0; 512];
    let (length, from) = upstream.recv_from(&mut query).unwrap();
    let record = [0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 60, 0, 4, 192, 0, 2, 7];
    let answer =
        [&query[..2], &[0x81, 0x80, 0, 1, 0, 1, 0, 0, 0, 0], &query[12..length], &record].concat();
    upstream.send_to(&answer, from).unwrap();
    assert_eq!(container.reply(), "1");
}
