//! Accounts, which the operator makes and removes. The operator's own token is in the home, for the local CLI.

use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::authenticate::hash;
use super::{Caller, DataPolicy, Scope};
use crate::database::{now, timestamp};
use crate::request::is_word;
use crate::{Control, Error, Result, home, ids};

const OPERATOR: &str = "operator";
const MAX_LOGIN: usize = 64;
const MAX_EMAIL: usize = 254;

#[derive(Debug, Clone, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Account {
    pub id: String,
    pub login: String,
    pub email: Option<String>,
    pub operator: bool,
    pub suspended: bool,
    /// The wallet that was chosen to pay when a request names none.
    pub active_owner: Option<String>,
    pub created_at: Timestamp,
    #[serde(skip)]
    pub data_policy: DataPolicy,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum OwnerKind {
    Personal,
    Org,
}

impl Control {
    /// By its id or login.
    pub(super) async fn account(&self, name: &str) -> Result<Account> {
        type Row = (String, String, Option<String>, i64, Option<i64>, Option<String>, i64, String);
        let find = "SELECT id, login, email, operator, suspended_at, active_owner, created_at, data_policy \
                    FROM accounts WHERE id = $1 OR login = $1";
        let found: Option<Row> = sqlx::query_as(find).bind(name).fetch_optional(&self.database).await?;
        let (id, login, email, operator, suspended_at, active_owner, created_at, policy) =
            found.ok_or_else(|| Error::not_found("account", name))?;
        let (operator, suspended) = (operator != 0, suspended_at.is_some());
        let (created_at, data_policy) = (timestamp(created_at), serde_json::from_str(&policy)?);
        Ok(Account { id, login, email, operator, suspended, active_owner, created_at, data_policy })
    }

    pub async fn create_account(&self, caller: &Caller, login: &str, email: Option<&str>) -> Result<Account> {
        caller.require_operator()?;
        if !is_word(login, MAX_LOGIN, |first| first.is_ascii_alphanumeric(), "._-@+")
            || login.starts_with("acc_")
        {
            let message =
                format!("a login is 1 to {MAX_LOGIN} letters, digits and ._-@+, and not like an id");
            return Err(Error::invalid("invalid_name", message));
        }
        let is_address = |email: &str| {
            email.len() <= MAX_EMAIL && email.contains('@') && !email.contains(char::is_control)
        };
        if !email.is_none_or(is_address) {
            return Err(Error::invalid("invalid_email", "an email address is like name@example.com"));
        }
        if !self.add_account(login, email, false).await? {
            return Err(Error::conflict("name_taken", format!("there is an account {login:?} already")));
        }
        caller.note(&caller.person().id, login.into());
        self.acknowledge(&format!("{login} was created")).await?;
        self.account(login).await
    }

    /// Says whether the login was free.
    async fn add_account(&self, login: &str, email: Option<&str>, operator: bool) -> Result<bool> {
        let add = "INSERT INTO accounts (id, login, email, operator, created_at) VALUES ($1, $2, $3, $4, $5) \
                   ON CONFLICT DO NOTHING";
        let add = sqlx::query(add).bind(ids::hex::<12>("acc_")).bind(login).bind(email);
        let added =
            add.bind(i64::from(operator)).bind(now().as_millisecond()).execute(&self.database).await?;
        Ok(added.rows_affected() == 1)
    }

    /// None of a suspended account's keys work. What it has stays as it is.
    pub async fn suspend_account(&self, caller: &Caller, name: &str, suspended: bool) -> Result<Account> {
        caller.require_operator()?;
        let account = self.account(name).await?;
        if account.operator {
            return Err(Error::conflict("is_operator", "the operator cannot be suspended or removed"));
        }
        let update = sqlx::query("UPDATE accounts SET suspended_at = $2 WHERE id = $1").bind(&account.id);
        update.bind(suspended.then(|| now().as_millisecond())).execute(&self.database).await?;
        self.rights_changed();
        caller.note(&account.id, format!("suspended: {suspended}"));
        self.acknowledge(&format!("{name} was changed")).await?;
        Ok(Account { suspended, ..account })
    }

    /// Erases an account with all that it owns. What it made for an organization stays with that.
    pub async fn remove_account(self: &Arc<Self>, caller: &Caller, name: &str) -> Result<Account> {
        let account = self.suspend_account(caller, name, true).await?;
        for org in self.memberships(&account.id).await? {
            self.set_member(caller, &org.id, &account.id, None).await?;
        }
        let rest = [
            "DELETE FROM deliveries WHERE webhook IN (SELECT id FROM webhooks WHERE account = $1)",
            "DELETE FROM webhooks WHERE account = $1",
            "DELETE FROM token_days WHERE token IN (SELECT id FROM tokens WHERE account = $1)",
            "DELETE FROM tokens WHERE account = $1",
            "DELETE FROM accounts WHERE id = $1",
        ];
        self.erase_owner(caller, &account.id, &rest).await?;
        Ok(account)
    }

    /// Erases what an owner has, and last runs `rest` on its id, so that after a failure it can be done again.
    pub(super) async fn erase_owner(
        self: &Arc<Self>,
        operator: &Caller,
        owner: &str,
        rest: &[&'static str],
    ) -> Result<()> {
        let caller = operator.standing_in_for(owner);
        let owned =
            |find: &'static str| sqlx::query_scalar::<_, String>(find).bind(owner).fetch_all(&self.database);
        for id in owned("SELECT id FROM sandboxes WHERE owner = $1 AND state <> 'deleted'").await? {
            self.delete(&caller, &id).await?;
        }
        for name in owned("SELECT name FROM disks WHERE owner = $1").await? {
            self.stop_disk(&caller, &name).await?;
            self.delete_disk(&caller, &name).await?;
        }
        for name in owned("SELECT name FROM named_snapshots WHERE owner = $1").await? {
            self.remove_named(&caller, &name).await?;
        }
        for name in owned("SELECT name FROM images WHERE owner = $1").await? {
            self.remove_image(&caller, &name).await?;
        }
        let mut transaction = self.database.begin().await?;
        let last = [
            "DELETE FROM environment_versions WHERE environment IN (SELECT id FROM environments WHERE owner = $1)",
            "DELETE FROM environments WHERE owner = $1",
            "DELETE FROM wallets WHERE id = $1",
        ];
        for &statement in last.iter().chain(rest) {
            sqlx::query(statement).bind(owner).execute(&mut *transaction).await?;
        }
        transaction.commit().await?;
        self.rights_changed();
        operator.note(owner, "removed".into());
        self.acknowledge(&format!("{owner} was removed")).await
    }

    /// The hash of the token in the home.
    pub(super) fn local_key(&self) -> Result<Option<String>> {
        Ok(home::read_if_present(&self.config.home.token())?.map(|secret| hash(secret.trim())))
    }

    /// Makes the first account, and sees that the home holds a working token for it.
    pub(crate) async fn admit_operator(&self) -> Result<()> {
        if let Some(hash) = self.local_key()? {
            match self.identify(&hash).await {
                Err(Error::Refused { .. }) => {}
                outcome => return outcome.map(drop),
            }
        }
        self.add_account(OPERATOR, None, true).await?;
        let account = self.account(OPERATOR).await?;
        let (_, secret) =
            Self::add_key(self.database.begin().await?, &account.id, "local", &Scope::everything(), None)
                .await?;
        home::write_private(&self.config.home.token(), format!("{secret}\n").as_bytes())
    }
}
