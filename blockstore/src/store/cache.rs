//! The local cache: for each pack, a sparse file of verified, uncompressed blocks with their checksums.
//!
//! Disks read these files directly. So a block is written once, and only whole files are evicted, their holders
//! being asked to close them. A file's header lists the blocks that were synced before it was written.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::names_in;
use crate::cache_file::{self, Sum, block_offset, sum_offset};
use crate::files::Files;
use crate::format::block_set::BlockSet;
use crate::format::ids::random;
use crate::format::link::Grant;
use crate::format::{self, Magic};
use crate::{BLOCK, BLOCK_SIZE, Error, PackId, Result};

const MAGIC: &Magic = b"SWCACH";
/// A killed daemon forgets what it cached in this long, and fetches it again.
const PERSIST_AFTER: Duration = Duration::from_secs(5);

#[derive(Clone, Serialize, Deserialize)]
struct Header {
    pack: PackId,
    /// The generation when the file was made. After thinning, the file may hold blocks that must go.
    generation: u64,
    /// How many blocks the pack has, if that is known.
    blocks: Option<u32>,
    present: BlockSet,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Eviction {
    /// The room is wanted.
    Space,
    /// The file is out of date or damaged, and worth fetching again.
    Stale,
}

/// A user of cache files, who must hear of their eviction.
pub(super) trait Holder: Send + Sync {
    fn evicted(&self, pack: PackId, why: Eviction);
}

/// One pack's file. It is not evicted for space while a clone of its `Arc` is out.
pub(super) struct Entry {
    pub(super) pack: PackId,
    pub(super) generation: u64,
    /// Unique, so that a file is never confused with an earlier one for the same pack.
    serial: u64,
    path: PathBuf,
    used: AtomicU64,
    state: Mutex<State>,
    /// Held while blocks are written, so that each is written once.
    writing: Mutex<()>,
    /// The fetches under way.
    pub(super) fetches: Mutex<Vec<super::fill::Fetch>>,
}

struct State {
    header: Header,
    /// What the file counts for in the cache's size.
    bytes: u64,
    dirty: bool,
    evicted: Option<Eviction>,
    holders: Vec<Weak<dyn Holder>>,
}

impl Entry {
    pub(super) fn has(&self, ordinals: Range<u32>) -> bool {
        self.state.lock().header.present.contains_all(ordinals)
    }

    pub(super) fn present(&self) -> BlockSet {
        self.state.lock().header.present.clone()
    }

    pub(super) fn is_complete(&self) -> bool {
        let header = &self.state.lock().header;
        header.blocks.is_some_and(|blocks| header.present.contains_all(0..blocks))
    }

    /// Whether its pack had not been finished when it was last written.
    pub(super) fn is_draft(&self) -> bool {
        self.state.lock().header.blocks.is_none()
    }

    pub(super) fn is_evicted(&self) -> bool {
        self.state.lock().evicted.is_some()
    }

    pub(super) fn set_blocks(&self, blocks: u32) {
        let mut state = self.state.lock();
        (state.header.blocks, state.dirty) = (Some(blocks), true);
    }

    pub(super) fn grant(&self) -> Grant {
        Grant { pack: self.pack, present: (!self.is_complete()).then(|| self.present()) }
    }

    /// Tells `holder` when this is evicted, or now if it has been.
    pub(super) fn hold(&self, holder: Arc<dyn Holder>) {
        let mut state = self.state.lock();
        if let Some(why) = state.evicted {
            drop(state);
            return holder.evicted(self.pack, why);
        }
        let holder = Arc::downgrade(&holder);
        state.holders.retain(|other| other.strong_count() > 0 && !other.ptr_eq(&holder));
        state.holders.push(holder);
    }

    fn is_held(&self) -> bool {
        self.state.lock().holders.iter().any(|holder| holder.strong_count() > 0)
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }
}

/// Blocks on their way into a file.
struct Run<'a> {
    ordinals: Range<u32>,
    bytes: &'a [u8],
    sums: &'a [Sum],
}

