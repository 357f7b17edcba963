import io
import tarfile

import pytest
from boat_sdk import CreateSandboxRequest, NamedSnapshotSaveRequest, SavedSnapshotSaveRequest

from support import eventually, refused, run, stop, unique


def test_a_stopped_disk_is_listed_read_and_deleted(api, new_box, slipway):
    sandbox = new_box()
    run(api, sandbox, "mkdir work; echo early >work/file")
    early = slipway("snapshot", "take", sandbox)
    run(api, sandbox, "echo late >work/file")
    stop(api, sandbox)

    latest = api.get_latest_sandbox_snapshot(sandbox).snapshot
    page = api.list_sandbox_snapshots(sandbox, limit=1)
    older = api.list_sandbox_snapshots(sandbox, cursor=page.page_info.next_cursor).snapshots
    assert [snapshot.id for snapshot in page.snapshots] == [latest.id]
    assert early in [str(snapshot.id) for snapshot in older]
    assert latest.id in [snapshot.id for snapshot in api.list_snapshots(limit=200).snapshots]

    tree = api.get_snapshot_tree(latest.id)
    assert tree.sandbox_id == sandbox and any(entry.path.endswith("home/user/work/file") for entry in tree.entries)
    assert api.get_snapshot_file(latest.id, "/home/user/work/file") == b"late\n"
    folder = api.get_snapshot_file_with_http_info(latest.id, "/home/user/work")
    assert {name.lower(): value for name, value in folder.headers.items()}["x-snapshot-entry-kind"] == "dir"
    with tarfile.open(fileobj=io.BytesIO(folder.data)) as archive:
        assert [archive.extractfile(entry).read() for entry in archive if entry.isfile()] == [b"late\n"]

    assert api.delete_snapshot(older[0].id, str(older[0].id)).operation.kind == "snapshot"
    assert api.delete_sandbox_snapshots(sandbox, sandbox).operations
    assert api.get_latest_sandbox_snapshot(sandbox).snapshot is None
    with refused(409, "snapshot_data_expired"):
        api.resume(sandbox)


@pytest.mark.parametrize(("family", "save"), [("saved", SavedSnapshotSaveRequest), ("named", NamedSnapshotSaveRequest)])
def test_a_name_is_saved_listed_and_deleted(api, box, family, save):
    name, get = unique(family), getattr(api, f"get_{family}_snapshot")
    assert getattr(api, f"save_{family}_snapshot")(save(sandbox_id=box, name=name)).status == "saving"
    eventually(lambda: get(name).snapshot.status == "ready")
    assert get(name).snapshot.source_sandbox_id == box
    assert name in [snapshot.name for snapshot in getattr(api, f"list_{family}_snapshots")().snapshots]
    assert getattr(api, f"delete_{family}_snapshot")(name).status == "deleted"
    with refused(404, "not_found"):
        get(name)


def test_a_share_code_starts_a_sandbox_until_it_is_revoked(api, seed, keep):
    assert [found.name for found in api.list_saved_snapshots(name_prefix=seed).snapshots] == [seed]
    shared = api.create_snapshot_share(seed)
    request = CreateSandboxRequest(var_from=shared.share_code, type=None)
    copy = keep(api.create(create_sandbox_request=request).sandbox.id)
    assert [share.use_count for share in api.list_snapshot_shares(seed).shares] == [1]
    assert api.revoke_snapshot_share(seed, shared.share.id).share.status == "revoked"
    with refused(404, "snapshot_not_found"):
        api.create(create_sandbox_request=request)
    assert run(api, copy, "whoami") == "user"
