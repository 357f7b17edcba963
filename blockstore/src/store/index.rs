//! The dedup index: from a block's hash to its address, within a domain.
//!
//! It is only a cache of the packs' tables, and a read never needs it. Each domain has a few sorted runs, newest
//! last, which merge as they grow. Small ones live in memory, and large ones in mapped files. Every entry has its
//! own checksum, so damage can lose a match but never make a wrong one.

#![expect(unsafe_code, reason = "sealed files are mapped")]

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, stream};
use parking_lot::Mutex;

use super::{Store, blocking, names_in};
use crate::format::ids::{PACK_BLOCKS, random};
use crate::format::pack::Hash;
use crate::format::{self, Magic};
use crate::{Domain, Error, PackId, Result};

const MAGIC: &Magic = b"SWINDX";
/// An entry is this much of the hash, the pack's number in the run, the ordinal, and a CRC-32.
const KEY: usize = 22;
type Entry = [u8; 32];
/// A run this long is written to a file.
const FILE_ENTRIES: usize = 2048;
/// How long the first save in a domain waits for the index to catch up.
const CATCH_UP_WAIT: Duration = Duration::from_secs(2);

fn checksum(entry: &Entry, pack: PackId) -> [u8; 4] {
    let mut covered = [0; KEY + 2 + 16];
    covered[..KEY].copy_from_slice(&entry[..KEY]);
    covered[KEY..KEY + 2].copy_from_slice(&entry[26..28]);
    covered[KEY + 2..].copy_from_slice(&pack.0);
    crc32fast::hash(&covered).to_le_bytes()
}

fn prefix(key: &[u8; 32]) -> u64 {
    u64::from_be_bytes(std::array::from_fn(|i| key[i]))
}

fn pack_number(entry: &Entry) -> usize {
    u32::from_le_bytes(std::array::from_fn(|i| entry[KEY + i])) as usize
}

pub(super) struct Run {
    /// Orders a domain's runs by age.
    sequence: u64,
    packs: Vec<PackId>,
    entries: Bytes,
    path: Option<PathBuf>,
}

impl Run {
    fn new(sequence: u64, pack: PackId, hashes: impl Iterator<Item = (u32, Hash)>) -> Self {
        let entries = hashes.map(|(ordinal, mut entry)| {
            entry[KEY..26].fill(0);
            entry[26..28].copy_from_slice(&(ordinal as u16).to_le_bytes());
            let checksum = checksum(&entry, pack);
            entry[28..].copy_from_slice(&checksum);
            entry
        });
        let mut entries: Vec<Entry> = entries.collect();
        entries.sort_unstable_by(|a, b| prefix(a).cmp(&prefix(b)).then_with(|| a.cmp(b)));
        Self { sequence, packs: vec![pack], entries: entries.into_flattened().into(), path: None }
    }

    fn map(sequence: u64, path: PathBuf) -> io::Result<Self> {
        // SAFETY: a run's file is complete before it gets its name, and is never written or truncated again.
        let bytes = Bytes::from_owner(unsafe { memmap2::Mmap::map(&File::open(&path)?) }?);
        let (packs, entries) = format::decode(MAGIC, &bytes).map_err(|_| io::ErrorKind::InvalidData)?;
        Ok(Self { sequence, packs, entries: bytes.slice_ref(entries), path: Some(path) })
    }

    fn entries(&self) -> &[Entry] {
        self.entries.as_chunks().0
    }

