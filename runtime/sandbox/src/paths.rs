//! Reaching and replacing the host's files.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use rustix::fs::{Mode, OFlags};

/// A path to what `fd` is open on, for calls that take no descriptor.
pub fn fd_path(fd: impl AsFd) -> String {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd())
}

/// Calls `use_socket` with a path to `socket` that fits a socket address however deep it lies.
pub fn by_short_path<T>(
    socket: &Path,
    use_socket: impl FnOnce(&Path) -> io::Result<T>,
) -> io::Result<T> {
    match (socket.parent(), socket.file_name()) {
        (Some(dir), Some(name)) if socket.as_os_str().len() > 100 => {
            let dir = rustix::fs::open(dir, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
            use_socket(&Path::new(&fd_path(&dir)).join(name))
        }
        _ => use_socket(socket),
    }
}

/// Readers of `path` see its old content or all of the new.
pub fn write_atomically(path: &Path, bytes: &[u8]) -> io::Result<()> {
    replace(path, |mut draft| draft.write_all(bytes))
}

/// The same, also after a power cut.
pub fn write_durably(path: &Path, bytes: &[u8]) -> io::Result<()> {
    replace(path, |mut draft| draft.write_all(bytes).and_then(|()| draft.sync_all()))
}

/// The new file has the old one's mode before it has any content.
fn replace(path: &Path, fill: impl FnOnce(&File) -> io::Result<()>) -> io::Result<()> {
    let mut name = std::ffi::OsString::from(".");
    name.push(path.file_name().ok_or(ErrorKind::InvalidInput)?);
    name.push(format!(".{}", std::process::id()));
    let (draft, old) = (path.with_file_name(name), fs::metadata(path).ok());
    let write = || {
        let mode = old.as_ref().map_or(0o666, MetadataExt::mode);
        let file =
            File::options().write(true).create(true).truncate(true).mode(mode).open(&draft)?;
        old.iter().try_for_each(|old| file.set_permissions(old.permissions()))?;
        fill(&file).and_then(|()| fs::rename(&draft, path))
    };
    write().inspect_err(|_| drop(fs::remove_file(&draft)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_private_file_is_private_while_it_is_replaced_and_whole_after_a_failure() {
        let old = tempfile::NamedTempFile::new().unwrap();
        write_durably(old.path(), b"secret").unwrap();
        let failed = replace(old.path(), |draft| {
            assert_eq!(draft.metadata()?.mode() & 0o777, 0o600);
            Err(ErrorKind::StorageFull.into())
        });
        assert_eq!(failed.unwrap_err().kind(), ErrorKind::StorageFull);
        assert_eq!(fs::read(old.path()).unwrap(), b"secret");
    }
}
