//! A root file system in memory, merged from tars.
//!
//! A tar may be hostile. No name in it ever reaches the host's file system: paths and links are resolved
//! within the tree, and contents go to one unnamed spool file.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use tar::EntryType;

use crate::MAX_IMAGE_BYTES;
use crate::archive::{self, Bytes, Entry, Metadata, unreadable};
use crate::error::{At, Error, bad, shown};

const MAX_ENTRIES: usize = 4_000_000;
/// For all names, link targets and attributes together, which stay in memory.
const MAX_METADATA: usize = 512 << 20;
const MAX_PATH: usize = 4095;
const MAX_NAME: usize = 255;
const MAX_LINKS_FOLLOWED: usize = 40;

const ROOT: usize = 0;
const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";

pub(crate) struct Node {
    pub(crate) metadata: Metadata,
    pub(crate) kind: Kind,
}

pub(crate) enum Kind {
    Folder(BTreeMap<Bytes, Link>),
    File { offset: u64, size: u64 },
    Symlink(Bytes),
    Special { kind: EntryType, major: u32, minor: u32 },
}

#[derive(Clone, Copy)]
pub(crate) struct Link {
    node: usize,
    /// The last layer that named it. A layer's whiteouts hide only what lies below that layer.
    layer: usize,
}

pub(crate) struct Tree {
    nodes: Vec<Node>,
    layer: usize,
    entries: usize,
    metadata_bytes: usize,
    spool: BufWriter<File>,
    spool_folder: PathBuf,
    spooled: u64,
}

impl Node {
    fn implied_folder() -> Self {
        Self {
            metadata: Metadata { mode: 0o755, ..Metadata::default() },
            kind: Kind::Folder(BTreeMap::new()),
        }
    }
}

impl Tree {
    pub(crate) fn new(spool_folder: &Path) -> Result<Self, Error> {
        let spool = tempfile::tempfile_in(spool_folder).at("creating a file in", spool_folder)?;
        Ok(Self {
            nodes: vec![Node::implied_folder()],
            layer: 0,
            entries: 0,
            metadata_bytes: 0,
            spool: BufWriter::with_capacity(1 << 20, spool),
            spool_folder: spool_folder.to_owned(),
            spooled: 0,
        })
    }

    /// Lays an uncompressed tar over the tree, as the OCI image specification applies a layer.
    pub(crate) fn apply(&mut self, tar: impl Read) -> Result<(), Error> {
        self.layer += 1;
        archive::read(tar, |entry, contents| self.add(entry, contents))?;
        self.spool.flush().at("writing a file in", &self.spool_folder)
    }

    fn add(&mut self, entry: Entry, contents: &mut dyn Read) -> Result<(), Error> {
        let Entry { kind, path, target, size, device: (major, minor), metadata } = entry;
        let Some((parents, name)) = split(&path)? else { return Ok(()) };
        self.count(name.len())?;
        let parent = self.folder(&parents, true)?;
        if name == OPAQUE {
            self.hide_lower_layers(parent);
            return Ok(());
        }
        if let Some(name) = name.strip_prefix(WHITEOUT) {
            match self.children(parent).get(name).copied() {
                Some(link) if link.layer == self.layer => self.hide_lower_layers(link.node),
                _ => drop(self.children(parent).remove(name)),
            }
            return Ok(());
        }

        let node = if kind == EntryType::Link {
            self.hard_link_target(&target)?
        } else {
            let attributes = metadata.attributes.iter().map(|(name, value)| name.len() + value.len() + 64);
            self.metadata_bytes += target.len() + attributes.sum::<usize>();
            let kind = match kind {
                EntryType::Directory => Kind::Folder(BTreeMap::new()),
                EntryType::Regular | EntryType::Continuous => self.spool(contents, size)?,
                EntryType::Symlink if (1..=MAX_PATH).contains(&target.len()) && !target.contains(&0) => {
                    Kind::Symlink(target)
                }
                EntryType::Symlink => return Err(bad("its target is not a path")),
                EntryType::Fifo | EntryType::Char | EntryType::Block => Kind::Special { kind, major, minor },
                other => return Err(bad(format!("tar entries of type {other:?} are not supported"))),
            };
            match (self.children(parent).get(name).copied(), kind) {
                (Some(Link { node, .. }), Kind::Folder(_)) if self.is_folder(node) => {
                    self.nodes[node].metadata = metadata;
                    node
                }
                (_, kind) => self.push(Node { metadata, kind }),
            }
        };
        self.link(parent, name, node);
        Ok(())
    }