pub(super) struct Cache {
    folder: PathBuf,
    pub(super) limit: u64,
    files: Files,
    entries: Mutex<HashMap<PackId, Arc<Entry>>>,
    bytes: AtomicU64,
    clock: AtomicU64,
    /// Read-only, by serial.
    open: quick_cache::sync::Cache<u64, Arc<File>>,
    persist_due: AtomicBool,
    persisting: Mutex<()>,
    runtime: tokio::runtime::Handle,
}

/// What a file counts for. Its checksums, a thousandth of it, are left out.
fn size_of_file(present: &BlockSet) -> u64 {
    (u64::from(present.count()) + 1) * BLOCK_SIZE
}

fn read_header(path: &Path) -> Option<Header> {
    let (file, mut block) = (File::open(path).ok()?, [0; BLOCK]);
    file.read_exact_at(&mut block, 0).ok()?;
    let (header, _): (Header, _) = format::decode(MAGIC, &block).ok()?;
    let end = header.present.runs().last().map_or(0, |run| run.end);
    (file.metadata().ok()?.len() >= block_offset(end)).then_some(header)
}

impl Cache {
    pub(super) fn open(folder: PathBuf, limit: u64, files: Files) -> Result<Arc<Self>> {
        fs::create_dir_all(&folder).map_err(Error::file("making", &folder))?;
        let cache = Self {
            limit,
            files,
            entries: Mutex::default(),
            bytes: 0.into(),
            clock: 0.into(),
            open: quick_cache::sync::Cache::new(384),
            persist_due: false.into(),
            persisting: Mutex::default(),
            runtime: tokio::runtime::Handle::current(),
            folder,
        };
        for name in names_in(&cache.folder)? {
            let path = cache.folder.join(name);
            let header = read_header(&path);
            if header.is_none_or(|header| cache.insert(header, path.clone()).path != path) {
                fs::remove_file(&path).map_err(Error::file("removing", &path))?;
            }
        }
        cache.trim(limit, true);
        Ok(Arc::new(cache))
    }

    /// The pack's entry, which is this new one unless there is one already.
    fn insert(&self, header: Header, path: PathBuf) -> Arc<Entry> {
        let mut entries = self.entries.lock();
        let entry = entries.entry(header.pack).or_insert_with(|| {
            let (serial, bytes) = (self.clock.fetch_add(1, Relaxed), size_of_file(&header.present));
            self.bytes.fetch_add(bytes, Relaxed);
            Arc::new(Entry {
                pack: header.pack,
                generation: header.generation,
                serial,
                path,
                used: serial.into(),
                state: Mutex::new(State { header, bytes, dirty: false, evicted: None, holders: Vec::new() }),
                writing: Mutex::default(),
                fetches: Mutex::default(),
            })
        });
        entry.clone()
    }

    fn new_path(&self, pack: PackId) -> PathBuf {
        self.folder.join(format!("{pack}.{}", hex::encode(random::<6>())))
    }

    pub(super) fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    /// The bytes of cached blocks, without the files' headers.
    pub(super) fn data_bytes(&self) -> u64 {
        self.entries.lock().values().map(|entry| entry.state.lock().bytes.saturating_sub(BLOCK_SIZE)).sum()
    }

    /// The bytes that open volumes are using.
    pub(super) fn held_bytes(&self) -> u64 {
        let entries = self.entries.lock();
        entries.values().filter(|entry| entry.is_held()).map(|entry| entry.state.lock().bytes).sum()
    }

    pub(super) fn get(&self, pack: PackId) -> Option<Arc<Entry>> {
        let entry = self.entries.lock().get(&pack).cloned()?;
        entry.used.store(self.clock.fetch_add(1, Relaxed), Relaxed);
        Some(entry)
    }

    pub(super) fn all(&self) -> Vec<Arc<Entry>> {
        self.entries.lock().values().cloned().collect()
    }

    /// The pack's entry, which is empty if it is new.
    pub(super) fn entry(&self, pack: PackId, generation: u64, blocks: Option<u32>) -> Arc<Entry> {
        self.insert(Header { pack, generation, blocks, present: BlockSet::default() }, self.new_path(pack))
    }

