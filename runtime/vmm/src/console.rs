//! The end of a stream of untrusted text: the guest kernel's messages, or QEMU's.

use std::collections::VecDeque;
use std::sync::Mutex;

use crate::{Stop, lock};

/// Room for an oops with its registers and call trace.
const CAPACITY: usize = 8192;
const PANIC: &str = "Kernel panic - not syncing: ";

#[derive(Default)]
pub struct Console(Mutex<VecDeque<u8>>);

impl Console {
    pub fn push(&self, bytes: &[u8]) {
        let mut kept = lock(&self.0);
        for &byte in bytes.iter().filter(|&&byte| byte != b'\r') {
            if kept.len() == CAPACITY {
                kept.pop_front();
            }
            kept.push_back(byte);
        }
    }

    /// The text, safe to print on a terminal.
    pub fn tail(&self) -> String {
        let mut text = String::new();
        for &byte in lock(&self.0).iter() {
            match byte {
                b'\n' | b'\t' | b' '..=b'~' => text.push(byte.into()),
                _ => text.extend(byte.escape_ascii().map(char::from)),
            }
        }
        text
    }

    /// Why the guest reset. A panic ends in a reset too, and only its message tells them apart.
    pub fn reset_reason(&self) -> Stop {
        match self.tail().rsplit_once(PANIC) {
            Some((_, rest)) => Stop::Panic(rest.lines().next().unwrap_or_default().to_owned()),
            None => Stop::Reset,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tail_is_bounded_and_cannot_drive_a_terminal() {
        let console = Console::default();
        console.push(&[b'x'; 3 * CAPACITY]);
        console.push(b"\x1b[2J\x9b\r\n");
        assert_eq!(console.tail(), "x".repeat(CAPACITY - 6) + "\\x1b[2J\\x9b\n");
    }
}
