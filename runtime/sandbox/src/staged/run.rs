//! One run on a stage, from its first mount to its exit status.

use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use pvisor_workspace::Stage;
use pvisor_workspace::record::{self, Confinement, Isolation, LaterRule, Record, Resources, Run};
use rustix::time::{ClockId, clock_gettime};

use super::foreground::{self, Foreground};
use super::image::Keeper;
use super::network::Network;
use super::process::Prepared;
use super::tree::{Base, Tree};
use super::user::User;
use super::vm::Vm;
use super::{
    CANNOT_EXECUTE, ImageMounter, Inherited, Job, NOT_FOUND, Recipe, SandboxOptions, tools,
};
use crate::container::Start;
use crate::error::Context;
use crate::process::ProcessId;
use crate::{Error, Result, Runtime, log, sys};

pub struct Session<'a> {
    pub runtime: &'a Runtime,
    pub stage: &'a Stage,
    pub stage_dir: &'a Path,
    pub user: &'a User,
    pub options: &'a SandboxOptions,
    pub inherited: Option<Inherited<'a>>,
    pub record: Record,
    pub record_path: PathBuf,
    /// As `Stage::begin` has returned it.
    pub since: i64,
    /// Whether the command was let go.
    pub has_started: bool,
}

fn now() -> String {
    humantime::format_rfc3339_millis(SystemTime::now()).to_string()
}

/// The record of a run that has yet to start. It goes on from that of the stage's last run.
pub fn new_record(stage: &Stage, options: &SandboxOptions) -> Record {
    fn texts(items: &[impl ToString]) -> Vec<String> {
        items.iter().map(ToString::to_string).collect()
    }
    let last = stage.last_record().and_then(|path| Record::load(path).ok());
    let is_inside = |dir: &&PathBuf| dir.starts_with(stage.workspace()) && dir.to_str().is_some();
    let directory = options.directory.as_ref().filter(is_inside);
    let run = Run {
        command: options.command.iter().map(|word| record::redact(word, &options.env)).collect(),
        directory: directory.map_or(stage.workspace(), PathBuf::as_path).into(),
        image: options.image.clone(),
        image_digest: None,
        isolation: options.isolation,
        env: options.env.iter().map(|(name, _)| name.clone()).collect(),
        mounts: texts(&options.mounts),
        publish: texts(&options.publish),
        allow: texts(&options.allow),
        later: Vec::from_iter(
            options
                .later
                .iter()
                .map(|(allows, rule)| LaterRule { allows: *allows, rule: rule.to_string() }),
        ),
        exit_status: None,
    };
    Record {
        format: record::FORMAT,
        stage: stage.name().into(),
        workspace: stage.workspace().into(),
        run,
        confinement: Confinement::default(),
        started: now(),
        ended: None,
        resources: None,
        changes: Default::default(),
        connections: Vec::new(),
        earlier: last.iter().flat_map(Record::runs).cloned().collect(),
    }
}

