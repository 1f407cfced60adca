//! Writing to stdout, where a reader that has gone is an error and not a panic.

use std::fmt::Display;
use std::io::Write;

use pvisor_sandbox::{Error, Result};

pub fn line(text: impl Display) -> Result<()> {
    writeln!(std::io::stdout(), "{text}")
        .map_err(|source| Error::Io { action: "write to stdout".into(), source })
}

/// Rows in aligned columns. A cell's control characters are escaped.
pub fn table<const N: usize>(rows: &[[String; N]]) -> Result<()> {
    let escape = |cell: &String| pvisor_sandbox::printable(cell).replace('\n', "\\n");
    let rows: Vec<_> = rows.iter().map(|row| row.each_ref().map(escape)).collect();
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(width);
    rows.iter().try_for_each(|row| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}   "));
        line(cells.collect::<String>().trim_end())
    })
}

/// For the user, beside whatever stdout has.
pub fn remark(text: impl Display) {
    let _ = writeln!(std::io::stderr(), "pvisor: {text}");
}

pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
