//! The master key, the domains' keys that it wraps, and small sealed objects.
//!
//! The bucket holds a check of the master key from its first use on. So a wrong key is named as such, and a
//! lost key file is never replaced by a new one.

use std::collections::HashMap;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::{Bucket, Store, blocking, publish};
use crate::format::ids::random;
use crate::format::seal::{Key, Seal};
use crate::format::{CUT_SHORT, Magic, Malformed, after_preamble, ensure, preamble};
use crate::{Domain, Error, PackId, Result};

const MAGIC: &Magic = b"SWSEAL";
const CHECK: &str = "keys/check";

/// A preamble, whether it is encrypted, a random label, then the sealed bytes. The seal is bound to the name.
pub(super) fn wrap(key: Option<&Key>, name: &str, bytes: &[u8]) -> Bytes {
    let label = random();
    let sealed = Seal::new(key, name.as_bytes()).close(label, bytes.into());
    [&preamble(MAGIC)[..], &[key.is_some().into()], &label, &sealed].concat().into()
}

pub(super) fn is_encrypted(wrapped: &[u8]) -> Result<bool, Malformed> {
    after_preamble(MAGIC, wrapped)?.first().map(|&flag| flag != 0).ok_or(CUT_SHORT)
}

pub(super) fn unwrap(key: Option<&Key>, name: &str, wrapped: &[u8]) -> Result<Vec<u8>, Malformed> {
    ensure(is_encrypted(wrapped)? == key.is_some(), "it is not encrypted as the store is")?;
    let (label, sealed) = after_preamble(MAGIC, wrapped)?[1..].split_first_chunk().ok_or(CUT_SHORT)?;
    Ok(Seal::new(key, name.as_bytes()).open(*label, sealed)?.into_owned())
}

pub(super) struct Keys {
    bucket: Bucket,
    file: PathBuf,
    pub(super) encrypt_all: bool,
    master: OnceCell<Key>,
    /// All who want a key at once share one request.
    domains: Mutex<HashMap<Domain, Arc<OnceCell<Key>>>>,
}

/// What to do about a domain that has no key.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum IfAbsent {
    Make,
    Fail,
}

impl Keys {
    pub(super) fn new(bucket: Bucket, file: PathBuf, encrypt: bool) -> Self {
        let encrypt_all = encrypt || bucket.is_remote();
        Self { bucket, file, encrypt_all, master: OnceCell::new(), domains: Mutex::default() }
    }

    async fn master(&self) -> Result<&Key> {
        self.master.get_or_try_init(|| self.load_master()).await
    }

    async fn load_master(&self) -> Result<Key> {
        let check = self.bucket.get(CHECK).await?;
        let (path, known) = (self.file.clone(), check.is_some());
        let key = blocking(move || read_key(path, known)).await?;
        let check = match check {
            Some(check) => check,
            None => self.bucket.create(CHECK, wrap(Some(&key), CHECK, &[])).await?,
        };
        is_encrypted(&check).map_err(|problem| Error::malformed(CHECK, problem))?;
        unwrap(Some(&key), CHECK, &check).map(|_| key).map_err(|_| Error::WrongKey(self.file.clone()))
    }

    /// Whether the bucket has ever been given one.
    pub(super) async fn has_master(&self) -> Result<bool> {
        Ok(self.bucket.size(CHECK).await?.is_some())
    }

    /// The key of small objects, if they are encrypted.
    pub(super) async fn for_records(&self) -> Result<Option<&Key>> {
        Ok(if self.encrypt_all { Some(self.master().await?) } else { None })
    }

    pub(super) fn encrypts(&self, domain: Domain) -> bool {
        self.encrypt_all || domain.is_secret()
    }

    pub(super) async fn seal(&self, domain: Domain, pack: PackId, if_absent: IfAbsent) -> Result<Seal> {
        let key = if self.encrypts(domain) { Some(self.domain(domain, if_absent).await?) } else { None };
        Ok(Seal::new(key.as_ref(), &pack.0))
    }

    async fn domain(&self, domain: Domain, if_absent: IfAbsent) -> Result<Key> {
        let key = self.domains.lock().entry(domain).or_default().clone();
        key.get_or_try_init(|| self.load_domain(domain, if_absent)).await.copied()
    }

    async fn load_domain(&self, domain: Domain, if_absent: IfAbsent) -> Result<Key> {
        let name = format!("keys/{domain}");
        let (master, wrapped) = tokio::try_join!(self.master(), self.bucket.get(&name))?;
        let wrapped = match wrapped {
            Some(wrapped) => wrapped,
            None if if_absent == IfAbsent::Fail => return Err(Error::Missing { object: name }),
            None => self.bucket.create(&name, wrap(Some(master), &name, &random::<32>())).await?,
        };
        let key = unwrap(Some(master), &name, &wrapped).and_then(|key| key.try_into().map_err(|_| CUT_SHORT));
        key.map_err(|problem| Error::malformed(name, problem))
    }
}

fn read_key(path: PathBuf, bucket_has_one: bool) -> Result<Key> {
    let text = match std::fs::read_to_string(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound && bucket_has_one => {
            return Err(Error::MissingKey(path));
        }
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            let text = hex::encode(random::<32>()) + "\n";
            publish(&path, text.as_bytes()).map_err(Error::file("writing the master key to", &path))?;
            tracing::warn!(path = %path.display(), "made a master key: without a copy, what it encrypts is lost with this host");
            text
        }
        text => text.map_err(Error::file("reading the master key from", &path))?,
    };
    let key = hex::FromHex::from_hex(text.trim());
    key.map_err(|_| Error::Invalid(format!("{} does not hold a master key of 64 hex digits", path.display())))
}

impl Bucket {
    /// Checks the key in `file` against this bucket, if the bucket has ever been given one. It changes nothing.
    pub async fn verify_key(&self, file: &std::path::Path) -> Result<()> {
        if self.size(CHECK).await?.is_some() {
            self.master_key(file).await?;
        }
        Ok(())
    }

    /// The master key in `file` as 64 hex digits, checked against this bucket. It is made if neither has one.
    pub async fn master_key(&self, file: &std::path::Path) -> Result<String> {
        Keys::new(self.clone(), file.into(), true).load_master().await.map(hex::encode)
    }
}

impl Store {
    /// The master key as 64 hex digits, checked against the bucket.
    pub async fn export_key(&self) -> Result<String> {
        Ok(hex::encode(self.0.keys.master().await?))
    }
}
