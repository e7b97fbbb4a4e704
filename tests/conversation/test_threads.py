"""The content of requests, and recovery from each cause of a lost thread."""

import json

import anyio
import pytest
from structlog.testing import capture_logs

from session_router import APIConnectionError, BadRequestError, Block, ConfigurationError, NotFoundError, events
from session_router.testing import Says

from ..session.support import record_events, register_work_tool
from .support import (
    CACHE_BREAKPOINT,
    THINKING_BLOCK,
    WORK_REPLY,
    assert_prompt_matches_history,
    cancel_after,
    get_message_texts,
    get_request_kinds,
)

pytestmark = pytest.mark.anyio


async def test_later_turns_send_only_new_messages(sim, router, create_conversation):
    register_work_tool(router)
    conversation = create_conversation(system="Be brief", thinking={"type": "adaptive"}, betas=["extra"])
    for text in "abc":
        assert (await conversation.send(text)).text == "OK"
    first, second, third = sim.requests
    assert get_request_kinds(sim) == ["create", "continue", "continue"]
    assert first.body["system"] == "Be brief"
    assert [tool.keys() for tool in first.body["tools"]] == [{"name", "description", "input_schema"}]
    assert third.body.keys() == {"model", "max_tokens", "thinking", "stream", "thread", "messages"}
    assert third.body["messages"] == [{"role": "user", "content": "c"}]
    assert third.betas == ["extra", "message-threads-2026-08-12"]
    assert len(second.content) == len(third.content)
    assert conversation.traffic.bytes_sent == sum(len(request.content) for request in sim.requests)
    assert (conversation.traffic.requests, conversation.traffic.replays) == (3, [])
    assert get_message_texts(conversation) == ["a", "OK", "b", "OK", "c", "OK"]
    assert conversation.thread.usage.output_tokens == 30


async def test_concurrent_sends_run_sequentially(sim, create_conversation):
    sim.messages.model = lambda prompt: Says(f"re {prompt.messages[-1]['content']}", seconds=5)
    conversation = create_conversation()
    async with anyio.create_task_group() as tasks:
        for text in "abc":
            tasks.start_soon(conversation.send, text)
    message_texts = get_message_texts(conversation)
    assert sorted(zip(message_texts[::2], message_texts[1::2], strict=True)) == [
        ("a", "re a"),
        ("b", "re b"),
        ("c", "re c"),
    ]
    assert get_request_kinds(sim) == ["create", "continue", "continue"]


@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("thread_not_found", 404),
        ("thread_already_continued", 400),
        ("thread_continue_in_flight", 400),
        ("thread_fingerprint_mismatch", 400),
    ],
)
async def test_rejected_continue_is_replayed_once(sim, create_conversation, code, status):
    conversation = create_conversation(system="s")
    await conversation.send("secret a")
    sim.faults.fail("*", status, code=code)
    with capture_logs() as logs:
        await conversation.send("secret b")
    assert_prompt_matches_history(sim, conversation)
    assert code in str(logs) and "secret" not in str(logs)
    sim.faults.fail("*", 400, code="thread_already_continued", times=9)
    with pytest.raises(BadRequestError):
        await conversation.send("c")
    assert get_request_kinds(sim) == ["create", f"continue {status}", "create", "continue 400", "create 400"]
    assert conversation.traffic.replays == [code, "thread_already_continued"]
    assert len(conversation.messages) == 4


async def test_404_without_a_thread_code_keeps_the_thread(sim, create_conversation):
    conversation = create_conversation()
    await conversation.send("a")
    sim.faults.fail("*", 404)
    with pytest.raises(NotFoundError):
        await conversation.send("b")
    await conversation.send("b")
    assert get_request_kinds(sim) == ["create", "continue 404", "continue"]
    assert get_message_texts(conversation) == ["a", "OK", "b", "OK"]


