//! A set of the blocks of one pack: those that are cached, or in use.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::ids::PACK_BLOCKS;

#[derive(Debug, Default, Clone, Serialize, Deserialize)]
#[serde(try_from = "Vec<u64>")]
pub(crate) struct BlockSet(Vec<u64>);

impl TryFrom<Vec<u64>> for BlockSet {
    type Error = &'static str;

    fn try_from(words: Vec<u64>) -> Result<Self, Self::Error> {
        if words.len() > PACK_BLOCKS as usize / 64 { Err("larger than a pack") } else { Ok(Self(words)) }
    }
}

impl BlockSet {
    pub(crate) fn insert(&mut self, ordinals: Range<u32>) {
        self.0.resize(self.0.len().max(ordinals.end.div_ceil(64) as usize), 0);
        let mut at = ordinals.start;
        while at < ordinals.end {
            let count = (64 - at % 64).min(ordinals.end - at);
            self.0[at as usize / 64] |= (u64::MAX >> (64 - count)) << (at % 64);
            at += count;
        }
    }

    fn word(&self, index: usize) -> u64 {
        self.0.get(index).copied().unwrap_or(0)
    }

    pub(crate) fn contains(&self, ordinal: u32) -> bool {
        self.word(ordinal as usize / 64) >> (ordinal % 64) & 1 == 1
    }

    pub(crate) fn contains_all(&self, ordinals: Range<u32>) -> bool {
        self.stretch(ordinals.clone(), true) == ordinals.end
    }

    /// Where the stretch of members, or of others, that opens `ordinals` ends.
    pub(crate) fn stretch(&self, ordinals: Range<u32>, members: bool) -> u32 {
        let mut at = ordinals.start;
        while at < ordinals.end {
            let word = self.word(at as usize / 64);
            let alike = (if members { word } else { !word } >> (at % 64)).trailing_ones();
            let whole = alike == 64 - at % 64;
            at += alike;
            if !whole {
                break;
            }
        }
        at.min(ordinals.end)
    }

    /// The stretches of members, or of others, inside `ordinals`.
    pub(crate) fn stretches(&self, ordinals: Range<u32>, members: bool) -> impl Iterator<Item = Range<u32>> {
        let mut at = ordinals.start;
        std::iter::from_fn(move || {
            let start = self.stretch(at..ordinals.end, !members);
            at = self.stretch(start..ordinals.end, members);
            (start < at).then_some(start..at)
        })
    }

    pub(crate) fn runs(&self) -> impl Iterator<Item = Range<u32>> {
        self.stretches(0..self.0.len() as u32 * 64, true)
    }

    pub(crate) fn count(&self) -> u32 {
        self.0.iter().map(|word| word.count_ones()).sum()
    }

    pub(crate) fn without(&self, other: &Self) -> Self {
        Self(self.0.iter().enumerate().map(|(index, word)| word & !other.word(index)).collect())
    }

    /// The sixteen bits from `first`, which is a multiple of sixteen.
    pub(crate) fn mask(&self, first: u32) -> u16 {
        (self.word(first as usize / 64) >> (first % 64)) as u16
    }
}

impl FromIterator<Range<u32>> for BlockSet {
    fn from_iter<I: IntoIterator<Item = Range<u32>>>(runs: I) -> Self {
        let mut set = Self::default();
        runs.into_iter().for_each(|run| set.insert(run));
        set
    }
}
