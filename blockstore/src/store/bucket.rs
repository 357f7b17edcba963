//! A folder or an S3 prefix, through one interface: get, ranged get, put, create, list and delete.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::TryStreamExt;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Setting};
use object_store::client::DnsResolver;
use object_store::local::LocalFileSystem;
use object_store::prefix::PrefixStore;
use object_store::{
    Certificate, ClientOptions, GetOptions, ObjectStore, ObjectStoreExt, PutMode, PutPayload, RetryConfig,
};

use super::activity::{Operation, RequestCounts};
use crate::files::Files;
use crate::{Error, Event, Result};

/// Where packs, keys and records are kept.
#[derive(Clone)]
pub struct Bucket {
    objects: Arc<dyn ObjectStore>,
    folder: Option<PathBuf>,
    remote: bool,
    files: Files,
    pub(super) requests: Arc<RequestCounts>,
}

/// How a remote bucket is reached, beside what the `AWS_*` variables say.
#[derive(Debug, Default, Clone)]
pub struct Access {
    /// Without an access key, ask the machine's metadata service or its container's for credentials.
    pub instance_credentials: bool,
    /// The URL of an HTTP proxy.
    pub proxy: Option<String>,
    /// Certificate authorities in PEM, trusted beside the system's.
    pub ca_file: Option<PathBuf>,
    /// Looks names up in place of the system.
    pub resolver: Option<Arc<dyn DnsResolver>>,
}

impl Access {
    fn client(&self) -> Result<ClientOptions> {
        // An endpoint is plain HTTP only if its URL says so, and every object is encrypted.
        let mut client = ClientOptions::new().with_allow_http(true).with_timeout(Duration::from_secs(300));
        if let Some(proxy) = &self.proxy {
            client = client.with_proxy_url(proxy);
        }
        client = self.resolver.iter().cloned().fold(client, ClientOptions::with_dns_resolver);
        let Some(file) = &self.ca_file else { return Ok(client) };
        let pem = std::fs::read(file).map_err(Error::file("reading certificate authorities from", file))?;
        let found = Certificate::from_pem_bundle(&pem).ok().filter(|found| !found.is_empty());
        let found =
            found.ok_or_else(|| Error::Invalid(format!("{} holds no PEM certificate", file.display())))?;
        Ok(found.into_iter().fold(client, ClientOptions::with_root_certificate))
    }
}

fn failed(action: &'static str, name: &str) -> impl FnOnce(object_store::Error) -> Error {
    move |source| match source {
        object_store::Error::NotFound { .. } if action == "reading" => Error::Missing { object: name.into() },
        source => Error::Bucket { action, object: name.into(), source: source.into() },
    }
}

/// A guest may be waiting, so a reply that hangs is given up long before an upload would be. One that is only slow is
/// not: with many at once on a narrow link, none would ever end.
async fn unless_silent<T>(step: impl Future<Output = object_store::Result<T>>) -> object_store::Result<T> {
    let heard = tokio::time::timeout(Duration::from_secs(10), step).await;
    heard.unwrap_or_else(|late| Err(object_store::Error::Generic { store: "bucket", source: late.into() }))
}

/// Whether a ranged read was answered in full, but not with that range. Any other failure counts as an outage,
/// which is the safer mistake. The library has no public kind for this.
fn is_wrong_answer(error: &object_store::Error) -> bool {
    let object_store::Error::Generic { store, source } = error else { return false };
    *store == "GetResult" || source.to_string().starts_with("Received non-partial response")
}

impl Bucket {
    /// A folder, which is made if it is not there.
    pub fn folder(path: &Path) -> Result<Self> {
        if !path.is_dir() {
            let made = std::fs::create_dir_all(path).and_then(|()| super::sync_parent(path));
            made.map_err(Error::file("making the bucket's folder", path))?;
        }
        let objects = LocalFileSystem::new_with_prefix(path).map_err(failed("opening", "the folder"))?;
        Ok(Self { folder: Some(path.into()), ..Self::custom(Arc::new(objects.with_fsync(true)), false) })
    }

    /// A folder, or `s3://bucket/prefix` set up by the `AWS_*` entries of `vars`. Without an access key among
    /// them it refuses, unless `access` allows instance credentials.
    pub fn open(
        location: &str,
        vars: impl IntoIterator<Item = (String, String)>,
        access: &Access,
    ) -> Result<Self> {
        let invalid =
            |why: &dyn std::fmt::Display| Error::Invalid(format!("cannot use the bucket {location}: {why}"));
        let (name, prefix) = match location.split_once("://") {
            None => return Self::folder(Path::new(location)),
            Some(("s3", rest)) if !rest.is_empty() => rest.split_once('/').unwrap_or((rest, "")),
            Some(_) => return Err(invalid(&"give a folder or s3://BUCKET/PREFIX")),
        };
        // Reads retry above this, and a save is queued for later, so a request gives up soon.
        let retry =
            RetryConfig { max_retries: 4, retry_timeout: Duration::from_secs(5), ..Default::default() };
        let mut builder = AmazonS3Builder::new().with_client_options(access.client()?).with_retry(retry);
        for (key, value) in
            vars.into_iter().filter(|(key, value)| key.starts_with("AWS_") && !value.is_empty())
        {
            if let Ok(setting) = key.to_ascii_lowercase().parse() {
                builder = builder.with_config(setting, value);
            }
        }
        let has = |setting| builder.get_config_value(&setting).is_some();
        if !(access.instance_credentials || has(Setting::AccessKeyId) && has(Setting::SecretAccessKey)) {
            return Err(invalid(
                &"set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or turn on instance_credentials",
            ));
        }
        let builder = builder.with_bucket_name(name).with_disable_bulk_delete(true);
        let s3 = builder.build().map_err(|error| invalid(&error))?;
        Ok(Self::custom(Arc::new(PrefixStore::new(s3, prefix)), true))
    }

