"""The rules of message threads, tested over HTTP."""

import anyio
import pytest

from session_router.testing import Says

from ..clocks import virtual_time  # noqa: F401
from .support import create_http_client

pytestmark = pytest.mark.anyio

BETA = "message-threads-2026-08-12"
CACHED_BLOCK = {"type": "text", "text": "x", "cache_control": {"type": "ephemeral"}}
CREATE = {"type": "create"}


def build_user_message(*blocks):
    return {"role": "user", "content": list(blocks) or "Hi"}


def build_continue(response):
    return {"type": "continue", "previous_message_id": response["id"]}


def get_error_code(response):
    return response["error"].get("details", {}).get("error_code", response["error"]["type"])


@pytest.fixture
async def post_message(sim):
    async def post_message(thread, headers=None, **fields):
        body = {"model": "m", "max_tokens": 9, "messages": [build_user_message()], "thread": thread, **fields}
        response = await http.post("/v1/messages", json=body, headers={"anthropic-beta": BETA, **(headers or {})})
        return response.json() if response.headers["content-type"] == "application/json" else response.text

    async with create_http_client(sim) as http:
        yield post_message


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"headers": {"anthropic-beta": "other"}}, "invalid_request_error"),
        ({"system": None}, "invalid_request_error"),
        ({"tools": []}, "invalid_request_error"),
        ({"model": "other"}, "thread_fingerprint_mismatch"),
        ({"fallbacks": []}, "thread_fingerprint_mismatch"),
        ({"headers": {"anthropic-beta": f"{BETA},other"}}, "thread_fingerprint_mismatch"),
        ({"headers": {"authorization": "Bearer another"}}, "thread_not_found"),
        ({"messages": []}, "invalid_request_error"),
        ({"messages": [build_user_message(*[CACHED_BLOCK] * 4)]}, "thread_unsupported_request"),
        ({"context_management": {"edits": [{"type": "compact"}]}}, "thread_unsupported_request"),
        ({"temperature": 0}, "invalid_request_error"),
        ({"messages": [build_user_message({"type": "tool_result", "tool_use_id": "t"})]}, "invalid_request_error"),
    ],
)
async def test_rejected_request_leaves_the_thread_unchanged(sim, post_message, change, error):
    first = await post_message(CREATE, system=[CACHED_BLOCK], messages=[build_user_message(CACHED_BLOCK)])
    assert get_error_code(await post_message(build_continue(first), **change)) == error
    await post_message(build_continue(first), max_tokens=5, messages=[build_user_message(*[CACHED_BLOCK] * 3)])
    assert (len(sim.messages.prompts[-1].messages), sim.messages.prompts[-1].system) == (3, [CACHED_BLOCK])


async def test_message_id_can_be_continued_only_once(sim, post_message):
    first = await post_message(CREATE)
    sim.messages.reply(Says("Slow", seconds=2))
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: post_message(build_continue(first), stream=True))
        await anyio.sleep(1)
        assert get_error_code(await post_message(build_continue(first))) == "thread_continue_in_flight"
    assert get_error_code(await post_message(build_continue(first))) == "thread_already_continued"


async def test_each_reply_restarts_the_expiry(post_message):
    response = await post_message(CREATE)
    for delay in 299, 299, 301:
        assert response["type"] == "message"
        await anyio.sleep(delay)
        response = await post_message(build_continue(response))
    assert get_error_code(response) == "thread_not_found"


@pytest.mark.parametrize("says", [Says("x", fallback=True), Says(Says.call("t"), stop_reason="max_tokens")])
async def test_fallback_and_truncated_replies_are_not_stored(sim, post_message, says):
    sim.messages.reply(says)
    assert get_error_code(await post_message(build_continue(await post_message(CREATE)))) == "thread_not_found"


async def test_continuing_a_paused_turn_rejects_new_messages(sim, post_message):
    sim.messages.reply(Says("x", stop_reason="pause_turn"))
    paused = await post_message(CREATE)
    assert get_error_code(await post_message(build_continue(paused))) == "invalid_request_error"
    assert (await post_message(build_continue(paused), messages=[]))["stop_reason"] == "end_turn"


async def test_thinking_is_bound_to_its_system_prompt(sim, post_message):
    sim.messages.reply(Says({"type": "thinking", "thinking": "Hm"}, "x"))
    history = [
        build_user_message(),
        {"role": "assistant", "content": (await post_message(CREATE, system="a"))["content"]},
        build_user_message(),
    ]
    assert (await post_message(CREATE, system="a", messages=history))["type"] == "message"
    assert get_error_code(await post_message(CREATE, system="b", messages=history)) == "invalid_request_error"