async def test_expired_thread_is_replaced_without_a_failed_request(sim, create_conversation):
    conversation = create_conversation()
    for delay in 0, 299, 299, 301:
        await anyio.sleep(delay)
        await conversation.send("a")
    assert get_request_kinds(sim) == ["create", "continue", "continue", "create"]
    assert conversation.traffic.replays == ["expired"]


SERVER = {"type": "url", "name": "docs", "url": "https://docs.invalid", "authorization_token": "one"}


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        ({"system": "new"}, "create"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "create"),
        ({"model": "other"}, "create"),
        ({"tool_choice": {"type": "none"}}, "create"),
        ({"thinking": {"type": "adaptive"}}, "create"),
        ({"output_config": {"effort": "low"}}, "create"),
        (CACHE_BREAKPOINT, "create"),
        ({"betas": ["a"]}, "create"),
        ({"fallbacks": None}, "create"),
        ({"container": {"skills": [{"skill_id": "pdf"}]}}, "create"),
        ({"mcp_servers": [SERVER | {"name": "other"}]}, "create"),
        ({"mcp_servers": [SERVER | {"authorization_token": "two"}]}, "continue"),
        ({"betas": ["b", "a"]}, "continue"),
        ({"fallbacks": [{"model": "y"}]}, "continue"),
        ({"max_tokens": 5, "metadata": {"user_id": "u"}}, "continue"),
    ],
)
async def test_only_a_fixed_field_starts_a_new_thread(sim, create_conversation, change, kind):
    conversation = create_conversation(betas=["a", "b"], fallbacks=[{"model": "x"}], mcp_servers=[SERVER])
    await conversation.send("a")
    conversation.update(**change)
    await conversation.send("b")
    assert get_request_kinds(sim) == ["create", kind]
    assert all(sim.requests[-1].body.get(name) == value for name, value in change.items() if name != "betas")


async def test_container_id_is_sent_in_later_requests(sim, create_conversation):
    sim.messages.reply(Says("a", container="box"))
    conversation = create_conversation(container={"skills": []})
    for _ in range(3):
        await conversation.send("a")
    assert [request.body["container"].get("id") for request in sim.requests] == [None, "box", "box"]


async def test_thinking_is_kept_until_the_tools_change(sim, router, create_conversation):
    cited = {"type": "text", "text": "So it says", "citations": [{"type": "char_location", "cited_text": "x"}]}
    sim.messages.reply(Says(THINKING_BLOCK, {"type": "redacted_thinking", "data": "xyz"}, cited))
    conversation = create_conversation()
    await conversation.send("a")
    conversation.update(model="other")
    await conversation.send("b")
    thought, redacted, text = sim.messages.prompts[-1].messages[1]["content"]
    assert (thought["thinking"], redacted["data"], text) == ("Let me see", "xyz", cited)
    register_work_tool(router)
    await conversation.send("c")
    assert conversation.messages[1]["content"] == [cited]
    assert get_request_kinds(sim) == ["create"] * 3
    assert_prompt_matches_history(sim, conversation)


async def test_unsupported_error_disables_threads(sim, create_conversation):
    sim.messages.unsupported = ["hipaa"]
    conversation = create_conversation(system="s")
    await conversation.send("a")
    conversation.update(max_tokens=7)
    await conversation.send("b")
    assert get_request_kinds(sim) == ["create 400", "plain", "plain"]
    assert conversation.traffic.unthreaded == "unsupported"
    assert_prompt_matches_history(sim, conversation)


async def test_consecutive_thread_losses_disable_threads(sim, create_conversation):
    sim.messages.max_stored_bytes = 0
    conversation = create_conversation()
    for text in "abcd":
        await conversation.send(text)
    assert get_request_kinds(sim) == ["create", "continue 404", "create", "continue 404", "plain", "plain"]
    assert conversation.traffic.unthreaded == "lost_repeatedly"


