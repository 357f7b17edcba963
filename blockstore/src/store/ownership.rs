//! Which catalog a bucket belongs to; taking it over, and moving it.
//!
//! The object `owner/N` with the highest `N` names the owner. Each is made with create-if-absent, so of two
//! that race for a bucket exactly one gets it.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};

use super::keys::{IfAbsent, Keys, is_encrypted, unwrap, wrap};
use super::packs::{object_name, parse_object_name};
use super::{Bucket, Catalog, Config, PackInfo, Store, Ticket, Workers, blocking, publish, read_mark};
use crate::format::ids::random;
use crate::format::pack::Layout;
use crate::format::{self, Magic};
use crate::{Error, ErrorKind, PackId, Result, Root};

const CATALOG_MAGIC: &Magic = b"SWCATL";
const REMEDY: &str = "use another bucket, or take this one over with a restore";
/// In place of an owner, before the location that a store was moved to.
const MOVED: &str = "moved to ";

/// The newest term of a bucket, and its owner.
async fn owner(bucket: &Bucket, keys: &Keys) -> Result<Option<(u64, Vec<u8>)>> {
    let listed = bucket.list("owner").await?;
    let terms =
        listed.iter().filter_map(|(name, _)| Some((name.strip_prefix("owner/")?.parse().ok()?, name)));
    let Some((term, name)) = terms.max() else { return Ok(None) };
    let wrapped = bucket.get(name).await?.ok_or_else(|| Error::Missing { object: name.clone() })?;
    let malformed = |problem| Error::malformed(name, problem);
    if is_encrypted(&wrapped).map_err(malformed)? != keys.encrypt_all {
        let (is, set) = if keys.encrypt_all { ("not ", "") } else { ("", "not ") };
        return Err(Error::Invalid(format!(
            "the bucket is {is}encrypted, and this store is {set}set to encrypt"
        )));
    }
    Ok(Some((term, unwrap(keys.for_records().await?, name, &wrapped).map_err(malformed)?)))
}

async fn begin_term(bucket: &Bucket, keys: &Keys, term: u64, identity: &str) -> Result<()> {
    let (name, key) = (format!("owner/{term}"), keys.for_records().await?);
    let winner = bucket.create(&name, wrap(key, &name, identity.as_bytes())).await?;
    match unwrap(key, &name, &winner).map_err(|problem| Error::malformed(name, problem))? {
        winner if winner == identity.as_bytes() => Ok(()),
        _ => Err(Error::NotOwner("another home has just claimed it".into())),
    }
}

fn refuse_moved(owner: &[u8]) -> Result<()> {
    match owner.strip_prefix(MOVED.as_bytes()).map(String::from_utf8_lossy) {
        Some(location) => Err(Error::NotOwner(format!("the store was moved to {location}; use that bucket"))),
        None => Ok(()),
    }
}

impl Store {
    async fn identity(&self) -> Result<String> {
        self.0.catalog.identity(&hex::encode(random::<16>())).await.map_err(Error::Catalog)
    }

    /// Whether the bucket is this catalog's, or else nobody's. It is an error if it is another's.
    async fn is_claimed(&self) -> Result<bool> {
        let (identity, owner) = tokio::try_join!(self.identity(), owner(&self.0.bucket, &self.0.keys))?;
        let Some((term, owner)) = owner else { return Ok(false) };
        refuse_moved(&owner)?;
        if owner != identity.as_bytes() {
            return Err(Error::NotOwner(format!("another home made it or has taken it over; {REMEDY}")));
        }
        self.0.term.get_or_init(|| term);
        Ok(true)
    }

    /// Fails unless the bucket is this catalog's now. Another home can take it over at any time.
    pub async fn verify_owner(&self) -> Result<()> {
        match self.is_claimed().await? {
            true => Ok(()),
            false => Err(Error::NotOwner(
                "it holds no store, yet the database lists packs; check the bucket's name".into(),
            )),
        }
    }

    /// Fails if the bucket has been taken over. It takes one small request, so it suits every write.
    pub async fn still_owner(&self) -> Result<()> {
        match self.0.term.get() {
            Some(term) if self.0.bucket.size(&format!("owner/{}", term + 1)).await?.is_none() => Ok(()),
            _ => self.verify_owner().await,
        }
    }

