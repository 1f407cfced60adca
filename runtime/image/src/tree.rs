//! The layers' entries, merged into the tree that a container sees.

use std::collections::BTreeMap;

use pvisor_fs::constant::Node;

use crate::layer::index::{Entry, Kind};
use crate::layer::quote;
use crate::limits;

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";
const ROOT: usize = 0;

/// Where a regular file starts, in the stream of which layer.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Place {
    pub layer: usize,
    pub start: u64,
}

/// The root comes first, and each node has a place.
pub struct Tree {
    pub nodes: Vec<Node>,
    pub places: Vec<Place>,
}

type Listing = BTreeMap<Box<[u8]>, usize>;

/// Files that have been replaced or removed stay in it, without a name.
pub struct Merger {
    files: Vec<(Node, Place, Listing)>,
    layer: usize,
}

/// The names in a path, which must stay inside the image.
fn split(path: &[u8]) -> Result<Vec<&[u8]>, &'static str> {
    let mut names = Vec::new();
    for name in path.split(|&byte| byte == b'/') {
        match name {
            b"" | b"." => {}
            b".." => _ = names.pop().ok_or("leads out of the image")?,
            name if name.strip_prefix(WHITEOUT).unwrap_or(name).len() > limits::NAME
                || path.len() > limits::PATH =>
            {
                return Err("is too long");
            }
            name if name.contains(&0) => return Err("holds a NUL"),
            name => names.push(name),
        }
    }
    Ok(names)
}

/// What an entry removes from the lower layers, if it is no file.
fn removes<'a>(name: &'a [u8], entry: &Entry) -> Option<&'a [u8]> {
    // An overlay takes this device for a whiteout, so that is what it is under any engine.
    name.strip_prefix(WHITEOUT).or((entry.kind == Kind::CharDevice(0, 0)).then_some(name))
}

fn directory() -> Node {
    Node { mode: libc::S_IFDIR | 0o755, ..Node::default() }
}

impl Merger {
    pub fn new() -> Self {
        Self { files: vec![(directory(), Place::default(), BTreeMap::new())], layer: 0 }
    }

    pub fn add_layer(&mut self, entries: &[Entry]) -> Result<(), String> {
        // Whiteouts hide only what lower layers have, wherever in the layer they stand.
        for step in [Self::hide, Self::add] {
            for entry in entries {
                let done = split(&entry.path).and_then(|names| step(self, &names, entry));
                done.map_err(|problem| format!("the path {} {problem}", quote(&entry.path)))?;
            }
        }
        self.layer += 1;
        Ok(())
    }

    fn find(&self, names: &[&[u8]]) -> Option<usize> {
        names.iter().try_fold(ROOT, |dir, &name| self.files[dir].2.get(name).copied())
    }

