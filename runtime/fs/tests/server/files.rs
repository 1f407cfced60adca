//! Ordinary file operations through a real kernel.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::os::unix::net::UnixListener;
use std::path::Path;

use pvisor_fs::Caching;
use rustix::fs::{AtFlags, CWD, FallocateFlags, Mode, OFlags, RenameFlags, SeekFrom, XattrFlags};
use rustix::io::Errno;
use rustix::mm::{MapFlags, ProtFlags};

use crate::mounted::Mounted;
use crate::{Submount, descriptors_under, reference};

fn errno<T>(result: std::io::Result<T>) -> Option<Errno> {
    result.err().and_then(|error| Errno::from_io_error(&error))
}

#[test]
fn large_files_arrive_whole_both_ways() {
    let fs = Mounted::new();
    let mut bytes = vec![0; 3_000_001];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    fs::write(fs.guest.join("out"), &bytes).unwrap();
    fs::write(fs.host.join("in"), &bytes).unwrap();

    assert!(fs::read(fs.host.join("out")).unwrap() == bytes);
    assert!(fs::read(fs.guest.join("in")).unwrap() == bytes);
    let counters = fs.server.counters();
    assert_eq!((counters.bytes_read, counters.bytes_written), (3_000_001, 3_000_001));
    assert_eq!(counters.requests["CREATE"], 1);
}

/// One random operation, with an outcome that can be compared between two trees.
fn operate(root: &Path, open: &mut Vec<File>, seed: u64) -> Result<Vec<u8>, Option<i32>> {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut path = || {
        let depth = random.usize(1..4);
        (0..depth).fold(root.to_owned(), |path, _| path.join(["a", "b", "c"][random.usize(..3)]))
    };
    let (one, other) = (path(), path());
    let rename = |flags| Ok(rustix::fs::renameat_with(CWD, &one, CWD, &other, flags)?);
    let file = open.get(random.usize(..6));
    let done = |result: std::io::Result<()>| result.map(|()| Vec::new());
    let result = match (random.u32(..15), file) {
        (0 | 1, _) => done(fs::create_dir(&one)),
        (2, _) => done(fs::write(&one, seed.to_string())),
        (3, _) => done(fs::remove_file(&one)),
        (4, _) => done(fs::remove_dir(&one)),
        (5, _) => done(rename(RenameFlags::empty())),
        (6, _) => done(rename(RenameFlags::EXCHANGE)),
        (7, _) => done(fs::hard_link(&one, &other)),
        (8, _) => fs::read(&one),
        (9, _) => fs::read_dir(&one).map(|entries| vec![entries.count() as u8]),
        (10, Some(file)) => done(file.write_all_at(&seed.to_le_bytes(), random.u64(..9000))),
        (11, Some(file)) => done(file.set_len(random.u64(..9000))),
        (12, Some(file)) => {
            let mut bytes = vec![0; 9100];
            let meta = file.metadata().unwrap();
            file.read_exact_at(&mut bytes[..meta.len() as usize], 0).unwrap();
            bytes.push(meta.nlink() as u8);
            Ok(bytes)
        }
        _ => File::options().read(true).write(true).create(true).truncate(false).open(&one).map(
            |file| {
                open.insert(0, file);
                open.truncate(5);
                Vec::new()
            },
        ),
    };
    result.map_err(|error| error.raw_os_error())
}

#[test]
fn random_operations_give_what_they_give_on_the_host() {
    for (caching, first) in [(Caching::Shared, 0), (Caching::Private, 1 << 20)] {
        let fs = Mounted::with(caching, 32);
        let model = fs.scratch.path().join("model");
        fs::create_dir(&model).unwrap();
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        for seed in first..first + 4000 {
            let wanted = operate(&model, &mut theirs, seed);
            let got = operate(&fs.guest, &mut ours, seed);
            assert!(got == wanted, "seed {seed}: {:?}, wanted {:?}", got.err(), wanted.err());
        }
        fs.sh("diff -r $HOST $HOST/../model");
    }
}

