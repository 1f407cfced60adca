use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use pvisor_blackbox::{Bundle, eventually, on_kvm};
use serde_json::json;

use super::{call_with_settings, corrupt, inspect, now, truncate, write_settings};

/// A container whose shell reads the FIFO `in` and writes the file `out`. It has a volume.
struct Shell {
    bundle: Bundle,
}

impl Shell {
    /// On the emulated engine there is none, once this has seen that a checkpoint is refused.
    #[track_caller]
    fn start(settings: &str) -> Option<Self> {
        let bundle = Bundle::running("exec sh")
            .with("/linux/readonlyPaths", json!([]))
            .with_volume(&["bind"]);
        write_settings(&bundle, settings);
        bundle.sh("mkfifo in; PVISOR_CONFIG=$PWD/settings.toml rt run -d $ID <>in >out 2>&1 || { cat out >&2; exit 1; }").ok();
        let shell = Self { bundle };
        if on_kvm() {
            return Some(shell);
        }
        assert_refused_as_emulated(&shell.bundle);
        assert_eq!(shell.ask("echo alive"), "alive");
        None
    }

    #[track_caller]
    fn ask(&self, script: &str) -> String {
        super::ask(&self.bundle, script)
    }

    /// Takes a checkpoint, which ends the container.
    #[track_caller]
    fn checkpoint(&self, directory: &str) {
        self.bundle.call(&["checkpoint", "--image-path", directory, "ID"]).ok();
        eventually(false, || self.bundle.call(&["state", "ID"]).stdout.contains("running"));
        self.delete();
    }

    #[track_caller]
    fn delete(&self) {
        self.bundle.call(&["delete", "--force", "ID"]).ok();
        self.bundle.assert_nothing_left_behind();
    }

    /// The streams are new ones, under the old names.
    #[track_caller]
    fn restore(&self, directory: &str) {
        let restore = format!("rt restore -d --image-path {directory} --pid-file pid $ID");
        self.bundle
            .sh(&format!(
                "rm in out; mkfifo in; {restore} <>in >out 2>&1 || {{ cat out >&2; exit 1; }}"
            ))
            .ok();
    }
}

#[track_caller]
fn assert_refused_as_emulated(bundle: &Bundle) {
    bundle.call(&["checkpoint", "--image-path", "saved", "ID"]).fails(1, &["emulated engine"]);
    assert!(!bundle.path("saved/inventory.img").exists());
    assert_eq!(inspect(bundle)["origin"], "boot");
}

#[test]
fn memory_files_locks_and_listeners_survive_and_execs_end() {
    let Some(shell) = Shell::start("") else { return };
    let bundle = &shell.bundle;
    // Busybox has no flock.
    bundle
        .sh("cp -L --parents /usr/bin/flock $(ldd /usr/bin/flock | grep -o '/[^ ]*') rootfs")
        .ok();
    let prepare = "word=remembered; head -c 2000000 /dev/urandom >/dev/shm/data
        seq 3 >/lines; exec 3</lines; read first <&3
        echo root >/gone; echo volume >/v/gone; exec 4</gone 5</v/gone; rm /gone /v/gone
        exec 6>/v/lock 7>/v/log; /usr/bin/flock 6; echo before >&7
        httpd -p 127.0.0.1:8080 -h /etc 6>&- 7>&-";
    assert_eq!(shell.ask(prepare), "");
    let sum = shell.ask("md5sum /dev/shm/data");
    bundle.call(&["exec", "--detach", "ID", "sleep", "9999"]).ok();
    let try_lock = || bundle.sh("flock -n volume/lock true").code;
    assert_eq!(try_lock(), Some(1));

    shell.checkpoint("saved");
    assert_eq!(try_lock(), Some(0));
    bundle
        .sh("stat -c '%a %n' saved/* | sed 's/-.*[.]/-*./' | sort -u")
        .prints("600 saved/files-*.img\n600 saved/inventory.img\n600 saved/memory-*.img");
    // An engine's restored root has new inodes.
    bundle.sh("mv rootfs old; cp -a old rootfs; rm -r old").ok();
    shell.restore("saved");

    let state = bundle.state();
    assert_eq!(
        (&state["status"], state["pid"].to_string()),
        (&json!("running"), bundle.read("pid"))
    );
    assert_eq!(inspect(bundle)["origin"], "checkpoint");
    assert_eq!(
        shell.ask("echo $word $first; md5sum /dev/shm/data"),
        format!("remembered 1\n{sum}")
    );
    // Without its cache, the guest has to ask the host.
    let read = "echo 3 >/proc/sys/vm/drop_caches; cat <&3; cat <&4; cat <&5; ls /v";
    assert_eq!(shell.ask(read), "2\n3\nroot\nvolume\nlock\nlog");
    assert_eq!(try_lock(), Some(1));
    assert_eq!(shell.ask("echo after >&7; exec 6>&- 7>&-"), "");
    assert_eq!(bundle.read("volume/log"), "before\nafter\n");
    eventually(Some(0), try_lock);
    bundle.exec("wget -qO- 127.0.0.1:8080/group | head -n1; exit 3").exits(3, "root:x:0:");
    eventually("", || shell.ask("pidof sleep"));

    bundle.sh("echo exit >in").ok();
    bundle.await_status("stopped");
    shell.delete();
}

