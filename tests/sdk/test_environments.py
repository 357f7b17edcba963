import base64

import pytest
from boat_sdk import (
    AddEnvironmentRepoRequest,
    CreateSandboxEnvironmentRequest,
    CreateSandboxRequest,
    CreateSandboxRequestFilesInner,
    ForkRequest,
    ResumeRequest,
    SecretFile,
    SecretsUpdateRequest,
    SetEnvironmentSecretFileRequest,
    SetEnvironmentVarRequest,
    UpdateSandboxEnvironmentRequest,
    UpgradeSandboxEnvironmentRequest,
)

from support import eventually, refused, run, stop, unique


@pytest.fixture
def environment(api):
    request = CreateSandboxEnvironmentRequest(name=unique("env"), safe_for_third_parties=False)
    [made] = [each for each in api.create_environment(request).environments if each.name == request.name]
    yield made
    assert api.delete_environment(made.id).success


def read(api, environment):
    return next(each for each in api.environments(include=["inboundAllow"]).environments if each.id == environment.id)


def test_each_change_makes_a_version(api, environment):
    with refused(409, "create_failed"):
        api.create_environment(CreateSandboxEnvironmentRequest(name=environment.name))
    update = UpdateSandboxEnvironmentRequest(
        env_contents="A=1\nB=2\n", secret_files=[SecretFile(path="a", contents="1")]
    )
    assert api.update_environment(environment.id, update).environment.secret_files[0].contents == "1"
    repository = "https://git.example.test/app.git"
    changes = [
        api.delete_environment_var(environment.id, "A"),
        api.delete_environment_secret_file("a", environment.id),
        api.add_environment_repo(environment.id, AddEnvironmentRepoRequest(repository_id=repository)),
        api.delete_environment_repo(environment.id, repository),
    ]
    first = changes[0].version_number
    assert [change.version_number for change in changes] == list(range(first, first + 4))
    now = read(api, environment)
    assert (now.secret_files, str(now.latest_version_id)) == ([], str(changes[-1].version_id))
    assert "A=" not in now.env_contents and "B=" in now.env_contents
    with refused(400, "invalid_secret_path"):
        api.set_environment_secret_file(environment.id, SetEnvironmentSecretFileRequest(path="../x", contents="1"))


def test_a_sandbox_keeps_its_version_until_it_is_upgraded(api, environment, new_box, keep):
    api.set_environment_var(environment.id, "STAGE", SetEnvironmentVarRequest(value="one"))
    api.set_environment_secret_file(environment.id, SetEnvironmentSecretFileRequest(path=".keys/a", contents="key"))
    sandbox = new_box(environment=environment.name, env={"OWN": "mine"})
    later = api.set_environment_var(environment.id, "STAGE", SetEnvironmentVarRequest(value="two"))
    assert run(api, sandbox, "echo $STAGE $OWN; cat .keys/a") == "one mine\nkey"

    assert (
        api.upgrade_environment(
            environment.id, upgrade_sandbox_environment_request=UpgradeSandboxEnvironmentRequest(agent_ids=[sandbox])
        ).upgraded
        == 1
    )
    assert run(api, sandbox, "echo $STAGE") == "two"
    shown = api.get(sandbox).sandbox
    assert (shown.environment, shown.environment_version) == (environment.name, later.version_number)

    bare = api.fork(sandbox, fork_request=ForkRequest(no_env=True))
    assert run(api, keep(bare.id), "echo [$STAGE$OWN]; test ! -e .keys/a") == "[]"
    assert bare.sandbox.environment is None
    with refused(400, "unknown_environment"):
        new_box(environment="nowhere")
    with refused(400, "invalid_env"):
        new_box(env={"BOAT_ID": "mine"})


def test_secrets_reach_running_sandboxes(person, box_of):
    """This changes what every sandbox of the account is given."""
    api = person()
    sandbox = box_of(api)
    api.update_secrets(
        SecretsUpdateRequest(env_contents="PUSHED=yes", secret_files=[SecretFile(path="f", contents="1")])
    )
    assert api.secrets().secret_files[0].path == "f"
    assert run(api, sandbox, "echo $PUSHED; cat f") == "yes\n1"
    assert api.update_secrets(SecretsUpdateRequest(env_contents="", secret_files=[])).secret_files == []


def test_given_files_are_there_for_the_setup_script(api, new_box, slipway):
    given = CreateSandboxRequestFilesInner(
        path="in/file", content=base64.b64encode(b"given").decode(), encoding="base64"
    )
    sandbox = new_box(files=[given], setup_script="cat in/file >&2; exit 4")
    slipway("wait", sandbox, "--for", "services")
    eventually(lambda: api.get(sandbox).sandbox.setup_status == "failed")
    assert api.get(sandbox).sandbox.setup_error == "exit code 4: given"


def test_a_key_is_limited_to_environments(api, environment, client, connection, http, box, seed, box_of, keep):
    """The client can send only a key's actions."""

    def key(**limits):
        headers = {"Authorization": f"Bearer {connection[1]}"}
        return http.post(f"{connection[0]}/api-keys/scoped", json={"preset": "admin", **limits}, headers=headers)

    assert [key(environmentIds=ids).status_code for ids in ([], ["nowhere"])] == [400, 404]
    made = key(environmentIds=[str(environment.id)]).json()
    scope = next(each.scope for each in api.api_keys().api_keys if each.id == made["apiKey"]["id"])
    assert (scope.restriction, scope.environments.actual_instance) == ("limited", [str(environment.id)])

    limited = client(made["secret"])
    assert [each.id for each in limited.environments().environments] == [environment.id]
    limited.set_environment_var(environment.id, "STAGE", SetEnvironmentVarRequest(value="own"))
    sandbox = keep(box_of(limited, "--environment", environment.name))
    assert run(limited, sandbox, "echo $STAGE") == "own"
    assert [each.id for each in limited.sandboxes().sandboxes] == [sandbox]
    base = next(each.id for each in api.environments().environments if each.is_default)
    for beyond in (limited.secrets, lambda: limited.get(box), lambda: limited.delete_environment(base)):
        with refused(404, "not_found"):
            beyond()
    with refused(404, "snapshot_not_found"):
        limited.create(create_sandbox_request=CreateSandboxRequest(var_from=seed, environment=environment.name))

    stop(limited, sandbox)
    of_sandbox = client(key(sandboxIds=[sandbox]).json()["secret"])
    for beyond in (
        limited.create,
        limited.list_snapshots,
        lambda: limited.create_environment(CreateSandboxEnvironmentRequest(name="more")),
        lambda: limited.update_environment(environment.id, UpdateSandboxEnvironmentRequest(is_default=True)),
        lambda: limited.update_environment(environment.id, UpdateSandboxEnvironmentRequest(name="other")),
        lambda: limited.fork(sandbox, fork_request=ForkRequest(no_env=True)),
        lambda: limited.resume(sandbox, ResumeRequest(environment="base")),
        lambda: of_sandbox.resume(sandbox, ResumeRequest(environment="base")),
        of_sandbox.environments,
    ):
        with refused(403, "forbidden"):
            beyond()
