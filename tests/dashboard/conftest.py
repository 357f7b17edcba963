"""Points Chromium at the daemon of SLIPWAY_HOME. `tests/e2e/dashboard.rs` runs these tests, a file at a time.

With DASHBOARD_FOLDER set, the browser takes the pages' files from there, so a change to one needs no build.
"""

import os
import shutil
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

PATIENCE = int(os.environ.get("DASHBOARD_PATIENCE", 240)) * 1000
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND , EXCLUDE 127.0.0.1",
]


@pytest.fixture(scope="session")
def slipway():
    def call(*arguments, **variables):
        line = [os.environ["TESTED_BINARY"], *arguments]
        done = subprocess.run(line, check=True, stdout=subprocess.PIPE, text=True, env=os.environ | variables)
        return done.stdout.strip()

    assert os.environ["SLIPWAY_HOME"]
    return call


@pytest.fixture(scope="session")
def browser():
    program = shutil.which("chromium-headless-shell") or shutil.which("chromium")
    assert program, "`scripts/install-prerequisites test` installs Chromium"
    expect.set_options(timeout=PATIENCE)
    with sync_playwright() as playwright:
        with playwright.chromium.launch(executable_path=program, args=FLAGS) as browser:
            yield browser


@pytest.fixture
def page(browser):
    """A tab in a new profile. An exception, a breach of the policy or a request to elsewhere fails the test."""
    context, faults = browser.new_context(viewport={"width": 1280, "height": 900}), []
    context.set_default_timeout(PATIENCE)
    if folder := os.environ.get("DASHBOARD_FOLDER"):
        context.route(lambda url: urlsplit(url).path.startswith("/dashboard/"), lambda route: serve(route, folder))

    def logged(message):
        if message.type == "error" and not message.text.startswith(("Failed to load resource", "WebSocket connection")):
            faults.append(message.text)

    def requested(request):
        if urlsplit(request.url).hostname not in ("127.0.0.1", None):
            faults.append(request.url)

    context.on("weberror", lambda error: faults.append(error.error))
    context.on("console", logged)
    context.on("request", requested)
    yield context.new_page()
    context.close()
    assert not faults


def serve(route, folder):
    name = urlsplit(route.request.url).path.removeprefix("/dashboard/")
    if name:
        route.fulfill(path=Path(folder, name))
    else:
        route.continue_()
