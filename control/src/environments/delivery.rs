//! Turns a sandbox's secrets into what its agent keeps in memory. Nothing made here may reach a guest's disk.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Map, json};
use slipway_guest_agent::protocol::{Environment, File, Start};

use super::{Contents, Login};
use crate::guest::START_LIMIT;
use crate::runner::start_of;
use crate::{Control, Error, Given, Pairs, Result, Sandbox};

const GIT_LOGINS: &str = "/run/slipway/git";
/// Docker rewrites its settings through a file beside them, so the whole folder has to be in memory.
const DOCKER_FOLDER: &str = "/run/slipway/docker";
/// Hiding shorter values would garble text, and show what they are by where they were.
const SHORTEST_HIDDEN: usize = 6;

/// All of a sandbox's secrets, decrypted.
pub(crate) struct Supplies {
    /// Its environment's, less what is withheld, with its own variables over them.
    pub(crate) contents: Contents,
    pub(crate) given: Given,
}

impl Supplies {
    fn add_to(self, start: &mut Start) {
        let Contents { mut variables, files, git_logins, registry_logins, .. } = self.contents;
        let Environment { variables: all, secret_files, .. } = &mut start.environment;
        let mut secret = |path, contents| secret_files.push(File { path, contents, mode: 0o600 });
        files.into_iter().for_each(|(path, contents)| secret(path, contents.0));
        for (number, (url, Login { username, password })) in git_logins.into_iter().enumerate() {
            let file = format!("{GIT_LOGINS}/{number}");
            // The empty one drops the guest's own helpers, which git would ask to store the login.
            for helper in [String::new(), format!("!f() {{ [ \"$1\" != get ] || cat {file}; }}; f")] {
                configure_git(&mut variables, format!("credential.{url}.helper"), helper);
            }
            secret(file, format!("username={username}\npassword={password}\n").into_bytes());
        }
        if !registry_logins.is_empty() {
            let entry = |(server, login): (String, Login)| (server, json!({ "auth": login.basic() }));
            let auths: Map<_, _> = registry_logins.into_iter().map(entry).collect();
            secret(
                format!("{DOCKER_FOLDER}/config.json"),
                json!({ "auths": auths }).to_string().into_bytes(),
            );
            variables.entry("DOCKER_CONFIG".into()).or_insert_with(|| DOCKER_FOLDER.into());
        }
        all.extend(variables);
        let given = self.given.files.into_iter();
        start.files =
            given.map(|(path, contents)| File { path, contents: contents.0, mode: 0o644 }).collect();
    }

    /// Blanks out every secret that `text` repeats, whole or a line at a time.
    pub(crate) fn hide_in(&self, text: &[u8]) -> String {
        let Contents { variables, files, git_logins, registry_logins, .. } = &self.contents;
        let logins = git_logins.values().chain(registry_logins.values());
        let secrets: Vec<String> = (variables.values().cloned())
            .chain(files.values().map(|file| String::from_utf8_lossy(&file.0).into_owned()))
            .chain(logins.flat_map(|login| [login.secret().into(), login.basic()]))
            .collect();
        let mut lines: Vec<_> = secrets.iter().flat_map(|secret| secret.lines()).map(str::trim).collect();
        lines.retain(|line| line.len() >= SHORTEST_HIDDEN);
        lines.sort_unstable_by_key(|line| (std::cmp::Reverse(line.len()), *line));
        lines.dedup();
        let hide = |text: String, line| if text.contains(line) { text.replace(line, "***") } else { text };
        lines.into_iter().fold(String::from_utf8_lossy(text).into_owned(), hide)
    }
}

impl Login {
    fn basic(&self) -> String {
        STANDARD.encode(format!("{}:{}", self.username, self.password))
    }

    /// With no password, the name is a token.
    fn secret(&self) -> &str {
        if self.password.is_empty() { &self.username } else { &self.password }
    }
}

/// Adds a setting to those that git reads from variables.
fn configure_git(variables: &mut Pairs, key: String, value: String) {
    let count: u64 =
        variables.get("GIT_CONFIG_COUNT").and_then(|count| count.parse::<u32>().ok()).unwrap_or(0).into();
    variables.insert(format!("GIT_CONFIG_KEY_{count}"), key);
    variables.insert(format!("GIT_CONFIG_VALUE_{count}"), value);
    variables.insert("GIT_CONFIG_COUNT".into(), (count + 1).to_string());
}

impl Control {
    /// For a sandbox with no secrets this needs neither the database nor the key.
    pub(crate) async fn supplies(&self, record: &Sandbox) -> Result<Supplies> {
        let mut contents = match record.environment.as_ref().filter(|pin| pin.outline.has_secrets) {
            Some(pin) => self.contents_of(&self.database, &pin.id, pin.version).await?.passed(),
            None => Contents::default(),
        };
        contents.variables.extend(self.unseal::<Pairs>(&record.env).await?);
        let given = match &record.setup {
            Some(setup) => self.unseal(&setup.given).await?,
            None => Given::default(),
        };
        Ok(Supplies { contents, given })
    }

    /// The request that makes a machine this sandbox.
    pub(crate) async fn start_for(&self, record: &Sandbox) -> Result<Start> {
        let supplies = self.supplies(record).await?;
        let mut start = start_of(record);
        start.environment.variables.splice(..0, self.trust_variables());
        supplies.add_to(&mut start);
        Ok(start)
    }

    /// Has a running guest take what its record now says.
    pub(crate) async fn resupply(&self, sandbox: &Sandbox) -> Result<()> {
        if self.ask_holder(sandbox, crate::fleet::Task::Resupply).await? {
            return Ok(());
        }
        let guest = self.guest_of(sandbox).await?;
        // In turn and from the latest record, so that the last to arrive is the newest.
        let _turn = self.templates.turn(&sandbox.id).await;
        let record =
            self.record(&sandbox.id).await?.ok_or_else(|| Error::not_found("sandbox", &sandbox.id))?;
        let environment = self.start_for(&record).await?.environment;
        let warnings =
            guest.ask("take its environment", START_LIMIT, |agent| agent.set_environment(environment));
        match warnings.await?.into_iter().next() {
            Some(warning) => Err(Error::conflict("upgrade_failed", warning)),
            None => Ok(()),
        }
    }
}
