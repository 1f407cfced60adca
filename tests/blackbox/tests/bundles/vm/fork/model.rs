//! A tree of forks with random offloads, rollbacks and deletions, against a model of each shell.

use std::collections::BTreeMap;

use pvisor_blackbox::setting;

use super::Family;

/// A shell's variables, and what is in its tmpfs and in its rootfs. Each holds numbered lines from a seed.
#[derive(Clone, Default)]
struct State(BTreeMap<String, u32>);

#[derive(Clone)]
struct Member {
    depth: u32,
    state: State,
    /// Its own and its ancestors', by directory.
    checkpoints: Vec<(String, State)>,
}

const LINES: u32 = 30_000;
const LOOK: &str = "set | grep '^v[0-9]='; find /dev/shm /w -type f | sort | xargs -r md5sum";

impl State {
    /// Returns the script that makes the same change.
    fn change(&mut self, random: &mut fastrand::Rng) -> String {
        let (seed, number) = (random.u32(..1_000_000), random.u32(..3));
        let place = random.choice(["/dev/shm", "/w", "/w/d0", "/w/d1", "/w/d1/e"]).unwrap();
        let (name, below) = (format!("{place}/f{number}"), format!("{place}/"));
        match random.u32(..8) {
            0 => {
                self.0.insert(format!("v{number}"), seed);
                format!("v{number}={seed}")
            }
            1 => {
                self.0.remove(&name);
                format!("rm -f {name}")
            }
            2 if place.starts_with("/w/") => {
                self.0.retain(|name, _| !name.starts_with(&below));
                format!("rm -rf {place}")
            }
            3 if self.0.contains_key(&name) => {
                let seed = self.0.remove(&name).unwrap();
                self.0.insert("/w/moved".into(), seed);
                format!("mv {name} /w/moved")
            }
            // With one time for all, so that only their data tells them apart.
            _ => {
                self.0.insert(name.clone(), seed);
                let (first, last) = (seed + 1_000_000, seed + 1_000_000 + LINES);
                format!(
                    "mkdir -p {place}; seq {first} {last} >{name}; touch -t 200101010000 {name}"
                )
            }
        }
    }

    #[track_caller]
    fn check(&self, family: &Family, id: &str) {
        let (files, variables): (Vec<_>, Vec<_>) =
            self.0.iter().partition(|it| it.0.starts_with('/'));
        let variables = variables.iter().map(|(name, seed)| format!("echo \"{name}='{seed}'\""));
        let files = files.iter().map(|&(name, seed)| {
            let (first, last) = (seed + 1_000_000, seed + 1_000_000 + LINES);
            format!("seq {first} {last} | md5sum | sed 's,-,{name},'")
        });
        let wanted = family.sh(&variables.chain(files).collect::<Vec<_>>().join("\n"));
        assert_eq!(family.ask(id, LOOK), wanted.ok(), "in {id}");
    }
}

#[test]
#[ignore = "long"]
fn a_tree_of_forks_keeps_each_ones_memory_and_files_as_a_model_predicts() {
    let (steps, seed) = (setting("PVISOR_FORK_STEPS", 60), setting("PVISOR_FORK_SEED", 1));
    let Some(family) = Family::start() else { return };
    family.ask("first", "mkdir /w");
    let first = Member { depth: 0, state: State::default(), checkpoints: Vec::new() };
    let mut members = BTreeMap::from([("first".to_owned(), first)]);
    let (mut random, mut done) = (fastrand::Rng::with_seed(seed), BTreeMap::<_, u32>::new());
    let mut deepest = 0;

    for step in 0.. {
        if step >= steps && deepest >= 3 && done.len() == 6 {
            break;
        }
        let id = random.choice(members.keys()).unwrap().clone();
        let (count, member) = (members.len(), members.get_mut(&id).unwrap());
        let changes: Vec<_> =
            (0..random.u32(1..5)).map(|_| member.state.change(&mut random)).collect();
        assert_eq!(family.ask(&id, &changes.join("; ")), "");
        if random.u32(..4) == 0 {
            family.sh(&format!("rt offload {id}")).ok();
            *done.entry("offloads").or_default() += 1;
        }
        let saved = random.choice(member.checkpoints.clone());
        let what = match (random.u32(..10), saved) {
            (0..=3, _) if count < 5 => {
                let children =
                    Vec::from_iter((0..random.u32(1..3)).map(|n| format!("c{step}-{n}")));
                family.fork(&id, &children.join(" "));
                let child = Member { depth: member.depth + 1, ..member.clone() };
                deepest = deepest.max(child.depth);
                children.iter().for_each(|id| child.state.check(&family, id));
                members.extend(children.into_iter().map(|id| (id, child.clone())));
                "forks"
            }
            (0..=4, _) if count > 1 => {
                member.state.check(&family, &id);
                let orphan = if id == "first" { "; rm -r rootfs" } else { "" };
                family.sh(&format!("rt delete --force {id}{orphan}")).ok();
                members.remove(&id);
                "deletions"
            }
            (5 | 6, Some((dir, state))) => {
                family.sh(&format!("rt rollback {id} {dir}")).ok();
                member.state = state;
                member.state.check(&family, &id);
                "rollbacks"
            }
            (7, Some((dir, _))) => {
                family.sh(&format!("rm -r {dir}")).ok();
                members.values_mut().for_each(|it| it.checkpoints.retain(|it| it.0 != dir));
                "deleted checkpoints"
            }
            _ => {
                family.checkpoint(&id, &format!("saved{step}"));
                member.checkpoints.push((format!("saved{step}"), member.state.clone()));
                "checkpoints"
            }
        };
        *done.entry(what).or_default() += 1;
    }
    members.iter().for_each(|(id, member)| member.state.check(&family, id));
    eprintln!("{deepest} levels deep, with {done:?}");
    family.delete_all();
}
