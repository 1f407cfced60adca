//! A cgroup as a transient systemd scope. The calls go through `busctl`, which comes with systemd.

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use super::HostLimits;
use super::hierarchy::memberships;
use crate::error::Context;
use crate::settings::find_program;
use crate::{ContainerId, Error, Result, process};

const PATIENCE: Duration = Duration::from_secs(30);

pub struct Scope {
    slice: String,
    prefix: String,
    name: String,
}

/// A name, then a D-Bus signature and the words of its value.
type Property = (&'static str, &'static str, Vec<String>);

impl Scope {
    /// From a `cgroupsPath` of the form `slice:prefix:name`.
    pub fn parse(path: &str, id: &ContainerId) -> Result<Self> {
        let parts: Vec<_> = path.split(':').collect();
        let (slice, prefix, name) = match parts[..] {
            [""] => ("", "pvisor", id.as_str()),
            [slice, prefix, name] if !name.is_empty() => (slice, prefix, name),
            _ => {
                let problem = format!("the systemd driver needs slice:prefix:name, not {path:?}");
                return Err(Error::invalid("linux.cgroupsPath", problem));
            }
        };
        let default = if process::is_real_root() { "system.slice" } else { "user.slice" };
        let slice = if slice.is_empty() { default } else { slice };
        Ok(Self { slice: slice.into(), prefix: prefix.into(), name: name.into() })
    }

    pub fn path(&self) -> String {
        format!("{}:{}:{}", self.slice, self.prefix, self.name)
    }

    fn unit(&self) -> String {
        format!("{}-{}.scope", self.prefix, self.name)
    }

    /// Where the system's manager puts it: the slice `a-b.slice` lies in `a.slice`.
    pub fn system_path(&self) -> PathBuf {
        let parents =
            self.slice.match_indices('-').map(|(at, _)| format!("{}.slice", &self.slice[..at]));
        ["/".to_owned()]
            .into_iter()
            .chain(parents)
            .chain([self.slice.clone(), self.unit()])
            .collect()
    }

    /// Starts the scope around `pid`, and returns its cgroup's path.
    pub fn start(&self, pid: i32, limits: &HostLimits) -> Result<PathBuf> {
        let unit = self.unit();
        let one = |value: &str| vec![value.to_owned()];
        let mut properties = vec![
            ("Description", "s", vec![format!("pVisor container {}", self.name)]),
            ("Slice", "s", one(&self.slice)),
            ("Delegate", "b", one("true")),
            ("DefaultDependencies", "b", one("false")),
            ("CollectMode", "s", one("inactive-or-failed")),
            ("PIDs", "au", vec!["1".into(), pid.to_string()]),
        ];
        properties.extend(limit_properties(limits));
        let arguments = [vec![unit.clone(), "fail".into()], words(properties), one("0")].concat();
        call("StartTransientUnit", "ssa(sv)a(sa(sv))", &arguments)?;

        // The call only queues a job.
        let deadline = Instant::now() + PATIENCE;
        loop {
            let text = std::fs::read_to_string(format!("/proc/{pid}/cgroup"));
            let text = text.cannot(format_args!("follow the start of {unit}"))?;
            if let Some((_, path)) = memberships(&text).find(|(_, path)| path.ends_with(&unit)) {
                return Ok(path.into());
            }
            if Instant::now() > deadline {
                let remedy = format!("see `journalctl -u {unit}`");
                return Err(Error::Reported(format!(
                    "systemd did not start {unit} within {PATIENCE:?}; {remedy}"
                )));
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    pub fn update(&self, limits: &HostLimits) -> Result<()> {
        let arguments =
            [vec![self.unit(), "true".into()], words(limit_properties(limits))].concat();
        call("SetUnitProperties", "sba(sv)", &arguments)
    }

    /// systemd collects a scope that is empty, so it may be gone already.
    pub fn stop(&self) {
        let _ = call("StopUnit", "ss", &[self.unit(), "replace".into()]);
    }
}

fn limit_properties(limits: &HostLimits) -> Vec<Property> {
    let number =
        |name, value: Option<u64>| (name, "t", vec![value.unwrap_or(u64::MAX).to_string()]);
    let period = limits.resources.cpu_quota().1;
    // systemd keeps the quota in whole percents.
    let per_second =
        limits.quota.map(|q| (q.saturating_mul(1_000_000) / period).next_multiple_of(10_000));
    let mut mask = Vec::new();
    for cpu in limits.resources.cpu_set() {
        mask.resize(cpu as usize / 8 + 1, 0u8);
        mask[cpu as usize / 8] |= 1 << (cpu % 8);
    }
    let mask = [mask.len()].into_iter().chain(mask.iter().map(|&byte| byte.into()));
    vec![
        number("MemoryMax", limits.memory),
        number("MemorySwapMax", limits.swap),
        number("TasksMax", limits.tasks),
        number("CPUWeight", limits.resources.cpu_weight()),
        number("CPUQuotaPerSecUSec", per_second),
        number("CPUQuotaPeriodUSec", Some(period)),
        ("AllowedCPUs", "ay", mask.map(|word: usize| word.to_string()).collect()),
    ]
}

fn words(properties: Vec<Property>) -> Vec<String> {
    let mut words = vec![properties.len().to_string()];
    for (name, signature, value) in properties {
        words.extend([name.to_owned(), signature.to_owned()].into_iter().chain(value));
    }
    words
}

fn call(method: &str, signature: &str, arguments: &[String]) -> Result<()> {
    let failed = |why: &str| {
        let remedy = "check that systemd and D-Bus run, or use the cgroupfs driver";
        Error::Reported(format!("systemd refused {method} for {}: {why}; {remedy}", arguments[0]))
    };
    let output = Command::new(find_program("busctl").ok_or_else(|| failed("busctl is missing"))?)
        .args([if process::is_real_root() { "--system" } else { "--user" }, "call", "--"])
        .args(["org.freedesktop.systemd1", "/org/freedesktop/systemd1"])
        .args(["org.freedesktop.systemd1.Manager", method, signature])
        .args(arguments)
        .stdin(Stdio::null())
        .output()
        .cannot("run busctl")?;
    if !output.status.success() {
        return Err(failed(String::from_utf8_lossy(&output.stderr).trim()));
    }
    Ok(())
}
