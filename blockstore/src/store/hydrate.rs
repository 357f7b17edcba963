//! Fetching the rest of an attached disk in the background: first its start-up set, then all that its tree names.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use futures::{StreamExt, stream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::fill::requests;
use super::packs::Outage;
use super::tree::Marks;
use super::volume::Shared;
use crate::format::block_set::BlockSet;
use crate::{BLOCK_SIZE, Error, ErrorKind, PackId, Result, Root};

/// How many background requests the host has in flight, at most. While a guest waits for a miss, it has one.
const LANES: u32 = 16;
/// How long evictions are gathered before the disk is counted again.
const RECOUNT_AFTER: Duration = Duration::from_millis(250);
/// After a failure, hydration rests for the store's patience, then for twice as long each time, up to this.
const LONGEST_REST: Duration = Duration::from_secs(600);

/// How much of a volume's base is in the local cache.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct Hydration {
    pub present_bytes: u64,
    /// Zero until the tree has been read.
    pub total_bytes: u64,
    pub state: HydrationState,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum HydrationState {
    #[default]
    Running,
    Complete,
    /// The cache cannot hold the rest or has been emptied, or hydration is off. The rest is fetched on demand.
    CacheFull,
    /// Something is missing from the bucket, or damaged. It is tried again from time to time.
    Failed,
}

impl Hydration {
    /// From 0 to 100, which it reaches only when complete.
    pub fn percent(&self) -> u8 {
        match self.state {
            HydrationState::Complete => 100,
            _ => (self.present_bytes * 100)
                .checked_div(self.total_bytes)
                .map_or(0, |share| share.min(99) as u8),
        }
    }
}

/// Lets misses go ahead of background requests.
pub(super) struct Traffic {
    misses: AtomicUsize,
    lanes: Semaphore,
    width: u32,
    cores: Arc<Semaphore>,
}

pub(super) struct Demand<'a>(&'a Traffic);

impl Traffic {
    /// A folder has no delay to hide, so more requests would only take cores from the disks.
    pub(super) fn new(remote: bool) -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let width = if remote { LANES } else { LANES.min(cores.div_ceil(2) as u32) };
        Self {
            misses: 0.into(),
            lanes: Semaphore::new(width as usize),
            width,
            cores: Semaphore::new(cores).into(),
        }
    }

    /// Counts a miss for as long as the result is kept.
    pub(super) fn demand(&self) -> Demand<'_> {
        self.misses.fetch_add(1, Relaxed);
        Demand(self)
    }

    /// The right to unpack a reply. Those in the `background` take turns, so that a miss soon gets a core.
    pub(super) async fn core(&self, background: bool) -> Option<OwnedSemaphorePermit> {
        if background { self.cores.clone().acquire_owned().await.ok() } else { None }
    }
}

impl Drop for Demand<'_> {
    fn drop(&mut self) {
        self.0.misses.fetch_sub(1, Relaxed);
    }
}

/// The requests for `needed`. As many packs as there are lanes take turns, so that their indexes are fetched together
/// and their files are written side by side.
fn schedule(needed: &Marks) -> Vec<(PackId, BlockSet)> {
    let mut all = Vec::new();
    for (number, (&pack, blocks)) in needed.0.iter().filter(|(_, blocks)| blocks.count() > 0).enumerate() {
        for (turn, range) in requests(blocks).into_iter().enumerate() {
            all.push(((number / LANES as usize, turn), (pack, blocks.stretches(range, true).collect())));
        }
    }
    all.sort_by_key(|(order, _)| *order);
    all.into_iter().map(|(_, request)| request).collect()
}

impl Shared {
    pub(super) fn start_hydration(self: &Arc<Self>) {
        if !std::mem::replace(&mut self.state.lock().hydrating, true) {
            self.spawn(self.clone().hydrate());
        }
    }

