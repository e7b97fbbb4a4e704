"""Replies and requests as the SDK's Beta message types describe them."""

import dataclasses

import pytest

from session_router import Block, ConfigurationError
from session_router.testing import Says

from ..session.support import register_work_tool
from .endpoint import REQUEST_FIELDS, Endpoint, build_call, build_frames, build_text
from .support import THINKING_BLOCK, WORK_REPLY, get_message_texts, get_tool_results

pytestmark = pytest.mark.anyio

THINKING = {"type": "thinking", "thinking": "Hm", "signature": "sig"}
FALLBACK = {"type": "fallback", "from": {"model": "first"}, "to": {"model": "second"}}
SEARCH = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}}


@dataclasses.dataclass
class Credentials:
    password: str = "hunter2"


async def send_twice(router, endpoint):
    async with endpoint.create_client() as client:
        conversation = router.conversation(client, **REQUEST_FIELDS, threads=False)
        reply = await conversation.send("first")
        await conversation.send("second")
    return reply


@pytest.mark.parametrize("sequence_type", [list, tuple])
async def test_send_accepts_a_sequence(sim, create_conversation, sequence_type):
    await create_conversation().send(sequence_type(["Read this", Block(type="text", text="and this")]))
    assert sim.messages.prompts[0].messages[0]["content"] == [build_text("Read this"), build_text("and this")]


async def test_provided_objects_reach_handlers_and_not_the_api(sim, router, create_conversation):
    received = []

    @router.on_attach
    async def record_credentials(ctx):
        received.append(ctx.get(Credentials))

    await create_conversation(provide=[Credentials()]).fork().send("Hi")
    assert received == [Credentials()]
    assert "hunter2" not in str(sim.requests[0].body)


@pytest.mark.parametrize(
    "fields",
    [
        {"metadata": {"settings": Credentials()}},
        {"settings": Credentials()},
        {"temperature": float("nan")},
        {"api_key": "hunter2"},
        {"extra_headers": {"authorization": "hunter2"}},
        {"timeout": 5},
        {"previews": True},
        {"max_iterations": 3},
    ],
    ids=lambda fields: next(iter(fields)),
)
async def test_keywords_that_are_not_request_fields_are_rejected(create_conversation, fields):
    for configure in create_conversation, create_conversation().update, create_conversation().fork:
        with pytest.raises(ConfigurationError, match=f"{next(iter(fields))}=") as raised:
            configure(**fields)
        assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    "block", [THINKING, {"type": "redacted_thinking", "data": "x"}, SEARCH], ids=lambda block: block["type"]
)
async def test_model_bound_blocks_before_a_fallback_are_not_resent(router, block):
    later_blocks = [FALLBACK, THINKING | {"signature": "later"}, build_text("b")]
    endpoint = Endpoint(build_frames(block, build_text("a"), *later_blocks))
    reply = await send_twice(router, endpoint)
    assert endpoint.get_sent_blocks() == [build_text("a"), *later_blocks]
    assert reply.model == "second"


async def test_edit_removes_only_the_thinking_after_the_changed_message(sim, create_conversation):
    sim.messages.reply(Says(THINKING_BLOCK, "one"), Says(THINKING_BLOCK, "two"))
    conversation = create_conversation()
    await conversation.send("a")
    await conversation.send("b")
    await conversation.edit(lambda messages: [*messages[:2], {"role": "user", "content": "changed"}, messages[3]])
    await conversation.send("c")
    replies = sim.messages.prompts[-1].messages[1::2]
    assert [[block["type"] for block in reply["content"]] for reply in replies] == [["thinking", "text"], ["text"]]


async def test_result_repeats_the_toolset_name(sim, create_conversation):
    sim.messages.reply(Says(Says.call("click") | {"toolset_name": "computer"}))
    await create_conversation().send("Go")
    assert sim.messages.prompts[-1].results[0]["toolset_name"] == "computer"


@pytest.mark.parametrize("block", [build_call(), build_text("cut"), SEARCH], ids=lambda block: block["type"])
async def test_incomplete_block_is_neither_run_nor_resent(router, block):
    starts = register_work_tool(router)
    endpoint = Endpoint(build_frames(build_text("a"), block | {"incomplete": True}))
    await send_twice(router, endpoint)
    assert not starts
    assert endpoint.get_sent_blocks() == [build_text("a")]


async def test_compaction_continues_the_turn(router):
    summary = {"type": "compaction", "content": "Summary"}
    endpoint = Endpoint(build_frames(summary, stop_reason="compaction"))
    reply = await send_twice(router, endpoint)
    assert reply.text == "OK"
    assert endpoint.bodies[1]["messages"][-1] == {"role": "assistant", "content": [summary]}


async def test_reply_that_failed_schema_enforcement_is_discarded(sim, create_conversation):
    sim.messages.reply(Says("{bad", stop_reason="schema_enforcement_failed"))
    conversation = create_conversation()
    assert (await conversation.send("a")).stop_reason == "schema_enforcement_failed"
    await conversation.send("b")
    assert get_message_texts(conversation) == ["b", "OK"]
    assert "{bad" not in str(sim.messages.prompts[-1].messages)


@pytest.mark.parametrize(
    "choice", [{"type": "tool", "name": "work"}, {"type": "any"}], ids=lambda choice: choice["type"]
)
async def test_forced_tool_choice_applies_once_for_each_send(sim, router, create_conversation, choice):
    starts = register_work_tool(router)
    sim.messages.model = lambda prompt: WORK_REPLY if prompt.request["tool_choice"] == choice else "Done"
    conversation = create_conversation(tool_choice=choice)
    for expected_count in 1, 2:
        assert (await conversation.send("Go")).text == "Done"
        assert len(starts) == expected_count


async def test_tool_removed_by_the_history_does_not_run(sim, router, create_conversation):
    starts = register_work_tool(router)
    removal = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "work"}}
    sim.messages.reply(WORK_REPLY)
    await create_conversation(
        messages=[{"role": "user", "content": "Hi"}, {"role": "system", "content": [removal]}]
    ).send("Go")
    assert not starts
    assert get_tool_results(sim) == [("This tool was removed.", True)]
