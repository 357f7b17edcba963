//! Sends queued events, at least once each and in no fixed order.
//!
//! An attempt is counted and put off in the database before it is made, so one that a crash cuts short is made
//! again. A name is resolved once for each attempt, and only addresses that a guest could reach are dialled.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::hmac;
use tokio::sync::Semaphore;
use url::{Host, Url};

use super::Webhook;
use crate::database::now;
use crate::{Control, Error, Result, Sealed, describe};

const MAX_URL: usize = 2048;
const AT_ONCE: usize = 64;
const PATIENCE: Duration = Duration::from_secs(10);
/// After each failed attempt but the last, in seconds.
const RETRIES: [i64; 7] = [2, 10, 60, 300, 1800, 7200, 28_800];

type Failure = Box<dyn std::error::Error + Send + Sync>;

struct Delivery {
    id: String,
    webhook: String,
    event: String,
    body: String,
    attempt: i64,
}

fn signature(secret: &str, delivery: &str, timestamp: i64, body: &str) -> String {
    let key = hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes());
    format!("v1={}", hex::encode(hmac::sign(&key, format!("{delivery}.{timestamp}.{body}").as_bytes())))
}

fn literal_address(url: &Url) -> Option<SocketAddr> {
    let ip = match url.host()? {
        Host::Ipv4(ip) => ip.into(),
        Host::Ipv6(ip) => ip.into(),
        Host::Domain(_) => return None,
    };
    Some(SocketAddr::new(ip, url.port_or_known_default()?))
}

/// Such an address passes only if the operator has opened it.
fn is_private(address: SocketAddr) -> bool {
    match address.ip().to_canonical() {
        IpAddr::V4(ip) => ip.is_loopback() || ip.is_private(),
        IpAddr::V6(ip) => ip.is_loopback() || ip.is_unique_local(),
    }
}

impl Control {
    /// Checks what can be without a lookup. A name is judged at each attempt, by what it then resolves to.
    pub(super) async fn check_webhook_url(&self, text: &str) -> Result<Url> {
        let refuse = |message: String| Error::invalid("invalid_webhook_url", message);
        let usable = |url: &Url| {
            text.len() <= MAX_URL
                && matches!(url.scheme(), "https" | "http")
                && url.username().is_empty()
                && url.password().is_none()
        };
        let url = Url::parse(text).ok().filter(usable).ok_or_else(|| {
            refuse(format!(
                "a webhook's URL is like https://example.com/hook, with no login and at most {MAX_URL} bytes"
            ))
        })?;
        match literal_address(&url) {
            Some(address) => self.vet(&url, address).await.map_err(refuse)?,
            None if url.scheme() == "http" && self.network.settings().open.is_empty() => {
                return Err(refuse("a webhook's URL starts with https://".into()));
            }
            None => {}
        }
        Ok(url)
    }

    async fn vet(&self, url: &Url, address: SocketAddr) -> Result<(), String> {
        let host = url.host_str().unwrap_or_default();
        if !self.network.permits(address).await {
            return Err(format!(
                "{host} is not a public address, and the operator has not opened it in [network]"
            ));
        }
        if url.scheme() == "http" && !is_private(address) {
            return Err(format!(
                "{host} needs https: plain HTTP is only for private addresses that the operator has opened"
            ));
        }
        Ok(())
    }

    /// Sleeps while nothing is queued.
    pub(super) async fn keep_delivering(self: Arc<Self>) {
        let places = Arc::new(Semaphore::new(AT_ONCE));
        loop {
            let wait = self.send_due(&places).await.unwrap_or_else(|error| {
                tracing::error!("sending webhooks: {}", describe(&error));
                PATIENCE
            });
            let _ = tokio::time::timeout(wait, self.teams.deliveries.notified()).await;
        }
    }

    /// Begins the attempt that is due first, and says how long it is until the next.
    async fn send_due(self: &Arc<Self>, places: &Arc<Semaphore>) -> Result<Duration> {
        let place = places.clone().acquire_owned().await.expect("it is never closed");
        let first =
            "SELECT id, webhook, event, body, attempts, due_at FROM deliveries ORDER BY due_at LIMIT 1";
        let first: Option<(String, String, String, String, i64, i64)> =
            sqlx::query_as(first).fetch_optional(&self.database).await?;
        let Some((id, webhook, event, body, attempts, due_at)) = first else { return Ok(Duration::MAX) };
        let at = now().as_millisecond();
        if due_at > at {
            return Ok(Duration::from_millis((due_at - at) as u64));
        }
        let claim = "UPDATE deliveries SET attempts = $3 + 1, due_at = $4 WHERE webhook = $1 AND id = $2 AND attempts = $3";
        let claim = sqlx::query(claim).bind(&webhook).bind(&id).bind(attempts);
        let claimed = claim.bind(at + 2 * PATIENCE.as_millis() as i64).execute(&self.database).await?;
        if claimed.rows_affected() == 1 {
            let (control, delivery) =
                (self.clone(), Delivery { id, webhook, event, body, attempt: attempts + 1 });
            tokio::spawn(async move {
                if let Err(error) = control.attempt(&delivery).await {
                    tracing::error!("sending {}: {}", delivery.id, describe(&error));
                }
                drop(place);
                control.teams.deliveries.notify_one();
            });
        }
        Ok(Duration::ZERO)
    }

