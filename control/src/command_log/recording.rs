//! Noting one command from its start to its end. A detached one is followed for that, by a task of its own.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use slipway_guest_agent::client::{self, Event};
use slipway_guest_agent::protocol::{Exit, Offsets, STOP_GRACE};
use tokio_util::sync::CancellationToken;

use super::{CommandMode, CommandState, LoggedCommand, MAX_OUTPUT, OutputStream};
use crate::database::now;
use crate::{Caller, Commanded, Control, Error, Result, describe, ids};

const MAX_TEXT: usize = 64 << 10;
/// Output that is no longer kept is looked at only this often, so that following it costs the guest nothing.
const GLANCE: Duration = Duration::from_secs(1);
/// For a command that has been killed to be gone.
const STOP_LIMIT: Duration = STOP_GRACE.saturating_add(Duration::from_secs(25));

/// A command whose end has yet to be noted. Dropping it notes that the end is not known.
pub struct Recording {
    control: Arc<Control>,
    /// `None` with monitoring off.
    command: Option<LoggedCommand>,
}

impl Recording {
    pub fn id(&self) -> Option<String> {
        self.command.as_ref().map(|command| command.id.clone())
    }

    /// Notes bytes that end at the offset `end`, which is the guest's word.
    pub fn output(&mut self, stream: OutputStream, bytes: &[u8], end: u64) {
        let Some(command) = &mut self.command else { return };
        let (log, start) = (&self.control.commands.unwritten, end.saturating_sub(bytes.len() as u64));
        let count = &mut command.outputs[stream as usize];
        count.written = count.written.max(end);
        let kept = &bytes[..bytes.len().min(MAX_OUTPUT.saturating_sub(start) as usize)];
        let kept = if start >= count.kept_to && log.has_room() { kept } else { &[] };
        if !kept.is_empty() {
            count.kept += kept.len() as u64;
            count.kept_to = start + kept.len() as u64;
        }
        log.note(command, Some((stream, start, kept)));
    }

    /// Notes what a command's output has just given, at these offsets.
    pub fn event(&mut self, event: &Event, offsets: Offsets) {
        match event {
            Event::Stdout(bytes) => self.output(OutputStream::Stdout, bytes, offsets.stdout),
            Event::Stderr(bytes) => self.output(OutputStream::Stderr, bytes, offsets.stderr),
            Event::Exit(exit) => self.finish(*exit, offsets),
        }
    }

    pub fn finish(&mut self, exit: Exit, written: Offsets) {
        let Some(mut command) = self.command.take() else { return };
        for (count, written) in command.outputs.iter_mut().zip([written.stdout, written.stderr]) {
            count.written = count.written.max(written);
        }
        command.state = match exit {
            Exit::Code(_) => CommandState::Exited,
            Exit::Signal(_) => CommandState::Killed,
            Exit::TimedOut => CommandState::TimedOut,
        };
        (command.exit, command.finished_at) = (Some(exit), Some(now()));
        self.control.commands.unwritten.note(&command, None);
    }

    /// Goes on by itself, until the detached command with this number ends.
    pub fn detach(mut self, process: u64) {
        if let Some(mut command) = self.command.take() {
            command.process = Some(process);
            self.control.commands.unwritten.note(&command, None);
            self.control.follow_command(command);
        }
    }

    async fn follow(&mut self) -> Result<()> {
        while let Some(command) = &self.command
            && let Some(process) = command.process
            && let Some(sandbox) = self.control.record(&command.sandbox).await?
        {
            let [stdout, stderr] = command
                .outputs
                .map(|count| if count.written < MAX_OUTPUT { count.written } else { u64::MAX });
            let agent = self.control.guest_of(&sandbox).await?.agent()?;
            let (_, mut output) = agent.attach(process, Offsets { stdout, stderr }, true).await?;
            if let Some(command) = self.command.as_mut().filter(|command| command.state == CommandState::Lost)
            {
                (command.state, command.finished_at) = (CommandState::Running, None);
                self.control.commands.unwritten.note(command, None);
            }
            loop {
                let event = output.next().await?.ok_or(client::Error::Closed)?;
                self.event(&event, output.offsets());
                match event {
                    Event::Exit(_) => return Ok(()),
                    Event::Stdout(_) if output.offsets().stdout > MAX_OUTPUT => break,
                    Event::Stderr(_) if output.offsets().stderr > MAX_OUTPUT => break,
                    _ => {}
                }
            }
            drop(output);
            tokio::time::sleep(GLANCE).await;
        }
        Ok(())
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        if let Some(command) = self.command.as_mut().filter(|command| command.state == CommandState::Running)
        {
            command.state = if command.process.is_some() { CommandState::Lost } else { CommandState::Failed };
            command.finished_at = Some(now());
            self.control.commands.unwritten.note(command, None);
        }
    }
}

