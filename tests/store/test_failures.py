"""An unusable store raises StoreError, and no tool starts."""

import contextlib
import itertools
import sqlite3
import traceback
from pathlib import Path

import anyio
import pytest
import structlog
from structlog.testing import capture_logs
lazy import psycopg

from session_router import Allow, Router, Store, StoreError
from session_router._session.responder import answer_sender
from session_router._store import backend, databases, engine
from session_router._store.store import create_dedicated_store, get_backend

from ..clocks import wait_until
from ..postgres import PASSWORD, Postgres
from ..session.support import build_custom_call, get_content_text
from .support import (
    RECORDS_TABLE,
    UNKNOWN_OUTCOME_TEXT,
    age_records,
    execute_sql,
    in_memory,
    lock_database,
    on_disk,
    on_sqlite,
)

pytestmark = pytest.mark.anyio


@pytest.fixture
def short_retry_timeout(monkeypatch):
    monkeypatch.setattr(engine, "RETRY_TIMEOUT", 0.3)


@pytest.fixture
def short_lock_timeout(monkeypatch):
    monkeypatch.setattr(databases, "_OPERATION_TIMEOUT", 0.02)


@pytest.fixture(scope="module")
def dedicated_postgres():
    with Postgres() as server:
        yield server


@contextlib.contextmanager
def stop_temporarily(server):
    server.stop()
    try:
        yield
    finally:
        server.start()


async def get_attach_error(harness, store, reason):
    """Assert that an attach fails before any action, and return its traceback and logs as text."""
    harness.emit_call()
    with capture_logs() as logs, pytest.raises(StoreError, match=f"(?s)store at .*{reason}.*No tool starts") as raised:
        async with harness.attach(store=store):
            pass
    assert not harness.starts
    assert not harness.sim.posts
    return "".join(traceback.format_exception(raised.value)) + str(logs)


def overwrite_bytes(path, offset, data):
    with Path(path).open("r+b") as file:
        file.seek(offset)
        file.write(data)


@on_sqlite
@pytest.mark.parametrize(
    ("offset", "data", "reason"),
    [
        (0, b"something else", "not a database"),
        (4096, b"\xff" * 30000, "malformed"),
        (18, b"\x03", "readonly"),  # an unsupported write version in the header, which also restricts root
    ],
    ids=["foreign", "corrupt", "read-only"],
)
async def test_invalid_database_file_fails_the_attach(harness, location, offset, data, reason):
    async with Store(location) as store:
        await get_backend(store).prune_records()
    overwrite_bytes(location, offset, data)
    await get_attach_error(harness, location, reason)


@in_memory
async def test_invalid_path_fails_the_attach(harness, tmp_path):
    (tmp_path / "file").touch()
    await get_attach_error(harness, tmp_path, "unable to open")
    await get_attach_error(harness, tmp_path / "file" / "store.db", "exists")


@on_sqlite
async def test_locked_database_fails_the_attach(harness, location, short_retry_timeout, short_lock_timeout):
    with lock_database(location):
        await get_attach_error(harness, location, "locked")


@on_sqlite
@pytest.mark.parametrize("permission", ["allow", pytest.param("ask", marks=pytest.mark.slow)])
async def test_store_that_fails_later_ends_the_attach_and_leaves_the_call_open(
    harness, location, short_retry_timeout, short_lock_timeout, permission
):
    router = harness.create_router()

    @router.approver
    async def allow_call(call, ctx):
        return Allow()

    with pytest.raises(StoreError, match="locked"):
        async with harness.attach(router) as session:
            with lock_database(location):
                call = harness.emit_call(permission=permission)
                await session.wait(timeout=10)
    assert not (harness.starts or harness.sim.posts)
    async with harness.attach(router):
        assert await harness.wait_for_result(call) == "receipt 1"


@on_sqlite
async def test_store_error_propagates_when_structlog_is_configured(
    harness, location, short_retry_timeout, short_lock_timeout
):
    structlog.configure()
    with pytest.raises(StoreError, match="locked"):
        async with harness.attach() as session:
            with lock_database(location):
                harness.emit_call()
                await session.wait(timeout=10)


@on_sqlite
async def test_result_that_cannot_be_saved_is_still_sent(harness, location, short_retry_timeout, short_lock_timeout):
    finish_event = anyio.Event()
    async with harness.attach(harness.create_router(finish_event.wait, key="order")):
        call = harness.emit_call()
        await harness.wait_for_starts()
        with lock_database(location):
            finish_event.set()
            assert await harness.wait_for_result(call) == "receipt 1"
        assert UNKNOWN_OUTCOME_TEXT in await harness.call_charge()


@on_sqlite
async def test_claims_that_cannot_be_released_are_no_longer_renewed(harness, location, short_lock_timeout, monkeypatch):
    monkeypatch.setattr(backend, "_RELEASE_TIMEOUT", 0.1)
    with contextlib.ExitStack() as stack:
        async with harness.attach(harness.create_router(anyio.sleep_forever, key="order")):
            harness.emit_call()
            await harness.wait_for_starts()
            stack.enter_context(lock_database(location))
    assert not get_backend(harness.store)._held_claims


