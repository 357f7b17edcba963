//! The folder that one daemon owns, and the name of everything in it.

use std::fs::{DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use crate::{Error, Result};

/// The lock of whoever has the database open.
pub(crate) const CONTROL_LOCK: &str = "control.lock";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Home(PathBuf);

impl Home {
    /// `SLIPWAY_HOME`, or else the XDG data folder.
    pub fn from_environment() -> Result<Self> {
        let folder = variable("SLIPWAY_HOME")
            .map(PathBuf::from)
            .or_else(|| variable("XDG_DATA_HOME").map(|data| Path::new(&data).join("slipway")))
            .or_else(|| std::env::home_dir().map(|home| home.join(".local/share/slipway")))
            .ok_or(Error::Settings { path: "SLIPWAY_HOME".into(), problem: "set it, or HOME".into() })?;
        Self::at(&folder)
    }

    pub fn at(folder: &Path) -> Result<Self> {
        absolute(folder).map(Self)
    }

    /// Makes the folder if it is missing, for this user alone.
    pub fn create(&self) -> Result<()> {
        private_folder(&self.0)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn settings(&self) -> PathBuf {
        self.0.join("config.toml")
    }

    /// The operator's token, which the local CLI uses.
    pub fn token(&self) -> PathBuf {
        self.0.join("token")
    }

    pub fn database(&self) -> PathBuf {
        self.0.join("slipway.db")
    }

    pub fn store(&self) -> PathBuf {
        self.0.join("store")
    }

    /// Names the PostgreSQL database that has this home's state, if one does.
    pub(crate) fn postgres_mark(&self) -> PathBuf {
        self.0.join("uses-postgresql")
    }

    /// The id of the host that this home is. It is made on first use.
    pub(crate) fn host_id(&self) -> Result<String> {
        let file = self.0.join("host-id");
        if let Some(id) = read_if_present(&file)? {
            return Ok(id.trim().into());
        }
        let id = crate::ids::hex::<8>("host_");
        write_private(&file, id.as_bytes())?;
        Ok(id)
    }

    /// Waits for the lock of this name, and holds it for as long as the result is kept.
    pub fn lock(&self, name: &str) -> Result<File> {
        let path = self.0.join(name);
        File::create(&path).and_then(|file| file.lock().map(|()| file)).map_err(Error::file("locking", &path))
    }

    pub fn templates(&self) -> PathBuf {
        self.0.join("templates")
    }

    /// The kernels and images that updates brought.
    pub(crate) fn editions(&self) -> PathBuf {
        self.0.join("editions")
    }

    /// Archives on their way to becoming images.
    pub(crate) fn imports(&self) -> PathBuf {
        self.0.join("imports")
    }

    /// One socket for each VMM.
    pub fn machines(&self) -> PathBuf {
        self.0.join("machines")
    }

    /// The serial console of each sandbox's last machine.
    pub(crate) fn consoles(&self) -> PathBuf {
        self.0.join("consoles")
    }
}

/// An environment variable, with an empty one taken as unset.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

pub(crate) fn absolute(path: &Path) -> Result<PathBuf> {
    std::path::absolute(path).map_err(Error::file("resolving", path))
}

pub(crate) fn private_folder(path: &Path) -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path).map_err(Error::file("creating", path))
}

/// Replaces a file whole and durably, readable by this user alone.
pub fn write_private(path: &Path, contents: &[u8]) -> Result<()> {
    let folder = path.parent().unwrap_or(path);
    let write = || {
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(contents)?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        File::open(folder)?.sync_all()
    };
    write().map_err(Error::file("writing", path))
}

/// A file's text, or `None` if there is no such file.
pub fn read_if_present(path: &Path) -> Result<Option<String>> {
    if_present(std::fs::read_to_string(path)).map_err(Error::file("reading", path))
}

pub fn remove_if_present(path: &Path) -> Result<()> {
    if_present(std::fs::remove_file(path)).map(drop).map_err(Error::file("removing", path))
}

pub(crate) fn if_present<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// The names in a folder.
pub(crate) fn names(folder: &Path) -> Result<Vec<String>> {
    let list =
        || folder.read_dir()?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect();
    io::Result::map_err(list(), Error::file("listing", folder))
}
