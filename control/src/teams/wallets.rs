//! What an owner may start and store. An owner without a wallet has no limits, and an empty wallet only ever
//! refuses starts and stops sandboxes: it erases nothing and never holds up a save.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use slipway_blockstore::Domain;
use sqlx::AnyConnection;

use super::billing::{DOLLAR, HOUR, Stretch, Wallet, month_end};
use super::metering::{OPEN, UNIT_WEIGHT, size_named, weight};
use super::{Caller, OwnerKind, Role};
use crate::database::{lock, now, timestamp};
use crate::units::format_size;
use crate::{Control, Error, Refusal, Result, Sandbox, State, StopRequest};

const MAX_DOLLARS: f64 = 1e9;
/// While an owner's sandboxes run, its balance is written down this often, in milliseconds.
const SETTLE_EVERY: i64 = 60_000;
pub(super) const EMPTY: &str = "its wallet was empty";

/// The operator's change to a wallet. What is left out stays.
pub struct Terms {
    pub plan: Option<Option<String>>,
    /// In dollars. With none it never runs out.
    pub balance: Option<Option<f64>>,
    /// Dollars to add.
    pub credit: Option<f64>,
}

/// Where an account or an organization stands now. A limit or a balance that is null is unlimited.
#[derive(Debug, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Standing {
    pub plan: Option<String>,
    pub seats: u32,
    pub dollars_per_month: f64,
    pub balance_dollars: Option<f64>,
    pub included_hours: f64,
    pub included_hours_left: f64,
    pub period_end: Timestamp,
    /// It can pay for no more time.
    pub empty: bool,
    pub running: u64,
    pub max_running: Option<u64>,
    pub starts_last_hour: u64,
    pub max_starts_per_hour: Option<u64>,
    /// In the bucket, compressed, with snapshots and with what has yet to be collected.
    pub stored_bytes: u64,
    pub max_stored_bytes: Option<u64>,
}

impl Standing {
    pub fn check_start(&self) -> Result<()> {
        let reached = |limit: Option<u64>, count: u64| limit.filter(|&limit| count >= limit);
        if self.empty {
            let message =
                "the wallet is empty: ask the operator to add to it. Stopped sandboxes keep their disks";
            return Err(Error::refused(Refusal::Unpaid, "wallet_empty", message));
        }
        if let Some(limit) = reached(self.max_running, self.running) {
            let message = format!("the plan lets {limit} sandboxes run at once: stop one first");
            return Err(Error::refused(Refusal::TooMany, "limit_reached", message));
        }
        if let Some(limit) = reached(self.max_starts_per_hour, self.starts_last_hour) {
            let message = format!("the plan allows {limit} starts in an hour");
            return Err(Error::refused(Refusal::TooMany, "rate_limited", message));
        }
        self.check_storage()
    }

    fn check_storage(&self) -> Result<()> {
        let Some(limit) = self.max_stored_bytes.filter(|&limit| self.stored_bytes >= limit) else {
            return Ok(());
        };
        let [stored, limit] = [self.stored_bytes, limit].map(format_size);
        let message =
            format!("{stored} is stored, and the plan allows {limit}: delete sandboxes, snapshots or disks");
        Err(Error::refused(Refusal::Unpaid, "storage_limit_reached", message))
    }
}

/// Holds the row, so that two starts cannot both take the last place.
async fn hold(database: &mut AnyConnection, owner: &str) -> Result<Option<Wallet>> {
    let hold =
        sqlx::query_scalar("UPDATE wallets SET settled_at = settled_at WHERE id = $1 RETURNING record");
    let record: Option<String> = hold.bind(owner).fetch_optional(database).await?;
    Ok(record.map(|record| serde_json::from_str(&record)).transpose()?)
}

async fn store(database: &mut AnyConnection, owner: &str, wallet: &Wallet) -> Result<()> {
    let put = "INSERT INTO wallets (id, settled_at, record) VALUES ($1, $2, $3) \
               ON CONFLICT (id) DO UPDATE SET settled_at = $2, record = $3";
    let put = sqlx::query(put).bind(owner).bind(wallet.settled_at).bind(serde_json::to_string(wallet)?);
    Ok(put.execute(database).await.map(drop)?)
}

fn no_terms() -> Wallet {
    Wallet { settled_at: now().as_millisecond(), ..Wallet::default() }
}

