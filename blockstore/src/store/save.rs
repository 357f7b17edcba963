//! A save, in three steps: take the instant, store it, and once the caller has recorded the root, drop the
//! overlays. Until that last step every write is still in an overlay, so a failure at any point loses nothing.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use tokio::sync::{OwnedMutexGuard, mpsc};

use super::compact::MAX_SCRAPS;
use super::session::{MAX_LAYERS, Progress, Session, grants};
use super::volume::Shared;
use super::writer::BATCH_BYTES;
use super::{Figures, Stored, Ticket, Volume, Workers, Writer, blocking};
use crate::extent_map::{ExtentMap, Span};
use crate::format::journal::{self, slot_offset};
use crate::format::link::ToDisk;
use crate::{BLOCK, Error, ErrorKind, Result, Root};

/// With this many saves queued, another instant is taken only once they can be stored.
const QUEUED_SAVES: usize = 16;
/// A Disk closes a save's overlays before it takes the next instant. One that is this far behind gets no more.
pub(super) const LINGERING_SAVES: usize = 4;
/// How long a dying process may take to let go of its overlay.
const EXIT_WAIT: Duration = Duration::from_secs(2);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct SaveOptions {
    /// Use few cores, at a low priority.
    pub background: bool,
    /// Fold scraps of packs together, if there are many.
    pub compact: bool,
    /// Bring the start-up set up to date, for a root that a disk is likely to start from.
    pub startup: bool,
}

impl SaveOptions {
    /// For the save of each minute.
    pub const ROUTINE: Self = Self { background: true, compact: true, startup: false };
    /// For a save that someone waits for, while the disk runs on.
    pub const NOW: Self = Self { background: false, compact: false, startup: false };
    /// For a stop or a named snapshot.
    pub const LAST: Self = Self { background: false, compact: false, startup: true };
}

/// An instant of a volume, not stored yet. Its Disk must live until [`Frozen::store`] returns.
pub struct Frozen {
    volume: Volume,
    /// The newest layer of the instant.
    through: u64,
    /// The link that has yet to seal it.
    session: Option<Arc<Session>>,
    turn: OwnedMutexGuard<()>,
}

/// An instant that is in the bucket. Record its root, then call [`Saved::committed`].
pub struct Saved {
    frozen: Frozen,
    stored: Stored,
    changed: bool,
    stored_reads: bool,
}

impl Session {
    /// The Disk's progress once it passes `enough`, or `None` if the link ends first.
    async fn reached(&self, enough: impl Fn(&Progress) -> bool) -> Option<Progress> {
        let mut progress = self.progress.subscribe();
        self.ended.run_until_cancelled(async { progress.wait_for(&enough).await.is_ok() }).await;
        Some(*self.progress.borrow()).filter(enough)
    }
}

impl Volume {
    /// Takes the instant of a save: every write that has completed is in it, and none that begins later. If the
    /// Disk is dead, it is what the Disk had flushed. This waits for any earlier save to end.
    pub async fn freeze(&self) -> Result<Frozen> {
        self.turn().await.freeze().await
    }

    /// Waits for any earlier save to end, so that the instant can then be taken at once.
    pub async fn turn(&self) -> Turn {
        Turn { turn: self.shared().saving.clone().lock_owned().await, volume: self.clone() }
    }

    /// Takes an instant and stores it.
    pub async fn save(&self, options: SaveOptions) -> Result<Saved> {
        self.freeze().await?.store(options).await
    }
}

/// The right to make a volume's next save.
pub struct Turn {
    volume: Volume,
    turn: OwnedMutexGuard<()>,
}

impl Turn {
    /// As [`Volume::freeze`].
    pub async fn freeze(self) -> Result<Frozen> {
        let Self { volume, turn } = self;
        let shared = volume.shared();
        if shared.session().is_some() {
            let caught_up = tokio::time::timeout(EXIT_WAIT, shared.lingering.acquire()).await.is_ok();
            if !caught_up {
                return Err(Error::Hoarding(shared.id.clone()));
            }
            // Whatever keeps saves failing must not use up the layers, or none could be made once it has passed.
            // What this uploads is found again by the save.
            let layers = shared.store.0.overlays.layers(&shared.id);
            if layers.len() > QUEUED_SAVES {
                volume.store_layers(layers[layers.len() - 2], SaveOptions::NOW).await?;
            }
        }
        loop {
            let (through, session) = shared.change(begin).await?;
            let switched = |progress: &Progress| progress.switched > through;
            if match &session {
                Some(session) => session.reached(switched).await.is_some(),
                None => true,
            } {
                return Ok(Frozen { volume: volume.clone(), through, session, turn });
            }
        }
    }
}

