//! Who may do what, and who pays: accounts, keys, organizations, metering, wallets, webhooks and the audit log.
//!
//! An *owner* is an account or an organization. It has sandboxes, disks and images, a wallet and a storage
//! domain. Whatever follows from a sandbox's change of state is written in that change's own transaction.

mod accounts;
mod audit;
mod authenticate;
mod billing;
mod caller;
mod changes;
mod data_policy;
mod delivery;
mod keys;
mod metering;
mod orgs;
mod sign_in;
#[cfg(test)]
mod tests;
mod wallets;
mod webhooks;

use std::sync::Arc;

pub use accounts::{Account, OwnerKind};
pub use audit::AuditEntry;
pub use authenticate::ApiSettings;
pub use billing::{Billing, Plan};
pub use caller::{Access, Caller, Need, Seen, Sharing, Target};
pub use data_policy::{DataPolicy, DataPolicyChange};
pub use keys::{ACTIONS, DEFAULT_KEY_DAYS, EVERYTHING, Key, Lifetime, MAX_KEY_DAYS, PRESETS, Scope};
pub use metering::{UsageRow, multiplier};
pub use orgs::{Member, Membership, Role};
pub use sign_in::Secret;
pub use wallets::{Standing, Terms};
pub use webhooks::{Webhook, WebhookChange, WebhookEvent};

use crate::database::Transaction;
use crate::{Control, Error, Refusal, Result, Sandbox, State};

#[derive(Default)]
pub(crate) struct Teams {
    known: authenticate::Known,
    changes: changes::Changes,
    journal: audit::Journal,
    meter: metering::Meter,
    deliveries: tokio::sync::Notify,
}

/// What a record was before its change.
#[derive(Clone, Copy)]
pub(crate) struct Before {
    state: State,
    degraded: bool,
    has_memory: bool,
    /// When its lost host was last seen.
    stranded_since: Option<jiff::Timestamp>,
    /// It was interrupted by its host, so going on is no start.
    returning: bool,
}

impl Before {
    /// A new sandbox is started as a stopped one is.
    pub(crate) const NOTHING: Self = Self {
        state: State::Archived,
        degraded: false,
        has_memory: false,
        stranded_since: None,
        returning: false,
    };

    pub(crate) fn of(sandbox: &Sandbox) -> Self {
        Self {
            state: sandbox.state,
            degraded: sandbox.save_error.is_some(),
            has_memory: sandbox.memory.is_some(),
            stranded_since: sandbox.stranded.as_ref().map(|lost| lost.since),
            returning: false,
        }
    }

    pub(crate) fn returning(self) -> Self {
        Self { returning: true, ..self }
    }
}

impl Sandbox {
    pub(crate) fn was_stopped_by_its_wallet(&self) -> bool {
        self.stops.last().is_some_and(|stop| stop.reason == wallets::EMPTY)
    }
}

/// Who has to be told once a change is committed.
pub(crate) struct Aftermath {
    metered: bool,
    queued: webhooks::Queued,
}

fn forbidden(message: impl Into<String>) -> Error {
    Error::refused(Refusal::Forbidden, "forbidden", message)
}

impl Control {
    /// Refuses a start that the owner's wallet does not allow, runs the meter, and queues webhook events.
    pub(crate) async fn account_for(
        &self,
        transaction: &mut Transaction,
        before: Before,
        sandbox: &Sandbox,
    ) -> Result<Aftermath> {
        if sandbox.state.is_active() && !before.state.is_active() && !before.returning {
            self.check_start(transaction, sandbox).await?;
        }
        Ok(Aftermath {
            metered: self.meter(transaction, before, sandbox).await?,
            queued: webhooks::queue_events(transaction, before, sandbox).await?,
        })
    }

    pub(crate) fn follow_up(self: &Arc<Self>, aftermath: Aftermath, sandbox: &Sandbox) {
        self.announce_change(&sandbox.owner);
        self.tell_watchers(&sandbox.owner);
        if aftermath.metered {
            self.teams.meter.changed.notify_one();
        }
        if aftermath.queued.any {
            self.teams.deliveries.notify_one();
        }
        if aftermath.queued.wants_hydrated {
            tokio::spawn(self.clone().announce_hydrated(sandbox.id.clone()));
        }
    }

    pub(crate) fn wake_meter(&self) {
        self.teams.meter.changed.notify_one();
    }

    pub(crate) fn wake_deliveries(&self) {
        self.teams.deliveries.notify_one();
    }

    /// Call it once the sandboxes that an earlier daemon left are in their true state.
    pub(crate) fn begin_teams(self: &Arc<Self>) {
        tokio::spawn(self.clone().keep_metering());
        tokio::spawn(self.clone().keep_journal());
        tokio::spawn(self.clone().keep_delivering());
    }
}
