use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use pvisor_blackbox::proxy::Message;

use crate::{MIB, Machine};

const LAZY: [&str; 3] = ["estargz", "zstd:chunked", "indexed"];

#[test]
fn delays_cuts_and_damage_now_and_then_are_ridden_out() {
    for format in LAZY.into_iter().chain(["gzip"]) {
        let machine = Machine::with(format);
        let (count, damaged) =
            (AtomicUsize::new(0), std::sync::Mutex::new(std::collections::HashSet::new()));
        machine.registry.proxy.set(move |request, ask| {
            let (mut answer, number) = (ask(&request), count.fetch_add(1, SeqCst));
            let middle = answer.body.len() / 2;
            let end =
                request.header("range").and_then(|range| Some(range.split_once('-')?.1.to_owned()));
            match number % 4 {
                0 => answer.body.truncate(middle),
                1 if middle > 0 && damaged.lock().unwrap().insert((request.line, end)) => {
                    answer.body[middle] ^= 1
                }
                2 => std::thread::sleep(Duration::from_millis(100)),
                _ if number % 8 == 3 => return None,
                _ => {}
            }
            Some(answer)
        });
        machine.mount();
        machine.sh("check $(seq 0 15)").ok();
    }
}

#[test]
fn bytes_that_stay_wrong_are_never_served() {
    for format in LAZY {
        let machine = Machine::with(format);
        machine.mount();
        machine.registry.proxy.set(|request, ask| {
            let mut answer = ask(&request);
            answer.body.iter_mut().skip(100).step_by(5000).for_each(|byte| *byte ^= 1);
            Some(answer)
        });
        machine.sh("cat $M/data/5").fails(1, &["Input/output error"]);
        machine.sh(r#"grep -c 'cannot read "data/5" of .* does not match its digest' $M.log"#).ok();
        machine.registry.proxy.behave();
        machine.sh("check 5").ok();
    }
}

#[test]
fn a_429_and_twenty_seconds_away_are_waited_out() {
    let machine = Machine::with("indexed");
    machine.mount();
    let began = Instant::now();
    machine.registry.proxy.set(move |request, ask| match began.elapsed().as_secs() {
        ..3 => Some(Message::answer(429, "").with("retry-after", "2")),
        3..10 => Some(Message::answer(503, "")),
        10..20 => None,
        20.. => Some(ask(&request)),
    });
    machine.sh("check 7; grep -q 'waiting for the registry' $M.log").ok();
}

#[test]
fn a_registry_that_stays_away_gives_eio_until_it_is_back() {
    let machine = Machine::with("estargz");
    machine.configure("registry_timeout = '2s'");
    machine.mount();
    machine.sh("check 1").ok();
    machine.registry.proxy.set(|_, _| None);
    machine.sh("cat $M/data/9").fails(1, &["Input/output error"]);
    machine
        .sh(r#"grep -c 'cannot read "data/9" of .* is unreachable' $M.log; ls $M/bin; check 1"#)
        .ok();
    machine.sh("pvisor image pull $I").fails(1, &["is unreachable", "registry_timeout"]);
    machine.registry.proxy.behave();
    pvisor_blackbox::eventually(Some(0), || machine.sh("check 9").code);
}

#[test]
fn a_container_that_waits_for_a_silent_registry_can_be_killed() {
    let machine = Machine::with("estargz");
    machine.configure("registry_timeout = '1h'");
    machine.mount();
    machine
        .sh("cat $M/bin/busybox >/dev/null; podman run -d --name $N --rootfs $M:O sleep 1000")
        .ok();
    machine.registry.proxy.set(|_, _| None);
    machine.registry.proxy.traffic();
    machine.sh("podman exec -d $N cat /data/9").ok();
    pvisor_blackbox::eventually(false, || machine.registry.proxy.traffic().0.is_empty());
    machine.sh("podman kill $N >/dev/null; podman wait $N; podman rm $N >/dev/null").prints("137");
    // The kernel waits for the answer to this kind of read, whatever the signal.
    machine.sh("timeout -s KILL 1 dd iflag=direct bs=4k if=$M/data/8").exits(137, "");
    machine.scene.eventually("pgrep -fc \"^dd .*$(cat mounted)\"", "0");
}

#[test]
fn a_registry_that_ignores_ranges_works() {
    for format in LAZY {
        let machine = Machine::with(format);
        let ignore =
            || machine.registry.proxy.set(|request, ask| Some(ask(&request.without("range"))));
        machine.mount();
        ignore();
        machine.sh("check 12; pvisor image umount $I; pvisor image gc --all").ok();
        // Known from the start, it costs one download and not one for each read.
        machine.mount();
        machine.registry.proxy.traffic();
        machine.sh("check $(seq 0 15)").ok();
        assert!(machine.registry.proxy.traffic().1 < MIB, "{format}");
    }
}

#[test]
fn a_mount_outlives_its_published_index() {
    let machine = Machine::with("indexed");
    machine.mount();
    let layers = machine.sh("jq -r '.content.layers[].digest' cache/names/*").ok().to_owned();
    machine.registry.proxy.set(move |request, ask| {
        let is_layer = layers.lines().any(|digest| request.path().ends_with(digest));
        Some(if is_layer { ask(&request) } else { Message::answer(404, "") })
    });
    machine.sh("check 12 3 8").ok();
}
