//! What one version of an environment holds, and the limits on it. No error here shows a secret.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use url::Url;

use crate::request::{check_reserved, check_variables};
use crate::setup::checked_script;
use crate::{Error, NetworkChange, NetworkRules, Pairs, Result, dotenv};

const MAX_VARIABLES: usize = 1000;
/// Linux starts no program that has one variable of more than 128 KiB.
const MAX_VARIABLE_BYTES: usize = 120 << 10;
const MAX_DOTENV_BYTES: usize = 512 << 10;
const MAX_FILES: usize = 100;
const MAX_FILE_BYTES: usize = 1 << 20;
const MAX_REPOSITORIES: usize = 50;
const MAX_LOGINS: usize = 100;
const MAX_LOGIN_BYTES: usize = 16 << 10;
const MAX_PATH: usize = 1024;
const DOCKER_HUB: &str = "https://index.docker.io/v1/";

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Contents {
    pub passes: Passes,
    pub variables: Pairs,
    /// The text that the variables last came from, comments and all.
    dotenv: String,
    /// By path: absolute, or from the user's home.
    pub files: BTreeMap<String, Blob>,
    /// By folder, from the user's home.
    pub repositories: BTreeMap<String, Repository>,
    /// By the start of the URLs that each is for.
    pub git_logins: BTreeMap<String, Login>,
    pub registry_logins: BTreeMap<String, Login>,
    /// Empty if there is none.
    pub start_script: String,
    pub network: Option<NetworkChange>,
}

/// Boat's switches. slipway has no credentials of the last two kinds, so those are only kept.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Passes {
    /// Withholds all but the network policy.
    pub nothing: bool,
    /// Repositories and git logins.
    pub git: bool,
    /// Variables, secret files and registry logins.
    pub secrets: bool,
    pub sandbox_credentials: bool,
    pub agents_credentials: bool,
}