    async fn attempt(&self, delivery: &Delivery) -> Result<()> {
        let find =
            sqlx::query_as("SELECT secret, record FROM webhooks WHERE id = $1").bind(&delivery.webhook);
        let found: Option<(String, String)> = find.fetch_optional(&self.database).await?;
        let mut failed = false;
        if let Some((secret, record)) = found {
            let webhook: Webhook = serde_json::from_str(&record)?;
            let last_error = match tokio::time::timeout(
                PATIENCE,
                self.post(&webhook.url, &Sealed(secret.into()), delivery),
            )
            .await
            {
                Ok(outcome) => outcome.err().map(|error| describe(&*error)),
                Err(_) => Some(format!("it did not answer within {} s", PATIENCE.as_secs())),
            };
            failed = last_error.is_some();
            if last_error != webhook.last_error {
                // Unless its owner has changed it meanwhile.
                let note = sqlx::query("UPDATE webhooks SET record = $3 WHERE id = $1 AND record = $2");
                let noted = serde_json::to_string(&Webhook { last_error, ..webhook })?;
                note.bind(&delivery.webhook).bind(record).bind(noted).execute(&self.database).await?;
            }
        }
        let then = match RETRIES.get(delivery.attempt as usize - 1).filter(|_| failed) {
            Some(seconds) => sqlx::query("UPDATE deliveries SET due_at = $1 WHERE webhook = $2 AND id = $3")
                .bind(now().as_millisecond() + seconds * 1000),
            None => sqlx::query("DELETE FROM deliveries WHERE webhook = $1 AND id = $2"),
        };
        Ok(then.bind(&delivery.webhook).bind(&delivery.id).execute(&self.database).await.map(drop)?)
    }

    async fn post(&self, url: &str, secret: &Sealed, delivery: &Delivery) -> Result<(), Failure> {
        let (url, secret) = (Url::parse(url)?, self.unseal::<String>(secret).await?);
        let (client, timestamp) = (self.client_for(&url).await?, now().as_second());
        let request = client
            .post(url)
            .header("Content-Type", "application/json")
            .header("X-Ascii-Event", &delivery.event)
            .header("X-Ascii-Delivery", &delivery.id)
            .header("X-Ascii-Timestamp", timestamp)
            .header("X-Ascii-Attempt", delivery.attempt)
            .header("X-Ascii-Signature", signature(&secret, &delivery.id, timestamp, &delivery.body))
            .body(delivery.body.clone());
        match request.send().await.map_err(reqwest::Error::without_url)?.status() {
            status if status.is_success() => Ok(()),
            status => Err(format!("it answered {status}").into()),
        }
    }

    /// A client that follows no redirect, and knows the URL's host only by the addresses that passed.
    async fn client_for(&self, url: &Url) -> Result<reqwest::Client, Failure> {
        let (host, port) =
            (url.host_str().unwrap_or_default(), url.port_or_known_default().unwrap_or_default());
        let resolved: Vec<SocketAddr> = match literal_address(url) {
            Some(address) => vec![address],
            None => tokio::net::lookup_host((host, port)).await?.collect(),
        };
        let (mut passed, mut refusal) = (Vec::new(), format!("{host} has no address"));
        for address in resolved {
            match self.vet(url, address).await {
                Ok(()) => passed.push(address),
                Err(why) if self.config.settings.proxy.is_some() => return Err(why.into()),
                Err(why) => refusal = why,
            }
        }
        if passed.is_empty() {
            return Err(refusal.into());
        }
        let mut client = reqwest::Client::builder()
            .user_agent(concat!("slipway/", env!("CARGO_PKG_VERSION")))
            .redirect(reqwest::redirect::Policy::none())
            .no_proxy()
            .resolve_to_addrs(host, &passed);
        let settings = &self.config.settings;
        match settings.proxy.as_ref().filter(|_| !passed.iter().all(|&address| is_private(address))) {
            Some(proxy) => client = client.proxy(reqwest::Proxy::all(proxy)?),
            None => {
                client = slipway_emulated_host::uplink()
                    .into_iter()
                    .fold(client, reqwest::ClientBuilder::interface)
            }
        }
        if url.scheme() == "http" {
            client = client.tls_certs_only([]);
        } else if let Some(file) = &settings.ca_file {
            client =
                client.tls_certs_merge(reqwest::Certificate::from_pem_bundle(&tokio::fs::read(file).await?)?);
        }
        // It reads the system's certificates.
        Ok(tokio::task::spawn_blocking(move || client.build()).await??)
    }
}