#[test]
fn a_container_left_running_goes_on_and_each_restore_has_fresh_randomness_and_the_right_time() {
    let Some(shell) = Shell::start("") else { return };
    let bundle = &shell.bundle;
    shell.ask("step=saved");
    // containerd pauses a container for its checkpoint.
    bundle.sh("rt pause $ID; rt checkpoint --leave-running --image-path saved $ID").ok();
    assert_eq!(bundle.state()["status"], "paused");
    bundle.call(&["resume", "ID"]).ok();
    assert_eq!(shell.ask("echo $step; step=later"), "saved");
    std::thread::sleep(Duration::from_secs(3));

    let random = [(); 2].map(|()| {
        shell.delete();
        let before = now();
        shell.restore("saved");
        let answer = shell.ask("head -c16 /dev/urandom | md5sum; date +%s; echo $step");
        let [random, time, step] = answer.lines().collect::<Vec<_>>().try_into().unwrap();
        assert!((before - 1..=now()).contains(&time.parse().unwrap()), "{time} after {before}");
        assert_eq!(step, "saved");
        random.to_owned()
    });
    assert_ne!(random[0], random[1]);
}

#[test]
fn sockets_on_a_volume_are_bound_on_the_host_again() {
    let Some(shell) = Shell::start("") else { return };
    let socket = shell.bundle.path("volume/log.sock");
    let log = |text: &str| {
        let sender = std::os::unix::net::UnixDatagram::unbound().unwrap();
        sender.send_to(text.as_bytes(), &socket).is_ok()
    };
    shell.ask("ln -s /v/log.sock /dev/log; syslogd -O /v/messages");
    eventually(true, || log("before"));
    shell.checkpoint("saved");
    shell.restore("saved");

    assert!(log("from the host"));
    shell.ask("logger from the guest");
    let has = |text| shell.bundle.read("volume/messages").contains(text);
    eventually([true; 2], || ["from the host", "from the guest"].map(has));
}

#[test]
fn each_byte_of_output_goes_to_one_caller_and_a_stalled_reader_fails_the_checkpoint() {
    let bundle = Bundle::running("seq 300000");
    bundle.sh("mkfifo pipe; rt run -d $ID </dev/null 1<>pipe 2>log").ok();
    if !on_kvm() {
        return assert_refused_as_emulated(&bundle);
    }
    let mut pipe = File::open(bundle.path("pipe")).unwrap();
    let mut before = vec![0; 100_000];
    pipe.read_exact(&mut before).unwrap();
    bundle.sh("rt checkpoint --image-path saved $ID").fails(1, &["nobody reads its output"]);

    // Slowly enough for the program to be in the middle of its output.
    let reader = std::thread::spawn(move || {
        while pipe.by_ref().take(32 << 10).read_to_end(&mut before).unwrap() > 0 {
            std::thread::sleep(Duration::from_millis(150));
        }
        String::from_utf8(before).unwrap()
    });
    bundle.sh("rt checkpoint --image-path saved $ID").ok();
    let before = reader.join().unwrap();
    bundle.sh("rt restore --image-path saved $ID </dev/null >after").ok();

    let (after, wanted) = (bundle.read("after"), (1..=300_000).map(|n| format!("{n}\n")));
    assert!(!after.is_empty() && before + &after == wanted.collect::<String>());
    bundle.assert_nothing_left_behind();
}

