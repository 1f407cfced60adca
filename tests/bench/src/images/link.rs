//! A slow link to a server on loopback: a relay that limits the rate of all answers together, and
//! delays each way. It has no losses and no slow start.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::thread;
use std::time::{Duration, Instant};

const PIECE: usize = 32 << 10;
/// The pieces that may be on their way, as in a TCP window.
const WINDOW: usize = 64;
/// How far ahead a connection books the link, so that oversleeping leaves no gap.
const LEAD: Duration = Duration::from_millis(4);

pub struct Link {
    pub address: SocketAddr,
    bits_per_second: f64,
    delay: Duration,
    free_at: Mutex<Instant>,
    carried: AtomicU64,
}

fn sleep_until(time: Instant) {
    thread::sleep(time.saturating_duration_since(Instant::now()));
}

impl Link {
    pub fn to(server: SocketAddr, mbit: u32, round_trip: Duration) -> io::Result<Arc<Self>> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let link = Arc::new(Self {
            address: listener.local_addr()?,
            bits_per_second: f64::from(mbit) * 1e6,
            delay: round_trip / 2,
            free_at: Mutex::new(Instant::now()),
            carried: AtomicU64::new(0),
        });
        let shared = link.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let link = shared.clone();
                thread::spawn(move || {
                    // The handshake.
                    thread::sleep(round_trip);
                    let server = TcpStream::connect(server)?;
                    thread::scope(|scope| {
                        scope.spawn(|| link.carry(&client, &server, false));
                        link.carry(&server, &client, true)
                    })
                });
            }
        });
        Ok(link)
    }

    /// The bytes of all answers so far.
    pub fn carried(&self) -> u64 {
        self.carried.load(Relaxed)
    }

    fn carry(&self, mut from: &TcpStream, mut to: &TcpStream, is_answer: bool) -> io::Result<()> {
        to.set_nodelay(true)?;
        let (sender, pieces) = mpsc::sync_channel::<(Instant, Vec<u8>)>(WINDOW);
        thread::scope(|scope| {
            scope.spawn(move || {
                for (due, piece) in pieces {
                    sleep_until(due);
                    to.write_all(&piece)?;
                }
                to.shutdown(Shutdown::Write)
            });
            let mut buffer = vec![0; PIECE];
            while let Ok(len @ 1..) = from.read(&mut buffer) {
                let sent = if is_answer { self.book(len) } else { Instant::now() };
                if sender.send((sent + self.delay, buffer[..len].into())).is_err() {
                    break;
                }
                sleep_until(sent - LEAD);
            }
            drop(sender);
        });
        Ok(())
    }

    fn book(&self, len: usize) -> Instant {
        self.carried.fetch_add(len as u64, Relaxed);
        let mut free_at = self.free_at.lock().unwrap_or_else(PoisonError::into_inner);
        *free_at = Instant::now().max(*free_at)
            + Duration::from_secs_f64(len as f64 * 8.0 / self.bits_per_second);
        *free_at
    }
}
