//! `events`: the figures of the container's cgroup in the guest, in runc's format.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use pvisor_protocol::{Channel, Reply, Request};
use serde::Serialize;
use serde_json::{Value, json};

use super::Container;
use crate::monitor::Monitor;
use crate::stand_in::{Command, Notice};
use crate::state::STAND_IN_SOCKET;
use crate::{ContainerId, Error, Result, process};

pub const CGROUP_FILES: [&str; 8] = [
    "cpu.stat",
    "memory.current",
    "memory.peak",
    "memory.max",
    "memory.events",
    "memory.stat",
    "pids.current",
    "pids.max",
];

#[derive(Debug, Serialize)]
pub struct Event {
    /// `stats` or `oom`.
    #[serde(rename = "type")]
    pub kind: &'static str,
    pub id: ContainerId,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub data: Option<Value>,
}

/// The files of a container's cgroup in the guest.
pub struct Figures(BTreeMap<String, String>);

impl Figures {
    /// Nothing if the file says `max`.
    pub fn number(&self, file: &str) -> Option<u64> {
        self.0.get(file)?.trim().parse().ok()
    }

    pub fn table(&self, file: &str) -> BTreeMap<&str, u64> {
        let lines = self.0.get(file).into_iter().flat_map(|text| text.lines());
        let rows = lines.filter_map(|line| line.split_once(' '));
        rows.filter_map(|(key, value)| Some((key, value.parse().ok()?))).collect()
    }
}

impl Container {
    pub fn figures(&self) -> Result<Figures> {
        self.require_alive()?;
        if self.record.wiring.is_some()
            && let Some(files) =
                Monitor::connect(&self.dir)?.last_figures(&self.record.guest_name)?
        {
            return Ok(Figures(files));
        }
        let action = "read the container's figures";
        match self.ask(action, Request::ReadCgroup(CGROUP_FILES.map(String::from).into()))? {
            Reply::Files(files) => Ok(Figures(files)),
            _ => Err(Error::Guest { action, reason: "the guest answered another question".into() }),
        }
    }

    pub fn stats(&self) -> Result<Event> {
        Ok(Event { kind: "stats", id: self.dir.id.clone(), data: Some(stats(&self.figures()?)) })
    }

    /// Yields for each OOM kill, until the container exits.
    pub fn oom_kills(&self) -> Result<impl Iterator<Item = ()> + use<>> {
        let stand_in = self.subscribe()?;
        Ok(std::iter::from_fn(move || stand_in.recv().map(|Notice::OomKilled| ()).ok()))
    }

    fn subscribe(&self) -> Result<Channel> {
        self.require_alive()?;
        let stand_in = self.dir.connect(STAND_IN_SOCKET).map_err(|_| self.not_running())?;
        stand_in.send(&Command::Subscribe).map_err(|_| self.not_running())?;
        Ok(stand_in)
    }

    /// Gives `show` the figures every `interval`, and each OOM kill, until the container exits.
    pub fn events(
        &self,
        interval: Duration,
        mut show: impl FnMut(&Event) -> Result<()>,
    ) -> Result<()> {
        let stand_in = self.subscribe()?;
        let mut last = Instant::now();
        loop {
            if process::is_ready(&stand_in, interval.saturating_sub(last.elapsed())) {
                match stand_in.recv() {
                    Ok(Notice::OomKilled) => {
                        show(&Event { kind: "oom", id: self.dir.id.clone(), data: None })?
                    }
                    Err(_) => return Ok(()),
                }
                continue;
            }
            last = Instant::now();
            match self.stats() {
                Err(Error::NotRunning { .. }) => return Ok(()),
                event => show(&event?)?,
            }
        }
    }
}

fn stats(figures: &Figures) -> Value {
    let (number, table) = (|file| figures.number(file), |file| figures.table(file));
    let (cpu, memory, events) = (table("cpu.stat"), table("memory.stat"), table("memory.events"));
    let count = |key| cpu.get(key).copied().unwrap_or(0);
    let nanoseconds = |key| count(key).saturating_mul(1000);
    json!({
        "cpu": {
            "usage": {
                "total": nanoseconds("usage_usec"),
                "kernel": nanoseconds("system_usec"),
                "user": nanoseconds("user_usec"),
            },
            "throttling": {
                "periods": count("nr_periods"),
                "throttledPeriods": count("nr_throttled"),
                "throttledTime": nanoseconds("throttled_usec"),
            },
        },
        "memory": {
            "cache": memory.get("file"),
            "usage": {
                "limit": number("memory.max").unwrap_or(u64::MAX),
                "usage": number("memory.current"),
                "max": number("memory.peak"),
                "failcnt": events.get("max"),
            },
            "raw": memory,
        },
        "pids": {"current": number("pids.current"), "limit": number("pids.max").unwrap_or(0)},
    })
}
