//! Makes the namespace's links, addresses and routes those of the host's side.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::os::fd::{AsRawFd, OwnedFd};

use anyhow::{Context, Result};
use pvisor_protocol::describe;
use pvisor_protocol::net::netlink::{APPEND, CREATE, EXCLUSIVE, LinkInfo, Message, Netlink};
use pvisor_protocol::net::{Entry, HOST_PORTS, LOOPBACK, Layout, Link, RELAYED_GROUP};
use rustix::io::Errno;

/// A new link's name must be free where it is requested too, so the uplink gets one that no
/// container's interface has.
const UPLINK: &[u8] = b"pvtap";
const IFLA_VLAN_ID: u16 = 1;

pub struct Links {
    namespace: OwnedFd,
    inside: Netlink,
    /// In the guest's first namespace, where the virtio-net device is.
    outside: Netlink,
    uplink: Option<u32>,
    /// Each link and its index here, by the host's index.
    links: BTreeMap<u32, (Link, u32)>,
    entries: Vec<Entry>,
}

impl Links {
    pub fn new(namespace: OwnedFd, outside: Netlink) -> Result<Self> {
        let (inside, links, entries) = (Netlink::open(0)?, BTreeMap::new(), Vec::new());
        Ok(Self { namespace, inside, outside, uplink: None, links, entries })
    }

    /// Changes only what the host has changed, so what a workload has added stays.
    /// Returns the complaints about entries that could not be added.
    pub fn apply(&mut self, layout: Layout) -> Result<Vec<String>> {
        let mut present = HashSet::new();
        let wanted: HashSet<_> = layout.entries.iter().collect();
        let mut removed = false;
        for entry in std::mem::take(&mut self.entries).into_iter().rev() {
            if wanted.contains(&entry) {
                present.insert(entry);
            } else {
                // Each RTM_DEL* follows its RTM_NEW*. The entry may have gone with another.
                let _ = self.request(&entry, entry.kind + 1, 0);
                removed = true;
            }
        }
        self.entries.clone_from(&layout.entries);

        self.links.retain(|_, (old, index)| {
            let same =
                |new: &Link| (new.index, &new.name, new.vlan) == (old.index, &old.name, old.vlan);
            let kept = layout.links.iter().any(same);
            if !kept {
                let _ = self.inside.change(libc::RTM_DELLINK, 0, &Message::link(*index, false));
                removed = true;
            }
            kept
        });
        for link in layout.links {
            let name = link.name.escape_ascii().to_string();
            self.set_up(link).with_context(|| format!("set up interface {name}"))?;
        }

        // The kernel removes what depended on a removed address or link, so all is added again then.
        let missing = layout.entries.iter().filter(|entry| removed || !present.contains(entry));
        let complaint = |entry: &Entry| {
            let (what, flags) = match entry.kind {
                libc::RTM_NEWADDR => ("an address", EXCLUSIVE),
                libc::RTM_NEWROUTE => ("a route", APPEND),
                libc::RTM_NEWRULE => ("a routing rule", EXCLUSIVE),
                _ => ("a neighbour", libc::NLM_F_REPLACE as u16),
            };
            match self.request(entry, entry.kind, CREATE | flags) {
                Ok(()) | Err(Errno::EXIST) => None,
                Err(errno) => {
                    Some(format!("the guest rejects {what}: {}", describe(&errno.into())))
                }
            }
        };
        Ok(missing.filter_map(complaint).take(8).collect())
    }

    /// The namespace may outlive the session, and its VLANs must not.
    pub fn remove_all(&mut self) {
        for (_, index) in std::mem::take(&mut self.links).into_values() {
            let _ = self.inside.change(libc::RTM_DELLINK, 0, &Message::link(index, false));
        }
    }

