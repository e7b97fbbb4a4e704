"""Leases, epochs and every SQL statement on SQLite and PostgreSQL, in real time because the databases use it."""

import contextlib
import sqlite3

import anyio
import psycopg
import pytest

from session_router import Service, SessionError, StoreError

from ..clocks import wait_until
from ..session.support import register_work_tool
from ..store.support import execute_sql
from .support import Cluster, call_work_tool, collect_outcomes, echo_message, list_received_messages

pytestmark = pytest.mark.anyio
with_each_database = pytest.mark.parametrize("location", ["sqlite", "postgresql"], indirect=True)


@pytest.fixture
async def cluster(sim, router, location):
    async with Cluster(sim, router, location, poll=0.05) as cluster:
        yield cluster


@contextlib.contextmanager
def connect_database(location):
    with contextlib.closing(psycopg.connect(location) if "://" in location else sqlite3.connect(location)) as database:
        yield database
        database.commit()


@pytest.mark.parametrize("anyio_backend", ["asyncio"])  # parking takes seconds, and its statements are the same
@with_each_database
@pytest.mark.slow
async def test_sessions_are_shared_parked_and_removed_with_all_their_rows(sim, router, cluster, location):
    tool_runs = register_work_tool(router)
    outcomes = collect_outcomes(router)
    first = await cluster.start(park_after=0)
    second = await cluster.start(park_after=0)
    sim_sessions = [sim.session(call_work_tool) for _ in range(4)]
    for sim_session in sim_sessions:
        await first.add(sim_session.id)
        await second.send(sim_session.id, "Go \0 \udc80")
    assert [(await first.wait(sim_session.id, 30)).text for sim_session in sim_sessions] == ["worked"] * 4
    assert len(execute_sql(location, "SELECT DISTINCT owner FROM session_router_sessions")) > 1
    await first.remove(sim_sessions[0].id)
    await wait_until(lambda: not execute_sql(location, "SELECT 1 FROM session_router_sessions WHERE owner IS NOT NULL"))
    assert await second.counts() == {"live": 0, "parked": 3, "ended": 0}
    assert len(tool_runs) == len(outcomes) == 4
    assert not execute_sql(location, "SELECT 1 FROM session_router_letters WHERE body IS NOT NULL")
    await wait_until(lambda: len(execute_sql(location, "SELECT 1 FROM session_router_checkpoints")) == 3)
    execute_sql(location, "DELETE FROM session_router_seen")  # only the checkpoint prevents a replay
    await second.run(sim_sessions[1].id, "Go", timeout=30)
    assert len(outcomes) == 5
    for sim_session in sim_sessions[1:]:
        await second.remove(sim_session.id)
    await wait_until(lambda: not execute_sql(location, "SELECT 1 FROM session_router_sessions"))
    for table in ("letters", "seen", "checkpoints", "message_digests"):
        assert not execute_sql(location, f"SELECT 1 FROM session_router_{table}")


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@with_each_database
@pytest.mark.slow
async def test_takeover_without_a_checkpoint_loads_every_page_of_keys(sim, router, cluster, location, monkeypatch):
    monkeypatch.setattr("session_router.service._storage.dispatched_keys._PAGE_BYTES", 100)
    monkeypatch.setattr("session_router.service._storage.dispatched_keys._MAX_MEMORY_KEYS", 5)
    outcomes = collect_outcomes(router)
    first = await cluster.start()
    sim_session = sim.session(echo_message)
    await first.add(sim_session.id)
    for text in "abc":
        await first.run(sim_session.id, text, timeout=30)
    await cluster.stop(first)
    execute_sql(location, "DELETE FROM session_router_checkpoints")
    second = await cluster.start()
    await second.run(sim_session.id, "d", timeout=30)
    assert [outcome.text for outcome in outcomes] == [f"Echo {text}" for text in "abcd"]


@with_each_database
async def test_outdated_epoch_fences_messages_and_progress(sim, router, cluster, location):
    service = await cluster.start()
    sim_session = sim.session()
    emitted_events = []

    @router.on_attach
    async def increment_epoch(ctx):
        await service.send(sim_session.id, "Go")
        await anyio.sleep(0.2)  # the owner reads the assignment first, so that only the epoch blocks the message
        execute_sql(
            location, "UPDATE session_router_sessions SET epoch = epoch + 1, noticed = 99, verdict = 'external'"
        )
        emitted_events.append(sim_session.emit({"type": "agent.message", "content": []}))

    await service.add(sim_session.id)
    await wait_until(lambda: emitted_events and not sim.streams)
    assert not list_received_messages(sim_session) and not execute_sql(
        location, "SELECT names FROM session_router_seen"
    )
    assert execute_sql(location, "SELECT verdict FROM session_router_sessions") == [("external",)]
    assert not execute_sql(location, "SELECT 1 FROM session_router_checkpoints")


@with_each_database
async def test_owner_stops_routing_until_it_can_renew_its_lease(sim, router, cluster, location):
    tool_runs = register_work_tool(router)
    service = await cluster.start(lease=1)
    sim_session = sim.session(call_work_tool)
    await service.add(sim_session.id)
    await wait_until(lambda: sim.streams)
    with connect_database(location) as database:
        database.execute("UPDATE session_router_replicas SET id = id")  # holds the lock that renewing needs
        await wait_until(lambda: not sim.streams)
        assert not service.health().ok
    assert (await service.run(sim_session.id, "Go", timeout=30)).text == "worked"
    assert service.health().ok and len(tool_runs) == 1


@with_each_database
async def test_dead_replicas_sessions_are_claimed_only_after_its_lease_expires(sim, cluster, location):
    service = await cluster.start()
    sim_session = sim.session(echo_message)
    await service.add(sim_session.id)
    await cluster.stop(service)
    execute_sql(
        location, "INSERT INTO session_router_replicas SELECT 'dead', service, 1e12, 0 FROM session_router_sessions"
    )
    execute_sql(location, "UPDATE session_router_sessions SET owner = 'dead'")
    service = await cluster.start()
    with pytest.raises(TimeoutError):
        await service.run(sim_session.id, "Go", timeout=0.3)
    assert not service.health().sessions
    execute_sql(location, "UPDATE session_router_replicas SET lease_until = 0 WHERE id = 'dead'")
    assert (await service.wait(sim_session.id, 30)).text == "Echo Go"


@with_each_database
async def test_ended_sessions_are_pruned_after_the_retention_period(sim, cluster, location):
    service = await cluster.start(sweep_every=0.05)
    sim_session = sim.session(echo_message)
    sim_session.archive()
    await service.add(sim_session.id)
    await service.wait(sim_session.id, 30)
    await wait_until(lambda: execute_sql(location, "SELECT 1 FROM session_router_sessions WHERE state = 'ended'"))
    execute_sql(location, "UPDATE session_router_sessions SET changed_at = changed_at - 8 * 86400")
    await wait_until(lambda: not execute_sql(location, "SELECT 1 FROM session_router_sessions"))
    with pytest.raises(SessionError, match="add"):
        await service.wait(sim_session.id)


async def test_corrupt_store_raises_at_startup(sim, router, tmp_path):
    (tmp_path / "store.db").write_text("Not a database, " * 100)
    async with sim.client() as client:
        with pytest.raises(StoreError):
            async with Service(router, client, store=tmp_path / "store.db"):
                pass
