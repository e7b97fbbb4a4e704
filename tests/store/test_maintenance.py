"""Retention, pruning, migration and batched commits."""

import contextlib

import anyio
import pytest

from session_router import Store, StoreError
from session_router._store import records, schema
from session_router._store.databases import Database, create_database
from session_router._store.engine import Engine
from session_router._store.store import get_backend

from ..clocks import wait_until
from .support import (
    RECORDS_TABLE,
    age_records,
    execute_sql,
    is_text_on_disk,
    lock_database,
    on_disk,
    on_sqlite,
    run_concurrently,
)

pytestmark = pytest.mark.anyio


def select_saved_results(location):
    return execute_sql(location, f"SELECT kind FROM {RECORDS_TABLE} WHERE value LIKE '%receipt%'")


async def answer_without_echo(harness):
    harness.sim_session.auto_echo = False
    call = harness.emit_call()
    await harness.sim.until(lambda: call.answers)
    return call


async def prune_store(location):
    async with Store(location) as store:
        await get_backend(store).prune_records()


@on_sqlite
@pytest.mark.slow
async def test_result_is_erased_from_the_files_after_its_call_closes(harness, location):
    async with harness.attach():
        call = await answer_without_echo(harness)
        assert is_text_on_disk(location, "receipt")
        harness.sim_session.echo(call.answers[0])
        await wait_until(lambda: not is_text_on_disk(location, "receipt"), timeout=5)


@on_disk
async def test_result_of_a_call_closed_while_detached_is_erased_by_the_next_attach(harness, location):
    async with harness.attach():
        call = await answer_without_echo(harness)
    assert select_saved_results(location) == [("result",)]
    harness.sim_session.echo(call.answers[0])
    async with harness.attach():
        await wait_until(lambda: not select_saved_results(location), timeout=5)


@on_disk
async def test_business_key_keeps_its_result_until_the_session_ends(harness, location):
    async with harness.attach(harness.create_router(key="order")):
        await harness.call_charge("private order")
    async with harness.attach() as session:
        await wait_until(lambda: select_saved_results(location) == [("key",)], timeout=5)
        assert "private order" not in str(execute_sql(location, f"SELECT * FROM {RECORDS_TABLE}"))
        harness.sim_session.archive()
        await session.wait()
    assert not select_saved_results(location)


async def answer_and_close(harness, location):
    async with harness.attach():
        await harness.call_charge()
    async with harness.attach():
        await wait_until(lambda: not select_saved_results(location), timeout=5)


@on_disk
async def test_closed_calls_are_pruned_after_a_month_and_open_ones_after_a_year(harness, location):
    await answer_and_close(harness, location)
    await harness.create_sibling().abandon_call()
    for days, expected_count in [(29, 2), (2, 1), (333, 1), (2, 0)]:
        age_records(location, days)
        await prune_store(location)
        assert execute_sql(location, f"SELECT count(*) FROM {RECORDS_TABLE}") == [(expected_count,)]


@on_disk
async def test_pruning_a_long_session_is_not_detected_as_data_loss(harness, location):
    for _ in range(2):
        await answer_and_close(harness, location)
        age_records(location, 20)
    await prune_store(location)
    call = harness.emit_call()
    async with harness.attach():
        assert await harness.wait_for_result(call) == "receipt 3"


@on_disk
async def test_expired_records_are_pruned_in_batches(location, monkeypatch):
    monkeypatch.setattr(records, "_PRUNE_BATCH_SIZE", 2)
    await prune_store(location)
    rows = ", ".join(f"('scope', 'result', '{name}', '', 1)" for name in "abc")
    execute_sql(location, f"INSERT INTO {RECORDS_TABLE} (scope, kind, name, fingerprint, expires_at) VALUES {rows}")
    async with Store(location) as store:
        for expected_count in (1, 0):
            await get_backend(store).prune_records()
            assert execute_sql(location, f"SELECT count(*) FROM {RECORDS_TABLE}") == [(expected_count,)]


@on_disk
async def test_newer_schema_raises_and_is_not_modified(harness, location):
    await prune_store(location)
    execute_sql(location, "UPDATE session_router_schema SET version = 99")
    with pytest.raises(StoreError, match=r"version 99, which is newer.*Upgrade"):
        async with harness.attach():
            pass
    assert execute_sql(location, "SELECT version FROM session_router_schema") == [(99,)]


@on_disk
async def test_older_schema_is_migrated_with_its_records(harness, location, monkeypatch):
    await harness.abandon_call()
    add_column = (f"ALTER TABLE {RECORDS_TABLE} ADD later INTEGER DEFAULT 7",)
    monkeypatch.setattr(schema, "RECORD_MIGRATIONS", (*schema.RECORD_MIGRATIONS, add_column))
    for _ in range(2):
        await prune_store(location)
        assert execute_sql(location, f"SELECT later FROM {RECORDS_TABLE}") == [(7,)]


@on_sqlite
async def test_calls_share_commits_and_the_loop_runs_while_they_wait(harness, location, monkeypatch):
    commits = []
    commit = Database.commit
    monkeypatch.setattr(Database, "commit", lambda db: commits.append(commit(db)))
    threads = [harness.sim_session.add_thread(f"child {number}") for number in range(50)]
    router = harness.create_router()
    arrived = []

    @router.on("agent.custom_tool_use")
    async def record_event(event, ctx):
        arrived.append(event)

    async with harness.attach(router):
        with lock_database(location):
            with anyio.fail_after(3):  # waiting for the lock on the event loop would block it for 5 s
                calls = [harness.emit_call(thread=thread) for thread in threads]
                await wait_until(lambda: len(arrived) == 50)
                await anyio.sleep(0.05)
            assert not harness.starts
        await run_concurrently(*map(harness.wait_for_result, calls))
    assert len(harness.starts) == 50
    assert len(commits) < 25


@on_disk
async def test_failed_operation_does_not_fail_others_in_its_commit(location):
    engine = Engine(create_database(location))
    results = {}

    async def select_value(expression):
        try:
            results[expression] = await engine.run_operation(
                lambda db: db.execute(f"SELECT {expression}").fetchone()[0]
            )
        except StoreError:
            results[expression] = None

    with contextlib.closing(engine):
        await run_concurrently(*map(select_value, [*range(8), "missing_column"]))
    assert results == {number: number for number in range(8)} | {"missing_column": None}
