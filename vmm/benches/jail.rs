//! What the jail adds to a start: `make bench-jail`.
//!
//! A start here is the least that one can be: a process, the restore of a template that has its disk mounted, and
//! a first command. The API and the database, which would make the jail's part look smaller, are left out.

#[expect(dead_code, reason = "the tests use the rest")]
#[path = "../tests/vmm/harness.rs"]
mod harness;

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, Instant};

use harness::{on_kvm, shell};
use slipway_blockstore::SaveOptions;
use slipway_vmm::{Launcher, Shape};

const SAMPLES: usize = 60;

#[allow(unsafe_code, reason = "the harness owns `main`")]
#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = {
    extern "C" fn run_vmm() {
        if std::env::args().nth(1).is_some_and(|mode| mode == "without-jail") {
            std::process::exit((slipway_vmm::main_without_jail() != std::process::ExitCode::SUCCESS).into());
        }
    }
    run_vmm
};

fn median(times: impl Iterator<Item = Duration>) -> f64 {
    let mut times: Vec<_> = times.collect();
    times.sort();
    times[times.len() / 2].as_secs_f64() * 1e3
}

#[test]
fn starts_with_and_without_the_jail() {
    on_kvm(async |bench| {
        let folder = tempfile::tempdir().unwrap();
        let [program, state, memory, socket] =
            ["program", "state", "memory", "socket"].map(|name| folder.path().join(name));
        let own = std::env::current_exe().unwrap();
        fs::write(&program, format!("#!/bin/sh\nexec '{}' without-jail\n", own.display())).unwrap();
        fs::set_permissions(&program, fs::Permissions::from_mode(0o755)).unwrap();
        let launchers = [&bench.launcher, &Launcher::new(program).unwrap()];
        for (side, launcher) in ["With the jail", "Without"].into_iter().zip(launchers) {
            let layers = launcher.jail().await.unwrap().into_iter().filter(|layer| layer.in_force);
            println!("{side}: {:?}", layers.map(|layer| layer.name).collect::<Vec<_>>());
        }

        let machine = bench.launch().await.machine;
        bench.boot(&machine, Shape { vcpus: 1, memory_mib: 256 }).await.unwrap();
        let volume = bench.start(&machine).await;
        shell(&machine, "uname; sync").await;
        machine.save(File::create(&state).unwrap(), File::create(&memory).unwrap()).await.unwrap();
        let disk = volume.save(SaveOptions::NOW).await.unwrap();
        machine.kill().await;

        let mut pages = None;
        let mut times = [Vec::new(), Vec::new()];
        // The first round learns the working set, and the second warms the host up.
        for round in 0..SAMPLES + 2 {
            for side in [round % 2, 1 - round % 2] {
                let began = Instant::now();
                let machine = launchers[side].launch(&socket, tempfile::tempfile().unwrap()).await.unwrap();
                machine.restore(File::open(&state).unwrap(), File::open(&memory).unwrap()).await.unwrap();
                let restored = began.elapsed();
                drop(
                    pages
                        .clone()
                        .map_or_else(|| machine.record_working_set(), |pages| machine.prefault(pages)),
                );
                let _volume = bench.attach(&machine, disk.root()).await;
                assert_eq!(shell(&machine, "uname").await, "Linux\n");
                times[side].extend((round >= 2).then(|| [restored, began.elapsed()]));
                if pages.is_none() {
                    pages = Some(machine.working_set().await.unwrap());
                }
                machine.kill().await;
                fs::remove_file(&socket).unwrap();
                // The kernel takes the machine apart in the background.
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        }
        for (part, until) in ["the restore", "the first command"].into_iter().enumerate() {
            let [with, without] = times.each_ref().map(|times| median(times.iter().map(|time| time[part])));
            let added = (with / without - 1.0) * 100.0;
            println!(
                "To the end of {until}, medians of {SAMPLES}: {with:.1} ms against {without:.1}, {added:+.1}%"
            );
        }
    });
}
