//! Writes a tree as a sparse ext4 file, without root.
//!
//! The file system is only a little larger than its contents, but is laid out for the tens or hundreds of
//! GiB that a sandbox grows it to.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::process::Stdio;

use tar::{EntryType, Header};

use crate::Builder;
use crate::archive::Bytes;
use crate::debian::{self, Tools};
use crate::error::{At, Error, bad, shown};
use crate::progress::Task;
use crate::tree::{Kind, Node, Tree};

const BLOCK: u64 = 4096;
const GROUP: u64 = 128 << 20;
const JOURNAL: u64 = 64 << 20;
const BYTES_PER_INODE: u64 = 16384;
/// mke2fs searches a folder from its start for each name that it adds: 20,000 names in one take it 15 s. All
/// folders together may cost as much as one of this size.
const MAX_FOLDER: u64 = 100_000;
/// All of a file's attributes share one block.
const MAX_ATTRIBUTE: usize = 4000;

/// `meta_bg` lets it grow without limit and with nothing reserved. An orphan file would be read whole at
/// each mount. Since the file is sparse, inode tables and the journal need no zeroing.
pub(crate) const OPTIONS: &str = "-q -t ext4 -T default -b 4096 -I 256 -i 16384 -m 0 -J size=64 \
    -O ^resize_inode,meta_bg,^orphan_file -E assume_storage_prezeroed=1,root_owner=0:0,nodiscard";

impl Builder {
    pub(crate) fn formatter(&self, task: &Task) -> Result<Tools, Error> {
        self.tools("e2fsprogs", "e2fsprogs,libarchive13t64", task)
    }

    /// Returns the size of the file that it made.
    pub(crate) fn format(&self, tree: &Tree, disk: &Path, task: &Task) -> Result<u64, Error> {
        let tools = self.formatter(&task.part(0..30))?;
        task.step("writing the file system", 30);
        if tree.folder_sizes().map(|names| names * names).sum::<u64>() > MAX_FOLDER.pow(2) {
            return Err(bad(format!(
                "the image's folders are too large: the limit is {MAX_FOLDER} names in one"
            )));
        }
        let bytes = size(tree)?;
        File::create_new(disk).and_then(|file| file.set_len(bytes)).at("creating", disk)?;
        populate(&tools, tree, disk)?;
        set_attributes(&tools, tree, disk)?;
        Ok(bytes)
    }
}

/// Whole block groups only: the first ones fix how many inodes each later one gets.
fn size(tree: &Tree) -> Result<u64, Error> {
    let (mut data, mut inodes) = (0, 0);
    let mut seen = std::collections::HashSet::new();
    tree.walk(|path, number, node| {
        // Its directory entry, with room for the ends of blocks that stay empty.
        data += 2 * (12 + path.len().min(255) as u64);
        if seen.insert(number) {
            inodes += 1;
            data += BLOCK * u64::from(!node.metadata.attributes.is_empty());
            data += match &node.kind {
                Kind::File { size, .. } => size.next_multiple_of(BLOCK),
                Kind::Folder(_) | Kind::Symlink(_) => BLOCK,
                Kind::Special { .. } => 0,
            };
        }
        Ok(())
    })?;
    let with_room = (data + JOURNAL) / 10 * 11 + (16 << 20);
    Ok(with_room.max((inodes + 1024) * BYTES_PER_INODE).max(2 * GROUP).next_multiple_of(GROUP))
}

fn populate(tools: &Tools, tree: &Tree, disk: &Path) -> Result<(), Error> {
    let mut mke2fs = tools.command("usr/sbin/mke2fs");
    mke2fs.env("MKE2FS_CONFIG", tools.0.join("etc/mke2fs.conf"));
    mke2fs.args(OPTIONS.split_whitespace()).args(["-d", "-"]).arg(disk);
    mke2fs.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped());
    let mut child = mke2fs.spawn().at("starting", "mke2fs")?;
    let stdin = BufWriter::with_capacity(1 << 16, child.stdin.take().expect("it is piped"));
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| write_tar(tree, stdin));
        debian::checked("mke2fs", child.wait_with_output().at("waiting for", "mke2fs")?)?;
        writer.join().expect("the writer does not panic")
    })
}

