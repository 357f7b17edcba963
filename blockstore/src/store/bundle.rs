//! An image that was packed ahead of time, which any store can take in with little more than hard links.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::keys::IfAbsent;
use super::packs::{malformed, object_name};
use super::{
    Bucket, Config, Figures, MemoryCatalog, PackInfo, Store, Stored, Ticket, Workers, Writer, blocking,
};
use crate::format::pack::Layout;
use crate::format::seal::Seal;
use crate::format::{self, Magic};
use crate::{Domain, Error, Result, Root};

const MAGIC: &Magic = b"SWBNDL";

/// A folder with an image's packs, their cache files, and their part of the dedup index.
#[derive(Debug, Serialize, Deserialize)]
pub struct Bundle {
    root: Root,
    /// Each pack, and the name of its cache file.
    packs: Vec<(PackInfo, PathBuf)>,
    index: Option<PathBuf>,
}

impl Bundle {
    /// Packs a raw image into `folder`, which must be new or empty. This blocks, and uses every core.
    pub fn build(raw: &Path, folder: &Path) -> Result<Root> {
        let file = File::open(raw).map_err(Error::file("opening", raw))?;
        let build = || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            runtime.map_err(Error::system("starting a runtime"))?.block_on(Self::pack(file, folder))
        };
        // A thread of its own, since the caller's may belong to another runtime.
        std::thread::scope(|scope| scope.spawn(build).join())
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    async fn pack(file: File, folder: &Path) -> Result<Root> {
        let mut config = Config::new(folder, Bucket::folder(folder)?);
        (config.cache_bytes, config.reserve_bytes) = (u64::MAX, 0);
        let store = Store::load(config, Arc::new(MemoryCatalog::default())).await?;
        // A bundle has no owner, so nobody can take it over.
        store.0.term.get_or_init(|| 0);
        let base = Root::empty(super::import::size_of_file(&file)?)?;
        let root =
            Writer::new(&store, Domain::PUBLIC, base, Workers::All, true).import(file, drop).await?.root;
        store.close().await;
        let inside = |path: &Path| path.strip_prefix(folder).unwrap_or(path).to_owned();
        let mut packs = Vec::new();
        for pack in store.list_packs(None).await? {
            let Some(entry) = store.0.cache.get(pack.info.id).filter(|entry| entry.is_complete()) else {
                return Err(Error::file("writing the cache files in", folder)(
                    std::io::ErrorKind::StorageFull.into(),
                ));
            };
            let synced = File::open(entry.path()).and_then(|file| file.sync_all());
            synced.map_err(Error::file("syncing", entry.path()))?;
            packs.push((pack.info, inside(entry.path())));
        }
        let index =
            store.0.index.seal(Domain::PUBLIC).map_err(Error::file("writing the index in", folder))?;
        let bundle = Self { root, packs, index: index.as_deref().map(inside) };
        let path = folder.join("bundle");
        super::publish(&path, &format::encode(MAGIC, &bundle)).map_err(Error::file("writing", &path))?;
        Ok(root)
    }

    /// Reads a bundle's description. This blocks.
    pub fn open(folder: &Path) -> Result<Self> {
        let path = folder.join("bundle");
        let bytes = fs::read(&path).map_err(Error::file("reading", &path))?;
        Ok(format::decode(MAGIC, &bytes).map_err(|problem| Error::malformed(path.display(), problem))?.0)
    }

    pub fn root(&self) -> Root {
        self.root
    }
}

impl Store {
    /// Takes a bundle into the public domain, and into the cache. Doing so again changes nothing.
    pub async fn adopt(&self, folder: &Path) -> Result<Stored> {
        let path = folder.to_owned();
        let bundle = blocking(move || Bundle::open(&path)).await?;
        let mut ticket = Ticket::new();
        let ids: Vec<_> = bundle.packs.iter().map(|(info, _)| info.id).collect();
        let mut pinned = ticket.pin(self, &[], &ids).await?;
        let absent = bundle
            .packs
            .iter()
            .map(|(info, _)| *info)
            .filter(|info| !pinned.iter().any(|has| has.id == info.id));
        let mut absent: Vec<_> = absent.collect();
        if !absent.is_empty() {
            for listed in
                self.list_packs(Some(Domain::PUBLIC)).await?.into_iter().filter(|pack| pack.condemned)
            {
                self.delete_pack(listed.info).await?;
            }
            // A new name, which a slow collector of an earlier adoption cannot delete.
            let generation = self.0.catalog.next_generation(0).await.map_err(Error::Catalog)?;
            absent.iter_mut().for_each(|info| info.generation = generation);
            pinned.extend(ticket.pin(self, &absent, &[]).await?);
        }

        let mut figures = Figures::default();
        let mut linked = None;
        for (info, _) in &bundle.packs {
            let listed =
                *pinned.iter().find(|listed| listed.id == info.id).ok_or(Error::UnknownPack(info.id))?;
            let new = absent.iter().any(|absent| absent.id == info.id);
            if new || self.0.bucket.size(&object_name(&listed)).await?.is_none() {
                linked = self.place_pack(folder.join(object_name(info)), listed).await?.or(linked);
                figures.stored_bytes += info.bytes;
            }
        }
        let (store, folder, root) = (self.clone(), folder.to_owned(), bundle.root);
        blocking(move || {
            // The link, and the folders that were made for it.
            for path in linked.iter().flat_map(|path: &PathBuf| path.ancestors().take(3)) {
                super::sync_parent(path).map_err(Error::file("syncing", path))?;
            }
            for (info, name) in &bundle.packs {
                let source = folder.join(name);
                store.0.cache.link(&source, info.id, info.blocks).map_err(Error::file("linking", &source))?;
            }
            let indexed = store.0.index.packs(Domain::PUBLIC);
            if let Some(name) = bundle.index.filter(|_| !ids.iter().all(|id| indexed.contains(id))) {
                let source = folder.join(name);
                store.0.index.link(Domain::PUBLIC, &source).map_err(Error::file("linking", &source))?;
            }
            Ok::<_, Error>(())
        })
        .await?;
        Ok(Stored { root, figures, ticket })
    }

    /// Puts a bundle's pack in the bucket. Gives its path if that was done by a link, which is not synced yet.
    async fn place_pack(&self, source: PathBuf, info: PackInfo) -> Result<Option<PathBuf>> {
        self.still_owner().await?;
        let name = object_name(&info);
        let seal = self.0.keys.seal(info.domain, info.id, IfAbsent::Make).await?;
        let target = self.0.bucket.path(&name).filter(|_| !seal.is_encrypted());
        let link = target.clone();
        let parts = blocking(move || {
            if let Some((link, folder)) = link.as_ref().and_then(|link| Some((link, link.parent()?)))
                && fs::hard_link(&source, link)
                    .or_else(|_| fs::create_dir_all(folder).and_then(|()| fs::hard_link(&source, link)))
                    .is_ok()
            {
                return Ok(None);
            }
            let whole = fs::read(&source).map_err(Error::file("reading", &source))?;
            if !seal.is_encrypted() {
                return Ok(Some(vec![whole.into()]));
            }
            let layout = Layout::parse(Seal::new(None, &info.id.0), &whole).map_err(malformed(info))?;
            layout.rewrite(&whole, &layout.live, &seal).map(Some).map_err(malformed(info))
        });
        match parts.await? {
            Some(parts) => self.0.bucket.put(&name, parts).await.map(|()| None),
            None => Ok(target),
        }
    }
}