    pub(super) async fn claim(&self) -> Result<()> {
        let is_new = async || self.list_packs(None).await.map(|packs| packs.is_empty());
        match self.is_claimed().await {
            Ok(true) => Ok(()),
            Ok(false) if is_new().await? => {
                begin_term(&self.0.bucket, &self.0.keys, 0, &self.identity().await?).await?;
                self.0.term.get_or_init(|| 0);
                Ok(())
            }
            Ok(false) => self.verify_owner().await,
            Err(error) if error.kind() == ErrorKind::Unavailable && !is_new().await? => {
                let error = error.report();
                tracing::warn!(error, "the bucket does not answer; going on with what is local");
                Ok(())
            }
            Err(error) => Err(error),
        }
    }

    /// Overlays lie over roots that their catalog named. A catalog that was restored on another host may name older
    /// ones, and use the same volumes' ids again.
    pub(super) async fn disown_former_overlays(&self) -> Result<()> {
        let (path, identity) = (self.0.config.folder.join("catalog"), self.identity().await?);
        let former: Option<String> = read_mark(CATALOG_MAGIC, &path)?;
        let is_marked = former.as_ref() == Some(&identity);
        let former = former.filter(|_| !is_marked);
        if former.is_some() {
            // Not for a database that was named by mistake while the bucket is away.
            self.verify_owner().await?;
        }
        let store = self.clone();
        blocking(move || {
            let aside = |identity: &str| path.with_file_name(format!("before-restore-{identity}"));
            if let Some(former) = former {
                store.0.overlays.set_aside(&aside(&former))?;
                std::fs::remove_file(&path).map_err(Error::file("removing", &path))?;
            }
            if !is_marked {
                publish(&path, &format::encode(CATALOG_MAGIC, &identity))
                    .map_err(Error::file("writing", &path))?;
            }
            // The other catalog may have been named by mistake, by a start that was then cut short.
            store.0.overlays.take_back(&aside(&identity))
        })
        .await
    }

    /// Fails, having changed nothing, unless the bucket holds a store and the key is its key. Gives its term.
    pub async fn restorable(config: &Config) -> Result<u64> {
        let keys = Keys::new(config.bucket.clone(), config.key_file.clone(), config.encrypt);
        let Some((term, owner)) = owner(&config.bucket, &keys).await? else {
            return Err(Error::Invalid("the bucket holds no store to restore".into()));
        };
        refuse_moved(&owner)?;
        config.bucket.verify_key(&config.key_file).await.map(|()| term)
    }

    /// After [`Store::copy_to`], keeps this bucket from being used by mistake. Its objects stay.
    pub async fn retire(&self, moved_to: &str) -> Result<()> {
        self.verify_owner().await?;
        let term = self.0.term.get().expect("the owner was just verified");
        begin_term(&self.0.bucket, &self.0.keys, term + 1, &format!("{MOVED}{moved_to}")).await
    }

    /// Takes a bucket over from any earlier home, and adds the packs that it holds to `catalog`. Rebuild the
    /// roots from the records before the first collection.
    pub async fn restore(config: Config, catalog: Arc<dyn Catalog>) -> Result<Self> {
        let term = Self::restorable(&config).await?;
        let store = Self::load(config, catalog).await?;
        begin_term(&store.0.bucket, &store.0.keys, term + 1, &store.identity().await?).await?;
        store.rebuild_catalog().await?;
        Ok(store)
    }

    async fn rebuild_catalog(&self) -> Result<()> {
        // Of two generations the older has every block of the newer, which may never have been switched to.
        let mut oldest = HashMap::<PackId, PackInfo>::new();
        let mut newest = 0;
        for info in self.pack_objects().await? {
            newest = newest.max(info.generation);
            let kept = oldest.entry(info.id).or_insert(info);
            *kept = std::cmp::min_by_key(*kept, info, |info| info.generation);
        }
        self.0.catalog.next_generation(newest).await.map_err(Error::Catalog)?;
        let counted = stream::iter(oldest.into_values()).map(|info| self.with_block_count(info));
        let found: Vec<_> = counted.buffer_unordered(32).try_collect().await?;
        let mut ticket = Ticket::new();
        ticket.pin(self, &found, &[]).await?;
        let found: HashMap<_, _> = found.into_iter().map(|info| (info.id, info)).collect();
        for listed in self.list_packs(None).await? {
            if let Some(&info) =
                found.get(&listed.info.id).filter(|info| info.generation > listed.info.generation)
            {
                self.0.catalog.switch(info, listed.stamp).await.map_err(Error::Catalog)?;
            }
        }
        ticket.release().await;
        Ok(())
    }