/// Asks the Disk to switch layers, or makes sure that there is no Disk. Gives the newest layer to save.
async fn begin(shared: Arc<Shared>) -> Result<(u64, Option<Arc<Session>>)> {
    shared.ensure_open()?;
    let layers = shared.store.0.overlays.layers(&shared.id);
    if let Some(session) = shared.session() {
        // Some are left for links, since a restart must always be able to reach the Disk.
        if layers.len() >= MAX_LAYERS - 32 {
            return Err(Error::Backlog { id: shared.id.clone(), queued: layers.len() });
        }
        let (layer, file) = shared.create_layer().await?;
        session.send(ToDisk::Switch { layer }, vec![Arc::new(file)]);
        shared.name_layer(session.clone(), layer);
        return Ok((layer - 1, Some(session)));
    }
    blocking(move || {
        let began = Instant::now();
        for &layer in &layers {
            while !shared.store.0.overlays.settle(&shared.id, layer)? {
                if began.elapsed() > EXIT_WAIT {
                    return Err(Error::InUse(shared.id.clone()));
                }
                std::thread::sleep(Duration::from_millis(2));
            }
        }
        Ok((layers.last().copied().unwrap_or(0), None))
    })
    .await
}

/// What some layers hold together. A place is a number in `files`, above a slot of 32 bits.
struct Merged {
    files: Vec<File>,
    map: ExtentMap,
}

/// Changes in disk order, and the bytes of those that are not zeros.
type Batch = (Vec<Span>, Bytes);

impl Merged {
    /// The Disk wrote these files, so nothing in them is believed unchecked.
    fn read(shared: &Shared, through: u64, blocks: u64) -> Result<Self> {
        let overlays = &shared.store.0.overlays;
        let mut merged = Self { files: Vec::new(), map: ExtentMap::default() };
        for layer in overlays.layers(&shared.id).into_iter().take_while(|&layer| layer <= through) {
            let file = overlays.read(&shared.id, layer)?;
            let bytes = journal::read(&file).map_err(Error::system("reading an overlay"))?;
            let found = journal::replay(&bytes).and_then(|found| {
                let inside = found.map.within(blocks..u64::MAX).next().is_none();
                crate::format::ensure(inside, "it names blocks past the end of the disk").map(|()| found)
            });
            let found = found
                .map_err(|problem| Error::malformed(format!("overlay {}.{layer}", shared.id), problem))?;
            let number = merged.files.len() as u64;
            let renumber = |span: Span| Span { place: span.place.map(|slot| number << 32 | slot), ..span };
            found.map.iter().for_each(|span| merged.map.insert(renumber(span)));
            merged.files.push(file);
        }
        Ok(merged)
    }

    fn send_batches(&self, batches: &mpsc::Sender<Batch>) -> Result<()> {
        let (mut spans, mut bytes) = (Vec::new(), Vec::new());
        for span in self.map.iter() {
            let mut block = span.block;
            while block < span.end() {
                let room = if span.place.is_some() {
                    (BATCH_BYTES - bytes.len()) / BLOCK
                } else {
                    u32::MAX as usize
                };
                let part = span.clip(block..block + room as u64);
                if let Some(place) = part.place {
                    let start = bytes.len();
                    bytes.reserve_exact(BATCH_BYTES - start);
                    bytes.resize(start + part.count as usize * BLOCK, 0);
                    let file = &self.files[(place >> 32) as usize];
                    let read =
                        file.read_exact_at(&mut bytes[start..], slot_offset(place & u64::from(u32::MAX)));
                    read.map_err(Error::system("reading an overlay's blocks"))?;
                }
                spans.push(part);
                block = part.end();
                if bytes.len() == BATCH_BYTES
                    && batches
                        .blocking_send((std::mem::take(&mut spans), std::mem::take(&mut bytes).into()))
                        .is_err()
                {
                    return Ok(());
                }
            }
        }
        let _sent_unless_failed = batches.blocking_send((spans, bytes.into()));
        Ok(())
    }
}

impl Frozen {
    /// Puts the instant in the bucket, with any earlier ones that are still queued.
    pub async fn store(self, options: SaveOptions) -> Result<Saved> {
        let shared = self.volume.shared().clone();
        if let Some(session) = &self.session {
            let sealed = session.reached(|progress| progress.sealed > self.through).await;
            if let Some(errno) = sealed.ok_or_else(|| Error::Interrupted(shared.id.clone()))?.errno {
                return Err(Error::system("syncing a disk's overlay")(std::io::Error::from_raw_os_error(
                    errno,
                )));
            }
        }
        let base = self.volume.base();
        let (stored, stored_reads) = self.volume.store_layers(self.through, options).await?;
        Ok(Saved { frozen: self, changed: stored.root != base, stored, stored_reads })
    }
}

impl Volume {
    async fn store_layers(&self, through: u64, options: SaveOptions) -> Result<(Stored, bool)> {
        let (shared, blocks) = (self.shared(), self.base().blocks());
        let reading = shared.clone();
        let merged = Arc::new(blocking(move || Merged::read(&reading, through, blocks)).await?);
        shared.ensure_open()?;
        match self.upload(merged.clone(), options, true).await {
            Err(error) if shared.store.spend_reserve(&error).await => {
                self.upload(merged, options, false).await
            }
            // Damage in old data must not keep new data from being saved.
            Err(error) if options.compact && error.kind() == ErrorKind::Damaged => {
                self.upload(merged, SaveOptions { compact: false, ..options }, true).await
            }
            uploaded => uploaded,
        }
    }

