//! Images, made with mke2fs and changed with debugfs.

use std::fs::{self, File};
use std::io::Read;
use std::ops::ControlFlow;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use slipway_ext4::{Change, FileSystem, Result};
use tempfile::TempDir;

/// The features of slipway's own images.
pub(crate) const OURS: &str =
    "-t ext4 -b 4096 -O ^resize_inode,meta_bg,64bit,metadata_csum,metadata_csum_seed";

pub(crate) struct Image {
    pub(crate) folder: TempDir,
    pub(crate) path: PathBuf,
}

/// Xorshift, for contents and mutations that are the same in each run.
pub(crate) struct Random(pub(crate) u64);

impl Random {
    pub(crate) fn below(&mut self, bound: usize) -> usize {
        self.0 ^= self.0 << 13;
        self.0 ^= self.0 >> 7;
        self.0 ^= self.0 << 17;
        (self.0 >> 16) as usize % bound
    }

    pub(crate) fn bytes(&mut self, count: usize) -> Vec<u8> {
        (0..count).map(|_| self.below(256) as u8).collect()
    }
}

/// Fills a folder with one of everything, and `many` small files.
pub(crate) fn sample(tree: &Path, many: usize) {
    fs::create_dir_all(tree.join("a/b/c")).unwrap();
    fs::create_dir(tree.join("many")).unwrap();
    (0..many).for_each(|n| fs::write(tree.join(format!("many/file-{n:04}")), n.to_string()).unwrap());
    fs::write(tree.join("a/b/c/note"), "note").unwrap();
    fs::write(tree.join("a.txt"), "sorts between a and a/b as text").unwrap();
    fs::write(tree.join("empty"), "").unwrap();
    fs::write(tree.join("noise"), Random(1).bytes(300_001)).unwrap();
    fs::set_permissions(tree.join("noise"), fs::Permissions::from_mode(0o750)).unwrap();
    fs::write(tree.join(std::ffi::OsStr::from_bytes(b"odd \n\xff")), "odd").unwrap();
    fs::write(tree.join("n".repeat(255)), "long").unwrap();
    // More pieces than an inode holds, so that it has an extent tree.
    let sparse = File::create(tree.join("sparse")).unwrap();
    (0..12).for_each(|piece| sparse.write_all_at(b"piece", piece * 100_000 + 9000).unwrap());
    fs::hard_link(tree.join("noise"), tree.join("a/twin")).unwrap();
    symlink("a/b", tree.join("short")).unwrap();
    symlink(format!("/{}a/b/c/note", "a/../".repeat(30)), tree.join("a/long")).unwrap();
}

/// Standard output of a line of shell that must succeed.
#[track_caller]
pub(crate) fn sh(folder: &Path, line: &str) -> String {
    let line = format!("PATH=$PATH:/usr/sbin:/sbin; {line}");
    let output = Command::new("sh").args(["-c", &line]).current_dir(folder).output().unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{line}: {stdout}{stderr}");
    stdout.into_owned()
}

impl Image {
    pub(crate) fn new(options: &str, size: &str, fill: impl FnOnce(&Path)) -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("tree")).unwrap();
        fill(&folder.path().join("tree"));
        sh(
            folder.path(),
            &format!("mke2fs -q -E lazy_itable_init,lazy_journal_init {options} -d tree disk {size}"),
        );
        Self { path: folder.path().join("disk"), folder }
    }

    pub(crate) fn copy(&self) -> Self {
        let folder = tempfile::tempdir().unwrap();
        self.sh(&format!("cp --sparse=always disk {}", folder.path().display()));
        Self { path: folder.path().join("disk"), folder }
    }

    /// A copy with zeros wherever the reader says that nothing is in use.
    pub(crate) fn used_part(&self) -> Self {
        let (copy, from) = (self.copy(), File::open(&self.path).unwrap());
        let to = File::create(&copy.path).unwrap();
        to.set_len(from.metadata().unwrap().len()).unwrap();
        for range in self.open().in_use().unwrap() {
            let mut bytes = vec![0; (range.end - range.start) as usize];
            from.read_exact_at(&mut bytes, range.start).unwrap();
            to.write_all_at(&bytes, range.start).unwrap();
        }
        copy
    }

    #[track_caller]
    pub(crate) fn sh(&self, line: &str) -> String {
        sh(self.folder.path(), line)
    }

    pub(crate) fn put(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.folder.path().join(name), bytes).unwrap();
    }

    /// Runs commands that are parted by semicolons.
    #[track_caller]
    pub(crate) fn debugfs(&self, commands: &str) {
        self.put("commands", commands.replace("; ", "\n"));
        let complaints = self.sh("debugfs -w -f commands disk 2>&1 >/dev/null");
        assert_eq!(complaints.lines().count(), 1, "{commands}: {complaints}");
    }

    /// The block of the disk that holds a block of a file.
    pub(crate) fn block_of(&self, file: &str, block: u64) -> u64 {
        self.sh(&format!("debugfs -R 'bmap {file} {block}' disk")).trim().parse().unwrap()
    }

    pub(crate) fn bytes(&self) -> Vec<u8> {
        fs::read(&self.path).unwrap()
    }

    pub(crate) fn patch(&self, offset: u64, bytes: &[u8]) {
        File::options().write(true).open(&self.path).unwrap().write_all_at(bytes, offset).unwrap();
    }

    pub(crate) fn try_open(&self) -> Result<FileSystem> {
        FileSystem::open(File::open(&self.path).unwrap())
    }

    #[track_caller]
    pub(crate) fn open(&self) -> FileSystem {
        self.try_open().unwrap()
    }

    #[track_caller]
    pub(crate) fn read(&self, path: &str) -> Vec<u8> {
        let (files, mut bytes) = (self.open(), Vec::new());
        files.contents(&files.lookup(path.as_bytes()).unwrap()).unwrap().read_to_end(&mut bytes).unwrap();
        bytes
    }

    #[track_caller]
    pub(crate) fn tar(&self) -> Vec<u8> {
        let (files, mut tar) = (self.open(), Vec::new());
        files.archive(&files.lookup(b"/").unwrap(), &mut tar).unwrap();
        tar
    }

    /// Lines like `+ path`. Only the blocks that really differ are given as differing.
    pub(crate) fn diff(&self, after: &Self) -> Vec<String> {
        let (ours, theirs, mut lines) = (self.bytes(), after.bytes(), Vec::new());
        let blocks = ours.chunks(1024).zip(theirs.chunks(1024)).zip((0..).step_by(1024));
        let differing: Vec<_> = blocks.filter(|((a, b), _)| a != b).map(|(_, at)| at..at + 1024).collect();
        let report = |found: slipway_ext4::Difference| {
            let sign = match found.change {
                Change::Added => '+',
                Change::Changed => '~',
                Change::Removed => '-',
            };
            lines.push(format!("{sign} {}", String::from_utf8_lossy(&found.entry.path)));
            ControlFlow::Continue(())
        };
        self.open().diff(&after.open(), &differing, report).unwrap();
        lines
    }
}

pub(crate) fn position(bytes: &[u8], wanted: &[u8]) -> Option<u64> {
    bytes.windows(wanted.len()).position(|window| window == wanted).map(|at| at as u64)
}
