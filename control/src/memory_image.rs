//! A whole machine at one instant: as two files in this host's memory, and as a root in the store.
//!
//! Memory holds secrets, so it is never written to a disk in the clear. In the store it is a disk of its own
//! in the owner's secret domain: `SWMEMORY`, a `u32` version, a `u32` length and the machine's state, then
//! from 4 MiB on its RAM.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt};
use rustix::fs::{MemfdFlags, SealFlags};
use slipway_blockstore::{BLOCK_SIZE, Domain, Root, Store, Stored};
use slipway_vmm::{Machine, WorkingSet};

use crate::units::MIB;
use crate::{Error, Result};

const MAGIC: &[u8; 8] = b"SWMEMORY";
const VERSION: u32 = 1;
const HEADER: usize = 16;
const RAM_START: u64 = 4 * MIB;
const CHUNK: u64 = 4 * MIB;
/// A wake copies up to this much, so as to share all the other pages with the machines of its template.
const FEW_CHANGES: u64 = 8 * MIB;

/// The memory file that a machine was restored from, and the same in the store if it is there.
#[derive(Clone)]
pub(crate) struct Base {
    pub(crate) memory: Arc<File>,
    pub(crate) root: Option<Root>,
    /// What a first command uses, as learned for the template that this memory descends from.
    pub(crate) pages: Option<WorkingSet>,
}

pub(crate) struct MemoryImage {
    state: Vec<u8>,
    memory: Arc<File>,
    pages: Option<WorkingSet>,
    /// If it differs little from the file that its machine was restored from: that file, and where they differ.
    over: Option<(Arc<File>, Vec<Range<u64>>)>,
}

/// A machine's state and what it changed. Taking it is all that the machine has to stand still for.
pub(crate) struct Capture {
    state: File,
    memory: File,
    /// With the ranges that differ from it. Without one, `memory` is whole.
    base: Option<(Base, Vec<Range<u64>>)>,
}

/// An image, and what it changes of one in the store.
pub(crate) struct Captured {
    pub(crate) image: Arc<MemoryImage>,
    changes: Option<(Root, Vec<Range<u64>>)>,
}

