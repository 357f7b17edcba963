//! The store's end of one link.
//!
//! The Disk may be hostile. It asks for blocks of its disk, never for packs, so it is given only the cache files
//! that its own tree names, read-only. What it can have outstanding is bounded, and it is cut off if it oversteps.

use std::fs::File;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use slipway_ipc::{AsyncReceiver, AsyncSender};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, watch};
use tokio_util::sync::CancellationToken;

use super::blocking;
use super::fill::Lease;
use super::packs::Outage;
use super::tree::Marks;
use super::volume::Shared;
use crate::format::link::{
    Grant, LINK_VERSION, MAX_MISSES, MISS_BLOCKS, Open, Opening, RECORDED_BLOCKS, SERVED_BLOCKS, ToDisk,
    ToStore,
};
use crate::{Error, Result, Root, Stall};

/// With the grants, the most layers that fit on the first message.
pub(super) const MAX_LAYERS: usize = 160;
/// Cache files that are sent before they are asked for, and how many of them may be incomplete. The first
/// message must fit in the socket, because nobody reads it yet.
const EARLY_GRANTS: usize = 64;
const EARLY_PARTIAL_GRANTS: usize = 32;
/// The window of read-ahead doubles with each miss in a row, up to 16 MiB.
const READ_AHEAD: Range<u64> = 64..4096;
/// Nothing announces that a full disk has room again, so it is looked at this often while writes wait.
const ROOM_CHECK: Duration = Duration::from_millis(500);
/// A Disk that reports a sound file as damaged is not heard for this long, since looking takes a while.
const FALSE_ALARM: Duration = Duration::from_millis(500);

struct Outgoing {
    message: ToDisk,
    files: Vec<Arc<File>>,
    /// Counts a miss as open until its answer has been taken.
    _miss: Option<OwnedSemaphorePermit>,
}

/// How far the Disk has come with switches.
#[derive(Debug, Default, Clone, Copy)]
pub(super) struct Progress {
    pub(super) switched: u64,
    pub(super) sealed: u64,
    pub(super) errno: Option<i32>,
}

pub(super) struct Session {
    outbox: mpsc::UnboundedSender<Outgoing>,
    pub(super) progress: watch::Sender<Progress>,
    pub(super) ended: CancellationToken,
    /// From the end of the last miss to the end of what was read ahead, and the window.
    ahead: Mutex<(Range<u64>, u64)>,
    reading_ahead: Arc<Semaphore>,
}

pub(super) fn grants(leases: &[Lease]) -> (Vec<Grant>, Vec<Arc<File>>) {
    leases.iter().map(|lease| (lease.entry.grant(), lease.file.clone())).unzip()
}

impl Shared {
    /// The cache files that a Disk on `root` is most likely to want, as far as is known without a request.
    pub(super) async fn early_leases(&self, root: Root) -> Vec<Lease> {
        let Some(top) = root.top else { return Vec::new() };
        let Some(node) = self.store.local_node(top).await else { return Vec::new() };
        let mut packs = node.packs.clone();
        packs.retain(|(pack, _)| *pack != top.pack);
        if packs.len() >= EARLY_GRANTS {
            // The small ones hold nodes and what was written last.
            packs.sort_unstable_by_key(|(_, blocks)| *blocks);
            packs.drain(EARLY_GRANTS / 2..packs.len() + 1 - EARLY_GRANTS / 2);
        }
        let cache = self.store.0.cache.clone();
        let packs = std::iter::once(top.pack).chain(packs.into_iter().map(|(pack, _)| pack));
        let (mut entries, partial): (Vec<_>, Vec<_>) =
            packs.filter_map(|pack| cache.get(pack)).partition(|entry| entry.is_complete());
        entries.extend(
            partial.into_iter().filter(|entry| entry.present().count() > 0).take(EARLY_PARTIAL_GRANTS),
        );
        let all_open = entries.iter().all(|entry| cache.opened(entry).is_some());
        let lease = move || {
            let lease = |entry: Arc<_>| Some(Lease { file: cache.file(&entry).ok()??, entry });
            entries.into_iter().filter_map(lease).collect()
        };
        if all_open { lease() } else { blocking(lease).await }
    }

