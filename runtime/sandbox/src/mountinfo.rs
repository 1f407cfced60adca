//! The mount table.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use crate::Result;
use crate::error::Context;

pub struct Mount {
    /// The directory of its file system that it shows.
    pub root: PathBuf,
    pub point: PathBuf,
    pub is_writable: bool,
    pub kind: String,
    /// The file system's own options.
    pub options: Vec<String>,
}

pub fn read() -> Result<Vec<Mount>> {
    of_process("self")
}

pub fn of_process(pid: impl std::fmt::Display) -> Result<Vec<Mount>> {
    let path = format!("/proc/{pid}/mountinfo");
    let table = std::fs::read(&path).cannot(format_args!("read {path}"))?;
    Ok(table.split(|&byte| byte == b'\n').filter_map(parse).collect())
}

fn parse(line: &[u8]) -> Option<Mount> {
    let fields: Vec<_> = line.split(|&byte| byte == b' ').collect();
    let separator = fields.iter().position(|field| *field == b"-")?;
    let text = |index: usize| fields.get(index).map(|field| String::from_utf8_lossy(field));
    Some(Mount {
        root: unescape(fields.get(3)?),
        point: unescape(fields.get(4)?),
        is_writable: fields.get(5)?.starts_with(b"rw"),
        kind: text(separator + 1)?.into_owned(),
        options: text(separator + 3)?.split(',').map(str::to_owned).collect(),
    })
}

/// White space and backslashes are written as `\ooo`.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut path = Vec::with_capacity(field.len());
    while let Some((&first, rest)) = field.split_first() {
        let code = |digits| u8::from_str_radix(std::str::from_utf8(digits).ok()?, 8).ok();
        let escaped = rest.get(..3).filter(|_| first == b'\\').and_then(code);
        path.push(escaped.unwrap_or(first));
        field = if escaped.is_some() { &rest[3..] } else { rest };
    }
    OsString::from_vec(path).into()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_path_with_a_space_is_read_whole() {
        let mount =
            super::parse(br"1 2 0:3 / /my\040disk ro,nodev shared:1 - ext4 /dev/a rw,discard")
                .unwrap();
        assert_eq!((mount.point.to_str(), mount.is_writable), (Some("/my disk"), false));
        assert_eq!((mount.kind.as_str(), mount.options.len()), ("ext4", 2));
    }
}
