//! With `$PUPPET` set, this binary makes the socket calls that its stdin names, and nothing else.
//!
//! Each line gets one line back: the result, or `error` and the errno's name.

use std::collections::HashMap;
use std::io::BufRead;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::process::Command;
use std::time::Duration;

use rustix::io::{Errno, Result};
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{
    self, AddressFamily, RecvFlags, SendFlags, Shutdown, SocketAddrAny, SocketAddrUnix, SocketType,
};

/// Runs before `main`, which belongs to the test harness.
#[used]
#[unsafe(link_section = ".init_array")]
static TAKE_OVER: extern "C" fn() = take_over;

extern "C" fn take_over() {
    if std::env::var_os("PUPPET").is_none() {
        return;
    }
    let mut sockets = HashMap::new();
    for line in std::io::stdin().lock().lines() {
        match obey(&mut sockets, &line.unwrap().split(' ').collect::<Vec<_>>()) {
            Ok(result) => println!("{result}"),
            Err(errno) => println!("error {:?}", errno.kind()),
        }
    }
    std::process::exit(0);
}

fn obey(sockets: &mut HashMap<String, OwnedFd>, words: &[&str]) -> Result<String> {
    let done = |_| "ok".to_owned();
    match *words {
        [verb @ ("bind" | "listen" | "connect" | "begin"), name, kind, address] => {
            let (address, socket) = (parse(address), open(kind, address)?);
            if verb == "begin" {
                rustix::io::ioctl_fionbio(&socket, true)?;
            }
            match verb {
                "bind" | "listen" => net::bind(&socket, &address)?,
                _ => match net::connect(&socket, &address) {
                    Err(Errno::INPROGRESS) if verb == "begin" => {}
                    other => other?,
                },
            }
            if verb == "listen" {
                net::listen(&socket, 512)?;
            }
            let local = show(Some(net::getsockname(&socket)?));
            sockets.insert(name.into(), socket);
            Ok(local)
        }
        ["accept", listener, name] => {
            let (socket, peer) = net::acceptfrom(&sockets[listener])?;
            let peer = match sockopt::socket_domain(&socket)? {
                AddressFamily::UNIX => peer_user(&socket),
                _ => show(peer),
            };
            sockets.insert(name.into(), socket);
            Ok(peer)
        }
        ["send", name, text] => send(&sockets[name], text.as_bytes()).map(done),
        ["send", name, text, to] => {
            net::sendto(&sockets[name], text.as_bytes(), SendFlags::empty(), &parse(to))?;
            Ok("ok".into())
        }
        [verb @ ("recv" | "recvfrom"), name] => {
            let mut buffer = vec![0; 1 << 16];
            let (count, _, from) =
                net::recvfrom(&sockets[name], &mut buffer[..], RecvFlags::empty())?;
            let text = String::from_utf8_lossy(&buffer[..count]);
            Ok(if verb == "recv" { text.into() } else { format!("{text} {}", show(from)) })
        }
        // Sends a known pattern, and then the end.
        ["pour", name, count] => {
            send(&sockets[name], &(0..count.parse().unwrap()).map(pattern).collect::<Vec<_>>())?;
            net::shutdown(&sockets[name], Shutdown::Write).map(done)
        }
        // Counts that pattern up to the end.
        ["drink", name] => {
            let (mut buffer, mut total) = (vec![0; 1 << 16], 0);
            while let (count @ 1.., _) =
                net::recv(&sockets[name], &mut buffer[..], RecvFlags::empty())?
            {
                if !buffer[..count].iter().copied().eq((total..total + count).map(pattern)) {
                    return Err(Errno::BADMSG);
                }
                total += count;
            }
            Ok(total.to_string())
        }
        ["reset", name] => {
            sockopt::set_socket_linger(sockets.remove(name).unwrap(), Some(Duration::ZERO))
                .map(done)
        }
        ["close", name] => sockets.remove(name).map(drop).map(done).ok_or(Errno::BADF),
        ["sh", ..] => {
            let output = Command::new("sh").args(["-c", &words[1..].join(" ")]).output().unwrap();
            let text =
                String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
            Ok(text.split_whitespace().collect::<Vec<_>>().join(" "))
        }
        _ => Err(Errno::NOSYS),
    }
}

fn open(kind: &str, address: &str) -> Result<OwnedFd> {
    let kind = match kind {
        "stream" => SocketType::STREAM,
        "dgram" => SocketType::DGRAM,
        _ => SocketType::SEQPACKET,
    };
    let socket =
        net::socket_with(parse(address).address_family(), kind, net::SocketFlags::CLOEXEC, None)?;
    sockopt::set_socket_reuseaddr(&socket, kind == SocketType::STREAM)?;
    for way in [Timeout::Recv, Timeout::Send] {
        sockopt::set_socket_timeout(&socket, way, Some(Duration::from_secs(60)))?;
    }
    Ok(socket)
}

fn send(socket: &OwnedFd, mut bytes: &[u8]) -> Result<()> {
    while !bytes.is_empty() {
        bytes = &bytes[net::send(socket, bytes, SendFlags::NOSIGNAL)?..];
    }
    Ok(())
}

fn pattern(at: usize) -> u8 {
    (at % 251) as u8
}

fn parse(address: &str) -> SocketAddrAny {
    match address.parse::<SocketAddr>() {
        Ok(address) => address.into(),
        Err(_) => SocketAddrUnix::new(address).unwrap().into(),
    }
}

fn show(address: Option<SocketAddrAny>) -> String {
    match address.map(SocketAddr::try_from) {
        Some(Ok(address)) => {
            SocketAddr::new(address.ip().to_canonical(), address.port()).to_string()
        }
        _ => "ok".into(),
    }
}

/// `rustix` would insist on a pid, which a peer in another namespace has none of.
fn peer_user(socket: &OwnedFd) -> String {
    let (mut peer, mut length) =
        (libc::ucred { pid: 0, uid: 0, gid: 0 }, size_of::<libc::ucred>() as _);
    let fd = std::os::fd::AsRawFd::as_raw_fd(socket);
    // SAFETY: the kernel writes at most `length` bytes to `peer`.
    let result = unsafe {
        libc::getsockopt(
            fd,
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            (&raw mut peer).cast(),
            &mut length,
        )
    };
    assert_eq!(result, 0);
    format!("{}:{}", peer.uid, peer.gid)
}