    /// Call this after the files are queued, so that the Disk hears of an eviction after the grant.
    pub(super) fn hold(self: &Arc<Self>, leases: Vec<Lease>) {
        leases.into_iter().for_each(|lease| lease.entry.hold(self.clone()));
        // While they were leased, these files could not be evicted.
        let cache = self.store.0.cache.clone();
        if cache.bytes() > cache.limit {
            tokio::task::spawn_blocking(move || cache.trim(cache.limit, true));
        }
    }

    /// Makes a new layer's name durable, off the caller's path, and then lets the Disk's flushes finish.
    pub(super) fn name_layer(&self, session: Arc<Session>, layer: u64) {
        let store = self.store.clone();
        tokio::task::spawn_blocking(move || {
            let errno =
                store.0.overlays.sync_names().err().map(|error| error.raw_os_error().unwrap_or(libc::EIO));
            session.send(ToDisk::Named { layer, errno }, Vec::new());
        });
    }

    /// Makes the next layer, spending the reserve if it must.
    pub(super) async fn create_layer(self: &Arc<Self>) -> Result<(u64, File)> {
        let create = || {
            let shared = self.clone();
            blocking(move || shared.store.0.overlays.create(&shared.id))
        };
        match create().await {
            Err(error) if self.store.spend_reserve(&error).await => create().await,
            created => created,
        }
    }
}

impl Session {
    /// Starts a link in place of any earlier one, and gives the Disk's end with the first message in it.
    pub(super) async fn open(shared: Arc<Shared>) -> Result<OwnedFd> {
        shared.ensure_open()?;
        let (store, root) = (&shared.store, *shared.base.borrow());
        let mut layers = store.0.overlays.layers(&shared.id);
        if layers.len() >= MAX_LAYERS {
            return Err(Error::Backlog { id: shared.id.clone(), queued: layers.len() });
        }
        shared.session().inspect(|earlier| earlier.ended.cancel());
        let mut files = Vec::new();
        if !layers.is_empty() {
            let (shared, layers) = (shared.clone(), layers.clone());
            let read =
                move || layers.iter().map(|&layer| shared.store.0.overlays.read(&shared.id, layer)).collect();
            files = blocking::<Result<Vec<_>>>(read).await?;
        }
        let (created, leases) = tokio::join!(shared.create_layer(), shared.early_leases(root));
        let (layer, file) = created?;
        layers.push(layer);
        files.push(file);

        let (grants, cached) = grants(&leases);
        let opening = Opening {
            volume: shared.id.clone(),
            size: root.size,
            top: root.top,
            layers,
            grants,
            max_unsaved_bytes: store.0.config.unsaved_bytes,
            record_reads: store.0.config.startup_sets,
        };
        let body = postcard::to_stdvec(&opening).expect("the opening is plain data");
        let descriptors: Vec<_> =
            files.iter().map(File::as_fd).chain(cached.iter().map(|file| file.as_fd())).collect();
        let linked = async {
            let (ours, theirs) = slipway_ipc::pair()?;
            let (mut sender, receiver) = slipway_ipc::asynchronous(ours)?;
            sender
                .send(&Open { version: LINK_VERSION, body }, &descriptors)
                .await
                .map_err(std::io::Error::other)?;
            Ok((sender, receiver, theirs))
        };
        let (sender, receiver, theirs) = linked.await.map_err(Error::system("making a disk's link"))?;

        let (outbox, queued) = mpsc::unbounded_channel();
        let session = Arc::new(Self {
            outbox,
            progress: watch::Sender::default(),
            ended: shared.closed.child_token(),
            ahead: Mutex::default(),
            reading_ahead: Arc::new(Semaphore::new(4)),
        });
        shared.update(|state| state.session = Some(session.clone()));
        shared.hold(leases);
        shared.name_layer(session.clone(), layer);
        shared.start_hydration();
        tokio::spawn(session.run(shared.clone(), sender, receiver, queued));
        Ok(theirs)
    }

