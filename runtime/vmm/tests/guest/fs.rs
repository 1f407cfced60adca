use std::fs::{self, File};
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use pvisor_fs::{Caching, Server};
use pvisor_vmm::Config;

use crate::guest::*;

/// A guest with `dir` as `/private/dir` and `/shared/dir`, on two devices.
pub fn guest_on(dir: &Path) -> Guest {
    let device = |tag: &str, caching| {
        let server = Server::new(caching, 64).unwrap();
        server.export("dir", File::open(dir).unwrap().into(), false).unwrap();
        (tag.to_owned(), Arc::new(server))
    };
    let filesystems = vec![device("private", Caching::Private), device("shared", Caching::Shared)];
    let guest = Guest::boot(Config { filesystems, ..config() });
    let mount = "for tag in private shared; do mkdir /$tag; mount -t virtiofs $tag /$tag; done";
    assert_eq!(guest.sh(mount), "");
    guest
}

#[test]
fn a_large_file_crosses_both_devices_whole() {
    let dir = tempfile::tempdir().unwrap();
    let bytes = random_bytes(1, 4 * MIB + 1);
    fs::write(dir.path().join("in"), &bytes).unwrap();
    let guest = guest_on(dir.path());

    assert_eq!(guest.sh("dd if=/private/dir/in of=/shared/dir/out bs=2M status=none"), "");

    assert!(fs::read(dir.path().join("out")).unwrap() == bytes);
    assert!(guest.vm.counters().devices["fs-private"].kicks > 0);
}

#[test]
fn a_parked_request_blocks_no_other_and_is_answered_later() {
    let dir = tempfile::tempdir().unwrap();
    let lock = File::create(dir.path().join("lock")).unwrap();
    lock.lock().unwrap();
    let guest = guest_on(dir.path());

    let mut waiter = guest.start("lock /shared/dir/lock");
    waiter.read_exact(&mut [0]).unwrap();
    assert_eq!(guest.sh("ls /shared/dir"), "lock\n");
    waiter.set_nonblocking(true).unwrap();
    assert_eq!(waiter.read(&mut [0]).unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
    waiter.set_nonblocking(false).unwrap();

    lock.unlock().unwrap();
    assert_eq!(read_all(waiter), b"locked");
}
