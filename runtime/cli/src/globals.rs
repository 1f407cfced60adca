//! The flags that come before the verb.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Args, ValueEnum};
use pvisor_sandbox::{CgroupDriver, Result, Runtime, log};

static GUEST_INIT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/guest-init"));

#[derive(Args)]
pub struct Globals {
    /// Where the state of containers is kept [default: /run/pvisor, or $XDG_RUNTIME_DIR/pvisor]
    #[arg(long, value_name = "DIR")]
    root: Option<PathBuf>,

    /// Log to this file instead of stderr
    #[arg(long, value_name = "FILE")]
    log: Option<PathBuf>,

    /// The format of the log
    #[arg(long, value_enum, default_value_t = LogFormat::Text)]
    log_format: LogFormat,

    /// Also log each step, with its time
    #[arg(long)]
    debug: bool,

    /// Take cgroupsPath as slice:prefix:name, and let systemd make the cgroup
    #[arg(long)]
    systemd_cgroup: bool,

    /// How the cgroup on the host is made
    #[arg(long, value_enum, value_name = "DRIVER")]
    cgroup_manager: Option<CgroupManager>,

    /// Apply [profiles.NAME] of the settings
    #[arg(long, value_name = "NAME")]
    profile: Option<String>,

    /// Accepted for runc's sake: whether a command is rootless is detected
    #[arg(long, hide = true, value_parser = ["auto", "true", "false"])]
    rootless: Option<String>,

    /// Accepted for runc's sake: pVisor does not use CRIU
    #[arg(long, hide = true)]
    criu: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

#[derive(Clone, Copy, ValueEnum)]
enum CgroupManager {
    Cgroupfs,
    Systemd,
    Disabled,
}

impl Globals {
    /// Also opens the log.
    pub fn runtime(&self) -> Result<Runtime> {
        let format = match self.log_format {
            LogFormat::Text => log::Format::Text,
            LogFormat::Json => log::Format::Json,
        };
        log::init(self.log.as_deref(), format, self.debug)?;
        let cgroup_driver = match (self.cgroup_manager, self.systemd_cgroup) {
            (Some(CgroupManager::Disabled), _) => CgroupDriver::Disabled,
            (Some(CgroupManager::Systemd), _) | (_, true) => CgroupDriver::Systemd,
            _ => CgroupDriver::Cgroupfs,
        };
        let root = self.root.clone().unwrap_or_else(pvisor_sandbox::default_root);
        Ok(Runtime { root, cgroup_driver, profile: self.profile.clone(), guest_init: GUEST_INIT })
    }
}

/// Rewrites the spellings that Go's flag parser also takes, `-name` and `--switch=false`.
///
/// Only flags that the verb has are touched, and nothing after its first operand.
pub fn go_style(args: impl IntoIterator<Item = OsString>) -> Vec<OsString> {
    let mut args = args.into_iter();
    let mut rewritten: Vec<OsString> = args.next().into_iter().collect();
    let root = <crate::Cli as clap::CommandFactory>::command();
    let mut command = &root;
    while let Some(arg) = args.next() {
        let Some(flag) =
            arg.to_str().and_then(|text| text.strip_prefix('-')).filter(|flag| *flag != "-")
        else {
            let verb = command.find_subcommand(&arg);
            rewritten.push(arg);
            match verb {
                Some(verb) => command = verb,
                None => break,
            }
            continue;
        };
        let flag = flag.strip_prefix('-').unwrap_or(flag);
        let (name, value) =
            flag.split_once('=').map_or((flag, None), |(name, value)| (name, Some(value)));
        let is_named = |known: &&clap::Arg| {
            known.get_long() == Some(name)
                || known.get_short().is_some_and(|s| name == s.to_string())
        };
        let Some((known, long)) =
            command.get_arguments().find(is_named).and_then(|k| Some((k, k.get_long()?)))
        else {
            rewritten.push(arg);
            continue;
        };
        match (known.get_action().takes_values(), value) {
            (false, Some("false")) => {}
            (false, None | Some("true")) => rewritten.push(format!("--{long}").into()),
            (_, Some(value)) => rewritten.push(format!("--{long}={value}").into()),
            (true, None) => {
                // Joined, so that a value such as -1 is not taken for a flag.
                let mut joined = OsString::from(format!("--{long}"));
                args.next()
                    .into_iter()
                    .for_each(|value| joined.extend(["=".as_ref(), value.as_os_str()]));
                rewritten.push(joined);
            }
        }
    }
    rewritten.extend(args);
    rewritten
}

#[cfg(test)]
mod tests {
    #[test]
    fn go_spellings_are_understood_up_to_the_first_operand() {
        let typed = "pvisor -root /r --debug=false exec -d=true -cwd / id sh -c --tty=false";
        let read = super::go_style(typed.split(' ').map(Into::into));
        assert_eq!(
            read.join(" ".as_ref()),
            "pvisor --root=/r exec --detach --cwd=/ id sh -c --tty=false"
        );
    }
}
