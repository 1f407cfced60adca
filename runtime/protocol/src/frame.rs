//! Length-prefixed messages on a stream socket.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use postcard::ser_flavors::Size;
use rustix::io::{Errno, retry_on_intr};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The longest message. It has room for the largest arguments and environment that Linux executes.
pub const MAX_FRAME: usize = 16 << 20;

/// The most descriptors that one message carries.
const MAX_FDS: usize = 20;

/// One end of a connection. Any thread may send; one at a time receives.
///
/// It never reads ahead, so a forked child can take over between two messages.
#[derive(Debug)]
pub struct Channel {
    socket: OwnedFd,
    sending: Mutex<()>,
}

impl Channel {
    pub fn new(socket: impl Into<OwnedFd>) -> Self {
        Self { socket: socket.into(), sending: Mutex::new(()) }
    }

    pub fn pair() -> io::Result<(Self, Self)> {
        let (a, b) =
            net::socketpair(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        Ok((Self::new(a), Self::new(b)))
    }

    /// Makes a send or receive that stalls for `limit` fail with [`io::ErrorKind::TimedOut`].
    pub fn set_timeout(&self, limit: Option<Duration>) -> io::Result<()> {
        set_socket_timeout(&self.socket, Timeout::Recv, limit)?;
        Ok(set_socket_timeout(&self.socket, Timeout::Send, limit)?)
    }

    pub fn send(&self, message: &impl Serialize) -> io::Result<()> {
        self.send_with(message, &[])
    }

    /// Sends a message with descriptors, which only unix sockets carry.
    pub fn send_with(&self, message: &impl Serialize, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        let length = postcard::serialize_with_flavor(message, Size::default()).map_err(invalid)?;
        let mut frame = Vec::with_capacity(4 + check_length(length)?);
        frame.extend((length as u32).to_le_bytes());
        postcard::to_io(message, &mut frame).map_err(invalid)?;

        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !fds.is_empty() && !control.push(SendAncillaryMessage::ScmRights(fds)) {
            return Err(invalid(format!("{} descriptors in one message", fds.len())));
        }
        let _turn = self.sending.lock().unwrap_or_else(PoisonError::into_inner);
        let mut rest = &frame[..];
        while !rest.is_empty() {
            let sent = retry_on_intr(|| {
                net::sendmsg(&self.socket, &[IoSlice::new(rest)], &mut control, SendFlags::NOSIGNAL)
            });
            rest = &rest[sent.map_err(timed_out)?..];
            control.clear();
        }
        Ok(())
    }

    /// The next message. A closed connection is [`io::ErrorKind::UnexpectedEof`].
    pub fn recv<T: DeserializeOwned>(&self) -> io::Result<T> {
        Ok(self.recv_with()?.0)
    }

    /// The next message, and the descriptors that came with it.
    pub fn recv_with<T: DeserializeOwned>(&self) -> io::Result<(T, Vec<OwnedFd>)> {
        let mut fds = Vec::new();
        let mut header = [0; 4];
        self.fill(&mut header, &mut fds)?;
        let mut body = vec![0; check_length(u32::from_le_bytes(header) as usize)?];
        self.fill(&mut body, &mut fds)?;
        Ok((postcard::from_bytes(&body).map_err(invalid)?, fds))
    }

    fn fill(&self, mut buffer: &mut [u8], fds: &mut Vec<OwnedFd>) -> io::Result<()> {
        while !buffer.is_empty() {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let got = retry_on_intr(|| {
                let parts = &mut [IoSliceMut::new(buffer)];
                net::recvmsg(&self.socket, parts, &mut control, RecvFlags::CMSG_CLOEXEC)
            });
            let count = got.map_err(timed_out)?.bytes;
            if count == 0 {
                return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "connection closed"));
            }
            for message in control.drain() {
                if let RecvAncillaryMessage::ScmRights(received) = message {
                    fds.extend(received);
                }
            }
            buffer = &mut buffer[count..];
        }
        Ok(())
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

fn check_length(length: usize) -> io::Result<usize> {
    if length > MAX_FRAME {
        return Err(invalid(format!("a message of {length} bytes; the limit is {MAX_FRAME}")));
    }
    Ok(length)
}

fn timed_out(errno: Errno) -> io::Error {
    if errno == Errno::AGAIN { io::ErrorKind::TimedOut.into() } else { errno.into() }
}

pub(crate) fn invalid(cause: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ToHost;

    #[test]
    fn a_descriptor_arrives_with_its_own_message() {
        let (a, b) = Channel::pair().unwrap();
        a.send(&"first").unwrap();
        a.send_with(&"second", &[a.as_fd()]).unwrap();
        let (text, fds) = b.recv_with::<String>().unwrap();
        assert_eq!((text.as_str(), fds.len()), ("first", 0));
        let (text, fds) = b.recv_with::<String>().unwrap();
        assert_eq!((text.as_str(), fds.len()), ("second", 1));
    }

    #[test]
    fn an_oversized_message_is_refused_before_it_is_read() {
        let (a, b) = Channel::pair().unwrap();
        rustix::io::write(&a, &u32::MAX.to_le_bytes()).unwrap();
        assert_eq!(b.recv::<String>().unwrap_err().kind(), io::ErrorKind::InvalidData);
    }

    #[test]
    fn random_bytes_never_put_the_reader_out_of_step() {
        let mut random = fastrand::Rng::with_seed(1);
        let (a, b) = Channel::pair().unwrap();
        for round in 0..2000u32 {
            let mut frame = 24u32.to_le_bytes().to_vec();
            frame.extend((0..24).map(|i| if i < 3 { random.u8(..5) } else { random.u8(..) }));
            rustix::io::write(&a, &frame).unwrap();
            a.send(&round).unwrap();
            let _ = b.recv::<ToHost>();
            assert_eq!(b.recv::<u32>().unwrap(), round);
        }
    }
}
