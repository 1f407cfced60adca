use std::path::PathBuf;

use pvisor_sandbox::{ExecOptions, Result, Runtime, oci};

/// Run one more process in a container
#[derive(clap::Args)]
pub struct Args {
    /// Take the whole process from this JSON file, instead of from flags and arguments
    #[arg(short, long, value_name = "FILE")]
    process: Option<PathBuf>,

    /// Return once it has started
    #[arg(short, long)]
    detach: bool,

    /// Give it a terminal
    #[arg(short, long)]
    tty: bool,

    /// Its working directory
    #[arg(long, value_name = "DIR")]
    cwd: Option<String>,

    /// Set a variable
    #[arg(short, long, value_name = "NAME=VALUE")]
    env: Vec<String>,

    /// Its user and group
    #[arg(short, long, value_name = "UID[:GID]", value_parser = parse_user)]
    user: Option<(u32, Option<u32>)>,

    /// Add a group
    #[arg(short = 'g', long, value_name = "GID")]
    additional_gids: Vec<u32>,

    /// Add a capability
    #[arg(short, long, value_name = "CAP_NAME")]
    cap: Vec<String>,

    /// Keep it from gaining privileges
    #[arg(long)]
    no_new_privs: bool,

    /// Its AppArmor profile, which is warned of: the guest has no AppArmor
    #[arg(long, value_name = "PROFILE")]
    apparmor: Option<String>,

    /// Its SELinux label, which is warned of: the guest has no SELinux
    #[arg(long, value_name = "LABEL")]
    process_label: Option<String>,

    /// Put it into this cgroup below the container's
    #[arg(long, value_name = "PATH")]
    cgroup: Option<String>,

    /// Wait for a paused container to resume, instead of failing
    #[arg(long)]
    ignore_paused: bool,

    #[command(flatten)]
    flags: super::create::ProcessFlags,

    /// The container's id, then the command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "ID [COMMAND]")]
    operands: Vec<String>,
}

fn parse_user(text: &str) -> Result<(u32, Option<u32>), std::num::ParseIntError> {
    let (uid, gid) = text.split_once(':').map_or((text, None), |(uid, gid)| (uid, Some(gid)));
    Ok((uid.parse()?, gid.map(str::parse).transpose()?))
}

impl Args {
    pub fn run(self, runtime: &Runtime) -> Result<u8> {
        let container = runtime.container(&self.operands[0].parse()?)?;
        let process = match &self.process {
            Some(path) => oci::load(path)?,
            None => self.adapt(container.first_process()?),
        };
        let (stdio, pid_file) = (self.flags.stdio(self.detach), self.flags.pid_file);
        let options = ExecOptions {
            process,
            pid_file,
            stdio,
            cgroup: self.cgroup,
            ignore_paused: self.ignore_paused,
        };
        let running = container.exec(&options)?;
        if self.detach { Ok(0) } else { running.wait() }
    }

    fn adapt(&self, mut process: oci::Process) -> oci::Process {
        let command = &self.operands[1..];
        process.args = command.strip_prefix(&["--".to_owned()]).unwrap_or(command).to_vec();
        process.terminal = self.tty;
        process.cwd = self.cwd.clone().unwrap_or(process.cwd);
        process.env.extend(self.env.iter().cloned());
        if let Some((uid, gid)) = self.user {
            (process.user.uid, process.user.gid) = (uid, gid.unwrap_or(process.user.gid));
        }
        process.user.additional_gids.extend(&self.additional_gids);
        let sets = process.capabilities.get_or_insert_default();
        for set in [&mut sets.bounding, &mut sets.effective, &mut sets.permitted, &mut sets.ambient]
        {
            set.extend(self.cap.iter().cloned());
        }
        process.no_new_privileges |= self.no_new_privs;
        process.apparmor_profile = self.apparmor.clone().unwrap_or_default();
        process.selinux_label = self.process_label.clone().unwrap_or_default();
        process
    }
}
