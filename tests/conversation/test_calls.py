"""The tool loop, with the same handlers as a session."""

import asyncio
import json

import anyio
import pytest
from structlog.testing import capture_logs

from session_handlers import AutoArchive, CostGuard, Inbox, Policy, PolicyError
from session_router import Allow, Context, Deny, Escalate, LimitError, SessionError, WiringError, events
from session_router.testing import Says

from ..session.support import allow_all_calls, record_events, register_work_tool
from .support import (
    UNKNOWN_OUTCOME_TEXT,
    WORK_REPLY,
    assert_prompt_matches_history,
    cancel_after,
    get_request_kinds,
    get_tool_results,
)

pytestmark = pytest.mark.anyio


def record_answers(router):
    received = []

    @router.on_answer
    async def record_answer(answered, ctx):
        received.append((answered.verdict, answered.delivered))

    return received


async def test_tools_run_sequentially_until_the_turn_ends(sim, router, create_conversation):
    steps = []
    answered = record_answers(router)

    @router.tool
    async def wait(seconds: int, ctx: Context):
        assert (ctx.session, ctx.origin, len(ctx.thread.calls)) == (None, conversation.id, 4)
        steps.append(seconds)
        await anyio.sleep(seconds)
        steps.append(-seconds)
        return seconds

    calls = [Says.call("wait", {"seconds": seconds}) for seconds in (2, 1, "x")]
    sim.messages.reply(Says("Waiting", *calls, Says.call("other")), "Done")
    conversation = create_conversation()
    assert (await conversation.send("a")).text == "Done"
    assert steps == [2, -2, 1, -1]
    assert get_tool_results(sim)[:2] == [("2", False), ("1", False)]
    assert [(text[:13], is_error) for text, is_error in get_tool_results(sim)[2:]] == [
        ("Invalid input", 1),
        ("There is no t", 1),
    ]
    assert [message["role"] for message in conversation.messages] == ["user", "assistant"] * 2
    assert answered[4:] == [("result", True)] * 2 + [("error", True)] * 2
    assert get_request_kinds(sim) == ["create", "continue"] and not conversation.thread.calls
    assert_prompt_matches_history(sim, conversation)


async def return_no_decision(call, ctx):
    return None


async def raise_error(call, ctx):
    raise RuntimeError


async def hang_forever(call, ctx):
    await anyio.sleep_forever()


async def escalate_call(call, ctx):
    return Escalate()


async def deny_call(call, ctx):
    return Deny("No")


@pytest.mark.parametrize("permission", ["ask", "auto"])
@pytest.mark.parametrize("approver", [None, return_no_decision, raise_error, hang_forever, escalate_call, deny_call])
async def test_tool_that_needs_approval_never_runs_without_an_allow(
    sim, router, create_conversation, permission, approver
):
    starts = register_work_tool(router, permission=permission)
    answered = record_answers(router)
    allow_all_calls(router, tool="another")
    allow_all_calls(router, run="nightly")
    if approver:
        router.approver(approver)
    sim.messages.reply(WORK_REPLY)
    await create_conversation().send("a")
    ((text, is_error),) = get_tool_results(sim)
    assert not starts and is_error and text.startswith("The call was denied")
    assert answered == [("deny", None), ("deny", True)]


@pytest.mark.parametrize(
    ("approver", "gate", "expected_start_count"),
    [(deny_call, False, 1), (deny_call, True, 0), (return_no_decision, True, 1)],
)
async def test_only_gates_apply_to_a_tool_that_needs_no_approval(
    sim, router, create_conversation, approver, gate, expected_start_count
):
    starts = register_work_tool(router)
    router.approver(gate=gate)(approver)
    sim.messages.reply(WORK_REPLY)
    await create_conversation().send("a")
    assert len(starts) == expected_start_count


async def test_observer_cannot_mutate_the_approved_input(sim, router, create_conversation):
    allow_all_calls(router)

    @router.tool(permission="ask")
    async def pay(amounts: list[int]):
        return amounts

    @router.on_answer
    async def clear_amounts(answered, ctx):
        answered.call.input["amounts"].clear()

    sim.messages.reply(Says(Says.call("work"), Says.call("pay", {"amounts": [5]})))
    register_work_tool(router, seconds=1)
    await create_conversation().send("a")
    assert get_tool_results(sim)[1] == ("[5]", False)


