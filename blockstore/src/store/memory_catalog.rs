//! A catalog that lasts as long as its process, for tools, tests and bundles.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use parking_lot::Mutex;

use super::{Catalog, HostId, ListedPack, PackInfo, SaveId, Ticket};
use crate::{BoxError, Domain, Error, PackId};

#[derive(Debug, Default)]
pub struct MemoryCatalog(Mutex<State>);

#[derive(Debug, Default, Clone)]
struct State {
    identity: Option<String>,
    generation: u64,
    packs: BTreeMap<PackId, ListedPack>,
    damaged: BTreeSet<PackId>,
    pins: Vec<Pin>,
}

#[derive(Debug, Clone)]
struct Pin {
    save: SaveId,
    host: HostId,
    pack: PackId,
    at: Instant,
}

impl MemoryCatalog {
    /// A separate copy, as a backup of a database would be.
    pub fn backup(&self) -> Self {
        Self(Mutex::new(self.0.lock().clone()))
    }

    /// Checks that the ticket's pins are all there. Record the root, then drop the ticket.
    pub fn verify(&self, ticket: &Ticket) -> crate::Result<()> {
        let pins = self.0.lock().pins.iter().filter(|pin| pin.save == ticket.save()).count();
        if pins as u64 == ticket.pins() { Ok(()) } else { Err(Error::Expired) }
    }

    fn change(&self, id: PackId, stamp: u64, change: impl FnOnce(&mut ListedPack)) -> bool {
        let mut state = self.0.lock();
        let Some(pack) = state.packs.get_mut(&id).filter(|pack| pack.stamp == stamp) else { return false };
        pack.stamp += 1;
        change(pack);
        true
    }

    fn unpin(&self, which: impl Fn(&Pin) -> bool) -> Result<(), BoxError> {
        self.0.lock().pins.retain(|pin| !which(pin));
        Ok(())
    }
}

#[async_trait]
impl Catalog for MemoryCatalog {
    async fn identity(&self, candidate: &str) -> Result<String, BoxError> {
        Ok(self.0.lock().identity.get_or_insert_with(|| candidate.into()).clone())
    }

    async fn next_generation(&self, above: u64) -> Result<u64, BoxError> {
        let mut state = self.0.lock();
        state.generation = state.generation.max(above) + 1;
        Ok(state.generation)
    }

    async fn pack(&self, id: PackId) -> Result<Option<PackInfo>, BoxError> {
        Ok(self.0.lock().packs.get(&id).filter(|pack| !pack.condemned).map(|pack| pack.info))
    }

    async fn packs(&self, domain: Option<Domain>) -> Result<Vec<ListedPack>, BoxError> {
        let state = self.0.lock();
        let packs =
            state.packs.values().filter(|pack| domain.is_none_or(|domain| domain == pack.info.domain));
        let pinned = |id| state.pins.iter().any(|pin| pin.pack == id);
        Ok(packs.map(|pack| ListedPack { pinned: pinned(pack.info.id), ..*pack }).collect())
    }

    async fn pin(
        &self,
        save: SaveId,
        host: HostId,
        new: &[PackInfo],
        old: &[PackId],
    ) -> Result<Vec<PackInfo>, BoxError> {
        let state = &mut *self.0.lock();
        for &info in new {
            state.packs.entry(info.id).or_insert(ListedPack {
                info,
                stamp: 0,
                pinned: false,
                condemned: false,
            });
        }
        let pinned = new.iter().map(|info| &info.id).chain(old).filter_map(|id| {
            let pack = state.packs.get_mut(id).filter(|pack| !pack.condemned)?;
            pack.stamp += 1;
            state.pins.push(Pin { save, host, pack: *id, at: Instant::now() });
            Some(pack.info)
        });
        Ok(pinned.collect())
    }

    async fn release(&self, save: SaveId) -> Result<(), BoxError> {
        self.unpin(|pin| pin.save == save)
    }

    async fn release_host(&self, host: HostId) -> Result<(), BoxError> {
        self.unpin(|pin| pin.host == host)
    }

    async fn expire(&self, age: Duration) -> Result<(), BoxError> {
        self.unpin(|pin| pin.at.elapsed() >= age)
    }

    async fn condemn(&self, id: PackId, stamp: u64) -> Result<bool, BoxError> {
        Ok(self.change(id, stamp, |pack| pack.condemned = true))
    }

    async fn switch(&self, to: PackInfo, stamp: u64) -> Result<bool, BoxError> {
        Ok(self.change(to.id, stamp, |pack| pack.info = to))
    }

    async fn damaged(&self) -> Result<Vec<PackId>, BoxError> {
        Ok(self.0.lock().damaged.iter().copied().collect())
    }

    async fn set_damaged(&self, id: PackId, damaged: bool) -> Result<(), BoxError> {
        let mut state = self.0.lock();
        if damaged && state.packs.contains_key(&id) {
            state.damaged.insert(id);
        } else {
            state.damaged.remove(&id);
        }
        Ok(())
    }

    async fn remove(&self, id: PackId, generation: u64) -> Result<(), BoxError> {
        let mut state = self.0.lock();
        if state.packs.get(&id).is_some_and(|pack| pack.condemned && pack.info.generation == generation) {
            state.packs.remove(&id);
            state.damaged.remove(&id);
        }
        Ok(())
    }
}
