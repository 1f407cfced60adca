//! Forks, rollbacks, and starts from a registered checkpoint.

mod children;
mod kills;
mod model;
mod registered;
mod rollback;

use pvisor_blackbox::{Bundle, Outcome, on_kvm};

use super::{ask_through, write_settings};

/// Shells that each read the FIFO `io/ID.in`, and write `io/ID.out`. They have a store of their own.
struct Family {
    bundle: Bundle,
}

impl Family {
    fn new(bundle: Bundle, settings: &str) -> Self {
        write_settings(&bundle, &format!("store_dir = {:?}\n{settings}", bundle.path("store")));
        let cgroup = format!("/{}/first", bundle.id);
        let family = Self { bundle: bundle.with("/linux/cgroupsPath", cgroup) };
        family.sh("mkdir io").ok();
        family
    }

    /// With the shell `first`. On the emulated engine there is none, once this has seen the refusals.
    #[track_caller]
    fn of(bundle: Bundle, settings: &str) -> Option<Self> {
        let family = Self::new(bundle, settings);
        family.run("first");
        if on_kvm() {
            return Some(family);
        }
        family.sh("rt fork first second").fails(1, &["emulated engine"]);
        family.sh("rt rollback first saved").fails(1, &["emulated engine"]);
        assert_eq!(family.ask("first", "echo alive"), "alive");
        None
    }

    #[track_caller]
    fn start() -> Option<Self> {
        Self::of(Bundle::running("exec sh"), "")
    }

    fn sh(&self, script: &str) -> Outcome {
        self.bundle.sh(&format!("export PVISOR_CONFIG=$PWD/settings.toml\n{script}"))
    }

    #[track_caller]
    fn run(&self, id: &str) {
        let run = format!("rt run -d {id} <>io/{id}.in >>io/{id}.out 2>&1");
        self.sh(&format!("mkfifo io/{id}.in; {run} || {{ cat io/{id}.out >&2; exit 1; }}")).ok();
    }

    #[track_caller]
    fn fork(&self, parent: &str, children: &str) {
        let fifos = format!("for id in {children}; do mkfifo io/$id.in; done");
        self.sh(&format!("{fifos}; rt fork --stdio io {parent} {children}")).prints("");
    }

    #[track_caller]
    fn ask(&self, id: &str, script: &str) -> String {
        let (input, output) = (format!("io/{id}.in"), format!("io/{id}.out"));
        ask_through(&self.bundle, [&input, &output], &format!("{{ {script}\n}} 2>&1"))
    }

    #[track_caller]
    fn checkpoint(&self, id: &str, dir: &str) {
        self.sh(&format!("rt checkpoint --leave-running --image-path {dir} {id}")).prints("");
    }

    #[track_caller]
    fn delete_all(&self) {
        self.sh("for id in $(rt list -q); do rt delete --force $id; done").prints("");
        self.bundle.assert_nothing_left_behind();
        self.sh("[ ! -e store ] || find store -mindepth 1 ! -name forks").prints("");
    }
}
