//! Environments and their secrets, and the output of a sandbox's setup. `environmentId` is an id or a name.

use axum::http::StatusCode;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::Deserialize;
use slipway_control::{Contents, Error, Given, Login, NetworkRules, guest_path};
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::Routes;
use crate::error::{ApiError, Result};
use crate::extract::{Api, Body, Path, Query, Who};
use crate::reply::{Reply, reply};
use crate::wire::*;

type Stored = slipway_control::Environment;
type Changed = Result<Reply<EnvironmentChange>>;

pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_environments, create_environment))
        .routes(routes!(get_environment, update_environment, patch_environment, delete_environment))
        .routes(routes!(upgrade_environment))
        .routes(routes!(set_variable, delete_variable))
        .routes(routes!(set_secret_file, delete_secret_file))
        .routes(routes!(add_repository))
        .routes(routes!(delete_repository))
        .routes(routes!(get_secrets, update_secrets))
        .routes(routes!(get_setup))
}

fn decode(
    path: &str,
    text: &str,
    encoding: Option<ContentEncoding>,
    code: &'static str,
) -> Result<Vec<u8>, Error> {
    match encoding.unwrap_or_default() {
        ContentEncoding::Utf8 => Ok(text.into()),
        ContentEncoding::Base64 => STANDARD
            .decode(text)
            .map_err(|_| Error::invalid(code, format!("the contents of {path:?} are not base64"))),
    }
}

impl SecretFile {
    /// As text, unless it is not UTF-8.
    pub fn new(path: String, contents: Vec<u8>) -> Self {
        match String::from_utf8(contents) {
            Ok(contents) => Self { path, contents, encoding: None },
            Err(binary) => Self {
                path,
                contents: STANDARD.encode(binary.as_bytes()),
                encoding: Some(ContentEncoding::Base64),
            },
        }
    }

    fn add_to(&self, contents: &mut Contents) -> Result<(), Error> {
        let bytes = decode(&self.path, &self.contents, self.encoding, "invalid_secret_files")?;
        contents.set_file(&self.path, Some(bytes))
    }

    /// Boat's routes reach only the user's home, and the files that are elsewhere already.
    fn check_within_home(&self, contents: &Contents) -> Result<(), Error> {
        let path = guest_path(&self.path, "invalid_secret_path")?;
        match path.starts_with('/') && !contents.files.contains_key(&path) {
            true => Err(Error::invalid("invalid_secret_path", format!("{path} is outside the user's home"))),
            false => Ok(()),
        }
    }
}

impl Repository {
    fn check_is_url(&self) -> Result<()> {
        let message = "repositories cannot be selected from GitHub: give one's URL as repositoryId";
        match self.repository_id.contains(':') {
            true => Ok(()),
            false => Err(ApiError::new(StatusCode::NOT_IMPLEMENTED, "not_implemented", message)),
        }
    }

    fn add_to(self, contents: &mut Contents) -> Result<(), Error> {
        contents.add_repository(&self.repository_id, self.base_branch, self.folder.as_deref())
    }
}

impl StartRequest {
    pub(super) fn given(&self) -> Result<Given, Error> {
        let file = |GivenFile { path, content, encoding }: &GivenFile| {
            decode(path, content, *encoding, "invalid_files").map(|bytes| (path.clone(), bytes))
        };
        let files = self.files.iter().flatten().map(file).collect::<Result<_, _>>()?;
        Given::new(self.setup_script.as_deref().unwrap_or_default(), files)
    }
}

fn latest_id(stored: &Stored) -> Option<String> {
    stored.versions.iter().find(|version| version.number == stored.version).map(|version| version.id.clone())
}

