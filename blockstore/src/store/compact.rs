//! Compaction: a disk that is saved often comes to name many packs for a few blocks each, and each pack costs a
//! cold host requests. Once there are enough of them, their blocks are stored again together, in disk order.

use std::collections::HashSet;

use super::{Store, Stored, Writer};
use crate::format::ids::Blocks;
use crate::format::node::{Node, NodeRef};
use crate::{Domain, PackId, Result, Root};

/// A pack is scrap to a disk that uses less of it than this: 4 MiB.
const SCRAP_BLOCKS: u64 = 1024;
/// How many scraps a disk may name before a routine save folds them.
pub(super) const MAX_SCRAPS: usize = 16;
/// The most that is folded at once: 32 MiB.
const FOLD_BLOCKS: u64 = 8192;

impl Writer {
    /// Folds the base's smallest scraps into the new packs, if it has more than `tolerated`. Call it last.
    pub(super) async fn compact(&mut self, tolerated: usize) -> Result<()> {
        let Some(top) = self.base.top else { return Ok(()) };
        let store = self.store.clone();
        let mut scraps = store.node(top).await?.packs.clone();
        let small = SCRAP_BLOCKS.min(u64::from(self.packs.capacity) / 4);
        scraps.retain(|(_, blocks)| *blocks < small);
        if scraps.len() <= tolerated {
            return Ok(());
        }
        let public = store.list_packs(Some(Domain::PUBLIC)).await?;
        scraps.retain(|(pack, _)| !public.iter().any(|public| public.info.id == *pack));
        if scraps.len() <= tolerated {
            return Ok(());
        }
        scraps.sort_by_key(|(_, blocks)| *blocks);
        let mut total = 0;
        let folded = scraps.into_iter().take_while(|(_, blocks)| {
            total += blocks;
            total <= FOLD_BLOCKS
        });
        let folded: HashSet<PackId> = folded.map(|(pack, _)| pack).collect();
        let names_any = |_: NodeRef, node: &Node| node.packs.iter().any(|(pack, _)| folded.contains(pack));
        let found = store.resolve_where(Some(top), 0..self.base.blocks(), names_any).await?.runs;
        self.shunned = folded;
        self.settle().await?;

        let mut runs = Vec::new();
        for (start, run) in found.into_iter().filter(|(_, run)| self.shunned.contains(&run.pack)) {
            let (mut block, end) = (start, start + u64::from(run.count));
            while block < end {
                block += match self.changes.lookup(block..end) {
                    Ok(changed) => changed.count,
                    Err(count) => {
                        let first = run.first + (block - start) as u32;
                        runs.push((block, Blocks { pack: run.pack, first, count: count as u32 }));
                        count
                    }
                };
            }
        }
        let figures = self.figures;
        self.write_runs(&runs).await?;
        self.settle().await?;
        self.figures = figures;
        Ok(())
    }
}

impl Store {
    /// The same disk in fewer packs, or `root` itself if there is nothing to gain. Routine saves do this anyway.
    pub async fn compact(&self, domain: Domain, root: Root) -> Result<Stored> {
        let mut writer = self.writer(domain, root);
        writer.compact(1).await?;
        writer.finish().await
    }
}