/// mke2fs takes no extended attributes but capabilities from a tar, so debugfs adds them all.
fn set_attributes(tools: &Tools, tree: &Tree, disk: &Path) -> Result<(), Error> {
    let beside = disk.parent().unwrap_or(disk);
    let folder = tempfile::tempdir_in(beside).at("creating a folder in", beside)?;
    let mut script = Bytes::new();
    let mut values = HashMap::new();
    tree.walk(|path, _, node| {
        for (name, value) in &node.metadata.attributes {
            let next = values.len();
            let file = *values.entry(value.clone()).or_insert(next);
            if file == next {
                fs::write(folder.path().join(file.to_string()), value).at("writing in", &folder)?;
            }
            let line = [format!("ea_set -f {file}").into_bytes(), quoted(path), quoted(name.as_bytes())];
            let line = line.join(&b' ');
            // debugfs would take what follows a line's end, or overflows its buffer, as another command.
            if line.len() > 1000 || line.iter().any(u8::is_ascii_control) || value.len() > MAX_ATTRIBUTE {
                let (name, path) = (shown(name.as_bytes()), shown(path));
                return Err(bad(format!("the attribute {name:?} of {path:?} is too large or oddly named")));
            }
            script.extend(line);
            script.push(b'\n');
        }
        Ok(())
    })?;
    if script.is_empty() {
        return Ok(());
    }
    fs::write(folder.path().join("script"), script).at("writing in", &folder)?;
    let mut debugfs = tools.command("usr/sbin/debugfs");
    debugfs.args(["-w", "-f", "script"]).arg(disk).current_dir(&folder).stdout(Stdio::null());
    let output = debugfs.output().at("running", "debugfs")?;
    // It prints its version, and succeeds even if commands fail.
    if let Some(complaint) = String::from_utf8_lossy(&output.stderr).lines().nth(1) {
        return Err(bad(format!("an extended attribute could not be set: {}", shown(complaint.as_bytes()))));
    }
    debian::checked("debugfs", output).map(drop)
}

fn quoted(word: &[u8]) -> Bytes {
    [b"\"", &word.split(|&byte| byte == b'"').collect::<Vec<_>>().join(&b"\"\""[..])[..], b"\""].concat()
}

/// The plainest tar there is: each path once, after its folder, with names as raw bytes.
fn write_tar(tree: &Tree, out: impl Write) -> Result<(), Error> {
    let mut tar = tar::Builder::new(out);
    let mut first_paths = HashMap::<usize, Bytes>::new();
    tree.walk(|path, number, node| {
        let first = first_paths.get(&number).map(Vec::as_slice);
        append(&mut tar, tree, path, node, first).at("writing to", "mke2fs")?;
        first_paths.entry(number).or_insert_with(|| path.to_vec());
        Ok(())
    })?;
    tar.into_inner().and_then(|mut out| out.flush()).at("writing to", "mke2fs")
}

fn append(
    tar: &mut tar::Builder<impl Write>,
    tree: &Tree,
    path: &[u8],
    node: &Node,
    linked_to: Option<&[u8]>,
) -> io::Result<()> {
    let mut header = Header::new_gnu();
    header.set_mode(node.metadata.mode);
    header.set_uid(node.metadata.uid.into());
    header.set_gid(node.metadata.gid.into());
    header.set_mtime(node.metadata.modified);
    let (mut offset, mut size, mut target) = (0, 0, &[][..]);
    let kind = match (linked_to, &node.kind) {
        (Some(first), _) => {
            target = first;
            EntryType::Link
        }
        (None, Kind::Folder(_)) => EntryType::Directory,
        (None, Kind::File { offset: at, size: bytes }) => {
            (offset, size) = (*at, *bytes);
            EntryType::Regular
        }
        (None, Kind::Symlink(to)) => {
            target = to;
            EntryType::Symlink
        }
        (None, Kind::Special { kind, major, minor }) => {
            header.set_device_major(*major)?;
            header.set_device_minor(*minor)?;
            *kind
        }
    };
    header.set_entry_type(kind);
    header.set_size(size);
    put_name(tar, EntryType::GNULongName, &mut header.as_old_mut().name, path)?;
    put_name(tar, EntryType::GNULongLink, &mut header.as_old_mut().linkname, target)?;
    header.set_cksum();
    tar.append(&header, tree.contents(offset, size))
}

/// The tar crate's own setters tidy a path, which would change a symbolic link's target.
fn put_name(
    tar: &mut tar::Builder<impl Write>,
    long_kind: EntryType,
    field: &mut [u8; 100],
    name: &[u8],
) -> io::Result<()> {
    let fitting = name.len().min(field.len());
    field[..fitting].copy_from_slice(&name[..fitting]);
    if fitting == name.len() {
        return Ok(());
    }
    let mut header = Header::new_gnu();
    header.set_path("long")?;
    header.set_entry_type(long_kind);
    header.set_size(name.len() as u64 + 1);
    header.set_cksum();
    tar.append(&header, [name, &[0]].concat().as_slice())
}

/// The superblock's `s_uuid`, which mke2fs chose at random.
pub(crate) fn uuid(disk: &Path) -> io::Result<[u8; 16]> {
    let mut uuid = [0; 16];
    std::os::unix::fs::FileExt::read_exact_at(&File::open(disk)?, &mut uuid, 1024 + 0x68)?;
    Ok(uuid)
}
