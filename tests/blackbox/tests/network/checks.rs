//! What must hold between any two parties. `server` binds `at`, and `client` reaches it at `via`.

use crate::party::{Party, eventually, port};

pub const REFUSED: &str = "error ConnectionRefused";
const BULK: &str = "3000000";

pub fn tcp_and_udp(client: &Party, server: &Party, at: &str, via: &str) {
    tcp(client, server, at, via);
    udp(client, server, at, via);
}

pub fn tcp(client: &Party, server: &Party, at: &str, via: &str) {
    let to = format!("{via}:{}", port(&server.does(&format!("listen l stream {at}:0"))));
    let from = client.does(&format!("connect c stream {to}"));
    let seen = server.does("accept l s");
    assert_eq!(seen.rsplit_once(':').unwrap().0, from.rsplit_once(':').unwrap().0);
    stream(client, server);

    server.does("close l");
    eventually(REFUSED, || client.tries(&format!("connect c stream {to}")));
}

/// The server answers after the client has finished, so half of the connection must live on.
pub fn stream(client: &Party, server: &Party) {
    for (writer, out, reader, into) in [(client, "c", server, "s"), (server, "s", client, "c")] {
        writer.begins(&format!("pour {out} {BULK}"));
        reader.gets(&format!("drink {into}"), BULK);
        assert_eq!(writer.reply(), "ok");
    }
}

pub fn udp(client: &Party, server: &Party, at: &str, via: &str) {
    let to = format!("{via}:{}", port(&server.does(&format!("bind s dgram {at}:0"))));
    client.does(&format!("connect c dgram {to}"));
    // The second is larger than an Ethernet frame.
    for text in ["small".to_owned(), "large".repeat(1000)] {
        client.does(&format!("send c {text}"));
        let got = server.does("recvfrom s");
        assert_eq!(got.split_once(' ').unwrap().0, text);
        server.does(&format!("send s {got}"));
        client.gets("recv c", &text);
    }
    server.does("close s");
    // A round trip through the same path puts the close behind us.
    server.does(&format!("bind other dgram {at}:0"));
    client.does("send c unheard");
    client.gets("recv c", REFUSED);
}

#[track_caller]
pub fn ping(from: &Party, options: &str) {
    from.gets(&format!("sh ping -c1 -W30 {options} | grep -c 'bytes from'"), "1");
}
