//! An ordered map from runs of blocks to the places that hold them. The last insert wins.

use std::collections::BTreeMap;
use std::ops::Range;

/// A range of a disk, in bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Extent {
    pub offset: u64,
    pub len: u64,
    /// It reads as zeros and takes no space.
    pub hole: bool,
}

impl Extent {
    /// Appends this extent to a list that ends where it starts.
    pub(crate) fn append_to(self, list: &mut Vec<Self>) {
        match list.last_mut() {
            _ if self.len == 0 => {}
            Some(last) if last.hole == self.hole => last.len += self.len,
            _ => list.push(self),
        }
    }
}

/// Blocks that are held at consecutive places from `place`, or are zeros if it is `None`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Span {
    pub(crate) block: u64,
    pub(crate) count: u64,
    pub(crate) place: Option<u64>,
}

impl Span {
    pub(crate) fn end(&self) -> u64 {
        self.block + self.count
    }

    /// The part inside `blocks`, which must overlap it.
    pub(crate) fn clip(self, blocks: Range<u64>) -> Self {
        let block = self.block.max(blocks.start);
        let place = self.place.map(|place| place + (block - self.block));
        Self { block, count: self.end().min(blocks.end) - block, place }
    }

    /// Grows over `next` if that carries straight on.
    pub(crate) fn absorb(&mut self, next: Self) -> bool {
        let joins = self.end() == next.block && self.place.map(|place| place + self.count) == next.place;
        if joins {
            self.count += next.count;
        }
        joins
    }
}

const ZEROS: u64 = u64::MAX;

#[derive(Debug, Default, Clone)]
pub(crate) struct ExtentMap {
    /// Count and place, by first block.
    spans: BTreeMap<u64, (u64, u64)>,
}

fn span((&block, &(count, place)): (&u64, &(u64, u64))) -> Span {
    Span { block, count, place: (place != ZEROS).then_some(place) }
}

impl ExtentMap {
    pub(crate) fn is_empty(&self) -> bool {
        self.spans.is_empty()
    }

    pub(crate) fn insert(&mut self, new: Span) {
        let mut merged = new;
        while let Some(old) = self.spans.range(..new.end()).next_back().map(span) {
            if old.end() > new.end() {
                self.put(old.clip(new.end()..u64::MAX));
            }
            if old.block >= new.block {
                self.spans.remove(&old.block);
                continue;
            }
            let mut head = old.clip(0..new.block);
            if head.absorb(new) {
                merged = head;
            } else if head != old {
                self.put(head);
            }
            break;
        }
        self.put(merged);
    }

    fn put(&mut self, span: Span) {
        self.spans.insert(span.block, (span.count, span.place.unwrap_or(ZEROS)));
    }

    /// What is mapped at the start of `blocks`, or else how many of them are unmapped.
    pub(crate) fn lookup(&self, blocks: Range<u64>) -> Result<Span, u64> {
        match self.spans.range(..=blocks.start).next_back().map(span) {
            Some(found) if found.end() > blocks.start => Ok(found.clip(blocks)),
            _ if blocks.end - blocks.start == 1 => Err(1),
            _ => {
                Err(self.spans.range(blocks.clone()).next().map_or(blocks.end, |next| *next.0) - blocks.start)
            }
        }
    }

    /// The spans inside `blocks`, in order.
    pub(crate) fn within(&self, blocks: Range<u64>) -> impl DoubleEndedIterator<Item = Span> + '_ {
        let before = self.spans.range(..blocks.start).next_back().map(span);
        let before = before.filter(|span| span.end() > blocks.start && !blocks.is_empty());
        let inside = self.spans.range(blocks.clone()).map(span);
        before.into_iter().chain(inside).map(move |span| span.clip(blocks.clone()))
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = Span> + '_ {
        self.spans.iter().map(span)
    }
}
