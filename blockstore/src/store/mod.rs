//! The daemon's half: the bucket, the catalog, the cache, and the volumes that save into them.

mod activity;
mod bucket;
mod bundle;
mod cache;
mod catalog;
mod check;
mod collect;
mod compact;
mod fill;
mod hydrate;
mod import;
mod index;
mod keys;
mod memory_catalog;
mod overlays;
mod ownership;
mod pack_builder;
mod packs;
mod probe;
mod reader;
mod records;
mod save;
mod session;
mod space;
mod startup;
mod tree;
mod volume;
mod writer;

use std::fs;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

pub use self::activity::{Activity, OpenVolume, Requests};
pub use self::bucket::{Access, Bucket};
pub use self::bundle::Bundle;
use self::cache::Cache;
pub use self::catalog::{Catalog, HostId, ListedPack, PackInfo, SaveId, Ticket};
pub use self::check::{Checked, Stats};
pub use self::collect::Collected;
pub use self::hydrate::{Hydration, HydrationState};
use self::index::Index;
use self::keys::Keys;
pub use self::memory_catalog::MemoryCatalog;
use self::overlays::Overlays;
use self::packs::Packs;
pub use self::reader::Reader;
pub use self::save::{Frozen, SaveOptions, Saved, Turn};
use self::space::Reserve;
pub use self::volume::{Status, Volume};
pub use self::writer::{Figures, Stored, Writer};
use crate::files::Files;
use crate::format::ids::{PACK_BLOCKS, random};
use crate::format::{self, Magic};
use crate::{BLOCK_SIZE, Error, Result, Witness};

/// How a store is set up. Start from [`Config::new`].
#[derive(Clone)]
#[non_exhaustive]
pub struct Config {
    /// For overlays, the cache and the index. One store at a time may use it.
    pub folder: PathBuf,
    pub bucket: Bucket,
    /// The master key, in hex. It is made on first use, unless the bucket already has one.
    pub key_file: PathBuf,
    /// Encrypt a folder bucket too. A remote one always is.
    pub encrypt: bool,
    /// The bound on the cache.
    pub cache_bytes: u64,
    /// A disk's writes wait while it has this much unsaved. It asks for a save at half.
    pub unsaved_bytes: u64,
    /// Space that is set aside, and given up when a save or a collection finds the host's disk full.
    pub reserve_bytes: u64,
    /// How much data goes in a pack, at most 64 MiB.
    pub pack_bytes: u64,
    /// Fetch the rest of an attached disk in the background.
    pub hydrate: bool,
    /// Store what a start read, to fetch it at once the next time. On by default for a remote bucket.
    pub startup_sets: bool,
    /// How long hydration waits after a cold start, or for any disk in a folder, unless it is hurried.
    pub head_start: Duration,
    /// How long a read retries missing or altered data before it fails. A Disk waits out an outage however
    /// long it is; a [`Reader`] waits this long.
    pub patience: Duration,
    /// A save that is not committed in this time loses its protection from collection, and fails.
    pub save_limit: Duration,
    pub witness: Option<Arc<dyn Witness>>,
}

impl Config {
    pub fn new(folder: impl Into<PathBuf>, bucket: Bucket) -> Self {
        let folder = folder.into();
        Self {
            key_file: folder.join("master.key"),
            encrypt: false,
            cache_bytes: 32 << 30,
            unsaved_bytes: 16 << 30,
            reserve_bytes: 128 << 20,
            pack_bytes: u64::from(PACK_BLOCKS) * BLOCK_SIZE,
            hydrate: true,
            startup_sets: bucket.is_remote(),
            head_start: Duration::from_secs(3),
            patience: Duration::from_secs(10),
            save_limit: Duration::from_secs(24 * 3600),
            witness: None,
            folder,
            bucket,
        }
    }
}

/// One host's view of the store. Clones share it.
#[derive(Clone)]
pub struct Store(Arc<Inner>);

struct Inner {
    config: Config,
    host: HostId,
    /// The term in which the bucket was first seen to be this catalog's.
    term: OnceLock<u64>,
    bucket: Bucket,
    catalog: Arc<dyn Catalog>,
    keys: Keys,
    packs: Packs,
    cache: Arc<Cache>,
    index: Index,
    nodes: tree::Nodes,
    overlays: Overlays,
    reserve: Reserve,
    traffic: hydrate::Traffic,
    reads: activity::ReadCounts,
    upload_lanes: pack_builder::Lanes,
    startup_loads: startup::Loads,
}

impl Store {
    /// Opens the store, and claims its bucket if nobody has. It refuses a bucket that belongs to another
    /// catalog. Once it holds packs, it opens during an outage too.
    pub async fn open(config: Config, catalog: Arc<dyn Catalog>) -> Result<Self> {
        let store = Self::load(config, catalog).await?;
        store.claim().await?;
        store.disown_former_overlays().await?;
        Ok(store)
    }

