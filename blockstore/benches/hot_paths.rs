//! The block store's hot paths, in one process, on files in the page cache.

#![expect(unsafe_code, reason = "requests lend their buffers to the Disk")]

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use slipway_blockstore::*;
use tokio::runtime::Runtime;

const BLOCK: usize = BLOCK_SIZE as usize;
const MIB: u64 = 1 << 20;
const DATA: u64 = 128 * MIB;
const DEPTH: usize = 32;

struct Bench {
    runtime: Runtime,
    store: Store,
    /// Makes each block that is written, and each place that is picked, a new one.
    counter: u64,
    _folder: tempfile::TempDir,
}

fn domain() -> Domain {
    Domain::named("bench")
}

impl Bench {
    fn new() -> Self {
        let (runtime, folder) = (Runtime::new().unwrap(), tempfile::tempdir().unwrap());
        let config =
            Config::new(folder.path().join("store"), Bucket::folder(&folder.path().join("bucket")).unwrap());
        let store = runtime.block_on(Store::open(config, Arc::new(MemoryCatalog::default()))).unwrap();
        Self { runtime, store, counter: 0, _folder: folder }
    }

    /// New blocks that compress to about half.
    fn fresh(&mut self, len: u64) -> Vec<u8> {
        self.counter += 1;
        let mut bytes = vec![0; len as usize];
        blake3::Hasher::new().update(&self.counter.to_le_bytes()).finalize_xof().fill(&mut bytes);
        bytes.chunks_mut(128).for_each(|line| line.copy_within(..64, 64));
        bytes
    }

    /// A block's offset below `size`, which is a power of two. None comes twice before all have come once.
    fn scatter(&mut self, size: u64) -> u64 {
        self.counter += 1;
        self.counter.wrapping_mul(0x9e37_79b9_7f4a_7c15) % (size / BLOCK_SIZE) * BLOCK_SIZE
    }

    fn write(&self, base: Root, parts: impl IntoIterator<Item = (u64, Bytes)>) -> Root {
        self.runtime.block_on(async {
            let mut writer = self.store.writer(domain(), base);
            for (offset, bytes) in parts {
                writer.write(offset, bytes).await.unwrap();
            }
            writer.finish().await.unwrap().root
        })
    }

    fn attach(&self, root: Root) -> (Volume, Disk) {
        self.runtime.block_on(self.store.discard("disk")).unwrap();
        let (volume, link) = self.runtime.block_on(self.store.attach("disk", domain(), root)).unwrap();
        let mut hydration = volume.hydration();
        self.runtime.block_on(hydration.wait_for(|now| now.percent() == 100)).unwrap();
        (volume, Disk::attach(link).unwrap())
    }

    /// One request for each buffer of `len` bytes, all in flight at once.
    fn batch(
        &mut self,
        disk: &mut Disk,
        memory: &mut [u8],
        len: usize,
        write: bool,
        mut place: impl FnMut(&mut Self) -> u64,
    ) {
        for buffer in memory.chunks_mut(len) {
            let (offset, buffers) =
                (place(self), &[libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: len }]);
            // SAFETY: `memory` is borrowed until the drain below has reported every request.
            unsafe {
                disk.submit(
                    0,
                    if write { Op::Write { offset, buffers } } else { Op::Read { offset, buffers } },
                )
            };
        }
        disk.drain(|_, result| result.unwrap());
    }

    fn save(&self, volume: &Volume, disk: &mut Disk) -> Duration {
        let (began, volume) = (Instant::now(), volume.clone());
        let (done, wake) = std::io::pipe().unwrap();
        let saving = self.runtime.spawn(async move {
            volume.save(SaveOptions::NOW).await.unwrap().committed().await.unwrap();
            drop(wake);
        });
        loop {
            use rustix::event::{PollFd, PollFlags, poll};
            disk.drive(|_, _| {});
            let mut both = [PollFd::new(disk, PollFlags::IN), PollFd::new(&done, PollFlags::IN)];
            if poll(&mut both, None).is_ok() && !both[1].revents().is_empty() {
                self.runtime.block_on(saving).unwrap();
                return began.elapsed();
            }
        }
    }
}

