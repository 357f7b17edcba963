//! The folder of overlay files, named `VOLUME.LAYER`.
//!
//! A layer laid over a root that already includes it changes nothing, provided that all newer saved layers are
//! still there too. So layers are removed oldest first, each durably before the next.

use std::collections::HashMap;
use std::fs::{File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Weak;

use parking_lot::Mutex;

use super::names_in;
use super::volume::Handle;
use crate::files::Files;
use crate::{Error, Result};

pub(super) struct Overlays {
    path: PathBuf,
    folder: File,
    files: Files,
    /// Each volume's layers, oldest first.
    layers: Mutex<HashMap<String, Vec<u64>>>,
    pub(super) open: Mutex<HashMap<String, Weak<Handle>>>,
}

fn layers_in(folder: &Path) -> Result<HashMap<String, Vec<u64>>> {
    let mut layers = HashMap::<String, Vec<u64>>::new();
    for name in names_in(folder)? {
        if let Some((volume, Ok(layer))) =
            name.rsplit_once('.').map(|(volume, layer)| (volume, layer.parse()))
        {
            layers.entry(volume.into()).or_default().push(layer);
        }
    }
    layers.values_mut().for_each(|layers| layers.sort_unstable());
    Ok(layers)
}

/// All but the first two methods block.
impl Overlays {
    pub(super) fn volumes(&self) -> Vec<String> {
        let mut volumes: Vec<_> = self.layers.lock().keys().cloned().collect();
        volumes.sort();
        volumes
    }

    pub(super) fn layers(&self, volume: &str) -> Vec<u64> {
        self.layers.lock().get(volume).cloned().unwrap_or_default()
    }

    pub(super) fn open(path: PathBuf, files: Files) -> Result<Self> {
        let layers = layers_in(&path)?;
        let folder = File::open(&path).map_err(Error::file("opening", &path))?;
        let overlays = Self { path, folder, files, layers: Mutex::new(layers), open: Mutex::default() };
        // A killed daemon may have left a removal that is not durable yet.
        overlays.sync_names().map_err(Error::file("syncing", &overlays.path))?;
        Ok(overlays)
    }

    fn path(&self, volume: &str, layer: u64) -> PathBuf {
        self.path.join(format!("{volume}.{layer}"))
    }

    /// Makes the next layer. It is locked for as long as this descriptor or any copy of it is open, which is how
    /// a later daemon knows whether its Disk lives. Its name is not durable until [`Overlays::sync_names`].
    pub(super) fn create(&self, volume: &str) -> Result<(u64, File)> {
        let layer = self.layers(volume).last().map_or(1, |last| last + 1);
        let path = self.path(volume, layer);
        let file = self.files.create(&path).map_err(Error::file("making", &path))?;
        self.layers.lock().entry(volume.into()).or_default().push(layer);
        file.lock().map_err(Error::file("locking", &path))?;
        Ok((layer, file))
    }

    pub(super) fn sync_names(&self) -> io::Result<()> {
        self.files.sync(&self.folder)
    }

    /// Opens a layer, read-only.
    pub(super) fn read(&self, volume: &str, layer: u64) -> Result<File> {
        let path = self.path(volume, layer);
        File::open(&path).map_err(Error::file("opening", &path))
    }

    /// Syncs a layer whose Disk is gone, or gives false if one still has it.
    pub(super) fn settle(&self, volume: &str, layer: u64) -> Result<bool> {
        let file = self.read(volume, layer)?;
        let settled = match file.try_lock_shared() {
            Ok(()) => self.files.sync(&file).map(|()| true),
            Err(TryLockError::WouldBlock) => Ok(false),
            Err(TryLockError::Error(error)) => Err(error),
        };
        settled.map_err(Error::file("syncing", &self.path(volume, layer)))
    }

    /// Moves every layer to a folder beside this one, where nothing looks for it. No volume may be open.
    pub(super) fn set_aside(&self, aside: &Path) -> Result<()> {
        self.move_all(&self.path, aside)
    }

    /// Undoes that, if it was done.
    pub(super) fn take_back(&self, aside: &Path) -> Result<()> {
        if aside.exists() { self.move_all(aside, &self.path) } else { Ok(()) }
    }

    fn move_all(&self, from: &Path, to: &Path) -> Result<()> {
        for name in names_in(from)? {
            let moved =
                std::fs::create_dir_all(to).and_then(|()| std::fs::rename(from.join(&name), to.join(&name)));
            moved.map_err(Error::file("moving an overlay to", to))?;
            tracing::warn!(overlay = name, to = %to.display(), "the database is another one than before");
        }
        *self.layers.lock() = layers_in(&self.path)?;
        self.sync_names().map_err(Error::file("syncing", &self.path))
    }

    /// Removes the layers up to `through`.
    pub(super) fn remove(&self, volume: &str, through: u64) -> Result<()> {
        for layer in self.layers(volume).into_iter().take_while(|&layer| layer <= through) {
            let path = self.path(volume, layer);
            self.files.remove(&path).map_err(Error::file("removing", &path))?;
            let mut layers = self.layers.lock();
            layers.entry(volume.into()).or_default().retain(|&other| other != layer);
            layers.retain(|_, layers| !layers.is_empty());
            drop(layers);
            self.sync_names().map_err(Error::file("syncing", &self.path))?;
        }
        Ok(())
    }
}