    fn count(&mut self, metadata_bytes: usize) -> Result<(), Error> {
        self.entries += 1;
        self.metadata_bytes += metadata_bytes;
        if self.entries > MAX_ENTRIES || self.metadata_bytes > MAX_METADATA {
            let mebibytes = MAX_METADATA >> 20;
            return Err(bad(format!("the limit is {MAX_ENTRIES} files and {mebibytes} MiB of names")));
        }
        Ok(())
    }

    fn spool(&mut self, contents: &mut dyn Read, size: u64) -> Result<Kind, Error> {
        let offset = self.spooled;
        if size > MAX_IMAGE_BYTES - offset {
            return Err(bad(format!("the limit is {} GiB of files", MAX_IMAGE_BYTES >> 30)));
        }
        let mut buffer = vec![0; size.min(1 << 20) as usize];
        while self.spooled < offset + size {
            let piece = &mut buffer[..(offset + size - self.spooled).min(1 << 20) as usize];
            contents.read_exact(piece).map_err(unreadable)?;
            self.spool.write_all(piece).at("writing a file in", &self.spool_folder)?;
            self.spooled += piece.len() as u64;
        }
        Ok(Kind::File { offset, size })
    }

    fn hard_link_target(&mut self, target: &[u8]) -> Result<usize, Error> {
        let missing = || bad(format!("it is a hard link to {:?}, which is not a file", shown(target)));
        let (parents, name) = split(target)?.ok_or_else(missing)?;
        let parent = self.folder(&parents, false).map_err(|_| missing())?;
        let node = self.children(parent).get(name).map(|link| link.node);
        node.filter(|&node| !self.is_folder(node)).ok_or_else(missing)
    }

    /// Follows a path as the kernel would in a chroot. With `claim`, its folders become the current layer's,
    /// and are made if they are missing.
    fn folder(&mut self, path: &[&[u8]], claim: bool) -> Result<usize, Error> {
        let mut ahead: Vec<Bytes> = path.iter().rev().map(|name| name.to_vec()).collect();
        let mut ancestors = Vec::new();
        let (mut here, mut followed) = (ROOT, 0);
        while let Some(name) = ahead.pop() {
            if name == b".." {
                here = ancestors.pop().unwrap_or(ROOT);
                continue;
            }
            let node = match self.children(here).get(&name).copied() {
                Some(link) => link.node,
                None if claim && name.len() <= MAX_NAME => {
                    self.count(name.len())?;
                    self.push(Node::implied_folder())
                }
                None => return Err(bad("its folder does not exist")),
            };
            match &self.nodes[node].kind {
                Kind::Folder(_) => {
                    if claim {
                        self.link(here, &name, node);
                    }
                    ancestors.push(std::mem::replace(&mut here, node));
                }
                Kind::Symlink(_) if followed == MAX_LINKS_FOLLOWED => {
                    return Err(bad("its path has too many symbolic links"));
                }
                Kind::Symlink(target) => {
                    followed += 1;
                    if target.starts_with(b"/") {
                        ancestors.clear();
                        here = ROOT;
                    }
                    ahead.extend(components(target).rev().map(<[u8]>::to_vec));
                }
                _ => return Err(bad(format!("{:?} is not a folder", shown(&name)))),
            }
        }
        Ok(here)
    }

    fn hide_lower_layers(&mut self, node: usize) {
        let mut pending = vec![node];
        while let Some(node) = pending.pop() {
            if let Kind::Folder(children) = &mut self.nodes[node].kind {
                children.retain(|_, link| link.layer == self.layer);
                pending.extend(children.values().map(|link| link.node));
            }
        }
    }

    fn push(&mut self, node: Node) -> usize {
        self.nodes.push(node);
        self.nodes.len() - 1
    }

