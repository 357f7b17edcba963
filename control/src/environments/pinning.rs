//! Which version of which environment a sandbox is on. It is settled in the commit of the request that starts it.

use std::sync::Arc;

use futures::{StreamExt, stream};
use serde::{Deserialize, Serialize};

use super::{ALL, BASE, Environment, Outline, Row};
use crate::change::Change;
use crate::database::Dialect;
use crate::{Caller, Control, Error, Launch, NewSandbox, Refusal, Result, Sandbox, State, describe};

const AT_ONCE: usize = 16;

#[derive(Clone, Serialize, Deserialize)]
pub struct Pin {
    pub id: String,
    owner: String,
    pub name: String,
    pub version: u32,
    pub(crate) outline: Outline,
}

#[derive(Default)]
pub struct Upgrade {
    pub running: u32,
    pub stopped: u32,
    /// Sandboxes' ids, and what went wrong.
    pub failures: Vec<(String, String)>,
}

impl Sandbox {
    /// One with `no_env` takes the network policy and nothing else.
    fn pin(&mut self, environment: &Environment) {
        let Environment { id, owner, name, version, outline, .. } = environment.clone();
        self.network.inherit(outline.network.as_ref());
        self.environment = (!self.no_env).then_some(Pin { id, owner, name, version, outline });
        self.note_secrets();
    }

    fn note_secrets(&mut self) {
        let pinned = self.environment.as_ref().is_some_and(|pin| pin.outline.has_secrets);
        self.held_secrets |= pinned || !self.env.is_empty();
    }

    fn withhold(&mut self) {
        (self.no_env, self.env, self.environment) = (true, Default::default(), None);
    }

    fn is_on(&self, environment: &str) -> bool {
        self.environment.as_ref().is_some_and(|pin| pin.id == environment)
    }
}

impl Change {
    /// Gives a new sandbox its variables, its environment and its setup.
    pub(crate) async fn equip_new(&mut self, new: &NewSandbox) -> Result<()> {
        let (launch, is_fork) = (&new.launch, self.forked_from.is_some());
        if launch.no_env {
            self.withhold();
            self.scrub |= is_fork && !launch.keep_files;
        }
        let is_foreign = self.environment.as_ref().is_some_and(|pin| pin.owner != self.owner);
        self.equip(launch, !is_fork || is_foreign).await?;
        self.check_reach(launch)?;
        let given = self.control.seal(&new.given).await?;
        self.plan_setup(given);
        Ok(())
    }

    /// The same for one that has been asked to resume from the state `was`.
    pub(crate) async fn equip_resumed(&mut self, launch: &Launch, was: State) -> Result<()> {
        let withholds = launch.no_env && !self.no_env;
        if withholds && (was.is_active() || was == State::Archiving) {
            let message =
                format!("{} is {}: it can lose its secrets once it has stopped", self.id, was.label());
            return Err(Error::conflict("not_stopped", message));
        } else if was.is_active() {
            return self.ensure_equipped_as(launch).await;
        }
        if withholds {
            self.withhold();
            self.scrub = !launch.keep_files;
        }
        self.held_secrets &= was != State::Archived || self.saved_memory().is_some();
        let was_on = self.environment.as_ref().map(|pin| (pin.id.clone(), pin.version));
        self.equip(launch, false).await?;
        match &self.environment {
            Some(pin) if Some((pin.id.clone(), pin.version)) != was_on => self.check_reach(launch),
            _ => Ok(()),
        }
    }

    /// A resume gives one that is running nothing new.
    async fn ensure_equipped_as(&mut self, launch: &Launch) -> Result<()> {
        let named = launch.environment.as_deref().filter(|&name| name != BASE);
        let mut differs =
            named.is_some_and(|name| self.environment.as_ref().is_none_or(|pin| pin.name != name));
        if let Some(env) = &launch.env {
            differs |= *env != self.control.unseal::<crate::Pairs>(&self.env).await?;
        }
        let message =
            format!("{} is running: its variables and environment can change once it has stopped", self.id);
        if differs { Err(Error::conflict("not_stopped", message)) } else { Ok(()) }
    }

    fn check_reach(&self, launch: &Launch) -> Result<()> {
        if launch.only_environments.as_ref().is_none_or(|ids| ids.iter().any(|id| self.is_on(id))) {
            return Ok(());
        }
        Err(Error::refused(
            Refusal::Forbidden,
            "forbidden",
            "this key starts sandboxes only in the environments that it names",
        ))
    }

