//! Folders as tar archives, with modes, times and links. What is unpacked belongs to the user who asked.
//!
//! Unpacking works from the descriptor of each entry's folder, opened once and never outside the
//! destination. The tar crate's own unpacking resolves the whole path again for every file.

use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{AtFlags, Mode, OFlags, ResolveFlags, Timespec, Timestamps};
use rustix::io::Errno;
use tar::{EntryType, Header};

use super::{MODE_BITS, doing, open_regular, stat};
use crate::agent::channel::Channel;
use crate::agent::failure::{Context, Result};
use crate::protocol::frame::{Kind, MAX_DATA};

pub(super) fn pack(root: &Path, name: Option<String>, channel: &mut Channel) -> Result {
    let entry = stat(root)?;
    channel.queue(&entry)?;
    let name = name.unwrap_or_else(|| if entry.is_folder { "." } else { entry.name() }.into());
    let mut archive = tar::Builder::new(io::BufWriter::with_capacity(MAX_DATA / 2, &mut *channel));
    let mut pending = vec![(root.to_owned(), PathBuf::from(name))];
    while let Some((path, name)) = pending.pop() {
        let result = fs::symlink_metadata(&path).and_then(|metadata| {
            if metadata.is_dir() {
                for child in fs::read_dir(&path)? {
                    let child = child?;
                    pending.push((child.path(), name.join(child.file_name())));
                }
            }
            append(&mut archive, &path, &name, &metadata)
        });
        match result {
            // It was deleted since its folder was read.
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            other => other.context(doing("reading", &path))?,
        }
    }
    archive.into_inner().and_then(|mut writer| writer.flush()).context(doing("sending", root))?;
    channel.queue_bytes(Kind::End, &[]);
    channel.flush()
}

/// Sockets, pipes and devices are left out.
fn append(
    archive: &mut tar::Builder<impl Write>,
    path: &Path,
    name: &Path,
    metadata: &Metadata,
) -> io::Result<()> {
    let mut header = Header::new_gnu();
    header.set_metadata(metadata);
    header.set_mode(header.mode()? & MODE_BITS);
    if metadata.is_file() {
        // The size is sent first, so a file that changes meanwhile is cut or padded to it.
        let contents = open_regular(path)?.0.chain(io::repeat(0)).take(metadata.len());
        archive.append_data(&mut header, name, contents)
    } else if metadata.is_symlink() {
        archive.append_link(&mut header, name, fs::read_link(path)?)
    } else if metadata.is_dir() {
        archive.append_data(&mut header, name, io::empty())
    } else {
        Ok(())
    }
}

pub(super) fn unpack(destination: &Path, channel: &mut Channel) -> Result {
    let root = fs::create_dir_all(destination)
        .and_then(|()| File::open(destination))
        .context(doing("making", destination))?;
    let mut unpacker =
        Unpacker { root: root.into(), current: None, folders: Vec::new(), buffer: vec![0; MAX_DATA] };
    let mut archive = tar::Archive::new(channel.upload());
    for entry in archive.entries().context("reading the archive")? {
        let mut entry = entry.context("reading the archive")?;
        let name = entry.path().context("reading the archive")?.into_owned();
        unpacker.add(&name, &mut entry).context(doing("unpacking", &name))?;
    }
    // Only its end shows that the archive was not cut short between two entries.
    io::copy(&mut archive.into_inner(), &mut io::sink()).context("reading the archive")?;
    // Last and deepest first, since filling a folder changes its time, and its mode may forbid that.
    unpacker.folders.sort_by(|a, b| b.0.cmp(&a.0));
    for (name, mode, times) in &unpacker.folders {
        let folder = beneath(&unpacker.root, name, OFlags::RDONLY);
        let set =
            |folder| rustix::fs::fchmod(&folder, *mode).and_then(|()| rustix::fs::futimens(&folder, times));
        match folder.and_then(set) {
            // It was there before, and is somebody else's.
            Err(Errno::PERM) => {}
            other => other.context(doing("unpacking", name))?,
        }
    }
    Ok(())
}

struct Unpacker {
    root: OwnedFd,
    /// The folder of the last entry, which is most often that of the next.
    current: Option<(PathBuf, OwnedFd)>,
    folders: Vec<(PathBuf, Mode, Timestamps)>,
    buffer: Vec<u8>,
}

