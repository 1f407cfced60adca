use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::thread::sleep;
use std::time::{Duration, Instant};

use pvisor_blackbox::{Bundle, eventually, on_kvm};

use super::sleeper::{MIB, Sleeper, ways_to_wake};
use super::{call_with_settings, now};

/// What the host charges to the container, the store's page cache included.
fn charged(bundle: &Bundle) -> u64 {
    let files = bundle.cgroups().into_iter().flat_map(|cgroup| {
        ["memory.current", "memory.usage_in_bytes"].map(|name| cgroup.join(name))
    });
    let text = files.filter_map(|file| fs::read_to_string(file).ok()).next();
    text.expect("the container has no memory cgroup").trim().parse().unwrap()
}

/// Runs `command` while an offload with fresh work is under way. Returns the offload's status.
#[track_caller]
fn during_an_offload(guest: &Sleeper, command: &str) -> String {
    guest.ask("head -c 2000000 /dev/urandom >/dev/shm/fresh");
    let script = format!("rt offload $ID & sleep 0.1; {command}; wait $! && echo 0 || echo $?");
    guest.bundle.sh(&script).ok().to_owned()
}

#[test]
fn memory_is_released_and_comes_back_intact_and_a_second_offload_writes_little() {
    for way in ways_to_wake() {
        let guest = Sleeper::start(way);
        let sum = guest.fill(8 * MIB);
        let text = guest.ask("yes compressible | head -c 8388608 | tee /dev/shm/text | md5sum");
        let (before, resident) = (charged(&guest.bundle), guest.figure("resident"));

        let out = guest.bundle.call(&["offload", "ID"]);
        assert_eq!((out.ok(), &*out.stderr), ("", ""), "$TMPDIR must be on a disk");
        let top = Some(guest.top()).filter(|top| top["state"] == "offloaded");
        let (top, after) = (top.unwrap_or_else(|| guest.put_to_sleep()), charged(&guest.bundle));
        let figure = |name: &str| top[name].as_u64().unwrap();
        assert!(after + 12 * MIB < before, "{way}: charged {before}, then {after}");
        assert!(figure("resident") + 12 * MIB < resident, "{way}: {resident}, then {top:#}");
        assert!(figure("offloaded") >= 16 * MIB && figure("stored") >= 8 * MIB, "{top:#}");
        assert!(figure("stored") + 6 * MIB < figure("offloaded"), "{top:#}");
        assert!(top["compression_ratio"].as_f64().unwrap() > 1.2, "{top:#}");
        let store = guest.store().metadata().unwrap();
        assert_eq!((store.mode() & 0o777, store.nlink()), (0o600, 0));

        guest.wake();
        assert_eq!(guest.figure("offloaded"), 0, "{way}");
        assert_eq!((guest.sum(), guest.ask("md5sum </dev/shm/text")), (sum.clone(), text));
        guest.offload();
        let again = guest.figure("written") - figure("written");
        assert!(again < figure("written") / 4, "{way}: wrote {again} more after {top:#}");
        assert_eq!(guest.sum(), sum, "{way}");
        guest.delete();
    }
}

#[test]
fn an_exec_stdin_a_signal_a_packet_and_a_timer_each_wake_the_guest() {
    for way in ways_to_wake() {
        let guest = Sleeper::start(way);
        let (bundle, mut echo) = (&guest.bundle, guest.echo());
        let wakes = |cause: &str, wake: &dyn Fn()| {
            let before = guest.put_to_sleep();
            wake();
            let after = guest.top();
            assert_eq!(after["state"], "running", "{way}, after {cause}");
            assert_eq!(after["wakes"], before["wakes"].as_u64().unwrap() + 1, "{way}: {cause}");
        };
        wakes("an exec", &|| bundle.exec("echo here; exit 3").exits(3, "here"));
        wakes("stdin", &|| assert_eq!(guest.ask("echo here"), "here"));
        guest.tell("trap 'echo signalled' USR1; sleep 9999 & echo waiting; wait $!");
        eventually(true, || bundle.read("out").ends_with("waiting\n"));
        wakes("a signal", &|| {
            bundle.call(&["kill", "ID", "USR1"]).ok();
            eventually(true, || bundle.read("out").ends_with("signalled\n"));
        });

        // With lazy wake, these two are served without counting as wakes.
        guest.offload();
        echo.send(b"on the same connection");
        echo.check();

        let (started, offloads) = (Instant::now(), guest.figure("offloads"));
        guest.ask("(sleep 6; date +%s >/v/rang) &");
        let set = started.elapsed();
        guest.offload();
        assert!(!bundle.path("volume/rang").exists(), "{way}: the offload outlasted the timer");
        eventually(true, || bundle.read("volume/rang").ends_with('\n'));
        let (slept, timer) = (started.elapsed(), Duration::from_secs(6));
        assert!((timer..set + timer * 2).contains(&slept), "{way}: slept {slept:?}");
        let clock: u64 = bundle.read("volume/rang").trim().parse().unwrap();
        assert!(clock.abs_diff(now()) <= 2, "{way}: the guest says {clock} at {}", now());
        assert_eq!(guest.figure("offloads"), offloads + 1, "idle offload is off by default");

        during_an_offload(&guest, "rt kill $ID KILL");
        bundle.await_status("stopped");
        guest.delete();
    }
}