    fn find(&self, hash: &Hash) -> Option<(PackId, u32)> {
        let entries = self.entries();
        let last = entries.len().checked_sub(1)?;
        // Hashes are spread evenly, so a few interpolations land within an entry or two.
        let (mut at, mut here) = (0, 0);
        for _ in 0..3 {
            let step = ((i128::from(prefix(hash)) - i128::from(here)) * entries.len() as i128) >> 64;
            at = (at as i128 + step).clamp(0, last as i128) as usize;
            here = prefix(&entries[at]);
        }
        let before = |entry: &Entry| (prefix(entry), &entry[8..KEY]) < (prefix(hash), &hash[8..KEY]);
        let (mut low, mut high, mut step) = (at, at, 2);
        while low > 0 && !before(&entries[low]) {
            (low, step) = (low.saturating_sub(step), step * 2);
        }
        while high < last && before(&entries[high]) {
            (high, step) = ((high + step).min(last), step * 2);
        }
        let entry = entries.get(low + entries[low..=high].partition_point(before))?;
        let pack = *self.packs.get(pack_number(entry)).filter(|_| entry[..KEY] == hash[..KEY])?;
        let ordinal = u16::from_le_bytes([entry[26], entry[27]]).into();
        (entry[28..] == checksum(entry, pack) && ordinal < PACK_BLOCKS).then_some((pack, ordinal))
    }
}

/// The runs that a save looks in, in the order to try them.
pub(super) struct View(Vec<Arc<Run>>);

impl View {
    pub(super) fn find(&self, hash: &Hash) -> Option<(PackId, u32)> {
        self.0.iter().find_map(|run| run.find(hash))
    }
}

pub(super) struct Index {
    folder: PathBuf,
    domains: Mutex<HashMap<Domain, Vec<Arc<Run>>>>,
    /// Held while runs are replaced. New ones may be added meanwhile.
    merging: Mutex<()>,
    caught_up: Mutex<HashSet<Domain>>,
}

impl Index {
    pub(super) fn open(folder: PathBuf) -> Result<Self> {
        fs::create_dir_all(&folder).map_err(Error::file("making", &folder))?;
        let mut domains = HashMap::<_, Vec<_>>::new();
        for name in names_in(&folder)? {
            let path = folder.join(&name);
            let mut parts = name.split('.');
            let named = (|| Some((parts.next()?.parse().ok()?, parts.next()?.parse::<u32>().ok()?)))();
            match named
                .and_then(|(domain, sequence)| Some((domain, Run::map(sequence.into(), path.clone()).ok()?)))
            {
                Some((domain, run)) => domains.entry(domain).or_default().push(Arc::new(run)),
                None => fs::remove_file(&path).map_err(Error::file("removing", &path))?,
            }
        }
        domains.values_mut().for_each(|runs| runs.sort_by_key(|run| run.sequence));
        Ok(Self {
            folder,
            domains: Mutex::new(domains),
            merging: Mutex::default(),
            caught_up: Mutex::default(),
        })
    }

    fn runs(&self, domain: Domain) -> Vec<Arc<Run>> {
        self.domains.lock().get(&domain).cloned().unwrap_or_default()
    }

    pub(super) fn view(&self, domain: Domain) -> View {
        let mut runs = self.runs(domain);
        // A secret domain names no public pack, which would show in the clear what it holds.
        if domain != Domain::PUBLIC && !domain.is_secret() {
            runs.extend(self.runs(Domain::PUBLIC));
        }
        runs.reverse();
        View(runs)
    }

    pub(super) fn packs(&self, domain: Domain) -> HashSet<PackId> {
        self.runs(domain).iter().flat_map(|run| run.packs.iter().copied()).collect()
    }

    pub(super) fn domains(&self) -> Vec<Domain> {
        self.domains.lock().keys().copied().collect()
    }

    fn push(&self, domain: Domain, mut run: Run) {
        let mut domains = self.domains.lock();
        let runs = domains.entry(domain).or_default();
        run.sequence = runs.last().map_or(0, |last| last.sequence + 1);
        runs.push(Arc::new(run));
    }

    fn new_path(&self, domain: Domain, sequence: u64) -> PathBuf {
        self.folder.join(format!("{domain}.{sequence}.{}", hex::encode(random::<6>())))
    }

    /// Takes a sealed run from elsewhere. This blocks.
    pub(super) fn link(&self, domain: Domain, source: &Path) -> io::Result<()> {
        let path = self.new_path(domain, self.runs(domain).last().map_or(0, |last| last.sequence + 1));
        fs::hard_link(source, &path)
            .or_else(|_| std::os::unix::fs::symlink(std::path::absolute(source)?, &path))?;
        self.push(domain, Run::map(0, path)?);
        Ok(())
    }

