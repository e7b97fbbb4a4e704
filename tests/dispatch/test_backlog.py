"""Queueing of events, in memory and on disk, while observers are slower than the stream."""

import tempfile
import time
import tracemalloc

import anyio
import pytest

from session_router import Done, LimitError, SessionError, events

from ..session.support import (
    PREVIEW_START,
    RUNNING,
    allow_all_calls,
    block_observers,
    build_agent_message,
    build_builtin_call,
    build_delta,
    build_final_message,
    build_idle_event,
    real_clock,
    record_events,
    register_work_tool,
)

pytestmark = pytest.mark.anyio

KIB = 1024


async def stream_messages(sim, numbers, size_bytes=KIB):
    """Send one message per number on the stream only, so that the simulator's history does not retain them."""
    for number in numbers:
        sim.streams[0].send(build_agent_message(str(number).ljust(size_bytes)) | {"id": f"sevt_flood{number}"})
        await anyio.sleep(0.001)


async def test_large_backlog_uses_bounded_memory_and_preserves_order(sim, client, router):
    release = block_observers(router)
    numbers = []

    @router.on(events.AgentMessage)
    async def record_number(event, ctx):
        numbers.append(int(event.text))

    async with router.attach(client, sim.session().id, max_queue_bytes=256 * KIB):
        await stream_messages(sim, range(10), 50 * KIB)
        tracemalloc.start()
        try:
            await stream_messages(sim, range(10, 400), 50 * KIB)
            _, peak_bytes = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        release.set()
    assert peak_bytes < 2048 * KIB  # 20 MB were sent.
    assert numbers == list(range(400))


async def test_all_item_types_round_trip_through_disk(sim, client, router):
    release = block_observers(router)
    observed = record_events(router, thread="primary")
    changes_and_outcomes = []
    allow_all_calls(router)
    register_work_tool(router)

    @router.on_thread(thread="primary")
    @router.on_finish
    async def record_item(item, ctx):
        changes_and_outcomes.append(item)

    async def run_primary(agent):
        for _ in range(10):
            await agent.call("work", {"nested": [{"a": 1}]}, permission="ask")
            await agent.emit({"type": "agent.unknown", "payload": "xxxxx" * 1000})
            await agent.retry()

    sim_session = sim.session(run_primary)
    async with router.attach(client, sim_session.id, max_queue_bytes=1) as session:
        await session.send("Go")
        await anyio.sleep(60)
        release.set()
        outcome = await session.wait()
    assert [event.raw for event in observed] == sim_session.history
    assert (type(outcome), changes_and_outcomes[0].new, changes_and_outcomes[-1]) == (Done, "running", outcome)


async def test_queue_overflow_drops_streaming_previews_and_keeps_the_final_one(sim, client, router):
    release = block_observers(router)
    observed = record_events(router, events.Preview)
    sim_session = sim.session()
    async with router.attach(client, sim_session.id, max_queue_bytes=10 * KIB):
        await stream_messages(sim, range(50))
        for frame in PREVIEW_START, build_delta("Hel"), build_delta("lo"), build_final_message("Hello"):
            sim_session.emit(frame)
        await anyio.sleep(1)
        release.set()
    assert [(preview.state, preview.text) for preview in observed] == [("final", "Hello")]


@pytest.mark.parametrize("is_waiting", [True, False])
async def test_exceeding_max_backlog_bytes_raises_limit_error(sim, client, router, is_waiting):
    block_observers(router)
    sim_session = sim.session()
    with pytest.raises(LimitError, match="max_backlog_bytes"):
        async with router.attach(client, sim_session.id, max_queue_bytes=KIB, max_backlog_bytes=100 * KIB) as session:
            for _ in range(200):
                sim_session.emit(build_agent_message("x" * KIB))
            await (session.wait() if is_waiting else anyio.sleep(60))


async def test_max_backlog_bytes_counts_only_pending_items(sim, client, router):
    permits = anyio.Semaphore(0)
    numbers = []

    @router.on(events.AgentMessage)
    async def record_with_permit(event, ctx):
        await permits.acquire()
        numbers.append(int(event.text))

    async with router.attach(client, sim.session().id, max_queue_bytes=KIB, max_backlog_bytes=300 * KIB):
        await stream_messages(sim, range(50))
        for number in range(50, 500):
            permits.release()
            await stream_messages(sim, [number])
        for _ in range(50):
            permits.release()
    assert numbers == list(range(500))


async def test_unwritable_backlog_error_mentions_tmpdir(sim, client, router, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    block_observers(router)
    with pytest.raises(LimitError, match="TMPDIR"):
        async with router.attach(client, sim.session().id, max_queue_bytes=KIB):
            await stream_messages(sim, range(50))


async def test_no_observer_starts_after_the_drain_timeout(sim, client, router):
    started_numbers = []

    @router.on(events.AgentMessage)
    async def ignore_cancellation(event, ctx):
        started_numbers.append(int(event.text))
        with anyio.CancelScope(shield=True):
            await anyio.sleep(60)

    async with router.attach(client, sim.session().id, max_queue_bytes=KIB):
        await stream_messages(sim, range(50))
    assert started_numbers == [0]


@real_clock  # The virtual clock does not advance during CPU-bound work.
async def test_cpu_bound_observer_does_not_starve_approvals(sim, client, router):
    release = anyio.Event()
    sim_session = sim.session()
    was_answered = []
    allow_all_calls(router)

    @router.on(events.AgentMessage)
    async def block_event_loop(event, ctx):
        if not release.is_set():  # wait() would yield to the event loop even if the event is set.
            await release.wait()
        was_answered.append(not sim_session.open_calls)
        end_time = time.perf_counter() + 0.00005
        while time.perf_counter() < end_time:
            pass

    async with router.attach(client, sim_session.id, store=":memory:") as session:
        for _ in range(8000):
            sim_session.emit(build_agent_message("Queued"))
        sim_session.emit(build_builtin_call())
        await sim.until(lambda: not sim_session.open_calls)  # All earlier events are now in the backlog.
        sim_session.emit(build_builtin_call())
        release.set()
        await sim.until(lambda: not sim_session.open_calls)
        sim_session.emit(build_idle_event())
        await session.wait()
    assert (len(was_answered), was_answered[0], was_answered[-1]) == (8000, False, True)


async def test_slow_iterator_loses_no_events(sim, client, router):
    sim_session = sim.session()
    async with router.attach(client, sim_session.id, max_queue_bytes=KIB) as session:
        iterator = session.events(events.AgentMessage, until_outcome=True)
        sim_session.emit(RUNNING)
        await stream_messages(sim, range(100))
        sim_session.emit(build_idle_event())
        assert [int(event.text) async for event in iterator] == list(range(100))


async def test_events_without_an_iterator_are_not_written_to_disk(sim, client, router):
    async with router.attach(client, sim.session().id, max_queue_bytes=10 * KIB, max_backlog_bytes=0) as session:
        await stream_messages(sim, range(100))
        iterator = session.events(events.AgentMessage)
        await stream_messages(sim, [100])
        with pytest.raises(SessionError, match="history"):  # These events are not in the history.
            await anext(event async for event in iterator if int(event.text) >= 100)
        assert int((await anext(iterator)).text) == 100
