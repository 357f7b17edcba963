"""What the tests of Boat's client share."""

import contextlib
import json
import re
import time
import uuid
from urllib.parse import urlsplit

import jsonschema_rs
import pytest
from boat_sdk import ApiClient, ApiException, CommandRequest, ErrorEnvelope


class CheckedClient(ApiClient):
    """Boat's client, which also holds each successful JSON reply against slipway's OpenAPI document."""

    def __init__(self, configuration, document):
        super().__init__(configuration)
        self.document = document

    def call_api(self, method, url, *more, **named):
        reply = super().call_api(method, url, *more, **named)
        if reply.status < 300 and reply.response.headers.get("content-type") == "application/json":
            path = urlsplit(url).path.removeprefix("/api/v1")
            paths = self.document["paths"]
            matching = [known for known in paths if re.fullmatch(re.sub(r"{\w+}", "[^/]+", known), path)]
            operation = paths[min(matching, key=lambda known: known.count("{"))][method.lower()]
            schema = operation["responses"][str(reply.status)]["content"]["application/json"]["schema"]
            jsonschema_rs.validate({**schema, "components": self.document["components"]}, json.loads(reply.read()))
        return reply


@contextlib.contextmanager
def refused(status, code, saying=""):
    with pytest.raises(ApiException) as caught:
        yield
    error = ErrorEnvelope.from_json(caught.value.body)
    assert (caught.value.status, error.status, error.code) == (status, status, code), error.message
    assert saying in error.message


def command(api, sandbox, line, **fields):
    return api.command(sandbox, CommandRequest(command=line, **fields)).actual_instance


def run(api, sandbox, line, **fields):
    """The output of a line that must succeed."""
    done = command(api, sandbox, line, timeout_seconds=300, **fields)
    assert done.success, done
    return done.stdout.strip()


def eventually(look):
    """The first thing that `look` gives."""
    deadline = time.monotonic() + 300
    while not (found := look()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.2)
    return found


def stop(api, sandbox):
    api.stop(sandbox)
    eventually(lambda: api.get(sandbox).sandbox.state == "archived")


def unique(word):
    """Other tests use the same account at the same time."""
    return f"{word}-{uuid.uuid4().hex[:8]}x"
