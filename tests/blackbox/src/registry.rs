//! Debian's docker-registry on loopback, behind a proxy that a test can make misbehave.

use std::fs;
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

use crate::proxy::Proxy;
use crate::{eventually, finish, repository};

pub struct Registry {
    /// Its own host and port.
    pub direct: String,
    pub proxy: Proxy,
    daemon: Child,
    dir: TempDir,
}

impl Default for Registry {
    fn default() -> Self {
        Self::with("")
    }
}

impl Registry {
    /// `http` has more keys for that section of its configuration, each with a comma after it.
    pub fn with(http: &str) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let direct = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
        let config = format!(
            "{{version: 0.1, log: {{level: error, accesslog: {{disabled: true}}}}, \
             storage: {{filesystem: {{rootdirectory: {:?}}}}}, http: {{{http} secret: s, addr: {direct:?}}}}}",
            dir.path()
        );
        fs::write(dir.path().join("config.yml"), config).unwrap();
        let mut serve = Command::new("docker-registry");
        serve
            .arg("serve")
            .arg(dir.path().join("config.yml"))
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        let daemon = serve.spawn().expect("install docker-registry");
        let registry = Self { proxy: Proxy::to(&direct), direct, daemon, dir };
        eventually(true, || TcpStream::connect(&registry.direct).is_ok());
        registry
    }

    /// The directory that it keeps everything in.
    pub fn storage(&self) -> &Path {
        self.dir.path()
    }

    /// Pushes `NAME:1`, as `tests/publish` does, and returns its name behind the proxy.
    #[track_caller]
    pub fn publish(&self, format: &str, name: &str, layers: &[impl AsRef<Path>]) -> String {
        let mut publish = Command::new(repository().join("tests/publish"));
        publish
            .args([format, &format!("{}/{name}:1", self.direct)])
            .args(layers.iter().map(AsRef::as_ref));
        finish(&mut publish).ok();
        format!("{}/{name}:1", self.proxy.address)
    }

    /// Busybox, and a layer with `/data/0` to `/data/15`. Each is 1 MiB of random bytes, and
    /// `/data/sums` has their SHA-256.
    pub fn publish_data(&self, format: &str, name: &str) -> String {
        let dir = tempfile::tempdir().unwrap();
        let script = r#"mkdir data root; tar -xpC root -f "$("$0" busybox)"; tar -b1 -cC root -f 0.tar .
            for n in $(seq 0 15); do head -c 1M /dev/urandom >data/$n; done
            sha256sum data/* >sums; mv sums data; tar -b1 --sort=name -cf 1.tar data"#;
        let mut make = Command::new("sh");
        finish(make.args(["-ec", script]).arg(repository().join("tests/images")).current_dir(&dir))
            .ok();
        self.publish(format, name, &["0.tar", "1.tar"].map(|name| dir.path().join(name)))
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        let _ = self.daemon.kill();
        let _ = self.daemon.wait();
    }
}
