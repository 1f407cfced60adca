//! A program may exit as soon as the kernel has its last bytes, and this kernel is about to go.

use std::fs;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::pump::Traffic;

/// A peer that takes nothing for this long has probably gone.
const STALL: Duration = Duration::from_secs(1);

/// Waits until everything that programs have sent has left. The host bounds the whole wait.
pub fn wait(traffic: &Traffic) {
    let (mut last, mut since) = (None, Instant::now());
    loop {
        let now = (unacknowledged(), traffic.sending.load(Relaxed), traffic.sent.load(Relaxed));
        if last != Some(now) {
            (last, since) = (Some(now), Instant::now());
        }
        if matches!(now, (0, 0, _)) || since.elapsed() > STALL {
            return;
        }
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// The bytes of data in the send queues of the namespace's TCP sockets.
fn unacknowledged() -> u64 {
    let tables = ["tcp", "tcp6"].map(|name| fs::read_to_string(format!("/proc/self/net/{name}")));
    let queue = |line: &str| {
        let (sending, _) = line.split_whitespace().nth(4)?.split_once(':')?;
        // A lone SYN or FIN counts as one byte, and is not worth waiting for.
        Some(u64::from_str_radix(sending, 16).ok()?.saturating_sub(1))
    };
    tables.iter().flatten().flat_map(|table| table.lines()).filter_map(queue).sum()
}
