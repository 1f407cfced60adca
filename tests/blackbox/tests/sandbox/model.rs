//! Random work in a sandbox, against the same on a plain copy.

use crate::{DESCRIBE, Project};

fn script(random: &mut fastrand::Rng, steps: usize) -> String {
    let mut step = |_| {
        let mut path = || {
            let parts =
                (0..random.usize(1..4)).map(|_| ["a", "b", "a.b", "c d"][random.usize(..4)]);
            format!("\"{}\"", parts.collect::<Vec<_>>().join("/"))
        };
        let (a, b, number) = (path(), path(), random.u8(..));
        match random.u8(..12) {
            0..3 => format!("mkdir -p {a}"),
            3..5 => format!("seq {number} >>{a}"),
            5 => format!("printf \"\\0{number}\" >{a}"),
            6 | 7 => format!("rm -r {a}"),
            8 => format!("mv -T {a} {b}"),
            9 => format!("chmod {} {a}", ["755", "700"][usize::from(number % 2)]),
            10 => format!("ln -sT /absent/{number} {a}"),
            _ => format!("rm -r {a} && mkdir {a}"),
        }
    };
    format!("{{ {}; }} 2>/dev/null || :", (0..steps).map(&mut step).collect::<Vec<_>>().join("; "))
}

#[test]
fn apply_and_the_patch_both_give_what_the_work_would_have() {
    for seed in 0..12 {
        let mut random = fastrand::Rng::with_seed(seed);
        let project =
            Project::new("process", &format!("{}; cp -a . ../plain", script(&mut random, 60)));
        for round in 0..3 {
            let work = script(&mut random, 30);
            let both =
                format!("{DESCRIBE} cd ../plain; {work}; describe >../wanted; cd ../project");
            let seen =
                format!("sb \"$(declare -f describe)\"'; {work}; describe' | diff - ../wanted");
            // A patch has no empty directories, and of a mode only one bit.
            let patch = "rm -rf ../patched; cp -a . ../patched; find ../patched -mindepth 1 -type d -empty -delete; pvisor review -p $S | git -C ../patched apply --allow-empty
                files() { (cd $1; describe | grep -v ' d [0-7]* $' | sed 's/ f 700 / f 755 /'); }; diff <(files ../patched) <(files ../plain)";
            let apply = match round {
                0 => "pvisor apply $S a >/dev/null || :",
                1 => ":",
                _ => "pvisor apply $S >/dev/null; describe | diff - ../wanted; pvisor review $S",
            };
            let out = project.sh(&format!("{both}; {seen}; {patch}; {apply}"));
            assert_eq!((out.code, out.stdout.as_str()), (Some(0), ""), "seed {seed}: {out:#?}");
        }
    }
}
