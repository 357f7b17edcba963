//! The name that a sandbox has in its public URLs. The one made of its id always works, and it may choose one more.

use crate::change::Change;
use crate::{Control, Error, Result, Sandbox, ids};

/// The sandbox whose id this subdomain is made of.
fn id_in(subdomain: &str) -> Option<String> {
    Some(subdomain.replacen('-', "_", 1)).filter(|id| ids::is_sandbox(id))
}

pub(crate) fn is_subdomain(name: &str) -> bool {
    let is_part =
        |part: &str| !part.is_empty() && part.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9'));
    (3..=40).contains(&name.len()) && name.split('-').all(is_part)
}

impl Sandbox {
    pub fn subdomain(&self) -> String {
        self.subdomain.clone().unwrap_or_else(|| self.id.replace('_', "-"))
    }
}

impl Change {
    pub(crate) async fn set_subdomain(&mut self, name: String) -> Result<()> {
        if !is_subdomain(&name) {
            let message =
                format!("a subdomain is 3 to 40 of a-z and 0-9, with single hyphens between, not {name:?}");
            return Err(Error::invalid("invalid_subdomain", message));
        }
        let id = self.id.clone();
        sqlx::query("DELETE FROM subdomains WHERE sandbox = $1")
            .bind(&id)
            .execute(&mut *self.transaction)
            .await?;
        let free = match id_in(&name) {
            Some(owner) => owner == id,
            None => {
                let add = sqlx::query(
                    "INSERT INTO subdomains (name, sandbox) VALUES ($1, $2) ON CONFLICT DO NOTHING",
                );
                add.bind(&name).bind(&id).execute(&mut *self.transaction).await?.rows_affected() == 1
            }
        };
        if !free {
            return Err(Error::conflict("subdomain_taken", format!("the subdomain {name} is taken")));
        }
        // Whoever takes the old name next would be sent the tokens in links to it.
        if self.subdomain.as_ref().is_some_and(|old| *old != name && id_in(old).is_none()) {
            self.hosted.values_mut().for_each(|port| port.token = crate::ids::hex::<24>(""));
        }
        self.subdomain = Some(name);
        Ok(())
    }
}

impl Control {
    /// The id of the sandbox that has a subdomain.
    pub async fn sandbox_at(&self, subdomain: &str) -> Result<Option<String>> {
        if let Some(id) = id_in(subdomain) {
            return Ok(Some(id));
        }
        let query = sqlx::query_scalar("SELECT sandbox FROM subdomains WHERE name = $1").bind(subdomain);
        Ok(query.fetch_optional(&self.database).await?)
    }
}
