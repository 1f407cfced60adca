//! Whether a VM has an egress policy, and with which rules and resolvers.

use std::path::Path;
use std::sync::Arc;

use pvisor_net::egress::{Guard, Resolver, Rule};

use super::Plan;
use crate::monitor::Monitor;
use crate::settings::Settings;
use crate::state::Record;
use crate::{Error, Result, oci};

const ANNOTATION: &str = "pvisor.allow";
const FILES: [&str; 2] = ["/etc/resolv.conf", "/etc/hosts"];

/// `tell` gets a line for each destination that is refused.
pub fn guard(rules: &[Rule], id: &str, tell: fn(&str)) -> Result<Arc<Guard>, String> {
    let id = id.to_owned();
    let advise = move |to: &str| {
        let quote = if to.starts_with('[') { "'" } else { "" };
        tell(&format!("refused {to}; to allow it: pvisor allow {id} {quote}{to}{quote}"));
    };
    Guard::new(rules, advise)
}

pub fn parse_rules<'a>(field: &str, texts: impl Iterator<Item = &'a str>) -> Result<Vec<Rule>> {
    texts
        .map(|text| text.parse().map_err(|error| Error::invalid(field, format!("{error}"))))
        .collect()
}

/// The host's own.
pub fn host_resolver() -> Resolver {
    let [resolv_conf, hosts] = FILES.map(|file| oci::read_text(file.as_ref()).unwrap_or_default());
    Resolver::parse(&resolv_conf, &hosts)
}

/// A sandbox has its policy outside the VM's processes.
pub fn plan(plan: &mut Plan, settings: &Settings) -> Result<Option<Vec<Rule>>> {
    let field = format!("annotation {ANNOTATION:?}");
    let rules = match (plan.config.annotations.get(ANNOTATION), &settings.allow) {
        _ if plan.is_staged => return Ok(None),
        (None, None) => return Ok(None),
        (None, Some(rules)) => rules.clone(),
        (Some(list), None) => {
            parse_rules(&field, list.split([',', ' ', '\n']).filter(|text| !text.is_empty()))?
        }
        (Some(_), Some(_)) => {
            let problem =
                "the setting `allow` applies, and no annotation may replace it; remove one";
            return Err(Error::invalid(field, problem));
        }
    };
    // These say where names lead. An engine may keep them for the next start, so the guest must not write them.
    for mount in plan
        .mounts
        .iter_mut()
        .filter(|it| FILES.iter().any(|file| it.destination == Path::new(file)))
    {
        mount.options.retain(|option| option != "rw");
        mount.options.push("ro".into());
    }
    Ok(Some(rules))
}

/// The rules that a container's policy began with, if it has one.
pub fn of_record(record: &Record) -> Result<Option<Vec<Rule>>> {
    record.allow.as_ref().map(|it| parse_rules("allow", it.iter().map(String::as_str))).transpose()
}

/// Gives a new VM's policy its later rules, and the container's `resolv.conf` and `hosts`. Docker
/// writes those from a hook, so call it after the hooks.
pub fn equip(record: &Record, config: &oci::Config, monitor: &Monitor) -> Result<()> {
    if record.allow.is_none() || !record.holds_vm {
        return Ok(());
    }
    let read = |file: &str| {
        let is_there = |it: &&oci::Mount| Path::new("/").join(&it.destination) == Path::new(file);
        let source = record.bundle.join(&config.mounts.iter().rfind(is_there)?.source);
        source.is_file().then(|| oci::read_text(&source).ok())?
    };
    monitor.use_resolver(FILES.map(|file| read(file).unwrap_or_default()))?;
    record.later.iter().try_for_each(|it| monitor.change_egress(it.allows, it.rule.clone()))
}

/// The rules for the container's record. One that joins a VM gets that VM's, and cannot ask for others.
pub fn written(plan: &Plan, rules: Option<&[Rule]>) -> Result<Option<Vec<String>>> {
    let own = rules.map(|rules| rules.iter().map(Rule::to_string).collect());
    match &plan.namespaces.companion {
        Some(companion) if own.is_some() && own != companion.allow => Err(Error::unsupported(
            "an egress policy for one container of a pod",
            "a policy holds for a whole VM, and this one has another or none",
            "give it to the pod, or use a profile that sets `allow`",
        )),
        Some(companion) => Ok(companion.allow.clone()),
        None => Ok(own),
    }
}