    pub(super) fn send(&self, message: ToDisk, files: Vec<Arc<File>>) {
        let _sent_unless_ended = self.outbox.send(Outgoing { message, files, _miss: None });
    }

    async fn run(
        self: Arc<Self>,
        shared: Arc<Shared>,
        mut sender: AsyncSender,
        receiver: AsyncReceiver,
        mut queued: mpsc::UnboundedReceiver<Outgoing>,
    ) {
        let send = async {
            while let Some(outgoing) = queued.recv().await {
                let descriptors: Vec<_> = outgoing.files.iter().map(|file| file.as_fd()).collect();
                if sender.send(&outgoing.message, &descriptors).await.is_err() {
                    break;
                }
            }
            // What the Disk said before it went is still to be read.
            std::future::pending().await
        };
        tokio::select! {
            () = self.ended.cancelled() => {}
            () = send => {}
            () = self.wait_for_room(&shared) => {}
            problem = self.listen(&shared, receiver) => {
                problem.inspect(|problem| tracing::warn!(disk = shared.id, problem, "cut off a disk"));
            }
        }
        self.ended.cancel();
        // It may have flushed a write and gone before it could say so.
        let newest = shared.store.0.overlays.layers(&shared.id).last().copied().unwrap_or(0);
        shared.update(|state| state.changed = state.changed.max(newest));
    }

    /// Serves the Disk until it goes, or gives what it did wrong.
    async fn listen(self: &Arc<Self>, shared: &Arc<Shared>, mut receiver: AsyncReceiver) -> Option<String> {
        // A Disk may ask again on an answer whose permit has not come back yet.
        let misses = Arc::new(Semaphore::new(2 * MAX_MISSES));
        loop {
            let message = match receiver.recv().await {
                Ok((message, _descriptors)) => message,
                Err(slipway_ipc::Error::Closed) => return None,
                Err(error) => return Some(error.to_string()),
            };
            let size = shared.base.borrow().blocks();
            let in_disk =
                |block: u64, count: u64| count > 0 && block.checked_add(count).is_some_and(|end| end <= size);
            match message {
                ToStore::Miss { miss, block, count, data } => {
                    let permit = misses.clone().try_acquire_owned().ok();
                    if permit.is_none() || count > MISS_BLOCKS || !in_disk(block, count) {
                        return Some("it asked for too much, or for blocks outside the disk".into());
                    }
                    let serve = self.clone().serve(shared.clone(), miss, block..block + count, data, permit);
                    tokio::spawn(self.ended.clone().run_until_cancelled_owned(serve));
                }
                ToStore::Damaged(pack) => {
                    // Others may be using the file, so the Disk's word alone does not evict it.
                    let top = shared.base.borrow().top;
                    if let Some(top) = top
                        && let Ok(node) = shared.store.node(top).await
                        && (top.pack == pack || node.packs.iter().any(|(named, _)| *named == pack))
                        && !shared.store.drop_if_damaged(pack).await
                    {
                        tokio::time::sleep(FALSE_ALARM).await;
                    }
                }
                ToStore::Switched { layer } => {
                    self.progress.send_modify(|progress| progress.switched = layer)
                }
                ToStore::Sealed { layer, errno } => self.progress.send_modify(|progress| {
                    (progress.sealed, progress.errno) =
                        (progress.sealed.max(layer), progress.errno.or(errno));
                }),
                ToStore::Usage(usage) => {
                    shared.update(|state| {
                        (state.usage, state.changed) = (usage, state.changed.max(usage.changed))
                    });
                }
                ToStore::Served(blocks) => {
                    shared.store.0.reads.read.fetch_add(blocks.min(2 * SERVED_BLOCKS), Relaxed);
                }
                ToStore::Reads(reads) => {
                    let total: u64 = reads.iter().map(|(_, count)| u64::from(*count)).sum();
                    if total > RECORDED_BLOCKS
                        || !reads.iter().all(|&(block, count)| in_disk(block, count.into()))
                    {
                        return Some("its record of reads is out of range".into());
                    }
                    tracing::trace!(target: "slipway_reads", disk = shared.id, ?reads);
                    shared.update(|state| (state.reads, state.reads_stored) = (reads, false));
                }
            }
            tokio::task::coop::consume_budget().await;
        }
    }