impl Control {
    /// Brings a wallet up to the present. Gives its seats, and the weight of what it has running.
    async fn bring_up_to_date(
        &self,
        database: &mut AnyConnection,
        owner: &str,
        wallet: &mut Wallet,
    ) -> Result<(u32, i64)> {
        let members = sqlx::query_scalar::<_, i64>("SELECT COUNT(*) FROM members WHERE org = $1").bind(owner);
        let seats = members.fetch_one(&mut *database).await?.max(1) as u32;
        let unpaid = sqlx::query_as(
            "SELECT began_at, ended_at, size FROM stretches WHERE owner = $1 AND ended_at > $2",
        );
        let rows: Vec<(i64, i64, String)> =
            unpaid.bind(owner).bind(wallet.settled_at).fetch_all(database).await?;
        let read = |(began_at, ended_at, size): (i64, i64, String)| Stretch {
            began_at,
            ended_at,
            weight: weight(size_named(&size)),
        };
        let stretches: Vec<Stretch> = rows.into_iter().map(read).collect();
        self.config.settings.billing.settle(wallet, seats, &stretches, now().as_millisecond());
        Ok((seats, stretches.iter().filter(|run| run.ended_at == OPEN).map(|run| run.weight).sum()))
    }

    /// As [`bring_up_to_date`](Self::bring_up_to_date), and writes it down.
    pub(super) async fn settle(
        &self,
        database: &mut AnyConnection,
        owner: &str,
    ) -> Result<Option<(Wallet, i64)>> {
        // An owner with no wallet has no row to hold, and the caller may be about to make one or to add a seat.
        lock(database, &format!("wallet {owner}")).await?;
        let Some(mut wallet) = hold(database, owner).await? else { return Ok(None) };
        let (_, running) = self.bring_up_to_date(database, owner, &mut wallet).await?;
        store(database, owner, &wallet).await?;
        Ok(Some((wallet, running)))
    }

    async fn stand(&self, database: &mut AnyConnection, owner: &str, mut wallet: Wallet) -> Result<Standing> {
        let (seats, _) = self.bring_up_to_date(database, owner, &mut wallet).await?;
        let count = "SELECT \
            (SELECT COUNT(*) FROM sandboxes WHERE owner = $1 AND state IN ('provisioning', 'cloning')), \
            (SELECT COUNT(*) FROM sandboxes WHERE owner = $1 AND state = 'ready'), \
            (SELECT COUNT(*) FROM stretches WHERE owner = $1 AND ended_at > $2 AND began_at > $2), \
            (SELECT CAST(COALESCE(SUM(bytes), 0) AS BIGINT) FROM packs WHERE domain IN ($3, $4))";
        let domain = Domain::named(owner);
        let count = sqlx::query_as(count).bind(owner).bind(now().as_millisecond() - HOUR as i64);
        let (starting, ready, started, stored): (i64, i64, i64, i64) =
            count.bind(domain.to_string()).bind(domain.secret().to_string()).fetch_one(database).await?;
        let billing = &self.config.settings.billing;
        let (plan, for_seats) = (billing.plan_of(&wallet), |each: u64| each.saturating_mul(seats.into()));
        Ok(Standing {
            seats,
            dollars_per_month: plan.dollars_per_month * f64::from(seats),
            balance_dollars: wallet.balance.map(|balance| balance as f64 / DOLLAR),
            included_hours: billing.included(&wallet) as f64 / HOUR,
            included_hours_left: billing.included_left(&wallet) as f64 / HOUR,
            period_end: timestamp(month_end(wallet.settled_at)),
            empty: billing.time_left(&wallet) == Some(0),
            running: (starting + ready) as u64,
            max_running: plan.running.map(u64::from).map(for_seats),
            starts_last_hour: (starting + started) as u64,
            max_starts_per_hour: plan.starts_per_hour.map(u64::from).map(for_seats),
            stored_bytes: stored as u64,
            max_stored_bytes: plan.storage.map(for_seats),
            plan: wallet.plan,
        })
    }

    /// Before the row of the sandbox is written, so that it does not count against itself.
    pub(super) async fn check_start(&self, database: &mut AnyConnection, sandbox: &Sandbox) -> Result<()> {
        match hold(database, &sandbox.owner).await? {
            Some(wallet) => self.stand(database, &sandbox.owner, wallet).await?.check_start(),
            None => Ok(()),
        }
    }

    /// For a request that would store more.
    pub async fn check_storage(&self, caller: &Caller) -> Result<()> {
        let mut transaction = self.database.begin().await?;
        match hold(&mut transaction, &caller.account).await? {
            Some(wallet) => self.stand(&mut transaction, &caller.account, wallet).await?.check_storage(),
            None => Ok(()),
        }
    }

    pub async fn standing(&self, caller: &Caller) -> Result<Standing> {
        self.standing_of(&caller.account).await
    }

    async fn standing_of(&self, owner: &str) -> Result<Standing> {
        let mut transaction = self.database.begin().await?;
        let wallet = hold(&mut transaction, owner).await?.unwrap_or_else(no_terms);
        self.stand(&mut transaction, owner, wallet).await
    }

