"""The audit log. It writes from a worker thread, so these tests run in real time."""

import pytest

from session_router import ConfigurationError

from .support import run_audited_session

pytestmark = pytest.mark.anyio


async def test_decisions_and_deliveries_are_logged_without_inputs(sim, client, router, tmp_path):
    path = tmp_path / "audit.jsonl"
    lines = await run_audited_session(sim, client, router, path, {"command": "cat salaries"}, {})
    assert [(line["decision"], line["by"], line["delivered"]) for line in lines] == [
        ("deny", "ada", None),
        ("deny", "ada", True),
        ("allow", "rule 1", None),
        ("allow", "rule 1", True),
    ]
    (sim_session,) = sim.sessions.values()
    call = next(iter(sim_session.calls.values()))
    expected = {"session": sim_session.id, "thread": call.thread.id, "agent": "helper", "call": call.id, "tool": "bash"}
    assert expected.items() <= lines[0].items()
    assert "salaries" not in path.read_text()
    assert path.stat().st_mode & 0o077 == 0


async def test_inputs_option_logs_inputs_with_secrets_redacted(sim, client, router, tmp_path):
    path = tmp_path / "audit.jsonl"
    commands = [
        "export DB_PASSWORD=hush1; run",
        "curl -H 'Authorization: Bearer hush2' https://ada:hush3@example.com/?api_key=hush4&page=2",
        'login --token "hush5 hush6" now',
        "curl -u ada:hush10 example.com",
        "echo sk-ant-hush7hush7hush7",
    ]
    nested_input = {"card": [{"Number": "hush8", "API-Key": "hush9", "holder": "Ada\u2028\x1b[2J"}]}
    inputs = [*({"command": command} for command in commands), nested_input]
    lines = await run_audited_session(sim, client, router, path, *inputs, inputs=True, redact=["number"])
    assert "hush" not in path.read_text()
    assert path.read_text().isascii()
    assert lines[2]["input"]["command"].endswith("@example.com/?api_key=[redacted]&page=2")
    assert lines[-2]["input"]["card"][0]["holder"] == "Ada\u2028\x1b[2J"


async def test_unwritable_log_fails_the_attach(sim, client, router, tmp_path):
    with pytest.raises(ConfigurationError, match="Create its directory"):
        await run_audited_session(sim, client, router, tmp_path / "absent" / "audit.jsonl")
    assert not sim.posts
