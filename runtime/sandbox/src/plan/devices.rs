//! A container's devices. They are all the guest's own: none of the host's ever reaches it.

use std::path::Path;

use pvisor_protocol::DeviceRule;

use crate::oci::{self, Config, Device};
use crate::{Error, Result, log};

/// The character devices that every container has: null, zero, full, random, urandom and tty.
const STANDARD: [(u32, u32); 6] = [(1, 3), (1, 5), (1, 7), (1, 8), (1, 9), (5, 0)];
const PTMX: (u32, u32) = (5, 2);
const PTS_MAJOR: u32 = 136;
const LOOP_MAJOR: u32 = 7;
/// How many loop devices a privileged container finds ready.
const LOOP_DEVICES: u32 = 8;

/// Devices that are software, so that the guest's is as good as the host's.
const VIRTUAL: [(&str, (u32, u32)); 4] = [
    ("/dev/kmsg", (1, 11)),
    ("/dev/net/tun", (10, 200)),
    ("/dev/fuse", (10, 229)),
    ("/dev/loop-control", (10, 237)),
];

pub struct Devices {
    pub nodes: Vec<Device>,
    pub rules: Vec<DeviceRule>,
    /// Engines list every device of the host for a privileged container, without being asked to.
    is_privileged: bool,
}

impl Devices {
    pub fn new(config: &Config) -> Result<Self> {
        let linux = &config.linux;
        let mut rules = linux.resources.devices.iter().map(rule).collect::<Result<Vec<_>>>()?;
        let everything = DeviceRule {
            allow: true,
            block: None,
            major: None,
            minor: None,
            access: DeviceRule::ALL,
        };
        let capabilities =
            config.process.as_ref().and_then(|process| process.capabilities.as_ref());
        let holds =
            |name| capabilities.is_some_and(|sets| sets.bounding.iter().any(|held| held == name));
        // A rootless engine sends no rules.
        let is_privileged = rules.contains(&everything)
            || (rules.is_empty() && linux.masked_paths.is_empty() && holds("CAP_SYS_RAWIO"));
        if is_privileged && rules.is_empty() {
            rules.push(everything);
        }
        rules.push(DeviceRule { access: DeviceRule::MKNOD, ..everything });
        rules.push(DeviceRule { block: Some(false), major: Some(PTS_MAJOR), ..everything });
        rules.extend(STANDARD.into_iter().chain([PTMX, VIRTUAL[1].1]).map(|id| allow(false, id)));

        let mut devices = Self { nodes: Vec::new(), rules, is_privileged };
        for device in &linux.devices {
            devices.add(device.clone(), "linux.devices")?;
        }
        if is_privileged {
            let loops =
                (0..LOOP_DEVICES).map(|n| node(format!("/dev/loop{n}"), true, (LOOP_MAJOR, n)));
            for device in VIRTUAL.map(|(path, id)| node(path, false, id)).into_iter().chain(loops) {
                devices.add(device, "linux.devices")?;
            }
        }
        Ok(devices)
    }

    /// Takes a bind mount of a device node, which is how rootless engines pass devices.
    pub fn add_bound(&mut self, destination: &Path, block: bool, id: (u32, u32)) -> Result<()> {
        if self.add(node(destination, block, id), "the bind mount of")? {
            self.rules.push(allow(block, id));
        }
        Ok(())
    }

    /// Whether the guest has such a device.
    pub fn is_in_guest(block: bool, id: (u32, u32)) -> bool {
        !block
            && (STANDARD.contains(&id)
                || id == PTMX
                || VIRTUAL.iter().any(|(_, known)| *known == id))
    }

    /// Returns whether the container gets the device.
    fn add(&mut self, device: Device, field: &str) -> Result<bool> {
        let (block, id) = (device.kind == "b", (device.major, device.minor));
        // A loop device of the host would come with its contents; a privileged container's are fresh.
        let is_fresh_loop = self.is_privileged && block && device.major == LOOP_MAJOR;
        if !(Self::is_in_guest(block, id) || is_fresh_loop || device.kind == "p") {
            if self.is_privileged {
                log::debug(format_args!("leaving out the host's device {:?}", device.path));
                return Ok(false);
            }
            return Err(Error::unsupported(
                format!("{field} {:?}", device.path),
                "a VM has none of the host's devices",
                "remove it, or run this container with runc",
            ));
        }
        // /dev/ptmx is a link into the container's own devpts.
        if device.path != Path::new("/dev/ptmx")
            && self.nodes.iter().all(|node| node.path != device.path)
        {
            self.nodes.push(device);
        }
        Ok(true)
    }
}

fn node(path: impl AsRef<Path>, block: bool, (major, minor): (u32, u32)) -> Device {
    let kind = if block { "b" } else { "c" }.to_owned();
    Device { path: path.as_ref().into(), kind, major, minor, ..Device::default() }
}

fn allow(block: bool, (major, minor): (u32, u32)) -> DeviceRule {
    DeviceRule {
        allow: true,
        block: Some(block),
        major: Some(major),
        minor: Some(minor),
        access: DeviceRule::ALL,
    }
}

fn rule(rule: &oci::DeviceRule) -> Result<DeviceRule> {
    let block = match rule.kind.as_str() {
        "" | "a" => None,
        "b" => Some(true),
        "c" => Some(false),
        other => {
            let problem = format!("the type {other:?} is not a, b or c");
            return Err(Error::invalid("linux.resources.devices", problem));
        }
    };
    let letters = [('r', DeviceRule::READ), ('w', DeviceRule::WRITE), ('m', DeviceRule::MKNOD)];
    if rule.access.contains(|c| letters.iter().all(|(letter, _)| *letter != c)) {
        log::warn(format_args!("only r, w and m count in the device access {:?}", rule.access));
    }
    let given = letters.iter().filter(|(letter, _)| rule.access.contains(*letter));
    let access = given.fold(0, |access, (_, bit)| access | bit);
    let access = if rule.access.is_empty() { DeviceRule::ALL } else { access };
    let number = |number: Option<i64>| number.and_then(|number| u32::try_from(number).ok());
    Ok(DeviceRule {
        allow: rule.allow,
        block,
        major: number(rule.major),
        minor: number(rule.minor),
        access,
    })
}
