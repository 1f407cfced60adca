//! Puppets in containers and on the host.

use std::io::{BufRead, BufReader, Write};
use std::net::SocketAddr;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

const PATIENCE: Duration = Duration::from_secs(240);

/// Runs a command, whose words hold no spaces, and returns its output.
#[track_caller]
pub fn run(line: &str) -> String {
    let output = command(line).stdin(Stdio::null()).output().unwrap();
    assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().to_owned()
}

fn command(line: &str) -> Command {
    let mut words = line.split_whitespace();
    let mut command = Command::new(words.next().unwrap());
    command.args(words);
    command
}

pub fn unique(prefix: &str) -> String {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    format!("{prefix}{}", NEXT.fetch_add(1, Ordering::Relaxed))
}

/// The port of an address that a puppet has printed.
#[track_caller]
pub fn port(address: &str) -> u16 {
    address.parse::<SocketAddr>().unwrap_or_else(|_| panic!("not an address: {address}")).port()
}

#[track_caller]
pub fn eventually(wanted: &str, mut look: impl FnMut() -> String) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while Instant::now() < deadline {
        if look() == wanted {
            return;
        }
        std::thread::sleep(Duration::from_millis(50));
    }
    assert_eq!(look(), wanted);
}

pub struct Party {
    child: Child,
    replies: Receiver<String>,
    engine: &'static str,
    /// Empty unless it is a container.
    pub name: String,
}

impl Party {
    pub fn podman(options: &str) -> Self {
        let parent = std::env::var("TEST_CGROUP_PARENT").expect("run this under tests/engines");
        let is_root = rustix::process::geteuid().is_root();
        let parent = if is_root { format!("--cgroup-parent {parent}") } else { String::new() };
        Self::container("podman", &format!("{parent} {options}"))
    }

    pub fn docker(options: &str) -> Self {
        Self::container("docker", options)
    }

    /// The image has no C library, so it borrows the host's.
    fn container(engine: &'static str, options: &str) -> Self {
        let (name, program) = (unique("party"), program());
        let line = format!(
            "{engine} run -i --name {name} -e PUPPET=1 --cap-add NET_RAW -v /lib:/lib:ro \
             -v /lib64:/lib64:ro -v {program}:/puppet:ro {options} busybox /puppet"
        );
        Self::start(&line, engine, name)
    }

    /// On the host, behind `wrapper`.
    pub fn on_host(wrapper: &str) -> Self {
        Self::start(&format!("{wrapper} env PUPPET=1 {}", program()), "", String::new())
    }

    /// In the host's side of this container's network namespace.
    pub fn beside(&self) -> Self {
        Self::on_host(&format!("nsenter -n -t {}", self.inspect("{{.State.Pid}}")))
    }

    fn start(line: &str, engine: &'static str, name: String) -> Self {
        let mut child = command(line).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let (output, (sender, replies)) = (child.stdout.take().unwrap(), mpsc::channel());
        let lines = BufReader::new(output).lines().map_while(Result::ok);
        std::thread::spawn(move || lines.map(|line| sender.send(line)).all(|sent| sent.is_ok()));
        let party = Self { child, replies, engine, name };
        party.gets("sh echo ready", "ready");
        party
    }

    pub fn inspect(&self, template: &str) -> String {
        run(&format!("{} inspect -f {template} {}", self.engine, self.name))
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn begins(&self, line: &str) {
        self.child.stdin.as_ref().unwrap().write_all(format!("{line}\n").as_bytes()).unwrap();
    }

    #[track_caller]
    pub fn reply(&self) -> String {
        self.replies.recv_timeout(PATIENCE).expect("the puppet's reply")
    }

    #[track_caller]
    pub fn tries(&self, line: &str) -> String {
        self.begins(line);
        self.reply()
    }

    #[track_caller]
    pub fn does(&self, line: &str) -> String {
        let reply = self.tries(line);
        assert!(!reply.starts_with("error"), "{line:.100}: {reply}");
        reply
    }

    #[track_caller]
    pub fn gets(&self, line: &str, wanted: &str) {
        assert_eq!(self.tries(line), wanted, "{line:.100}");
    }

    /// Lets it exit once it has done what it was told.
    pub fn dismiss(&mut self) {
        self.child.stdin = None;
    }

    pub fn wait(&mut self) {
        self.dismiss();
        assert!(self.child.wait().unwrap().success());
    }
}

impl Drop for Party {
    fn drop(&mut self) {
        self.dismiss();
        if std::thread::panicking() {
            let _ = self.child.kill();
        }
        let _ = self.child.wait();
        if !self.name.is_empty() {
            let _ = Command::new(self.engine).args(["rm", "-f", &self.name]).output();
        }
    }
}

fn program() -> String {
    std::env::current_exe().unwrap().display().to_string()
}

/// Runs a command when it is dropped.
pub struct Later(pub String);

impl Drop for Later {
    fn drop(&mut self) {
        let _ = command(&self.0).output();
    }
}

/// A network of the engine's, and its removal.
pub fn network(engine: &str, options: &str) -> (String, Later) {
    let name = unique("network");
    run(&format!("{engine} network create {options} {name}"));
    (name.clone(), Later(format!("{engine} network rm {name}")))
}
