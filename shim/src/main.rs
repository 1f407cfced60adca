//! `containerd-shim-pvisor-v2`: containerd's task API on pVisor. One shim serves a whole pod.
//!
//! containerd runs the program to `start` a shim, which runs it again as the server, and to `delete`
//! what a server has left.

mod events;
mod logger;
mod metrics;
mod process;
mod pvisor;
mod rootfs;
mod service;
mod stdio;
mod task;

use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use containerd_shim::publisher::RemotePublisher;
use containerd_shim::{Config, DeleteResponse, Error, ExitSignal, Flags, Result, StartOpts, util};
use pvisor_sandbox::oci;

use crate::events::Events;
use crate::pvisor::Pvisor;
use crate::service::Service;

const NAME: &str = "io.containerd.pvisor.v2";
/// A container whose shim is gone was killed, as far as anyone can tell.
const KILLED: u32 = 128 + libc::SIGKILL as u32;

struct Shim {
    id: String,
    namespace: String,
    bundle: PathBuf,
    socket: String,
    exit: Arc<ExitSignal>,
}

impl containerd_shim::Shim for Shim {
    type T = Service;

    fn new(_: &str, flags: &Flags, _: &mut Config) -> Self {
        Self {
            id: flags.id.clone(),
            namespace: flags.namespace.clone(),
            bundle: Path::new(".").join(&flags.bundle),
            socket: flags.socket.clone(),
            exit: Arc::default(),
        }
    }

    fn start_shim(&mut self, options: StartOpts) -> Result<String> {
        let config: oci::Config = oci::load(&self.bundle.join("config.json")).map_err(failure)?;
        let pod = config.sandbox_id().unwrap_or(&self.id);
        let address = containerd_shim::socket_address(&options.address, &self.namespace, pod);
        if UnixStream::connect(socket_path(&address)).is_err() {
            remove_socket(&address);
            // Each arena would hold on to memory of its own.
            containerd_shim::spawn(options, pod, vec![("MALLOC_ARENA_MAX", "1")])?;
        }
        util::write_address(&address)?;
        Ok(address)
    }

    fn delete_shim(&mut self) -> Result<DeleteResponse> {
        let pvisor = Pvisor::new(&self.namespace, &self.id, &self.bundle)?;
        let pid = pvisor.pid_of_container().unwrap_or(0);
        pvisor.delete()?;
        rootfs::unmount(&self.bundle)?;
        // The shim of a pod lives on when one of its containers goes.
        if let Ok(address) = util::read_file_to_str(self.bundle.join("address"))
            && UnixStream::connect(socket_path(&address)).is_err()
        {
            remove_socket(&address);
        }
        let exited_at = Some(util::timestamp()?).into();
        Ok(DeleteResponse { pid, exit_status: KILLED, exited_at, ..Default::default() })
    }

    fn wait(&mut self) {
        self.exit.wait();
        // The crate looks the address up in the first bundle, which may be gone by now.
        remove_socket(&self.socket);
    }

    fn create_task_service(&self, publisher: RemotePublisher) -> Service {
        // Pods must not hear the signals that containerd's process group gets.
        let _ = rustix::process::setsid();
        let events = Events::new(publisher, self.namespace.clone());
        Service::new(self.namespace.clone(), events, self.exit.clone())
    }
}

fn socket_path(address: &str) -> &str {
    address.trim_start_matches("unix://")
}

fn remove_socket(address: &str) {
    let _ = std::fs::remove_file(socket_path(address));
}

fn failure(error: impl std::fmt::Display) -> Error {
    Error::Other(error.to_string())
}

/// Names the operation and the object of a failed system call.
trait Context<T> {
    fn cannot(self, action: impl std::fmt::Display) -> Result<T>;
}

impl<T, E: Into<std::io::Error>> Context<T> for std::result::Result<T, E> {
    fn cannot(self, action: impl std::fmt::Display) -> Result<T> {
        self.map_err(|error| failure(format_args!("cannot {action}: {}", error.into())))
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn main() {
    let args: Vec<_> = std::env::args_os().skip(1).collect();
    if args.is_empty() || containerd_shim::parse(&args).is_ok_and(|flags| flags.version) {
        let version = env!("CARGO_PKG_VERSION");
        println!("containerd-shim-pvisor-v2 version {version}\ncontainerd runs it as {NAME}");
        return;
    }
    containerd_shim::run::<Shim>(NAME, None);
}
