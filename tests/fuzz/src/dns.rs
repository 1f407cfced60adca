//! A guest's queries and a resolver's answers, through the egress guard. No socket is opened.

use std::cell::Cell;

use pvisor_net::egress::{Guard, Resolver, Rule};
use pvisor_net::fuzzing::{permits, resolve};
use simple_dns::Packet;

use crate::Target;
use crate::input::{Input, bytes, join};

pub const TARGET: Target = Target { run, seeds };

const RULES: [&str; 2] = ["known.test", "*.allowed.test:443"];
const RESOLV_CONF: &str = "nameserver 192.0.2.53\nsearch local.test\n";
const HOSTS: &str = "192.0.2.1 known.test\n2001:db8::1 known.test\n192.0.2.2 other.test\n";

/// The first step is more of the image's `resolv.conf` and `hosts`. Queries and answers follow in turn.
fn run(bytes: &[u8]) -> bool {
    let guard = Guard::new(&RULES.map(|rule| rule.parse::<Rule>().unwrap()), |_| {}).unwrap();
    let mut input = Input(bytes);
    let text = String::from_utf8_lossy(input.step().0);
    guard.use_resolver(Resolver::parse(&format!("{RESOLV_CONF}{text}"), &format!("{HOSTS}{text}")));
    let mut has_resolved = false;
    while !input.0.is_empty() {
        let (query, answer, was_asked) = (input.step().0, input.step().0, Cell::new(false));
        let reply = resolve(&guard, query, |asked| {
            check_question(asked);
            was_asked.set(true);
            [&asked[..2], answer].concat()
        });
        let Some(reply) = reply else { continue };
        assert_eq!(reply[..2], query[..2]);
        if !was_asked.get() {
            assert!(Packet::parse(&reply).is_ok(), "the guard's own reply is malformed");
        }
        has_resolved |= reply[6..8] != [0, 0];
    }
    for closed in ["127.0.0.1:443", "[::1]:443", "[::ffff:127.0.0.1]:443"] {
        assert!(!permits(&guard, closed.parse().unwrap()), "an answer has opened {closed}");
    }
    has_resolved
}

/// Nothing may leave but one allowed name and a type.
fn check_question(query: &[u8]) {
    let name = Packet::parse(query).unwrap().questions[0].qname.to_string();
    assert!(name == "known.test" || name.ends_with(".allowed.test"), "{name:?} was let out");
    assert_eq!(query[2..12], [1, 0, 0, 1, 0, 0, 0, 0, 0, 0]);
    assert_eq!(query.len(), 12 + name.len() + 2 + 4);
}

fn seeds() -> Vec<Vec<u8>> {
    let question = |name: &[u8], kind: u8| bytes![name, [0, 0, kind, 0, 1]];
    let query = |question: &[u8]| bytes![[7u8, 7, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0], question];
    let known = query(&question(b"\x05known\x04test", 28));
    let mut seeds = vec![join(&[b"192.0.2.3 a.allowed.test # more".into(), known])];
    // A, AAAA, CNAME, SOA, MX, TXT, SRV, OPT, NSEC and HTTPS. 0xc00c points to the question's name.
    let records: [(u8, &[u8]); 10] = [
        (1, &[192, 0, 2, 7]),
        (28, b"\x20\x01\x0d\xb8\0\0\0\0\0\0\0\0\0\0\0\x07"),
        (5, b"\x01b\xc0\x0c"),
        (6, b"\xc0\x0c\xc0\x0c01234567890123456789"),
        (15, b"\0\x01\xc0\x0c"),
        (16, b"\x03a=b"),
        (33, b"\0\0\0\0\0\x01\xc0\x0c"),
        (41, b"\0\x0a\0\x02ab"),
        (47, b"\xc0\x0c\0\x01\x40"),
        (65, b"\0\x01\0\0\x01\0\x03\x02h2"),
    ];
    for (kind, data) in records {
        let asked = question(b"\x01A\x07allowed\x04test", 1);
        let record = bytes![[0xc0, 12, 0, kind, 0, 1, 0, 0, 0, 9, 0, data.len() as u8], data];
        let answer = bytes![[0x81u8, 0x80, 0, 1, 0, 1, 0, 0, 0, 0], asked, record];
        seeds.push(join(&[Vec::new(), query(&asked), answer]));
    }
    seeds
}