    /// The id, the name and the standing of every account or every organization, and whether it is suspended.
    pub async fn standings(
        &self,
        caller: &Caller,
        kind: OwnerKind,
    ) -> Result<Vec<(String, String, bool, Standing)>> {
        caller.require_operator()?;
        let find = match kind {
            OwnerKind::Personal => "SELECT id, login, COALESCE(suspended_at, 0) FROM accounts ORDER BY login",
            OwnerKind::Org => "SELECT id, name, CAST(0 AS BIGINT) FROM orgs ORDER BY name",
        };
        let owners: Vec<(String, String, i64)> = sqlx::query_as(find).fetch_all(&self.database).await?;
        let mut all = Vec::new();
        for (id, name, suspended_at) in owners {
            let standing = self.standing_of(&id).await?;
            all.push((id, name, suspended_at != 0, standing));
        }
        Ok(all)
    }

    pub async fn set_terms(
        &self,
        caller: &Caller,
        kind: OwnerKind,
        name: &str,
        terms: Terms,
    ) -> Result<Standing> {
        caller.require_operator()?;
        let owner = match kind {
            OwnerKind::Personal => self.account(name).await?.id,
            OwnerKind::Org => self.org_for(caller, name, Role::Owner).await?,
        };
        let plans = &self.config.settings.billing.plans;
        if let Some(Some(plan)) = &terms.plan
            && !plans.contains_key(plan)
        {
            let message =
                format!("config.toml has no [billing.plans.{plan}], or the daemon has not read it yet");
            return Err(Error::invalid("unknown_plan", message));
        }
        let money = |dollars: f64| match dollars.abs() <= MAX_DOLLARS {
            true => Ok((dollars * DOLLAR).round() as i64),
            false => {
                Err(Error::invalid("invalid_amount", format!("an amount is at most {MAX_DOLLARS} dollars")))
            }
        };
        let mut transaction = self.database.begin().await?;
        let mut wallet =
            self.settle(&mut transaction, &owner).await?.map_or_else(no_terms, |(wallet, _)| wallet);
        if let Some(plan) = terms.plan.filter(|plan| *plan != wallet.plan) {
            wallet = Wallet { plan, seats_paid: 0, included_used: 0, ..wallet };
        }
        if let Some(balance) = terms.balance {
            wallet.balance = balance.map(money).transpose()?;
        }
        if let Some(credit) = terms.credit {
            let balance = wallet.balance.ok_or_else(|| {
                Error::conflict(
                    "wallet_unlimited",
                    format!("{name} has no balance to add to: set one instead"),
                )
            })?;
            wallet.balance = Some(balance.saturating_add(money(credit)?));
        }
        self.bring_up_to_date(&mut transaction, &owner, &mut wallet).await?;
        store(&mut transaction, &owner, &wallet).await?;
        transaction.commit().await?;
        self.teams.meter.changed.notify_one();
        let balance =
            wallet.balance.map_or("unlimited".into(), |balance| format!("${}", balance as f64 / DOLLAR));
        caller
            .note(&owner, format!("plan: {}, balance: {balance}", wallet.plan.as_deref().unwrap_or("none")));
        self.acknowledge(&format!("the wallet of {name} was changed")).await?;
        self.standing_of(&owner).await
    }

    /// Settles the wallets that have something to pay for, and stops what an empty one has running. Says how
    /// soon that is due again.
    pub(super) async fn enforce_wallets(self: &Arc<Self>) -> Result<Option<Duration>> {
        let owing = "SELECT id FROM wallets WHERE EXISTS \
                     (SELECT 1 FROM stretches WHERE owner = wallets.id AND ended_at > settled_at)";
        let owners: Vec<String> = sqlx::query_scalar(owing).fetch_all(&self.database).await?;
        let mut waits = Vec::new();
        for owner in owners {
            self.headroom.make_room();
            let mut transaction = self.database.begin().await?;
            let settled = self.settle(&mut transaction, &owner).await?;
            transaction.commit().await?;
            self.record_soon();
            let Some((wallet, running @ 1..)) = settled else { continue };
            match self.config.settings.billing.time_left(&wallet) {
                Some(0) => self.stop_unpaid(&owner).await?,
                Some(left) => {
                    waits.push((left.saturating_mul(UNIT_WEIGHT) / running).clamp(100, SETTLE_EVERY))
                }
                None => waits.push(SETTLE_EVERY),
            }
        }
        Ok(waits.into_iter().min().map(|wait| Duration::from_millis(wait as u64)))
    }

    async fn stop_unpaid(self: &Arc<Self>, owner: &str) -> Result<()> {
        let running = sqlx::query_scalar("SELECT id FROM sandboxes WHERE owner = $1 AND state = 'ready'");
        let running: Vec<String> = running.bind(owner).fetch_all(&self.database).await?;
        for id in running {
            tracing::info!(sandbox = id, "stopping it: {EMPTY}");
            let stop = |sandbox: &mut Sandbox| {
                if sandbox.state == State::Ready {
                    sandbox.request_stop(StopRequest::default(), EMPTY);
                }
            };
            self.apply(&id, stop).await?;
        }
        Ok(())
    }
}
