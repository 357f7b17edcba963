//! What a store has done since it was opened, and what it has yet to save, for an operator to watch.

use std::collections::VecDeque;
use std::sync::Weak;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::SystemTime;

use super::tree::Marks;
use super::{Status, Store};
use crate::BLOCK_SIZE;

#[derive(Debug, Clone)]
pub struct Activity {
    /// For each of get, head, put, list and delete.
    pub requests: Vec<Requests>,
    /// What disks have read of their snapshots. Each reports it every 16 MiB, and at each save.
    pub read_bytes: u64,
    /// The part of that which had to wait for the bucket.
    pub missed_bytes: u64,
    pub cached_bytes: u64,
    pub cache_limit: u64,
    pub volumes: Vec<OpenVolume>,
}

/// A request counts once, however often it was retried. That an object is absent is no failure.
#[derive(Debug, Clone, Copy)]
pub struct Requests {
    pub operation: &'static str,
    pub made: u64,
    pub failed: u64,
}

#[derive(Debug, Clone)]
pub struct OpenVolume {
    pub id: String,
    pub status: Status,
    /// When the oldest write that is not in the bucket was made.
    pub unsaved_since: Option<SystemTime>,
}

#[derive(Clone, Copy)]
pub(super) enum Operation {
    Get,
    Head,
    Put,
    List,
    Delete,
}

const OPERATIONS: [&str; 5] = ["get", "head", "put", "list", "delete"];

#[derive(Default)]
pub(super) struct RequestCounts([(AtomicU64, AtomicU64); OPERATIONS.len()]);

impl RequestCounts {
    pub(super) fn count<T>(
        &self,
        operation: Operation,
        outcome: object_store::Result<T>,
    ) -> object_store::Result<T> {
        use object_store::Error::{AlreadyExists, NotFound};
        let (made, failed) = &self.0[operation as usize];
        made.fetch_add(1, Relaxed);
        if !matches!(outcome, Ok(_) | Err(NotFound { .. } | AlreadyExists { .. })) {
            failed.fetch_add(1, Relaxed);
        }
        outcome
    }
}

/// In blocks.
#[derive(Default)]
pub(super) struct ReadCounts {
    pub(super) read: AtomicU64,
    pub(super) missed: AtomicU64,
}

/// When each unsaved layer was first changed, oldest first.
#[derive(Default)]
pub(super) struct FirstChanges(VecDeque<(u64, SystemTime)>);

impl FirstChanges {
    /// `changed` and `saved` are the newest layer of each kind.
    pub(super) fn follow(&mut self, changed: u64, saved: u64) {
        // A Disk names the layer, so the list is bounded here.
        const MOST: usize = 256;
        self.0.retain(|&(layer, _)| (saved + 1..=changed).contains(&layer));
        if changed > saved && self.0.back().is_none_or(|&(layer, _)| layer < changed) {
            self.0.truncate(MOST);
            self.0.push_back((changed, SystemTime::now()));
        }
    }
}

impl Store {
    pub fn activity(&self) -> Activity {
        let open: Vec<_> = self.0.overlays.open.lock().values().filter_map(Weak::upgrade).collect();
        let volumes = open.iter().map(|handle| {
            let shared = &handle.shared;
            let unsaved_since = shared.state.lock().first_changes.0.front().map(|&(_, at)| at);
            OpenVolume { id: shared.id.clone(), status: *shared.status.borrow(), unsaved_since }
        });
        let requests = OPERATIONS.iter().zip(&self.0.bucket.requests.0).map(|(operation, (made, failed))| {
            Requests { operation, made: made.load(Relaxed), failed: failed.load(Relaxed) }
        });
        Activity {
            requests: requests.collect(),
            read_bytes: self.0.reads.read.load(Relaxed) * BLOCK_SIZE,
            missed_bytes: self.0.reads.missed.load(Relaxed) * BLOCK_SIZE,
            cached_bytes: self.0.cache.data_bytes(),
            cache_limit: self.0.cache.limit,
            volumes: volumes.collect(),
        }
    }

    /// For the layers that an earlier store left: each counts from its last write, which is all that is known.
    pub(super) fn earlier_changes(&self, volume: &str) -> FirstChanges {
        let written = |layer| {
            let about = self.0.overlays.read(volume, layer).ok()?.metadata().ok()?;
            Some((layer, about.modified().ok().filter(|_| about.len() > 0)?))
        };
        FirstChanges(self.0.overlays.layers(volume).into_iter().filter_map(written).collect())
    }

    /// How many of these blocks the cache lacks.
    pub(super) fn uncached(&self, wanted: &Marks) -> u64 {
        let lacking = wanted.0.iter().map(|(pack, blocks)| match self.0.cache.get(*pack) {
            Some(entry) => blocks.without(&entry.present()).count(),
            None => blocks.count(),
        });
        lacking.map(u64::from).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_save_leaves_the_time_of_the_first_write_after_its_instant() {
        let mut changes = FirstChanges::default();
        let layers = |changes: &FirstChanges| changes.0.iter().map(|&(layer, _)| layer).collect::<Vec<_>>();
        changes.follow(1, 0);
        let first = changes.0[0];
        changes.follow(1, 0);
        changes.follow(2, 0);
        assert_eq!((changes.0[0], layers(&changes)), (first, vec![1, 2]));
        changes.follow(2, 1);
        assert_eq!(layers(&changes), [2]);
        // With no layer left, their numbers start again.
        changes.follow(0, 0);
        assert!(changes.0.is_empty());
        (1..10_000).for_each(|layer| changes.follow(layer, 0));
        assert!(changes.0.len() < 300 && changes.0[0].0 == 1);
    }
}
