//! The children of one fork, which all start or none of which stays.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::Path;

use pvisor_protocol::Channel;
use rustix::process::Pid;

use super::ForkOptions;
use crate::container::launch::report;
use crate::error::Context;
use crate::{ContainerId, Error, Result, Runtime, process, sys};

pub struct Brood<'a> {
    runtime: &'a Runtime,
    pub ids: &'a [ContainerId],
    pub options: &'a ForkOptions,
}

/// How the process that makes a child keeps step with the others.
pub struct Gate(Channel);

impl Gate {
    /// Says that the child has been made, and has `start` start it once all have. After an error the
    /// caller must remove the child.
    pub fn pass(&self, start: impl FnOnce() -> Result<()>) -> Result<()> {
        let agree = || {
            report(&self.0, Ok(()));
            self.0.recv().map_err(|_| Error::Reported("the fork was given up".into()))
        };
        agree().and_then(|()| start()).and_then(|()| agree())
    }
}

impl<'a> Brood<'a> {
    pub fn new(
        runtime: &'a Runtime,
        ids: &'a [ContainerId],
        options: &'a ForkOptions,
    ) -> Result<Self> {
        if let Some(dir) = &options.stdio {
            std::fs::create_dir_all(dir).cannot(format_args!("create {dir:?}, for --stdio"))?;
        }
        Ok(Self { runtime, ids, options })
    }

    /// Runs `make` in a process for each child, with that child's streams and its place in `ids`.
    /// Each gets `shared` for itself, and ours is dropped only at the end.
    pub fn raise<T>(&self, shared: T, make: impl Fn(T, usize, &Gate) -> Result<()>) -> Result<()> {
        sys::expect_children();
        let (mut shared, mut makers) = (Some(shared), Vec::<(Pid, Channel)>::new());
        let mut raise = || {
            for (place, id) in self.ids.iter().enumerate() {
                let (ours, theirs) = Channel::pair().cannot("create a socket pair")?;
                let mut ours = Some(ours);
                let maker = sys::fork(|| {
                    // If we die, no copy of our ends may keep it waiting. And it must live to clear up.
                    drop((ours.take(), std::mem::take(&mut makers), rustix::process::setsid()));
                    let (gate, shared) = (Gate(theirs), shared.take().expect("it is ours now"));
                    let made = self.take_streams(id).and_then(|()| make(shared, place, &gate));
                    u8::from(made.map_err(|error| report(&gate.0, Err::<(), _>(error))).is_err())
                });
                makers.extend(Some(maker.cannot("fork")?).zip(ours));
            }
            for _step in ["made", "started"] {
                for ((_, maker), id) in makers.iter().zip(self.ids) {
                    let died =
                        |_| Err("its process was killed; is the host short of memory?".into());
                    let answer: Result<(), String> = maker.recv().unwrap_or_else(died);
                    answer.map_err(|it| Error::Reported(format!("cannot make {id}: {it}")))?;
                }
                makers.iter().for_each(|(_, maker)| _ = maker.send(&()));
            }
            Ok(())
        };
        raise().inspect_err(|_| self.give_up(makers))
    }

    /// A maker clears up after itself, unless it has been killed.
    fn give_up(&self, makers: Vec<(Pid, Channel)>) {
        let pids: Vec<Pid> = makers.into_iter().map(|(pid, _)| pid).collect();
        for (pid, id) in pids.into_iter().zip(self.ids) {
            process::reap(pid);
            let left = self.runtime.container(id).ok();
            let left = left.filter(|it| it.record.creator.pid == pid.as_raw_pid());
            left.into_iter().for_each(|it| _ = it.delete(self.runtime));
        }
    }

    fn take_streams(&self, id: &ContainerId) -> Result<()> {
        let redirect = |path: &Path, number| {
            let is_fifo = path.metadata().is_ok_and(|status| status.file_type().is_fifo());
            let mut options = File::options();
            // With both ends of a FIFO, neither side waits for the other to open it.
            options.read(number == 0 || is_fifo).append(number != 0 || is_fifo);
            let file = options.create(number != 0).mode(0o600).open(path)?;
            io::Result::Ok(match number {
                0 => rustix::stdio::dup2_stdin(file),
                1 => rustix::stdio::dup2_stdout(file),
                _ => rustix::stdio::dup2_stderr(file),
            }?)
        };
        let paths = match &self.options.stdio {
            Some(dir) => ["in", "out", "err"].map(|kind| dir.join(format!("{id}.{kind}"))).into(),
            None if self.ids.len() > 1 => vec!["/dev/null".into()],
            None => Vec::new(),
        };
        paths.iter().zip(0..).try_for_each(|(path, number)| {
            let path = if number == 0 && !path.exists() { Path::new("/dev/null") } else { path };
            redirect(path, number).cannot(format_args!("open {path:?}"))
        })
    }
}
