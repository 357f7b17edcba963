//! Start-up sets: copies of the blocks and nodes that a disk's last start read, to fetch in one request.
//!
//! A set is a pack whose blocks are a list of addresses and then the blocks at them. A root names two: a large
//! one that is kept while most of it is still wanted, and a small one with the rest. Both are only hints.

use std::collections::HashMap;
use std::sync::Arc;

use futures::future::{BoxFuture, FutureExt, Shared, join_all};
use parking_lot::Mutex;
use rayon::prelude::*;

use super::packs::malformed;
use super::tree::Marks;
use super::{Store, Workers, Writer};
use crate::format::block_set::BlockSet;
use crate::format::ids::{Blocks, PACK_BLOCKS};
use crate::format::pack::{FRAME_BLOCKS, Layout};
use crate::format::{self, Magic, Malformed};
use crate::{BLOCK, BLOCK_SIZE, ErrorKind, MAX_DISK_SIZE, PackId, Result, Root};

const MAGIC: &Magic = b"SWSTRT";
/// The most blocks in a set, and in its list. Together they fit in a pack.
const MAX_BLOCKS: u32 = 14336;
const MAX_LIST_BLOCKS: u32 = 128;

/// For each pack, the first and the count of each run.
type List = Vec<(PackId, Vec<(u16, u16)>)>;
/// The first block and the count of each read that a set was made from, on the disk.
type Reads = Vec<(u64, u32)>;

/// The start of a set.
struct Head {
    marks: Marks,
    reads: Reads,
    /// The block at which the copies start.
    copies: usize,
}

