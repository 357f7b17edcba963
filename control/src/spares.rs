//! Restored machines that wait for a start, for the templates in recent use. They hold no sandbox's data.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures::FutureExt;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::guest::Guest;
use crate::machines::Launched;
use crate::templates::Key;
use crate::{Control, Error};

const TEMPLATES: usize = 4;
/// A refill waits this long after a start, to stay out of the way of the sandbox's first command.
const LULL: Duration = Duration::from_millis(750);
const WARM_UP: Duration = Duration::from_secs(2);

pub(crate) struct Spares {
    /// How many each template should have.
    target: AtomicUsize,
    /// The most recently wanted first.
    pools: Mutex<VecDeque<(Key, Vec<Launched>)>>,
    short: Notify,
    /// Held while one is being made.
    making: tokio::sync::Mutex<()>,
}

impl Spares {
    pub(crate) fn new(target: usize) -> Self {
        Self {
            target: target.into(),
            pools: Mutex::default(),
            short: Notify::new(),
            making: Default::default(),
        }
    }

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

    /// Ends those of a template that has been removed.
    pub(crate) fn forget(&self, template: &str) {
        self.pools.lock().retain(|(key, _)| key.name() != template);
    }

    pub(crate) fn count(&self) -> usize {
        self.pools.lock().iter().map(|(_, pool)| pool.len()).sum()
    }

    /// Ends them all. More are made after the next start.
    pub(crate) async fn clear(&self) {
        self.keep_at_most(0).await;
    }

    async fn keep_at_most(&self, count: usize) {
        let extra = |(_, pool): &mut (Key, Vec<Launched>)| pool.split_off(count.min(pool.len()));
        let extra: Vec<Launched> = self.pools.lock().iter_mut().flat_map(extra).collect();
        futures::future::join_all(extra.into_iter().map(Launched::end)).await;
    }

    fn most_needed(&self) -> Option<Key> {
        let (pools, target) = (self.pools.lock(), self.target.load(Ordering::SeqCst));
        let short = pools.iter().filter(|(_, pool)| pool.len() < target);
        short.min_by_key(|(_, pool)| pool.len()).map(|(key, _)| key.clone())
    }
}

impl Control {
    pub(crate) async fn keep_spares(self: Arc<Self>) {
        loop {
            self.spares.short.notified().await;
            self.starts.lull(LULL).await;
            while self.add_spare().await {
                self.starts.lull(LULL).await;
            }
        }
    }

    /// Returns once each template has this many, or memory allows no more.
    pub async fn set_spares(&self, count: usize) {
        self.spares.target.store(count, Ordering::SeqCst);
        while self.add_spare().await {}
        self.spares.keep_at_most(count).await;
    }

    /// False if none is needed, or there is no room for one.
    async fn add_spare(&self) -> bool {
        let _making = self.spares.making.lock().await;
        let Some(key) = self.spares.most_needed().filter(|_| self.has_room().is_ok()) else { return false };
        let spare = self.make_spare(&key).await;
        let mut pools = self.spares.pools.lock();
        match (spare, pools.iter_mut().find(|(known, _)| *known == key)) {
            (Some(spare), Some((_, pool))) => pool.push(spare),
            _ => pools.retain(|(known, _)| *known != key),
        }
        true
    }

    async fn make_spare(&self, key: &Key) -> Option<Launched> {
        let spare = self.restore(key).await?;
        // Running a program faults in the pages that the first command will use. A shell that is missing, or
        // waits for its disk, leaves the spare as good as any restore.
        let guest = Guest { machine: spare.machine.clone() };
        match guest.ask("warm up", WARM_UP, |agent| agent.warm()).await {
            Err(Error::Ended(_) | Error::Machine(_)) => None,
            _ => Some(spare),
        }
    }
}
