//! Runs each harness over its seeds, and over the inputs that once showed a fault. It needs root.

use std::path::Path;

use pvisor_fuzz::Target;

fn replay(name: &str, target: &Target) {
    for (number, seed) in (target.seeds)().iter().enumerate() {
        assert!((target.run)(seed), "seed {number} is refused, so fuzzing it would show little");
    }
    let findings = Path::new(env!("CARGO_MANIFEST_DIR")).join("findings").join(name);
    for finding in findings.read_dir().into_iter().flatten() {
        let path = finding.unwrap().path();
        println!("{path:?}");
        (target.run)(&std::fs::read(path).unwrap());
    }
}

macro_rules! replays {
    ($($name:ident),*) => {$(
        #[test]
        fn $name() {
            replay(stringify!($name), &pvisor_fuzz::$name::TARGET);
        }
    )*};
}

replays!(devices, dns, fuse, layers, messages, packets, snapshots, vsock);
