//! Follows the namespace's interfaces: taps them, and tells what the guest's layout must be.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::sync::Arc;

use pvisor_protocol::describe;
use pvisor_protocol::net::netlink::{LinkInfo, Message, Netlink};
use pvisor_protocol::net::{HOST_PORTS, LOOPBACK, Layout, Link};
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;

use crate::layout::Tables;
use crate::session::{Session, Source};
use crate::tap::{self, PortSettings, Tap};
use crate::{Error, Machine};

/// `RTMGRP_*` for links, and for addresses, routes and rules of both families.
const CHANGES: u32 = 0x1 | 0x10 | 0x40 | 0x80 | 0x100 | 0x400 | 1 << 18;

pub struct Links {
    machine: Arc<dyn Machine>,
    private: bool,
    netlink: Rc<Netlink>,
    changes: Netlink,
    changed: bool,
    /// By the interface's index. One that cannot be tapped is not tried again.
    taps: BTreeMap<u32, Option<Tap>>,
    settings: Option<PortSettings>,
    guest_ports: BTreeSet<u16>,
    /// What the guest has, unless it failed to take it.
    layout: Option<Layout>,
    addresses: Vec<IpAddr>,
    relays_everywhere: bool,
}

impl Links {
    pub fn new(session: &Session, private: bool) -> io::Result<Self> {
        let netlink = Netlink::open(0)?;
        if private {
            // In a new namespace it is down, and it is the runtime that brings it up.
            netlink.change(libc::RTM_SETLINK, 0, &Message::link(LOOPBACK, true))?;
        }
        let changes = Netlink::open(CHANGES)?;
        session.watch(&changes, Source::Netlink, EventFlags::IN)?;
        Ok(Self {
            machine: session.machine.clone(),
            private,
            netlink: Rc::new(netlink),
            changes,
            changed: true,
            taps: BTreeMap::new(),
            settings: None,
            guest_ports: BTreeSet::new(),
            layout: (!session.machine.is_restored()).then(Layout::default),
            addresses: Vec::new(),
            relays_everywhere: false,
        })
    }

    pub fn notice(&mut self) {
        self.changed |= self.changes.drain() || self.layout.is_none();
    }

    pub fn resend_at_next_notice(&mut self) {
        self.layout = None;
    }

    /// Catches up with what was noticed. Returns the layout if the guest's must change.
    pub fn refresh(&mut self) -> Result<Option<Layout>, Error> {
        if !std::mem::take(&mut self.changed) {
            return Ok(None);
        }
        let found = self.netlink.dump(libc::RTM_GETLINK, LinkInfo::parse);
        let mut found = found.map_err(Error::during("list the network's interfaces"))?;
        found.retain(|link| {
            link.up && link.index != LOOPBACK && !link.is_port && !tap::is_tap(&link.name)
        });
        self.taps.retain(|index, _| found.iter().any(|link| link.index == *index));

        let tables = Tables::read(&self.netlink, self.private);
        let tables = tables.map_err(Error::during("list the network's addresses and routes"))?;
        // A host has an interface for each of its containers, which programs have no use for.
        found.retain(|link| self.private || tables.has_routable_address(link.index));
        let links: Vec<_> = found.into_iter().map(|link| self.adopt(link)).collect();

        self.addresses = tables.addresses().collect();
        self.relays_everywhere = !self.private || links.iter().any(|link| link.vlan.is_none());
        let layout = Some(Layout { entries: tables.entries(&links), links });
        if layout == self.layout {
            return Ok(None);
        }
        self.layout.clone_from(&layout);
        Ok(layout)
    }

    fn adopt(&mut self, link: LinkInfo) -> Link {
        let may_tap = self.private && self.machine.guard().is_none();
        if may_tap && link.mac.is_some() && !self.taps.contains_key(&link.index) {
            match self.tap(link.index) {
                Ok(tap) => drop(self.taps.insert(link.index, Some(tap))),
                // Another VM has the interface. The end of its tap is a change like any other.
                Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {}
                Err(error) => {
                    self.machine.warn(&format!(
                        "cannot join {} to a tap: {}; only its TCP and UDP will work. The host \
                         needs /dev/net/tun and the modules sch_ingress, cls_bpf and act_mirred",
                        link.name.escape_ascii(),
                        describe(&error),
                    ));
                    self.taps.insert(link.index, None);
                }
            }
        }
        let vlan = self.taps.get(&link.index).and_then(Option::as_ref).map(Tap::vlan);
        Link { index: link.index, name: link.name, mac: link.mac, mtu: link.mtu, vlan }
    }

    fn tap(&mut self, index: u32) -> io::Result<Tap> {
        let tap = Tap::join(&self.machine, &self.netlink, index, &self.guest_ports)?;
        if self.settings.is_none() {
            self.settings = Some(PortSettings::apply(&self.machine)?);
        }
        Ok(tap)
    }

    /// Gives the guest the packets for those of its `ports` that would otherwise be the host's.
    pub fn leave_to_guest(&mut self, ports: impl Iterator<Item = u16>) {
        let ports = ports.filter(|port| HOST_PORTS.contains(port)).collect();
        if ports != self.guest_ports {
            self.guest_ports = ports;
            for tap in self.taps.values().flatten() {
                // This fails only for an interface that has just gone.
                let _ = tap.steer(&self.guest_ports);
            }
        }
    }

    pub fn reaches_out(&self) -> bool {
        self.relays_everywhere || !self.taps.is_empty()
    }

    /// Decides on each connection and datagram that the guest asks the host to send.
    /// Where every interface has a tap, the host speaks for the guest only to itself.
    pub fn permit(&self, to: SocketAddr) -> Result<(), Errno> {
        let ip = to.ip().to_canonical();
        if ip.is_loopback() || self.relays_everywhere || self.addresses.contains(&ip) {
            Ok(())
        } else {
            Err(Errno::CONNREFUSED)
        }
    }
}
