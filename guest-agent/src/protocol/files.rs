//! Messages about files.

use serde::{Deserialize, Serialize};

/// On whose behalf a file operation runs. Relative paths start at that user's home.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Access {
    /// The default is the environment's user.
    pub user: Option<String>,
    /// Refuses a path that, with its links resolved, is outside the home and `/tmp`.
    pub confined: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum FileRequest {
    Read { path: String },
    Write { path: String, mode: Option<u32> },
    Pack { path: String, name: Option<String> },
    Unpack { path: String },
    Stat { path: String },
    List { path: String },
    MakeFolder { path: String, mode: Option<u32> },
    SetMode { path: String, mode: u32 },
    Move { from: String, to: String, overwrite: bool },
    Delete { path: String, recursive: bool },
    Search { path: String, glob: String },
    Find { path: String, pattern: String, regex: bool },
    Replace { paths: Vec<String>, pattern: String, replacement: String },
}

/// A file, folder or link. For a link that leads somewhere, all but the path describes its target.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    /// Absolute.
    pub path: String,
    pub is_folder: bool,
    pub is_symlink: bool,
    pub size: u64,
    /// The permission bits.
    pub mode: u32,
    /// Milliseconds since 1970.
    pub modified_ms: i64,
}

impl Entry {
    pub fn name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }
}

/// What was found at or under `path`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Listing<T> {
    pub path: String,
    #[serde(deserialize_with = "super::bounded", bound(deserialize = "T: Deserialize<'de>"))]
    pub items: Vec<T>,
    pub truncated: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Match {
    pub path: String,
    /// From 1.
    pub line: u64,
    pub text: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Replaced {
    pub path: String,
    /// How many occurrences were replaced.
    pub outcome: Result<u64, super::Failure>,
}
