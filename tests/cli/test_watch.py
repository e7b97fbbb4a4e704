"""`watch`, on a terminal and in a pipe."""

import re
import signal

import anyio
import pytest

from .support import ESCAPED_TEXT, UNSAFE_TEXT, create_bash_script, parse_json_lines, start_turn

pytestmark = pytest.mark.anyio


def strip_ansi_escapes(output):
    return re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", output)


@pytest.mark.slow
async def test_live_view_shows_threads_calls_phases_and_previews_using_only_get_requests(shell, simulator):
    watch_started = anyio.Event()

    async def run_audit(run):
        async with run.phase("scan"):
            await run.agents(create_bash_script(UNSAFE_TEXT), "a", name="scanner")

    async def run_coordinator(agent):
        await agent.spend(125)
        await agent.workflow("audit", run_audit, phases=["scan", "report"], wait=False)
        await watch_started.wait()
        await agent.say("Unfinished " * 1000, over=100)

    sim_session = simulator.session(run_coordinator)
    await start_turn(simulator, sim_session)
    initial_request_count = len(simulator.requests)
    async with shell.start("watch", sim_session.id, terminal=(30, 120)) as watch:
        await watch.wait_for_output("needs approval")
        watch_started.set()
        await watch.wait_for_output("Unfinished▌")
        watch.send_signal(signal.SIGINT)
        assert await watch.wait_for_exit() == 130
    text = strip_ansi_escapes(watch.output)
    for row in (
        "lead  running  $1.25",
        "▶ scan  · report",
        "scanner  requires_action",
        f"needs approval  bash({ESCAPED_TEXT})",
    ):
        assert row in text
    assert "\x1b" not in text
    assert watch.output.rindex("\x1b[?25h") > watch.output.rindex("\x1b[?25l")  # the cursor is visible again
    assert {request.method for request in simulator.requests[initial_request_count:]} == {"GET"}
    assert not shell.default_store.exists()


@pytest.mark.slow
async def test_small_terminal_collapses_idle_threads(shell, simulator):
    sim_session = simulator.session()
    for _ in range(20):
        sim_session.add_thread("idle")
    sim_session.announce(sim_session.add_thread("busy" * 20), "running")
    async with shell.start("watch", sim_session.id, terminal=(10, 40)) as watch:
        await watch.wait_for_output("20 not working")
    rows = re.split(r"[\r\n]+", strip_ansi_escapes(watch.output))
    assert max(map(len, rows)) == 40
    assert any("busybusy" in row and row.endswith("…") for row in rows)


@pytest.mark.slow
async def test_missing_rich_fails_on_terminal_but_not_in_pipe(shell, simulator):
    async def send_unsafe_text(agent):
        await agent.say(UNSAFE_TEXT)

    async def run_coordinator(agent):
        await agent.delegate("child", send_unsafe_text)
        await agent.fail("billing_error")

    shell.hide_module("rich")
    sim_session = simulator.session(run_coordinator)
    async with shell.start("watch", sim_session.id, terminal=(24, 80)) as watch:
        assert await watch.wait_for_exit() == 1
    assert "session-router[cli]" in watch.output

    async with shell.start("watch", sim_session.id) as watch:
        await simulator.until(lambda: simulator.streams)
        await start_turn(simulator, sim_session)
        assert await watch.wait_for_exit() == 7
    assert "\x1b" not in watch.output
    for line in f"child         {ESCAPED_TEXT}", "child         [running]", "   └─ child  idle":
        assert line in watch.output.splitlines()


@pytest.mark.slow
async def test_broken_pipe_exits_with_141(shell, simulator):
    async def run_coordinator(agent):
        while True:
            await agent.say("More", over=0.05)

    sim_session = simulator.session(run_coordinator)
    await start_turn(simulator, sim_session)
    pipeline = f"set -o pipefail; session-router watch {sim_session.id} --json | head -n 1"
    async with shell.start(pipeline, command=["bash", "-c"]) as watch:
        assert await watch.wait_for_exit() == 141
    (first,) = parse_json_lines(watch.output)
    assert first["event"] == sim_session.history[0]
