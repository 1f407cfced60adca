//! The machinery of the image benchmarks: a distant registry, and nodes that have never seen its image.

mod link;
mod node;

use std::fs::{self, File};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Args;
use tempfile::TempDir;

use self::link::Link;
pub use self::node::{Node, Snapshotter};
use crate::host::Host;
use crate::process::output_of;

/// A whole pull in the emulated lab takes minutes.
const PATIENCE: Duration = Duration::from_secs(3600);

#[derive(Args, Clone)]
#[command(next_help_heading = "Image benchmarks")]
pub struct ImageOptions {
    /// What tests/bench/images/stage prints
    #[arg(long)]
    image_stage: Option<PathBuf>,
    /// The rate from the registry, in Mbit/s
    #[arg(long, default_value_t = 100)]
    link_mbit: u32,
    /// The round trip to the registry, in ms
    #[arg(long, default_value_t = 20)]
    link_ms: u64,
    /// Run every peer's containers on runc, which leaves only the images to compare
    #[arg(long)]
    images_on_runc: bool,
}

impl ImageOptions {
    fn stage(&self) -> Result<&Path> {
        self.image_stage.as_deref().context("there is no --image-stage; use `make bench`")
    }
}

/// A server that is killed on drop.
struct Daemon(Child);

impl Daemon {
    fn start(command: &mut Command, log: &Path, is_ready: impl Fn() -> bool) -> Result<Self> {
        let file = File::create(log)?;
        command.stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file);
        let mut daemon = Self(command.spawn().with_context(|| format!("cannot run {command:?}"))?);
        let began = Instant::now();
        while !is_ready() {
            let is_coming = daemon.0.try_wait()?.is_none() && began.elapsed() < PATIENCE;
            ensure!(is_coming, "{command:?} did not start: {}", fs::read_to_string(log)?);
            thread::sleep(Duration::from_millis(20));
        }
        Ok(daemon)
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub struct Registry {
    pub link: Arc<Link>,
    _daemon: Daemon,
    directory: TempDir,
}

impl Registry {
    /// With `index`, the gzip image gets one from the pvisor that is measured.
    pub fn start(host: &Host, index: bool) -> Result<Self> {
        let directory = host.scratch_directory()?;
        let path = |name| directory.path().join(name);
        // The blobs are linked, and so stay as they are.
        output_of(
            Command::new("cp")
                .arg("-rs")
                .arg(host.images.stage()?.join("registry"))
                .arg(path("storage")),
        )?;
        let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
        let storage = format!("storage: {{filesystem: {{rootdirectory: {:?}}}}}", path("storage"));
        let log = "log: {level: error, accesslog: {disabled: true}}";
        fs::write(
            path("config.yml"),
            format!("{{version: 0.1, {log}, http: {{addr: '{address}'}}, {storage}}}"),
        )?;
        let mut serve = Command::new("docker-registry");
        let daemon =
            Daemon::start(serve.arg("serve").arg(path("config.yml")), &path("log"), || {
                TcpStream::connect(address).is_ok()
            })?;
        if index {
            fs::write(path("pvisor.toml"), format!("image_dir = {:?}", path("cache")))?;
            let mut command = host.pvisor.command();
            command.env("PVISOR_CONFIG", path("pvisor.toml")).args(["image", "index", "--push"]);
            patiently(command.arg(format!("{address}/gzip:1")))?;
            fs::remove_dir_all(path("cache"))?;
        }
        let link =
            Link::to(address, host.images.link_mbit, Duration::from_millis(host.images.link_ms))?;
        Ok(Self { link, _daemon: daemon, directory })
    }

    /// The bytes of an image's layers.
    pub fn size(&self, image: &str) -> Result<u64> {
        let root = self.directory.path().join("storage/docker/registry/v2");
        let digest = fs::read_to_string(
            root.join(format!("repositories/{image}/_manifests/tags/1/current/link")),
        )?;
        let hex = digest.trim_start_matches("sha256:");
        let manifest = fs::read(root.join(format!("blobs/sha256/{hex:.2}/{hex}/data")))?;
        let manifest: serde_json::Value = serde_json::from_slice(&manifest)?;
        let layers = manifest["layers"].as_array().context("the manifest has no layers")?;
        Ok(layers.iter().filter_map(|layer| layer["size"].as_u64()).sum())
    }
}

fn patiently(command: &mut Command) -> Result<String> {
    let output = Command::new("timeout")
        .arg(PATIENCE.as_secs().to_string())
        .arg(command.get_program())
        .args(command.get_args())
        .envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))))
        .output()?;
    ensure!(
        output.status.success(),
        "{command:?} failed: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(String::from_utf8_lossy(&output.stdout).into())
}
