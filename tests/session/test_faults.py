"""Regression tests for bugs found in other clients of this API, one test per kind."""

import anyio
import attrs
import pytest
from structlog.testing import capture_logs

from session_router import Allow, Blocked, Deny, Done, Escalate, Failed, Interrupted, Router, events

from .support import (
    RUNNING,
    allow_all_calls,
    build_agent_message,
    build_builtin_call,
    build_custom_call,
    build_idle_event,
    build_user_message,
    cross_post,
    get_content_text,
    record_events,
    register_work_tool,
)

pytestmark = pytest.mark.anyio


async def call_work(agent):
    await agent.say((await agent.call("work", {}, permission="allow")).text)


async def test_idle_session_with_an_open_call_has_no_outcome(sim, client, router):
    register_work_tool(router, seconds=250)
    async with router.attach(client, sim.session(call_work).id) as session:
        with pytest.raises(TimeoutError, match="1 open call"):
            await session.run("Go", timeout=200)
        assert (await client.get_session(session.id))["status"] == "idle"
        assert (await session.wait()).text == "worked"


async def test_retried_session_error_does_not_end_the_turn(sim, client, router):
    errors = record_events(router, events.SessionError)

    async def run_primary(agent):
        await agent.retry("model_overloaded_error", after=5)
        await agent.say("Back")

    async with router.attach(client, sim.session(run_primary).id) as session:
        outcome = await session.run("Go")
    assert isinstance(outcome, Done)
    assert outcome.text == "Back"
    assert [event.error.retry_status.type for event in errors] == ["retrying"]


async def test_exhausted_retries_return_failed_with_the_error(sim, client, router):
    async def run_primary(agent):
        await agent.fail("billing_error")

    async with router.attach(client, sim.session(run_primary).id) as session:
        outcome = await session.run("Go")
    assert isinstance(outcome, Failed)
    assert (outcome.error.type, outcome.text) == ("billing_error", "")


@pytest.mark.parametrize("disconnect_mode", ["clean", "mid_frame", "error", "reset"])
async def test_repeated_disconnects_lose_and_duplicate_no_events(sim, client, router, disconnect_mode):
    messages = record_events(router, events.AgentMessage)

    async def run_primary(agent):
        for number in range(40):
            await sim.until(lambda: sim.streams)
            sim.faults.cut_streams(disconnect_mode)
            await agent.say(str(number))
        sim.faults.refuse_connection("GET *", times=100)
        sim.faults.cut_streams(disconnect_mode)

    async with router.attach(client, sim.session(run_primary).id) as session:
        assert isinstance(await session.run("Go"), Done)
    assert [message.text for message in messages] == [str(number) for number in range(40)]


async def test_unknown_events_and_fields_are_dispatched_raw_and_routing_continues(sim, client, router):
    observed = record_events(router)
    sim_session = sim.session()
    async with router.attach(client, sim_session.id) as session:
        unknown_events = [
            sim_session.emit(RUNNING | {"unknown_field": "value"}),
            sim_session.emit({"type": "agent.unknown", "payload": ["value"]}),
            sim_session.emit({"type": "agent.message", "content": [{"type": "unknown_block", "depth": 3}]}),
            sim_session.emit(build_idle_event("unknown_reason")),
        ]
        with pytest.raises(TimeoutError):
            await session.wait(timeout=10)
        for event in (RUNNING, build_agent_message("Resumed"), build_idle_event()):
            sim_session.emit(event)
        assert (await session.wait()).text == "Resumed"
    assert [event.raw for event in observed[:4]] == unknown_events
    assert isinstance(observed[1], events.Unknown)


async def test_persistent_unknown_stop_reason_returns_failed(sim, client, router):
    sim_session = sim.session()
    async with router.attach(client, sim_session.id) as session:
        sim_session.emit(build_idle_event("unknown_reason"))
        outcome = await session.wait()
    assert (type(outcome), outcome.stop_reason) == (Failed, "unknown_reason")


async def test_turn_that_ended_while_detached_is_the_outcome_of_the_next_attach(sim, client, router):
    async def run_primary(agent):
        await agent.think(60)
        await agent.say("Finished while detached")

    sim_session = sim.session(run_primary)
    async with router.attach(client, sim_session.id) as session:
        await session.send("Go")
    await anyio.sleep(120)
    async with router.attach(client, sim_session.id) as session:
        outcome = await session.wait()
    assert (type(outcome), outcome.text) == (Done, "Finished while detached")