#[test]
fn stats_state_and_top_report_on_a_guest_without_waking_it() {
    for way in ways_to_wake() {
        let guest = Sleeper::start(way);
        let (bundle, id) = (&guest.bundle, &guest.bundle.id);
        guest.fill(MIB);
        bundle.call(&["pause", "ID"]).ok();
        assert_eq!(guest.top()["state"], "paused");
        bundle.call(&["resume", "ID"]).ok();
        let asleep = guest.put_to_sleep();
        let wakes = asleep["wakes"].as_u64().unwrap();

        assert_eq!(bundle.state()["status"], "running");
        let stats = bundle.call(&["events", "--stats", "ID"]).json();
        assert!(stats["data"]["memory"]["usage"]["usage"].as_u64().unwrap() >= MIB, "{stats:#}");
        let table = bundle.call(&["top", "--once"]);
        let row = |start: &str| {
            let line = table.ok().lines().find(|line| line.starts_with(start)).unwrap();
            line.split_whitespace().collect::<Vec<_>>()
        };
        assert_eq!(row("ID").join(" "), "ID STATE RESIDENT SHARED STORED RATIO WAKES WAKE LATENCY");
        let stored = guest.figure("stored");
        let size = format!("{:.1}MiB", stored as f64 / MIB as f64);
        let wanted = ["offloaded", &size, &wakes.to_string()];
        assert_eq!([1, 4, 6].map(|column| row(id)[column]), wanted);
        assert_eq!(row(id)[7] == "-", wakes == 0);
        let metrics = bundle.call(&["top", "--prometheus"]);
        for line in [
            "# TYPE pvisor_offloaded gauge".into(),
            "# TYPE pvisor_wakes_total counter".into(),
            format!("pvisor_offloaded{{id=\"{id}\"}} 1"),
            format!("pvisor_offloads_total{{id=\"{id}\"}} {}", wakes + 1),
            format!("pvisor_stored_bytes{{id=\"{id}\"}} {stored}"),
        ] {
            assert!(metrics.ok().lines().any(|got| got == line), "no {line:?} in {metrics:#?}");
        }
        let top = guest.top();
        assert!(top["state"] == "offloaded" && top["wakes"] == wakes, "{way}: {top:#}");

        guest.wake();
        let top = guest.top();
        assert!(top["state"] == "running" && top["wakes"] == wakes + 1, "{way}: {top:#}");
        assert!(top["wake_latency_seconds"].as_f64().unwrap() > 0.0, "{top:#}");
        guest.delete();
    }
}

#[test]
fn the_idle_policy_spares_a_busy_guest_and_is_not_defeated_by_a_timer() {
    let Sleeper { bundle } = Sleeper::prepare("");
    let bundle = bundle.with("/annotations/pvisor.offload_after", "1s");
    let guest = Sleeper { bundle }.started_by("rt run -d $ID");
    let sum = guest.fill(MIB);
    guest.ask("mkfifo /dev/shm/never; while :; do :; done &");
    let offloads = guest.figure("offloads");
    sleep(Duration::from_secs(4));
    assert_eq!(guest.figure("offloads"), offloads, "a busy guest was offloaded");

    guest.ask("kill $!; while :; do read -t 1 x; echo >>/dev/shm/ticks; done <>/dev/shm/never &");
    eventually(true, || guest.figure("offloads") > offloads);
    // An eager wake brings everything back for each tick.
    if on_kvm() {
        let ticks = || guest.ask("wc -l </dev/shm/ticks").parse::<u32>().unwrap();
        let before = ticks();
        eventually("offloaded", || guest.top()["state"].clone());
        let wakes = guest.figure("wakes");
        sleep(Duration::from_secs(4));
        assert_eq!(guest.figure("wakes"), wakes, "the timer woke the guest");
        assert!(ticks() >= before + 3, "the timer stood still");
    }
    assert_eq!(guest.sum(), sum);
    guest.delete();
}

