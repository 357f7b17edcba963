//! Reading a snapshot with no Disk.

use std::ops::Range;
use std::sync::Arc;

use futures::future::BoxFuture;
use futures::{StreamExt, TryStreamExt, stream};

use super::fill::requests;
use super::packs::Outage;
use super::tree::Marks;
use super::{Store, blocking};
use crate::format::ids::Blocks;
use crate::format::node::{Node, NodeRef, SLOTS, reach};
use crate::{BLOCK, BLOCK_SIZE, Error, Extent, Result, Root};

/// A read this small goes through the cache, since its neighbours are likely to follow. A larger one is an
/// export or the like, and would only push out what guests use.
const CACHED_READ_BLOCKS: u64 = 64;
const MAX_READ: usize = 1 << 30;

/// A snapshot, read-only. The root must be kept from collection for as long as this is used.
#[derive(Debug, Clone)]
pub struct Reader {
    store: Store,
    root: Root,
}

/// Whether blocks may come from the cache, whose checksums are weaker than the bucket's seals.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Source {
    CacheFirst,
    /// For blocks that will be stored again, where damage would become permanent.
    Bucket,
}

impl Store {
    pub fn reader(&self, root: Root) -> Reader {
        Reader { store: self.clone(), root }
    }

    /// Reads each run to its place, counted in blocks, in a buffer of `blocks` blocks of zeros.
    pub(super) async fn read_runs(
        &self,
        runs: &[(u64, Blocks)],
        blocks: u64,
        source: Source,
    ) -> Result<Vec<u8>> {
        let (mut cached, mut uncached) = (Vec::new(), Vec::new());
        for &(place, run) in runs {
            let lease = if source == Source::CacheFirst { self.cached(run).await? } else { None };
            match lease {
                Some(lease) => cached.push((place, run, lease)),
                None if source == Source::CacheFirst
                    && blocks <= CACHED_READ_BLOCKS
                    && !self.is_secret(run).await? =>
                {
                    cached.push((
                        place,
                        run,
                        self.fill(run.pack, &std::iter::once(run.ordinals()).collect()).await?,
                    ));
                }
                None => uncached.push((place, run)),
            }
        }
        let mut bytes = vec![0; blocks as usize * BLOCK];
        if !cached.is_empty() {
            let cache = self.0.cache.clone();
            let read = move || {
                for (place, run, lease) in cached {
                    let into = &mut bytes[place as usize * BLOCK..][..run.count as usize * BLOCK];
                    if lease.read(&cache, run.first, into).is_err() {
                        uncached.push((place, run));
                    }
                }
                (bytes, uncached)
            };
            (bytes, uncached) = blocking(read).await;
        }
        let mut wanted = Marks::default();
        uncached.iter().for_each(|(_, run)| wanted.insert(*run));
        let fetches = wanted
            .0
            .iter()
            .flat_map(|(&pack, set)| requests(set).into_iter().map(move |range| (pack, range)));
        let fetch = |(pack, range): (_, Range<u32>)| async move {
            self.fetch(pack, range.clone()).await.map(|fetched| (pack, range, fetched))
        };
        let mut fetches = stream::iter(fetches.collect::<Vec<_>>()).map(fetch).buffer_unordered(8);
        while let Some((pack, range, fetched)) = fetches.try_next().await? {
            for (place, run) in uncached.iter().filter(|(_, run)| run.pack == pack) {
                let part = run.first.max(range.start)..run.ordinals().end.min(range.end);
                if !part.is_empty() {
                    let at = (place + u64::from(part.start - run.first)) as usize * BLOCK;
                    bytes[at..][..part.len() * BLOCK].copy_from_slice(fetched.get(part)?);
                }
            }
        }
        Ok(bytes)
    }

    async fn is_secret(&self, run: Blocks) -> Result<bool> {
        Ok(self.known_pack(run.pack).await?.info.domain.is_secret())
    }
}

impl Reader {
    pub fn root(&self) -> Root {
        self.root
    }

    pub fn size(&self) -> u64 {
        self.root.size
    }

