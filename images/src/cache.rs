//! The folder of built things, shared between homes and processes.
//!
//! An entry is a folder named for its recipe. It appears whole and synced, or not at all, and never changes
//! afterwards. Of several processes that want a missing entry, one builds it while the others wait.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use crate::error::{At, Error};
use crate::progress::Task;

pub(crate) struct Cache {
    pub(crate) folder: PathBuf,
    /// Locks do not reach out of the emulated host, so nothing is built there.
    pub(crate) read_only: bool,
    /// It is an edition's.
    pub(crate) pinned: bool,
}

impl Cache {
    /// As [`Cache::entry`], for what comes from Debian. An edition has one of each, whatever the recipe.
    pub(crate) fn fetched(
        &self,
        name: &str,
        recipe: &[&[u8]],
        task: &Task,
        build: impl FnOnce(&Path) -> Result<(), Error>,
    ) -> Result<PathBuf, Error> {
        self.named(self.fetched_name(name, recipe), task, build)
    }

    pub(crate) fn fetched_name(&self, name: &str, recipe: &[&[u8]]) -> String {
        if self.pinned { name.into() } else { entry_name(name, recipe) }
    }

    /// The entry for a recipe, which must hold everything that `build`'s result depends on.
    pub(crate) fn entry(
        &self,
        name: &str,
        recipe: &[&[u8]],
        task: &Task,
        build: impl FnOnce(&Path) -> Result<(), Error>,
    ) -> Result<PathBuf, Error> {
        self.named(entry_name(name, recipe), task, build)
    }

    fn named(
        &self,
        name: String,
        task: &Task,
        build: impl FnOnce(&Path) -> Result<(), Error>,
    ) -> Result<PathBuf, Error> {
        let entry = self.folder.join(&name);
        if entry.exists() {
            return Ok(entry);
        }
        if self.read_only {
            return Err(Error::NotCached(name));
        }

        let work = self.folder.join("building");
        fs::create_dir_all(&work).at("creating", &work)?;
        let lock_path = work.join(format!("{name}.lock"));
        let lock = File::create(&lock_path).at("creating", &lock_path)?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => {
                task.step("waiting for another build of it", 0);
                lock.lock()
            }
            result => result.map_err(io::Error::from),
        }
        .at("locking", &lock_path)?;
        if entry.exists() {
            return Ok(entry);
        }

        // A builder that was killed can leave a child behind, still writing. So each attempt has a folder of
        // its own, and what one removal misses is left to the next.
        let attempts = work.join(&name);
        let _ = fs::remove_dir_all(&attempts);
        let partial = attempts.join(std::process::id().to_string());
        fs::create_dir_all(&attempts).and_then(|()| fs::create_dir(&partial)).at("creating", &partial)?;
        let result = build(&partial)
            .and_then(|()| sync_tree(&partial).at("syncing", &partial))
            .and_then(|()| fs::rename(&partial, &entry).at("renaming", &partial));
        let _ = fs::remove_dir_all(&attempts);
        result.map(|()| entry)
    }
}

fn entry_name(name: &str, recipe: &[&[u8]]) -> String {
    format!("{name}-{}", fingerprint(recipe))
}

pub(crate) fn fingerprint(parts: &[&[u8]]) -> String {
    let mut hasher = blake3::Hasher::new();
    for part in parts {
        hasher.update(&part.len().to_le_bytes()).update(part);
    }
    hasher.finalize().to_hex()[..16].to_owned()
}

/// One `syncfs` costs less than an `fsync` for each of a tree's thousands of files.
pub(crate) fn sync_tree(folder: &Path) -> io::Result<()> {
    Ok(rustix::fs::syncfs(File::open(folder)?)?)
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;
    use crate::Progress;

    #[test]
    fn each_recipe_is_built_once_and_a_failure_leaves_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache { folder: folder.path().into(), read_only: false, pinned: false };
        let task = Progress::none().task("thing");
        let failed = cache.entry("thing", &[b"a"], &task, |out| {
            fs::write(out.join("half"), "").unwrap();
            Err(Error::NoCache)
        });
        assert!(failed.is_err());

        let builds = AtomicUsize::new(0);
        let get = |recipe: &[u8]| {
            let build = |out: &Path| {
                builds.fetch_add(1, Ordering::Relaxed);
                fs::write(out.join("whole"), recipe).at("writing", out)
            };
            let entry = cache.entry("thing", &[recipe], &task, build).unwrap();
            assert_eq!(fs::read_dir(&entry).unwrap().count(), 1);
            assert_eq!(fs::read(entry.join("whole")).unwrap(), recipe);
        };
        std::thread::scope(|scope| {
            for recipe in [b"a", b"a", b"b", b"a", b"b", b"a"] {
                scope.spawn(|| get(recipe));
            }
        });
        assert_eq!(builds.into_inner(), 2);
    }
}
