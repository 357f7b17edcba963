//! The guest's RAM: one host mapping that lasts as long as the process, laid out like the memory file.
//!
//! It is anonymous, except that a restore maps the chunks of the file that hold data over it, privately.
//! Mapping the holes too would fill the host's page cache with zeros. The kernel's page map then tells
//! which pages the guest has made its own, so that saving reads nothing else.
#![allow(unsafe_code, reason = "maps the guest's memory")]

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::mm::{Advice, MapFlags, ProtFlags};
use vm_memory::{
    GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestRegionMmap, MmapRegion, VolatileSlice,
};
use zerocopy::IntoBytes;

use crate::error::{During, Error, Result};
use crate::protocol::{Pages, WorkingSet};

pub(crate) type Ram = &'static GuestMemoryMmap;

pub(crate) const PAGE: u64 = 4096;
/// The size of a huge page, and of the pieces in which a guest reports free memory.
const CHUNK: u64 = 2 << 20;
/// RAM stops here to leave room for devices, and carries on at [`HIGH_START`].
pub(crate) const LOW_END: u64 = 3 << 30;
const HIGH_START: u64 = 4 << 30;

// Bits of an entry in the page map: Documentation/admin-guide/mm/pagemap.rst.
const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FILE_PAGE: u64 = 1 << 61;

pub(crate) struct Memory {
    ram: Ram,
    host: *mut u8,
    size: u64,
    /// The parts that are mapped from a file, in order.
    backed: Vec<Range<u64>>,
}

/// What a save found, as byte ranges of the memory file.
#[derive(Default)]
pub(crate) struct Written {
    /// The chunks that a restore has to map.
    pub(crate) data: Vec<Range<u64>>,
    pub(crate) changed: Vec<Range<u64>>,
}

