//! Unix sockets on volumes. The guest reaches only files that the file server shows it.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use pvisor_protocol::net::socket::{self, connect_as, errno};
use pvisor_protocol::net::{Answer, Arrival, Kind, User};
use rustix::event::epoll::EventFlags;
use rustix::fs::{self, AtFlags, Gid, Mode, Stat, Uid};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, Shutdown, SocketAddrUnix, SocketFlags};
use rustix::process::fchdir;

use crate::session::{Session, Source};
use crate::streams::Streams;

const MAX_SOCKETS: usize = 256;

/// The host's socket at the path of one that the guest has bound.
struct Mirror {
    fd: OwnedFd,
    kind: Kind,
    /// The guest's number for its socket.
    socket: u64,
    file: (u64, u64),
}

impl Drop for Mirror {
    /// A relay of datagrams has a copy of the descriptor.
    fn drop(&mut self) {
        let _ = net::shutdown(&self.fd, Shutdown::Both);
    }
}

#[derive(Default)]
pub struct UnixSockets(BTreeMap<u64, Mirror>);

fn identity(stat: &Stat) -> (u64, u64) {
    (stat.st_dev, stat.st_ino)
}

impl UnixSockets {
    pub fn dial(
        &self,
        session: &Session,
        streams: &mut Streams,
        kind: Kind,
        inode: u64,
        user: User,
        vsock_port: u32,
    ) -> Result<Answer, Errno> {
        let file = session.machine.socket_file(inode).map_err(|_| Errno::CONNREFUSED)?;
        let wanted = identity(&fs::fstat(&file)?);
        if let Some(mirror) = self.0.values().find(|mirror| mirror.file == wanted) {
            return Ok(Answer::Own(mirror.socket));
        }
        let fd = socket::open(AddressFamily::UNIX, kind, SocketFlags::NONBLOCK)?;
        fchdir(session.machine.proc())?;
        let address = SocketAddrUnix::new(format!("self/fd/{}", file.as_raw_fd()))?;
        connect_as(user, || net::connect(&fd, &address))?;
        streams.splice(session, fd, kind, vsock_port)?;
        Ok(Answer::Done)
    }

    /// A socket can only be bound to a file that the call makes, so the guest's is replaced.
    pub fn bind(
        &mut self,
        session: &mut Session,
        streams: &mut Streams,
        socket: u64,
        kind: Kind,
        inode: u64,
        path: &[u8],
    ) -> Result<(), Errno> {
        if self.0.len() >= MAX_SOCKETS || (kind == Kind::Datagram && !streams.has_room()) {
            return Err(Errno::NOBUFS);
        }
        let path = Path::new(OsStr::from_bytes(path));
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
        let address = SocketAddrUnix::new(name)?;
        let directory = session.machine.shared_directory(parent).map_err(|error| errno(&error))?;
        let known = session.machine.socket_file(inode).map_err(|error| errno(&error))?;
        let old = fs::statat(&directory, name, AtFlags::SYMLINK_NOFOLLOW)?;
        if identity(&old) != identity(&fs::fstat(known)?) {
            return Err(Errno::STALE);
        }

        let fd = socket::open(AddressFamily::UNIX, kind, SocketFlags::NONBLOCK)?;
        rustix::process::umask(Mode::from_raw_mode(!old.st_mode & 0o777));
        fs::unlinkat(&directory, name, AtFlags::empty())?;
        fchdir(&directory)?;
        let bound = net::bind(&fd, &address);
        // A working directory would keep the volume busy.
        fchdir(session.machine.proc())?;
        bound?;
        let (uid, gid) = (Uid::from_raw(old.st_uid), Gid::from_raw(old.st_gid));
        fs::chownat(&directory, name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)?;
        let file = identity(&fs::statat(&directory, name, AtFlags::SYMLINK_NOFOLLOW)?);

        if kind == Kind::Datagram {
            let copy = fd.try_clone().map_err(|error| errno(&error))?;
            streams.offer(session, copy, Arrival::Unix { socket, kind, user: User::default() });
        }
        self.0.insert(session.number(), Mirror { fd, kind, socket, file });
        Ok(())
    }

    pub fn listen(&self, session: &Session, socket: u64) -> Result<(), Errno> {
        let found = self.0.iter().find(|(_, mirror)| mirror.socket == socket);
        let (number, mirror) = found.ok_or(Errno::NOENT)?;
        net::listen(&mirror.fd, libc::SOMAXCONN)?;
        match session.watch(&mirror.fd, Source::Unix(*number), EventFlags::IN | EventFlags::ET) {
            Err(Errno::EXIST) => Ok(()),
            other => other,
        }
    }

    pub fn close(&mut self, socket: u64) {
        self.0.retain(|_, mirror| mirror.socket != socket);
    }

    pub fn serve(&self, session: &mut Session, streams: &mut Streams, number: u64) {
        let Some(&Mirror { ref fd, kind, socket, .. }) = self.0.get(&number) else { return };
        streams.accept(session, Source::Unix(number), fd, |stream| {
            Some(Arrival::Unix { socket, kind, user: peer(stream)? })
        });
    }
}

/// `rustix` would insist on a pid, which a peer in another pid namespace has none of here.
fn peer(stream: &OwnedFd) -> Option<User> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let (fd, mut length) = (stream.as_raw_fd(), size_of_val(&peer) as libc::socklen_t);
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
    (result == 0).then_some(User { uid: peer.uid, gid: peer.gid })
}
