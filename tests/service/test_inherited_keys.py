"""The stored keys and child listings that a new owner needs in addition to its checkpoint."""

from collections import Counter
from types import SimpleNamespace

import anyio
import attrs
import pytest

from session_router._core import deduplicator
from session_router.service._replica import key_inheritance
from session_router.service._storage import dispatched_keys

from ..clocks import virtual_time  # noqa: F401
from ..session.support import (
    RUNNING,
    build_agent_message,
    build_idle_event,
    build_user_message,
    get_texts,
    record_events,
)
from .support import collect_outcomes, echo_message
from .test_checkpoints import CHECKPOINTS, emit_filler, emit_turn, execute_sql, wait_until_parked

pytestmark = pytest.mark.anyio


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(deduplicator, "_MIN_CHECKPOINT_KEYS", 10)
    monkeypatch.setattr(deduplicator, "_MAX_CHECKPOINT_KEYS", 10)
    monkeypatch.setattr(dispatched_keys, "_MAX_MEMORY_KEYS", 20)
    monkeypatch.setattr(dispatched_keys, "_PAGE_BYTES", 100)


@pytest.mark.usefixtures("small_limits")
@pytest.mark.parametrize("is_checkpoint_deleted", [False, True])
async def test_late_event_behind_the_keys_of_a_checkpoint_is_dispatched_once(
    sim, router, cluster, is_checkpoint_deleted
):
    observed = record_events(router)
    service = await cluster.start(sweep_every=1000, park_after=1, poll=1)
    sim_session = sim.session(echo_message)
    late_event = sim_session.emit(build_agent_message("Late"), listed_after=40)
    await service.add(sim_session.id)
    for _ in range(3):
        emit_turn(sim_session, "Reply", 60)
        await anyio.sleep(1)
    await wait_until_parked(service)
    assert late_event["id"] not in {event.id for event in observed}
    await anyio.sleep(40)
    if is_checkpoint_deleted:
        await execute_sql(cluster, f"DELETE FROM {CHECKPOINTS}")
    for _ in range(2):
        await service.wake(sim_session.id)
        await wait_until_parked(service)
    assert Counter(event.id for event in observed) == Counter(event["id"] for event in sim_session.history)


@pytest.mark.slow
async def test_frequent_takeovers_load_only_the_keys_of_about_the_last_hour(sim, cluster, monkeypatch):
    clock = SimpleNamespace(now=1e9, time=lambda: clock.now)
    monkeypatch.setattr(key_inheritance, "time", clock)
    read_page = dispatched_keys._read_page
    loaded_counts = []

    def count_loaded_keys(tx, parameters):
        keys = read_page(tx, parameters)
        loaded_counts.append(len(keys))
        return keys

    monkeypatch.setattr(dispatched_keys, "_read_page", count_loaded_keys)
    sim_session = sim.session()
    for _ in range(12):
        owner = await cluster.start(park_after=1000, poll=1)
        await owner.add(sim_session.id)
        emit_filler(sim_session, 100)
        await anyio.sleep(25)
        await execute_sql(cluster, f"CREATE TABLE periodic AS SELECT * FROM {CHECKPOINTS}")
        emit_filler(sim_session, 1)
        await anyio.sleep(1)
        await cluster.stop(owner)
        await execute_sql(cluster, f"REPLACE INTO {CHECKPOINTS} SELECT * FROM periodic")
        await execute_sql(cluster, "DROP TABLE periodic")
        clock.now += 1500
        sim.advance_timestamps(1500)
    assert len(loaded_counts) == 11
    assert max(loaded_counts) < 500


async def test_wake_reads_an_idle_child_only_while_it_may_have_late_events(sim, router, cluster):
    observed = record_events(router, "agent.message")
    service = await cluster.start(sweep_every=10_000, park_after=1, poll=1, follow=True)
    sim_session = sim.session(echo_message)
    child = sim_session.add_thread("worker")

    def emit_child_turn(text, **options):
        sim_session.announce(child, "running")
        sim_session.emit(build_agent_message(text), to=child, **options)
        sim_session.announce(child, "idle", stop_reason={"type": "end_turn"})

    async def count_child_reads_of_a_wake():
        start_time = sim.now
        await service.run(sim_session.id, "Go", timeout=60)
        await wait_until_parked(service)
        return sum(child.id in request.path for request in sim.requests if request.time >= start_time)

    emit_child_turn("Late", listed_after=30)
    emit_turn(sim_session, "One")
    await service.add(sim_session.id)
    await wait_until_parked(service)
    await anyio.sleep(30)
    sim.advance_timestamps(7200)
    assert await count_child_reads_of_a_wake() == 1
    assert await count_child_reads_of_a_wake() == 0
    emit_child_turn("While parked")
    await count_child_reads_of_a_wake()
    assert Counter(get_texts(observed)) == {"One": 1, "Late": 1, "While parked": 1, "Echo Go": 3}


async def test_earlier_messages_are_listed_only_until_an_outcome_has_reported_them(sim, router, cluster):
    sim.quirks = attrs.evolve(sim.quirks, page_size=110)
    outcomes = collect_outcomes(router)
    first = await cluster.start(poll=1)
    sim_session = sim.session(echo_message)
    sim_session.emit(build_user_message("Go"))
    sim_session.emit(RUNNING)
    expected_texts = [sim_session.emit(build_agent_message(str(index)))["content"][0]["text"] for index in range(550)]
    await first.add(sim_session.id)
    await anyio.sleep(5)
    await cluster.stop(first)
    sim_session.emit(build_idle_event())
    second = await cluster.start(sweep_every=1000, poll=1)
    await wait_until_parked(second)
    assert get_texts(outcomes[0].messages) == expected_texts
    start_time = sim.now
    await second.run(sim_session.id, "Go", timeout=60)
    assert sim.count_reads(since=start_time) <= 5
