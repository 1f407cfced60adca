//! Joins an interface to a tap, by a tc redirect each way.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::rc::Rc;
use std::sync::{Arc, Mutex, PoisonError};

use pvisor_protocol::net::HOST_PORTS;
use pvisor_protocol::net::netlink::{CREATE, EXCLUSIVE, Message, Netlink};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use crate::Machine;
use crate::filter::{Program, Side};

/// A tap is named for its interface's index, so that a second VM finds the interface taken.
const PREFIX: &str = "pvtap";

// From linux/pkt_sched.h, linux/pkt_cls.h and linux/tc_act/tc_mirred.h.
const INGRESS_HANDLE: u32 = 0xffff_0000;
const TC_H_INGRESS: u32 = 0xffff_fff1;
const INGRESS_FILTERS: u32 = 0xffff_fff2;
const TCA_BPF_ACT: u16 = 1;
const TCA_BPF_OPS_LEN: u16 = 4;
const TCA_BPF_OPS: u16 = 5;
const TCA_ACT_KIND: u16 = 1;
const TCA_ACT_OPTIONS: u16 = 2;
const TCA_MIRRED_PARMS: u16 = 2;

/// A filter's place and effect. The priorities are low, so that a network plug-in's filters run first.
struct Action {
    priority: u32,
    verdict: u32,
    mirred: u32,
}

/// `TC_ACT_STOLEN`, `TCA_EGRESS_REDIR`.
const MOVE: Action = Action { priority: 0xf076, verdict: 4, mirred: 1 };
/// `TC_ACT_PIPE`, `TCA_EGRESS_MIRROR`.
const COPY: Action = Action { priority: 0xf077, verdict: 3, mirred: 2 };

pub fn is_tap(name: &[u8]) -> bool {
    name.starts_with(PREFIX.as_bytes())
}

pub struct Tap {
    machine: Arc<dyn Machine>,
    netlink: Rc<Netlink>,
    vlan: Vlan,
    interface: u32,
    index: u32,
    owns_qdisc: bool,
}

impl Tap {
    /// Filters that a killed monitor left on the interface are replaced.
    pub fn join(
        machine: &Arc<dyn Machine>,
        netlink: &Rc<Netlink>,
        interface: u32,
        guest_ports: &BTreeSet<u16>,
    ) -> io::Result<Self> {
        let name = format!("{PREFIX}{interface}");
        let device = create(machine.open_tun()?, &name)?;
        let index = netlink.link_named(name.as_bytes())?.index;
        // While the tap is down, a new qdisc does not wait for a grace period.
        add_qdisc(netlink, index)?;
        set_filter(netlink, index, &Program::matching_everything(), &MOVE, interface)?;
        netlink.forbid_own_address(index)?;

        let vlan = Vlan::take()?;
        netlink.change(libc::RTM_SETLINK, 0, &Message::link(index, true))?;
        machine.attach_tap(vlan.0, device)?;
        let (machine, netlink) = (machine.clone(), netlink.clone());
        let mut tap = Self { machine, netlink, vlan, interface, index, owns_qdisc: false };
        tap.owns_qdisc = add_qdisc(&tap.netlink, interface)?;
        tap.steer(guest_ports)?;
        let shared = Program::matching(Side::Both, &BTreeSet::new());
        set_filter(&tap.netlink, interface, &shared, &COPY, index)?;
        Ok(tap)
    }

    pub fn vlan(&self) -> u16 {
        self.vlan.0
    }

    pub fn steer(&self, guest_ports: &BTreeSet<u16>) -> Result<(), Errno> {
        let program = Program::matching(Side::Guest, guest_ports);
        set_filter(&self.netlink, self.interface, &program, &MOVE, self.index)
    }
}

impl Drop for Tap {
    fn drop(&mut self) {
        // These fail if the interface has gone, and then its filters went with it.
        if self.owns_qdisc {
            let _ = self.netlink.change(libc::RTM_DELQDISC, 0, &qdisc(self.interface));
        } else {
            for action in [MOVE, COPY] {
                let _ = self.netlink.change(
                    libc::RTM_DELTFILTER,
                    0,
                    &filter(self.interface, 0, &action),
                );
            }
        }
        self.machine.detach_tap(self.vlan.0);
    }
}

fn create(tun: OwnedFd, name: &str) -> io::Result<OwnedFd> {
    name_device(&tun, name, libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR)?;
    rustix::io::ioctl_fionbio(&tun, true)?;
    Ok(tun)
}

