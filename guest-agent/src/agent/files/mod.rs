//! File operations. Each runs with its user's own permissions, so the kernel decides what is allowed.

mod archive;
mod paths;
mod search;

use std::fs::{self, File, Metadata, OpenOptions, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustix::fs::{CWD, RenameFlags};
use rustix::io::Errno;

use super::channel::Channel;
use super::failure::{Context, Result, invalid};
use super::users::User;
use crate::protocol::frame::{Kind, MAX_DATA};
use crate::protocol::{Entry, FileRequest, Listing, MAX_ENTRIES, Replaced};
use paths::Paths;
use search::Gathered;

const MODE_BITS: u32 = 0o7777;

pub(super) fn answer(user: &User, confined: bool, request: FileRequest, channel: &mut Channel) -> Result {
    let paths = Paths { home: Path::new(&user.home), confined };
    user.act(|| match request {
        FileRequest::Read { path } => read(&paths.target(&path)?, channel),
        FileRequest::Write { path, mode } => {
            let (path, mut upload) = (paths.target(&path)?, channel.upload());
            write(&path, mode, |file| {
                while let bytes @ [_, ..] = upload.next(MAX_DATA)? {
                    file.write_all(bytes).context(doing("writing", &path))?;
                }
                Ok(())
            })?;
            channel.reply(&stat(&path)?)
        }
        FileRequest::Pack { path, name } => archive::pack(&paths.target(&path)?, name, channel),
        FileRequest::Unpack { path } => {
            let path = paths.target(&path)?;
            archive::unpack(&path, channel)?;
            channel.reply(&stat(&path)?)
        }
        FileRequest::Stat { path } => channel.reply(&stat(&paths.name(&path)?)?),
        FileRequest::List { path } => channel.reply(&list(&paths.target(&path)?)?),
        FileRequest::MakeFolder { path, mode } => {
            let path = paths.target(&path)?;
            fs::create_dir_all(&path).context(doing("making", &path))?;
            channel.reply(&mode.map_or_else(|| stat(&path), |mode| set_mode(&path, mode))?)
        }
        FileRequest::SetMode { path, mode } => channel.reply(&set_mode(&paths.target(&path)?, mode)?),
        FileRequest::Move { from, to, overwrite } => {
            channel.reply(&rename(&paths.removable(&from)?, &paths.removable(&to)?, overwrite)?)
        }
        FileRequest::Delete { path, recursive } => {
            let path = paths.removable(&path)?;
            delete(&path, recursive).context(doing("deleting", &path))?;
            channel.reply(&text(&path))
        }
        FileRequest::Search { path, glob } => {
            channel.reply(&search::by_name(&paths.target(&path)?, &glob, channel)?)
        }
        FileRequest::Find { path, pattern, regex } => {
            channel.reply(&search::by_contents(&paths.target(&path)?, &pattern, regex, channel)?)
        }
        FileRequest::Replace { paths: wanted, pattern, replacement } => {
            let replace = |path: &str| search::replace(&paths.target(path)?, &pattern, &replacement);
            let items = wanted.into_iter().map(|path| Replaced { outcome: replace(&path), path }).collect();
            channel.reply(&Listing { path: user.home.clone(), items, truncated: false })
        }
    })
}

/// Formats only when there is a failure to describe.
pub(super) fn doing(verb: &str, path: &Path) -> impl std::fmt::Display {
    std::fmt::from_fn(move |f| write!(f, "{verb} {}", path.display()))
}

fn text(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}

fn entry(path: &Path, own: Metadata) -> Entry {
    let is_symlink = own.is_symlink();
    let metadata = if is_symlink { fs::metadata(path).unwrap_or(own) } else { own };
    Entry {
        path: text(path),
        is_folder: metadata.is_dir(),
        is_symlink,
        size: metadata.len(),
        mode: metadata.mode() & MODE_BITS,
        modified_ms: metadata.mtime().saturating_mul(1000).saturating_add(metadata.mtime_nsec() / 1_000_000),
    }
}

fn stat(path: &Path) -> Result<Entry> {
    Ok(entry(path, fs::symlink_metadata(path).context(doing("reading", path))?))
}

/// Refuses a pipe or device, which could keep a reader waiting, or feed it, for ever.
fn open_regular(path: &Path) -> io::Result<(File, Metadata)> {
    let file = OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)?;
    match file.metadata()? {
        metadata if metadata.is_file() => Ok((file, metadata)),
        metadata if metadata.is_dir() => Err(Errno::ISDIR.into()),
        _ => Err(io::Error::new(ErrorKind::InvalidInput, "Not a regular file")),
    }
}