    /// Merges the newest runs while they are of like size. This blocks.
    fn settle(&self, domain: Domain) -> io::Result<()> {
        let _alone = self.merging.lock();
        let mut runs = self.runs(domain);
        let (mut keep, mut total) = (runs.len(), 0);
        while let Some(run) = runs[..keep].last()
            && (total == 0 || run.entries().len() <= 2 * total || run.path.is_none() && total >= FILE_ENTRIES)
        {
            (keep, total) = (keep - 1, total + run.entries().len().max(1));
        }
        match &runs.split_off(keep)[..] {
            [] => Ok(()),
            [one] if one.path.is_some() || total < FILE_ENTRIES => Ok(()),
            many => self.replace(domain, many, &HashSet::new(), total >= FILE_ENTRIES).map(drop),
        }
    }

    /// Merges all of a domain's runs into one file, and gives its path. This blocks.
    pub(super) fn seal(&self, domain: Domain) -> io::Result<Option<PathBuf>> {
        let _alone = self.merging.lock();
        self.replace(domain, &self.runs(domain), &HashSet::new(), true)
    }

    /// Rewrites the runs in which many packs are `dead`. This blocks.
    pub(super) fn prune(&self, domain: Domain, dead: &HashSet<PackId>) -> io::Result<()> {
        let _alone = self.merging.lock();
        for run in self.runs(domain) {
            if run.packs.iter().filter(|pack| dead.contains(pack)).count() * 4 >= run.packs.len() {
                self.replace(domain, std::slice::from_ref(&run), dead, run.path.is_some())?;
            }
        }
        Ok(())
    }

    /// Replaces neighbouring runs with one. Of equal hashes, the newest is kept.
    fn replace(
        &self,
        domain: Domain,
        old: &[Arc<Run>],
        dead: &HashSet<PackId>,
        to_file: bool,
    ) -> io::Result<Option<PathBuf>> {
        let Some(sequence) = old.last().map(|run| run.sequence) else { return Ok(None) };
        let mut packs = Vec::new();
        let mut renumber = |pack: &PackId| {
            (!dead.contains(pack)).then(|| {
                packs.push(*pack);
                packs.len() as u32 - 1
            })
        };
        let mut inputs: Vec<(&[Entry], Vec<_>)> = old
            .iter()
            .rev()
            .map(|run| (run.entries(), run.packs.iter().map(&mut renumber).collect()))
            .collect();
        let mut merge = |out: &mut dyn Write| {
            let mut written = [0; KEY];
            let key =
                |entry: &'_ Entry| (prefix(entry), u64::from_be_bytes(std::array::from_fn(|i| entry[8 + i])));
            while let Some((entries, numbers)) =
                inputs.iter_mut().filter(|input| !input.0.is_empty()).min_by_key(|input| key(&input.0[0]))
            {
                let mut entry = entries[0];
                *entries = &entries[1..];
                if let Some(Some(number)) =
                    numbers.get(pack_number(&entry)).filter(|_| entry[..KEY] != written)
                {
                    written.copy_from_slice(&entry[..KEY]);
                    entry[KEY..26].copy_from_slice(&number.to_le_bytes());
                    out.write_all(&entry)?;
                }
            }
            io::Result::Ok(())
        };
        let new = if packs.is_empty() {
            None
        } else if to_file {
            let (draft, path) = (self.folder.join("draft"), self.new_path(domain, sequence));
            let mut out = BufWriter::with_capacity(1 << 20, File::create(&draft)?);
            let written = out.write_all(&format::encode(MAGIC, &packs)).and_then(|()| merge(&mut out));
            let named = written.and_then(|()| out.flush()).and_then(|()| fs::rename(&draft, &path));
            named.inspect_err(|_| drop(fs::remove_file(&draft)))?;
            Some(Run::map(sequence, path)?)
        } else {
            let mut entries = Vec::new();
            merge(&mut entries)?;
            Some(Run { sequence, packs, entries: entries.into(), path: None })
        };
        let path = new.as_ref().and_then(|run| run.path.clone());
        let mut domains = self.domains.lock();
        let runs = domains.entry(domain).or_default();
        let at = runs.iter().position(|run| Arc::ptr_eq(run, &old[0])).expect("only a merge removes runs");
        runs.splice(at..at + old.len(), new.map(Arc::new));
        drop(domains);
        old.iter().filter_map(|run| run.path.as_ref()).try_for_each(fs::remove_file).map(|()| path)
    }
}