async def test_nonconsecutive_thread_losses_do_not_disable_threads(sim, create_conversation):
    conversation = create_conversation()
    await conversation.send("a")
    await conversation.send("b")  # verifies the thread, which an image's token count cannot do
    await conversation.send("look", Block.image(b"png"))
    await conversation.send("c")
    sim.messages.forget()
    await conversation.send("d")
    assert get_request_kinds(sim) == [
        "create",
        "continue",
        "continue 404",
        "create",
        "continue",
        "continue 404",
        "create",
    ]


async def test_threads_false_sends_the_full_history(sim, create_conversation):
    conversation = create_conversation(threads=False, system="s")
    await conversation.send("a")
    await conversation.send("b")
    assert get_request_kinds(sim) == ["plain", "plain"]
    assert "anthropic-beta" not in sim.requests[-1].headers and sim.requests[-1].body["system"] == "s"
    assert_prompt_matches_history(sim, conversation)


@pytest.mark.parametrize("is_thread_lost", [False, True])
async def test_paused_turn_is_resumed(sim, create_conversation, is_thread_lost):
    search = {"type": "server_tool_use", "name": "web_search", "input": {"query": "q"}}
    sim.messages.reply(Says("Searching", search, stop_reason="pause_turn"), "Found")
    sim.messages.max_stored_bytes = 0 if is_thread_lost else 1000
    conversation = create_conversation()
    assert (await conversation.send("a")).text == "Found"
    assert sim.requests[1].body["messages"] == []
    assert get_message_texts(conversation) == ["a", "Searching", "Found"]
    assert conversation.messages[1]["content"][1]["input"] == {"query": "q"}
    assert_prompt_matches_history(sim, conversation)


async def test_new_message_waits_for_the_paused_turn(sim, create_conversation):
    sim.messages.reply(Says("Searching", stop_reason="pause_turn"), Says("lost", cut="stall"), "Found", "Welcome")
    conversation = create_conversation()
    await cancel_after(5, conversation.send("a"))
    assert (await conversation.send("b")).text == "Welcome"
    assert get_message_texts(conversation) == ["a", "Searching", "Found", "b", "Welcome"]


async def test_refused_turn_is_removed(sim, router, create_conversation):
    starts = register_work_tool(router)
    previews = record_events(router, events.Preview)
    sim.messages.reply("OK", Says("Well", Says.call("work"), stop_reason="refusal"))
    conversation = create_conversation()
    await conversation.send("a")
    assert (await conversation.send("bad")).stop_reason == "refusal"
    assert (previews[-1].state, previews[-1].text) == ("abandoned", "Well")
    await conversation.send("c")
    assert get_request_kinds(sim) == ["create", "continue", "create"]
    assert get_message_texts(conversation) == ["a", "OK", "c", "OK"] and not starts


async def test_fallback_reply_is_kept_but_not_continued(sim, router, create_conversation):
    starts = register_work_tool(router)
    sim.messages.reply(Says(Says.call("work"), {"type": "fallback"}, "Instead", *WORK_REPLY.content, fallback=True))
    conversation = create_conversation()
    await conversation.send("a")
    assert get_request_kinds(sim) == ["create", "create"] and conversation.traffic.replays == ["fallback"]
    assert starts == [conversation.messages[1]["content"][2]["id"]]  # not the call of the model that refused


@pytest.mark.parametrize("content", [[], [""], ["\n"], [THINKING_BLOCK]])
async def test_empty_reply_is_not_resent(sim, create_conversation, content):
    sim.messages.reply(Says(*content))
    conversation = create_conversation()
    await conversation.send("a")
    await conversation.send("b")
    assert get_message_texts(conversation) == ["a", "b", "OK"]
    assert_prompt_matches_history(sim, conversation)


