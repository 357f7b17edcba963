//! Turning a stream of new blocks into packs in the bucket, while compressing and uploading behind it.
//!
//! A pack is listed and pinned before it is uploaded, so the bucket never holds one that the catalog lacks.
//!
//! A host's saves share its link fairly, so that a disk that is flooded leaves the others saving. Large packs take
//! turns at a few lanes, and a save has a second one only while nobody waits. Small packs wait for nothing.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tokio::task::JoinHandle;

use super::cache::Entry;
use super::keys::IfAbsent;
use super::packs::object_name;
use super::{PackInfo, Store, Ticket, Workers, joined};
use crate::format::ids::{Blocks, PACK_BLOCKS, random};
use crate::format::pack::{self, FRAME_BLOCKS, FRAME_BYTES, Frame, Hash};
use crate::format::seal::Seal;
use crate::{BLOCK, BLOCK_SIZE, Domain, Error, PackId, Result};

/// How much is compressed by one job.
const JOB_BYTES: usize = 8 * FRAME_BYTES;
/// How many jobs may be unfinished, which bounds the uncompressed bytes held.
const MAX_JOBS: usize = 64;
const MAX_UPLOADS: usize = 2;
const LANES: usize = 8;
/// A pack needs no lane if a full one is this many times as large.
const SMALL: u64 = 16;

/// They are given out in the order in which they were asked for.
pub(super) struct Lanes(Arc<Semaphore>);

impl Default for Lanes {
    fn default() -> Self {
        Self(Semaphore::new(LANES).into())
    }
}

struct Draft {
    id: PackId,
    seal: Arc<Seal>,
    hashes: Vec<Hash>,
    /// Blocks that no job has taken yet.
    raw: Vec<u8>,
    frames: Vec<Frame>,
    jobs: VecDeque<oneshot::Receiver<Vec<Frame>>>,
    cached: Option<Arc<Entry>>,
}

impl Draft {
    async fn finish_jobs(&mut self, leave: usize) {
        while self.jobs.len() > leave
            && let Some(job) = self.jobs.pop_front()
        {
            self.frames.extend(job.await.expect("a panic in rayon aborts"));
        }
    }
}

pub(super) struct PackBuilder {
    store: Store,
    domain: Domain,
    workers: Workers,
    /// Put new blocks in the cache too, because a disk is about to read them.
    pub(super) seed_cache: bool,
    /// Let later saves reuse the blocks.
    pub(super) indexed: bool,
    pub(super) capacity: u32,
    draft: Option<Draft>,
    uploads: VecDeque<(PackId, JoinHandle<Result<()>>)>,
    /// Packs that have reached the bucket and the index, for the owner to take.
    pub(super) uploaded: Vec<PackId>,
    pub(super) stored_bytes: u64,
    pub(super) ticket: Ticket,
}

impl PackBuilder {
    pub(super) fn new(store: &Store, domain: Domain, workers: Workers, seed_cache: bool) -> Self {
        Self {
            store: store.clone(),
            domain,
            workers,
            seed_cache: seed_cache && !domain.is_secret(),
            indexed: true,
            capacity: (store.0.config.pack_bytes / BLOCK_SIZE).clamp(1, PACK_BLOCKS.into()) as u32,
            draft: None,
            uploads: VecDeque::new(),
            uploaded: Vec::new(),
            stored_bytes: 0,
            ticket: Ticket::new(),
        }
    }

    /// Adds blocks that stay together in one pack, given the hash of each.
    pub(super) async fn push(&mut self, bytes: &[u8], hashes: &[Hash]) -> Result<Blocks> {
        let count = hashes.len() as u32;
        if self.draft.as_ref().is_some_and(|draft| draft.hashes.len() as u32 + count > self.capacity) {
            self.close().await?;
        }
        let mut draft = match self.draft.take() {
            Some(draft) => draft,
            None => self.begin().await?,
        };
        let blocks = Blocks { pack: draft.id, first: draft.hashes.len() as u32, count };
        for (block, hash) in bytes.chunks(BLOCK).zip(hashes) {
            if draft.raw.is_empty() {
                draft.raw.reserve_exact(JOB_BYTES);
            }
            draft.raw.extend_from_slice(block);
            draft.hashes.push(*hash);
            if draft.raw.len() == JOB_BYTES {
                self.start_job(&mut draft);
                draft.finish_jobs(MAX_JOBS).await;
            }
        }
        self.draft = Some(draft);
        Ok(blocks)
    }

