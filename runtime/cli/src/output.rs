//! Writing to stdout, where a reader that has gone is no reason to panic.

use std::fmt::Display;
use std::io::{self, ErrorKind::BrokenPipe, Write};

use pvisor_sandbox::{Error, Result};

const ACTION: &str = "write to stdout";

/// In one write, so that a reader which stops at the first match has had all of it.
pub fn line(text: impl Display) -> Result<()> {
    io::stdout().write_all(format!("{text}\n").as_bytes()).map_err(failure)
}

pub fn failure(source: io::Error) -> Error {
    Error::Io { action: ACTION.into(), source }
}

/// Whether a command has failed only because the reader of its output has gone.
pub fn is_unread(error: &Error) -> bool {
    matches!(error, Error::Io { action, source } if action == ACTION && source.kind() == BrokenPipe)
}

/// Rows in aligned columns. A cell's control characters are escaped.
pub fn table<const N: usize>(rows: &[[String; N]]) -> Result<()> {
    let escape = |cell: &String| pvisor_sandbox::printable(cell).replace('\n', "\\n");
    let rows: Vec<_> = rows.iter().map(|row| row.each_ref().map(escape)).collect();
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(width);
    let lines = rows.iter().map(|row| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}   "));
        format!("{}\n", cells.collect::<String>().trim_end())
    });
    io::stdout().write_all(lines.collect::<String>().as_bytes()).map_err(failure)
}

/// For the user, beside whatever stdout has.
pub fn remark(text: impl Display) {
    let _ = writeln!(io::stderr(), "pvisor: {text}");
}

pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
