//! Organizations: their members, which are also their seats, the active wallet, and sharing a sandbox.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::caller::{PERSONAL, not_org_sandbox};
use super::{Caller, forbidden};
use crate::database::now;
use crate::{Control, Error, Result, Sandbox, ids};

const MAX_NAME: usize = 80;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Owner,
    Member,
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::Owner => "owner",
            Self::Member => "member",
        }
    }

    fn named(name: &str) -> Self {
        if name == Self::Owner.name() { Self::Owner } else { Self::Member }
    }
}

/// An organization, as one of its members has it.
#[derive(Debug, Clone)]
pub struct Membership {
    pub id: String,
    pub name: String,
    pub role: Role,
    pub members: u32,
    pub new_sandboxes_private: bool,
}

#[derive(Debug, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Member {
    pub id: String,
    pub login: String,
    pub role: Role,
}

fn checked_name(name: &str) -> Result<&str> {
    let name = name.trim();
    let reserved = [PERSONAL, "active", ".", ".."].contains(&name)
        || name.starts_with("team_")
        || name.starts_with("acc_");
    if reserved || !(1..=MAX_NAME).contains(&name.chars().count()) || name.contains(char::is_control) {
        let message = format!(
            "an organization's name has 1 to {MAX_NAME} characters, and is not \"personal\", \"active\" or like an id"
        );
        return Err(Error::invalid("invalid_name", message));
    }
    Ok(name)
}

fn name_taken(error: sqlx::Error) -> Error {
    match error.as_database_error().is_some_and(|error| error.is_unique_violation()) {
        true => Error::conflict("name_taken", "another organization has that name"),
        false => error.into(),
    }
}

impl Control {
    pub(super) async fn memberships(&self, account: &str) -> Result<Vec<Membership>> {
        let find = "SELECT id, name, role, new_private, (SELECT COUNT(*) FROM members AS others WHERE others.org = id) \
                    FROM members JOIN orgs ON orgs.id = org WHERE account = $1 ORDER BY name";
        let rows: Vec<(String, String, String, i64, i64)> =
            sqlx::query_as(find).bind(account).fetch_all(&self.database).await?;
        let read = |(id, name, role, private, members): (_, _, String, i64, i64)| Membership {
            id,
            name,
            role: Role::named(&role),
            members: members as u32,
            new_sandboxes_private: private != 0,
        };
        Ok(rows.into_iter().map(read).collect())
    }

    /// The id of an organization in which the caller has at least `role`. The operator has it in all.
    pub(super) async fn org_for(&self, caller: &Caller, org: &str, role: Role) -> Result<String> {
        if caller.operator {
            let find = sqlx::query_scalar("SELECT id FROM orgs WHERE id = $1 OR name = $1").bind(org);
            return find
                .fetch_optional(&self.database)
                .await?
                .ok_or_else(|| Error::not_found("organization", org));
        }
        match caller.within(org)?.org() {
            Some(own) if own.role == Role::Owner || role == Role::Member => Ok(own.id.clone()),
            Some(own) => Err(forbidden(format!("only an owner of {} may do this", own.name))),
            None => Err(Error::not_found("organization", org)),
        }
    }

    /// Gives its id.
    pub async fn create_org(&self, caller: &Caller, name: &str, owner: Option<&str>) -> Result<String> {
        caller.require_operator()?;
        let (id, name) = (ids::hex::<12>("team_"), checked_name(name)?);
        let owner = self.account(owner.unwrap_or(&caller.person().id)).await?;
        let add = sqlx::query("INSERT INTO orgs (id, name, new_private, created_at) VALUES ($1, $2, 0, $3)");
        add.bind(&id)
            .bind(name)
            .bind(now().as_millisecond())
            .execute(&self.database)
            .await
            .map_err(name_taken)?;
        self.set_member(caller, &id, &owner.id, Some(Role::Owner)).await?;
        caller.note(&id, format!("{name}, owned by {}", owner.login));
        Ok(id)
    }

