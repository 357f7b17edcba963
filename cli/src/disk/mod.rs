//! `disk`: disks without a machine.

mod export;
mod formats;
mod import;
mod serve;

use reqwest::Method;
use serde::de::DeserializeOwned;
use slipway_api::wire::{
    self, CONFIRM_HEADER, DiskList, DiskReply, DiskRequest, DiskSnapshotList, DiskSnapshotReply, PageInfo,
};
use slipway_control::units::{format_size, parse_size};

use crate::client::{Call, Client};
use crate::output::{Format, Progress, relative, table};
use crate::{Result, error};

#[derive(clap::Subcommand)]
pub(crate) enum Disk {
    /// Make a disk of zeros. It takes room only for what is written
    Create {
        name: String,
        #[arg(value_parser = parse_size)]
        size: u64,
        #[command(flatten)]
        format: Format,
    },
    /// Store a raw image or a block device as a new disk
    Import(import::Import),
    /// Write a disk or a snapshot as a raw image, with its holes
    Export(export::Export),
    /// List disks
    Ls(Format),
    /// List a disk's snapshots
    History(Named),
    /// Erase disks with their snapshots
    Rm {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
    /// Take a snapshot now, and print its id
    Snapshot(Named),
    /// Make a new disk from a disk, or from a snapshot of a disk or a sandbox
    Fork {
        #[arg(value_name = "NAME|SNAPSHOT")]
        source: String,
        new: String,
        #[command(flatten)]
        format: Format,
    },
    /// Serve a disk over NBD until interrupted, then save it
    Serve(serve::Serve),
    /// End a `disk serve` that runs elsewhere, and save the disk
    Stop { name: String },
}

#[derive(clap::Args)]
pub(crate) struct Named {
    name: String,
    #[command(flatten)]
    format: Format,
}

impl Disk {
    pub(crate) async fn run(self) -> Result<()> {
        match self {
            Self::Create { name, size, format } => {
                create(DiskRequest { name, size_bytes: Some(size), from: None }, format).await
            }
            Self::Fork { source, new, format } => {
                create(DiskRequest { name: new, size_bytes: None, from: Some(source) }, format).await
            }
            Self::Import(verb) => verb.run().await,
            Self::Export(verb) => verb.run().await,
            Self::Serve(verb) => verb.run().await,
            Self::Ls(format) => list(format).await,
            Self::History(named) => history(named).await,
            Self::Rm { names } => remove(&names).await,
            Self::Snapshot(Named { name, format }) => {
                let taken: DiskSnapshotReply =
                    Client::connect().await?.post(&["disks", &name, "snapshots"]).read().await?;
                format.print(&taken.snapshot, |snapshot| snapshot.id.clone())
            }
            Self::Stop { name } => stop(&Client::connect().await?, &name).await,
        }
    }
}

async fn create(request: DiskRequest, format: Format) -> Result<()> {
    let created: DiskReply = Client::connect().await?.post(&["disks"]).json(&request).read().await?;
    format.print(&created.disk, |disk| disk.name.clone())
}

async fn stop(client: &Client, disk: &str) -> Result<()> {
    client.request(Method::DELETE, &["disks", disk, "session"]).call().await.map(drop)
}

async fn remove(names: &[String]) -> Result<()> {
    let (client, mut outcomes) = (Client::connect().await?, Vec::new());
    for name in names {
        let call = client.request(Method::DELETE, &["disks", name]).header(CONFIRM_HEADER, name.as_bytes());
        outcomes.push(call.call().await.map(drop));
    }
    error::all(outcomes)
}

/// Every page of a list, oldest first.
async fn pages<P: DeserializeOwned, T>(
    path: &[&str],
    open: impl Fn(P) -> (Vec<T>, PageInfo),
) -> Result<Vec<T>> {
    let (client, mut all, mut cursor) = (Client::connect().await?, Vec::new(), None);
    loop {
        let request =
            client.get(path).query(&[("limit", "200"), ("sort", "asc")]).query(&[("cursor", cursor)]);
        let (items, page) = open(request.read().await?);
        all.extend(items);
        cursor = page.next_cursor;
        if cursor.is_none() {
            return Ok(all);
        }
    }
}

async fn list(format: Format) -> Result<()> {
    let disks = pages(&["disks"], |page: DiskList| (page.disks, page.page_info)).await?;
    let row = |disk: &wire::Disk| {
        [
            disk.name.clone(),
            format_size(disk.size_bytes),
            disk.state.clone(),
            relative(disk.saved_at),
            disk.id.clone(),
        ]
    };
    let head = ["NAME", "SIZE", "STATE", "SAVED", "ID"].map(String::from);
    format.print(&disks, |disks| table([head].into_iter().chain(disks.iter().map(row))))
}

async fn history(Named { name, format }: Named) -> Result<()> {
    let open = |page: DiskSnapshotList| (page.snapshots, page.page_info);
    let snapshots = pages(&["disks", &name, "snapshots"], open).await?;
    let row = |it: &wire::DiskSnapshot| {
        [it.id.clone(), relative(it.created_at), it.reason.clone(), format_size(it.stored_bytes)]
    };
    let head = ["SNAPSHOT", "TAKEN", "REASON", "STORED"].map(String::from);
    format.print(&snapshots, |snapshots| table([head].into_iter().chain(snapshots.iter().map(row))))
}

/// The progress of moving so many bytes of data.
struct Transfer {
    progress: Progress,
    message: String,
    done: u64,
    total: u64,
    shown: u8,
}

impl Transfer {
    fn begin(doing: &str, total: u64) -> Self {
        let (mut progress, message) =
            (Progress::default(), format!("{doing}: {} of data", format_size(total)));
        progress.show(&message, 0);
        Self { progress, message, done: 0, total, shown: 0 }
    }

    fn advance(&mut self, bytes: usize) {
        self.done += bytes as u64;
        let percent = (self.done * 100 / self.total.max(1)).min(100) as u8;
        if std::mem::replace(&mut self.shown, percent) != percent {
            self.progress.show(&self.message, percent);
        }
    }
}
