//! Making a new root from a base and changes to it: hash, dedup, pack, then rewrite the nodes that changed.

mod rewrite;

use std::collections::{HashMap, HashSet};
use std::mem;
use std::ops::Range;

use bytes::Bytes;
use rayon::prelude::*;

use super::pack_builder::PackBuilder;
use super::{Store, Ticket, Workers};
use crate::extent_map::{ExtentMap, Span};
use crate::format::block_set::BlockSet;
use crate::format::ids::{Blocks, PACK_BLOCKS};
use crate::format::pack::Hash;
use crate::{BLOCK, BLOCK_SIZE, Domain, Error, PackId, Result, Root};

/// How much is hashed at once.
pub(super) const BATCH_BYTES: usize = 4 << 20;

/// What a save or an import did.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Figures {
    /// Data that was given, without blocks of zeros.
    pub written_bytes: u64,
    /// The part of it that the domain did not have.
    pub new_bytes: u64,
    /// What the bucket grew by, compressed, with the tree.
    pub stored_bytes: u64,
}

/// A root whose packs are in the bucket. Keep this until the root is recorded where collection finds it.
#[derive(Debug)]
pub struct Stored {
    pub root: Root,
    pub figures: Figures,
    pub ticket: Ticket,
}

enum Change {
    Data { block: u64, bytes: Bytes },
    Zeros(Range<u64>),
}

/// A block's hash and where the index has it, or `None` if it is zeros.
type Identity = Option<(Hash, Option<(PackId, u32)>)>;

/// Changes to a base, on their way to a new root. Later ones win. After an error, drop it.
pub struct Writer {
    pub(super) store: Store,
    pub(super) domain: Domain,
    pub(super) base: Root,
    workers: Workers,
    pub(super) packs: PackBuilder,
    batch: Vec<Change>,
    batch_bytes: usize,
    /// From the disk's blocks to places: a number from `numbers`, above an ordinal of sixteen bits.
    pub(super) changes: ExtentMap,
    numbers: HashMap<PackId, u64>,
    numbered: Vec<PackId>,
    /// The blocks that may be reused in each pack that has been asked for or made.
    usable: HashMap<PackId, BlockSet>,
    /// New blocks that the index does not have yet.
    recent: HashMap<Hash, (PackId, u32)>,
    /// Packs that the new tree is to do without, so nodes in them are written again.
    pub(super) shunned: HashSet<PackId>,
    pub(super) figures: Figures,
    failed: bool,
}

impl Store {
    /// Starts a new root in `domain`. `base` must be of that domain or public, and be kept from collection.
    pub fn writer(&self, domain: Domain, base: Root) -> Writer {
        Writer::new(self, domain, base, Workers::All, false)
    }
}

impl Writer {
    pub(super) fn new(store: &Store, domain: Domain, base: Root, workers: Workers, seed_cache: bool) -> Self {
        Self {
            store: store.clone(),
            domain,
            base,
            workers,
            packs: PackBuilder::new(store, domain, workers, seed_cache),
            batch: Vec::new(),
            batch_bytes: 0,
            changes: ExtentMap::default(),
            numbers: HashMap::new(),
            numbered: Vec::new(),
            usable: HashMap::new(),
            recent: HashMap::new(),
            shunned: HashSet::new(),
            figures: Figures::default(),
            failed: false,
        }
    }

    fn blocks(&self, offset: u64, len: u64) -> Result<Range<u64>> {
        let size = self.base.size;
        match offset.checked_add(len).filter(|&end| end <= size) {
            Some(end)
                if offset.is_multiple_of(BLOCK_SIZE) && (end.is_multiple_of(BLOCK_SIZE) || end == size) =>
            {
                Ok(offset / BLOCK_SIZE..end.div_ceil(BLOCK_SIZE))
            }
            _ => Err(Error::Invalid(format!(
                "{len} bytes at {offset} are not whole blocks of a disk of {size} bytes"
            ))),
        }
    }

    /// Writes whole blocks. Only the disk's last block may be short.
    pub async fn write(&mut self, offset: u64, bytes: Bytes) -> Result<()> {
        let block = self.blocks(offset, bytes.len() as u64)?.start;
        self.write_blocks(block, bytes).await
    }

    pub(super) async fn write_blocks(&mut self, mut block: u64, mut bytes: Bytes) -> Result<()> {
        while !bytes.is_empty() {
            let whole = (bytes.len() / BLOCK * BLOCK).min(BATCH_BYTES - self.batch_bytes);
            let part = match whole {
                0 => [&mem::take(&mut bytes)[..], &[0; BLOCK]].concat()[..BLOCK].to_vec().into(),
                whole => bytes.split_to(whole),
            };
            let count = part.len() / BLOCK;
            self.batch_bytes += part.len();
            self.batch.push(Change::Data { block, bytes: part });
            block += count as u64;
            if self.batch_bytes == BATCH_BYTES {
                self.settle().await?;
            }
        }
        Ok(())
    }

    /// Makes whole blocks zeros.
    pub async fn zero(&mut self, offset: u64, len: u64) -> Result<()> {
        let blocks = self.blocks(offset, len)?;
        self.zero_blocks(blocks);
        if self.batch.len() > 1 << 16 { self.settle().await } else { Ok(()) }
    }

    pub(super) fn zero_blocks(&mut self, blocks: Range<u64>) {
        if !blocks.is_empty() {
            self.batch.push(Change::Zeros(blocks));
        }
    }

