use std::fs;

use pvisor_blackbox::{eventually, on_kvm};
use tempfile::TempDir;

use super::call_with_settings;
use super::sleeper::{MIB, Sleeper};

#[test]
fn a_group_holds_identical_pages_once_keeps_writes_apart_and_outlives_any_member() {
    if !on_kvm() {
        let Sleeper { bundle } = Sleeper::prepare("");
        bundle
            .call(&["--profile", "shared_backing", "create", "ID"])
            .fails(1, &["shared_backing", "emulated engine"]);
        call_with_settings(&bundle, "shared_backing = true", &["create", "ID"])
            .fails(1, &["shared_backing", "emulated engine"]);
        return bundle.assert_nothing_left_behind();
    }
    let (store, common) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let data = common.path().join("data");
    let start = |settings: &str, flags: &str| {
        let guest = Sleeper::prepare(&format!("store_dir = {:?}\n{settings}", store.path()))
            .started_by(&format!("rt {flags} run -d $ID"));
        let copy =
            format!("[ -e {data:?} ] || head -c 6M /dev/urandom >{data:?}; cp {data:?} volume");
        guest.bundle.sh(&copy).ok();
        assert_eq!(guest.ask("cp /v/data /dev/shm; rm /v/data"), "");
        guest
    };
    let pools = || {
        let entries = fs::read_dir(store.path()).unwrap();
        let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name()).collect();
        names.sort();
        names
    };
    let first = start("shared_backing = true\nsharing_group = 'ours'", "");
    let second = start("sharing_group = 'ours'", "--profile shared_backing");
    let third = start("shared_backing = true\nsharing_group = 'ours'\nlazy_wake = false", "");
    let stranger = start("shared_backing = true\nsharing_group = 'theirs'", "");
    let original = first.bundle.sh(&format!("md5sum <{data:?}")).ok().to_owned();
    // What is shared and what is its own, once the guest has read the data again.
    let cycle = |guest: &Sleeper, sum: &str| {
        guest.offload();
        guest.wake();
        assert_eq!(guest.sum(), sum);
        (guest.figure("shared"), guest.figure("resident"))
    };

    // A template's pages count as shared too, so the measure is a member that is alone.
    let (alone, own) = cycle(&first, &original);
    for member in [&second, &first, &third] {
        let (shared, resident) = cycle(member, &original);
        assert!(shared > alone + 4 * MIB, "shared {shared}, and {alone} alone");
        assert!(resident + 4 * MIB < own, "resident {resident}, and {own} alone");
    }
    let (shared, _) = cycle(&stranger, &original);
    assert!(shared < alone + 3 * MIB, "another group shares {shared}, and {alone} alone");
    assert_eq!(pools(), ["group-ours", "group-theirs"]);
    stranger.delete();
    assert_eq!(pools(), ["group-ours"]);

    // In place, so that the pages written are the shared ones.
    let overwrite = |guest: &Sleeper, source: &str| {
        let dd = format!("dd if={source} of=/dev/shm/data bs=64k count=32 conv=notrunc");
        guest.ask(&format!("{dd} 2>/dev/null; md5sum </dev/shm/data"))
    };
    let random = overwrite(&first, "/dev/urandom");
    assert_eq!(second.sum(), original);
    let zeroed = overwrite(&second, "/dev/zero");
    assert!(random != original && zeroed != original && random != zeroed);
    for (member, sum) in [(&first, &random), (&second, &zeroed), (&third, &original)] {
        cycle(member, sum);
    }

    // The founder ends in order while another sleeps, and then the newest member crashes.
    second.offload();
    first.delete();
    assert_eq!((second.sum(), third.sum()), (zeroed.clone(), original));
    third.bundle.sh(&format!("kill -KILL {}", third.figure("monitor_pid"))).ok();
    third.bundle.await_status("stopped");
    third.delete();
    cycle(&second, &zeroed);
    assert_eq!(pools(), ["group-ours"]);
    second.delete();
    eventually(0, || pools().len());
}