impl Session<'_> {
    /// Returns the exit status. No process or mount of the sandbox is left either way.
    pub fn run(&mut self, mounter: ImageMounter<'_>) -> Result<u8> {
        let Self { stage, user, options, .. } = *self;
        let (began, scratch) = (Instant::now(), stage.scratch());
        let base = Base::new(stage)?;
        let image = options.image.as_ref().map(|name| Keeper::mount(&base, name, mounter));
        let (_keeper, image) = image.transpose()?.unzip();
        let tree =
            Tree::build(&base, stage, user, options, self.inherited.as_ref().map(|it| it.recipe))?;
        user.furnish(&stage.home());
        log::phase("staged");
        let mut network = Network::new(stage.name(), &scratch, options)?;
        log::phase("network-made");

        let env = self.environment(image.as_ref().map(|image| &image.env[..]));
        let digest = image.map(|image| image.digest);
        if std::mem::replace(&mut self.record.run.image_digest, digest.clone()) != digest
            && self.inherited.is_some()
        {
            let problem = "its tag names another image by now; start the parent with a digest";
            return Err(Error::invalid("--image", problem));
        }
        let directory = self.record.run.directory.clone();
        let inherited = self.inherited.as_ref().map(|it| it.has_terminal);
        let has_terminal = inherited.map_or_else(foreground::claim_terminal, Ok)?;
        let job = Job {
            tree: &tree,
            user,
            command: &options.command,
            env: &env,
            directory: &directory,
            network: network.namespace(),
            has_terminal,
        };
        let (lifeline, theirs) = UnixStream::pair().cannot("create a socket pair")?;
        let status = match options.isolation {
            Isolation::Process => {
                let mut prepared = Prepared::new(&job, theirs.into())?;
                self.record.confinement = prepared.confinement.clone();
                let foreground = Foreground::new(lifeline, has_terminal, prepared.terminal.take())?;
                self.attend(foreground, &mut network, prepared.init, || prepared.start())
            }
            Isolation::Vm => {
                let id = stage.name().parse()?;
                let places = (Path::new(&scratch), base.path());
                let recipe = Recipe {
                    stage_dir: self.stage_dir.into(),
                    record: self.record_path.clone(),
                    user: user.clone(),
                    tools: tree.tools.clone(),
                    mount_points: tree.mount_points.clone(),
                    trees: tree.own_trees(stage, user),
                };
                let heritage = self.inherited.as_mut().and_then(|it| it.heritage.take());
                let start = heritage.map_or(Start::Fresh, |it| Start::Fork(it.into()));
                let mut vm = match Vm::new(
                    self.runtime,
                    &id,
                    places,
                    &job,
                    (theirs.into(), recipe, start),
                ) {
                    Err(Error::Guest { reason, .. }) if reason.starts_with("exec: ") => {
                        return Ok(self.cannot_run(&reason));
                    }
                    made => made?,
                };
                self.record.confinement = vm.confinement();
                let stand_in = vm.container.record.stand_in.expect("it has been created");
                // A child runs in the background, and leaves the modes of a terminal alone.
                let is_ours = has_terminal && self.inherited.is_none();
                let status = Foreground::new(lifeline, is_ours, None).and_then(|foreground| {
                    self.attend(foreground, &mut network, stand_in, || vm.container.start())
                });
                let removed = vm.remove();
                status.and_then(|status| removed.map(|()| status))
            }
        };
        log::phase("exited");
        network.finish(&mut self.record);
        self.record.run.exit_status = status.as_ref().ok().copied();
        (self.record.ended, self.record.resources) = (Some(now()), Some(resources(began)));
        status
    }

    /// Later ones replace earlier ones.
    fn environment(&self, of_image: Option<&[String]>) -> Vec<(String, String)> {
        if let Some(inherited) = &self.inherited {
            return inherited.env.into();
        }
        let pair =
            |line: &String| line.split_once('=').map(|(name, value)| (name.into(), value.into()));
        let mut env = vec![("PATH".to_owned(), tools::USUAL_PATH.to_owned())];
        env.extend(
            of_image.map_or_else(tools::variables, |env| env.iter().filter_map(pair).collect()),
        );
        env.extend(self.user.variables().into_iter().chain(self.options.env.iter().cloned()));
        let unique: std::collections::BTreeMap<_, _> = env.into_iter().collect();
        unique.into_iter().collect()
    }

    /// The guest has looked the command up in vain. The status is a shell's.
    fn cannot_run(&self, reason: &str) -> u8 {
        let (program, cause) =
            (&self.options.command[0], reason.rsplit(": ").next().unwrap_or(reason));
        log::error(format_args!(
            "cannot run {program:?} in the sandbox: {}",
            crate::printable(cause)
        ));
        if cause.contains("not found") || cause.contains("no such") {
            NOT_FOUND
        } else {
            CANNOT_EXECUTE
        }
    }

    fn attend(
        &mut self,
        mut foreground: Foreground,
        network: &mut Network,
        child: ProcessId,
        start: impl FnOnce() -> Result<()>,
    ) -> Result<u8> {
        log::phase("prepared");
        let ready = network.start().cannot("start the sandbox's network");
        let ready = ready.and_then(|()| Ok(self.record.save(&self.record_path)?));
        await_file_clock(self.since);
        let started = ready.and_then(|()| match &self.inherited {
            Some(inherited) => inherited.gate.pass(start),
            None => start(),
        });
        if let Err(error) = started {
            child.kill();
            return Err(error);
        }
        self.has_started = true;
        log::phase("running");
        foreground.attend(child)
    }
}

/// Files get their times from a clock that lags by up to a tick. Once that has passed `since`, whatever
/// the host changes is newer than the run, and all else the command sees.
fn await_file_clock(since: i64) {
    let lags = || {
        let time = clock_gettime(ClockId::RealtimeCoarse);
        time.tv_sec * 1_000_000_000 + time.tv_nsec <= since
    };
    // The limit is for a clock that has been set back.
    for _ in (0..100).take_while(|_| lags()) {
        std::thread::sleep(Duration::from_micros(200));
    }
}

fn resources(began: Instant) -> Resources {
    let usage = sys::children_usage();
    let seconds = |time: libc::timeval| time.tv_sec as f64 + time.tv_usec as f64 / 1e6;
    Resources {
        elapsed_seconds: began.elapsed().as_secs_f64(),
        user_seconds: seconds(usage.ru_utime),
        system_seconds: seconds(usage.ru_stime),
        peak_memory: usage.ru_maxrss as u64 * 1024,
    }
}