    async fn equip(&mut self, launch: &Launch, needs_environment: bool) -> Result<()> {
        if let Some(env) = &launch.env {
            self.env = self.control.seal(env).await?;
        }
        // Boat's clients send `base` when their caller has named none.
        let named = launch.environment.as_deref().filter(|&name| name != BASE);
        if named.is_some() && self.no_env && !launch.no_env {
            let message =
                "a sandbox that had its secrets withheld never gets an environment, nor do its copies";
            return Err(Error::conflict("no_env", message));
        }
        if needs_environment || named.is_some() || (launch.environment.is_some() && !self.no_env) {
            let find = format!(
                "{ALL} AND (name = $2 OR is_default = 1) ORDER BY is_default LIMIT 1{}",
                Dialect::on(&self.transaction).keeping()
            );
            let row: Option<Row> = sqlx::query_as(sqlx::AssertSqlSafe(find))
                .bind(self.owner.clone())
                .bind(launch.environment.as_deref().unwrap_or_default().replace('\0', "?"))
                .fetch_optional(&mut *self.transaction)
                .await?;
            let found = Environment::from_rows(&self.owner, row.into_iter().collect())?.remove(0);
            if let Some(name) = named.filter(|&name| name != found.name) {
                return Err(Error::invalid(
                    "unknown_environment",
                    format!("there is no environment {name:?}"),
                ));
            }
            self.pin(&found);
        }
        // The request's own rules win over the environment's.
        if let Some(rules) = &launch.network {
            self.network.apply(rules)?;
        }
        self.note_secrets();
        Ok(())
    }
}

impl Control {
    /// The ids of those on a version before `version`.
    async fn sandboxes_on(&self, environment: &str, version: u32) -> Result<Vec<String>> {
        let select = "SELECT id FROM sandboxes WHERE environment = $1 AND environment_version < $2 AND state <> 'deleted'";
        Ok(sqlx::query_scalar(select)
            .bind(environment)
            .bind(i64::from(version))
            .fetch_all(&self.database)
            .await?)
    }

    pub(super) async fn change_sandboxes_of(
        self: &Arc<Self>,
        environment: &str,
        event: &(dyn Fn(&mut Sandbox) + Sync),
    ) -> Result<()> {
        for id in self.sandboxes_on(environment, u32::MAX).await? {
            match self
                .apply(&id, |sandbox| {
                    if sandbox.is_on(environment) {
                        event(sandbox)
                    }
                })
                .await
            {
                Ok(_) | Err(Error::Refused { code: "not_found", .. }) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Moves its sandboxes, or `only` these, to its latest version. Running ones have it for their next command.
    pub async fn upgrade(
        self: &Arc<Self>,
        caller: &Caller,
        environment: &Environment,
        only: Option<Vec<String>>,
    ) -> Result<Upgrade> {
        let ids = match only {
            Some(ids) => ids,
            None => self.sandboxes_on(&environment.id, environment.version).await?,
        };
        let each = |id: String| async move {
            let outcome = self.upgrade_one(caller, &id, environment).await;
            (id, outcome)
        };
        let outcomes: Vec<_> = stream::iter(ids).map(each).buffered(AT_ONCE).collect().await;
        let mut upgrade = Upgrade::default();
        for (id, outcome) in outcomes {
            match outcome {
                Ok(true) => upgrade.running += 1,
                Ok(false) => upgrade.stopped += 1,
                Err(error) => upgrade.failures.push((id, describe(&error))),
            }
        }
        Ok(upgrade)
    }

    /// Says whether it is running.
    async fn upgrade_one(self: &Arc<Self>, caller: &Caller, id: &str, to: &Environment) -> Result<bool> {
        let mut change = self.edit_for(caller, id).await?;
        if !change.is_on(&to.id) {
            return Err(Error::conflict(
                "upgrade_failed",
                format!("{id} is not in the environment {}", to.name),
            ));
        }
        // Another upgrade may have overtaken this one.
        if change.environment.as_ref().is_some_and(|pin| pin.version < to.version) {
            change.pin(to);
        }
        let sandbox = change.commit().await?;
        if sandbox.state.is_active() {
            self.resupply(&sandbox).await?;
        }
        Ok(sandbox.state.is_active())
    }
}
