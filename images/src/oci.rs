//! The JSON documents of the OCI image specification, as far as slipway reads them. Docker's have the same
//! fields.

use std::fmt;
use std::io::{self, Read};

use aws_lc_rs::digest;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Defaults;
use crate::built_in::SYSTEM_PATH;
use crate::error::{Error, bad, shown};

/// Registries refuse manifests over 4 MiB too.
pub(crate) const MAX_DOCUMENT: u64 = 4 << 20;
/// How deep indexes may nest.
pub(crate) const MAX_DEPTH: usize = 4;
const MAX_LAYERS: usize = 1000;

/// `sha256:` or `sha512:`, and the right number of hex digits. Safe in a path or a URL.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Digest(String);

impl TryFrom<String> for Digest {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        match text.split_once(':') {
            Some((name, hex))
                if matches!((name, hex.len()), ("sha256", 64) | ("sha512", 128))
                    && hex.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f')) =>
            {
                Ok(Self(text))
            }
            _ => Err(bad(format!("{:?} is not a sha256 or sha512 digest", shown(text.as_bytes())))),
        }
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Digest {
    pub(crate) fn of(bytes: &[u8]) -> Self {
        Self(format!("sha256:{}", hex::encode(digest::digest(&digest::SHA256, bytes))))
    }

    /// Where an OCI layout keeps the blob.
    pub(crate) fn path(&self) -> String {
        format!("blobs/{}", self.0.replace(':', "/"))
    }

    /// Lets `consume` read some of the input, and then fails unless all of it has this digest.
    pub(crate) fn verify<T>(
        &self,
        input: impl Read,
        consume: impl FnOnce(&mut dyn Read) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let algorithm = if self.0.starts_with("sha256") { &digest::SHA256 } else { &digest::SHA512 };
        let mut input = Hashed { input, hash: digest::Context::new(algorithm) };
        let result = consume(&mut input);
        let whole = io::copy(&mut input.by_ref().take(crate::MAX_IMAGE_BYTES), &mut io::sink());
        if whole.is_err() || !self.0.ends_with(&hex::encode(input.hash.finish())) {
            return Err(bad(format!("the image is damaged: its part {self} does not have that digest")));
        }
        result
    }
}

struct Hashed<R> {
    input: R,
    hash: digest::Context,
}

impl<R: Read> Read for Hashed<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.input.read(buffer).inspect(|&read| self.hash.update(&buffer[..read]))
    }
}

#[derive(Clone, Deserialize)]
pub(crate) struct Descriptor {
    pub(crate) digest: Digest,
    pub(crate) size: u64,
    platform: Option<Platform>,
}

#[derive(Clone, Deserialize)]
struct Platform {
    #[serde(default)]
    os: String,
    #[serde(default)]
    architecture: String,
    variant: Option<String>,
}

impl Platform {
    fn is_ours(&self) -> bool {
        matches!(&*self.os, "linux" | "") && matches!(&*self.architecture, "amd64" | "")
    }

    fn name(&self) -> String {
        shown(format!("{}/{}", self.os, self.architecture).as_bytes()).escape_debug().to_string()
    }
}

pub(crate) enum Manifest {
    /// An index, reduced to its entry for this platform.
    Index(Descriptor),
    Image {
        config: Descriptor,
        layers: Vec<Descriptor>,
    },
}

impl Manifest {
    pub(crate) fn parse(input: impl Read) -> Result<Self, Error> {
        #[derive(Deserialize)]
        struct Document {
            manifests: Option<Vec<Descriptor>>,
            config: Option<Descriptor>,
            layers: Option<Vec<Descriptor>>,
        }
        match json("manifest", input)? {
            Document { manifests: Some(manifests), .. } => choose(&manifests).map(Self::Index),
            Document { config: Some(config), layers: Some(layers), .. } => {
                check_layer_count(layers.len()).map(|()| Self::Image { config, layers })
            }
            _ => Err(bad("the image's manifest is neither OCI's nor Docker's schema 2")),
        }
    }
}

pub(crate) fn check_layer_count(count: usize) -> Result<(), Error> {
    if count > MAX_LAYERS {
        return Err(bad(format!("the image has {count} layers, and the limit is {MAX_LAYERS}")));
    }
    Ok(())
}

/// Of several builds for amd64, takes the one that asks least of the CPU.
fn choose(manifests: &[Descriptor]) -> Result<Descriptor, Error> {
    let variant = |entry: &Descriptor| entry.platform.as_ref().and_then(|platform| platform.variant.clone());
    let ours = || manifests.iter().filter(|entry| entry.platform.as_ref().is_none_or(Platform::is_ours));
    let Some(chosen) = ours().min_by_key(|entry| variant(entry)) else {
        let others: Vec<_> = manifests.iter().flat_map(|entry| &entry.platform).take(10).collect();
        let others: Vec<_> = others.into_iter().map(Platform::name).collect();
        return Err(bad(format!("the image is not built for linux/amd64, but for [{}]", others.join(", "))));
    };
    if ours().any(|other| other.digest != chosen.digest && variant(other) == variant(chosen)) {
        return Err(several_images());
    }
    Ok(chosen.clone())
}

pub(crate) fn several_images() -> Error {
    bad("there are several images in it: give one alone")
}

pub(crate) fn too_deep() -> Error {
    bad(format!("the image's indexes nest more than {MAX_DEPTH} deep"))
}

#[derive(Deserialize)]
pub(crate) struct Config {
    #[serde(flatten)]
    platform: Platform,
    config: Option<Execution>,
    pub(crate) rootfs: RootFs,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Execution {
    user: Option<String>,
    env: Option<Vec<String>>,
    working_dir: Option<String>,
}

#[derive(Deserialize)]
pub(crate) struct RootFs {
    /// Of the layers once decompressed.
    pub(crate) diff_ids: Vec<Digest>,
}

impl Config {
    pub(crate) fn defaults(self) -> Result<Defaults, Error> {
        if !self.platform.is_ours() {
            return Err(bad(format!("the image is built for {}, not linux/amd64", self.platform.name())));
        }
        let Execution { user, env, working_dir } = self.config.unwrap_or_default();
        let mut defaults = plain_defaults();
        if let Some(user) = user.filter(|user| !user.is_empty()) {
            defaults.user = user;
        }
        defaults.cwd += working_dir.unwrap_or_default().trim_start_matches('/');
        let env = env.unwrap_or_default();
        if env.iter().chain([&defaults.user, &defaults.cwd]).any(|text| text.contains('\0')) {
            return Err(bad("the image's ENV, USER or WORKDIR contains a NUL byte"));
        }
        let variables = env.iter().filter_map(|line| line.split_once('=')).filter(|pair| !pair.0.is_empty());
        if variables.clone().any(|(name, _)| name == "PATH") {
            defaults.env.clear();
        }
        defaults.env.extend(variables.map(|(name, value)| (name.to_owned(), value.to_owned())));
        Ok(defaults)
    }
}

/// For an image that says nothing, as in Docker.
pub(crate) fn plain_defaults() -> Defaults {
    Defaults { user: "0".into(), cwd: "/".into(), env: vec![("PATH".into(), SYSTEM_PATH.into())] }
}

pub(crate) fn json<T: DeserializeOwned>(what: &str, input: impl Read) -> Result<T, Error> {
    serde_json::from_reader(io::BufReader::new(input.take(MAX_DOCUMENT))).map_err(|error| {
        bad(format!("the image's {what} is not valid: {}", shown(error.to_string().as_bytes())))
    })
}
