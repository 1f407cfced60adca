//! A guest that breaks the protocol loses its network, and the host says why.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use pvisor_net::{Machine, Namespace, Network};
use pvisor_protocol::net::{Answer, Kind, Question, ToGuest, ToHost, User};
use pvisor_protocol::{Channel, Open};

const PATIENCE: Duration = Duration::from_secs(60);

/// Has no devices and no files, and hands its connections to the test.
struct Bare(mpsc::Sender<OwnedFd>, File);

impl Machine for Bare {
    fn connect(&self, _: u32, stream: OwnedFd) {
        self.0.send(stream).unwrap();
    }
    fn attach_tap(&self, _: u16, _: OwnedFd) -> io::Result<()> {
        unreachable!("the host's own namespace is never tapped")
    }
    fn detach_tap(&self, _: u16) {}
    fn open_tun(&self) -> io::Result<OwnedFd> {
        unreachable!("the host's own namespace is never tapped")
    }
    fn proc(&self) -> BorrowedFd<'_> {
        self.1.as_fd()
    }
    fn socket_file(&self, _: u64) -> io::Result<OwnedFd> {
        Err(io::ErrorKind::NotFound.into())
    }
    fn shared_directory(&self, _: &Path) -> io::Result<OwnedFd> {
        Err(rustix::io::Errno::NOENT.into())
    }
    fn warn(&self, _: &str) {}
}

fn attach() -> (Channel, Network) {
    let (sender, connections) = mpsc::channel();
    let machine = Arc::new(Bare(sender, File::open("/proc").unwrap()));
    let network = Network::attach(machine, Namespace::Host, "c").unwrap();
    let host = Channel::new(connections.recv().unwrap());
    host.set_timeout(Some(PATIENCE)).unwrap();
    assert!(matches!(host.recv().unwrap(), Open::Network { container } if container == "c"));
    (host, network)
}

#[test]
fn a_refusal_reaches_start_without_its_escape_sequences() {
    let (host, network) = attach();
    host.send(&Err::<(), _>("no\x1b[2J")).unwrap();
    let error = network.sync(PATIENCE).unwrap_err().to_string();
    assert_eq!(error, "the guest cannot set up its network: no\\u{1b}[2J");
}

#[test]
fn an_oversized_message_is_refused_before_it_is_read() {
    let (host, network) = attach();
    rustix::io::write(&host, &u32::MAX.to_le_bytes()).unwrap();
    let error = network.sync(PATIENCE).unwrap_err().to_string();
    assert!(error.ends_with("a message of 4294967295 bytes; the limit is 67584"), "{error}");
}

#[test]
fn numbers_and_paths_that_name_nothing_get_errors() {
    let (host, _network) = attach();
    host.send(&Ok::<(), String>(())).unwrap();
    host.send(&ToHost::Closed(7)).unwrap();
    host.send(&ToHost::Deliver(7, Some(7))).unwrap();
    let (kind, user) = (Kind::Stream, User::default());
    let bind = |path: &[u8]| Question::BindUnix { socket: 7, kind, inode: 7, path: path.to_vec() };
    for (question, errno) in [
        (Question::ListenUnix { socket: 7 }, libc::ENOENT),
        (Question::DialUnix { kind, inode: 7, user, vsock_port: 7 }, libc::ECONNREFUSED),
        (bind(b""), libc::EINVAL),
        (bind(b"/volume/.."), libc::EINVAL),
        (bind(&[b'x'; 200]), libc::ENAMETOOLONG),
        (bind(b"/volume/s"), libc::ENOENT),
    ] {
        host.send(&ToHost::Ask(1, question)).unwrap();
        let answer = std::iter::repeat_with(|| host.recv().unwrap()).find_map(|got| match got {
            ToGuest::Answer(1, answer) => Some(answer),
            _ => None,
        });
        assert_eq!(answer, Some(Answer::Failed(errno)));
    }
    drop(host);
}