#[test]
fn many_open_files_and_a_wide_tree_fit_in_few_descriptors() {
    let fs = Mounted::with(Caching::Shared, 32);
    fs.sh("cd $HOST; mkdir -p $(seq -s/ 50); seq -f f%g 2000 | xargs touch");
    let create = |n| File::create(fs.guest.join(format!("open{n}"))).unwrap();
    let mut files: Vec<_> = (0..200).map(create).collect();
    fs.sh("mv open7 1/2/moved");

    assert_eq!(fs.sh("find . -size 0 | wc -l"), "2200");
    for file in &mut files {
        file.write_all(b"x").unwrap();
        assert!(descriptors_under(&fs.host) <= 32 - 5);
    }
    assert_eq!(fs.sh("find $HOST -type f -size 1c | wc -l"), "200");
    drop(files);
    assert_eq!(fs.sh("rm -r ./*; ls -A $HOST"), "");
}

#[test]
fn an_open_file_is_kept_when_unlinked_or_else_the_unlink_fails() {
    let fs = Mounted::with(Caching::Shared, 32);
    let mut kept = Vec::new();
    let refusal = loop {
        let path = fs.guest.join(kept.len().to_string());
        fs::write(&path, kept.len().to_string()).unwrap();
        let file = File::open(&path).unwrap();
        match errno(fs::remove_file(&path)) {
            None => kept.push(file),
            refusal => break refusal,
        }
    };
    fs.sh("seq 100 200 | xargs touch");

    assert_eq!((refusal, kept.len()), (Some(Errno::NFILE), 5));
    for (n, file) in kept.iter().enumerate() {
        assert_eq!(std::io::read_to_string(file).unwrap(), n.to_string());
    }
}

#[test]
fn hard_links_share_an_inode_and_mounts_do_not() {
    let fs = Mounted::new();
    let _mounts = ["m", "n"].map(|name| Submount::new("tmpfs", &fs.host.join(name), ""));
    fs.sh("echo a >$HOST/x; ln $HOST/x $HOST/y; ln y z; echo b >>x; touch m/f n/f");

    assert_eq!(fs.sh("[ x -ef y -a y -ef z ]; stat -c %h x; cat z"), "3\na\nb");
    assert_eq!(fs.sh("stat -c %i $HOST/m/f $HOST/n/f | uniq | wc -l"), "1");
    assert_eq!(fs.sh("stat -c %i . x m n m/f n/f | sort -u | wc -l"), "6");
    assert_eq!(fs.sh("stat -f -c %b m"), fs.sh("stat -f -c %b $HOST/m"));
    fs.sh("mv m/f n/g; [ -e $HOST/n/g ]");
}

#[test]
fn writing_one_of_a_lower_layers_hard_links_leaves_the_other_as_an_overlay_does() {
    let fs = Mounted::new();
    fs.sh("cd $HOST/..; mkdir lower upper work; echo old >lower/x; ln lower/x lower/y");
    let top = fs.scratch.path().display();
    let layers = format!("lowerdir={top}/lower,upperdir={top}/upper,workdir={top}/work,index=off");
    let _overlay = Submount::new("overlay", &fs.host.join("o"), &layers);

    assert_eq!(
        fs.sh("cd o; [ x -ef y ]; echo new >x; cat x y $HOST/o/x $HOST/o/y"),
        "new\nold\nnew\nold"
    );
    assert_eq!(fs.sh("cd o; ln x z; exec 3<x; echo more >>z; cat <&3"), "new\nmore");
}

#[test]
fn procfs_below_an_export_is_an_empty_directory() {
    let fs = Mounted::new();
    let _proc = Submount::new("proc", &fs.host.join("proc"), "");
    assert_eq!(fs.sh("[ -d proc ]; [ -e $HOST/proc/self ]; [ ! -e proc/self ]; ls -A proc"), "");
}

