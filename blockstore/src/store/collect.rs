//! Collection: deleting the packs that no root names, and thinning those that are partly dead.
//!
//! It is safe beside saves, forks and other collectors on any host, however long it is held at any point. The
//! catalog's module says why. It deletes nothing unless it could read every root's tree.

use std::collections::{HashMap, HashSet};

use futures::{StreamExt, TryStreamExt, stream};

use super::cache::Eviction;
use super::keys::IfAbsent;
use super::packs::{malformed, object_name};
use super::tree::Marks;
use super::{ListedPack, PackInfo, Store, Ticket, Workers, blocking, names_in};
use crate::format::block_set::BlockSet;
use crate::format::ids::{Blocks, PACK_BLOCKS};
use crate::{BoxError, Domain, Error, ErrorKind, PackId, Result, Root};

/// What a collection did.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, serde::Serialize)]
pub struct Collected {
    pub deleted_packs: u64,
    pub thinned_packs: u64,
    /// What the bucket shrank by.
    pub freed_bytes: u64,
    /// Packs with dead blocks that were left, because a save was using them or they are damaged.
    pub skipped_packs: u64,
}

enum Outcome {
    Kept,
    Skipped,
    Deleted(u64),
    Thinned(u64),
}

impl Store {
    /// Frees what no root needs. A `thorough` collection leaves no dead block in any private pack. Otherwise a
    /// pack is thinned only once a quarter of it is dead.
    ///
    /// `roots` is awaited after the packs are listed, and must give every root on every host as of one instant:
    /// snapshots, images, and the base of each volume. A root may be copied from one record to another only while
    /// the first is locked against deletion. Other hosts should then [`Store::sweep`].
    pub async fn collect(
        &self,
        thorough: bool,
        roots: impl Future<Output = Result<Vec<Root>, BoxError>>,
    ) -> Result<Collected> {
        self.verify_owner().await?;
        self.0.catalog.expire(self.0.config.save_limit).await.map_err(Error::Catalog)?;
        let objects = self.pack_objects().await?;
        let listed: HashMap<_, _> =
            self.list_packs(None).await?.into_iter().map(|pack| (pack.info.id, pack)).collect();
        self.refuse_unknown(&objects, &listed).await?;
        let marks = self.mark_roots(roots.await.map_err(Error::Catalog)?, thorough).await?;
        // The caller may have been slow, and a new owner does not share this catalog.
        self.verify_owner().await?;
        // First, or a collection that is cut short could leave a stray with nothing to say what it is.
        for object in objects {
            if listed.get(&object.id).is_some_and(|pack| pack.info.generation != object.generation) {
                self.delete_stray(object).await?;
            }
        }

        let (dead, partly): (Vec<_>, Vec<_>) =
            listed.values().copied().partition(|pack| !marks.0.contains_key(&pack.info.id));
        let deletions = stream::iter(dead).map(|pack| self.delete_dead(pack)).buffer_unordered(8);
        let thin = |pack: ListedPack| self.thin(pack, &marks.0[&pack.info.id], thorough);
        let mut outcomes = deletions.chain(stream::iter(partly).map(thin).buffer_unordered(2));
        let mut collected = Collected::default();
        while let Some(outcome) = outcomes.try_next().await? {
            let (count, freed) = match outcome {
                Outcome::Kept => continue,
                Outcome::Skipped => (&mut collected.skipped_packs, 0),
                Outcome::Deleted(freed) => (&mut collected.deleted_packs, freed),
                Outcome::Thinned(freed) => (&mut collected.thinned_packs, freed),
            };
            *count += 1;
            collected.freed_bytes += freed;
        }
        self.delete_drafts(listed).await?;
        self.sweep().await?;
        self.refill_reserve();
        Ok(collected)
    }

