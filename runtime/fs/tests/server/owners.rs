//! Who owns new files, and which mode they get.

use std::fs;
use std::os::unix::fs::MetadataExt;

use pvisor_fs::Caching;
use rustix::fs::XattrFlags;
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use crate::abi::{CreateIn, op};
use crate::client::{Client, named};
use crate::mounted::Mounted;

const AS_USER: &str = "setpriv --reuid 1234 --regid 100 --groups 55 sh -ec";

#[test]
fn new_files_belong_to_the_caller_and_obey_its_umask() {
    let fs = Mounted::new();
    fs.sh("mkdir -m 770 group; mkdir -m 2777 setgid; chgrp 55 group; chgrp 66 setgid");
    fs.sh(&format!(
        "{AS_USER} 'umask 0; touch group/f; ln -s f group/l; umask 027; touch setgid/f; mkdir setgid/d'"
    ));
    assert_eq!(
        fs.sh("touch root; cd $HOST; stat -c '%u:%g %a' group/f group/l setgid/f setgid/d root"),
        "1234:100 666\n1234:100 777\n1234:66 640\n1234:66 2750\n0:0 644"
    );
}

#[test]
fn acls_grant_access_and_a_default_one_overrides_the_umask() {
    let fs = Mounted::new();
    fs.sh("mkdir -m 700 d");
    // A version, then (tag | permissions << 16, id) for owner, user 1234, group, mask and others.
    let any = u32::MAX;
    let acl = [2, 0x7_0001, any, 0x7_0002, 1234, 0x4, any, 0x7_0010, any, 0x20, any];
    let acl = acl.map(u32::to_le_bytes).concat();
    for name in ["system.posix_acl_access", "system.posix_acl_default"] {
        rustix::fs::setxattr(fs.guest.join("d"), name, &acl, XattrFlags::empty()).unwrap();
    }
    assert_eq!(fs.sh(&format!("{AS_USER} 'umask 077; touch d/f; stat -c %a d d/f'")), "770\n660");
}

#[test]
fn set_id_bits_go_when_a_user_writes_and_stay_when_root_does() {
    let fs = Mounted::new();
    fs.sh("for f in write cut grow own root; do echo a >$f; chmod 6777 $f; done");
    fs.sh(&format!("{AS_USER} 'echo b >>write; : >cut; fallocate -l 9000 grow'"));
    fs.sh("chown 5 own; echo b >>root");
    let wanted = "777\n777\n777\n777\n6777";
    assert_eq!(fs.sh("stat -c %a write cut grow own root"), wanted);
    assert_eq!(fs.sh("cd $HOST; stat -c %a write cut grow own root"), wanted);
}

#[test]
fn a_server_that_cannot_change_ids_makes_files_of_its_own_without_set_id_bits() {
    let mut guest = Client::new(Caching::Shared);
    let mut sets = capabilities(None).unwrap();
    sets.effective -= CapabilitySet::SETUID | CapabilitySet::SETGID | CapabilitySet::CHOWN;
    sets.permitted = sets.effective;
    set_capabilities(None, sets).unwrap();

    guest.user = 1234;
    let create = CreateIn { flags: 1, mode: 0o6755, ..Default::default() };
    guest.call(op::CREATE, guest.root, &named(&create, "f")).unwrap();
    let made = fs::metadata(guest.host.join("f")).unwrap();
    assert_eq!((made.uid(), made.gid(), made.mode()), (0, 0, 0o100755));
}
