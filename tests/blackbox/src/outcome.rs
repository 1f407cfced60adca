//! How a command ended.

use std::fs::File;
use std::io::{Read, Seek};
use std::process::Command;
use std::time::{Duration, Instant};

#[derive(Debug)]
pub struct Outcome {
    pub command: String,
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

/// Runs `command` to its end. Its output goes to files, which a detached container may keep open.
pub fn finish(command: &mut Command) -> Outcome {
    let (stdout, stderr) = (tempfile::tempfile().unwrap(), tempfile::tempfile().unwrap());
    command.stdout(stdout.try_clone().unwrap()).stderr(stderr.try_clone().unwrap());
    let mut child = command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let deadline = Instant::now() + crate::PATIENCE;
    let status = loop {
        match child.try_wait().unwrap() {
            Some(status) => break status,
            None if Instant::now() > deadline => child.kill().unwrap(),
            None => std::thread::sleep(Duration::from_millis(20)),
        }
    };
    let text = |mut file: File| {
        let mut bytes = Vec::new();
        file.rewind().and_then(|()| file.read_to_end(&mut bytes)).unwrap();
        String::from_utf8_lossy(&bytes).into_owned()
    };
    Outcome {
        command: format!("{command:?}"),
        code: status.code(),
        stdout: text(stdout),
        stderr: text(stderr),
    }
}

impl Outcome {
    /// It succeeded. Returns its stdout without the final newline.
    #[track_caller]
    pub fn ok(&self) -> &str {
        assert_eq!(self.code, Some(0), "{self:#?}");
        self.stdout.trim_end_matches('\n')
    }

    #[track_caller]
    pub fn prints(&self, wanted: &str) {
        self.exits(0, wanted);
    }

    #[track_caller]
    pub fn exits(&self, code: i32, stdout: &str) {
        assert_eq!(
            (self.code, self.stdout.trim_end_matches('\n')),
            (Some(code), stdout),
            "{self:#?}"
        );
    }

    /// It failed with `code`, printed nothing, and said each of `words` on stderr.
    #[track_caller]
    pub fn fails(&self, code: i32, words: &[&str]) {
        self.exits(code, "");
        assert!(
            words.iter().all(|word| self.stderr.contains(word)),
            "wanted {words:?} in {self:#?}"
        );
    }

    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        self.ok().parse().unwrap_or_else(|error| panic!("{error}: {self:#?}"))
    }
}
