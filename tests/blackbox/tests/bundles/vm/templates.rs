use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use pvisor_blackbox::{Bundle, eventually, on_kvm};
use tempfile::TempDir;

use super::{call_with_settings, corrupt, inspect, now, truncate, write_settings};

/// A `template_dir` that no other test uses.
struct Store(TempDir);

impl Store {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    /// Its guests are small, so that a template is quick to search.
    fn settings(&self) -> String {
        format!("template_dir = {:?}\nmemory = '64MiB'", self.0.path().join("templates"))
    }

    fn templates(&self) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.0.path().join("templates")).into_iter().flatten();
        let entries = entries.map(Result::unwrap);
        let shown = entries.filter(|entry| !entry.file_name().to_string_lossy().starts_with('.'));
        shown.map(|entry| entry.path()).collect()
    }

    #[track_caller]
    fn only_template(&self) -> PathBuf {
        let [only] = self.templates().try_into().expect("not exactly one template");
        only
    }
}

/// Runs the container to its first output, and says where its VM came from. Warnings are in `log`.
#[track_caller]
fn origin_of_a_start(bundle: &Bundle, settings: &str) -> String {
    write_settings(bundle, settings);
    bundle.sh("PVISOR_CONFIG=$PWD/settings.toml rt --log log run --detach $ID >out").ok();
    eventually("up\n", || bundle.read("out"));
    let origin = inspect(bundle)["origin"].as_str().unwrap().to_owned();
    bundle.call(&["delete", "--force", "ID"]).ok();
    origin
}

fn announcing() -> Bundle {
    Bundle::running("echo up; exec sleep 9999")
}

fn usual_origin() -> &'static str {
    if on_kvm() { "template" } else { "boot" }
}

#[test]
fn each_start_has_its_own_boot_id_fresh_randomness_and_the_right_time() {
    let script = "date +%s; head -c16 /dev/urandom | md5sum; cat /proc/sys/kernel/random/boot_id";
    let bundle = Bundle::running(&format!("{script}; exec sleep 9999"));
    let start = || {
        let before = now();
        bundle.sh("rt run --detach $ID >out").ok();
        eventually(3, || bundle.read("out").matches('\n').count());
        let lines: Vec<_> = bundle.read("out").lines().map(str::to_owned).collect();
        assert!((before - 1..=now()).contains(&lines[0].parse().unwrap()), "{before}: {lines:?}");
        let origin = inspect(&bundle)["origin"].take();
        bundle.call(&["delete", "--force", "ID"]).ok();
        (lines, origin)
    };
    // The first may have to make the template, whose clock then falls behind.
    let (first, _) = start();
    std::thread::sleep(Duration::from_secs(3));
    let [(second, origin), (third, last_origin)] = [start(), start()];
    assert_eq!([origin, last_origin], [usual_origin(); 2]);
    for line in [1, 2] {
        let (a, b, c) = (&first[line], &second[line], &third[line]);
        assert!(a != b && b != c && a != c, "{a}, {b}, {c}");
    }
}

#[test]
fn concurrent_first_starts_make_one_template_that_holds_nothing_of_them() {
    const SECRET: &str = "known-only-to-the-workload";
    let store = Store::new();
    let bundles = [(); 3].map(|()| {
        Bundle::running("echo $SECRET | tee /dev/shm/secret")
            .with("/process/env/-", format!("SECRET={SECRET}"))
    });
    std::thread::scope(|scope| {
        for bundle in &bundles {
            scope.spawn(|| {
                call_with_settings(bundle, &store.settings(), &["run", "ID"]).prints(SECRET)
            });
        }
    });
    if !on_kvm() {
        return assert_eq!(store.templates(), Vec::<PathBuf>::new());
    }
    let template = store.only_template();
    let key = template.file_name().unwrap().to_str().unwrap();
    assert!(key.chars().all(|digit| digit.is_ascii_hexdigit()), "{key}");
    for path in ["memory", "state", "footprint", ""].map(|name| template.join(name)) {
        assert_eq!(path.metadata().unwrap().mode() & 0o022, 0, "others can write {path:?}");
    }
    let search = format!("cd {template:?}; LC_ALL=C grep -lzF -e {SECRET} -e $ID memory state");
    bundles[0].sh(&search).exits(1, "");
}

