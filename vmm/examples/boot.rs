//! Boots a kernel, moves the running machine to a second process, and prints what each wrote to its console.
//!
//! ```text
//! cargo run --release --example boot -- vmlinux initramfs
//! ```

use std::error::Error;
use std::fs::File;
use std::process::ExitCode;
use std::time::Duration;

use slipway_vmm::{Launcher, Shape, read_console};

fn main() -> Result<ExitCode, Box<dyn Error>> {
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [mode] if mode == "vmm" => Ok(slipway_vmm::main()),
        [kernel, initramfs] => run(File::open(kernel)?, File::open(initramfs)?).map(|()| ExitCode::SUCCESS),
        _ => Err("usage: boot KERNEL INITRAMFS".into()),
    }
}

#[tokio::main]
async fn run(kernel: File, initramfs: File) -> Result<(), Box<dyn Error>> {
    let sockets = tempfile::tempdir()?;
    let consoles = [tempfile::tempfile()?, tempfile::tempfile()?];
    let (state, memory) = (tempfile::tempfile()?, tempfile::tempfile()?);
    let launcher = Launcher::new(std::env::current_exe()?)?;

    let first = launcher.launch(&sockets.path().join("first"), consoles[0].try_clone()?).await?;
    first.boot(kernel, initramfs, Shape { vcpus: 2, memory_mib: 256 }).await?;
    tokio::time::sleep(Duration::from_millis(100)).await;
    first.save(state.try_clone()?, memory.try_clone()?).await?;
    first.kill().await;

    let second = launcher.launch(&sockets.path().join("second"), consoles[1].try_clone()?).await?;
    second.restore(state, memory).await?;
    let exit = tokio::time::timeout(Duration::from_secs(20), second.exited()).await;
    second.kill().await;

    for console in &consoles {
        print!("{}", String::from_utf8_lossy(&read_console(console)?));
    }
    println!("{}", exit.map_or("the guest was still running".into(), |exit| exit.to_string()));
    Ok(())
}
