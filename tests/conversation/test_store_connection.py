"""A client keeps the store of its last conversation open between turns."""

import sqlite3

import pytest

from session_router import Router, Store
from session_router._store import backend
from session_router._store.databases import SQLite
from session_router.testing import Simulator

# Real time, because commits run in a thread.
pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])]


async def run_turn(client, store):
    await Router().conversation(client, model="claude-sonnet-5", max_tokens=10, id="chat", store=store).send("Hi")


def list_open_stores(directory):
    return sorted(path.stem for path in directory.glob("*.db-wal"))


async def test_turns_share_one_connection_until_the_client_closes(tmp_path, monkeypatch):
    def record_connection(path, **options):
        connected_paths.append(path)
        return connect(path, **options)

    connected_paths = []
    connect = sqlite3.connect
    monkeypatch.setattr(sqlite3, "connect", record_connection)
    async with Simulator() as sim:
        async with sim.client() as client:
            for _ in range(3):
                await run_turn(client, tmp_path / "first.db")
            assert len(connected_paths) == 1
            await run_turn(client, tmp_path / "second.db")
            assert list_open_stores(tmp_path) == ["second"]
        assert list_open_stores(tmp_path) == []


async def test_store_that_the_application_entered_closes_with_its_block(tmp_path):
    async with Simulator() as sim, sim.client() as client:
        async with Store(tmp_path / "store.db") as store:
            await run_turn(client, store)
        assert list_open_stores(tmp_path) == []


async def test_stored_turn_has_three_commits_of_which_one_is_durable(tmp_path, monkeypatch):
    def record_transaction(database, *, durable):
        durable_flags.append(durable)
        begin_transaction(database, durable=durable)

    durable_flags = []
    begin_transaction = SQLite.begin_transaction
    monkeypatch.setattr(SQLite, "begin_transaction", record_transaction)
    monkeypatch.setattr(backend, "_RENEW_INTERVAL", 60)
    async with Simulator() as sim, sim.client() as client:
        await run_turn(client, tmp_path / "store.db")
    assert durable_flags == [False, True, False]
