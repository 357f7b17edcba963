//! Removes the logins that common tools have saved, from each home of a disk that changes hands. The agent does
//! it, so the image needs no program of its own.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use slipway_guest_agent::client::{self, Agent, Files};
use slipway_guest_agent::protocol::{Access, FailureKind};

use crate::{Error, Guest, Result, describe};

const LOGINS: [&str; 14] = [
    ".aws/credentials",
    ".aws/sso/cache",
    ".aws/cli/cache",
    ".azure",
    ".cargo/credentials",
    ".cargo/credentials.toml",
    ".config/gcloud",
    ".config/gh/hosts.yml",
    ".config/git/credentials",
    ".docker/config.json",
    ".git-credentials",
    ".kube/config",
    ".netrc",
    ".pypirc",
];
/// It has settings too, so only its lines with a login go.
const NPMRC: &str = ".npmrc";
const MAX_NPMRC: usize = 1 << 20;
const AT_ONCE: usize = 8;
const TASK: &str = "remove saved logins";
const LIMIT: Duration = Duration::from_secs(120);

fn as_root(agent: Agent) -> Files {
    agent.files(Access { user: Some("0".into()), confined: false })
}

fn too_much(what: String) -> Error {
    Error::conflict("scrub_failed", format!("{what} to look for logins in"))
}

fn is_npm_login(line: &[u8]) -> bool {
    let mut names = line.split(|&byte| byte == b'=').rev().skip(1).map(<[u8]>::trim_ascii_end);
    names.any(|name| ["_authToken", "_auth", "_password"].iter().any(|end| name.ends_with(end.as_bytes())))
}

impl Guest {
    pub(crate) async fn scrub(&self) -> Result<()> {
        let scrub = async {
            let homes = self.if_there(|agent| as_root(agent).list("/home")).await?;
            if homes.as_ref().is_some_and(|homes| homes.truncated) {
                return Err(too_much("/home has too many entries".into()));
            }
            let homes = homes.into_iter().flat_map(|homes| homes.items).filter(|entry| entry.is_folder);
            let homes: Vec<String> = homes.map(|entry| entry.path).chain(["/root".into()]).collect();
            stream::iter(homes)
                .map(Ok)
                .try_for_each_concurrent(AT_ONCE, |home| self.scrub_home(home))
                .await?;
            self.ask(TASK, LIMIT, |agent| agent.sync()).await
        };
        // The guest decides how much there is to do.
        let timed_out = Error::Silent { task: TASK, seconds: LIMIT.as_secs() };
        tokio::time::timeout(LIMIT, scrub).await.unwrap_or(Err(timed_out)).map_err(|error| {
            let message = format!(
                "removing saved logins: {}: ask to keep its files to start it anyway",
                describe(&error)
            );
            Error::conflict("scrub_failed", message)
        })
    }

    async fn scrub_home(&self, home: String) -> Result<()> {
        // The agent's paths are text, so it could not be asked for this one, and would say that it is not there.
        if home.contains(char::REPLACEMENT_CHARACTER) {
            return Err(Error::conflict("scrub_failed", format!("the name of {home:?} is not UTF-8")));
        }
        let Some(listing) = self.if_there(|agent| as_root(agent).list(&home)).await? else { return Ok(()) };
        let may_have = |path: &str| {
            listing.truncated
                || listing.items.iter().any(|entry| path.split('/').next() == Some(entry.name()))
        };
        let present: Vec<_> =
            LOGINS.iter().filter(|path| may_have(path)).map(|path| format!("{home}/{path}")).collect();
        for path in &present {
            self.if_there(|agent| as_root(agent).delete(path, true)).await?;
        }
        if may_have(NPMRC) { self.scrub_npmrc(&format!("{home}/{NPMRC}")).await } else { Ok(()) }
    }

    async fn scrub_npmrc(&self, path: &str) -> Result<()> {
        let read = |agent: Agent| async move {
            let ((_, mut download), mut text) = (as_root(agent).read(path).await?, Vec::new());
            while text.len() <= MAX_NPMRC
                && let Some(bytes) = download.next().await?
            {
                text.extend_from_slice(&bytes);
            }
            Ok(text)
        };
        let text = self.if_there(read).await?.unwrap_or_default();
        if text.len() > MAX_NPMRC {
            return Err(too_much(format!("{path} is too large")));
        }
        let kept: Vec<&[u8]> =
            text.split_inclusive(|&byte| byte == b'\n').filter(|line| !is_npm_login(line)).collect();
        let kept = kept.concat();
        if kept == text {
            return Ok(());
        }
        let write = |agent: Agent| async move {
            let mut upload = as_root(agent).write(path, None).await?;
            upload.write(&kept).await?;
            upload.finish().await.map(drop)
        };
        self.ask(TASK, LIMIT, write).await
    }

    /// `None` if the path leads nowhere, or to the wrong kind of thing.
    async fn if_there<T, F>(&self, call: impl FnOnce(Agent) -> F) -> Result<Option<T>>
    where
        F: Future<Output = Result<T, client::Error>>,
    {
        match self.ask(TASK, LIMIT, call).await {
            Err(Error::Agent(error))
                if matches!(error.kind(), Some(FailureKind::NotFound | FailureKind::Invalid)) =>
            {
                Ok(None)
            }
            outcome => outcome.map(Some),
        }
    }
}
