//! The snapshot under the overlays: its tree, read straight from the cache files that the store has granted.
//!
//! A block is read from a file only where its grant says that it is present. The store writes such a range
//! once and evicts whole files, so it stays right for as long as the file is open.

use std::fs::File;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::cache_file::block_offset;
use crate::format::block_set::BlockSet;
use crate::format::ids::Blocks;
use crate::format::link::Grant;
use crate::format::node::{Node, NodeRef, reach};
use crate::{BLOCK, PackId};

/// 32 GiB of full packs, and with the layers still inside the usual limit of 1024 descriptors.
const MAX_FILES: usize = 512;
const MAX_NODE_BYTES: usize = 12 << 20;

/// What lies at the start of a range of blocks.
pub(super) enum Mapping {
    Data(Blocks),
    Zeros(u64),
    /// The node for this many blocks is not cached.
    Unknown(u64),
}

struct CacheFile {
    file: Arc<File>,
    present: Option<BlockSet>,
    used: u64,
}

#[derive(Default)]
pub(super) struct Base {
    top: Option<NodeRef>,
    nodes: FxHashMap<(PackId, u16), Node>,
    node_bytes: usize,
    files: FxHashMap<PackId, CacheFile>,
    clock: u64,
    /// Packs whose files could not be read, for the store to hear of.
    pub(super) damaged: Vec<PackId>,
}

impl Base {
    pub(super) fn set_top(&mut self, top: Option<NodeRef>) {
        if self.top != top {
            (self.top, self.nodes, self.node_bytes) = (top, FxHashMap::default(), 0);
        }
    }

    pub(super) fn accept(&mut self, grants: Vec<Grant>, files: impl IntoIterator<Item = OwnedFd>) {
        for (Grant { pack, present }, file) in grants.into_iter().zip(files) {
            self.clock += 1;
            self.files.insert(pack, CacheFile { file: Arc::new(file.into()), present, used: self.clock });
        }
        while self.files.len() > MAX_FILES
            && let Some((&oldest, _)) = self.files.iter().min_by_key(|(_, file)| file.used)
        {
            self.close(oldest);
        }
    }

    pub(super) fn close(&mut self, pack: PackId) {
        self.files.remove(&pack);
    }

    pub(super) fn close_all(&mut self) {
        self.files.clear();
    }

    /// Gives up a file that has failed a read, unless another has taken its place already.
    pub(super) fn distrust(&mut self, pack: PackId, file: &Arc<File>) {
        if self.files.get(&pack).is_some_and(|current| Arc::ptr_eq(&current.file, file)) {
            self.close(pack);
            self.damaged.push(pack);
        }
    }

    /// The file that has the first of `blocks`, and how many of them it has in a row.
    pub(super) fn cached(&mut self, blocks: Blocks) -> Option<(Arc<File>, u32)> {
        let cached = self.files.get_mut(&blocks.pack)?;
        let count = match &cached.present {
            Some(present) => present.stretch(blocks.ordinals(), true) - blocks.first,
            None => blocks.count,
        };
        cached.used = self.clock;
        (count > 0).then(|| (cached.file.clone(), count))
    }

    pub(super) fn lookup(&mut self, blocks: Range<u64>) -> Mapping {
        let (block, mut end) = (blocks.start, blocks.end);
        let (mut next, mut start) = (self.top, 0);
        while let Some(at) = next.filter(|at| block < start + reach(at.height)) {
            end = end.min(start + reach(at.height));
            let Some(node) = self.nodes.get(&(at.pack, at.first)) else {
                if self.load(at) {
                    continue;
                }
                return Mapping::Unknown(end - block);
            };
            if at.height == 0 {
                return match node.runs_within(start, block..end).next() {
                    Some((from, found)) if from == block => Mapping::Data(found),
                    later => Mapping::Zeros(later.map_or(end, |(from, _)| from) - block),
                };
            }
            let step = reach(at.height - 1);
            let slot = (block - start) / step;
            start += slot * step;
            end = end.min(start + step);
            next = node.child(slot);
        }
        Mapping::Zeros(end - block)
    }

    /// Reads a node in place. It is nearly always in the page cache, has a checksum of its own, and is then kept.
    fn load(&mut self, at: NodeRef) -> bool {
        let blocks = at.blocks();
        let Some((file, _)) = self.cached(blocks).filter(|(_, count)| *count == blocks.count) else {
            return false;
        };
        let mut bytes = vec![0; blocks.count as usize * BLOCK];
        let read = file.read_exact_at(&mut bytes, block_offset(blocks.first));
        let Some(node) = read.ok().and_then(|()| Node::decode(&bytes, at.height).ok()) else {
            self.distrust(at.pack, &file);
            return false;
        };
        self.node_bytes += node.weight();
        if self.node_bytes > MAX_NODE_BYTES {
            // Packs have random names, so this drops an arbitrary eighth of the leaves.
            let bytes = &mut self.node_bytes;
            self.nodes.retain(|_, old| {
                let keep = *bytes <= MAX_NODE_BYTES / 8 * 7 || old.runs.is_empty();
                *bytes -= if keep { 0 } else { old.weight() };
                keep
            });
        }
        self.nodes.insert((at.pack, at.first), node);
        true
    }
}