    pub(super) async fn push_hashing(&mut self, bytes: &[u8]) -> Result<Blocks> {
        let hashes: Vec<_> = bytes.chunks(BLOCK).map(|block| blake3::hash(block).into()).collect();
        self.push(bytes, &hashes).await
    }

    async fn begin(&self) -> Result<Draft> {
        let id = PackId(random());
        // A pack from a superseded home would keep the new owner from ever collecting.
        let seal = self.store.0.keys.seal(self.domain, id, IfAbsent::Make);
        let seal = Arc::new(tokio::try_join!(seal, self.store.still_owner())?.0);
        let cached = self.seed_cache.then(|| self.store.0.cache.entry(id, 0, None));
        Ok(Draft {
            id,
            seal,
            hashes: Vec::new(),
            raw: Vec::new(),
            frames: Vec::new(),
            jobs: VecDeque::new(),
            cached,
        })
    }

    fn start_job(&self, draft: &mut Draft) {
        let raw = mem::take(&mut draft.raw);
        let first = (draft.hashes.len() - raw.len() / BLOCK) as u32;
        let (seal, cached, cache) = (draft.seal.clone(), draft.cached.clone(), self.store.0.cache.clone());
        draft.jobs.push_back(self.workers.run(move || {
            if let Some(Err(error)) = cached.map(|entry| cache.write(&entry, [(first, &raw[..])])) {
                tracing::debug!(error = error.report(), "saved blocks were not cached");
            }
            let frames = (first / FRAME_BLOCKS..).zip(raw.chunks(FRAME_BYTES));
            frames.map(|(number, blocks)| Frame::new(&seal, number, blocks)).collect()
        }));
    }

    async fn close(&mut self) -> Result<()> {
        let Some(mut draft) = self.draft.take() else { return Ok(()) };
        if !draft.raw.is_empty() {
            self.start_job(&mut draft);
        }
        let blocks = draft.hashes.len() as u32;
        draft.cached.iter().for_each(|entry| entry.set_blocks(blocks));
        draft.finish_jobs(0).await;
        let parts = pack::assemble(&draft.seal, blocks, &draft.hashes, draft.frames);
        let bytes = parts.iter().map(|part| part.len() as u64).sum();
        let info = PackInfo { id: draft.id, domain: self.domain, generation: 0, bytes, blocks };
        let lane = self.lane(bytes).await?;
        if self.ticket.pin(&self.store, &[info], &[]).await?.is_empty() {
            return Err(Error::UnknownPack(info.id));
        }
        self.stored_bytes += bytes;
        let hashes = if self.indexed { (0..).zip(draft.hashes).collect() } else { Vec::new() };
        let store = self.store.clone();
        let upload = async move {
            store.0.bucket.put(&object_name(&info), parts).await?;
            drop(lane);
            store.index_pack(info.domain, info.id, hashes).await;
            Ok(())
        };
        self.uploads.push_back((info.id, tokio::spawn(upload)));
        Ok(())
    }

    /// Waits until a pack of this size may be uploaded.
    async fn lane(&mut self, bytes: u64) -> Result<Option<OwnedSemaphorePermit>> {
        self.finish_uploads(MAX_UPLOADS - 1).await?;
        let lanes = self.store.0.upload_lanes.0.clone();
        if bytes <= self.store.0.config.pack_bytes / SMALL {
            return Ok(None);
        } else if let Ok(spare) = lanes.clone().try_acquire_owned() {
            return Ok(Some(spare));
        }
        self.finish_uploads(0).await?;
        Ok(lanes.acquire_owned().await.ok())
    }

    async fn finish_uploads(&mut self, leave: usize) -> Result<()> {
        while self.uploads.len() > leave
            && let Some((pack, upload)) = self.uploads.pop_front()
        {
            let uploaded = joined(upload).await;
            if uploaded.is_err() {
                self.store.distrust(pack).await;
            }
            uploaded?;
            self.uploaded.push(pack);
        }
        Ok(())
    }

    /// Ends the current pack, and waits until all are in the bucket.
    pub(super) async fn flush(&mut self) -> Result<()> {
        self.close().await?;
        self.finish_uploads(0).await
    }
}

impl Drop for PackBuilder {
    fn drop(&mut self) {
        // An upload that outlived its pin could land after a collection had dropped its pack from the catalog.
        let uploads = mem::take(&mut self.uploads);
        if let Some(runtime) = tokio::runtime::Handle::try_current().ok().filter(|_| !uploads.is_empty()) {
            let ticket = mem::replace(&mut self.ticket, Ticket::new());
            runtime.spawn(async move {
                futures::future::join_all(uploads.into_iter().map(|(_, upload)| upload)).await;
                ticket.release().await;
            });
        }
    }
}
