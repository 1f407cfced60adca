//! The guest's ends of relayed unix sockets.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use pvisor_protocol::SHARED_FS;
use pvisor_protocol::net::socket::{self, connect_as, errno};
use pvisor_protocol::net::{Answer, Kind, Question, User};
use rustix::fs::{AtFlags, CWD, StatxFlags, makedev, statx};
use rustix::io::Errno;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags};

use super::device::{self, Reply, SocketFile, UnixCall};
use super::{Door, PATIENCE, Relay, lock, pump, spawn};

#[derive(Default)]
pub struct State {
    volumes: OnceLock<Option<u64>>,
    /// What stands for each of the host's datagram sockets, by inode. Every `sendto` asks anew.
    datagram_sockets: Mutex<HashMap<u64, Arc<OwnedFd>>>,
}

impl State {
    pub fn is_on_volume(&self, file: SocketFile) -> bool {
        let device = || {
            let stat =
                statx(CWD, SHARED_FS.1, AtFlags::STATX_DONT_SYNC, StatxFlags::empty()).ok()?;
            Some(makedev(stat.stx_dev_major, stat.stx_dev_minor))
        };
        *self.volumes.get_or_init(device) == Some(file.device)
    }
}

pub fn serve(relay: &'static Relay, question: u64, file: SocketFile, call: UnixCall<'_>) {
    let inode = file.inode;
    match call {
        UnixCall::Bind { socket, kind, path } => {
            relay
                .forward(question, Question::BindUnix { socket, kind, inode, path: path.to_vec() });
        }
        UnixCall::Listen { socket } => relay.forward(question, Question::ListenUnix { socket }),
        UnixCall::Connect { kind, user } => {
            let known = lock(&relay.unix.datagram_sockets).get(&inode).cloned();
            if let Some(socket) = known {
                return relay.device.reply(question, Reply::Socket(socket.as_fd()));
            }
            let fail = move |errno: Errno| {
                relay.device.reply(question, Reply::Failed(errno.raw_os_error()));
            };
            if spawn(move || dial(relay, question, kind, inode, user).unwrap_or_else(fail)).is_err()
            {
                fail(Errno::AGAIN);
            }
        }
    }
}

fn dial(relay: &Relay, question: u64, kind: Kind, inode: u64, user: User) -> Result<(), Errno> {
    let (ticket, door, began) = (relay.traffic.admit()?, Door::open()?, Instant::now());
    loop {
        match relay.ask_and_wait(Question::DialUnix { kind, inode, user, vsock_port: door.port }) {
            Answer::Done => break,
            Answer::Own(socket) => {
                relay.device.reply(question, Reply::Reported(socket));
                return Ok(());
            }
            // A full backlog signals nothing to a socket that does not block.
            Answer::Failed(libc::EAGAIN) if began.elapsed() < PATIENCE => {
                std::thread::sleep(Duration::from_millis(5) + began.elapsed() / 8);
            }
            Answer::Failed(errno) => return Err(Errno::from_raw_os_error(errno)),
        }
    }
    let far = door.accept()?;
    let socket = socket::open(AddressFamily::UNIX, kind, SocketFlags::empty())?;
    if kind == Kind::Datagram {
        let copy = socket.try_clone().map_err(|error| errno(&error))?;
        lock(&relay.unix.datagram_sockets).insert(inode, Arc::new(copy));
        relay.device.reply(question, Reply::Socket(socket.as_fd()));
        pump::carry(ticket, socket, kind, far);
        lock(&relay.unix.datagram_sockets).remove(&inode);
        return Ok(());
    }

    // A listener needs a name. Without its file, only the reply leads to it.
    let path = format!("/relay-{}-{question}", std::process::id());
    net::bind(&socket, &SocketAddrUnix::new(&path)?)?;
    rustix::fs::unlink(&path)?;
    net::listen(&socket, 1)?;
    set_socket_timeout(&socket, Timeout::Recv, Some(PATIENCE))?;
    if relay.device.try_reply(question, Reply::Socket(socket.as_fd())) {
        let local = net::accept_with(socket, SocketFlags::CLOEXEC)?;
        pump::carry(ticket, local, kind, far);
    }
    Ok(())
}

/// Connects to a program's socket, which sees `user` as its peer.
pub fn connect(socket: u64, kind: Kind, user: User) -> Result<OwnedFd, Errno> {
    let stream = socket::open(AddressFamily::UNIX, kind, SocketFlags::empty())?;
    let address = SocketAddrUnix::new_abstract_name(&device::name_of(socket))?;
    connect_as(user, || net::connect(&stream, &address))?;
    Ok(stream)
}
