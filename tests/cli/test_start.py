"""`run --agent` starts a session, prints only its result, saves its files, and reports its outcome in the status."""

import json
import signal

import pytest

pytestmark = pytest.mark.anyio

APPLICATION = """
import os
import sys
from dataclasses import dataclass
from session_router import Router

@dataclass
class Report:
    verdict: str
    issue_count: int = 0

print("imported")
router = Router(output_type=Report)

@router.tool
def run_linter() -> str:
    os.write(sys.stdout.fileno(), b"linting")
    return "clean"
"""
REPORT = {"verdict": "pass \x1b", "issue_count": 0}


@pytest.fixture
def build_command(simulator, shell):
    (shell.directory / "app.py").write_text(APPLICATION)

    def build_arguments(script, *options):
        ids = "--agent", simulator.agent(script), "--environment", simulator.environment()
        return "run", "app:router", *ids, "-m", "Review it", *options

    return build_arguments


async def submit_report(agent):
    await agent.call("run_linter")
    await agent.call("submit_output", {"verdict": REPORT["verdict"]})


async def fail_turn(agent):
    await agent.fail(message="Out of capacity.")


async def think_forever(agent):
    await agent.think(1000)


def get_last_received_type(simulator):
    return list(simulator.sessions.values())[-1].received[-1]["type"]


@pytest.mark.slow
async def test_stdout_has_only_the_typed_output(simulator, shell, build_command):
    options = "--no-save", "--max-cost", "2.5", "--title", "PR 7", "--metadata", "url=a=b"
    assert json.loads(await shell(*build_command(submit_report, *options))) == REPORT
    assert "imported" in shell.stderr and "linting" in shell.stderr
    [sim_session] = simulator.sessions.values()
    fields = sim_session.fields
    assert (fields["budget"]["max_list_cost"]["amount"], fields["title"]) == ("250", "PR 7")
    assert fields["metadata"]["url"] == "a=b"


@pytest.mark.slow
async def test_files_are_uploaded_and_saved(shell, build_command):
    async def copy_upload(agent):
        agent.session.add_output("../review.md", agent.session.uploads["pr.diff"])
        await submit_report(agent)

    (shell.directory / "pr.diff").write_text("+1")
    result = json.loads(await shell(*build_command(copy_upload, "--file", "pr.diff", "--json")))
    assert (result["outcome"], result["output"], result["files"]) == ("Done", REPORT, ["outputs/review.md"])
    assert (shell.directory / "outputs" / "review.md").read_text() == "+1"


@pytest.mark.slow
async def test_failed_download_loses_neither_the_output_nor_other_files(simulator, shell, build_command):
    async def write_files(agent):
        agent.session.add_output("a.md", "a")
        agent.session.add_output("b.md", "b")
        await submit_report(agent)

    simulator.faults.fail("GET */content", 404)
    async with shell.start(*build_command(write_files)) as command:
        await command.wait_for_output('"verdict": "pass \\u001b", "issue_count": 0}')
        assert await command.wait_for_exit() == 1
    assert [path.name for path in (shell.directory / "outputs").iterdir()] == ["a.md"]


@pytest.mark.slow
async def test_status_identifies_the_outcome_or_a_failed_subagent(simulator, shell, build_command):
    async def lose_subagent(agent):
        await agent.delegate("security", fail_turn)
        await submit_report(agent)

    async def overspend(agent):
        await agent.spend(200)
        await submit_report(agent)

    async def submit_nothing(agent):
        await agent.say("Looks fine.")

    assert json.loads(await shell(*build_command(lose_subagent, "--no-save"), status=11)) == REPORT
    assert "The subagent security failed: Out of capacity." in shell.stderr
    for script, status in (submit_nothing, 3), (overspend, 5), (fail_turn, 7):
        assert await shell(*build_command(script, "--no-save", "--max-cost", "1"), status=status) == ""
    assert await shell(*build_command(think_forever, "--timeout", "0.5"), status=124) == ""
    assert get_last_received_type(simulator) == "user.interrupt"


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
async def test_signal_interrupts_the_session(simulator, shell, build_command, signal_number):
    async with shell.start(*build_command(think_forever)) as command:
        await command.wait_for_output("Review it")
        command.send_signal(signal_number)
        assert await command.wait_for_exit() == 128 + signal_number
    assert get_last_received_type(simulator) == "user.interrupt"


async def test_invalid_options_create_nothing(simulator, shell, build_command):
    for options in (
        ["sesn_1"],
        ["--stay"],
        ["--max-cost", "0.001"],
        ["--metadata", "k" * 65 + "=v"],
        ["--environment", ""],
        ["--output-directory", "app.py"],
        ["--file", "app.py", "--file", "./app.py"],
    ):
        await shell(*build_command(submit_report, *options), status=2)
    await shell("run", "app:router", "sesn_1", "--file", "app.py", status=2)
    assert "--file applies only to a new session" in shell.stderr
    await shell(*build_command(submit_report, "--file", "missing.diff"), status=2)
    assert "missing.diff" in shell.stderr
    assert simulator.requests == []