async def test_requests_have_at_most_four_cache_breakpoints(sim, create_conversation):
    def build_marked_text(text):
        return {"type": "text", "text": text, **CACHE_BREAKPOINT}

    tool_use = Says.call("x", CACHE_BREAKPOINT) | {"id": "t"}
    result = {"type": "tool_result", "tool_use_id": "t", "content": [build_marked_text("r")]}
    history = [{"role": "assistant", "content": [tool_use]}, {"role": "user", "content": [result]}]
    conversation = create_conversation(system=[build_marked_text("s")], messages=history, **CACHE_BREAKPOINT)
    await conversation.send(build_marked_text("a"))
    assert sim.requests[-1].body["messages"][1]["content"] == [result]
    await conversation.send(build_marked_text("b"), build_marked_text("c"), build_marked_text("d"))
    assert ["cache_control" in block for block in sim.requests[-1].body["messages"][0]["content"]] == [0, 1, 1]
    sim.messages.forget()
    await conversation.send(build_marked_text("e"))
    call, *old_messages, new_message = sim.requests[-1].body["messages"]
    assert (
        call["content"] == [tool_use]
        and "cache_control" not in json.dumps(old_messages)
        and new_message["content"] == [build_marked_text("e")]
    )
    conversation.update(system=[build_marked_text(text) for text in "stuvw"])
    await conversation.send(build_marked_text("f"))
    assert get_request_kinds(sim) == ["create", "continue", "continue 404", "create", "create"]


@pytest.mark.parametrize("uses_id", [True, False])  # whether a dropped stream consumes the message id is undocumented
@pytest.mark.parametrize("cut_mode", ["clean", "mid_frame", "error", "reset", "stall"])
async def test_dropped_stream_is_retried(sim, router, create_conversation, cut_mode, uses_id):
    sim.messages.broken_stream_uses_id = uses_id
    sim.messages.reply("OK", Says("Half", cut=cut_mode), "Whole")
    conversation = create_conversation()
    await conversation.send("a")
    previews = record_events(router, events.Preview)
    message_events = record_events(router, events.AgentMessage, events.UserMessage)
    assert (await conversation.send("b")).text == "Whole"
    assert [(preview.state, preview.text) for preview in previews if preview.state != "streaming"] == [
        ("abandoned", "Half"),
        ("final", "Whole"),
    ]
    assert [event.text for event in message_events] == ["b", "Whole"]
    assert get_request_kinds(sim)[2:] == (["continue 400", "create"] if uses_id else ["continue"])
    assert get_message_texts(conversation) == ["a", "OK", "b", "Whole"]
    assert_prompt_matches_history(sim, conversation)


async def test_retries_are_bounded(sim, create_conversation):
    sim.messages.model = lambda prompt: Says("Half", cut="reset")
    conversation = create_conversation()
    with pytest.raises(APIConnectionError):
        await conversation.send("a")
    assert (len(sim.requests), conversation.messages) == (3, [])


async def test_turn_cancelled_before_its_reply_leaves_the_history_unchanged(sim, router, create_conversation):
    previews = record_events(router, events.Preview)
    sim.messages.reply("OK", Says("Slow", seconds=60))
    conversation = create_conversation()
    await conversation.send("a")
    await cancel_after(5, conversation.send("b"))
    assert (previews[-1].state, previews[-1].text) == ("abandoned", "Slow")
    await conversation.send("b")
    assert get_message_texts(conversation) == ["a", "OK", "b", "OK"]
    assert conversation.traffic.replays == ["thread_continue_in_flight"]


async def test_invalid_arguments_raise_before_any_request(sim, create_conversation):
    for fields in {"stream": False}, {"thread": {}}, {"betas": "one"}, {"id": ""}:
        with pytest.raises(ConfigurationError):
            create_conversation(**fields)
    for change in create_conversation().fork, create_conversation().update:
        with pytest.raises(ConfigurationError, match="threads= is not a request field"):
            change(threads=False)
    with pytest.raises(ValueError, match="blank"):
        await create_conversation().send(" ")
    assert not sim.requests


async def test_long_history_is_replayed_in_full(sim, create_conversation):
    history = [{"role": role, "content": f"{index} é " * 9000} for index in range(15) for role in ("user", "assistant")]
    conversation = create_conversation(messages=history)
    await conversation.send("a")
    (request,) = sim.requests
    assert request.body["messages"][:-1] == history
    assert int(request.headers["content-length"]) == len(request.content) > 2**20