fn shown(stored: Stored, with_secrets: bool) -> Environment {
    let (latest_version_id, contents) = (latest_id(&stored), stored.contents);
    let targets =
        |kind, servers: Vec<String>| servers.into_iter().map(move |server| LoginTarget { kind, server });
    let version = |version: slipway_control::Version| EnvironmentVersion {
        id: version.id,
        version_number: version.number,
        sandbox_count: version.sandboxes,
        created_at: version.created_at,
    };
    Environment {
        id: stored.id,
        name: stored.name,
        is_default: stored.is_default,
        latest_version_id,
        latest_version_number: stored.version,
        safe_for_third_parties: contents.passes.nothing,
        pass_github: contents.passes.git,
        pass_secrets: contents.passes.secrets,
        pass_sandbox_credentials: contents.passes.sandbox_credentials,
        pass_agents_credentials: contents.passes.agents_credentials,
        env_contents: if with_secrets { contents.dotenv() } else { String::new() },
        variable_names: contents.variables.into_keys().collect(),
        secret_files: (contents.files.into_iter())
            .map(|(path, bytes)| SecretFile::new(path, if with_secrets { bytes.0 } else { Vec::new() }))
            .collect(),
        repositories: (contents.repositories.into_iter())
            .map(|(folder, from)| Repository {
                repository_id: from.url,
                base_branch: from.branch,
                folder: Some(folder),
            })
            .collect(),
        logins: targets(LoginKind::Git, contents.git_logins.into_keys().collect())
            .chain(targets(LoginKind::Registry, contents.registry_logins.into_keys().collect()))
            .collect(),
        start_script: (!contents.start_script.is_empty())
            .then(|| if with_secrets { contents.start_script } else { String::new() }),
        network: contents.network.map(|rules| NetworkRules::from(rules).into()),
        versions: stored.versions.into_iter().map(version).collect(),
    }
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Showing {
    /// False leaves out the values of variables, the contents of files and the script.
    secrets: Option<bool>,
    /// It is in the reply anyway.
    #[param(inline)]
    #[expect(dead_code, reason = "it is read to refuse anything else")]
    include: Option<super::network::Included>,
}

impl Showing {
    fn show(&self, stored: Stored) -> Environment {
        shown(stored, self.secrets != Some(false))
    }

    fn one(&self, stored: Stored) -> Reply<OneEnvironment> {
        reply("environment.info", OneEnvironment { success: true, environment: Some(self.show(stored)) })
    }
}

#[utoipa::path(get, path = "/environments", params(Showing), responses((status = 200, body = Success<EnvironmentList>)))]
async fn list_environments(
    control: Api,
    caller: Who,
    Query(showing): Query<Showing>,
) -> Result<Reply<EnvironmentList>> {
    let environments =
        control.environments(&caller).await?.into_iter().map(|one| showing.show(one)).collect();
    Ok(reply("environments.list", EnvironmentList { environments }))
}

/// Answers with all environments.
#[utoipa::path(post, path = "/environments", params(Showing), request_body = NewEnvironment,
    responses((status = 200, body = Success<EnvironmentList>)))]
async fn create_environment(
    control: Api,
    caller: Who,
    showing: Query<Showing>,
    Body(request): Body<NewEnvironment>,
) -> Result<Reply<EnvironmentList>> {
    control
        .create_environment(&caller, &request.name, request.safe_for_third_parties.unwrap_or(true))
        .await?;
    list_environments(control, caller, showing).await
}

#[utoipa::path(get, path = "/environments/{environmentId}", params(("environmentId" = String, Path), Showing),
    responses((status = 200, body = Success<OneEnvironment>)))]
async fn get_environment(
    control: Api,
    caller: Who,
    Path(id): Path<String>,
    Query(showing): Query<Showing>,
) -> Result<Reply<OneEnvironment>> {
    Ok(showing.one(control.environment(&caller, Some(&id)).await?))
}

fn replace_secrets(
    contents: &mut Contents,
    text: Option<String>,
    files: Option<Vec<SecretFile>>,
) -> Result<(), Error> {
    text.iter().try_for_each(|text| contents.set_dotenv(text))?;
    let Some(files) = files else { return Ok(()) };
    files.iter().try_for_each(|file| file.check_within_home(contents))?;
    contents.files.clear();
    files.iter().try_for_each(|file| file.add_to(contents))
}

#[utoipa::path(put, path = "/environments/{environmentId}", params(("environmentId" = String, Path), Showing),
    request_body = EnvironmentUpdate, responses((status = 200, body = Success<OneEnvironment>)))]
async fn update_environment(
    control: Api,
    caller: Who,
    Path(id): Path<String>,
    Query(showing): Query<Showing>,
    Body(request): Body<EnvironmentUpdate>,
) -> Result<Reply<OneEnvironment>> {
    if request.credential_profile_id.is_some() || request.proxy_ai_credentials == Some(true) {
        let message = "credentialProfileId and proxyAiCredentials are not supported";
        return Err(ApiError::invalid("unsupported_field", message));
    }
    request.repositories.iter().flatten().try_for_each(Repository::check_is_url)?;
    let network = match &request.network {
        Some(rules) => Some(rules.as_ref().map(NetworkRequest::change).transpose()?),
        None => None,
    };
    let edit = |stored: &mut Stored| {
        if let Some(name) = request.name {
            stored.name = name;
        }
        let contents = &mut stored.contents;
        let switches = [
            (&mut stored.is_default, request.is_default),
            (&mut contents.passes.nothing, request.safe_for_third_parties),
            (&mut contents.passes.git, request.pass_github),
            (&mut contents.passes.secrets, request.pass_secrets),
            (&mut contents.passes.sandbox_credentials, request.pass_sandbox_credentials),
            (&mut contents.passes.agents_credentials, request.pass_agents_credentials),
        ];
        switches.into_iter().for_each(|(switch, wanted)| *switch = wanted.unwrap_or(*switch));
        if let Some(network) = network {
            contents.network = network.map(|rules| rules.over(contents.network.take()));
        }
        if let Some(repositories) = request.repositories {
            contents.repositories.clear();
            repositories.into_iter().try_for_each(|repository| repository.add_to(contents))?;
        }
        request.start_script.iter().try_for_each(|script| contents.set_start_script(script))?;
        replace_secrets(contents, request.env_contents, request.secret_files)
    };
    Ok(showing.one(control.edit_environment(&caller, Some(&id), edit).await?))
}

