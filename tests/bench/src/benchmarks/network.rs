//! Small HTTP requests and bulk TCP, between a client on the host and a server in the guest.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::harness::{Benchmark, Bound, Peer, Reading, Target, Versus};
use crate::host::Host;
use crate::network::{self, Namespace};
use crate::oci::{Container, Runtime, Streams};
use crate::process::PATIENCE;
use crate::qemu::{Guest, Nic};
use crate::stream::{Checker, Source};
use crate::workload::{self, Workload};

pub const PORT: u16 = 8080;
/// How long each of the four measurements lasts.
const WINDOW: Duration = Duration::from_secs(2);

const KEPT_ALIVE: &str = "HTTP, one connection";
const RECONNECTING: &str = "HTTP, new connections";
const UPLOAD: &str = "TCP to the guest";
const DOWNLOAD: &str = "TCP from the guest";

const fn as_fast_as_qemu(metric: &'static str) -> Target {
    Target { metric, versus: Versus::Peer("qemu"), bound: Bound::AtLeast(1.0) }
}

pub const BENCHMARK: Benchmark = Benchmark {
    name: "network",
    about: "one client at a time in a network namespace, one server in the guest",
    rounds: 9,
    targets: &[
        as_fast_as_qemu(KEPT_ALIVE),
        as_fast_as_qemu(RECONNECTING),
        as_fast_as_qemu(UPLOAD),
        as_fast_as_qemu(DOWNLOAD),
    ],
    peers,
};

pub const SERVER: Workload = Workload { name: "network", run: serve };

fn peers<'a>(host: &'a Host) -> Vec<Peer<'a>> {
    let container = |runtime: &'a Runtime| {
        let set_up = move || start_container(host, runtime);
        Peer::with_fixture(runtime.name, set_up, |served| served.client.enter(measure))
    };
    let qemu = |name, vhost| {
        let set_up = move || start_qemu(host, vhost);
        Peer::with_fixture(name, set_up, |served| served.client.enter(measure))
    };
    let mut peers = vec![container(&host.pvisor), qemu("qemu", false), container(&host.runc)];
    match File::open("/dev/vhost-net") {
        Ok(_) => peers.push(qemu("qemu-vhost", true)),
        Err(error) => eprintln!("network: leaving out qemu-vhost: /dev/vhost-net: {error}"),
    }
    peers
}

/// A running server, and the namespace from which it can be reached.
struct Served<S> {
    _server: S,
    client: Namespace,
}

fn start_container<'a>(
    host: &Host,
    runtime: &'a Runtime,
) -> Result<Served<(Container<'a>, Streams, Namespace)>> {
    let (client, inside) = Namespace::veth_pair(host)?;
    let args = [workload::PATH, SERVER.name];
    let container = Container::new(host, runtime, &args, Some(&inside.path()))?;
    let mut streams = container.start()?;
    streams.output.expect_line("listening")?;
    Ok(Served { _server: (container, streams, inside), client })
}

fn start_qemu(host: &Host, vhost: bool) -> Result<Served<Guest>> {
    let script = format!(
        "#!/bin/sh -e\n/bin/ip address add {}/24 dev eth0\n/bin/ip link set eth0 up\nexec {} {}\n",
        network::SERVER,
        workload::PATH,
        SERVER.name
    );
    let init = host.rootfs.join("network-init");
    fs::write(&init, script)?;
    fs::set_permissions(&init, PermissionsExt::from_mode(0o755))?;
    let client = Namespace::with_tap(host)?;
    let mut guest = Guest::start(host, "/network-init", Some(Nic { namespace: &client, vhost }))?;
    guest.console.expect_line("listening")?;
    Ok(Served { _server: guest, client })
}

/// The body names the path, so that a reply can be matched to its request.
fn response(path: &str) -> String {
    format!("HTTP/1.1 200 OK\r\nContent-Length: 128\r\n\r\n{path:.<128}")
}

fn serve() -> Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, PORT))?;
    println!("listening");
    loop {
        // The client sees the connection close, and records any failure. Resets are routine.
        let _ = serve_connection(&listener.accept()?.0);
    }
}

