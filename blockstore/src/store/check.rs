//! Verifying everything that is stored, and measuring it.

use std::collections::{HashMap, HashSet};

use futures::future::BoxFuture;
use futures::{StreamExt, TryStreamExt, stream};

use super::cache::{Cache, Eviction};
use super::fill::Lease;
use super::packs::malformed;
use super::{PackInfo, Store, blocking};
use crate::format::block_set::BlockSet;
use crate::format::node::{NodeRef, reach};
use crate::format::pack::{self, FRAME_BLOCKS, Hash};
use crate::format::{Malformed, ensure};
use crate::{BLOCK, BLOCK_SIZE, Error, ErrorKind, PackId, Result, Root};

/// What a check found.
#[derive(Debug, Default, Clone, PartialEq, Eq, serde::Serialize)]
pub struct Checked {
    pub packs: u64,
    pub bytes: u64,
    /// One line for each object that is missing or damaged.
    pub problems: Vec<String>,
    /// Those of the roots that cannot be read in full.
    pub damaged_roots: Vec<Root>,
    /// Cache files that were wrong, and have been dropped. No data is lost with them.
    pub dropped_cache_files: u64,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, serde::Serialize)]
pub struct Stats {
    /// The data in the roots, each counted in full.
    pub logical_bytes: u64,
    /// The size of the packs in the bucket.
    pub stored_bytes: u64,
    pub cached_bytes: u64,
    pub packs: u64,
}

#[derive(Default)]
struct Verdict {
    good: BlockSet,
    problem: Option<Error>,
    dropped_cache_file: bool,
}

fn is_damage(error: &Error) -> bool {
    error.kind() == ErrorKind::Damaged || matches!(error, Error::Version { .. })
}

/// Whether the blocks that a cache file has match these hashes. This blocks.
fn cache_matches(cache: &Cache, lease: &Lease, hashes: &[(u32, Hash)]) -> bool {
    let (present, mut block) = (lease.entry.present(), [0; BLOCK]);
    let mut cached = hashes.iter().filter(|(ordinal, _)| present.contains(*ordinal));
    cached.all(|(ordinal, hash)| {
        lease.read(cache, *ordinal, &mut block).is_ok() && blake3::hash(&block) == *hash
    })
}

impl Store {
    pub async fn stats(&self, roots: &[Root]) -> Result<Stats> {
        let mut stats = Stats { cached_bytes: self.0.cache.data_bytes(), ..Stats::default() };
        for pack in self.list_packs(None).await?.iter().filter(|pack| !pack.condemned) {
            stats.packs += 1;
            stats.stored_bytes += pack.info.bytes;
        }
        // Not through the cache, which looking must not change.
        let data_blocks = |top: NodeRef| async move {
            match self.local_node(top).await {
                Some(node) => Ok(node.data_blocks),
                None => self.uncached_node(top).await.map(|node| node.data_blocks),
            }
        };
        let tops: Vec<_> = roots.iter().filter_map(|root| root.top).collect();
        let mut sizes = stream::iter(tops).map(data_blocks).buffer_unordered(16);
        while let Some(blocks) = sizes.next().await {
            stats.logical_bytes +=
                blocks.or_else(|error| if is_damage(&error) { Ok(0) } else { Err(error) })? * BLOCK_SIZE;
        }
        Ok(stats)
    }

    /// Reads every pack from the bucket, verifies each block there and in the cache, and walks each root's tree.
    pub async fn check(&self, roots: &[Root]) -> Result<Checked> {
        self.0.packs.forget_all();
        let mut checked = Checked::default();
        let (mut good, mut missing) = (HashMap::new(), HashMap::new());
        let suspects = self.0.catalog.damaged().await.map_err(Error::Catalog)?;
        let mut listed = self.list_packs(None).await?;
        listed.retain(|pack| !pack.condemned);
        let uploading: HashSet<_> =
            listed.iter().filter(|pack| pack.pinned).map(|pack| pack.info.id).collect();
        let mut damaged = HashSet::new();
        let check =
            |info: PackInfo| async move { self.check_pack(info).await.map(|verdict| (info, verdict)) };
        let mut verdicts =
            stream::iter(listed.iter().map(|pack| pack.info).collect::<Vec<_>>()).map(check).buffered(4);
        while let Some((info, verdict)) = verdicts.try_next().await? {
            checked.packs += 1;
            checked.bytes += info.bytes;
            checked.dropped_cache_files += u64::from(verdict.dropped_cache_file);
            good.insert(info.id, verdict.good);
            match verdict.problem {
                // A save that failed, or is under way, leaves this too. It matters only if a root names it.
                Some(error @ (Error::Missing { .. } | Error::UnknownPack(_))) => {
                    damaged.extend((!uploading.contains(&info.id)).then_some(info.id));
                    missing.insert(info.id, error);
                }
                Some(error) => {
                    damaged.insert(info.id);
                    checked.problems.push(error.report());
                }
                None => {}
            }
        }
        let mut walk = Walk { store: self, good, verdicts: HashMap::new(), lacking: Vec::new() };
        for root in roots {
            if let Some(top) = root.top
                && !walk.is_whole(top).await?
            {
                checked.damaged_roots.push(*root);
            }
        }
        walk.lacking.sort_unstable();
        walk.lacking.dedup();
        damaged.extend(&walk.lacking);
        for &pack in damaged.symmetric_difference(&suspects.into_iter().collect()) {
            self.0.catalog.set_damaged(pack, damaged.contains(&pack)).await.map_err(Error::Catalog)?;
        }
        for pack in walk.lacking {
            let unlisted = (!walk.good.contains_key(&pack)).then_some(Error::UnknownPack(pack));
            checked.problems.extend(missing.remove(&pack).or(unlisted).map(|error| error.report()));
        }
        Ok(checked)
    }

