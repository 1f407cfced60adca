//! The egress policy: one guard that is asked about every connection, datagram and name.
//!
//! A rule's host name stands for the addresses that the guard itself has resolved it to.

mod dns;
mod rule;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex, OnceLock};

use pvisor_protocol::net::socket::canonical;
use rustix::net::{Shutdown, sockopt};
use serde::Serialize;

pub use self::dns::{PORT as DNS_PORT, Resolver};
pub use self::rule::{BadRule, Rule};
use self::rule::{Policy, closed_range};
use crate::lock;

/// Pairs of a name and an address. The oldest makes room.
const MAX_LEARNT: usize = 16 << 10;
/// Of those allowed, and again of those refused. Further ones are counted together.
const MAX_DESTINATIONS: usize = 1024;
const MAX_TOLD: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    Tcp,
    Udp,
    Dns,
}

/// How many connections, datagrams or queries have met one answer.
#[derive(Clone, Debug, Serialize)]
pub struct Tally {
    pub protocol: Protocol,
    pub to: String,
    pub allowed: bool,
    pub count: u64,
}

pub struct Guard {
    state: Mutex<State>,
    resolver: OnceLock<Resolver>,
    queries: AtomicUsize,
    /// Hears once of each destination that is refused, as the rule that would allow it.
    tell: Box<dyn Fn(&str) + Send + Sync>,
}

#[derive(Default)]
struct State {
    policy: Policy,
    names: BTreeMap<IpAddr, Vec<String>>,
    learnt: VecDeque<(IpAddr, String)>,
    /// Refused, and allowed.
    tallies: [BTreeMap<(Protocol, String), u64>; 2],
    told: BTreeSet<String>,
    /// The cookie and the peer of the connection that last had each descriptor number.
    connections: BTreeMap<RawFd, (u64, SocketAddr)>,
}

impl State {
    fn permits(&self, to: SocketAddr) -> bool {
        self.policy.permits(to, self.names.get(&to.ip()).map_or(&[], Vec::as_slice))
    }

    /// Returns whether it is news.
    fn add_name(&mut self, ip: IpAddr, name: &str) -> bool {
        let names = self.names.entry(ip).or_default();
        let before = names.len();
        names.retain(|known| known != name);
        names.push(name.into());
        names.len() > before
    }

    fn learn(&mut self, ip: IpAddr, name: &str) {
        if self.add_name(ip, name) {
            self.learnt.push_back((ip, name.into()));
        }
        if self.learnt.len() > MAX_LEARNT
            && let Some((ip, name)) = self.learnt.pop_front()
            && let Some(mut names) = self.names.remove(&ip)
        {
            names.retain(|known| *known != name);
            self.names.extend((!names.is_empty()).then_some((ip, names)));
        }
    }

    /// As the rule that would allow it.
    fn label(&self, to: SocketAddr) -> String {
        let names = self.names.get(&to.ip()).filter(|_| closed_range(to.ip()).is_none());
        match names.and_then(|names| names.last()) {
            Some(name) => format!("{name}:{}", to.port()),
            None if to.ip().is_loopback() => format!("localhost:{}", to.port()),
            None => to.to_string(),
        }
    }
}

impl Guard {
    pub fn new(
        allowed: &[Rule],
        tell: impl Fn(&str) + Send + Sync + 'static,
    ) -> Result<Arc<Self>, String> {
        let mut state = State::default();
        allowed.iter().try_for_each(|rule| state.policy.add(true, rule.clone()))?;
        let resolver = OnceLock::new();
        let (state, queries) = (Mutex::new(state), AtomicUsize::new(0));
        Ok(Arc::new(Self { state, resolver, queries, tell: Box::new(tell) }))
    }

    /// Until then no name resolves. Only the first counts.
    pub fn use_resolver(&self, resolver: Resolver) {
        self.resolver.get_or_init(|| {
            let mut state = lock(&self.state);
            resolver.hosts.iter().for_each(|(name, ip)| _ = state.add_name(*ip, name));
            resolver
        });
    }

    /// Also ends the connections that are no longer allowed.
    pub fn change(&self, allows: bool, rule: Rule) -> Result<(), String> {
        let mut state = lock(&self.state);
        state.policy.add(allows, rule)?;
        state.told.clear();
        for (&number, &(cookie, _)) in
            state.connections.iter().filter(|(_, it)| !state.permits(it.1))
        {
            cut(number, cookie);
        }
        Ok(())
    }

    pub fn tallies(&self) -> Vec<Tally> {
        let state = lock(&self.state);
        let of =
            |allowed: bool| {
                state.tallies[usize::from(allowed)].iter().map(move |((protocol, to), &count)| {
                    Tally { protocol: *protocol, to: to.clone(), allowed, count }
                })
            };
        of(true).chain(of(false)).collect()
    }

    /// Decides, and counts the answer.
    pub(crate) fn permit(&self, protocol: Protocol, to: SocketAddr) -> bool {
        let (to, state) = (canonical(to), lock(&self.state));
        let (allowed, label) = (state.permits(to), state.label(to));
        drop(state);
        self.note(protocol, label, allowed);
        allowed
    }

    pub(crate) fn would_permit(&self, to: SocketAddr) -> bool {
        lock(&self.state).permits(canonical(to))
    }

    /// Lets [`Self::change`] end a connection, without keeping it open.
    pub(crate) fn follow(&self, socket: impl AsFd, to: SocketAddr) {
        let (to, mut state) = (canonical(to), lock(&self.state));
        let cookie = sockopt::socket_cookie(&socket).ok().filter(|_| state.permits(to));
        match cookie {
            Some(cookie) => _ = state.connections.insert(socket.as_fd().as_raw_fd(), (cookie, to)),
            None => _ = rustix::net::shutdown(socket, Shutdown::Both),
        }
    }

    fn note(&self, protocol: Protocol, to: String, allowed: bool) {
        let mut state = lock(&self.state);
        let is_news = !allowed && state.told.len() < MAX_TOLD && state.told.insert(to.clone());
        let (tally, mut key) = (&mut state.tallies[usize::from(allowed)], (protocol, to.clone()));
        if tally.len() >= MAX_DESTINATIONS && !tally.contains_key(&key) {
            key.1 = "(others)".into();
        }
        *tally.entry(key).or_default() += 1;
        drop(state);
        if is_news {
            (self.tell)(&to);
        }
    }
}

/// Ends the connection of descriptor `number`, if it still is the socket with that cookie.
fn cut(number: RawFd, cookie: u64) {
    // SAFETY: the call takes only numbers, and what it returns is a new descriptor. If another file
    // has the number by now, its copy is only asked for a cookie and closed.
    let copy = unsafe {
        let copy = libc::fcntl(number, libc::F_DUPFD_CLOEXEC, 0);
        (copy >= 0).then(|| OwnedFd::from_raw_fd(copy))
    };
    if let Some(socket) = copy.filter(|copy| sockopt::socket_cookie(copy) == Ok(cookie)) {
        // A reset, so that what has arrived does not pass for all. Some kernels refuse it under a reader.
        let _ = rustix::net::connect_unspec(&socket)
            .or_else(|_| rustix::net::shutdown(&socket, Shutdown::Both));
    }
}
