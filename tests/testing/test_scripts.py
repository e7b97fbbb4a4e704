"""The events that scripts emit."""

import anyio
import pytest

from session_router.testing import ENVIRONMENT_KEY

from .support import (
    IDLE,
    INTERRUPT,
    OUTCOME,
    TURN_END_EVENTS,
    TURN_START_EVENTS,
    SessionClient,
    build_allow,
    build_call_script,
    build_delegate_script,
    build_deny,
    build_message,
    build_result,
    build_text,
    filter_by_type,
    get_only_call,
    get_only_child,
    run_in_simulator,
    say_hello,
    start_session,
    summarize_events,
    think_slowly,
)


@run_in_simulator
async def test_text_only_turn_emits_events_in_order(sim):
    events = await start_session(sim, say_hello).send_and_collect(build_message())
    assert [event["type"] for event in events] == [
        "session.status_running",
        "session.thread_status_running",
        "user.message",
        "span.model_request_start",
        "agent.message",
        "span.model_request_end",
        "session.thread_status_idle",
        "session.usage",
        IDLE,
    ]


@pytest.mark.parametrize(
    ("name", "options", "answers", "expected"),
    [
        ("bash", {"output": "a.py"}, [], (True, "a.py", False)),
        ("bash", {"permission": "ask", "is_error": True}, [build_allow], (True, "ok", True)),
        ("search", {"server": "docs"}, [build_deny], (False, "No", True)),
        ("lookup", {}, [build_result], (True, "42", False)),
        ("bash", {"kind": "custom", "permission": "ask"}, [build_allow, build_result], (True, "42", False)),
        ("lookup", {"permission": "ask"}, [build_deny], (False, "No", True)),
        ("lookup", {"permission": "deny"}, [], (False, "Permission denied.", True)),
        ("lookup", {"permission": None}, [build_result], (True, "42", False)),
        ("lookup", {"permission": "unknown"}, [build_allow, build_result], (True, "42", False)),
    ],
)
@run_in_simulator
async def test_call_returns_its_result_or_denial(sim, name, options, answers, expected):
    results = []
    client = start_session(sim, build_call_script(name, results=results, **options))
    await client.send_and_collect(build_message())
    call = get_only_call(client.session)
    for answer in answers:
        assert call.open and client.session.stop_reason["event_ids"] == [call.id]
        await client.send_and_collect(answer(call.id))
    assert [(call_result.allowed, call_result.text, call_result.is_error) for call_result in results] == [expected]
    assert len(call.answers) == len(answers) and client.session.stop_reason == {"type": "end_turn"}


@run_in_simulator
async def test_agent_definition_sets_the_default_permission(sim):
    ask = {"permission_policy": {"type": "always_ask"}}
    tools = [
        {"type": "agent_toolset_20260401", "configs": [{"name": "bash", **ask}]},
        {"type": "custom", "name": "pay", "description": "Pay", "input_schema": {"type": "object"}, **ask},
        {"type": "custom", "name": "lookup", "description": "Look up", "input_schema": {"type": "object"}},
    ]

    async def run_primary(agent):
        await agent.gather(*map(agent.call, ["bash", "read", "pay", "lookup"]))

    client = start_session(sim, run_primary, tools=tools)
    await client.send_and_collect(build_message())
    assert [call.asks for call in client.session.calls.values()] == [True, False, True, False]


@run_in_simulator
async def test_partial_answer_repeats_the_idle(sim):
    async def run_primary(agent):
        first, second = await agent.gather(agent.call("one"), agent.call("two"))
        await agent.say(first.text + second.text)

    client = start_session(sim, run_primary)
    await client.send_and_collect(build_message())
    one, two = client.session.calls
    events = await client.send_and_collect(build_result(two, "b"))
    assert "status_running" not in summarize_events(events) and events[-1]["stop_reason"]["event_ids"] == [one]
    assert filter_by_type(await client.send_and_collect(build_result(one, "a")), "agent.message")[0][
        "content"
    ] == build_text("ab")


@run_in_simulator
async def test_async_tools_let_the_agent_continue_and_accept_messages(sim):
    async def run_primary(agent):
        if agent.message == "Go":
            pending = await agent.start(agent.call("lookup"))
            await agent.say("Meanwhile")
            await agent.say((await pending).text)

    client = start_session(sim, run_primary, async_tools=True)
    assert filter_by_type(await client.send_and_collect(build_message()), "agent.message")[0]["content"] == build_text(
        "Meanwhile"
    )
    assert summarize_events(await client.send_and_collect(build_message("Well?")))[-1] == "status_idle:requires_action"
    assert await client.send_for_status(INTERRUPT, build_message()) == await client.send_for_status(OUTCOME) == 400
    assert summarize_events(await client.send_and_collect(build_result(get_only_call(client.session).id)))[-3:] == [
        "message",
        *TURN_END_EVENTS,
    ]


@run_in_simulator
async def test_self_hosted_tool_needs_a_worker(sim):
    results = []
    client = start_session(sim, build_call_script("bash", results=results), self_hosted=True)
    await client.send_and_collect(build_message())
    answer = {
        "type": "user.tool_result",
        "tool_use_id": get_only_call(client.session).id,
        "content": build_text("a.py"),
    }
    assert await client.send_for_status(answer) == 403
    await SessionClient(
        sim, client.session, headers=sim.headers | {"authorization": f"Bearer {ENVIRONMENT_KEY}"}
    ).send_and_collect(answer)
    assert results[0].text == "a.py"


