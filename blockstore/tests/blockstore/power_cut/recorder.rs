//! A log of all that the store does to its files, and what a power cut at any point in it could leave.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use object_store::memory::InMemory;
use parking_lot::Mutex;
use slipway_blockstore::{Event, MemoryCatalog, Witness};

use super::{Promises, SECTOR};
use crate::harness::Random;

/// What is durable by itself: the bucket and the database, and what callers have been promised.
pub(super) struct World {
    pub(super) bucket: InMemory,
    pub(super) catalog: MemoryCatalog,
    pub(super) promises: Arc<Promises>,
}

/// Files and folders go by their inode numbers.
pub(super) enum Step {
    Named { folder: u64, path: PathBuf, file: Option<u64> },
    Wrote { file: u64, offset: u64, bytes: Vec<u8>, durable: bool },
    Synced { file: u64, began: usize },
    World(World),
}

#[derive(Default)]
pub(super) struct Recorder {
    pub(super) steps: Mutex<Vec<Step>>,
    /// Kept open, so that no inode number is used twice.
    files: Mutex<HashMap<u64, File>>,
    pub(super) bucket: Arc<InMemory>,
    pub(super) catalog: Arc<MemoryCatalog>,
    pub(super) promises: Mutex<Arc<Promises>>,
}

impl Recorder {
    /// The bucket and the catalog change only on the test's one async thread, where this is called too.
    pub(super) fn note_world(&self) {
        let promises = self.promises.lock().clone();
        let world = World { bucket: self.bucket.fork(), catalog: self.catalog.backup(), promises };
        self.steps.lock().push(Step::World(world));
    }
}

impl Witness for Recorder {
    fn now(&self) -> u64 {
        self.steps.lock().len() as u64
    }

    fn saw(&self, event: Event<'_>) {
        let inode = |file: &File| file.metadata().unwrap().ino();
        let named = |path: &Path, file| Step::Named {
            folder: path.parent().unwrap().metadata().unwrap().ino(),
            path: path.into(),
            file,
        };
        let step = match event {
            Event::Bucket => return self.note_world(),
            Event::Created { path, file } => {
                // Opened afresh, so as not to share the file's lock.
                let again = File::open(format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(file)));
                self.files.lock().insert(inode(file), again.unwrap());
                named(path, Some(inode(file)))
            }
            Event::Removed { path } => named(path, None),
            Event::Synced { file, began } => Step::Synced { file: inode(file), began: began as usize },
            Event::Wrote { file, offset, len, durable } => {
                let mut bytes = vec![0; len as usize];
                self.files.lock()[&inode(file)].read_exact_at(&mut bytes, offset).unwrap();
                Step::Wrote { file: inode(file), offset, bytes, durable }
            }
        };
        self.steps.lock().push(step);
    }
}

/// Writes under `to` what a cut after `steps` might leave of the files under `from`. Whatever was not synced is
/// kept, lost, or torn by sector, each by its own chance.
pub(super) fn materialise(steps: &[Step], from: &Path, to: &Path, random: &mut Random) {
    let mut synced = HashMap::new();
    for step in steps {
        if let Step::Synced { file, began } = step {
            synced
                .entry(*file)
                .and_modify(|known: &mut usize| *known = (*known).max(*began))
                .or_insert(*began);
        }
    }
    let is_synced = |file: &u64, at: usize| synced.get(file).is_some_and(|began| at < *began);
    let mut names = std::collections::BTreeMap::new();
    for (at, step) in steps.iter().enumerate() {
        if let Step::Named { folder, path, file } = step
            && (is_synced(folder, at) || random.below(2) == 0)
        {
            names.insert(path, *file);
        }
    }
    let mut files = HashMap::new();
    for (path, file) in names.into_iter().filter_map(|(path, file)| Some((path, file?))) {
        let path = to.join(path.strip_prefix(from).unwrap());
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        files.insert(file, File::create(path).unwrap());
    }
    for (at, step) in steps.iter().enumerate() {
        let Step::Wrote { file, offset, bytes, durable } = step else { continue };
        let Some(target) = files.get(file) else { continue };
        // The last step may be cut while it is still under way.
        let fate = if is_synced(file, at) || *durable && at + 1 < steps.len() { 0 } else { random.below(3) };
        let (head, rest) = bytes.split_at((SECTOR - *offset as usize % SECTOR).min(bytes.len()));
        let mut offset = *offset;
        let parts: Vec<_> =
            if fate == 2 { [head].into_iter().chain(rest.chunks(SECTOR)).collect() } else { vec![bytes] };
        for part in parts {
            if fate == 0 || fate == 2 && random.below(2) == 0 {
                target.write_all_at(part, offset).unwrap();
            }
            offset += part.len() as u64;
        }
    }
}
