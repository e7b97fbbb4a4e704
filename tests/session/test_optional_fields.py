"""Servers that omit `processed_at` from user events, or `evaluated_permission` from calls."""

import anyio
import pytest

from session_router import Allow, Blocked, Deny, Done, Interrupted, SessionError, Unsatisfied, events
from session_router.testing import Quirks

from .proxies import FieldRemovingTransport
from .support import (
    RUNNING,
    allow_all_calls,
    build_builtin_call,
    build_idle_event,
    get_texts,
    record_events,
    register_work_tool,
)

pytestmark = pytest.mark.anyio


@pytest.fixture
async def no_timestamp_client(sim):
    async with sim.client(transport=FieldRemovingTransport(sim, "user.", "processed_at")) as client:
        yield client


@pytest.fixture
async def no_permission_client(sim):
    async with sim.client(transport=FieldRemovingTransport(sim, "agent.", "evaluated_permission")) as client:
        yield client


async def echo_message(agent):
    await agent.think(2)
    await agent.say(f"Got {agent.message}")


@pytest.mark.parametrize("queued_echo", [False, True])
async def test_each_turn_is_done_without_processed_at(sim, no_timestamp_client, router, queued_echo):
    sim.quirks = Quirks(queued_echo=queued_echo, echo_delay=0.25)
    messages = record_events(router, events.UserMessage)
    async with router.attach(no_timestamp_client, sim.session(echo_message).id) as session:
        for text in ["a", "a", "b"]:
            outcome = await session.run(text, timeout=4)
            assert (type(outcome), outcome.text) == (Done, f"Got {text}")
    assert get_texts(messages) == ["a", "a", "b"]


@pytest.mark.parametrize("messages_join_turn", [False, True])
@pytest.mark.parametrize("delay", [0, 1])
async def test_outcome_covers_the_last_message_without_processed_at(
    sim, no_timestamp_client, router, messages_join_turn, delay
):
    sim.quirks = Quirks(messages_join_turn=messages_join_turn, queued_echo=True)
    async with router.attach(no_timestamp_client, sim.session(echo_message).id) as session:
        await session.send("a")
        await anyio.sleep(delay)
        assert (await session.run("b", timeout=15)).text.endswith("b")
        assert (await session.run("c", timeout=4)).text == "Got c"


async def test_interrupt_without_processed_at_affects_only_its_turn(sim, no_timestamp_client, router):
    started_call_ids = register_work_tool(router)
    allow_all_calls(router)
    confirmations = record_events(router, events.UserToolConfirmation)

    async def run_primary(agent):
        await agent.think(2)
        await agent.say((await agent.call("work", {}, permission="ask")).text)

    sim_session = sim.session(run_primary)
    async with router.attach(no_timestamp_client, sim_session.id) as session:
        await session.send("a")
        await anyio.sleep(1)
        await session.interrupt()
        assert isinstance(await session.wait(timeout=4), Interrupted)
        await session.send("b")
    async with router.attach(no_timestamp_client, sim_session.id) as session:
        outcome = await session.wait(timeout=10)
    assert (type(outcome), outcome.text, len(started_call_ids), len(confirmations)) == (Done, "worked", 1, 1)


async def test_outcome_definition_without_processed_at_is_graded(sim, no_timestamp_client, router):
    async with router.attach(no_timestamp_client, sim.session(echo_message, grader=["failed"]).id) as session:
        await session.define_outcome("Write", "Well")
        assert isinstance(await session.wait(timeout=10), Unsatisfied)


async def test_message_without_processed_at_that_starts_no_turn_raises(sim, no_timestamp_client, router):
    sim_session = sim.session()
    async with router.attach(no_timestamp_client, sim_session.id) as session:
        await session.send("a")
        sim_session.emit(RUNNING)
        sim_session.emit(build_idle_event())
        assert isinstance(await session.wait(timeout=1), Done)
        with pytest.raises(SessionError, match="without reading"):
            await session.run("b")


@pytest.mark.parametrize("server", [None, "github"])
@pytest.mark.parametrize("in_subagent", [False, True])
async def test_listed_call_without_permission_goes_to_the_approver(
    sim, no_permission_client, router, server, in_subagent
):
    approved_calls = allow_all_calls(router)

    async def call_tools(agent):
        await agent.call("read", {}, permission="allow")
        await agent.call("bash", {}, permission="ask", server=server)

    async def run_primary(agent):
        await (agent.delegate("helper", call_tools) if in_subagent else call_tools(agent))

    async with router.attach(no_permission_client, sim.session(run_primary).id) as session:
        assert isinstance(await session.run("Go", timeout=10), Done)
    assert [call.name for call in approved_calls] == ["bash"]
    assert not sim.refusals


async def test_listed_call_without_permission_or_approver_blocks(sim, no_permission_client, router):
    sim_session = sim.session()
    first = sim_session.emit(build_builtin_call())
    second = sim_session.emit(build_builtin_call())
    sim_session.emit(build_idle_event("requires_action", first, second))
    async with router.attach(no_permission_client, sim_session.id) as session:
        await session.answer(first["id"], Deny())
    async with router.attach(no_permission_client, sim_session.id) as session:
        assert [call.id for call in session.open_calls] == [second["id"]]
        assert isinstance(await session.wait(timeout=10), Blocked)
        await session.answer(second["id"], Allow())
    assert [event["result"] for event in sim_session.received] == ["deny", "allow"]
