"""Concurrent operations share a transaction and a statement, and each still gets its own result."""

import asyncio
import contextlib
import threading

import anyio
import pytest

from session_router import Store
from session_router._store import records, worker
from session_router._store.databases import Database
from session_router._store.records import ClaimState, RecordKey
from session_router._store.store import get_backend

from ..clocks import wait_until
from .support import on_disk, on_sqlite, run_concurrently

pytestmark = pytest.mark.anyio


@pytest.fixture
async def backend(location):
    async with Store(location) as store:
        await get_backend(store).prune_records()
        yield get_backend(store)


@pytest.fixture
def statements(backend, monkeypatch):
    """The first word of each statement."""
    verbs = []
    database_class = type(backend._engine.db)
    execute = database_class.execute
    monkeypatch.setattr(
        database_class, "execute", lambda db, sql, *values: verbs.append(sql.split()[0]) or execute(db, sql, *values)
    )
    return verbs


def build_key(index, kind="decision"):
    return RecordKey("scope", f"call {index}", kind)


async def collect_results(*awaitables):
    results = {}

    async def store_result(index, awaitable):
        results[index] = await awaitable

    await run_concurrently(*(store_result(*item) for item in enumerate(awaitables)))
    return [results[index] for index in range(len(awaitables))]


def count_store_threads():
    return sum(thread.name == "session-router store" for thread in threading.enumerate())


@on_disk
async def test_new_values_and_new_claims_each_take_one_insert(backend, statements):
    results = await collect_results(*(backend.save_value(build_key(index), str(index)) for index in range(25)))
    assert results == [(str(index), True) for index in range(25)]
    claims = await collect_results(*(backend.acquire_claim(build_key(index, "result")) for index in range(25)))
    assert {claim.state for claim in claims} == {ClaimState.FRESH}
    assert statements == ["SAVEPOINT", "INSERT", "COMMIT"] * 2
    await backend.release_claims(claims)


@on_disk
@pytest.mark.parametrize("max_rows", [2, 1000])
async def test_earlier_value_wins_among_new_ones(backend, monkeypatch, max_rows):
    monkeypatch.setattr(records, "_MAX_BULK_ROWS", max_rows)
    await backend.save_value(build_key(3), "deny")
    results = await collect_results(*(backend.save_value(build_key(index), "allow") for index in range(5)))
    assert results == [("deny", False) if index == 3 else ("allow", True) for index in range(5)]


@on_disk
async def test_one_of_two_values_for_a_key_wins(backend):
    first, second = await collect_results(*(backend.save_value(build_key(0), value) for value in ("allow", "deny")))
    assert first[0] == second[0]
    assert first[1] != second[1]


@on_disk
async def test_one_of_two_claims_on_a_key_is_acquired(backend):
    async def save_result(index, value):
        claim = await backend.acquire_claim(build_key(index, "result"))
        await backend.resolve_claim(claim, value)
        await backend.release_claims([claim])
        return claim.state

    *duplicate_states, other_state = await collect_results(
        save_result(0, "a"), save_result(0, "b"), save_result(1, "c")
    )
    assert set(duplicate_states) == {ClaimState.FRESH, ClaimState.SAVED}
    assert other_state is ClaimState.FRESH


@on_sqlite
async def test_operations_that_arrive_during_a_commit_share_the_next_one(backend, monkeypatch):
    commits = []
    may_commit = threading.Event()
    commit = Database.commit
    monkeypatch.setattr(Database, "commit", lambda db: (commits.append(db), may_commit.wait(), commit(db)))
    async with anyio.create_task_group() as tasks:
        for index in range(5):
            tasks.start_soon(backend.save_value, build_key(index), "allow")
            await wait_until(lambda: commits)
            await anyio.wait_all_tasks_blocked()
        may_commit.set()
    assert len(commits) == 2


@on_sqlite
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_native_cancellation_of_the_first_caller_does_not_fail_the_others(backend):
    first, second = (asyncio.create_task(backend.save_value(build_key(index), "allow")) for index in range(2))
    await asyncio.sleep(0)
    first.cancel()
    assert await second == ("allow", True)
    with contextlib.suppress(asyncio.CancelledError):
        await first


@on_sqlite
async def test_thread_exits_when_idle_or_closed(location, monkeypatch):
    initial_count = count_store_threads()
    async with Store(location) as store:
        monkeypatch.setattr(worker, "_IDLE_INTERVAL", 0.0005)
        await get_backend(store).save_value(build_key(0), "allow")
        await wait_until(lambda: count_store_threads() <= initial_count, timeout=5)
        monkeypatch.setattr(worker, "_IDLE_INTERVAL", 60)
        assert await get_backend(store).read_value(build_key(0)) == "allow"
    await wait_until(lambda: count_store_threads() <= initial_count, timeout=5)


@on_sqlite
async def test_commit_is_retried_if_no_thread_can_start(location, monkeypatch):
    start = threading.Thread.start

    def fail_once(thread):
        monkeypatch.setattr(threading.Thread, "start", start)
        raise RuntimeError("can't start new thread")

    async with Store(location) as store:
        monkeypatch.setattr(threading.Thread, "start", fail_once)
        results = await collect_results(*(get_backend(store).save_value(build_key(index), "a") for index in range(2)))
    assert results == [("a", True)] * 2


@on_sqlite
async def test_collecting_an_unclosed_store_does_not_deadlock_its_thread(location, monkeypatch):
    stores = [Store(location)]
    db = get_backend(stores[0])._engine.db
    await get_backend(stores[0]).save_value(build_key(0), "allow")
    scrub_finished = threading.Event()

    def drop_last_reference():  # as the garbage collector may, while the thread holds the connection's lock
        stores.clear()
        scrub_finished.set()

    monkeypatch.setattr(db, "scrub_log", drop_last_reference)
    monkeypatch.setattr(worker, "_IDLE_INTERVAL", 0.0005)
    await get_backend(stores[0]).read_value(build_key(0))
    await wait_until(scrub_finished.is_set, timeout=5)
    db.close()