#[test]
fn an_idle_time_that_is_no_duration_is_refused() {
    let bundle = Bundle::idle();
    call_with_settings(&bundle, "offload_after = 'soon'", &["create", "ID"])
        .fails(1, &["offload_after", "soon"]);
    bundle.assert_nothing_left_behind();
}

#[test]
fn exec_pause_wake_checkpoint_and_delete_work_during_an_offload() {
    for way in ways_to_wake() {
        let guest = Sleeper::start(way);
        let sum = guest.fill(MIB);
        for (command, output) in [
            ("rt exec $ID echo here", "here\n0"),
            ("rt pause $ID; rt state $ID | jq -r .status; rt resume $ID", "paused\n0"),
            ("rt wake $ID", "0"),
        ] {
            assert_eq!(during_an_offload(&guest, command), output, "{way}: {command}");
        }
        if on_kvm() {
            let checkpoint = "rt checkpoint --leave-running --image-path saved $ID";
            assert_eq!(during_an_offload(&guest, checkpoint), "0", "{way}");
        }
        assert_eq!(guest.sum(), sum, "{way}");
        during_an_offload(&guest, "rt delete --force $ID");
        guest.bundle.assert_nothing_left_behind();
        if on_kvm() {
            let guest = guest.started_by("rt restore -d --image-path saved $ID");
            assert_eq!(guest.sum(), sum, "{way}");
            guest.delete();
        }
    }
}

#[test]
fn a_full_disk_leaves_the_guest_running_and_a_store_on_tmpfs_draws_a_warning() {
    // Only what stays in that mount namespace can enlarge the disk.
    let enlarge = "while [ -e config.json ] && [ ! -e wanted ]; do sleep 0.2; done
        mount -n -o remount,size=128m store; touch enlarged";
    let small = "mkdir store; mount -n -t tmpfs -o size=256k none store; rt run -d $ID";
    let guest =
        Sleeper::prepare("").started_by(&format!("unshare -m bash -ec '{small}; ({enlarge}) &'"));
    let sum = guest.fill(2 * MIB);
    guest.bundle.call(&["offload", "ID"]).fails(1, &["No space left", "the guest runs on"]);
    assert_eq!(guest.top()["state"], "running");
    assert_eq!(guest.sum(), sum);

    guest.bundle.sh("touch wanted; until [ -e enlarged ]; do sleep 0.1; done").ok();
    let out = guest.bundle.call(&["offload", "ID"]);
    out.prints("");
    assert!(out.stderr.contains("is on tmpfs") && out.stderr.contains("store_dir"), "{out:#?}");
    assert_eq!(guest.sum(), sum);
    guest.delete();
}

#[test]
fn a_missed_deadline_leaves_the_guest_running() {
    let guest = Sleeper::start("snapshot_timeout = '1ms'");
    let sum = guest.fill(2 * MIB);
    guest.bundle.call(&["offload", "ID"]).fails(1, &["snapshot_timeout"]);
    assert_eq!(guest.top()["state"], "running");
    assert_eq!(guest.sum(), sum);
    guest.bundle.exec("echo here").prints("here");
    guest.delete();
}

#[test]
fn a_damaged_store_stops_the_vm_before_the_guest_sees_a_wrong_byte() {
    for way in ways_to_wake() {
        let guest = Sleeper::start(way);
        guest.fill(2 * MIB);
        guest.put_to_sleep();
        let path = guest.store();
        let store = fs::File::options().read(true).write(true).open(&path).unwrap();
        let mut bytes = fs::read(path).unwrap();
        bytes.iter_mut().skip(2048).step_by(4096).for_each(|byte| *byte = !*byte);
        store.write_all_at(&bytes, 0).unwrap();

        guest.tell("md5sum /dev/shm/data");
        guest.bundle.await_status("stopped");
        let out = guest.bundle.read("out");
        assert!(out.contains("memory is damaged"), "{way}: {out}");
        assert!(!out.contains("/dev/shm/data") && !out.contains("Kernel panic"), "{way}: {out}");
        guest.delete();
    }
}