async fn change(
    control: Api,
    caller: Who,
    id: &str,
    edit: impl FnOnce(&mut Contents) -> Result<(), Error>,
) -> Changed {
    let stored = control.edit_environment(&caller, Some(id), |stored| edit(&mut stored.contents)).await?;
    let change =
        EnvironmentChange { success: true, version_id: latest_id(&stored), version_number: stored.version };
    Ok(reply("environment.changed", change))
}

#[utoipa::path(patch, path = "/environments/{environmentId}", params(("environmentId" = String, Path)),
    request_body = EnvironmentPatch, responses((status = 200, body = Success<EnvironmentChange>)))]
async fn patch_environment(
    control: Api,
    caller: Who,
    Path(id): Path<String>,
    Body(patch): Body<EnvironmentPatch>,
) -> Changed {
    let log_in = |contents: &mut Contents, kind: LoginKind, server: String, login: Option<Login>| match kind {
        LoginKind::Git => contents.set_git_login(&server, login),
        LoginKind::Registry => contents.set_registry_login(&server, login),
    };
    let edit = move |contents: &mut Contents| {
        patch.remove_variables.into_iter().try_for_each(|name| contents.set_variable(name, None))?;
        patch.remove_secret_files.iter().try_for_each(|path| contents.set_file(path, None))?;
        patch.remove_repositories.iter().try_for_each(|which| contents.remove_repository(which))?;
        patch.remove_logins.into_iter().try_for_each(|old| log_in(contents, old.kind, old.server, None))?;
        patch.variables.into_iter().try_for_each(|(name, value)| contents.set_variable(name, Some(value)))?;
        patch.secret_files.iter().try_for_each(|file| file.add_to(contents))?;
        patch.repositories.into_iter().try_for_each(|repository| repository.add_to(contents))?;
        patch.logins.into_iter().try_for_each(|LoginRequest { kind, server, username, password }| {
            log_in(contents, kind, server, Some(Login { username, password }))
        })
    };
    change(control, caller, &id, edit).await
}

/// Erases every version. The default environment is refused.
#[utoipa::path(delete, path = "/environments/{environmentId}", params(("environmentId" = String, Path)),
    responses((status = 200, body = Success<OneEnvironment>)))]
async fn delete_environment(
    control: Api,
    caller: Who,
    Path(id): Path<String>,
) -> Result<Reply<OneEnvironment>> {
    control.delete_environment(&caller, &id).await?;
    Ok(reply("environment.deleted", OneEnvironment { success: true, environment: None }))
}

async fn upgrade(
    control: &Api,
    caller: &Who,
    to: &Stored,
    only: Option<Vec<String>>,
) -> Result<UpgradeOutcome> {
    let upgrade = control.upgrade(caller, to, only).await?;
    let failure =
        |(sandbox_id, message)| UpgradeFailure { sandbox_id, error: "upgrade_failed".into(), message };
    Ok(UpgradeOutcome {
        success: upgrade.failures.is_empty(),
        upgraded: upgrade.running + upgrade.stopped,
        upgraded_live: upgrade.running,
        upgraded_stopped: upgrade.stopped,
        failed: upgrade.failures.len() as u32,
        failures: upgrade.failures.into_iter().map(failure).collect(),
        latest_version_id: latest_id(to),
    })
}

/// Moves sandboxes to the latest version. Running ones have it for their next command.
#[utoipa::path(post, path = "/environments/{environmentId}/upgrade", params(("environmentId" = String, Path)),
    request_body = UpgradeRequest, responses((status = 200, body = Success<UpgradeOutcome>)))]
async fn upgrade_environment(
    control: Api,
    caller: Who,
    Path(id): Path<String>,
    Body(request): Body<UpgradeRequest>,
) -> Result<Reply<UpgradeOutcome>> {
    let stored = control.environment(&caller, Some(&id)).await?;
    Ok(reply("environment.upgraded", upgrade(&control, &caller, &stored, request.agent_ids).await?))
}

#[utoipa::path(put, path = "/environments/{environmentId}/vars/{key}",
    params(("environmentId" = String, Path), ("key" = String, Path)), request_body = VariableValue,
    responses((status = 200, body = Success<EnvironmentChange>)))]
