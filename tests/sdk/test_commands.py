import base64
import json
from datetime import UTC, datetime, timedelta

from boat_sdk.boat_helpers import follow_command, run_command, stream_command

from support import command, eventually, refused, run, stop, unique


def text(frames, stream):
    return "".join(frame["data"] for frame in frames if frame["type"] == stream)


def test_a_blocking_command_takes_its_options_and_reports_its_end(api, box):
    assert run(api, box, "cat; pwd; whoami; echo $A", stdin="in\n", cwd="/tmp", user="root", env={"A": "b"}) == (
        "in\n/tmp\nroot\nb"
    )
    failed = command(api, box, "echo out; echo err >&2; exit 3")
    assert (failed.success, failed.exit_code, failed.stdout, failed.stderr) == (False, 3, "out\n", "err\n")
    killed, slow = command(api, box, "kill -9 $$"), command(api, box, "sleep 600", timeout_seconds=1)
    assert (killed.signal, slow.timed_out) == ("SIGKILL", True)
    with refused(400, "invalid_cwd"):
        command(api, box, ": misplaced", cwd="/nowhere")

    states = [api.get_command(box, done.command_id).command.status for done in (failed, killed, slow)]
    assert states == ["exited", "killed", "timed_out"]
    assert api.command_history(box, q="misplaced").commands[0].status == "failed"


def test_output_is_cut_at_8_mib_and_so_is_its_log(api, box):
    done = command(api, box, "seq 1300000", timeout_seconds=300)
    assert (len(done.stdout), done.stdout_truncated) == (8 << 20, True)
    record = api.get_command(box, done.command_id).command
    assert record.output_truncated and record.stdout_bytes > 8 << 20
    logs, data = None, ""
    while not (logs and logs.done):
        logs = api.command_logs(box, done.command_id, offset=logs.next_offset if logs else 0, limit=1000003)
        data += logs.data
    assert len(data) == len(done.stdout) and hash(data) == hash(done.stdout)


def test_a_stream_arrives_while_its_command_runs(api, box):
    gate, frames = unique("gate"), []
    line = f"mkfifo {gate}; printf 'a\\xc3'; read <{gate}; printf '\\xa9'; echo e >&2; exit 2"
    for frame in stream_command(api, box, line, timeout_seconds=300):
        frames.append(frame)
        if frame.get("data") == "a":
            run(api, box, f"echo >{gate}")
    assert (text(frames, "stdout"), text(frames, "stderr"), frames[-1]["exitCode"]) == ("aé", "e\n", 2)
    logs = api.command_logs(box, frames[0]["commandId"], offset=1, encoding="base64")
    assert (base64.b64decode(logs.data), logs.done) == ("é".encode(), True)


def test_a_detached_command_is_polled_by_offset_and_followed(api, box):
    gate = unique("gate")
    line = f"mkfifo {gate}; printf 'one\\xc3'; read <{gate}; printf '\\xa9two'; echo e >&2; exit 5"
    process = command(api, box, line, detached=True).process_id
    eventually(lambda: api.command_status(box, process).stdout)
    early = api.command_status(box, process, stdout_offset=0)
    assert (early.status, early.exit_code, early.stdout, early.stdout_next_offset) == ("running", None, "one", 3)

    run(api, box, f"echo >{gate}")
    frames = list(follow_command(api, box, process))
    assert (text(frames, "stdout"), text(frames, "stderr"), frames[-1]["exitCode"]) == ("oneétwo", "e\n", 5)
    late = api.command_status(box, process, stdout_offset=early.stdout_next_offset)
    assert (late.status, late.exit_code, late.stdout, late.stdout_next_offset) == ("exited", 5, "étwo", 8)
    assert api.command_status(box, process, tail_bytes=3).stdout == "two"
    attached = api.attach_command_without_preload_content(box, process, stdout_offset=5).read().splitlines()
    assert text(map(json.loads, attached), "stdout") == "two"
    assert text(list(run_command(api, box, "echo whole")), "stdout") == "whole\n"
    with refused(404, "not_found"):
        api.command_status(box, 1)


def test_stop_ends_a_command_that_prints_without_end(api, box):
    started = command(api, box, "trap 'exit 0' TERM; yes & wait", detached=True)
    eventually(lambda: api.get_command(box, started.command_id).command.output_truncated)
    stopped = api.stop_command(box, started.process_id)
    assert (stopped.signaled, stopped.command.status, stopped.command.exit_code) == (True, "killed", 0)
    assert "yes" not in [process.command for process in api.processes(box).processes]
    assert not api.stop_command(box, started.process_id).signaled


def test_history_is_read_while_stopped_and_answers_for_what_the_stop_ended(api, new_box):
    sandbox = new_box()
    run(api, sandbox, "echo 100% First", env={"HIDDEN": "secret"})
    run(api, sandbox, "echo 1000 second >&2")
    started = command(api, sandbox, "echo begun; sleep 600", detached=True)
    eventually(lambda: api.command_logs(sandbox, started.command_id).data)
    stop(api, sandbox)
    eventually(lambda: api.get_command(sandbox, started.command_id).command.status == "lost")

    page = api.command_history(sandbox, limit=2, include="repeatCount")
    rest = api.command_history(sandbox, cursor=page.next_cursor)
    assert [record.mode for record in page.commands + rest.commands] == ["detached", "sync", "sync"]
    assert rest.next_cursor is None and "secret" not in rest.to_json()
    assert api.command_logs(sandbox, page.commands[1].command_id, stream="stderr").data == "1000 second\n"
    hour = timedelta(hours=1)
    filters = [{"q": "0% fIRST"}, {"q": "100%"}, {"mode": "sync"}, {"mode": "commands"}, {"mode": "process"}]
    filters += [{"started_after": datetime.now(UTC) + shift} for shift in (-hour, hour)]
    assert [len(api.command_history(sandbox, **only).commands) for only in filters] == [1, 1, 2, 3, 0, 3, 0]

    api.resume(sandbox)
    status = api.command_status(sandbox, started.process_id)
    assert (status.status, status.running, status.stdout) == ("lost", False, "begun\n")
    assert list(follow_command(api, sandbox, started.process_id))[-1]["status"] == "lost"


def test_a_detached_command_is_still_recorded_after_a_pause(api, new_box, slipway):
    sandbox = new_box()
    run(api, sandbox, "mkfifo gate")
    started = command(api, sandbox, "read <gate; echo after", detached=True)
    slipway("pause", sandbox)
    api.resume(sandbox)
    run(api, sandbox, "echo >gate")
    eventually(lambda: api.get_command(sandbox, started.command_id).command.status == "exited")
    assert api.command_logs(sandbox, started.command_id).data == "after\n"
