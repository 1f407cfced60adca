use pvisor_blackbox::Bundle;

use super::super::corrupt;
use super::Family;

const LOOK: &str =
    "echo $word; cat /dev/shm/note /w/*; wget -qO- 127.0.0.1:8080/a; md5sum -c /sums";

#[test]
fn memory_and_files_return_together_and_a_later_checkpoint_stores_only_changes() {
    let Some(family) = Family::of(Bundle::running("exec sh").with_volume(&["bind"]), "") else {
        return;
    };
    let step =
        |word| format!("word={word}; echo {word} | tee /dev/shm/note /w/a /w/{word} >/v/last");
    let prepare = "mkdir /w; httpd -p 127.0.0.1:8080 -h /w
        for f in /big /dev/shm/big; do head -c 12000000 /dev/urandom >$f; md5sum $f >>/sums; done";
    let wanted = |text: &str| format!("{}\n/big: OK\n/dev/shm/big: OK", text.replace(' ', "\n"));
    family.ask("first", &format!("{prepare}; {}", step("one")));
    family.checkpoint("first", "one");
    family.ask("first", &step("two"));
    family.checkpoint("first", "two");
    let added = family.sh("du -sm one two | tail -n1 | cut -f1").ok().parse::<u32>().unwrap();
    assert!(added < 10, "the second checkpoint takes {added} MiB");

    let pid = family.sh("rt state first | jq .pid").ok().to_owned();
    family.ask("first", &format!("{}; killall httpd; rm /big /dev/shm/big", step("three")));
    family.sh("rt rollback first one").prints("");
    assert_eq!(family.ask("first", LOOK), wanted("one one one one one"));
    family
        .sh("rt state first | jq .pid; ls rootfs/w; cat volume/last")
        .prints(&format!("{pid}\na\none\nthree"));

    // Also forward, to one that has outlived the checkpoint that it shares its data with.
    family.sh("rm -r one; rt pause first; rt rollback first two; rt resume first").prints("");
    assert_eq!(family.ask("first", LOOK), wanted("two two two one two two"));
    family.sh("rt exec first cat /w/a; echo 'exit 3' >io/first.in").prints("two");
    pvisor_blackbox::eventually("stopped", || family.sh("rt state first").json()["status"].clone());
    family.delete_all();
}

#[test]
#[ignore = "long"]
fn a_guests_odd_files_neither_stop_a_rollback_nor_lose_a_mount() {
    let bundle = Bundle::running("exec sh").with_volume(&["bind"]);
    bundle.sh("sed -i 's,\"/v\",\"/srv/v\",' config.json; echo kept >volume/note").ok();
    let Some(family) = Family::of(bundle, "") else { return };
    family.ask("first", "word=saved; trap 'echo signalled >/got' USR1");
    family.checkpoint("first", "saved");
    let deep = "(n=$(printf %0200d 0); for _ in $(seq 22); do mkdir $n; cd -P $n 2>/dev/null || break; done)";
    family.ask("first", &format!("{deep}; mv /srv /moved"));
    let bare = family.sh("rt checkpoint --leave-running --image-path bare first");
    assert!(bare.code == Some(0) && bare.stderr.contains("holds no files"), "{bare:#?}");
    family.sh("rt rollback first saved").fails(1, &["\"/srv/v\" is no longer there"]);

    family.ask("first", "mv /moved /srv");
    let signalled = "rt --debug --log log rollback first saved &
        until grep -qs files-reverted log; do sleep 0.05; done; kill -USR1 $(rt state first | jq .pid); wait $!";
    family.sh(signalled).ok();
    pvisor_blackbox::eventually("signalled", || family.ask("first", "cat /got"));
    assert_eq!(family.ask("first", "cat /srv/v/note; ls / | grep -c 000"), "kept\n0");

    // Its own rootfs suits it, whatever has become of the image's files there.
    family.ask("first", "echo changed >/etc/passwd");
    let again = "rt delete --force first; rt restore -d --files --image-path saved first <>io/first.in >>io/first.out 2>&1";
    family.sh(again).ok();
    assert_eq!(family.ask("first", "head -c 5 /etc/passwd; echo; echo $word"), "root:\nsaved");
    family.delete_all();
}

#[test]
#[ignore = "long"]
fn a_checkpoint_that_does_not_fit_is_refused_and_the_container_runs_on() {
    let Some(family) = Family::start() else { return };
    family.ask("first", "head -c 9000000 /dev/urandom >/big");
    family.checkpoint("first", "saved");
    family.ask("first", "word=later; rm /big");
    family.sh("rt checkpoint --leave-running --no-files --image-path bare first").ok();
    family.sh("rt rollback first bare").fails(1, &["holds no files", "--files"]);
    family.sh("rt rollback first absent").fails(1, &["no inventory.img"]);
    for kind in ["memory", "pack", "listing"] {
        let part =
            family.sh(&format!("rm -rf bad; cp -r saved bad; ls bad/{kind}-*")).ok().to_owned();
        corrupt(&family.bundle.path(part));
        family.sh("rt rollback first bad").fails(1, &["damaged"]);
    }
    family.sh("sed -i s,/first,/other, config.json").ok();
    family.run("other");
    family.sh("rt rollback other saved").fails(1, &["another container"]);
    family
        .sh("sed -i 's/^vcpus.*/vcpus = 1/' settings.toml; sed -i s,/other,/small, config.json")
        .ok();
    family.run("small");
    family.sh("rt rollback small saved").fails(1, &["VM of 2 vCPUs", "has 1 vCPUs"]);
    assert_eq!(
        family.ask("first", "echo $word; ls /big"),
        "later\nls: /big: No such file or directory"
    );
    family.delete_all();
}
