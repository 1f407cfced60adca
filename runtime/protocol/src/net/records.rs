//! Unix datagrams and sequenced packets on a stream, each behind its length.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::net::{self, RecvFlags, SendFlags, Shutdown};

use super::Kind;

/// More than a unix socket with the default buffer can send at once.
const MAX_RECORD: usize = 256 << 10;

/// Carries records both ways until both have ended. Both sockets must be blocking.
pub fn relay(records: BorrowedFd<'_>, kind: Kind, stream: &UnixStream) -> io::Result<()> {
    std::thread::scope(|scope| {
        std::thread::Builder::new().spawn_scoped(scope, || {
            let how = pack(records, stream).map_or(Shutdown::Both, |()| Shutdown::Write);
            let _ = net::shutdown(stream, how);
        })?;
        // Datagrams have no connection whose peer could end the other direction.
        let half = unpack(stream, records).is_ok() && kind == Kind::Sequenced;
        let _ = net::shutdown(records, if half { Shutdown::Write } else { Shutdown::Both });
        Ok(())
    })
}

fn pack(records: BorrowedFd<'_>, mut stream: &UnixStream) -> io::Result<()> {
    loop {
        let peek = RecvFlags::PEEK | RecvFlags::TRUNC;
        let (_, length) = retry_on_intr(|| net::recv(records, &mut [0u8; 0][..], peek))?;
        if length == 0 && has_ended(records)? {
            return Ok(());
        }
        let mut frame = vec![0; 4 + checked(length)?];
        frame[..4].copy_from_slice(&(length as u32).to_le_bytes());
        retry_on_intr(|| net::recv(records, &mut frame[4..], RecvFlags::empty()))?;
        stream.write_all(&frame)?;
    }
}

fn unpack(mut stream: &UnixStream, records: BorrowedFd<'_>) -> io::Result<()> {
    let mut header = [0; 4];
    while stream.read_exact(&mut header).is_ok() {
        let mut record = vec![0; checked(u32::from_le_bytes(header) as usize)?];
        stream.read_exact(&mut record)?;
        retry_on_intr(|| net::send(records, &record, SendFlags::NOSIGNAL))?;
    }
    Ok(())
}

/// Tells the end from an empty record, which reads the same.
fn has_ended(socket: impl AsFd) -> io::Result<bool> {
    let mut fds = [PollFd::new(&socket, PollFlags::RDHUP)];
    Ok(retry_on_intr(|| poll(&mut fds, Some(&Timespec::default())))? > 0)
}

fn checked(length: usize) -> io::Result<usize> {
    if length > MAX_RECORD { Err(rustix::io::Errno::MSGSIZE.into()) } else { Ok(length) }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixDatagram;

    use super::*;

    #[test]
    fn boundaries_survive_and_an_oversized_length_ends_the_relay() {
        let (user, records) = UnixDatagram::pair().unwrap();
        let (mut far, stream) = UnixStream::pair().unwrap();
        let relay = std::thread::spawn(move || relay(records.as_fd(), Kind::Datagram, &stream));

        for record in [&b"ab"[..], b"", b"c"] {
            user.send(record).unwrap();
        }
        let mut frames = [0; 15];
        far.read_exact(&mut frames).unwrap();
        assert_eq!(&frames, b"\x02\0\0\0ab\0\0\0\0\x01\0\0\0c");
        far.write_all(&frames).unwrap();
        assert_eq!([(); 3].map(|()| user.recv(&mut [0; 8]).unwrap()), [2, 0, 1]);

        far.write_all(&u32::MAX.to_le_bytes()).unwrap();
        relay.join().unwrap().unwrap();
    }
}