impl Default for Passes {
    fn default() -> Self {
        Self { nothing: false, git: true, secrets: true, sandbox_credentials: true, agents_credentials: true }
    }
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Blob(#[serde(with = "hex")] pub Vec<u8>);

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Repository {
    /// It never holds a password.
    pub url: String,
    pub branch: Option<String>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Login {
    pub username: String,
    pub password: String,
}

/// What a create needs to know of a version, so that it need not decrypt it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Outline {
    pub(super) has_secrets: bool,
    pub(crate) has_setup: bool,
    pub(super) network: Option<NetworkChange>,
}

/// One spelling for each path in a guest: from the user's home if it is in there, and otherwise absolute.
pub fn guest_path(path: &str, code: &'static str) -> Result<String> {
    let parts: Vec<_> = path.split('/').filter(|part| !["", "."].contains(part)).collect();
    let (root, parts) = match (path.starts_with('/'), parts.as_slice()) {
        (true, ["home", "user", rest @ ..]) | (false, ["~", rest @ ..] | rest) => ("", rest),
        (true, all) => ("/", all),
    };
    let is_bad = |part: &&str| *part == ".." || part.len() > 255 || part.contains(char::is_control);
    if parts.is_empty() || parts.iter().any(is_bad) || path.ends_with('/') || path.len() > MAX_PATH {
        let shown: String = path.chars().take(100).collect();
        let message = format!(
            "{shown:?} must name a file, in at most {MAX_PATH} bytes, with no `..` and no control characters"
        );
        return Err(Error::invalid(code, message));
    }
    Ok(format!("{root}{}", parts.join("/")))
}

fn is_plain(text: &str) -> bool {
    (1..=MAX_PATH).contains(&text.len())
        && !text.starts_with('-')
        && !text.contains(|c: char| c.is_control() || c.is_whitespace())
}

/// The URL without the login that is written into it, and that login.
fn split_login(url: &str) -> Result<(String, Option<Login>)> {
    let refuse = |problem| Err(Error::invalid("invalid_repository", format!("a repository's URL {problem}")));
    if !is_plain(url) || !url.contains([':', '/']) {
        return refuse("is like https://host/path, ssh://host/path or user@host:path");
    } else if !url.contains("://") {
        return Ok((url.into(), None));
    }
    let Some(mut parsed) = Url::parse(url).ok().filter(|url| url.query().or(url.fragment()).is_none()) else {
        return refuse("must be well formed, with any ?, # or / in its password percent-encoded");
    };
    if !["http", "https"].contains(&parsed.scheme()) {
        return if parsed.password().is_none() {
            Ok((url.into(), None))
        } else {
            refuse("has a password only over HTTP")
        };
    }
    let decode = |text: &str| {
        let literal = text.replace('+', "%2B").replace('&', "%26").replace('=', "%3D");
        url::form_urlencoded::parse(literal.as_bytes()).map(|(text, _)| text.into_owned()).collect::<String>()
    };
    // A user name alone may well be a token.
    let login = (!parsed.username().is_empty() || parsed.password().is_some()).then(|| Login {
        username: decode(parsed.username()),
        password: decode(parsed.password().unwrap_or_default()),
    });
    let _ = (parsed.set_username(""), parsed.set_password(None));
    Ok((parsed.as_str().trim_end_matches('/').into(), login))
}

fn put<T>(map: &mut BTreeMap<String, T>, what: &str, key: String, value: Option<T>) -> Result<()> {
    match value {
        Some(value) => drop(map.insert(key, value)),
        None => drop(map.remove(&key).ok_or_else(|| Error::not_found(what, &key))?),
    }
    Ok(())
}

/// Where a method takes an `Option`, `None` removes the entry.
impl Contents {
    /// Replaces all variables.
    pub fn set_dotenv(&mut self, text: &str) -> Result<()> {
        let refuse =
            |problem: String| Error::invalid("invalid_env", format!("the variables' text: {problem}"));
        if text.len() > MAX_DOTENV_BYTES {
            return Err(refuse(format!("it has at most {} KiB", MAX_DOTENV_BYTES >> 10)));
        }
        self.variables = dotenv::parse(text, |_| None).map_err(|error| refuse(error.to_string()))?;
        self.dotenv = text.into();
        Ok(())
    }

    /// The variables as `.env` text.
    pub fn dotenv(&self) -> String {
        if self.dotenv.is_empty() { dotenv::format(&self.variables) } else { self.dotenv.clone() }
    }

    pub fn set_variable(&mut self, name: String, value: Option<String>) -> Result<()> {
        self.dotenv.clear();
        put(&mut self.variables, "variable", name, value)
    }

    pub fn set_file(&mut self, path: &str, contents: Option<Vec<u8>>) -> Result<()> {
        put(&mut self.files, "secret file", guest_path(path, "invalid_secret_path")?, contents.map(Blob))
    }

    /// A login that is written into the URL becomes a git login, since git would put it on the disk.
    pub fn add_repository(&mut self, url: &str, branch: Option<String>, folder: Option<&str>) -> Result<()> {
        let (url, login) = split_login(url)?;
        let last = url.trim_end_matches('/').trim_end_matches("/.git").rsplit(['/', ':']).next();
        let named = last.unwrap_or_default().trim_end_matches(".git");
        let folder = guest_path(folder.unwrap_or(named).trim_end_matches('/'), "invalid_repository")?;
        if branch.as_deref().is_some_and(|branch| !is_plain(branch)) {
            return Err(Error::invalid(
                "invalid_repository",
                "a branch has no spaces, and no - at its start",
            ));
        }
        if let Some(other) = self.repositories.get(&folder).filter(|other| other.url != url) {
            let message = format!("{} is cloned into {folder} already: choose another folder", other.url);
            return Err(Error::conflict("folder_taken", message));
        }
        self.git_logins.extend(login.map(|login| (url.clone(), login)));
        self.repositories.insert(folder, Repository { url, branch });
        Ok(())
    }

    /// By its URL or its folder. The login that is for it alone goes too.
    pub fn remove_repository(&mut self, which: &str) -> Result<()> {
        let which = if which.contains("://") { split_login(which)?.0 } else { which.into() };
        let is_meant =
            |folder: &String, repository: &mut Repository| *folder == which || repository.url == which;
        let removed = self.repositories.extract_if(.., is_meant).last();
        let (_, Repository { url, .. }) = removed.ok_or_else(|| Error::not_found("repository", &which))?;
        if self.repositories.values().all(|other| other.url != url) {
            self.git_logins.remove(&url);
        }
        Ok(())
    }

    /// `server` is a host, or the start of HTTP URLs.
    pub fn set_git_login(&mut self, server: &str, login: Option<Login>) -> Result<()> {
        let url = if server.contains("://") { server.into() } else { format!("https://{server}") };
        match split_login(&url) {
            Ok((url, None)) if url.starts_with("http") => put(&mut self.git_logins, "git login", url, login),
            _ => Err(Error::invalid("invalid_login", "a git login is for HOST or https://HOST[/PATH]")),
        }
    }

    pub fn set_registry_login(&mut self, server: &str, login: Option<Login>) -> Result<()> {
        let host = server.rsplit("://").next().and_then(|rest| rest.split('/').next()).unwrap_or_default();
        if !is_plain(host) || server.contains('@') {
            return Err(Error::invalid("invalid_login", "a registry login is for HOST or HOST:PORT"));
        }
        let is_hub = ["docker.io", "index.docker.io", "registry-1.docker.io"].contains(&host);
        put(&mut self.registry_logins, "registry login", if is_hub { DOCKER_HUB } else { host }.into(), login)
    }

    pub fn set_start_script(&mut self, script: &str) -> Result<()> {
        self.start_script = checked_script(script)?;
        Ok(())
    }

    pub(super) fn check(&self) -> Result<()> {
        check_variables(&self.variables, MAX_VARIABLES, MAX_VARIABLE_BYTES)?;
        check_reserved(&self.variables)?;
        let refuse =
            |code, limit: String| Err(Error::invalid(code, format!("an environment has at most {limit}")));
        let logins = || self.git_logins.values().chain(self.registry_logins.values());
        if self.files.len() > MAX_FILES
            || self.files.values().map(|file| file.0.len()).sum::<usize>() > MAX_FILE_BYTES
        {
            return refuse(
                "invalid_secret_files",
                format!("{MAX_FILES} secret files, of {} MiB in all", MAX_FILE_BYTES >> 20),
            );
        } else if self.repositories.len() > MAX_REPOSITORIES {
            return refuse("invalid_repository", format!("{MAX_REPOSITORIES} repositories"));
        }
        let is_bad = |text: &String| text.len() > MAX_LOGIN_BYTES || text.contains(char::is_control);
        if logins().count() > MAX_LOGINS
            || logins().any(|login| is_bad(&login.username) || is_bad(&login.password))
        {
            let limit = format!(
                "{MAX_LOGINS} logins, whose names and passwords are one line of up to {} KiB",
                MAX_LOGIN_BYTES >> 10
            );
            return refuse("invalid_login", limit);
        }
        self.network.iter().try_for_each(|rules| NetworkRules::default().apply(rules))
    }

    /// Without what its switches withhold.
    pub(super) fn passed(mut self) -> Self {
        if self.passes.nothing {
            return Self { network: self.network, ..Self::default() };
        }
        if !self.passes.git {
            (self.repositories, self.git_logins) = Default::default();
        }
        if !self.passes.secrets {
            (self.variables, self.files, self.registry_logins) = Default::default();
        }
        self
    }

    pub(super) fn outline(&self) -> Outline {
        let Self {
            variables, files, repositories, git_logins, registry_logins, start_script, network, ..
        } = self.clone().passed();
        let has_setup = !repositories.is_empty() || !start_script.is_empty();
        let secrets = variables.len() + files.len() + git_logins.len() + registry_logins.len();
        // A script may have one written into it.
        Outline { has_secrets: secrets > 0 || has_setup, has_setup, network }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_login_in_a_url_is_taken_out_of_it() {
        let mut contents = Contents::default();
        contents.add_repository("https://me:a%2Fb+c@git.test/team/app.git/", None, None).unwrap();
        contents.add_repository("git@git.test:tools.git", None, None).unwrap();
        assert_eq!(contents.repositories.keys().collect::<Vec<_>>(), ["app", "tools"]);
        assert_eq!(contents.git_logins[&contents.repositories["app"].url].password, "a/b+c");
        assert_eq!(contents.repositories["app"].url, "https://git.test/team/app.git");
        for url in
            ["ssh://me:hunter2@git.test/a", "https://git.test/a?token=hunter2", "--upload-pack=/hunter2"]
        {
            assert!(!contents.add_repository(url, None, None).unwrap_err().to_string().contains("hunter2"));
        }
        contents.remove_repository("app").unwrap();
        assert!(contents.git_logins.is_empty());
    }

    #[test]
    fn a_path_has_one_spelling() {
        for path in ["a/b", "./a//b", "~/a/b", "/home/user/a/b"] {
            assert_eq!(guest_path(path, "").unwrap(), "a/b");
        }
        assert_eq!(guest_path("/etc/./app", "").unwrap(), "/etc/app");
        for path in ["", "/", "~", "/home/user", "a/../b", "a/", "a\0"] {
            assert!(guest_path(path, "").is_err(), "{path:?}");
        }
    }
}
