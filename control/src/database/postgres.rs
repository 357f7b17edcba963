//! Reaching PostgreSQL, and having a database to oneself in order to fill it.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use sqlx::any::AnyPoolOptions;
use sqlx::postgres::PgConnectOptions;
use sqlx::{AnyConnection, AnyPool, AssertSqlSafe, Connection, Executor};
use url::Url;

use super::{keepalive, lock, schema};
use crate::{Config, Error, Result};

const CONNECTIONS: u32 = 8;
const PATIENCE: Duration = Duration::from_secs(30);

/// What slipway relies on, whatever the server's defaults. A commit lets a saved overlay be dropped, so it has to
/// survive a power cut; and a host that is cut off in a transaction must not keep its rows from the others.
const SESSION: &str = "SET default_transaction_isolation = 'read committed'; SET client_min_messages = warning; \
    SET idle_in_transaction_session_timeout = '30s'; \
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'";

/// The value of `SLIPWAY_DATABASE`. It is shown without its password.
#[derive(Clone)]
pub struct DatabaseUrl(Url);

impl FromStr for DatabaseUrl {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let url = Url::parse(text).ok().filter(|url| ["postgres", "postgresql"].contains(&url.scheme()));
        url.map(Self).ok_or_else(|| Error::Settings {
            path: "SLIPWAY_DATABASE".into(),
            problem: "write it like postgres://user:password@host/database, or unset it to use SQLite".into(),
        })
    }
}

impl DatabaseUrl {
    /// With its password.
    pub fn expose(&self) -> &str {
        self.0.as_str()
    }

    /// The certificates and keys that it names.
    pub fn files(&self) -> impl Iterator<Item = PathBuf> {
        let is_file = |name: &str| name.starts_with("ssl") && !name.ends_with("mode");
        self.0.query_pairs().filter(move |(name, _)| is_file(name)).map(|(_, path)| PathBuf::from(&*path))
    }

    /// Each connection says which host it is for: the outbox's triggers read that.
    fn for_host(&self, host: &str) -> Url {
        let mut url = self.0.clone();
        url.query_pairs_mut().append_pair("application_name", &format!("slipway {host}"));
        url
    }

    fn unreachable(&self, source: sqlx::Error) -> Error {
        Error::Connecting { url: self.to_string(), source }
    }

    /// One connection. Unlike a pool it does not try again, and so can say what is wrong.
    async fn dial(&self, url: &Url) -> Result<AnyConnection> {
        sqlx::any::install_default_drivers();
        let connection = tokio::time::timeout(PATIENCE, AnyConnection::connect(url.as_str())).await;
        let connection = connection.unwrap_or(Err(sqlx::Error::Io(std::io::ErrorKind::TimedOut.into())));
        connection.map_err(|source| self.unreachable(source))
    }

    /// The server's version. It changes nothing.
    pub async fn probe(&self) -> Result<String> {
        let mut connection = self.dial(&self.0).await?;
        let version = sqlx::query_scalar("SHOW server_version").fetch_one(&mut connection).await?;
        connection.close().await?;
        Ok(version)
    }
}

impl fmt::Display for DatabaseUrl {
    fn fmt(&self, to: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut url = self.0.clone();
        let _ = url.set_password(None);
        url.set_query(None);
        url.fmt(to)
    }
}

impl fmt::Debug for DatabaseUrl {
    fn fmt(&self, to: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, to)
    }
}

pub(super) async fn connect(url: &DatabaseUrl, host: &str) -> Result<AnyPool> {
    let own = url.for_host(host);
    url.dial(&own).await?.close().await?;
    let server: PgConnectOptions = own.as_str().parse()?;
    // One connection always stays, by which `Exclusive` knows that a daemon is there.
    let pool = AnyPoolOptions::new()
        .min_connections(1)
        .max_connections(CONNECTIONS)
        .max_lifetime(None)
        .acquire_timeout(PATIENCE)
        .after_connect(move |connection, _| {
            let server = server.clone();
            Box::pin(async move {
                keepalive::cover(&server).await?;
                connection.execute(SESSION).await.map(drop)
            })
        });
    pool.connect(own.as_str()).await.map_err(|source| url.unreachable(source))
}

/// A database that no daemon uses. One that starts waits until this is dropped.
pub(crate) struct Exclusive {
    url: DatabaseUrl,
    pub(crate) pool: AnyPool,
    _lock: AnyConnection,
}

impl Exclusive {
    pub(crate) async fn take(config: &Config, url: &DatabaseUrl) -> Result<Self> {
        let host = config.home.host_id()?;
        let mut holder = url.dial(&url.for_host(&host)).await?;
        holder.execute("SET idle_in_transaction_session_timeout = 0; BEGIN").await?;
        lock(&mut holder, schema::LOCK).await?;
        // The caller has this home's own daemon locked out.
        let others: Vec<String> = sqlx::query_scalar(
            "SELECT DISTINCT substr(application_name, 9) FROM pg_stat_activity WHERE datname = current_database() \
             AND application_name LIKE 'slipway %' AND application_name <> current_setting('application_name')",
        )
        .fetch_all(&mut holder)
        .await?;
        if !others.is_empty() {
            let message = format!("{url} is in use by {}: stop every daemon first", others.join(", "));
            return Err(Error::conflict("database_in_use", message));
        }
        let pool = connect(url, &host).await?;
        Ok(Self { url: url.clone(), pool, _lock: holder })
    }

    pub(crate) async fn migrate(&self) -> Result<()> {
        let mut transaction = self.pool.begin().await?;
        schema::apply(&mut transaction).await?;
        Ok(transaction.commit().await?)
    }

    /// The name by which a bucket knows this database, if a daemon has ever used it.
    pub(crate) async fn identity(&self) -> Result<Option<String>> {
        Ok(sqlx::query_scalar("SELECT identity FROM catalog").fetch_one(&self.pool).await?)
    }

    /// Puts every table in a new schema of this name, and leaves empty ones.
    pub(crate) async fn set_aside(&self, name: &str) -> Result<()> {
        let tables = schema::tables().chain(["migrations"]);
        let moves: String =
            tables.map(|table| format!("ALTER TABLE {table} SET SCHEMA \"{name}\";")).collect();
        let mut transaction = self.pool.begin().await?;
        transaction.execute(AssertSqlSafe(format!("CREATE SCHEMA \"{name}\"; {moves}"))).await?;
        schema::apply(&mut transaction).await?;
        Ok(transaction.commit().await?)
    }

    /// From now on the home opens no SQLite database.
    pub(crate) fn adopt(&self, config: &Config) -> Result<()> {
        config.home.mark_postgres(&self.url)
    }
}
