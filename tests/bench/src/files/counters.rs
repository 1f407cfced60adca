//! What pvisor counted during a run.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::harness::Reading;

/// Every count that `inspect` shows, by a path such as `files.rootfs.requests.LOOKUP`.
pub struct Counters(BTreeMap<String, u64>);

impl Counters {
    pub fn parse(inspected: &Value) -> Result<Self> {
        let mut counters = Self(BTreeMap::new());
        counters.collect("", &inspected["counters"]);
        let found = counters.0.keys().any(|path| is_file_count(path, "requests"));
        ensure!(found, "inspect shows no requests of a file server: {inspected}");
        Ok(counters)
    }

    fn collect(&mut self, path: &str, value: &Value) {
        if let Some(count) = value.as_u64() {
            self.0.insert(path.to_owned(), count);
        }
        for (key, value) in value.as_object().into_iter().flatten() {
            self.collect(format!("{path}.{key}").trim_start_matches('.'), value);
        }
    }

    /// The requests that the guest waited for and those it did not, then each count that grew.
    pub fn since(&self, before: &Self) -> Vec<Reading> {
        let growth = self.0.iter().map(|(path, count)| {
            (path, count.saturating_sub(before.0.get(path).copied().unwrap_or(0)))
        });
        let sum = |metric, kind| {
            let counts = growth.clone().filter(|(path, _)| is_file_count(path, kind));
            Reading::new(metric, counts.map(|(_, count)| count).sum::<u64>() as f64, "")
        };
        let details = growth.clone().filter(|&(_, count)| count > 0);
        [sum("round trips", "requests"), sum("posted requests", "posted")]
            .into_iter()
            .chain(details.map(|(path, count)| Reading::detail(path, count)))
            .collect()
    }
}

fn is_file_count(path: &str, kind: &str) -> bool {
    path.starts_with("files.") && path.split('.').nth(2) == Some(kind)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn round_trips_are_the_new_requests_of_both_servers() {
        let parse = |files| Counters::parse(&json!({"counters": {"files": files}})).unwrap();
        let before = parse(json!({"rootfs": {"requests": {"INIT": 1, "READ": 5}}}));
        let after = parse(json!({
            "rootfs": {"requests": {"INIT": 1, "READ": 7}, "posted": {"WRITE": 9}},
            "volumes": {"requests": {"READ": 4}},
        }));
        let readings = after.since(&before);
        let got: Vec<_> = readings.iter().map(|r| (r.metric.as_str(), r.value)).collect();
        let wanted = [
            ("round trips", 6.0),
            ("posted requests", 9.0),
            ("files.rootfs.posted.WRITE", 9.0),
            ("files.rootfs.requests.READ", 2.0),
            ("files.volumes.requests.READ", 4.0),
        ];
        assert_eq!(got, wanted);
        assert!(Counters::parse(&json!({"counters": {}})).is_err());
    }
}
