"""Points Boat's client at the daemon of SLIPWAY_HOME. `tests/e2e/sdk.rs` runs these tests, a file at a time."""

import contextlib
import json
import os
import subprocess
from urllib.parse import urlsplit

import pytest
import requests
from boat_sdk import BoatApi, Configuration, CreateSandboxRequest
from boat_sdk.exceptions import NotFoundException

pytest.register_assert_rewrite("support")
from support import CheckedClient, unique  # noqa: E402


@pytest.fixture(scope="session")
def slipway():
    def call(*arguments, **variables):
        line = [os.environ["TESTED_BINARY"], *arguments]
        return subprocess.check_output(line, text=True, env={**os.environ, **variables}).strip()

    assert os.environ["SLIPWAY_HOME"]
    return call


@pytest.fixture(scope="session")
def connection(slipway):
    found = json.loads(slipway("connect", "--json"))
    # Without a host of ours, the client would send the token to its vendor.
    assert urlsplit(found["BOAT_API_BASE"]).hostname == "127.0.0.1"
    return found["BOAT_API_BASE"], found["BOAT_API_KEY"]


@pytest.fixture(scope="session")
def http():
    """A plain client with no token."""
    with requests.Session() as session:
        session.trust_env = False
        yield session


@pytest.fixture(scope="session")
def document(connection, http):
    return http.get(f"{connection[0]}/openapi.json").json()


@pytest.fixture(scope="session")
def client(connection, document):
    return lambda token: BoatApi(CheckedClient(Configuration(host=connection[0], access_token=token), document))


@pytest.fixture(scope="session")
def api(client, connection):
    return client(connection[1])


@pytest.fixture(scope="session")
def box(slipway):
    """A small running sandbox, which tests share."""
    sandbox = slipway("new", "--image", "minimal", "--cpus", "1", "--memory", "1G")
    yield sandbox
    slipway("delete", sandbox, "--yes")


@pytest.fixture(scope="session")
def seed(slipway, box):
    """A named snapshot of a small sandbox, since the client can name neither an image nor a small enough size."""
    name = unique("seed")
    slipway("snapshot", "save", box, name)
    yield name
    slipway("snapshot", "rm", name)


@pytest.fixture
def keep(api):
    """Takes a sandbox's id, and deletes it after the test."""
    made = []
    yield lambda sandbox: made.append(sandbox) or sandbox
    for sandbox in made:
        with contextlib.suppress(NotFoundException):
            api.delete_sandbox(sandbox, sandbox)


@pytest.fixture
def new_box(api, seed, keep):
    def create(**fields):
        request = CreateSandboxRequest(var_from=seed, type=None, **fields)
        return keep(api.create(create_sandbox_request=request).sandbox.id)

    return create


@pytest.fixture
def person(slipway, client):
    """Makes an account, and gives a client with its key."""
    logins = []

    def create():
        logins.append(unique("person"))
        slipway("account", "create", logins[-1], "--email", "person@example.com")
        return client(slipway("token", "create", "--account", logins[-1]))

    yield create
    for login in logins:
        slipway("account", "rm", login, "--yes")


@pytest.fixture
def box_of(slipway):
    """Starts a small sandbox with the key of a person's client. It goes with their account."""

    def create(api, *more):
        token = api.api_client.configuration.access_token
        return slipway("new", "--image", "minimal", "--cpus", "1", "--memory", "1G", *more, SLIPWAY_TOKEN=token)

    return create
