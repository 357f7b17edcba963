//! Who is calling. Tokens are stored hashed; the operator's is also in the home, for the local CLI.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::database::now;
use crate::{Control, Error, Refusal, Result, home, ids};

const OPERATOR: &str = "operator";
/// How long a token is taken on trust before the database is asked again. It keeps the database off the
/// path of a command.
const TRUSTED_FOR: Duration = Duration::from_secs(10);

#[derive(Debug, Clone)]
pub struct Caller {
    pub account: String,
    pub operator: bool,
}

impl Caller {
    pub fn require_operator(&self) -> Result<()> {
        match self.operator {
            true => Ok(()),
            false => Err(Error::refused(Refusal::Forbidden, "forbidden", "only an operator may do this")),
        }
    }
}

/// A token as it is made. Its secret cannot be read again.
pub struct NewToken {
    pub id: String,
    pub name: String,
    pub secret: String,
    pub created_at: jiff::Timestamp,
}

/// Callers by the hash of their token. Only tokens that worked get here, which bounds it.
#[derive(Default)]
pub(crate) struct KnownTokens(Mutex<HashMap<String, (Caller, Instant)>>);

fn hash(secret: &str) -> String {
    blake3::hash(secret.as_bytes()).to_hex().to_string()
}

impl Control {
    pub async fn authenticate(&self, secret: &str) -> Result<Caller> {
        let hash = hash(secret);
        if let Some((caller, _)) =
            self.tokens.0.lock().get(&hash).filter(|(_, at)| at.elapsed() < TRUSTED_FOR)
        {
            return Ok(caller.clone());
        }
        let found: Option<(String, i64)> = sqlx::query_as(
            "SELECT accounts.id, operator FROM tokens JOIN accounts ON accounts.id = account WHERE hash = $1",
        )
        .bind(&hash)
        .fetch_optional(&self.database)
        .await?;
        let (account, operator) = found.ok_or_else(|| {
            Error::refused(Refusal::Unauthorized, "unauthorized", "this token is not known")
        })?;
        let caller = Caller { account, operator: operator != 0 };
        self.tokens.0.lock().insert(hash, (caller.clone(), Instant::now()));
        Ok(caller)
    }

    pub async fn create_token(&self, caller: &Caller, name: &str) -> Result<NewToken> {
        crate::request::check_name(name)?;
        let token = NewToken {
            id: ids::hex::<12>("key_"),
            name: name.into(),
            secret: ids::hex::<32>("boat_"),
            created_at: now(),
        };
        sqlx::query("INSERT INTO tokens (id, account, name, hash, created_at) VALUES ($1, $2, $3, $4, $5)")
            .bind(&token.id)
            .bind(&caller.account)
            .bind(name)
            .bind(hash(&token.secret))
            .bind(token.created_at.as_millisecond())
            .execute(&self.database)
            .await?;
        Ok(token)
    }

    /// Makes the first account, and sees that the home holds a working token for it.
    pub(crate) async fn admit_operator(&self) -> Result<()> {
        let file = self.config.home.token();
        if let Some(secret) = home::read_if_present(&file)? {
            match self.authenticate(secret.trim()).await {
                Err(Error::Refused { .. }) => {}
                outcome => return outcome.map(drop),
            }
        }
        sqlx::query(
            "INSERT INTO accounts (id, login, operator, created_at) VALUES ($1, $2, 1, $3) ON CONFLICT DO NOTHING",
        )
        .bind(ids::hex::<12>("acc_"))
        .bind(OPERATOR)
        .bind(now().as_millisecond())
        .execute(&self.database)
        .await?;
        let account = sqlx::query_scalar("SELECT id FROM accounts WHERE login = $1")
            .bind(OPERATOR)
            .fetch_one(&self.database)
            .await?;
        let token = self.create_token(&Caller { account, operator: true }, "local").await?;
        home::write_private(&file, format!("{}\n", token.secret).as_bytes())
    }
}
