//! What hosts must agree on: which packs exist, and which of them saves in flight rely on.
//!
//! A save pins each pack that it writes or reuses. Every pin raises the pack's stamp. A collector lists the
//! packs before it reads the roots, passes over pinned ones, and changes a pack only if its stamp is as
//! listed. So a save either is seen among the roots, or stops the change, or finds the change already made.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use crate::format::ids::random;
use crate::{BoxError, Domain, PackId};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct SaveId(pub i64);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct HostId(pub i64);

#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct PackInfo {
    pub id: PackId,
    pub domain: Domain,
    /// Which object holds the pack now. Thinning raises it.
    pub generation: u64,
    /// The size of that object.
    pub bytes: u64,
    /// How many blocks the pack was made with.
    pub blocks: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ListedPack {
    pub info: PackInfo,
    pub stamp: u64,
    pub pinned: bool,
    /// It is being deleted. This is never undone.
    pub condemned: bool,
}

/// The shared list of packs. Each method is atomic and durable.
#[async_trait]
pub trait Catalog: Send + Sync + 'static {
    /// The catalog's own name, which becomes `candidate` if it has none.
    async fn identity(&self, candidate: &str) -> Result<String, BoxError>;
    /// A number greater than `above`, and than any given before.
    async fn next_generation(&self, above: u64) -> Result<u64, BoxError>;
    /// A pack that is not condemned.
    async fn pack(&self, id: PackId) -> Result<Option<PackInfo>, BoxError>;
    /// All packs, or those of one domain, as of one instant.
    async fn packs(&self, domain: Option<Domain>) -> Result<Vec<ListedPack>, BoxError>;
    /// Adds those of `new` that are not listed. Then pins those of `new` and `old` that are listed and not
    /// condemned, raises their stamps, and gives them as they now are. A save pins a pack at most once.
    async fn pin(
        &self,
        save: SaveId,
        host: HostId,
        new: &[PackInfo],
        old: &[PackId],
    ) -> Result<Vec<PackInfo>, BoxError>;
    /// Drops a save's pins.
    async fn release(&self, save: SaveId) -> Result<(), BoxError>;
    /// Drops the pins of every save on a host.
    async fn release_host(&self, host: HostId) -> Result<(), BoxError>;
    /// Drops the pins that are at least this old.
    async fn expire(&self, age: Duration) -> Result<(), BoxError>;
    /// Condemns a pack if it still has this stamp, and raises the stamp.
    async fn condemn(&self, id: PackId, stamp: u64) -> Result<bool, BoxError>;
    /// Sets a pack's generation and bytes if it still has this stamp, and raises the stamp.
    async fn switch(&self, to: PackInfo, stamp: u64) -> Result<bool, BoxError>;
    /// The packs that have been found damaged or missing, in any order. Saves reuse none of their blocks.
    async fn damaged(&self) -> Result<Vec<PackId>, BoxError>;
    /// Adds a pack to those, or takes it off, if it is listed.
    async fn set_damaged(&self, id: PackId, damaged: bool) -> Result<(), BoxError>;
    /// Drops a pack if it is condemned and of this generation.
    async fn remove(&self, id: PackId, generation: u64) -> Result<(), BoxError>;
}

/// Keeps what a new root needs from collection, until it is dropped.
///
/// The transaction that first records the root must delete the pins of [`Ticket::save`], and must fail unless
/// there were exactly [`Ticket::pins`]: fewer means that they had expired.
pub struct Ticket {
    save: SaveId,
    pins: u64,
    /// Set while there may be pins to drop.
    catalog: Option<Arc<dyn Catalog>>,
}

impl Ticket {
    pub(super) fn new() -> Self {
        Self { save: SaveId(i64::from_le_bytes(random())), pins: 0, catalog: None }
    }

    pub fn save(&self) -> SaveId {
        self.save
    }

    pub fn pins(&self) -> u64 {
        self.pins
    }

    pub(super) async fn pin(
        &mut self,
        store: &super::Store,
        new: &[PackInfo],
        old: &[PackId],
    ) -> crate::Result<Vec<PackInfo>> {
        let catalog = self.catalog.insert(store.0.catalog.clone());
        let pinned = catalog.pin(self.save, store.0.host, new, old).await.map_err(crate::Error::Catalog)?;
        self.pins += pinned.len() as u64;
        Ok(pinned)
    }

    /// Drops the pins now, and waits for that. Dropping the ticket does it in the background.
    pub async fn release(mut self) {
        if let Some(catalog) = self.catalog.take() {
            release(catalog, self.save).await;
        }
    }
}

async fn release(catalog: Arc<dyn Catalog>, save: SaveId) {
    if let Err(error) = catalog.release(save).await {
        tracing::warn!(%error, "a save's packs stay pinned until they expire");
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if let (Some(catalog), Ok(runtime)) = (self.catalog.take(), tokio::runtime::Handle::try_current()) {
            runtime.spawn(release(catalog, self.save));
        }
    }
}

impl std::fmt::Debug for Ticket {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Ticket").field("save", &self.save).field("pins", &self.pins).finish()
    }
}
