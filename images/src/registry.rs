//! Downloads an image from a registry (the OCI distribution specification) into a tar of an OCI layout.
//!
//! A registry chooses where its redirects and its token service are, so every address that is connected to
//! is first put to the caller. Credentials go only to the registry and its token service.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::future::BoxFuture;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::header::{ACCEPT, HeaderName, LOCATION, WWW_AUTHENTICATE};
use reqwest::{Certificate, Client, Proxy, Response, StatusCode, Url, redirect};
use serde::Deserialize;
use serde_json::{Value, json};
use slipway_net::Resolver;
use tokio::fs::File;
use tokio::io::{AsyncWriteExt, BufWriter};

use crate::error::{At, Error, bad, shown};
use crate::oci::{self, Digest, Manifest};
use crate::progress::Task;
use crate::reference::{self, Reference};
use crate::{MAX_IMAGE_BYTES, Settings};

const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json";
const MAX_REDIRECTS: usize = 8;
const SILENCE: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Credentials {
    pub username: String,
    pub password: String,
}

pub struct Pull {
    pub reference: Reference,
    pub credentials: Option<Credentials>,
    /// Whether an address may be connected to.
    pub permits: Box<dyn Fn(SocketAddr) -> BoxFuture<'static, bool> + Send + Sync>,
}

#[derive(Clone)]
enum Authorization {
    None,
    Basic(Credentials),
    Bearer(String),
}

