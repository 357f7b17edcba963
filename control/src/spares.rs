//! Restored machines that wait for a start, for the templates in recent use. They hold no sandbox's data.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::Control;
use crate::guest::{Guest, START_LIMIT};
use crate::machines::Launched;
use crate::templates::Key;

const TEMPLATES: usize = 4;
/// A refill waits this long after a start, to stay out of the way of the sandbox's first command.
const LULL: Duration = Duration::from_millis(750);

#[derive(Default)]
pub(crate) struct Spares {
    /// The most recently wanted first.
    pools: Mutex<VecDeque<(Key, Vec<Launched>)>>,
    short: Notify,
}

impl Spares {
    pub(crate) fn wanted(&self, key: &Key) {
        let mut pools = self.pools.lock();
        let known = pools.iter().position(|(known, _)| known == key).and_then(|at| pools.remove(at));
        pools.push_front(known.unwrap_or_else(|| (key.clone(), Vec::new())));
        pools.truncate(TEMPLATES);
        self.short.notify_one();
    }

    pub(crate) fn take(&self, key: &Key) -> Option<Launched> {
        let mut pools = self.pools.lock();
        let (_, pool) = pools.iter_mut().find(|(known, _)| known == key)?;
        std::iter::from_fn(|| pool.pop()).find(|spare| spare.machine.exited().now_or_never().is_none())
    }

    pub(crate) fn count(&self) -> usize {
        self.pools.lock().iter().map(|(_, pool)| pool.len()).sum()
    }

    /// Ends them all. More are made after the next start.
    pub(crate) async fn clear(&self) {
        let pools = std::mem::take(&mut *self.pools.lock());
        futures::future::join_all(pools.into_iter().flat_map(|(_, pool)| pool).map(Launched::end)).await;
    }

    fn most_needed(&self, target: usize) -> Option<Key> {
        let pools = self.pools.lock();
        pools
            .iter()
            .filter(|(_, pool)| pool.len() < target)
            .min_by_key(|(_, pool)| pool.len())
            .map(|(key, _)| key.clone())
    }
}

impl Control {
    pub(crate) async fn keep_spares(self: Arc<Self>) {
        loop {
            self.spares.short.notified().await;
            while self.spares.most_needed(self.config.settings.spares).is_some() {
                self.starts.lull(LULL).await;
                let Some(key) =
                    self.spares.most_needed(self.config.settings.spares).filter(|_| self.has_room().is_ok())
                else {
                    break;
                };
                let spare = self.make_spare(&key).await;
                let mut pools = self.spares.pools.lock();
                match spare {
                    Some(spare) => {
                        if let Some((_, pool)) = pools.iter_mut().find(|(known, _)| *known == key) {
                            pool.push(spare);
                        }
                    }
                    None => pools.retain(|(known, _)| *known != key),
                }
            }
        }
    }

    async fn make_spare(&self, key: &Key) -> Option<Launched> {
        let spare = self.restore(key).await?;
        // The first exchange faults in the pages that every later one uses.
        Guest { machine: spare.machine.clone() }
            .ask("answer", START_LIMIT, |agent| agent.ping())
            .await
            .ok()?;
        Some(spare)
    }
}