    /// Exactly `len` bytes, at most 1 GiB, from any offset. Reads of a few MiB, several at once, are fastest.
    pub async fn read_at(&self, offset: u64, len: usize) -> Result<Vec<u8>> {
        let size = self.root.size;
        let Some(end) = offset.checked_add(len as u64).filter(|&end| end <= size && len <= MAX_READ) else {
            return Err(Error::Invalid(format!(
                "cannot read {len} bytes at {offset} of a disk of {size} bytes"
            )));
        };
        let blocks = offset / BLOCK_SIZE..end.div_ceil(BLOCK_SIZE);
        let read = || async {
            let mut runs = self.store.resolve(self.root.top, blocks.clone()).await?.runs;
            runs.iter_mut().for_each(|(block, _)| *block -= blocks.start);
            self.store.read_runs(&runs, blocks.end - blocks.start, Source::CacheFirst).await
        };
        let mut bytes = self.store.patiently(Outage::GiveUp, read).await?;
        bytes.drain(..(offset % BLOCK_SIZE) as usize);
        bytes.truncate(len);
        Ok(bytes)
    }

    /// The data and the holes in a range, which is cut at the end of the disk.
    pub async fn extents(&self, mut offset: u64, len: u64) -> Result<Vec<Extent>> {
        let end = offset.saturating_add(len).min(self.root.size);
        let mut extents = Vec::new();
        while offset < end {
            // In steps, so that the runs of a huge disk are never all in memory.
            let step_end = end.min((offset + 1).next_multiple_of(reach(1) * BLOCK_SIZE));
            let blocks = offset / BLOCK_SIZE..step_end.div_ceil(BLOCK_SIZE);
            let resolve = || self.store.resolve(self.root.top, blocks.clone());
            let runs = self.store.patiently(Outage::GiveUp, resolve).await?.runs;
            let edges =
                runs.iter().flat_map(|(block, run)| [(*block, true), (block + u64::from(run.count), false)]);
            for (block, hole) in edges.chain([(blocks.end, true)]) {
                let until = (block * BLOCK_SIZE).clamp(offset, step_end);
                Extent { offset, len: until - offset, hole }.append_to(&mut extents);
                offset = until;
            }
        }
        Ok(extents)
    }

    /// The byte ranges outside which two snapshots are the same, in order. It reads only the nodes that differ,
    /// and no data, so a range that compaction has moved is listed too.
    pub async fn diff(&self, other: &Self) -> Result<Vec<Range<u64>>> {
        let mut blocks = Vec::new();
        self.diff_under(0, [self.root.top, other.root.top], &mut blocks).await?;
        let size = self.size().max(other.size());
        Ok(blocks.into_iter().map(|run| run.start * BLOCK_SIZE..(run.end * BLOCK_SIZE).min(size)).collect())
    }

    fn diff_under<'a>(
        &'a self,
        start: u64,
        pair: [Option<NodeRef>; 2],
        differing: &'a mut Vec<Range<u64>>,
    ) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            let height = pair.iter().flatten().map(|at| at.height).max();
            let Some(height) = height.filter(|_| pair[0] != pair[1]) else { return Ok(()) };
            let mut nodes = [Arc::<Node>::default(), Arc::default()];
            for (node, at) in nodes.iter_mut().zip(pair) {
                match at {
                    Some(at) if at.height == height => {
                        *node = self.store.patiently(Outage::GiveUp, || self.store.node(at)).await?;
                    }
                    Some(lower) => *node = Arc::new(Node { children: vec![(0, lower)], ..Node::default() }),
                    None => {}
                }
            }
            if height > 0 {
                for slot in 0..SLOTS {
                    let pair = nodes.each_ref().map(|node| node.child(slot));
                    self.diff_under(start + slot * reach(height - 1), pair, differing).await?;
                }
                return Ok(());
            }
            for block in start..start + reach(0) {
                let [ours, theirs] =
                    nodes.each_ref().map(|leaf| leaf.runs_within(start, block..block + 1).next());
                match differing.last_mut() {
                    _ if ours == theirs => {}
                    Some(last) if last.end == block => last.end += 1,
                    _ => differing.push(block..block + 1),
                }
            }
            Ok(())
        })
    }
}