    /// Takes the complete file at `source`, which nobody will write, as a pack's. This blocks.
    pub(super) fn link(&self, source: &Path, pack: PackId, blocks: u32) -> io::Result<()> {
        match self.get(pack) {
            Some(entry) if entry.is_complete() => return Ok(()),
            Some(entry) => drop(self.evict(&entry, Eviction::Stale)),
            None => {}
        }
        let path = self.new_path(pack);
        fs::hard_link(source, &path)
            .or_else(|_| std::os::unix::fs::symlink(std::path::absolute(source)?, &path))?;
        let header = Header {
            pack,
            generation: 0,
            blocks: Some(blocks),
            present: std::iter::once(0..blocks).collect(),
        };
        if self.insert(header, path.clone()).path != path {
            fs::remove_file(path)?;
        }
        self.trim(self.limit, true);
        Ok(())
    }

    /// The entry's file if it is open, read-only.
    pub(super) fn opened(&self, entry: &Entry) -> Option<Arc<File>> {
        self.open.get(&entry.serial)
    }

    /// The entry's file, read-only, or `None` if it has been evicted or has vanished. This blocks.
    pub(super) fn file(&self, entry: &Entry) -> Result<Option<Arc<File>>> {
        let file = match self.open.get_or_insert_with(&entry.serial, || File::open(&entry.path).map(Arc::new))
        {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            file => Some(file.map_err(Error::file("opening", &entry.path))?),
        };
        if file.is_none() || entry.is_evicted() {
            self.evict(entry, Eviction::Stale);
        }
        Ok(file)
    }

