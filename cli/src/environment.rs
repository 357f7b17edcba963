//! `env`, and reading the `.env` files and scripts that people save. Secrets are printed only on request.

use std::io::Read;
use std::path::{Path, PathBuf};

use reqwest::Method;
use slipway_api::wire::{
    Environment, EnvironmentList, EnvironmentPatch, EnvironmentUpdate, GivenFile, LoginKind, LoginRequest,
    LoginTarget, NetworkMode, NewEnvironment, OneEnvironment, Pairs, Repository, Sandbox, SecretFile,
    SetupReport, SetupStatus, UpgradeOutcome, UpgradeRequest,
};
use slipway_control::dotenv;

use crate::client::{Call, Client};
use crate::create::pair;
use crate::network::Egress;
use crate::output::{self, Format, table};
use crate::{Error, Result, error};

/// Above every limit of the daemon's, whose refusals say more.
const MAX_READ: u64 = 4 << 20;
const WITHOUT_SECRETS: &[(&str, bool)] = &[("secrets", false)];

#[derive(clap::Subcommand)]
pub(crate) enum Env {
    /// Make an empty environment
    Create { name: String },
    /// List environments
    Ls {
        #[command(flatten)]
        format: Format,
    },
    /// Describe an environment
    Show {
        name: String,
        /// Show the values of its variables too and, with --json, its files and its script
        #[arg(long)]
        reveal: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Erase an environment with all its versions
    Rm { name: String },
    /// Use an environment for sandboxes that name none
    Default { name: String },
    /// Set variables
    Set {
        name: String,
        #[arg(value_name = "K=V", required_unless_present = "env_file")]
        variables: Vec<String>,
        /// Read variables from a .env file, or - for standard input
        #[arg(long, value_name = "FILE")]
        env_file: Vec<PathBuf>,
    },
    /// Remove variables
    Unset {
        name: String,
        #[arg(value_name = "K", required = true)]
        variables: Vec<String>,
    },
    /// Add a secret file, which stays in the guest's memory
    File {
        name: String,
        /// A relative one starts at the user's home
        #[arg(value_name = "GUEST-PATH")]
        path: String,
        /// Or - for standard input
        #[arg(required_unless_present = "remove")]
        file: Option<PathBuf>,
        #[arg(long, conflicts_with = "file")]
        remove: bool,
    },
    /// Add a git repository to clone
    Repo {
        name: String,
        url: String,
        /// [default: the repository's own]
        #[arg(long, short)]
        branch: Option<String>,
        /// Where it goes, from the user's home [default: its name]
        #[arg(long, value_name = "PATH")]
        folder: Option<String>,
        #[arg(long, conflicts_with_all = ["branch", "folder"])]
        remove: bool,
    },
    /// Add a login for git over HTTP, or for Docker. The password or token is read from standard input
    Login {
        name: String,
        #[arg(value_parser = ["git", "registry"])]
        kind: String,
        /// A host or, for git, the start of URLs
        server: String,
        #[arg(long, short, required_unless_present = "remove")]
        username: Option<String>,
        #[arg(long, conflicts_with = "username")]
        remove: bool,
    },
    /// Set the script that runs at every start
    Script {
        name: String,
        /// Or - for standard input
        #[arg(required_unless_present = "remove")]
        file: Option<PathBuf>,
        #[arg(long, conflicts_with = "file")]
        remove: bool,
    },
    /// Set what its sandboxes may reach, unless they have a policy of their own
    Network {
        name: String,
        #[arg(value_parser = ["open", "deny"], conflicts_with = "network")]
        mode: Option<String>,
        #[command(flatten)]
        egress: Egress,
    },
    /// Move its sandboxes to its latest version
    Upgrade {
        name: String,
        /// Only these
        #[arg(value_name = "ID")]
        ids: Vec<String>,
    },
}

impl Env {
    pub(crate) async fn run(self) -> Result<()> {
        let (mut patch, mut update) = (EnvironmentPatch::default(), EnvironmentUpdate::default());
        let name = match self {
            Self::Create { name } => return create(name).await,
            Self::Ls { format } => {
                let call = Client::connect().await?.get(&["environments"]).query(WITHOUT_SECRETS);
                return format.print(&call.read::<EnvironmentList>().await?.environments, |all| list(all));
            }
            Self::Show { name, reveal, format } => {
                let call =
                    Client::connect().await?.get(&["environments", &name]).query(&[("secrets", reveal)]);
                let found = call.read::<OneEnvironment>().await?.environment;
                return format.print(&found, |found| found.iter().map(describe).collect());
            }
            Self::Rm { name } => return send(Method::DELETE, &name, &()).await,
            Self::Upgrade { name, ids } => return upgrade(&name, ids).await,
            Self::Default { name } => {
                update.is_default = Some(true);
                return send(Method::PUT, &name, &update).await;
            }
            Self::Script { name, file, .. } => {
                update.start_script = Some(file.as_deref().map(read_text).transpose()?.unwrap_or_default());
                return send(Method::PUT, &name, &update).await;
            }
            Self::Network { name, mode, egress } => {
                let missing = || Error::Usage("give open, deny or --allow".into());
                update.network = Some(Some(egress.with_mode(mode).request()?.ok_or_else(missing)?));
                return send(Method::PUT, &name, &update).await;
            }
            Self::Set { name, variables, env_file } => {
                for file in &env_file {
                    patch.variables.extend(read_env_file(file)?);
                }
                // Not left to the parser of arguments, which would repeat the text.
                for (at, text) in variables.iter().enumerate() {
                    let (key, value) =
                        pair(text).map_err(|how| Error::Usage(format!("variable {}: {how}", at + 1)))?;
                    patch.variables.insert(key, value);
                }
                name
            }
            Self::Unset { name, variables } => {
                patch.remove_variables = variables;
                name
            }
            Self::File { name, path, file, .. } => {
                match file {
                    Some(file) => patch.secret_files.push(SecretFile::new(path, read(&file)?)),
                    None => patch.remove_secret_files.push(path),
                }
                name
            }
            Self::Repo { name, url, branch, folder, remove } => {
                match remove {
                    false => patch.repositories.push(Repository {
                        repository_id: url,
                        base_branch: branch,
                        folder,
                    }),
                    true => patch.remove_repositories.push(url),
                }
                name
            }
            Self::Login { name, kind, server, username, .. } => {
                let kind = if kind == "git" { LoginKind::Git } else { LoginKind::Registry };
                match username {
                    Some(username) => {
                        patch.logins.push(LoginRequest { kind, server, username, password: password()? })
                    }
                    None => patch.remove_logins.push(LoginTarget { kind, server }),
                }
                name
            }
        };
        send(Method::PATCH, &name, &patch).await
    }
}

async fn create(name: String) -> Result<()> {
    let request = NewEnvironment { name, safe_for_third_parties: Some(false) };
    Client::connect().await?.post(&["environments"]).query(WITHOUT_SECRETS).json(&request).call().await?;
    output::bytes(format!("{}\n", request.name).as_bytes())
}

async fn send(method: Method, name: &str, body: &impl serde::Serialize) -> Result<()> {
    let call = Client::connect().await?.request(method, &["environments", name]);
    call.query(WITHOUT_SECRETS).json(body).call().await.map(drop)
}

async fn upgrade(name: &str, ids: Vec<String>) -> Result<()> {
    let request = UpgradeRequest { agent_ids: Some(ids).filter(|ids| !ids.is_empty()) };
    let call = Client::connect().await?.post(&["environments", name, "upgrade"]);
    let outcome: UpgradeOutcome = call.json(&request).read().await?;
    output::notice(&format!(
        "upgraded {} running and {} stopped",
        outcome.upgraded_live, outcome.upgraded_stopped
    ));
    let failures = outcome.failures.into_iter();
    error::all(
        failures
            .map(|failure| Err(Error::Daemon(format!("{}: {}", failure.sandbox_id, failure.message))))
            .collect(),
    )
}

fn list(all: &[Environment]) -> String {
    let row = |one: &Environment| {
        [
            format!("{}{}", one.name, if one.is_default { " (default)" } else { "" }),
            one.latest_version_number.to_string(),
            one.variable_names.len().to_string(),
            one.secret_files.len().to_string(),
            one.repositories.len().to_string(),
            one.logins.len().to_string(),
            one.versions.iter().map(|version| version.sandbox_count).sum::<u32>().to_string(),
        ]
    };
    let heading = ["NAME", "VERSION", "VARIABLES", "FILES", "REPOS", "LOGINS", "RUNNING"].map(String::from);
    table([heading].into_iter().chain(all.iter().map(row)))
}

fn describe(one: &Environment) -> String {
    let mut facts = vec![("name", one.name.clone()), ("version", one.latest_version_number.to_string())];
    let withheld = [
        (one.safe_for_third_parties, "all but its network policy"),
        (!one.pass_secrets, "variables, files and registry logins"),
        (!one.pass_github, "repositories and git logins"),
    ];
    facts.extend(withheld.into_iter().filter(|(is, _)| *is).map(|(_, what)| ("withholds", what.into())));
    let values = dotenv::parse(&one.env_contents, |_| None).unwrap_or_default();
    let variable = |name: &String| values.get(name).map_or(name.clone(), |value| format!("{name}={value}"));
    facts.extend(one.variable_names.iter().map(|name| ("variable", variable(name))));
    facts.extend(one.secret_files.iter().map(|file| ("file", file.path.clone())));
    facts.extend(one.repositories.iter().map(|Repository { repository_id, base_branch, folder }| {
        let branch = base_branch.as_ref().map(|branch| format!(" ({branch})")).unwrap_or_default();
        ("repository", format!("{repository_id}{branch} in {}", folder.as_deref().unwrap_or_default()))
    }));
    facts.extend(one.logins.iter().map(|LoginTarget { kind, server }| match kind {
        LoginKind::Git => ("git login", server.clone()),
        LoginKind::Registry => ("registry login", server.clone()),
    }));
    facts.extend(one.start_script.iter().map(|_| ("script", "at every start".into())));
    facts.extend(one.network.iter().map(|network| match network.mode {
        NetworkMode::Open => ("network", "open".into()),
        NetworkMode::Deny => ("network", "deny".into()),
        NetworkMode::Allow => ("network", format!("allow {}", network.allow.join(" "))),
    }));
    table(facts.into_iter().map(|(name, value)| [name.into(), value]))
}

/// `-` is standard input.
fn read(file: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let outcome = match file == Path::new("-") {
        true => std::io::stdin().take(MAX_READ + 1).read_to_end(&mut bytes),
        false => std::fs::File::open(file).and_then(|file| file.take(MAX_READ + 1).read_to_end(&mut bytes)),
    };
    match outcome.map_err(Error::io(format!("reading {}", file.display())))? as u64 > MAX_READ {
        true => {
            Err(Error::Usage(format!("{} is too large to send this way: use `slipway cp`", file.display())))
        }
        false => Ok(bytes),
    }
}

pub(crate) fn read_text(file: &Path) -> Result<String> {
    let text = String::from_utf8(read(file)?).ok().filter(|text| !text.contains('\0'));
    text.ok_or_else(|| Error::Usage(format!("{} is not UTF-8 text: save it as that", file.display())))
}

pub(crate) fn read_env_file(file: &Path) -> Result<Pairs> {
    dotenv::parse(&read_text(file)?, |name| std::env::var(name).ok())
        .map_err(|error| Error::Usage(format!("{}, {error}", file.display())))
}

pub(crate) fn given_file((path, file): &(String, String)) -> Result<GivenFile> {
    let SecretFile { path, contents, encoding } = SecretFile::new(path.clone(), read(Path::new(file))?);
    Ok(GivenFile { path, content: contents, encoding })
}

fn password() -> Result<String> {
    let mut line = String::new();
    std::io::stdin().read_line(&mut line).map_err(Error::io("reading the password"))?;
    match dotenv::plain_text(&line).trim_end_matches('\n') {
        "" => Err(Error::Usage("give the password or token on standard input".into())),
        password => Ok(password.into()),
    }
}

/// Its status and, if it failed, why.
pub(crate) fn setup_in_words(status: SetupStatus, error: Option<&str>) -> String {
    let status = format!("{status:?}").to_lowercase();
    error.map_or(status.clone(), |error| format!("{status}: {error}"))
}

/// Fails if the sandbox's setup did.
pub(crate) fn setup_outcome(sandbox: &Sandbox) -> Result<()> {
    match &sandbox.setup_error {
        Some(why) => {
            Err(Error::Setup { id: sandbox.id.clone(), why: why.clone(), exit: sandbox.setup_exit_code })
        }
        None => Ok(()),
    }
}

pub(crate) async fn print_setup(client: &Client, id: &str, format: Format) -> Result<()> {
    let report: SetupReport = client.get(&["sandboxes", id, "setup"]).read().await?;
    format.print(&report, |report| report.output.stdout.trim_end_matches('\n').into())?;
    if !format.json {
        eprint!("{}", output::clean(&report.output.stderr));
        let why = report
            .exit_code
            .filter(|&code| code != 0)
            .map(|code| format!("exit code {code}"))
            .or(report.error);
        output::notice(&format!("setup {}", setup_in_words(report.status, why.as_deref())));
    }
    Ok(())
}
