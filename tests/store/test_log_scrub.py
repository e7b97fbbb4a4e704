"""Erased data leaves SQLite's write-ahead log, also when many erasures share one checkpoint."""

import contextlib
import sqlite3
from types import SimpleNamespace

import anyio
import pytest

from session_router import Schema, Store
from session_router._store import databases, worker

pytestmark = pytest.mark.anyio

SCHEMA = Schema("secrets", [["CREATE TABLE secrets (value TEXT)"]])


@pytest.fixture(autouse=True)
def stop_scrub_clock(monkeypatch):
    monkeypatch.setattr(databases, "time", SimpleNamespace(monotonic=lambda: 0))


def erase_secrets(tx):
    tx.execute("DELETE FROM secrets")
    tx.scrub()


def has_secret(directory):
    return any(b"hunter2" in path.read_bytes() for path in directory.iterdir())


async def count_immediate_scrubs(store, directory):
    """Save and erase a secret until it stays in the files."""
    for scrub_count in range(100):
        await store.transact(SCHEMA, lambda tx: tx.execute("INSERT INTO secrets VALUES ('hunter2')").rowcount)
        await store.transact(SCHEMA, erase_secrets)
        if (directory / "store.db-wal").stat().st_size:
            return scrub_count
    return None


async def test_erasures_beyond_the_burst_are_scrubbed_when_the_store_closes(tmp_path, monkeypatch):
    monkeypatch.setattr(worker, "_IDLE_INTERVAL", 60)
    with contextlib.closing(sqlite3.connect(tmp_path / "store.db")) as other_connection:
        async with Store(tmp_path / "store.db") as store:
            assert await count_immediate_scrubs(store, tmp_path) == 20
            other_connection.execute("SELECT * FROM secrets").fetchall()
        assert (tmp_path / "store.db-wal").stat().st_size == 0
        assert not has_secret(tmp_path)


async def test_erasures_beyond_the_burst_are_scrubbed_when_the_store_is_idle(tmp_path, monkeypatch):
    monkeypatch.setattr(worker, "_IDLE_INTERVAL", 60)
    async with Store(tmp_path / "store.db") as store:
        await count_immediate_scrubs(store, tmp_path)
        assert b"hunter2" in (tmp_path / "store.db-wal").read_bytes()
        monkeypatch.setattr(worker, "_IDLE_INTERVAL", 0.01)
        await store.transact(SCHEMA, lambda tx: None)
        with anyio.fail_after(10):
            while (tmp_path / "store.db-wal").stat().st_size:
                await anyio.sleep(0.005)
        assert not has_secret(tmp_path)
