//! One file for each verb: its flags, and the call that it makes.

use pvisor_sandbox::{Result, Runtime};

/// Declares each verb's module, whose `Args` has a `run` that returns the exit code.
macro_rules! verbs {
    ($($variant:ident => $module:ident),* $(,)?) => {
        #[derive(clap::Subcommand)]
        pub enum Verb {
            $($variant($module::Args)),*
        }

        impl Verb {
            pub fn name(&self) -> &'static str {
                match self {
                    $(Self::$variant(_) => concat!("pvisor ", stringify!($module))),*
                }
            }

            pub fn run(self, runtime: &Runtime) -> Result<u8> {
                match self {
                    $(Self::$variant(args) => args.run(runtime)),*
                }
            }
        }
    };
}

mod allow;
mod apply;
mod checkpoint;
mod create;
mod delete;
mod deny;
mod doctor;
mod drop;
mod events;
mod exec;
mod features;
mod fork;
mod image;
mod inspect;
mod kill;
mod list;
mod manuals;
mod offload;
mod pause;
mod ps;
mod replay;
mod restore;
mod resume;
mod review;
mod rollback;
mod run;
mod sandbox;
mod setup;
mod snapshotter;
mod spec;
mod start;
mod state;
mod top;
mod update;
mod wake;

verbs! {
    Create => create, Start => start, Run => run, Exec => exec, State => state, Kill => kill,
    Delete => delete, List => list, Ps => ps, Pause => pause, Resume => resume, Update => update,
    Events => events, Spec => spec, Features => features, Checkpoint => checkpoint,
    Restore => restore,
    Setup => setup, Doctor => doctor, Inspect => inspect, Offload => offload, Wake => wake,
    Top => top, Fork => fork, Rollback => rollback, Image => image, Snapshotter => snapshotter,
    Sandbox => sandbox, Review => review, Apply => apply, Drop => drop, Allow => allow, Deny => deny,
    Replay => replay, Manuals => manuals,
}

impl Verb {
    /// Those that pass on an exit code keep another for their own failures: `exec` as runc does, and
    /// `sandbox` as `docker run` does.
    pub fn failure_code(&self) -> u8 {
        match self {
            Self::Exec(_) => 255,
            Self::Sandbox(_) | Self::Replay(_) => 125,
            _ => 1,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    Table,
    Json,
}
