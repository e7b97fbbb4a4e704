"""Usage errors, the policy commands, lazy imports and `simulate`."""

import json
import subprocess
import sys

import pytest

from session_router import Client, Outcome
from session_router._cli.process import OUTCOME_STATUSES

from .support import parse_json_lines

pytestmark = pytest.mark.anyio

DELEGATING_SCRIPT = """
async def count_words(agent):
    await agent.call("bash", {"command": "wc"}, permission="allow")
    return "Counted"

async def run_coordinator(agent):
    await agent.say(await agent.delegate("clerk", count_words))
"""


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["threads", "sesn_1"], "There is no API key. Set ANTHROPIC_API_KEY, or try"),
        (["run", "missing:router", "sesn_1"], "No module named 'missing'"),
        (["run", "json:loads", "sesn_1"], "json:loads is a function, not a Router"),
        (["policy", "test", "policy.toml"], "policy.toml has no examples"),
        (["policy", "explain", "policy.toml", "git push"], "'git push' is not a call. Write a built-in"),
        (["simulate", "json:loads"], "json:loads is not an async function"),
    ],
    ids=["key", "module", "router", "examples", "call", "script"],
)
async def test_expected_error_is_reported_in_one_line(offline_shell, arguments, message):
    assert message in await offline_shell(*arguments, status=1)


@pytest.mark.slow
async def test_simulate_reports_missing_extra(offline_shell):
    offline_shell.hide_module("uvicorn")
    assert "session-router[server]" in await offline_shell("simulate", status=1)


async def test_empty_session_id_is_a_usage_error(offline_shell):
    await offline_shell("run", "--policy", "policy.toml", "", status=2)
    assert "'' is not a valid session id" in offline_shell.stderr


@pytest.mark.parametrize(
    ("file", "expected_form"), [("app.py", "`app.py:router`"), ("more.toml", "`--policy more.toml`")]
)
async def test_file_name_as_session_id_is_a_usage_error(offline_shell, file, expected_form):
    await offline_shell("run", file, "--policy", "policy.toml", "sesn_1", status=2)
    assert expected_form in offline_shell.stderr


async def test_unknown_session_is_reported_in_one_line(shell):
    assert "sesn_nope at http://127.0.0.1" in await shell("watch", "sesn_nope", status=1)


async def test_policy_explain_accepts_input_and_agent(offline_shell):
    (offline_shell.directory / "p.toml").write_text(
        'allow = [{pattern = "deploy", agent = "lead", input = {to = "test"}}]'
    )
    output = await offline_shell(
        "policy", "explain", "p.toml", "deploy", "--input", '{"to": "test"}', "--agent", "lead", "--json"
    )
    assert (json.loads(output)["verdict"], json.loads(output)["rule"]) == ("allow", "deploy")


def test_each_outcome_has_a_unique_exit_status():
    assert OUTCOME_STATUSES.keys() == {outcome.__name__ for outcome in Outcome.__subclasses__()}
    assert len(set(OUTCOME_STATUSES.values())) == len(OUTCOME_STATUSES)


@pytest.mark.parametrize(
    "code",
    [
        "from session_router._cli import main; main(['--help'], standalone_mode=False)",
        "import session_router.testing.plugin",
    ],
    ids=["help", "pytest plugin"],
)
@pytest.mark.slow
def test_help_and_pytest_plugin_do_not_import_dependencies(code):
    module_names = subprocess.check_output(
        [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"], text=True
    )
    assert "session_router" in module_names.split()
    assert not {"anyio", "httpx", "msgspec", "rich", "session_router.events"} & set(module_names.split())


@pytest.mark.slow
async def test_simulate_runs_custom_script_and_record_filters_by_thread(offline_shell):
    (offline_shell.directory / "scripts.py").write_text(DELEGATING_SCRIPT)
    async with offline_shell.start("simulate", "scripts:run_coordinator", "--json") as simulate:
        await simulate.wait_for_output("}\n")
        offline_shell.environment |= json.loads(simulate.output)
        session = offline_shell.environment["SESSION"]
        assert await offline_shell("send", session, "Go", "--wait") == "Counted\n"
        recorded = parse_json_lines(await offline_shell("record", session, "-", "--thread", "clerk"))
    assert [event["input"] for event in recorded if event["type"] == "agent.tool_use"] == [{"command": "wc"}]


@pytest.mark.slow
async def test_simulate_runs_script_for_agents_created_by_clients(offline_shell):
    (offline_shell.directory / "scripts.py").write_text(DELEGATING_SCRIPT)
    async with offline_shell.start("simulate", "scripts:run_coordinator", "--json") as simulate:
        await simulate.wait_for_output("}\n")
        variables = json.loads(simulate.output)
        offline_shell.environment |= variables
        async with Client(api_key="simulated", base_url=variables["ANTHROPIC_BASE_URL"], trust_env=False) as client:
            agent = await client.create_agent(name="created", model="claude-sonnet-5")
            session = await client.create_session(agent["id"], variables["ENVIRONMENT"])
        assert await offline_shell("send", session["id"], "Go", "--wait", "--timeout", "20") == "Counted\n"