/// Takes a checkpoint of each restored container, in two directories by turns.
fn chain(settings: &str, links: usize) {
    let Some(shell) = Shell::start(settings) else { return };
    shell.ask("echo unlinked >/gone; exec 3</gone; rm /gone; (while :; do usleep 50000; done) &");
    let mut wanted = String::new();
    for link in 0..links {
        shell.ask(&format!("links=${{links}}{link}; head -c 500000 /dev/urandom >/dev/shm/{link}"));
        let sums = shell.ask("md5sum /dev/shm/*");
        let directory = ["even", "odd"][link % 2];
        shell.checkpoint(directory);
        shell.restore(directory);
        wanted += &link.to_string();
        assert_eq!(shell.ask("echo $links; md5sum /dev/shm/*"), format!("{wanted}\n{sums}"));
    }
    assert_eq!(
        shell.ask("echo 3 >/proc/sys/vm/drop_caches; cat <&3; kill $! && echo ran"),
        "unlinked\nran"
    );
}

#[test]
fn a_restored_container_can_be_checkpointed_again() {
    chain("", 2);
}

#[test]
#[ignore = "long: runs in make test-full"]
fn a_long_chain_works_from_a_large_guest_that_was_booted() {
    chain("templates = false\nmemory = '5GiB'\nvcpus = 3", 8);
}

#[test]
fn a_terminal_keeps_its_modes_and_takes_the_new_callers_size() {
    let workload = r#"stty -echo; echo ready; until [ "$(stty size 2>&1)" = '31 97' ]; do sleep 0.1; done
        echo resized; read line; echo "read $line on $(tty)"; exit 5"#;
    let bundle = Bundle::running(workload).with("/process/terminal", true);
    bundle.sh("mkfifo keys; SHELL=$BASH script -qec 'rt run $ID' /dev/null <>keys >before &").ok();
    eventually("ready\r\n", || bundle.read("before"));
    if !on_kvm() {
        return assert_refused_as_emulated(&bundle);
    }
    bundle.call(&["checkpoint", "--image-path", "saved", "ID"]).ok();
    // A foreground run deletes its container.
    eventually(false, || bundle.path("state").join(&bundle.id).exists());
    let restore = "mkfifo typed; exec 3<>typed
        SHELL=$BASH script -qec 'stty rows 31 cols 97; rt restore --image-path saved $ID' /dev/null <&3 >after &
        until [ -s after ]; do sleep 0.1; done; echo word >&3; status=0; wait $! || status=$?; cat after; exit $status";
    bundle.sh(restore).exits(5, "resized\r\nread word on /dev/pts/0\r");
    bundle.assert_nothing_left_behind();
}