    fn link(&mut self, folder: usize, name: &[u8], node: usize) {
        let layer = self.layer;
        self.children(folder).insert(name.to_vec(), Link { node, layer });
    }

    fn is_folder(&self, node: usize) -> bool {
        matches!(self.nodes[node].kind, Kind::Folder(_))
    }

    fn children(&mut self, folder: usize) -> &mut BTreeMap<Bytes, Link> {
        match &mut self.nodes[folder].kind {
            Kind::Folder(children) => children,
            _ => unreachable!("paths resolve only to folders"),
        }
    }

    /// Visits each path, a folder before its contents. Hard links to one file have the same number.
    pub(crate) fn walk(
        &self,
        mut visit: impl FnMut(&[u8], usize, &Node) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut folders = vec![(Bytes::new(), ROOT)];
        while let Some((folder, node)) = folders.pop() {
            let Kind::Folder(children) = &self.nodes[node].kind else { continue };
            for (name, link) in children {
                let path = [&folder, &b"/"[..], name].concat();
                if path.len() > MAX_PATH {
                    return Err(bad(format!("the path {:?} in the image is too long", shown(&path))));
                }
                visit(&path, link.node, &self.nodes[link.node])?;
                if self.is_folder(link.node) {
                    folders.push((path, link.node));
                }
            }
        }
        Ok(())
    }

    /// Makes a folder, unless it exists.
    pub(crate) fn make_folder(&mut self, path: &str) -> Result<(), Error> {
        self.folder(&components(path.as_bytes()).collect::<Vec<_>>(), true).map(drop)
    }

    /// The regular file that a path leads to.
    pub(crate) fn file(&mut self, path: &str) -> Option<Contents<'_>> {
        let mut path = path.as_bytes().to_vec();
        for _ in 0..MAX_LINKS_FOLLOWED {
            let mut parents: Vec<_> = components(&path).collect();
            let name = parents.pop()?;
            let parent = self.folder(&parents, false).ok()?;
            let node = self.children(parent).get(name)?.node;
            path = match &self.nodes[node].kind {
                &Kind::File { offset, size } => return Some(self.contents(offset, size)),
                Kind::Symlink(target) if target.starts_with(b"/") => target.clone(),
                Kind::Symlink(target) => [&parents[..], &[target]].concat().join(&b'/'),
                _ => return None,
            };
        }
        None
    }

    /// How many names each folder has.
    pub(crate) fn folder_sizes(&self) -> impl Iterator<Item = u64> {
        self.nodes.iter().filter_map(|node| match &node.kind {
            Kind::Folder(children) => Some(children.len() as u64),
            _ => None,
        })
    }

    pub(crate) fn is_empty(&self) -> bool {
        !self.nodes.iter().any(|node| matches!(node.kind, Kind::File { .. }))
    }

    pub(crate) fn contents(&self, offset: u64, size: u64) -> Contents<'_> {
        Contents { spool: self.spool.get_ref(), offset, size }
    }
}

/// What is left to read of a [`Kind::File`].
pub(crate) struct Contents<'a> {
    spool: &'a File,
    offset: u64,
    size: u64,
}

impl Read for Contents<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = buffer.len().min(self.size as usize);
        let read = self.spool.read_at(&mut buffer[..wanted], self.offset)?;
        self.offset += read as u64;
        self.size -= read as u64;
        Ok(read)
    }
}

fn components(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/').filter(|name| !matches!(*name, b"" | b"."))
}

type ParentsAndName<'a> = (Vec<&'a [u8]>, &'a [u8]);

/// `None` for the root itself.
fn split(path: &[u8]) -> Result<Option<ParentsAndName<'_>>, Error> {
    let mut names: Vec<_> = components(path).collect();
    if path.len() > MAX_PATH || path.contains(&0) || names.iter().any(|name| name.len() > MAX_NAME) {
        return Err(bad("Linux allows no such name"));
    }
    if names.contains(&&b".."[..]) {
        return Err(bad("a path may not contain `..`"));
    }
    Ok(names.pop().map(|name| (names, name)))
}
