//! All the files that a sandbox sees, as one mount tree in this process's own mount namespace.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use pvisor_workspace::Stage;
use pvisor_workspace::record::Isolation;
use rustix::fs::CWD;
use rustix::mount::{self, MountFlags, UnmountFlags};

use super::tools::Tool;
use super::user::{HOST_NAME, User};
use super::{OwnTree, Recipe, SandboxOptions, tools};
use crate::error::Context;
use crate::mounting::{self, Root, Target, attach, copy_tree, overlay};
use crate::{Error, Result, mountinfo, sys};

const INERT: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);

/// A tmpfs that holds all of a run's mounts, so that they go with it.
pub struct Base(PathBuf);

pub struct Tree {
    pub path: PathBuf,
    /// What is mounted over the tools or the image, parents first.
    pub places: Vec<Place>,
    pub is_image: bool,
    root: Root,
    pub tools: Vec<Tool>,
    /// What had to be made in the workspace to mount on, parents first.
    pub mount_points: Vec<PathBuf>,
}

pub struct Place {
    /// From the sandbox's root, and without a symlink.
    pub path: PathBuf,
    pub is_read_only: bool,
    /// Whether the host uses it too.
    pub is_shared: bool,
}

enum Source {
    Bind {
        from: PathBuf,
        is_read_only: bool,
    },
    /// Read-only, and its sockets lead nowhere.
    Screened(PathBuf),
    Workspace,
}

impl Base {
    pub fn new(stage: &Stage) -> Result<Self> {
        mounting::go_private()?;
        let base = Self(stage.scratch().join("mounts"));
        let make = || {
            fs::create_dir(&base.0)?;
            mount::mount("tmpfs", &base.0, "tmpfs", INERT, c"mode=755")?;
            ["root", "image", "empty", "etc"]
                .iter()
                .try_for_each(|it| fs::create_dir(base.0.join(it)))
        };
        make().cannot(format_args!("mount a tmpfs on {:?}", base.0))?;
        Ok(base)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn image(&self) -> PathBuf {
        self.0.join("image")
    }

    pub fn unmount(&self) {
        let _ = mount::unmount(&self.0, UnmountFlags::DETACH);
    }
}

impl Drop for Base {
    fn drop(&mut self) {
        self.unmount();
    }
}

impl Tree {
    pub fn build(
        base: &Base,
        stage: &Stage,
        user: &User,
        options: &SandboxOptions,
        parents: Option<&Recipe>,
    ) -> Result<Self> {
        let (path, is_image, scratch) =
            (base.0.join("root"), options.image.is_some(), stage.scratch());
        let root = lay_root(base, &scratch, is_image).cannot("make the sandbox's root")?;
        // A child is named for its stage.
        let names =
            parents.map_or(HOST_NAME.into(), |_| format!("{HOST_NAME} {:.64}", stage.name()));
        let mut files = vec![
            ("resolv.conf", format!("nameserver {}\n", pvisor_net::NAME_SERVER)),
            ("hosts", format!("127.0.0.1 localhost {names}\n::1 localhost\n")),
        ];
        let (mut layers, mut tools) = (Vec::new(), Vec::new());
        if !is_image {
            files.extend(user.files());
            let find = || tools::find(&user.home, stage.workspace(), &[&scratch]);
            tools = parents.map_or_else(find, |recipe| recipe.tools.clone());
            layers = lay_tools(base, tools.clone(), options.isolation)
                .cannot("lay out the host's tools")?;
        }
        for (name, text) in files {
            let file = base.0.join("etc").join(name);
            fs::write(&file, text).cannot(format_args!("write {file:?}"))?;
            layers.push((Path::new("/etc").join(name), read_only(file)));
        }

        layers
            .retain(|(path, _)| !options.mounts.iter().any(|it| path.starts_with(&it.destination)));

        let mut places = Vec::new();
        let mut add = |path: &Path, source, is_read_only, is_shared| {
            layers.push((path.to_owned(), source));
            places.push(Place { path: path.to_owned(), is_read_only, is_shared });
        };
        for (path, from) in [(Path::new("/tmp"), scratch.join("tmp")), (&user.home, stage.home())] {
            add(path, Source::Bind { from, is_read_only: false }, false, false);
        }
        add(stage.workspace(), Source::Workspace, false, false);
        for mount in &options.mounts {
            let (from, is_read_only) = (mount.source.clone(), mount.is_read_only);
            add(&mount.destination, Source::Bind { from, is_read_only }, is_read_only, true);
        }

        layers.sort_by_key(|(path, _)| path.components().count());
        let mount_points = parents.map_or(Vec::new(), |recipe| recipe.mount_points.clone());
        let mut tree = Self { path, places, is_image, root, tools, mount_points };
        let Self { root, places, mount_points, .. } = &mut tree;
        for (path, source) in layers {
            let inside = path.ancestors().take_while(|it| it.starts_with(stage.workspace()));
            let absent = inside.take_while(|it| *it != stage.workspace() && root.find(it).is_err());
            mount_points.extend(Vec::from_iter(absent.map(Path::to_owned)).into_iter().rev());
            source.mount(root, &path, base, stage)?;
        }
        // The guest of an earlier run has had a say in where these paths lead.
        for place in places.iter_mut() {
            let found =
                root.find(&place.path).cannot(format_args!("find {:?} again", place.path))?;
            place.path = found.path;
        }
        places.sort_by_key(|place| place.path.components().count());
        if !is_image {
            sys::set_mount_attributes(root.dir.as_fd(), false, libc::MOUNT_ATTR_RDONLY, 0)
                .cannot("make the sandbox's root read-only")?;
        }
        Ok(tree)
    }

