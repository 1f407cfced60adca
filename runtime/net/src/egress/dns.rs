//! Every query to port 53, whatever its address, is answered here.
//!
//! Only an allowed name and a type go on, and only to the host's resolvers. So a query carries no
//! other data out, and no server of the guest's choosing can say where a name leads.

use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::rand::{GetRandomFlags, getrandom};
use simple_dns::rdata::RData;
use simple_dns::{
    CLASS, Name, OPCODE, Packet, PacketFlag, QTYPE, Question, RCODE, ResourceRecord, TYPE,
};

use super::rule::is_host_name;
use super::{Guard, Protocol};
use crate::{lock, spawn};

pub const PORT: u16 = 53;
const HEADER: usize = 12;
/// Each takes a thread. A client asks again if its query is dropped.
const MAX_QUERIES: usize = 64;
/// For each server. A client's own time is usually five seconds.
const PATIENCE: Duration = Duration::from_secs(2);
const MAX_HOSTS: usize = 4096;

/// Sends a query to a server, and returns its answer.
type Exchange<'a> = &'a dyn Fn(SocketAddr, &[u8]) -> io::Result<Vec<u8>>;

/// What `resolv.conf` and `hosts` say.
#[derive(Clone, Debug, Default)]
pub struct Resolver {
    servers: Vec<IpAddr>,
    /// Each with a leading dot.
    search: Vec<String>,
    pub(super) hosts: Vec<(String, IpAddr)>,
}

impl Resolver {
    pub fn parse(resolv_conf: &str, hosts: &str) -> Self {
        fn lines(text: &str) -> impl Iterator<Item = (&str, impl Iterator<Item = &str>)> {
            text.lines().filter_map(|line| {
                let mut words = line.split('#').next()?.split_whitespace();
                Some((words.next()?, words))
            })
        }
        let lower = |name: &str| name.trim_end_matches('.').to_ascii_lowercase();
        let mut resolver = Self::default();
        for (key, values) in lines(resolv_conf) {
            match key {
                "nameserver" => {
                    resolver.servers.extend(values.take(1).flat_map(str::parse::<IpAddr>))
                }
                "search" => resolver.search.extend(values.map(|name| format!(".{}", lower(name)))),
                _ => {}
            }
        }
        // As the C library does.
        resolver.servers.truncate(3);
        for (address, names) in lines(hosts) {
            if let Ok(ip) = address.parse() {
                let names = names.map(lower).filter(|name| is_host_name(name));
                resolver.hosts.extend(names.map(|name| (name, ip)));
            }
        }
        resolver.hosts.truncate(MAX_HOSTS);
        resolver
    }
}

impl Guard {
    pub(crate) fn answer_datagram(
        self: &Arc<Self>,
        query: Vec<u8>,
        reply: impl FnOnce(Vec<u8>) + Send + 'static,
    ) {
        self.on_thread(move |guard| _ = guard.answer(&query, false).map(reply));
    }

    /// `stream` should time out when it is idle.
    pub(crate) fn answer_stream(self: &Arc<Self>, mut stream: impl Read + Write + Send + 'static) {
        self.on_thread(move |guard| {
            while let Some(answer) =
                receive(&mut stream).ok().and_then(|it| guard.answer(&it, true))
                && send(&mut stream, &answer).is_ok()
            {}
        });
    }

    fn on_thread(self: &Arc<Self>, work: impl FnOnce(&Self) + Send + 'static) {
        let guard = self.clone();
        let counted = move || {
            work(&guard);
            guard.queries.fetch_sub(1, Relaxed);
        };
        if self.queries.fetch_add(1, Relaxed) >= MAX_QUERIES || spawn(counted).is_err() {
            self.queries.fetch_sub(1, Relaxed);
        }
    }

    fn answer(&self, query: &[u8], by_tcp: bool) -> Option<Vec<u8>> {
        self.answer_with(query, &|server, query| exchange(server, query, by_tcp))
    }

    pub(crate) fn answer_with(&self, query: &[u8], exchange: Exchange<'_>) -> Option<Vec<u8>> {
        // All that follows the first question is dropped unread.
        let mut first = query.get(..query.len().clamp(HEADER, 512))?.to_vec();
        first[4..HEADER].copy_from_slice(&[0, 1, 0, 0, 0, 0, 0, 0]);
        let asked = Packet::parse(&first).ok().filter(|it| it.opcode() == OPCODE::StandardQuery);
        let mut reply = Packet::new_reply(u16::from_be_bytes([first[0], first[1]]));
        reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
        let refusal = |mut reply: Packet<'_>, code| {
            *reply.rcode_mut() = code;
            reply.build_bytes_vec().ok()
        };
        let Some(question) = asked.and_then(|mut asked| asked.questions.pop()) else {
            return refusal(reply, RCODE::NotImplemented);
        };
        reply.questions.push(question.clone());
        // A label with a dot in it would pass for two.
        let labels =
            question.qname.as_bytes().map(|it| String::from_utf8_lossy(it).replace('.', " "));
        let name = labels.collect::<Vec<_>>().join(".").to_ascii_lowercase();
        if !is_host_name(&name) || !self.may_resolve(&name) {
            return refusal(reply, RCODE::NameError);
        }