#[test]
fn a_truncated_corrupt_or_foreign_checkpoint_is_refused_before_the_guest_runs() {
    fn of_format_999(path: &Path) {
        let file = File::options().write(true).open(path).unwrap();
        file.write_all_at(&999_u32.to_le_bytes(), 8).unwrap();
    }
    let Some(shell) = Shell::start("") else { return };
    let bundle = &shell.bundle;
    let prepare = "head -c 100000 /dev/urandom >/gone; exec 3</gone; rm /gone
        (until [ -e /v/armed ]; do usleep 10000; done; touch /v/ran) &";
    shell.ask(prepare);
    shell.checkpoint("good");
    bundle.write("volume/armed", "");

    for (prefix, damage, cause) in [
        ("inventory", truncate as fn(&Path), "is damaged"),
        ("inventory", corrupt, "is damaged"),
        ("inventory", of_format_999, "has format 999"),
        ("inventory", |path| fs::write(path, "written by CRIU").unwrap(), "spoilt"),
        ("inventory", |path| fs::remove_file(path).unwrap(), "spoilt"),
        ("memory-", truncate, "is damaged"),
        ("memory-", corrupt, "is damaged"),
        ("memory-", |path| fs::remove_file(path).unwrap(), "memory-"),
        ("files-", truncate, "is damaged"),
        ("files-", corrupt, "is damaged"),
    ] {
        let largest =
            format!("rm -rf spoilt; cp -a good spoilt; ls -S spoilt/{prefix}* | head -n1");
        damage(&bundle.path(bundle.sh(&largest).ok()));
        bundle.call(&["restore", "--detach", "--image-path", "spoilt", "ID"]).fails(1, &[cause]);
        bundle.assert_nothing_left_behind();
        assert!(!bundle.path("volume/ran").exists(), "the guest ran with a bad {prefix}");
    }
    shell.restore("good");
    eventually(true, || bundle.path("volume/ran").exists());
}

#[test]
fn a_full_disk_leaves_the_container_running_and_the_earlier_checkpoint_intact() {
    let Some(shell) = Shell::start("") else { return };
    let bundle = &shell.bundle;
    shell.ask("step=first");
    let script = r#"
        mkdir disk; mount --no-mtab -t tmpfs none disk
        rt checkpoint --leave-running --image-path disk/saved $ID
        mount --no-mtab -o remount,size=$(($(du -sk disk | cut -f1) + 256))k disk
        before=$(ls -Ali disk/saved)
        echo step=second >in
        rt checkpoint --image-path disk/saved $ID || echo "failed with $?"
        diff <(echo "$before") <(ls -Ali disk/saved)
        cp -a disk/saved ."#;
    bundle.write("script", script);
    let out = bundle.sh("unshare -m bash -eu script");
    out.prints("failed with 1");
    assert!(out.stderr.contains("no space left"), "{out:#?}");
    assert_eq!(shell.ask("echo $step"), "second");
    shell.delete();
    shell.restore("saved");
    assert_eq!(shell.ask("echo $step"), "first");
}

#[test]
fn a_missed_deadline_leaves_the_container_running() {
    const HURRIED: &str = "snapshot_timeout = '1ms'";
    let Some(shell) = Shell::start(HURRIED) else { return };
    let bundle = &shell.bundle;
    let sum = shell.ask("head -c 4000000 /dev/urandom | tee /dev/shm/data | md5sum");
    call_with_settings(bundle, HURRIED, &["checkpoint", "--image-path", "saved", "ID"])
        .fails(1, &["snapshot_timeout"]);
    assert_eq!(fs::read_dir(bundle.path("saved")).into_iter().flatten().count(), 0);
    assert_eq!(shell.ask("echo written >/v/file; md5sum </dev/shm/data"), sum);
    bundle.exec("cat /v/file").prints("written");
}

#[test]
fn containers_that_share_a_vm_are_refused() {
    let Some(shell) = Shell::start("") else { return };
    let first = &shell.bundle;
    let network = format!("/proc/{}/ns/net", first.state()["pid"]);
    let namespaces = json!([{"type": "mount"}, {"type": "pid"}, {"type": "uts"}, {"type": "ipc"}, {"type": "network", "path": network}]);
    let second = Bundle::idle().with("/linux/namespaces", namespaces);
    std::os::unix::fs::symlink(first.path("state"), second.path("state")).unwrap();
    let second = second.started();
    for bundle in [first, &second] {
        bundle.call(&["checkpoint", "--image-path", "saved", "ID"]).fails(1, &["share"]);
        assert!(!bundle.path("saved/inventory.img").exists());
    }
    assert_eq!(shell.ask("echo alive"), "alive");
}
