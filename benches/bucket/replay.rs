//! A recorded boot's reads, one at a time over NBD, from an empty cache. The time includes opening the disk.

use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::{Duration, Instant};

use slipway_rig::BUCKET;

use crate::guest::Boot;
use crate::home::{Home, run};
use crate::nbd::Nbd;
use crate::{Cost, DELAY, MIB, Target, mebibytes, random, verdict};

const GIB: u64 = 1 << 30;
/// The last block of the recorded disk, which no boot reads.
const SPARE: usize = (4 << 30) - 4096;

fn replay(boot: &Boot, client: &mut Nbd) -> Vec<Vec<u8>> {
    boot.reads.iter().map(|&(offset, length)| client.read(offset, length).unwrap()).collect()
}

fn verify(boot: &Boot, read: &[Vec<u8>]) {
    let image = File::open(&boot.image).unwrap();
    for (&(offset, length), read) in boot.reads.iter().zip(read) {
        let mut expected = vec![0; length];
        image.read_exact_at(&mut expected, offset as u64).unwrap();
        assert!(*read == expected, "wrong bytes at {offset}");
    }
}

/// A session that boots, and then does `work`, which has to write something. Its save keeps the start-up set.
fn session(boot: &Boot, home: &Home, disk: &str, work: impl FnOnce(&mut Nbd)) {
    home.bucket.proxy.delay(Duration::ZERO);
    let mut served = home.serve(disk);
    replay(boot, &mut served.client);
    work(&mut served.client);
    served.client.flush().unwrap();
}

fn cold(boot: &Boot, home: &Home, disk: &str) -> (Cost, Vec<Vec<u8>>) {
    home.chill();
    let began = Instant::now();
    let mut served = home.serve(disk);
    let read = replay(boot, &mut served.client);
    let (time, seen) = (began.elapsed(), home.bucket.proxy.take());
    if seen.len() < 16 && std::env::var_os("SLIPWAY_BENCH_REQUESTS").is_some() {
        for seen in &seen {
            let (at, request) = (seen.began.saturating_duration_since(began), &seen.request);
            println!("    {at:>8.1?} {} {} {} bytes", request.method, request.target, seen.downloaded);
        }
    }
    (Cost::new(time, &seen), read)
}

fn cold_verified(boot: &Boot, home: &Home, disk: &str) -> Cost {
    let (cost, read) = cold(boot, home, disk);
    verify(boot, &read);
    cost
}

fn qemu(boot: &Boot, home: &Home, read_ahead: u64) -> Cost {
    let url = format!("{}/{BUCKET}/{}/peer.qcow2", home.bucket.proxy.url(), home.bucket.prefix);
    let image = format!("driver=qcow2,file.driver=http,file.url={url},file.readahead={read_ahead}");
    let socket = home.path("qemu.sock");
    home.bucket.proxy.delay(DELAY);
    home.bucket.proxy.take();
    let began = Instant::now();
    // It returns once it serves, and its child ends with the connection.
    let mut command = home.program("qemu-nbd");
    assert!(
        command
            .args(["--read-only", "--fork", "--image-opts", &image, "--socket"])
            .arg(&socket)
            .status()
            .unwrap()
            .success()
    );
    let read = replay(boot, &mut Nbd::connect(&socket).unwrap());
    let cost = Cost::new(began.elapsed(), &home.bucket.proxy.take());
    verify(boot, &read);
    while socket.exists() {
        std::thread::sleep(Duration::from_millis(10));
    }
    cost
}

pub(crate) fn beside_qemu() {
    let boot = Boot::recorded();
    let bytes: usize = boot.reads.iter().map(|(_, length)| length).sum();
    println!("  {} reads of {:.1} MiB in all", boot.reads.len(), mebibytes(bytes as u64));
    let home = Home::with_disk("boot", &boot.image);
    cold_verified(&boot, &home, "boot").show("slipway, a disk that has never been started");
    session(&boot, &home, "boot", |client| client.write(SPARE, &[1; 4096]).unwrap());
    let ours = Cost::median(|| cold_verified(&boot, &home, "boot")).show("slipway");

    run(home
        .program("qemu-img")
        .args(["convert", "-f", "raw", "-O", "qcow2"])
        .arg(&boot.image)
        .arg("peer.qcow2"));
    home.bucket.put("peer.qcow2", std::fs::read(home.path("peer.qcow2")).unwrap());
    let tuned = [MIB / 4, MIB, 4 * MIB]
        .map(|ahead| qemu(&boot, &home, ahead).show(&format!("qemu-nbd, reading {} KiB ahead", ahead >> 10)));
    let best = tuned.into_iter().min().unwrap();
    verdict(
        "times faster than qemu-nbd at its best",
        best.time.div_duration_f64(ours.time),
        Target::AtLeast(5.0),
    );
}

pub(crate) fn by_size() {
    let boot = Boot::recorded();
    let home = Home::new("none");
    let image = File::open(&boot.image).unwrap();
    let [small, large] = [1, 10].map(|gibibytes| {
        let recorded = (0..image.metadata().unwrap().len()).step_by(MIB as usize).filter_map(|offset| {
            let mut chunk = vec![0; MIB as usize];
            image.read_exact_at(&mut chunk, offset).unwrap();
            (chunk != vec![0; MIB as usize]).then_some((offset, chunk))
        });
        let (start, held) = (4 * GIB, image.metadata().unwrap().blocks() * 512);
        // Every block differs, so the tree and the packs are as many as for real data. They compress well.
        let added =
            (start..start + (gibibytes * GIB).saturating_sub(held)).step_by(MIB as usize).map(|offset| {
                let mut chunk = vec![0; MIB as usize];
                for (number, block) in (offset..).zip(chunk.chunks_mut(4096)) {
                    block[..8].copy_from_slice(&number.to_le_bytes());
                }
                (offset, chunk)
            });
        let disk = format!("holding-{gibibytes}");
        home.bucket.proxy.delay(Duration::ZERO);
        crate::import::stream(&home.json(&["connect"]), &disk, 16 * GIB, recorded.chain(added));
        session(&boot, &home, &disk, |client| client.write(SPARE, &[1; 4096]).unwrap());
        disk
    });
    let [small, large] = [small, large]
        .map(|disk| Cost::median(|| cold_verified(&boot, &home, &disk)).show(&format!("{disk} GiB")));
    verdict("time at 10 GiB for each at 1 GiB", large.time.div_duration_f64(small.time), Target::AtMost(1.2));
}

pub(crate) fn by_history() {
    let boot = Boot::recorded();
    let home = Home::with_disk("boot", &boot.image);
    let mut random = random("history");
    let [one, many] = [1, 1000].map(|snapshots| {
        let disk = format!("after-{snapshots}");
        home.ok(&["disk", "fork", "boot", &disk]);
        let api = home.api();
        session(&boot, &home, &disk, |client| {
            for _ in 0..snapshots {
                // One block that the boot reads, and three anywhere.
                let read = boot.reads[random() as usize % boot.reads.len()].0;
                for offset in [read, random() as usize, random() as usize, random() as usize] {
                    client.write(offset % SPARE / 4096 * 4096, &random().to_le_bytes().repeat(512)).unwrap();
                }
                api("POST", &format!("/disks/{disk}/snapshots"));
            }
        });
        Cost::median(|| cold(&boot, &home, &disk).0).show(&format!("{disk} snapshots"))
    });
    verdict(
        "requests after 1,000 for each after one",
        many.requests as f64 / one.requests as f64,
        Target::AtMost(1.5),
    );
}