    async fn serve(
        self: Arc<Self>,
        shared: Arc<Shared>,
        miss: u32,
        blocks: Range<u64>,
        data: bool,
        permit: Option<OwnedSemaphorePermit>,
    ) {
        let _demand = shared.store.0.traffic.demand();
        shared.warmed.cancelled().await;
        let fill = || async {
            let (wanted, uncached) = wanted(&shared, blocks.clone(), data).await?;
            if data {
                self.read_ahead(&shared, blocks.clone(), uncached == 0);
            }
            let leases = fill_all(&shared, wanted).await?;
            shared.store.0.reads.missed.fetch_add(uncached, Relaxed);
            Ok(leases)
        };
        let filled = shared.store.patiently(Outage::WaitOut, fill).await;
        let leases = filled.inspect_err(|error| {
            tracing::error!(disk = shared.id, block = blocks.start, error = error.report(), "a read failed");
        });
        let (grants, files) = leases.as_deref().map(grants).ok().unzip();
        let message = ToDisk::Filled { miss, grants };
        let _sent_unless_ended =
            self.outbox.send(Outgoing { message, files: files.unwrap_or_default(), _miss: permit });
        shared.hold(leases.unwrap_or_default());
    }

    fn read_ahead(&self, shared: &Arc<Shared>, missed: Range<u64>, cached: bool) {
        // A Disk also misses what is cached but was not granted yet. That carries a window on, and opens none.
        let (ahead, window) = &mut *self.ahead.lock();
        // A miss brings whole frames, so the next one in a row starts a little further on.
        if cached && *window == 0 || !(ahead.start.max(1)..=ahead.end + 16).contains(&missed.start) {
            (*ahead, *window) = (missed.end..missed.end, 0);
            return;
        }
        let most = (shared.store.0.cache.limit / crate::BLOCK_SIZE / 8).min(READ_AHEAD.end);
        *window = (*window * 2).max(READ_AHEAD.start).min(most);
        let blocks = ahead.end.max(missed.end)..missed.end + *window;
        ahead.start = missed.end;
        if !blocks.is_empty()
            && let Ok(permit) = self.reading_ahead.clone().try_acquire_owned()
        {
            ahead.end = blocks.end;
            let shared = shared.clone();
            let fill = async move {
                let _permit = permit;
                fill_all(&shared, wanted(&shared, blocks, true).await?.0).await.map(drop)
            };
            tokio::spawn(self.ended.clone().run_until_cancelled_owned(fill));
        }
    }

    /// While the Disk is out of space, tells it when to try again.
    async fn wait_for_room(&self, shared: &Shared) {
        let mut status = shared.status.subscribe();
        while status.wait_for(|status| status.stalled == Some(Stall::NoSpace)).await.is_ok() {
            // A save needs the journal written, and may use the reserve for it. The guest's writes may not.
            if shared.saving.try_lock().is_err() {
                shared.store.release_reserve().await;
            }
            self.send(ToDisk::Retry { writes: shared.store.find_room().await }, Vec::new());
            tokio::time::sleep(ROOM_CHECK).await;
        }
    }
}

/// The nodes that lead to these blocks of the base, and with `data` the blocks too. Also gives how many of the blocks
/// are not cached.
async fn wanted(shared: &Shared, blocks: Range<u64>, data: bool) -> Result<(Marks, u64)> {
    let top = shared.base.borrow().top;
    let resolved = shared.store.resolve(top, blocks).await?;
    let mut wanted = Marks::default();
    resolved.runs.iter().filter(|_| data).for_each(|(_, run)| wanted.insert(*run));
    let uncached = shared.store.uncached(&wanted);
    resolved.nodes.iter().for_each(|at| wanted.insert(at.blocks()));
    Ok((wanted, uncached))
}

async fn fill_all(shared: &Shared, wanted: Marks) -> Result<Vec<Lease>> {
    let fill = |(pack, blocks)| async move { shared.store.fill(pack, &blocks).await };
    stream::iter(wanted.0).map(fill).buffer_unordered(16).try_collect().await
}
