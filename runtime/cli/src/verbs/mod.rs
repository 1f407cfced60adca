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

mod checkpoint;
mod create;
mod delete;
mod doctor;
mod events;
mod exec;
mod features;
mod image;
mod inspect;
mod kill;
mod list;
mod offload;
mod pause;
mod ps;
mod restore;
mod resume;
mod run;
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
    Top => top, Image => image, Snapshotter => snapshotter,
}

impl Verb {
    /// `exec` passes on its process's exit code, so it keeps 255 for its own failures, as runc does.
    pub fn failure_code(&self) -> u8 {
        if matches!(self, Self::Exec(_)) { 255 } else { 1 }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    Table,
    Json,
}
