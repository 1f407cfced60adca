//! What a policy is made of, and how it decides.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::str::FromStr;

use ipnet::IpNet;

pub const MAX_RULES: usize = 1024;

/// What leads to the host's loopback, its link or a cloud's metadata service. No name or wider network opens it.
const CLOSED: [IpNet; 11] = [
    v4([0, 0, 0, 0], 8),
    v4([127, 0, 0, 0], 8),
    v4([169, 254, 0, 0], 16),
    v4([100, 100, 100, 200], 32),
    v4([224, 0, 0, 0], 4),
    v4([255, 255, 255, 255], 32),
    v6(0, 128),
    v6(1, 128),
    v6(0xfe80 << 112, 10),
    v6(0xff00 << 112, 8),
    v6(0xfd00_0ec2 << 96, 32),
];

const fn v4(octets: [u8; 4], prefix: u8) -> IpNet {
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::from_octets(octets)), prefix)
}

const fn v6(bits: u128, prefix: u8) -> IpNet {
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::from_bits(bits)), prefix)
}

pub fn closed_range(ip: IpAddr) -> Option<IpNet> {
    CLOSED.into_iter().find(|range| range.contains(&ip))
}

/// `HOST[:PORT]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    host: Host,
    pub(crate) port: Option<u16>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Host {
    Any,
    Localhost,
    Name(String),
    /// With its leading dot.
    Below(String),
    Network(IpNet),
}

#[derive(Debug, thiserror::Error)]
#[error(
    "{0:.80?} is not HOST[:PORT]; write example.com:443, *.example.com, 10.0.0.0/8, [2001:db8::1]:443, \
     localhost:8080 or *"
)]
pub struct BadRule(String);

pub fn is_host_name(name: &str) -> bool {
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    name.len() <= 253 && name.split('.').all(is_label)
}

impl FromStr for Rule {
    type Err = BadRule;

    fn from_str(text: &str) -> Result<Self, BadRule> {
        let network = |text: &str| match text.parse::<IpAddr>() {
            Ok(ip) => Some(Host::Network(ip.to_canonical().into())),
            Err(_) => text.parse::<IpNet>().ok().map(|network| Host::Network(network.trunc())),
        };
        let host = |text: &str| {
            if let Some(inner) = text.strip_prefix('[') {
                return network(inner.strip_suffix(']')?);
            }
            let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
            let is_name = |name: &str| {
                is_host_name(name) && !name.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'.'))
            };
            match name.as_str() {
                "*" => Some(Host::Any),
                "localhost" => Some(Host::Localhost),
                _ if is_name(&name) => Some(Host::Name(name)),
                _ if name.strip_prefix("*.").is_some_and(is_name) => {
                    Some(Host::Below(name[1..].into()))
                }
                _ => network(text),
            }
        };
        let with_port = || {
            let (before, port) = text.rsplit_once(':')?;
            let port = Some(port.parse().ok().filter(|&port| port != 0)?);
            Some(Rule { host: host(before)?, port })
        };
        let rule = host(text).map(|host| Rule { host, port: None }).or_else(with_port);
        rule.ok_or_else(|| BadRule(text.chars().take(300).collect()))
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let host = match &self.host {
            Host::Any => "*".into(),
            Host::Localhost => "localhost".into(),
            Host::Name(name) => name.clone(),
            Host::Below(suffix) => format!("*{suffix}"),
            Host::Network(it) if it.prefix_len() == it.max_prefix_len() => it.addr().to_string(),
            Host::Network(network) => network.to_string(),
        };
        match self.port {
            None => f.write_str(&host),
            Some(port) if host.contains(':') => write!(f, "[{host}]:{port}"),
            Some(port) => write!(f, "{host}:{port}"),
        }
    }
}

impl Rule {
    /// The addresses of the host's loopback that it opens, if it is about those. Empty for a range.
    pub(crate) fn loopback_addresses(&self) -> Option<Vec<IpAddr>> {
        match self.host {
            Host::Localhost => Some(vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()]),
            Host::Network(it) if it.addr().is_loopback() => {
                Some(Vec::from_iter((it.prefix_len() == it.max_prefix_len()).then(|| it.addr())))
            }
            _ => None,
        }
    }

    fn has_name(&self, name: &str) -> bool {
        match &self.host {
            Host::Any => true,
            Host::Name(own) => own == name,
            Host::Below(suffix) => name.ends_with(suffix),
            Host::Localhost | Host::Network(_) => false,
        }
    }

    fn covers(&self, to: SocketAddr, names: &[String]) -> bool {
        self.port.is_none_or(|port| port == to.port())
            && match &self.host {
                Host::Any => true,
                Host::Localhost => to.ip().is_loopback(),
                Host::Network(network) => network.contains(&to.ip()),
                _ => names.iter().any(|name| self.has_name(name)),
            }
    }

    fn names_part_of(&self, range: IpNet) -> bool {
        match &self.host {
            Host::Network(network) => range.contains(network),
            other => *other == Host::Localhost,
        }
    }
}

