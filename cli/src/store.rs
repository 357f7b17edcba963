//! `store`: the block store as a whole.

use slipway_api::wire::{StoreCheck, StoreCollection, StoreEviction, StoreStats};
use slipway_control::units::format_size;

use crate::client::{Call, Client};
use crate::output::{Format, table};
use crate::{Error, Result};

#[derive(clap::Subcommand)]
pub(crate) enum Store {
    /// Show how much the disks hold, and how much room that takes
    Stats(Format),
    /// Verify everything that is stored or cached, and name what any damage touches. Exits 1 if there is some
    Check(Format),
    /// Erase every block that nothing uses, now
    Gc(Format),
    /// Empty this host's cache. Nothing is lost
    Evict(Format),
    #[command(flatten)]
    Bucket(crate::bucket::Bucket),
}

impl Store {
    pub(crate) async fn run(self) -> Result<()> {
        match self {
            Self::Stats(format) => stats(format).await,
            Self::Check(format) => check(format).await,
            Self::Gc(format) => collect(format).await,
            Self::Bucket(verb) => verb.run().await,
            Self::Evict(format) => {
                let evicted: StoreEviction =
                    Client::connect().await?.post(&["store", "evict"]).read().await?;
                format.print(&evicted, |evicted| format!("freed {}", format_size(evicted.freed_bytes)))
            }
        }
    }
}

async fn stats(format: Format) -> Result<()> {
    format.print(&Client::connect().await?.get(&["store"]).read().await?, |stats: &StoreStats| {
        table([
            ["logical".into(), format_size(stats.logical_bytes)],
            ["stored".into(), format_size(stats.stored_bytes)],
            ["cached".into(), format_size(stats.cached_bytes)],
            ["packs".into(), stats.packs.to_string()],
        ])
    })
}

async fn check(format: Format) -> Result<()> {
    let check: StoreCheck = Client::connect().await?.post(&["store", "check"]).read().await?;
    let sound = check.problems.is_empty() && check.damaged.is_empty();
    format.print(&check, |check| {
        let mut lines = check.problems.clone();
        lines.extend(check.damaged.iter().map(|it| match it.kind.as_str() {
            "snapshot" => format!("damaged: snapshot {} of {}", it.id, it.name),
            kind if it.name.is_empty() || it.name == it.id => format!("damaged: {kind} {}", it.id),
            kind => format!("damaged: {kind} {} ({})", it.name, it.id),
        }));
        if check.dropped_cache_files > 0 {
            lines.push(format!(
                "dropped {} damaged cache files, which loses nothing",
                check.dropped_cache_files
            ));
        }
        let verdict = if sound { ": all is sound" } else { "" };
        lines.push(format!("checked {} in {} packs{verdict}", format_size(check.checked_bytes), check.packs));
        lines.join("\n")
    })?;
    let advice =
        "the store is damaged: put those objects back from a copy of the bucket, or delete what uses them";
    if sound { Ok(()) } else { Err(Error::Daemon(advice.into())) }
}

async fn collect(format: Format) -> Result<()> {
    format.print(&Client::connect().await?.post(&["store", "gc"]).read().await?, |done: &StoreCollection| {
        let StoreCollection { deleted_packs, thinned_packs, .. } = done;
        let left = match done.skipped_packs {
            0 => String::new(),
            count => format!("; left {count} that a save is using or that are damaged"),
        };
        format!(
            "freed {}: deleted {deleted_packs} packs and thinned {thinned_packs}{left}",
            format_size(done.freed_bytes)
        )
    })
}
