use pvisor_blackbox::{Bundle, eventually};
use serde_json::json;

use super::Family;

#[test]
fn children_go_on_from_the_parent_each_by_itself_and_outlive_it() {
    let Some(family) = Family::start() else { return };
    let prepare = "word=remembered; head -c 3000000 /dev/urandom >/dev/shm/data
        mkdir /w; seq 3 >/w/lines; exec 3</w/lines; read line <&3; echo kept >/w/kept; echo gone >/w/gone
        exec 4</w/gone 5>>/w/log; rm /w/gone; httpd -p 127.0.0.1:8080 -h /w; md5sum /dev/shm/data";
    let sum = family.ask("first", prepare);
    family.sh("rt update --pids-limit 77 first").ok();
    family.fork("first", "a b");

    let mut random = Vec::new();
    for (id, name) in [("first", "pvisor"), ("a", "a"), ("b", "b")] {
        let look = "echo $word $line $(hostname); cat <&3; cat <&4; md5sum /dev/shm/data
            wget -qO- 127.0.0.1:8080/kept; cat /sys/fs/cgroup/pids.max; ls /w";
        let wanted = format!("remembered 1 {name}\n2\n3\ngone\n{sum}\nkept\n77\nkept\nlines\nlog");
        assert_eq!(family.ask(id, look), wanted);
        let change = format!("word={id}; echo {id} >&5; echo {id} >/dev/shm/data; rm /w/lines");
        random.push(family.ask(id, &format!("{change}; head -c 16 /dev/urandom | md5sum")));
    }
    assert!(random[0] != random[1] && random[1] != random[2] && random[0] != random[2]);
    let places = "for id in first a b; do pid=$(rt state $id | jq .pid)
        readlink /proc/$pid/ns/net; md5sum </proc/$pid/cgroup; done | sort -u | wc -l";
    family.sh(places).prints("6");
    family.sh("rt inspect --json a | jq -r .origin; cat rootfs/w/log").prints("fork\nfirst");

    // A second fork of the parent is of the parent as it is then.
    family.fork("first", "late");
    family.sh("rt delete --force first; rm -r rootfs").ok();
    family.fork("a", "grandchild");
    family.sh("rt delete --force a").ok();
    for (id, word) in [("b", "b"), ("late", "first"), ("grandchild", "a")] {
        let look = "echo $word; cat /dev/shm/data /w/log /w/kept; ls /w";
        assert_eq!(family.ask(id, look), format!("{word}\n{word}\n{word}\nkept\nkept\nlog"));
    }
    family.sh("rt exec grandchild cat /w/log").prints("a");
    family.delete_all();
}

#[test]
fn a_fork_that_fails_leaves_the_parent_running_and_no_child() {
    let bundle = Bundle::running("exec sh").with_volume(&["bind"]);
    let refuse = json!([{"path": "/bin/sh", "args": ["sh", "-c", "! grep -q '\"id\":\"bad\"'"]}]);
    let Some(family) = Family::of(bundle.with("/hooks/createRuntime", refuse), "") else { return };
    family.ask(
        "first",
        "word=remembered; head -c 9000000 /dev/urandom >/dev/shm/data; md5sum /dev/shm/data >/sum",
    );

    family.sh("rt fork first a").fails(1, &["\"/v\"", "--share-volumes"]);
    let fork = "rt fork --share-volumes --stdio io first";
    family.sh(&format!("{fork} a first")).fails(1, &["first already exists"]);
    family.sh(&format!("{fork} a a")).fails(1, &["a is given twice"]);
    family.sh(&format!("{fork} a ../b")).fails(1, &["invalid container id"]);
    family.sh(&format!("{fork} a bad")).fails(1, &["cannot make bad", "createRuntime"]);
    family.sh("rt list -q; ls store/forks | grep -vc layer-").prints("first\n1");
    assert_eq!(family.ask("first", "echo $word; md5sum -c /sum"), "remembered\n/dev/shm/data: OK");

    family.sh(&format!("mkfifo io/a.in; {fork} a")).ok();
    family.ask("a", "echo shared >/v/note");
    assert_eq!(family.ask("first", "cat /v/note"), "shared");
    family.delete_all();
}

