//! Files in the guest.

use bytes::Bytes;
use serde::de::DeserializeOwned;

use super::wire::{self, Reader, Writer};
use super::{Agent, Error};
use crate::protocol::frame::{self, Kind};
use crate::protocol::{Access, Entry, FileRequest, Listing, MAX_MATCHES, Match, Replaced, Request};

/// One file operation, with one user's permissions.
#[derive(Debug)]
pub struct Files {
    pub(super) agent: Agent,
    pub(super) access: Access,
}

impl Files {
    /// Reads a regular file. It may change meanwhile, so its size is only a hint.
    pub async fn read(self, path: &str) -> Result<(Entry, Download), Error> {
        self.download(FileRequest::Read { path: path.into() }).await
    }

    /// Writes a file, making its folders. An upload that does not finish leaves the old file as it was,
    /// wherever the user could replace that file by renaming.
    pub async fn write(self, path: &str, mode: Option<u32>) -> Result<Upload, Error> {
        self.upload(FileRequest::Write { path: path.into(), mode }).await
    }

    /// Reads a folder or file as a tar archive, in which it is called `name`. Without one, a folder is `.`
    /// and a file keeps its own. The archive is the guest's word: unpack it with suspicion.
    pub async fn pack(self, path: &str, name: Option<String>) -> Result<(Entry, Download), Error> {
        self.download(FileRequest::Pack { path: path.into(), name }).await
    }

    /// Unpacks a tar archive into a folder, which is made if it is missing.
    pub async fn unpack(self, path: &str) -> Result<Upload, Error> {
        self.upload(FileRequest::Unpack { path: path.into() }).await
    }

    pub async fn stat(self, path: &str) -> Result<Entry, Error> {
        self.call(FileRequest::Stat { path: path.into() }).await
    }

    /// One level, in the order of the names.
    pub async fn list(self, path: &str) -> Result<Listing<Entry>, Error> {
        self.listing(FileRequest::List { path: path.into() }).await
    }

    pub async fn make_folder(self, path: &str, mode: Option<u32>) -> Result<Entry, Error> {
        self.call(FileRequest::MakeFolder { path: path.into(), mode }).await
    }

    pub async fn set_mode(self, path: &str, mode: u32) -> Result<Entry, Error> {
        self.call(FileRequest::SetMode { path: path.into(), mode }).await
    }

    pub async fn rename(self, from: &str, to: &str, overwrite: bool) -> Result<Entry, Error> {
        self.call(FileRequest::Move { from: from.into(), to: to.into(), overwrite }).await
    }

    /// Returns the absolute path of what was deleted.
    pub async fn delete(self, path: &str, recursive: bool) -> Result<String, Error> {
        self.call(FileRequest::Delete { path: path.into(), recursive }).await
    }

    /// The paths under `path` whose last part matches `glob`.
    pub async fn search(self, path: &str, glob: &str) -> Result<Listing<String>, Error> {
        self.listing(FileRequest::Search { path: path.into(), glob: glob.into() }).await
    }

    /// The lines that contain `pattern`, in the text files at or under `path`.
    pub async fn find(self, path: &str, pattern: &str, regex: bool) -> Result<Listing<Match>, Error> {
        let mut found =
            self.listing(FileRequest::Find { path: path.into(), pattern: pattern.into(), regex }).await?;
        found.items.truncate(MAX_MATCHES);
        Ok(found)
    }

    /// Replaces every occurrence of a literal. Each file succeeds or fails by itself.
    pub async fn replace(
        self,
        paths: Vec<String>,
        pattern: &str,
        replacement: &str,
    ) -> Result<Vec<Replaced>, Error> {
        let request =
            FileRequest::Replace { paths, pattern: pattern.into(), replacement: replacement.into() };
        let mut results: Vec<Replaced> = self.listing(request).await?.items;
        for failure in results.iter_mut().filter_map(|result| result.outcome.as_mut().err()) {
            failure.message = wire::printable(&failure.message);
        }
        Ok(results)
    }

    async fn call<T: DeserializeOwned>(self, request: FileRequest) -> Result<T, Error> {
        self.agent.call(Request::Files(self.access, request)).await
    }

    async fn listing<T: DeserializeOwned>(self, request: FileRequest) -> Result<Listing<T>, Error> {
        self.agent.call_for_list(Request::Files(self.access, request)).await
    }

    async fn download(self, request: FileRequest) -> Result<(Entry, Download), Error> {
        let (mut reader, _) = wire::open(self.agent.0, &Request::Files(self.access, request)).await?;
        Ok((reader.message().await?, Download { reader, ended: false }))
    }

    async fn upload(self, request: FileRequest) -> Result<Upload, Error> {
        let (reader, writer) = wire::open(self.agent.0, &Request::Files(self.access, request)).await?;
        Ok(Upload { reader, writer })
    }
}

#[derive(Debug)]
pub struct Download {
    reader: Reader,
    ended: bool,
}

impl Download {
    /// The next piece, or `None` when all has arrived. Cancel safe.
    pub async fn next(&mut self) -> Result<Option<Bytes>, Error> {
        while !self.ended {
            match self.reader.frame().await? {
                (Kind::Data, bytes) => return Ok(Some(bytes)),
                (Kind::End, _) => self.ended = true,
                (kind, _) => return Err(frame::Error::Unexpected(kind).into()),
            }
        }
        Ok(None)
    }
}

/// Bytes on their way to the guest. To save a round trip nothing is awaited first, so a refusal comes from
/// a later `write` or from `finish`.
#[derive(Debug)]
pub struct Upload {
    reader: Reader,
    writer: Writer,
}

impl Upload {
    pub async fn write(&mut self, bytes: &[u8]) -> Result<(), Error> {
        tokio::select! {
            biased;
            early = self.reader.frame() => Err(frame::Error::Unexpected(early?.0).into()),
            written = self.writer.gather(bytes) => written,
        }
    }

    pub async fn finish(mut self) -> Result<Entry, Error> {
        self.writer.end().await?;
        self.reader.message().await
    }
}