    /// Any object store. A `remote` one is encrypted.
    pub fn custom(objects: Arc<dyn ObjectStore>, remote: bool) -> Self {
        Self { objects, folder: None, remote, files: Files::default(), requests: Arc::default() }
    }

    pub fn is_remote(&self) -> bool {
        self.remote
    }

    pub(super) fn watched(&self, files: Files) -> Self {
        Self { files, ..self.clone() }
    }

    /// The file of an object, in a folder bucket.
    pub(super) fn path(&self, name: &str) -> Option<PathBuf> {
        self.folder.as_ref().map(|folder| folder.join(name))
    }

    /// A whole object, or `None` if it is not there.
    pub(super) async fn get(&self, name: &str) -> Result<Option<Bytes>> {
        let reply = async { self.objects.get(&name.into()).await?.bytes().await }.await;
        match self.requests.count(Operation::Get, reply) {
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            bytes => bytes.map(Some).map_err(failed("reading", name)),
        }
    }

    pub(super) async fn get_range(&self, name: &str, range: Range<u64>) -> Result<Bytes> {
        if range.is_empty() {
            return Ok(Bytes::new());
        }
        let reply = self.read(name, range.clone()).await;
        match self.requests.count(Operation::Get, reply).map_err(failed("reading", name)) {
            Err(Error::Bucket { source, .. }) if is_wrong_answer(&source) => Err(Error::Damaged {
                what: name.into(),
                problem: "the bucket answers with other bytes than were asked for",
            }),
            // Stores refuse a range past the end in many ways. Only its size tells that from an outage.
            Err(Error::Bucket { .. }) if self.is_shorter(name, range.end).await => {
                Err(Error::malformed(name, crate::format::CUT_SHORT))
            }
            reply => reply,
        }
    }

    async fn read(&self, name: &str, range: Range<u64>) -> object_store::Result<Bytes> {
        let (path, len) = (name.into(), (range.end - range.start) as usize);
        let options = GetOptions { range: Some(range.into()), ..Default::default() };
        let reply = unless_silent(self.objects.get_opts(&path, options)).await?;
        if self.folder.is_some() {
            return reply.bytes().await;
        }
        let (mut chunks, mut bytes) = (reply.into_stream(), Vec::with_capacity(len));
        while bytes.len() <= len
            && let Some(chunk) = unless_silent(chunks.try_next()).await?
        {
            bytes.extend_from_slice(&chunk);
        }
        Ok(bytes.into())
    }

    async fn is_shorter(&self, name: &str, len: u64) -> bool {
        let size = tokio::time::timeout(Duration::from_secs(1), self.size(name)).await;
        matches!(size, Ok(Ok(Some(size))) if size < len)
    }

    /// An object's size, or `None` if it is not there.
    pub(super) async fn size(&self, name: &str) -> Result<Option<u64>> {
        match self.requests.count(Operation::Head, self.objects.head(&name.into()).await) {
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            meta => meta.map(|meta| Some(meta.size)).map_err(failed("reading", name)),
        }
    }

    pub(super) async fn put(&self, name: &str, parts: impl IntoIterator<Item = Bytes>) -> Result<()> {
        self.write(name, parts.into_iter().collect(), PutMode::Overwrite)
            .await
            .map_err(failed("writing", name))
    }

    /// Writes an object unless it exists, and gives whichever bytes it then has.
    pub(super) async fn create(&self, name: &str, bytes: Bytes) -> Result<Bytes> {
        match self.write(name, bytes.clone().into(), PutMode::Create).await {
            Err(object_store::Error::AlreadyExists { .. }) => {
                self.get(name).await?.ok_or_else(|| Error::Missing { object: name.into() })
            }
            written => written.map(|()| bytes).map_err(failed("writing", name)),
        }
    }

    async fn write(&self, name: &str, payload: PutPayload, mode: PutMode) -> object_store::Result<()> {
        self.files.saw(Event::Bucket);
        self.requests
            .count(Operation::Put, self.objects.put_opts(&name.into(), payload, mode.into()).await)?;
        self.files.saw(Event::Bucket);
        Ok(())
    }

    /// Deletes an object, if it is there.
    pub(super) async fn delete(&self, name: &str) -> Result<()> {
        self.files.saw(Event::Bucket);
        match self.requests.count(Operation::Delete, self.objects.delete(&name.into()).await) {
            Ok(()) | Err(object_store::Error::NotFound { .. }) => self.files.saw(Event::Bucket),
            Err(error) => return Err(failed("deleting", name)(error)),
        }
        Ok(())
    }

    /// The names and sizes of the objects under a folder, in order.
    pub(super) async fn list(&self, folder: &str) -> Result<Vec<(String, u64)>> {
        let listed = self.objects.list(Some(&folder.into())).map_ok(|meta| (meta.location.into(), meta.size));
        let listed = self.requests.count(Operation::List, listed.try_collect().await);
        let mut listed: Vec<_> = listed.map_err(failed("listing", folder))?;
        listed.sort();
        Ok(listed)
    }
}

impl std::fmt::Debug for Bucket {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Bucket({})", self.objects)
    }
}
