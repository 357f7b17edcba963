//! A store in a temporary folder, and a Disk on a thread of its own.

#![expect(unsafe_code, reason = "requests lend their buffers to the Disk")]

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags};
use slipway_blockstore::*;
use tokio::sync::oneshot;

pub(crate) const BLOCK: usize = BLOCK_SIZE as usize;
pub(crate) const MIB: usize = 1 << 20;

pub(crate) fn domain() -> Domain {
    Domain::named("tests")
}

/// SplitMix64.
pub(crate) struct Random(pub(crate) u64);

impl Random {
    pub(crate) fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    pub(crate) fn below(&mut self, bound: usize) -> usize {
        (self.next() % bound as u64) as usize
    }
}

/// Bytes that do not compress, and are the same for the same seed.
pub(crate) fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof().fill(&mut bytes);
    bytes
}

/// Fails a test that would hang, with room for a loaded machine.
pub(crate) async fn soon<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(60), work).await.expect("it never happened")
}

/// Every file under a folder.
pub(crate) fn files_under(folder: &Path) -> Vec<PathBuf> {
    let paths = std::fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

pub(crate) struct Home {
    pub(crate) store: Store,
    pub(crate) config: Config,
    pub(crate) catalog: Arc<MemoryCatalog>,
    pub(crate) folder: tempfile::TempDir,
}

pub(crate) fn config(folder: &Path, bucket: Bucket) -> Config {
    let mut config = Config::new(folder.join("store"), bucket);
    (config.reserve_bytes, config.pack_bytes, config.patience) = (0, MIB as u64, Duration::from_millis(100));
    config
}

impl Home {
    pub(crate) async fn new() -> Self {
        Self::with(None, |_| {}).await
    }

    pub(crate) async fn with(bucket: Option<Bucket>, adjust: impl FnOnce(&mut Config)) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let bucket = bucket.unwrap_or_else(|| Bucket::folder(&folder.path().join("bucket")).unwrap());
        let mut config = config(folder.path(), bucket);
        adjust(&mut config);
        let catalog = Arc::new(MemoryCatalog::default());
        Self { store: Store::open(config.clone(), catalog.clone()).await.unwrap(), config, catalog, folder }
    }

    pub(crate) async fn restart(&mut self) {
        self.store = Store::open(self.config.clone(), self.catalog.clone()).await.unwrap();
    }

    pub(crate) fn files(&self, under: &str) -> Vec<PathBuf> {
        files_under(&self.folder.path().join(under))
    }

    pub(crate) async fn attach(&self, id: &str, base: Root) -> (Volume, Guest) {
        let (volume, link) = self.store.attach(id, domain(), base).await.unwrap();
        (volume, Guest::new(link, self.config.witness.clone()))
    }

    pub(crate) async fn import(&self, bytes: &[u8]) -> Root {
        self.import_to(domain(), bytes).await.0
    }

    pub(crate) async fn import_to(&self, domain: Domain, bytes: &[u8]) -> (Root, Figures) {
        let mut writer = self.store.writer(domain, Root::empty(bytes.len() as u64).unwrap());
        writer.write(0, bytes.to_vec().into()).await.unwrap();
        let Stored { root, figures, ticket } = writer.finish().await.unwrap();
        ticket.release().await;
        (root, figures)
    }

    pub(crate) async fn save(&self, volume: &Volume) -> Root {
        self.save_with(volume, SaveOptions::NOW).await.0
    }

    pub(crate) async fn save_with(&self, volume: &Volume, options: SaveOptions) -> (Root, Figures) {
        let saved = soon(volume.save(options)).await.unwrap();
        self.catalog.verify(saved.ticket()).unwrap();
        let result = (saved.root(), saved.figures());
        saved.committed().await.unwrap();
        result
    }

    pub(crate) async fn contents(&self, root: Root) -> Vec<u8> {
        self.store.reader(root).read_at(0, root.size() as usize).await.unwrap()
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Verb {
    Read,
    Write,
    Flush,
    Discard(u64),
    WriteZeroes(u64),
    LoadMap(u64),
}

type Answer = Result<Vec<u8>, IoError>;
type Lent = HashMap<u64, (Vec<u8>, oneshot::Sender<Answer>)>;
type Command = Box<dyn FnOnce(&mut Disk, &mut Lent) + Send>;

/// Drives a Disk as a VMM would. Dropping it is a killed VMM.
pub(crate) struct Guest {
    commands: Option<mpsc::Sender<Command>>,
    bell: Arc<OwnedFd>,
    thread: Option<JoinHandle<()>>,
}

impl Guest {
    pub(crate) fn new(link: OwnedFd, witness: Option<Arc<dyn Witness>>) -> Self {
        let mut disk = Disk::attach(link).unwrap();
        witness.into_iter().for_each(|witness| disk.set_witness(witness));
        let bell =
            Arc::new(rustix::event::eventfd(0, EventfdFlags::NONBLOCK | EventfdFlags::CLOEXEC).unwrap());
        let ((commands, queue), rung) = (mpsc::channel::<Command>(), bell.clone());
        let thread = std::thread::spawn(move || {
            let mut lent = Lent::new();
            loop {
                let _rung = rustix::io::read(&rung, &mut [0; 8]);
                loop {
                    match queue.try_recv() {
                        Ok(command) => command(&mut disk, &mut lent),
                        Err(mpsc::TryRecvError::Empty) => break,
                        Err(mpsc::TryRecvError::Disconnected) => return drop(disk),
                    }
                }
                disk.drive(|token, result| {
                    let (bytes, answer) = lent.remove(&token).unwrap();
                    let _heard = answer.send(result.map(|()| bytes));
                });
                let mut both = [PollFd::new(&disk, PollFlags::IN), PollFd::new(&rung, PollFlags::IN)];
                let _woken = rustix::event::poll(&mut both, None);
            }
        });
        Self { commands: Some(commands), bell, thread: Some(thread) }
    }

    fn command(&self, command: Command) {
        self.commands.as_ref().unwrap().send(command).unwrap();
        rustix::io::write(&self.bell, &1u64.to_ne_bytes()).unwrap();
    }

    pub(crate) async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Disk) -> T + Send + 'static,
    ) -> T {
        let (answer, answered) = oneshot::channel();
        self.command(Box::new(move |disk, _| drop(answer.send(work(disk)))));
        answered.await.unwrap()
    }

    /// Submits a request at once, with its bytes in buffers of `part` bytes each.
    pub(crate) fn submit(
        &self,
        verb: Verb,
        offset: u64,
        mut bytes: Vec<u8>,
        part: usize,
    ) -> impl Future<Output = Answer> + use<> {
        let (answer, answered) = oneshot::channel();
        self.command(Box::new(move |disk, lent| {
            let iovec =
                |part: &mut [u8]| libc::iovec { iov_base: part.as_mut_ptr().cast(), iov_len: part.len() };
            let buffers = &bytes.chunks_mut(part).map(iovec).collect::<Vec<_>>();
            let op = match verb {
                Verb::Read => Op::Read { offset, buffers },
                Verb::Write => Op::Write { offset, buffers },
                Verb::Flush => Op::Flush,
                Verb::Discard(len) => Op::Discard { offset, len },
                Verb::WriteZeroes(len) => Op::WriteZeroes { offset, len },
                Verb::LoadMap(len) => Op::LoadMap { offset, len },
            };
            let token = (lent.len() as u64..).find(|token| !lent.contains_key(token)).unwrap();
            // SAFETY: `lent` keeps the bytes until the token is reported, and outlives the Disk.
            unsafe { disk.submit(token, op) };
            lent.insert(token, (bytes, answer));
        }));
        async { soon(answered).await.unwrap() }
    }

    pub(crate) fn try_read(&self, offset: usize, len: usize) -> impl Future<Output = Answer> + use<> {
        self.submit(Verb::Read, offset as u64, vec![0xee; len], usize::MAX)
    }

    pub(crate) async fn read(&self, offset: usize, len: usize) -> Vec<u8> {
        self.try_read(offset, len).await.unwrap()
    }

    pub(crate) async fn write(&self, offset: usize, bytes: &[u8]) {
        self.submit(Verb::Write, offset as u64, bytes.into(), usize::MAX).await.unwrap();
    }

    pub(crate) async fn run(&self, verb: Verb, offset: usize) {
        self.submit(verb, offset as u64, Vec::new(), 1).await.unwrap();
    }

    pub(crate) async fn flush(&self) {
        self.run(Verb::Flush, 0).await;
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        self.commands = None;
        rustix::io::write(&self.bell, &1u64.to_ne_bytes()).unwrap();
        let panicked = self.thread.take().unwrap().join().is_err();
        assert!(!panicked || std::thread::panicking(), "the Disk panicked");
    }
}

/// Like `assert_eq`, but says where two disks differ and does not print them.
#[track_caller]
pub(crate) fn assert_same(found: &[u8], expected: &[u8]) {
    assert_eq!(found.len(), expected.len());
    if found != expected {
        panic!("the bytes differ from {:?}", found.iter().zip(expected).position(|(a, b)| a != b));
    }
}

impl Home {
    pub(crate) async fn collect(&self, roots: &[Root]) -> Collected {
        self.store.collect(true, async { Ok(roots.to_vec()) }).await.unwrap()
    }

    /// Whether any file in the home holds the start of these bytes.
    pub(crate) fn holds(&self, bytes: &[u8]) -> bool {
        self.files("").iter().any(|path| contains(&std::fs::read(path).unwrap_or_default(), bytes))
    }
}

pub(crate) fn contains(haystack: &[u8], bytes: &[u8]) -> bool {
    haystack.windows(32).any(|window| window[0] == bytes[0] && window == &bytes[..32])
}
