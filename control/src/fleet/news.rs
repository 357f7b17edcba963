//! What hosts tell each other through PostgreSQL's `NOTIFY`, and what they do on hearing it.
//!
//! News only says what to read again. So it can be repeated or merged, and a host that may have missed some
//! reads everything.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use super::Fleet;
use crate::database::{Transaction, now};
use crate::upkeep::Garbage;
use crate::{Control, Result, describe};

/// The channel that every host listens to, beside the one that is named by its id.
pub(super) const EVERYONE: &str = "slipway";
const WATCHED_FOR: Duration = Duration::from_secs(40);
/// A connection that died during a cut may never say so, and must not hold up all that comes after.
const READ_LIMIT: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_secs(2);

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum News {
    /// Another host has changed the record of a sandbox that this one holds, or held.
    Sandbox(String),
    /// Any of them may have changed.
    Sandboxes,
    Hosts,
    /// A key, an account or a member has changed.
    Rights,
    /// Somebody is waiting for this owner's sandboxes to change.
    Watching(String),
    /// One of them has.
    Changed(String),
    /// This host may have overlays that it has to save apart or throw away.
    Strays,
    /// Something has been erased, of which hosts may have templates or consoles.
    Erased,
    /// That host has deleted or thinned packs.
    Collected(Option<String>),
    /// These four are for the steward.
    Garbage {
        erased: bool,
    },
    Retention,
    Wallets,
    /// A host has gone, and may have left anything undone.
    TakeOver,
}

impl News {
    pub(super) fn encode(&self) -> String {
        serde_json::to_string(self).expect("it is plain data")
    }

    /// Reaches `host` if, and when, the transaction commits.
    pub(super) async fn send_with(&self, transaction: &mut Transaction, host: &str) -> Result<()> {
        let notify = sqlx::query("SELECT 1 FROM pg_notify($1, $2)").bind(host).bind(self.encode());
        Ok(notify.execute(&mut **transaction).await.map(drop)?)
    }
}

async fn bounded(work: impl Future<Output = Result<()>>) -> Result<()> {
    tokio::time::timeout(READ_LIMIT, work).await.map_err(|late| sqlx::Error::Io(late.into()))?
}

/// First in, first out, and nothing twice.
pub(super) struct Queue<T> {
    waiting: Mutex<(VecDeque<T>, BTreeSet<T>)>,
    added: Notify,
}

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self { waiting: Mutex::new((VecDeque::new(), BTreeSet::new())), added: Notify::new() }
    }
}

impl<T: Ord + Clone> Queue<T> {
    pub(super) fn add(&self, item: T) {
        let (order, known) = &mut *self.waiting.lock();
        if known.insert(item.clone()) {
            order.push_back(item);
            self.added.notify_one();
        }
    }

    /// For one reader. Cancelling it loses nothing.
    pub(super) async fn next(&self) -> T {
        let take = || {
            let (order, known) = &mut *self.waiting.lock();
            known.take(&order.pop_front()?)
        };
        loop {
            match take() {
                Some(item) => return item,
                None => self.added.notified().await,
            }
        }
    }
}

impl Control {
    /// Tells every host, this one too, as soon as the database can be reached.
    pub(crate) fn tell_all(&self, news: News) {
        self.fleet.iter().for_each(|fleet| fleet.outgoing.add((EVERYONE.into(), news.clone())));
    }

    fn is_watched_for(&self, owner: &str, time: Duration) -> bool {
        let until = self.fleet.as_ref().and_then(|fleet| fleet.watched.lock().get(owner).copied());
        until.is_some_and(|until| until > Instant::now() + time)
    }

    /// Has every host tell of changes to an owner's sandboxes, for a while.
    pub(crate) fn watch_everywhere(&self, owner: &str) {
        if !self.is_watched_for(owner, WATCHED_FOR / 2) {
            self.tell_all(News::Watching(owner.into()));
        }
    }

    pub(crate) fn tell_watchers(&self, owner: &str) {
        if self.is_watched_for(owner, Duration::ZERO) {
            self.tell_all(News::Changed(owner.into()));
        }
    }

    /// True if another host is the steward, and is being told.
    pub(crate) fn leave_to_steward(&self, news: News) -> bool {
        let steward = self.steward().filter(|steward| *steward != self.host);
        steward.map(|steward| self.member_of().outgoing.add((steward, news))).is_some()
    }

    /// Has this host act on it, however many tries that takes.
    pub(crate) fn hear(&self, news: News) {
        let Some(fleet) = &self.fleet else { return };
        match news {
            News::Rights => self.forget_rights(),
            News::Watching(owner) => {
                let mut watched = fleet.watched.lock();
                watched.retain(|_, until| *until > Instant::now());
                watched.insert(owner, Instant::now() + WATCHED_FOR);
            }
            News::Changed(owner) => self.announce_change(&owner),
            News::Garbage { erased } => {
                self.upkeep.expect(if erased { Garbage::Erased } else { Garbage::Aged })
            }
            News::Retention => self.alarm.no_later_than(Some(now())),
            News::Wallets => self.wake_meter(),
            News::Collected(Some(by)) if by == self.host => {}
            News::Sandbox(_) | News::Sandboxes | News::Hosts => fleet.urgent.add(news),
            News::Strays | News::Erased | News::Collected(_) | News::TakeOver => fleet.chores.add(news),
        }
    }

    /// For a host that has not been listening.
    pub(super) fn catch_up_on_news(&self) {
        for news in [News::Rights, News::Sandboxes, News::Strays, News::Erased, News::Collected(None)] {
            self.hear(news);
        }
        if self.steward().as_ref() == Some(&self.host) {
            self.hear(News::TakeOver);
        }
    }

    pub(super) async fn keep_acting(self: Arc<Self>, queue: fn(&Fleet) -> &Queue<News>) {
        let mut failing = BTreeSet::new();
        loop {
            let news = queue(self.member_of()).next().await;
            let Err(error) = self.act_on(&news).await else {
                failing.remove(&news);
                continue;
            };
            if failing.insert(news.clone()) {
                tracing::warn!(?news, "trying again until it works: {}", describe(&error));
            }
            let control = self.clone();
            tokio::spawn(async move {
                tokio::time::sleep(RETRY).await;
                control.hear(news);
            });
        }
    }

    async fn act_on(self: &Arc<Self>, news: &News) -> Result<()> {
        match news {
            News::Sandbox(id) => bounded(self.read_again(id)).await,
            News::Sandboxes => bounded(self.read_all_again()).await,
            News::Hosts => bounded(self.mind_hosts()).await,
            News::Strays => self.settle_strays().await,
            News::Erased => self.forget_erased().await,
            News::Collected(_) => Ok(self.store.sweep().await?),
            News::TakeOver => {
                for news in [News::Garbage { erased: true }, News::Retention, News::Wallets] {
                    self.hear(news);
                }
                self.wake_deliveries();
                self.fail_saves(None).await?;
                self.recorded_all().await
            }
            _ => unreachable!("{news:?} is acted on as it is heard"),
        }
    }
}
