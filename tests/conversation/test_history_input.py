"""The forms of `messages=` and request fields, and recovery from state that the API no longer accepts."""

import json

import pytest

from session_router import BadRequestError, Block

from .endpoint import REQUEST_FIELDS, Endpoint, build_call, build_frames, build_text
from .support import get_message_texts

pytestmark = pytest.mark.anyio

QUESTION = {"role": "user", "content": "Question"}


async def fetch_request_body(router, **options):
    endpoint = Endpoint()
    async with endpoint.create_client() as client:
        await router.conversation(client, **REQUEST_FIELDS, threads=False, **options).send("Next")
    return endpoint.bodies[-1]


@pytest.mark.slow  # imports the SDK
async def test_history_accepts_sdk_blocks(router):
    from anthropic.types import TextBlock, ToolUseBlock

    call = build_call(input={"optional": None})
    result = {"type": "tool_result", "tool_use_id": "toolu_1"}
    history = [
        QUESTION,
        {"role": "assistant", "content": [TextBlock(type="text", text="a", citations=None), ToolUseBlock(**call)]},
        {"role": "user", "content": [result | {"content": [TextBlock(type="text", text="b")]}]},
    ]
    messages = (await fetch_request_body(router, messages=history))["messages"]
    assert messages[1]["content"] == [build_text("a"), call]
    assert messages[2]["content"] == [result | {"content": [build_text("b")]}]


@pytest.mark.slow  # imports the SDK
async def test_sdk_sentinels_are_omitted_from_request_fields(router):
    from anthropic import NOT_GIVEN, omit

    body = await fetch_request_body(router, system=NOT_GIVEN, temperature=omit, metadata={"user_id": omit})
    assert not {"system", "temperature"} & body.keys()
    assert body["metadata"] == {}


async def test_history_accepts_strings_and_blocks_at_any_depth(router):
    parts = ["a", Block(type="text", text="b")]
    expected = [build_text("a"), build_text("b")]
    result = {"type": "tool_result", "tool_use_id": "toolu_1"}
    history = [
        {"role": "user", "content": parts},
        {"role": "assistant", "content": [build_call()]},
        {"role": "user", "content": [result | {"content": parts}]},
    ]
    messages = (await fetch_request_body(router, messages=history))["messages"]
    assert messages[0]["content"] == expected
    assert messages[2]["content"] == [result | {"content": expected}]


@pytest.mark.parametrize(
    "content", ["", " \n", [], [Block(type="text", text=" ")]], ids=["empty", "blank", "list", "block"]
)
async def test_blank_message_in_the_history_is_not_sent(router, content):
    body = await fetch_request_body(router, messages=[QUESTION, {"role": "assistant", "content": content}])
    assert [message["content"] for message in body["messages"]] == ["Question", "Next"]


@pytest.mark.parametrize("threads", [True, False])
@pytest.mark.parametrize(
    "block",
    [{"type": "thinking", "thinking": "Hm", "signature": "stale"}, {"type": "redacted_thinking", "data": "stale"}],
    ids=lambda block: block["type"],
)
async def test_rejected_thinking_block_is_removed(router, threads, block):
    endpoint = Endpoint(
        build_frames(block, build_text("Answer")),
        validate=lambda body: "stale" in json.dumps(body) and "Invalid `signature` in `thinking` block",
    )
    async with endpoint.create_client() as client:
        conversation = router.conversation(client, **REQUEST_FIELDS, threads=threads)
        for text in "a", "b", "c":
            await conversation.send(text)
    assert get_message_texts(conversation) == ["a", "Answer", "b", "OK", "c", "OK"]
    assert sum("stale" in json.dumps(body) for body in endpoint.bodies) == 1


async def test_thinking_block_is_kept_if_its_removal_does_not_fix_the_request(router):
    thinking = {"type": "thinking", "thinking": "Hm", "signature": "valid"}
    endpoint = Endpoint(build_frames(thinking, build_text("Answer")))
    async with endpoint.create_client() as client:
        conversation = router.conversation(client, **REQUEST_FIELDS, threads=False)
        await conversation.send("a")
        endpoint.validate = lambda body: "thinking.budget_tokens must be less than max_tokens"
        with pytest.raises(BadRequestError):
            await conversation.send("b")
    assert conversation.messages[-1]["content"] == [thinking, build_text("Answer")]


@pytest.mark.parametrize("threads", [True, False])
async def test_expired_container_is_removed(router, threads):
    frames = build_frames(build_text("Answer"))
    frames[-1]["delta"]["container"] = {"id": "container_1"}
    endpoint = Endpoint(frames, validate=lambda body: "container" in body and "Container container_1 has expired")
    async with endpoint.create_client() as client:
        conversation = router.conversation(client, **REQUEST_FIELDS, threads=threads)
        for text in "a", "b", "c":
            await conversation.send(text)
    assert get_message_texts(conversation) == ["a", "Answer", "b", "OK", "c", "OK"]
    assert sum("container" in body for body in endpoint.bodies) == 1
