"""Where a `session.events()` loop starts, and what is kept for a loop that has not started."""

import gc
import tempfile

import anyio
import pytest

from session_router import SessionError, events
from session_router._session.consumer import event_buffer
from session_router.testing import Quirks

from .support import build_agent_message, get_texts, record_events

pytestmark = pytest.mark.anyio

LARGE_TEXT = "x" * 100_000


async def count_to_three(agent):
    for number in "123":
        await agent.say(agent.message + number)
        await agent.think(1)


async def read_turn(session):
    return [event.text async for event in session.events(events.AgentMessage, until_outcome=True)]


async def test_loop_resumes_after_a_suspended_generator(sim, client, router):
    async def iterate_texts(session):
        async for event in session.events(events.AgentMessage):
            yield event.text

    async with router.attach(client, sim.session(count_to_three).id) as session:
        await session.send("a")
        generator = iterate_texts(session)
        assert await anext(generator) == "a1"
        await anyio.sleep(30)
        assert await read_turn(session) == ["a2", "a3"]
        await session.run("b")
        await session.send("c")
        await anyio.sleep(30)
        assert await read_turn(session) == ["c1", "c2", "c3"]
        await generator.aclose()


async def test_loop_resumes_after_an_iterator_that_was_opened_before_the_send(sim, client, router):
    async with router.attach(client, sim.session(count_to_three).id) as session:
        iterator = session.events(events.AgentMessage)
        await session.send("a")
        assert (await anext(iterator)).text == "a1"
        await anyio.sleep(30)
        assert await read_turn(session) == ["a2", "a3"]
        assert (await anext(iterator)).text == "a2"


async def test_loop_in_another_task_does_not_consume_events_of_a_loop_after_send(sim, client, router):
    async def discard_events(session):
        async for _ in session.events():
            pass

    async with (
        anyio.create_task_group() as task_group,
        router.attach(client, sim.session(count_to_three).id) as session,
    ):
        task_group.start_soon(discard_events, session)
        await anyio.sleep(1)
        await session.send("a")
        await anyio.sleep(30)
        assert await read_turn(session) == ["a1", "a2", "a3"]


@pytest.mark.parametrize(("event_count", "text_size"), [(40, 100_000), (1000, 1000)])
async def test_events_are_not_kept_for_a_loop_that_never_starts(sim, client, router, event_count, text_size):
    @router.on(events.AgentMessage)
    async def ignore_event(event, ctx):
        pass

    text = f"retained {event_count}".ljust(text_size)
    sim_session = sim.session()
    async with router.attach(client, sim_session.id):
        for _ in range(event_count):
            sim_session.emit(build_agent_message(text))
        await anyio.sleep(5)
        retained = [item for item in gc.get_objects() if type(item) is events.AgentMessage and item.text == text]
        assert len(retained) * text_size <= 200_000


@pytest.mark.parametrize("delay", [0.2, 30])
async def test_late_loop_gets_the_same_events_as_an_observer(sim, client, router, delay):
    sim.quirks = Quirks(list_lag=2, usage_listed=False, page_size=7)

    async def write_texts(agent):
        for number in range(3):
            await agent.say(f"{number} {LARGE_TEXT}")

    async def run_primary(agent):
        await agent.delegate("helper", write_texts)
        await write_texts(agent)

    observed = record_events(router)
    async with router.attach(client, sim.session(run_primary).id, follow=True) as session:
        await session.send(LARGE_TEXT)
        await anyio.sleep(delay)
        iterated = [event async for event in session.events(until_outcome=True)]
    assert sorted(iterated, key=lambda event: event.id) == sorted(observed, key=lambda event: event.id)


async def test_late_loop_gets_more_than_the_buffer_holds_in_order(sim, client, router):
    sim_session = sim.session()
    async with router.attach(client, sim_session.id) as session:
        session.events()
        expected = [f"{number} {LARGE_TEXT}" for number in range(50)]
        for text in expected:
            sim_session.emit(build_agent_message(text))
        sim_session.archive()
        await anyio.sleep(5)
        iterator = session.events(events.AgentMessage)
        sim.faults.hang("GET */events")
        received = []
        with anyio.move_on_after(1) as scope:
            while True:
                received.append(await anext(iterator))
        assert scope.cancelled_caught
        assert get_texts(received + [event async for event in iterator]) == expected


@pytest.mark.parametrize(("text_size", "directory_name"), [(1, ""), (10_000, ""), (10_000, "missing")])
async def test_loops_resume_in_order_from_entries_on_disk(
    sim, client, router, monkeypatch, tmp_path, text_size, directory_name
):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / directory_name))
    monkeypatch.setattr(event_buffer, "_MAX_MEMORY_ENTRIES", 4)
    sim_session = sim.session()
    expected = [str(number).ljust(text_size) for number in range(42)]
    received = []
    async with router.attach(client, sim_session.id) as session:
        for index, text in enumerate(expected):
            sim_session.emit(build_agent_message(text))
            await anyio.sleep(0.1)
            if index > 20:
                received.append(await anext(session.events(events.AgentMessage)))
        iterator = session.events(events.AgentMessage)
        received += [await anext(iterator) for _ in range(21)]
    assert get_texts(received) == expected


async def test_late_loop_raises_if_the_history_was_deleted(sim, client, router):
    sim_session = sim.session()
    async with router.attach(client, sim_session.id) as session:
        sim_session.emit(build_agent_message(LARGE_TEXT))
        sim_session.delete()
        await anyio.sleep(5)
        with pytest.raises(SessionError, match="history"):
            await anext(session.events(events.AgentMessage))