    async fn hydrate(self: Arc<Self>) {
        let mut base = self.base.subscribe();
        let root = *base.borrow_and_update();
        let cold = self.store.load_startup(root).await;
        self.warmed.cancel();
        // A miss on a folder costs little, so a disk that is open only briefly is not worth copying from one.
        if cold || !self.store.0.bucket.is_remote() && !matches!(self.hold_if_whole(root).await, Ok(true)) {
            let _started =
                tokio::time::timeout(self.store.0.config.head_start, self.urgent.cancelled()).await;
        }
        let mut rest = self.store.0.config.patience;
        loop {
            let root = *base.borrow_and_update();
            let fetch = self.store.0.config.hydrate && !self.state.lock().lost_for_space;
            let state = tokio::select! {
                state = self.store.patiently(Outage::WaitOut, || self.pass(root, fetch)) => state,
                _ = base.changed() => continue,
            };
            let state = state.unwrap_or_else(|error| {
                tracing::error!(disk = self.id, error = error.report(), "hydration failed");
                HydrationState::Failed
            });
            self.hydration.send_modify(|hydration| hydration.state = state);
            tokio::select! {
                _ = base.changed() => {}
                () = self.lost.notified() => tokio::time::sleep(RECOUNT_AFTER).await,
                () = tokio::time::sleep(rest), if state == HydrationState::Failed => rest = LONGEST_REST.min(rest * 2),
            }
        }
    }

    /// Whether the cache has every pack of `root`, complete. It reads only the top of the tree.
    async fn hold_if_whole(self: &Arc<Self>, root: Root) -> Result<bool> {
        let Some(top) = root.top else { return Ok(true) };
        let (cache, node) = (&self.store.0.cache, self.store.node(top).await?);
        let entries = node.packs.iter().map(|(pack, _)| cache.get(*pack).filter(|entry| entry.is_complete()));
        let Some(entries) = entries.collect::<Option<Vec<_>>>() else { return Ok(false) };
        entries.iter().for_each(|entry| entry.hold(self.clone()));
        let bytes = node.data_blocks * BLOCK_SIZE;
        self.hydration.send_modify(|now| (now.present_bytes, now.total_bytes) = (bytes, bytes));
        Ok(true)
    }

    /// Counts what the cache has of `root`, and with `fetch` brings as much of the rest as fits.
    async fn pass(self: &Arc<Self>, root: Root, fetch: bool) -> Result<HydrationState> {
        let cache = &self.store.0.cache;
        if self.hold_if_whole(root).await? {
            return Ok(HydrationState::Complete);
        }

        let mut needed = Marks::default();
        self.store.mark(root.top.into_iter().collect(), &mut HashSet::new(), &mut needed).await?;
        let bytes = |blocks: &BlockSet| u64::from(blocks.count()) * BLOCK_SIZE;
        let total_bytes: u64 = needed.0.values().map(bytes).sum();
        for (pack, blocks) in &mut needed.0 {
            if let Some(entry) = cache.get(*pack) {
                entry.hold(self.clone());
                *blocks = blocks.without(&entry.present());
            }
        }
        let present_bytes = total_bytes - needed.0.values().map(bytes).sum::<u64>();
        self.hydration.send_modify(|now| {
            (now.present_bytes, now.total_bytes) = (present_bytes, total_bytes);
            if present_bytes < total_bytes && fetch {
                now.state = HydrationState::Running;
            }
        });
        let bring = |(pack, blocks)| self.bring(pack, blocks, fetch);
        let mut brought = stream::iter(schedule(&needed)).map(bring).buffer_unordered(LANES as usize);
        let mut outcome = Ok(HydrationState::Complete);
        while let Some(fitted) = brought.next().await {
            match fitted {
                Ok(true) => {}
                Ok(false) => return Ok(HydrationState::CacheFull),
                // What is sound is still worth having.
                Err(error) if error.kind() == ErrorKind::Damaged => outcome = Err(error),
                Err(error) => return Err(error),
            }
        }
        outcome
    }

    /// Fetches blocks, unless that would push out what an open volume is using.
    async fn bring(self: &Arc<Self>, pack: PackId, blocks: BlockSet, fetch: bool) -> Result<bool, Error> {
        let (cache, traffic) = (&self.store.0.cache, &self.store.0.traffic);
        let room = cache.limit / 8 * 7;
        if !fetch || cache.bytes() > room && cache.held_bytes() > room {
            return Ok(false);
        }
        let lanes = if traffic.misses.load(Relaxed) > 0 { traffic.width } else { 1 };
        let _lanes = traffic.lanes.acquire_many(lanes).await;
        self.hold(vec![self.store.fill_as(pack, &blocks, true).await?]);
        self.hydration.send_modify(|now| now.present_bytes += u64::from(blocks.count()) * BLOCK_SIZE);
        // Requests in flight can overfill the cache together, and then push out what earlier ones brought.
        let overfull = cache.bytes() > cache.limit && cache.held_bytes() > cache.limit;
        Ok(!overfull && !self.state.lock().lost_for_space)
    }
}
