//! The API's client.

use futures::{StreamExt, TryStreamExt};
use reqwest::{Method, RequestBuilder, Response, Url};
use serde::de::DeserializeOwned;
use slipway_api::wire::{ErrorBody, Goal, Problem, Sandbox, SandboxList, Update};
use slipway_control::Home;
use slipway_control::home::{read_if_present, variable};
use tokio_util::codec::{FramedRead, LinesCodec};
use tokio_util::io::StreamReader;

use crate::output::Progress;
use crate::{Error, Result, local};

#[derive(Clone)]
pub(crate) struct Client {
    http: reqwest::Client,
    /// Ends in `/api/v1`.
    pub(crate) url: Url,
    pub(crate) token: String,
}

impl Client {
    /// The daemon at `SLIPWAY_URL`, or else the local one, which is started if need be.
    pub(crate) async fn connect() -> Result<Self> {
        match Self::remote()? {
            Some(client) => Ok(client),
            None => {
                let (home, daemon) = local::find_or_start().await?;
                Self::local(&home, &daemon.url)
            }
        }
    }

    pub(crate) fn remote() -> Result<Option<Self>> {
        let Some(url) = variable("SLIPWAY_URL") else { return Ok(None) };
        let token = variable("SLIPWAY_TOKEN").ok_or_else(|| {
            Error::Daemon(
                "SLIPWAY_URL needs SLIPWAY_TOKEN too: `slipway token create` on that host makes one".into(),
            )
        })?;
        Self::new(&url, &token).map(Some)
    }

    pub(crate) fn local(home: &Home, url: &str) -> Result<Self> {
        let token = match variable("SLIPWAY_TOKEN") {
            Some(token) => token,
            None => read_if_present(&home.token())?.ok_or_else(|| {
                Error::Daemon(format!(
                    "{} is missing: restart the daemon to have it made again",
                    home.token().display()
                ))
            })?,
        };
        Self::new(url, &token)
    }

    fn new(url: &str, token: &str) -> Result<Self> {
        let base = url.trim().trim_end_matches('/').trim_end_matches(slipway_api::BASE_PATH);
        let url = (Url::parse(&format!("{base}{}", slipway_api::BASE_PATH)).ok())
            .filter(|url| matches!(url.scheme(), "http" | "https"))
            .ok_or_else(|| {
                Error::Daemon(format!("SLIPWAY_URL must be like https://host:port, not {url:?}"))
            })?;
        let mut http = reqwest::Client::builder().http1_only();
        if url.scheme() == "http" {
            // Loading the system's certificates takes longer than a command does, and a proxy would see the token.
            http = http.tls_certs_only([]).no_proxy();
        }
        Ok(Self { http: http.build()?, url, token: token.trim().into() })
    }

    /// Each of `path` is one segment, whatever it holds.
    pub(crate) fn request(&self, method: Method, path: &[&str]) -> RequestBuilder {
        let mut url = self.url.clone();
        url.path_segments_mut().expect("it is an HTTP address").extend(path);
        if let Some(org) = variable("SLIPWAY_ORG") {
            url.query_pairs_mut().append_pair("org", &org);
        }
        self.http.request(method, url).bearer_auth(&self.token)
    }

    pub(crate) fn get(&self, path: &[&str]) -> RequestBuilder {
        self.request(Method::GET, path)
    }

    pub(crate) fn post(&self, path: &[&str]) -> RequestBuilder {
        self.request(Method::POST, path)
    }

    pub(crate) async fn wait(&self, id: &str, goal: Goal) -> Result<Sandbox> {
        self.get(&["sandboxes", id, "wait"]).query(&[("for", goal)]).follow().await
    }

    /// Every page of a list of sandboxes, oldest first.
    pub(crate) async fn sandboxes(&self, filter: &[(&str, String)]) -> Result<Vec<Sandbox>> {
        let (mut all, mut cursor) = (Vec::new(), None);
        loop {
            let request = self.get(&["sandboxes"]).query(filter).query(&[("limit", "200"), ("sort", "asc")]);
            let page: SandboxList = request.query(&[("cursor", cursor)]).read().await?;
            all.extend(page.sandboxes);
            cursor = page.page_info.next_cursor;
            if cursor.is_none() {
                return Ok(all);
            }
        }
    }
}

pub(crate) trait Call {
    /// Sends it, and turns a refusal into an error.
    async fn call(self) -> Result<Response>;

    async fn read<T: DeserializeOwned>(self) -> Result<T>;

    /// Follows a stream of updates with a progress bar.
    async fn follow<T: DeserializeOwned>(self) -> Result<T>;
}

impl Call for RequestBuilder {
    async fn call(self) -> Result<Response> {
        let response = self.send().await?;
        let status = response.status();
        if status.is_success() || status.is_informational() {
            return Ok(response);
        }
        let message = format!(
            "{} answered {status}, and not as slipway does",
            response.url().origin().ascii_serialization()
        );
        let foreign = |_| Problem { code: "unknown".into(), message, status: status.as_u16() };
        let own = |ErrorBody { mut error, request_id, .. }| {
            if error.status == 500 {
                error.message += &format!(" (the daemon's log has it under {request_id})");
            }
            error
        };
        Err(Error::Api(response.json().await.map_or_else(foreign, own)))
    }

    async fn read<T: DeserializeOwned>(self) -> Result<T> {
        Ok(serde_json::from_slice(&self.call().await?.bytes().await?)?)
    }

    async fn follow<T: DeserializeOwned>(self) -> Result<T> {
        follow(self.call().await?).await
    }
}

pub(crate) async fn follow<T: DeserializeOwned>(response: Response) -> Result<T> {
    let mut lines = FramedRead::new(reader(response), LinesCodec::new());
    let mut progress = Progress::default();
    while let Some(Ok(line)) = lines.next().await {
        match serde_json::from_str(&line)? {
            Update::Progress { message, percent } => progress.show(&message, percent),
            Update::Done { result } => return Ok(result),
            Update::Error { error } => return Err(Error::Api(error)),
        }
    }
    Err(Error::BrokeOff)
}

pub(crate) fn reader(response: Response) -> impl tokio::io::AsyncBufRead + Unpin + Send {
    StreamReader::new(response.bytes_stream().map_err(std::io::Error::other))
}
