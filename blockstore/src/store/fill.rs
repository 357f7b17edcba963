//! Filling the cache from the bucket. All who want a frame at once share one fetch.

use std::cell::RefCell;
use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use tokio::sync::watch;

use super::cache::{Cache, Entry, Eviction};
use super::packs::Arrived;
use super::{Store, blocking, joined};
use crate::format::block_set::BlockSet;
use crate::format::ids::{Blocks, PACK_BLOCKS};
use crate::format::pack::{FRAME_BLOCKS, FRAME_BYTES};
use crate::{BLOCK, Error, PackId, Result, cache_file};

/// The most blocks in one request: 4 MiB.
const FETCH_BLOCKS: u32 = 1024;
/// Fetching this many unwanted blocks is cheaper than another request.
const GAP_BLOCKS: u32 = 64;

/// A miss of up to this many blocks is fetched again sooner than hydration's 4 MiB around it would arrive.
const OVERTAKING_BLOCKS: u32 = 32;

/// A reply is unpacked and cached this many frames at a time: 1 MiB.
const STEP_FRAMES: u32 = 16;

thread_local! {
    /// Used again while it is in the CPU's cache. New memory costs a fault and a clearing for every page.
    static UNPACKED: RefCell<Vec<u8>> = RefCell::default();
}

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
    /// Reads blocks that are present, and drops the file from the cache if they are damaged. This blocks.
    pub(super) fn read(&self, cache: &Cache, first: u32, into: &mut [u8]) -> Result<()> {
        let read = cache_file::read(&self.file, self.entry.pack, first, into);
        read.map_err(Error::file("reading", self.entry.path())).inspect_err(|error| {
            tracing::warn!(error = error.report(), "dropped a damaged cache file");
            cache.evict(&self.entry, Eviction::Stale);
        })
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
                    let needed = Arc::new(unclaimed.stretches(range.clone(), true).collect());
                    // A task of its own, so that others are served even if this caller goes away.
                    mine.push(tokio::spawn(self.clone().fetch_into(
                        entry.clone(),
                        range,
                        needed,
                        background,
                        done,
                    )));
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
        needed: Arc<BlockSet>,
        background: bool,
        _done: watch::Sender<()>,
    ) -> Result<()> {
        let keep = |arrived| {
            let (store, entry, needed) = (self.clone(), entry.clone(), needed.clone());
            async move {
                let _core = store.0.traffic.core(background).await;
                blocking(move || store.keep(&entry, &arrived, &needed)).await
            }
        };
        self.fetch_with(entry.pack, range, keep).await
    }

    /// Verifies frames and caches their blocks. This blocks.
    fn keep(&self, entry: &Entry, arrived: &Arrived, needed: &BlockSet) -> Result<()> {
        let Arrived { pack, frames, .. } = arrived;
        needed.runs().try_for_each(|run| pack.ensure_live(run))?;
        // The rest of the frames is cached too, unless it may be secrets, or blocks that have since been thinned.
        let only_needed = pack.info.domain.is_secret() || pack.info.generation < entry.generation;
        let kept = if only_needed { needed } else { &pack.layout.live };
        UNPACKED.with_borrow_mut(|buffer| {
            for frame in frames.clone().step_by(STEP_FRAMES as usize) {
                let count = STEP_FRAMES.min(frames.end - frame);
                let (first, len) = (frame * FRAME_BLOCKS, count as usize * FRAME_BYTES);
                buffer.resize(buffer.len().max(len), 0);
                arrived.unpack_into(frame, &mut buffer[..len])?;
                let part = |run: Range<u32>| {
                    (run.start, &buffer[(run.start - first) as usize * BLOCK..][..run.len() * BLOCK])
                };
                let parts = kept.stretches(first..first + count * FRAME_BLOCKS, true).map(part);
                self.0.cache.write(entry, parts).inspect_err(|error| self.relieve_cache(error))?;
            }
            Ok(())
        })
    }

    /// Reads the `wanted` blocks of a pack through the cache, one after another.
    pub(super) async fn read_through(&self, pack: PackId, wanted: &BlockSet) -> Result<Vec<u8>> {
        let read = |lease: Lease| {
            let (cache, wanted) = (self.0.cache.clone(), wanted.clone());
            blocking(move || {
                let mut bytes = vec![0; wanted.count() as usize * BLOCK];
                let mut rest = &mut bytes[..];
                for run in wanted.runs() {
                    lease.read(
                        &cache,
                        run.start,
                        rest.split_off_mut(..run.len() * BLOCK).unwrap_or_default(),
                    )?;
                }
                Ok(bytes)
            })
        };
        match read(self.fill(pack, wanted).await?).await {
            Err(_) => read(self.fill(pack, wanted).await?).await,
            bytes => bytes,
        }
    }

    /// Drops a pack's cache file, which is wrong or out of date.
    pub(super) async fn distrust(&self, pack: PackId) {
        let cache = self.0.cache.clone();
        blocking(move || cache.get(pack).map(|entry| cache.evict(&entry, Eviction::Stale))).await;
    }
}
