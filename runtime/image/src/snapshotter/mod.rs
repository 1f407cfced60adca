//! A proxy snapshotter for containerd, and a relay for the kubelet's image service, on one socket.
//!
//! Each mounted image has a process of its own, so this one can be restarted at any time.

mod api;
mod grpc;
mod lazy;
mod secrets;
mod service;
mod snapshots;

use std::fs::{self, File};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use h2::RecvStream;
use h2::server::SendResponse;
use ureq::http::Request;

use self::grpc::{Code, Status};
use self::service::Service;
use crate::error::Context;
use crate::{Config, Error, Result, files};

const SNAPSHOTS: &str = "/containerd.services.snapshots.v1.Snapshots/";
const IMAGES: &str = "/runtime.v1.ImageService/";

pub struct Options {
    pub socket: PathBuf,
    /// Where the snapshots are kept.
    pub dir: PathBuf,
    pub containerd: PathBuf,
}

/// Returns only if it cannot start.
pub fn run(config: Config, options: Options) -> Result<()> {
    let dir = std::path::absolute(&options.dir).cannot(format_args!("find {:?}", options.dir))?;
    if dir.to_str().is_none_or(|text| text.contains([':', ',', '\\'])) {
        return Err(Error::file(
            dir,
            "an overlay cannot have : , or \\ in its paths; choose another directory",
        ));
    }
    rustix::process::umask(rustix::fs::Mode::from(0o022));
    files::make_dir(&dir)?;
    let only = File::open(&dir).cannot(format_args!("open {dir:?}"))?;
    only.try_lock().map_err(|_| Error::file(&dir, "another snapshotter uses it; stop that one"))?;
    if config.lazy_repositories.is_none() {
        log::warn!(
            "a lazy image can pose as another on this node; unless all are trusted, set `lazy_repositories`"
        );
    }
    let service = Arc::new(Service::new(config, &dir)?);
    let listener = listen(&options.socket)?;
    let containerd: Arc<Path> = options.containerd.into();

    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_io()
        .build()
        .cannot("start the server")?;
    runtime.block_on(async {
        let listener = tokio::net::UnixListener::from_std(listener).cannot("start the server")?;
        tell_systemd();
        loop {
            let Ok((connection, _)) = listener.accept().await else {
                std::thread::sleep(Duration::from_millis(100));
                continue;
            };
            let (service, containerd) = (service.clone(), containerd.clone());
            tokio::spawn(async move {
                let mut connection = h2::server::handshake(connection).await?;
                while let Some((request, respond)) = connection.accept().await.transpose()? {
                    tokio::spawn(serve(service.clone(), containerd.clone(), request, respond));
                }
                Ok::<_, h2::Error>(())
            });
        }
    })
}

fn listen(path: &Path) -> Result<UnixListener> {
    path.parent().into_iter().try_for_each(files::make_dir)?;
    if UnixStream::connect(path).is_ok() {
        return Err(Error::file(
            path,
            "another program listens there; stop it, or choose another socket",
        ));
    }
    if fs::symlink_metadata(path).is_ok_and(|old| old.file_type().is_socket()) {
        let _ = fs::remove_file(path);
    }
    let listen = || {
        let listener = UnixListener::bind(path)?;
        fs::set_permissions(path, fs::Permissions::from_mode(0o600))?;
        listener.set_nonblocking(true).map(|()| listener)
    };
    listen().cannot(format_args!("listen at {path:?}"))
}

fn tell_systemd() {
    if let Some((socket, path)) =
        UnixDatagram::unbound().ok().zip(std::env::var_os("NOTIFY_SOCKET"))
    {
        let _ = socket.send_to(b"READY=1", path);
    }
}

async fn serve(
    service: Arc<Service>,
    containerd: Arc<Path>,
    request: Request<RecvStream>,
    respond: SendResponse<Bytes>,
) -> Result<(), h2::Error> {
    let (head, mut body) = request.into_parts();
    let Some(body) = grpc::receive(&mut body).await else { return Ok(()) };
    let path = head.uri.path().to_owned();
    if let Some(method) = path.strip_prefix(IMAGES) {
        let pull = grpc::decode(&body).ok().filter(|_| method == "PullImage");
        let offer = pull.and_then(|pull| service.secrets.offer(pull));
        let has_succeeded = grpc::relay(&containerd, head, body, respond).await?;
        if let Some(Err(error)) =
            offer.filter(|_| has_succeeded).map(|offer| service.note_pull(&offer))
        {
            log::warn!("{error}");
        }
        return Ok(());
    }
    let call = move || match path.strip_prefix(SNAPSHOTS) {
        Some(method) => service.call(method, &body),
        None => Err(Status(Code::Unimplemented, format!("there is no method {path}"))),
    };
    grpc::answer(respond, tokio::task::spawn_blocking(call).await.expect("a panic aborts"))
}