pub fn serve_connection(mut socket: &TcpStream) -> Result<()> {
    socket.set_nodelay(true)?;
    let mut reader = BufReader::new(socket);
    loop {
        let mut request = String::new();
        while !request.ends_with("\r\n\r\n") {
            if reader.read_line(&mut request)? == 0 {
                return Ok(());
            }
        }
        match request.split(' ').nth(1).context("a request has no path")? {
            "/upload" => {
                let mut checker = Checker::new();
                while checker.read_block(&mut reader)? {}
                return Ok(socket.write_all(checker.position().to_string().as_bytes())?);
            }
            "/download" => {
                let mut source = Source::new();
                while socket.write_all(source.next_block()).is_ok() {}
                return Ok(());
            }
            path => socket.write_all(response(path).as_bytes())?,
        }
    }
}

fn connect() -> Result<TcpStream> {
    let socket = TcpStream::connect_timeout(&(network::SERVER, PORT).into(), PATIENCE)
        .context("cannot connect to the server")?;
    socket.set_nodelay(true)?;
    socket.set_read_timeout(Some(PATIENCE))?;
    socket.set_write_timeout(Some(PATIENCE))?;
    Ok(socket)
}

fn ask(mut socket: &TcpStream, path: &str) -> Result<()> {
    Ok(socket.write_all(format!("GET {path} HTTP/1.1\r\nHost: bench\r\n\r\n").as_bytes())?)
}

fn get(mut socket: &TcpStream, number: u32) -> Result<()> {
    let path = format!("/{number}");
    ask(socket, &path)?;
    let wanted = response(&path);
    let mut got = vec![0; wanted.len()];
    socket.read_exact(&mut got)?;
    ensure!(got == wanted.as_bytes(), "the reply to {path} is wrong");
    Ok(())
}

fn request_rate(metric: &str, request: impl Fn(u32) -> Result<()>) -> Result<Reading> {
    let (started, mut count) = (Instant::now(), 0);
    while started.elapsed() < WINDOW {
        request(count)?;
        count += 1;
    }
    Ok(Reading::new(metric, f64::from(count) / started.elapsed().as_secs_f64(), "req/s"))
}

pub fn kept_alive() -> Result<Reading> {
    let socket = connect()?;
    request_rate(KEPT_ALIVE, |number| get(&socket, number))
}

pub fn reconnecting() -> Result<Reading> {
    request_rate(RECONNECTING, |number| {
        let socket = connect()?;
        // Closing with a reset leaves no TIME_WAIT, in which a fast peer would run out of ports.
        rustix::net::sockopt::set_socket_linger(&socket, Some(Duration::ZERO))?;
        get(&socket, number)
    })
}

fn upload() -> Result<Reading> {
    let (mut socket, mut source) = (connect()?, Source::new());
    let started = Instant::now();
    ask(&socket, "/upload")?;
    while started.elapsed() < WINDOW {
        socket.write_all(source.next_block())?;
    }
    socket.shutdown(Shutdown::Write)?;
    let (sent, mut checked) = (source.position(), String::new());
    socket.read_to_string(&mut checked)?;
    ensure!(checked == sent.to_string(), "{sent} bytes were sent, but the server says {checked:?}");
    Ok(Reading::throughput(UPLOAD, sent, started.elapsed()))
}

fn download() -> Result<Reading> {
    let (mut socket, mut checker) = (connect()?, Checker::new());
    let started = Instant::now();
    ask(&socket, "/download")?;
    while started.elapsed() < WINDOW {
        ensure!(checker.read_block(&mut socket)?, "the server stopped sending");
    }
    Ok(Reading::throughput(DOWNLOAD, checker.position(), started.elapsed()))
}

fn measure() -> Result<Vec<Reading>> {
    Ok(vec![
        kept_alive().context(KEPT_ALIVE)?,
        reconnecting().context(RECONNECTING)?,
        upload().context(UPLOAD)?,
        download().context(DOWNLOAD)?,
    ])
}
