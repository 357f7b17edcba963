//! Stores what has been noted of commands, in batches, and keeps each history within its size.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{LoggedCommand, OutputStream, searchable};
use crate::database::{Dialect, Transaction};
use crate::{Control, Result, describe};

/// How long notes gather. A daemon that is killed loses them.
const BATCH: Duration = Duration::from_secs(1);
/// With this much waiting, further output is not kept.
const MAX_UNWRITTEN: usize = 64 << 20;
const MAX_PIECE: usize = 256 << 10;
/// About the most that one transaction writes, since a start may be waiting for the database.
const MAX_TRANSACTION: usize = 256 << 10;
/// What a command weighs beside its text and output.
const OVERHEAD: usize = 4 << 10;
/// Histories are weighed each time that this much has been added to them.
const TRIM_EVERY: usize = 4 << 20;

#[derive(Default)]
pub(super) struct Unwritten {
    notes: Mutex<Notes>,
    noted: Notify,
    /// Held while a batch is written, which keeps batches in order.
    grown: tokio::sync::Mutex<Growth>,
}

#[derive(Default)]
struct Notes {
    commands: BTreeMap<String, Note>,
    bytes: usize,
}

struct Note {
    command: LoggedCommand,
    pieces: Vec<(OutputStream, u64, Vec<u8>)>,
}

/// One transaction's rows. Output is encoded before it begins, so that the database is held only to write.
#[derive(Default)]
struct Batch {
    commands: Vec<LoggedCommand>,
    pieces: Vec<Piece>,
    bytes: usize,
}

impl Batch {
    /// Comes before any of the command's output, which is then written with its sandbox's row held.
    fn add(&mut self, command: &LoggedCommand) {
        self.bytes += OVERHEAD + command.command.len();
        self.commands.push(command.clone());
    }
}

struct Piece {
    command: String,
    stream: OutputStream,
    start: u64,
    end: u64,
    data: String,
}

/// Since histories were last weighed.
#[derive(Default)]
struct Growth {
    sandboxes: HashSet<String>,
    bytes: usize,
}

impl Unwritten {
    pub(super) fn has_room(&self) -> bool {
        self.notes.lock().bytes < MAX_UNWRITTEN
    }

    /// Takes a command as it now is, and some of its output with the offset at which that starts.
    pub(super) fn note(&self, command: &LoggedCommand, output: Option<(OutputStream, u64, &[u8])>) {
        let notes = &mut *self.notes.lock();
        if notes.commands.is_empty() {
            self.noted.notify_one();
        }
        let new = || Note { command: command.clone(), pieces: Vec::new() };
        let Note { command: known, pieces } = notes.commands.entry(command.id.clone()).or_insert_with(new);
        (known.process, known.state, known.exit) = (command.process, command.state, command.exit);
        (known.outputs, known.finished_at) = (command.outputs, command.finished_at);
        let Some((stream, mut start, bytes)) = output else { return };
        notes.bytes += bytes.len();
        for bytes in bytes.chunks(MAX_PIECE) {
            match pieces.iter_mut().rfind(|piece| piece.0 == stream) {
                Some((_, at, last)) if *at + last.len() as u64 == start && last.len() < MAX_PIECE => {
                    last.extend_from_slice(bytes);
                }
                _ => {
                    notes.bytes += OVERHEAD;
                    pieces.push((stream, start, bytes.to_vec()));
                }
            }
            start += bytes.len() as u64;
        }
    }
}

impl Control {
    pub(crate) async fn keep_writing_commands(self: Arc<Self>) {
        loop {
            self.commands.unwritten.noted.notified().await;
            tokio::time::sleep(BATCH).await;
            self.finish_commands().await;
        }
    }

    pub(crate) async fn finish_commands(&self) {
        if let Err(error) = self.write_notes().await {
            tracing::error!("some commands are missing from their history: {}", describe(&error));
        }
    }

    /// In a task of its own: a reader who hangs up must not lose the batch.
    pub(super) async fn write_commands(self: &Arc<Self>) -> Result<()> {
        let control = self.clone();
        tokio::spawn(async move { control.write_notes().await }).await?
    }

    async fn write_notes(&self) -> Result<()> {
        let mut grown = self.commands.unwritten.grown.lock().await;
        let notes = std::mem::take(&mut *self.commands.unwritten.notes.lock());
        let mut batch = Batch::default();
        for Note { command, pieces } in notes.commands.into_values() {
            self.alarm.no_later_than(self.retention().commands.until(command.started_at));
            grown.sandboxes.insert(command.sandbox.clone());
            batch.add(&command);
            for (stream, start, bytes) in pieces {
                if batch.bytes >= MAX_TRANSACTION {
                    grown.bytes += self.write_batch(std::mem::take(&mut batch)).await?;
                    batch.add(&command);
                }
                let (end, data) = (start + bytes.len() as u64, BASE64_STANDARD.encode(&bytes));
                batch.bytes += bytes.len();
                batch.pieces.push(Piece { command: command.id.clone(), stream, start, end, data });
            }
            if batch.bytes >= MAX_TRANSACTION {
                grown.bytes += self.write_batch(std::mem::take(&mut batch)).await?;
            }
        }
        grown.bytes += self.write_batch(batch).await?;
        if grown.bytes > TRIM_EVERY {
            for sandbox in std::mem::take(&mut *grown).sandboxes {
                self.trim_history(&sandbox).await?;
            }
        }
        Ok(())
    }

    /// Returns its size.
    async fn write_batch(&self, batch: Batch) -> Result<usize> {
        if batch.bytes > 0 {
            let mut transaction = self.database.begin().await?;
            for command in &batch.commands {
                put_command(&mut transaction, command).await?;
            }
            for piece in batch.pieces {
                put_output(&mut transaction, piece).await?;
            }
            transaction.commit().await?;
        }
        Ok(batch.bytes)
    }
}

/// Its sandbox may have been erased meanwhile.
async fn put_command(transaction: &mut Transaction, command: &LoggedCommand) -> Result<()> {
    let kept: u64 = command.outputs.iter().map(|count| count.kept).sum();
    let put = format!(
        "INSERT INTO commands (id, sandbox, mode, process, status, search, weight, created_at, record) \
         SELECT $1, id, $3, $4, $5, $6, $7, $8, $9 FROM sandboxes WHERE id = $2{} \
         ON CONFLICT (id) DO UPDATE SET process = $4, status = $5, weight = $7, record = $9",
        Dialect::on(transaction).keeping()
    );
    sqlx::query(sqlx::AssertSqlSafe(put))
        .bind(&command.id)
        .bind(&command.sandbox)
        .bind(command.mode.name())
        .bind(command.process.map(u64::cast_signed))
        .bind(command.state.name())
        .bind(searchable(&command.command))
        .bind(kept.cast_signed() + (OVERHEAD + command.command.len()) as i64)
        .bind(command.started_at.as_millisecond())
        .bind(serde_json::to_string(command)?)
        .execute(&mut **transaction)
        .await?;
    Ok(())
}

async fn put_output(transaction: &mut Transaction, piece: Piece) -> Result<()> {
    sqlx::query(
        "INSERT INTO command_output (command, stream, starts, ends, data) \
         SELECT id, $2, $3, $4, $5 FROM commands WHERE id = $1 ON CONFLICT DO NOTHING",
    )
    .bind(piece.command)
    .bind(piece.stream as i64)
    .bind(piece.start.cast_signed())
    .bind(piece.end.cast_signed())
    .bind(piece.data)
    .execute(&mut **transaction)
    .await?;
    Ok(())
}