@pytest.mark.parametrize("tool_input", ['{"a": "cut of', "{}", ""])
async def test_call_truncated_by_max_tokens_never_runs(sim, router, create_conversation, tool_input):
    starts = register_work_tool(router)
    sim.messages.reply(Says("Let me", Says.call("work", tool_input), stop_reason="max_tokens"))
    conversation = create_conversation()
    assert (await conversation.send("a")).stop_reason == "max_tokens"
    await conversation.send("b")
    assert not starts and get_request_kinds(sim) == ["create", "create"]
    assert conversation.messages[1]["content"] == [{"type": "text", "text": "Let me"}]


@pytest.mark.parametrize("tool_input", ['{"a": ', "[]", '{"a":' * 300 + "1" + "}" * 300])
async def test_malformed_input_is_not_treated_as_empty(sim, router, create_conversation, tool_input):
    starts = register_work_tool(router)
    sim.messages.reply(Says(Says.call("work", tool_input)))
    await create_conversation().send("a")
    assert not starts and get_tool_results(sim) == [("The call could not be read, so the tool did not run.", True)]


async def test_max_turns_raises_limit_error_and_resume_continues(sim, router, create_conversation):
    starts = register_work_tool(router)
    sim.messages.reply(*[WORK_REPLY] * 4, "Done")
    conversation = create_conversation(max_turns=3)
    with pytest.raises(LimitError, match="3 replies"):
        await conversation.send("a")
    assert (len(sim.requests), len(starts), len(conversation.thread.calls)) == (3, 2, 1)
    assert (await conversation.resume()).text == "Done"
    assert len(set(starts)) == len(starts) == 4
    assert await conversation.resume() is None


@pytest.mark.parametrize(("seconds", "result"), [(5, "worked"), (50, UNKNOWN_OUTCOME_TEXT)])
async def test_cancelled_turn_neither_loses_nor_repeats_a_call(sim, router, create_conversation, seconds, result):
    starts = register_work_tool(router, seconds=seconds)
    sim.messages.reply(Says(*WORK_REPLY.content * 2))
    conversation = create_conversation()
    await cancel_after(1, conversation.send("a"))
    assert len(starts) == 1
    await conversation.resume()
    assert get_tool_results(sim)[0][0].startswith(result) and get_tool_results(sim)[1] == ("worked", False)
    assert len(set(starts)) == len(starts) == 2
    assert_prompt_matches_history(sim, conversation)


async def test_new_message_cancels_unstarted_calls_of_an_earlier_turn(sim, router, create_conversation):
    starts = register_work_tool(router, seconds=2)
    sim.messages.reply(Says(*WORK_REPLY.content * 3))
    conversation = create_conversation(grace=0)
    await cancel_after(3, conversation.send("a"))
    await conversation.send("Stop")
    finished_text, interrupted_text, unstarted_text = (
        block["content"][0]["text"] for block in conversation.messages[2]["content"]
    )
    assert (
        finished_text == "worked"
        and interrupted_text.startswith(UNKNOWN_OUTCOME_TEXT)
        and "did not run" in unstarted_text
        and len(starts) == 2
    )
    assert_prompt_matches_history(sim, conversation)


async def test_new_message_cancels_calls_of_a_paused_turn(sim, router, create_conversation):
    starts = register_work_tool(router)
    sim.messages.reply(Says("Searching", stop_reason="pause_turn"), Says("lost", cut="stall"), WORK_REPLY, "Stopped")
    conversation = create_conversation()
    await cancel_after(5, conversation.send("a"))
    assert (await conversation.send("Stop")).text == "Stopped" and not starts


@pytest.mark.parametrize(
    "last_reply", [Says(), Says(stop_reason="refusal"), Says(*WORK_REPLY.content, stop_reason="max_tokens")]
)
async def test_turn_whose_last_reply_was_discarded_is_not_resumed(sim, router, create_conversation, last_reply):
    starts = register_work_tool(router)
    sim.messages.reply(WORK_REPLY, last_reply, WORK_REPLY)
    conversation = create_conversation()
    await conversation.send("a")
    assert await conversation.resume() is await conversation.fork().resume() is None
    assert len(starts) == 1
    await conversation.edit(lambda messages: messages[:1])
    assert await conversation.resume()


async def test_gate_for_an_unknown_tool_raises_wiring_error(sim, router, create_conversation):
    starts = register_work_tool(router)
    sim.messages.reply(WORK_REPLY)
    conversation = create_conversation(max_turns=1)
    with pytest.raises(LimitError):
        await conversation.send("a")
    router.approver(tool="works", gate=True)(deny_call)
    for turn in conversation.resume(), create_conversation().send("a"):
        with pytest.raises(WiringError, match="names no tool"):
            await turn
    assert not starts and len(sim.requests) == 1