#[test]
fn a_damaged_template_is_rebuilt() {
    let (store, bundle) = (Store::new(), announcing());
    let first = origin_of_a_start(&bundle, &store.settings());
    if !on_kvm() {
        return assert_eq!((first.as_str(), store.templates().len()), ("boot", 0));
    }
    let cases = [("state", corrupt as fn(&Path)), ("memory", truncate), ("footprint", corrupt)];
    for (name, damage) in cases {
        let path = store.only_template().join(name);
        damage(&path);
        let stamp = || path.metadata().unwrap().modified().unwrap();
        let damaged = stamp();
        // The start that finds the damage may boot.
        if origin_of_a_start(&bundle, &store.settings()) != "template" {
            assert_eq!(origin_of_a_start(&bundle, &store.settings()), "template");
        }
        assert_ne!(stamp(), damaged, "{name} is still the damaged file");
    }
}

#[test]
fn a_start_boots_if_templates_are_off_or_cannot_be_made() {
    let (store, bundle) = (Store::new(), announcing());
    let off = format!("{}\ntemplates = false", store.settings());
    assert_eq!(origin_of_a_start(&bundle, &off), "boot");
    assert_eq!((store.templates().len(), bundle.read("log").contains("template")), (0, false));

    let under_a_file = format!("template_dir = {:?}", bundle.path("config.json/templates"));
    assert_eq!(origin_of_a_start(&bundle, &under_a_file), "boot");
    let log = bundle.read("log");
    assert_eq!(log.contains("template"), on_kvm(), "{log}");
}

#[test]
#[ignore = "long: runs in make test-full"]
fn a_new_kernel_replaces_the_template() {
    let (store, bundle) = (Store::new(), announcing());
    let settings = format!("{}\nkernel = {:?}", store.settings(), bundle.path("vmlinux"));
    bundle.sh("cp $PVISOR_KERNEL vmlinux").ok();
    origin_of_a_start(&bundle, &settings);
    let states =
        || Vec::from_iter(store.templates().iter().map(|dir| fs::read(dir.join("state")).unwrap()));
    let old = states();
    bundle.sh("{ cat vmlinux; echo upgraded; } >new; mv new vmlinux").ok();
    origin_of_a_start(&bundle, &settings);
    assert_eq!((states().len(), states() != old), (usize::from(on_kvm()), on_kvm()));
    assert_eq!(origin_of_a_start(&bundle, &settings), usual_origin());
}

#[test]
#[ignore = "long: runs in make test-full"]
fn at_most_eight_templates_are_kept_and_a_vm_outlives_its_own() {
    let (store, bundle, survivor) = (Store::new(), announcing(), Bundle::idle());
    for _ in 0..2 {
        survivor.call(&["delete", "--force", "ID"]).ok();
        call_with_settings(&survivor, &store.settings(), &["run", "--detach", "ID"]).ok();
    }
    assert_eq!(inspect(&survivor)["origin"], usual_origin());
    for vcpus in 1..=3 {
        for memory in ["256MiB", "512MiB", "1GiB"] {
            let shape = format!("{memory}'\nvcpus = {vcpus}");
            origin_of_a_start(&bundle, &store.settings().replace("64MiB'", &shape));
            assert!(store.templates().len() <= 8, "{:?}", store.templates());
        }
    }
    assert_eq!(store.templates().len(), if on_kvm() { 8 } else { 0 });
    drop(store);
    survivor.exec("dd if=/dev/zero bs=30M count=1 2>/dev/null | wc -c").prints("31457280");
}