    async fn check_pack(&self, info: PackInfo) -> Result<Verdict> {
        let fetched = match self.fetch_whole(info).await {
            // It may have been thinned since it was listed.
            Err(Error::Missing { .. }) => {
                async { self.fetch_whole(self.pack_info(info.id).await?).await }.await
            }
            fetched => fetched,
        };
        let (layout, whole) = match fetched {
            Err(error) if is_damage(&error) => {
                return Ok(Verdict { problem: Some(error), ..Verdict::default() });
            }
            fetched => fetched?,
        };
        let (cache, lease) = (self.0.cache.clone(), self.cached_file(info.id).await?);
        let verify = move || {
            let mut verdict = Verdict::default();
            let hashes = pack::part(&whole, layout.hash_bytes(), 0).and_then(|bytes| layout.hashes(bytes));
            let mut problem: Option<Malformed> = hashes.as_ref().err().copied();
            let hashes = hashes.unwrap_or_default();
            for frame in layout.frames(0..layout.blocks) {
                let ordinals = frame * FRAME_BLOCKS..(frame + 1) * FRAME_BLOCKS;
                let verified = layout.unpack(frame..frame + 1, &whole, 0).and_then(|blocks| {
                    let from = hashes.partition_point(|(ordinal, _)| *ordinal < ordinals.start);
                    let mut listed = hashes[from..].iter().take_while(|(ordinal, _)| *ordinal < ordinals.end);
                    let block =
                        |ordinal: u32| &blocks[(ordinal - ordinals.start) as usize * BLOCK..][..BLOCK];
                    // A start-up set lists no hashes.
                    let right = listed
                        .all(|(ordinal, hash)| *hash == [0; 32] || blake3::hash(block(*ordinal)) == *hash);
                    ensure(right, "a block does not match its hash")
                });
                match verified {
                    Ok(()) => layout.live.stretches(ordinals, true).for_each(|run| verdict.good.insert(run)),
                    Err(found) => problem = problem.or(Some(found)),
                }
            }
            if let Some(lease) = lease.filter(|lease| !cache_matches(&cache, lease, &hashes)) {
                cache.evict(&lease.entry, Eviction::Stale);
                verdict.dropped_cache_file = true;
            }
            Verdict { problem: problem.map(malformed(info)), ..verdict }
        };
        Ok(blocking(verify).await)
    }

    async fn cached_file(&self, pack: PackId) -> Result<Option<Lease>> {
        match self.0.cache.get(pack).filter(|entry| entry.present().count() > 0) {
            Some(entry) => self.lease(entry).await,
            None => Ok(None),
        }
    }

    /// Drops a pack's cache file if a block in it does not match its checksum, and says whether it did.
    pub(super) async fn drop_if_damaged(&self, pack: PackId) -> bool {
        const STEP: u32 = 64;
        let Ok(Some(lease)) = self.cached_file(pack).await else { return false };
        let cache = self.0.cache.clone();
        blocking(move || {
            let (present, mut bytes) = (lease.entry.present(), vec![0; STEP as usize * BLOCK]);
            let steps = |run: std::ops::Range<u32>| {
                run.clone().step_by(STEP as usize).map(move |at| (at, STEP.min(run.end - at)))
            };
            let mut steps = present.runs().flat_map(steps);
            steps.any(|(first, count)| {
                lease.read(&cache, first, &mut bytes[..count as usize * BLOCK]).is_err()
            })
        })
        .await
    }
}

struct Walk<'a> {
    store: &'a Store,
    good: HashMap<PackId, BlockSet>,
    /// Whether all is well under each node that has been seen.
    verdicts: HashMap<(PackId, u16), bool>,
    /// Packs that lack something that a tree names.
    lacking: Vec<PackId>,
}

impl Walk<'_> {
    fn has(&mut self, blocks: crate::format::ids::Blocks) -> bool {
        let has = self.good.get(&blocks.pack).is_some_and(|good| good.contains_all(blocks.ordinals()));
        if !has && self.lacking.last() != Some(&blocks.pack) {
            self.lacking.push(blocks.pack);
        }
        has
    }

    fn is_whole(&mut self, at: NodeRef) -> BoxFuture<'_, Result<bool>> {
        Box::pin(async move {
            if let Some(&verdict) = self.verdicts.get(&(at.pack, at.first)) {
                return Ok(verdict);
            }
            let mut whole = self.has(at.blocks());
            if whole {
                let node = self.store.node(at).await?;
                node.runs_within(0, 0..reach(0)).for_each(|(_, run)| whole &= self.has(run));
                for (_, child) in &node.children {
                    whole &= self.is_whole(*child).await?;
                }
            }
            self.verdicts.insert((at.pack, at.first), whole);
            Ok(whole)
        })
    }
}
