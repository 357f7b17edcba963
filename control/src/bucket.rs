//! The bucket as a home is set up to use it: reaching it, its master key, and moving to another.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use slipway_blockstore::{Access, Bucket, Store};
use url::Url;

use crate::catalog::SqlCatalog;
use crate::config::variables_starting;
use crate::home::{read_if_present, variable, write_private};
use crate::{Config, Error, Result, database, recovery};

/// The variables that name a server on the way to the bucket.
const SERVERS: [&str; 4] = ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT", "AWS_PROXY_URL"];

const POSTGRES_PORT: u16 = 5432;

impl Config {
    pub fn has_remote_bucket(&self) -> bool {
        self.bucket.contains("://")
    }

    /// Checks the settings and the credentials. It makes no request.
    pub fn open_bucket(&self) -> Result<Bucket> {
        self.bucket_at(&self.bucket)
    }

    fn bucket_at(&self, location: &str) -> Result<Bucket> {
        let access = Access {
            instance_credentials: self.settings.instance_credentials,
            proxy: self.settings.proxy.clone(),
            ca_file: self.settings.ca_file.clone(),
            resolver: self.bucket_resolver(),
        };
        Ok(Bucket::open(location, variables_starting("AWS_"), &access)?)
    }

    pub(crate) fn store(&self) -> Result<slipway_blockstore::Config> {
        let mut store = slipway_blockstore::Config::new(self.home.store(), self.open_bucket()?);
        store.key_file = self.key_file.clone();
        if slipway_emulated_host::is_inside() {
            // A start takes seconds there.
            store.head_start *= 5;
        }
        store.cache_bytes = self.settings.cache_size.unwrap_or(store.cache_bytes);
        store.unsaved_bytes = self.settings.unsaved_limit.unwrap_or(store.unsaved_bytes);
        store.reserve_bytes = self.settings.disk_reserve.unwrap_or(store.reserve_bytes);
        Ok(store)
    }

    /// The servers on this machine's loopback that lead to the bucket or the database.
    pub fn loopback_servers(&self) -> Vec<SocketAddr> {
        let urls = SERVERS.into_iter().filter_map(variable).chain(self.settings.proxy.clone());
        let urls = urls.chain(self.database.as_ref().map(|url| url.expose().into()));
        let address = |text: String| {
            let url = Url::parse(&text).ok()?;
            let ip = match url.host_str()? {
                "localhost" => Ipv4Addr::LOCALHOST.into(),
                host => host.trim_matches(['[', ']']).parse().ok()?,
            };
            Some(SocketAddr::new(ip, url.port_or_known_default().unwrap_or(POSTGRES_PORT)))
                .filter(|address| address.ip().is_loopback())
        };
        urls.filter_map(address).collect()
    }

    /// The master key, checked against the bucket. It is made if neither has one.
    pub async fn master_key(&self) -> Result<String> {
        self.home.create()?;
        Ok(self.open_bucket()?.master_key(&self.key_file).await?)
    }

    /// Fails unless the bucket does all that a store asks and, if it has a key, this home has the same.
    pub async fn probe_bucket(&self) -> Result<()> {
        let bucket = self.open_bucket()?;
        bucket.verify_key(&self.key_file).await?;
        Ok(bucket.try_out().await?)
    }

    fn export_mark(&self) -> PathBuf {
        self.home.path().join("key-exported")
    }

    /// Notes that the operator has a copy of the key.
    pub fn key_was_exported(&self) -> Result<()> {
        write_private(&self.export_mark(), b"")
    }

    /// A warning, for as long as the only known copy of an encrypted bucket's key is in the home.
    pub fn key_warning(&self) -> Option<String> {
        let only_here = self.key_file.starts_with(self.home.path()) && !self.export_mark().exists();
        (self.has_remote_bucket() && only_here).then(|| {
            format!(
                "nothing in the bucket can be read without {}: keep the output of `slipway store key export` somewhere else",
                self.key_file.display()
            )
        })
    }

    /// Makes the key in `file` this home's. Another that was there is kept beside it.
    pub(crate) fn install_key(&self, file: &Path) -> Result<()> {
        let key = std::fs::read_to_string(file).map_err(Error::file("reading", file))?;
        match read_if_present(&self.key_file)? {
            Some(own) if own.trim().eq_ignore_ascii_case(key.trim()) => return Ok(()),
            Some(_) if !self.key_file.starts_with(self.home.path()) => {
                let message =
                    format!("SLIPWAY_KEY_FILE names {}, which holds another key", self.key_file.display());
                return Err(Error::conflict("other_key", message));
            }
            Some(own) => {
                write_private(&self.key_file.with_extension(crate::ids::hex::<4>("former-")), own.as_bytes())?
            }
            None => {}
        }
        write_private(&self.key_file, key.as_bytes())?;
        self.key_was_exported()
    }

    /// Checks that a store could be copied to `destination`. It makes no request.
    pub fn check_destination(&self, destination: &str) -> Result<Bucket> {
        if destination.trim_end_matches('/') == self.bucket.trim_end_matches('/') {
            let message =
                format!("SLIPWAY_BUCKET is already {destination}: set it to where the store is now");
            return Err(Error::invalid("same_bucket", message));
        } else if self.database.is_none() && !self.home.database().exists() {
            return Err(Error::invalid(
                "no_store",
                format!("{} has no store to move", self.home.path().display()),
            ));
        }
        self.bucket_at(destination)
    }

    /// Copies the store to another bucket, and retires this one. No daemon may run meanwhile.
    pub async fn move_store(&self, destination: &str, progress: impl FnMut(u64, u64) + Send) -> Result<()> {
        let bucket = self.check_destination(destination)?;
        let database = database::open(self).await?;
        let _alone = match &self.database {
            Some(url) => Some(database::Exclusive::take(self, url).await?),
            None => None,
        };
        let store = Store::open(self.store()?, Arc::new(SqlCatalog::new(database.clone()))).await?;
        recovery::refuse_old_database(&store, &database).await?;
        store.copy_to(bucket, progress).await?;
        store.retire(destination).await?;
        store.close().await;
        database.close().await;
        Ok(())
    }
}
