//! The seam for every change to a local file on which durability depends.
//!
//! The real call is always made. A [`Witness`], when there is one, is told of each, and so can work out what
//! a power cut at that moment might leave behind.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;

/// Sees the I/O of a store and its disks, for tests that simulate power cuts.
pub trait Witness: Send + Sync {
    /// A clock that every event advances. It is read just before a sync begins.
    fn now(&self) -> u64;
    fn saw(&self, event: Event<'_>);
}

/// An operation that has just finished.
#[derive(Debug, Clone, Copy)]
pub enum Event<'a> {
    Created {
        path: &'a Path,
        file: &'a File,
    },
    Removed {
        path: &'a Path,
    },
    /// With `durable`, these bytes and no others are on stable storage.
    Wrote {
        file: &'a File,
        offset: u64,
        len: u64,
        durable: bool,
    },
    /// What had happened to this file or folder by `began` is on stable storage.
    Synced {
        file: &'a File,
        began: u64,
    },
    /// An object is about to be, or has been, put or deleted.
    Bucket,
}

#[derive(Clone, Default)]
pub(crate) struct Files(pub(crate) Option<Arc<dyn Witness>>);

impl Files {
    pub(crate) fn now(&self) -> u64 {
        self.0.as_ref().map_or(0, |witness| witness.now())
    }

    pub(crate) fn saw(&self, event: Event<'_>) {
        if let Some(witness) = &self.0 {
            witness.saw(event);
        }
    }

    /// Opens a private file for reading and writing, making it if it is not there.
    pub(crate) fn create(&self, path: &Path) -> io::Result<File> {
        let file =
            File::options().read(true).write(true).create(true).truncate(false).mode(0o600).open(path)?;
        self.saw(Event::Created { path, file: &file });
        Ok(file)
    }

    pub(crate) fn write(&self, file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
        file.write_all_at(bytes, offset)?;
        self.saw(Event::Wrote { file, offset, len: bytes.len() as u64, durable: false });
        Ok(())
    }

    pub(crate) fn sync(&self, file: &File) -> io::Result<()> {
        let began = self.now();
        file.sync_all()?;
        self.saw(Event::Synced { file, began });
        Ok(())
    }

    /// Removes a file, if it is there.
    pub(crate) fn remove(&self, path: &Path) -> io::Result<()> {
        match fs::remove_file(path) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => self.saw(Event::Removed { path }),
        }
        Ok(())
    }
}