@run_in_simulator
async def test_subagent_report_causes_no_intermediate_session_idle(sim):
    client = start_session(sim, build_delegate_script(say_hello))
    events = await client.send_and_collect(build_message())
    assert summarize_events(events)[3:] == [
        "thread_created",
        "thread_message_sent",
        "thread_status_running",
        *["thread_status_idle:end_turn"] * 2,
        "thread_status_running",
        "thread_message_received",
        "message",
        *TURN_END_EVENTS,
    ]
    assert filter_by_type(events, "agent.message")[0]["content"] == build_text("Received Hello there")
    child_events = get_only_child(client.session).history
    assert summarize_events(child_events)[1:-1] == ["thread_message_received", "message", "thread_message_sent"]
    assert child_events[0] in events and child_events[-1] in events


@run_in_simulator
async def test_subagents_run_concurrently_and_accept_further_messages(sim):
    reports = []

    async def echo_after_delay(agent):
        await agent.think(5)
        return agent.message.upper()

    async def run_primary(agent):
        one = await agent.spawn("one", echo_after_delay, "a")
        two = await agent.spawn("two", echo_after_delay, "b")
        reports.extend([await two.report(), await one.report(), round(sim.now)])
        await one.send("c")
        reports.append(await one.report())

    await start_session(sim, run_primary).send_and_collect(build_message())
    assert reports == ["B", "A", 5, "C"]


@run_in_simulator
async def test_subagent_is_usable_in_a_later_turn_after_an_interrupt(sim):
    subagents = []

    async def run_primary(agent):
        if not subagents:
            subagents.append(await agent.spawn("helper", say_hello))
            await agent.think(1000)
        await agent.say(await subagents[0].report())
        await subagents[0].send("Again")
        await agent.say(await subagents[0].report())

    client = start_session(sim, run_primary)
    await client.send_and_collect(build_message())
    assert "thread_message_received" not in summarize_events(await client.send_and_collect(INTERRUPT))
    events = await client.send_and_collect(build_message())
    assert (
        len(filter_by_type(events, "agent.thread_message_received"))
        == len(filter_by_type(events, "agent.message"))
        == 2
    )


@run_in_simulator
async def test_unawaited_report_starts_a_turn(sim):
    async def run_primary(agent):
        await agent.spawn("helper", say_hello)

    events = summarize_events(await start_session(sim, run_primary).send_and_collect(build_message()))
    assert events[-3:] == ["thread_message_received", *TURN_END_EVENTS] and events.count("status_idle:end_turn") == 1


@run_in_simulator
async def test_interrupted_child_closes_its_calls_without_waking_the_primary(sim):
    reports = []

    async def run_primary(agent):
        if agent.message == "Go":
            reports.append(await agent.delegate("helper", build_call_script("lookup")))

    client = start_session(sim, run_primary)
    await client.send_and_collect(build_message())
    events = await client.send_and_collect(INTERRUPT | {"session_thread_id": get_only_child(client.session).id})
    assert summarize_events(events) == ["interrupt", *TURN_END_EVENTS] and not reports
    assert get_only_call(client.session).abandoned and get_only_call(client.session).result["is_error"]
    await client.send_and_collect(build_message("Anything?"))
    assert reports == [None]


@run_in_simulator
async def test_interrupt_with_a_message_ends_the_current_turn_first(sim):
    client = start_session(sim, build_call_script("lookup"))
    await client.send_and_collect(build_message())
    events = await client.send_and_collect(INTERRUPT, build_message())
    assert summarize_events(events)[:7] == ["tool_result", "interrupt", *TURN_END_EVENTS, *TURN_START_EVENTS, "message"]


@run_in_simulator
async def test_previews_reach_only_subscribed_streams_and_stop_at_an_interrupt(sim):
    async def run_primary(agent):
        await agent.say("one two three four", over=4)

    client = start_session(sim, run_primary)
    previews = {"event_deltas[]": "agent.message"}
    async with client.open_stream(**previews) as early_stream, client.open_stream() as plain_stream:
        await client.send_and_collect(build_message())
        await client.send(build_message())
        await anyio.sleep(1.5)
        async with client.open_stream(**previews) as late_stream:
            await anyio.sleep(1)
            await client.send(INTERRUPT)
            assert not filter_by_type(await late_stream.read_all() + await plain_stream.read_all(), "event_delta")
        events = await early_stream.read_all()
    (final,) = filter_by_type(events, "agent.message")
    assert filter_by_type(events, "event_start")[0]["event"]["id"] == final["id"]
    chunks = [event["delta"]["content"]["text"] for event in filter_by_type(events, "event_delta")]
    assert "".join(chunks) == "one two three fourone two three"
    assert filter_by_type(events, "span.model_request_end")[-1]["is_error"]


@run_in_simulator
async def test_interrupting_the_advisor_drops_only_the_advice(sim):
    async def run_primary(agent):
        await agent.say(f"Advice: {await agent.consult(think_slowly)}")

    client = start_session(sim, run_primary)
    await client.send_and_collect(build_message())
    events = await client.send_and_collect(INTERRUPT | {"session_thread_id": get_only_child(client.session).id})
    assert filter_by_type(events, "agent.message")[0]["content"] == build_text("Advice: None")


@run_in_simulator
async def test_archived_subagent_reports_none_after_the_next_message(sim):
    reports = []

    async def run_primary(agent):
        if agent.message == "Go":
            reports.append(await agent.delegate("helper", build_call_script("lookup")))

    client = start_session(sim, run_primary)
    await client.send_and_collect(build_message())
    await client.post(f"/threads/{get_only_child(client.session).id}/archive")
    await client.send_and_collect(build_message("Continue"))
    assert reports == [None]
