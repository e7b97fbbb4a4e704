"""`policy check`, and `replay` of many sessions."""

import json

import pytest

from ..policy.test_replay import write_recording
from .support import ESCAPED_TEXT, UNSAFE_TEXT

pytestmark = pytest.mark.anyio

APP_SOURCE = """
from session_handlers import Policy, PolicySelector

policies = {("%s", "acme"): Policy(allow=["Bash(make)"])}
router = PolicySelector(lambda ctx: ctx.get(dict)[ctx.session.id, ctx.session.metadata["tenant"]])
"""


async def test_policy_check_lists_notices(offline_shell):
    settings = {"permissions": {"allow": [f"Skill({UNSAFE_TEXT})"], "deny": ["Read(/a)"]}}
    (offline_shell.directory / "settings.json").write_text(json.dumps(settings))
    output = await offline_shell("policy", "check", "settings.json")
    assert f"allow[0]: Skill({ESCAPED_TEXT}) is skipped" in output
    output = await offline_shell("policy", "check", "settings.json", "--json")
    assert json.loads(output)["notices"][0]["key"] == "allow[0]"
    await offline_shell("policy", "check", "settings.json", "--strict", status=1)
    output = await offline_shell("policy", "explain", "settings.json", "Read(/app/a)", "--workdir", "/app")
    assert output.startswith("deny")


async def test_replay_summarizes_changes_against_a_baseline(offline_shell):
    directory = offline_shell.directory
    (directory / "recordings").mkdir()
    write_recording(directory / "recordings" / "a.jsonl", ["make", "mypy a", UNSAFE_TEXT])
    write_recording(directory / "recordings" / "b.jsonl", ["mypy b"], id=UNSAFE_TEXT)
    (directory / "new.toml").write_text('allow = ["Bash(make)"]\notherwise = "escalate"')
    (directory / "old.toml").write_text('allow = ["Bash(make)"]')
    arguments = "replay", "--policy", "new.toml", "--against", "old.toml", "recordings"
    output = await offline_shell(*arguments)
    for text in "75.0%  escalate", "deny -> escalate: 3", "2  Bash(mypy *)", ESCAPED_TEXT:
        assert text in output
    assert UNSAFE_TEXT not in output
    report = json.loads(await offline_shell(*arguments, "--json", "--check", status=10))
    assert report["change_counts"] == [{"before": "deny", "after": "escalate", "count": 3}]
    assert (report["session_count"], report["shares"]["allow"]) == (2, 0.25)


async def test_recorded_session_selects_its_policy(shell, simulator):
    sim_session = simulator.session(metadata={"tenant": "acme"})
    call = {"type": "agent.tool_use", "name": "bash", "input": {"command": "make"}, "evaluated_permission": "ask"}
    sim_session.emit(call)
    (shell.directory / "tenants.py").write_text(APP_SOURCE % sim_session.id)
    await shell("record", sim_session.id, "a.jsonl")
    output = await shell("replay", "tenants:router", "a.jsonl", "--provide", "tenants:policies", "--summary", "--json")
    assert json.loads(output)["counts"] == {"allow": 1}


@pytest.mark.parametrize("option", ["--run-tools", "--run-observers"])
@pytest.mark.parametrize("session_id", ["sesn_a", None])
async def test_replay_with_handlers_keeps_the_session_id(offline_shell, option, session_id):
    expected_id = session_id or "día 1 #2"
    write_recording(offline_shell.directory / "día 1 #2.jsonl", ["make"], id=session_id, metadata={"tenant": "acme"})
    (offline_shell.directory / "tenants.py").write_text(APP_SOURCE % expected_id)
    arguments = "tenants:router", "día 1 #2.jsonl", "--provide", "tenants:policies", "--json"
    report = json.loads(await offline_shell("replay", *arguments, option))
    assert (report["session"], report["decision"]) == (expected_id, "allow")
