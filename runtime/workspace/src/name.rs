//! Paths below a workspace, and how they and other hostile text are shown.

use std::ffi::OsStr;
use std::fmt::{self, Write};
use std::os::unix::ffi::OsStrExt;

use serde::{Deserialize, Serialize};

/// Any bytes. An unusual one is written as git does: in double quotes, with C's escapes.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", from = "String")]
pub struct Name(pub(crate) Vec<u8>);

/// Whether a terminal would obey it, or it would hide or reorder what is around it.
pub(crate) fn is_deceptive(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200b}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}')
        || matches!(c, '\u{2066}'..='\u{2069}' | '\u{e0000}'..='\u{e007f}')
}

/// One line of text that can only be read.
pub fn escape(bytes: &[u8]) -> String {
    let mut out = String::new();
    for chunk in bytes.utf8_chunks() {
        for c in chunk.valid().chars() {
            if is_deceptive(c) && c != '\t' { out.extend(c.escape_default()) } else { out.push(c) }
        }
        out.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    out
}

impl Name {
    /// Takes a path as it is, or as it is shown.
    pub fn parse(text: &OsStr) -> Self {
        Self(unquote(text.as_bytes()).unwrap_or_else(|| text.as_bytes().to_vec()))
    }

    pub fn as_os_str(&self) -> &OsStr {
        OsStr::from_bytes(&self.0)
    }

    pub(crate) fn join(&self, name: &[u8]) -> Self {
        Self(if self.0.is_empty() { name.to_vec() } else { [&self.0, &b"/"[..], name].concat() })
    }

    pub(crate) fn parts(&self) -> impl DoubleEndedIterator<Item = &[u8]> {
        self.0.split(|&byte| byte == b'/')
    }

    pub(crate) fn last(&self) -> &[u8] {
        self.parts().next_back().unwrap_or_default()
    }

    /// The workspace's own name is empty.
    pub(crate) fn parent(&self) -> Self {
        Self(self.0[..self.0.iter().rposition(|&byte| byte == b'/').unwrap_or(0)].to_vec())
    }

    /// The nearest first, and without the workspace.
    pub(crate) fn ancestors(&self) -> impl Iterator<Item = Self> + use<> {
        std::iter::successors(Some(self.parent()), |name| Some(name.parent()))
            .take_while(|name| !name.0.is_empty())
    }

    /// Whether it is `other` or lies below that.
    pub(crate) fn is_within(&self, other: &Self) -> bool {
        other.0.is_empty()
            || self.0.strip_prefix(&other.0[..]).is_some_and(|rest| matches!(rest, [] | [b'/', ..]))
    }

    /// The outermost `.git` that it is, or is in. Some file systems ignore case.
    pub(crate) fn git_dir(&self) -> Option<Self> {
        let depth = self.parts().position(|part| part.eq_ignore_ascii_case(b".git"))?;
        Some(Self(self.parts().take(depth + 1).collect::<Vec<_>>().join(&b'/')))
    }
}

fn unquote(text: &[u8]) -> Option<Vec<u8>> {
    let (mut rest, mut bytes) = (text.strip_prefix(b"\"")?.strip_suffix(b"\"")?, Vec::new());
    loop {
        let (byte, used) = match *rest {
            [] => return Some(bytes),
            [b'\\', b'n', ..] => (b'\n', 2),
            [b'\\', b't', ..] => (b'\t', 2),
            [b'\\', byte @ (b'\\' | b'"'), ..] => (byte, 2),
            [b'\\', ..] => (u8::from_str_radix(str::from_utf8(rest.get(1..4)?).ok()?, 8).ok()?, 4),
            [byte, ..] => (byte, 1),
        };
        bytes.push(byte);
        rest = &rest[used..];
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_plain = |c| !is_deceptive(c) && c != '"' && c != '\\';
        if let Some(text) = str::from_utf8(&self.0).ok().filter(|text| text.chars().all(is_plain)) {
            return f.write_str(text);
        }
        f.write_char('"')?;
        for &byte in &self.0 {
            match byte {
                b'\n' => f.write_str("\\n"),
                b'\t' => f.write_str("\\t"),
                b'"' | b'\\' => write!(f, "\\{}", char::from(byte)),
                b' '..=b'~' => f.write_char(byte.into()),
                _ => write!(f, "\\{byte:03o}"),
            }?;
        }
        f.write_char('"')
    }
}

impl From<Name> for String {
    fn from(name: Name) -> String {
        name.to_string()
    }
}

impl From<String> for Name {
    fn from(text: String) -> Name {
        Name::parse(text.as_ref())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_name_is_shown_as_harmless_text_that_reads_back() {
        let mut random = fastrand::Rng::with_seed(1);
        let pieces: [&[u8]; 12] = [
            b"a",
            b" ",
            b"\n",
            b"\"",
            b"\\",
            b"\x1b",
            b"\xff",
            b"7",
            b"/",
            b"\xc2\x9b",
            b"\xc3\xa9",
            b"\xe2\x80\xae",
        ];
        for _ in 0..2000 {
            let chosen: Vec<_> =
                (0..random.usize(..6)).map(|_| pieces[random.usize(..12)]).collect();
            let name = Name(chosen.concat());
            let shown = name.to_string();
            assert!(!shown.contains(is_deceptive) && !escape(&name.0).contains(is_deceptive));
            assert_eq!(Name::from(shown), name);
        }
    }
}
