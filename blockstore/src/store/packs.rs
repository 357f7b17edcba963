//! Reading packs from the bucket. Every byte that comes out is verified.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use quick_cache::sync::Cache;

use super::keys::IfAbsent;
use super::{ListedPack, PackInfo, Store, blocking};
use crate::format::pack::{FRAME_BLOCKS, FRAME_BYTES, Hash, Layout};
use crate::format::{Malformed, ensure};
use crate::{BLOCK, Domain, Error, ErrorKind, PackId, Result};

pub(super) fn object_name(info: &PackInfo) -> String {
    format!("packs/{}/{}.{}", info.domain, info.id, info.generation)
}

pub(super) fn parse_object_name(name: &str, bytes: u64) -> Option<PackInfo> {
    let (domain, rest) = name.strip_prefix("packs/")?.split_once('/')?;
    let (id, generation) = rest.split_once('.')?;
    let (id, domain) = (id.parse().ok()?, domain.parse().ok()?);
    Some(PackInfo { id, domain, generation: generation.parse::<u32>().ok()?.into(), bytes, blocks: 0 })
}

pub(super) fn malformed(info: PackInfo) -> impl Fn(Malformed) -> Error {
    move |problem| Error::malformed(object_name(&info), problem)
}

/// One generation of a pack, with its index read.
pub(super) struct OpenPack {
    pub(super) info: PackInfo,
    pub(super) layout: Layout,
    /// The bytes that came with the index. For a tiny pack, that is all of it.
    head: Bytes,
}

impl OpenPack {
    pub(super) fn ensure_live(&self, ordinals: Range<u32>) -> Result<()> {
        let live = self.layout.live.contains_all(ordinals);
        ensure(live, "it lacks a block that a snapshot names").map_err(malformed(self.info))
    }
}

/// Frames as they came from the bucket, not verified yet.
pub(super) struct Arrived {
    pub(super) pack: Arc<OpenPack>,
    pub(super) frames: Range<u32>,
    bytes: Bytes,
}

impl Arrived {
    /// Verifies as many frames from `first` as fill `blocks`. This takes a while.
    pub(super) fn unpack_into(&self, first: u32, blocks: &mut [u8]) -> Result<()> {
        let OpenPack { info, layout, .. } = &*self.pack;
        let origin = layout.frame_bytes(self.frames.clone()).start;
        layout.unpack_into(first, &self.bytes, origin, blocks).map_err(malformed(*info))
    }
}

/// Verified blocks of a pack, in whole frames.
pub(super) struct Fetched {
    pub(super) pack: Arc<OpenPack>,
    first: u32,
    bytes: Vec<u8>,
}

impl Fetched {
    /// The stretches that hold live blocks.
    pub(super) fn live(&self) -> impl Iterator<Item = Range<u32>> {
        self.pack.layout.live.stretches(self.first..self.first + (self.bytes.len() / BLOCK) as u32, true)
    }

    pub(super) fn get(&self, ordinals: Range<u32>) -> Result<&[u8]> {
        self.pack.ensure_live(ordinals.clone())?;
        Ok(&self.bytes[(ordinals.start - self.first) as usize * BLOCK..][..ordinals.len() * BLOCK])
    }
}

pub(super) struct Packs(Cache<PackId, Arc<OpenPack>>);

impl Default for Packs {
    fn default() -> Self {
        Self(Cache::new(1024))
    }
}

impl Packs {
    pub(super) fn forget(&self, id: PackId) {
        self.0.remove(&id);
    }

    pub(super) fn forget_all(&self) {
        self.0.clear();
    }
}

/// How long to go on trying while the bucket or the database does not answer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Outage {
    WaitOut,
    GiveUp,
}

impl Store {
    pub(super) async fn pack_info(&self, id: PackId) -> Result<PackInfo> {
        self.0.catalog.pack(id).await.map_err(Error::Catalog)?.ok_or(Error::UnknownPack(id))
    }

    pub(super) async fn list_packs(&self, domain: Option<Domain>) -> Result<Vec<ListedPack>> {
        self.0.catalog.packs(domain).await.map_err(Error::Catalog)
    }

    pub(super) async fn open_pack(&self, info: PackInfo) -> Result<Arc<OpenPack>> {
        let name = object_name(&info);
        let head = self.0.bucket.get_range(&name, 0..info.bytes.min(Layout::HEAD));
        let (seal, head) = tokio::try_join!(self.0.keys.seal(info.domain, info.id, IfAbsent::Fail), head)?;
        let layout = Layout::parse(seal, &head).map_err(malformed(info))?;
        // A copy, because the reply may hold on to a much larger buffer.
        Ok(Arc::new(OpenPack { info, layout, head: Bytes::copy_from_slice(&head) }))
    }

