//! How a daemon is set up: `SLIPWAY_*` variables, and the home's `config.toml`.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::home::{self, Home, variable};
use crate::{DatabaseUrl, Error, Result, units};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Default, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Hypervisor {
    /// KVM if the CPU has virtualization, else the emulated host.
    #[default]
    Auto,
    Kvm,
    Emulated,
    /// Storage and the API only.
    None,
}

impl Hypervisor {
    pub fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Kvm => "kvm",
            Self::Emulated => "emulated",
            Self::None => "none",
        }
    }
}

/// The contents of `config.toml`.
#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// Where the API listens. The default is a free loopback port, which the home then keeps.
    pub listen: Option<SocketAddr>,
    /// Lets the API listen beyond loopback, where tokens cross the network in the clear.
    pub insecure_http: bool,
    /// TLS, and the rate of requests.
    pub api: crate::teams::ApiSettings,
    /// Prices and plans.
    pub billing: crate::teams::Billing,
    /// The URL of an HTTP proxy, for image builds, the bucket and guests.
    pub proxy: Option<String>,
    /// Certificate authorities in PEM, trusted beside the system's. A relative path starts at the home.
    pub ca_file: Option<PathBuf>,
    /// The Debian mirror that images are built from, and that their guests then use.
    pub mirror: Option<String>,
    /// What guests may reach.
    pub network: slipway_net::Settings,
    /// This host among others.
    pub fleet: crate::fleet::FleetSettings,
    /// Public URLs.
    pub hosting: crate::Hosting,
    /// How often a changed disk is saved.
    #[serde(deserialize_with = "units::duration")]
    pub save_every: Duration,
    /// How long snapshots and stopped sandboxes are kept.
    pub keep: crate::retention::Retention,
    /// How many restored machines wait, for each template in recent use.
    pub spares: usize,
    /// Host memory that starts leave free. The default is a twentieth of the host's, and at least 512 MiB.
    #[serde(deserialize_with = "units::size")]
    pub memory_reserve: Option<u64>,
    /// The size of the emulated host. The default is half this machine's memory.
    #[serde(deserialize_with = "units::size")]
    pub emulated_memory: Option<u64>,
    /// The bound on the cache of blocks. The default is 32 GiB.
    #[serde(deserialize_with = "units::size")]
    pub cache_size: Option<u64>,
    /// A disk is saved early at half of this unsaved, and its writes wait at all of it. The default is 16 GiB.
    #[serde(deserialize_with = "units::size")]
    pub unsaved_limit: Option<u64>,
    /// Set aside on the host's disk, for a save or a collection that finds it full. The default is 128 MiB.
    #[serde(deserialize_with = "units::size")]
    pub disk_reserve: Option<u64>,
    /// How long after a delete, or the end of a snapshot's life, its blocks are collected.
    #[serde(deserialize_with = "units::duration")]
    pub collect_after: Duration,
    /// Lets S3 be reached with the machine's own credentials, when no access key is set.
    pub instance_credentials: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            listen: None,
            insecure_http: false,
            api: Default::default(),
            billing: Default::default(),
            proxy: None,
            ca_file: None,
            mirror: None,
            network: Default::default(),
            fleet: Default::default(),
            hosting: Default::default(),
            save_every: Duration::from_secs(60),
            keep: Default::default(),
            spares: 2,
            memory_reserve: None,
            emulated_memory: None,
            cache_size: None,
            unsaved_limit: None,
            disk_reserve: None,
            collect_after: Duration::from_secs(300),
            instance_credentials: false,
        }
    }
}

#[derive(Debug)]
pub struct Config {
    pub home: Home,
    pub cache: PathBuf,
    pub hypervisor: Hypervisor,
    /// An absolute path, or `s3://bucket/prefix`.
    pub bucket: String,
    /// Without one, the state is in SQLite in the home.
    pub database: Option<DatabaseUrl>,
    pub key_file: PathBuf,
    pub settings: Settings,
}

