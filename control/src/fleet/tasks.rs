//! What one host asks another to do to a sandbox, in the middle of a request of its own. A link carries one line of
//! JSON each way.

use std::io;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use super::link::{Link, Purpose};
use crate::save::Reason;
use crate::{Control, Error, Refusal, Result, Sandbox, describe};

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Task {
    /// Save its disk, for a fork.
    Save,
    /// Give its guest the environment that its record now has.
    Resupply,
    /// Start it, since it was stopped only to be moved. The answer comes once it is ready.
    BringBack,
}

#[derive(Serialize, Deserialize)]
enum Answer {
    Done,
    NoRoom(String),
    Failed(String),
}

async fn send(link: &mut Link, message: &impl Serialize) -> io::Result<()> {
    link.write_all(format!("{}\n", serde_json::to_string(message)?).as_bytes()).await?;
    link.flush().await
}

async fn receive<T: DeserializeOwned>(link: &mut Link) -> io::Result<T> {
    let mut line = String::new();
    BufReader::new(link).read_line(&mut line).await?;
    Ok(serde_json::from_str(&line)?)
}

impl Control {
    /// Has the other host that holds a sandbox do something to it. False if no other does.
    pub(crate) async fn ask_holder(&self, sandbox: &Sandbox, task: Task) -> Result<bool> {
        let is_other =
            |host: &&String| self.fleet.is_some() && **host != self.host && sandbox.stranded.is_none();
        match sandbox.host.as_ref().filter(is_other).filter(|_| sandbox.is_held()) {
            Some(host) => self.ask_host(host, task, &sandbox.id).await.map(|()| true),
            None => Ok(false),
        }
    }

    pub(super) async fn ask_host(&self, host: &str, task: Task, id: &str) -> Result<()> {
        let mut link = self.dial(host, Purpose::Task).await?;
        let answer = tokio::select! {
            answer = async { send(&mut link, &(task, id)).await?; receive(&mut link).await } => answer,
            () = self.host_lost(host) => Err(io::Error::other("it has lost its lease")),
        };
        match answer.map_err(|error| Error::host_unreachable(host, &error))? {
            Answer::Done => Ok(()),
            Answer::NoRoom(why) => Err(Error::refused(Refusal::Unavailable, "out_of_capacity", why)),
            Answer::Failed(why) => Err(Error::conflict("host_failed", format!("on {host}: {why}"))),
        }
    }

    pub(super) async fn answer_task(self: Arc<Self>, mut link: Link) {
        let Ok((task, id)) = receive::<(Task, String)>(&mut link).await else { return };
        let answer = match self.carry_out(task, &id).await {
            Ok(()) => Answer::Done,
            Err(Error::Refused { code: "out_of_capacity", message, .. }) => Answer::NoRoom(message),
            Err(error) => Answer::Failed(describe(&error)),
        };
        let _unless_it_has_gone = send(&mut link, &answer).await;
    }

    async fn carry_out(self: &Arc<Self>, task: Task, id: &str) -> Result<()> {
        self.read_again(id).await?;
        // One that has stopped meanwhile has been saved, and gets its environment when it next starts.
        match (task, self.slot(id)) {
            (Task::BringBack, _) => self.start_again(id, self.admit()?).await,
            (Task::Save, Some(slot)) => self.save(&slot, Reason::Fork).await,
            (Task::Resupply, Some(slot)) => self.resupply(&slot.record()).await,
            (_, None) => Ok(()),
        }
    }
}
