//! Unix sockets on volumes.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use tempfile::TempDir;

use crate::checks::{REFUSED, stream};
use crate::party::{Party, eventually};

/// A directory, which the container sees at the same path.
fn share(options: &str) -> (TempDir, String, Party) {
    let dir = tempfile::tempdir().unwrap();
    fs::set_permissions(&dir, Permissions::from_mode(0o777)).unwrap();
    let path = dir.path().display().to_string();
    let container = Party::podman(&format!("--net none -v {path}:{path} {options}"));
    (dir, path, container)
}

#[test]
fn every_kind_of_socket_works_both_ways() {
    let ((_dir, path, container), host) = (share(""), Party::on_host(""));
    for (n, (client, server)) in [(&container, &host), (&host, &container)].into_iter().enumerate()
    {
        let at = |kind| format!("{kind} {path}/{kind}{n}");
        server.does(&format!("listen l {}", at("stream")));
        client.does(&format!("connect c {}", at("stream")));
        server.does("accept l s");
        stream(client, server);
        server.does("close l");
        eventually(REFUSED, || client.tries(&format!("connect c {}", at("stream"))));

        server.does(&format!("listen l {}", at("seqpacket")));
        client.does(&format!("connect c {}", at("seqpacket")));
        server.does("accept l s");
        server.does(&format!("bind d {}", at("dgram")));
        client.does(&format!("connect d {}", at("dgram")));
        for (writer, out, reader, into) in
            [(client, "c", server, "s"), (server, "s", client, "c"), (client, "d", server, "d")]
        {
            writer.does(&format!("send {out} one"));
            writer.does(&format!("send {out} two"));
            reader.gets(&format!("recv {into}"), "one");
            reader.gets(&format!("recv {into}"), "two");
        }
        client.does("close c");
        server.gets("recv s", "");
    }
}

#[test]
fn a_socket_bound_into_the_container_accepts_connections() {
    let (dir, host) = (tempfile::tempdir().unwrap(), Party::on_host(""));
    let path = dir.path().join("s").display().to_string();
    host.does(&format!("listen l stream {path}"));
    let container = Party::podman(&format!("-v {path}:/run/service.sock:ro"));
    container.does("connect c stream /run/service.sock");
    host.does("accept l s");
    stream(&container, &host);
}

#[test]
fn permissions_hold_and_each_server_learns_its_clients_user() {
    let ((_dir, path, container), host) = (share("--user 1234:567"), Party::on_host(""));
    host.does(&format!("listen l stream {path}/host"));
    container.gets(&format!("connect c stream {path}/host"), "error PermissionDenied");
    fs::set_permissions(format!("{path}/host"), Permissions::from_mode(0o666)).unwrap();
    eventually("ok", || container.tries(&format!("connect c stream {path}/host")));
    host.gets("accept l s", "1234:567");

    container.does(&format!("listen l stream {path}/guest"));
    let file =
        || fs::metadata(format!("{path}/guest")).map(|it| (it.uid(), it.gid(), it.mode() & 0o777));
    assert_eq!(file().unwrap(), (1234, 567, 0o755));
    container.gets(&format!("sh chmod 777 {path}/guest"), "");
    assert_eq!(file().unwrap(), (1234, 567, 0o777));
    let other = Party::on_host(
        "setpriv --reuid 42 --regid 43 --clear-groups --inh-caps +dac_override --ambient-caps +dac_override",
    );
    other.does(&format!("connect c stream {path}/guest"));
    container.gets("accept l s", "42:43");
    container.does(&format!("connect c stream {path}/guest"));
    container.gets("accept l s", "1234:567");
}

#[test]
fn two_containers_meet_on_a_volume() {
    let (_dir, path, server) = share("");
    let client = Party::podman(&format!("--net none -v {path}:/w"));
    server.does(&format!("listen l stream {path}/s"));
    client.does("connect c stream /w/s");
    server.does("accept l s");
    stream(&client, &server);
}
