//! What sandboxes boot: the kernel, the initramfs with the agent, and root images.
//!
//! Each is built on first use, without root, and kept in a cache that homes and processes share. The only
//! prerequisite is mmdebstrap.

mod archive;
mod built_in;
mod cache;
mod debian;
mod edition;
mod error;
mod ext4;
mod import;
mod job;
mod kernel;
mod oci;
mod progress;
mod reference;
mod registry;
mod socks;
mod tree;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{env, io};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::net::UnixListener;

pub use crate::built_in::{Built, BuiltIn};
use crate::cache::Cache;
use crate::debian::Tools;
pub use crate::edition::{Choice, Edition, Editions, Source};
use crate::error::At;
pub use crate::error::Error;
pub use crate::import::Imported;
use crate::job::Job;
pub use crate::kernel::{Emulator, Kernel, RUNNER};
use crate::progress::Task;
pub use crate::progress::{Progress, Step};
pub use crate::reference::Reference;
pub use crate::registry::{Credentials, Pull};

/// Exists only in the emulated host, and leads to [`Images::serve`] outside it.
pub const BUILDER_SOCKET: &str = "/run/slipway-emulated-host/builder";

/// The most that an image's files, or the archive that holds them, may add up to.
pub const MAX_IMAGE_BYTES: u64 = 64 << 30;

/// How the operator wants Debian and registries reached.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// The URL of an HTTP proxy.
    pub proxy: Option<String>,
    /// Certificate authorities, in PEM.
    pub ca_file: Option<PathBuf>,
    /// The URL of a Debian mirror. It also becomes the built-in images' apt source.
    pub mirror: Option<String>,
    pub resolver: slipway_net::Resolver,
}

/// What an image's commands get unless they ask otherwise.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Defaults {
    /// `NAME` or `UID`, optionally with `:GROUP`.
    pub user: String,
    pub cwd: String,
    pub env: Vec<(String, String)>,
}

/// `SLIPWAY_CACHE`, or `slipway` in the XDG cache folder.
pub fn default_cache() -> Result<PathBuf, Error> {
    let folder = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    folder("SLIPWAY_CACHE")
        .or_else(|| Some(folder("XDG_CACHE_HOME")?.join("slipway")))
        .or_else(|| Some(folder("HOME")?.join(".cache/slipway")))
        .ok_or(Error::NoCache)
}

/// Gets things from the cache, building them if need be. A build carries on if its future is dropped.
#[derive(Clone)]
pub struct Images(Arc<Builder>);

/// The blocking half of [`Images`].
struct Builder {
    /// An edition's, or else the shared one.
    cache: Cache,
    shared: PathBuf,
    settings: Settings,
}

impl Images {
    pub fn new(cache: impl Into<PathBuf>, settings: Settings) -> Self {
        let folder = cache.into();
        let folder = std::path::absolute(&folder).unwrap_or(folder);
        let cache =
            Cache { folder: folder.clone(), read_only: Path::new(BUILDER_SOCKET).exists(), pinned: false };
        Self(Arc::new(Builder { cache, shared: folder, settings }))
    }

    /// The shared cache.
    pub fn cache(&self) -> &Path {
        &self.0.shared
    }

    /// The name of the edition that this gets things from.
    pub fn edition(&self) -> Option<&str> {
        self.0.edition()
    }

    /// The kernel's release, unless it has yet to be fetched.
    pub fn fetched_release(&self) -> Option<String> {
        self.0.fetched_release()
    }

    pub async fn kernel(&self, progress: Progress) -> Result<Kernel, Error> {
        self.run(Job::Kernel, progress).await
    }

    pub async fn built_in(&self, image: BuiltIn, progress: Progress) -> Result<Built, Error> {
        self.run(Job::BuiltIn(image), progress).await
    }

    /// A built-in image as a sparse ext4 file, which must not be changed.
    pub async fn built_in_disk(&self, image: BuiltIn, progress: Progress) -> Result<PathBuf, Error> {
        self.run(Job::BuiltInDisk(image), progress).await
    }

    /// Turns a root tar, a tar of an OCI layout or the output of `docker save` into the new sparse ext4 file
    /// `disk`. Each may be compressed with gzip or zstd. Temporary files go beside `disk`.
    pub async fn import(&self, archive: &Path, disk: &Path, progress: Progress) -> Result<Imported, Error> {
        let absolute = |path| std::path::absolute(path).at("finding", path);
        self.run(Job::Import { archive: absolute(archive)?, disk: absolute(disk)? }, progress).await
    }

    /// Downloads an image into the new file `archive`, for [`import`](Self::import), which verifies it.
    pub async fn pull(&self, pull: Pull, archive: &Path, progress: Progress) -> Result<(), Error> {
        registry::pull(pull, &self.0.settings, archive, &progress.task("the image")).await
    }

    /// What a benchmark boots Firecracker with: [`RUNNER`] and the modules for its devices.
    pub async fn peer_initramfs(&self, progress: Progress) -> Result<PathBuf, Error> {
        let builder = self.0.clone();
        blocking(move || builder.peer_initramfs(&progress.task("the peer's guest"))).await
    }

    pub async fn emulator(&self, progress: Progress) -> Result<Emulator, Error> {
        let builder = self.0.clone();
        blocking(move || builder.emulator(&progress.task("the emulated host"))).await
    }

    /// Builds for whoever connects, until this is dropped or the listener fails.
    pub async fn serve(&self, listener: UnixListener) -> io::Error {
        loop {
            let answer = match listener.accept().await {
                Ok((stream, _)) => job::answer(self.0.clone(), stream),
                Err(error) => return error,
            };
            tokio::spawn(async move {
                if let Err(error) = answer.await {
                    tracing::warn!(error = Error::chain(&error), "a build's result was not delivered");
                }
            });
        }
    }

    async fn run<T: DeserializeOwned>(&self, job: Job, progress: Progress) -> Result<T, Error> {
        let result = match job.clone().run_here(self.0.clone(), progress.clone()).await {
            Err(Error::NotCached(_)) => job.run_outside(&self.0, progress).await,
            result => result,
        };
        serde_json::from_value(result?).map_err(job::malformed)
    }
}

impl Builder {
    /// For the edition in this folder, or for the shared cache.
    fn of_edition(&self, folder: Option<PathBuf>) -> Arc<Self> {
        let (pinned, shared) = (folder.is_some(), self.shared.clone());
        let cache =
            Cache { folder: folder.unwrap_or(shared.clone()), read_only: self.cache.read_only, pinned };
        Arc::new(Self { cache, shared, settings: self.settings.clone() })
    }

    fn edition(&self) -> Option<&str> {
        self.cache.folder.file_name().filter(|_| self.cache.pinned)?.to_str()
    }

    fn tools(&self, name: &str, packages: &str, task: &Task) -> Result<Tools, Error> {
        let recipe = [debian::SUITE.as_bytes(), packages.as_bytes()];
        let extract = |out: &Path| debian::extract(&self.settings, packages, out, task).map(drop);
        self.cache.fetched(name, &recipe, task, extract).map(Tools)
    }
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|error| Error::Builder(format!("a build ended: {error}")))?
}