    /// Gives its name and whether its new sandboxes are private, as they now are.
    pub async fn update_org(
        &self,
        caller: &Caller,
        org: &str,
        name: Option<&str>,
        new_private: Option<bool>,
    ) -> Result<(String, bool)> {
        let id = self.org_for(caller, org, Role::Owner).await?;
        let update = "UPDATE orgs SET name = COALESCE($2, name), new_private = COALESCE($3, new_private) \
                      WHERE id = $1 RETURNING name, new_private";
        let update = sqlx::query_as(update).bind(&id).bind(name.map(checked_name).transpose()?);
        let mut transaction = self.database.begin().await?;
        let (name, private): (String, i64) =
            update.bind(new_private.map(i64::from)).fetch_one(&mut *transaction).await.map_err(name_taken)?;
        transaction.commit().await?;
        self.rights_changed();
        caller.note(&id, format!("name: {name}, new sandboxes private: {}", private != 0));
        Ok((name, private != 0))
    }

    /// Erases an organization with all that it owns. Gives its id.
    pub async fn remove_org(self: &Arc<Self>, caller: &Caller, org: &str) -> Result<String> {
        caller.require_operator()?;
        let id = self.org_for(caller, org, Role::Owner).await?;
        // The members go first, so that nobody adds to what is being erased.
        for member in self.members(caller, &id).await? {
            self.set_member(caller, &id, &member.id, None).await?;
        }
        self.erase_owner(caller, &id, &["DELETE FROM orgs WHERE id = $1"]).await?;
        Ok(id)
    }

    pub async fn members(&self, caller: &Caller, org: &str) -> Result<Vec<Member>> {
        let id = self.org_for(caller, org, Role::Member).await?;
        self.members_of(&id).await
    }

    async fn members_of(&self, org: &str) -> Result<Vec<Member>> {
        let find =
            "SELECT id, login, role FROM members JOIN accounts ON id = account WHERE org = $1 ORDER BY login";
        let rows: Vec<(String, String, String)> =
            sqlx::query_as(find).bind(org).fetch_all(&self.database).await?;
        Ok(rows.into_iter().map(|(id, login, role)| Member { id, login, role: Role::named(&role) }).collect())
    }

    /// Adds a member or changes their role, or with no role removes them. Anybody may leave.
    pub async fn set_member(
        &self,
        caller: &Caller,
        org: &str,
        account: &str,
        role: Option<Role>,
    ) -> Result<Vec<Member>> {
        let person = caller.person();
        let leaving = role.is_none() && (account == person.id || account == person.login);
        let org = self.org_for(caller, org, if leaving { Role::Member } else { Role::Owner }).await?;
        let account = self.account(account).await?;
        let mut transaction = self.database.begin().await?;
        // What has been used so far was used with the seats that there were.
        self.settle(&mut transaction, &org).await?;
        let remove =
            sqlx::query("DELETE FROM members WHERE org = $1 AND account = $2").bind(&org).bind(&account.id);
        let was_member = remove.execute(&mut *transaction).await?.rows_affected() == 1;
        let then = match role {
            Some(role) => {
                sqlx::query("INSERT INTO members (role, org, account) VALUES ($1, $2, $3)").bind(role.name())
            }
            None if was_member => {
                sqlx::query("UPDATE accounts SET active_owner = NULL WHERE active_owner = $1 AND id = $2")
            }
            None => return Err(Error::not_found("member", &account.login)),
        };
        then.bind(&org).bind(&account.id).execute(&mut *transaction).await?;
        self.settle(&mut transaction, &org).await?;
        transaction.commit().await?;
        self.rights_changed();
        self.teams.meter.changed.notify_one();
        caller.note(&org, format!("{}: {}", account.login, role.map_or("removed", Role::name)));
        self.acknowledge("the members were changed").await?;
        self.members_of(&org).await
    }

    /// Makes the owner that the caller acts for the one that pays when a request names none.
    pub async fn set_active_owner(&self, caller: &Caller) -> Result<()> {
        let update =
            sqlx::query("UPDATE accounts SET active_owner = $2 WHERE id = $1").bind(&caller.person().id);
        update.bind(&caller.account).execute(&self.database).await?;
        self.rights_changed();
        Ok(())
    }

    /// Making a sandbox private cuts the streams that other members have open to it.
    pub async fn set_private(self: &Arc<Self>, caller: &Caller, id: &str, private: bool) -> Result<Sandbox> {
        let mut change = self.edit_for(&caller.clone().needing(super::Need::Creator), id).await?;
        *change.sharing.private.as_mut().ok_or_else(not_org_sandbox)? = private;
        let mut sandbox = change.commit().await?;
        self.rights_changed();
        self.acknowledge(&format!("who may use {id} was changed")).await?;
        caller.look_at(&mut sandbox);
        Ok(sandbox)
    }
}
