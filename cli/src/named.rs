//! The `snapshot` verbs for names and share codes.

use reqwest::Method;
use slipway_api::wire::{
    Named, NamedList, NewSnapshotShare, OneSnapshotShare, RemovedNamed, SaveRequest, SavingNamed,
    SnapshotShare, SnapshotShares,
};
use slipway_control::units::{MIB, format_size};

use crate::client::{Call, Client};
use crate::output::{self, Format, relative, table};
use crate::{Error, Result, recipe};

const PATH: &str = "saved-snapshots";

#[derive(clap::Subcommand)]
pub(crate) enum Verb {
    /// Save a sandbox's disk under a name, which never expires. A name in use is replaced
    Save {
        id: String,
        name: String,
        /// Save its memory too, so that sandboxes start with its services already up
        #[arg(long)]
        live: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Remove a named snapshot and its share codes
    Rm {
        name: String,
        #[command(flatten)]
        format: Format,
    },
    /// Print a code with which any account can start from a named snapshot, and read all of its disk
    Share {
        name: String,
        #[command(flatten)]
        format: Format,
    },
    /// List a named snapshot's share codes
    Shares {
        name: String,
        #[command(flatten)]
        format: Format,
    },
    /// Revoke a share code
    Unshare {
        name: String,
        /// A share's id, or its code [default: all of them]
        share: Option<String>,
        #[command(flatten)]
        format: Format,
    },
}

impl Verb {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Save { id, name, live, format } => {
                let named = save(
                    client,
                    SaveRequest { sandbox_id: id, name, live: Some(live), ..SaveRequest::default() },
                )
                .await?;
                format.print(&named, |named| named.name.clone())
            }
            Self::Rm { name, format } => format.print(&remove(client, &name).await?, |_| String::new()),
            Self::Share { name, format } => {
                let made: NewSnapshotShare = client.post(&[PATH, &name, "shares"]).read().await?;
                format.print(&made, |made| made.share_code.clone())
            }
            Self::Shares { name, format } => format.print(&shares(client, &name).await?, |shares| {
                let rows = shares.iter().map(|share| {
                    let (code, used) =
                        (format!("{}...", share.code_prefix), share.last_used_at.map(relative));
                    [
                        share.id.clone(),
                        code,
                        share.status.clone(),
                        share.use_count.to_string(),
                        used.unwrap_or_default(),
                    ]
                });
                table(
                    [["SHARE", "CODE", "STATUS", "USES", "LAST USED"].map(String::from)]
                        .into_iter()
                        .chain(rows),
                )
            }),
            Self::Unshare { name, share, format } => {
                format.print(&unshare(client, &name, share.as_deref()).await?, |_| String::new())
            }
        }
    }
}

/// Returns once the name holds the new disk.
pub(crate) async fn save(client: &Client, request: SaveRequest) -> Result<Named> {
    let request = SaveRequest { wait: Some(true), ..request };
    Ok(client.post(&[PATH]).json(&request).read::<SavingNamed>().await?.snapshot)
}

pub(crate) async fn remove(client: &Client, name: &str) -> Result<RemovedNamed> {
    client.request(Method::DELETE, &[PATH, name]).read().await
}

pub(crate) async fn all(client: &Client) -> Result<Vec<Named>> {
    Ok(client.get(&[PATH]).read::<NamedList>().await?.snapshots)
}

pub(crate) async fn list(client: &Client, with_steps: bool, format: Format) -> Result<()> {
    let mut all = all(client).await?;
    all.retain(|named| with_steps || !recipe::is_step(named));
    format.print(&all, |all| {
        let heading = ["NAME", "STATUS", "IMAGE", "SIZE", "SAVED", "FROM"].map(String::from);
        table([heading].into_iter().chain(all.iter().map(row)))
    })
}

fn row(named: &Named) -> [String; 6] {
    let status = format!("{:?}", named.status).to_lowercase();
    let size = named.vcpu.zip(named.memory_mib).zip(named.disk_gib).map(|((vcpus, memory), disk)| {
        format!("{vcpus} vCPU, {}, {disk} GiB disk", format_size(u64::from(memory) * MIB))
    });
    [
        named.name.clone(),
        named.error.as_ref().map_or(status, |why| format!("last save failed: {why}")),
        named.image.clone().unwrap_or_default(),
        size.unwrap_or_default(),
        relative(named.created_at),
        named.source_sandbox_id.clone(),
    ]
}

async fn shares(client: &Client, name: &str) -> Result<Vec<SnapshotShare>> {
    Ok(client.get(&[PATH, name, "shares"]).read::<SnapshotShares>().await?.shares)
}

async fn unshare(client: &Client, name: &str, which: Option<&str>) -> Result<Vec<SnapshotShare>> {
    let mut chosen = shares(client, name).await?;
    chosen.retain(|share| match which {
        Some(which) => which == share.id || which.starts_with(&share.code_prefix),
        None => share.revoked_at.is_none(),
    });
    match (chosen.is_empty(), which) {
        (true, Some(_)) => {
            return Err(Error::Daemon(format!(
                "{name} has no such share: see `slipway snapshot shares {name}`"
            )));
        }
        (true, None) => output::notice(&format!("{name} is not shared")),
        _ => {}
    }
    for share in &mut chosen {
        let revoke = client.request(Method::DELETE, &[PATH, name, "shares", &share.id]);
        *share = revoke.read::<OneSnapshotShare>().await?.share;
    }
    Ok(chosen)
}
