use std::path::PathBuf;

use pvisor_sandbox::{ContainerId, ExtraMount, Publication, Result, Rule, Runtime, SandboxOptions};
use pvisor_workspace::record::Isolation;

use crate::{images, output};

/// Run a command on a staged copy of a directory, to review and apply its changes afterwards
#[derive(clap::Args)]
pub struct Args {
    /// The stage's name. Giving it again goes on with that stage [default: a new one]
    #[arg(long, value_name = "ID")]
    name: Option<ContainerId>,

    /// Take the tools from this image, which loads lazily [default: the host's, read-only]
    #[arg(long, value_name = "REF")]
    image: Option<String>,

    /// The directory to stage [default: the current one]
    #[arg(long, value_name = "DIR")]
    workspace: Option<PathBuf>,

    /// Let it reach a name, *.domain, address or network; nothing else leaves
    #[arg(long, value_name = "HOST[:PORT]")]
    allow: Vec<Rule>,

    /// What keeps it from the host
    #[arg(long, value_enum, default_value_t = Level::Vm)]
    isolation: Level,

    /// Pass a variable on, or set it
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    env: Vec<String>,

    /// Show it a file, directory or socket of the host's. Writes to it are not staged
    #[arg(long, value_name = "SRC:DST[:ro]")]
    mount: Vec<ExtraMount>,

    /// Forward a TCP port of the host's loopback to one of the sandbox's
    #[arg(short, long, value_name = "[ADDRESS:]PORT:PORT")]
    publish: Vec<Publication>,

    /// The command [default: a shell]
    #[arg(trailing_var_arg = true, value_name = "CMD")]
    command: Vec<String>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Level {
    /// A kernel of its own
    Vm,
    /// Namespaces, Landlock and seccomp, on the host's kernel
    Process,
}

/// No error shows a value.
pub fn variables(given: &[String]) -> Result<Vec<(String, String)>> {
    let read = |text: &String| {
        let (name, value) = match text.split_once('=') {
            Some((name, value)) => (name, Some(value.to_owned())),
            None => (text.as_str(), std::env::var(text).ok()),
        };
        // `--env $KEY` is an easy slip.
        let is_name =
            name.len() < 40 && name.bytes().all(|it| it.is_ascii_uppercase() || it == b'_');
        let shown = if is_name { name } else { "one of the variables" };
        let problem = format!("{shown} is not set here; export it, or write NAME=VALUE");
        let invalid = pvisor_sandbox::Error::Invalid { field: "--env".into(), problem };
        Ok((name.to_owned(), value.filter(|_| !name.is_empty()).ok_or(invalid)?))
    };
    given.iter().map(read).collect()
}

impl Args {
    pub fn run(self, runtime: &Runtime) -> Result<u8> {
        let Self { name, image, workspace, allow, isolation, env, mount, publish, command } = self;
        let isolation = match isolation {
            Level::Vm => Isolation::Vm,
            Level::Process => Isolation::Process,
        };
        let (env, mounts, directory) = (variables(&env)?, mount, std::env::current_dir().ok());
        let options = SandboxOptions {
            name,
            image,
            workspace,
            allow,
            later: Vec::new(),
            isolation,
            env,
            mounts,
            publish,
            command,
            directory,
        };
        let run = runtime.sandbox(&options, &|name, path| images::mount_at(runtime, name, path))?;
        if let count @ 1.. = run.changes.listed().count() {
            let (name, changes) = (&run.stage, output::count(count, "change"));
            output::remark(format_args!(
                "{changes} staged; see `pvisor review {name}`, then apply or drop"
            ));
        }
        Ok(run.status)
    }
}