    /// A pack is listed before it is uploaded and until it is deleted. So one that is not shows that the catalog
    /// is behind the bucket, and its roots are too.
    async fn refuse_unknown(&self, objects: &[PackInfo], listed: &HashMap<PackId, ListedPack>) -> Result<()> {
        let present: HashSet<_> = objects.iter().map(|object| (object.id, object.generation)).collect();
        for object in objects {
            let known = listed.get(&object.id).is_some_and(|ListedPack { info, condemned, .. }| {
                *condemned
                    || object.generation <= info.generation
                    || present.contains(&(info.id, info.generation))
            });
            // Another collector may have deleted it between the two listings.
            if !known && self.0.bucket.size(&object_name(object)).await?.is_some() {
                return Err(Error::NotOwner(format!(
                    "it holds {}, which the database does not know, so the database may be an old backup or another \
                     home is writing there; nothing was collected, and a restore takes in what is unknown",
                    object_name(object)
                )));
            }
        }
        Ok(())
    }

    async fn mark_roots(&self, roots: Vec<Root>, thorough: bool) -> Result<Marks> {
        let (mut marks, mut seen) = (Marks::default(), HashSet::new());
        self.mark(roots.iter().filter_map(|root| root.top).collect(), &mut seen, &mut marks).await?;
        // A volume reads its old base for a moment after the new one is recorded. Nothing lasting depends on
        // these, so one that cannot be read is passed over.
        let bases = self.open_bases();
        for top in bases.iter().filter_map(|base| base.top) {
            let _marked = self.mark(vec![top], &mut seen, &mut marks).await;
        }
        let sets: HashSet<_> = roots.iter().chain(&bases).flat_map(|root| root.startup).flatten().collect();
        for set in sets {
            // A fork inherits its source's start-up set, which may hold copies of what has since been erased.
            let kept = match thorough {
                true => self.live_copies(set, &marks).await.ok(),
                false => None,
            };
            match kept {
                Some(kept) => drop(marks.0.insert(set, kept)),
                None => marks.insert(Blocks::new(set, 0..PACK_BLOCKS)),
            }
        }
        Ok(marks)
    }

    async fn delete_dead(&self, pack: ListedPack) -> Result<Outcome> {
        let condemn =
            || async { self.0.catalog.condemn(pack.info.id, pack.stamp).await.map_err(Error::Catalog) };
        if !pack.condemned && (pack.pinned || !condemn().await?) {
            return Ok(Outcome::Skipped);
        }
        self.delete_pack(pack.info).await?;
        Ok(Outcome::Deleted(pack.info.bytes))
    }

    /// Finishes off a pack that is condemned.
    pub(super) async fn delete_pack(&self, info: PackInfo) -> Result<()> {
        let name = object_name(&info);
        self.0.bucket.delete(&name).await?;
        self.0.packs.forget(info.id);
        self.0.catalog.remove(info.id, info.generation).await.map_err(Error::Catalog)
    }

    /// Writes the pack's next generation without its dead blocks, switches to it, then deletes the old one.
    async fn thin(&self, pack: ListedPack, needed: &BlockSet, thorough: bool) -> Result<Outcome> {
        match self.try_thin(pack, needed, thorough).await {
            Err(error) if error.kind() == ErrorKind::Damaged => Ok(Outcome::Skipped),
            Err(error) if self.spend_reserve(&error).await => self.try_thin(pack, needed, thorough).await,
            outcome => outcome,
        }
    }

    async fn try_thin(&self, pack: ListedPack, needed: &BlockSet, thorough: bool) -> Result<Outcome> {
        let old = pack.info;
        // Public packs hold nobody's secrets, and a bundle may bring their dead blocks back into use.
        if pack.condemned || old.domain == Domain::PUBLIC || needed.count() >= old.blocks {
            return Ok(Outcome::Kept);
        }
        let held =
            if old.generation == 0 { old.blocks } else { self.current_pack(old).await?.layout.live.count() };
        let dead = held.saturating_sub(needed.count());
        if dead == 0 || !thorough && dead * 4 < held {
            return Ok(Outcome::Kept);
        } else if pack.pinned {
            return Ok(Outcome::Skipped);
        }
        let (layout, whole) = self.fetch_whole(old).await?;
        let (seal, needed) = (self.0.keys.seal(old.domain, old.id, IfAbsent::Fail).await?, needed.clone());
        let rewrite = move || layout.rewrite(&whole, &needed, &seal);
        let parts = Workers::Background.compute(rewrite).await.map_err(malformed(old))?;
        let generation = self.0.catalog.next_generation(old.generation).await.map_err(Error::Catalog)?;
        let new = PackInfo { generation, bytes: parts.iter().map(|part| part.len() as u64).sum(), ..old };
        self.0.bucket.put(&object_name(&new), parts).await?;
        let switched = self.0.catalog.switch(new, pack.stamp).await.map_err(Error::Catalog)?;
        self.0.packs.forget(old.id);
        self.0.bucket.delete(&object_name(if switched { &old } else { &new })).await?;
        Ok(if switched { Outcome::Thinned(old.bytes.saturating_sub(new.bytes)) } else { Outcome::Skipped })
    }

