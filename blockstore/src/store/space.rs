//! A full host disk: the reserve that keeps saves and deletes working, and making room.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use rustix::fs::FallocateFlags;

use super::{Store, Volume, blocking};
use crate::format::link::ToDisk;
use crate::{Error, ErrorKind};

/// Stalled writes go on when this much is free beside the reserve.
const HEADROOM: u64 = 4 << 20;
/// How much of the cache is given up at a time.
const RELIEF: u64 = 256 << 20;

pub(super) struct Reserve {
    folder: PathBuf,
    bytes: u64,
    held: Mutex<bool>,
}

impl Reserve {
    pub(super) fn new(folder: &Path, bytes: u64) -> Self {
        let reserve = Self { folder: folder.into(), bytes, held: Mutex::new(false) };
        let size = fs::metadata(reserve.path()).map_or(0, |file| file.len());
        *reserve.held.lock() = size >= bytes;
        reserve.refill();
        reserve
    }

    fn path(&self) -> PathBuf {
        self.folder.join("reserve")
    }

    /// Sets the reserve aside if there is room, and says whether there is room for writes beside it.
    fn refill(&self) -> bool {
        let mut held = self.held.lock();
        let free =
            rustix::fs::statvfs(&self.folder).map_or(u64::MAX, |stats| stats.f_bavail * stats.f_frsize);
        if *held || free < self.bytes + HEADROOM {
            return *held && free >= HEADROOM;
        }
        let allocate = |file| Ok(rustix::fs::fallocate(file, FallocateFlags::empty(), 0, self.bytes)?);
        if let Err(error) = File::create(self.path()).and_then(allocate) {
            tracing::warn!(%error, "could not set space aside for a full disk");
        }
        *held = true;
        true
    }

    /// Gives up half, once.
    fn halve(&self) -> bool {
        let mut held = self.held.lock();
        let shrink = || File::options().write(true).open(self.path())?.set_len(self.bytes / 2);
        let halved = *held && self.bytes > 0 && shrink().is_ok();
        *held &= !halved;
        halved
    }

    fn release(&self) -> bool {
        let mut held = self.held.lock();
        *held = self.bytes == 0;
        fs::remove_file(self.path()).is_ok()
    }
}

impl Volume {
    /// Lets writes that wait for space use half the reserve, for a disk that is about to be saved for the last
    /// time. The other half stays for that save.
    pub async fn use_reserve(&self) {
        let store = self.shared().store.clone();
        if blocking(move || store.0.reserve.halve()).await {
            self.shared()
                .session()
                .inspect(|session| session.send(ToDisk::Retry { writes: true }, Vec::new()));
        }
    }
}

impl Store {
    /// Gives up the reserve, so that a database or a save on a full disk can go on, and says whether there was
    /// one. Saves and collections do this themselves. It is set aside again once there is room.
    pub async fn release_reserve(&self) -> bool {
        let store = self.clone();
        blocking(move || store.0.reserve.release()).await
    }

    /// Sets the reserve aside again if there is room.
    pub(super) fn refill_reserve(&self) {
        if self.0.reserve.held.try_lock().is_some_and(|held| !*held) {
            let store = self.clone();
            tokio::task::spawn_blocking(move || store.0.reserve.refill());
        }
    }

    /// Whether stalled writes may go on. Cache files that nobody holds make way for them.
    pub(super) async fn find_room(&self) -> bool {
        let store = self.clone();
        blocking(move || {
            store.0.reserve.refill() || {
                store.0.cache.trim(store.0.cache.bytes().saturating_sub(RELIEF), false);
                store.0.reserve.refill()
            }
        })
        .await
    }

    /// Makes room in the cache if a fill failed for want of it. This blocks.
    pub(super) fn relieve_cache(&self, error: &Error) {
        if error.kind() == ErrorKind::NoSpace {
            self.0.cache.trim(self.0.cache.bytes().saturating_sub(RELIEF), true);
        }
    }

    /// Gives up the reserve and some of the cache if `error` is for want of room, and says whether it was.
    pub(super) async fn spend_reserve(&self, error: &Error) -> bool {
        if error.kind() != ErrorKind::NoSpace {
            return false;
        }
        let store = self.clone();
        blocking(move || {
            store.0.reserve.release();
            store.0.cache.trim(store.0.cache.bytes().saturating_sub(RELIEF), false);
        })
        .await;
        true
    }
}