    pub fn own_trees(&self, stage: &Stage, user: &User) -> Vec<OwnTree> {
        let all = [
            (Path::new("/tmp"), stage.scratch().join("tmp"), false),
            (&user.home, stage.home(), false),
            (stage.workspace(), stage.upper(), true),
        ];
        let root = self.is_image.then(|| (Path::new("/"), stage.scratch().join("root"), true));
        let describe = |(path, dir, is_upper): (&Path, _, _)| OwnTree {
            path: self.root.find(path).map_or(path.into(), |it| it.path),
            dir,
            is_upper,
        };
        // A --mount can take the place of one.
        let is_covered =
            |it: &OwnTree| self.places.iter().any(|p| p.is_shared && p.path == it.path);
        all.into_iter().chain(root).map(describe).filter(|it| !is_covered(it)).collect()
    }

    pub fn on_host(&self, path: &Path) -> PathBuf {
        within(&self.path, path)
    }
}

/// A mount point is no change of the sandbox's.
impl Drop for Tree {
    fn drop(&mut self) {
        for path in self.mount_points.iter().rev() {
            let Ok(Target { path, .. }) = self.root.find(path) else { continue };
            let path = self.on_host(&path);
            let _ = mount::unmount(&path, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW);
            match fs::symlink_metadata(&path) {
                Ok(status) if status.is_file() && status.len() == 0 => drop(fs::remove_file(path)),
                _ => drop(fs::remove_dir(path)),
            }
        }
    }
}

fn within(root: &Path, path: &Path) -> PathBuf {
    root.join(path.strip_prefix("/").unwrap_or(path))
}

fn read_only(from: PathBuf) -> Source {
    Source::Bind { from, is_read_only: true }
}

fn lay_root(base: &Base, scratch: &Path, is_image: bool) -> io::Result<Root> {
    let path = base.0.join("root");
    fs::create_dir_all(scratch.join("tmp"))?;
    fs::set_permissions(scratch.join("tmp"), fs::Permissions::from_mode(0o1777))?;
    if is_image {
        let (upper, work) = (scratch.join("root"), scratch.join("root-work"));
        fs::create_dir_all(&upper)?;
        overlay(&[&base.image()], Some((&upper, &work)), &File::open(&path)?)?;
    } else {
        mount::mount("tmpfs", &path, "tmpfs", INERT, c"mode=755")?;
        fs::create_dir(path.join("var"))?;
        symlink("../tmp", path.join("var/tmp"))?;
    }
    let root = Root { dir: File::open(&path)?.into(), owner: (None, None) };
    for dir in ["/dev", "/proc", "/sys", "/run"].map(Path::new) {
        if root.make(dir, true)?.path != dir && dir != Path::new("/run") {
            return Err(io::Error::other(format!("the image's {dir:?} is a symlink")));
        }
    }
    Ok(root)
}

fn lay_tools(
    base: &Base,
    tools: Vec<Tool>,
    isolation: Isolation,
) -> io::Result<Vec<(PathBuf, Source)>> {
    let blank = base.0.join("blank");
    File::create(&blank)?;
    let mut layers =
        Vec::from_iter(tools::logins(&tools).into_iter().map(|it| (it, read_only(blank.clone()))));
    for Tool { path, is_system } in tools {
        let link = fs::read_link(&path).ok().filter(|_| path.parent() == Some("/".as_ref()));
        // A VM's file server opens no socket of a root file system.
        let is_safe = is_system || isolation == Isolation::Vm || !path.is_dir();
        match link.filter(|link| link.strip_prefix("/").unwrap_or(link).starts_with("usr")) {
            Some(link) => symlink(link, within(&base.0.join("root"), &path))?,
            None if is_safe => layers.push((path.clone(), read_only(path))),
            None => layers.push((path.clone(), Source::Screened(path))),
        }
    }
    Ok(layers)
}

impl Source {
    fn mount(&self, root: &Root, path: &Path, base: &Base, stage: &Stage) -> Result<()> {
        let is_dir = match self {
            Self::Bind { from, .. } | Self::Screened(from) => from.is_dir(),
            Self::Workspace => true,
        };
        let target =
            root.make(path, is_dir).cannot(format_args!("make {path:?} in the sandbox"))?;
        match self {
            Self::Bind { from, is_read_only } => bind(from, &target, *is_read_only),
            // An ordinary user cannot have an overlay of a directory with mounts in it.
            Self::Screened(from) => overlay(&[from, &base.0.join("empty")], None, &target.fd)
                .or_else(|_| bind(from, &target, true)),
            Self::Workspace => return mount_workspace(stage, &target),
        }
        .cannot(format_args!("mount {path:?} in the sandbox"))
    }
}

fn mount_workspace(stage: &Stage, target: &Target) -> Result<()> {
    let workspace = stage.workspace();
    let is_inside = |point: &PathBuf| point.starts_with(workspace) && point != workspace;
    if let Some(point) = mountinfo::read()?.into_iter().map(|mount| mount.point).find(is_inside) {
        let problem =
            format!("{point:?} is a mount, which cannot be staged; choose a directory without any");
        return Err(Error::file(workspace, problem));
    }
    let layer = (stage.upper(), stage.scratch().join("work"));
    overlay(&[workspace], Some((&layer.0, &layer.1)), &target.fd).cannot(format_args!(
        "stage {workspace:?} in {:?} (an overlay needs `stage_dir` on ext4, XFS or Btrfs)",
        layer.0
    ))
}

fn bind(from: &Path, target: &Target, is_read_only: bool) -> io::Result<()> {
    let tree = copy_tree(CWD, from, true)?;
    let writing = if is_read_only { libc::MOUNT_ATTR_RDONLY } else { 0 };
    let attributes = libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NODEV | writing;
    sys::set_mount_attributes(tree.as_fd(), true, attributes, libc::MS_PRIVATE)?;
    attach(&tree, target)
}