impl Memory {
    pub(crate) fn new(size: u64) -> Result<Self> {
        let step = "reserving the guest's memory";
        let mapping = memmap2::MmapOptions::new().len((size + CHUNK) as usize).no_reserve_swap().map_anon();
        let mapping = Box::leak(Box::new(mapping.during(step)?));
        // KVM uses a huge page only where the host's and the guest's addresses are aligned alike.
        let start = mapping.as_ptr().align_offset(CHUNK as usize);
        let host = mapping[start..].as_mut_ptr();
        let mut regions = Vec::new();
        for part in [0..size.min(LOW_END), LOW_END..size].into_iter().filter(|part| !part.is_empty()) {
            let (at, bytes) = (host.wrapping_add(part.start as usize), (part.end - part.start) as usize);
            let (access, flags) =
                (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
            // SAFETY: the part lies within the mapping, which is never unmapped.
            let region = unsafe { MmapRegion::build_raw(at, bytes, access, flags) }.during(step)?;
            regions.extend(GuestRegionMmap::new(region, guest_address(part.start)));
        }
        let ram = Box::leak(Box::new(GuestMemoryMmap::from_regions(regions).during(step)?));
        let memory = Self { ram, host, size, backed: Vec::new() };
        // One fault in place of 512, and the guest gives memory back in pieces of this size.
        memory.advise(&(0..size), Advice::LinuxHugepage);
        Ok(memory)
    }

    /// Maps the `data` ranges of a saved machine's memory file.
    pub(crate) fn restore(size: u64, file: &File, data: Vec<Range<u64>>) -> Result<Self> {
        // A page past the end of the file would be a SIGBUS later on.
        let length = length(file).during("measuring the memory file")?;
        if length < size {
            return Err(Error::Damaged(format!("its memory file has {length} of {size} bytes")));
        }
        let memory = Self::new(size)?;
        for range in &data {
            let (at, bytes) = memory.host_range(range).ok_or_else(|| outside(range))?;
            let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
            // SAFETY: this replaces a part of our own mapping, which nothing uses yet.
            unsafe {
                rustix::mm::mmap(at, bytes, ProtFlags::READ | ProtFlags::WRITE, flags, file, range.start)
            }
            .during("mapping the memory file")?;
        }
        Ok(Self { backed: data, ..memory })
    }

    /// Copies ranges in from their places in a file, before anything uses the memory.
    pub(crate) fn overwrite(&self, file: &File, ranges: &[Range<u64>]) -> Result<()> {
        ranges.iter().try_for_each(|range| {
            let (at, bytes) = self.host_range(range).ok_or_else(|| outside(range))?;
            // SAFETY: the range is within our own mapping, which nothing uses yet.
            let pages = unsafe { std::slice::from_raw_parts_mut(at.cast(), bytes) };
            file.read_exact_at(pages, range.start).during("reading the changed memory")
        })
    }

    pub(crate) fn ram(&self) -> Ram {
        self.ram
    }

    /// Writes pages to their places in an empty file, leaving holes for zeros. The guest must be paused.
    pub(crate) fn save(&self, page_map: &File, file: &File, pages: Pages) -> Result<Written> {
        let step = "writing the memory file";
        file.set_len(self.size).during(step)?;
        let mut written = Written::default();
        let mut copy = Vec::with_capacity(CHUNK as usize);
        self.scan(page_map, |chunk, entries| {
            let backed = self.is_backed(chunk.start);
            let mut holds_data = backed;
            let mut run_start = chunk.start;
            for (at, &entry) in chunk.clone().step_by(PAGE as usize).zip(entries) {
                let own = is_own(entry);
                let data = (own || (backed && pages == Pages::All)) && self.append_unless_zero(at, &mut copy);
                if own && (data || backed) {
                    extend(&mut written.changed, at..at + PAGE);
                }
                holds_data |= data;
                if !data || at + PAGE == chunk.end {
                    file.write_all_at(&copy, run_start).during(step)?;
                    copy.clear();
                    run_start = at + PAGE;
                }
            }
            if holds_data {
                extend(&mut written.data, chunk);
            }
            Ok(())
        })?;
        Ok(written)
    }

    /// Keeps a fault from mapping its neighbours too, which the kernel does only within one mapping. Giving
    /// every other page a flag makes each a mapping of its own, up to what a process may have.
    pub(crate) fn fault_singly(&self) {
        const MAPPINGS: u64 = 60_000;
        let bytes: u64 = self.backed.iter().map(|range| range.end - range.start).sum();
        let piece = (bytes / PAGE).div_ceil(MAPPINGS) * PAGE;
        for range in &self.backed {
            for at in range.clone().step_by(2 * piece as usize) {
                self.advise(&(at..range.end.min(at + piece)), Advice::LinuxDontDump);
            }
        }
    }

    pub(crate) fn working_set(&self, page_map: &File) -> Result<WorkingSet> {
        let mut pages = WorkingSet::default();
        self.scan(page_map, |chunk, entries| {
            for (at, &entry) in chunk.step_by(PAGE as usize).zip(entries) {
                if is_own(entry) {
                    extend(&mut pages.written, at..at + PAGE);
                } else if entry & PRESENT != 0 {
                    extend(&mut pages.read, at..at + PAGE);
                }
            }
            Ok(())
        })?;
        Ok(pages)
    }

    /// Fills the host's page tables, making private copies of the pages that will be written.
    pub(crate) fn populate(&self, pages: &WorkingSet) {
        pages.written.iter().for_each(|range| self.advise(range, Advice::LinuxPopulateWrite));
        pages.read.iter().for_each(|range| self.advise(range, Advice::LinuxPopulateRead));
    }

    /// Gives a hint that changes no contents, so it does not matter if the kernel declines.
    fn advise(&self, range: &Range<u64>, advice: Advice) {
        if let Some((at, bytes)) = self.host_range(range) {
            // SAFETY: the range is within our mapping.
            let _ = unsafe { rustix::mm::madvise(at, bytes, advice) };
        }
    }

    fn host_range(&self, range: &Range<u64>) -> Option<(*mut libc::c_void, usize)> {
        let whole_pages = (range.start | range.end).is_multiple_of(PAGE);
        (whole_pages && range.start < range.end && range.end <= self.size).then(|| {
            (self.host.wrapping_add(range.start as usize).cast(), (range.end - range.start) as usize)
        })
    }

    fn is_backed(&self, at: u64) -> bool {
        let index = self.backed.partition_point(|range| range.end <= at);
        self.backed.get(index).is_some_and(|range| range.contains(&at))
    }

    /// Visits each chunk that is backed or has been touched, with its entries of the page map.
    fn scan(&self, page_map: &File, mut visit: impl FnMut(Range<u64>, &[u64]) -> Result<()>) -> Result<()> {
        const BATCH: u64 = 32 * CHUNK;
        let mut entries = vec![0_u64; (BATCH / PAGE) as usize];
        for batch in (0..self.size).step_by(BATCH as usize) {
            let entries = &mut entries[..(BATCH.min(self.size - batch) / PAGE) as usize];
            let first = (self.host.addr() as u64 + batch) / PAGE;
            page_map.read_exact_at(entries.as_mut_bytes(), first * 8).during("reading the page map")?;
            let chunks = entries.chunks((CHUNK / PAGE) as usize);
            for (start, entries) in (batch..).step_by(CHUNK as usize).zip(chunks) {
                let any = entries.iter().fold(0, |any, entry| any | entry);
                if any & (PRESENT | SWAPPED) != 0 || self.is_backed(start) {
                    visit(start..start + entries.len() as u64 * PAGE, entries)?;
                }
            }
        }
        Ok(())
    }

    fn append_unless_zero(&self, at: u64, copy: &mut Vec<u8>) -> bool {
        let mut page = [0_u8; PAGE as usize];
        self.ram.get_slice(guest_address(at), page.len()).expect("a page of RAM").copy_to(&mut page);
        let data = page != [0; PAGE as usize];
        if data {
            copy.extend_from_slice(&page);
        }
        data
    }
}

fn outside(range: &Range<u64>) -> Error {
    Error::Damaged(format!("bytes {} to {} are not in its memory", range.start, range.end))
}

/// Gives the host back pages that the guest has no use for. They may read as anything afterwards.
pub(crate) fn release(pages: VolatileSlice<'static>) {
    let at = pages.ptr_guard_mut().as_ptr();
    if (at.addr() | pages.len()).is_multiple_of(PAGE as usize) {
        // SAFETY: these are whole pages of guest memory, whose contents may change at any time anyway.
        let _ = unsafe { rustix::mm::madvise(at.cast(), pages.len(), Advice::LinuxDontNeed) };
    }
}

/// A file's length, by a system call that the jail allows because it cannot be given a path.
pub(crate) fn length(file: &File) -> rustix::io::Result<u64> {
    Ok(rustix::fs::fstat(file)?.st_size.cast_unsigned())
}

/// Where the guest finds a byte of the memory file.
pub(crate) fn guest_address(offset: u64) -> GuestAddress {
    GuestAddress(if offset < LOW_END { offset } else { (offset - LOW_END).saturating_add(HIGH_START) })
}

/// Whether a page is the process's own, and so may differ from what it was mapped from.
fn is_own(entry: u64) -> bool {
    entry & (PRESENT | SWAPPED) != 0 && entry & FILE_PAGE == 0
}

fn extend(ranges: &mut Vec<Range<u64>>, next: Range<u64>) {
    match ranges.last_mut() {
        Some(last) if last.end == next.start => last.end = next.end,
        _ => ranges.push(next),
    }
}

#[cfg(test)]
mod tests {
    use vm_memory::Bytes;