        let known: Vec<_> =
            self.resolver.get()?.hosts.iter().filter(|(own, _)| *own == name).collect();
        if !known.is_empty() {
            let data = known.iter().filter_map(|(_, ip)| match (ip, question.qtype) {
                (IpAddr::V4(ip), QTYPE::TYPE(TYPE::A)) => Some(RData::A((*ip).into())),
                (IpAddr::V6(ip), QTYPE::TYPE(TYPE::AAAA)) => Some(RData::AAAA((*ip).into())),
                _ => None,
            });
            let record = |data| ResourceRecord::new(question.qname.clone(), CLASS::IN, 0, data);
            reply.answers.extend(data.take(8).map(record));
            return reply.build_bytes_vec_compressed().ok();
        }
        let Some(mut answer) = self.ask(&name, question.qtype, exchange) else {
            return refusal(reply, RCODE::ServerFailure);
        };
        // The client's own number, and its own spelling of the name.
        let spelt = HEADER..HEADER + name.len() + 2;
        answer[..2].copy_from_slice(&first[..2]);
        if let Some((ours, theirs)) = answer.get_mut(spelt.clone()).zip(first.get(spelt))
            && ours.eq_ignore_ascii_case(theirs)
        {
            ours.copy_from_slice(theirs);
        }
        Some(answer)
    }

    fn may_resolve(&self, name: &str) -> bool {
        let allowed = lock(&self.state).policy.resolves(name);
        // Libraries try these on their own, and nobody wants to be told to allow them.
        let is_guess =
            |domain: &String| name.strip_suffix(domain).is_some_and(|it| it.contains('.'));
        if allowed
            || !(name.ends_with(".arpa")
                || self.resolver.get().is_some_and(|it| it.search.iter().any(is_guess)))
        {
            self.note(Protocol::Dns, name.into(), allowed);
        }
        allowed
    }

    /// The addresses in the answer are learnt before anyone can connect to them.
    fn ask(&self, name: &str, kind: QTYPE, exchange: Exchange<'_>) -> Option<Vec<u8>> {
        let mut id = [0; 2];
        getrandom(&mut id, GetRandomFlags::empty()).ok()?;
        let mut query = Packet::new_query(u16::from_be_bytes(id));
        query.set_flags(PacketFlag::RECURSION_DESIRED);
        query.questions.push(Question::new(
            Name::new_unchecked(name),
            kind,
            CLASS::IN.into(),
            false,
        ));
        let query = query.build_bytes_vec().ok()?;
        let answer = self.resolver.get()?.servers.iter().find_map(|&server| {
            let answer = exchange(SocketAddr::new(server, PORT), &query).ok();
            answer.filter(|answer| answer.len() >= HEADER && answer.starts_with(&id))
        })?;
        let mut state = lock(&self.state);
        for record in Packet::parse(&answer).into_iter().flat_map(|packet| packet.answers) {
            match record.rdata {
                RData::A(it) => state.learn(Ipv4Addr::from(it.address).into(), name),
                RData::AAAA(it) => state.learn(Ipv6Addr::from(it.address).to_canonical(), name),
                _ => {}
            }
        }
        Some(answer)
    }
}

fn exchange(server: SocketAddr, query: &[u8], by_tcp: bool) -> io::Result<Vec<u8>> {
    if by_tcp {
        let mut stream = TcpStream::connect_timeout(&server, PATIENCE)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        return send(&mut stream, query).and_then(|()| receive(&mut stream));
    }
    let socket = crate::udp_to(server)?;
    socket.set_read_timeout(Some(PATIENCE))?;
    socket.send(query)?;
    let mut answer = vec![0; 4096];
    let length = socket.recv(&mut answer)?;
    answer.truncate(length);
    Ok(answer)
}

fn send(stream: &mut impl Write, message: &[u8]) -> io::Result<()> {
    stream.write_all(&[&(message.len() as u16).to_be_bytes(), message].concat())
}

fn receive(stream: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut length = [0; 2];
    stream.read_exact(&mut length)?;
    let mut message = vec![0; u16::from_be_bytes(length).into()];
    stream.read_exact(&mut message).map(|()| message)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn query(labels: &[&str]) -> Vec<u8> {
        let name = labels.iter().flat_map(|it| [it.len() as u8].into_iter().chain(it.bytes()));
        [7, 7, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0]
            .into_iter()
            .chain(name)
            .chain([0, 0, 1, 0, 1])
            .collect()
    }

    fn guard() -> Arc<Guard> {
        let resolver = Resolver::parse("", "192.0.2.1 a.test # ours\n192.0.2.2 b.test\n");
        let guard = Guard::new(&["a.test".parse().unwrap()], |_| {}).unwrap();
        guard.use_resolver(resolver);
        guard
    }

    #[test]
    fn only_an_allowed_name_resolves() {
        for (labels, wanted) in [
            (&["A", "test"][..], (RCODE::NoError, 1)),
            (&["b", "test"], (RCODE::NameError, 0)),
            (&["a.test"], (RCODE::NameError, 0)),
        ] {
            let answer = guard().answer(&query(labels), false).unwrap();
            let answer = Packet::parse(&answer).unwrap();
            assert_eq!((answer.id(), (answer.rcode(), answer.answers.len())), (0x707, wanted));
        }
    }

    #[test]
    fn a_damaged_query_gets_its_own_number_back_or_nothing() {
        let (guard, mut random) = (guard(), fastrand::Rng::with_seed(1));
        for _ in 0..20_000 {
            let mut query = query(&["a", "test"]);
            for _ in 0..random.usize(1..4) {
                let at = random.usize(..query.len());
                query[at] = *random.choice(&[0, 1, 12, 63, 0xc0, 0xff]).unwrap();
            }
            query.truncate(random.usize(..40));
            assert!(guard.answer(&query, false).is_none_or(|answer| answer[..2] == query[..2]));
        }
    }
}
