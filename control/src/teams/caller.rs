//! Who is calling, for which owner, and what they may do with a sandbox. Nothing here needs a query for
//! one person alone, or for a running sandbox that is named by its id.

use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{Account, Membership, Role, Scope, forbidden};
use crate::{Control, Error, Result, Sandbox, State, ids};

pub(super) const PERSONAL: &str = "personal";

/// What a key stands for.
#[derive(Debug)]
pub(super) struct Identity {
    pub(super) person: Account,
    pub(super) orgs: Vec<Membership>,
    pub(super) key: String,
    pub(super) hash: String,
    pub(super) scope: Scope,
    pub(super) expires_at: Option<Timestamp>,
    /// How many changes to keys and members this host had seen when it was read.
    pub(super) generation: u64,
}

/// What a request takes of a member, to go ahead with one of an organization's sandboxes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Need {
    /// Any member.
    See,
    /// Its creator, or any member if it is shared.
    Use,
    /// Its creator, or an owner of the organization.
    Manage,
    Creator,
    /// The very key that created it. This binds a personal sandbox too.
    CreatingKey,
}

/// Something that a route names by an id, and that so decides the owner.
pub enum Target<'a> {
    Sandbox(&'a str),
    Snapshot(&'a str),
    Deletion(&'a str),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Access {
    Owner,
    Use,
    View,
}

/// The part of a sandbox's record that says whose it is within its owner.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Sharing {
    pub creator: String,
    pub creator_login: String,
    pub(super) key: String,
    /// Only an organization's sandbox has this.
    pub private: Option<bool>,
    #[serde(skip)]
    pub seen: Option<Seen>,
}

/// A sandbox from where one caller stands.
#[derive(Debug, Clone)]
pub struct Seen {
    pub access: Access,
    pub org_name: Option<String>,
}

#[derive(Debug, Clone)]
pub struct Caller {
    /// The owner that this request acts for: the person's own account, or one of their organizations.
    pub account: String,
    /// Only with a key that may do everything.
    pub operator: bool,
    pub(super) identity: Arc<Identity>,
    need: Need,
    /// The sandbox that the request is about.
    pub(super) sandbox: Option<String>,
    /// Whether a sandbox that it creates is private, if the request says.
    private: Option<bool>,
    /// The owner and a few words, for the audit log. Clones share it.
    pub(super) noted: Arc<Mutex<Option<(String, String)>>>,
}

impl Caller {
    pub(super) fn new(identity: Arc<Identity>) -> Self {
        let Identity { person, orgs, scope, .. } = &*identity;
        let active = orgs.iter().find(|org| Some(&org.id) == person.active_owner.as_ref());
        Self {
            account: active.map_or(&person.id, |org| &org.id).clone(),
            operator: person.operator && scope.is_everything(),
            need: Need::Use,
            sandbox: None,
            private: None,
            noted: Arc::default(),
            identity,
        }
    }

    /// The operator, in the place of an owner that is being erased.
    pub(super) fn standing_in_for(&self, owner: &str) -> Self {
        Self { account: owner.into(), need: Need::See, ..self.clone() }
    }

    pub fn person(&self) -> &Account {
        &self.identity.person
    }

    pub fn orgs(&self) -> &[Membership] {
        &self.identity.orgs
    }

    pub fn scope(&self) -> &Scope {
        &self.identity.scope
    }

    /// The organization that this request acts for, if it does.
    pub fn org(&self) -> Option<&Membership> {
        self.orgs().iter().find(|org| org.id == self.account)
    }

    pub fn require_operator(&self) -> Result<()> {
        if self.operator { Ok(()) } else { Err(forbidden("only an operator may do this")) }
    }

    pub(super) fn belongs_to(&self, owner: &str) -> bool {
        owner == self.person().id || self.orgs().iter().any(|org| org.id == owner)
    }

    /// The same caller, acting for an organization by its id or name, or for `personal`.
    pub fn within(&self, org: &str) -> Result<Self> {
        let account = if org == PERSONAL || org == self.person().id {
            &self.person().id
        } else {
            let named = self.orgs().iter().find(|known| known.id == org || known.name == org);
            &named.ok_or_else(|| Error::not_found("organization", org))?.id
        };
        Ok(Self { account: account.clone(), ..self.clone() })
    }

    pub fn needing(self, need: Need) -> Self {
        Self { need, ..self }
    }

    /// Has the sandboxes that this request creates be private or shared, whatever the organization's default.
    pub fn creating(self, private: Option<bool>) -> Result<Self> {
        if private == Some(false) && self.org().is_none() {
            return Err(not_org_sandbox());
        }
        Ok(Self { private, ..self })
    }

    /// Says in the audit log what the path does not, such as the id of what was made.
    pub(super) fn note(&self, owner: &str, detail: String) {
        *self.noted.lock() = Some((owner.into(), detail));
    }

    fn access(&self, sandbox: &Sandbox) -> Access {
        if [&sandbox.owner, &sandbox.sharing.creator].contains(&&self.person().id) {
            Access::Owner
        } else if sandbox.sharing.private == Some(false) {
            Access::Use
        } else {
            Access::View
        }
    }

    pub(super) fn meets_need(&self, sandbox: &Sandbox) -> bool {
        let access = self.access(sandbox);
        match self.need {
            Need::See => true,
            Need::Use => access != Access::View,
            Need::Manage => access == Access::Owner || self.org().is_some_and(|org| org.role == Role::Owner),
            Need::Creator => access == Access::Owner,
            Need::CreatingKey => sandbox.sharing.key == self.identity.key,
        }
    }

    /// Whether this request may go ahead with a sandbox. One that it may not is not found.
    pub(crate) fn sees(&self, sandbox: &Sandbox) -> bool {
        sandbox.owner == self.account
            && sandbox.state != State::Deleted
            && self.scope().reaches(sandbox)
            && self.meets_need(sandbox)
    }

    pub(crate) fn look_at(&self, sandbox: &mut Sandbox) {
        let org_name = self.org().map(|org| org.name.clone());
        sandbox.sharing.seen = Some(Seen { access: self.access(sandbox), org_name });
    }

    /// Marks a new sandbox as this caller's. A fork of a private one is private.
    pub(crate) fn sign(&self, sandbox: &mut Sandbox) {
        let inherited = sandbox.sharing.private == Some(true);
        sandbox.sharing = Sharing {
            creator: self.person().id.clone(),
            creator_login: self.person().login.clone(),
            key: self.identity.key.clone(),
            private: self.org().map(|org| self.private.unwrap_or(inherited || org.new_sandboxes_private)),
            seen: None,
        };
        self.look_at(sandbox);
        self.note(&sandbox.owner, sandbox.id.clone());
    }
}

pub(super) fn not_org_sandbox() -> Error {
    Error::invalid("not_org_sandbox", "only a sandbox that an organization pays for can be shared")
}

impl Control {
    /// Has a caller act for whichever of their owners has `target`, so that an id works under any wallet.
    /// A sandbox that is not theirs to use is refused here, whatever its route goes on to check.
    pub async fn aim(&self, mut caller: Caller, target: Target<'_>) -> Result<Caller> {
        if caller.orgs().is_empty() && caller.operator {
            return Ok(caller);
        }
        let (statement, id) = match target {
            Target::Sandbox(id) => return self.aim_at_sandbox(caller, id).await,
            Target::Snapshot(id) => ("SELECT owner FROM snapshots WHERE id = $1", id),
            Target::Deletion(id) => ("SELECT owner FROM deletions WHERE id = $1", id),
        };
        let owner: Option<String> =
            sqlx::query_scalar(statement).bind(id).fetch_optional(&self.database).await?;
        if let Some(owner) = owner.filter(|owner| caller.belongs_to(owner)) {
            caller.account = owner;
        }
        Ok(caller)
    }

    async fn aim_at_sandbox(&self, mut caller: Caller, id: &str) -> Result<Caller> {
        let found = match ids::is_sandbox(id) {
            true => self.record(id).await?,
            false => Some(self.find(&caller.clone().needing(Need::See), id).await?),
        };
        let visible = |found: &Sandbox| {
            found.state != State::Deleted && caller.belongs_to(&found.owner) && caller.scope().reaches(found)
        };
        let sandbox = found.filter(visible).ok_or_else(|| Error::not_found("sandbox", id))?;
        caller.account = sandbox.owner.clone();
        if !caller.meets_need(&sandbox) {
            let creator = &sandbox.sharing.creator_login;
            caller.note(&sandbox.owner, sandbox.id.clone());
            return Err(forbidden(match caller.need {
                Need::See | Need::Use => format!("{id} is private: {creator} can share it"),
                Need::Manage => format!("only {creator} or an owner of the organization may do this to {id}"),
                Need::Creator => format!("only {creator}, who created {id}, may do this"),
                Need::CreatingKey => format!("this key did not create {id}"),
            }));
        }
        caller.sandbox = Some(sandbox.id);
        Ok(caller)
    }
}
