//! Small HTTP requests from inside to a server one veth away, with and without an egress policy.

use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::AsFd;
use std::path::Path;
use std::process::Command;
use std::thread;

use anyhow::{Context, Result};
use serde_json::json;

use super::network::{PORT, kept_alive, reconnecting, serve_connection};
use crate::harness::{Benchmark, Bound, Peer, Reading, SUBJECT, Target, Versus};
use crate::host::Host;
use crate::network::{Namespace, SERVER};
use crate::oci::Container;
use crate::process::output_of;
use crate::workload::{self, Workload};

const METRICS: [&str; 2] = ["a request, one connection", "a request, new connections"];

const fn nearly_as_fast(metric: &'static str) -> Target {
    Target { metric, versus: Versus::Peer("no-policy"), bound: Bound::AtMost(1.5) }
}

pub const BENCHMARK: Benchmark = Benchmark {
    name: "egress",
    about: "small HTTP requests under an egress policy",
    rounds: 9,
    targets: &[nearly_as_fast(METRICS[0]), nearly_as_fast(METRICS[1])],
    peers,
};

pub const CLIENT: Workload = Workload { name: "egress", run: ask };

fn ask() -> Result<()> {
    println!("{} {}", 1e6 / kept_alive()?.value, 1e6 / reconnecting()?.value);
    Ok(())
}

fn peers<'a>(host: &'a Host) -> Vec<Peer<'a>> {
    let peer = |name, client: fn(&Host, &Namespace) -> Result<String>| {
        Peer::new(name, move || measure(host, client))
    };
    vec![
        peer(SUBJECT, |host, from| in_container(host, from, true)),
        peer("no-policy", |host, from| in_container(host, from, false)),
        peer("sandbox-vm", |host, from| in_sandbox(host, from, "vm")),
        peer("sandbox-process", |host, from| in_sandbox(host, from, "process")),
        peer("native", |_, from| {
            from.enter(|| {
                output_of(as_workload(&mut Command::new("bash"), &std::env::current_exe()?))
            })
        }),
    ]
}

fn measure(host: &Host, client: fn(&Host, &Namespace) -> Result<String>) -> Result<Vec<Reading>> {
    let (near, far) = Namespace::veth_pair(host)?;
    let listener = far.enter(|| Ok(TcpListener::bind((Ipv4Addr::UNSPECIFIED, PORT))?))?;
    let said = thread::scope(|scope| {
        scope.spawn(|| {
            while let Ok((socket, _)) = listener.accept() {
                // A relay may take a moment to pass a close on, and no later request waits for that.
                thread::spawn(move || serve_connection(&socket));
            }
        });
        let said = client(host, &near);
        rustix::net::shutdown(listener.as_fd(), rustix::net::Shutdown::Both)
            .map_err(Into::into)
            .and(said)
    })?;
    let mut figures = said.split_whitespace();
    let reading = |metric| {
        Ok(Reading::new(metric, figures.next().context("a figure is missing")?.parse()?, "µs"))
    };
    METRICS.into_iter().map(reading).collect()
}

fn rule() -> String {
    format!("{SERVER}:{PORT}")
}

fn in_container(host: &Host, from: &Namespace, has_policy: bool) -> Result<String> {
    let container =
        Container::new(host, &host.pvisor, &[workload::PATH, CLIENT.name], Some(&from.path()))?;
    if has_policy {
        container.configure(|config| config["annotations"] = json!({"pvisor.allow": rule()}))?;
    }
    output_of(&mut container.command(&[], &["run"]))
}

fn as_workload<'a>(bash: &'a mut Command, program: &Path) -> &'a mut Command {
    bash.args(["-c", &format!("exec -a {} \"$0\" {}", workload::PATH, CLIENT.name)]).arg(program)
}

fn in_sandbox(host: &Host, from: &Namespace, isolation: &str) -> Result<String> {
    let (dir, mut pvisor) = (host.scratch_directory()?, host.pvisor.command());
    let mount = format!("{}{}:/workload:ro", host.rootfs.display(), workload::PATH);
    pvisor.current_dir(&dir).env("PATH", "/usr/bin");
    pvisor.args([
        "sandbox",
        "--isolation",
        isolation,
        "--allow",
        &rule(),
        "--mount",
        &mount,
        "bash",
    ]);
    from.enter(|| output_of(as_workload(&mut pvisor, Path::new("/workload"))))
}
