//! Finding files by name or contents, and replacing text in them.
//!
//! A search follows no links and passes over what its user may not read. It ends when the host leaves.

use std::ffi::CString;
use std::fs::{self, FileType};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags};

use super::{doing, open_regular, text};
use crate::agent::channel::{Channel, poll};
use crate::agent::failure::{Context, Result, invalid};
use crate::agent::sys;
use crate::protocol::frame::MAX_MESSAGE;
use crate::protocol::{Listing, MAX_ENTRIES, MAX_MATCHES, Match};

/// A longer line is searched in pieces of this size.
const MAX_LINE: u64 = 1 << 20;
const MAX_SHOWN: usize = 1000;
const MAX_REPLACED_FILE: usize = 64 << 20;

/// A listing that is kept within a count, and within one message.
pub(super) struct Gathered<T> {
    pub(super) listing: Listing<T>,
    limit: usize,
    bytes: usize,
}

impl<T> Gathered<T> {
    pub(super) fn new(path: &Path, limit: usize) -> Self {
        Self { listing: Listing { path: text(path), items: Vec::new(), truncated: false }, limit, bytes: 0 }
    }

    /// Says whether there was room.
    pub(super) fn add(&mut self, bytes: usize, item: T) -> bool {
        self.bytes += bytes;
        self.listing.truncated = self.listing.items.len() == self.limit || self.bytes > MAX_MESSAGE / 2;
        if !self.listing.truncated {
            self.listing.items.push(item);
        }
        !self.listing.truncated
    }
}

/// Visits all that is under `root`, or `root` itself if it is no folder, until `visit` returns false.
fn walk(root: &Path, host: &Channel, mut visit: impl FnMut(&Path, FileType) -> bool) -> Result {
    let kind = fs::metadata(root).context(doing("searching", root))?.file_type();
    if !kind.is_dir() {
        visit(root, kind);
        return Ok(());
    }
    fs::read_dir(root).context(doing("searching", root))?;
    let mut folders = vec![root.to_owned()];
    while let Some(folder) = folders.pop() {
        if poll(&mut [PollFd::new(host, PollFlags::RDHUP)], Some(Instant::now()))? {
            return Err(invalid("the host closed the stream"));
        }
        for entry in fs::read_dir(folder).into_iter().flatten().map_while(|entry| entry.ok()) {
            let (path, Ok(kind)) = (entry.path(), entry.file_type()) else { continue };
            if !visit(&path, kind) {
                return Ok(());
            }
            if kind.is_dir() && !["/proc", "/sys"].map(Path::new).contains(&path.as_path()) {
                folders.push(path);
            }
        }
    }
    Ok(())
}

pub(super) fn by_name(root: &Path, glob: &str, host: &Channel) -> Result<Listing<String>> {
    // At any depth is how every pattern is taken.
    let glob = CString::new(glob.trim_start_matches("**/")).context("reading the pattern")?;
    let mut found = Gathered::new(root, MAX_ENTRIES);
    walk(root, host, |path, _| {
        let name = CString::new(path.file_name().unwrap_or_default().as_bytes()).unwrap_or_default();
        !sys::matches_glob(&glob, &name) || found.add(text(path).len(), text(path))
    })?;
    found.listing.items.sort_unstable();
    Ok(found.listing)
}

pub(super) fn by_contents(
    root: &Path,
    pattern: &str,
    is_regex: bool,
    host: &Channel,
) -> Result<Listing<Match>> {
    let regex = is_regex.then(|| regex_lite::Regex::new(pattern)).transpose();
    let regex = regex.map_err(|error| invalid(format!("the pattern is no regular expression: {error}")))?;
    let is_match =
        |line: &str| regex.as_ref().map_or_else(|| line.contains(pattern), |regex| regex.is_match(line));
    let mut found = Gathered::new(root, MAX_MATCHES);
    let mut bytes = Vec::new();
    walk(root, host, |path, kind| {
        let Some(Ok((file, _))) = kind.is_file().then(|| open_regular(path)) else { return true };
        let mut reader = BufReader::with_capacity(64 << 10, file);
        if reader.fill_buf().map_or(true, |start| start.contains(&0)) {
            return true;
        }
        let mut number = 1;
        loop {
            bytes.clear();
            let Ok(1..) = reader.by_ref().take(MAX_LINE).read_until(b'\n', &mut bytes) else { return true };
            let line = String::from_utf8_lossy(&bytes);
            let line = line.trim_end_matches(['\n', '\r']);
            if is_match(line) {
                let item = Match {
                    path: text(path),
                    line: number,
                    text: line[..line.floor_char_boundary(MAX_SHOWN)].into(),
                };
                if !found.add(item.path.len() + item.text.len(), item) {
                    return false;
                }
            }
            number += u64::from(bytes.ends_with(b"\n"));
        }
    })?;
    found.listing.items.sort_by(|a, b| a.path.cmp(&b.path));
    Ok(found.listing)
}

/// Bytes that are not UTF-8 are kept as they are.
pub(super) fn replace(path: &Path, pattern: &str, replacement: &str) -> Result<u64> {
    if pattern.is_empty() {
        return Err(invalid("the text to replace is empty"));
    }
    let mut old = Vec::new();
    open_regular(path)
        .and_then(|(file, _)| file.take(MAX_REPLACED_FILE as u64 + 1).read_to_end(&mut old))
        .context(doing("reading", path))?;
    let count: usize = old.utf8_chunks().map(|chunk| chunk.valid().matches(pattern).count()).sum();
    if old.len().max(old.len() - count * pattern.len() + count * replacement.len()) > MAX_REPLACED_FILE {
        return Err(invalid(format!(
            "{} is or would be above {} MiB",
            path.display(),
            MAX_REPLACED_FILE >> 20
        )));
    }
    if count > 0 {
        let mut new = Vec::new();
        for chunk in old.utf8_chunks() {
            new.extend_from_slice(chunk.valid().replace(pattern, replacement).as_bytes());
            new.extend_from_slice(chunk.invalid());
        }
        super::write(path, None, |file| file.write_all(&new).context(doing("writing", path)))?;
    }
    Ok(count as u64)
}