/// The sets that are being loaded. Forks that start together share one load.
#[derive(Default)]
pub(super) struct Loads(Mutex<HashMap<PackId, Shared<BoxFuture<'static, ()>>>>);

fn parse(bytes: &[u8]) -> Result<Head, Malformed> {
    let ((list, reads), rest): ((List, Reads), _) = format::decode(MAGIC, bytes)?;
    let mut marks = Marks::default();
    for (pack, runs) in list {
        for run in
            runs.into_iter().map(|(first, count)| Blocks { pack, first: first.into(), count: count.into() })
        {
            format::ensure(run.ordinals().end <= PACK_BLOCKS, "it lists a block that no pack has")?;
            marks.insert(run);
        }
    }
    let is_sound = |&(block, count): &(u64, u32)| block < MAX_DISK_SIZE / BLOCK_SIZE && count <= MAX_BLOCKS;
    format::ensure(reads.iter().all(is_sound), "it lists a read that no disk has")?;
    Ok(Head { marks, reads, copies: (bytes.len() - rest.len()).div_ceil(BLOCK) })
}

fn count(marks: &Marks) -> u32 {
    marks.0.values().map(BlockSet::count).sum()
}

fn without(marks: &Marks, others: &Marks) -> Marks {
    let none = BlockSet::default();
    let left =
        marks.0.iter().map(|(pack, blocks)| (*pack, blocks.without(others.0.get(pack).unwrap_or(&none))));
    Marks(left.filter(|(_, blocks)| blocks.count() > 0).collect())
}

impl Store {
    /// The blocks of a set that collection keeps: its list, and its copies of blocks that are `live`.
    pub(super) async fn live_copies(&self, set: PackId, live: &Marks) -> Result<BlockSet> {
        let Head { marks, copies, .. } = self.startup_head(set).await?;
        let is_live =
            |pack: PackId, at: u32| live.0.get(&pack).is_some_and(|live| live.contains_all(at..at + 1));
        let originals =
            marks.0.iter().flat_map(|(&pack, blocks)| blocks.runs().flatten().map(move |at| (pack, at)));
        let kept = (copies as u32..).zip(originals).filter(|&(_, (pack, at))| is_live(pack, at));
        Ok(kept.map(|(copy, _)| copy..copy + 1).chain(std::iter::once(0..copies as u32)).collect())
    }

    /// Loads a root's start-up sets unless the disk is mostly cached, and says whether it had to.
    pub(super) async fn load_startup(&self, root: Root) -> bool {
        let Some(top) = root.top.filter(|_| root.startup != [None; 2]) else { return false };
        if let Some(node) = self.local_node(top).await {
            let cached = |pack| self.0.cache.get(pack).map_or(0, |entry| u64::from(entry.present().count()));
            let missing: u64 =
                node.packs.iter().map(|&(pack, blocks)| blocks.saturating_sub(cached(pack))).sum();
            if missing * 4 <= node.data_blocks {
                return false;
            }
        }
        let loads = root.startup.into_iter().flatten().map(|set| {
            let store = self.clone();
            let load = async move {
                if let Err(error) = store.load_set(set).await {
                    tracing::warn!(error = error.report(), "starting without a start-up set");
                }
                store.0.startup_loads.0.lock().remove(&set);
            };
            let mut loads = self.0.startup_loads.0.lock();
            loads.entry(set).or_insert_with(|| tokio::spawn(load).map(drop).boxed().shared()).clone()
        });
        join_all(loads.collect::<Vec<_>>()).await;
        true
    }

    async fn load_set(&self, set: PackId) -> Result<()> {
        let info = self.pack_info(set).await?;
        let (layout, whole) = self.fetch_whole(info).await?;
        let unpack = move || {
            let frames = layout.frames(0..layout.blocks).into_par_iter();
            let frames = frames.map(|frame| Layout::unpack(&layout, frame..frame + 1, &whole, 0));
            let frames = frames.collect::<Result<Vec<_>, _>>()?;
            let listed = frames.len().min((MAX_LIST_BLOCKS / FRAME_BLOCKS) as usize);
            let Head { marks, copies: start, .. } = parse(&frames[..listed].concat())?;
            let whole =
                layout.live.contains_all(0..start as u32) && start as u32 + count(&marks) == layout.blocks;
            format::ensure(whole, "it does not hold the blocks that it lists")
                .map(|()| (marks, start, frames, Arc::new(layout.live.clone())))
        };
        let (marks, start, frames, live) = Workers::All.compute(unpack).await.map_err(malformed(info))?;
        let (frames, mut next) = (Arc::new(frames), start);
        let writes = marks.0.into_iter().map(|(pack, blocks)| {
            let (frames, live, start, cache) = (frames.clone(), live.clone(), next, self.0.cache.clone());
            next += blocks.count() as usize;
            async move {
                // The disk may have no more use for a pack, and it may be gone.
                let Ok(entry) = self.cache_entry(pack).await else { return Ok(()) };
                let write = move || {
                    let block = |at: usize| {
                        &frames[at / FRAME_BLOCKS as usize][at % FRAME_BLOCKS as usize * BLOCK..][..BLOCK]
                    };
                    let (mut runs, mut first_copy) = (Vec::new(), start as u32);
                    for run in blocks.runs() {
                        let copies = first_copy..first_copy + run.len() as u32;
                        // Collection has taken out the copies of blocks that nothing needs.
                        for kept in live.stretches(copies.clone(), true) {
                            let bytes =
                                kept.clone().map(|at| block(at as usize)).collect::<Vec<_>>().concat();
                            runs.push((run.start + (kept.start - first_copy), bytes));
                        }
                        first_copy = copies.end;
                    }
                    cache.write(&entry, runs.iter().map(|(first, bytes)| (*first, &bytes[..])))
                };
                super::blocking(write).await
            }
        });
        join_all(writes.collect::<Vec<_>>()).await.into_iter().collect()
    }

    /// The reads that a root's start-up sets were made from. Without them a start is only slower.
    pub(super) async fn startup_reads(&self, root: Root) -> Reads {
        let Some(newest) = root.startup[1].or(root.startup[0]) else { return Vec::new() };
        self.startup_head(newest).await.map(|head| head.reads).unwrap_or_default()
    }

    async fn startup_head(&self, set: PackId) -> Result<Head> {
        let fetched = self.fetch(set, 0..MAX_LIST_BLOCKS).await?;
        let head = fetched.get(0..fetched.live().next().map_or(1, |run| run.end))?;
        parse(head).map_err(malformed(fetched.pack.info))
    }
}

impl Writer {
    /// Stores what a start from `root` needs for these reads, and gives the sets for it to name.
    pub(super) async fn store_startup(
        &mut self,
        root: Root,
        reads: &[(u64, u32)],
    ) -> Result<[Option<PackId>; 2]> {
        let mut wanted = Marks::default();
        let (mut nodes, mut total) = (std::collections::HashSet::new(), 0);
        for &(block, count) in reads {
            let resolved = self.store.resolve(root.top, block..block + u64::from(count)).await?;
            let new = resolved.nodes.into_iter().filter(|at| nodes.insert(*at)).map(|at| at.blocks());
            for blocks in new.chain(resolved.runs.into_iter().map(|(_, run)| run)) {
                total += blocks.count;
                if total <= MAX_BLOCKS {
                    wanted.insert(blocks);
                }
            }
        }
        if let Some(large) = root.startup[0] {
            match self.store.startup_head(large).await {
                Ok(Head { marks: held, .. }) => {
                    let (rest, unwanted) = (without(&wanted, &held), count(&without(&held, &wanted)));
                    if (count(&rest) + unwanted) * 2 <= count(&wanted) {
                        return Ok([Some(large), self.store_set(rest, reads).await?]);
                    }
                }
                Err(error) if error.kind() == ErrorKind::Damaged => {}
                Err(error) => return Err(error),
            }
        }
        Ok([self.store_set(wanted, reads).await?, None])
    }

    async fn store_set(&mut self, marks: Marks, reads: &[(u64, u32)]) -> Result<Option<PackId>> {
        if marks.0.is_empty() {
            return Ok(None);
        }
        let runs =
            |blocks: &BlockSet| blocks.runs().map(|run| (run.start as u16, run.len() as u16)).collect();
        let list: List = marks.0.iter().map(|(pack, blocks)| (*pack, runs(blocks))).collect();
        let mut head = format::encode(MAGIC, &(list, &reads[..reads.len().min(MAX_BLOCKS as usize)]));
        head.resize(head.len().next_multiple_of(BLOCK), 0);
        (self.packs.capacity, self.packs.indexed) = (PACK_BLOCKS, false);
        self.packs.seed_cache = false;
        // The copies are never reused, so their table needs no hashes.
        let no_hashes = |bytes: &[u8]| vec![[0; 32]; bytes.len() / BLOCK];
        let set = self.packs.push(&head, &no_hashes(&head)).await?.pack;
        for (pack, blocks) in marks.0 {
            let bytes = self.store.read_through(pack, &blocks).await?;
            self.packs.push(&bytes, &no_hashes(&bytes)).await?;
        }
        self.packs.flush().await?;
        Ok(Some(set))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::format::tests::{checksummed, mutated, seeded};

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_list_that_parses_stays_inside_packs(body in mutated(postcard::to_stdvec::<(List, Reads)>(&(vec![(PackId([1; 16]), vec![(16000, 300); 9])], vec![(5, 8)])).unwrap())) {
            if let Ok(Head { marks, .. }) = parse(&checksummed(MAGIC, &body)) {
                prop_assert!(marks.0.values().flat_map(BlockSet::runs).all(|run| run.end <= PACK_BLOCKS));
            }
        }
    }
}
