"""The `run` and `approvals` commands."""

import contextlib
import signal

import anyio
import pytest

from session_handlers import Inbox

from .support import ESCAPED_TEXT, UNSAFE_TEXT, create_bash_script, parse_json_lines

pytestmark = pytest.mark.anyio

APP_SOURCE = """
import pathlib, anyio
from session_handlers import Inbox
from session_router import Router

router = Router()
router.include(Inbox("own.db", name="shop"))

@router.tool
async def wait_for_file() -> str:
    print("started")
    while not pathlib.Path("go").exists():
        await anyio.sleep(0.02)
    return "finished"
"""


async def test_exit_status_is_that_of_the_first_unsuccessful_session(shell, simulator):
    async def refuse_request(agent):
        await agent.refuse("cyber")

    async def call_unknown_tool(agent):
        await agent.call("unknown_tool")

    session_ids = [
        simulator.session(script).id for script in (create_bash_script("pytest"), refuse_request, call_unknown_tool)
    ]
    output = await shell("run", "--policy", "policy.toml", *session_ids, "sesn_nope", "-m", "Go", "--json", status=6)
    outcomes_by_id = {line["session"]: line for line in parse_json_lines(output)}
    assert [outcomes_by_id[id]["outcome"] for id in session_ids] == ["Done", "Refused", "Blocked"]
    assert outcomes_by_id[session_ids[0]]["text"] == "allowed"
    assert outcomes_by_id[session_ids[2]]["open_calls"][0]["tool"] == "unknown_tool"
    assert "Error: sesn_nope: no such session" in shell.stderr


@pytest.mark.slow
async def test_prompt_covers_only_routed_sessions_and_sigint_leaves_request_pending(shell, simulator):
    other_session, routed_session = (
        simulator.session(create_bash_script(f"git push {branch}")) for branch in ("other", f"'{UNSAFE_TEXT}'")
    )
    async with shell.start("run", "--policy", "policy.toml", other_session.id, "-m", "Go") as run:
        await run.wait_for_output("approvals allow")
        run.send_signal(signal.SIGINT)
        assert await run.wait_for_exit() == 130
    async with shell.start("run", "--policy", "policy.toml", routed_session.id, "-m", "Go", terminal=(24, 80)) as run:
        await run.wait_for_output("[l] later")
        run.write_input("n Not today\n")
        assert await run.wait_for_exit() == 0
    assert "denied: Not today" in run.output
    assert ESCAPED_TEXT in run.output
    assert "push other" not in run.output
    assert [request.origin for request in await Inbox(shell.default_store).pending()] == [other_session.id]
    assert [event["type"] for event in other_session.received] == ["user.message"]


@pytest.mark.slow
async def test_approvals_command_answers_application_inbox(shell, simulator):
    (shell.directory / "app.py").write_text(APP_SOURCE)
    sim_session = simulator.session(create_bash_script("git push a", "git push b"))
    inbox_options = ["--store", "own.db", "--name", "shop"]
    async with shell.start("run", "app:router", "--policy", "policy.toml", sim_session.id, "-m", "Go") as run:
        await run.wait_for_output("name: shop")
        (first,) = parse_json_lines(await shell("approvals", "list", "--json", *inbox_options))
        assert first["input"] == {"command": "git push a"}
        assert "allowed by ana" in await shell("approvals", "allow", first["id"], *inbox_options)
        assert "Too late" in await shell("approvals", "deny", first["id"], *inbox_options, status=1)
        await run.wait_for_output("| git push b")
        second = (await shell("approvals", "list", *inbox_options)).split()[1].rstrip(":")
        assert "denied by bo" in await shell("approvals", "deny", second, "No", "--by", "bo", *inbox_options)
        assert await run.wait_for_exit() == 0
    assert "allowed denied: No" in run.output
    assert not shell.default_store.exists()


@pytest.mark.slow
async def test_sigterm_waits_for_running_tool(shell, simulator):
    async def run_coordinator(agent):
        await agent.call("wait_for_file")
        await agent.think(3600)

    (shell.directory / "app.py").write_text(APP_SOURCE)
    sim_session = simulator.session(run_coordinator)
    async with shell.start("run", "app.py:router", sim_session.id, "-m", "Go") as run:
        await run.wait_for_output("started")
        run.send_signal(signal.SIGTERM)
        (shell.directory / "go").touch()
        assert await run.wait_for_exit() == 143
    (call,) = sim_session.calls.values()
    assert call.result["content"][0]["text"] == "finished"
    assert sim_session.status == "running"


@pytest.mark.slow
async def test_second_signal_does_not_wait_for_running_tool(shell, simulator):
    (shell.directory / "app.py").write_text(APP_SOURCE)
    sim_session = simulator.session(lambda agent: agent.call("wait_for_file"))
    async with shell.start("run", "app.py:router", sim_session.id, "-m", "Go") as run:
        await run.wait_for_output("started")
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(repeat_sigterm, run)
            assert await run.wait_for_exit() == -signal.SIGTERM
            tasks.cancel_scope.cancel()
    assert len(sim_session.open_calls) == 1


async def repeat_sigterm(run):
    """Repeat SIGTERM, since pending signals are coalesced and no output shows when the first is handled."""
    with contextlib.suppress(ProcessLookupError):
        while True:
            run.send_signal(signal.SIGTERM)
            await anyio.sleep(0.1)


@pytest.mark.slow
async def test_stay_routes_later_turns_until_the_session_ends(shell, simulator):
    sim_session = simulator.session(create_bash_script("pytest"))
    async with shell.start("run", "--policy", "policy.toml", sim_session.id, "-m", "Go", "--stay") as run:
        await run.wait_for_output("Done")
        (reply,) = parse_json_lines(await shell("send", sim_session.id, "-", "--wait", "--json", input=b"Again"))
        assert reply["text"] == "allowed"
        await shell("archive", sim_session.id)
        assert await run.wait_for_exit() == 8
    assert "Again" in run.output


async def test_timeout_error_names_the_awaited_condition(shell, simulator):
    await shell("run", "--policy", "policy.toml", simulator.session().id, "--timeout", "0.1", status=124)
    assert "It waits for" in shell.stderr
