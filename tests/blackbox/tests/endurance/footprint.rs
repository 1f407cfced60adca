//! What the host holds for the containers of this run.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::{Yard, cgroup_parent};

/// Each figure with its name, and by how much it may exceed an earlier one.
pub struct Footprint(Vec<(&'static str, u64, u64)>);

fn read(path: impl AsRef<Path>) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into()
}

fn entries(dir: impl AsRef<Path>) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// The sum of some fields of a file such as `/proc/meminfo`.
fn kib(file: impl AsRef<Path>, names: &[&str]) -> u64 {
    let value = |line: &str| {
        let (name, rest) = line.split_once(':')?;
        rest.split_whitespace().next().filter(|_| names.contains(&name))?.parse::<u64>().ok()
    };
    read(file).lines().filter_map(value).sum()
}

/// Those of pVisor that are in our cgroups, or have our environment.
fn processes() -> Vec<PathBuf> {
    let (runtime, marker) = (pvisor_blackbox::runtime().canonicalize().unwrap(), cgroup_parent());
    let is_pvisors = |process: &PathBuf| {
        let program = process.join("exe").read_link().unwrap_or_default();
        program == runtime || program.ends_with("qemu-system-x86_64")
    };
    let is_ours =
        |it: &PathBuf| ["cgroup", "environ"].iter().any(|f| read(it.join(f)).contains(&marker));
    entries("/proc").filter(is_pvisors).filter(is_ours).collect()
}

impl Footprint {
    /// Guests that run should have been offloaded, so that their caches do not count.
    pub fn of(yard: &Yard) -> Self {
        let number = |script: &str| yard.sh("-", script).ok().parse::<u64>().unwrap();
        let places = "$(ls -d store /run/pvisor /var/cache/pvisor \
            $(sed -n 's/^template_dir = \"\\(.*\\)\"/\\1/p' $PVISOR_CONFIG) 2>/dev/null)";
        let disk = number(&format!("du -skc {places} | tail -1 | cut -f1"));
        let cgroups =
            number("find /sys/fs/cgroup -type d -path \"*$TEST_CGROUP_PARENT/*\" | wc -l");

        let processes = processes();
        let below = |dir| processes.iter().flat_map(move |process| entries(process.join(dir)));
        let nameless = below("fd").filter_map(|fd| {
            let is_memory = fd.read_link().ok()?.to_string_lossy().starts_with("/memfd:");
            fd.metadata().ok().filter(|it| it.is_file() && it.nlink() == 0 && !is_memory)
        });
        let memory = processes.iter().map(|it| kib(it.join("status"), &["RssAnon", "RssShmem"]));
        let mounts = processes.iter().map(PathBuf::as_path).chain([Path::new("/proc/self")]);
        let mounts = mounts.map(|it| read(it.join("mountinfo")).lines().count() as u64);
        // Margins are for what a living guest varies by.
        let each = processes.len() as u64;
        let mut figures = vec![
            ("processes", each, 0),
            ("threads", below("task").count() as u64, each),
            ("cgroups", cgroups, 0),
            ("mounts", mounts.sum(), 0),
            ("descriptors", below("fd").count() as u64, 8 * each),
            ("KiB of memory", memory.sum(), 4096 * each),
            ("KiB on disk", disk, 256),
            ("KiB in page stores", nameless.map(|it| it.blocks() / 2).sum(), 4096 * each),
        ];
        // Only the lab is a machine that does nothing else.
        if std::env::var_os("PVISOR_LAB").is_some() {
            let files = read("/proc/sys/fs/file-nr").split('\t').next().unwrap().parse().unwrap();
            yard.sh("-", "sync; echo 2 >/proc/sys/vm/drop_caches").ok();
            let kernel = ["SUnreclaim", "KernelStack", "PageTables", "Percpu", "VmallocUsed"];
            figures.push(("open files of the machine", files, 128));
            figures.push(("KiB of the kernel", kib("/proc/meminfo", &kernel), 8192));
        }
        Self(figures)
    }

    #[track_caller]
    pub fn assert_no_more_than(&self, earlier: &Self) {
        for ((name, now, _), (_, then, margin)) in self.0.iter().zip(&earlier.0) {
            assert!(*now <= then + margin, "{name} grew\nfrom {earlier}\n  to {self}");
        }
    }
}

impl std::fmt::Display for Footprint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let figures = self.0.iter().map(|(name, value, _)| format!("{value} {name}"));
        f.write_str(&figures.collect::<Vec<_>>().join(", "))
    }
}
