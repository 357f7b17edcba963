//! Looking after the store: collection, by itself and on request, checks and figures.
//!
//! Whoever drops a root says so, and a collection follows within `collect_after`. A daemon that drops nothing
//! has no timer.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use slipway_blockstore::{Collected, Root, Stats};
use tokio::sync::{Mutex, Notify, watch};
use tokio::time::Instant;

use crate::fleet::News;
use crate::{Caller, Control, Error, Holder, Result, describe};

/// Collection rests this many times as long as it last took, however large the store.
const REST: u32 = 10;
const MIN_REST: Duration = Duration::from_secs(1);

/// What there may be to collect.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Garbage {
    /// Old snapshots, or a failed save's packs. A pack is rewritten only if much of it is dead.
    Aged,
    /// Something that its owner erased. No block of it may stay.
    Erased,
}

#[derive(Default)]
pub(crate) struct Upkeep {
    due: watch::Sender<Option<Garbage>>,
    hurry: Notify,
    collecting: Mutex<()>,
}

impl Upkeep {
    /// Call it after the transaction that dropped a root.
    pub(crate) fn expect(&self, garbage: Garbage) {
        self.due.send_modify(|due| *due = Some(garbage).max(*due));
    }

    /// The host's disk is full, so what is due should not wait.
    pub(crate) fn hurry(&self) {
        self.hurry.notify_waiters();
    }
}

pub struct Checkup {
    pub packs: u64,
    pub bytes: u64,
    /// A line for each object that is missing or damaged.
    pub problems: Vec<String>,
    /// What cannot be read in full.
    pub damaged: Vec<Holder>,
    pub dropped_cache_files: u64,
}

fn distinct(holders: &[Holder]) -> Vec<Root> {
    holders.iter().map(|holder| holder.root).collect::<HashSet<_>>().into_iter().collect()
}

impl Control {
    pub(crate) async fn keep_collecting(self: Arc<Self>) {
        // An earlier daemon may have ended with a collection due.
        self.upkeep.expect(Garbage::Erased);
        let mut due = self.upkeep.due.subscribe();
        while due.wait_for(Option::is_some).await.is_ok() {
            let _waited =
                tokio::time::timeout(self.config.settings.collect_after, self.upkeep.hurry.notified()).await;
            let Some(garbage) = self.upkeep.due.send_replace(None) else { continue };
            if self.leave_to_steward(News::Garbage { erased: garbage == Garbage::Erased }) {
                continue;
            }
            // Waiting for a check to end is no work to rest from.
            drop(self.upkeep.collecting.lock().await);
            let began = Instant::now();
            if let Err(error) = self.collect(garbage).await {
                self.metrics.failed_collections.inc();
                tracing::error!("collecting: {}", describe(&error));
            }
            tokio::time::sleep(MIN_REST.max(began.elapsed() * REST)).await;
        }
    }

    async fn collect(&self, garbage: Garbage) -> Result<Collected> {
        let _turn = self.upkeep.collecting.lock().await;
        self.headroom.make_room();
        let mut refusal = None;
        let roots = async {
            let roots = distinct(&self.holders().await?);
            refusal = self.clear_for_collection().await.err();
            if refusal.is_some() { Err("refused".into()) } else { Ok(roots) }
        };
        let outcome = self.store.collect(garbage == Garbage::Erased, roots).await;
        let outcome = outcome.map_err(|error| refusal.unwrap_or(Error::from(error)));
        if garbage == Garbage::Erased {
            self.tell_all(News::Erased);
        }
        match &outcome {
            Ok(collected) if *collected == Collected::default() => return outcome,
            Ok(collected) => tracing::info!(?collected),
            Err(_) => {}
        }
        self.tell_all(News::Collected(Some(self.host.clone())));
        if !outcome.as_ref().is_ok_and(|collected| collected.skipped_packs == 0) {
            self.upkeep.expect(garbage);
        }
        outcome
    }

    /// Erases every block that nothing uses.
    pub async fn collect_now(&self, caller: &Caller) -> Result<Collected> {
        caller.require_operator()?;
        self.collect(Garbage::Erased).await
    }

    /// The logical size counts each disk in full, and no history.
    pub async fn store_stats(&self, caller: &Caller) -> Result<Stats> {
        caller.require_operator()?;
        let present = self
            .holders()
            .await?
            .into_iter()
            .filter(|holder| !["snapshot", "overlay"].contains(&holder.kind.as_str()));
        Ok(self.store.stats(&present.map(|holder| holder.root).collect::<Vec<_>>()).await?)
    }

    pub async fn check_store(&self, caller: &Caller) -> Result<Checkup> {
        caller.require_operator()?;
        // Otherwise a root that is dropped meanwhile would be collected, and pass for damaged.
        let _turn = self.upkeep.collecting.lock().await;
        let mut damaged = self.holders().await?;
        let checked = self.store.check(&distinct(&damaged)).await?;
        let roots: HashSet<Root> = checked.damaged_roots.into_iter().collect();
        damaged.retain(|holder| roots.contains(&holder.root));
        let slipway_blockstore::Checked { packs, bytes, problems, dropped_cache_files, .. } = checked;
        Ok(Checkup { packs, bytes, problems, damaged, dropped_cache_files })
    }

    /// Empties this host's cache, and gives the bytes freed.
    pub async fn evict_cache(&self, caller: &Caller) -> Result<u64> {
        caller.require_operator()?;
        Ok(self.store.evict().await?)
    }
}
