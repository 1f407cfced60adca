//! Single values as people write them, and what to say about one that is wrong.

use std::time::Duration;

use pvisor_vmm::MAX_VCPUS;

use super::MIB;
use crate::{Error, Result, printable};

const MIN_MEMORY: u64 = 16 * MIB;

/// One line, with the nearest key in place of a list of all.
pub fn explain(text: &str, error: &toml::de::Error) -> String {
    let before = error.span().and_then(|span| text.get(..span.start));
    let Some(number) = before.map(|it| it.matches('\n').count()) else {
        return format!("{:.300}", printable(error.message()));
    };
    let unknown = error.message().strip_prefix("unknown field `");
    let problem = match unknown.and_then(|rest| rest.rsplit_once("`, expected one of ")) {
        Some((key, known)) => {
            let hint = nearest(key, known.split('`').skip(1).step_by(2));
            format!("there is no setting {:?}; {hint}", key.chars().take(80).collect::<String>())
        }
        None => format!(
            "{:.200} in `{:.80}`; sizes, durations and paths take quotes, as \"1.5G\" and \"60s\" do, \
             and counts and booleans none",
            printable(error.message()),
            printable(text.lines().nth(number).unwrap_or_default().trim()),
        ),
    };
    format!("line {}: {problem}", number + 1)
}

/// The key that was likely meant, or else all of them.
pub fn nearest<'a>(key: &str, known: impl Iterator<Item = &'a str> + Clone) -> String {
    const ALIKE: u32 = 700;
    let key: String = key.chars().take(80).collect();
    let likeness = |known: &&str| (1e3 * strsim::jaro(&key.to_lowercase(), known)) as u32;
    match known.clone().max_by_key(likeness).filter(|best| likeness(best) >= ALIKE) {
        Some(best) => format!("the nearest is `{best}`"),
        None => format!("there are {}", known.collect::<Vec<_>>().join(", ")),
    }
}

pub fn within<T: PartialOrd + std::fmt::Display>(field: &str, value: T, most: T) -> Result<T> {
    if value > most {
        let problem =
            format!("{value} is above the configured {most}; set a resource limit instead");
        return Err(Error::invalid(field, problem));
    }
    Ok(value)
}

pub fn duration(field: &str, text: &str) -> Result<Duration> {
    /// Anything longer means "never", and would overflow a deadline.
    const LONGEST: Duration = Duration::from_secs(u32::MAX as u64);
    let problem = || format!("{text:?} is not a duration such as \"90s\"");
    let parsed = humantime::parse_duration(text).ok().filter(|time| !time.is_zero());
    parsed.map(|time| time.min(LONGEST)).ok_or_else(|| Error::invalid(field, problem()))
}

pub fn idle_time(field: &str, text: &str) -> Result<Option<Duration>> {
    if text == "off" {
        return Ok(None);
    }
    let problem = || format!("{text:?} is neither \"off\" nor a duration of at least \"1s\"");
    let time = duration(field, text).ok().filter(|time| time.as_secs() >= 1);
    time.map(Some).ok_or_else(|| Error::invalid(field, problem()))
}

pub fn vcpu_count(field: &str, text: &str) -> Result<u32> {
    let count = text.trim().parse().ok().filter(|count| (1..=MAX_VCPUS).contains(count));
    count.ok_or_else(|| Error::invalid(field, format!("{text:?} is not from 1 to {MAX_VCPUS}")))
}

pub fn size(key: &str, value: &toml::Value) -> Result<u64> {
    memory_size(key, &value.as_str().map_or(value.to_string(), Into::into))
}

pub fn memory_size(field: &str, text: &str) -> Result<u64> {
    let problem =
        || format!("{text:?} is not a size of at least 16MiB, such as \"512MiB\" or \"2G\"");
    parse_size(text)
        .filter(|&size| size >= MIN_MEMORY)
        .ok_or_else(|| Error::invalid(field, problem()))
}

/// Bytes, from `512m`, `512Mi`, `1.5G` and the like. Units are powers of 1024, as they are to Docker.
pub fn parse_size(text: &str) -> Option<u64> {
    let text = text.trim().to_ascii_lowercase();
    let (number, unit) =
        text.split_at(text.find(|c| !matches!(c, '0'..='9' | '.')).unwrap_or(text.len()));
    let power = match unit.trim_start().as_bytes() {
        [] | [b'b'] => 0,
        [prefix] | [prefix, b'i' | b'b'] | [prefix, b'i', b'b'] => {
            b"kmgt".iter().position(|known| known == prefix)? + 1
        }
        _ => return None,
    };
    let bytes = number.parse::<f64>().ok()? * (1u64 << (10 * power)) as f64;
    (bytes < (1u64 << 53) as f64).then_some(bytes as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_write_them() {
        for text in ["512m", "512M", "512Mi", "512MiB", "512 MB", "0.5G", "536870912"] {
            assert_eq!(parse_size(text), Some(512 * MIB), "{text}");
        }
        for text in ["", "m", "-1", "1,5G", "1e9", "12 parsecs", "99999999T"] {
            assert_eq!(parse_size(text), None, "{text}");
        }
    }
}