    /// Writes those of the blocks from each ordinal that are not present yet. This blocks.
    pub(super) fn write<'a>(
        self: &Arc<Self>,
        entry: &Entry,
        parts: impl IntoIterator<Item = (u32, &'a [u8])>,
    ) -> Result<()> {
        // Ahead of the lock, which others may be waiting for.
        let summed = |(first, bytes): (u32, &'a [u8])| {
            let sums =
                (first..).zip(bytes.chunks(BLOCK)).map(|(at, block)| cache_file::sum(entry.pack, at, block));
            (first, bytes, sums.collect::<Vec<_>>())
        };
        let parts: Vec<_> = parts.into_iter().map(summed).collect();
        let writing = entry.writing.lock();
        let mut present = entry.present();
        let mut runs = Vec::new();
        for (first, bytes, sums) in &parts {
            runs.extend(present.stretches(*first..first + sums.len() as u32, false).map(|run| {
                let (from, to) = ((run.start - first) as usize, (run.end - first) as usize);
                Run { ordinals: run, bytes: &bytes[from * BLOCK..to * BLOCK], sums: &sums[from..to] }
            }));
        }
        let written = self.write_runs(&entry.path, present.count() == 0, &runs);
        let mut state = entry.state.lock();
        if state.evicted.is_none() && written.is_ok() && !runs.is_empty() {
            runs.into_iter().for_each(|run| present.insert(run.ordinals));
            let bytes = size_of_file(&present);
            self.bytes.fetch_add(bytes - state.bytes, Relaxed);
            (state.header.present, state.bytes, state.dirty) = (present, bytes, true);
        }
        let gone = state.evicted.is_some()
            || written.as_ref().is_err_and(|error| {
                matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::UnexpectedEof)
            });
        drop((state, writing));
        if gone {
            self.evict(entry, Eviction::Stale);
            return Ok(());
        }
        self.trim(self.limit, true);
        self.persist_soon();
        written.map_err(Error::file("writing", &entry.path))
    }

    fn write_runs(&self, path: &Path, fresh: bool, runs: &[Run]) -> io::Result<()> {
        let ordinals = || runs.iter().map(|run| &run.ordinals);
        let Some(span) = ordinals().cloned().reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)) else {
            return Ok(());
        };
        // If the file has vanished, a new one would have zeros where blocks are said to be.
        let file = if fresh {
            self.files.create(path)?
        } else {
            File::options().read(true).write(true).open(path)?
        };
        // The checksums go in one write, with those that lie between as they were.
        let mut sums = vec![Sum::default(); span.len()];
        if !fresh && runs.len() > 1 {
            file.read_exact_at(sums.as_flattened_mut(), sum_offset(span.start))?;
        }
        for run in runs {
            self.files.write(&file, run.bytes, block_offset(run.ordinals.start))?;
            sums[(run.ordinals.start - span.start) as usize..][..run.sums.len()].copy_from_slice(run.sums);
        }
        self.files.write(&file, sums.as_flattened(), sum_offset(span.start))
    }

    /// Evicts the least recently used files until `target` bytes are left: first those that nobody holds, then
    /// with `held_too` the others. This blocks.
    pub(super) fn trim(&self, target: u64, held_too: bool) {
        while self.bytes() > target {
            let entries = self.entries.lock();
            let idle = entries.values().filter(|entry| Arc::strong_count(entry) == 1);
            let ranked = idle.map(|entry| ((entry.is_held(), entry.used.load(Relaxed)), entry));
            let victim = ranked.filter(|((held, _), _)| held_too || !held).min_by_key(|(rank, _)| *rank);
            let Some(victim) = victim.map(|(_, entry)| entry.clone()) else { return };
            drop(entries);
            self.evict(&victim, Eviction::Space);
        }
    }

    /// Gives the bytes freed. This blocks.
    pub(super) fn evict_where(&self, why: Eviction, which: impl Fn(&Entry) -> bool) -> u64 {
        self.all().iter().filter(|entry| which(entry)).map(|entry| self.evict(entry, why)).sum()
    }

    /// Gives the bytes freed. This blocks, and may be repeated.
    pub(super) fn evict(&self, entry: &Entry, why: Eviction) -> u64 {
        let mut entries = self.entries.lock();
        if entries.get(&entry.pack).is_some_and(|current| current.serial == entry.serial) {
            entries.remove(&entry.pack);
        }
        let mut state = entry.state.lock();
        state.evicted = Some(why);
        let (bytes, holders) = (std::mem::take(&mut state.bytes), std::mem::take(&mut state.holders));
        self.bytes.fetch_sub(bytes, Relaxed);
        drop((state, entries));
        self.open.remove(&entry.serial);
        if let Err(error) = self.files.remove(&entry.path) {
            tracing::warn!(%error, path = %entry.path.display(), "could not remove a cache file");
        }
        holders.iter().filter_map(Weak::upgrade).for_each(|holder| holder.evicted(entry.pack, why));
        bytes - bytes.min(BLOCK_SIZE)
    }

    fn persist_soon(self: &Arc<Self>) {
        if !self.persist_due.swap(true, Relaxed) {
            let cache = Arc::downgrade(self);
            self.runtime.spawn(async move {
                tokio::time::sleep(PERSIST_AFTER).await;
                tokio::task::spawn_blocking(move || cache.upgrade().inspect(|cache| cache.persist()));
            });
        }
    }

    /// Syncs the files that have grown, and only then says so in their headers. This blocks.
    pub(super) fn persist(&self) {
        let _alone = self.persisting.lock();
        self.persist_due.store(false, Relaxed);
        let dirty = self.all().into_iter().filter(|entry| entry.state.lock().dirty);
        for entry in dirty.map(|entry| Arc::downgrade(&entry)).collect::<Vec<_>>() {
            let Some(entry) = entry.upgrade() else { continue };
            let header = {
                let mut state = entry.state.lock();
                state.dirty = false;
                state.header.clone()
            };
            let persisted = File::options().write(true).open(&entry.path).and_then(|file| {
                self.files.sync(&file)?;
                self.files.write(&file, &format::encode(MAGIC, &header), 0)
            });
            // A failed sync may have dropped pages, which would then read as zeros.
            if persisted.is_err() && header.present.count() > 0 {
                self.evict(&entry, Eviction::Stale);
            }
        }
    }
}
