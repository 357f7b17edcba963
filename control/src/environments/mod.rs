//! Environments: named, versioned sets of what a sandbox is given. A change makes a new version, and a sandbox
//! stays on the one that it got until it is upgraded.
//!
//! An owner's default environment, `base`, has no row until something is changed, so that a create never has
//! to write one.

mod contents;
mod delivery;
mod pinning;
mod scrub;

use std::sync::Arc;

use jiff::Timestamp;

pub(crate) use self::contents::Blob;
use self::contents::Outline;
pub use self::contents::{Contents, Login, guest_path};
pub(crate) use self::delivery::Supplies;
pub use self::pinning::{Pin, Upgrade};
use crate::database::{Transaction, lock, now, timestamp};
use crate::request::is_word;
use crate::{Caller, Control, Error, Refusal, Result, Sandbox, Sealed};

const BASE: &str = "base";
const MAX_ENVIRONMENTS: usize = 200;
/// Older versions are erased once no sandbox is on them.
const VERSIONS_KEPT: u32 = 20;
const ALL: &str = "SELECT id, name, is_default, version, outline FROM environments WHERE owner = $1";

#[derive(Clone)]
pub struct Environment {
    pub id: String,
    owner: String,
    pub name: String,
    pub is_default: bool,
    /// The latest, or 0 before the first change.
    pub version: u32,
    outline: Outline,
    pub contents: Contents,
    /// Oldest first.
    pub versions: Vec<Version>,
}

#[derive(Clone)]
pub struct Version {
    pub id: String,
    pub number: u32,
    /// How many running sandboxes are on it.
    pub sandboxes: u32,
    pub created_at: Timestamp,
}

/// `id`, `name`, `is_default`, `version` and `outline`.
type Row = (String, String, i64, i64, String);

impl Environment {
    fn new(owner: &str, name: &str, id: uuid::Uuid) -> Self {
        Self {
            id: id.to_string(),
            owner: owner.into(),
            name: name.into(),
            is_default: false,
            version: 0,
            outline: Outline::default(),
            contents: Contents::default(),
            versions: Vec::new(),
        }
    }

    /// Its id is the same before and after it has a row.
    fn base(owner: &str) -> Self {
        let hash = blake3::derive_key("slipway 1 base environment", owner.as_bytes());
        let id = uuid::Builder::from_random_bytes(std::array::from_fn(|at| hash[at])).into_uuid();
        Self { is_default: true, ..Self::new(owner, BASE, id) }
    }

    /// Without its contents and versions.
    fn from_row(owner: &str, (id, name, is_default, version, outline): Row) -> Result<Self> {
        let (is_default, version, outline) =
            (is_default != 0, version as u32, serde_json::from_str(&outline)?);
        Ok(Self { id, is_default, version, outline, ..Self::new(owner, &name, uuid::Uuid::nil()) })
    }

    /// All of an owner's, by name. Nobody else changes them until the transaction ends.
    async fn lock_all(transaction: &mut Transaction, owner: &str) -> Result<Vec<Self>> {
        lock(transaction, &format!("environments {owner}")).await?;
        let rows: Vec<Row> = sqlx::query_as(ALL).bind(owner).fetch_all(&mut **transaction).await?;
        if rows.is_empty() {
            Self::base(owner).write(transaction).await?;
        }
        Self::from_rows(owner, rows)
    }

    fn from_rows(owner: &str, rows: Vec<Row>) -> Result<Vec<Self>> {
        let mut all = rows.into_iter().map(|row| Self::from_row(owner, row)).collect::<Result<Vec<_>>>()?;
        all.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(if all.is_empty() { vec![Self::base(owner)] } else { all })
    }

    /// By id or name. `None` is the default one. One that the caller's key does not reach is not found.
    fn pick(caller: &Caller, all: &[Self], which: Option<&str>) -> Result<Self> {
        let by_id = all.iter().find(|one| which.map_or(one.is_default, |id| one.id == id));
        let found = by_id.or_else(|| all.iter().find(|one| which == Some(one.name.as_str())));
        let found = found.filter(|one| caller.scope().reaches_environment(&one.id));
        found.cloned().ok_or_else(|| Error::not_found("environment", which.unwrap_or(BASE)))
    }

