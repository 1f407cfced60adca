//! Containers that live through half an hour of everything, while others come and go.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use pvisor_blackbox::{on_kvm, setting};
use serde_json::json;

use crate::Yard;
use crate::footprint::Footprint;
use crate::lifecycles::lifecycle;

/// The host is measured after each. The first two fill caches.
const PERIODS: u32 = 10;

/// It keeps 8 MiB in its memory, and serves the volume on loopback.
const RESIDENT: &str =
    "head -c 8000000 /dev/urandom >/dev/shm/held; md5sum /dev/shm/held >/held.md5
    httpd -p 8080 -h /v; echo up; exec sleep 99999";

/// Each prints nothing unless something is wrong. `$K` is new each time.
const STEPS: &[&str] = &[
    "rt exec $ID sh -ec 'mkdir /d$0; cd /d$0; for n in $(seq 100); do echo $0 >$n; done; mv /d$0 /e$0' $K
    [ $(cat $ID/rootfs/e$K/* | grep -cx $K) = 100 ]; rm -r $ID/rootfs/e$K",
    "seq $K $((K + 20000)) >v/$K; rt exec $ID sh -c 'cp /v/$0 /v/$0.copy; rm /v/$0' $K
    seq $K $((K + 20000)) | cmp - v/$K.copy; rm v/$K.copy",
    "seq 100000 | rt exec $ID cat | cmp - <(seq 100000)",
    "seq $K >v/$K; nsenter -n -t $(rt state $ID | jq .pid) rootfs/bin/wget -qO- 127.0.0.1:8080/$K | cmp - v/$K; rm v/$K",
    "rt pause $ID; rt resume $ID; rt update --pids-limit $((100 + K % 100)) $ID; rt events --stats $ID >/dev/null",
    "rt offload $ID; ((K % 2)) || rt wake $ID; rt exec $ID md5sum -sc /held.md5",
    "rt exec -d --pid-file io/$K $ID sleep 9999 >/dev/null; kill -KILL $(<io/$K); rm io/$K",
    "rt checkpoint --leave-running --image-path $ID/saved $ID",
    FORK,
];

/// It leaves the parent up to 16 layers of memory, until a rollback.
const FORK: &str = "rt fork --share-volumes $ID f$K; rt exec f$K sh -c 'md5sum -sc /held.md5 && rm /held.md5'; rt delete --force f$K";

/// It replaces the monitor, and would hide what that leaks. So only `b` forks and rolls back.
const ROLL_BACK: &str = "rt checkpoint --leave-running --image-path $ID/saved $ID
    rt exec $ID rm /dev/shm/held /held.md5; rt rollback $ID $ID/saved";

const SANDBOX: &str =
    "mkdir p$K; cd p$K; rt sandbox --name s$K -- sh -c \"echo $K >file\" 2>/dev/null
    rt apply s$K >/dev/null; [ $(<file) = $K ]; rt drop s$K; cd ..; rm -r p$K; ls stages/stages";

#[test]
fn nothing_fails_or_grows_in_a_mixed_soak() {
    assert!(on_kvm(), "the soak forks and rolls back, which takes the kvm engine");
    let (yard, residents) = (Yard::new(), ["a", "b"]);
    let period = Duration::from_secs(setting("PVISOR_SOAK_SECONDS", 1800)) / PERIODS;
    let seed = setting("PVISOR_SOAK_SEED", 1);
    for id in residents {
        yard.bundle(id, RESIDENT, |spec| spec["root"] = json!({"path": "rootfs"}));
        let start = "cp -a rootfs $ID; rt run -d -b $ID $ID >io/$ID 2>&1
            until [ -s io/$ID ]; do sleep 0.2; done; cat io/$ID";
        yard.sh(id, start).prints("up");
    }
    let count = AtomicU64::new(0);
    let take = |id: &str, step: &str| {
        if (id, step) == ("a", FORK) {
            return;
        }
        let number = count.fetch_add(1, Ordering::Relaxed) + 1;
        yard.sh(id, &format!("K={number}; {step}")).prints("");
    };
    // Everything happens once before anything is measured.
    residents.iter().for_each(|id| STEPS.iter().for_each(|step| take(id, step)));
    lifecycle(&yard, 0);

    let (mut random, mut footprints) = (fastrand::Rng::with_seed(seed), Vec::new());
    for number in 1..=PERIODS {
        let (end, take) = (Instant::now() + period, &take);
        std::thread::scope(|scope| {
            for id in residents {
                let mut random = random.fork();
                scope.spawn(move || {
                    while Instant::now() < end {
                        take(id, STEPS[random.usize(..STEPS.len())]);
                    }
                });
            }
            take("-", SANDBOX);
            while Instant::now() < end {
                lifecycle(&yard, count.fetch_add(1, Ordering::Relaxed) + 1);
            }
        });
        take("b", ROLL_BACK);
        residents
            .iter()
            .for_each(|id| take(id, "rt exec $ID md5sum -sc /held.md5; rt offload $ID"));
        let now = Footprint::of(&yard);
        eprintln!("after period {number}, {count:?} steps: {now}");
        footprints.push(now);
    }
    footprints[2..].iter().for_each(|later| later.assert_no_more_than(&footprints[1]));
    let end = "rt delete --force a; rt delete --force b; rt list -q; find store -mindepth 1 ! -name forks";
    yard.sh("-", end).prints("");
}
