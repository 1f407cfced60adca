//! Byte streams that share one connection.
//!
//! Each stream has its own window, so a reader that stalls holds up its own writer and nothing
//! else: not the other streams, and not signals. The descriptors may be shared with other
//! processes, so their flags are left alone and each one that can block gets a thread.

use std::collections::HashMap;
use std::io;
use std::mem;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use rustix::buffer::spare_capacity;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::frame::invalid;

/// How many bytes of one stream may be in flight.
const WINDOW: usize = 512 << 10;
const CHUNK: usize = 128 << 10;

#[derive(Debug, Serialize, Deserialize)]
pub enum StreamEvent {
    Data(u16, #[serde(with = "serde_bytes")] Vec<u8>),
    End(u16),
    /// The receiver has passed on this many bytes.
    Taken(u16, u32),
    /// Nobody reads the stream any more.
    Refused(u16),
}

struct Source {
    credit: usize,
    refused: bool,
    finished: bool,
    wake: Arc<OwnedFd>,
}

#[derive(Default)]
struct Sink {
    /// Present until the first bytes arrive and a thread takes it.
    idle: Option<OwnedFd>,
    /// Whether it is a socket of our own that a source also reads, so that closing is not enough.
    duplex: bool,
    queue: Vec<u8>,
    unacknowledged: usize,
    /// How much of that an earlier peer had sent, and so does not count against this one.
    inherited: usize,
    /// Bytes that have arrived and are not written yet.
    unwritten: usize,
    ended: bool,
    finished: bool,
}

#[derive(Default)]
struct State {
    sources: HashMap<u16, Source>,
    sinks: HashMap<u16, Sink>,
    /// When sources stop waiting for more.
    cut_off: Option<Instant>,
    /// Bytes written to sinks.
    delivered: u64,
    /// Sources that were cut off while a writer still had them open.
    lingering: Vec<OwnedFd>,
    /// Whether sources are left unread, and how many are between a read and its sending.
    held: bool,
    busy: usize,
    /// Whether the peer has taken the place of another, and so knows nothing of what that sent.
    rejoined: bool,
    /// Whether the peer is an earlier self of the last, and so may write to what that has ended.
    rewound: bool,
}

pub struct Streams {
    state: Mutex<State>,
    changed: Condvar,
    send: Box<dyn Fn(StreamEvent) -> io::Result<()> + Send + Sync>,
}

impl Streams {
    pub fn new(send: impl Fn(StreamEvent) -> io::Result<()> + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self { state: Mutex::default(), changed: Condvar::new(), send: Box::new(send) })
    }

    /// Sends what `fd` yields to the peer's sink `id`.
    pub fn add_source(self: &Arc<Self>, id: u16, fd: OwnedFd) -> io::Result<()> {
        let wake = Arc::new(eventfd(0, EventfdFlags::CLOEXEC)?);
        let source = Source { credit: WINDOW, refused: false, finished: false, wake: wake.clone() };
        self.lock().sources.insert(id, source);
        let this = self.clone();
        thread::Builder::new().spawn(move || {
            let lingers = this.pump(id, &fd, &wake).unwrap_or(false);
            let _ = (this.send)(StreamEvent::End(id));
            let mut state = this.lock();
            state.lingering.extend(lingers.then_some(fd));
            state.sources.entry(id).and_modify(|source| source.finished = true);
            this.changed.notify_all();
        })?;
        Ok(())
    }

    /// Writes what the peer's source `id` sends to `fd`, and closes it at the end.
    pub fn add_sink(&self, id: u16, fd: OwnedFd) {
        self.lock().sinks.insert(id, Sink { idle: Some(fd), ..Sink::default() });
    }

    /// Makes a socket that nobody else uses both source and sink.
    pub fn add_socket(self: &Arc<Self>, id: u16, socket: OwnedFd) -> io::Result<()> {
        let sink = Sink { idle: Some(socket.try_clone()?), duplex: true, ..Sink::default() };
        self.lock().sinks.insert(id, sink);
        self.add_source(id, socket)
    }

