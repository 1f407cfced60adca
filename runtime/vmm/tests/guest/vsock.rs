use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::Shutdown;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::guest::*;

fn pattern(len: u64) -> Vec<u8> {
    (0..len).map(|i| (i % 251) as u8).collect()
}

#[test]
fn streams_of_every_size_come_back_whole_side_by_side() {
    let guest = Guest::boot(config());
    let sizes = [0, 1, 3731, 3732, 3733, 32 << 10, 65537, 256 << 10, MIB + 1, 8 * MIB];

    std::thread::scope(|scope| {
        for size in sizes {
            let (guest, input) = (&guest, random_bytes(size, size));
            scope.spawn(move || assert!(guest.run("echo", &input) == input, "{size} bytes differ"));
        }
    });
}

#[test]
fn a_stalled_reader_holds_up_no_one_and_loses_nothing() {
    let guest = Guest::boot(config());
    let stalled = guest.start(&format!("pattern {}", 4 * MIB));
    // More than a socket holds, and less than that and the window together.
    let closed = guest.start("pattern 300000");

    eventually("one writer has exited", || guest.sh("pidof init | wc -w") == "2\n");

    assert!(read_all(closed) == pattern(300_000));
    assert!(read_all(stalled) == pattern(4 * MIB));
}

#[test]
fn bytes_written_just_before_the_host_closes_arrive() {
    let guest = Guest::boot(config());
    let mut stream = guest.start("farewell bye");

    assert_eq!(read_all(&stream), b"bye");
    stream.write_all(&pattern(MIB)).unwrap();
    drop(stream);

    eventually("the guest has it all", || guest.sh("wc -c </heard") == format!("{MIB}\n"));
}

#[test]
fn a_writer_is_stopped_when_the_other_end_closes() {
    let guest = Guest::boot(config());
    let mut endless = guest.start("pattern 999999999999");
    endless.read_exact(&mut [0; 100]).unwrap();
    drop(endless);
    eventually("the guest's writer has died", || guest.sh("pidof init") == "1\n");

    let mut deaf = guest.start("pattern 0");
    let error = std::io::copy(&mut std::io::repeat(0), &mut deaf).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::BrokenPipe);
}

#[test]
fn either_side_can_refuse_a_connection() {
    let guest = Guest::boot(config());

    assert_eq!(read_all(guest.connect(999)), b"");
    assert_eq!(guest.run("dial 999", b""), b"ECONNRESET");

    let dialler = guest.start(&format!("dial {OPEN_PORT}"));
    guest.accept().write_all(b"hello").unwrap();
    assert_eq!(read_all(dialler), b"hello");
}

#[test]
fn a_guest_that_opens_all_it_can_leaves_the_host_a_way_in() {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
    let guest = Guest::boot(config());

    let flooder = guest.start(&format!("flood {OPEN_PORT}"));
    let mut report = String::new();
    BufReader::new(&flooder).read_line(&mut report).unwrap();

    assert_eq!(report, "1791 ECONNRESET\n");
    assert_eq!(guest.run("echo", b"still here"), b"still here");
    flooder.shutdown(Shutdown::Both).unwrap();
}

#[test]
fn connections_end_when_the_guest_does() {
    let guest = Guest::boot(config());
    let mut open = guest.start("echo");
    open.write_all(b"x").unwrap();
    open.read_exact(&mut [0]).unwrap();

    let _rebooter = guest.start("reboot");
    guest.vm.wait();

    assert_eq!(read_all(open), b"");
    assert_eq!(read_all(guest.connect(1)), b"");
}
