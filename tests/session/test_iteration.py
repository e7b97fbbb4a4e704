"""Iteration with `async for event in session.events()`."""

import anyio
import pytest

from session_router import AuthenticationError, SessionError, events
from session_router.testing import Quirks

from .support import build_agent_message, record_errors

pytestmark = pytest.mark.anyio


async def reply_twice(agent):
    await agent.say(f"{agent.message} 1")
    await agent.think(1)
    await agent.say(f"{agent.message} 2")


async def collect_texts(iterator):
    return [event.text async for event in iterator]


def iterate_turn(session, **options):
    return session.events(events.AgentMessage, until_outcome=True, **options)


async def test_events_between_send_and_the_loop_are_not_lost(sim, client, router):
    sim.quirks = Quirks(queued_echo=True, echo_delay=1)
    sim_session = sim.session(reply_twice)
    async with router.attach(client, sim_session.id) as session:
        await session.send("Go")
        await anyio.sleep(30)
        assert [event.raw async for event in session.events(until_outcome=True)] == sim_session.history


async def test_loop_resumes_after_the_previous_loop_or_wait(sim, client, router):
    async with router.attach(client, sim.session(reply_twice).id) as session:
        await session.run("a")
        await session.send("b")
        async for event in session.events(events.AgentMessage):
            assert event.text == "b 1"
            break
        await anyio.sleep(30)
        assert await collect_texts(iterate_turn(session)) == ["b 2"]


async def test_exhausted_iterator_stays_exhausted_and_consumes_no_later_events(sim, client, router):
    async with router.attach(client, sim.session(reply_twice).id) as session:
        await session.send("a")
        first = iterate_turn(session)
        assert await collect_texts(first) == ["a 1", "a 2"]
        await session.send("b")
        await anyio.sleep(30)
        assert await collect_texts(first) == []
        assert await collect_texts(iterate_turn(session)) == ["b 1", "b 2"]


async def test_concurrent_iterators_each_receive_all_events(sim, client, router):
    async with router.attach(client, sim.session(reply_twice).id) as session:
        first = iterate_turn(session)
        second = iterate_turn(session)
        await session.send("Go")
        assert await collect_texts(first) == await collect_texts(second) == ["Go 1", "Go 2"]


async def test_loop_is_filtered_by_thread(sim, client, router):
    async def run_primary(agent):
        await agent.delegate("helper", reply_twice, "child")
        await agent.say("primary reply")

    async with router.attach(client, sim.session(run_primary).id, follow=True) as session:
        children = iterate_turn(session, thread="children")
        primary = iterate_turn(session, thread="primary")
        await session.send("Go")
        assert (await collect_texts(children), await collect_texts(primary)) == (
            ["child 1", "child 2"],
            ["primary reply"],
        )


async def test_loop_yields_previews(sim, client, router):
    async with router.attach(client, sim.session(reply_twice).id, previews=True) as session:
        await session.send("Go")
        assert (
            "".join([preview.delta async for preview in session.events(events.Preview, until_outcome=True)])
            == "Go 1Go 2"
        )


@pytest.mark.parametrize("replay", [True, False])
async def test_loop_ends_when_the_session_ends(sim, client, router, replay):
    sim_session = sim.session()
    sim_session.emit(build_agent_message("old"))
    async with router.attach(client, sim_session.id, replay=replay) as session:
        sim_session.emit(build_agent_message("new"))
        sim_session.archive()
        assert await collect_texts(session.events(events.AgentMessage)) == ["old"] * replay + ["new"]


async def test_loop_in_another_task_ends_on_detach(sim, client, router):
    with anyio.fail_after(60):
        async with anyio.create_task_group() as task_group, router.attach(client, sim.session().id) as session:
            task_group.start_soon(collect_texts, session.events())
            await anyio.sleep(1)


async def test_loop_raises_the_error_that_stopped_routing(sim, client, router):
    async with router.attach(client, sim.session().id) as session:
        sim.faults.fail("GET *", 401, times=100)
        sim.faults.cut_streams()
        with pytest.raises(AuthenticationError):
            await collect_texts(session.events())


async def test_until_outcome_raises_inside_a_handler(sim, client, router):
    errors = record_errors(router)

    @router.on(events.UserMessage)
    async def iterate_in_handler(event, ctx):
        await collect_texts(iterate_turn(ctx.session))

    async with router.attach(client, sim.session(reply_twice).id) as session:
        await session.run("Go", timeout=60)
    assert [type(error) for error in errors] == [SessionError]


async def test_cancelled_anext_loses_no_event(sim, client, router):
    sim_session = sim.session()
    async with router.attach(client, sim_session.id) as session:
        iterator = session.events(events.AgentMessage)
        with anyio.move_on_after(1):
            await anext(iterator)
        sim_session.emit(build_agent_message("later"))
        assert (await anext(iterator)).text == "later"
