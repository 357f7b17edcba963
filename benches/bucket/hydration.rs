//! Fetching a whole disk, and what that does to the reads that are waited for meanwhile.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use serde_json::Value;
use slipway_rig::{BUCKET, tool};

use crate::guest::Boot;
use crate::home::{Home, run};
use crate::{Cost, DELAY, Target, random, verdict};

const SAMPLES: usize = 300;
/// Between a reply and the next read, so that hydration has the link for part of the time.
const PAUSE: Duration = Duration::from_millis(10);

fn is_hydrated(api: &impl Fn(&str, &str) -> Value) -> bool {
    api("GET", "/disks/boot")["disk"]["hydrationPercent"] == 100
}

pub(crate) fn beside_restic() {
    let boot = Boot::recorded();
    let home = Home::with_disk("boot", &boot.image);
    let ours = Cost::median(|| {
        home.chill();
        let (api, began) = (home.api(), Instant::now());
        let _served = home.serve("boot");
        while !is_hydrated(&api) {
            std::thread::sleep(Duration::from_millis(20));
        }
        Cost::new(began.elapsed(), &home.bucket.proxy.take())
    })
    .show("slipway");

    let repository = format!("s3:{}/{BUCKET}/{}/restic", home.bucket.proxy.url(), home.bucket.prefix);
    let restic = |args: &[&str]| {
        let mut command = home.program(tool("restic"));
        run(command
            .env("RESTIC_PASSWORD", "benchmark")
            .args(["--quiet", "--no-cache", "--repo", &repository])
            .args(args))
    };
    home.bucket.proxy.delay(Duration::ZERO);
    restic(&["init"]);
    let image = boot.image.canonicalize().unwrap();
    restic(&["backup", image.to_str().unwrap()]);
    home.bucket.proxy.delay(DELAY);
    let tuned = [5, 16].map(|connections| {
        let option = format!("s3.connections={connections}");
        let restore = || {
            home.bucket.proxy.take();
            let began = Instant::now();
            restic(&["restore", "latest", "--no-lock", "--sparse", "--target", "restored", "-o", &option]);
            let cost = Cost::new(began.elapsed(), &home.bucket.proxy.take());
            let restored = home.path("restored").join(image.strip_prefix("/").unwrap());
            assert_eq!(restored.symlink_metadata().unwrap().len(), image.metadata().unwrap().len());
            std::fs::remove_dir_all(home.path("restored")).unwrap();
            cost
        };
        Cost::median(restore).show(&format!("restic restore, {connections} connections"))
    });
    let best = tuned.into_iter().min().unwrap();
    verdict(
        "times faster than restic at its best",
        best.time.div_duration_f64(ours.time),
        Target::AtLeast(2.0),
    );
}

pub(crate) fn demand_reads() {
    let boot = Boot::recorded();
    let home = Home::with_disk("boot", &boot.image);
    let (image, mut random, mut block) = (File::open(&boot.image).unwrap(), random("demand"), [0; 4096]);
    let blocks = image.metadata().unwrap().len() / 4096;
    // Only a read that takes a round trip counts. One that the cache answers would flatter the result.
    let mut miss = |client: &mut crate::nbd::Nbd| {
        let offset = std::iter::repeat_with(|| random() % blocks * 4096)
            .find(|&offset| image.read_exact_at(&mut block, offset).is_ok() && block != [0; 4096])
            .unwrap();
        std::thread::sleep(PAUSE);
        let began = Instant::now();
        assert!(client.read(offset as usize, 4096).unwrap() == block);
        Some(began.elapsed()).filter(|&time| time >= DELAY)
    };

    let mut busy = Vec::new();
    while busy.len() < SAMPLES {
        home.chill();
        let (api, mut served) = (home.api(), home.serve("boot"));
        // Hydration has begun once it has read the tree and fetched some data.
        while api("GET", "/disks/boot")["disk"]["hydrationPercent"].as_u64() < Some(1) {
            std::thread::sleep(PAUSE);
        }
        while !is_hydrated(&api) {
            busy.extend(miss(&mut served.client));
        }
    }
    // Emptying the cache ends a disk's hydration. The first reads then fetch the tree, and are left out.
    let mut served = home.serve("boot");
    home.ok(&["store", "evict"]);
    let quiet =
        std::iter::repeat_with(|| miss(&mut served.client)).flatten().skip(150).take(SAMPLES).collect();

    let [busy, quiet] = [("during hydration", busy), ("on a quiet link", quiet)].map(|(when, mut times)| {
        times.sort();
        let [median, p99] = [50, 99].map(|percent| times[(times.len() - 1) * percent / 100]);
        println!("  a 4 KiB miss {when}: median {median:.1?}, p99 {p99:.1?}, of {}", times.len());
        p99
    });
    verdict(
        "p99 during hydration for each on a quiet link",
        busy.div_duration_f64(quiet),
        Target::AtMost(2.0),
    );
}
