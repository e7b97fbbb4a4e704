"""The `replay` command and the recording formats that it reads."""

import io
import json
import re
from pathlib import Path

import pytest

from session_handlers import Policy, Rule, replay_policy
from session_router import ConfigurationError
from session_router._cli.dry_run import DryRun
from session_router._cli.recording import read_recording

from .support import ESCAPED_TEXT, UNSAFE_TEXT, parse_json_lines

pytestmark = pytest.mark.anyio

TRACES_DIRECTORY = Path(__file__).parents[3] / "shared" / "traces"
APP_SOURCE = """
import pathlib, anyio
from session_handlers import AuditLog, Inbox
from session_router import Allow, Deny, Escalate, Router

router = Router()
router.include(Inbox("inbox.db"), AuditLog("audit.jsonl"))

@router.approver(tool=["bash", "pay"])
async def decide(call, ctx):
    if call.input.get("command") == "hang":
        await anyio.sleep_forever()
    return {"no": Deny(ctx.thread.agent_name), "ask": Escalate()}.get(call.input.get("command"), Allow())

@router.tool
def pay(command: str) -> str:
    pathlib.Path(f"paid-{command}").touch()
    return "Paid"
"""


def build_call(id, name, command, permission="ask", **fields):
    event_type = "agent.tool_use" if name in ("bash", "read") else "agent.custom_tool_use"
    return {
        "type": event_type,
        "id": id,
        "name": name,
        "input": {"command": command},
        "evaluated_permission": permission,
    } | fields


def build_confirmation(id, result):
    return {"type": "user.tool_confirmation", "id": f"re-{id}", "tool_use_id": id, "result": result}


# The router denies a recorded allow and allows a recorded deny. The recording ends during a turn.
RECORDING = [
    {"type": "session.thread_status_running", "id": "s", "session_thread_id": "sthr_1", "agent_name": "lead"},
    {"type": "session.thread_created", "id": "t", "session_thread_id": "sthr_2", "agent_name": "helper"},
    build_call("a", "bash", "no", session_thread_id="sthr_2"),
    build_confirmation("a", "allow"),
    build_call("b", "bash", UNSAFE_TEXT),
    build_confirmation("b", "deny"),
    build_call("c", "pay", "no"),
    build_confirmation("c", "allow"),
    build_call("d", "pay", "ask"),
    {"type": "user.interrupt", "id": "u"},
    {"type": "session.status_idle", "id": "v", "stop_reason": {"type": "end_turn"}},
    {"type": "user.message", "id": "w", "content": [{"type": "text", "text": "Go on"}]},
    {"type": "session.status_running", "id": "x"},
    build_call("e", "pay", "yes", None),
    build_call("f", "read", "x", "allow"),
    build_call("g", "refund", "x", "allow"),
    build_call("h", "bash", "x", "deny"),
    build_call("i", "bash", "no"),
]
JSONL = "".join(json.dumps(event, ensure_ascii=False) + "\n" for event in RECORDING)


@pytest.fixture
def run_replay(offline_shell):
    (offline_shell.directory / "app.py").write_text(APP_SOURCE)
    (offline_shell.directory / "in.jsonl").write_text(JSONL, encoding="utf-8")
    offline_shell.environment["PYTHONDONTWRITEBYTECODE"] = "1"
    initial_files = set(offline_shell.directory.iterdir())

    async def run_replay(*arguments, **options):
        output = await offline_shell("replay", *arguments, **options)
        return output, {path.name for path in set(offline_shell.directory.iterdir()) - initial_files}

    return run_replay


async def test_replay_reports_decisions_without_side_effects(run_replay):
    output, written_files = await run_replay("app:router", "in.jsonl", "--json", "--check", status=10)
    assert [
        (report["recorded"], report["decision"], report["differs"], report["result"])
        for report in parse_json_lines(output)
        if report["id"] not in "cd"
    ] == [
        ("allow", "deny", True, None),
        ("deny", "allow", True, None),
        ("unasked", "allow", False, "Not run."),
        ("unasked", "left alone", False, None),
        ("unasked", "left alone", False, None),
        ("refused", "left alone", False, None),
        ("unanswered", "deny", False, None),
    ]
    reports_by_id = {report["id"]: report for report in parse_json_lines(output)}
    assert (reports_by_id["a"]["reason"], reports_by_id["i"]["reason"], reports_by_id["d"]["decision"]) == (
        "helper",
        "lead",
        "escalate",
    )
    assert not written_files


