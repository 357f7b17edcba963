//! The lifecycle of sandboxes, and the state behind it.
//!
//! A request changes a sandbox's record in the database (`lifecycle`, through `change`) and returns. The host
//! that the record names gives it a `slot` and a `runner`, which makes the machine and the disk match the
//! record. A daemon that is restarted therefore only has to read the records and run the same runners.

mod admission;
mod browse;
mod bucket;
mod catalog;
mod change;
mod command_log;
mod config;
mod daemon;
mod database;
mod disks;
pub mod dotenv;
mod edition;
mod environments;
mod error;
mod fleet;
mod guest;
mod headroom;
mod health;
pub mod home;
mod hosting;
mod hydration;
mod idempotency;
pub mod ids;
mod images;
mod lifecycle;
mod listing;
mod live;
mod lookup;
mod machines;
mod memory;
mod memory_image;
mod metrics;
mod named;
mod network;
mod origins;
mod recovery;
mod rehearsal;
mod relief;
mod request;
mod resolver;
mod retention;
mod rollback;
mod roots;
mod runner;
mod sandbox;
mod save;
mod saved_memory;
mod sealed;
mod setup;
mod size;
mod slot;
mod snapshots;
mod spares;
mod ssh;
mod subdomain;
pub mod teams;
mod templates;
#[cfg(test)]
mod testing;
mod transfers;
pub mod units;
mod unresponsive;
mod upkeep;
mod wait;

pub use browse::{Listed, SnapshotFile};
pub use command_log::{
    CommandFilter, CommandMode, CommandState, Excerpt, LoggedCommand, OutputCount, OutputStream, Recording,
};
pub use config::{Config, Hypervisor, Settings};
pub use daemon::Status;
pub use database::DatabaseUrl;
pub use disks::{Disk, Import, Serving, Session};
pub use environments::{Contents, Environment, Login, Pin, Upgrade, Version, guest_path};
pub use error::{Error, Refusal, Result, describe};
pub use fleet::{Drained, HostInfo, HostState, Left, Link, STRANDED, Whereabouts};
pub use guest::Guest;
pub use health::Check;
pub use home::Home;
pub use hosting::{HostRequest, HostedPort, Hosting, TOKEN_PARAMETER};
pub use hydration::Commanded;
pub use idempotency::Idempotency;
pub use images::{Image, Incoming};
pub use lifecycle::{DEFAULT_IMAGE, Deletion};
pub use listing::Filter;
pub use lookup::{Page, Paging};
pub use memory::HostMemory;
pub use metrics::Metrics;
pub use network::{NetworkChange, NetworkRules};
pub use recovery::{Loss, Restored, restore};

pub use named::{Named, NamedDisk, SaveRequest, Share, check_snapshot_name};
pub use request::{
    DEFAULT_TTL_SECONDS, Launch, NewSandbox, Pairs, StopRequest, Ttl, Update, check_env, check_name,
    check_variables,
};
pub use rollback::RolledBack;
pub use roots::Holder;
pub use sandbox::{Phase, Sandbox, StartReport, State, Stop, StopStatus};
pub use save::Safety;
pub use sealed::Sealed;
pub use setup::{Given, Setup, SetupOutput, SetupStatus};
pub use size::{SandboxType, Size, SizeRequest};
pub use slipway_images::{BuiltIn, Credentials, Progress, Step};
pub use slipway_net::Policy;
pub use snapshots::Snapshot;
pub use ssh::SshAccess;
pub use teams::Caller;
pub use transfers::Transfer;
pub use upkeep::Checkup;
pub use wait::Goal;

/// One daemon's state. Its methods are in the module of their subject.
pub struct Control {
    config: Config,
    /// This host's id.
    host: String,
    fleet: Option<fleet::Fleet>,
    database: sqlx::AnyPool,
    store: slipway_blockstore::Store,
    edition: edition::Current,
    metrics: Metrics,
    probes: health::Probes,
    launcher: Option<slipway_vmm::Launcher>,
    network: slipway_net::Network,
    ssh_endpoints: ssh::Endpoints,
    memory: HostMemory,
    memories: saved_memory::Memories,
    templates: templates::Templates,
    origins: origins::Origins,
    spares: spares::Spares,
    starts: admission::Starts,
    slots: slot::Slots,
    recorder: std::sync::Arc<recovery::Recorder>,
    locks: change::Locks,
    commands: command_log::CommandLog,
    disks: disks::Disks,
    upkeep: upkeep::Upkeep,
    alarm: retention::Alarm,
    named_uses: named::Uses,
    headroom: headroom::Headroom,
    teams: teams::Teams,
    closing: std::sync::atomic::AtomicBool,
    _lock: std::fs::File,
}
