//! What a guest says to the host: a session with its streams, a chore's answer, the network's
//! messages, and the records of unix sockets. All of it crosses socket pairs.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use pvisor_net::Machine;
use pvisor_net::fuzzing::Session;
use pvisor_protocol::net::{self, Binding, Datagram, Kind, Question, records};
use pvisor_protocol::{
    Channel, Exit, GuestProcess, Reply, StreamEvent, Streams, Survey, ToHost, printable,
};
use serde::Serialize;

use crate::input::{Input, bytes, join};
use crate::{Target, memory_file};

pub const TARGET: Target = Target { run, seeds };

const SESSION: u8 = 0;
const CHORE: u8 = 1;
const NETWORK: u8 = 2;
const RECORDS: u8 = 3;

/// Less than a socket takes without a reader.
const MOST: usize = 64 << 10;

fn run(bytes: &[u8]) -> bool {
    let mut input = Input(bytes);
    let (kind, is_raw) = (input.u8() % 4, input.u8() % 2 == 1);
    let frame = |body: Input<'_>| bytes![(body.0.len() as u32), body.0];
    let mut wire =
        if is_raw { input.0.into() } else { input.steps().flat_map(frame).collect::<Vec<_>>() };
    wire.truncate(MOST);
    match kind {
        SESSION => session(&Channel::new(arrived(&wire))),
        CHORE => Channel::new(arrived(&wire)).recv::<Result<Survey, String>>().is_ok(),
        NETWORK => network(wire),
        _ => relay(&wire),
    }
}

/// A socket whose peer has sent `wire` and gone.
fn arrived(wire: &[u8]) -> UnixStream {
    let (mut guest, host) = UnixStream::pair().unwrap();
    guest.write_all(wire).unwrap();
    host
}

fn session(channel: &Channel) -> bool {
    let (streams, output, mut wanted) = (Streams::new(|_| Ok(())), memory_file(&[]), Vec::new());
    streams.add_source(0, memory_file(b"input").into()).unwrap();
    streams.add_sink(1, output.try_clone().unwrap().into());
    let has_exited = loop {
        match channel.recv() {
            Ok(ToHost::Stream(mut event)) => {
                let mut data = Vec::new();
                if let StreamEvent::Data(_, bytes) = &mut event {
                    // So that a short input can fill the window.
                    let copies =
                        if bytes.starts_with(b"*") { (200 << 10) / bytes.len() } else { 1 };
                    *bytes = bytes.repeat(copies);
                    data.clone_from(bytes);
                }
                if wanted.len() > 2 << 20 || streams.receive(event).is_err() {
                    break false;
                }
                wanted.extend(data);
            }
            Ok(ToHost::Reply(_, Err(text))) => {
                assert!(!printable(&text).contains(|c: char| c.is_control() && c != '\n'));
            }
            Ok(ToHost::Exited(_)) => break true,
            Ok(_) => {}
            Err(_) => break false,
        }
    };
    streams.abandon();
    streams.finish_sources(Duration::ZERO);
    streams.finish_sinks();
    let mut written = vec![0; output.metadata().unwrap().len() as usize];
    output.read_exact_at(&mut written, 0).unwrap();
    assert!(written == wanted, "the sink has other bytes than were sent");
    has_exited
}

/// A guest that sends these bytes, and has nothing but that connection.
struct Talker(Vec<u8>, std::sync::Mutex<Vec<UnixStream>>, File);

impl Machine for Talker {
    fn connect(&self, _: u32, stream: OwnedFd) {
        let mut stream = UnixStream::from(stream);
        stream.write_all(&self.0).and_then(|()| stream.shutdown(Shutdown::Write)).unwrap();
        self.1.lock().unwrap().push(stream);
    }
    fn attach_tap(&self, _: u16, _: OwnedFd) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
    fn detach_tap(&self, _: u16) {}
    fn open_tun(&self) -> io::Result<OwnedFd> {
        Err(io::ErrorKind::Unsupported.into())
    }
    fn proc(&self) -> BorrowedFd<'_> {
        self.2.as_fd()
    }
    fn socket_file(&self, _: u64) -> io::Result<OwnedFd> {
        Err(io::ErrorKind::NotFound.into())
    }
    fn shared_directory(&self, _: &Path) -> io::Result<OwnedFd> {
        Err(io::ErrorKind::NotFound.into())
    }
    fn warn(&self, _: &str) {}
}

