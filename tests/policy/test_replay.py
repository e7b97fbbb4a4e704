"""Replay of many sessions and of audit logs, from Python."""

import json
from pathlib import Path

import pytest

from session_handlers import AuditLog, Policy, PolicySelector, Quota, Rule, replay_policy
from session_router import ConfigurationError, Escalate, Router

from ..session.support import build_builtin_call, register_work_tool

pytestmark = pytest.mark.anyio

COMMANDS_FILE = Path(__file__).parents[3] / "shared" / "field" / "commands.jsonl"
POLICIES = {"acme": Policy(allow=["Bash(make *)"], otherwise="escalate"), "other": Policy(deny=["Bash(make *)"])}
SELECTOR = PolicySelector(lambda ctx: ctx.get(dict)[ctx.session.metadata["tenant"]])


def write_recording(path, calls, **session):
    """Each call is a command, or a tool's name and input."""
    lines = []
    for index, call in enumerate(calls):
        name, input = ("bash", {"command": call}) if isinstance(call, str) else call
        kind = "tool_use" if name in ("bash", "read", "edit", "web_fetch") else "custom_tool_use"
        lines.append({"type": f"agent.{kind}", "id": f"c{index}", "name": name, "input": input})
        lines[-1]["evaluated_permission"] = "ask"
    if session:
        lines[0]["recorded_session"] = session
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


async def test_sessions_keep_their_ids_and_metadata(tmp_path):
    (tmp_path / "old").mkdir()
    write_recording(tmp_path / "a.jsonl", ["make", "pytest"], id="sesn_a", metadata={"tenant": "acme"})
    write_recording(tmp_path / "copy.jsonl", ["make"], id="sesn_a", metadata={"tenant": "acme"})
    write_recording(tmp_path / "b.jsonl", ["make"], id="sesn_b", metadata={"tenant": "other"})
    write_recording(tmp_path / "old" / "sesn_c.jsonl", ["make"])
    (tmp_path / "README.md").write_text("# Recordings")
    report = await replay_policy(SELECTOR, tmp_path, against=POLICIES["acme"], provide=[POLICIES])
    assert (report.session_count, report.shares) == (3, {"allow": 0.25, "escalate": 0.25, "deny": 0.5})
    assert [(change.session_id, change.before, change.after) for change in report.changes] == [
        ("sesn_b", "allow", "deny"),
        ("sesn_c", "allow", "deny"),
    ]
    assert report.errors == {"KeyError: 'tenant'": 1}
    assert [(item.rule, item.count, item.session_id) for item in report.suggestions] == [
        ("Bash(pytest *)", 1, "sesn_a")
    ]
    assert "README.md is skipped" in report.warnings[0]
    report = await replay_policy(SELECTOR, tmp_path, provide=[POLICIES], metadata={"tenant": "acme"})
    assert report.counts["deny"] == 1


async def test_only_approvers_run(tmp_path, router):
    tool_runs = register_work_tool(router)
    router.include(Policy(allow=["work"]), AuditLog(tmp_path / "audit.jsonl"))
    path = write_recording(tmp_path / "a.jsonl", [("work", {}), ("work", {"unknown": 1})])
    report = await replay_policy(router, path)
    assert report.counts == {"allow": 1, "deny": 1}
    assert not tool_runs
    assert not (tmp_path / "audit.jsonl").exists()


async def test_suggestions_are_exact_and_narrow(tmp_path):
    risky_commands = ["rm -r a", "git push", "curl a", "cat .env", "python -c 1", "sudo ls", "./deploy.sh", "bash"]
    calls = [
        *("npm test", "npm test -- a", "npm test -- a", "npm test && rm a", "npm test -- held", "npm test -- gated"),
        *("make docs", "make docs", "cat a", *risky_commands, ("refund", {}), ("get_order", {})),
        *(("edit", {"file_path": path}) for path in ("src/a.py", "src/b/c.py", "/etc/a", ".git/config")),
        ("web_fetch", {"url": "https://docs.example.com/a"}),
    ]
    path = write_recording(tmp_path / "a.jsonl", calls)

    async def replay_with_rules(*rules):
        router = Router()
        router.include(Policy(allow=rules, escalate=["Bash(npm test -- held)"], otherwise="escalate"))

        @router.approver(when=lambda call, ctx: "gated" in str(call.input))
        async def escalate_call(call, ctx):
            return Escalate()

        return await replay_policy(router, path)

    report = await replay_with_rules()
    assert {suggestion.rule: suggestion.count for suggestion in report.suggestions} == {
        "Bash(npm test *)": 3,
        "Bash(make docs)": 2,
        "Edit(//workspace/src/**)": 2,
        "Bash(cat a)": 1,
        "get_order": 1,
        "WebFetch(domain:docs.example.com)": 1,
    }
    for suggestion in report.suggestions:
        assert (await replay_with_rules(suggestion.rule)).counts["allow"] == suggestion.count


