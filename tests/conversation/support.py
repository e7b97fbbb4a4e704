"""Scripted replies, and helpers that inspect the requests to the simulator."""

import anyio

from session_router.testing import Says

WORK_REPLY = Says(Says.call("work"))
CACHE_BREAKPOINT = {"cache_control": {"type": "ephemeral"}}
THINKING_BLOCK = {"type": "thinking", "thinking": "Let me see"}
UNKNOWN_OUTCOME_TEXT = "The outcome of this call is unknown"


def get_request_kinds(sim):
    """Return `create`, `continue` or `plain` for each request, with its status if that is not 200."""
    requests = [(request.body.get("thread", {}).get("type", "plain"), request.status) for request in sim.requests]
    return [kind if status == 200 else f"{kind} {status}" for kind, status in requests]


def strip_breakpoints(value):
    if isinstance(value, list):
        return [strip_breakpoints(item) for item in value]
    if isinstance(value, dict):
        return {name: strip_breakpoints(item) for name, item in value.items() if name != "cache_control"}
    return value


def assert_prompt_matches_history(sim, conversation):
    """Assert that the last prompt equals the history without the last reply."""
    assert strip_breakpoints(sim.messages.prompts[-1].messages) == conversation.messages[:-1]


def get_message_texts(conversation):
    contents = [message["content"] for message in conversation.messages]
    return [
        content if isinstance(content, str) else "".join(block.get("text", "") for block in content)
        for content in contents
    ]


def get_tool_results(sim):
    """Return `(text, is_error)` for each tool result in the last prompt."""
    return [
        (result["content"][0]["text"], result.get("is_error", False)) for result in sim.messages.prompts[-1].results
    ]


async def cancel_after(seconds, awaitable):
    with anyio.move_on_after(seconds) as scope:
        await awaitable
    assert scope.cancelled_caught
