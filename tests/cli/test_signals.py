"""Signals that arrive while the event loop cannot deliver a cancellation."""

import signal
import sys

import pytest

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

BUSY_LOOP = """
def loop_forever(*args, **kwargs):
    print("spinning", flush=True)
    while True:
        pass
"""
SLOW_POLICY = f"""{BUSY_LOOP}
from session_handlers import Policy
from session_router._cli import main
Policy.load = loop_forever
main()
"""
BLOCKING_APP = f"""{BUSY_LOOP}
from session_router import Router
router = Router()

@router.approver
async def decide(call, ctx):
    loop_forever()
"""


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM], ids=["SIGINT", "SIGTERM"])
@pytest.mark.parametrize("command", ["policy test policy.toml", "run --policy policy.toml sesn_1"])
async def test_signal_ends_a_command_that_is_loading_a_policy(offline_shell, command, signal_number):
    async with offline_shell.start(*command.split(), command=[sys.executable, "-c", SLOW_POLICY]) as process:
        await process.wait_for_output("spinning")
        process.send_signal(signal_number)
        assert await process.wait_for_exit() == 128 + signal_number


async def test_sigterm_ends_a_command_whose_handler_blocks_the_event_loop(offline_shell):
    (offline_shell.directory / "app.py").write_text(BLOCKING_APP)
    (offline_shell.directory / "in.jsonl").write_text(
        '{"type": "agent.tool_use", "id": "a", "name": "bash", "input": {}}'
    )
    async with offline_shell.start("replay", "app:router", "in.jsonl") as process:
        await process.wait_for_output("spinning")
        process.send_signal(signal.SIGTERM)
        assert await process.wait_for_exit() == 143
