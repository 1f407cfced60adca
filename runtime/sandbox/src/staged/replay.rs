//! Running a record's commands again, on a new stage.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use pvisor_protocol::Channel;
use pvisor_workspace::record::{Record, Run, unredact};

use super::{ImageMounter, SandboxOptions, new_name};
use crate::container::launch::report;
use crate::error::Context;
use crate::{ContainerId, Error, Result, Runtime, process, sys};

pub struct Replay {
    pub differences: Vec<String>,
    /// The new stage, which is kept only if anything differs.
    pub stage: Option<ContainerId>,
    pub record: PathBuf,
}

impl Runtime {
    /// `env` goes before our own environment. The commands get no input, and their output goes to stderr.
    pub fn replay(
        &self,
        path: &Path,
        workspace: Option<PathBuf>,
        env: &[(String, String)],
        mounter: ImageMounter<'_>,
    ) -> Result<Replay> {
        let then = Record::load(path)?;
        let workspace = workspace.unwrap_or(then.workspace.clone());
        let workspace =
            workspace.canonicalize().cannot(format_args!("find the workspace {workspace:?}"))?;
        let name = new_name(Path::new("replay"))?;
        let plan =
            |run| options(&then, run, &name, &workspace, env).map_err(|it| Error::file(path, it));
        let runs = then.runs().map(plan).collect::<Result<Vec<_>>>()?;
        let replayed = runs.iter().try_fold(PathBuf::new(), |_, run| self.run_apart(run, mounter));
        let compared =
            replayed.and_then(|record| Ok((then.differences(&Record::load(&record)?), record)));
        let is_kept = compared.as_ref().is_ok_and(|(differences, _)| !differences.is_empty());
        let dropped = if is_kept { Ok(()) } else { self.drop_stage(&name) };
        let (differences, record) = compared?;
        dropped.map(|()| Replay { differences, stage: is_kept.then_some(name), record })
    }

    /// A run takes over its process. Returns the path of its record.
    fn run_apart(&self, options: &SandboxOptions, mounter: ImageMounter<'_>) -> Result<PathBuf> {
        let (ours, theirs) = Channel::pair().cannot("create a socket pair")?;
        let child = sys::fork(|| {
            let _ = rustix::process::set_parent_process_death_signal(Some(
                rustix::process::Signal::KILL,
            ));
            let quiet = process::open_null().and_then(|null| {
                rustix::stdio::dup2_stdin(null)?;
                Ok(rustix::stdio::dup2_stdout(std::io::stderr())?)
            });
            let run =
                quiet.cannot("redirect the command").and_then(|()| self.sandbox(options, mounter));
            let unstarted = || Error::Reported("the command could not be started".into());
            report(&theirs, run.and_then(|run| run.record.ok_or_else(unstarted)));
            0
        });
        let child = child.cannot("fork")?;
        drop(theirs);
        let answer = ours.recv::<Result<PathBuf, String>>();
        process::reap(child);
        answer.cannot("finish a run")?.map_err(Error::Reported)
    }
}

pub(super) fn options(
    record: &Record,
    run: &Run,
    name: &ContainerId,
    workspace: &Path,
    given: &[(String, String)],
) -> Result<SandboxOptions, String> {
    fn parse<T: FromStr<Err: std::fmt::Display>>(texts: &[String]) -> Result<Vec<T>, String> {
        texts
            .iter()
            .map(|text| text.parse().map_err(|error| format!("{text:?}: {error}")))
            .collect()
    }
    let variable = |name: &String| {
        let given = given.iter().rfind(|(other, _)| other == name).map(|(_, value)| value.clone());
        let value = given.or_else(|| std::env::var(name).ok());
        let missing = || {
            format!(
                "its command needs {name:?}, whose value no record holds; set it, or give --env"
            )
        };
        Ok((name.clone(), value.ok_or_else(missing)?))
    };
    let env = run.env.iter().map(variable).collect::<Result<Vec<_>, String>>()?;
    let later: Vec<_> = run.later.iter().map(|it| it.rule.clone()).collect();
    Ok(SandboxOptions {
        name: Some(name.clone()),
        image: run.image.clone(),
        workspace: Some(workspace.into()),
        allow: parse(&run.allow)?,
        later: run.later.iter().map(|it| it.allows).zip(parse(&later)?).collect(),
        isolation: run.isolation,
        mounts: parse(&run.mounts)?,
        publish: parse(&run.publish)?,
        command: run.command.iter().map(|word| unredact(word, &env)).collect(),
        directory: run.directory.strip_prefix(&record.workspace).ok().map(|it| workspace.join(it)),
        env,
    })
}
