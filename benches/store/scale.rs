//! What must not grow with the size of a disk or of the store.

use std::time::Duration;

use crate::figures::Target::{self, AtMost};
use crate::figures::{compare, quantile, report, rounds, seconds};
use crate::rig::{self, BLOCK, GIB, MIB, Rig, noise, scatter, settle};

/// Imports `data` bytes, spread over a disk of `size`. Every block is unique, and compresses to almost nothing.
fn fill(rig: &Rig, name: &str, size: usize, data: usize) {
    let (pieces, pattern) = (data / (4 * MIB), noise(name, 16).repeat(4 * MIB / 16));
    let piece = |number: usize| {
        let (offset, mut bytes) = (size / pieces / BLOCK * BLOCK * number, pattern.clone());
        for at in (0..bytes.len()).step_by(BLOCK) {
            bytes[at..at + 8].copy_from_slice(&(offset + at).to_le_bytes());
        }
        (offset as u64, bytes)
    };
    crate::import::stream(&rig.json(&["connect"]), name, size as u64, (0..pieces).map(piece));
}

/// The daemon's peak so far, and that of its anonymous memory during `work`.
fn peaks(rig: &Rig, work: impl FnOnce() + Send) -> [f64; 2] {
    let (daemon, mut anonymous) = (rig.daemon(), 0.0_f64);
    std::thread::scope(|scope| {
        let work = scope.spawn(work);
        while !work.is_finished() {
            anonymous = anonymous.max(rig::memory(daemon, "RssAnon"));
            std::thread::sleep(Duration::from_millis(10));
        }
    });
    [rig::memory(daemon, "VmHWM"), anonymous]
}

pub(crate) fn size() {
    let rig = Rig::new();
    // Or opening the large disk would hydrate 20 GiB onto the host's.
    std::fs::create_dir(rig.path("home")).unwrap();
    std::fs::write(rig.path("home/config.toml"), "cache_size = '4G'").unwrap();
    let at_first = peaks(&rig, || ["small", "other"].into_iter().for_each(|name| fill(&rig, name, GIB, GIB)));
    let later = peaks(&rig, || fill(&rig, "large", 251 * GIB, 20 * GIB));
    for (kind, work) in
        ["The daemon's peak memory, importing up to 22 GiB", "without mapped files"].iter().enumerate()
    {
        compare(work, &[later[kind]], ("up to 2 GiB", &[at_first[kind]]), ("MiB", |mib| *mib), Target::None);
    }

    let [large, small] = rounds(|who, round| {
        settle();
        let times = [0, 1, 2, 3, 4].map(|again| {
            let (name, mut server) = (format!("fork-{who}-{round}-{again}"), None);
            let fork = seconds(|| drop(rig.slipway(&["disk", "fork", ["large", "small"][who], &name])));
            let open = seconds(|| drop(server.insert(rig.serve(&name)).client().read(0, BLOCK).unwrap()));
            server.as_ref().unwrap().write(&scatter(&name, 1, GIB));
            [fork, open, seconds(|| drop(rig.slipway(&["disk", "snapshot", &name])))]
        });
        [0, 1, 2].map(|step| quantile(times.map(|times| times[step] * 1000.0).into(), 0.5))
    });
    let steps =
        ["Fork of a 251 GiB disk holding 20 GiB", "Open, to the first read", "Snapshot of one changed block"];
    for (step, work) in steps.into_iter().enumerate() {
        let [large, small] =
            [&large, &small].map(|rounds| rounds.iter().map(|times| times[step]).collect::<Vec<_>>());
        compare(work, &large, ("a 1 GiB disk", &small), ("ms", |ms| *ms), AtMost(1.5));
    }
}

/// Each disk has been read all over and written to, and keeps a connection.
pub(crate) fn memory() {
    const DISKS: usize = 16;
    let rig = Rig::new();
    fill(&rig, "base", 50 * GIB, GIB);
    // What the import left in the allocator would hide what the disks take.
    rig.slipway(&["daemon", "stop"]);
    let open = |number: usize| {
        let name = format!("fork-{number}");
        rig.slipway(&["disk", "fork", "base", &name]);
        let (server, blocks) = (rig.serve(&name), scatter(&name, 1000, 49 * GIB));
        let mut client = server.client();
        blocks.iter().for_each(|(offset, _)| drop(client.read(*offset, 64 << 10).unwrap()));
        server.write(&blocks);
        (client, server)
    };
    let disks: Vec<_> = (0..DISKS).map(open).collect();
    std::thread::sleep(Duration::from_secs(3));
    let processes = disks.iter().map(|(_, server)| server.process.id()).chain([rig.daemon()]);
    let each = processes.map(|pid| rig::memory(pid, "RssAnon")).sum::<f64>() / DISKS as f64;
    report("Memory of an open idle disk, with its share of the daemon", &[each], "MiB", AtMost(16.0));
}