/// The messages name addresses, so they are only read and never acted on.
fn network(wire: Vec<u8>) -> bool {
    let guest = Talker(wire, Default::default(), File::open("/proc").unwrap());
    let mut session = Session::open(Arc::new(guest), "c".into()).unwrap();
    while session.read().is_ok() {
        loop {
            match session.message() {
                Ok(Some(net::ToHost::Finished)) => return true,
                Ok(Some(message)) => {
                    let again: net::ToHost = postcard::from_bytes(&encode(&message)).unwrap();
                    assert_eq!(encode(&again), encode(&message));
                }
                Ok(None) => break,
                Err(_) => return false,
            }
        }
    }
    false
}

fn relay(wire: &[u8]) -> bool {
    let (user, socket) = UnixDatagram::pair().unwrap();
    // Nobody reads meanwhile, so the relay must fail when the socket is full.
    socket.set_write_timeout(Some(Duration::from_micros(1))).unwrap();
    records::relay(socket.as_fd(), Kind::Datagram, &arrived(wire)).unwrap();
    user.set_nonblocking(true).unwrap();
    let (mut sent, mut record) = (Input(wire), vec![0; MOST]);
    while let Ok(len) = user.recv(&mut record) {
        assert_eq!((sent.u32() as usize, sent.take(len)), (len, &record[..len]));
    }
    sent.0.is_empty()
}

fn encode(message: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(message).unwrap()
}

fn seeds() -> Vec<Vec<u8>> {
    let files = BTreeMap::from([("memory.stat".to_owned(), "anon 1\n".to_owned())]);
    let process = GuestProcess { uid: 0, name: "sh".into(), args: vec!["-c".into()] };
    let session = [
        ToHost::Stream(StreamEvent::Data(1, b"output".into())),
        ToHost::Stream(StreamEvent::Data(1, b"*".into())),
        ToHost::Stream(StreamEvent::Taken(0, 5)),
        ToHost::Stream(StreamEvent::Refused(0)),
        ToHost::Stream(StreamEvent::End(1)),
        ToHost::Reply(1, Ok(Reply::Processes(vec![process]))),
        ToHost::Reply(2, Ok(Reply::Files(files.clone()))),
        ToHost::Reply(3, Err("no\x1b[2J".into())),
        ToHost::Exited(Exit::Signal(9)),
    ];
    let survey = Survey { cgroups: [("c".into(), files)].into(), idle_for: Some(Duration::MAX) };
    let [from, to] = ["192.0.2.1:1", "[2001:db8::1]:2"].map(|end| end.parse().unwrap());
    let (socket, kind) = (1, Kind::Stream);
    let binding = Binding { socket, kind, address: from, v6_only: false, reuse: true };
    let network = [
        net::ToHost::Configured(Ok(vec!["route".into()])),
        net::ToHost::Ask(1, Question::Listen(binding)),
        net::ToHost::Ask(2, Question::BindUnix { socket, kind, inode: 1, path: b"/v/s".into() }),
        net::ToHost::Ask(3, Question::Dial { to, vsock_port: 9 }),
        net::ToHost::Deliver(1, Some(9)),
        net::ToHost::Datagram(Datagram { from, to, data: b"data".into() }),
        net::ToHost::Finished,
    ];
    vec![
        bytes![[SESSION, 0], join(&session.each_ref().map(encode))],
        bytes![[CHORE, 0], encode(&Ok::<_, String>(survey))],
        bytes![[NETWORK, 0], join(&network.each_ref().map(encode))],
        bytes![[RECORDS, 1], 2u32, b"ab", 0u32, 1u32, b"c"],
    ]
}