    /// Takes an event from the peer, without blocking. An error means that it broke the protocol.
    pub fn receive(self: &Arc<Self>, event: StreamEvent) -> io::Result<()> {
        let unknown = |id| invalid(format!("stream {id} is not open"));
        let mut state = self.lock();
        match event {
            StreamEvent::Data(id, bytes) => {
                let State { rejoined, rewound, .. } = *state;
                let Some(sink) = state.sinks.get_mut(&id).filter(|sink| !sink.ended) else {
                    return if rejoined || rewound { Ok(()) } else { Err(unknown(id)) };
                };
                sink.unacknowledged += bytes.len();
                sink.unwritten += bytes.len();
                if sink.unacknowledged > WINDOW + sink.inherited && !rejoined {
                    return Err(invalid(format!("stream {id} overran its {WINDOW}-byte window")));
                }
                if sink.queue.is_empty() {
                    sink.queue = bytes
                } else {
                    sink.queue.extend(bytes)
                }
                if let Some(fd) = sink.idle.take() {
                    let this = self.clone();
                    thread::Builder::new().spawn(move || this.deliver(id, fd))?;
                }
            }
            StreamEvent::End(id) => state.sinks.get_mut(&id).ok_or_else(|| unknown(id))?.end(),
            // These two may be about what a peer before us sent, to a source that we have not added.
            StreamEvent::Taken(id, count) => {
                let grant = |s: &mut Source| s.credit = (s.credit + count as usize).min(WINDOW);
                state.sources.entry(id).and_modify(grant);
            }
            StreamEvent::Refused(id) => _ = state.sources.entry(id).and_modify(Source::refuse),
        }
        drop(state);
        self.changed.notify_all();
        Ok(())
    }

    /// Stops reading the sources. Returns whether all that was read has been sent within `limit`.
    pub fn hold(&self, limit: Duration) -> bool {
        let mut state = self.lock();
        state.held = true;
        let waited = self.changed.wait_timeout_while(state, limit, |state| state.busy > 0);
        !waited.unwrap_or_else(PoisonError::into_inner).1.timed_out()
    }

    /// While the sources are held: whether all that has arrived gets written within `limit`.
    pub fn drain(&self, limit: Duration) -> bool {
        let behind =
            |state: &mut State| state.sinks.values().any(|s| s.unwritten > 0 && !s.finished);
        let waited = self.changed.wait_timeout_while(self.lock(), limit, behind);
        !waited.unwrap_or_else(PoisonError::into_inner).1.timed_out()
    }

    pub fn release(&self) {
        self.lock().held = false;
        self.changed.notify_all();
    }

    /// Goes on with a new peer, which is trusted. The sources must be held.
    pub fn rejoin(&self) -> io::Result<()> {
        self.lock().rejoined = true;
        self.restart_sources()
    }

    /// Goes on with a peer that is as the last one was some time ago, and no more trusted. The
    /// sources must be held. What has ended since then stays closed.
    pub fn rewind(&self) -> io::Result<()> {
        let mut state = self.lock();
        state.rewound = true;
        state.sinks.values_mut().for_each(|sink| sink.inherited = sink.unacknowledged);
        let closed = state.sinks.iter().filter(|(_, sink)| sink.ended || sink.finished);
        let closed: Vec<u16> = closed.map(|(&id, _)| id).collect();
        drop(state);
        closed.into_iter().try_for_each(|id| (self.send)(StreamEvent::Refused(id)))?;
        self.restart_sources()
    }

    fn restart_sources(&self) -> io::Result<()> {
        let mut state = self.lock();
        state.sources.values_mut().for_each(|source| source.credit = WINDOW);
        let ended = state.sources.iter().filter(|(_, source)| source.finished);
        let ended: Vec<u16> = ended.map(|(&id, _)| id).collect();
        drop(state);
        ended.into_iter().try_for_each(|id| (self.send)(StreamEvent::End(id)))
    }

    /// Sends all that the sources hold and ends them. A source that is still open gets `grace`
    /// to close by itself; those that did not are returned.
    pub fn finish_sources(&self, grace: Duration) -> Vec<OwnedFd> {
        let mut state = self.lock();
        (state.cut_off, state.held) = (Some(Instant::now() + grace), false);
        self.changed.notify_all();
        state.sources.values().for_each(Source::wake);
        state = self.wait_while(state, |state| state.sources.values().any(|s| !s.finished));
        mem::take(&mut state.lingering)
    }

    /// Ends the sinks, and waits until all that they received has been written.
    pub fn finish_sinks(&self) {
        let mut state = self.lock();
        state.sinks.values_mut().for_each(Sink::end);
        self.changed.notify_all();
        drop(self.wait_while(state, |state| state.sinks.values().any(|sink| !sink.finished)));
    }

