"""The first lines of a program for Boat: a sandbox of the default image and size, a command, and SSH."""

import subprocess

from boat_sdk import SshKeyRequest
from boat_sdk.boat_helpers import exec_command, stop_and_remove, wait_until_ready

from support import eventually, refused


def test_a_create_with_no_request_gives_a_sandbox_that_ssh_reaches(api, keep, tmp_path):
    created = api.create()
    sandbox = keep(created.sandbox.id)
    assert (created.ttl_seconds, created.sandbox.type, created.sandbox.environment) == (3600, "default", "base")
    wait_until_ready(api, sandbox, timeout_seconds=900, poll_interval_seconds=2)
    said = exec_command(api, sandbox, "whoami; pwd; nproc; sudo whoami", timeout_seconds=300).actual_instance
    assert said.stdout.split() == ["user", "/home/user", "4", "root"]

    subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", tmp_path / "key"], check=True)
    with refused(400, "invalid_ssh_key"):
        api.ssh_key(sandbox, SshKeyRequest(key=(tmp_path / "key").read_text()))
    access = api.ssh_key(sandbox, SshKeyRequest(key=(tmp_path / "key.pub").read_text()), include=["caller"])
    assert access.ssh_endpoint.startswith("127.0.0.1:")
    (tmp_path / "pinned").write_text(f"box {access.host_key}\n")
    options = ["-F", "none", "-i", "key", "-oUserKnownHostsFile=pinned", "-oHostKeyAlias=box", "-oBatchMode=yes"]
    login = ["ssh", *options, f"ssh://{access.ssh_user}@{access.ssh_endpoint}", "echo in"]
    assert subprocess.check_output(login, cwd=tmp_path, stdin=subprocess.DEVNULL, text=True) == "in\n"

    deletion = stop_and_remove(api, sandbox, delete=True).operation
    eventually(lambda: api.get_deletion_operation(deletion.id).operation.status == "completed")
