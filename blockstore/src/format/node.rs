//! The nodes of a snapshot's tree. They are stored as blocks of packs, beside the data.
//!
//! A node of height 0 is a leaf, which maps 4096 blocks. Each level above has 128 slots. A child may be lower
//! than its slot allows, and then the rest of the slot is zeros: a tree is only as tall as its data needs.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::ids::{Blocks, PACK_BLOCKS};
use super::{Magic, Malformed, ensure};
use crate::{BLOCK_SIZE, PackId};

const MAGIC: &Magic = b"SWNODE";
const MAX_HEIGHT: u8 = 3;
pub(crate) const SLOTS: u64 = 128;

/// How many blocks a node of this height maps.
pub(crate) fn reach(height: u8) -> u64 {
    4096 << (7 * height)
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct NodeRef {
    pub(crate) height: u8,
    pub(crate) pack: PackId,
    pub(crate) first: u16,
    pub(crate) count: u16,
    /// BLAKE3 of the node's blocks.
    pub(crate) hash: [u8; 32],
}

impl NodeRef {
    pub(crate) fn blocks(&self) -> Blocks {
        Blocks { pack: self.pack, first: self.first.into(), count: self.count.into() }
    }

    pub(crate) fn is_valid(&self) -> bool {
        self.height <= MAX_HEIGHT && self.count > 0 && self.blocks().ordinals().end <= PACK_BLOCKS
    }
}

/// Blocks of a leaf that lie together in a pack.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Run {
    /// From the start of the leaf. When stored, from the end of the run before.
    pub(crate) start: u16,
    pub(crate) count: u16,
    /// An index into the node's `packs`.
    pub(crate) pack: u16,
    pub(crate) first: u16,
}

impl Run {
    fn end(&self) -> u64 {
        u64::from(self.start) + u64::from(self.count)
    }
}

#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Node {
    /// Blocks of data mapped under this node.
    pub(crate) data_blocks: u64,
    /// Every pack that is named under this node, in order, with how many blocks of data or nodes.
    pub(crate) packs: Vec<(PackId, u64)>,
    /// A leaf's runs, in order.
    pub(crate) runs: Vec<Run>,
    /// The filled slots of any other node, in order.
    pub(crate) children: Vec<(u8, NodeRef)>,
}

impl Node {
    /// The node as whole blocks.
    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut stored = self.clone();
        let mut end = 0;
        for run in &mut stored.runs {
            (run.start, end) = (run.start - end, run.start + run.count);
        }
        let mut bytes = super::encode(MAGIC, &stored);
        bytes.resize(bytes.len().next_multiple_of(BLOCK_SIZE as usize), 0);
        bytes
    }

    pub(crate) fn decode(bytes: &[u8], height: u8) -> Result<Self, Malformed> {
        let (mut node, _): (Self, _) = super::decode(MAGIC, bytes)?;
        let mut end = 0;
        for run in &mut node.runs {
            let start = end + u64::from(run.start);
            end = start + u64::from(run.count);
            let in_pack = u32::from(run.first) + u32::from(run.count) <= PACK_BLOCKS;
            let known = usize::from(run.pack) < node.packs.len();
            ensure(
                height == 0 && run.count > 0 && end <= reach(0) && in_pack && known,
                "a run is out of range",
            )?;
            run.start = start as u16;
        }
        let fits = |(slot, child): &(u8, NodeRef)| {
            u64::from(*slot) < SLOTS && child.is_valid() && child.height < height
        };
        ensure(node.children.iter().all(fits), "a child is out of range")?;
        let counts = node.packs.iter().map(|(_, blocks)| blocks).chain([&node.data_blocks]);
        ensure(counts.copied().all(|blocks| blocks < 1 << 34), "a count is out of range")?;
        let sorted =
            node.children.is_sorted_by(|a, b| a.0 < b.0) && node.packs.is_sorted_by(|a, b| a.0 < b.0);
        ensure(sorted, "it is out of order")?;
        Ok(node)
    }

    /// Roughly the memory that it takes.
    pub(crate) fn weight(&self) -> usize {
        192 + size_of_val(&*self.packs) + size_of_val(&*self.runs) + size_of_val(&*self.children)
    }

    pub(crate) fn child(&self, slot: u64) -> Option<NodeRef> {
        let found = self.children.binary_search_by_key(&slot, |(slot, _)| u64::from(*slot));
        found.ok().map(|index| self.children[index].1)
    }

    /// The children of this node of `height` that maps from block `start`, each with its own start.
    pub(crate) fn children_at(&self, start: u64, height: u8) -> impl Iterator<Item = (u64, NodeRef)> {
        self.children.iter().map(move |&(slot, child)| (start + u64::from(slot) * reach(height - 1), child))
    }

    /// How many of a leaf's runs end by its block `offset`. Scattered writes leave them spread evenly, so a first look
    /// near a guess spares most of a search's cache misses.
    fn runs_before(&self, offset: u64) -> usize {
        const SPREAD: usize = 32;
        let is_before = |run: &Run| run.end() <= offset;
        let guess = offset.min(reach(0)) as usize * self.runs.len() / reach(0) as usize;
        let (from, to) = (guess.saturating_sub(SPREAD), self.runs.len().min(guess + SPREAD));
        match from + self.runs[from..to].partition_point(is_before) {
            found if from < found && found < to => found,
            _ => self.runs.partition_point(is_before),
        }
    }

    /// The parts inside `blocks` of the runs of this leaf that maps from block `start`.
    pub(crate) fn runs_within(&self, start: u64, blocks: Range<u64>) -> impl Iterator<Item = (u64, Blocks)> {
        let skipped = self.runs_before(blocks.start.saturating_sub(start));
        self.runs[skipped..].iter().map_while(move |run| {
            let begins = start + u64::from(run.start);
            let (from, to) = (begins.max(blocks.start), (start + run.end()).min(blocks.end));
            let first = u32::from(run.first) + (from - begins) as u32;
            let pack = self.packs[usize::from(run.pack)].0;
            (from < to).then(|| (from, Blocks { pack, first, count: (to - from) as u32 }))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_is_found_however_the_runs_are_spread() {
        for (first, step, count) in [(0, 3, 1365), (0, 2, 200), (3600, 2, 200), (7, 1, 1), (0, 1, 0)] {
            let run = |number: u16| Run { start: first + number * step, count: 1, pack: 0, first: number };
            let node = Node { runs: (0..count).map(run).collect(), ..Node::default() };
            for offset in 0..=reach(0) + 1 {
                assert_eq!(
                    node.runs_before(offset),
                    node.runs.iter().filter(|run| run.end() <= offset).count()
                );
            }
        }
    }
}