    /// `code` is for a name that one of `all` has.
    fn check_name(&self, all: &[Self], code: &'static str) -> Result<()> {
        let name = &self.name;
        if !is_word(name, 64, |_| true, "._-") || name == "." || name == ".." {
            return Err(Error::invalid(
                "invalid_name",
                "an environment's name is 1 to 64 letters, digits and ._-",
            ));
        } else if all.iter().any(|other| other.name == *name && other.id != self.id) {
            return Err(Error::conflict(code, format!("there is an environment {name:?} already")));
        }
        Ok(())
    }

    async fn write(&self, transaction: &mut Transaction) -> Result<()> {
        if self.is_default {
            let others = "UPDATE environments SET is_default = 0 WHERE owner = $1 AND id <> $2";
            sqlx::query(others).bind(&self.owner).bind(&self.id).execute(&mut **transaction).await?;
        }
        sqlx::query(
            "INSERT INTO environments (id, owner, name, is_default, version, outline) VALUES ($1, $2, $3, $4, $5, $6) \
             ON CONFLICT (id) DO UPDATE SET name = $3, is_default = $4, version = $5, outline = $6",
        )
        .bind(&self.id)
        .bind(&self.owner)
        .bind(&self.name)
        .bind(i64::from(self.is_default))
        .bind(i64::from(self.version))
        .bind(serde_json::to_string(&self.outline)?)
        .execute(&mut **transaction)
        .await?;
        Ok(())
    }
}

impl Control {
    async fn environments_of(&self, owner: &str) -> Result<Vec<Environment>> {
        Environment::from_rows(owner, sqlx::query_as(ALL).bind(owner).fetch_all(&self.database).await?)
    }

