//! The life of a container's stand-in, as opposed to an exec's.

use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixListener;

use pvisor_protocol::{Channel, run_hooks};

use super::{ContainerDuties, Equipment, OomReporter, Recruit, View};
use crate::container::launch::report;
use crate::error::Context;
use crate::plan::Plan;
use crate::{Error, oci};

/// It gives up as soon as its creator does.
pub fn stand_in_main(
    plan: &Plan,
    name: &str,
    export_names: Option<Vec<Option<String>>>,
    equipment: Equipment,
    creator: &Channel,
    listener: UnixListener,
    oom: OomReporter,
) -> u8 {
    let kept: Vec<_> = [creator.as_fd().as_raw_fd(), listener.as_raw_fd()]
        .into_iter()
        .chain(oom.raw_fds())
        .collect();
    let set_up = || {
        let recruit = Recruit::new(equipment, &plan.process.args, &kept)?;
        let umask = rustix::process::umask(rustix::fs::Mode::empty());
        let view = View::build(plan, export_names)?;
        rustix::process::umask(umask);
        report(creator, Ok(()));
        let state: String = creator.recv().cannot("wait for the hooks")?;
        view.visit()?;
        let hooks = oci::runnable(&plan.config.hooks.create_container);
        run_hooks("createContainer", &hooks, &state).map_err(Error::Reported)?;
        let (placements, loans) = view.enter(name, recruit.monitor())?;
        report(creator, Ok(placements));
        creator.recv::<()>().cannot("wait for the guest")?;
        Ok((recruit, loans))
    };
    match set_up() {
        Ok((recruit, loans)) => recruit.serve(Some(ContainerDuties { listener, oom, loans })),
        Err(error) => {
            report(creator, Err::<(), _>(error));
            1
        }
    }
}
