"""These run against a daemon with no hypervisor."""

import functools
import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

from boat_sdk import BoatApi, ErrorEnvelope

MISSING = re.compile(
    r"/(prompts?|events|conversations|steer|interrupt|desktop|credential-profiles|ai-\w+|ci|repos|telemetry|download)"
    r"(/|$)"
)
# Anything else is only read. The other writes have the daemon connect to an address that they name, or stop.
WRITABLE = re.compile(
    r"/(sandboxes|snapshots|saved-snapshots|named-snapshots|disks|environments|secrets|transfers"
    r"|accounts?|api-keys|orgs)\b"
)


def test_what_slipway_lacks_answers_501(connection, http):
    source = inspect.getsource(inspect.getmodule(BoatApi))
    operations = re.findall(r"method='(\w+)',\s+resource_path='([^']+)'", source)
    lacking = [(method, path) for method, path in operations if MISSING.search(path) and "/environments" not in path]
    assert (len(operations), len(lacking)) == (126, 36)
    for method, path in lacking:
        url = connection[0] + re.sub(r"{\w+}", "x", path)
        reply = http.request(method, url, headers={"Authorization": f"Bearer {connection[1]}"})
        assert (reply.status_code, ErrorEnvelope.from_json(reply.text).code) == (501, "not_implemented"), path


def test_every_reference_leads_somewhere(document):
    pointers = set(re.findall(r'"\$ref": "#/([^"]+)"', json.dumps(document)))
    assert pointers
    for pointer in pointers:
        assert functools.reduce(dict.get, pointer.split("/"), document), pointer


def test_every_other_operation_is_called_by_some_test():
    source = inspect.getsource(inspect.getmodule(BoatApi))
    operations = re.findall(r"def _(\w+)_serialize\(.*?resource_path='([^']+)'", source, re.DOTALL)
    tests = "".join(file.read_text() for file in Path(__file__).parent.glob("*.py"))
    tests = tests.replace("{family}", "saved") + tests.replace("{family}", "named")
    wanted = [name for name, path in operations if not MISSING.search(path) or "/environments" in path]
    assert len(wanted) == 90
    assert [name for name in wanted if not re.search(rf'(\.|f"){name}(_without_preload_content)?\b', tests)] == []


def test_generated_requests_get_no_500_and_no_reply_that_breaks_the_document(document, connection, tmp_path):
    paths = {
        path: {method: operation for method, operation in methods.items() if method == "get" or WRITABLE.match(path)}
        for path, methods in document["paths"].items()
    }
    (tmp_path / "openapi.json").write_text(json.dumps({**document, "paths": {p: m for p, m in paths.items() if m}}))
    # 501 answers a repository that is named as on GitHub, and 503 a start with no hypervisor.
    settings = '[checks.not_a_server_error]\nexpected-statuses = ["2xx", "3xx", "4xx", "501", "503"]\n'
    (tmp_path / "schemathesis.toml").write_text(settings)
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    # The `coverage` phase would also send the methods that were just left out.
    line = [sys.executable, "-m", "schemathesis.cli", "run", "openapi.json", "--url", connection[0], "--checks", checks]
    line += ["--header", f"Authorization: Bearer {connection[1]}", "--phases", "fuzzing", "--max-examples", "10"]
    line += ["--seed", "1", "--suppress-health-check", "all", "--request-timeout", "120", "--no-shrink"]
    done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and " generated" in done.stdout, done.stdout + done.stderr
