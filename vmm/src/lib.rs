//! A minimal virtual machine monitor on KVM, for x86-64 Linux guests.
//!
//! Each machine is a jailed process of its own that works only from the descriptors it is passed, and
//! outlives the program that launched it. That program calls [`main`] when its first argument is `vmm`, and
//! otherwise drives machines through a [`Launcher`] and [`Machine`]s:
//!
//! ```no_run
//! # use std::fs::File;
//! # use slipway_vmm::{AGENT_PORT, Launcher, Shape};
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let launcher = Launcher::new(std::env::current_exe()?)?;
//! let machine = launcher.launch("vmm.sock".as_ref(), File::create("console")?).await?;
//! let shape = Shape { vcpus: 1, memory_mib: 256 };
//! machine.boot(File::open("vmlinux")?, File::open("initramfs")?, shape).await?;
//! let agent = machine.connect(AGENT_PORT)?;
//! machine.save(File::create("state")?, File::create("memory")?).await?;
//! machine.kill().await;
//! # Ok(())
//! # }
//! ```
//!
//! `examples/boot.rs` is a whole program.

mod client;
mod console;
mod error;
mod events;
mod jail;
mod machine;
mod memory;
mod process;
mod protocol;
mod virtio;

pub use client::{Launcher, Machine, Pending};
pub use console::read_console;
pub use error::Error;
pub use machine::KERNEL_COMMAND_LINE;
pub use process::{main, main_without_jail};
pub use protocol::{Exit, JailLayer, MAX_MEMORY_MIB, MAX_VCPUS, MIN_MEMORY_MIB, Shape, WorkingSet};

/// The vsock port on which the guest's agent listens.
pub const AGENT_PORT: u32 = 1024;
/// The host's vsock port to which the guest connects, once, to say that it is listening.
pub const DOORBELL_PORT: u32 = 1;
/// The drivers of the machine's devices that Debian's cloud kernel has as modules.
pub const GUEST_MODULES: &[&str] =
    &["virtio_blk", "vmw_vsock_virtio_transport", "virtio_net", "virtio_balloon", "virtio-rng"];
