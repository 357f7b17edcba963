//! Saved machines that starts restore, one folder each. A template is never overwritten, and its key holds
//! everything that it depends on, so a stale one is simply never asked for.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::SystemTime;

use parking_lot::Mutex;
use slipway_blockstore::Root;
use slipway_images::Kernel;
use slipway_vmm::{Machine, Shape, WorkingSet};
use tokio::sync::OwnedMutexGuard;

use crate::{Control, Error, Result, home};

/// Each takes about 100 MiB of disk. The one that has gone unused the longest makes way.
const MOST: usize = 24;
const WORKING_SET: &str = "working-set";

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Key(String);

impl Key {
    pub(crate) fn name(&self) -> &str {
        &self.0
    }
}

pub(crate) struct Templates {
    folder: PathBuf,
    build: String,
    /// Begins the name of each template that this build of slipway made with the kernel in use.
    prefix: Mutex<String>,
    last_used: Mutex<HashMap<Key, SystemTime>>,
    /// As read from each template's folder, if it has one there.
    working_sets: Mutex<HashMap<Key, Option<WorkingSet>>>,
    turns: Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>,
}

impl Templates {
    /// Removes what other builds, other editions and unfinished saves left.
    pub(crate) fn open_folder(folder: PathBuf, edition: Option<&str>) -> Result<Self> {
        let build = build_id()?;
        let prefix = prefix(&build, edition);
        let mut last_used = HashMap::new();
        for name in home::names(&folder)? {
            let path = folder.join(&name);
            match path.metadata().and_then(|about| about.modified()) {
                Ok(made) if name.starts_with(&prefix) => drop(last_used.insert(Key(name), made)),
                _ => std::fs::remove_dir_all(&path).map_err(Error::file("removing", &path))?,
            }
        }
        Ok(Self {
            folder,
            build,
            prefix: Mutex::new(prefix),
            last_used: Mutex::new(last_used),
            working_sets: Mutex::default(),
            turns: Mutex::default(),
        })
    }

    /// One that a start was still making when the edition changed does not count.
    pub(crate) fn has(&self, name: &str) -> bool {
        let is_current = name.starts_with(&*self.prefix.lock());
        is_current && self.last_used.lock().contains_key(&Key(name.into()))
    }

    /// Gives those that it removed.
    pub(crate) fn keep_only_those_of(&self, edition: Option<&str>) -> Vec<Key> {
        let prefix = prefix(&self.build, edition);
        let stale: Vec<Key> =
            self.last_used.lock().keys().filter(|key| !key.0.starts_with(&prefix)).cloned().collect();
        *self.prefix.lock() = prefix;
        stale.iter().for_each(|key| self.remove(key));
        stale
    }

    /// Counts a use of a template. False if there is none.
    pub(crate) fn touch(&self, key: &Key) -> bool {
        self.last_used.lock().get_mut(key).map(|used| *used = SystemTime::now()).is_some()
    }

    /// Waits until nobody else is making `name`.
    pub(crate) async fn turn(&self, name: &str) -> OwnedMutexGuard<()> {
        let queue = {
            let mut turns = self.turns.lock();
            turns.retain(|_, queue| queue.strong_count() > 0);
            let queue = turns.get(name).and_then(Weak::upgrade).unwrap_or_default();
            turns.insert(name.into(), Arc::downgrade(&queue));
            queue
        };
        queue.lock_owned().await
    }

    /// The state and the memory.
    pub(crate) fn open(&self, key: &Key) -> Result<(File, File)> {
        files(&self.folder.join(&key.0), |path| File::open(path))
    }

    /// The pages that a start from this template goes on to use.
    pub(crate) fn working_set(&self, key: &Key) -> Option<WorkingSet> {
        let read =
            || serde_json::from_slice(&std::fs::read(self.folder.join(&key.0).join(WORKING_SET)).ok()?).ok();
        self.working_sets.lock().entry(key.clone()).or_insert_with(read).clone()
    }

    pub(crate) fn set_working_set(&self, key: &Key, pages: WorkingSet) -> Result<()> {
        home::write_private(&self.folder.join(&key.0).join(WORKING_SET), &serde_json::to_vec(&pages)?)?;
        self.working_sets.lock().insert(key.clone(), Some(pages));
        Ok(())
    }

    /// Leaves the machine paused.
    pub(crate) async fn save(&self, key: &Key, machine: &Machine) -> Result<()> {
        let draft =
            tempfile::tempdir_in(&self.folder).map_err(Error::file("making a folder in", &self.folder))?;
        let (state, memory) = files(draft.path(), |path| File::create_new(path))?;
        machine.save(state, memory).await?;
        let (state, memory) = files(draft.path(), |path| File::open(path))?;
        let folder = self.folder.join(&key.0);
        // Memory has no checksum, so a template gets its name only once a power cut cannot tear it.
        tokio::task::spawn_blocking(move || {
            let publish = || {
                state.sync_all().and(memory.sync_all()).and_then(|()| std::fs::rename(draft.path(), &folder))
            };
            publish().map_err(Error::file("writing", &folder))
        })
        .await??;
        let oldest = {
            let mut last_used = self.last_used.lock();
            last_used.insert(key.clone(), SystemTime::now());
            last_used
                .iter()
                .min_by_key(|(_, used)| **used)
                .map(|(key, _)| key.clone())
                .filter(|_| last_used.len() > MOST)
        };
        oldest.inspect(|oldest| self.remove(oldest));
        Ok(())
    }

    pub(crate) fn remove_named(&self, name: &str) {
        self.remove(&Key(name.into()));
    }

    /// Machines that were restored from it keep their mapping.
    pub(crate) fn remove(&self, key: &Key) {
        self.last_used.lock().remove(key);
        self.working_sets.lock().remove(key);
        if let Err(error) = home::if_present(std::fs::remove_dir_all(self.folder.join(&key.0))) {
            tracing::warn!("removing the template {}: {error}", key.0);
        }
    }
}

fn prefix(build: &str, edition: Option<&str>) -> String {
    format!("{build}{}-", edition.unwrap_or_default())
}

fn files(folder: &Path, open: fn(&Path) -> std::io::Result<File>) -> Result<(File, File)> {
    let open = |path: PathBuf| open(&path).map_err(Error::file("opening", &path));
    Ok((open(folder.join("state"))?, open(folder.join("memory"))?))
}

/// The first pages of an ELF file hold the linker's hash of all of it.
fn build_id() -> Result<String> {
    let (program, mut head) = (Path::new("/proc/self/exe"), Vec::new());
    File::open(program)
        .and_then(|file| file.take(1 << 16).read_to_end(&mut head))
        .map_err(Error::file("reading", program))?;
    Ok(blake3::hash(&head).to_hex()[..12].to_owned())
}

impl Control {
    /// `disk` is the root that the template has mounted, if any.
    pub(crate) fn template_key(&self, kernel: &Kernel, shape: Shape, disk: Option<Root>) -> Result<Key> {
        let disk = disk.map(|root| root.to_string()).unwrap_or_default();
        let hash =
            blake3::hash(format!("{}\n{}\n{disk}", self.launcher()?.fingerprint(), kernel.id).as_bytes());
        Ok(Key(format!(
            "{}{}x{}-{}",
            prefix(&self.templates.build, kernel.edition.as_deref()),
            shape.vcpus,
            shape.memory_mib,
            &hash.to_hex()[..24]
        )))
    }
}
