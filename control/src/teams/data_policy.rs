//! What an account has asked not to be kept of its own sandboxes. An organization's are not touched by it.

use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sqlx::AnyConnection;

use super::{Before, Caller, forbidden};
use crate::database::now;
use crate::{Control, Error, Result, Sandbox, State};

const CONFIRMATION: &str = "delete archived sandbox data";
/// The stops that its owner brought about. One that the host or the wallet did, or a pause, erases nothing.
const OWN_STOPS: [&str; 3] = ["requested", "auto-stop", "powered off"];

/// Since when each has been on.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct DataPolicy {
    /// A stop erases the disk and its snapshots.
    pub erases_stopped: Option<Timestamp>,
    pub snapshots_off: Option<Timestamp>,
    pub monitoring_off: Option<Timestamp>,
}

/// What is left out stays as it is.
pub struct DataPolicyChange {
    pub erases_stopped: Option<bool>,
    pub snapshots_off: Option<bool>,
    pub monitoring_off: Option<bool>,
    pub confirmation: Option<String>,
}

impl DataPolicy {
    async fn of(database: &mut AnyConnection, statement: &'static str, owner: &str) -> Result<Self> {
        let text: Option<String> = sqlx::query_scalar(statement).bind(owner).fetch_optional(database).await?;
        Ok(text.map(|text| serde_json::from_str(&text)).transpose()?.unwrap_or_default())
    }
}

impl Caller {
    /// Whether a new sandbox has snapshots and monitoring, given what its request says of each.
    pub fn keeps(&self, snapshots: Option<bool>, monitoring: Option<bool>) -> Result<[Option<bool>; 2]> {
        let policy = if self.org().is_none() { self.person().data_policy } else { DataPolicy::default() };
        let settle = |asked: Option<bool>, off: Option<Timestamp>, code, what| match (asked, off) {
            (Some(true), Some(_)) => {
                Err(Error::conflict(code, format!("this account has {what} off: send false")))
            }
            (_, Some(_)) => Ok(Some(false)),
            (asked, None) => Ok(asked),
        };
        Ok([
            settle(snapshots, policy.snapshots_off, "snapshots_off_for_account", "snapshots")?,
            settle(monitoring, policy.monitoring_off, "monitoring_off_for_account", "monitoring")?,
        ])
    }
}

impl Sandbox {
    /// Part of each commit: settles, as a stop ends, whether its disk is kept.
    pub(crate) async fn follow_data_policy(
        &mut self,
        database: &mut AnyConnection,
        before: Before,
    ) -> Result<()> {
        if self.state != State::Archived {
            self.erase_now = false;
        } else if (before.state != State::Archived || before.has_memory && self.memory.is_none())
            && self.stops.last().is_some_and(|stop| OWN_STOPS.contains(&stop.reason.as_str()))
        {
            let policy =
                DataPolicy::of(database, "SELECT data_policy FROM accounts WHERE id = $1", &self.owner);
            self.erase_now = policy.await?.erases_stopped.is_some();
        }
        Ok(())
    }
}

impl Control {
    /// Also gives how many stopped sandboxes are now to lose their disks, which cannot be called off.
    pub async fn set_data_policy(
        self: &Arc<Self>,
        caller: &Caller,
        change: DataPolicyChange,
    ) -> Result<(DataPolicy, u64)> {
        if !caller.scope().is_everything() {
            return Err(forbidden("only a key that may do everything can change what is kept"));
        }
        let erases = change.erases_stopped == Some(true);
        if erases && change.confirmation.as_deref() != Some(CONFIRMATION) {
            let message = format!(
                "this erases the disk of each stopped sandbox: send {CONFIRMATION:?} as confirmation"
            );
            return Err(Error::invalid("confirmation_required", message));
        }
        let account = &caller.person().id;
        let mut transaction = self.database.begin().await?;
        let hold = "UPDATE accounts SET data_policy = data_policy WHERE id = $1 RETURNING data_policy";
        let mut policy = DataPolicy::of(&mut transaction, hold, account).await?;
        for (since, wanted) in [
            (&mut policy.erases_stopped, change.erases_stopped),
            (&mut policy.snapshots_off, change.snapshots_off),
            (&mut policy.monitoring_off, change.monitoring_off),
        ] {
            *since = wanted.map_or(*since, |on| on.then(|| since.unwrap_or_else(now)));
        }
        let text = serde_json::to_string(&policy)?;
        let update = sqlx::query("UPDATE accounts SET data_policy = $2 WHERE id = $1");
        update.bind(account).bind(&text).execute(&mut *transaction).await?;
        transaction.commit().await?;
        self.rights_changed();
        caller.note(account, text);
        let queued = if erases { self.erase_stopped(account).await? } else { 0 };
        self.acknowledge("what the account keeps was changed").await?;
        Ok((policy, queued))
    }

    async fn erase_stopped(self: &Arc<Self>, account: &str) -> Result<u64> {
        let stopped =
            "SELECT id FROM sandboxes WHERE owner = $1 AND state = 'archived' AND expired_at IS NULL";
        let stopped: Vec<String> =
            sqlx::query_scalar(stopped).bind(account).fetch_all(&self.database).await?;
        let mut queued = 0;
        for id in stopped {
            match self.apply(&id, |sandbox| sandbox.erase_now = true).await {
                Ok(sandbox) => queued += u64::from(sandbox.erase_now),
                Err(Error::Refused { code: "not_found", .. }) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(queued)
    }
}
