//! Boots `init.c` and talks to it.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::{LazyLock, Mutex, Once, mpsc};
use std::time::{Duration, Instant};

use pvisor_vmm::{Config, Engine, Vm, probe_kvm};

pub const MIB: u64 = 1 << 20;
/// Far longer than anything takes, even nested in emulation on a busy machine.
pub const PATIENCE: Duration = Duration::from_secs(120);
/// The guest's command port, and the host port on which it says that it is ready.
const CONTROL: u32 = 1;
/// A host port that takes connections. All others refuse them.
pub const OPEN_PORT: u32 = 7;

static KERNEL: LazyLock<PathBuf> = LazyLock::new(|| {
    std::env::var_os("PVISOR_KERNEL").map(PathBuf::from).unwrap_or_else(|| {
        let build = concat!(env!("CARGO_MANIFEST_DIR"), "/../../kernel-config/build");
        String::from_utf8(output(&mut Command::new(build))).unwrap().trim_end().into()
    })
});

static INIT: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let dir = tempfile::tempdir().unwrap();
    let (source, program) = (dir.path().join("init.c"), dir.path().join("init"));
    std::fs::write(&source, include_str!("init.c")).unwrap();
    output(Command::new("gcc").args(["-static", "-s", "-Wall", "-o"]).args([&program, &source]));
    std::fs::read(program).unwrap()
});

pub fn output(command: &mut Command) -> Vec<u8> {
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    assert!(output.status.success(), "{command:?} ended with {}", output.status);
    output.stdout
}

pub fn emulated() -> Engine {
    Engine::Emulated { qemu: "/usr/bin/qemu-system-x86_64".into() }
}

pub fn config() -> Config {
    Config {
        engine: if probe_kvm().is_ok() { Engine::Kvm } else { emulated() },
        kernel: KERNEL.clone(),
        init: &INIT,
        vcpus: 1,
        memory: 128 * MIB,
        max_memory: 128 * MIB,
        filesystems: Vec::new(),
        kernel_args: std::env::var("PVISOR_TEST_KERNEL_ARGS").unwrap_or_default(),
    }
}

pub struct Guest {
    pub vm: Vm,
    accepted: Mutex<mpsc::Receiver<UnixStream>>,
    busybox: Once,
}

impl Guest {
    pub fn boot(config: Config) -> Self {
        let (sender, accepted) = mpsc::channel();
        let accept =
            move |port, stream| [CONTROL, OPEN_PORT].contains(&port) && sender.send(stream).is_ok();
        let vm = Vm::start(config, accept).unwrap_or_else(|error| panic!("{error}"));
        let guest = Self { vm, accepted: Mutex::new(accepted), busybox: Once::new() };
        read_all(guest.accept());
        guest
    }

    /// The next connection that the guest makes.
    pub fn accept(&self) -> UnixStream {
        let (accepted, start) = (self.accepted.lock().unwrap(), Instant::now());
        loop {
            if let Ok(stream) = accepted.recv_timeout(Duration::from_millis(100)) {
                return patient(stream);
            }
            assert_eq!(self.vm.stopped(), None);
            assert!(start.elapsed() < PATIENCE, "no connection came");
        }
    }

    pub fn connect(&self, port: u32) -> UnixStream {
        let (ours, theirs) = UnixStream::pair().unwrap();
        self.vm.connect(port, theirs);
        patient(ours)
    }

    /// Starts one of init's commands.
    pub fn start(&self, command: &str) -> UnixStream {
        let mut stream = self.connect(CONTROL);
        stream.write_all(format!("{command}\n").as_bytes()).unwrap();
        stream
    }

    /// Runs a command on `input`, to its end.
    pub fn run(&self, command: &str, input: &[u8]) -> Vec<u8> {
        exchange(&self.start(command), input)
    }

    pub fn start_sh(&self, script: &str) -> UnixStream {
        self.busybox.call_once(|| {
            let busybox = std::fs::read("/bin/busybox").expect("install busybox-static");
            assert_eq!(self.run("put /busybox", &busybox), b"");
        });
        self.start(&format!("sh {script}"))
    }

    /// Both outputs of a script, which ends at its first failure.
    pub fn sh(&self, script: &str) -> String {
        String::from_utf8(read_all(self.start_sh(script))).unwrap()
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("guest console:\n{}\n{:?}", self.vm.console_tail(), self.vm.counters());
        }
    }
}

fn patient(stream: UnixStream) -> UnixStream {
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.set_write_timeout(Some(PATIENCE)).unwrap();
    stream
}

pub fn read_all(mut stream: impl Read) -> Vec<u8> {
    let mut bytes = Vec::new();
    stream.read_to_end(&mut bytes).unwrap();
    bytes
}

/// Writes `input` and shuts that direction, while reading to the end.
pub fn exchange(mut stream: &UnixStream, input: &[u8]) -> Vec<u8> {
    std::thread::scope(|scope| {
        scope.spawn(move || {
            stream.write_all(input).unwrap();
            stream.shutdown(Shutdown::Write).unwrap();
        });
        read_all(stream)
    })
}

pub fn random_bytes(seed: u64, len: u64) -> Vec<u8> {
    let mut bytes = vec![0; len as usize];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(50));
    }
}
