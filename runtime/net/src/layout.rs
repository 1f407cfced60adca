//! Turns the host's addresses, routes, rules and neighbours into requests for the guest's kernel.

use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use libc::{RTA_DST, RTA_GATEWAY, RTA_OIF, RTA_PREFSRC, RTA_PRIORITY, RTA_TABLE};
use pvisor_protocol::net::netlink::{Attributes, Message, Netlink, number};
use pvisor_protocol::net::{Entry, LOOPBACK, Link, RELAYED_GROUP};
use rustix::io::Errno;

/// A router's full table would fill the guest's memory. Those with the shortest prefixes are kept.
const MAX_ROUTES: usize = 4096;

/// The guest's table that leads relayed destinations to its loopback device.
const RELAY_TABLE: u32 = 0x7076;
/// Just ahead of the rule for the main table.
const RELAY_PRIORITY: u32 = 32760;
const MAIN: u32 = libc::RT_TABLE_MAIN as u32;

// From linux/rtnetlink.h and linux/fib_rules.h.
const RTA_VIA: u16 = 18;
const RTA_PREF: u16 = 20;
const RTNH_F_ONLINK: u8 = 4;
const IFA_RT_PRIORITY: u16 = 9;
const FRA_IIFNAME: u16 = 3;
const FRA_PRIORITY: u16 = 6;
const FRA_SUPPRESS_IFGROUP: u16 = 13;
const FRA_TABLE: u16 = 15;
const FRA_PROTOCOL: u16 = 21;
const FRA_IP_PROTO: u16 = 22;
const FR_ACT_TO_TBL: u8 = 1;

const INET: u8 = libc::AF_INET as u8;
const INET6: u8 = libc::AF_INET6 as u8;

struct Address {
    link: u32,
    ip: IpAddr,
    /// The network and prefix length that the kernel makes a route for.
    network: (Vec<u8>, u8),
    scope: u8,
    request: Message,
}

struct Route {
    /// `struct rtmsg`.
    header: [u8; 12],
    link: Option<u32>,
    table: u32,
    /// Those that mean the same to another kernel.
    attributes: Message,
}

pub struct Tables {
    private: bool,
    addresses: Vec<Address>,
    routes: Vec<Route>,
    /// Rules and neighbours.
    others: Vec<Entry>,
}

impl Tables {
    /// Of the host's own namespace the guest needs only enough to choose a source address.
    pub fn read(netlink: &Netlink, private: bool) -> Result<Self, Errno> {
        let addresses = netlink.dump(libc::RTM_GETADDR, Address::parse)?;
        let mut routes = netlink.dump(libc::RTM_GETROUTE, Route::parse)?;
        if routes.len() > MAX_ROUTES {
            routes.sort_by_key(Route::prefix);
            routes.truncate(MAX_ROUTES);
        }
        // A gateway must be reachable before a route can use it.
        routes.sort_by_key(|route| route.get(RTA_GATEWAY).or(route.get(RTA_VIA)).is_some());
        let mut others = Vec::new();
        if private && !routes.is_empty() {
            others = netlink.dump(libc::RTM_GETNEIGH, neighbour)?;
            // A kernel without policy routing has no rules to list.
            others.extend(netlink.dump(libc::RTM_GETRULE, rule).unwrap_or_default());
        }
        Ok(Self { private, addresses, routes, others })
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.addresses.iter().map(|address| address.ip)
    }

    pub fn has_routable_address(&self, link: u32) -> bool {
        self.addresses.iter().any(|it| it.link == link && it.scope != libc::RT_SCOPE_LINK)
    }

    pub fn entries(&self, links: &[Link]) -> Vec<Entry> {
        let mut entries = Vec::new();
        for address in self.addresses.iter().filter(|address| !address.comes_with_lo()) {
            let routed = self.routes.iter().any(|route| route.comes_with(address));
            entries.push(address.entry(routed));
        }
        for route in &self.routes {
            let implied = self.addresses.iter().any(|address| route.comes_with(address));
            if !implied && (self.private || route.table == MAIN) {
                let request = [&route.header[..], &route.attributes.0].concat();
                entries.push(Entry { kind: libc::RTM_NEWROUTE, link: route.link, request });
            }
        }
        entries.extend(self.others.iter().cloned());

        let relayed = |index| links.iter().any(|it| Some(it.index) == index && it.vlan.is_none());
        let routes = self.routes.iter().filter(|route| relayed(route.link));
        entries.extend(routes.filter_map(|route| self.to_relay(route)));
        if links.iter().any(|link| link.vlan.is_none()) {
            entries.extend([INET, INET6].into_iter().flat_map(relay_rules));
        }

        let exists = |index| index == LOOPBACK || links.iter().any(|link| link.index == index);
        let mut seen = HashSet::new();
        entries.retain(|entry| entry.link.is_none_or(exists) && seen.insert(entry.clone()));
        entries
    }

