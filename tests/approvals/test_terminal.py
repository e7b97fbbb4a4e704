"""The terminal prompt."""

import io

import pytest

from session_handlers.approvals import prompt
from session_router import ConfigurationError

from .support import ESCAPED_TEXT, UNSAFE_TEXT
from .terminal_support import run_prompt

pytestmark = pytest.mark.anyio


async def test_prompt_records_each_choice_and_ignores_invalid_lines(approval_harness):
    async with approval_harness.attach_router(), run_prompt(approval_harness.inbox) as terminal:
        call, _ = await approval_harness.create_request(command=f"{UNSAFE_TEXT}\nRequest 1: ls")
        for line in ("", "yes but not that", "no way"):
            await terminal.answer_prompt(line)
        assert await approval_harness.wait_for_decision(call) == ("deny", "way")
        assert f"\n    | {ESCAPED_TEXT}\n    | Request 1: ls\n" in terminal.screen.getvalue()

        for line, expected_status in [("y", "allowed by ana"), ("s", "allowed by ana for the rest of the session")]:
            _, request = await approval_harness.create_request()
            await terminal.answer_prompt(line)
            assert (await approval_harness.inbox.wait(request.id)).status == expected_status


async def test_postponed_request_is_prompted_again(approval_harness):
    async with approval_harness.attach_router(), run_prompt(approval_harness.inbox) as terminal:
        first_call, _ = await approval_harness.create_request()
        second_call, _ = await approval_harness.create_request()
        await terminal.answer_prompt("l")
        await terminal.answer_prompt("n")
        assert (await approval_harness.wait_for_decision(second_call))[0] == "deny"
        await terminal.answer_prompt("y")
        assert (await approval_harness.wait_for_decision(first_call))[0] == "allow"


async def test_stale_input_does_not_answer_the_next_request(approval_harness):
    async with approval_harness.attach_router(), run_prompt(approval_harness.inbox) as terminal:
        terminal.type_line("y")  # typed before the first prompt
        _, request = await approval_harness.create_request()
        second_call, _ = await approval_harness.create_request()
        await terminal.wait_for_output("later > ")
        await approval_harness.inbox.deny(request.id, by="bo")
        await terminal.wait_for_output("already denied by bo")
        terminal.type_line("y")
        await terminal.answer_prompt("n Not this one")
        assert await approval_harness.wait_for_decision(second_call) == ("deny", "Not this one")


async def test_end_of_input_leaves_the_request_pending(approval_harness):
    async with approval_harness.attach_router(), run_prompt(approval_harness.inbox, should_cancel=False) as terminal:
        _, request = await approval_harness.create_request()
        await terminal.wait_for_output("later > ")
        terminal.keyboard.write(b"\x04")
    assert await approval_harness.get_state(request) == "pending"


async def test_non_terminal_input_raises_configuration_error(approval_harness):
    with pytest.raises(ConfigurationError, match="terminal"):
        await prompt(approval_harness.inbox, input=io.StringIO("y\n"))