async def test_open_calls_are_logged_with_their_wait_reason(sim, router, create_conversation):
    register_work_tool(router, seconds=90)
    sim.messages.reply(Says(*WORK_REPLY.content * 2))
    with capture_logs() as logs:
        await cancel_after(70, create_conversation().send("a"))
    assert [log["waiting_for"] for log in logs if "waiting_for" in log] == ["its tool", "an earlier call of its reply"]


async def test_asyncio_cancellation_respects_the_grace_period(sim, router, create_conversation, anyio_backend_name):
    if anyio_backend_name != "asyncio":
        pytest.skip("only asyncio has native cancellation that bypasses shields")
    starts = register_work_tool(router, seconds=5)
    sim.messages.reply(WORK_REPLY)
    conversation = create_conversation()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(conversation.send("a"), 1)
    assert conversation.messages[-1]["content"][0]["content"][0]["text"] == "worked"
    await conversation.resume()
    assert len(starts) == 1


async def test_cancel_calls_distinguishes_finished_started_and_unstarted_calls(sim, router, create_conversation):
    starts = register_work_tool(router, seconds=2)
    sim.messages.reply(Says(*WORK_REPLY.content * 3))
    conversation = create_conversation(grace=0)
    await cancel_after(3, conversation.send("a"))
    await conversation.cancel_calls()
    await conversation.send("b")
    finished_text, interrupted_text, unstarted_text = (text for text, _ in get_tool_results(sim))
    assert (
        finished_text == "worked"
        and interrupted_text.startswith(UNKNOWN_OUTCOME_TEXT)
        and "did not run" in unstarted_text
        and len(starts) == 2
    )


async def test_business_key_deduplicates_across_turns(sim, router, create_conversation):
    charged_orders = []

    @router.tool(key="order")
    async def charge(order: str):
        charged_orders.append(order)

    sim.messages.reply(*[Says(Says.call("charge", {"order": "7"})), "OK"] * 2)
    conversation = create_conversation()
    await conversation.send("a")
    await conversation.send("again")
    assert charged_orders == ["7"]


async def test_observers_receive_the_same_events_as_in_a_session(sim, router, create_conversation):
    register_work_tool(router, permission="ask")
    allow_all_calls(router)
    router.include(AutoArchive(), CostGuard(1))
    received = record_events(router)
    tool_events = record_events(router, tool="work")
    other_items = []

    @router.on_error
    @router.on_finish
    @router.on_thread
    async def record_item(item, ctx):
        await anyio.sleep(1)
        other_items.append(str(getattr(item, "new", type(item).__name__)))

    sim.messages.reply(
        Says(Says.call("search") | {"type": "mcp_tool_use", "server_name": "docs"}, stop_reason="pause_turn")
    )
    sim.messages.reply(WORK_REPLY)
    await create_conversation().send("a")
    call_event_types = ["agent.custom_tool_use", "user.tool_confirmation", "user.custom_tool_result"]
    event_types = [event.type for event in received if not event.type.startswith("span")]
    assert event_types == ["user.message", "agent.mcp_tool_use", *call_event_types, "agent.message"]
    assert [event.type for event in tool_events] == call_event_types and not any(
        isinstance(event, events.Unknown) for event in received
    )
    assert other_items == ["running", "requires_action", "running", "idle", "Done"]


async def test_stream_yields_previews_and_propagates_cancellation_and_errors(sim, router, create_conversation):
    register_work_tool(router)
    sim.messages.reply(Says("Working", *WORK_REPLY.content), "Done", Says("Slow", seconds=60))
    conversation = create_conversation()
    async with conversation.stream("a") as turn:
        deltas = [event.delta async for event in turn if isinstance(event, events.Preview)]
    assert deltas == ["Wor", "king", "", "Do", "ne", ""] and (await turn.reply()).text == "Done"

    async with conversation.stream("b") as turn:
        await anext(turn)
    with pytest.raises(SessionError, match="cancelled"):
        await turn.reply()
    assert len(conversation.messages) == 4

    sim.messages.reply(WORK_REPLY)
    with pytest.raises(LimitError):
        async with create_conversation(max_turns=1).stream("c") as turn:
            await anyio.sleep(1)


async def test_handler_cannot_wait_for_its_own_conversation(sim, router, create_conversation):
    errors = []

    @router.on(events.AgentMessage)
    async def send_from_handler(event, ctx):
        await conversation.send("again")

    @router.on_error
    async def record_error(error, ctx):
        errors.append(type(error))

    conversation = create_conversation()
    await conversation.send("a")
    assert errors == [SessionError]


