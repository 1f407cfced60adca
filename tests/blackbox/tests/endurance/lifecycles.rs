//! Containers that come and go, eight at a time.

use std::ops::Range;
use std::sync::Mutex;
use std::time::Instant;

use pvisor_blackbox::{PATIENCE, on_kvm, setting};

use crate::Yard;
use crate::footprint::Footprint;

const AT_ONCE: u64 = 8;

/// One container from its creation to its removal. The number decides how it goes.
pub fn lifecycle(yard: &Yard, number: u64) {
    let id = &format!("c{number}");
    let (work, idle) = (format!("echo {id} | tee /v/{id}"), "exec sleep 9999");
    let stopped = "until rt state $ID | grep -q stopped; do sleep 0.2; done";
    let (command, script) = match number % 25 {
        0 => (String::new(), format!("podman run --rm -v $PWD/v:/v busybox sh -c '{work}'")),
        1..=4 => (
            idle.into(),
            format!(
                "rt create -b $ID $ID >io/$ID; rt start $ID; rt exec $ID sh -c '{work}'
                rt kill $ID KILL; {stopped}; rt delete $ID; rm io/$ID"
            ),
        ),
        5..=8 => (
            format!("{work}; {idle}"),
            "rt run -d -b $ID $ID >io/$ID; until [ -s io/$ID ]; do sleep 0.2; done
            rt pause $ID; rt delete --force $ID; cat io/$ID; rm io/$ID"
                .into(),
        ),
        _ => (format!("{work}; exit 7"), "rt run -b $ID $ID || [ $? = 7 ]".into()),
    };
    yard.bundle(id, &command, |_| ());
    let began = Instant::now();
    let out = yard.sh(id, &format!("{script}\ncat v/$ID; rm -r $ID v/$ID"));
    if began.elapsed() > PATIENCE / 4 {
        eprintln!("{id} took {:.0?}, and {PATIENCE:?} count as a hang", began.elapsed());
    }
    out.prints(&format!("{id}\n{id}"));
    assert_eq!(out.stderr, "", "{id}");
}

fn run_all(yard: &Yard, numbers: Range<u64>) {
    let numbers = Mutex::new(numbers);
    let next = || numbers.lock().unwrap().next();
    std::thread::scope(|scope| {
        for _ in 0..AT_ONCE {
            scope.spawn(|| std::iter::from_fn(next).for_each(|number| lifecycle(yard, number)));
        }
    });
}

#[test]
fn none_of_many_lifecycles_fails_or_leaves_anything() {
    // The emulated engine and the lab make 1,000 together.
    let is_in_lab = std::env::var_os("PVISOR_LAB").is_some();
    let usual = if is_in_lab {
        200
    } else if on_kvm() {
        1000
    } else {
        800
    };
    let (yard, total) = (Yard::new(), setting("PVISOR_LIFECYCLES", usual));
    // The first ones make the template, and Podman's own cgroups.
    run_all(&yard, 0..2 * AT_ONCE);
    let first = Footprint::of(&yard);
    eprintln!("after {}: {first}", 2 * AT_ONCE);
    for start in (2 * AT_ONCE..total).step_by(100) {
        let end = total.min(start + 100);
        run_all(&yard, start..end);
        let now = Footprint::of(&yard);
        eprintln!("after {end}: {now}");
        now.assert_no_more_than(&first);
    }
    yard.sh("-", "rt list -q; podman ps -aq; ls v").prints("");
}
