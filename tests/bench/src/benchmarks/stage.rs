//! `pvisor sandbox` on a project: a small change with its review, and the repair task.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Result, ensure};
use tempfile::TempDir;

use crate::harness::{Benchmark, Bound, Peer, Reading, SUBJECT, Target, Versus};
use crate::host::Host;
use crate::process::{Process, output_of};

const CYCLE: &str = "the whole cycle";
const REPAIR_TIME: &str = "repair";
const CHANGED: usize = 20;
const KEPT: usize = 10;
const NAME: &str = "bench-stage";

pub const REVIEW: Benchmark = Benchmark {
    name: "stage",
    about: "stage 10,000 files, change 20, review, keep 10 and clean up",
    rounds: 15,
    targets: &[
        Target { metric: CYCLE, versus: Versus::Peer("worktree"), bound: Bound::AtMost(0.3) },
        Target { metric: CYCLE, versus: Versus::Peer("tenfold"), bound: Bound::AtLeast(0.8) },
    ],
    peers: review_peers,
};

pub const REPAIR: Benchmark = Benchmark {
    name: "stage-repair",
    about: "the repair task under process isolation",
    rounds: 9,
    targets: &[Target {
        metric: REPAIR_TIME,
        versus: Versus::Peer("native"),
        bound: Bound::AtMost(1.2),
    }],
    peers: repair_peers,
};

fn review_peers<'a>(host: &'a Host) -> Vec<Peer<'a>> {
    let staged = |name, files, isolation| {
        let run =
            move |dir: &TempDir| cycle(host, dir.path(), |it| with_stage(host, it, isolation));
        Peer::with_fixture(name, move || repository(host, files), run)
    };
    let worktree = |dir: &TempDir| cycle(host, dir.path(), with_worktree);
    vec![
        staged(SUBJECT, 10_000, "process"),
        staged("tenfold", 100_000, "process"),
        staged("vm", 10_000, "vm"),
        Peer::with_fixture("worktree", || repository(host, 10_000), worktree),
    ]
}

fn file(number: usize) -> String {
    format!("d{}/f{number}.txt", number / 100)
}

/// Spread over as many directories.
fn chosen(count: usize) -> Vec<String> {
    (0..count).map(|number| file(number * 499)).collect()
}

fn git(dir: &Path, words: &str) -> Command {
    let mut git = Command::new("git");
    git.current_dir(dir).args(["-c", "user.name=B", "-c", "user.email=b@example.invalid"]);
    git.args(["-c", "gc.auto=0"]).args(words.split(' '));
    git
}

fn repository(host: &Host, files: usize) -> Result<TempDir> {
    let dir = host.scratch_directory()?;
    for number in 0..files {
        let path = dir.path().join(file(number));
        fs::create_dir_all(path.parent().unwrap_or(&path))?;
        fs::write(path, format!("line of file {number}\n").repeat(50))?;
    }
    // With that threshold the objects go straight into a pack, as a clone has them.
    for words in ["init -q", "-c core.bigFileThreshold=1 add -A", "commit -qm Start"] {
        output_of(&mut git(dir.path(), words))?;
    }
    Ok(dir)
}

fn edit() -> [String; 3] {
    ["sh", "-c", &format!("for f in {}; do echo changed >>$f; done", chosen(CHANGED).join(" "))]
        .map(Into::into)
}

/// `work` returns the patch that it has reviewed.
fn cycle(host: &Host, dir: &Path, work: impl Fn(&Path) -> Result<String>) -> Result<Vec<Reading>> {
    host.flush()?;
    let started = Instant::now();
    let patch = work(dir)?;
    let time = started.elapsed();
    ensure!(patch.matches("\n+changed\n").count() == CHANGED, "the patch is wrong: {patch}");
    let is_changed =
        |it: &String| fs::read_to_string(dir.join(it)).is_ok_and(|it| it.ends_with("changed\n"));
    let changed: Vec<_> = chosen(CHANGED).into_iter().filter(is_changed).collect();
    ensure!(changed == chosen(KEPT), "these were kept: {changed:?}");
    output_of(git(dir, "checkout -q --").args(changed))?;
    Ok(vec![Reading::time(CYCLE, time)])
}

fn with_stage(host: &Host, dir: &Path, isolation: &str) -> Result<String> {
    let pvisor = |words: &[&str], more: &[String]| {
        output_of(
            host.pvisor.command().current_dir(dir).env("PATH", "/usr/bin").args(words).args(more),
        )
    };
    pvisor(&["sandbox", "--isolation", isolation, "--name", NAME], &edit())?;
    let patch = pvisor(&["review", "--patch", NAME], &[])?;
    pvisor(&["apply", NAME], &chosen(KEPT))?;
    pvisor(&["drop", NAME], &[]).map(|_| patch)
}

fn with_worktree(dir: &Path) -> Result<String> {
    let (tree, kept) = (dir.with_extension("tree"), dir.with_extension("patch"));
    output_of(git(dir, "worktree add -q --detach").arg(&tree))?;
    output_of(Command::new("sh").current_dir(&tree).args(&edit()[1..]))?;
    let patch = output_of(&mut git(&tree, "diff"))?;
    fs::write(&kept, output_of(git(&tree, "diff --").args(chosen(KEPT)))?)?;
    output_of(git(dir, "apply").arg(&kept))?;
    output_of(git(dir, "worktree remove --force").arg(&tree)).map(|_| patch)
}

fn repair_peers(host: &Host) -> Vec<Peer<'_>> {
    vec![Peer::new(SUBJECT, || repair(host, true)), Peer::new("native", || repair(host, false))]
}

/// Both have the tools image's `/usr`, a fresh project and a new home.
fn repair(host: &Host, is_staged: bool) -> Result<Vec<Reading>> {
    let (root, scratch) = (host.stage.cached("root")?, host.scratch_directory()?);
    output_of(
        Command::new("cp")
            .arg("-a")
            .args([root.join("work/project"), root.join("bench")])
            .arg(scratch.path()),
    )?;
    let [project, bench] = ["project", "bench"].map(|name| scratch.path().join(name));
    let (usr, script) = (root.join("usr"), "../bench/workload run repair \"$PWD\"");
    let mut command = if is_staged { host.pvisor.command() } else { Command::new("unshare") };
    if is_staged {
        command.args(["sandbox", "--isolation", "process", "--name", NAME]);
        for (from, to) in [(&usr, Path::new("/usr")), (&bench, &bench)] {
            command.arg(format!("--mount={}:{}:ro", from.display(), to.display()));
        }
        command.args(["sh", "-c", script]);
    } else {
        let binds = "mount -n --bind \"$0\" /usr && mount -n --bind .. /root && cd /root/project";
        command.args(["--mount", "sh", "-c", &format!("{binds} && {script}")]).arg(&usr);
    }
    host.flush()?;
    let mut started = Instant::now();
    let mut run = Process::spawn(
        command
            .current_dir(&project)
            .env_remove("TMPDIR")
            .env("HOME", "/root")
            .env("PATH", "/usr/bin"),
    )?;
    run.expect_line("begin")?;
    // The sandbox is timed with its start and its end, and the native run without its mounts.
    if !is_staged {
        started = Instant::now();
    }
    let mut said = String::new();
    std::io::Read::read_to_string(&mut run, &mut said)?;
    let (outcome, time) = (run.expect_success(), started.elapsed());
    if is_staged {
        output_of(host.pvisor.command().args(["drop", NAME]))?;
    }
    outcome?;
    ensure!(said.ends_with(" diff\n"), "the task did not finish: {said}");
    Ok(vec![Reading::time(REPAIR_TIME, time)])
}
