//! Looking at a home's database without changing it.

use sqlx::{AnyConnection, Connection};

use crate::{Config, Error, Result};

impl Config {
    /// Says what the database is, or fails if a daemon could not use it.
    pub async fn probe_database(&self) -> Result<String> {
        self.check_database()?;
        if let Some(url) = &self.database {
            return Ok(format!("PostgreSQL {} at {url}", url.probe().await?));
        }
        let file = self.home.database();
        let name = format!("SQLite in {}", file.display());
        // With a log beside it, a daemon may have it open from an emulated host, which no lock here reaches.
        if !file.exists() || file.with_extension("db-wal").exists() {
            return Ok(name);
        }
        sqlx::any::install_default_drivers();
        let path = url::Url::from_file_path(&file).expect("the home is an absolute path");
        let mut connection =
            AnyConnection::connect(&format!("sqlite://{}?mode=ro&immutable=1", path.path())).await?;
        let verdict: String = sqlx::query_scalar("PRAGMA quick_check(1)").fetch_one(&mut connection).await?;
        match verdict.as_str() {
            "ok" => Ok(name),
            _ => Err(Error::file("checking", &file)(std::io::Error::other(verdict))),
        }
    }
}
