//! `disk export`. A file appears only once it is whole. A device or a pipe is written in place, zeros too.

use std::fs::File;
use std::io::{self, BufWriter, IsTerminal, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use futures::StreamExt;
use slipway_api::wire::{DATA_BYTES_HEADER, Piece, Pieces};
use tempfile::NamedTempFile;
use tokio_util::codec::FramedRead;

use super::Transfer;
use crate::client::{self, Call, Client};
use crate::terminal::Signals;
use crate::{Error, Result};

#[derive(clap::Args)]
pub(crate) struct Export {
    #[arg(value_name = "NAME|SNAPSHOT")]
    source: String,
    /// A file to make or replace, a block device, or - for standard output
    file: PathBuf,
}

enum Target {
    Sparse { draft: NamedTempFile, path: PathBuf },
    Stream { out: BufWriter<File>, written: u64 },
}

impl Target {
    fn open(path: &Path) -> io::Result<Self> {
        let stream = |file: File| match file.is_terminal() {
            true => Err(io::Error::other("it is a terminal")),
            false => Ok(Self::Stream { out: BufWriter::with_capacity(1 << 20, file), written: 0 }),
        };
        if path == Path::new("-") {
            return stream(io::stdout().as_fd().try_clone_to_owned()?.into());
        } else if path.metadata().is_ok_and(|about| !about.is_file()) {
            return stream(File::options().write(true).open(path)?);
        }
        let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
        let draft =
            tempfile::Builder::new().prefix(".slipway-").tempfile_in(path.parent().unwrap_or(&path))?;
        Ok(Self::Sparse { draft, path })
    }

    /// What lies between the last write and this one is zeros.
    fn write(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        match self {
            Self::Sparse { draft, .. } => draft.as_file().write_all_at(bytes, offset),
            Self::Stream { out, written } => {
                io::copy(&mut io::repeat(0).take(offset.saturating_sub(*written)), out)?;
                *written = offset + bytes.len() as u64;
                out.write_all(bytes)
            }
        }
    }

    fn finish(mut self, size: u64) -> io::Result<()> {
        self.write(size, &[])?;
        match self {
            Self::Sparse { draft, path } => {
                draft.as_file().set_len(size)?;
                draft.as_file().sync_all()?;
                Ok(draft.persist(path).map(drop)?)
            }
            Self::Stream { out, .. } => match out.into_inner()?.sync_all() {
                // A pipe has nothing to sync.
                Err(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(()),
                synced => synced,
            },
        }
    }
}

impl Export {
    pub(crate) async fn run(self) -> Result<()> {
        let target = Target::open(&self.file).map_err(|error| self.unwritable(error))?;
        match target {
            // So that the draft is removed.
            Target::Sparse { .. } => Signals::new()?.or(self.fill(target)).await,
            Target::Stream { .. } => self.fill(target).await,
        }
    }

    fn unwritable(&self, error: io::Error) -> Error {
        match error.kind() {
            io::ErrorKind::BrokenPipe => Error::OutputClosed,
            _ => Error::io(format!("writing {}", self.file.display()))(error),
        }
    }

    async fn fill(&self, mut target: Target) -> Result<()> {
        let response = Client::connect().await?.get(&["disks", &self.source, "image"]).call().await?;
        let total =
            response.headers().get(DATA_BYTES_HEADER).and_then(|value| value.to_str().ok()?.parse().ok());
        let mut transfer = Transfer::begin(&format!("exporting {}", self.source), total.unwrap_or(0));
        let mut pieces = FramedRead::new(client::reader(response), Pieces);
        loop {
            match pieces.next().await.and_then(Result::ok).ok_or(Error::BrokeOff)? {
                Piece::Data { offset, bytes } => {
                    target.write(offset, &bytes).map_err(|error| self.unwritable(error))?;
                    transfer.advance(bytes.len());
                }
                Piece::End { size } => return target.finish(size).map_err(|error| self.unwritable(error)),
                Piece::Failed(problem) => return Err(Error::Api(problem)),
            }
        }
    }
}
