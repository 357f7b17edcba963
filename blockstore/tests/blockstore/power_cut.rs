//! A seeded model test. A random life of writes, flushes, saves, forks, kills, collections and compactions is
//! recorded once. Then power is cut after each I/O in it, and what is left must keep every promise made by then.

mod recorder;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use slipway_blockstore::*;

use self::recorder::{Recorder, Step, World, materialise};
use crate::harness::*;

const SECTOR: usize = 512;
const SIZE: usize = 48 * BLOCK;

/// The database's rows, and what they must lead to.
#[derive(Default, Clone)]
struct Promises {
    /// For each disk its base, and for each sector the checksums of what it may hold, oldest first.
    disks: BTreeMap<String, (Root, Vec<Vec<u32>>)>,
    snapshots: Vec<(Root, Arc<Vec<u8>>)>,
}

impl Promises {
    fn roots(&self) -> Vec<Root> {
        self.disks
            .values()
            .map(|disk| disk.0)
            .chain(self.snapshots.iter().map(|snapshot| snapshot.0))
            .collect()
    }

    fn assert_allows(&self, id: &str, bytes: &[u8]) {
        for (number, (sector, allowed)) in bytes.chunks(SECTOR).zip(&self.disks[id].1).enumerate() {
            assert!(
                allowed.contains(&crc32fast::hash(sector)),
                "sector {number} of {id} lost a flushed write"
            );
        }
    }
}

fn exactly(bytes: &[u8]) -> Vec<Vec<u32>> {
    bytes.chunks(SECTOR).map(|sector| vec![crc32fast::hash(sector)]).collect()
}

fn small_config(folder: &Path, bucket: Arc<dyn object_store::ObjectStore>) -> Config {
    let mut config = config(folder, Bucket::custom(bucket, false));
    (config.pack_bytes, config.hydrate, config.startup_sets) = (40 * BLOCK_SIZE, false, true);
    config
}

struct Running {
    id: String,
    volume: Volume,
    guest: Guest,
    bytes: Vec<u8>,
}

struct Life {
    recorder: Arc<Recorder>,
    config: Config,
    store: Store,
    random: Random,
}

impl Life {
    fn promise(&self, change: impl FnOnce(&mut Promises)) {
        change(Arc::make_mut(&mut self.recorder.promises.lock()));
        self.recorder.note_world();
    }

    fn promises(&self) -> Arc<Promises> {
        self.recorder.promises.lock().clone()
    }

    async fn start(&mut self, root: Root, bytes: Vec<u8>) -> Running {
        let id = format!("disk-{:x}", self.random.next());
        self.promise(|promises| drop(promises.disks.insert(id.clone(), (root, exactly(&bytes)))));
        let (volume, link) = self.store.attach(&id, domain(), root).await.unwrap();
        Running { id, volume, guest: Guest::new(link, self.config.witness.clone()), bytes }
    }

    /// A few changes, perhaps with a flush after them.
    async fn work(&mut self, disk: &mut Running) {
        for _ in 0..1 + self.random.below(3) {
            let unit = [SECTOR, BLOCK, BLOCK][self.random.below(3)];
            let at = self.random.below(SIZE / unit) * unit;
            let range = at..SIZE.min(at + (1 + self.random.below(8)) * unit);
            // Few enough contents that blocks come back after they have died.
            let (seed, zeros) = (self.random.below(12) as u64, self.random.below(6) == 0);
            let new = if zeros { vec![0; range.len()] } else { noise(seed, range.len()) };
            disk.bytes[range].copy_from_slice(&new);
            self.promise(|promises| {
                let sectors = &mut promises.disks.get_mut(&disk.id).unwrap().1[at / SECTOR..];
                sectors.iter_mut().zip(exactly(&new)).for_each(|(allowed, new)| allowed.extend(new));
            });
            match zeros {
                true => disk.guest.run(Verb::WriteZeroes(new.len() as u64), at).await,
                false => disk.guest.write(at, &new).await,
            }
        }
        if self.random.below(2) == 0 {
            disk.guest.flush().await;
            self.promise(|promises| promises.disks.get_mut(&disk.id).unwrap().1 = exactly(&disk.bytes));
        }
    }

    /// A save, with the guest at work between each two steps of it.
    async fn save(&mut self, disk: &mut Running) {
        let frozen = disk.volume.freeze().await.unwrap();
        let (instant, before) = (disk.bytes.clone(), self.promises().disks[&disk.id].1.clone());
        self.work(disk).await;
        let saved = frozen.store([SaveOptions::NOW, SaveOptions::LAST][self.random.below(2)]).await.unwrap();
        if self.random.below(3) == 0 {
            self.collect().await;
        }
        if self.random.below(5) == 0 {
            return;
        }
        self.recorder.catalog.verify(saved.ticket()).unwrap();
        self.promise(|promises| {
            let (base, sectors) = promises.disks.get_mut(&disk.id).unwrap();
            *base = saved.root();
            // Nothing older than the instant may come back.
            for ((allowed, before), at_instant) in sectors.iter_mut().zip(before).zip(exactly(&instant)) {
                if allowed.starts_with(&before) && before.len() > 1 {
                    allowed.splice(..before.len(), at_instant);
                }
            }
            promises.snapshots.push((saved.root(), instant.into()));
        });
        self.work(disk).await;
        saved.committed().await.unwrap();
    }

