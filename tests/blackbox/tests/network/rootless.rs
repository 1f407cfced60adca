//! Rootless Podman, whose containers have slirp4netns's tap for an interface.

use crate::checks::{stream, tcp_and_udp};
use crate::party::{Party, port};

#[test]
fn slirp_and_published_ports_work() {
    slirp(18209, "");
}

#[test]
fn they_also_work_in_a_user_namespace_of_the_containers_own() {
    slirp(18210, "--userns keep-id");
}

fn slirp(outside: u16, user: &str) {
    assert!(!rustix::process::geteuid().is_root(), "run this under tests/engines --rootless");
    let host = Party::on_host("");
    let options = format!("--net slirp4netns:allow_host_loopback=true -p {outside}:8080 {user}");
    let container = Party::podman(&options);
    container.gets("sh ls /sys/class/net", "lo tap0");
    let service = port(&host.does("listen l stream 127.0.0.1:0"));
    container.does(&format!("connect c stream 10.0.2.2:{service}"));
    host.does("accept l s");
    stream(&container, &host);

    container.does("listen l stream 0.0.0.0:8080");
    host.does(&format!("connect c stream 127.0.0.1:{outside}"));
    container.does("accept l s");
    host.does("send c hello");
    container.gets("recv s", "hello");
}

#[test]
fn the_hosts_network_works() {
    let (host, container) = (Party::on_host(""), Party::podman("--net host"));
    tcp_and_udp(&container, &host, "127.0.0.1", "127.0.0.1");
    tcp_and_udp(&host, &container, "127.0.0.1", "127.0.0.1");
    container.gets("listen l stream 0.0.0.0:80", "error PermissionDenied");
}
