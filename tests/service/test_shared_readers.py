"""The readers of one session on one replica share a stream, across parking and handovers."""

import contextlib
from random import Random

import anyio
import attrs
import pytest

from session_router import Allow, AuthenticationError, LimitError, SessionError, events
from session_router.service.web import EventFeed

from ..clocks import (
    virtual_time,  # noqa: F401
    wait_until,
)
from .support import echo_message, request_confirmation, send_external_message
from .test_embedding import start_owner_and_peer
from .test_web import read_feed

pytestmark = pytest.mark.anyio


def emit_messages(sim_session, count, text="Message"):
    return [
        sim_session.emit({"type": "agent.message", "content": [{"type": "text", "text": f"{text} {index}"}]})
        for index in range(count)
    ]


@contextlib.asynccontextmanager
async def open_readers(service, session_id, reader_count, **options):
    """Yield a list of the received texts for each reader. The readers alternate between `events` and `watch`."""
    texts_by_reader = [[] for _ in range(reader_count)]

    async def read_events(texts, task_status):
        async with service.events(session_id, "agent.message", **options) as event_stream:
            task_status.started()
            async for event in event_stream:
                texts.append(event.text)

    async def read_watched_events(texts, task_status):
        async with service.watch(session_id) as session:
            task_status.started()
            async for event in session.events("agent.message"):
                texts.append(event.text)

    async with anyio.create_task_group() as tasks:
        for index, texts in enumerate(texts_by_reader):
            await tasks.start(read_watched_events if index % 2 and not options else read_events, texts)
        yield texts_by_reader
        tasks.cancel_scope.cancel()


async def wait_until_parked(service):
    while not (await service.counts())["parked"]:
        await anyio.sleep(1)
    await anyio.sleep(5)


@pytest.mark.parametrize(("is_owner", "expected_stream_count"), [(True, 1), (False, 2)])
async def test_50_readers_cost_one_stream_and_five_reads(sim, cluster, is_owner, expected_stream_count):
    async def echo_and_keep_running(agent):
        await echo_message(agent)
        await agent.think(1000)

    sim_session = sim.session(echo_and_keep_running)
    owner = await cluster.start(park_after=1000, poll=1)
    await owner.add(sim_session.id)
    await owner.send(sim_session.id, "one")
    await anyio.sleep(25)
    service = owner if is_owner else await cluster.start(poll=1)
    sim_session.emit({"type": "agent.thinking"})  # postpones the owner's probe
    start_time = sim.now
    feed_bodies = []

    async def record_feed():
        feed_bodies.append((await read_feed(EventFeed(service, sim_session.id, "agent.message"), 17))[1])

    async with open_readers(service, sim_session.id, 34) as texts_by_reader, anyio.create_task_group() as tasks:
        for _ in range(16):
            tasks.start_soon(record_feed)
        await anyio.sleep(5)
        assert len(sim.streams) == expected_stream_count
        emit_messages(sim_session, 1)
    assert sim.count_reads(since=start_time) <= 5
    assert texts_by_reader == [["Message 0"]] * 34
    assert [(body.count("Echo one"), body.count("Message 0")) for body in feed_bodies] == [(1, 1)] * 16
    assert len(sim.streams) == 1


@pytest.mark.parametrize("follow", [False, pytest.param(True, marks=pytest.mark.slow)])
async def test_parked_session_has_no_stream_and_wakes_on_either_replica(sim, cluster, follow):
    sim_session = sim.session(echo_message)
    service = await cluster.start(sweep_every=10**6, poll=1)
    peer = await cluster.start(sweep_every=10**6, poll=1)
    await service.add(sim_session.id)
    async with open_readers(service, sim_session.id, 4, **({"follow": True} if follow else {})) as texts_by_reader:
        for index, sender in enumerate([service, peer, service]):
            await wait_until_parked(service)
            start_time = sim.now
            await anyio.sleep(25)
            assert not sim.streams and not sim.count_reads(since=start_time)
            await sender.run(sim_session.id, str(index), timeout=60)
        await anyio.sleep(5)
    assert texts_by_reader == [["Echo 0", "Echo 1", "Echo 2"]] * 4


