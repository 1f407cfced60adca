//! PID 1 of a pVisor guest.
//!
//! It prepares the machine and then only accepts connections from the host. Each one is served by
//! a forked process, the *keeper*, so `libcontainer` always starts from a single thread, a slow
//! request holds up nobody else, and a crash costs one session.

mod boot;
mod cgroup;
mod chores;
mod container;
mod credentials;
mod devices;
mod exec;
mod lookup;
mod machine;
mod net;
mod registry;
mod rejoin;
mod report;
mod scratch;
mod session;
mod stdio;
mod sys;
mod sysctl;
mod users;
mod vsock;
mod workload;

use anyhow::{Context, Result, ensure};
use pvisor_protocol::{CHORE_PORT, Channel, GUEST_PORT, READY_PORT};
use rustix::event::{PollFd, PollFlags, poll};

fn main() {
    std::panic::set_hook(Box::new(|panic| sys::log(panic)));
    let Err(error) = run();
    // The kernel panics when PID 1 exits, and the monitor reports its last messages.
    eprintln!("guest-init: {error:#}");
    sys::log(format_args!("{error:#}"));
    std::process::exit(1);
}

fn run() -> Result<std::convert::Infallible> {
    ensure!(std::process::id() == 1, "this program only runs as PID 1 of a pVisor guest");
    boot::prepare()?;
    let listener = vsock::listen(GUEST_PORT).context("listen for the host")?;
    let chores = vsock::listen(CHORE_PORT).context("listen for the host")?;
    vsock::connect(READY_PORT).context("tell the host that the guest is ready")?;

    sys::reap_children_automatically(true);
    loop {
        let mut fds = [&listener, &chores].map(|socket| PollFd::new(socket, PollFlags::IN));
        rustix::io::retry_on_intr(|| poll(&mut fds, None)).context("wait for the host")?;
        if fds[0].revents().is_empty() {
            // Without a fork, which every start from a template would have to wait for.
            chores::serve(&Channel::new(vsock::accept(&chores).context("accept a chore")?));
            continue;
        }
        let connection = vsock::accept(&listener).context("accept a session")?;
        match sys::fork() {
            Ok(Some(_)) => {}
            Ok(None) => {
                drop((listener, chores));
                sys::reap_children_automatically(false);
                if let Err(error) = session::serve(Channel::new(connection)) {
                    sys::log(format_args!("{error:#}"));
                }
                std::process::exit(0);
            }
            Err(error) => sys::log(format_args!("cannot start a session: {error}")),
        }
    }
}
