//! The guest that the tests of offload work with.

use std::fs::File;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use pvisor_blackbox::{Bundle, PATIENCE, eventually, on_kvm};
use serde_json::Value;

use super::{ask, inspect, tell, write_settings};

pub const MIB: u64 = 1 << 20;

/// The settings for each way of waking that the engine has.
pub fn ways_to_wake() -> &'static [&'static str] {
    if on_kvm() { &["lazy_wake = true", "lazy_wake = false"] } else { &["lazy_wake = false"] }
}

/// A shell that reads the FIFO `in` and writes the file `out`, with a volume and its own store.
pub struct Sleeper {
    pub bundle: Bundle,
}

impl Sleeper {
    /// `settings` may name another `store_dir`.
    pub fn prepare(settings: &str) -> Self {
        let bundle = Bundle::running("exec sh").with_volume(&["bind"]);
        let store = format!("store_dir = {:?}\n", bundle.path("store"));
        let store = if settings.contains("store_dir") { "" } else { &store };
        write_settings(&bundle, &format!("{store}{settings}"));
        Self { bundle }
    }

    #[track_caller]
    pub fn start(settings: &str) -> Self {
        Self::prepare(settings).started_by("rt run -d $ID")
    }

    #[track_caller]
    pub fn started_by(self, command: &str) -> Self {
        let prepare = "rm -f in out; mkfifo in; export PVISOR_CONFIG=$PWD/settings.toml";
        let script = format!("{prepare}; {command} <>in >out 2>&1 || {{ cat out >&2; exit 1; }}");
        self.bundle.sh(&script).ok();
        self
    }

    #[track_caller]
    pub fn ask(&self, script: &str) -> String {
        ask(&self.bundle, script)
    }

    pub fn tell(&self, script: &str) {
        tell(&self.bundle, script);
    }

    /// Puts random bytes in the guest's memory, and returns what [`Self::sum`] must.
    #[track_caller]
    pub fn fill(&self, bytes: u64) -> String {
        let sum = self.ask(&format!("head -c {bytes} /dev/urandom | tee /dev/shm/data | md5sum"));
        assert_eq!(sum.len(), 35, "{sum}");
        sum
    }

    #[track_caller]
    pub fn sum(&self) -> String {
        self.ask("md5sum </dev/shm/data")
    }

    #[track_caller]
    pub fn offload(&self) {
        self.bundle.call(&["offload", "ID"]).prints("");
    }

    /// Offloads it for good, and returns [`Self::top`]. Without lazy wake, a guest that is still
    /// finishing something comes straight back.
    #[track_caller]
    pub fn put_to_sleep(&self) -> Value {
        for _ in 0..3 {
            self.offload();
            let top = self.top();
            if top["state"] == "offloaded" {
                return top;
            }
        }
        panic!("the guest does not stay offloaded: {:#}", self.top())
    }

    #[track_caller]
    pub fn wake(&self) {
        self.bundle.call(&["wake", "ID"]).prints("");
    }

    #[track_caller]
    pub fn figure(&self, name: &str) -> u64 {
        let report = inspect(&self.bundle);
        report[name].as_u64().unwrap_or_else(|| panic!("no {name} in {report:#}"))
    }

    /// Its entry in `top --json`.
    #[track_caller]
    pub fn top(&self) -> Value {
        let all = self.bundle.call(&["top", "--json"]).json();
        let own = all.as_array().unwrap().iter().find(|entry| entry["id"] == *self.bundle.id);
        own.unwrap_or_else(|| panic!("not in {all:#}")).clone()
    }

    /// The page store, which has no name but the monitor's descriptor.
    #[track_caller]
    pub fn store(&self) -> PathBuf {
        let descriptors = std::fs::read_dir(format!("/proc/{}/fd", self.figure("monitor_pid")));
        let store = self.bundle.path("store");
        let mut paths = descriptors.unwrap().map(|entry| entry.unwrap().path());
        let is_store = |to: PathBuf| to.parent() == Some(&store);
        paths.find(|path| path.read_link().is_ok_and(is_store)).expect("the monitor has no store")
    }

    /// A connection to an echo server in the guest, over the container's own loopback.
    pub fn echo(&self) -> Echo {
        self.ask("nc -l -p 7000 -e cat &");
        let network = File::open(format!("/proc/{}/ns/net", self.figure("pid"))).unwrap();
        let connect = move || {
            // SAFETY: the descriptor is open, and only this thread, which ends here, is moved.
            assert_eq!(unsafe { libc::setns(network.as_raw_fd(), libc::CLONE_NEWNET) }, 0);
            let mut stream = None;
            eventually(true, || {
                stream = TcpStream::connect("127.0.0.1:7000").ok();
                stream.is_some()
            });
            stream.unwrap()
        };
        let stream = std::thread::spawn(connect).join().unwrap();
        stream.set_read_timeout(Some(PATIENCE / 2)).unwrap();
        stream.set_nodelay(true).unwrap();
        let mut echo = Echo { stream, unanswered: Vec::new() };
        echo.send(b"hello");
        echo.check();
        echo
    }

    #[track_caller]
    pub fn delete(&self) {
        self.bundle.call(&["delete", "--force", "ID"]).ok();
        self.bundle.assert_nothing_left_behind();
        let left: Vec<_> =
            std::fs::read_dir(self.bundle.path("store")).into_iter().flatten().collect();
        assert!(left.is_empty(), "left in store_dir: {left:?}");
    }
}

pub struct Echo {
    stream: TcpStream,
    unanswered: Vec<u8>,
}

impl Echo {
    pub fn send(&mut self, bytes: &[u8]) {
        self.stream.write_all(bytes).unwrap();
        self.unanswered.extend(bytes);
    }

    /// All that was sent has come back.
    #[track_caller]
    pub fn check(&mut self) {
        let mut answer = vec![0; self.unanswered.len()];
        self.stream.read_exact(&mut answer).unwrap();
        assert!(answer == std::mem::take(&mut self.unanswered), "the TCP stream has changed");
    }
}