impl Control {
    /// Notes a command that is about to start.
    pub fn record_command(
        self: &Arc<Self>,
        commanded: &Commanded,
        mode: CommandMode,
        text: &str,
        cwd: Option<&str>,
    ) -> Recording {
        let monitored = commanded
            .0
            .as_ref()
            .and_then(|slot| slot.read(|held| (!held.record.unmonitored).then(|| held.record.id.clone())));
        let cut = |text: &str| text[..text.floor_char_boundary(MAX_TEXT)].to_owned();
        let command = monitored.map(|sandbox| LoggedCommand {
            // Ids order the commands of one millisecond.
            id: ids::hex::<5>(&format!("cmd_{:014x}", Timestamp::now().as_microsecond())),
            sandbox,
            command: cut(text),
            cwd: cwd.map(cut),
            mode,
            process: None,
            state: CommandState::Running,
            exit: None,
            outputs: Default::default(),
            started_at: now(),
            finished_at: None,
        });
        command.iter().for_each(|command| self.commands.unwritten.note(command, None));
        Recording { control: self.clone(), command }
    }

    /// The result is cancelled when its end has been noted.
    fn follow_command(self: &Arc<Self>, command: LoggedCommand) -> CancellationToken {
        let id = command.id.clone();
        let begin = || {
            let (ended, id) = (CancellationToken::new(), id.clone());
            let (control, guard) = (self.clone(), ended.clone().drop_guard());
            tokio::spawn(async move {
                let mut recording = Recording { control: control.clone(), command: Some(command) };
                if let Err(error) = recording.follow().await {
                    tracing::debug!(command = id, "its end was not seen: {}", describe(&error));
                }
                drop(recording);
                control.commands.followed.lock().remove(&id);
                drop(guard);
            });
            ended
        };
        self.commands.followed.lock().entry(id.clone()).or_insert_with(begin).clone()
    }

    /// Takes up the commands that an earlier daemon was recording.
    pub(crate) async fn take_up_commands(self: &Arc<Self>) -> Result<()> {
        let running = sqlx::query_scalar(
            "SELECT commands.record FROM commands JOIN sandboxes ON sandboxes.id = sandbox \
             WHERE status = 'running' AND (host IS NULL OR host = $1)",
        );
        self.follow_commands(running.bind(&self.host).fetch_all(&self.database).await?)
    }

    /// Looks for the commands that a pause cut off, in a sandbox that has got its memory back.
    pub(crate) async fn find_lost_commands(self: Arc<Self>, sandbox: String) {
        let find = async {
            self.write_commands().await?;
            let lost =
                sqlx::query_scalar("SELECT record FROM commands WHERE sandbox = $1 AND status = 'lost'");
            self.follow_commands(lost.bind(&sandbox).fetch_all(&self.database).await?)
        };
        if let Err(error) = find.await {
            tracing::warn!(sandbox, "taking up its detached commands: {}", describe(&error));
        }
    }

    /// Notes that the end of a sandbox's commands will not be seen, since it has left the host that ran them.
    pub(crate) async fn lose_commands(self: Arc<Self>, sandbox: String, before: Timestamp) {
        let running = sqlx::query_scalar::<_, String>(
            "SELECT record FROM commands WHERE sandbox = $1 AND status = 'running' AND created_at < $2",
        );
        match running.bind(&sandbox).bind(before.as_millisecond()).fetch_all(&self.database).await {
            Ok(records) => records.iter().for_each(|record| {
                drop(Recording { control: self.clone(), command: serde_json::from_str(record).ok() });
            }),
            Err(error) => tracing::warn!(sandbox, "its commands still show as running: {}", describe(&error)),
        }
    }

    fn follow_commands(self: &Arc<Self>, records: Vec<String>) -> Result<()> {
        for record in records {
            self.follow_command(serde_json::from_str(&record)?);
        }
        Ok(())
    }

    /// Ends a detached command and all that it started. Says whether anything was left to end, and gives its
    /// final record.
    pub async fn stop_command(
        self: &Arc<Self>,
        caller: &Caller,
        id: &str,
        process: u64,
    ) -> Result<(bool, Option<LoggedCommand>)> {
        let sandbox = self.find(caller, id).await?;
        let guest = self.guest(caller, &sandbox.id).await?;
        let logged = self.logged_process(&sandbox.id, process).await?;
        let signalled = match guest.ask("stop the command", STOP_LIMIT, |agent| agent.stop(process)).await {
            Err(Error::Agent(client::Error::Failed(_))) if logged.is_some() => return Ok((false, logged)),
            outcome => outcome?,
        };
        let unfinished = logged.clone().filter(|command| command.exit.is_none());
        let noted = unfinished.map(|command| self.follow_command(command));
        let ended = noted.clone();
        let wait = |agent: client::Agent| async move {
            let (_, mut output) =
                agent.attach(process, Offsets { stdout: u64::MAX, stderr: u64::MAX }, true).await?;
            while output.next().await?.is_some() {}
            if let Some(ended) = ended {
                ended.cancelled().await;
            }
            Ok(())
        };
        guest.ask("end the command", STOP_LIMIT, wait).await?;
        let mut logged = self.logged_process(&sandbox.id, process).await?;
        // It may have caught the signal, and exited.
        if let Some(command) = logged.as_mut().filter(|_| signalled && noted.is_some()) {
            command.state = CommandState::Killed;
            self.commands.unwritten.note(command, None);
        }
        Ok((signalled, logged))
    }
}
