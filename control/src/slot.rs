//! What this host holds of each sandbox. A slot exists exactly while the record names this host, and its
//! runner lives as long.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use slipway_blockstore::Volume;
use slipway_images::Step;
use slipway_net::Gateway;
use tokio::sync::watch;

use crate::guest::Guest;
use crate::memory_image::Base;
use crate::runner::Runner;
use crate::{Control, Result, Sandbox, State};

#[derive(Clone)]
pub(crate) struct Held {
    /// As last committed.
    pub(crate) record: Sandbox,
    /// The open disk, with the epoch that opened it.
    pub(crate) volume: Option<(Volume, u32)>,
    /// There while commands work.
    pub(crate) guest: Option<Guest>,
    /// What the guest's memory was restored from, if this daemon did that.
    pub(crate) base: Option<Base>,
    /// Always enforces the policy in `record`.
    pub(crate) gateway: Option<Arc<Gateway>>,
    /// What a first start is building.
    pub(crate) building: Option<Step>,
    /// The host has let go, and nothing here changes again.
    pub(crate) closed: bool,
    /// It was closed by another host's commit, so its overlay may have writes that nothing else has.
    pub(crate) evicted: bool,
}

#[derive(Clone)]
pub(crate) struct Slot(watch::Sender<Held>, Arc<tokio::sync::Mutex<()>>);

impl Slot {
    pub(crate) fn record(&self) -> Sandbox {
        self.0.borrow().live_record()
    }

    pub(crate) fn read<T>(&self, read: impl FnOnce(&Held) -> T) -> T {
        read(&self.0.borrow())
    }

    pub(crate) fn set(&self, change: impl FnOnce(&mut Held)) {
        self.0.send_modify(change);
    }

    /// Held by whoever pauses the guest, so that nobody else lets it run meanwhile.
    pub(crate) async fn hold_still(&self) -> tokio::sync::OwnedMutexGuard<()> {
        self.1.clone().lock_owned().await
    }

    /// Waits until `ready` gives something.
    pub(crate) async fn until<T>(&self, mut ready: impl FnMut(&Held) -> Option<T>) -> T {
        let mut changes = self.0.subscribe();
        loop {
            if let Some(value) = ready(&changes.borrow_and_update()) {
                return value;
            }
            changes.changed().await.expect("this slot is a sender");
        }
    }

    /// Waits until the record satisfies `done`.
    pub(crate) async fn until_record(&self, done: impl Fn(&Sandbox) -> bool) {
        self.until(|held| done(&held.record).then_some(())).await;
    }

    pub(crate) async fn closed(&self) {
        self.until(|held| held.closed.then_some(())).await;
    }
}

#[derive(Default)]
pub(crate) struct Slots(Mutex<HashMap<String, Slot>>);

impl Slots {
    pub(crate) fn all(&self) -> Vec<Slot> {
        self.0.lock().values().cloned().collect()
    }

    pub(crate) fn close(&self, id: &str) {
        if let Some(slot) = self.0.lock().remove(id) {
            slot.set(|held| held.closed = true);
        }
    }

    /// Closes the slot of a sandbox that has gone on without this host. `record` is its row, if it has one.
    pub(crate) fn evict(&self, id: &str, record: Option<&Sandbox>) {
        let Some(slot) = self.0.lock().remove(id) else { return };
        slot.set(|held| {
            held.record = record.cloned().unwrap_or(Sandbox { state: State::Deleted, ..held.record.clone() });
            // Nobody who waits here will hear of it again.
            if !matches!(held.record.state, State::Archived | State::Deleted) {
                (held.record.state, held.record.error) = (State::Error, Some("it has left this host".into()));
            }
            (held.guest, held.closed, held.evicted) = (None, true, true);
        });
    }

    fn open(&self, record: &Sandbox) -> Slot {
        let held = Held {
            record: record.clone(),
            volume: None,
            guest: None,
            base: None,
            gateway: None,
            building: None,
            closed: false,
            evicted: false,
        };
        let slot = Slot(watch::Sender::new(held), Arc::default());
        self.0.lock().insert(record.id.clone(), slot.clone());
        slot
    }
}

impl Control {
    pub(crate) fn slot(&self, id: &str) -> Option<Slot> {
        self.slots.0.lock().get(id).cloned()
    }

    /// Passes on a record that was just committed. The caller holds its lock.
    pub(crate) fn follow(self: &Arc<Self>, record: &Sandbox) {
        self.memories.follow(record);
        let here = record.host.as_ref() == Some(&self.host);
        match self.slot(&record.id) {
            Some(slot) => slot.set(|held| {
                if let Some(gateway) = &held.gateway
                    && held.record.network != record.network
                {
                    gateway.set_policy(record.network.outbound.clone());
                }
                held.record = record.clone();
            }),
            None if here => drop(tokio::spawn(Runner::new(self.clone(), self.slots.open(record)).run())),
            None => {}
        }
        if !here {
            self.slots.close(&record.id);
        }
    }

    /// Passes on a record that another host may have changed. The caller holds its lock.
    pub(crate) fn learn(self: &Arc<Self>, record: &Sandbox) {
        let known =
            self.slot(&record.id).map(|slot| slot.read(|held| (held.record.epoch, held.record.updated_at)));
        if known == Some((record.epoch, record.updated_at)) {
            return;
        }
        if record.host.as_ref() != Some(&self.host) || known.is_some_and(|(epoch, _)| epoch != record.epoch) {
            self.slots.evict(&record.id, Some(record));
        }
        self.follow(record);
    }

    /// Takes up a sandbox that an earlier daemon left on this host.
    pub(crate) async fn take_up(self: &Arc<Self>, record: &Sandbox) -> Result<()> {
        let mut runner = Runner::new(self.clone(), self.slots.open(record));
        runner.reconnect().await?;
        tokio::spawn(runner.run());
        Ok(())
    }
}