    async fn load(config: Config, catalog: Arc<dyn Catalog>) -> Result<Self> {
        let store = blocking(move || {
            let files = Files(config.witness.clone());
            let host = prepare(&config.folder)?;
            let bucket = config.bucket.watched(files.clone());
            let inner = Inner {
                host,
                term: OnceLock::new(),
                keys: Keys::new(bucket.clone(), config.key_file.clone(), config.encrypt),
                packs: Packs::default(),
                cache: Cache::open(config.folder.join("cache"), config.cache_bytes, files.clone())?,
                index: Index::open(config.folder.join("index"))?,
                nodes: tree::Nodes::default(),
                overlays: Overlays::open(config.folder.join("overlays"), files)?,
                reserve: Reserve::new(&config.folder, config.reserve_bytes),
                traffic: hydrate::Traffic::new(bucket.is_remote()),
                reads: activity::ReadCounts::default(),
                upload_lanes: pack_builder::Lanes::default(),
                startup_loads: startup::Loads::default(),
                bucket,
                catalog,
                config,
            };
            Ok::<_, Error>(Self(Arc::new(inner)))
        })
        .await?;
        // No save of an earlier run on this host can still commit.
        store.0.catalog.release_host(store.0.host).await.map_err(Error::Catalog)?;
        Ok(store)
    }

    /// Records what is cached, so that the next run need not fetch it again. Skipping this loses no data.
    pub async fn close(&self) {
        let cache = self.0.cache.clone();
        blocking(move || cache.persist()).await;
    }

    /// Empties the cache, and gives the bytes freed. Open disks fetch again what they need.
    pub async fn evict(&self) -> Result<u64> {
        self.0.packs.forget_all();
        self.0.nodes.forget_all();
        let cache = self.0.cache.clone();
        Ok(blocking(move || cache.evict_where(cache::Eviction::Space, |_| true)).await)
    }
}

impl std::fmt::Debug for Store {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Store").field("folder", &self.0.config.folder).finish_non_exhaustive()
    }
}

/// Makes the store's folders on first use, and gives this host's id.
fn prepare(folder: &Path) -> Result<HostId> {
    const MAGIC: &Magic = b"SWHOST";
    let path = folder.join("host");
    if let Some(id) = read_mark(MAGIC, &path)? {
        return Ok(HostId(id));
    }
    for name in ["cache", "index", "overlays"] {
        let path = folder.join(name);
        fs::DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&path)
            .map_err(Error::file("making", &path))?;
    }
    let id = i64::from_le_bytes(random());
    publish(&path, &format::encode(MAGIC, &id)).map_err(Error::file("writing", &path))?;
    sync_parent(folder).map_err(Error::file("syncing the parent of", folder))?;
    Ok(HostId(id))
}

/// The checked value in a file, if there is such a file.
fn read_mark<T: serde::de::DeserializeOwned>(magic: &Magic, path: &Path) -> Result<Option<T>> {
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(None),
        bytes => bytes.map_err(Error::file("reading", path))?,
    };
    let (value, _) =
        format::decode(magic, &bytes).map_err(|problem| Error::malformed(path.display(), problem))?;
    Ok(Some(value))
}

/// Makes a private, read-only file, whole and durable. It never replaces one.
fn publish(path: &Path, bytes: &[u8]) -> std::io::Result<()> {
    use std::io::Write;
    use std::os::unix::fs::OpenOptionsExt;
    let draft = path.with_extension(hex::encode(random::<8>()));
    let mut file = fs::File::options().write(true).create_new(true).mode(0o400).open(&draft)?;
    let linked =
        file.write_all(bytes).and_then(|()| file.sync_all()).and_then(|()| fs::hard_link(&draft, path));
    fs::remove_file(draft)?;
    linked.and_then(|()| sync_parent(path))
}

fn sync_parent(path: &Path) -> std::io::Result<()> {
    let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty());
    fs::File::open(parent.unwrap_or(Path::new(".")))?.sync_all()
}

/// The names in a folder.
fn names_in(folder: &Path) -> Result<Vec<String>> {
    let entries = fs::read_dir(folder).and_then(Iterator::collect::<std::io::Result<Vec<_>>>);
    let entries = entries.map_err(Error::file("listing", folder))?;
    Ok(entries.iter().filter_map(|entry| entry.file_name().into_string().ok()).collect())
}

/// Waits for a task that nobody cancels. At shutdown the runtime drops the waiter too.
async fn joined<T>(task: tokio::task::JoinHandle<T>) -> T {
    match task.await.map_err(tokio::task::JoinError::try_into_panic) {
        Ok(value) => value,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        Err(Err(_)) => std::future::pending().await,
    }
}

/// Starts `work`, which waits for files, on another thread.
fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> impl Future<Output = T> {
    joined(tokio::task::spawn_blocking(work))
}

/// Who hashes and compresses.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Workers {
    /// Every core, for work that someone waits for.
    All,
    /// Half of the cores at a low priority, so that guests hardly notice.
    Background,
}

impl Workers {
    /// Starts `work`, which may use rayon.
    fn run<T: Send + 'static, F: FnOnce() -> T + Send + 'static>(
        self,
        work: F,
    ) -> tokio::sync::oneshot::Receiver<T> {
        static BACKGROUND: OnceLock<rayon::ThreadPool> = OnceLock::new();
        let (sender, receiver) = tokio::sync::oneshot::channel();
        let work = move || drop(sender.send(work()));
        match self {
            Self::All => rayon::spawn(work),
            Self::Background => BACKGROUND.get_or_init(background_pool).spawn(work),
        }
        receiver
    }

    async fn compute<T: Send + 'static>(self, work: impl FnOnce() -> T + Send + 'static) -> T {
        self.run(work).await.expect("a panic in rayon aborts")
    }
}

fn background_pool() -> rayon::ThreadPool {
    rayon::ThreadPoolBuilder::new()
        .num_threads(std::thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(2)))
        .thread_name(|_| "background-save".into())
        .start_handler(|_| _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), 10))
        .build()
        .expect("threads can be started")
}