    /// Closes every stream, because the peer is gone.
    pub fn abandon(&self) {
        let mut state = self.lock();
        state.sources.values_mut().for_each(Source::refuse);
        state.sinks.values_mut().for_each(Sink::end);
        self.changed.notify_all();
    }

    /// How many bytes have been written to sinks.
    pub fn delivered(&self) -> u64 {
        self.lock().delivered
    }

    /// Returns whether the source was cut off before its end.
    fn pump(&self, id: u16, fd: &OwnedFd, wake: &OwnedFd) -> io::Result<bool> {
        // What is left to send once the cut-off has passed: a busy writer must not hold up the end.
        let mut remainder: Option<usize> = None;
        loop {
            let state = self.wait_while(self.lock(), |state| {
                state.sources.get(&id).is_some_and(|s| (s.credit == 0 || state.held) && !s.refused)
            });
            let Source { credit, refused, .. } = state.sources[&id];
            let patience = state.cut_off.map(|at| at.saturating_duration_since(Instant::now()));
            drop(state);
            if refused {
                return Ok(false);
            }
            if patience == Some(Duration::ZERO) && remainder.is_none() {
                // A terminal does not count all that it holds, but holds less than a chunk.
                remainder = Some(CHUNK.max(rustix::io::ioctl_fionread(fd).unwrap_or(0) as usize));
            }

            let timeout = patience.and_then(|patience| Timespec::try_from(patience).ok());
            let mut fds = [PollFd::new(fd, PollFlags::IN), PollFd::new(wake, PollFlags::IN)];
            rustix::io::retry_on_intr(|| poll(&mut fds, timeout.as_ref()))?;
            if !fds[1].revents().is_empty() {
                rustix::io::read(wake, &mut [0; 8])?;
            }
            if fds[0].revents().is_empty() || remainder == Some(0) {
                match remainder {
                    Some(_) => return Ok(true),
                    None => continue,
                }
            }
            match &mut *self.lock() {
                state if state.held => continue,
                state => state.busy += 1,
            }
            let count = self.forward(id, fd, credit.min(CHUNK));
            let mut state = self.lock();
            state.busy -= 1;
            if state.held {
                self.changed.notify_all();
            }
            match count? {
                Some(count) => remainder = remainder.map(|left| left.saturating_sub(count)),
                None => return Ok(false),
            }
        }
    }

    /// Reads once and sends that. Returns how much it was, or nothing at the source's end.
    fn forward(&self, id: u16, fd: &OwnedFd, most: usize) -> io::Result<Option<usize>> {
        let mut bytes = Vec::with_capacity(most);
        let count = match rustix::io::read(fd, spare_capacity(&mut bytes)) {
            Err(Errno::AGAIN | Errno::INTR) => return Ok(Some(0)),
            Ok(0) | Err(_) => return Ok(None),
            Ok(count) => count,
        };
        self.lock().sources.entry(id).and_modify(|source| source.credit -= count);
        (self.send)(StreamEvent::Data(id, bytes)).map(|()| Some(count))
    }

    fn deliver(&self, id: u16, fd: OwnedFd) {
        let mut taken = 0;
        loop {
            let mut state = self.wait_while(self.lock(), |state| {
                state.sinks.get(&id).is_some_and(|sink| sink.queue.is_empty() && !sink.ended)
            });
            let bytes = state.sinks.get_mut(&id).map(|s| mem::take(&mut s.queue));
            drop(state);
            let Some(bytes) = bytes.filter(|bytes| !bytes.is_empty()) else { break };
            if self.write_all(&fd, &bytes).is_err() {
                let _ = (self.send)(StreamEvent::Refused(id));
                break;
            }
            let mut state = self.lock();
            state.sinks.entry(id).and_modify(|sink| sink.unwritten -= bytes.len());
            if state.held {
                self.changed.notify_all();
            }
            drop(state);
            taken += bytes.len();
            if taken >= WINDOW / 2 {
                self.lock().sinks.entry(id).and_modify(|sink| sink.unacknowledged -= taken);
                let _ = (self.send)(StreamEvent::Taken(id, mem::take(&mut taken) as u32));
            }
        }
        if let Some(sink) = self.lock().sinks.get_mut(&id) {
            sink.close(fd);
        }
        self.changed.notify_all();
    }

