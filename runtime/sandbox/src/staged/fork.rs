//! Forking a sandbox. Each child is a run on a copy of the stage, kept by a process of its own.

use std::path::PathBuf;

use pvisor_workspace::record::Record;
use pvisor_workspace::{Stage, Stages};
use serde::{Deserialize, Serialize};

use super::tools::Tool;
use super::user::User;
use super::{ImageMounter, check_name, network, replay};
use crate::container::Heritage;
use crate::fork::{Brood, Gate, Held};
use crate::{Container, Error, Result, Runtime};

/// What it takes to build a sandbox's files again, which its container's record keeps.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Recipe {
    pub(super) stage_dir: PathBuf,
    pub(super) record: PathBuf,
    pub(super) user: User,
    pub(super) tools: Vec<Tool>,
    pub(super) mount_points: Vec<PathBuf>,
    pub trees: Vec<OwnTree>,
}

/// One that only the sandbox writes to.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OwnTree {
    /// In the sandbox.
    pub path: PathBuf,
    /// On the host: all of it, or the upper directory of an overlay.
    pub dir: PathBuf,
    pub is_upper: bool,
}

/// What a run that goes on from another's has in place of the caller's circumstances.
pub struct Inherited<'a> {
    pub recipe: &'a Recipe,
    pub record: &'a Record,
    pub env: &'a [(String, String)],
    pub has_terminal: bool,
    pub gate: &'a Gate,
    /// Until the VM has been made from it.
    pub heritage: Option<Heritage>,
}

impl Runtime {
    pub(crate) fn fork_sandbox(
        &self,
        parent: &Container,
        held: Held<'_>,
        brood: Brood<'_>,
        mounter: ImageMounter<'_>,
    ) -> Result<()> {
        let recipe = parent.record.recipe.as_ref().expect("it is a sandbox");
        if brood.options.console_socket.is_some() {
            let problem = "a sandbox's terminal goes through its streams; use --stdio";
            return Err(Error::invalid("--console-socket", problem));
        }
        brood.ids.iter().try_for_each(|id| check_name("NEW_ID", id))?;
        let (stages, record) =
            (Stages::new(recipe.stage_dir.clone()), Record::load(&recipe.record)?);
        let process = parent.first_process()?;
        let pair = |line: &String| line.split_once('=').map(|(name, it)| (name.into(), it.into()));
        let env: Vec<(String, String)> = process.env.iter().filter_map(pair).collect();
        let mut run = record.run.clone();
        run.publish.clear();
        run.later.extend(network::later_rules(&stages.scratch_of(&record.stage))?);
        let record = Record { run, ..record };
        let options = replay::options(&record, &record.run, &brood.ids[0], &record.workspace, &env);
        let options = options.map_err(|problem| Error::file(&recipe.record, problem))?;

        let inside = &["tmp", "root"][..1 + usize::from(record.run.image.is_some())];
        let (first, mut made) = (brood.ids[0].as_str(), Vec::<Stage>::new());
        let copied = parent.set_aside(held, || {
            Ok(stages.fork(&record.stage, first, inside).map(|it| made.push(it))?)
        });
        let copied = copied.and_then(|heritage| {
            // The parent need not wait for these.
            for id in &brood.ids[1..] {
                made.push(stages.fork(first, id.as_str(), inside)?);
            }
            Ok(heritage)
        });
        let ours = &brood.ids[..made.len()];
        let raised = copied.and_then(|heritage| {
            brood.raise((heritage, std::mem::take(&mut made)), |(heritage, made), place, gate| {
                let stage = made.into_iter().nth(place).expect("each child has one");
                let (record, env, heritage) = (&record, &env[..], Some(heritage));
                let has_terminal = process.terminal;
                let inherited = Inherited { recipe, record, env, has_terminal, gate, heritage };
                let place = (brood.ids[place].clone(), stage, recipe.stage_dir.as_path());
                self.conduct(place, &recipe.user, &options, Some(inherited), mounter).map(drop)
            })
        });
        drop(made);
        raised.inspect_err(|_| ours.iter().for_each(|id| _ = stages.remove(id.as_str(), || ())))
    }
}
