//! Filling the cache from the bucket. All who want a frame at once share one fetch.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use tokio::sync::watch;

use super::cache::{Entry, Eviction};
use super::{Store, blocking, joined};
use crate::format::block_set::BlockSet;
use crate::format::ids::{Blocks, PACK_BLOCKS};
use crate::format::link::cache_offset;
use crate::format::pack::FRAME_BLOCKS;
use crate::{BLOCK, Error, PackId, Result};

/// The most blocks in one request: 4 MiB.
const FETCH_BLOCKS: u32 = 1024;
/// Fetching this many unwanted blocks is cheaper than another request.
const GAP_BLOCKS: u32 = 64;

/// A miss of up to this many blocks is fetched again sooner than hydration's 4 MiB around it would arrive.
const OVERTAKING_BLOCKS: u32 = 32;

pub(super) struct Fetch {
    range: Range<u32>,
    background: bool,
    /// Its sender is dropped when the fetch ends.
    done: watch::Receiver<()>,
}

/// A cache file that is safe from eviction for space while this exists.
#[derive(Clone)]
pub(super) struct Lease {
    pub(super) entry: Arc<Entry>,
    pub(super) file: Arc<File>,
}

impl Lease {
    /// Reads blocks that are present. This blocks.
    pub(super) fn read(&self, first: u32, into: &mut [u8]) -> Result<()> {
        self.file.read_exact_at(into, cache_offset(first)).map_err(Error::file("reading", self.entry.path()))
    }
}

/// The requests, in whole frames, that cover `wanted`.
pub(super) fn requests(wanted: &BlockSet) -> Vec<Range<u32>> {
    let mut requests: Vec<Range<u32>> = Vec::new();
    for first in (0..PACK_BLOCKS).step_by(FRAME_BLOCKS as usize).filter(|&first| wanted.mask(first) != 0) {
        match requests.last_mut() {
            Some(last) if first - last.end <= GAP_BLOCKS && first - last.start < FETCH_BLOCKS => {
                last.end = first + FRAME_BLOCKS;
            }
            _ => requests.push(first..first + FRAME_BLOCKS),
        }
    }
    requests
}

impl Store {
    pub(super) async fn cache_entry(&self, pack: PackId) -> Result<Arc<Entry>> {
        if let Some(entry) = self.0.cache.get(pack) {
            return Ok(entry);
        }
        let info = self.pack_info(pack).await?;
        Ok(self.0.cache.entry(pack, info.generation, Some(info.blocks)))
    }

    /// An entry's file, unless it has been evicted.
    pub(super) async fn lease(&self, entry: Arc<Entry>) -> Result<Option<Lease>> {
        if let Some(file) = self.0.cache.opened(&entry) {
            return Ok(Some(Lease { entry, file }));
        }
        let cache = self.0.cache.clone();
        blocking(move || Ok(cache.file(&entry)?.map(|file| Lease { entry, file }))).await
    }

    /// The file that has these blocks, if the cache has them all.
    pub(super) async fn cached(&self, blocks: Blocks) -> Result<Option<Lease>> {
        match self.0.cache.get(blocks.pack).filter(|entry| entry.has(blocks.ordinals())) {
            Some(entry) => self.lease(entry).await,
            None => Ok(None),
        }
    }

    /// Brings the `wanted` blocks of a pack into the cache. There must be at least one.
    pub(super) async fn fill(&self, pack: PackId, wanted: &BlockSet) -> Result<Lease> {
        self.fill_as(pack, wanted, false).await
    }

    /// As [`Store::fill`]. A small miss does not wait for a fetch in the `background`.
    pub(super) async fn fill_as(&self, pack: PackId, wanted: &BlockSet, background: bool) -> Result<Lease> {
        loop {
            let entry = self.cache_entry(pack).await?;
            let (mut mine, mut theirs) = (Vec::new(), Vec::new());
            {
                let mut fetches = entry.fetches.lock();
                fetches.retain(|fetch| fetch.done.has_changed().is_ok());
                let missing = wanted.without(&entry.present());
                let mut coming = BlockSet::default();
                let overtakes = !background && missing.count() <= OVERTAKING_BLOCKS;
                for Fetch { range, done: fetch, .. } in
                    fetches.iter().filter(|fetch| !(overtakes && fetch.background))
                {
                    if missing.stretch(range.clone(), false) < range.end {
                        coming.insert(range.clone());
                        theirs.push(fetch.clone());
                    }
                }
                let unclaimed = missing.without(&coming);
                for range in requests(&unclaimed) {
                    let (done, fetch) = watch::channel(());
                    fetches.push(Fetch { range: range.clone(), background, done: fetch });
                    let needed = unclaimed.stretches(range.clone(), true).collect();
                    // A task of its own, so that others are served even if this caller goes away.
                    mine.push(tokio::spawn(self.clone().fetch_into(entry.clone(), range, needed, done)));
                }
            }
            if mine.is_empty()
                && theirs.is_empty()
                && let Some(lease) = self.lease(entry.clone()).await?
            {
                return Ok(lease);
            }
            for task in mine {
                joined(task).await?;
            }
            for mut fetch in theirs {
                let _ended = fetch.changed().await;
            }
        }
    }

    async fn fetch_into(
        self,
        entry: Arc<Entry>,
        range: Range<u32>,
        needed: Vec<Range<u32>>,
        _done: watch::Sender<()>,
    ) -> Result<()> {
        let fetched = self.fetch(entry.pack, range).await?;
        needed.iter().try_for_each(|run| fetched.get(run.clone()).map(drop))?;
        // The rest of the frames is cached too, unless it may be secrets, or blocks that have since been thinned.
        let info = fetched.pack.info;
        let kept = if info.domain.is_secret() || info.generation < entry.generation {
            needed
        } else {
            fetched.live().collect()
        };
        blocking(move || {
            let parts = kept.into_iter().filter_map(|run| Some((run.start, fetched.get(run).ok()?)));
            self.0.cache.write(&entry, parts).inspect_err(|error| self.relieve_cache(error))
        })
        .await
    }

    /// Reads blocks through the cache.
    pub(super) async fn read_through(&self, blocks: Blocks) -> Result<Vec<u8>> {
        let lease = self.fill(blocks.pack, &std::iter::once(blocks.ordinals()).collect()).await?;
        let cache = self.0.cache.clone();
        blocking(move || {
            let mut bytes = vec![0; blocks.count as usize * BLOCK];
            let read = lease.read(blocks.first, &mut bytes);
            read.map(|()| bytes).inspect_err(|_| _ = cache.evict(&lease.entry, Eviction::Stale))
        })
        .await
    }

    /// Drops a pack's cache file, which is wrong or out of date.
    pub(super) async fn distrust(&self, pack: PackId) {
        let cache = self.0.cache.clone();
        blocking(move || cache.get(pack).map(|entry| cache.evict(&entry, Eviction::Stale))).await;
    }
}
