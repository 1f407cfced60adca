//! What joins the image crate to this program: its settings, errors, log and progress.

use std::fmt::Display;
use std::path::Path;

use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use pvisor_image::{Config, Progress, Store};
use pvisor_sandbox::{Error, ImageSettings, MountedImage, Result, Runtime, printable};

pub fn config(runtime: &Runtime) -> Result<Config> {
    let settings = ImageSettings::load(runtime.profile.as_deref())?;
    Ok(Config {
        dir: settings.dir,
        mount_dir: ImageSettings::mount_dir(),
        cache_size: settings.cache_size,
        fill_after: settings.fill_after,
        registry_timeout: settings.registry_timeout,
        insecure_registries: settings.insecure_registries,
        trust_indexes: settings.trust_indexes,
        lazy_repositories: settings.lazy_repositories,
    })
}

/// For a sandbox.
pub fn mount_at(runtime: &Runtime, name: &str, path: &Path) -> Result<MountedImage> {
    pass_on_log();
    let store = Store::open(config(runtime)?).map_err(cannot("open the image cache"))?;
    let mounted = name.parse().and_then(|name| store.mount_at(&name, path, &Bars::default()));
    let mounted = mounted.map_err(cannot(format!("mount {name}")))?;
    Ok(MountedImage { digest: mounted.digest.to_string(), env: mounted.env })
}

pub fn cannot(action: impl Display) -> impl FnOnce(pvisor_image::Error) -> Error {
    move |error| Error::Reported(format!("cannot {action}: {error}"))
}

/// Only our own lines: those of the HTTP and TLS crates can hold tokens.
struct Log;

impl log::Log for Log {
    fn enabled(&self, metadata: &log::Metadata) -> bool {
        metadata.target().starts_with("pvisor_image")
    }

    fn log(&self, record: &log::Record) {
        if self.enabled(record.metadata()) {
            let line = printable(&record.args().to_string()).replace('\n', "\\n");
            match record.level() {
                log::Level::Error => pvisor_sandbox::log::error(line),
                log::Level::Warn => pvisor_sandbox::log::warn(line),
                _ => pvisor_sandbox::log::debug(line),
            }
        }
    }

    fn flush(&self) {}
}

pub fn pass_on_log() {
    let _ = log::set_logger(&Log);
    log::set_max_level(log::LevelFilter::Debug);
}

/// They are drawn on stderr, if that is a terminal.
#[derive(Default)]
pub struct Bars(MultiProgress);

impl Progress for Bars {
    fn begin(&self, what: &str, total: u64) -> Box<dyn Fn(u64) + Sync> {
        let style = ProgressStyle::with_template(
            "{msg:18} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}",
        );
        let bar = ProgressBar::new(total).with_style(style.expect("it is constant"));
        let bar =
            self.0.add(bar.with_message(what.to_owned()).with_finish(ProgressFinish::AndClear));
        bar.tick();
        Box::new(move |bytes| bar.inc(bytes))
    }
}
