//! One connection: a host socket spliced to a guest socket, with credit kept both ways.

use std::collections::VecDeque;
use std::io::ErrorKind::WouldBlock;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags};
use vm_memory::VolatileSlice;
use vmm_sys_util::epoll::EventSet;

use super::packet::{CLOSED, HEADER_LEN, Header, NO_RECEIVE, NO_SEND, Ports, op};
use crate::virtio::buffers::{self, IoVec};
use crate::virtio::{Fault, Poller};

/// Bytes that the guest may send ahead of the host's reader, and so the most that we hold for it.
/// A connection starts narrow, and is widened once it has carried that much.
pub const NARROW_WINDOW: u32 = 32 << 10;
pub const WIDE_WINDOW: u32 = 256 << 10;
/// Linux never asks for credit, so it is told whenever this much has been freed.
const CREDIT_STEP: u32 = 16 << 10;

const ALWAYS: EventSet = EventSet::IN.union(EventSet::READ_HANG_UP).union(EventSet::EDGE_TRIGGERED);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// The guest is owed our request.
    Requesting,
    AwaitingResponse,
    /// The guest is owed our response.
    Accepting,
    Open,
    /// The guest is done with it, and the host's reader is owed the backlog.
    Draining,
}

/// Everything but the host socket. Byte counts wrap, as on the wire.
pub struct State {
    pub ports: Ports,
    pub phase: Phase,
    pub window: u32,
    /// Bytes from the guest that the socket had no room for.
    backlog: VecDeque<u8>,
    forwarded: u32,
    forwarded_told: u32,
    credit_owed: bool,
    sent: u32,
    guest_window: u32,
    guest_forwarded: u32,
    guest_shutdown: u32,
    host_shutdown: u32,
    host_shutdown_told: u32,
}

pub struct Connection {
    pub state: State,
    /// Whether it is in the device's list of connections with something to say.
    pub listed: bool,
    /// Whether the last read filled its buffers, so that the next is worth many.
    pub streaming: bool,
    stream: UnixStream,
    readable: bool,
    awaiting_room: bool,
    poller: Poller,
    token: u64,
}

impl Connection {
    pub fn new(
        stream: UnixStream,
        ports: Ports,
        phase: Phase,
        poller: &Poller,
        token: u64,
    ) -> std::io::Result<Self> {
        poller.add(&stream, ALWAYS, token)?;
        let state = State {
            ports,
            phase,
            window: NARROW_WINDOW,
            backlog: VecDeque::new(),
            forwarded: 0,
            forwarded_told: 0,
            credit_owed: false,
            sent: 0,
            guest_window: 0,
            guest_forwarded: 0,
            guest_shutdown: 0,
            host_shutdown: 0,
            host_shutdown_told: 0,
        };
        Ok(Self {
            state,
            listed: false,
            streaming: false,
            stream,
            readable: false,
            awaiting_room: false,
            poller: poller.clone(),
            token,
        })
    }

    pub fn socket_ready(&mut self, events: EventSet) {
        self.readable |= events.intersects(!EventSet::OUT);
        if events.contains(EventSet::HANG_UP) {
            self.state.host_shutdown |= NO_RECEIVE;
        }
        self.flush();
    }

    pub fn note_credit(&mut self, header: &Header) {
        self.state.guest_window = header.buf_alloc.get();
        self.state.guest_forwarded = header.fwd_cnt.get();
    }