async fn set_variable(
    control: Api,
    caller: Who,
    Path((id, name)): Path<(String, String)>,
    Body(request): Body<VariableValue>,
) -> Changed {
    change(control, caller, &id, |contents| contents.set_variable(name, Some(request.value))).await
}

#[utoipa::path(delete, path = "/environments/{environmentId}/vars/{key}",
    params(("environmentId" = String, Path), ("key" = String, Path)),
    responses((status = 200, body = Success<EnvironmentChange>)))]
async fn delete_variable(control: Api, caller: Who, Path((id, name)): Path<(String, String)>) -> Changed {
    change(control, caller, &id, |contents| contents.set_variable(name, None)).await
}

/// Its path is in the user's home.
#[utoipa::path(put, path = "/environments/{environmentId}/secret-files", params(("environmentId" = String, Path)),
    request_body = SecretFile, responses((status = 200, body = Success<EnvironmentChange>)))]
async fn set_secret_file(
    control: Api,
    caller: Who,
    Path(id): Path<String>,
    Body(file): Body<SecretFile>,
) -> Changed {
    change(control, caller, &id, |contents| {
        file.check_within_home(contents).and_then(|()| file.add_to(contents))
    })
    .await
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct SecretFileQuery {
    path: String,
}

#[utoipa::path(delete, path = "/environments/{environmentId}/secret-files",
    params(("environmentId" = String, Path), SecretFileQuery), responses((status = 200, body = Success<EnvironmentChange>)))]
async fn delete_secret_file(
    control: Api,
    caller: Who,
    Path(id): Path<String>,
    Query(query): Query<SecretFileQuery>,
) -> Changed {
    change(control, caller, &id, |contents| contents.set_file(&query.path, None)).await
}

#[utoipa::path(post, path = "/environments/{environmentId}/repos", params(("environmentId" = String, Path)),
    request_body = Repository, responses((status = 200, body = Success<EnvironmentChange>)))]
async fn add_repository(
    control: Api,
    caller: Who,
    Path(id): Path<String>,
    Body(repository): Body<Repository>,
) -> Changed {
    repository.check_is_url()?;
    change(control, caller, &id, |contents| repository.add_to(contents)).await
}

/// `repositoryId` is its URL or its folder.
#[utoipa::path(delete, path = "/environments/{environmentId}/repos/{repositoryId}",
    params(("environmentId" = String, Path), ("repositoryId" = String, Path)),
    responses((status = 200, body = Success<EnvironmentChange>)))]
async fn delete_repository(control: Api, caller: Who, Path((id, which)): Path<(String, String)>) -> Changed {
    change(control, caller, &id, |contents| contents.remove_repository(&which)).await
}

fn secrets(stored: Stored, pushed: Option<UpgradeOutcome>) -> Reply<Secrets> {
    let Environment { id, latest_version_id, env_contents, secret_files, .. } = shown(stored, true);
    let environment_id = latest_version_id.unwrap_or_else(|| id.clone());
    reply(
        "secrets.info",
        Secrets { success: true, environment_id, subenvironment_id: id, env_contents, secret_files, pushed },
    )
}

#[utoipa::path(get, path = "/secrets", responses((status = 200, body = Success<Secrets>)))]
async fn get_secrets(control: Api, caller: Who) -> Result<Reply<Secrets>> {
    Ok(secrets(control.environment(&caller, None).await?, None))
}

/// Changes the default environment, and upgrades its sandboxes.
#[utoipa::path(post, path = "/secrets", request_body = SecretsRequest, responses((status = 200, body = Success<Secrets>)))]
async fn update_secrets(
    control: Api,
    caller: Who,
    Body(request): Body<SecretsRequest>,
) -> Result<Reply<Secrets>> {
    let edit = |stored: &mut Stored| {
        replace_secrets(&mut stored.contents, request.env_contents, request.secret_files)
    };
    let stored = control.edit_environment(&caller, None, edit).await?;
    let pushed = upgrade(&control, &caller, &stored, None).await?;
    Ok(secrets(stored, Some(pushed)))
}

/// The end of what the latest setup printed, with the sandbox's secrets blanked out.
#[utoipa::path(get, path = "/sandboxes/{sandboxId}/setup", params(("sandboxId" = String, Path)),
    responses((status = 200, body = Success<SetupReport>)))]
async fn get_setup(control: Api, caller: Who, Path(id): Path<String>) -> Result<Reply<SetupReport>> {
    let (setup, output) = control.setup_output(&caller, &id).await?;
    Ok(reply(
        "setup.info",
        SetupReport { status: setup.status, exit_code: setup.exit, error: setup.error, output },
    ))
}