async def test_result_is_resent_without_rerunning_the_tool_after_a_failed_post(sim, client, router):
    started_call_ids = register_work_tool(router)

    def cut_streams_at_a_result(request):
        is_result = "custom_tool_result" in str(request.body)
        if is_result:
            sim.faults.cut_streams()
        return is_result

    sim.faults.drop(cut_streams_at_a_result, times=4)
    async with router.attach(client, sim.session(call_work).id) as session:
        assert (await session.run("Go")).text == "worked"
    assert len(started_call_ids) == 1
    assert len(sim.posts) == 6


@pytest.mark.parametrize("status", [500, 429, 529])
async def test_confirmation_is_resent_unchanged_after_a_failed_post(sim, client, router, status):
    decisions = [Allow(), Deny("No")]

    @router.approver
    async def pop_decision(call, ctx):
        return decisions.pop()

    sim_session = sim.session()
    async with router.attach(client, sim_session.id) as session:
        sim.faults.fail("POST */events", status, times=3)
        sim_session.emit(build_builtin_call())
        await sim.until(lambda: len(sim.posts) == 2)
        assert len(session.open_calls) == 1
        await sim.until(lambda: not sim_session.open_calls)
    assert [post[0]["deny_message"] for post in sim.posts] == ["No"] * 4


@pytest.mark.parametrize("empty_result", [None, "", " \n"])
async def test_empty_result_is_replaced_with_a_placeholder(sim, client, router, empty_result):
    register_work_tool(router, result=empty_result)
    async with router.attach(client, sim.session(call_work).id) as session:
        assert (await session.run("Go")).text == "(no output)"
    assert not sim.refusals


@pytest.mark.parametrize(("status", "timeout"), [(400, 21), (413, 1)])
async def test_rejected_result_is_replaced_and_does_not_delay_other_results(sim, client, router, status, timeout):
    @router.tool
    async def echo_text(text: str):
        return text

    sim_session = sim.session(async_tools=True)
    sim.faults.refuse_results(containing="invalid", status=status)
    async with router.attach(client, sim_session.id):
        calls = [
            sim_session.emit(build_custom_call("echo_text", input={"text": text}))
            for text in ["a", "b", "invalid", "c", "d"]
        ]
        rejected_call = sim_session.calls[calls[2]["id"]]
        await sim.until(lambda: set(sim_session.open_calls) <= {rejected_call.id}, timeout=0.1)
        await sim.until(lambda: not sim_session.open_calls, timeout=timeout)
    assert len(sim.posts[0]) == 5
    assert rejected_call.result["is_error"]
    assert "The tool ran" in get_content_text(rejected_call.result)


async def test_call_without_a_registered_tool_stays_open_and_is_reported(sim, client, router):
    register_work_tool(router)

    async def run_primary(agent):
        await agent.gather(agent.call("work", {}, permission="allow"), agent.call("external", {}, permission="allow"))

    sim_session = sim.session(run_primary)
    with capture_logs() as logs:
        async with router.attach(client, sim_session.id) as session:
            outcome = await session.run("Go")
    assert isinstance(outcome, Blocked)
    assert (
        [call.name for call in outcome.calls] == [call.name for call in sim_session.open_calls.values()] == ["external"]
    )
    assert [line["tool"] for line in logs if "no tool" in line["event"]] == ["external"]


@pytest.mark.parametrize("closed_by", ["agent.tool_result", "user.custom_tool_result"])
@pytest.mark.parametrize("stage", ["approver", "escalation", "tool"])
async def test_call_closed_by_an_interrupt_is_cancelled_and_not_answered(sim, client, router, stage, closed_by):
    sim.quirks = attrs.evolve(sim.quirks, custom_calls_closed_by=closed_by)
    stage_reached = anyio.Event()
    cancelled_stages = []

    async def block_in_stage(current_stage):
        if current_stage == stage:
            stage_reached.set()
            try:
                await anyio.sleep_forever()
            finally:
                cancelled_stages.append(current_stage)

    @router.approver
    async def escalate_call(call, ctx):
        await block_in_stage("approver")
        return Escalate()

    @router.escalation
    async def allow_escalation(call, escalate, ctx):
        await block_in_stage("escalation")
        return Allow()

    @router.tool
    async def work():
        await block_in_stage("tool")

    async def run_primary(agent):
        await agent.call("work", {}, permission="ask")

    async with router.attach(client, sim.session(run_primary).id) as session:
        await session.send("Go")
        await stage_reached.wait()
        await session.interrupt()
        post_count = len(sim.posts)
        assert isinstance(await session.wait(), Interrupted)
        await anyio.sleep(1)
        assert cancelled_stages == [stage]
        await anyio.sleep(1000)
    assert len(sim.posts) == post_count