    /// Takes a packet from the guest, and says whether the connection goes on.
    pub fn receive(
        &mut self,
        header: &Header,
        packet: &[VolatileSlice<'_>],
    ) -> Result<bool, Fault> {
        self.note_credit(header);
        let state = &mut self.state;
        match (state.phase, header.op.get()) {
            (Phase::AwaitingResponse, op::RESPONSE) => state.phase = Phase::Open,
            (Phase::Open, op::CREDIT_UPDATE) => {}
            (Phase::Open, op::CREDIT_REQUEST) => state.credit_owed = true,
            (Phase::Open, op::DATA) if state.guest_shutdown & NO_SEND == 0 => {
                self.forward(packet, header.len.get() as usize)?;
            }
            (Phase::Open, op::SHUTDOWN) => {
                state.guest_shutdown |= header.flags.get() & CLOSED;
                if state.guest_shutdown & NO_RECEIVE != 0 {
                    let _ = self.stream.shutdown(Shutdown::Read);
                    state.host_shutdown |= NO_SEND;
                }
                self.flush();
                return Ok(self.state.guest_shutdown != CLOSED);
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// Sends straight from the guest's buffers, and copies only what the socket will not take.
    fn forward(&mut self, packet: &[VolatileSlice<'_>], len: usize) -> Result<(), Fault> {
        let state = &mut self.state;
        if state.backlog.len() + len > state.window as usize {
            return Err(Fault::Guest("sent more than it had credit for"));
        }
        let mut done = 0;
        if state.backlog.is_empty() {
            let mut payload = IoVec::default();
            payload.extend(buffers::window(packet, HEADER_LEN, len));
            // An error shows again in `flush`.
            done = payload.send(&self.stream).unwrap_or(0);
            state.forwarded = state.forwarded.wrapping_add(done as u32);
        }
        if done < len {
            let mut rest = vec![0; len - done];
            buffers::gather(packet, HEADER_LEN + done, &mut rest);
            state.backlog.reserve_exact(state.window as usize - state.backlog.len());
            state.backlog.extend(&rest);
            if !self.awaiting_room {
                self.flush();
            }
        }
        Ok(())
    }

    fn flush(&mut self) {
        let state = &mut self.state;
        while !state.backlog.is_empty() {
            let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
            let count = match rustix::net::send(&self.stream, state.backlog.as_slices().0, flags) {
                Ok(count) => count,
                Err(Errno::INTR) => 0,
                Err(Errno::AGAIN) => break,
                Err(_) => {
                    state.host_shutdown |= NO_RECEIVE;
                    state.backlog.len()
                }
            };
            state.backlog.drain(..count);
            state.forwarded = state.forwarded.wrapping_add(count as u32);
        }
        let stalled = !state.backlog.is_empty();
        if !stalled {
            state.backlog = VecDeque::new();
            if state.guest_shutdown & NO_SEND != 0 && state.host_shutdown & NO_RECEIVE == 0 {
                state.host_shutdown |= NO_RECEIVE;
                let _ = self.stream.shutdown(Shutdown::Write);
            }
        }
        // Asking for room all the time would wake us whenever the other end reads.
        if stalled != self.awaiting_room {
            self.awaiting_room = stalled;
            let events = if stalled { ALWAYS | EventSet::OUT } else { ALWAYS };
            // Changing an entry that exists allocates nothing, so it cannot fail.
            let _ = self.poller.modify(&self.stream, events, self.token);
        }
    }

    /// The guest's side is gone. What it sent is still delivered.
    pub fn start_draining(&mut self) {
        self.state.phase = Phase::Draining;
        let _ = self.stream.shutdown(Shutdown::Read);
    }

    pub fn is_drained(&self) -> bool {
        self.state.phase == Phase::Draining && self.state.backlog.is_empty()
    }

    /// Whether the guest has been told that the host will neither send nor receive.
    pub fn is_closed_by_host(&self) -> bool {
        self.state.host_shutdown_told == CLOSED
    }

    pub fn wants_widening(&self) -> bool {
        self.state.window == NARROW_WINDOW && self.state.forwarded >= NARROW_WINDOW
    }

    /// How many bytes may be read from the socket for the guest now.
    pub fn sendable(&self) -> usize {
        let state = &self.state;
        if !self.readable || state.phase != Phase::Open || state.host_shutdown & NO_SEND != 0 {
            return 0;
        }
        state.guest_window.saturating_sub(state.sent.wrapping_sub(state.guest_forwarded)) as usize
    }

    pub fn read(&mut self, target: &IoVec<'_>) -> usize {
        match target.receive(&self.stream) {
            Err(error) if error.kind() == WouldBlock => self.readable = false,
            Ok(0) | Err(_) => self.state.host_shutdown |= NO_SEND,
            Ok(count) => {
                self.state.sent = self.state.sent.wrapping_add(count as u32);
                return count;
            }
        }
        0
    }

    /// The packet without payload that the guest is owed next.
    pub fn owed(&self) -> Option<u16> {
        let state = &self.state;
        let freed = state.forwarded.wrapping_sub(state.forwarded_told);
        match state.phase {
            Phase::Requesting => Some(op::REQUEST),
            Phase::Accepting => Some(op::RESPONSE),
            Phase::Open if state.host_shutdown != state.host_shutdown_told => Some(op::SHUTDOWN),
            Phase::Open if state.credit_owed || freed >= CREDIT_STEP => Some(op::CREDIT_UPDATE),
            _ => None,
        }
    }

    /// The header of a packet that is now being sent.
    pub fn send(&mut self, operation: u16, len: usize) -> Header {
        let state = &mut self.state;
        let mut header = Header::to_guest(state.ports, operation);
        header.len = (len as u32).into();
        header.buf_alloc = state.window.into();
        header.fwd_cnt = state.forwarded.into();
        (state.forwarded_told, state.credit_owed) = (state.forwarded, false);
        match operation {
            op::REQUEST => state.phase = Phase::AwaitingResponse,
            op::RESPONSE => state.phase = Phase::Open,
            op::SHUTDOWN => {
                header.flags = state.host_shutdown.into();
                state.host_shutdown_told = state.host_shutdown;
            }
            _ => {}
        }
        header
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.poller.remove(&self.stream);
        close(&self.stream);
    }
}

/// Ends a stream so that its reader sees end of file. Unread bytes would make that `ECONNRESET`.
pub fn close(stream: &UnixStream) {
    if stream.shutdown(Shutdown::Both).is_ok() {
        let mut sink = [0; 4096];
        while let Ok((1.., _)) = rustix::net::recv(stream, &mut sink, RecvFlags::DONTWAIT) {}
    }
}