impl Config {
    pub fn from_environment() -> Result<Self> {
        let home = Home::from_environment()?;
        let path_or = |value: Option<String>, default: &str| {
            value.map_or_else(|| Ok(home.path().join(default)), |path| home::absolute(Path::new(&path)))
        };
        let bucket = match variable("SLIPWAY_BUCKET") {
            Some(url) if url.contains("://") => url,
            folder => path_or(folder, "bucket")?.to_string_lossy().into_owned(),
        };
        Ok(Self {
            cache: home::absolute(&slipway_images::default_cache()?)?,
            hypervisor: hypervisor()?,
            bucket,
            database: variable("SLIPWAY_DATABASE").map(|url| url.parse()).transpose()?,
            key_file: path_or(variable("SLIPWAY_KEY_FILE"), "key")?,
            settings: settings(&home.settings())?,
            home,
        })
    }

    /// The variables from which another process reads the same configuration, whatever its working folder.
    pub fn environment(&self) -> Vec<(String, String)> {
        let text = |path: &Path| path.to_string_lossy().into_owned();
        let own = [
            ("SLIPWAY_HOME", text(self.home.path())),
            ("SLIPWAY_CACHE", text(&self.cache)),
            ("SLIPWAY_HYPERVISOR", self.hypervisor.name().to_owned()),
            ("SLIPWAY_BUCKET", self.bucket.clone()),
            ("SLIPWAY_KEY_FILE", text(&self.key_file)),
        ];
        let database = self.database.iter().map(|url| ("SLIPWAY_DATABASE", url.expose().to_owned()));
        let passed = ["AWS_", "PG", "SLIPWAY_LOG"].into_iter().flat_map(variables_starting);
        own.into_iter().chain(database).map(|(name, value)| (name.to_owned(), value)).chain(passed).collect()
    }

    /// The kernels and images that the home has taken, and the shared cache that it uses until then.
    pub fn editions(&self) -> slipway_images::Editions {
        let Settings { proxy, ca_file, mirror, .. } = &self.settings;
        let settings = slipway_images::Settings {
            proxy: proxy.clone(),
            ca_file: ca_file.clone(),
            mirror: mirror.clone(),
            resolver: self.resolver(),
        };
        slipway_images::Editions::new(
            self.home.editions(),
            slipway_images::Images::new(&self.cache, settings),
        )
    }
}

pub(crate) fn variables_starting(prefix: &str) -> impl Iterator<Item = (String, String)> {
    let text = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
        Some((name.into_string().ok()?, value.into_string().ok()?))
    };
    std::env::vars_os().filter_map(text).filter(move |(name, _)| name.starts_with(prefix))
}

fn hypervisor() -> Result<Hypervisor> {
    let Some(name) = variable("SLIPWAY_HYPERVISOR") else { return Ok(Hypervisor::Auto) };
    let known = [Hypervisor::Auto, Hypervisor::Kvm, Hypervisor::Emulated, Hypervisor::None];
    known.into_iter().find(|known| name.eq_ignore_ascii_case(known.name())).ok_or_else(|| Error::Settings {
        path: "SLIPWAY_HYPERVISOR".into(),
        problem: format!("{name:?} is not one of auto, kvm, emulated and none"),
    })
}

fn settings(file: &Path) -> Result<Settings> {
    let refuse = |problem: String| Error::Settings { path: file.display().to_string(), problem };
    let text = home::read_if_present(file)?.unwrap_or_default();
    let mut settings: Settings =
        toml::from_str(&text).map_err(|error| refuse(error.to_string().trim_end().into()))?;
    settings.ca_file = settings.ca_file.map(|path| file.with_file_name("").join(path));
    if settings.save_every < Duration::from_secs(1) {
        return Err(refuse("save_every must be at least 1s".into()));
    }
    for (name, size) in [("cache_size", settings.cache_size), ("unsaved_limit", settings.unsaved_limit)] {
        if size.is_some_and(|size| size < units::MIB) {
            return Err(refuse(format!("{name} must be at least 1M")));
        }
    }
    Ok(settings)
}