#[test]
#[ignore = "long"]
fn a_writable_mount_inside_a_read_only_volume_is_refused_and_a_read_only_root_is_left_alone() {
    let bundle =
        Bundle::running("exec sh").with_volume(&["rbind", "ro"]).with("/root/readonly", true);
    let family = Family::new(bundle, "");
    let run = "mount --no-mtab -t tmpfs none volume/sub; rt run -d first <>io/first.in >io/first.out 2>&1";
    family.sh(&format!("mkdir volume/sub; mkfifo io/first.in; unshare -m bash -c '{run}'")).ok();
    let cause = if pvisor_blackbox::on_kvm() { "\"/v/sub\"" } else { "emulated engine" };
    family.sh("rt fork first a").fails(1, &[cause]);
    if pvisor_blackbox::on_kvm() {
        family.checkpoint("first", "saved");
        family.sh("echo host >rootfs/added; rt rollback first saved").ok();
        assert_eq!(family.ask("first", "cat /added"), "host");
    }
    family.delete_all();
}

#[test]
#[ignore = "long"]
fn a_full_disk_or_a_killed_command_leaves_no_child() {
    let hold = "grep -q '\"id\":\"slow\"' || exit 0; touch $0/waiting; until [ -e $0/go ]; do sleep 0.1; done";
    let bundle = Bundle::running("exec sh");
    let hook = json!([{"path": "/bin/sh", "args": ["sh", "-c", hold, bundle.path("")]}]);
    let Some(family) = Family::of(bundle.with("/hooks/createRuntime", hook), "") else { return };
    family.ask("first", "head -c 9000000 /dev/urandom >/dev/shm/data; md5sum /dev/shm/data >/sum");

    let full = "mkdir -p store; unshare -m bash -c 'mount -t tmpfs -o size=6m tmpfs store; rt fork first a'";
    family.sh(full).fails(1, &["No space left", "store_dir"]);
    let fork = "$PVISOR_BIN --root state fork --stdio io first a slow &
        until [ -e waiting ]; do sleep 0.1; done; kill -KILL $!; wait || :; touch go";
    family.sh(fork).ok();
    eventually("first", || family.sh("ls state").ok().to_owned());
    assert_eq!(family.ask("first", "md5sum -c /sum"), "/dev/shm/data: OK");
    eventually("1", || family.sh("ls store/forks/*/kept | wc -l").ok().to_owned());
    family.delete_all();
}

#[test]
#[ignore = "long"]
fn a_child_and_a_rollback_keep_the_egress_policy_as_it_has_become() {
    let servers = [(); 2].map(|()| std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let [first, second] = servers.each_ref().map(|server| server.local_addr().unwrap().port());
    std::thread::spawn(move || servers.map(|it| std::thread::spawn(move || it.incoming().count())));
    let namespaces = ["pid", "ipc", "uts", "mount"].map(|kind| json!({"type": kind}));
    let bundle = Bundle::running("exec sh").with("/linux/namespaces", namespaces);
    let bundle = bundle.with("/annotations/pvisor.allow", format!("localhost:{first}"));
    let Some(family) = Family::of(bundle, "") else { return };
    let reach = format!(
        "for p in {first} {second}; do nc 127.0.0.1 $p </dev/null 2>/dev/null; echo $?; done"
    );
    assert_eq!(family.ask("first", &reach), "0\n1");
    family.checkpoint("first", "saved");
    family.sh(&format!("rt deny first localhost:{first}; rt allow first localhost:{second}")).ok();
    family.fork("first", "a");
    family.sh("rt rollback first saved").ok();
    assert_eq!(["first", "a"].map(|id| family.ask(id, &reach)), ["1\n0"; 2]);
    family.delete_all();
}
