//! Files in a running sandbox.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use slipway_guest_agent::protocol::Entry;
use utoipa::ToSchema;

/// How bytes travel in JSON. As `utf8`, what is not UTF-8 is read as U+FFFD.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum ContentEncoding {
    #[default]
    Utf8,
    Base64,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct WriteFileRequest {
    pub path: String,
    pub content: String,
    pub encoding: Option<ContentEncoding>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct FileContent {
    pub success: bool,
    pub path: String,
    pub encoding: ContentEncoding,
    pub size: u64,
    /// For a read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub content: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct FileEntry {
    pub name: String,
    pub path: String,
    pub is_dir: bool,
    pub is_symlink: bool,
    pub size: u64,
    /// In octal, like `0644`.
    pub mode: String,
    pub modified_at: Timestamp,
}

impl From<Entry> for FileEntry {
    fn from(entry: Entry) -> Self {
        // Clients' dates run from the year 1 to 9999.
        let modified = Timestamp::from_millisecond(entry.modified_ms.max(0)).unwrap_or_default();
        Self {
            name: entry.name().into(),
            is_dir: entry.is_folder,
            is_symlink: entry.is_symlink,
            size: entry.size,
            mode: format!("{:04o}", entry.mode),
            modified_at: modified,
            path: entry.path,
        }
    }
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct FileList {
    pub path: String,
    pub files: Vec<FileEntry>,
    pub truncated: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct FileDeleted {
    pub path: String,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct FolderRequest {
    pub path: String,
    pub mode: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct PermissionsRequest {
    pub path: String,
    pub mode: String,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct MoveFileRequest {
    pub source: String,
    pub destination: String,
    pub overwrite: Option<bool>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct FileMoved {
    pub path: String,
    pub destination: String,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct FoundFiles {
    pub files: Vec<String>,
    pub truncated: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct FoundLine {
    pub file: String,
    pub line: u64,
    pub content: String,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct FoundLines {
    pub matches: Vec<FoundLine>,
    pub truncated: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct ReplaceRequest {
    pub paths: Vec<String>,
    /// Literal text.
    pub pattern: String,
    pub new_value: String,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Replacement {
    pub file: String,
    pub success: bool,
    pub replacements: Option<u64>,
    pub error: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Replacements {
    pub results: Vec<Replacement>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct FileUrlRequest {
    pub path: String,
    /// 1 to 3600, and 900 by default.
    pub ttl_seconds: Option<u32>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct FileUrl {
    /// It needs no token, so it is a secret until it expires.
    pub url: String,
    pub method: String,
    pub path: String,
    pub expires_at: Timestamp,
}