    /// Gives the new root, and whether it has a new start-up set. With no `room`, it writes only what it must.
    async fn upload(&self, merged: Arc<Merged>, options: SaveOptions, room: bool) -> Result<(Stored, bool)> {
        let (shared, base) = (self.shared(), self.base());
        let workers = if options.background { Workers::Background } else { Workers::All };
        let mut writer = Writer::new(&shared.store, shared.domain, base, workers, room);
        // Earlier saves may have moved what a start reads, even if nothing has been written since the last.
        let refresh = options.startup && room && shared.state.lock().startup_outdated;
        if merged.map.is_empty() && !refresh {
            return Ok((writer.into_stored(base), false));
        }
        let (sender, mut batches) = mpsc::channel(2);
        let reading = blocking(move || merged.send_batches(&sender));
        while let Some((spans, mut bytes)) = batches.recv().await {
            for span in spans {
                match span.place {
                    Some(_) => {
                        writer.write_blocks(span.block, bytes.split_to(span.count as usize * BLOCK)).await?
                    }
                    None => writer.zero_blocks(span.block..span.end()),
                }
            }
        }
        reading.await?;
        if options.compact && room {
            writer.compact(MAX_SCRAPS).await?;
        }
        let mut root = writer.store_tree().await?;
        let began_with = shared.state.lock().began_with.take_if(|_| (root != base || refresh) && room);
        if let Some(earlier) = began_with {
            let earlier = shared.store.startup_reads(earlier).await;
            shared.state.lock().earlier_reads = earlier;
        }
        let reads = {
            let state = shared.state.lock();
            let due = (root != base || refresh) && room && (options.startup || !state.reads_stored);
            if due { [&state.earlier_reads[..], &state.reads].concat() } else { Vec::new() }
        };
        if !reads.is_empty() {
            match writer.store_startup(root, &reads).await {
                Ok(startup) => root.startup = startup,
                Err(error) => {
                    tracing::warn!(disk = shared.id, error = error.report(), "kept the old start-up set")
                }
            }
        }
        Ok((writer.into_stored(root), !reads.is_empty()))
    }
}

impl Shared {
    /// Removes the layers that are saved, and counts them as lingering until the Disk has let go. This blocks.
    fn remove_layers(&self, through: u64) -> Result<()> {
        let overlays = &self.store.0.overlays;
        let saved = overlays.layers(&self.id).into_iter().take_while(|&layer| layer <= through);
        let files: Vec<_> = saved.filter_map(|layer| overlays.read(&self.id, layer).ok()).collect();
        overlays.remove(&self.id, through)?;
        if files.iter().any(|file| file.try_lock_shared().is_err()) {
            let permit = self.lingering.clone().try_acquire_owned();
            let wait = move || {
                files.iter().for_each(|file| drop(file.lock_shared()));
                drop((permit, files));
            };
            // Not one of the runtime's threads, which it waits for at its end.
            let _counted_unless_out_of_threads =
                std::thread::Builder::new().name("lingering".into()).spawn(wait);
        }
        Ok(())
    }
}

impl Saved {
    pub fn root(&self) -> Root {
        self.stored.root
    }

    /// If not, the root is the volume's base and nothing was uploaded.
    pub fn changed(&self) -> bool {
        self.changed
    }

    pub fn figures(&self) -> Figures {
        self.stored.figures
    }

    pub fn ticket(&self) -> &Ticket {
        &self.stored.ticket
    }

    /// Says that the root is durably recorded as the volume's base, and drops the overlays that it includes.
    pub async fn committed(self) -> Result<()> {
        let Self { frozen: Frozen { volume, through, turn, .. }, stored, stored_reads, .. } = self;
        let (shared, Stored { root, ticket, .. }) = (volume.shared().clone(), stored);
        let commit = move |shared: Arc<Shared>| async move {
            let _open_until_done = (volume, turn);
            if shared.closed.is_cancelled() {
                return Ok(());
            }
            let moved = shared.base.send_if_modified(|base| std::mem::replace(base, root) != root);
            if let Some(session) = shared.session() {
                let leases = shared.early_leases(root).await;
                let (grants, files) = grants(&leases);
                session.send(ToDisk::Rebase { top: root.top, through, grants }, files);
                shared.hold(leases);
            }
            let removing = shared.clone();
            let removed = blocking(move || removing.remove_layers(through)).await;
            let none_left = shared.store.0.overlays.layers(&shared.id).is_empty();
            shared.update(|state| {
                // Once no layer is left, their numbers start again.
                (state.saved, state.changed) = if none_left { (0, 0) } else { (through, state.changed) };
                state.reads_stored |= stored_reads;
                state.startup_outdated =
                    state.reads_stored && !stored_reads && (moved || state.startup_outdated);
            });
            shared.store.refill_reserve();
            removed
        };
        tokio::join!(shared.change(commit), ticket.release()).0
    }
}

impl std::fmt::Debug for Frozen {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Frozen").field("volume", &self.volume.id()).finish_non_exhaustive()
    }
}

impl std::fmt::Debug for Saved {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Saved").field("frozen", &self.frozen).field("stored", &self.stored).finish()
    }
}
