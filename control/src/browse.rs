//! Reading a snapshot's files, with no machine. The work is on a blocking thread, and ends when its result is no
//! longer awaited.

use std::io::{self, BufRead, Write};
use std::ops::{ControlFlow, Range};

use bytes::Bytes;
use slipway_blockstore::{Reader, Root};
use slipway_ext4::{Difference, Entry, FileSystem, Inode, Kind, Source};
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, mpsc};
use tokio_util::sync::CancellationToken;

use crate::{Control, Error, Result, Snapshot};

/// The memory that a list of files may take. It is cut there.
const MAX_LIST_BYTES: usize = 32 << 20;
const CHUNK: usize = 256 << 10;

/// A hostile file system can make one reading take a few hundred MiB, so only so many run at once.
static TURNS: Semaphore = Semaphore::const_new(4);
/// Each holds a blocking thread for as long as its client likes, and saves need those threads too.
static DOWNLOADS: Semaphore = Semaphore::const_new(32);

struct Disk {
    reader: Reader,
    runtime: Handle,
    abandoned: CancellationToken,
}

impl Source for Disk {
    fn size(&self) -> io::Result<u64> {
        Ok(self.reader.size())
    }

    fn read(&self, offset: u64, len: usize) -> io::Result<Vec<u8>> {
        self.runtime.block_on(self.reader.read_at(offset, len)).map_err(io::Error::other)
    }

    fn is_cancelled(&self) -> bool {
        self.abandoned.is_cancelled()
    }
}

impl From<slipway_ext4::Error> for Error {
    fn from(error: slipway_ext4::Error) -> Self {
        use slipway_ext4::Error::{NotFound, Path, Read};
        match error {
            Read(cause) => cause.downcast().map_or_else(|cause| Self::Files(Read(cause)), Self::Store),
            NotFound(_) => Self::refused(crate::Refusal::NotFound, "not_found", error.to_string()),
            Path { .. } => Self::invalid("invalid_path", error.to_string()),
            _ => Self::Files(error),
        }
    }
}

pub struct Listed<T> {
    pub items: Vec<T>,
    pub truncated: bool,
    bytes: usize,
}

impl<T> Listed<T> {
    fn new() -> Self {
        Self { items: Vec::new(), truncated: false, bytes: 0 }
    }

    fn add(&mut self, path_bytes: usize, item: T) -> ControlFlow<()> {
        self.bytes += path_bytes + size_of::<T>();
        self.truncated = self.bytes > MAX_LIST_BYTES;
        if self.truncated {
            return ControlFlow::Break(());
        }
        self.items.push(item);
        ControlFlow::Continue(())
    }
}

pub struct SnapshotFile {
    /// With its path from the root of the disk.
    pub entry: Entry,
    /// Where a symbolic link leads.
    pub target: Option<Vec<u8>>,
}

/// Passes bytes to an async reader, at that reader's pace.
struct Pipe(mpsc::Sender<Result<Bytes>>);

impl Write for Pipe {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let sent = self.0.blocking_send(Ok(Bytes::copy_from_slice(bytes)));
        sent.map(|()| bytes.len()).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn from_root(path: &str) -> String {
    format!("/{}", path.trim_start_matches('/'))
}

impl Control {
    fn disk(&self, root: Root, abandoned: CancellationToken) -> Disk {
        Disk { reader: self.store.reader(root), runtime: Handle::current(), abandoned }
    }

    /// Runs `work` on the file systems of some disks.
    pub(crate) async fn browse<const N: usize, T: Send + 'static>(
        &self,
        roots: [Root; N],
        work: impl FnOnce(&[FileSystem]) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (turn, abandoned) = (TURNS.acquire().await, CancellationToken::new());
        let disks = roots.map(|root| self.disk(root, abandoned.clone()));
        let _abandon = abandoned.drop_guard();
        tokio::task::spawn_blocking(move || {
            let _turn = turn;
            work(&disks.into_iter().map(FileSystem::open).collect::<Result<Vec<_>, _>>()?)
        })
        .await?
    }