async def test_run_options_run_observers_and_allowed_tools_but_not_the_inbox(run_replay):
    output, written_files = await run_replay("app:router", "in.jsonl", "--run-tools", "--run-observers")
    assert written_files == {"paid-yes", "audit.jsonl"}
    assert "result:   Paid" in output
    assert f"* allow       lead: bash({ESCAPED_TEXT})" in output


async def test_policy_without_router_gates_custom_calls(run_replay):
    output, _ = await run_replay("--policy", "policy.toml", "-", "--json", input=JSONL.encode())
    reports_by_id = {report["id"]: (report["decision"], report["by"]) for report in parse_json_lines(output)}
    assert (reports_by_id["e"], reports_by_id["f"], reports_by_id["g"]) == (
        ("left alone", ""),
        ("deny", "otherwise"),
        ("deny", "refund"),
    )


async def test_decisions_equal_those_on_a_simulated_session():
    policy = Policy(allow=[Rule("Bash(no)", agent="helper")], escalate=["pay"], deny=["refund"])
    dry_run = DryRun(policy, run_tools=False, run_observers=False)
    reports = await dry_run.replay_events(RECORDING, 30, session_fields={}, provided=())
    decisions = []
    await replay_policy(policy, io.BytesIO(JSONL.encode()), on_call=lambda _, decision: decisions.append(decision))
    assert [(decision.verdict, decision.by) for decision in decisions] == [
        (report.decision, report.by) for report in reports
    ]
    assert {report.decision for report in reports} == {"allow", "deny", "escalate", "left alone"}


async def test_unnamed_agent_is_displayed_as_agent(run_replay):
    recording = [
        {"type": "session.thread_created", "id": "t", "session_thread_id": "sthr_2", "agent_name": None},
        build_call("a", "bash", "pytest", session_thread_id="sthr_2"),
    ]
    output, _ = await run_replay("--policy", "policy.toml", "-", input=json.dumps(recording).encode())
    assert "allow       agent: bash(pytest)" in output


async def test_hanging_approver_times_out(run_replay):
    recording = json.dumps([build_call("a", "bash", "hang")]).encode()
    output, _ = await run_replay("app:router", "-", "--timeout", "0.1", input=recording, status=124)
    assert "undecided: 1" in output


def parse_recording(data):
    file = io.BytesIO(data.encode() if isinstance(data, str) else data)
    file.name = "in"
    return read_recording(file)[1]


RECORDING_FORMATS = {
    "array": json.dumps(RECORDING, indent=2),
    "pages": json.dumps({"data": RECORDING[:3], "next_page": "x"}) + json.dumps({"data": RECORDING[3:]}),
    "sse": ': hello\r\nevent: ping\r\ndata: {"type": "ping"}\r\n\r\n'
    + "".join(f"event: message\r\ndata: {json.dumps(event)}\r\n\r\n" for event in RECORDING),
    "bom": JSONL.encode("utf-8-sig"),
    "utf-16": JSONL.encode("utf-16"),
    "repeats": JSONL + JSONL,
    "truncated": JSONL + '{"type": "agent.mess',
}


@pytest.mark.parametrize("format_name", RECORDING_FORMATS)
def test_each_format_yields_the_same_events(format_name):
    assert parse_recording(RECORDING_FORMATS[format_name]) == RECORDING


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "holds no session events"),
        ('data: {"type": "message_start"}\n\n', "holds no session events"),
        ('{"type": "a.b"}\n{"type": oops}\n{"type": "a.b"}\n', "in:2: this is not valid JSON .* column 10"),
        ('{"type": "a.b"}\n\n[1]\n', "in:3: this is not an event"),
        ("[" * 100_000, "in:1: this is not valid JSON"),
        (b'{"type": "\xe9"}', "not UTF-8"),
    ],
    ids=range(6),
)
def test_invalid_recording_error_includes_its_location(data, message):
    with pytest.raises(ConfigurationError, match=message):
        parse_recording(data)


@pytest.mark.skipif(not TRACES_DIRECTORY.is_dir(), reason="../shared/traces is absent")
async def test_every_call_in_real_recordings_is_decided():
    files = [
        path
        for path in [*TRACES_DIRECTORY.glob("*.jsonl"), *TRACES_DIRECTORY.glob("*.sse")]
        if "message-thread" not in path.name
    ]
    assert files
    for path in files:
        report = await replay_policy(Policy(deny=["custom:*"]), path)
        calls = re.findall(r'"agent[.]\w*tool_use"', path.read_text())
        assert report.counts["deny"] == report.call_count == len(calls), path.name