@on_disk
async def test_holder_can_renew_an_expired_lease_before_a_takeover(harness, location, monkeypatch):
    monkeypatch.setattr(backend, "_RENEW_INTERVAL", 0.5)
    finish_event = anyio.Event()
    async with harness.attach(harness.create_router(finish_event.wait)):
        call = harness.emit_call()
        await harness.wait_for_starts()
        age_records(location, days=1)
        expired = execute_sql(location, f"SELECT lease_until, overdue FROM {RECORDS_TABLE}")
        async with harness.attach(harness.create_router(idempotent=True), store=location):
            await wait_until(
                lambda: execute_sql(location, f"SELECT lease_until, 0 FROM {RECORDS_TABLE} WHERE overdue = 0") > expired
            )
            finish_event.set()
            assert await harness.wait_for_result(call) == "receipt 1"
    assert len(harness.starts) == 1


@in_memory
@pytest.mark.slow
async def test_postgresql_errors_omit_the_password(harness, postgres, short_retry_timeout):
    wrong_password_url = postgres.get_url(password="hunter2")
    assert "hunter2" not in await get_attach_error(harness, wrong_password_url, "authentication failed")
    assert PASSWORD not in await get_attach_error(harness, postgres.get_url("missing"), "does not exist")
    read_only = f"{postgres.get_url()}?options=-cdefault_transaction_read_only%3Don"
    assert PASSWORD not in await get_attach_error(harness, read_only, "read-only")


@in_memory
async def test_role_that_may_not_create_tables_can_use_existing_ones(harness, postgres, postgres_url):
    async with Store(postgres_url) as store:
        await get_backend(store).prune_records()
    role = postgres_url.rpartition("/")[2]
    execute_sql(
        postgres_url, f"CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}'; REVOKE CREATE ON SCHEMA public FROM PUBLIC"
    )
    execute_sql(postgres_url, f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {role}")
    async with harness.attach(store=postgres.get_url(role, user=role)):
        assert await harness.call_charge() == "receipt 1"


@in_memory
@pytest.mark.slow
async def test_stopped_postgresql_fails_the_attach(harness, dedicated_postgres, short_retry_timeout):
    with stop_temporarily(dedicated_postgres):
        assert PASSWORD not in await get_attach_error(harness, dedicated_postgres.get_url(), "refused")


@in_memory
@pytest.mark.slow
async def test_calls_complete_across_a_postgresql_restart(harness, dedicated_postgres):
    finish_event = anyio.Event()
    child_thread = harness.sim_session.add_thread("child")
    async with harness.attach(
        harness.create_router(finish_event.wait, key="order"), store=dedicated_postgres.get_url()
    ):
        running_call = harness.emit_call()
        await harness.wait_for_starts()
        with stop_temporarily(dedicated_postgres), capture_logs() as logs:
            finish_event.set()
            waiting_call = harness.emit_call("B", thread=child_thread)
            await wait_until(lambda: len(logs) >= 2)
            assert len(harness.starts) == 1
            assert not running_call.answers
        assert [await harness.wait_for_result(running_call), await harness.wait_for_result(waiting_call)] == [
            "receipt 1",
            "receipt 2",
        ]
        assert await harness.call_charge() == "receipt 1"


@pytest.mark.parametrize("is_abandoned", [False, True])
@pytest.mark.parametrize("location", ["postgresql"], indirect=True)
async def test_commit_with_a_lost_response_is_retried_idempotently(harness, monkeypatch, is_abandoned):
    loss_pattern = itertools.cycle([True, False])
    commit = databases.Database.commit

    def commit_and_lose_response(db):
        commit(db)
        if next(loss_pattern):
            raise psycopg.OperationalError("the connection was lost")

    call = await harness.abandon_call(key="order") if is_abandoned else harness.emit_call()
    monkeypatch.setattr(databases.Database, "commit", commit_and_lose_response)
    monkeypatch.setattr(answer_sender, "LISTING_LAG", 0.05)
    async with harness.attach(harness.create_router(key="order")):
        with anyio.fail_after(8):  # without waiting for its own lease
            assert (UNKNOWN_OUTCOME_TEXT if is_abandoned else "receipt 1") in await harness.wait_for_result(call)
    assert len(harness.starts) == 1


async def test_result_is_sent_while_the_store_is_locked(sim, client, tmp_path, monkeypatch):
    monkeypatch.setattr("session_router._dispatch.execution._SAVE_TIMEOUT", 0.05)
    router = Router()
    sim_session = sim.session()
    path = tmp_path / "store.db"
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as connection:

        @router.tool
        async def work():
            connection.execute("BEGIN IMMEDIATE")
            return "charged"

        async with router.attach(client, sim_session.id, store=path):
            sim_session.emit(build_custom_call())
            (answer,) = await sim.until(lambda: sim_session.received, timeout=4)
            connection.execute("ROLLBACK")
    assert get_content_text(answer) == "charged"


async def test_stalled_statement_raises_store_error(postgres_url, monkeypatch):
    async with create_dedicated_store(Store(postgres_url), response_timeout=0.5) as store:
        await get_backend(store).prune_records()
        monkeypatch.setattr(engine, "RETRY_TIMEOUT", 0)

        def run_stalled_statement(db):
            db.execute("SET LOCAL statement_timeout = 0")
            db.execute("SELECT pg_sleep(30)")

        with anyio.fail_after(10), pytest.raises(StoreError):
            await get_backend(store)._engine.run_operation(run_stalled_statement)
