//! Copies, archives and reverts of trees that change at random, as `find` and `getfattr` would see them.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use pvisor_workspace::copies::{Archive, Files, Listing, Packs};
use rustix::fs::{CWD, FileType, Mode, XattrFlags};

fn paths(root: &Path) -> Vec<PathBuf> {
    let mut all = vec![root.to_owned()];
    let entries = fs::read_dir(root).into_iter().flatten().flatten();
    let mut entries: Vec<_> = entries.map(|it| (it.path(), it.file_type().unwrap())).collect();
    entries.sort_by(|a, b| a.0.cmp(&b.0));
    for (path, kind) in entries {
        all.extend(if kind.is_dir() { paths(&path) } else { vec![path] });
    }
    all
}

fn describe(root: &Path) -> Vec<String> {
    let mut first_names = BTreeMap::new();
    let line = |path: PathBuf| {
        let (status, name) = (path.symlink_metadata().unwrap(), path.strip_prefix(root).unwrap());
        let data = status.is_file().then(|| {
            let first = first_names.entry(status.ino()).or_insert(name.to_owned()).clone();
            (xxhash_rust::xxh3::xxh3_64(&fs::read(&path).unwrap()), first)
        });
        let mut value = [0; 8];
        let note = rustix::fs::lgetxattr(&path, "user.note", &mut value).map(|_| value).ok();
        let (mode, time, link) = (status.mode(), status.modified().unwrap(), path.read_link().ok());
        format!("{name:?} {mode:o} {time:?} {data:?} {link:?} {note:?}")
    };
    paths(root).into_iter().map(line).collect()
}

/// Many steps fail, as on a name that is taken. Sizes and times repeat, so that they tell nothing.
fn churn(root: &Path, random: &mut fastrand::Rng) {
    for _ in 0..random.u32(1..25) {
        let all = paths(root);
        let old = all[random.usize(..all.len())].clone();
        let dirs: Vec<_> =
            all.iter().filter(|it| it.symlink_metadata().unwrap().is_dir()).collect();
        let new =
            dirs[random.usize(..dirs.len())].join(["a", "b", "c d", "\u{1b}\n"][random.usize(..4)]);
        let is_file = old.symlink_metadata().unwrap().is_file();
        let fill = |file: File, random: &mut fastrand::Rng| {
            file.write_all_at(&[random.u8(..3)], [0, 0, 300_000][random.usize(..3)])?;
            file.set_modified(UNIX_EPOCH + Duration::from_secs(500))
        };
        let _ = match random.u32(..12) {
            0 | 1 => fs::create_dir(new),
            2 | 3 => File::create_new(new).and_then(|file| fill(file, random)),
            4 if is_file => File::options().write(true).open(old).and_then(|it| fill(it, random)),
            5 if is_file => fs::hard_link(old, new),
            6 => symlink(["/", "..", "a"][random.usize(..3)], new),
            7 => rustix::fs::mknodat(CWD, new, FileType::Fifo, Mode::RWXU, 0).map_err(Into::into),
            8 if is_file => fs::set_permissions(old, fs::Permissions::from_mode(0o4751)),
            9 => rustix::fs::lsetxattr(old, "user.note", &[random.u8(..2)], XattrFlags::empty())
                .map_err(Into::into),
            10 if old != root => fs::rename(old, new),
            11 if old != root => fs::remove_file(&old).or_else(|_| fs::remove_dir_all(old)),
            _ => Ok(()),
        };
    }
}

struct Saved(Archive, Vec<File>);

fn save(root: &Path, earlier: Option<&Saved>) -> Saved {
    let (files, pack) = (Files::at(root).unwrap(), tempfile::tempfile().unwrap());
    let mut packs = Packs::new(&pack);
    let archive = files.archive(files.list().unwrap(), (earlier.map(|it| &it.0), 5), &mut packs);
    let kept = packs.finish().unwrap().into_iter();
    let kept = kept.map(|number| earlier.unwrap().1[usize::from(number)].try_clone().unwrap());
    Saved(archive.unwrap(), [pack].into_iter().chain(kept).collect())
}

fn revert(root: &Path, saved: &Saved, image_before: Option<i64>) -> pvisor_workspace::Result<()> {
    let files = Files::at(root)?;
    let reversal = files.reversal((&saved.0, &saved.1), image_before)?;
    reversal.check().and_then(|()| reversal.perform())
}

