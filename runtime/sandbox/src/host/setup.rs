//! `setup`. It can be run again at any time, and changes only what is missing or out of date.

use std::fs;
use std::path::{Path, PathBuf};

use toml_edit::DocumentMut;

use super::engines::Engine;
use super::kernel::{self, Recipe};
use crate::error::Context;
use crate::monitor::Blueprint;
use crate::settings::{self, SYSTEM_KERNEL, Settings};
use crate::snapshot::Template;
use crate::{Error, Result, Runtime, paths, process};

pub struct SetupOptions {
    pub allow_emulation: bool,
    /// A kernel that is built already.
    pub kernel: Option<PathBuf>,
    /// A Linux source tarball to build from, instead of Debian's.
    pub kernel_source: Option<PathBuf>,
    pub recipe: Recipe,
}

impl Runtime {
    /// Makes the template for containers without limits, so that their first start need not.
    /// Returns whether this host uses templates.
    pub fn prepare_template(&self) -> Result<bool> {
        let settings = Settings::load(self.profile.as_deref())?;
        let blueprint =
            Blueprint::new(&settings, self.guest_init, &Default::default(), None, String::new())?;
        let is_used = settings.templates && !blueprint.shape.emulated;
        is_used.then(|| Template::obtain(&settings.template_dir, &blueprint)).transpose()?;
        Ok(is_used)
    }
}

/// `say` gets a line for each step.
pub fn setup(options: &SetupOptions, mut say: impl FnMut(String)) -> Result<()> {
    // Every user's Podman reads what root writes, and fails if it cannot.
    if process::is_real_root() {
        rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    }
    // What can be refused is refused before the kernel's long build.
    let mut settings = Settings::load(None)?;
    let was_allowed = settings.allow_emulation;
    settings.allow_emulation |= options.allow_emulation;
    let is_kvm = matches!(settings.engine()?, pvisor_vmm::Engine::Kvm);
    let runtime = std::env::current_exe().cannot("find the pvisor binary")?;
    let edits = Engine::installed()
        .map(|engine| Ok((engine, engine.edit(&runtime)?)))
        .collect::<Result<Vec<_>>>();
    let edits = edits?;

    let is_given = options.kernel.is_some() || options.kernel_source.is_some();
    let packaged = settings::packaged_kernel().filter(|_| settings.kernel.is_none());
    match &settings.kernel {
        None if packaged.is_some() && is_given => {
            let problem =
                "the package has a kernel; to use another, name it as `kernel` in the settings";
            return Err(Error::invalid("--kernel", problem));
        }
        None if packaged.is_some() => {
            say(format!("kernel: the package's, {}", packaged.unwrap_or_default().display()))
        }
        Some(own) if own.is_file() && !is_given => {
            kernel::check(own)?;
            say(format!("kernel: keeping {}, which the settings name", own.display()));
        }
        Some(own) if own.is_file() => {
            let problem = format!(
                "the settings name the kernel {own:?}; remove `kernel` there, or replace that file"
            );
            return Err(Error::invalid("--kernel", problem));
        }
        configured => {
            let target =
                configured.clone().or_else(settings::user_kernel).unwrap_or(SYSTEM_KERNEL.into());
            let source = options.kernel_source.as_deref();
            let built =
                options.kernel.clone().map_or_else(|| kernel::build(options.recipe, source), Ok)?;
            let outcome =
                if kernel::install(&built, &target)? { "installed" } else { "up to date" };
            say(format!("kernel: {outcome} at {}", target.display()));
        }
    }

    if settings.allow_emulation && !was_allowed {
        let path = settings::files().pop().expect("the system's file is always read");
        let mut document = read_toml(&path)?;
        document["allow_emulation"] = toml_edit::value(true);
        write(&path, &document.to_string())?;
        say(format!("settings: allow_emulation = true in {}", path.display()));
    }
    say(match is_kvm {
        true => "engine: kvm".into(),
        false => "engine: emulated, because KVM is not usable here. It is slower, and not a hardened boundary".into(),
    });

    if edits.is_empty() {
        say("engines: none of Podman, Docker and containerd is installed; run this again once one is".into());
    }
    for (engine, edit) in edits {
        let name = engine.name();
        match edit {
            Some((path, text)) => {
                write(&path, &text)?;
                say(format!("{name}: registered in {}; {}", path.display(), engine.next_step()));
            }
            None => say(format!("{name}: {}", engine.exemption().unwrap_or("registered already"))),
        }
    }
    Ok(())
}

pub fn read_toml(path: &Path) -> Result<DocumentMut> {
    settings::read_optional(path)?
        .unwrap_or_default()
        .parse()
        .map_err(|error| Error::file(path, error))
}

pub fn create_parent(path: &Path) -> Result<()> {
    let dir = path.parent().unwrap_or(path);
    fs::create_dir_all(dir).cannot(format_args!("create {dir:?}"))
}

/// A file that is a symlink stays one.
pub fn write(path: &Path, text: &str) -> Result<()> {
    create_parent(path)?;
    let real = fs::canonicalize(path).unwrap_or(path.to_owned());
    paths::write_durably(&real, text.as_bytes()).cannot(format_args!("write {path:?}"))
}