    fn write_all(&self, fd: &OwnedFd, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            match rustix::io::write(fd, &bytes[..bytes.len().min(CHUNK)]) {
                Ok(count) => {
                    self.lock().delivered += count as u64;
                    bytes = &bytes[count..];
                }
                Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => {
                    let mut fds = [PollFd::new(fd, PollFlags::OUT)];
                    rustix::io::retry_on_intr(|| poll(&mut fds, None))?;
                    if !fds[0].revents().contains(PollFlags::OUT) {
                        return Err(io::ErrorKind::BrokenPipe.into());
                    }
                }
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(())
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wait_while<'a>(
        &self,
        state: MutexGuard<'a, State>,
        condition: impl FnMut(&mut State) -> bool,
    ) -> MutexGuard<'a, State> {
        self.changed.wait_while(state, condition).unwrap_or_else(PoisonError::into_inner)
    }
}

impl Source {
    fn refuse(&mut self) {
        self.refused = true;
        self.wake();
    }

    fn wake(&self) {
        let _ = rustix::io::write(&self.wake, &1u64.to_ne_bytes());
    }
}

impl Sink {
    fn end(&mut self) {
        self.ended = true;
        if let Some(fd) = self.idle.take() {
            self.close(fd);
        }
    }

    fn close(&mut self, fd: OwnedFd) {
        if self.duplex {
            let _ = rustix::net::shutdown(&fd, rustix::net::Shutdown::Write);
        }
        self.finished = true;
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::io::{Read, Write, pipe};
    use std::sync::mpsc;

    use super::*;

    /// Stream 1, from a pipe that the test writes to one that it reads.
    fn connected() -> (File, Arc<Streams>, File) {
        let (to_far, far_events) = mpsc::channel();
        let (to_near, near_events) = mpsc::channel();
        let near = Streams::new(move |event| to_far.send(event).map_err(io::Error::other));
        let far = Streams::new(move |event| to_near.send(event).map_err(io::Error::other));
        let (source, input) = pipe().unwrap();
        let (output, sink) = pipe().unwrap();
        far.add_sink(1, sink.into());
        near.add_source(1, source.into()).unwrap();
        for (end, events) in [(near.clone(), near_events), (far, far_events)] {
            thread::spawn(move || events.iter().for_each(|event| end.receive(event).unwrap()));
        }
        (OwnedFd::from(input).into(), near, OwnedFd::from(output).into())
    }

    #[test]
    fn many_windows_of_bytes_arrive_whole_and_in_order() {
        let (mut input, _near, mut output) = connected();
        let mut sent = vec![0; 9 * WINDOW + 17];
        fastrand::Rng::with_seed(2).fill(&mut sent);
        let copy = sent.clone();
        thread::spawn(move || input.write_all(&copy).unwrap());
        let mut received = Vec::new();
        output.read_to_end(&mut received).unwrap();
        assert!(received == sent);
    }

    #[test]
    fn a_reader_that_leaves_breaks_the_writers_pipe() {
        let (mut input, _near, output) = connected();
        drop(output);
        let error = input.write_all(&vec![0; 4 * WINDOW]).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::BrokenPipe);
    }

    #[test]
    fn a_source_that_stays_open_is_drained_and_handed_back() {
        let (mut input, near, mut output) = connected();
        input.write_all(b"last words").unwrap();
        assert_eq!(near.finish_sources(Duration::ZERO).len(), 1);
        assert_eq!(io::read_to_string(&mut output).unwrap(), "last words");
    }

    #[test]
    fn what_is_written_while_the_sources_are_held_waits_for_their_release() {
        let (mut input, near, mut output) = connected();
        assert!(near.hold(Duration::from_secs(10)));
        input.write_all(b"later").unwrap();
        thread::sleep(Duration::from_millis(50));
        assert_eq!(rustix::io::ioctl_fionread(&input), Ok(5));
        near.release();
        drop(input);
        assert_eq!(io::read_to_string(&mut output).unwrap(), "later");
    }

    #[test]
    fn a_peer_cannot_send_past_the_window_or_to_an_unknown_stream() {
        let streams = Streams::new(|_| Ok(()));
        let (_output, sink) = pipe().unwrap();
        streams.add_sink(1, sink.into());
        let overrun = streams.receive(StreamEvent::Data(1, vec![0; WINDOW + 1])).unwrap_err();
        assert!(overrun.to_string().contains("overran"), "{overrun}");
        let stray = streams.receive(StreamEvent::Data(7, vec![0])).unwrap_err();
        assert_eq!(stray.to_string(), "stream 7 is not open");
    }
}
