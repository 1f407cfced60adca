//! `pvisor sandbox`: a command on a staged copy of a directory. `docs/sandbox.md` is the manual.
//!
//! The calling process builds the sandbox's files and network, and then serves that network until
//! the command ends. Both kinds of isolation get the same tree and the same gateway.

mod confine;
mod foreground;
mod fork;
mod image;
mod network;
mod options;
mod process;
mod replay;
mod run;
mod tools;
mod tree;
mod user;
mod vm;

use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};

use pvisor_workspace::record::Record;
use pvisor_workspace::{Access, Changes, Stage, Stages, Summary};

use self::fork::Inherited;
pub use self::fork::{OwnTree, Recipe};
pub use self::image::{ImageMounter, MountedImage};
pub use self::options::{ExtraMount, Publication, SandboxOptions};
pub use self::replay::Replay;
use self::run::Session;
use self::tree::Tree;
use self::user::User;
use crate::error::Context;
use crate::id::random_name;
use crate::settings::Settings;
use crate::{ContainerId, Error, Result, Rule, Runtime, log};

/// A shell's statuses.
const CANNOT_EXECUTE: u8 = 126;
const NOT_FOUND: u8 = 127;
/// It is part of other files' names.
const LONGEST_NAME: usize = 128;

/// What either kind of isolation is to run.
struct Job<'a> {
    tree: &'a Tree,
    user: &'a User,
    command: &'a [String],
    env: &'a [(String, String)],
    directory: &'a Path,
    network: BorrowedFd<'a>,
    has_terminal: bool,
}

pub struct SandboxRun {
    pub status: u8,
    pub stage: ContainerId,
    /// All that the stage holds now.
    pub changes: Changes,
    /// Absent if the command never started.
    pub record: Option<PathBuf>,
}

impl Runtime {
    /// It changes this process's namespaces and signals, and leaves threads. So call it once, and then exit.
    pub fn sandbox(
        &self,
        options: &SandboxOptions,
        mounter: ImageMounter<'_>,
    ) -> Result<SandboxRun> {
        let (settings, user) = (Settings::load(self.profile.as_deref())?, User::current());
        let mut options = options.clone();
        options.allow.splice(..0, settings.allow.into_iter().flatten());
        if options.command.is_empty() {
            let own = std::env::var("SHELL").ok().filter(|_| options.image.is_none());
            options.command.push(own.unwrap_or("sh".into()));
        }
        user::take_charge()?;
        let stages = Stages::new(settings.stage_dir.clone());
        let (name, stage) = open_stage(&stages, &settings.stage_dir, &user, &options)?;
        vm::remove_stale(self, &name, &stage.scratch())?;
        self.conduct((name, stage, &settings.stage_dir), &user, &options, None, mounter)
    }

    /// One run, and what it leaves of the stage.
    fn conduct(
        &self,
        (name, mut stage, stage_dir): (ContainerId, Stage, &Path),
        user: &User,
        options: &SandboxOptions,
        inherited: Option<Inherited<'_>>,
        mounter: ImageMounter<'_>,
    ) -> Result<SandboxRun> {
        let record_path = Stages::new(stage_dir.into()).new_record_path(stage.name())?;
        let (last_record, is_child) =
            (stage.last_record().map(Path::to_owned), inherited.is_some());
        let is_new = last_record.is_none();
        let (record, since) = match &inherited {
            Some(Inherited { record, .. }) => {
                let record = Record { stage: stage.name().into(), ..Record::clone(record) };
                (record, stage.go_on(record_path.clone())?)
            }
            None => (run::new_record(&stage, options), stage.begin(record_path.clone())?),
        };
        log::phase("stage-opened");
        let mut session = Session {
            runtime: self,
            stage: &stage,
            stage_dir,
            user,
            options,
            inherited,
            record,
            record_path,
            since,
            has_started: false,
        };
        let status = session.run(mounter);
        let Session { mut record, record_path, has_started, .. } = session;

        if !has_started {
            let _ = std::fs::remove_file(&record_path);
            stage.set_last_record(last_record);
        }
        // The command's status matters more, and the next command to open the stage makes up for this.
        let ended = stage.end().inspect_err(|error| log::warn(error));
        let changes = stage.changes(&[])?;
        record.note(&changes);
        if has_started && let Err(error) = record.save(&record_path) {
            log::warn(error);
        }
        let is_empty = ended.is_ok() && changes.is_empty() && stage.too_deep().next().is_none();
        let is_wanted = has_started && options.name.is_some();
        if (is_new && is_empty && !is_wanted) || (is_child && !has_started) {
            stage.remove()?;
        }
        log::phase("settled");
        Ok(SandboxRun {
            status: status?,
            stage: name,
            changes,
            record: has_started.then_some(record_path),
        })
    }

