//! `doctor`: what works on this host, and how to mend what does not.

use std::fs::File;

use serde::Serialize;

use super::engines::Engine;
use super::kernel;
use crate::settings::Settings;
use crate::{Result, cgroup, process};

/// The first Linux with `mount_setattr`, which the view needs.
const OLDEST_HOST: (u32, u32) = (5, 12);

#[derive(Debug, Serialize)]
pub struct Diagnosis {
    /// Whether containers can run.
    pub ready: bool,
    /// The engine that they would run on.
    pub engine: Option<&'static str>,
    pub checks: Vec<Check>,
}

#[derive(Debug, Serialize)]
pub struct Check {
    pub name: &'static str,
    pub verdict: Verdict,
    /// What was found, and for a problem its remedy.
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Ok,
    /// Containers run, but without something.
    Warning,
    Failed,
}

/// `otherwise` is the verdict if `found` is an error.
fn check(name: &'static str, otherwise: Verdict, found: Result<String, impl ToString>) -> Check {
    match found {
        Ok(detail) => Check { name, verdict: Verdict::Ok, detail },
        Err(problem) => Check { name, verdict: otherwise, detail: problem.to_string() },
    }
}

pub fn diagnose(profile: Option<&str>) -> Diagnosis {
    let mut checks = vec![check("host", Verdict::Failed, host_kernel())];
    let kvm = pvisor_vmm::probe_kvm().map(|()| "/dev/kvm can run guests".to_owned());
    let mut engine = None;
    match Settings::load(profile) {
        Ok(settings) => {
            let without_kvm =
                if settings.allow_emulation { Verdict::Warning } else { Verdict::Failed };
            checks.push(check("kvm", without_kvm, kvm));
            engine = check_engine(&settings, &mut checks);
            let kernel = settings
                .kernel()
                .and_then(|path| kernel::check(&path).map(|()| path.display().to_string()));
            checks.push(check("kernel", Verdict::Failed, kernel));
        }
        Err(error) => checks.extend([
            check("kvm", Verdict::Warning, kvm),
            check("settings", Verdict::Failed, Err(error)),
        ]),
    }
    let cgroups = match cgroup::describe_layout() {
        "none" => Err(
            "none is mounted under /sys/fs/cgroup, so engines show no stats; mount cgroup2 there",
        ),
        layout => Ok(layout.to_owned()),
    };
    checks.push(check("cgroups", Verdict::Warning, cgroups));
    checks.push(check("network", Verdict::Warning, tun()));
    checks.push(check("inotify", Verdict::Warning, inotify()));
    if engine == Some("kvm") {
        checks.push(check("offload", Verdict::Warning, userfaultfd()));
    }
    for engine in Engine::installed() {
        checks.push(check(engine.name(), Verdict::Warning, registration(engine)));
    }
    Diagnosis { ready: checks.iter().all(|check| check.verdict != Verdict::Failed), engine, checks }
}

fn check_engine(settings: &Settings, checks: &mut Vec<Check>) -> Option<&'static str> {
    let (engine, verdict, detail) = match settings.engine() {
        Ok(pvisor_vmm::Engine::Kvm) => (Some("kvm"), Verdict::Ok, "kvm".to_owned()),
        Ok(pvisor_vmm::Engine::Emulated { qemu }) => {
            let detail =
                format!("emulated by {}: slower, and not a hardened boundary", qemu.display());
            (Some("emulated"), Verdict::Warning, detail)
        }
        Err(crate::Error::NoKvm { .. }) => (
            None,
            Verdict::Failed,
            "none; mend KVM, or opt in with `pvisor setup --allow-emulation`".to_owned(),
        ),
        Err(error) => (None, Verdict::Failed, error.to_string()),
    };
    checks.push(Check { name: "engine", verdict, detail });
    engine
}

fn host_kernel() -> Result<String, String> {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|n| n.parse().unwrap_or(0));
    let (major, minor) = OLDEST_HOST;
    if (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)) < OLDEST_HOST {
        return Err(format!("Linux {release} is too old; upgrade to {major}.{minor} or later"));
    }
    Ok(format!("Linux {release}, {}", if process::is_real_root() { "as root" } else { "rootless" }))
}

fn tun() -> Result<String, String> {
    match File::options().read(true).write(true).open("/dev/net/tun") {
        Ok(_) => Ok("/dev/net/tun can be opened".into()),
        Err(error) => Err(format!(
            "/dev/net/tun: {}, so containers have only TCP and UDP, and sandboxes no `--allow`; load the tun module and give the device mode 0666",
            pvisor_protocol::describe(&error)
        )),
    }
}

fn userfaultfd() -> Result<String, String> {
    match pvisor_memory::Pager::check_lazy() {
        Ok(()) => Ok("userfaultfd is allowed, so pages return as they are needed".into()),
        Err(error) => Err(format!(
            "/dev/userfaultfd: {}, so any timer or packet brings all of an offloaded guest back; give the device to the group kvm with mode 0660",
            pvisor_protocol::describe(&error)
        )),
    }
}

/// Each VM takes two instances, from a number that all of the user's programs share.
fn inotify() -> Result<String, String> {
    const COMFORTABLE: u32 = 1024;
    let limit = std::fs::read_to_string("/proc/sys/fs/inotify/max_user_instances");
    let limit: u32 = limit.ok().and_then(|text| text.trim().parse().ok()).unwrap_or(0);
    let room = format!("{limit} instances, enough for {} VMs", limit / 2);
    if limit < COMFORTABLE {
        return Err(format!(
            "{room} if nothing else took any; to run many, set the sysctl fs.inotify.max_user_instances to {COMFORTABLE}"
        ));
    }
    Ok(room)
}

fn registration(engine: Engine) -> Result<String, String> {
    let runtime = std::env::current_exe().map_err(|error| error.to_string())?;
    match engine.edit(&runtime).map_err(|error| error.to_string())? {
        None => Ok(engine.exemption().unwrap_or("the runtime is registered as `pvisor`").into()),
        Some(_) => Err("the runtime is not registered; run `pvisor setup`".into()),
    }
}
