//! Lets a test that needs KVM run on a machine that has none.

use std::sync::LazyLock;
use std::{env, thread};

use slipway_images::{Images, Progress, Settings};
use tokio::runtime::Runtime;

use crate::{Command, Config, EmulatedHost, Share, Virtualization, virtualization};

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().expect("starting a runtime"));

/// One for all the tests of a binary. It ends with them.
static HOST: LazyLock<EmulatedHost> = LazyLock::new(|| {
    let images =
        Images::new(slipway_images::default_cache().expect("finding the cache"), Settings::default());
    let mut config = Config::new(tempfile::tempdir().expect("making a home").keep());
    config.outlives_caller = false;
    config.shares.push(Share::Cached(env::current_dir().expect("finding the package")));
    // Cargo puts tests in `deps`, and the binaries that they run beside it.
    let test = env::current_exe().expect("finding the test");
    config.shares.extend(test.ancestors().nth(2).map(|folder| Share::Cached(folder.into())));
    let started = RUNTIME.block_on(EmulatedHost::launch(config, &images, Progress::none(), true));
    started.expect("starting an emulated host")
});

/// For the first line of a test: `if rerun_test_inside() { return; }`.
///
/// Where KVM works, this only returns false. Elsewhere it runs the calling test in an emulated host, panics
/// if that fails, and returns true.
pub fn rerun_test_inside() -> bool {
    if virtualization() == Virtualization::Hardware {
        return false;
    }
    assert!(!crate::is_inside(), "KVM does not work in the emulated host");
    let name = thread::current().name().expect("the harness names a test's thread").to_owned();
    // On a thread of its own, since the test may be in a runtime already.
    let run = thread::spawn(move || {
        let host = &*HOST;
        let command = Command::new(env::current_exe().expect("finding the test"))
            .args([&name, "--exact", "--nocapture"])
            .envs(env::vars_os().filter(|(name, _)| name != "TMPDIR"))
            .current_dir(env::current_dir().expect("finding the package"));
        RUNTIME.block_on(host.output(&command)).expect("running the test in the emulated host")
    });
    let output = run.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    let stdout = String::from_utf8_lossy(&output.stdout);
    print!("{stdout}");
    eprint!("{}", String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success(), "in the emulated host the test ended with {}", output.status);
    assert!(stdout.contains(" 1 passed"), "the test was not found in the emulated host");
    true
}
