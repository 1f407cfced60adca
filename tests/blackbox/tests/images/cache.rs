use pvisor_blackbox::eventually;

use crate::{MIB, Machine};

#[test]
fn a_pulled_image_needs_no_registry_and_another_name_for_it_no_download() {
    let machine = Machine::with("zstd:chunked");
    let damage = "find cache/*/chunks -type f | sed -n 1,3p | xargs -I{} dd if=/dev/urandom of={} bs=8 count=1 conv=notrunc";
    machine.sh(&format!("pvisor image pull $I; {damage}; pvisor image pull $I")).ok();
    machine.registry.proxy.traffic();
    machine.mount();
    machine.sh("check $(seq 0 15)").ok();
    assert_eq!(machine.registry.proxy.traffic().0, [""; 0]);
    machine.sh("pvisor image pull ${I/127.0.0.1/localhost}").ok();
    assert_eq!(machine.registry.proxy.traffic().0.len(), 1);
    machine
        .sh("pvisor image ls | awk '{ print $3, $(NF - 1) }'")
        .prints("FORMAT CACHED\nzstd:chunked 100%\nzstd:chunked 100%");
}

#[test]
fn an_image_larger_than_the_cache_is_read_whole_within_the_limit() {
    for format in ["estargz", "gzip", "zstd"] {
        let machine = Machine::with(format);
        machine.configure("image_cache_size = '16MiB'");
        machine.mount();
        machine.sh("check $(seq 0 15)").ok();
        let used = machine.sh("find cache/content-1 -type f -printf '%s\n' | jq -s add").json();
        assert!(
            (8 * MIB..=16 * MIB).contains(&(used.as_u64().unwrap() as usize)),
            "{format}: {used}"
        );
        machine.sh("pvisor image pull $I").fails(1, &["image_cache_size"]);
    }
}

#[test]
fn reading_goes_on_when_the_disk_is_full() {
    let machine = Machine::with("estargz");
    machine.sh("mount -t tmpfs -o size=2m,X-mount.mkdir full cache").ok();
    machine.mount();
    let read = machine.sh("check $(seq 0 15); grep -c 'No space left.*is not kept' $M.log");
    machine.sh("pvisor image umount $I; umount --lazy cache").ok();
    read.prints("1");
}

#[test]
fn many_mounts_at_once_are_one_and_a_crash_with_a_damaged_cache_loses_nothing() {
    let machine = Machine::with("indexed");
    machine
        .sh("for n in 1 2 3 4; do pvisor image mount $I & done | sort -u | tee mounted | wc -l")
        .prints("1");
    machine
        .sh("grep -c $M /proc/mounts; for n in 0 1 1 2 2; do check $n || echo wrong & done; wait")
        .prints("1");
    let crash = "for pid in $(pgrep -xf 'pvisor image serve'); do
            if [[ $(readlink /proc/$pid/fd/2) = $M.log ]]; then kill -KILL $pid; fi
        done
        while stat -f $M &>/dev/null; do sleep 0.1; done
        find cache/content-1 -type f -exec truncate -s 3000 {} +";
    machine.sh(crash).ok();
    assert!(machine.listed("mount").is_null());
    machine.mount();
    machine.sh("check 0 1 2").ok();
}

#[test]
fn what_the_last_start_read_is_prefetched() {
    let machine = Machine::with("estargz");
    machine.mount();
    machine.sh("check 3 11").ok();
    machine.scene.eventually("grep -l data/11 cache/starts/* | wc -l", "1");
    machine.sh("pvisor image umount $M; pvisor image gc --all").ok();
    machine.mount();
    eventually(true, || machine.listed("cached").as_f64() > Some(2.0 / 17.5));
    machine.registry.proxy.traffic();
    machine.sh("check 3 11").ok();
    assert_eq!(machine.registry.proxy.traffic().1, 0);
    assert!(machine.listed("cached").as_f64() < Some(0.2));
}

#[test]
fn the_rest_fills_in_the_background_even_if_the_cache_is_full_of_other_things() {
    let machine = Machine::with("indexed");
    machine.configure("fill_after = '1s'\nimage_cache_size = '40MiB'");
    for name in ["one", "two"] {
        machine
            .sh(&format!(
                "pvisor image pull {}",
                machine.registry.publish_data("tar", name).replace("127.0.0.1", "localhost")
            ))
            .ok();
    }
    machine.mount();
    eventually(1.0, || machine.listed("cached"));
}

#[test]
fn gc_spares_what_has_a_name_and_umount_what_a_container_uses() {
    let machine = Machine::with("estargz");
    machine.mount();
    machine.sh("podman run -d --name $N --rootfs $M:O sleep 1000").ok();
    machine.sh("pvisor image gc --all --json | jq .freed").prints("0");
    machine.sh("pvisor image gc $I").fails(1, &["is mounted"]);
    machine
        .sh("pvisor image umount $I; [ ! -e $M ]; pvisor image gc --json | jq .freed")
        .prints("0");
    machine.sh("pvisor image umount $I").fails(1, &["is not mounted"]);
    machine.sh("pvisor image gc --json $I | jq .used").prints("0");
    machine.sh("podman exec $N sh -c 'grep /6$ data/sums | sha256sum -c'").prints("data/6: OK");
}

#[test]
fn a_terminal_shows_progress() {
    let machine = Machine::with("gzip");
    let shown = machine.sh(r#"TERM=xterm PVISOR_CONFIG=$PWD/config.toml in_terminal "stty cols 100; $PVISOR_BIN image pull $I""#);
    assert!(shown.ok().contains("layer ") && shown.ok().contains("/16.0"), "{shown:#?}");
}
