//! A disk that can change: a base root, the overlays over it, and perhaps a link to the Disk that writes them.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore, watch};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::cache::{Eviction, Holder};
use super::records::is_plain;
use super::session::Session;
use super::{Hydration, Store, joined};
use crate::format::link::{ToDisk, Usage};
use crate::{Domain, Error, PackId, Result, Root, Stall};

/// What a volume's Disk last said. A hostile one can lie, at the cost of its own data only.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct Status {
    /// There may be something to save.
    pub changed: bool,
    /// The size of the overlays, to within 4 MiB.
    pub unsaved_bytes: u64,
    /// Half of the bound on unsaved writes is used: save now.
    pub wants_save: bool,
    pub stalled: Option<Stall>,
    pub linked: bool,
}

/// An open disk, on the store's side. Dropping the last clone closes the link and keeps the overlays.
#[derive(Clone)]
pub struct Volume(Arc<Handle>);

pub(super) struct Handle {
    pub(super) shared: Arc<Shared>,
    _close: DropGuard,
}

/// What a volume's handles and tasks share.
pub(super) struct Shared {
    pub(super) store: Store,
    pub(super) id: String,
    pub(super) domain: Domain,
    pub(super) base: watch::Sender<Root>,
    pub(super) status: watch::Sender<Status>,
    pub(super) hydration: watch::Sender<Hydration>,
    /// Held from the instant of a save until it is committed or dropped.
    pub(super) saving: Arc<tokio::sync::Mutex<()>>,
    /// Held while layers are added or removed, and the Disk is told.
    pub(super) changing: tokio::sync::Mutex<()>,
    pub(super) state: Mutex<State>,
    /// One is out for each save whose overlays are removed, but are still open in the Disk and so take space.
    pub(super) lingering: Arc<Semaphore>,
    /// A cache file that this volume used is gone.
    pub(super) lost: Notify,
    /// Cancelled once misses need not wait for the start-up set.
    pub(super) warmed: CancellationToken,
    /// Cancelled once hydration need not leave the link to a start.
    pub(super) urgent: CancellationToken,
    /// Cancelled when the guest has started.
    pub(super) started: CancellationToken,
    pub(super) closed: CancellationToken,
}

#[derive(Default)]
pub(super) struct State {
    pub(super) session: Option<Arc<Session>>,
    pub(super) usage: Usage,
    /// The newest layer that may hold a change, and the newest that is saved.
    pub(super) changed: u64,
    pub(super) saved: u64,
    pub(super) first_changes: super::activity::FirstChanges,
    /// What the last start read, and whether the base's start-up set is made from that.
    pub(super) reads: Vec<(u64, u32)>,
    pub(super) reads_stored: bool,
    /// The base has changed since that set was made.
    pub(super) startup_outdated: bool,
    /// A root whose recorded start came before `reads`, until that has been loaded into `earlier_reads`.
    pub(super) began_with: Option<Root>,
    pub(super) earlier_reads: Vec<(u64, u32)>,
    pub(super) hydrating: bool,
    pub(super) lost_for_space: bool,
}

impl Holder for Shared {
    fn evicted(&self, pack: PackId, why: Eviction) {
        self.state.lock().lost_for_space |= why == Eviction::Space;
        self.session().inspect(|session| session.send(ToDisk::Evict(pack), Vec::new()));
        self.lost.notify_one();
    }
}

impl Shared {
    pub(super) fn session(&self) -> Option<Arc<Session>> {
        self.state.lock().session.clone().filter(|session| !session.ended.is_cancelled())
    }

    /// Changes the state, and tells those who watch the status.
    pub(super) fn update(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        let State { first_changes, changed, saved, .. } = &mut *state;
        first_changes.follow(*changed, *saved);
        let linked = state.session.as_ref().is_some_and(|session| !session.ended.is_cancelled());
        let changed = state.changed > state.saved;
        let new = Status {
            changed,
            unsaved_bytes: if changed { state.usage.unsaved_bytes } else { 0 },
            wants_save: changed && state.usage.wants_save,
            stalled: state.usage.stall.filter(|_| linked),
            linked,
        };
        self.status.send_if_modified(|status| std::mem::replace(status, new) != new);
    }

    pub(super) fn ensure_open(&self) -> Result<()> {
        if self.closed.is_cancelled() { Err(Error::Discarded(self.id.clone())) } else { Ok(()) }
    }

    /// Runs `work` with `changing` held, to its end even if the caller goes away.
    pub(super) async fn change<T, F>(
        self: &Arc<Self>,
        work: impl FnOnce(Arc<Self>) -> F + Send + 'static,
    ) -> T
    where
        T: Send + 'static,
        F: Future<Output = T> + Send,
    {
        let shared = self.clone();
        joined(tokio::spawn(async move {
            let _changing = shared.changing.lock().await;
            work(shared.clone()).await
        }))
        .await
    }

    /// Runs `work` until the volume is closed.
    pub(super) fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.closed.clone().run_until_cancelled_owned(work));
    }
}

impl Store {
    /// Opens a volume, with a link for its Disk: a new one, or one that has outlived an earlier store.
    /// See [`Store::volume`].
    pub async fn attach(&self, id: &str, domain: Domain, base: Root) -> Result<(Volume, OwnedFd)> {
        let volume = self.volume(id, domain, base).await?;
        let link = volume.link().await?;
        Ok((volume, link))
    }