    fn stages(&self) -> Result<Stages> {
        Ok(Stages::new(Settings::load(self.profile.as_deref())?.stage_dir))
    }

    pub fn list_stages(&self) -> Result<Vec<Summary>> {
        Ok(self.stages()?.list()?)
    }

    /// For reading, the start of its name will do.
    pub fn stage(&self, name: &ContainerId, access: Access) -> Result<Stage> {
        let stages = self.stages()?;
        let name =
            if access == Access::Read { stages.find(name.as_str())? } else { name.to_string() };
        // A user namespace opens what the sandbox has closed to its own user, but has none of that user's other groups.
        let stage = match stages.open(&name, access) {
            Ok(stage) if !stage.has_closed_files() => stage,
            first => {
                drop((first, user::take_charge()));
                stages.open(&name, access)?
            }
        };
        for dir in stage.too_deep().take(3) {
            log::warn(format_args!(
                "what is in {:.80}... is left out: a path has at most 4095 bytes",
                dir.to_string()
            ));
        }
        Ok(stage)
    }

    pub fn drop_stage(&self, name: &ContainerId) -> Result<()> {
        let stages = self.stages()?;
        let end_vm = || {
            if let Err(error) = vm::remove_stale(self, name, &stages.scratch_of(name.as_str())) {
                log::warn(error);
            }
        };
        Ok(stages.remove(name.as_str(), end_vm)?)
    }

    /// Adds a rule to the egress policy of a running sandbox or container.
    pub fn change_egress(&self, prefix: &ContainerId, allows: bool, rule: &Rule) -> Result<()> {
        let stages = self.stages()?;
        let container = self.find(prefix).map(|it| (it.record.id == *prefix, it));
        match (stages.find(prefix.as_str()), container) {
            (Ok(name), Ok((true, mut container))) if name != prefix.as_str() => {
                container.change_egress(allows, rule)
            }
            (Ok(name), _) => network::change(&name, &stages.scratch_of(&name), allows, rule),
            (Err(pvisor_workspace::Error::Unknown { .. }), Err(Error::NotFound { .. })) => {
                Err(Error::Reported(format!(
                    "there is no sandbox or container {prefix}; `pvisor review` and `pvisor top` list those that exist"
                )))
            }
            (Err(pvisor_workspace::Error::Unknown { .. }), container) => {
                container?.1.change_egress(allows, rule)
            }
            (Err(error), _) => Err(error.into()),
        }
    }
}

fn new_name(workspace: &Path) -> Result<ContainerId> {
    let last = workspace.file_name().unwrap_or_default().to_string_lossy();
    let start: String = last.chars().filter(char::is_ascii_alphanumeric).take(20).collect();
    format!("{}-{:.6}", if start.is_empty() { "stage" } else { &start }, random_name()?).parse()
}

fn check_name(field: &str, name: &ContainerId) -> Result<()> {
    if name.as_str().len() > LONGEST_NAME || name.as_str().starts_with('-') {
        let problem = format!("use at most {LONGEST_NAME} characters, and no - at the start");
        return Err(Error::invalid(field, problem));
    }
    Ok(())
}

fn open_stage(
    stages: &Stages,
    stage_dir: &Path,
    user: &User,
    options: &SandboxOptions,
) -> Result<(ContainerId, Stage)> {
    let given = options.workspace.as_deref().unwrap_or(Path::new("."));
    let workspace = given.canonicalize().cannot(format_args!("find the workspace {given:?}"))?;
    let name = options.name.clone().map_or_else(|| new_name(&workspace), Ok)?;
    check_name("--name", &name)?;
    let check = || {
        let holds = |dir: &Path| dir.canonicalize().is_ok_and(|dir| dir.starts_with(&workspace));
        let problem = if !workspace.is_dir() || workspace.to_str().is_none() {
            "it must be a directory whose path is UTF-8"
        } else if holds(&user.home) || holds(Path::new("/usr")) {
            "it holds your home or the system, with their keys; go to a project, or give --workspace"
        } else if holds(stage_dir) {
            "it holds the stages themselves; set `stage_dir` to a place outside it"
        } else {
            return Ok(workspace.clone());
        };
        Err(pvisor_workspace::Error::File { path: workspace.clone(), problem: problem.into() })
    };
    let stage = stages.open_or_make(name.as_str(), check)?;
    let is_there = match options.workspace {
        Some(_) => workspace == stage.workspace(),
        None => workspace.starts_with(stage.workspace()),
    };
    if !is_there {
        let own = stage.workspace();
        return Err(Error::invalid(
            "--name",
            format!(
                "the stage {name} is of {own:?}, not of {workspace:?}; run it there, or choose another name"
            ),
        ));
    }
    Ok((name, stage))
}
