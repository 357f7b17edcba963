//! The names in a folder, and paths. An indexed folder is read like any other: to a reader that goes through
//! every block, its index looks like deleted entries.

use std::ops::Range;

use crate::error::limit;
use crate::fields::{le16, le32};
use crate::inode::ROOT;
use crate::{Error, FileSystem, Inode, Kind, Result};

/// The memory that the names of the folders along one path may take: some three million names.
const MAX_LISTED_BYTES: usize = 128 << 20;
const MAX_LINKS: usize = 40;
const HEADER: usize = 8;

/// The names in a folder that have not been taken yet. None is empty, `.` or `..`, holds a slash or a NUL, or
/// comes twice, so each is safe as a part of a path.
#[derive(Default)]
pub(crate) struct Listing {
    text: Vec<u8>,
    /// In descending order.
    names: Vec<(Range<u32>, u32)>,
    /// The memory that this takes, with the listings of the folders above it.
    pub(crate) held: usize,
}

fn slice<'a>(text: &'a [u8], name: &Range<u32>) -> &'a [u8] {
    &text[name.start as usize..name.end as usize]
}

impl Listing {
    /// The first name, and its inode.
    pub(crate) fn peek(&self) -> Option<(&[u8], u32)> {
        self.names.last().map(|(name, inode)| (slice(&self.text, name), *inode))
    }

    pub(crate) fn advance(&mut self) {
        self.names.pop();
    }

    fn find(&self, wanted: &[u8]) -> Option<u32> {
        let found = self.names.binary_search_by(|(name, _)| wanted.cmp(slice(&self.text, name)));
        found.ok().map(|at| self.names[at].1)
    }

    fn add_block(&mut self, folder: &Inode, mut block: &[u8]) -> Result<()> {
        let broken = || folder.part().damaged("is a folder with a broken entry");
        while !block.is_empty() {
            let header = block.get(..HEADER).ok_or_else(broken)?;
            let (entry, rest) = block.split_at_checked(le16(header, 4).into()).ok_or_else(broken)?;
            let name = entry.get(HEADER..HEADER + usize::from(header[6])).ok_or_else(broken)?;
            let inode = le32(header, 0);
            block = rest;
            if inode == 0 || name == b"." || name == b".." {
                continue;
            }
            let is_name = !name.is_empty() && !name.contains(&b'/') && !name.contains(&0);
            folder.part().ensure(is_name, "is a folder with an impossible name in it")?;
            self.held += name.len() + size_of::<(Range<u32>, u32)>();
            limit(
                self.held <= MAX_LISTED_BYTES,
                "the names in a folder and those above it take over 128 MiB",
            )?;
            let start = self.text.len() as u32;
            self.text.extend(name);
            self.names.push((start..self.text.len() as u32, inode));
        }
        Ok(())
    }
}

impl FileSystem {
    /// `held` is that of the listing of the folder above, if the caller keeps it.
    pub(crate) fn listing(&self, folder: &Inode, held: usize) -> Result<Listing> {
        folder.part().ensure(folder.size <= self.disk_bytes(), "is a folder larger than the disk")?;
        let mut listing = Listing { held, ..Listing::default() };
        let end = folder.size / self.device.block_size;
        for extent in self.extents(folder)?.0.iter().filter(|extent| extent.written) {
            for block in extent.on_disk().take(end.saturating_sub(extent.logical) as usize) {
                // Deleted entries take time too.
                self.device.spend(self.device.block_size / 128)?;
                listing.add_block(folder, &self.device.block(block)?)?;
            }
        }
        let Listing { text, names, .. } = &mut listing;
        self.device.spend(names.len() as u64)?;
        names.sort_unstable_by(|a, b| slice(text, &b.0).cmp(slice(text, &a.0)));
        let distinct = names.windows(2).all(|pair| slice(text, &pair[0].0) != slice(text, &pair[1].0));
        folder.part().ensure(distinct, "is a folder with one name in it twice")?;
        Ok(listing)
    }

    /// What a path from the root leads to. Links are followed, the last too, and never out of the file system.
    pub fn lookup(&self, path: &[u8]) -> Result<Inode> {
        self.device.begin();
        let shown = || String::from_utf8_lossy(path).into_owned();
        let parts = |path: &[u8]| path.rsplit(|&byte| byte == b'/').map(<[u8]>::to_vec).collect::<Vec<_>>();
        let (root, mut pending, mut links) = (self.inode(ROOT)?, parts(path), 0);
        let mut trail: Vec<Inode> = Vec::new();
        while let Some(name) = pending.pop() {
            let here = trail.last().unwrap_or(&root);
            if here.kind != Kind::Folder {
                return Err(Error::Path { path: shown(), problem: "Not a directory" });
            }
            match name.as_slice() {
                b"" | b"." => {}
                b".." => drop(trail.pop()),
                name => {
                    let found = self.listing(here, 0)?.find(name).ok_or_else(|| Error::NotFound(shown()))?;
                    let inode = self.inode(found)?;
                    if inode.kind != Kind::Symlink {
                        trail.push(inode);
                        continue;
                    }
                    links += 1;
                    if links > MAX_LINKS {
                        return Err(Error::Path {
                            path: shown(),
                            problem: "Too many levels of symbolic links",
                        });
                    }
                    let target = self.target(&inode)?;
                    if target.starts_with(b"/") {
                        trail.clear();
                    }
                    pending.extend(parts(&target));
                }
            }
        }
        Ok(trail.pop().unwrap_or(root))
    }
}
