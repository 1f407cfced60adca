use pvisor_sandbox::{Error, Result, Runtime};

/// In the order of their numbers, from 1.
const NAMES: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT \
    CHLD CONT STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";

/// Send a signal to a container's first process
#[derive(clap::Args)]
pub struct Args {
    /// Send it to all of its processes
    #[arg(short, long)]
    all: bool,

    id: String,

    /// A name or a number
    #[arg(default_value = "TERM")]
    signal: String,
}

impl Args {
    pub fn run(self, runtime: &Runtime) -> Result<u8> {
        let signal = parse_signal(&self.signal).ok_or_else(|| Error::Invalid {
            field: "signal".into(),
            problem: format!(
                "unknown signal {:?}; use a name such as TERM, or a number up to 64",
                self.signal
            ),
        })?;
        runtime.container(&self.id.parse()?)?.kill(signal, self.all).map(|()| 0)
    }
}

fn parse_signal(text: &str) -> Option<i32> {
    let text = text.to_ascii_uppercase();
    let name = text.strip_prefix("SIG").unwrap_or(&text);
    let offset =
        |rest: &str| if rest.is_empty() { Some(0) } else { rest.parse::<i8>().ok().map(i32::from) };
    let number = match (name.strip_prefix("RTMIN"), name.strip_prefix("RTMAX")) {
        (Some(rest), _) => libc::SIGRTMIN() + offset(rest)?,
        (_, Some(rest)) => libc::SIGRTMAX() + offset(rest)?,
        _ => text
            .parse()
            .ok()
            .or_else(|| Some(NAMES.split(' ').position(|known| known == name)? as i32 + 1))?,
    };
    (0..=libc::SIGRTMAX()).contains(&number).then_some(number)
}

#[cfg(test)]
mod tests {
    #[test]
    fn signals_are_read_by_name_and_by_number() {
        let read = ["9", "kill", "SIGSYS", "RTMIN+3", "SIGRTMAX", "0", "65", "SIG9"]
            .map(super::parse_signal);
        assert_eq!(read, [Some(9), Some(9), Some(31), Some(37), Some(64), Some(0), None, None]);
    }
}