@pytest.mark.parametrize("reads_on_old_owner", [True, False])
async def test_readers_get_each_event_once_across_a_handover(sim, cluster, reads_on_old_owner):
    async def count_slowly(agent):
        for index in range(20):
            await agent.say(str(index))
            await agent.think(0.3)

    sim_session = sim.session(count_slowly)
    owner, peer = await start_owner_and_peer(cluster, sim_session)
    async with open_readers(owner if reads_on_old_owner else peer, sim_session.id, 2) as texts_by_reader:
        await owner.send(sim_session.id, "Go")
        await anyio.sleep(2)
        if reads_on_old_owner:
            await owner.remove(sim_session.id)
            await peer.add(sim_session.id)
        else:
            await cluster.stop(owner)
        await peer.wait(sim_session.id, 60)
        assert len(sim.streams) == 1 + (reads_on_old_owner and not owner.health().sessions)
    assert texts_by_reader == [[str(index) for index in range(20)]] * 2


@pytest.mark.parametrize("event_count", [1500, pytest.param(20_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("location", ["owner", "peer", "parked", "ended"])
async def test_resuming_near_the_end_costs_five_reads(sim, cluster, event_count, location):
    sim_session = sim.session(echo_message)
    messages = emit_messages(sim_session, event_count)
    owner = await cluster.start(park_after=10 if location == "parked" else 1000, sweep_every=10**6, poll=1)
    await owner.add(sim_session.id)
    if location == "ended":
        sim_session.archive()
    await anyio.sleep(40)
    service = await cluster.start(poll=1) if location == "peer" else owner
    start_time = sim.now
    _, body = await read_feed(EventFeed(service, sim_session.id, "agent.message"), 17, messages[-4]["id"])
    received_ids = [line[4:] for line in body.splitlines() if line.startswith("id: sevt_")]
    assert received_ids == [message["id"] for message in messages[-3:]]
    assert sim.count_reads(since=start_time) <= 5


@pytest.mark.slow
async def test_replays_from_different_positions_share_an_attachment(sim, cluster):
    sim_session = sim.session(echo_message)
    messages = emit_messages(sim_session, 1200)
    service = await cluster.start(poll=1)
    await service.add(sim_session.id)
    await wait_until_parked(service)
    async with service.watch(sim_session.id):
        for after, first_index in [
            (messages[-2]["id"], 1199),
            (messages[50]["id"], 51),
            ("sevt_unknown", 0),
            (None, 0),
        ]:
            async with service.events(sim_session.id, "agent.message", replay=True, after=after) as event_stream:
                received_ids = [(await anext(event_stream)).id for _ in messages[first_index:]]
                assert received_ids == [message["id"] for message in messages[first_index:]]
                with anyio.move_on_after(3):
                    pytest.fail(f"Unexpected event {await anext(event_stream)}")


@pytest.mark.parametrize("missed_count", [3, 25])
async def test_resuming_on_a_lagging_replica_repeats_no_event(sim, cluster, missed_count):
    sim.quirks = attrs.evolve(sim.quirks, page_size=10)
    sim_session = sim.session(echo_message)
    emit_messages(sim_session, 2)
    service = await cluster.start(park_after=1000, poll=1)
    await service.add(sim_session.id)
    async with open_readers(service, sim_session.id, 1, replay=True):
        await anyio.sleep(5)
        sim.faults.stall_streams()
        messages = emit_messages(sim_session, missed_count, "Missed")
        async with open_readers(service, sim_session.id, 1, replay=True, after=messages[-2]["id"]) as (texts,):
            sim.faults.cut_streams()
            await anyio.sleep(10)
    assert texts == [f"Missed {missed_count - 1}"]


@pytest.mark.parametrize("is_parked", [True, False])
async def test_previews_reach_only_the_readers_that_select_them(sim, cluster, is_parked):
    sim_session = sim.session(echo_message)
    service = await cluster.start(poll=1)
    await service.add(sim_session.id)
    await anyio.sleep(30 if is_parked else 2)
    async with (
        service.events(sim_session.id, events.Preview, previews=True) as previews,
        service.events(sim_session.id, "agent.*") as event_stream,
    ):
        await service.run(sim_session.id, "one", timeout=60)
        with anyio.fail_after(5):
            assert (await anext(previews)).state == "streaming"
            assert (await anext(event_stream)).text == "Echo one"


@pytest.mark.slow
async def test_a_reader_over_its_backlog_limit_does_not_affect_others(sim, cluster):
    sim_session = sim.session(echo_message)
    service = await cluster.start(park_after=1000)
    await service.add(sim_session.id)
    async with open_readers(service, sim_session.id, 1) as (texts,):
        with pytest.raises(LimitError, match="backlog"):
            async with service.events(sim_session.id):
                for _ in range(60):
                    emit_messages(sim_session, 1, "x" * 2**20)
                    await anyio.sleep(0.1)
        emit_messages(sim_session, 1, "Last")
        await wait_until(lambda: texts[-1] == "Last 0")


async def test_a_modified_event_does_not_affect_other_consumers(sim, router, cluster):
    @router.on(events.ToolUse)
    async def redact_input(event, ctx):
        event.input.clear()

    sim_session = sim.session(request_confirmation)
    service = await cluster.start()
    await service.add(sim_session.id)
    async with service.events(sim_session.id, events.ToolUse) as event_stream, service.watch(sim_session.id) as session:
        await service.run(sim_session.id, "Go", timeout=60)
        assert (await anext(event_stream)).input.pop("command") == "ls"
        assert (await anext(session.events(events.ToolUse))).input == session.open_calls[0].input == {"command": "ls"}


async def test_a_watch_that_exits_is_audited_and_detached_while_another_stays_open(sim, router, cluster):
    deliveries = []

    @router.auditor
    async def record_delivery(record, ctx):
        await anyio.sleep(0.1)
        deliveries.append(record.delivered)

    sim_session = sim.session(request_confirmation)
    _, peer = await start_owner_and_peer(cluster, sim_session)
    async with peer.watch(sim_session.id) as remaining_session:
        await peer.run(sim_session.id, "Go", timeout=60)
        async with peer.watch(sim_session.id) as session:
            await session.answer(session.open_calls[0], Allow())
        assert deliveries == [None, True]
        with pytest.raises(SessionError, match="detached"):
            await session.interrupt()
        assert (await remaining_session.wait(60)).text == "Allowed"
    assert deliveries == [None, True]


@pytest.mark.parametrize("action", ["archive", "delete"])
@pytest.mark.parametrize("is_parked", [True, False])
@pytest.mark.slow
async def test_iterators_stop_when_the_session_ends(sim, cluster, action, is_parked):
    sim_session = sim.session(echo_message)
    service = await cluster.start(poll=1, sweep_every=20)
    await service.add(sim_session.id)
    await service.run(sim_session.id, "one", timeout=60)
    async with service.events(sim_session.id, "agent.message") as event_stream:
        await anyio.sleep(20 if is_parked else 0)
        getattr(sim_session, action)()
        with anyio.fail_after(100):
            assert [event async for event in event_stream] == []


async def test_a_failure_reaches_waiting_and_other_readers(sim, cluster):
    sim_session = sim.session(echo_message)
    _, peer = await start_owner_and_peer(cluster, sim_session)

    async def watch_without_waiting(task_status):
        with pytest.raises(AuthenticationError):
            async with peer.watch(sim_session.id):
                task_status.started()
                await anyio.sleep_forever()

    async with anyio.create_task_group() as tasks, peer.events(sim_session.id) as event_stream:
        await tasks.start(watch_without_waiting)
        sim.faults.fail("*", 401, times=1000)
        with pytest.raises(AuthenticationError), anyio.fail_after(100):
            await anext(event_stream)


async def test_a_reader_raises_when_its_replica_stops(sim, cluster):
    sim_session = sim.session(echo_message)
    service = await cluster.start()
    await service.add(sim_session.id)
    async with anyio.create_task_group() as tasks, service.events(sim_session.id) as event_stream:
        tasks.start_soon(cluster.stop, service)
        with pytest.raises(SessionError, match="shutting down"):
            await anext(event_stream)
    assert not sim.streams


@pytest.mark.slow
async def test_readers_open_a_stream_while_the_owner_cannot_attach(sim, router, cluster):
    @router.on_attach
    async def raise_error(ctx):
        raise KeyError

    sim_session = sim.session(echo_message)
    service = await cluster.start()
    await service.add(sim_session.id)
    await anyio.sleep(30)
    async with open_readers(service, sim_session.id, 1) as (texts,):
        await send_external_message(sim, sim_session, "one")
        await wait_until(lambda: texts == ["Echo one"], 6)


@pytest.mark.slow
async def test_a_watch_that_joins_after_a_wake_sees_the_open_call(sim, cluster):
    sim_session = sim.session(request_confirmation)
    owner = await cluster.start()
    service = await cluster.start(poll=10, lease=100)
    await owner.add(sim_session.id)
    await wait_until_parked(owner)
    async with service.events(sim_session.id):
        blocked = await owner.run(sim_session.id, "Go", timeout=60)
        async with service.watch(sim_session.id) as session:
            assert session.open_calls == blocked.calls


async def test_follow_replays_the_events_of_child_threads(sim, cluster):
    sim_session = sim.session()
    child = sim_session.add_thread("worker")
    sim_session.emit({"type": "agent.message", "content": [{"type": "text", "text": "Child"}]}, to=child)
    first_message, _ = emit_messages(sim_session, 2)
    service = await cluster.start(poll=1)
    await service.add(sim_session.id)
    async with (
        open_readers(service, sim_session.id, 2, follow=True, replay=True) as replayed_texts,
        open_readers(service, sim_session.id, 1, follow=True, replay=True, after=first_message["id"]) as resumed_texts,
        open_readers(service, sim_session.id, 1, replay=True) as primary_texts,
    ):
        await anyio.sleep(5)
    assert [sorted(texts) for texts in replayed_texts] == [["Child", "Message 0", "Message 1"]] * 2
    assert sorted(resumed_texts[0]) == ["Child", "Message 1"]
    assert primary_texts == [["Message 0", "Message 1"]]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
async def test_readers_get_each_event_once_with_late_listings_and_restarts(sim, cluster, seed):
    random = Random(seed)
    sim.quirks = attrs.evolve(sim.quirks, list_lag=2)
    sim_session = sim.session(echo_message)
    options = {"park_after": 1, "sweep_every": 15}
    service = await cluster.start(**options)
    peer = await cluster.start(**options)
    await service.add(sim_session.id)
    async with contextlib.AsyncExitStack() as stack:
        texts_by_reader = await stack.enter_async_context(open_readers(service, sim_session.id, 2))
        texts_by_reader = texts_by_reader.copy()
        for index in range(20):
            await anyio.sleep(random.choice([0, 1, 3.5, 4, 30]))
            match random.randrange(6):
                case 0:
                    await cluster.stop(peer)
                    peer = await cluster.start(**options)
                case 1:
                    sim.faults.cut_streams()
                case 2:
                    readers = open_readers(service, sim_session.id, 1, replay=True)
                    texts_by_reader += await stack.enter_async_context(readers)
            await random.choice([service, peer]).run(sim_session.id, str(index), timeout=120)
        await anyio.sleep(30)
    for texts in texts_by_reader:
        assert sorted(texts) == sorted(f"Echo {index}" for index in range(20))


async def test_a_watch_that_starts_from_a_checkpoint_has_the_last_outcome(sim, cluster):
    sim_session = sim.session(echo_message)
    service = await cluster.start(poll=1)
    await service.add(sim_session.id)
    outcome = await service.run(sim_session.id, "one", timeout=60)
    await wait_until_parked(service)
    async with service.watch(sim_session.id) as session:
        assert (await session.wait(60)).text == outcome.text
        assert session.usage == outcome.usage and session.agent and not sim.streams
