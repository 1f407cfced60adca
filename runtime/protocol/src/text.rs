//! Text that crosses to logs, terminals and engines.

use std::io;

/// An OS error in the lower-case words that engines search a runtime's messages for.
pub fn describe(error: &io::Error) -> String {
    let text = error.to_string();
    match text.split_once(" (os error ") {
        Some((words, _)) if error.raw_os_error().is_some() => words.to_lowercase(),
        _ => text,
    }
}

/// `text` with control characters other than newlines escaped, so that it cannot drive a terminal.
pub fn printable(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() && c != '\n' { out.extend(c.escape_default()) } else { out.push(c) }
    }
    out
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_errno_reads_as_engines_expect() {
        assert_eq!(describe(&io::Error::from_raw_os_error(13)), "permission denied");
        assert_eq!(describe(&io::Error::other("Kept (os error 1)")), "Kept (os error 1)");
    }

    #[test]
    fn escape_sequences_become_text() {
        assert_eq!(printable("a\x1b[2J\r\né"), "a\\u{1b}[2J\\r\né");
    }
}