    /// Empty for a version that has been erased.
    async fn contents_of<'a>(
        &self,
        database: impl sqlx::Executor<'a, Database = sqlx::Any>,
        environment: &str,
        version: u32,
    ) -> Result<Contents> {
        let sealed: Option<String> = sqlx::query_scalar(
            "SELECT contents FROM environment_versions WHERE environment = $1 AND number = $2",
        )
        .bind(environment)
        .bind(i64::from(version))
        .fetch_optional(database)
        .await?;
        self.unseal(&Sealed(sealed.unwrap_or_default().into())).await
    }

    async fn with_details(&self, mut environment: Environment) -> Result<Environment> {
        environment.contents = self.contents_of(&self.database, &environment.id, environment.version).await?;
        let versions: Vec<(String, i64, i64, i64)> = sqlx::query_as(
            "SELECT id, number, created_at, (SELECT count(*) FROM sandboxes WHERE sandboxes.environment = $1 \
             AND environment_version = number AND state IN ('provisioning', 'cloning', 'ready')) \
             FROM environment_versions WHERE environment = $1 ORDER BY number",
        )
        .bind(&environment.id)
        .fetch_all(&self.database)
        .await?;
        let version = |(id, number, at, sandboxes): (String, i64, i64, i64)| Version {
            id,
            number: number as u32,
            sandboxes: sandboxes as u32,
            created_at: timestamp(at),
        };
        environment.versions = versions.into_iter().map(version).collect();
        Ok(environment)
    }

    pub async fn environments(&self, caller: &Caller) -> Result<Vec<Environment>> {
        let mut all = Vec::new();
        for environment in self.environments_of(&caller.account).await? {
            if caller.scope().reaches_environment(&environment.id) {
                all.push(self.with_details(environment).await?);
            }
        }
        Ok(all)
    }

    /// By id or name. `None` is the default one.
    pub async fn environment(&self, caller: &Caller, which: Option<&str>) -> Result<Environment> {
        self.with_details(Environment::pick(caller, &self.environments_of(&caller.account).await?, which)?)
            .await
    }

    /// The id of the owner's environment of this name, or the id itself if it is of any of the caller's owners.
    pub(crate) async fn environment_id(&self, caller: &Caller, which: &str) -> Result<String> {
        let others = caller.orgs().iter().map(|org| &org.id).chain([&caller.person().id]);
        let mut all = self.environments_of(&caller.account).await?;
        for owner in others.filter(|&owner| *owner != caller.account) {
            all.extend(self.environments_of(owner).await?.into_iter().filter(|one| one.id == which));
        }
        Ok(Environment::pick(caller, &all, Some(which))?.id)
    }

    pub async fn create_environment(&self, caller: &Caller, name: &str, passes_nothing: bool) -> Result<()> {
        let mut environment = Environment::new(&caller.account, name, uuid::Uuid::new_v4());
        environment.contents.passes.nothing = passes_nothing;
        let mut transaction = self.database.begin().await?;
        let all = Environment::lock_all(&mut transaction, &caller.account).await?;
        environment.check_name(&all, "create_failed")?;
        if all.len() >= MAX_ENVIRONMENTS {
            return Err(Error::conflict(
                "limit_reached",
                format!("there may be {MAX_ENVIRONMENTS} environments"),
            ));
        }
        self.add_version(&mut transaction, &mut environment).await?;
        environment.write(&mut transaction).await?;
        transaction.commit().await?;
        self.acknowledge(&format!("the environment {name} was created")).await
    }

    /// `edit` may change the name and the contents, and make it the default. All of that happens, or none.
    pub async fn edit_environment(
        self: &Arc<Self>,
        caller: &Caller,
        which: Option<&str>,
        edit: impl FnOnce(&mut Environment) -> Result<()>,
    ) -> Result<Environment> {
        let mut transaction = self.database.begin().await?;
        let all = Environment::lock_all(&mut transaction, &caller.account).await?;
        let mut before = Environment::pick(caller, &all, which)?;
        before.contents = self.contents_of(&mut *transaction, &before.id, before.version).await?;
        let mut after = before.clone();
        edit(&mut after)?;
        after.check_name(&all, "name_taken")?;
        if before.is_default && !after.is_default {
            return Err(Error::invalid(
                "default_environment",
                "make another environment the default instead",
            ));
        }
        if (after.is_default != before.is_default || after.name != before.name) && caller.scope().is_limited()
        {
            let message = "a limited key cannot rename an environment or make it the default: others could end up in it";
            return Err(Error::refused(Refusal::Forbidden, "forbidden", message));
        }
        if after.contents != before.contents || after.version == 0 {
            self.add_version(&mut transaction, &mut after).await?;
        }
        after.write(&mut transaction).await?;
        transaction.commit().await?;
        if after.name != before.name {
            let rename = |sandbox: &mut Sandbox| {
                sandbox.environment.iter_mut().for_each(|pin| pin.name.clone_from(&after.name))
            };
            self.change_sandboxes_of(&after.id, &rename).await?;
        }
        self.acknowledge(&format!("the environment {} was changed", after.name)).await?;
        self.with_details(after).await
    }

    async fn add_version(&self, transaction: &mut Transaction, environment: &mut Environment) -> Result<()> {
        environment.contents.check()?;
        environment.version += 1;
        environment.outline = environment.contents.outline();
        let sealed = self.seal(&environment.contents).await?;
        sqlx::query(
            "INSERT INTO environment_versions (id, environment, number, contents, created_at) VALUES ($1, $2, $3, $4, $5)",
        )
        .bind(uuid::Uuid::new_v4().to_string())
        .bind(&environment.id)
        .bind(i64::from(environment.version))
        .bind(&*sealed.0)
        .bind(now().as_millisecond())
        .execute(&mut **transaction)
        .await?;
        sqlx::query(
            "DELETE FROM environment_versions WHERE environment = $1 AND number <= $2 AND NOT EXISTS \
             (SELECT 1 FROM sandboxes WHERE sandboxes.environment = $1 AND environment_version = number)",
        )
        .bind(&environment.id)
        .bind(i64::from(environment.version.saturating_sub(VERSIONS_KEPT)))
        .execute(&mut **transaction)
        .await?;
        Ok(())
    }

    /// Erases every version. Its sandboxes keep what is in their memory, and start without it from then on.
    pub async fn delete_environment(self: &Arc<Self>, caller: &Caller, which: &str) -> Result<()> {
        let mut transaction = self.database.begin().await?;
        let all = Environment::lock_all(&mut transaction, &caller.account).await?;
        let Environment { id, name, is_default, .. } = Environment::pick(caller, &all, Some(which))?;
        if is_default {
            let message = format!("{name} is the default environment: make another the default first");
            return Err(Error::conflict("default_environment", message));
        }
        for statement in [
            "DELETE FROM environment_versions WHERE environment = $1",
            "DELETE FROM environments WHERE id = $1",
        ] {
            sqlx::query(statement).bind(&id).execute(&mut *transaction).await?;
        }
        transaction.commit().await?;
        self.change_sandboxes_of(&id, &|sandbox| sandbox.environment = None).await?;
        self.acknowledge(&format!("the environment {name} was deleted")).await
    }
}