/// Makes a newly opened `/dev/net/tun` a link.
pub fn name_device(tun: &impl AsRawFd, name: &str, flags: i32) -> io::Result<()> {
    let mut ifr_name = [0; libc::IFNAMSIZ];
    ifr_name.iter_mut().zip(name.bytes()).for_each(|(to, byte)| *to = byte as _);
    let ifru_flags = flags as _;
    let mut request =
        libc::ifreq { ifr_name, ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_flags } };
    // SAFETY: TUNSETIFF reads and writes one `ifreq`, of which it uses the name and the flags.
    if unsafe { libc::ioctl(tun.as_raw_fd(), libc::TUNSETIFF, &raw mut request) } < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(())
}

/// Begins with `struct tcmsg`.
fn request(link: u32, handle: u32, parent: u32, info: u32, kind: &[u8]) -> Message {
    let header = [0, link, handle, parent, info].map(u32::to_ne_bytes).concat();
    Message(header).text(libc::TCA_KIND, kind)
}

fn qdisc(link: u32) -> Message {
    request(link, INGRESS_HANDLE, TC_H_INGRESS, 0, b"ingress")
}

fn filter(link: u32, handle: u32, action: &Action) -> Message {
    let every_protocol = u32::from((libc::ETH_P_ALL as u16).to_be());
    request(link, handle, INGRESS_FILTERS, action.priority << 16 | every_protocol, b"bpf")
}

/// Returns false if the link had one.
fn add_qdisc(netlink: &Netlink, link: u32) -> Result<bool, Errno> {
    match netlink.change(libc::RTM_NEWQDISC, CREATE | EXCLUSIVE, &qdisc(link)) {
        Err(Errno::EXIST) => Ok(false),
        other => other.map(|()| true),
    }
}

/// Sends the frames that arrive on `from` and match `program` out of `to`.
fn set_filter(
    netlink: &Netlink,
    from: u32,
    program: &Program,
    action: &Action,
    to: u32,
) -> Result<(), Errno> {
    let parameters = [0, 0, action.verdict, 0, 0, action.mirred, to].map(u32::to_ne_bytes).concat();
    let mirred = Message::default()
        .text(TCA_ACT_KIND, b"mirred")
        .nest(TCA_ACT_OPTIONS, Message::default().with(TCA_MIRRED_PARMS, &parameters));
    let options = Message::default()
        .with(TCA_BPF_OPS_LEN, &(program.0.len() as u16).to_ne_bytes())
        .with(TCA_BPF_OPS, program.0.as_flattened())
        .nest(TCA_BPF_ACT, Message::default().nest(1, mirred));
    let request = filter(from, 1, action).nest(libc::TCA_OPTIONS, options);
    netlink.change(libc::RTM_NEWTFILTER, CREATE, &request)
}

/// A VLAN id that no other tap of this process has.
struct Vlan(u16);

/// The last id given out, and those in use. Ids go round, so the guest has long dropped the old link.
static VLANS: Mutex<(u16, BTreeSet<u16>)> = Mutex::new((0, BTreeSet::new()));

impl Vlan {
    fn take() -> io::Result<Self> {
        let (last, used) = &mut *VLANS.lock().unwrap_or_else(PoisonError::into_inner);
        let free = (*last + 1..4095).chain(1..=*last).find(|id| used.insert(*id));
        *last = free.ok_or_else(|| io::Error::other("the VM has 4094 interfaces already"))?;
        Ok(Self(*last))
    }
}

impl Drop for Vlan {
    fn drop(&mut self) {
        VLANS.lock().unwrap_or_else(PoisonError::into_inner).1.remove(&self.0);
    }
}

/// Confines the host side's own connections to [`HOST_PORTS`] for as long as it lives.
pub struct PortSettings(Vec<(File, String)>);

impl PortSettings {
    pub fn apply(machine: &Arc<dyn Machine>) -> io::Result<Self> {
        let range = format!("{} {}", HOST_PORTS.start(), HOST_PORTS.end());
        let mut settings = Self(Vec::new());
        // So few ports would run out if each sat out TIME_WAIT.
        for (name, value) in [("ip_local_port_range", range.as_str()), ("tcp_tw_reuse", "1")] {
            let open = |access| {
                let (path, flags) = (format!("sys/net/ipv4/{name}"), access | OFlags::CLOEXEC);
                rustix::fs::openat(machine.proc(), path, flags, Mode::empty()).map(File::from)
            };
            let mut before = String::new();
            open(OFlags::RDONLY)?.read_to_string(&mut before)?;
            open(OFlags::WRONLY)?.write_all(value.as_bytes())?;
            settings.0.push((open(OFlags::WRONLY)?, before));
        }
        Ok(settings)
    }
}

impl Drop for PortSettings {
    fn drop(&mut self) {
        for (file, before) in &mut self.0 {
            let _ = file.write_all(before.as_bytes());
        }
    }
}