    /// Opens a volume. The overlays that were left under `id` are laid over `base`, so `base` must be the last
    /// root that was committed for it. When a disk moves on by other means, discard its id or use a new one.
    pub async fn volume(&self, id: &str, domain: Domain, base: Root) -> Result<Volume> {
        if !is_plain(id) {
            return Err(Error::Invalid(format!(
                "{id:?} is not a disk's id: use up to 128 letters, digits and _.-"
            )));
        }
        let mut open = self.0.overlays.open.lock();
        open.retain(|_, handle| handle.strong_count() > 0);
        if open.contains_key(id) {
            return Err(Error::InUse(id.into()));
        }
        let shared = Arc::new(Shared {
            store: self.clone(),
            id: id.into(),
            domain,
            base: watch::Sender::new(base),
            status: watch::Sender::default(),
            hydration: watch::Sender::default(),
            saving: Arc::default(),
            changing: Default::default(),
            state: Mutex::new(State { first_changes: self.earlier_changes(id), ..State::default() }),
            lingering: Semaphore::new(super::save::LINGERING_SAVES).into(),
            lost: Notify::new(),
            warmed: CancellationToken::new(),
            started: CancellationToken::new(),
            urgent: CancellationToken::new(),
            closed: CancellationToken::new(),
        });
        shared.update(|state| state.changed = self.0.overlays.layers(id).last().copied().unwrap_or(0));
        let handle = Arc::new(Handle { _close: shared.closed.clone().drop_guard(), shared });
        open.insert(id.into(), Arc::downgrade(&handle));
        Ok(Volume(handle))
    }

    /// The ids that have overlays on this host.
    pub fn volumes(&self) -> Vec<String> {
        self.0.overlays.volumes()
    }

    /// Erases a volume's overlays, with any writes that were not saved, and ends it if it is open.
    pub async fn discard(&self, id: &str) -> Result<()> {
        let open = self.0.overlays.open.lock().get(id).and_then(std::sync::Weak::upgrade);
        let volume = match open {
            Some(handle) => Volume(handle),
            None => self.volume(id, Domain::PUBLIC, Root::empty(0)?).await?,
        };
        let shared = volume.shared().clone();
        let discard = |shared: Arc<Shared>| async move {
            shared.closed.cancel();
            let remove = move || {
                let overlays = &shared.store.0.overlays;
                let is_current = |handle: &std::sync::Weak<Handle>| handle.as_ptr() == Arc::as_ptr(&volume.0);
                if overlays.open.lock().get(&shared.id).is_some_and(is_current) {
                    overlays.remove(&shared.id, u64::MAX)?;
                    overlays.open.lock().remove(&shared.id);
                }
                shared.update(|state| state.changed = 0);
                shared.store.refill_reserve();
                Ok(())
            };
            super::blocking(remove).await
        };
        shared.change(discard).await
    }

    /// The bases of the volumes that are open.
    pub(super) fn open_bases(&self) -> Vec<Root> {
        let open: Vec<_> =
            self.0.overlays.open.lock().values().filter_map(std::sync::Weak::upgrade).collect();
        open.iter().map(|handle| *handle.shared.base.borrow()).collect()
    }
}

impl Volume {
    pub(super) fn shared(&self) -> &Arc<Shared> {
        &self.0.shared
    }

    pub fn id(&self) -> &str {
        &self.shared().id
    }

    /// The last root that was committed.
    pub fn base(&self) -> Root {
        *self.shared().base.borrow()
    }

    /// A link for [`Disk::relink`](crate::Disk::relink). Any earlier link is closed. A new Disk starts from
    /// what the last one had flushed.
    pub async fn link(&self) -> Result<OwnedFd> {
        self.shared().change(Session::open).await
    }

    pub fn status(&self) -> watch::Receiver<Status> {
        self.shared().status.subscribe()
    }

    /// Returns once there may be something to save.
    pub async fn changed(&self) {
        let _changed = self.status().wait_for(|status| status.changed).await.is_ok();
    }

    /// How much of the base is cached. Hydration begins with the first link.
    pub fn hydration(&self) -> watch::Receiver<Hydration> {
        self.shared().hydration.subscribe()
    }

    /// Says that the guest has started: what it has read so far is its start-up set, and hydration may begin.
    pub fn started(&self) {
        let shared = self.shared();
        if shared.store.0.config.startup_sets && !shared.started.is_cancelled() {
            shared.session().inspect(|session| session.send(ToDisk::Report, Vec::new()));
        }
        shared.started.cancel();
        self.hurry();
    }

    /// Says that the guest was restored with the base's recorded start in its memory. It will not read that again,
    /// but its next cold start will.
    pub fn continues_start(&self) {
        self.shared().state.lock().began_with = Some(self.base());
    }

    /// Has hydration begin now, even if the guest is still starting.
    pub fn hurry(&self) {
        self.shared().urgent.cancel();
    }
}

impl std::fmt::Debug for Volume {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Volume").field("id", &self.id()).finish_non_exhaustive()
    }
}
