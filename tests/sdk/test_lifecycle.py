from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

from boat_sdk import (
    ApiException,
    CreateSandboxRequest,
    ForkRequest,
    ResumeRequest,
    SavedSnapshotSaveRequest,
    UpdateSandboxRequest,
)
from boat_sdk.boat_helpers import stop_and_remove, wait_until_idle, wait_until_ready

from support import eventually, refused, run, stop, unique

SOON = {"poll_interval_seconds": 0.2}


def test_stop_fork_and_resume(api, new_box, keep):
    name = unique("cycle")
    sandbox = new_box(name=name, env={"KEPT": "yes"}, labels={"a": "1"}, ttl_seconds=None)
    run(api, sandbox, "echo saved >file")
    assert api.resume(sandbox).sandbox.id == sandbox
    with refused(409, "sandbox_is_reachable"):
        api.recover(sandbox)
    processes = api.processes(sandbox)
    assert processes.live and processes.total >= 1 and 1 in [process.pid for process in processes.processes]

    stopping = stop_and_remove(api, sandbox)
    eventually(lambda: api.get_stop(sandbox, stopping.operation.id).stop.status == "completed")
    assert api.stop_with_http_info(sandbox).status_code == 200
    stopped = api.get(sandbox).sandbox
    assert (stopped.state, stopped.snapshot_available, stopped.last_snapshot_status) == ("archived", True, "completed")
    assert not api.processes(sandbox).live
    for verb in (lambda: run(api, sandbox, "true"), lambda: api.read_file(sandbox, "file")):
        with refused(409, "machine_not_running"):
            verb()
    with refused(409, "no_machine"):
        api.recover(sandbox)
    for seconds, count in ((60, 1), (-3600, 0)):
        before = datetime.now(UTC) + timedelta(seconds=seconds)
        assert len(api.sandboxes(name=name, stopped_before=before, data_expired=False).sandboxes) == count

    fork = api.fork(sandbox, fork_request=ForkRequest(labels={"b": "2"}))
    assert run(api, keep(fork.id), "cat file; echo $KEPT") == "saved\nyes"
    assert (fork.sandbox.labels, fork.sandbox.ttl_seconds) == ({"b": "2"}, 3600)

    resumed = api.resume(sandbox, ResumeRequest(env={"KEPT": "new"})).sandbox
    assert (resumed.state, resumed.archive_after) == ("provisioning", None)
    assert run(api, sandbox, "cat file; echo $KEPT") == "saved\nnew"

    api.update(sandbox, UpdateSandboxRequest(ttl_seconds=1, labels=None))
    assert eventually(lambda: api.get(sandbox).sandbox.stopped_at)
    assert api.get(sandbox).sandbox.labels == {}


def test_lists_filter_and_page(api, seed, keep):
    batch = unique("batch")
    request = CreateSandboxRequest(var_from=seed, type=None, count=3, name=batch, labels={"batch": batch, "x": "y"})
    made = [keep(sandbox.id) for sandbox in api.create(create_sandbox_request=request).sandboxes]
    first = api.sandboxes(label=[f"batch={batch}", "x=y"], limit=2, sort="asc")
    rest = api.sandboxes(name_prefix=batch, limit=2, sort="asc", cursor=first.page_info.next_cursor)
    assert (first.page_info.has_more, rest.page_info.has_more) == (True, False)
    assert sorted(sandbox.id for sandbox in first.sandboxes + rest.sandboxes) == sorted(made)

    for sandbox in made:
        wait_until_idle(api, sandbox, **SOON)
    for states, count in (("ready,idle,running", 3), ("idle", 3), ("running,cancelled", 0), ("archived", 0)):
        assert len(api.sandboxes(name_prefix=batch, state=states).sandboxes) == count
    with refused(400, "invalid_query"):
        api.sandboxes(state="asleep")
    with refused(400, "count_requires_from"):
        api.create(create_sandbox_request=CreateSandboxRequest(count=2))


def test_an_idempotency_key_makes_one_sandbox(api, seed, keep):
    key = unique("key")
    request = CreateSandboxRequest(var_from=seed, type=None, name=key)

    def create(_=None):
        try:
            return keep(api.create(idempotency_key=key, create_sandbox_request=request).sandbox.id)
        except ApiException as error:
            assert "idempotency_in_progress" in error.body

    with ThreadPoolExecutor(4) as pool:
        [sandbox] = set(pool.map(create, range(4))) - {None}
    assert [found.id for found in api.sandboxes(name=key).sandboxes] == [sandbox]
    wait_until_ready(api, sandbox, **SOON)
    again = api.create(idempotency_key=key, create_sandbox_request=request)
    assert (again.status, again.sandbox.id) == ("ready", sandbox)
    with refused(409, "idempotency_key_reused"):
        api.fork(sandbox, idempotency_key=key)
    assert keep(api.fork(sandbox, idempotency_key=key * 2).id) == api.fork(sandbox, idempotency_key=key * 2).id


def test_without_snapshots_or_monitoring_nothing_is_kept(api, new_box):
    sandbox = new_box(snapshots=False, monitoring=False)
    run(api, sandbox, "echo secret >file")
    for verb in (api.command_history, api.processes):
        with refused(409, "monitoring_off"):
            verb(sandbox)
    with refused(409, "snapshots_off"):
        api.fork(sandbox)
    with refused(409, "snapshots_off"):
        api.save_saved_snapshot(SavedSnapshotSaveRequest(sandbox_id=sandbox, name=unique("never")))

    stop(api, sandbox)
    assert api.list_sandbox_snapshots(sandbox).snapshots == []
    assert api.get(sandbox).sandbox.data_expired_at
    with refused(409, "snapshot_data_expired"):
        api.resume(sandbox)