    /// The twin of `route` that ends on the guest's loopback device, where the relay is.
    fn to_relay(&self, route: &Route) -> Option<Entry> {
        let [family, prefix, _, _, _, _, _, kind, ..] = route.header;
        let link_local = route.get(RTA_DST).is_some_and(|to| to.starts_with(&[0xfe, 0x80]));
        if kind != libc::RTN_UNICAST || (family == INET6 && link_local) {
            return None;
        }
        let (origin, scope, kind) = (libc::RTPROT_STATIC, libc::RT_SCOPE_HOST, libc::RTN_LOCAL);
        let mut request = Message::new(&[family, prefix, 0, 0, 0, origin, scope, kind, 0, 0, 0, 0])
            .copy(Attributes(&route.attributes.0), &[RTA_DST, RTA_PRIORITY, RTA_PREFSRC])
            .number(RTA_TABLE, RELAY_TABLE);
        // Left to itself, IPv4 takes a local route's destination for the source too.
        if family == INET && route.get(RTA_PREFSRC).is_none() {
            let usable = self.addresses.iter().filter(|it| it.ip.is_ipv4() && !it.ip.is_loopback());
            let source = usable.min_by_key(|address| Some(address.link) != route.link)?;
            let IpAddr::V4(source) = source.ip else { return None };
            request = request.with(RTA_PREFSRC, &source.octets());
        }
        Some(Entry { kind: libc::RTM_NEWROUTE, link: route.link, request: request.0 })
    }
}

/// Only TCP and UDP turn to the relay's table, so nothing answers a ping in another machine's name.
/// The first rule keeps what the main table sends over links that do carry frames.
fn relay_rules(family: u8) -> [Entry; 3] {
    let rule = |step, table| {
        Message::new(&[family, 0, 0, 0, 0, 0, 0, FR_ACT_TO_TBL, 0, 0, 0, 0])
            .number(FRA_PRIORITY, RELAY_PRIORITY + step)
            .number(FRA_TABLE, table)
            .text(FRA_IIFNAME, b"lo")
    };
    [
        rule(0, MAIN).number(FRA_SUPPRESS_IFGROUP, RELAYED_GROUP),
        rule(1, RELAY_TABLE).with(FRA_IP_PROTO, &[libc::IPPROTO_TCP as u8]),
        rule(2, RELAY_TABLE).with(FRA_IP_PROTO, &[libc::IPPROTO_UDP as u8]),
    ]
    .map(|request| Entry { kind: libc::RTM_NEWRULE, link: None, request: request.0 })
}

impl Address {
    fn parse(body: &[u8]) -> Option<Self> {
        let (&[family, prefix, flags, scope, ..], rest) = body.split_first_chunk::<8>()?;
        let attributes = Attributes(rest);
        let peer = attributes.get(libc::IFA_ADDRESS)?;
        let local = attributes.get(libc::IFA_LOCAL).unwrap_or(peer);
        let ip = match family {
            INET => IpAddr::from(<[u8; 4]>::try_from(local).ok()?),
            INET6 if u32::from(flags) & libc::IFA_F_DADFAILED == 0 => {
                IpAddr::from(<[u8; 16]>::try_from(local).ok()?)
            }
            _ => return None,
        };
        let mask =
            |at: usize| (0xff00u16 >> usize::from(prefix).saturating_sub(at * 8).min(8)) as u8;
        let network = peer.iter().enumerate().map(|(at, byte)| byte & mask(at)).collect();
        // Lifetimes stay behind: the address goes when the host's does.
        let kept = [
            libc::IFA_ADDRESS,
            libc::IFA_LOCAL,
            libc::IFA_LABEL,
            libc::IFA_BROADCAST,
            IFA_RT_PRIORITY,
        ];
        let request = Message::new(&[family, prefix, 0, scope, 0, 0, 0, 0]).copy(attributes, &kept);
        Some(Self { link: number(body, 4)?, ip, network: (network, prefix), scope, request })
    }