/// Lets the clock that files get their times from move on.
fn ripen() {
    std::thread::sleep(Duration::from_millis(25));
}

#[test]
fn a_tree_returns_to_any_archive_of_it_and_a_copy_is_exact() {
    let (dir, mut random) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(3));
    let (root, mut history) = (dir.path(), Vec::<(Saved, Vec<String>)>::new());
    for round in 0..150 {
        churn(root, &mut random);
        if round % 3 == 0 {
            ripen();
        }
        history.push((save(root, history.last().map(|it| &it.0)), describe(root)));
        let (copy, files) = (tempfile::tempdir().unwrap(), Files::at(root).unwrap());
        let listing = Listing::from_bytes(&files.list().unwrap().to_bytes().unwrap()).unwrap();
        files.copy(&listing, copy.path()).unwrap();
        assert_eq!(describe(copy.path()), describe(root), "round {round}");

        churn(root, &mut random);
        let (saved, wanted) =
            &history[random.usize(history.len().saturating_sub(4)..history.len())];
        revert(root, saved, None).unwrap();
        assert_eq!(describe(root), *wanted, "round {round}");
    }
}

fn image() -> tempfile::TempDir {
    let dir = tempfile::tempdir().unwrap();
    fs::create_dir_all(dir.path().join("usr/bin")).unwrap();
    fs::write(dir.path().join("usr/bin/tool"), vec![7; 100_000]).unwrap();
    fs::write(dir.path().join("settings"), "plain").unwrap();
    ripen();
    dir
}

#[test]
fn a_later_archive_holds_only_what_has_changed_and_a_revert_touches_only_that() {
    let dir = image();
    let (first, tool) = (save(dir.path(), None), dir.path().join("usr/bin/tool"));
    let stamp = || tool.metadata().map(|it| (it.ino(), it.ctime(), it.ctime_nsec())).unwrap();
    let before = stamp();
    fs::write(dir.path().join("settings"), "fancy").unwrap();
    let second = save(dir.path(), Some(&first));
    assert_eq!((second.1[0].metadata().unwrap().len(), second.0.packs()), (12 + 5, 2));

    revert(dir.path(), &first, None).unwrap();
    assert_eq!(fs::read_to_string(dir.path().join("settings")).unwrap(), "plain");
    assert_eq!(stamp(), before);
}

#[test]
fn a_damaged_pack_is_refused_before_anything_is_touched() {
    let dir = image();
    let saved = save(dir.path(), None);
    fs::remove_dir_all(dir.path().join("usr")).unwrap();
    fs::write(dir.path().join("new"), "").unwrap();
    let before = describe(dir.path());
    saved.1[0].write_all_at(b"x", 50_000).unwrap();
    let error = revert(dir.path(), &saved, None).unwrap_err().to_string();
    assert!(error.contains("usr/bin/tool") && error.contains("is damaged"), "{error}");
    assert_eq!(describe(dir.path()), before);
}

#[test]
fn a_new_copy_of_the_image_gets_the_changes_and_another_image_is_refused() {
    let dir = image();
    let began = Some(UNIX_EPOCH.elapsed().unwrap().as_nanos() as i64 - 15_000_000);
    fs::write(dir.path().join("settings"), "fancy").unwrap();
    let saved = save(dir.path(), None);

    let same = image();
    revert(same.path(), &saved, began).unwrap();
    assert_eq!(describe(same.path()), describe(dir.path()));
    type Change = fn(&Path) -> std::io::Result<()>;
    let changes: [(Change, _); 3] = [
        (|bin| fs::write(bin.join("tool"), vec![8; 100_000]), "/usr/bin/tool differs"),
        (|bin| fs::remove_file(bin.join("tool")), "/usr/bin/tool is missing"),
        (|bin| fs::write(bin.join("more"), "x"), "/usr/bin/more is new"),
    ];
    for (change, cause) in changes {
        let other = image();
        change(&other.path().join("usr/bin")).unwrap();
        let error = revert(other.path(), &saved, began).unwrap_err().to_string();
        assert!(error.contains("another image") && error.contains(cause), "{error}");
    }
}