    fn hide(&mut self, names: &[&[u8]], entry: &Entry) -> Result<(), &'static str> {
        if let Some((&name, above)) = names.split_last()
            && let Some(hidden) = removes(name, entry)
            && let Some(dir) = self.find(above)
        {
            if name == OPAQUE {
                self.files[dir].2.clear()
            } else {
                _ = self.files[dir].2.remove(hidden)
            }
        }
        Ok(())
    }

    fn insert(
        &mut self,
        dir: usize,
        name: &[u8],
        node: Node,
        start: u64,
    ) -> Result<usize, &'static str> {
        let id = self.files.len();
        if id > limits::FILES {
            return Err("is past the limit of 2,000,000 files");
        }
        self.files.push((node, Place { layer: self.layer, start }, BTreeMap::new()));
        self.files[dir].2.insert(name.into(), id);
        Ok(id)
    }

    fn add(&mut self, names: &[&[u8]], entry: &Entry) -> Result<(), &'static str> {
        let Some((&name, above)) = names.split_last() else {
            self.files[ROOT].0 =
                Some(node(entry)?).filter(Node::is_dir).ok_or("is not a directory")?;
            return Ok(());
        };
        // AUFS kept its own books under such names.
        if above.iter().any(|name| name.starts_with(WHITEOUT)) {
            return Ok(());
        }
        let mut dir = ROOT;
        for &name in above {
            dir = match self.find_in(dir, name) {
                Some((id, node, _)) if node.is_dir() => id,
                Some((_, _, layer)) if layer == self.layer => {
                    return Err("leads through a link or a file");
                }
                _ => self.insert(dir, name, directory(), 0)?,
            };
        }
        match (&entry.kind, self.find_in(dir, name)) {
            _ if removes(name, entry).is_some() => {}
            (Kind::HardLink(target), _) => {
                let id =
                    self.find(&split(target).map_err(|_| "is a link that leads out of the image")?);
                let id = id
                    .filter(|&id| !self.files[id].0.is_dir())
                    .ok_or("is a hard link to no file")?;
                self.files[dir].2.insert(name.into(), id);
                // An engine applies the link's header to the file.
                let (own, file) = (node(entry)?, &mut self.files[id].0);
                (file.uid, file.gid, file.mtime) = (own.uid, own.gid, own.mtime);
                if file.target.is_empty() {
                    file.mode = file.mode & libc::S_IFMT | own.mode & !libc::S_IFMT;
                }
            }
            (Kind::Directory, Some((id, lower, _))) if lower.is_dir() => {
                self.files[id].0 = node(entry)?
            }
            (&Kind::File { start, .. }, _) => _ = self.insert(dir, name, node(entry)?, start)?,
            _ => _ = self.insert(dir, name, node(entry)?, 0)?,
        }
        Ok(())
    }

    fn find_in(&self, dir: usize, name: &[u8]) -> Option<(usize, &Node, usize)> {
        let id = *self.files[dir].2.get(name)?;
        Some((id, &self.files[id].0, self.files[id].1.layer))
    }

    /// Numbers what still has a name, breadth first.
    pub fn finish(mut self) -> Tree {
        let mut tree = Tree { nodes: Vec::new(), places: Vec::new() };
        let (mut order, mut numbers) = (vec![ROOT], vec![None; self.files.len()]);
        let mut take = |tree: &mut Tree, id: usize, parent| {
            let node = std::mem::take(&mut self.files[id].0);
            tree.nodes.push(Node { parent, links: u32::from(node.is_dir()), ..node });
            tree.places.push(self.files[id].1);
            std::mem::take(&mut self.files[id].2)
        };
        let mut listings = vec![take(&mut tree, ROOT, 0)];
        tree.nodes[ROOT].links += 1;
        let mut dir = 0;
        while dir < order.len() {
            for (name, id) in std::mem::take(&mut listings[dir]) {
                let number = *numbers[id].get_or_insert_with(|| {
                    order.push(id);
                    listings.push(take(&mut tree, id, dir as u32));
                    order.len() - 1
                });
                tree.nodes[number].links += 1;
                tree.nodes[dir].links += u32::from(tree.nodes[number].is_dir());
                tree.nodes[dir].children.push((name, number as u32));
            }
            dir += 1;
        }
        tree
    }
}

