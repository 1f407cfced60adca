//! The guest's ends of relayed TCP connections.

use std::collections::hash_map::{Entry, HashMap};
use std::io;
use std::net::{Ipv6Addr, SocketAddr, TcpListener};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Mutex, mpsc};
use std::time::Duration;

use pvisor_protocol::net::socket::{self, canonical, errno, set_option};
use pvisor_protocol::net::{Answer, Kind, Question};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, sockopt};

use super::device::Mark;
use super::{Door, Relay, lock, pump, spawn};

/// A handshake on the loopback device takes no time, unless the program has given up.
const HANDSHAKE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct State {
    /// Who waits for each connection that is being dialled, by its source and destination.
    dialling: Mutex<HashMap<(SocketAddr, SocketAddr), mpsc::Sender<OwnedFd>>>,
    listening: Mutex<bool>,
}

/// Tries on the host a connection that found no listener here. The program's SYN waits meanwhile.
pub fn dial(relay: &'static Relay, from: SocketAddr, to: SocketAddr, syn: &[u8]) {
    // Without room the SYN is dropped, and the program sends it again later.
    let Ok((ticket, door)) = relay.traffic.admit().and_then(|it| Ok((it, Door::open()?))) else {
        return;
    };
    let (sender, accepted) = mpsc::channel();
    match lock(&relay.tcp.dialling).entry((from, to)) {
        Entry::Occupied(_) => return,
        Entry::Vacant(entry) => entry.insert(sender),
    };
    let forget = move || drop(lock(&relay.tcp.dialling).remove(&(from, to)));
    let syn = syn.to_vec();
    relay.ask(Question::Dial { to, vsock_port: door.port }, move |answer| {
        if let Answer::Failed(errno) = answer {
            forget();
            return relay.injector.reject_syn(from, to, &syn, errno);
        }
        let finish = move || {
            let ends = listen(relay).and_then(|()| door.accept()).and_then(|far| {
                relay.injector.admit_syn(from, to, &syn);
                Ok((accepted.recv_timeout(HANDSHAKE).map_err(|_| Errno::TIMEDOUT)?, far))
            });
            forget();
            match ends {
                Ok((local, far)) => pump::carry(ticket, local, Kind::Stream, far),
                Err(errno) => relay.injector.reject_syn(from, to, &syn, errno.raw_os_error()),
            }
        };
        if spawn(finish).is_err() {
            forget();
        }
    });
}

/// Starts, on first need, the listener that takes admitted SYNs for any address and port.
fn listen(relay: &'static Relay) -> Result<(), Errno> {
    let mut listening = lock(&relay.tcp.listening);
    if *listening {
        return Ok(());
    }
    let listener = open(AddressFamily::INET6)?;
    sockopt::set_ipv6_v6only(&listener, false)?;
    net::bind(&listener, &SocketAddr::from((Ipv6Addr::UNSPECIFIED, 0)))?;
    net::listen(&listener, libc::SOMAXCONN)?;
    relay.device.set_listener(listener.as_fd()).map_err(|error| errno(&error))?;
    let listener = TcpListener::from(listener);
    let hand_over = move || -> io::Result<()> {
        let (stream, from) = listener.accept()?;
        let ends = (canonical(from), canonical(stream.local_addr()?));
        if let Some(waiter) = lock(&relay.tcp.dialling).get(&ends) {
            let _ = waiter.send(stream.into());
        }
        Ok(())
    };
    let accept = move || {
        loop {
            // Only a lack of memory fails here, and that passes.
            if hand_over().is_err() {
                std::thread::sleep(Duration::from_millis(10));
            }
        }
    };
    spawn(accept).map_err(|error| errno(&error))?;
    *listening = true;
    Ok(())
}

/// Connects to a program's listener, which sees the address of the real `peer`.
pub fn connect(peer: SocketAddr, local: SocketAddr) -> Result<OwnedFd, Errno> {
    let from = |port| {
        let stream = open(socket::family(peer))?;
        Mark::Local.apply(stream.as_fd())?;
        net::bind(&stream, &SocketAddr::new(peer.ip(), port))?;
        net::connect(&stream, &local).map(|()| stream)
    };
    // The peer's port may be taken here.
    from(peer.port()).or_else(|errno| match errno {
        Errno::ADDRINUSE | Errno::ADDRNOTAVAIL => from(0),
        _ => Err(errno),
    })
}

/// A socket that may have any address, and keeps no program from having the same port.
fn open(family: AddressFamily) -> Result<OwnedFd, Errno> {
    let socket = socket::open(family, Kind::Stream, SocketFlags::empty())?;
    set_option(&socket, libc::SOL_IP, libc::IP_TRANSPARENT, 1)?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    sockopt::set_tcp_nodelay(&socket, true)?;
    Ok(socket)
}