impl Unpacker {
    fn add(&mut self, name: &Path, entry: &mut tar::Entry<impl Read>) -> io::Result<()> {
        let path = relative(name)?;
        // The destination itself keeps its own mode.
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { return Ok(()) };
        let kind = entry.header().entry_type();
        if kind.is_pax_global_extensions() {
            return Ok(());
        }
        let mode = Mode::from_raw_mode(entry.header().mode()? & MODE_BITS);
        let time = Timespec { tv_sec: entry.header().mtime()?.try_into().unwrap_or(0), tv_nsec: 0 };
        let times = Timestamps { last_access: time, last_modification: time };
        let folder = match self.current.take() {
            Some((current, folder)) if current == parent => folder,
            _ => make_folders(&self.root, parent)?,
        };
        match kind {
            EntryType::Directory => {
                make_folders(&self.root, &path)?;
                self.folders.push((path.clone(), mode, times));
            }
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let mut file =
                    File::from(replacing(&folder, name, || rustix::fs::openat(&folder, name, flags, mode))?);
                let mut missing = entry.size();
                while let length @ 1.. = entry.read(&mut self.buffer)? {
                    file.write_all(&self.buffer[..length])?;
                    missing = missing.saturating_sub(length as u64);
                }
                if missing > 0 {
                    return Err(io::Error::new(ErrorKind::InvalidData, "The archive ends inside this file"));
                }
                // The umask, or the write itself, has cleared these.
                if mode.intersects(Mode::WGRP | Mode::WOTH | Mode::SUID | Mode::SGID) {
                    rustix::fs::fchmod(&file, mode)?;
                }
                rustix::fs::futimens(&file, &times)?;
            }
            EntryType::Symlink => {
                let target = entry.link_name()?.ok_or(Errno::INVAL)?;
                replacing(&folder, name, || rustix::fs::symlinkat(&*target, &folder, name))?;
                rustix::fs::utimensat(&folder, name, &times, AtFlags::SYMLINK_NOFOLLOW)?;
            }
            EntryType::Link => {
                let target = relative(&entry.link_name()?.ok_or(Errno::INVAL)?)?;
                let (within, other) = target.parent().zip(target.file_name()).ok_or(Errno::INVAL)?;
                let within = beneath(&self.root, within, OFlags::PATH)?;
                if target != path {
                    replacing(&folder, name, || {
                        rustix::fs::linkat(&within, other, &folder, name, AtFlags::empty())
                    })?;
                }
            }
            _ => {}
        }
        self.current = Some((parent.to_owned(), folder));
        Ok(())
    }
}

fn leaves_destination() -> io::Error {
    io::Error::new(ErrorKind::InvalidData, "It leads out of the destination")
}

fn relative(name: &Path) -> io::Result<PathBuf> {
    let parts = name.components().filter(|part| !matches!(part, Component::CurDir | Component::RootDir));
    parts
        .map(|part| if part == Component::ParentDir { Err(leaves_destination()) } else { Ok(part) })
        .collect()
}

fn beneath(root: &OwnedFd, path: &Path, flags: OFlags) -> rustix::io::Result<OwnedFd> {
    let flags = flags | OFlags::DIRECTORY | OFlags::CLOEXEC;
    rustix::fs::openat2(root, Path::new(".").join(path), flags, Mode::empty(), ResolveFlags::BENEATH)
}

fn make_folders(root: &OwnedFd, path: &Path) -> io::Result<OwnedFd> {
    match (beneath(root, path, OFlags::PATH), path.parent().zip(path.file_name())) {
        (Err(Errno::NOENT), Some((parent, name))) => {
            rustix::fs::mkdirat(make_folders(root, parent)?, name, Mode::from_raw_mode(0o777))?;
            Ok(beneath(root, path, OFlags::PATH)?)
        }
        (Err(Errno::XDEV), _) => Err(leaves_destination()),
        (other, _) => Ok(other?),
    }
}

/// Never writes through what is already there, which may be a link.
fn replacing<T>(
    folder: &OwnedFd,
    name: &OsStr,
    create: impl Fn() -> rustix::io::Result<T>,
) -> rustix::io::Result<T> {
    match create() {
        Err(Errno::EXIST) => rustix::fs::unlinkat(folder, name, AtFlags::empty()).and_then(|()| create()),
        other => other,
    }
}
