//! Imports and snapshots of a real system, beside restic, and what dedup saves.

use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use slipway_images::{BuiltIn, Images, Progress, Settings, default_cache};

use crate::figures::Target::{self, AtMost};
use crate::figures::{compare, report, rounds, seconds};
use crate::rig::{BLOCK, GIB, MIB, Rig, output, scatter, settle};

const RESTIC: &str = "restic";
/// About 140 MiB in 7,000 files, under names that every Debian and Ubuntu has.
const PACKAGES: [&str; 4] = ["binutils-x86-64-linux-gnu", "cmake", "emacs-common", "vim-runtime"];

struct Cost {
    seconds: f64,
    cpu: f64,
    mib: f64,
}

const TIME: (&str, fn(&Cost) -> f64) = ("s", |cost| cost.seconds);
const CPU: (&str, fn(&Cost) -> f64) = ("s", |cost| cost.cpu);
const SIZE: (&str, fn(&Cost) -> f64) = ("MiB", |cost| cost.mib);

fn base_image() -> PathBuf {
    let images = Images::new(default_cache().unwrap(), Settings::default());
    let built = images.built_in_disk(BuiltIn::Base, Progress::new(|step| eprintln!("{step}")));
    tokio::runtime::Runtime::new().unwrap().block_on(built).unwrap()
}

/// Makes `system.raw`, of 4 GiB, and reads it into the page cache.
fn system_image(rig: &Rig) -> String {
    let source = std::env::var_os("SLIPWAY_BENCH_IMAGE")
        .map_or_else(base_image, |path| std::path::absolute(path).unwrap());
    output(rig.tool("cp", &["--sparse=always"]).arg(source).arg("system.raw"));
    output(&mut rig.tool("resize2fs", &["-f", "system.raw", "4G"]));
    output(&mut rig.tool("dd", &["if=system.raw", "of=/dev/null", "bs=1M"]));
    rig.path("system.raw").to_str().unwrap().into()
}

fn restic(rig: &Rig, args: &[&str]) {
    output(
        rig.tool(RESTIC, &["--repo=restic", "--cache-dir=restic-cache"])
            .args(args)
            .env("RESTIC_PASSWORD", "bench"),
    );
}

/// The size is how much the files under `folder` grew.
fn cost(rig: &Rig, folder: &str, work: impl FnOnce()) -> Cost {
    let size = || {
        let sizes = output(&mut rig.tool("find", &[folder, "-type", "f", "-printf", "%s\n"]));
        sizes.lines().map(|size| size.parse::<f64>().unwrap()).sum::<f64>() / MIB as f64
    };
    settle();
    rig.daemon();
    let (before, cpu) = (size(), rig.cpu());
    Cost { seconds: seconds(work), cpu: rig.cpu() - cpu, mib: size() - before }
}

pub(crate) fn import() {
    let source = Rig::new();
    let image = system_image(&source);
    let [ours, theirs] = rounds(|who, _| {
        let rig = Rig::new();
        if who == 0 {
            return cost(&rig, "home/bucket", || drop(rig.slipway(&["disk", "import", &image, "system"])));
        }
        restic(&rig, &["init"]);
        cost(&rig, "restic", || restic(&rig, &["backup", &image]))
    });
    compare("Import of a 4 GiB system image", &ours, (RESTIC, &theirs), TIME, AtMost(0.5));
    compare("its CPU", &ours, (RESTIC, &theirs), CPU, Target::None);
    compare("its size", &ours, (RESTIC, &theirs), SIZE, AtMost(1.1));
}

pub(crate) fn snapshot() {
    let rig = Rig::new();
    let image = system_image(&rig);
    rig.slipway(&["disk", "import", &image, "system"]);
    restic(&rig, &["init"]);
    let server = rig.serve("system");
    restic(&rig, &["backup", &image]);
    let file = std::fs::File::options().write(true).open(&image).unwrap();
    let [ours, theirs] = rounds(|who, round| {
        let blocks = scatter(&round.to_string(), 10 * MIB / BLOCK, 4 * GIB);
        if who == 0 {
            server.write(&blocks);
            return cost(&rig, "home/bucket", || drop(rig.slipway(&["disk", "snapshot", "system"])));
        }
        blocks.iter().for_each(|(offset, bytes)| file.write_all_at(bytes, *offset as u64).unwrap());
        cost(&rig, "restic", || restic(&rig, &["backup", &image]))
    });
    compare("Snapshot of 10 MiB of scattered writes", &ours, (RESTIC, &theirs), TIME, AtMost(0.05));
    compare("its size", &ours, (RESTIC, &theirs), SIZE, Target::None);
    report("the same", &ours.iter().map(SIZE.1).collect::<Vec<_>>(), SIZE.0, AtMost(12.0));
}

/// In real sandboxes, so that a guest's ext4 places the files.
pub(crate) fn install() {
    let rig = Rig::with_hypervisor("auto");
    // Uncompressed, to spare an emulated guest the work.
    let fetch = r#"mkdir debs && apt-get download -qq "$@" && for deb in *.deb; do
        dpkg-deb --raw-extract "$deb" tree && rm -f tree/DEBIAN/pre* tree/DEBIAN/post* &&
        sed -i '/^Pre-Depends:/d' tree/DEBIAN/control &&
        dpkg-deb --root-owner-group -Znone --build tree debs && rm -r tree || exit; done"#;
    output(rig.tool("sh", &["-c", fetch, "sh"]).args(PACKAGES));
    let source = rig.slipway(&["new", "--image", "minimal", "--cpus", "1", "--memory", "1G"]);
    rig.slipway(&["cp", "debs", &format!("{source}:debs")]);
    rig.slipway(&["stop", &source]);
    let [first, second] = [(); 2].map(|()| {
        let (before, fork) = (rig.stored_mib(), rig.slipway(&["fork", &source]));
        rig.slipway(&["exec", &fork, "--user", "root", "--", "sh", "-c", "dpkg --unpack /home/user/debs/*"]);
        rig.slipway(&["stop", &fork]);
        [rig.stored_mib() - before]
    });
    compare(
        "The same packages in a second fork",
        &second,
        ("the first", &first),
        ("MiB", |mib| *mib),
        AtMost(0.05),
    );
}