    fn comes_with_lo(&self) -> bool {
        self.link == LOOPBACK && (self.ip == Ipv4Addr::LOCALHOST || self.ip == Ipv6Addr::LOCALHOST)
    }

    /// `routed` is whether the host still has the route that the kernel makes for an address.
    fn entry(&self, routed: bool) -> Entry {
        // The host looks for duplicates, so the guest need not wait for that.
        let mut flags = if self.ip.is_ipv6() { libc::IFA_F_NODAD } else { 0 };
        if !routed && self.link != LOOPBACK && (self.ip.is_ipv6() || self.network.1 < 32) {
            flags |= libc::IFA_F_NOPREFIXROUTE;
        }
        let request = self.request.clone().number(libc::IFA_FLAGS, flags).0;
        Entry { kind: libc::RTM_NEWADDR, link: Some(self.link), request }
    }
}

impl Route {
    fn parse(body: &[u8]) -> Option<Self> {
        let (header, rest) = body.split_first_chunk::<12>()?;
        let (mut header, all) = (*header, Attributes(rest));
        let table = all.number(RTA_TABLE).unwrap_or(header[4].into());
        let cached = number(body, 8)? & libc::RTM_F_CLONED != 0;
        let automatic = table == libc::RT_TABLE_LOCAL.into() && header[5] == libc::RTPROT_KERNEL;
        let link = all.number(RTA_OIF);
        // Older kernels keep a route to ::1 in the main table.
        let of_lo = link == Some(LOOPBACK) && header[5] == libc::RTPROT_KERNEL;
        if !matches!(header[0], INET | INET6) || cached || automatic || of_lo {
            return None;
        }
        let kept = [RTA_DST, libc::RTA_SRC, RTA_PRIORITY, RTA_PREFSRC, libc::RTA_METRICS, RTA_PREF];
        let attributes = Message::default().copy(all.clone(), &kept).number(RTA_TABLE, table);
        // Of several next hops, each a `struct rtnexthop` and its attributes, the first is taken.
        let (link, flags, hop) = match all.get(libc::RTA_MULTIPATH) {
            Some(hops) => {
                let length = u16::from_ne_bytes(*hops.first_chunk()?).into();
                (number(hops, 4), *hops.get(2)?, Attributes(hops.get(8..length)?))
            }
            None => (link, number(body, 8)? as u8, all),
        };
        header[8..].copy_from_slice(&u32::from(flags & RTNH_F_ONLINK).to_ne_bytes());
        Some(Self {
            header,
            link,
            table,
            attributes: attributes.copy(hop, &[RTA_GATEWAY, RTA_VIA]),
        })
    }

    fn get(&self, kind: u16) -> Option<&[u8]> {
        Attributes(&self.attributes.0).get(kind)
    }

    fn prefix(&self) -> u8 {
        self.header[1]
    }

    fn comes_with(&self, address: &Address) -> bool {
        let (network, prefix) = &address.network;
        (self.link, self.table, self.header[5]) == (Some(address.link), MAIN, libc::RTPROT_KERNEL)
            && (self.get(RTA_DST), self.prefix()) == (Some(network), *prefix)
    }
}

fn rule(body: &[u8]) -> Option<Entry> {
    let (header, rest) = body.split_first_chunk::<12>()?;
    let attributes = Attributes(rest);
    let built_in = match attributes.get(FRA_PROTOCOL) {
        Some(origin) => origin == [libc::RTPROT_KERNEL],
        None => matches!(attributes.number(FRA_PRIORITY), None | Some(32766 | 32767)),
    };
    (matches!(header[0], INET | INET6) && !built_in).then(|| Entry {
        kind: libc::RTM_NEWRULE,
        link: None,
        request: body.to_vec(),
    })
}

fn neighbour(body: &[u8]) -> Option<Entry> {
    let (header, rest) = body.split_first_chunk::<12>()?;
    let permanent = u16::from_ne_bytes([header[8], header[9]]) == libc::NUD_PERMANENT;
    let request = Message::new(header).copy(Attributes(rest), &[libc::NDA_DST, libc::NDA_LLADDR]).0;
    (matches!(header[0], INET | INET6) && permanent).then(|| Entry {
        kind: libc::RTM_NEWNEIGH,
        link: number(body, 4),
        request,
    })
}