    async fn collect(&mut self) {
        let kept = self.random.below(3);
        self.promise(|promises| {
            drop(promises.snapshots.drain(..promises.snapshots.len().saturating_sub(kept)))
        });
        self.store.collect(true, async { Ok(self.promises().roots()) }).await.unwrap();
    }

    async fn live(&mut self, turns: usize) {
        let mut disks = vec![self.start(Root::empty(SIZE as u64).unwrap(), vec![0; SIZE]).await];
        for _ in 0..turns {
            let mut disk = disks.swap_remove(self.random.below(disks.len()));
            let snapshot = self.promises().snapshots.last().cloned();
            match (self.random.below(13), snapshot) {
                (0..4, _) => self.save(&mut disk).await,
                (4, Some((root, bytes))) if disks.is_empty() => {
                    disks.push(self.start(root, bytes.to_vec()).await)
                }
                (4, _) if !disks.is_empty() => {
                    self.promise(|promises| drop(promises.disks.remove(&disk.id)));
                    self.store.discard(&disk.id).await.unwrap();
                    continue;
                }
                (5, _) => self.collect().await,
                (6, Some((root, bytes))) => {
                    let compacted = self.store.compact(domain(), root).await.unwrap();
                    self.promise(|promises| {
                        *promises.snapshots.last_mut().unwrap() = (compacted.root, bytes)
                    });
                }
                (7, _) => {
                    drop(disk.guest);
                    disk.guest = Guest::new(disk.volume.link().await.unwrap(), self.config.witness.clone());
                    disk.bytes = disk.guest.read(0, SIZE).await;
                    self.promises().assert_allows(&disk.id, &disk.bytes);
                }
                (8, _) => {
                    let link = disk.volume.link().await.unwrap();
                    disk.guest.with(|disk| disk.relink(link)).await.unwrap();
                }
                (9, _) => self.store.close().await,
                (10, _) => {
                    self.store.evict().await.unwrap();
                    assert_same(&disk.guest.read(0, SIZE).await, &disk.bytes);
                }
                _ => self.work(&mut disk).await,
            }
            disks.push(disk);
        }
    }
}

/// Starts again from what a cut left, and goes on far enough to show that it is sound.
async fn recover(folder: &Path, world: &World) {
    let config = small_config(folder, Arc::new(world.bucket.fork()));
    let store = Store::open(config, Arc::new(world.catalog.backup())).await.unwrap();
    let mut expected = world.promises.snapshots.clone();
    for (id, (base, _)) in &world.promises.disks {
        let (volume, link) = store.attach(id, domain(), *base).await.unwrap();
        let guest = Guest::new(link, None);
        let bytes = guest.read(0, SIZE).await;
        world.promises.assert_allows(id, &bytes);
        let saved = volume.save(SaveOptions::NOW).await.unwrap();
        expected.push((saved.root(), bytes.into()));
        saved.committed().await.unwrap();
    }
    for collected in [false, true] {
        if collected {
            store
                .collect(true, async { Ok(expected.iter().map(|(root, _)| *root).collect()) })
                .await
                .unwrap();
            store.evict().await.unwrap();
        }
        for (root, bytes) in &expected {
            assert_same(&store.reader(*root).read_at(0, SIZE).await.unwrap(), bytes);
        }
    }
}

/// In memory, since nothing here has to survive a real cut and a real sync is most of the cost.
fn scratch() -> tempfile::TempDir {
    tempfile::tempdir_in("/dev/shm").unwrap()
}

fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

/// Lives one life, lets `alter` change its record, and gives the first cut that breaks a promise.
fn first_bad_cut(seed: u64, alter: impl FnOnce(&mut Vec<Step>)) -> Option<usize> {
    let (folder, recorder) = (scratch(), Arc::new(Recorder::default()));
    runtime().block_on(async {
        let mut config = small_config(folder.path(), recorder.bucket.clone());
        config.witness = Some(recorder.clone());
        let store = Store::open(config.clone(), recorder.catalog.clone()).await.unwrap();
        Life { recorder: recorder.clone(), config, store, random: Random(seed) }.live(30).await;
    });
    let (mut steps, mut random, mut world) = (recorder.steps.lock(), Random(seed), None);
    println!("seed {seed}: {} cuts", steps.len());
    alter(&mut steps);
    (0..steps.len()).find(|&at| {
        if let Step::World(now) = &steps[at] {
            world = Some(now);
        }
        let (Some(world), left) = (world, scratch()) else { return false };
        materialise(&steps[..=at], folder.path(), left.path(), &mut random);
        let recovery = std::panic::AssertUnwindSafe(|| runtime().block_on(recover(left.path(), world)));
        std::panic::catch_unwind(recovery).is_err()
    })
}

#[test]
fn no_flushed_write_and_no_snapshot_is_lost_wherever_power_is_cut() {
    for seed in 0..std::env::var("SLIPWAY_POWER_CUT_SEEDS").map_or(2, |seeds| seeds.parse().unwrap()) {
        assert_eq!(first_bad_cut(seed, |_| {}), None, "seed {seed}");
    }
}

#[test]
fn the_model_notices_when_data_is_not_synced() {
    let forget_syncs_of_files = |steps: &mut Vec<Step>| {
        let written = |step: &Step| if let Step::Wrote { file, .. } = step { Some(*file) } else { None };
        let files: Vec<_> = steps.iter().filter_map(written).collect();
        for step in steps {
            if let Step::Synced { file, began } = step
                && files.contains(file)
            {
                *began = 0;
            }
        }
    };
    assert!(first_bad_cut(0, forget_syncs_of_files).is_some());
}