    fn request(&self, entry: &Entry, kind: u16, flags: u16) -> Result<(), Errno> {
        let mut request = Message::new(&entry.request);
        let index = match entry.link {
            None => return self.inside.change(kind, flags, &request),
            Some(LOOPBACK) => LOOPBACK,
            Some(host) => self.links.get(&host).ok_or(Errno::NODEV)?.1,
        };
        if entry.kind == libc::RTM_NEWROUTE {
            request = request.number(libc::RTA_OIF, index);
        } else {
            // `struct ifaddrmsg` and `struct ndmsg` have the index in the same place.
            request.0[4..8].copy_from_slice(&index.to_ne_bytes());
        }
        self.inside.change(kind, flags, &request)
    }

    fn set_up(&mut self, link: Link) -> Result<()> {
        let index = match self.links.get(&link.index) {
            Some((old, _)) if *old == link => return Ok(()),
            Some((_, index)) => {
                let request = with_hardware(Message::link(*index, false), &link);
                self.inside.change(libc::RTM_SETLINK, 0, &request)?;
                *index
            }
            None => self.create(&link)?,
        };
        self.links.insert(link.index, (link, index));
        Ok(())
    }

    /// Makes the link in place: moving one between namespaces waits for a grace period.
    fn create(&mut self, link: &Link) -> Result<u32> {
        let request =
            with_hardware(Message::link(0, false), link).text(libc::IFLA_IFNAME, &link.name);
        let kind = |name| Message::default().text(libc::IFLA_INFO_KIND, name);
        if let Some(vlan) = link.vlan {
            let id = Message::default().with(IFLA_VLAN_ID, &vlan.to_ne_bytes());
            let request = request
                .number(libc::IFLA_LINK, self.uplink()?)
                .number(libc::IFLA_NET_NS_FD, self.namespace.as_raw_fd() as u32)
                .nest(libc::IFLA_LINKINFO, kind(b"vlan").nest(libc::IFLA_INFO_DATA, id));
            self.outside.change(libc::RTM_NEWLINK, CREATE | EXCLUSIVE, &request)?;
        } else {
            let request = request
                .number(libc::IFLA_GROUP, RELAYED_GROUP)
                .nest(libc::IFLA_LINKINFO, kind(b"dummy"));
            self.inside.change(libc::RTM_NEWLINK, CREATE | EXCLUSIVE, &request)?;
        }
        let index = self.inside.link_named(&link.name)?.index;
        self.inside.forbid_own_address(index)?;
        self.inside.change(libc::RTM_SETLINK, 0, &Message::link(index, true))?;
        // Asking about a link makes the kernel notice its carrier now, not within a second.
        self.inside.link_named(&link.name)?;
        Ok(index)
    }

    /// Prepares for the namespace's first VLAN. Another keeper may have done part of it.
    fn uplink(&mut self) -> Result<u32> {
        if let Some(index) = self.uplink {
            return Ok(index);
        }
        let mut links = self.outside.dump(libc::RTM_GETLINK, LinkInfo::parse)?.into_iter();
        let uplink = links.find(|link| link.mac.is_some() && !link.is_virtual);
        let LinkInfo { index, up, .. } = uplink.context("the VM has no network device")?;
        if !up {
            self.outside.forbid_own_address(index)?;
            let request = Message::link(index, true)
                .text(libc::IFLA_IFNAME, UPLINK)
                .number(libc::IFLA_MTU, u16::MAX.into());
            self.outside.change(libc::RTM_SETLINK, 0, &request).context("bring up the uplink")?;
        }
        reserve_host_ports().context("reserve the host's ports")?;
        Ok(*self.uplink.insert(index))
    }
}

fn with_hardware(request: Message, link: &Link) -> Message {
    let request = request.number(libc::IFLA_MTU, link.mtu);
    link.mac.iter().fold(request, |request, mac| request.with(libc::IFLA_ADDRESS, mac))
}

/// The container's configuration may have widened the ephemeral range over them.
fn reserve_host_ports() -> std::io::Result<()> {
    let path = "/proc/sys/net/ipv4/ip_local_reserved_ports";
    let reserved = fs::read_to_string(path)?;
    let list = format!("{}-{},{}", HOST_PORTS.start(), HOST_PORTS.end(), reserved.trim());
    fs::write(path, list.trim_end_matches(','))
}
