//! The sockets that the host mirrors, so that the host of a restored guest can mirror them too.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::{fs, io};

use pvisor_protocol::net::{Answer, Question, ToHost};
use pvisor_protocol::{SHARED_FS, describe};

use super::{Relay, lock};

/// Keeps the report within one message.
const MAX_COMPLAINTS: usize = 16;

/// What the host has agreed to, by socket and then by whether it is the listening.
#[derive(Default)]
pub struct Bound(Mutex<BTreeMap<(u64, bool), Question>>);

impl Bound {
    pub fn add(&self, question: Question) {
        let key = match question {
            Question::Bind(binding) => (binding.socket, false),
            Question::Listen(binding) => (binding.socket, true),
            Question::BindUnix { socket, .. } => (socket, false),
            Question::ListenUnix { socket } => (socket, true),
            Question::Dial { .. } | Question::DialUnix { .. } => return,
        };
        lock(&self.0).insert(key, question);
    }

    pub fn remove(&self, socket: u64) {
        let mut bound = lock(&self.0);
        bound.remove(&(socket, false));
        bound.remove(&(socket, true));
    }
}

/// Tells the host that the layout is in place, once the last question has been answered.
struct Report(&'static Relay, Mutex<Vec<String>>);

impl Drop for Report {
    fn drop(&mut self) {
        let complaints = lock(&self.1).drain(..).take(MAX_COMPLAINTS).collect();
        self.0.tell(&ToHost::Configured(Ok(complaints)));
    }
}

pub fn bind_again(relay: &'static Relay, complaints: Vec<String>) {
    let report = Arc::new(Report(relay, Mutex::new(complaints)));
    let questions: Vec<_> = lock(&relay.bound.0).values().cloned().collect();
    for mut question in questions {
        let name = match &mut question {
            Question::Bind(binding) | Question::Listen(binding) => {
                Some(binding.address.to_string())
            }
            Question::BindUnix { inode, path, .. } => {
                // Mirroring it the first time replaced the file.
                let whole = [SHARED_FS.1.as_bytes(), b"/", path].concat();
                let whole = PathBuf::from(OsStr::from_bytes(&whole));
                *inode = fs::symlink_metadata(&whole).map_or(*inode, |file| file.ino());
                Some(format!("{:?}", whole.file_name().unwrap_or_default()))
            }
            _ => None,
        };
        let report = report.clone();
        relay.ask(question, move |answer| {
            if let (Answer::Failed(errno), Some(name)) = (answer, name) {
                let reason = describe(&io::Error::from_raw_os_error(errno));
                lock(&report.1).push(format!("the host cannot bind {name} again: {reason}"));
            }
        });
    }
}