fn in_memory() -> io::Result<File> {
    Ok(rustix::fs::memfd_create("slipway-memory", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?.into())
}

/// Machines map it, and the one that wrote it may have kept a descriptor.
fn seal(file: File) -> io::Result<Arc<File>> {
    rustix::fs::fcntl_add_seals(&file, SealFlags::WRITE | SealFlags::SHRINK | SealFlags::GROW)?;
    Ok(Arc::new(file))
}

fn allocated(file: &File) -> u64 {
    file.metadata().map_or(0, |about| about.blocks() * 512)
}

fn data_ranges(file: &File) -> io::Result<Vec<Range<u64>>> {
    let mut ranges: Vec<Range<u64>> = Vec::new();
    loop {
        match rustix::fs::seek(file, rustix::fs::SeekFrom::Data(ranges.last().map_or(0, |last| last.end))) {
            Ok(start) => ranges.push(start..rustix::fs::seek(file, rustix::fs::SeekFrom::Hole(start))?),
            Err(rustix::io::Errno::NXIO) => return Ok(ranges),
            Err(errno) => return Err(errno.into()),
        }
    }
}

/// The parts of `ranges` outside `taken`. Both are in order.
fn without(ranges: Vec<Range<u64>>, taken: &[Range<u64>]) -> Vec<Range<u64>> {
    let mut left = Vec::new();
    for Range { mut start, end } in ranges {
        let first = taken.partition_point(|gap| gap.end <= start);
        for gap in taken[first..].iter().take_while(|gap| gap.start < end) {
            left.push(start..gap.start);
            start = gap.end;
        }
        left.push(start..end);
    }
    left.retain(|range| !range.is_empty());
    left
}

fn chunks(ranges: Vec<Range<u64>>) -> impl Iterator<Item = Range<u64>> {
    let split = |range: Range<u64>| {
        range.clone().step_by(CHUNK as usize).map(move |at| at..range.end.min(at + CHUNK))
    };
    ranges.into_iter().flat_map(split)
}

impl Capture {
    /// Leaves the machine paused.
    pub(crate) async fn take(machine: &Machine, base: Option<Base>) -> Result<Self> {
        let file = || in_memory().and_then(|file| Ok((file.try_clone()?, file))).map_err(Error::Memory);
        let ((state, state_out), (memory, memory_out)) = (file()?, file()?);
        let base = match base {
            Some(base) => Some((base, machine.save_changes(state_out, memory_out).await?)),
            None => machine.save(state_out, memory_out).await.map(|()| None)?,
        };
        Ok(Self { state, memory, base })
    }

    pub(crate) fn base_bytes(&self) -> u64 {
        self.base.as_ref().map_or(0, |(base, _)| allocated(&base.memory))
    }

    /// Fills in what did not change. The VMM is not trusted to have made sense.
    pub(crate) async fn complete(self, memory_bytes: u64) -> Result<Captured> {
        tokio::task::spawn_blocking(move || self.complete_now(memory_bytes)).await?.map_err(Error::Memory)
    }

    fn complete_now(mut self, memory_bytes: u64) -> io::Result<Captured> {
        let state_bytes = self.state.metadata()?.len();
        let ranges = self.base.iter().flat_map(|(_, ranges)| ranges);
        let edges = || ranges.clone().flat_map(|range| [range.start, range.end]);
        let aligned = edges().all(|edge| edge % BLOCK_SIZE == 0 && edge <= memory_bytes);
        if !aligned || !edges().is_sorted() || state_bytes > RAM_START - HEADER as u64 {
            return Err(io::Error::other("the machine saved something that is not a machine"));
        }
        let mut state = vec![0; state_bytes as usize];
        self.state.read_exact_at(&mut state, 0)?;
        self.memory.set_len(memory_bytes)?;
        if let Some((base, changed)) = &self.base {
            for Range { mut start, end } in without(data_ranges(&base.memory)?, changed) {
                self.memory.seek(SeekFrom::Start(start))?;
                while let left @ 1.. = (end - start) as usize {
                    if rustix::fs::sendfile(&self.memory, &*base.memory, Some(&mut start), left)? == 0 {
                        return Err(io::ErrorKind::UnexpectedEof.into());
                    }
                }
            }
        }
        let pages = self.base.as_ref().and_then(|(base, _)| base.pages.clone());
        let is_little = |changed: &[Range<u64>]| {
            changed.iter().map(|range| range.end - range.start).sum::<u64>() <= FEW_CHANGES
        };
        let over = self.base.as_ref().filter(|(_, changed)| is_little(changed));
        let over = over.map(|(base, changed)| (base.memory.clone(), changed.clone()));
        let changes = self.base.and_then(|(base, changed)| Some((base.root?, changed)));
        Ok(Captured {
            image: Arc::new(MemoryImage { state, memory: seal(self.memory)?, pages, over }),
            changes,
        })
    }
}

impl Captured {
    /// `kept` is a root that is known to be safe from collection. Changes are laid only over that one.
    pub(crate) async fn store(&self, store: &Store, domain: Domain, kept: Option<Root>) -> Result<Stored> {
        let MemoryImage { state, memory, .. } = &*self.image;
        let (base, ranges) = match self.changes.clone().filter(|(root, _)| Some(*root) == kept) {
            Some(changes) => changes,
            None => {
                let size = RAM_START + memory.metadata().map_err(Error::Memory)?.len();
                (Root::empty(size)?, data_ranges(memory).map_err(Error::Memory)?)
            }
        };
        let mut writer = store.writer(domain.secret(), base);
        let mut head =
            [&MAGIC[..], &VERSION.to_le_bytes(), &(state.len() as u32).to_le_bytes(), state].concat();
        head.resize(head.len().next_multiple_of(BLOCK_SIZE as usize), 0);
        writer.write(0, head.into()).await?;
        for range in chunks(ranges) {
            let mut bytes = vec![0; (range.end - range.start) as usize];
            memory.read_exact_at(&mut bytes, range.start).map_err(Error::Memory)?;
            writer.write(RAM_START + range.start, bytes.into()).await?;
        }
        Ok(writer.finish().await?)
    }
}

impl MemoryImage {
    /// `room` is asked whether the host can spare the memory that this will take.
    pub(crate) async fn load(
        store: &Store,
        root: Root,
        room: impl FnOnce(u64) -> Result<()>,
    ) -> Result<Self> {
        let reader = store.reader(root);
        let head = reader.read_at(0, HEADER).await?;
        let field = |at: usize| u32::from_le_bytes(std::array::from_fn(|byte| head[at + byte]));
        if !head.starts_with(MAGIC) || field(8) != VERSION {
            let problem = format!("it has format version {}, and this release reads {VERSION}", field(8));
            return Err(Error::Memory(io::Error::new(io::ErrorKind::InvalidData, problem)));
        }
        let state = reader.read_at(HEADER as u64, field(12) as usize).await?;
        let extents = reader.extents(RAM_START, root.size() - RAM_START).await?;
        let data: Vec<_> = extents
            .iter()
            .filter(|extent| !extent.hole)
            .map(|data| data.offset..data.offset + data.len)
            .collect();
        room(data.iter().map(|range| range.end - range.start).sum())?;
        let memory = in_memory().map_err(Error::Memory)?;
        memory.set_len(root.size() - RAM_START).map_err(Error::Memory)?;
        let (reader, file) = (&reader, &memory);
        let copies = chunks(data).map(|range| async move {
            let bytes = reader.read_at(range.start, (range.end - range.start) as usize).await?;
            file.write_all_at(&bytes, range.start - RAM_START).map_err(Error::Memory)
        });
        futures::stream::iter(copies.collect::<Vec<_>>()).buffer_unordered(16).try_collect::<()>().await?;
        Ok(Self { state, memory: seal(memory).map_err(Error::Memory)?, pages: None, over: None })
    }

    /// Runs it in an empty machine. `root` is where the store has it, if it does.
    pub(crate) async fn restore(&self, machine: &Machine, root: Option<Root>) -> Result<Base> {
        let begin = || {
            let (state, memory) = (in_memory()?, self.memory.try_clone()?);
            state.write_all_at(&self.state, 0)?;
            Ok(match &self.over {
                Some((base, changed)) => {
                    (machine.restore_over(state, base.try_clone()?, memory, changed.clone()), base)
                }
                None => (machine.restore(state, memory), &self.memory),
            })
        };
        let (restored, mapped) = begin().map_err(Error::Memory)?;
        let mut pages = self.pages.clone();
        if let (Some(pages), Some((_, changed))) = (&mut pages, &self.over) {
            *pages = WorkingSet {
                read: without(std::mem::take(&mut pages.read), changed),
                written: changed.clone(),
            };
        }
        drop(pages.map(|pages| machine.prefault(pages)));
        restored.await?;
        // The copied ranges count as changed at the next save, so it is still right to lay that over `root`.
        Ok(Base { memory: mapped.clone(), root, pages: self.pages.clone() })
    }

    /// What it takes of the host's memory.
    pub(crate) fn bytes(&self) -> u64 {
        allocated(&self.memory)
    }
}

#[cfg(test)]
mod tests {
    use super::without;

    #[test]
    fn changed_ranges_are_cut_out_of_the_base() {
        assert_eq!(
            without(vec![0..10, 20..30, 40..50], &[2..4, 8..22, 24..25, 40..60]),
            [0..2, 4..8, 22..24, 25..30]
        );
    }
}
