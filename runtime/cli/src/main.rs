//! The `pvisor` command: runc's verbs, and a few of its own.

mod globals;
mod images;
mod output;
mod verbs;

use std::process::ExitCode;

use clap::Parser;
use pvisor_sandbox::log;

use crate::globals::Globals;
use crate::verbs::Verb;

/// Runs OCI containers in KVM microVMs. It takes the commands and flags of runc.
#[derive(Parser)]
#[command(name = "pvisor", args_override_self = true, arg_required_else_help = true)]
struct Cli {
    #[command(flatten)]
    globals: Globals,

    /// Print the version
    #[arg(short, long, short_alias = 'V')]
    version: bool,

    #[command(subcommand)]
    verb: Option<Verb>,
}

fn main() -> ExitCode {
    let cli = match Cli::try_parse_from(globals::go_style(std::env::args_os())) {
        Ok(cli) => cli,
        Err(error) => {
            let _ = error.print();
            return ExitCode::from(u8::from(error.use_stderr()));
        }
    };
    let (name, failure) =
        cli.verb.as_ref().map_or(("pvisor", 1), |verb| (verb.name(), verb.failure_code()));
    let outcome = cli.globals.runtime().and_then(|runtime| match cli.verb {
        Some(verb) if !cli.version => verb.run(&runtime),
        // Docker reads the first line, as "NAME version NUMBER".
        _ => output::line(format_args!(
            "pvisor version {}\nspec: {}",
            env!("CARGO_PKG_VERSION"),
            pvisor_sandbox::oci::VERSION
        ))
        .map(|()| 0),
    });
    ExitCode::from(outcome.unwrap_or_else(|error| {
        // As SIGPIPE ends other tools.
        if output::is_unread(&error) {
            return 128 + libc::SIGPIPE as u8;
        }
        log::error(format_args!("{name} failed: {error}"));
        failure
    }))
}
