use pvisor_sandbox::{ContainerId, Result, Rule, Runtime};

/// Let a running sandbox or container reach a host
#[derive(clap::Args)]
#[group(id = "allow")]
pub struct Args {
    /// Its name or id, or the start of that
    id: ContainerId,

    /// A name, *.domain, address or network
    #[arg(required = true, value_name = "HOST[:PORT]")]
    rules: Vec<Rule>,
}

impl Args {
    pub fn run(self, runtime: &Runtime) -> Result<u8> {
        self.change(runtime, true)
    }

    pub fn change(self, runtime: &Runtime, allows: bool) -> Result<u8> {
        self.rules.iter().try_for_each(|it| runtime.change_egress(&self.id, allows, it)).map(|()| 0)
    }
}
