use std::thread::sleep;
use std::time::{Duration, Instant};

use pvisor_blackbox::setting;

use super::sleeper::{MIB, Sleeper, ways_to_wake};

const SLOTS: usize = 16;
/// `churn N` sums the copies of slot N in memory, on the root and on the volume, then replaces them.
const WORKLOAD: &str = "mkdir /slots; held=$(seq 20000)
    sums() { md5sum /dev/shm/$1 /slots/$1 /v/$1; }
    renew() { new=$(head -c 65536 /dev/urandom | tee /dev/shm/$1 /slots/$1 /v/$1 | md5sum); }
    churn() { old=$(sums $1); renew $1; }";

/// SplitMix64.
struct Chance(u64);

impl Chance {
    fn below(&mut self, bound: u64) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed ^ (mixed >> 31)) % bound
    }

    fn bytes(&mut self) -> Vec<u8> {
        (0..=self.below(16 << 10)).map(|_| self.below(256) as u8).collect()
    }

    fn pause(&mut self) {
        sleep(Duration::from_millis(self.below(40)));
    }
}

fn sums_in(text: &str) -> Vec<&str> {
    text.split_whitespace().filter(|word| word.len() == 32).collect()
}

fn endure(way: &str, rounds: u64, chance: &mut Chance) {
    let guest = Sleeper::start(&format!("{way}\nmemory = '96MiB'"));
    let (mut echo, untouched) = (guest.echo(), guest.fill(MIB));
    assert_eq!(guest.ask(WORKLOAD), "");
    let held = guest.ask("echo \"$held\" | md5sum");
    let renew = |slot| sums_in(&guest.ask(&format!("renew {slot}; echo $new")))[0].to_owned();
    let mut wanted: Vec<_> = (0..SLOTS).map(renew).collect();

    let started = Instant::now();
    for round in 0..rounds {
        let (slot, is_busy) = (chance.below(SLOTS as u64) as usize, chance.below(4) > 0);
        println!("{way}: round {round} at {:.0?}, slot {slot}, busy: {is_busy}", started.elapsed());
        let mut work = |chance: &mut Chance| {
            guest.tell(&format!("churn {slot}"));
            echo.send(&chance.bytes());
        };
        if is_busy {
            work(chance);
        }
        chance.pause();
        guest.offload();
        chance.pause();
        if !is_busy {
            work(chance);
        }
        match chance.below(16) {
            0 => guest.bundle.exec("md5sum </dev/shm/data").prints(&untouched),
            1..=4 => guest.wake(),
            _ => echo.send(&chance.bytes()),
        }
        echo.check();
        let answer = guest.ask("echo $new $old");
        let sums = sums_in(&answer);
        assert_eq!(sums[1..], [&*wanted[slot]; 3], "{answer}");
        wanted[slot] = sums[0].to_owned();
    }

    assert_eq!(guest.figure("offloads"), rounds);
    for (slot, sum) in wanted.iter().enumerate() {
        assert_eq!(sums_in(&guest.ask(&format!("sums {slot}"))), [&**sum; 3]);
        let on_host = guest.bundle.sh(&format!("md5sum rootfs/slots/{slot} volume/{slot}"));
        assert_eq!(sums_in(on_host.ok()), [&**sum; 2]);
    }
    assert_eq!((guest.sum(), guest.ask("echo \"$held\" | md5sum")), (untouched, held));
    guest.delete();
}

#[test]
#[ignore = "long: runs in make test-full"]
fn random_offloads_and_wakes_lose_nothing_of_memory_files_or_a_tcp_stream() {
    let (rounds, seed) = (setting("PVISOR_OFFLOAD_ROUNDS", 500), setting("PVISOR_OFFLOAD_SEED", 1));
    println!("PVISOR_OFFLOAD_SEED={seed}");
    let mut chance = Chance(seed);
    for way in ways_to_wake() {
        endure(way, rounds.div_ceil(ways_to_wake().len() as u64), &mut chance);
    }
}
