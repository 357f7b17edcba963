//! `snapshot` and `rollback`: a sandbox's history, and the files in it.

use slipway_api::wire::{
    ChangedFile, EntryKind, FileChange, Goal, OneSnapshot, RollbackRequest, RolledBack, SnapshotDiff,
    SnapshotList, SnapshotTree, TreeEntry, TreeQuery,
};
use slipway_control::units::format_size;

use crate::client::{Call, Client};
use crate::output::{self, Format, moment, relative, table};
use crate::{Result, copy, named};

/// SNAPSHOT is a snapshot's id, or the name of a named one.
#[derive(clap::Subcommand)]
pub(crate) enum Snapshot {
    /// Save a sandbox's disk now, and print the snapshot's id
    Take {
        id: String,
        #[command(flatten)]
        format: Format,
    },
    /// List a sandbox's history or, with no ID, the named snapshots
    Ls {
        id: Option<String>,
        /// Include the steps that recipes have cached
        #[arg(long, short, conflicts_with = "id")]
        all: bool,
        #[command(flatten)]
        format: Format,
    },
    #[command(flatten)]
    Named(named::Verb),
    /// List a folder in a snapshot
    Files {
        snapshot: String,
        /// From the root of the disk [default: /]
        path: Option<String>,
        /// Include everything under it
        #[arg(long, short)]
        recursive: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Copy a file or a folder out of a snapshot
    Pull {
        snapshot: String,
        /// From the root of the disk. End a folder with /. to copy only what is in it
        path: String,
        #[arg(value_name = "DEST")]
        destination: String,
    },
    /// List the files that were added, changed and removed from one snapshot to another
    Diff {
        #[arg(value_name = "SNAPSHOT")]
        before: String,
        #[arg(value_name = "SNAPSHOT")]
        after: String,
        #[command(flatten)]
        format: Format,
    },
}

impl Snapshot {
    pub(crate) async fn run(self) -> Result<()> {
        let client = Client::connect().await?;
        match self {
            Self::Take { id, format } => {
                let taken: OneSnapshot = client.post(&["sandboxes", &id, "snapshots"]).read().await?;
                format.print(&taken.snapshot, |snapshot| snapshot.id.clone())
            }
            Self::Ls { id: Some(id), format, .. } => history(&client, &id, format).await,
            Self::Ls { id: None, all, format } => named::list(&client, all, format).await,
            Self::Named(verb) => verb.run(&client).await,
            Self::Files { snapshot, path, recursive, format } => {
                let query = TreeQuery { path, recursive: Some(recursive) };
                let tree: SnapshotTree =
                    client.get(&["snapshots", &snapshot, "tree"]).query(&query).read().await?;
                warn_if(tree.truncated);
                format.print(&tree.entries, |entries| table(entries.iter().map(file)))
            }
            Self::Pull { snapshot, path, destination } => {
                let response =
                    client.get(&["snapshots", &snapshot, "files"]).query(&[("path", &path)]).call().await?;
                copy::receive(response, copy::target(&path, &destination)).await
            }
            Self::Diff { before, after, format } => {
                let diff: SnapshotDiff = client.get(&["snapshots", &before, "diff", &after]).read().await?;
                warn_if(diff.truncated);
                format.print(&diff.changes, |changes| table(changes.iter().map(change)))
            }
        }
    }
}

async fn history(client: &Client, id: &str, format: Format) -> Result<()> {
    let (mut all, mut cursor) = (Vec::new(), None);
    loop {
        let request = client.get(&["sandboxes", id, "snapshots"]).query(&[("limit", "200"), ("sort", "asc")]);
        let page: SnapshotList = request.query(&[("cursor", cursor)]).read().await?;
        all.extend(page.snapshots);
        cursor = page.page_info.next_cursor;
        if cursor.is_none() {
            break;
        }
    }
    format.print(&all, |all| {
        let rows = all.iter().map(|snapshot| {
            let expires = snapshot.expires_at.map(relative).unwrap_or_default();
            [
                snapshot.id.clone(),
                moment(snapshot.created_at),
                snapshot.reason.clone(),
                format_size(snapshot.size_bytes),
                expires,
            ]
        });
        table([["SNAPSHOT", "TAKEN", "REASON", "ADDED", "DROPPED"].map(String::from)].into_iter().chain(rows))
    })
}

fn warn_if(truncated: bool) {
    if truncated {
        output::notice("there are too many files to list: only the first are shown");
    }
}

fn shown(path: &str, kind: EntryKind) -> String {
    format!("/{path}{}", if kind == EntryKind::Dir { "/" } else { "" })
}

fn file(entry: &TreeEntry) -> [String; 5] {
    let target = entry.target.as_ref().map(|target| format!(" -> {target}")).unwrap_or_default();
    [
        entry.mode.clone(),
        format!("{}:{}", entry.uid, entry.gid),
        entry.size.map(format_size).unwrap_or_default(),
        entry.modified_at.strftime("%Y-%m-%d %H:%M").to_string(),
        shown(&entry.path, entry.kind) + &target,
    ]
}

fn change(file: &ChangedFile) -> [String; 2] {
    let word = match file.change {
        FileChange::Added => "added",
        FileChange::Changed => "changed",
        FileChange::Removed => "removed",
    };
    [word.into(), shown(&file.path, file.kind)]
}

#[derive(clap::Args)]
pub(crate) struct Rollback {
    id: String,
    /// One of those that `snapshot ls ID` lists
    snapshot: String,
    #[command(flatten)]
    format: Format,
}

impl Rollback {
    pub(crate) async fn run(self) -> Result<()> {
        let (client, request) = (Client::connect().await?, RollbackRequest { snapshot_id: self.snapshot });
        let mut done: RolledBack =
            client.post(&["sandboxes", &self.id, "rollback"]).json(&request).read().await?;
        output::notice(&format!(
            "to undo this: slipway rollback {} {}",
            done.action.id, done.undo_snapshot_id
        ));
        if done.action.status.is_active() {
            done.action.sandbox = client.wait(&done.action.id, Goal::Ready).await?;
            done.action.status = done.action.sandbox.state;
        }
        self.format.print(&done, |done| done.undo_snapshot_id.clone())
    }
}