    use super::*;

    const SIZE: u64 = LOW_END + (5 << 20);

    fn save(memory: &Memory, pages: Pages) -> (File, Written) {
        let file = tempfile::tempfile().unwrap();
        let written = memory.save(&File::open("/proc/self/pagemap").unwrap(), &file, pages).unwrap();
        (file, written)
    }

    fn put(memory: &Memory, at: u64, value: u8) {
        memory.ram.write_obj(value, guest_address(at)).unwrap();
    }

    fn get(memory: &Memory, at: u64) -> u8 {
        memory.ram.read_obj(guest_address(at)).unwrap()
    }

    #[test]
    fn changes_laid_over_the_first_save_give_the_second() {
        let first = Memory::new(SIZE).unwrap();
        for at in [0, PAGE, 2 * PAGE, SIZE - 1] {
            put(&first, at, 1);
        }
        let (base, written) = save(&first, Pages::All);
        assert_eq!(written.data, [0..CHUNK, SIZE - (1 << 20)..SIZE]);

        let second = Memory::restore(SIZE, &base, written.data).unwrap();
        assert_eq!(get(&second, 0), 1);
        put(&second, PAGE, 0);
        put(&second, 9 * CHUNK, 2);
        put(&second, 20 * CHUNK, 0);
        let (whole, all) = save(&second, Pages::All);
        let (changes, written) = save(&second, Pages::Changed);
        assert_eq!(written.changed, [PAGE..2 * PAGE, 9 * CHUNK..9 * CHUNK + PAGE]);
        let over = Memory::restore(SIZE, &base, written.data.clone()).unwrap();
        over.overwrite(&changes, &written.changed).unwrap();
        assert_eq!([0, PAGE, 9 * CHUNK].map(|at| get(&over, at)), [1, 0, 2]);
        assert_eq!(save(&over, Pages::Changed).1.changed, written.changed);
        for range in written.changed {
            let mut page = [0; PAGE as usize];
            changes.read_exact_at(&mut page, range.start).unwrap();
            base.write_all_at(&page, range.start).unwrap();
        }

        for (file, data) in [(base, written.data), (whole, all.data)] {
            let third = Memory::restore(SIZE, &file, data).unwrap();
            assert_eq!([0, PAGE, 2 * PAGE, 9 * CHUNK, SIZE - 1].map(|at| get(&third, at)), [1, 0, 1, 2, 1]);
        }
    }

    #[test]
    fn a_recorded_working_set_is_exact() {
        let file = tempfile::tempfile().unwrap();
        file.write_all_at(&vec![1; CHUNK as usize], 0).unwrap();
        let memory = Memory::restore(CHUNK, &file, std::iter::once(0..CHUNK).collect()).unwrap();
        memory.fault_singly();
        for page in [5, 8] {
            assert_eq!(get(&memory, page * PAGE), 1);
            put(&memory, (page + 20) * PAGE, 2);
        }
        let pages = memory.working_set(&File::open("/proc/self/pagemap").unwrap()).unwrap();
        assert_eq!(pages.read, [5 * PAGE..6 * PAGE, 8 * PAGE..9 * PAGE]);
        assert_eq!(pages.written, [25 * PAGE..26 * PAGE, 28 * PAGE..29 * PAGE]);
    }

    #[test]
    fn a_short_memory_file_is_refused() {
        let restored = Memory::restore(SIZE, &tempfile::tempfile().unwrap(), Vec::new());
        assert!(matches!(restored, Err(Error::Damaged(_))));
    }
}