    /// The packs that the catalog lists. Just after a restore, those are the ones in the bucket.
    pub async fn pack_ids(&self) -> Result<HashSet<PackId>> {
        Ok(self
            .list_packs(None)
            .await?
            .iter()
            .filter(|pack| !pack.condemned)
            .map(|pack| pack.info.id)
            .collect())
    }

    /// Fails if `root` names a pack that is not among `present`. It reads only the top of the tree.
    pub async fn verify_present(&self, root: Root, present: &HashSet<PackId>) -> Result<()> {
        let Some(top) = root.top else { return Ok(()) };
        let node = self.uncached_node(top).await?;
        let absent = node.packs.iter().find(|(pack, _)| !present.contains(pack));
        absent.map_or(Ok(()), |(pack, _)| Err(Error::Missing { object: format!("pack {pack}") }))
    }

    /// A damaged pack is listed all the same, for a check to name.
    async fn with_block_count(&self, info: PackInfo) -> Result<PackInfo> {
        match self.open_pack(info).await {
            Ok(pack) => Ok(PackInfo { blocks: pack.layout.blocks, ..info }),
            Err(error) if error.kind() == ErrorKind::Damaged => {
                Ok(PackInfo { blocks: crate::format::ids::PACK_BLOCKS, ..info })
            }
            Err(error) => Err(error),
        }
    }

    /// The packs that the bucket lists, with no block counts.
    pub(super) async fn pack_objects(&self) -> Result<Vec<PackInfo>> {
        let listed = self.0.bucket.list("packs").await?;
        Ok(listed.iter().filter_map(|(name, bytes)| parse_object_name(name, *bytes)).collect())
    }

    /// Copies the store into an empty bucket, encrypted if that is remote, after which the same catalog and key
    /// work with either. Nothing may save or collect meanwhile. It can be run again after a failure.
    /// `progress` is told the bytes done and the total.
    pub async fn copy_to(&self, bucket: Bucket, mut progress: impl FnMut(u64, u64) + Send) -> Result<()> {
        self.verify_owner().await?;
        let identity = self.identity().await?;
        let keys = Keys::new(bucket.clone(), self.0.config.key_file.clone(), self.0.config.encrypt);
        if owner(&bucket, &keys).await?.is_some_and(|(_, owner)| owner != identity.as_bytes()) {
            return Err(Error::NotOwner("the destination already holds another store".into()));
        }
        if self.0.keys.has_master().await? {
            bucket.master_key(&self.0.config.key_file).await?;
        }
        let there: HashMap<_, _> = bucket.list("packs").await?.into_iter().collect();
        let packs: Vec<_> = self.list_packs(None).await?.into_iter().filter(|pack| !pack.condemned).collect();
        // An earlier attempt may have copied packs that have been collected since.
        let wanted: HashSet<_> = packs.iter().map(|pack| object_name(&pack.info)).collect();
        for name in there.keys().filter(|name| !wanted.contains(*name)) {
            bucket.delete(name).await?;
        }
        let (mut done, total) = (0, packs.iter().map(|pack| pack.info.bytes).sum());
        let copies = packs.into_iter().map(|pack| {
            let (info, there, keys, bucket) = (pack.info, &there, &keys, &bucket);
            async move {
                let name = object_name(&info);
                // A listed pack has no object if its save failed.
                if !there.contains_key(&name) && self.0.bucket.size(&name).await?.is_some() {
                    let (layout, whole) = self.fetch_whole(info).await?;
                    let seal = keys.seal(info.domain, info.id, IfAbsent::Make).await?;
                    let reseal = move || Layout::rewrite(&layout, &whole, &layout.live, &seal);
                    let parts = Workers::All.compute(reseal).await;
                    bucket.put(&name, parts.map_err(|problem| Error::malformed(&name, problem))?).await?;
                }
                Ok::<_, Error>(info.bytes)
            }
        });
        let mut copies = stream::iter(copies.collect::<Vec<_>>()).buffer_unordered(3);
        while let Some(bytes) = copies.try_next().await? {
            done += bytes;
            progress(done, total);
        }
        let names = self.list_records("").await?;
        for name in &names {
            if let Some(bytes) = self.get_record(name).await? {
                let object = format!("records/{name}");
                bucket.put(&object, [wrap(keys.for_records().await?, &object, &bytes)]).await?;
            }
        }
        for (object, _) in bucket.list("records").await? {
            if names.binary_search_by_key(&&object["records/".len()..], String::as_str).is_err() {
                bucket.delete(&object).await?;
            }
        }
        // Last, so that a store cannot be opened on half a copy.
        begin_term(&bucket, &keys, 0, &identity).await
    }
}
