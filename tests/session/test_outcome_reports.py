"""`Outcome.messages` and `Outcome.failed_threads` in an attach."""

import anyio
import pytest

from session_router import Blocked, Done, Terminated

from ..service.support import collect_outcomes, echo_message
from .support import RUNNING, build_agent_message, build_idle_event, get_texts

pytestmark = pytest.mark.anyio


async def reply_twice(agent):
    await agent.say(f"Reading {agent.message}")
    await agent.think(5)
    await agent.say(f"Read {agent.message}")


async def test_joined_message_loses_no_reply(sim, client, router):
    outcomes = collect_outcomes(router)
    sim_session = sim.session(reply_twice)
    async with router.attach(client, sim_session.id) as session:
        await session.send("A")
        await anyio.sleep(1)
        outcome = await session.run("B")
        assert get_texts(outcome.messages) == ["Reading A", "Read A", "Reading B", "Read B"]
        assert (await session.wait()).messages == outcome.messages
        await session.run("C")
        await session.archive()
        await session.wait()
    assert [(type(item), len(item.messages)) for item in outcomes] == [(Done, 4), (Done, 2), (Terminated, 0)]


@pytest.mark.parametrize("replay", [False, True])
async def test_attach_reports_no_message_of_an_earlier_turn(sim, client, router, replay):
    sim_session = sim.session(reply_twice)
    async with router.attach(client, sim_session.id) as session:
        await session.run("A")
        await session.send("B")
        await anyio.sleep(1)
    async with router.attach(client, sim_session.id, replay=replay) as session:
        assert get_texts((await session.wait()).messages) == ["Reading B", "Read B"]
    async with router.attach(client, sim_session.id, replay=replay) as session:
        assert get_texts((await session.run("C")).messages) == ["Reading C", "Read C"]


async def test_blocked_outcome_reports_its_messages_once(sim, client, router):
    async def script(agent):
        await agent.say("Before")
        await agent.call("unhandled")
        await agent.say("After")

    async with router.attach(client, sim.session(script).id) as session:
        blocked = await session.run("Go")
        assert isinstance(blocked, Blocked)
        await session.answer(blocked.calls[0], "Result")
        assert get_texts(blocked.messages + (await session.wait()).messages) == ["Before", "After"]


@pytest.mark.slow
async def test_messages_past_the_limit_are_counted(sim, client, router):
    sim_session = sim.session()
    for event in (RUNNING, *(build_agent_message(str(index)) for index in range(10_001)), build_idle_event()):
        sim_session.emit(event)
    async with router.attach(client, sim_session.id) as session:
        outcome = await session.wait()
    assert outcome.omitted_message_count > 0
    assert get_texts(outcome.messages) == [str(index) for index in range(outcome.omitted_message_count, 10_001)]


async def delegate_to_failing_subagents(agent):
    if agent.message == "Go":
        await agent.delegate("healthy", echo_message)
        await agent.delegate("overloaded", lambda child: child.fail("model_overloaded_error"))
        await agent.delegate("refusing", lambda child: child.refuse("cyber", "No"))
        child = agent.session.add_thread("broken")
        agent.session.announce(child, "running")
        agent.session.emit({"type": "session.error", "error": {"type": "billing_error"}}, to=child, listed_after=2)
        agent.session.announce(child, "terminated")
    await agent.say("Summary")


def describe_failures(outcome):
    return [
        (thread.agent_name, thread.stop_reason, thread.error.type if thread.error else thread.category)
        for thread in outcome.failed_threads
    ]


EXPECTED_FAILURES = [
    ("overloaded", "retries_exhausted", "model_overloaded_error"),
    ("refusing", "refusal", "cyber"),
    ("broken", "terminated", "billing_error"),
]


async def test_failed_subagents_are_reported_once_with_their_causes(sim, client, router):
    outcomes = collect_outcomes(router)
    async with router.attach(client, sim.session(delegate_to_failing_subagents).id) as session:
        outcome = await session.run("Go")
        assert (type(outcome), get_texts(outcome.messages)) == (Done, ["Summary"])
        assert describe_failures(outcome) == describe_failures(outcomes[0]) == EXPECTED_FAILURES
        assert session.threads[outcome.failed_threads[0].id].agent_name == "overloaded"
        assert (await session.run("Again")).failed_threads == ()