    /// Hashes the batch and places its blocks.
    pub(super) async fn settle(&mut self) -> Result<()> {
        // It stays set after an error or a cancelled call, either of which drops changes.
        if mem::replace(&mut self.failed, true) {
            return Err(Error::Invalid("this writer has already failed".into()));
        }
        let batch = mem::take(&mut self.batch);
        let (batch, identities) = match mem::take(&mut self.batch_bytes) {
            0 => (batch, Vec::new()),
            _ => self.identify(batch).await,
        };
        self.pin(identities.iter().filter_map(|identity| Some(identity.as_ref()?.1?.0))).await?;
        let mut identities = identities.into_iter();
        let mut pending: Option<Span> = None;
        let mut record = |changes: &mut ExtentMap, span: Span| {
            if !pending.as_mut().is_some_and(|pending| pending.absorb(span)) {
                pending.replace(span).into_iter().for_each(|span| changes.insert(span));
            }
        };
        for change in batch {
            match change {
                Change::Zeros(blocks) => {
                    record(
                        &mut self.changes,
                        Span { block: blocks.start, count: blocks.end - blocks.start, place: None },
                    );
                }
                Change::Data { block, bytes } => {
                    for ((block, bytes), identity) in (block..).zip(bytes.chunks(BLOCK)).zip(&mut identities)
                    {
                        let place = match identity {
                            Some((hash, indexed)) => Some(self.place(bytes, hash, indexed).await?),
                            None => None,
                        };
                        record(&mut self.changes, Span { block, count: 1, place });
                    }
                }
            }
        }
        pending.into_iter().for_each(|span| self.changes.insert(span));
        self.failed = false;
        Ok(())
    }

    async fn identify(&mut self, batch: Vec<Change>) -> (Vec<Change>, Vec<Identity>) {
        self.store.prepare_index(self.domain).await;
        let uploaded = mem::take(&mut self.packs.uploaded);
        if !uploaded.is_empty() {
            self.recent.retain(|_, (pack, _)| !uploaded.contains(pack));
        }
        let index = self.store.0.index.view(self.domain);
        let identify = move |block: &[u8]| {
            let hash: Hash = (block != [0; BLOCK]).then(|| blake3::hash(block).into())?;
            Some((hash, index.find(&hash)))
        };
        let work = move || {
            let data = batch.iter().flat_map(|change| match change {
                Change::Data { bytes, .. } => bytes.chunks(BLOCK),
                Change::Zeros(_) => [].chunks(BLOCK),
            });
            let identities =
                data.collect::<Vec<_>>().into_par_iter().with_min_len(64).map(identify).collect();
            (batch, identities)
        };
        self.workers.compute(work).await
    }

    /// Pins the packs that are new to this writer, and learns which of their blocks may be reused.
    pub(super) async fn pin(&mut self, packs: impl Iterator<Item = PackId>) -> Result<()> {
        let mut new: Vec<_> = packs.filter(|pack| !self.usable.contains_key(pack)).collect();
        new.sort_unstable();
        new.dedup();
        if new.is_empty() {
            return Ok(());
        }
        self.usable.extend(new.iter().map(|&pack| (pack, BlockSet::default())));
        // A save that has good bytes must not trade them for these.
        let damaged = self.store.0.catalog.damaged().await.map_err(Error::Catalog)?;
        for info in self.packs.ticket.pin(&self.store, &[], &new).await? {
            let live = match info.domain {
                _ if damaged.contains(&info.id) => continue,
                domain if domain != self.domain && domain != Domain::PUBLIC => continue,
                domain if domain == Domain::PUBLIC || info.generation == 0 => {
                    std::iter::once(0..info.blocks).collect()
                }
                _ => self
                    .store
                    .current_pack(info)
                    .await
                    .map(|pack| pack.layout.live.clone())
                    .unwrap_or_default(),
            };
            self.usable.insert(info.id, live);
        }
        Ok(())
    }

    pub(super) fn can_reuse(&self, blocks: Blocks) -> bool {
        !self.shunned.contains(&blocks.pack)
            && self.usable.get(&blocks.pack).is_some_and(|live| live.contains_all(blocks.ordinals()))
    }

    async fn place(&mut self, block: &[u8], hash: Hash, indexed: Option<(PackId, u32)>) -> Result<u64> {
        self.figures.written_bytes += BLOCK_SIZE;
        let reusable = |&(pack, first): &_| self.can_reuse(Blocks { pack, first, count: 1 });
        if let Some((pack, ordinal)) = indexed.filter(reusable).or_else(|| self.recent.get(&hash).copied()) {
            return Ok(self.place_of(pack, ordinal));
        }
        let Blocks { pack, first, .. } = self.packs.push(block, &[hash]).await?;
        if first == 0 {
            self.usable.insert(pack, std::iter::once(0..PACK_BLOCKS).collect());
        }
        self.recent.insert(hash, (pack, first));
        self.figures.new_bytes += BLOCK_SIZE;
        Ok(self.place_of(pack, first))
    }

    pub(super) fn place_of(&mut self, pack: PackId, ordinal: u32) -> u64 {
        let number = self.numbers.entry(pack).or_insert_with(|| {
            self.numbered.push(pack);
            self.numbered.len() as u64 - 1
        });
        *number << 16 | u64::from(ordinal)
    }

    /// Puts the data and the tree in the bucket.
    pub(super) async fn store_tree(&mut self) -> Result<Root> {
        self.settle().await?;
        let top = self.rewrite_tree().await?;
        self.packs.flush().await?;
        Ok(Root { top, ..self.base })
    }

    pub(super) fn into_stored(mut self, root: Root) -> Stored {
        let figures = Figures { stored_bytes: self.packs.stored_bytes, ..self.figures };
        Stored { root, figures, ticket: mem::replace(&mut self.packs.ticket, Ticket::new()) }
    }

    /// Stores everything. If nothing really changed, the root is the base and nothing is uploaded.
    pub async fn finish(mut self) -> Result<Stored> {
        let root = self.store_tree().await?;
        Ok(self.into_stored(root))
    }
}