fn read(path: &Path, channel: &mut Channel) -> Result {
    let (file, metadata) = open_regular(path).context(doing("reading", path))?;
    channel.queue(&entry(path, metadata))?;
    while channel.queue_from(Kind::Data, file.as_fd()).context(doing("reading", path))? > 0 {
        if channel.queued() >= MAX_DATA / 4 {
            channel.flush()?;
        }
    }
    channel.queue_bytes(Kind::End, &[]);
    channel.flush()
}

/// Writes beside the file and renames, so that it is never seen half written. Where that would change its
/// owner or part it from its other names, or the folder does not allow it, writes in place.
pub(super) fn write(path: &Path, mode: Option<u32>, fill: impl FnOnce(&mut File) -> Result) -> Result {
    let writing = || doing("writing", path);
    let mut options = OpenOptions::new();
    options.write(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY);
    let old = match options.open(path).and_then(|file| Ok((file.metadata()?, file))) {
        Err(error) if error.kind() == ErrorKind::NotFound => None,
        old => Some(old.context(writing())?),
    };
    if old.as_ref().is_some_and(|(metadata, _)| !metadata.is_file()) {
        return Err(invalid(format!("{}: Not a regular file", writing())));
    }
    let set_mode = |file: &File, mode: Option<u32>| {
        mode.map_or(Ok(()), |mode| file.set_permissions(Permissions::from_mode(mode & MODE_BITS)))
            .context(writing())
    };
    let final_mode = mode.or(old.as_ref().map(|(metadata, _)| metadata.mode()));
    let mut draft = match (Draft::beside(path, final_mode, old.as_ref().map(|(metadata, _)| metadata)), old) {
        (Ok(draft), _) => draft,
        (Err(error), Some((_, mut file))) if error.kind() != ErrorKind::StorageFull => {
            file.set_len(0).context(writing())?;
            set_mode(&file, mode)?;
            return fill(&mut file);
        }
        (Err(error), _) => return Err(error).context(writing()),
    };
    fill(&mut draft.file)?;
    set_mode(&draft.file, final_mode)?;
    fs::rename(&draft.path, path).context(writing())?;
    draft.path.clear();
    Ok(())
}

/// A file that is removed again unless it has been renamed.
struct Draft {
    path: PathBuf,
    file: File,
}

impl Draft {
    fn beside(target: &Path, mode: Option<u32>, old: Option<&Metadata>) -> io::Result<Self> {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let folder = target.parent().ok_or(Errno::ISDIR)?;
        let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros();
        let path = folder.join(format!(".slipway-{now:x}-{}", COUNT.fetch_add(1, Relaxed)));
        let create = || {
            OpenOptions::new().write(true).create_new(true).mode(mode.unwrap_or(0o666) & 0o777).open(&path)
        };
        let file = create().or_else(|_| fs::create_dir_all(folder).and_then(|()| create()))?;
        let draft = Self { path, file };
        if let Some(old) = old {
            if old.nlink() > 1 || old.dev() != draft.file.metadata()?.dev() {
                return Err(Errno::XDEV.into());
            }
            std::os::unix::fs::fchown(&draft.file, Some(old.uid()), Some(old.gid()))?;
        }
        Ok(draft)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if !self.path.as_os_str().is_empty() {
            let _ = fs::remove_file(&self.path);
        }
    }
}

fn list(path: &Path) -> Result<Listing<Entry>> {
    let mut gathered = Gathered::new(path, MAX_ENTRIES);
    for item in fs::read_dir(path).context(doing("listing", path))? {
        let item = item.context(doing("listing", path))?;
        let Ok(metadata) = item.metadata() else { continue };
        let entry = entry(&item.path(), metadata);
        if !gathered.add(entry.path.len(), entry) {
            break;
        }
    }
    gathered.listing.items.sort_unstable_by(|a, b| a.path.cmp(&b.path));
    Ok(gathered.listing)
}

fn set_mode(path: &Path, mode: u32) -> Result<Entry> {
    fs::set_permissions(path, Permissions::from_mode(mode & MODE_BITS))
        .context(doing("changing the mode of", path))?;
    stat(path)
}

fn rename(from: &Path, to: &Path, overwrite: bool) -> Result<Entry> {
    let flags = if overwrite { RenameFlags::empty() } else { RenameFlags::NOREPLACE };
    fs::symlink_metadata(from)
        .and_then(|_| to.parent().map_or(Ok(()), fs::create_dir_all))
        .and_then(|()| Ok(rustix::fs::renameat_with(CWD, from, CWD, to, flags)?))
        .context(format_args!("moving {} to {}", from.display(), to.display()))?;
    stat(to)
}

fn delete(path: &Path, recursive: bool) -> io::Result<()> {
    match (fs::symlink_metadata(path)?.is_dir(), recursive) {
        (false, _) => fs::remove_file(path),
        (true, false) => fs::remove_dir(path),
        (true, true) => fs::remove_dir_all(path),
    }
}