@pytest.mark.parametrize("resolution", ["allow", "deny", "cancel"])
async def test_approval_request_stays_pending_after_the_turn_is_cancelled(sim, router, create_conversation, resolution):
    starts = register_work_tool(router)
    inbox = Inbox()
    router.include(Policy(escalate=["work"]), inbox)
    sim.messages.reply(WORK_REPLY)
    conversation = create_conversation()
    await cancel_after(5, conversation.send("a"))
    (request,) = await inbox.pending()
    assert request.origin == conversation.id and not starts
    await (conversation.cancel_calls() if resolution == "cancel" else getattr(inbox, resolution)(request.id, by="ana"))
    assert not await inbox.pending()
    await conversation.resume()
    assert len(starts) == (resolution == "allow") and get_tool_results(sim)[0][1] == (resolution != "allow")


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [{"type": "web_fetch_20250910", "name": "web_fetch"}]},
        {"tools": [{"type": "code_execution_20250825", "name": "code_execution"}]},
        {"mcp_servers": [{"type": "url", "name": "github", "url": "https://github.invalid"}]},
    ],
)
async def test_policy_rejects_server_tools_that_it_cannot_deny(sim, router, create_conversation, fields):
    router.include(Policy(deny=["web_fetch", "code_execution", "mcp__github__*"], otherwise="allow"))
    await create_conversation(tools=[{"type": "web_search_20250305", "name": "web_search"}]).send("a")
    with pytest.raises(PolicyError):
        await create_conversation(**fields).send("a")
    assert len(sim.requests) == 1


async def test_policy_warns_of_a_rule_for_an_unknown_tool(router, create_conversation):
    register_work_tool(router)
    router.include(Policy(deny=["work", "wrok"]))
    with capture_logs() as logs:
        await create_conversation().send("a")
    assert [(log["rules"], log["tools"]) for log in logs if "rules" in log] == [(["wrok"], ["work"])]


async def test_fork_does_not_run_an_open_call_again(sim, router, create_conversation):
    starts = register_work_tool(router, seconds=50)
    sim.messages.reply(WORK_REPLY)
    conversation = create_conversation(grace=0)
    await cancel_after(1, conversation.send("a"))
    for copy in (
        conversation.fork(),
        create_conversation(exported=conversation.export()),
        create_conversation(messages=conversation.messages),
    ):
        await copy.resume()
        assert get_tool_results(sim)[0][0].startswith(UNKNOWN_OUTCOME_TEXT)
    assert len(starts) == 1


async def test_fork_edit_and_import_each_create_a_new_thread(sim, create_conversation):
    sim.messages.reply(Says({"type": "thinking", "thinking": "Hm"}, "OK"))
    conversation = create_conversation(
        system="s", mcp_servers=[{"name": "docs", "authorization_token": "secret-token"}]
    )
    await conversation.send("a")
    fork = conversation.fork()
    exported = conversation.export()
    await fork.send("b")
    await conversation.send("c")
    assert (len(fork.messages), fork.messages[:2]) == (4, json.loads(exported)["messages"])
    await conversation.edit(lambda messages: messages[2:])
    await conversation.send("d")
    assert_prompt_matches_history(sim, conversation)
    imported = create_conversation(system="other", exported=exported)
    await imported.send("e")
    assert imported.messages[1]["content"] == [{"type": "text", "text": "OK"}] and "secret-token" not in exported
    assert get_request_kinds(sim) == ["create", "create", "continue", "create", "create"]
    assert (fork.traffic.replays, conversation.traffic.replays) == (["history"], ["edited"])

    orphan = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t"}]}
    for invalid_messages in [orphan], [{"content": "no role"}], ["text"]:
        with pytest.raises(ValueError, match="Message 0"):
            await conversation.edit(invalid_messages)
    with pytest.raises(ValueError, match="export"):
        create_conversation(exported="{}")
    assert len(conversation.messages) == 4


async def test_allowed_call_runs_and_both_of_its_answers_are_reported(sim, router, create_conversation):
    starts = register_work_tool(router, permission="ask")
    answered = record_answers(router)

    @router.approver
    async def allow_call(call, ctx):
        return Allow() if call.asks else None

    sim.messages.reply(WORK_REPLY)
    await create_conversation().send("a")
    assert len(starts) == 1
    assert answered == [("allow", None), ("allow", True), ("result", None), ("result", True)]
