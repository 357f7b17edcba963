//! A folder as a tar. Devices, pipes and sockets are left out, and so are extended attributes.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;

use tar::{Builder, EntryType, Header};

use crate::contents::LARGER_THAN_DISK;
use crate::error::limit;
use crate::{Entry, Error, FileSystem, Inode, Kind, Result};

/// For the first path of each file that has several.
const MAX_LINKED_BYTES: usize = 128 << 20;

enum Member {
    Folder,
    File,
    /// A symbolic link, or another name for a file that came earlier.
    Link(EntryType, Vec<u8>),
}

impl FileSystem {
    /// Finds, without reading any file's bytes, what would make [`FileSystem::archive`] fail half way.
    pub fn check_archive(&self, folder: &Inode) -> Result<()> {
        self.members(folder, |entry, member| match member {
            Member::File => self.extents(&entry.inode).map(drop),
            _ => Ok(()),
        })
    }

    /// Writes what is under a folder, with paths that start from it.
    pub fn archive(&self, folder: &Inode, out: impl Write) -> Result<()> {
        let mut tar = Builder::new(out);
        let unwritten = |error: io::Error| error.downcast().unwrap_or_else(Error::Write);
        self.members(folder, |Entry { path, inode }, member| {
            let (path, mut header) = (OsStr::from_bytes(path), Header::new_gnu());
            header.set_mode(inode.mode.into());
            header.set_uid(inode.uid.into());
            header.set_gid(inode.gid.into());
            header.set_mtime(inode.modified.try_into().unwrap_or(0));
            header.set_size(0);
            let appended = match member {
                Member::Folder => {
                    header.set_entry_type(EntryType::Directory);
                    tar.append_data(&mut header, path, io::empty())
                }
                Member::File => {
                    header.set_entry_type(EntryType::Regular);
                    header.set_size(inode.size);
                    tar.append_data(&mut header, path, self.contents(inode)?)
                }
                Member::Link(kind, target) => {
                    header.set_entry_type(kind);
                    tar.append_link(&mut header, path, OsStr::from_bytes(&target))
                }
            };
            appended.map_err(unwritten)
        })?;
        tar.into_inner().and_then(|mut out| out.flush()).map_err(Error::Write)
    }

    fn members(&self, folder: &Inode, mut each: impl FnMut(&Entry, Member) -> Result<()>) -> Result<()> {
        let (mut linked, mut linked_bytes, mut total) = (HashMap::<u32, Vec<u8>>::new(), 0, 0);
        for entry in self.walk(folder, true)? {
            let entry = entry?;
            let Entry { path, inode } = &entry;
            let member = match (inode.kind, linked.get(&inode.number)) {
                (Kind::Special, _) => continue,
                (Kind::Folder, _) => Member::Folder,
                (Kind::Symlink, _) => Member::Link(EntryType::Symlink, self.target(inode)?),
                (Kind::File, Some(first)) => Member::Link(EntryType::Link, first.clone()),
                (Kind::File, None) => {
                    total += inode.size;
                    limit(total <= self.disk_bytes(), LARGER_THAN_DISK)?;
                    if inode.links > 1 {
                        linked_bytes += path.len() + size_of::<(u32, Vec<u8>)>();
                        limit(
                            linked_bytes <= MAX_LINKED_BYTES,
                            "the paths of its hard links take over 128 MiB",
                        )?;
                        linked.insert(inode.number, path.clone());
                    }
                    Member::File
                }
            };
            each(&entry, member)?;
        }
        Ok(())
    }
}