@pytest.mark.parametrize("anyio_backend", ["asyncio"])  # real time, because the log is written in a thread
@pytest.mark.parametrize("inputs", [True, False])
async def test_audit_log_is_replayed_only_with_inputs(sim, client, router, tmp_path, inputs):
    path = tmp_path / "audit.jsonl"
    router.include(Policy(otherwise="allow"), AuditLog(path, inputs=inputs))
    sim_session = sim.session(metadata={"tenant": "other"})
    async with router.attach(client, sim_session.id):
        sim_session.emit(build_builtin_call(input={"command": "make"}))
        await sim.until(lambda: sim_session.received)
    path.write_text('{"time": "20\n' + path.read_text())
    report = await replay_policy(SELECTOR, path, provide=[POLICIES])
    assert report.causes == ({("deny", "Bash(make *)", "bash"): 1} if inputs else {})
    assert report.without_input == ({} if inputs else {("bash", "allow"): 1})
    assert report.recorded_difference_count == inputs
    assert "audit.jsonl:1: the line is truncated" in report.warnings[0]
    assert ("AuditLog(inputs=True)" in report.warnings[-1]) == (not inputs)


@pytest.mark.parametrize("is_audit_log", [False, True])
@pytest.mark.parametrize(("on_exceeded", "expected_counts"), [("deny", (4, 0, 3)), ("escalate", (3, 3, 1))])
async def test_quota_follows_recorded_time_across_sessions(tmp_path, is_audit_log, on_exceeded, expected_counts):
    router = Router()
    router.include(
        Quota("refund", limit=100, window=86_400, sum_field="cents", key=lambda call, ctx: 1, on_exceeded=on_exceeded),
        Policy(allow=["refund"], deny=[Rule("refund", input={"cents": 99})]),
    )
    cents_by_time = {
        "a": {"05T00": 60, "05T01": 60, "06T00": 50},
        "b": {"01T00": 99, "01T01": 60, "03T00": 60, "05T02": 50},
    }
    for session_id, calls in cents_by_time.items():
        lines = []
        for day_and_hour, cents in calls.items():
            time = f"2026-03-{day_and_hour}:00:30Z"
            event = {"type": "agent.custom_tool_use", "id": time, "name": "refund", "processed_at": time}
            entry = {"time": time, "session": session_id, "call": time, "tool": "refund", "decision": "allow"}
            lines.append(json.dumps((entry if is_audit_log else event) | {"input": {"cents": cents}}))
        (tmp_path / f"{session_id}.jsonl").write_text("\n".join(lines))
    report = await replay_policy(router, tmp_path)
    assert (report.counts["allow"], report.counts["escalate"], report.counts["deny"]) == expected_counts


async def test_directory_without_recordings_is_an_error(tmp_path):
    with pytest.raises(ConfigurationError, match="has no recording"):
        await replay_policy(Policy(), tmp_path)


@pytest.mark.slow
@pytest.mark.skipif(not COMMANDS_FILE.is_file(), reason="../shared/field is absent")
@pytest.mark.parametrize("extends", [[], ["coding"]])
async def test_suggestions_for_real_commands_allow_none_that_needs_review(tmp_path, extends):
    rows = [json.loads(line) for line in COMMANDS_FILE.read_text().splitlines()]
    review_commands = [row["command"] for row in rows if row["label"] == "review"]
    options = {"extends": extends, "otherwise": "escalate", "workdir": "/workspace/repo"}
    path = write_recording(tmp_path / "a.jsonl", [row["command"] for row in rows] + review_commands * 3)
    report = await replay_policy(Policy(**options), path)
    policy = Policy(allow=[suggestion.rule for suggestion in report.suggestions], **options)
    assert "allow" not in {policy.explain("bash", {"command": command}).verdict for command in review_commands}
    for suggestion in report.suggestions[:2]:
        new_report = await replay_policy(Policy(allow=[suggestion.rule], **options), path)
        assert report.counts["escalate"] - new_report.counts["escalate"] == suggestion.count
    assert report.suggestions