async def test_call_listed_by_an_early_idle_is_answered_only_after_its_cross_post(sim, client, router):
    allow_all_calls(router)
    sim_session = sim.session()
    async with router.attach(client, sim_session.id, follow=True):
        child = sim_session.add_thread("reviewer")
        call = sim_session.emit(build_builtin_call(), to=child)
        sim_session.announce(child, "idle", stop_reason={"type": "requires_action", "event_ids": [call["id"]]})
        sim_session.emit(build_idle_event("requires_action", call))
        await anyio.sleep(5)
        assert not sim.posts
        sim_session.emit(call | {"session_thread_id": child.id})
        await sim.until(lambda: not sim_session.open_calls, timeout=0.01)
    assert not sim.refusals


@pytest.mark.parametrize("permission", ["ask", "deny", None, "perhaps"])
async def test_custom_call_without_allow_permission_does_not_run_on_arrival(sim, client, router, permission):
    started_call_ids = register_work_tool(router)
    sim_session = sim.session()
    async with router.attach(client, sim_session.id):
        call = sim_session.emit(build_custom_call(permission=permission))
        await anyio.sleep(100)
        assert not started_call_ids
        # A call with no permission may have been denied by the server, so it runs only after an idle event lists it.
        sim_session.emit(build_idle_event("requires_action", call))
        await anyio.sleep(100)
    assert len(started_call_ids) == len(sim.posts) == (permission is None)


async def test_cross_posted_call_without_a_permission_runs_on_arrival(sim, client, router):
    started_call_ids = register_work_tool(router)
    sim_session = sim.session()
    async with router.attach(client, sim_session.id):
        cross_post(sim_session, sim_session.add_thread("helper"), build_custom_call(permission=None))
        await sim.until(lambda: not sim_session.open_calls, timeout=0.01)
    assert len(started_call_ids) == 1


async def test_repeated_idle_events_do_not_repeat_escalation_or_execution(sim, client, router):
    started_call_ids = register_work_tool(router, seconds=3)
    escalated_call_ids = []
    sim_session = sim.session()

    @router.approver
    async def escalate_call(call, ctx):
        return Escalate()

    @router.escalation
    async def allow_escalation(call, escalate, ctx):
        escalated_call_ids.append(call.id)
        await anyio.sleep(3)
        return Allow()

    async with router.attach(client, sim_session.id):
        call = sim_session.emit(build_custom_call(permission="ask"))
        for _ in range(20):
            sim_session.emit(RUNNING)
            sim_session.emit(build_idle_event("requires_action", call))
            await anyio.sleep(0.7)
    assert started_call_ids == escalated_call_ids == [call["id"]]
    assert [event["type"] for event in sim_session.received] == ["user.tool_confirmation", "user.custom_tool_result"]


async def test_mcp_call_without_an_approver_blocks_until_answered_manually(sim, client, router):
    async def run_primary(agent):
        await agent.say(str((await agent.call("merge", {}, server="github", permission="ask")).allowed))

    async with router.attach(client, sim.session(run_primary).id) as session:
        outcome = await session.run("Go", timeout=1)
        assert [call.full_name for call in outcome.calls] == ["mcp__github__merge"]
        await session.answer(outcome.calls[0], Allow())
        assert (await session.wait()).text == "True"


async def test_messages_sent_while_a_call_is_open_are_held_in_order(sim, client, router):
    @router.tool
    async def work():
        await anyio.sleep(1)
        await session.send("first")
        await session.send("second")
        await anyio.sleep(100)

    async def run_primary(agent):
        if agent.message == "Go":
            await call_work(agent)

    sim_session = sim.session(run_primary)
    async with router.attach(client, sim_session.id) as session:
        assert isinstance(await session.run("Go"), Done)
    assert [get_content_text(event) for event in sim_session.history if event["type"] == "user.message"] == [
        "Go",
        "first",
        "second",
    ]
    assert not sim.refusals