    /// Deletes a generation that an interrupted thinning left.
    async fn delete_stray(&self, object: PackInfo) -> Result<()> {
        // The pin raises the stamp, so a collector that is still at work can no longer switch to it.
        let mut ticket = Ticket::new();
        let current = ticket.pin(self, &[], &[object.id]).await?;
        if current.iter().all(|current| current.generation != object.generation) {
            self.0.bucket.delete(&object_name(&object)).await?;
        }
        ticket.release().await;
        Ok(())
    }

    /// Deletes the half-written files, `NAME#N`, that a crash left in a folder bucket, and syncs the deletions.
    async fn delete_drafts(&self, listed: HashMap<PackId, ListedPack>) -> Result<()> {
        let Some(packs) = self.0.bucket.path("packs").filter(|packs| packs.exists()) else { return Ok(()) };
        blocking(move || {
            for domain in names_in(&packs)? {
                let folder = packs.join(domain);
                for name in names_in(&folder)?.into_iter().filter(|name| name.contains('#')) {
                    let pack = name.split('.').next().and_then(|id| listed.get(&id.parse().ok()?));
                    // If another collector is writing it, that one fails and nothing is harmed.
                    if pack.is_some_and(|pack| !pack.pinned) {
                        let _removed_unless_renamed = std::fs::remove_file(folder.join(name));
                    }
                }
                std::fs::File::open(&folder)
                    .and_then(|file| file.sync_all())
                    .map_err(Error::file("syncing", &folder))?;
            }
            Ok(())
        })
        .await
    }

    /// Brings this host up to date with the catalog: drops the cache files of packs that were deleted or thinned,
    /// and indexes the packs that other hosts made. A collection does this on its own host.
    pub async fn sweep(&self) -> Result<()> {
        let index = &self.0.index;
        let indexed: Vec<_> =
            index.domains().into_iter().map(|domain| (domain, index.packs(domain))).collect();
        let cached: Vec<_> = self.0.cache.all().iter().map(std::sync::Arc::downgrade).collect();
        let listed = self.list_packs(None).await?.into_iter().filter(|pack| !pack.condemned);
        let listed: HashMap<_, _> = listed.map(|pack| (pack.info.id, pack.info)).collect();
        let domains: HashSet<_> =
            listed.values().map(|info| info.domain).filter(|&domain| self.uses_index(domain)).collect();
        let store = self.clone();
        blocking(move || {
            for entry in cached.iter().filter_map(std::sync::Weak::upgrade) {
                let stale = match listed.get(&entry.pack) {
                    Some(info) => info.domain != Domain::PUBLIC && info.generation != entry.generation,
                    // Unless a save is still writing it.
                    None => !entry.is_draft() || std::sync::Arc::strong_count(&entry) <= 2,
                };
                if stale {
                    store.0.packs.forget(entry.pack);
                    store.0.cache.evict(&entry, Eviction::Stale);
                }
            }
            for (domain, mut dead) in indexed {
                dead.retain(|pack| !listed.contains_key(pack));
                if !dead.is_empty() {
                    store.0.index.prune(domain, &dead).map_err(Error::system("pruning the dedup index"))?;
                }
            }
            Ok::<_, Error>(())
        })
        .await?;
        for domain in domains {
            self.catch_up(domain).await?;
        }
        Ok(())
    }
}
