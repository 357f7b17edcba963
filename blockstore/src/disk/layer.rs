//! One overlay file, and what it holds.

use std::fs::File;
use std::sync::Arc;

use crate::Error;
use crate::extent_map::{ExtentMap, Span};
use crate::format::journal::{self, UNIT};

pub(super) struct Layer {
    pub(super) number: u64,
    pub(super) file: Arc<File>,
    /// From blocks to slots. A slot is entered once its write has completed, and is never reused.
    pub(super) map: ExtentMap,
    /// Slots given out.
    pub(super) slots: u64,
    /// Changes to the map that no flush has taken yet.
    pub(super) unrecorded: Vec<Span>,
    /// Where the next record goes.
    pub(super) journal_end: u64,
    /// A write has completed since the last sync began.
    pub(super) dirty: bool,
}

impl Layer {
    pub(super) fn new(number: u64, file: File) -> Self {
        let (map, unrecorded) = Default::default();
        Self { number, file: Arc::new(file), map, slots: 0, unrecorded, journal_end: 0, dirty: false }
    }

    /// A layer that an earlier Disk left. It is only read, and synced by the next flush.
    pub(super) fn recover(number: u64, file: File) -> crate::Result<Self> {
        let bytes = journal::read(&file).map_err(Error::system("reading an overlay"))?;
        let found = journal::replay(&bytes).map_err(|problem| Error::malformed("an overlay", problem))?;
        Ok(Self {
            dirty: !found.map.is_empty(),
            map: found.map,
            slots: found.slots,
            ..Self::new(number, file)
        })
    }

    pub(super) fn allocate(&mut self, count: u64) -> u64 {
        self.slots += count;
        self.slots - count
    }

    pub(super) fn enter(&mut self, span: Span) {
        self.map.insert(span);
        if !self.unrecorded.last_mut().is_some_and(|last| last.absorb(span)) {
            self.unrecorded.push(span);
        }
    }

    /// How long the journal would be after a flush.
    pub(super) fn journal_bytes(&self) -> u64 {
        self.journal_end + (self.unrecorded.len() as u64 + 1) * UNIT
    }
}
