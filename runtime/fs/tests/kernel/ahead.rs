//! The guest runs ahead of the server, and nobody can tell. These need 512 MiB free in `$TMPDIR`.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::process::Command;

use pvisor_fs::Caching;

use crate::Machine;
use crate::guest::output;

const DROP_CACHES: &str = "echo 3 >/proc/sys/vm/drop_caches";

impl Machine {
    /// The round trips that a script takes, and the requests that it posts.
    fn cost(&self, script: &str) -> (u64, u64) {
        let totals = || {
            let counters = self.server.counters();
            (counters.requests.values().sum::<u64>(), counters.posted.values().sum::<u64>())
        };
        let before = totals();
        assert_eq!(self.sh(script), "");
        let after = totals();
        (after.0 - before.0, after.1 - before.1)
    }
}

#[test]
fn making_changing_and_removing_files_hardly_ever_waits() {
    let vm = Machine::boot(Caching::Private);
    let (waited, posted) = vm.cost(
        "mkdir top; cd top; for n in $(seq 40); do mkdir $n; echo a >$n/f; echo b >$n/f; \
         chmod 600 $n/f; ln $n/f $n/g; ln -s f $n/s; mv $n/g $n/h; [ ! -e $n/none ]; \
         [ $(cat $n/h) = b ]; rm $n/f $n/h $n/s; rmdir $n; done",
    );
    // A guest that stalls lets the server fall asleep, and then has to ask again.
    assert!(posted > 800 && waited < posted / 10, "{waited} waited, {posted} posted");
    assert_eq!(fs::read_dir(vm.dir.path().join("top")).unwrap().count(), 0);
}

#[test]
fn a_cold_tree_costs_a_round_trip_for_each_file_and_directory_and_a_warm_one_none() {
    for caching in [Caching::Private, Caching::Shared] {
        let vm = Machine::boot(caching);
        vm.on_host(
            "for d in $(seq 10); do mkdir $d; for f in $(seq 20); do echo a >$d/$f; done; done",
        );
        vm.sync();
        vm.sh("true");
        let look = "ls -lR >/dev/null; cat */* >/dev/null; for d in *; do [ ! -e $d/none ]; done";
        assert_eq!([vm.cost(look).0, vm.cost(look).0], [11 + 200, 0], "{caching:?}");
    }
}

#[test]
fn a_directory_that_the_guest_made_is_listed_without_asking_until_the_host_adds_to_it() {
    for caching in [Caching::Private, Caching::Shared] {
        let vm = Machine::boot(caching);
        let listings = || {
            let requests = vm.server.counters().requests;
            requests
                .iter()
                .filter(|(name, _)| name.starts_with("READDIR"))
                .map(|(_, n)| n)
                .sum::<u64>()
        };
        vm.sh("mkdir -p d/sub large; cd d; touch a b; rm a; ln -s b c; cd ../large; seq 900 | xargs touch");
        let before = listings();
        assert_eq!(vm.sh("ls -aF d"), "./\n../\nb\nc@\nsub/");
        assert_eq!(listings(), before, "{caching:?}");

        vm.on_host("touch d/new");
        vm.sync();
        assert_eq!(vm.sh("ls d; ls large | wc -l; rm -r d large; ls"), "b\nc\nnew\nsub\n900");
    }
}

/// Commands on a few names, so that they meet. Each prints whether it worked.
fn random_script(random: &mut fastrand::Rng) -> String {
    let path = |random: &mut fastrand::Rng| {
        let depth = random.usize(1..=2);
        (0..depth).map(|_| random.char('a'..='c').to_string()).collect::<Vec<_>>().join("/")
    };
    let command = |_| {
        let (one, other, size) = (path(random), path(random), random.u32(..3000));
        let command = match random.u8(..15) {
            0 | 1 => format!("mkdir {one}"),
            2 => format!("rmdir {one}"),
            3 => format!("(seq {size} >{one})"),
            4 => format!("(echo {size} >>{one})"),
            5 => format!("(echo {size} 1<>{one})"),
            6 => format!("rm {one}"),
            7 | 8 => format!("mv -T {one} {other}"),
            9 => format!("ln -T {one} {other}"),
            10 => format!("ln -sT none/{size} {one}"),
            11 => format!("chmod {:o} {one}", size | 0o700),
            12 => format!("chown -h {size}:{} {one}", size % 7),
            13 => format!("truncate -s {} {one}", size * (size % 2)),
            _ => format!("cp -T {one} {other}"),
        };
        format!("{command} 2>/dev/null && echo y || echo n")
    };
    (0..25).map(command).collect::<Vec<_>>().join("; ")
}

