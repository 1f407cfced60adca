//! The log, in runc's two formats. Engines read the last error from it.

use std::fmt::Display;
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Instant, SystemTime};

use crate::Result;
use crate::error::Context;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Text,
    Json,
}

struct Log {
    file: Option<File>,
    format: Format,
    debug: bool,
    began: Instant,
}

static LOG: OnceLock<Log> = OnceLock::new();
/// How many more lines this process may write, errors aside.
static RATION: AtomicU32 = AtomicU32::new(u32::MAX);

/// Without a `path`, lines go to stderr.
pub fn init(path: Option<&Path>, format: Format, debug: bool) -> Result<()> {
    let open = |path| {
        let opened = File::options().create(true).append(true).open(path);
        opened.cannot(format_args!("open the log {path:?}"))
    };
    let file = path.map(open).transpose()?;
    LOG.get_or_init(|| Log { file, format, debug, began: Instant::now() });
    Ok(())
}

/// Also goes to stderr when the log is a file.
pub fn error(message: impl Display) {
    write("error", &message);
    if descriptor().is_some() {
        let _ = writeln!(std::io::stderr(), "{message}");
    }
}

pub fn warn(message: impl Display) {
    write_rationed("warning", &message);
}

pub fn debug(message: impl Display) {
    if LOG.get().is_some_and(|log| log.debug) {
        write_rationed("debug", &message);
    }
}

/// Marks the end of a step, with the time since the command began.
pub(crate) fn phase(name: &str) {
    if let Some(log) = LOG.get() {
        debug(format_args!("phase {name} {:.1}ms", log.began.elapsed().as_secs_f64() * 1e3));
    }
}

/// What a forked child keeps open to go on logging.
pub(crate) fn descriptor() -> Option<RawFd> {
    LOG.get()?.file.as_ref().map(|file| file.as_fd().as_raw_fd())
}

/// For a process whose lines a guest can cause.
pub(crate) fn ration(lines: u32) {
    RATION.store(lines, Relaxed);
}

fn write_rationed(level: &str, message: &dyn Display) {
    match RATION.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)) {
        Ok(1) => write("warning", &"this process has logged all that it may; only errors follow"),
        Ok(_) => write(level, message),
        Err(_) => {}
    }
}

fn write(level: &str, message: &dyn Display) {
    let log = LOG.get();
    let file = log.and_then(|log| log.file.as_ref());
    let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
    let message = message.to_string();
    let line = match log.map_or(Format::Text, |log| log.format) {
        Format::Json => {
            format!("{}\n", serde_json::json!({"level": level, "msg": message, "time": time}))
        }
        // What a person reads at a terminal needs no quoting.
        Format::Text if file.is_none() && level != "debug" => {
            format!("pvisor: {level}: {message}\n")
        }
        Format::Text => format!("time={time:?} level={level} msg={message:?}\n"),
    };
    let _ = match file {
        Some(mut file) => file.write_all(line.as_bytes()),
        None => std::io::stderr().write_all(line.as_bytes()),
    };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_errors_follow_a_ration_that_is_used_up() {
        let (file, _alone) = (tempfile::NamedTempFile::new().unwrap(), crate::sys::FORKING.lock());
        let child = crate::sys::fork(|| {
            init(Some(file.path()), Format::Json, true).unwrap();
            ration(3);
            (0..50).for_each(|number| [warn, debug][number % 2](number));
            write("error", &"the end");
            0
        });
        crate::process::reap(child.unwrap());
        let text = std::fs::read_to_string(file.path()).unwrap();
        let message = |line: &str| line.parse::<serde_json::Value>().unwrap()["msg"].clone();
        let last = "this process has logged all that it may; only errors follow";
        assert_eq!(text.lines().map(message).collect::<Vec<_>>(), ["0", "1", last, "the end"]);
    }
}