#[test]
fn exports_come_and_go_and_may_be_single_files() {
    let fs = Mounted::new();
    fs.sh("echo a >$HOST/file; [ ! -e ../file ]");
    let listener = UnixListener::bind(fs.host.join("socket")).unwrap();
    for name in ["file", "socket"] {
        fs.server.export(name, reference(&fs.host.join(name)), false).unwrap();
    }

    assert_eq!(fs.sh("ls ..; echo b >>../file; cat $HOST/file"), "e\nfile\nsocket\na\nb");
    let ino = |name| fs::metadata(fs.guest.with_file_name(name)).unwrap().ino();
    let socket = fs.server.socket(ino("socket")).unwrap();
    let host_ino = fs::metadata(fs.host.join("socket")).unwrap().ino();
    assert_eq!(rustix::fs::fstat(socket).unwrap().st_ino, host_ino);
    assert_eq!(errno(fs.server.socket(ino("file"))), Some(Errno::NOENT));
    assert_eq!(errno(fs::create_dir(fs.guest.with_file_name("new"))), Some(Errno::ROFS));

    let mut open = File::create(fs.guest.join("open")).unwrap();
    ["e", "file", "socket"].iter().for_each(|name| fs.server.unexport(name));
    drop(listener);
    assert_eq!(errno(open.write(b"x")), Some(Errno::STALE));
    assert_eq!(descriptors_under(&fs.host), 0);
}

#[test]
fn a_bad_export_is_refused_with_its_reason() {
    let fs = Mounted::new();
    fs.sh("ln -s / link");
    let refusal =
        |name, path: &Path| fs.server.export(name, reference(path), true).unwrap_err().to_string();
    for name in ["", "..", "a/b", "a\0b"] {
        assert!(refusal(name, &fs.host).ends_with("at most 255 bytes as the name"));
    }
    assert!(refusal("e", &fs.host).ends_with("has that name already; choose another"));
    assert!(refusal("l", &fs.host.join("link")).ends_with("export the link's target"));
}

#[test]
fn appends_from_both_sides_are_all_kept_whole() {
    let fs = Mounted::new();
    let open =
        |dir: &Path| File::options().append(true).create(true).open(dir.join("log")).unwrap();
    let (mut guest, mut host, mut wanted) = (open(&fs.guest), open(&fs.host), Vec::new());
    for _ in 0..20 {
        for (file, line) in [(&mut guest, [b'g'; 3000]), (&mut host, [b'h'; 3000])] {
            file.write_all(&line).unwrap();
            wanted.extend(line);
        }
    }
    assert!(fs::read(fs.host.join("log")).unwrap() == wanted);
    assert_eq!(fs.server.counters().requests["WRITE"], 20);
}

#[test]
fn a_shared_mapping_reaches_the_host_by_close() {
    let fs = Mounted::with(Caching::Private, 100);
    fs::write(fs.host.join("f"), [0; 8192]).unwrap();
    let file = File::options().read(true).append(true).open(fs.guest.join("f")).unwrap();
    let protection = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the mapping is new, the store is inside it, and nothing uses it after the unmap.
    unsafe {
        let map =
            rustix::mm::mmap(std::ptr::null_mut(), 8192, protection, MapFlags::SHARED, &file, 0);
        map.unwrap().cast::<u8>().add(5000).write_volatile(7);
        rustix::mm::munmap(map.unwrap(), 8192).unwrap();
    }
    drop(file);
    let bytes = fs::read(fs.host.join("f")).unwrap();
    assert_eq!((bytes.len(), bytes[5000]), (8192, 7));
}

#[test]
fn holes_copies_and_syncs_reach_the_host() {
    let fs = Mounted::new();
    let create = |name| File::create_new(fs.guest.join(name)).unwrap();
    let open = |name| File::options().read(true).write(true).open(fs.guest.join(name)).unwrap();
    create("f").write_all(&[1; 3 << 16]).unwrap();
    let (file, copy) = (open("f"), create("g"));
    let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    rustix::fs::fallocate(&file, punch, 1 << 16, 1 << 16).unwrap();

    assert_eq!(rustix::fs::seek(&file, SeekFrom::Hole(0)), Ok(1 << 16));
    assert_eq!(rustix::fs::seek(&file, SeekFrom::Data(1 << 16)), Ok(2 << 16));
    assert_eq!(rustix::fs::copy_file_range(&file, Some(&mut 0), &copy, None, 1 << 20), Ok(3 << 16));
    copy.sync_all().unwrap();
    File::open(&fs.guest).unwrap().sync_all().unwrap();
    fs.sh("cmp $HOST/f $HOST/g");
    let requests = fs.server.counters().requests;
    assert_eq!([requests["COPY_FILE_RANGE"], requests["FSYNC"], requests["FSYNCDIR"]], [1; 3]);
}

