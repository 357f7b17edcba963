//! Everything under a folder, depth first and in the order of names. Links are not followed.

use std::collections::HashSet;

use crate::error::limit;
use crate::folder::Listing;
use crate::{FileSystem, Inode, Kind, Result};

/// Four times what Linux takes in one call.
const MAX_PATH: usize = 16 << 10;

#[derive(Debug, Clone)]
pub struct Entry {
    /// From the folder that is walked, with no slash at either end.
    pub path: Vec<u8>,
    pub inode: Inode,
}

/// Ends after its first error.
pub struct Walk<'a> {
    files: &'a FileSystem,
    recursive: bool,
    path: Vec<u8>,
    /// The folders along `path`, each with the length of its part of it.
    open: Vec<(Listing, usize)>,
    /// A folder has one name, so one that comes twice is a loop, or a tree that doubles at each level.
    seen: HashSet<u32>,
}

impl FileSystem {
    /// What is in a folder and, if `recursive`, in the folders under it. Anything else has no entries.
    pub fn walk(&self, folder: &Inode, recursive: bool) -> Result<Walk<'_>> {
        self.device.begin();
        let mut walk =
            Walk { files: self, recursive, path: Vec::new(), open: Vec::new(), seen: HashSet::new() };
        if folder.kind == Kind::Folder {
            walk.enter(folder)?;
        }
        Ok(walk)
    }
}

impl Walk<'_> {
    fn enter(&mut self, folder: &Inode) -> Result<()> {
        folder
            .part()
            .ensure(self.seen.insert(folder.number), "is a folder that is in two places, or in itself")?;
        let held = self.open.last().map_or(0, |(listing, _)| listing.held);
        self.open.push((self.files.listing(folder, held)?, self.path.len()));
        Ok(())
    }

    fn step(&mut self) -> Result<Option<Entry>> {
        while let Some((listing, prefix)) = self.open.last_mut() {
            let Some((name, number)) = listing.peek() else {
                self.open.pop();
                continue;
            };
            self.path.truncate(*prefix);
            self.path.extend(name);
            listing.advance();
            limit(self.path.len() <= MAX_PATH, "a path is longer than 16 KiB")?;
            self.files.device.spend(self.path.len() as u64 / 128)?;
            let entry = Entry { path: self.path.clone(), inode: self.files.inode(number)? };
            if self.recursive && entry.inode.kind == Kind::Folder {
                self.path.push(b'/');
                self.enter(&entry.inode)?;
            }
            return Ok(Some(entry));
        }
        Ok(None)
    }
}

impl Iterator for Walk<'_> {
    type Item = Result<Entry>;

    fn next(&mut self) -> Option<Result<Entry>> {
        self.step().inspect_err(|_| self.open.clear()).transpose()
    }
}