impl Store {
    /// Adds a pack that is in the bucket.
    pub(super) async fn index_pack(&self, domain: Domain, pack: PackId, hashes: Vec<(u32, Hash)>) {
        self.0.index.push(domain, blocking(move || Run::new(0, pack, hashes.into_iter())).await);
        let store = self.clone();
        tokio::task::spawn_blocking(move || {
            if let Err(error) = store.0.index.settle(domain) {
                tracing::warn!(%error, "could not merge the dedup index");
            }
        });
    }

    /// Indexes the packs that other hosts made, or that were forgotten in a restart.
    pub(super) async fn catch_up(&self, domain: Domain) -> Result<()> {
        let known = self.0.index.packs(domain);
        let listed = self.list_packs(Some(domain)).await?;
        let missing = listed.into_iter().filter(|pack| !pack.condemned && !known.contains(&pack.info.id));
        let each = |pack: super::ListedPack| async move {
            // One that cannot be read is still on its way, or is a matter for a check.
            if let Ok(hashes) = self.fetch_hashes(pack.info).await {
                self.index_pack(domain, pack.info.id, hashes).await;
            }
        };
        stream::iter(missing.collect::<Vec<_>>()).for_each_concurrent(8, each).await;
        Ok(())
    }

    /// Catches up before the first save in a domain, which waits only briefly for it.
    pub(super) async fn prepare_index(&self, domain: Domain) {
        let new = [Domain::PUBLIC, domain]
            .into_iter()
            .filter(|&domain| self.0.index.caught_up.lock().insert(domain));
        let (store, new): (_, Vec<_>) = (self.clone(), new.collect());
        if !new.is_empty() {
            let task = tokio::spawn(async move {
                futures::future::join_all(new.into_iter().map(|domain| store.catch_up(domain))).await
            });
            let _finished = tokio::time::timeout(CATCH_UP_WAIT, task).await;
        }
    }

    /// Whether a save on this host has used the domain's index.
    pub(super) fn uses_index(&self, domain: Domain) -> bool {
        self.0.index.caught_up.lock().contains(&domain)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::format::tests::{mutated, seeded};

    fn hashes() -> impl Iterator<Item = (u32, Hash)> {
        (0..300u32).map(|ordinal| (ordinal, blake3::hash(&ordinal.to_le_bytes()).into()))
    }

    #[test]
    fn every_hash_is_found_even_if_a_guest_has_crowded_them_together() {
        let crowded = |(ordinal, mut hash): (u32, Hash)| {
            hash[..ordinal as usize % 10].fill(0x80);
            (ordinal, hash)
        };
        let run = Run::new(0, PackId([1; 16]), hashes().map(crowded));
        assert!(
            hashes().map(crowded).all(|(ordinal, hash)| run.find(&hash) == Some((PackId([1; 16]), ordinal)))
        );
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_damaged_run_never_gives_a_wrong_address(bytes in mutated(Run::new(0, PackId([1; 16]), hashes()).entries.into())) {
            let run = Run { sequence: 0, packs: vec![PackId([1; 16]), PackId([2; 16])], entries: bytes.into(), path: None };
            prop_assert!(hashes().all(|(ordinal, hash)| run.find(&hash).is_none_or(|found| found == (run.packs[0], ordinal))));
        }
    }
}