    /// A pack as it was last seen. If it has been thinned since, reading it fails.
    pub(super) async fn known_pack(&self, id: PackId) -> Result<Arc<OpenPack>> {
        let open = async { self.open_pack(self.pack_info(id).await?).await };
        self.0.packs.0.get_or_insert_async(&id, open).await
    }

    /// This generation of a pack, or a later one.
    pub(super) async fn current_pack(&self, info: PackInfo) -> Result<Arc<OpenPack>> {
        self.0.packs.0.remove_if(&info.id, |known| known.info.generation < info.generation);
        self.0.packs.0.get_or_insert_async(&info.id, self.open_pack(info)).await
    }

    async fn pack_bytes(&self, pack: &OpenPack, range: Range<u64>) -> Result<Bytes> {
        if range.end <= pack.head.len() as u64 {
            return Ok(pack.head.slice(range.start as usize..range.end as usize));
        }
        self.0.bucket.get_range(&object_name(&pack.info), range).await
    }

    /// The frames that cover `ordinals`.
    pub(super) async fn fetch(&self, id: PackId, ordinals: Range<u32>) -> Result<Fetched> {
        let unpack = |arrived: Arrived| {
            blocking(move || {
                let mut bytes = vec![0; arrived.frames.len() * FRAME_BYTES];
                arrived.unpack_into(arrived.frames.start, &mut bytes)?;
                Ok(Fetched { first: arrived.frames.start * FRAME_BLOCKS, pack: arrived.pack, bytes })
            })
        };
        self.fetch_with(id, ordinals, unpack).await
    }

    /// Gives `unpack` the frames that cover `ordinals`, and again if it finds them damaged.
    pub(super) async fn fetch_with<T, F: Future<Output = Result<T>>>(
        &self,
        id: PackId,
        ordinals: Range<u32>,
        unpack: impl Fn(Arrived) -> F,
    ) -> Result<T> {
        let once = || async {
            let pack = self.known_pack(id).await?;
            let frames = pack.layout.frames(ordinals.clone());
            let bytes = self.pack_bytes(&pack, pack.layout.frame_bytes(frames.clone())).await?;
            unpack(Arrived { pack, frames, bytes }).await
        };
        match once().await {
            // It may have been thinned, so look again.
            Err(error) if error.kind() == ErrorKind::Damaged => self.0.packs.forget(id),
            fetched => return fetched,
        }
        let error = match once().await {
            Err(error) if error.kind() == ErrorKind::Damaged => error,
            fetched => return fetched,
        };
        // If the network did it, this costs some deduplication until the next check.
        let _noted_or_left_to_a_check = self.0.catalog.set_damaged(id, true).await;
        Err(error)
    }

    pub(super) async fn fetch_hashes(&self, info: PackInfo) -> Result<Vec<(u32, Hash)>> {
        let pack = self.open_pack(info).await?;
        pack.layout.hashes(&self.pack_bytes(&pack, pack.layout.hash_bytes()).await?).map_err(malformed(info))
    }

    /// A whole pack in one request. Its frames are not verified yet.
    pub(super) async fn fetch_whole(&self, info: PackInfo) -> Result<(Layout, Bytes)> {
        let name = object_name(&info);
        let whole = self.0.bucket.get_range(&name, 0..info.bytes);
        let (seal, whole) = tokio::try_join!(self.0.keys.seal(info.domain, info.id, IfAbsent::Fail), whole)?;
        Ok((Layout::parse(seal, &whole).map_err(malformed(info))?, whole))
    }

    /// Repeats a read that fails in a way that may mend.
    pub(super) async fn patiently<T, F: Future<Output = Result<T>>>(
        &self,
        outage: Outage,
        mut attempt: impl FnMut() -> F,
    ) -> Result<T> {
        // It counts from the first failure, which may itself have taken long.
        let (mut since, mut pause) = (None, Duration::from_millis(20));
        loop {
            let error = match attempt().await {
                Ok(value) => return Ok(value),
                Err(error) => error,
            };
            match error.kind() {
                _ if matches!(error, Error::UnknownPack(_)) => return Err(error),
                ErrorKind::Unavailable | ErrorKind::NoSpace | ErrorKind::Internal
                    if outage == Outage::WaitOut =>
                {
                    since = None;
                }
                ErrorKind::Unavailable | ErrorKind::Damaged
                    if since.get_or_insert_with(Instant::now).elapsed() < self.0.config.patience => {}
                _ => return Err(error),
            }
            tracing::debug!(error = error.report(), "retrying a read");
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(Duration::from_secs(1));
        }
    }
}
