//! New roots from a file, or from a root of another domain.

use std::fs::File;
use std::io::{self, Seek};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use bytes::Bytes;
use rustix::fs::SeekFrom;
use rustix::io::Errno;
use tokio::sync::mpsc;

use super::reader::Source;
use super::writer::BATCH_BYTES;
use super::{Store, Stored, Writer, blocking};
use crate::extent_map::Span;
use crate::format::ids::Blocks;
use crate::{BLOCK_SIZE, Domain, Error, Result, Root};

/// Sends the parts of `file` that are not holes, in whole blocks, until nobody listens.
fn read_sparse(file: &File, size: u64, parts: &mpsc::Sender<(u64, Bytes)>) -> io::Result<()> {
    let mut offset = 0;
    while offset < size {
        let data = match rustix::fs::seek(file, SeekFrom::Data(offset)) {
            Ok(start) => start..rustix::fs::seek(file, SeekFrom::Hole(start))?,
            Err(Errno::NXIO) => break,
            // A block device has no holes to ask about.
            Err(Errno::INVAL) => offset..size,
            Err(errno) => return Err(errno.into()),
        };
        offset = data.start / BLOCK_SIZE * BLOCK_SIZE;
        let end = data.end.next_multiple_of(BLOCK_SIZE).min(size);
        while offset < end {
            let mut bytes = vec![0; (end - offset).min(BATCH_BYTES as u64) as usize];
            file.read_exact_at(&mut bytes, offset)?;
            let start = offset;
            offset += bytes.len() as u64;
            if parts.blocking_send((start, bytes.into())).is_err() {
                return Ok(());
            }
        }
    }
    Ok(())
}

pub(super) fn size_of_file(mut file: &File) -> Result<u64> {
    file.seek(io::SeekFrom::End(0)).map_err(Error::system("finding the size of the image"))
}

impl Writer {
    pub(super) async fn import(mut self, file: File, mut progress: impl FnMut(u64) + Send) -> Result<Stored> {
        let (size, (sender, mut parts)) = (self.base.size, mpsc::channel(2));
        let reading = blocking(move || read_sparse(&file, size, &sender));
        while let Some((offset, bytes)) = parts.recv().await {
            self.write(offset, bytes).await?;
            progress(offset);
        }
        reading.await.map_err(Error::system("reading the image"))?;
        let stored = self.finish().await?;
        progress(size);
        Ok(stored)
    }

    /// Stores the blocks of these runs, each at its place on the disk, as read from the bucket.
    pub(super) async fn write_runs(&mut self, runs: &[(u64, Blocks)]) -> Result<()> {
        let mut count = 0;
        let mut place = |run: &Blocks| {
            count += u64::from(run.count);
            count - u64::from(run.count)
        };
        let packed: Vec<_> = runs.iter().map(|(_, run)| (place(run), *run)).collect();
        let mut bytes = Bytes::from(self.store.read_runs(&packed, count, Source::Bucket).await?);
        for (block, run) in runs {
            self.write_blocks(*block, bytes.split_to(run.count as usize * crate::BLOCK)).await?;
        }
        Ok(())
    }
}

impl Store {
    /// Stores a raw image, skipping its holes. `progress` is told how far into the file it has come.
    pub async fn import(
        &self,
        domain: Domain,
        file: File,
        progress: impl FnMut(u64) + Send,
    ) -> Result<Stored> {
        self.writer(domain, Root::empty(size_of_file(&file)?)?).import(file, progress).await
    }

    /// Copies a snapshot into another domain, under that domain's key. Public blocks stay shared. With `only`,
    /// blocks that are wholly outside those byte ranges become zeros.
    pub async fn copy(&self, root: Root, to: Domain, only: Option<&[Range<u64>]>) -> Result<Stored> {
        /// How much of the disk is read at once: 32 MiB.
        const STEP: u64 = 8192;
        let mut writer = self.writer(to, Root::empty(root.size)?);
        let public: std::collections::HashSet<_> = match to.is_secret() {
            true => Default::default(),
            false => self.list_packs(Some(Domain::PUBLIC)).await?.iter().map(|pack| pack.info.id).collect(),
        };
        let (whole, mut runs, mut count) = (0..root.size, Vec::new(), 0);
        for range in only.unwrap_or(std::slice::from_ref(&whole)) {
            let blocks = range.start / BLOCK_SIZE..range.end.min(root.size).div_ceil(BLOCK_SIZE);
            let found =
                if blocks.is_empty() { Vec::new() } else { self.resolve(root.top, blocks).await?.runs };
            let shared: Vec<_> =
                found.iter().map(|(_, run)| run.pack).filter(|pack| public.contains(pack)).collect();
            writer.pin(shared.into_iter()).await?;
            for (block, run) in found {
                if public.contains(&run.pack) && writer.can_reuse(run) {
                    let place = Some(writer.place_of(run.pack, run.first));
                    writer.changes.insert(Span { block, count: run.count.into(), place });
                    continue;
                }
                runs.push((block, run));
                count += u64::from(run.count);
                if count >= STEP {
                    writer.write_runs(&std::mem::take(&mut runs)).await?;
                    count = 0;
                }
            }
        }
        writer.write_runs(&runs).await?;
        writer.finish().await
    }
}