/// Each rule allows or denies. The last one that fits decides, and without one the answer is no.
#[derive(Default)]
pub struct Policy(Vec<(bool, Rule)>);

impl Policy {
    pub fn add(&mut self, allows: bool, rule: Rule) -> Result<(), String> {
        self.0.retain(|(_, old)| *old != rule);
        if self.0.len() >= MAX_RULES {
            return Err(format!(
                "a policy has at most {MAX_RULES} rules; use wildcards or networks"
            ));
        }
        self.0.push((allows, rule));
        Ok(())
    }

    /// `names` are those that have resolved to the address.
    pub fn permits(&self, to: SocketAddr, names: &[String]) -> bool {
        let closed = closed_range(to.ip());
        let counts =
            |allows: bool, rule: &Rule| !allows || closed.is_none_or(|it| rule.names_part_of(it));
        let last = self.0.iter().rfind(|(allows, it)| it.covers(to, names) && counts(*allows, it));
        last.is_some_and(|(allows, _)| *allows)
    }

    pub fn resolves(&self, name: &str) -> bool {
        let last =
            self.0.iter().rfind(|(allows, it)| it.has_name(name) && (*allows || it.port.is_none()));
        last.is_some_and(|(allows, _)| *allows)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Rules that begin with `!` deny.
    fn policy(rules: &str) -> Policy {
        let mut policy = Policy::default();
        for text in rules.split_whitespace() {
            policy
                .add(!text.starts_with('!'), text.trim_start_matches('!').parse().unwrap())
                .unwrap();
        }
        policy
    }

    #[test]
    fn a_rule_is_shown_as_it_is_read() {
        for text in "a.test a.test:443 *.a.test:80 * *:53 localhost:1 10.0.0.0/8:22 192.0.2.1 ::1 \
            [::1]:80 2001:db8::/32 [2001:db8::/32]:443 2001:db8::1:443"
            .split(' ')
        {
            assert_eq!(text.parse::<Rule>().unwrap().to_string(), text);
        }
        assert_eq!("A.Test.:443".parse::<Rule>().unwrap().to_string(), "a.test:443");
        for text in
            "|:80|a:0|a:65536|a:|https://a.test|a b|a.*.test|*a.test|1.2.3|1.2.3.4/33|[a]:1|a:1:2"
                .split('|')
        {
            assert!(text.parse::<Rule>().is_err(), "{text}");
        }
    }

    #[test]
    fn the_last_rule_that_fits_decides_and_the_host_opens_only_by_address() {
        for (rules, to, name, wanted) in [
            ("", "192.0.2.1:80", "a.test", false),
            ("a.test", "192.0.2.1:80", "a.test", true),
            ("a.test:443", "192.0.2.1:80", "a.test", false),
            ("*.a.test", "192.0.2.1:80", "x.y.a.test", true),
            ("*.a.test", "192.0.2.1:80", "a.test", false),
            ("*.a.test", "192.0.2.1:80", "nota.test", false),
            ("*.a.test !x.a.test", "192.0.2.1:80", "x.a.test", false),
            ("!a.test a.test", "192.0.2.1:80", "a.test", true),
            ("2001:db8::/32", "[2001:db8::5]:80", "", true),
            ("* 0.0.0.0/0 a.test", "127.0.0.1:80", "a.test", false),
            ("* 0.0.0.0/0 localhost", "0.0.0.0:80", "", false),
            ("* 169.0.0.0/8 a.test localhost", "169.254.1.1:80", "a.test", false),
            ("* ::/0", "[fe80::1]:80", "", false),
            ("169.254.0.0/16", "169.254.1.1:80", "", true),
            ("localhost:80", "[::1]:80", "", true),
            ("localhost:80 !*", "127.0.0.1:80", "", false),
        ] {
            let permits = policy(rules).permits(to.parse().unwrap(), &[name.into()]);
            assert_eq!(permits, wanted, "{rules} for {to}");
        }
        assert!(policy("a.test !a.test:80").resolves("a.test"));
        assert!(!policy("a.test:80 !a.test 0.0.0.0/0").resolves("a.test"));
    }
}