fn data_path(criterion: &mut Criterion) {
    let mut bench = Bench::new();
    let bytes = bench.fresh(DATA);
    let fresh = bench.write(Root::empty(1 << 30).unwrap(), [(0, bytes.into())]);
    let deep = (0..100).fold(fresh, |base, _| {
        let parts: Vec<_> = (0..128).map(|_| (bench.scatter(DATA), bench.fresh(BLOCK_SIZE).into())).collect();
        bench.write(base, parts)
    });
    let mut memory = bench.fresh(4 * MIB);
    let mut group = criterion.benchmark_group("disk");
    group.throughput(Throughput::Elements(DEPTH as u64));
    for (name, root) in [("random_read", fresh), ("random_read_after_100_snapshots", deep)] {
        let (_volume, mut disk) = bench.attach(root);
        group.bench_function(name, |b| {
            b.iter(|| {
                bench
                    .batch(&mut disk, &mut memory[..DEPTH * BLOCK], BLOCK, false, |bench| bench.scatter(DATA))
            });
        });
    }
    // The disk is forked afresh, off the clock, before any block would be written twice.
    let mut first_writes = |rounds: u64, len: usize, depth: usize, flush: bool| {
        let (mut total, per_fork) = (Duration::ZERO, DATA / (len * depth) as u64);
        for start in (0..rounds).step_by(per_fork as usize) {
            let (_volume, mut disk) = bench.attach(fresh);
            let (began, mut offsets) = (Instant::now(), (0..).step_by(len));
            for _ in start..rounds.min(start + per_fork) {
                let place = |bench: &mut Bench| {
                    if len == BLOCK { bench.scatter(DATA) } else { offsets.next().unwrap() }
                };
                bench.batch(&mut disk, &mut memory[..len * depth], len, true, place);
                if flush {
                    disk.flush().unwrap();
                }
            }
            total += began.elapsed();
        }
        total
    };
    group.bench_function("random_first_write", |b| {
        b.iter_custom(|rounds| first_writes(rounds, BLOCK, DEPTH, false))
    });
    group.throughput(Throughput::Elements(1));
    group.bench_function("one_write", |b| b.iter_custom(|rounds| first_writes(rounds, BLOCK, 1, false)));
    group.bench_function("write_and_flush", |b| b.iter_custom(|rounds| first_writes(rounds, BLOCK, 1, true)));
    group.throughput(Throughput::Bytes(4 * MIB));
    group.bench_function("sequential_write", |b| {
        b.iter_custom(|rounds| first_writes(rounds, MIB as usize, 4, false))
    });
}

fn saving(criterion: &mut Criterion) {
    let mut bench = Bench::new();
    let mut group = criterion.benchmark_group("store");
    let bytes = Bytes::from(bench.fresh(16 * MIB));
    // The same blocks many times over make a tree of the right size, if not as many packs.
    let small = bench.write(Root::empty(1 << 30).unwrap(), [(0, bytes.clone())]);
    let large = bench.write(
        Root::empty(251 << 30).unwrap(),
        (0..250).map(|step| (step << 30, bytes.slice(..MIB as usize))),
    );
    for (name, root) in [("1GiB", small), ("251GiB", large)] {
        drop(bench.attach(root));
        group.bench_function(format!("attach_and_first_read/{name}"), |b| {
            b.iter_custom(|rounds| {
                let once = |_| {
                    bench.runtime.block_on(bench.store.discard("disk")).unwrap();
                    let began = Instant::now();
                    let (_volume, link) =
                        bench.runtime.block_on(bench.store.attach("disk", domain(), root)).unwrap();
                    let mut disk = Disk::attach(link).unwrap();
                    disk.read_at(0, &mut [0; BLOCK]).unwrap();
                    began.elapsed()
                };
                (0..rounds).map(once).sum()
            });
        });
    }
    for (name, root, blocks) in
        [("one_block/1GiB", small, 1), ("one_block/251GiB", large, 1), ("10MiB_scattered", small, 2560)]
    {
        let (volume, mut disk) = bench.attach(root);
        group.bench_function(format!("save_{name}"), |b| {
            b.iter_custom(|rounds| {
                let once = |_| {
                    let mut memory = bench.fresh(blocks * BLOCK_SIZE);
                    bench.batch(&mut disk, &mut memory, BLOCK, true, |bench| bench.scatter(1 << 30));
                    bench.save(&volume, &mut disk)
                };
                (0..rounds).map(once).sum()
            });
        });
    }
    group.throughput(Throughput::Bytes(16 * MIB));
    let empty = Root::empty(16 * MIB).unwrap();
    group.bench_function("import_known", |b| b.iter(|| bench.write(empty, [(0, bytes.clone())])));
    group.bench_function("import_new", |b| {
        b.iter_custom(|rounds| {
            let once = |_| {
                let (bytes, began) = (bench.fresh(16 * MIB), Instant::now());
                bench.write(empty, [(0, bytes.into())]);
                began.elapsed()
            };
            (0..rounds).map(once).sum()
        });
    });
}

criterion_group! {
    name = benches;
    config = Criterion::default().sample_size(10).warm_up_time(Duration::from_millis(200)).measurement_time(Duration::from_secs(1));
    targets = data_path, saving
}
criterion_main!(benches);