fn node(entry: &Entry) -> Result<Node, &'static str> {
    let Entry { uid, gid, mtime, .. } = *entry;
    let mut node = Node { uid, gid, mtime: (mtime.0, mtime.1.min(999_999_999)), ..Node::default() };
    let kind = match &entry.kind {
        Kind::Directory => libc::S_IFDIR,
        Kind::File { .. } | Kind::HardLink(_) => libc::S_IFREG,
        Kind::Symlink(_) => libc::S_IFLNK | 0o777,
        Kind::CharDevice(..) => libc::S_IFCHR,
        Kind::BlockDevice(..) => libc::S_IFBLK,
        Kind::Fifo => libc::S_IFIFO,
    };
    node.mode = kind | entry.mode & 0o7777;
    match entry.kind {
        Kind::File { len, .. } => node.size = len,
        Kind::Symlink(ref target)
            if target.is_empty() || target.len() > limits::PATH || target.contains(&0) =>
        {
            return Err("is a link whose target is empty or too long");
        }
        Kind::Symlink(ref target) => {
            (node.size, node.target) = (target.len() as u64, target[..].into())
        }
        Kind::CharDevice(major, minor) | Kind::BlockDevice(major, minor) => {
            node.device = (major, minor)
        }
        _ => {}
    }
    let mut xattrs = BTreeMap::new();
    for (name, value) in entry.xattrs.iter() {
        if !(1..=limits::NAME).contains(&name.len())
            || name.contains(&0)
            || value.len() > limits::XATTR
            || xattrs.len() == 255
        {
            return Err("has extended attributes that are too long or too many");
        }
        // The first two would steer the overlay above. A label is the host's to give.
        if ![&b"trusted.overlay."[..], b"user.overlay.", b"security.selinux"]
            .iter()
            .any(|own| name.starts_with(own))
        {
            xattrs.insert(name.into(), value.into());
        }
    }
    Ok(Node { xattrs: xattrs.into_iter().collect(), ..node })
}

impl Tree {
    pub fn find(&self, path: &[u8]) -> Option<usize> {
        split(path).ok()?.into_iter().try_fold(ROOT, |dir, name| self.nodes[dir].child(name))
    }

    /// One of the node's paths.
    pub fn path(&self, mut node: usize) -> Vec<u8> {
        let mut names = Vec::new();
        while node != ROOT {
            let parent = self.nodes[node].parent as usize;
            let own = self.nodes[parent].children.iter().find(|(_, child)| *child as usize == node);
            names.push(&own.expect("its parent lists it").0[..]);
            node = parent;
        }
        names.reverse();
        names.join(&b'/')
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `NAME/` is a directory, `NAME>TARGET` a symbolic link and `NAME=TARGET` a hard one.
    fn merge(layers: &[&str]) -> Result<Tree, String> {
        let entry = |text: &str| {
            let (path, kind) = match (text.split_once('>'), text.split_once('=')) {
                (Some((path, target)), _) => (path, Kind::Symlink(target.into())),
                (_, Some((path, target))) => (path, Kind::HardLink(target.into())),
                _ if text.ends_with('/') => (text, Kind::Directory),
                _ => (text, Kind::File { start: 0, len: 0 }),
            };
            Entry {
                path: path.into(),
                kind,
                mode: 0o700,
                uid: 0,
                gid: 0,
                mtime: (0, 0),
                xattrs: Default::default(),
            }
        };
        let mut merger = Merger::new();
        for layer in layers {
            merger.add_layer(&layer.split(' ').map(entry).collect::<Vec<_>>())?;
        }
        Ok(merger.finish())
    }

    fn paths(layers: &[&str]) -> String {
        let tree = merge(layers).unwrap();
        let paths = (1..tree.nodes.len()).map(|node| String::from_utf8(tree.path(node)).unwrap());
        paths.collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn whiteouts_hide_only_what_lower_layers_have() {
        assert_eq!(paths(&["a b d/x", ".wh.a b .wh.b d/y d/.wh..wh..opq"]), "b d d/y");
        assert_eq!(paths(&["d/x l>d", "d l/y", "d/"]), "d l l/y");
    }

    #[test]
    fn links_are_counted_after_the_last_layer() {
        let tree = merge(&["a b=a c=./a d/ d/e/", ".wh.a"]).unwrap();
        assert_eq!(tree.find(b"b"), tree.find(b"c"));
        let links =
            ["", "b", "d", "d/e"].map(|path| tree.nodes[tree.find(path.as_bytes()).unwrap()].links);
        assert_eq!(links, [3, 2, 3, 2]);
    }

    #[test]
    fn no_path_leaves_the_image() {
        assert_eq!(paths(&["/a d/../b"]), "a b");
        let long = "n".repeat(256);
        for layer in
            ["../a", "d/../../a", "l>/etc l/passwd", "h=../a", "h=missing", "d/ h=d", ".", &long]
        {
            assert!(merge(&[layer]).is_err(), "{layer}");
        }
    }
}