#[test]
fn a_full_disk_fails_the_write() {
    let fs = Mounted::new();
    let _small = Submount::new("tmpfs", &fs.host.join("small"), "size=64k");
    assert_eq!(errno(fs::write(fs.guest.join("small/f"), [1; 1 << 17])), Some(Errno::NOSPC));
}

#[test]
fn a_temporary_file_can_be_given_a_name() {
    let fs = Mounted::new();
    let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
    let mut file = File::from(rustix::fs::open(&fs.guest, flags, Mode::RUSR).unwrap());
    file.write_all(b"a").unwrap();
    assert_eq!(fs.sh("ls -A $HOST"), "");
    rustix::fs::linkat(&file, "", CWD, fs.guest.join("f"), AtFlags::EMPTY_PATH).unwrap();
    assert_eq!(fs.sh("stat -c '%a %h' f; cat $HOST/f"), "400 1\na");
}

#[test]
fn links_and_special_files_are_changed_themselves() {
    let fs = Mounted::new();
    fs.sh("touch -d @5 t; ln -s t l; chown -h 7:8 l; touch -h -d @9 l; ln -P l k");
    fs.sh("mkfifo p; chmod 600 p; touch -c p; mknod d c 300 70000");
    let wanted = "0 0 5\n7 8 9\nt\nfifo 600\n12c 11170";
    let show = "stat -c '%u %g %Y' t l; readlink k; stat -c '%F %a' p; stat -c '%t %T' d";
    assert_eq!(fs.sh(show), wanted);
    assert_eq!(fs.sh(&format!("cd $HOST; {show}")), wanted);
}

#[test]
fn attributes_that_the_host_obeys_are_disguised_or_refused() {
    let fs = Mounted::new();
    let (guest, host) = (fs.guest.join("f"), fs.host.join("f"));
    fs::write(&guest, "").unwrap();
    let set = |name, value: &[u8]| rustix::fs::setxattr(&guest, name, value, XattrFlags::empty());
    let get = |path: &Path, name| {
        let mut value = [0; 2000];
        rustix::fs::getxattr(path, name, &mut value[..]).map(|len| value[..len].to_vec())
    };
    let net_raw = [0x0200_0001u32, 1 << 13, 0, 0, 0].map(u32::to_le_bytes).concat();
    set("user.a", &[1; 1000]).unwrap();
    set("trusted.overlay.opaque", b"y").unwrap();
    set("security.capability", &net_raw).unwrap();

    assert_eq!(get(&guest, "user.a"), Ok(vec![1; 1000]));
    assert_eq!(get(&host, "security.capability"), Ok(net_raw));
    assert_eq!(get(&guest, "trusted.overlay.opaque"), Ok(b"y".to_vec()));
    assert_eq!(get(&host, "trusted.overlay.opaque"), Err(Errno::NODATA));
    assert_eq!(set("user.pvisor.trusted.x", b""), Err(Errno::PERM));
    assert_eq!(set("security.ima", b"x"), Err(Errno::OPNOTSUPP));

    fs::write(&guest, "a write drops the capability").unwrap();
    rustix::fs::removexattr(&guest, "user.a").unwrap();
    let mut names = [0; 100];
    let len = rustix::fs::listxattr(&guest, &mut names[..]).unwrap();
    assert_eq!(&names[..len], b"trusted.overlay.opaque\0");
}

#[test]
fn a_kernel_that_takes_no_notifications_is_fresh_after_sync() {
    let fs = Mounted::new();
    fs.sh("echo old >f; cat f; [ ! -e g ]");
    let mut open = File::open(fs.guest.join("f")).unwrap();
    fs.sh("echo longer >$HOST/f; echo g >$HOST/g");

    assert!(fs.server.sync(std::time::Duration::from_secs(30)));
    let mut text = String::new();
    open.read_to_string(&mut text).unwrap();
    assert_eq!((text.as_str(), fs.sh("cat g").as_str()), ("longer\n", "g"));
}