#[test]
fn random_work_ends_as_on_the_host_and_survives_the_caches() {
    const TREE: &str = "find . ! -type d | sort | xargs -r stat -c '%N %A %u:%g %h %s'; \
        find . -mindepth 1 -type d | sort | xargs -r stat -c '%n %A %u:%g'; \
        find . -type f | sort | xargs -r md5sum";
    const STAMPS: &str = "find . | sort | xargs stat -c '%n %i %y %z'";
    let natively = |dir: &std::path::Path, script: &str| {
        let mut shell = Command::new("/bin/busybox");
        shell.args(["sh", "-c", &format!("umask 22; {script}")]).env("PATH", "").current_dir(dir);
        String::from_utf8(output(&mut shell)).unwrap().trim_end().to_owned()
    };
    for caching in [Caching::Private, Caching::Shared] {
        let (vm, model) = (Machine::boot(caching), tempfile::tempdir().unwrap());
        let mut random = fastrand::Rng::with_seed(7);
        for round in 0..8 {
            let script = format!("umask 22; {}; {TREE}", random_script(&mut random));
            assert_eq!(vm.sh(&script), natively(model.path(), &script), "round {round}: {script}");
            assert_eq!(natively(vm.dir.path(), TREE), natively(model.path(), TREE), "{script}");
            if round % 2 == 1 {
                let cached = vm.sh(&format!("{STAMPS}; {TREE}"));
                assert_eq!(vm.sh(&format!("{DROP_CACHES}; {STAMPS}; {TREE}")), cached);
            }
        }
        assert_eq!(vm.server.counters().lost, 0);
    }
}

#[test]
fn a_file_is_on_the_host_with_its_mtime_before_the_guest_speaks_of_it() {
    let vm = Machine::boot(Caching::Private);
    let script = "cd /m/e; for n in $(seq 300); do echo $n >t; mv t $n; echo $n; done";
    for name in BufReader::new(vm.guest.start_sh(script)).lines().map(Result::unwrap) {
        assert_eq!(fs::read_to_string(vm.dir.path().join(&name)).unwrap(), name + "\n");
    }
    let mut on_host = Command::new("/bin/busybox");
    on_host.args(["stat", "-c", "%y", "150"]).env("TZ", "UTC").current_dir(&vm.dir);
    assert_eq!(vm.sh("stat -c %y 150").as_bytes(), output(&mut on_host).trim_ascii_end());
}

#[test]
fn posted_and_awaited_writes_have_their_mtimes_in_order() {
    let vm = Machine::boot(Caching::Private);
    let large = "dd if=/dev/zero of=$n.b bs=200k count=1 status=none";
    let script =
        format!("for n in $(seq 30); do echo a >$n.a; {large}; echo c >$n.c; done; echo done");
    assert_eq!(vm.sh(&script), "done");
    let names = (1..=30).flat_map(|n| ["a", "b", "c"].map(|kind| format!("{n}.{kind}")));
    let times: Vec<_> = names
        .map(|name| fs::metadata(vm.dir.path().join(name)).unwrap().modified().unwrap())
        .collect();
    assert!(times.is_sorted(), "{times:?}");
}

#[test]
fn a_guest_that_is_told_of_a_change_to_a_volume_sees_it() {
    let vm = Machine::boot(Caching::Shared);
    let script = "cd /m/e; while read n; do read a <same; read b <$n; echo $a $b; \
                  [ ! -e $((n + 1)) ] || :; done";
    let mut guest = BufReader::new(vm.guest.start_sh(script));
    for n in 100..400 {
        for name in ["same", &n.to_string()] {
            fs::write(vm.dir.path().join(name), format!("{n}\n")).unwrap();
        }
        guest.get_mut().write_all(format!("{n}\n").as_bytes()).unwrap();
        assert_eq!(guest.by_ref().lines().next().unwrap().unwrap(), format!("{n} {n}"));
    }
}

#[test]
fn a_file_that_the_host_keeps_replacing_is_always_read_whole() {
    let vm = Machine::boot(Caching::Shared);
    vm.on_host("echo whole >f");
    let script = "cd /m/e; for n in $(seq 600); do read a <f; [ $a = whole ]; done; echo done";
    let reader = vm.guest.start_sh(script);
    std::thread::scope(|scope| {
        let said = scope.spawn(|| crate::guest::read_all(reader));
        while !said.is_finished() {
            fs::write(vm.dir.path().join("t"), "whole\n").unwrap();
            fs::rename(vm.dir.path().join("t"), vm.dir.path().join("f")).unwrap();
            std::thread::sleep(std::time::Duration::from_millis(20));
        }
        assert_eq!(String::from_utf8(said.join().unwrap()).unwrap(), "done\n");
    });
}

#[test]
fn a_disk_that_has_filled_up_meanwhile_fails_the_write_itself() {
    crate::enter_private_mounts();
    let vm = Machine::boot(Caching::Private);
    vm.on_host("mkdir disk; mount -t tmpfs -o size=1g t disk");
    let disk = fs::File::open(vm.dir.path().join("disk")).unwrap();
    vm.server.export("disk", disk.into(), false).unwrap();
    assert!(vm.cost("cd /m/disk; for n in $(seq 50); do echo a >$n; done").1 > 100);

    vm.on_host("mount -o remount,size=400k disk");
    vm.sync();
    let filled =
        vm.sh("cd /m/disk; n=50; while echo a >$((n + 1)); do n=$((n + 1)); done; echo $n");
    assert!(filled.ends_with("No space left on device\n100"), "{filled}");
    assert_eq!(vm.server.counters().lost, 0);
    vm.on_host("[ -s disk/100 ]; umount -l disk");
}
