"""A conversation continues after the API rejects part of its history, or a gateway ignores its thread."""

import json

import anyio
import pytest

from session_router import BadRequestError, Block
from session_router.testing import Says

from ..session.support import register_work_tool
from .endpoint import REQUEST_FIELDS, Endpoint, build_call, build_frames, build_text
from .support import WORK_REPLY, cancel_after, get_request_kinds

pytestmark = pytest.mark.anyio


def reject_substring(substring, message):
    return lambda body: message if substring in json.dumps(body["messages"]) else None


@pytest.mark.parametrize("threads", [True, False])
@pytest.mark.parametrize(
    ("result", "substring", "message"),
    [
        (Block(type="image", source={"type": "base64", "data": "AAAA"}), "AAAA", "Could not process image"),
        ("x" * 5000, "x" * 1000, "prompt is too long"),
    ],
    ids=["image", "long text"],
)
async def test_rejected_result_becomes_an_error(router, threads, result, substring, message):
    starts = register_work_tool(router)

    @router.tool
    async def render() -> object:
        """Render a page."""
        return result

    endpoint = Endpoint(
        build_frames(build_call(), build_call("render", "toolu_2")), validate=reject_substring(substring, message)
    )
    async with endpoint.create_client() as client:
        conversation = router.conversation(client, **REQUEST_FIELDS, threads=threads)
        assert (await conversation.send("Go")).text == "OK"
        assert (await conversation.send("Again")).text == "OK"
    accepted, rejected = conversation.messages[2]["content"]
    assert len(starts) == 1
    assert not accepted.get("is_error")
    assert rejected["is_error"]
    assert message in rejected["content"][0]["text"]


async def test_unrelated_400_leaves_results_unchanged(router):
    register_work_tool(router)
    endpoint = Endpoint(build_frames(build_call()), validate=reject_substring("tool_result", "limit exceeded"))
    async with endpoint.create_client() as client:
        conversation = router.conversation(client, **REQUEST_FIELDS, threads=False)
        with pytest.raises(BadRequestError):
            await conversation.send("Go")
    assert not conversation.messages[-1]["content"][0].get("is_error")


@pytest.mark.parametrize("block_type", ["server_tool_use", "mcp_tool_use"])
async def test_send_after_cancellation_removes_the_pending_server_call(router, block_type):
    @router.tool(permission="ask")
    async def work() -> str:
        """Do some work."""
        return "done"

    @router.approver
    async def wait_forever(call, ctx):
        await anyio.sleep_forever()

    server_call = {"type": block_type, "id": "srvtoolu_1", "name": "search", "server_name": "docs", "input": {}}
    endpoint = Endpoint(build_frames(server_call, build_call()), validate=reject_substring("srvtoolu_1", "no result"))
    async with endpoint.create_client() as client:
        conversation = router.conversation(client, **REQUEST_FIELDS)
        await cancel_after(1, conversation.send("Go"))
        assert (await conversation.send("Stop")).text == "OK"
    assert [block["type"] for block in endpoint.get_sent_blocks()] == ["tool_use", "tool_result"]


async def test_whitespace_text_is_not_resent(sim, router, create_conversation):
    register_work_tool(router)
    sim.messages.reply(Says("\n\n", Says.call("work")))
    history = [{"role": "user", "content": [build_text(" "), build_text("Hi")]}]
    await create_conversation(threads=False, messages=history).send("Go")
    first, _, reply, _ = sim.messages.prompts[-1].messages
    assert first["content"] == [build_text("Hi")]
    assert [block["type"] for block in reply["content"]] == ["tool_use"]


@pytest.mark.parametrize("second", ["ok", "word " * 500, "1234567890" * 3], ids=["short", "long", "digits"])
async def test_model_reads_the_history_if_a_gateway_ignores_threads(router, second):
    endpoint = Endpoint()
    async with endpoint.create_client() as client:
        conversation = router.conversation(client, **REQUEST_FIELDS, system="Be brief.")
        for send_count, text in enumerate(["My name is Ana", second, "ok", "ok"]):
            await conversation.send(text)
            assert len(endpoint.bodies[-1]["messages"]) == 2 * send_count + 1
            assert endpoint.bodies[-1]["system"] == "Be brief."
    assert conversation.traffic.unthreaded == "ignored"


async def test_tool_results_are_resent_with_the_history_if_a_gateway_ignores_threads(router):
    starts = register_work_tool(router)
    endpoint = Endpoint(
        build_frames(build_call()), validate=lambda body: "thread" in body and "tools" not in body and "orphan result"
    )
    async with endpoint.create_client() as client:
        conversation = router.conversation(client, **REQUEST_FIELDS)
        await conversation.send("Go")
    assert len(starts) == 1
    assert len(endpoint.bodies[-1]["messages"]) == 3
    assert conversation.traffic.unthreaded == "ignored"


async def test_verified_thread_continues_with_a_long_message(sim, router, create_conversation):
    register_work_tool(router)
    sim.messages.reply(Says(*WORK_REPLY.content * 3))
    conversation = create_conversation()
    for text in "Go", "ok", "word " * 500:
        await conversation.send(text)
    assert conversation.traffic.unthreaded is None
    assert get_request_kinds(sim)[:2] == ["create", "continue"]
    assert get_request_kinds(sim)[-1] == "continue"