    /// What is in a folder, and if `recursive` under it. Any other path gives itself.
    pub async fn snapshot_files(
        &self,
        snapshot: &Snapshot,
        path: &str,
        recursive: bool,
    ) -> Result<Listed<SnapshotFile>> {
        let path = from_root(path);
        self.browse([snapshot.root], move |disks| {
            let (files, mut listed) = (&disks[0], Listed::new());
            let (top, prefix) = (files.lookup(path.as_bytes())?, path.trim_matches('/').as_bytes());
            let itself =
                (top.kind != Kind::Folder).then(|| Ok(Entry { path: Vec::new(), inode: top.clone() }));
            for entry in itself.into_iter().chain(files.walk(&top, recursive)?) {
                let Entry { path, inode } = entry?;
                let slash: &[u8] = if prefix.is_empty() || path.is_empty() { b"" } else { b"/" };
                let path = [prefix, slash, &path].concat();
                let target = (inode.kind == Kind::Symlink).then(|| files.target(&inode)).transpose()?;
                let bytes = path.len() + target.as_ref().map_or(0, Vec::len);
                if listed.add(bytes, SnapshotFile { entry: Entry { path, inode }, target }).is_break() {
                    break;
                }
            }
            Ok(listed)
        })
        .await
    }

    pub async fn snapshot_diff(&self, before: &Snapshot, after: &Snapshot) -> Result<Listed<Difference>> {
        let differing = self.store.reader(before.root).diff(&self.store.reader(after.root)).await?;
        self.browse([before.root, after.root], move |disks| {
            let mut listed = Listed::new();
            if !differing.is_empty() {
                disks[0].diff(&disks[1], &differing, |found| listed.add(found.entry.path.len(), found))?;
            }
            Ok(listed)
        })
        .await
    }

    /// The file or folder at a path, once it is known that [`Control::pull`] can read all of it.
    pub async fn pullable(&self, snapshot: &Snapshot, path: &str) -> Result<Inode> {
        let path = from_root(path);
        self.browse([snapshot.root], move |disks| {
            let inode = disks[0].lookup(path.as_bytes())?;
            match inode.kind {
                Kind::Folder => disks[0].check_archive(&inode)?,
                Kind::File => drop(disks[0].contents(&inode)?),
                _ => {
                    return Err(Error::invalid(
                        "invalid_path",
                        format!("{path} is a device, a pipe or a socket"),
                    ));
                }
            }
            Ok(inode)
        })
        .await
    }

    /// A folder as a tar, or a range of a file's bytes. It ends with an error if the store fails on the way.
    pub fn pull(
        &self,
        snapshot: &Snapshot,
        inode: Inode,
        range: Range<u64>,
    ) -> Result<mpsc::Receiver<Result<Bytes>>> {
        let turn = DOWNLOADS.try_acquire().map_err(|_| {
            Error::refused(
                crate::Refusal::Unavailable,
                "too_many_downloads",
                "too many downloads are under way: try again",
            )
        })?;
        let (disk, (sender, receiver)) =
            (self.disk(snapshot.root, CancellationToken::new()), mpsc::channel(4));
        let mut pipe = Pipe(sender.clone());
        let send = move || {
            let _turn = turn;
            let files = FileSystem::open(disk)?;
            if inode.kind == Kind::Folder {
                return files.archive(&inode, io::BufWriter::with_capacity(CHUNK, pipe));
            }
            let mut contents = io::Read::take(files.contents(&inode)?, range.end - range.start);
            contents.get_mut().seek_to(range.start)?;
            while let bytes @ [_, ..] = contents.fill_buf().map_err(slipway_ext4::Error::Read)? {
                let count = pipe.write(bytes).map_err(slipway_ext4::Error::Write)?;
                contents.consume(count);
            }
            Ok(())
        };
        tokio::task::spawn_blocking(move || {
            send().map_err(|error| sender.blocking_send(Err(error.into())).is_ok())
        });
        Ok(receiver)
    }
}