pub(crate) async fn pull(pull: Pull, settings: &Settings, archive: &Path, task: &Task) -> Result<(), Error> {
    task.step("reading the manifest", 0);
    let wanted = pull.reference.digest.clone();
    let mut name = wanted.as_ref().map_or(pull.reference.tag.clone(), Digest::to_string);
    let mut registry = Registry::new(pull, settings)?;
    let file = File::create_new(archive).await.at("creating", archive)?;
    let mut tar = Tar { file: BufWriter::with_capacity(1 << 20, file), path: archive.to_owned(), length: 0 };
    tar.add("oci-layout", br#"{"imageLayoutVersion":"1.0.0"}"#).await?;

    let mut digest = wanted;
    for depth in 0..oci::MAX_DEPTH {
        let document = body(registry.get(&format!("manifests/{name}")).await?).await?;
        let own = digest.unwrap_or_else(|| Digest::of(&document));
        let manifest = own.verify(&document[..], |json| Manifest::parse(json))?;
        tar.add(&own.path(), &document).await?;
        if depth == 0 {
            let index = json!({"schemaVersion": 2, "manifests": [{"digest": own, "size": document.len()}]});
            tar.add("index.json", index.to_string().as_bytes()).await?;
        }
        match manifest {
            Manifest::Index(next) => (name, digest) = (next.digest.to_string(), Some(next.digest)),
            Manifest::Image { config, mut layers } => {
                let mut seen = HashSet::new();
                layers.push(config);
                layers.retain(|blob| seen.insert(blob.digest.clone()));
                download(&mut registry, &layers, &mut tar, task).await?;
                return tar.file.flush().await.at("writing", archive);
            }
        }
    }
    Err(oci::too_deep())
}

async fn download(
    registry: &mut Registry,
    blobs: &[oci::Descriptor],
    tar: &mut Tar,
    task: &Task,
) -> Result<(), Error> {
    let total = blobs.iter().fold(1, |total, blob| blob.size.saturating_add(total));
    if total > MAX_IMAGE_BYTES {
        return Err(bad(format!("the image is over the limit of {} GiB", MAX_IMAGE_BYTES >> 30)));
    }
    let (mut done, mut reported) = (0, None);
    for blob in blobs {
        let wrong_size =
            || bad(format!("the registry's {} is not the size that its manifest gives", blob.digest));
        let mut response = registry.get(&format!("blobs/{}", blob.digest)).await?;
        tar.begin(&blob.digest.path(), blob.size).await?;
        let end = done + blob.size;
        while let Some(chunk) = response.chunk().await.map_err(failed)? {
            done += chunk.len() as u64;
            if done > end {
                return Err(wrong_size());
            }
            tar.write(&chunk).await?;
            let percent = (done * 100 / total) as u8;
            if reported.replace(percent) != Some(percent) {
                task.step("downloading", percent);
            }
        }
        if done < end {
            return Err(wrong_size());
        }
    }
    Ok(())
}

struct Registry {
    pull: Pull,
    client: Client,
    vetted: Arc<Vetted>,
    has_proxy: bool,
    authorization: Authorization,
}

impl Registry {
    fn new(pull: Pull, settings: &Settings) -> Result<Self, Error> {
        let vetted = Arc::new(Vetted { resolver: settings.resolver.clone(), permitted: Mutex::default() });
        let mut client = Client::builder()
            .user_agent(concat!("slipway/", env!("CARGO_PKG_VERSION")))
            .redirect(redirect::Policy::none())
            .dns_resolver(vetted.clone())
            .connect_timeout(SILENCE)
            .read_timeout(SILENCE)
            .no_proxy();
        if let Some(device) = settings.resolver.device {
            client = client.interface(device);
        }
        if let Some(proxy) = settings.proxy.clone() {
            client =
                client.proxy(Proxy::custom(move |url| (!reference::is_loopback(url)).then(|| proxy.clone())));
        }
        if let Some(file) = &settings.ca_file {
            let pem = std::fs::read(file).at("reading", file)?;
            client = client.tls_certs_merge(Certificate::from_pem_bundle(&pem).map_err(failed)?);
        }
        let (client, has_proxy) = (client.build().map_err(failed)?, settings.proxy.is_some());
        Ok(Self { pull, client, vetted, has_proxy, authorization: Authorization::None })
    }

    /// Logs in when asked to, which happens again when a token expires.
    async fn get(&mut self, path: &str) -> Result<Response, Error> {
        let repository = &self.pull.reference.repository;
        let url = repository.join(&format!("./{path}")).map_err(|error| bad(error.to_string()))?;
        let mut response = self.follow(url.clone(), self.authorization.clone()).await?;
        if response.status() == StatusCode::UNAUTHORIZED && response.url().origin() == url.origin() {
            self.authorization = self.log_in(&header(&response, WWW_AUTHENTICATE)).await?;
            response = self.follow(url, self.authorization.clone()).await?;
        }
        self.successful(response).await
    }

    async fn log_in(&self, challenge: &str) -> Result<Authorization, Error> {
        let basic = self.pull.credentials.clone().map_or(Authorization::None, Authorization::Basic);
        if !challenge.to_ascii_lowercase().starts_with("bearer ") {
            return Ok(basic);
        }
        let parameter = |name: &str| challenge.split_once(&format!("{name}=\""))?.1.split('"').next();
        let realm = parameter("realm").and_then(|realm| Url::parse(realm).ok());
        let mut realm = realm.ok_or_else(|| Error::Registry("the registry names no token service".into()))?;
        realm
            .query_pairs_mut()
            .extend_pairs(parameter("service").map(|service| ("service", service)))
            .append_pair("scope", &format!("repository:{}:pull", self.pull.reference.name));

        #[derive(Deserialize)]
        struct Token {
            token: Option<String>,
            access_token: Option<String>,
        }
        let answer = body(self.successful(self.follow(realm, basic).await?).await?).await?;
        let token =
            serde_json::from_slice(&answer).ok().and_then(|all: Token| all.token.or(all.access_token));
        token
            .map(Authorization::Bearer)
            .ok_or_else(|| Error::Registry("the token service gave no token".into()))
    }

    async fn follow(&self, mut url: Url, mut authorization: Authorization) -> Result<Response, Error> {
        for _ in 0..=MAX_REDIRECTS {
            self.vet(&url).await?;
            let request = self.client.get(url.clone()).header(ACCEPT, MANIFEST_TYPES);
            let request = match &authorization {
                Authorization::None => request,
                Authorization::Basic(login) => request.basic_auth(&login.username, Some(&login.password)),
                Authorization::Bearer(token) => request.bearer_auth(token),
            };
            let response = request.send().await.map_err(failed)?;
            let next = url.join(&header(&response, LOCATION)).ok();
            let Some(next) = next.filter(|_| response.status().is_redirection()) else { return Ok(response) };
            if next.origin() != url.origin() {
                authorization = Authorization::None;
            }
            url = next;
        }
        Err(Error::Registry(format!("the registry redirected more than {MAX_REDIRECTS} times")))
    }

    async fn vet(&self, url: &Url) -> Result<(), Error> {
        let (host, port) = (reference::host(url), url.port_or_known_default().unwrap_or(0));
        if url.scheme() != "https" && self.pull.reference.repository.scheme() == "https" {
            return Err(Error::Registry(format!("the registry points to {host} without HTTPS")));
        }
        let addresses = match self.vetted.resolver.look_up(host).await {
            Ok(addresses) => addresses,
            // Behind a proxy, often only the proxy can look names up.
            Err(_) if self.has_proxy && !reference::is_loopback(url) => return Ok(()),
            Err(error) => return Err(Error::Registry(format!("looking up {host}: {error}"))),
        };
        let mut permitted = Vec::new();
        for address in addresses.into_iter().map(|ip| SocketAddr::new(ip, port)) {
            if (self.pull.permits)(address).await {
                permitted.push(address);
            }
        }
        if permitted.is_empty() {
            return Err(Error::Registry(format!("the operator has not opened {host}:{port} to image pulls")));
        }
        self.vetted.permitted.lock().expect("no holder panics").insert(host.to_owned(), permitted);
        Ok(())
    }

    async fn successful(&self, response: Response) -> Result<Response, Error> {
        let (status, reference) = (response.status(), &self.pull.reference);
        if status.is_success() {
            return Ok(response);
        }
        let said: Value =
            serde_json::from_slice(&body(response).await.unwrap_or_default()).unwrap_or_default();
        let said =
            said["errors"][0]["message"].as_str().map(|said| format!(" ({:?})", shown(said.as_bytes())));
        let advice = match (status, &self.pull.credentials) {
            (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN, None) => {
                ": check the name, or give credentials"
            }
            (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN, _) => ": check the name and the credentials",
            (StatusCode::NOT_FOUND, _) => ": check the name and the tag",
            _ => "",
        };
        let said = said.unwrap_or_default();
        Err(Error::Registry(format!("the registry answered {status} for {reference}{said}{advice}")))
    }
}

/// Answers with the addresses that were permitted, since a second look-up could give others.
struct Vetted {
    resolver: Resolver,
    permitted: Mutex<HashMap<String, Vec<SocketAddr>>>,
}

impl Resolve for Vetted {
    fn resolve(&self, name: Name) -> Resolving {
        let resolver = self.resolver.clone();
        let vetted = self.permitted.lock().expect("no holder panics").get(name.as_str()).cloned();
        Box::pin(async move {
            let addresses = match vetted {
                Some(addresses) => addresses,
                // Only the operator's proxy.
                None => resolver.look_up(name.as_str()).await?.into_iter().map(|ip| (ip, 0).into()).collect(),
            };
            Ok(Box::new(addresses.into_iter()) as Addrs)
        })
    }
}

fn header(response: &Response, name: HeaderName) -> String {
    response.headers().get(name).and_then(|value| value.to_str().ok()).unwrap_or_default().to_owned()
}

async fn body(mut response: Response) -> Result<Vec<u8>, Error> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(failed)? {
        body.extend(chunk);
        if body.len() as u64 > oci::MAX_DOCUMENT {
            return Err(Error::Registry("the registry sent a document of more than 4 MiB".into()));
        }
    }
    Ok(body)
}

/// A redirect's query can hold a signature, so only the host is named.
fn failed(error: reqwest::Error) -> Error {
    let host = error.url().map_or("the registry", Url::authority).to_owned();
    Error::Registry(format!("talking to {host}: {}", Error::chain(&error.without_url())))
}

struct Tar {
    file: BufWriter<File>,
    path: PathBuf,
    length: u64,
}

impl Tar {
    async fn add(&mut self, name: &str, contents: &[u8]) -> Result<(), Error> {
        self.begin(name, contents.len() as u64).await?;
        self.write(contents).await
    }

    async fn begin(&mut self, name: &str, size: u64) -> Result<(), Error> {
        let mut header = tar::Header::new_gnu();
        header.set_mode(0o644);
        header.set_size(size);
        let mut headers =
            tar::Builder::new(vec![0; (self.length.next_multiple_of(512) - self.length) as usize]);
        headers.append_data(&mut header, name, std::io::empty()).at("writing", &self.path)?;
        self.write(headers.get_ref()).await
    }

    async fn write(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.length += bytes.len() as u64;
        self.file.write_all(bytes).await.at("writing", &self.path)
    }
}