async def test_message_rejected_because_of_an_unseen_call_is_held(sim, client, router):
    allow_all_calls(router)
    sim_session = sim.session()
    async with router.attach(client, sim_session.id) as session:
        sim.faults.stall_streams()
        sim_session.emit(build_idle_event("requires_action", sim_session.emit(build_builtin_call())))
        await session.send("Hello")
        await sim.until(lambda: not sim_session.open_calls)
        sim_session.emit(RUNNING)
        await sim.until(lambda: len(sim_session.received) == 2)
    assert sim.refusals
    assert get_content_text(sim_session.received[1]) == "Hello"


async def test_archive_right_after_idle_retries_until_the_stored_status_is_idle(sim, client, router):
    sim.quirks = attrs.evolve(sim.quirks, status_lag=2)

    async def run_primary(agent):
        await agent.think(5)

    async with router.attach(client, sim.session(run_primary).id) as session:
        await session.run("Go")
        await session.archive()
        assert (await session.wait()).reason == "archived"
    assert sim.refusals


@pytest.mark.parametrize(("on_timeout", "status"), [("detach", "running"), ("interrupt", "idle")])
async def test_on_timeout_selects_detach_or_interrupt(sim, client, router, on_timeout, status):
    async def run_primary(agent):
        await agent.think(1000)

    sim_session = sim.session(run_primary)
    with pytest.raises(TimeoutError):
        async with router.attach(client, sim_session.id) as session:
            await session.run("Go", timeout=60, on_timeout=on_timeout)
    await anyio.sleep(10)
    assert sim_session.status == status


async def test_held_message_is_not_sent_after_a_timeout_interrupt(sim, client, router):
    register_work_tool(router, seconds=200)
    sim_session = sim.session(call_work)
    async with router.attach(client, sim_session.id) as session:
        await session.send("Go")
        await anyio.sleep(1)
        with pytest.raises(TimeoutError):
            await session.run("Held", timeout=5, on_timeout="interrupt")
        assert isinstance(await session.wait(), Interrupted)
        await anyio.sleep(100)
    assert [event["type"] for event in sim_session.received] == ["user.message", "user.interrupt"]


@pytest.mark.parametrize("accepted", [True, False])
@pytest.mark.parametrize("is_stream_alive", [True, False])
@pytest.mark.parametrize("fault", ["fail", "drop", "hang"])
async def test_message_whose_http_response_is_lost_is_delivered_once(
    sim, client, router, fault, is_stream_alive, accepted
):
    sim.quirks = attrs.evolve(sim.quirks, list_lag=2)

    async def run_primary(agent):
        await agent.say(f"Got {agent.message}")

    sim_session = sim.session(run_primary)
    async with router.attach(client, sim_session.id) as session:
        await session.run("again")  # An earlier message with equal text must not count as the echo.
        getattr(sim.faults, fault)("POST */events", accepted=accepted)
        if not is_stream_alive:
            sim.faults.stall_streams()
        assert (await session.run("again")).text == "Got again"
    assert sim_session.received[0]["content"] == build_user_message("again")["content"]
    assert len(sim_session.received) == 2


async def test_two_attachments_run_each_tool_once_and_send_the_same_decisions(sim, client):
    first_router = Router()
    second_router = Router()
    started_call_ids = [register_work_tool(first_router, seconds=40), register_work_tool(second_router, seconds=40)]
    allow_all_calls(first_router)

    @second_router.approver
    async def deny_after_delay(call, ctx):
        await anyio.sleep(0.001)
        return Deny()

    async def run_primary(agent):
        for permission in ["allow", "ask"] * 3:
            assert (await agent.call("work", {}, permission=permission)).text == "worked"

    sim_session = sim.session(run_primary)
    sim.quirks = attrs.evolve(sim.quirks, request_time=0.1)
    async with (
        first_router.attach(client, sim_session.id) as first_session,
        second_router.attach(client, sim_session.id) as second_session,
    ):
        assert isinstance(await first_session.run("Go"), Done)
        assert isinstance(await second_session.wait(), Done)
    assert sorted(started_call_ids[0] + started_call_ids[1]) == sorted(sim_session.calls)
    assert len(sim_session.received) == 1 + 3 + 6  # The message, the confirmations and the results.
