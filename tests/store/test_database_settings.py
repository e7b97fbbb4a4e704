"""The store's guarantees do not depend on a database's settings or on one connection."""

import contextlib
import os
import pwd
import socket
import tempfile
import threading
from pathlib import Path

import anyio
import pytest

from session_router import Router, Schema, Service, Store, StoreError

from ..clocks import wait_until
from .support import RECORDS_TABLE, StoreHarness, execute_sql

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

EMPTY_SCHEMA = Schema("empty", [])


async def query_value(store, statement, *values, durable=False):
    return await store.transact(EMPTY_SCHEMA, lambda tx: tx.execute(statement, values).fetchone()[0], durable=durable)


@pytest.mark.parametrize(("configured", "expected"), [("off", "on"), ("remote_apply", "remote_apply")])
async def test_durable_commit_waits_for_the_disk(common_database, configured, expected):
    async with Store(f"{common_database}?options=-csynchronous_commit%3D{configured}") as store:
        assert await query_value(store, "SHOW synchronous_commit", durable=True) == expected
        assert await query_value(store, "SHOW synchronous_commit") == configured


async def test_sqlite_flushes_the_drive_cache(tmp_path):
    assert await query_value(Store(tmp_path / "store.db"), "PRAGMA fullfsync", durable=True) == 1


def create_database(postgres, encoding):
    execute_sql(postgres.get_url(), f"CREATE DATABASE {encoding} ENCODING '{encoding}' TEMPLATE template0")
    return postgres.get_url(encoding)


async def test_database_without_unicode_is_rejected_at_the_attach(sim, client, postgres):
    harness = StoreHarness(sim, client, create_database(postgres, "win1252"))
    harness.emit_call()
    with pytest.raises(StoreError, match=r"WIN1252.*UTF8"):
        async with harness.attach():
            pass
    assert not harness.starts


async def test_unicode_round_trips_with_sql_ascii_and_another_client_encoding(postgres, common_database, monkeypatch):
    locations = [create_database(postgres, "sql_ascii"), common_database]
    monkeypatch.setenv("PGCLIENTENCODING", "WIN1252")
    for location in locations:
        assert await query_value(Store(location), "SELECT ?::text", "Київ") == "Київ"


@pytest.fixture
def unprivileged_directory():
    """A directory owned by a non-root user, because file modes do not restrict root."""
    user_id = os.geteuid()
    os.seteuid(user_id or pwd.getpwnam("nobody").pw_uid)
    try:
        with tempfile.TemporaryDirectory() as directory:
            yield Path(directory).resolve()
    finally:
        os.seteuid(user_id)


@pytest.mark.parametrize("name", ["store.db", "store.db-shm", "."])
async def test_read_only_path_is_named_and_chmod_repairs_it(unprivileged_directory, name):
    location = unprivileged_directory / "store.db"
    await query_value(Store(location), "SELECT 1")
    path = unprivileged_directory / name
    path.touch()
    path.chmod(0o500)
    with pytest.raises(StoreError, match=f"{path} is not writable"):
        await query_value(Store(location), "SELECT 1")
    path.chmod(0o700)
    assert await query_value(Store(location), "SELECT 1") == 1


class StallingProxy:
    """A TCP proxy whose open connections can stop forwarding while new ones work."""

    def __init__(self, port):
        self._target_port = port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._sockets = []
        self._stalled = []
        self.stall_after = None
        threading.Thread(target=self._accept_connections, daemon=True).start()

    @property
    def connection_count(self):
        return len(self._sockets) // 2

    def stall_connections(self):
        self._stalled += self._sockets

    def close(self):
        for connection in [self._listener, *self._sockets]:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            connection.close()

    def _accept_connections(self):
        with contextlib.suppress(OSError):
            while True:
                pair = [self._listener.accept()[0], socket.create_connection(("127.0.0.1", self._target_port))]
                self._sockets += pair
                for ends in (pair, pair[::-1]):
                    threading.Thread(target=self._forward_bytes, args=ends, daemon=True).start()

    def _forward_bytes(self, source, target):
        with contextlib.suppress(OSError):
            while (data := source.recv(65536)) and source not in self._stalled:
                if self.stall_after and self.stall_after in data:
                    self.stall_after = None
                    self._stalled += [source, target]
                target.sendall(data)


@pytest.fixture
def proxy(postgres, postgres_url):
    with contextlib.closing(StallingProxy(postgres.port)) as proxy:
        proxy.url = postgres_url.replace(f":{postgres.port}/", f":{proxy.port}/")
        yield proxy


@pytest.mark.slow
@pytest.mark.parametrize("statement", [b"BEGIN", b"UPDATE session_router_replicas"], ids=["idle", "holding_a_lock"])
async def test_replica_keeps_its_sessions_when_a_connection_stalls(sim, client, proxy, postgres_url, statement):
    async with Service(Router(), client, store=proxy.url, lease=5, park_after=60) as service:
        await service.add(sim.session().id)
        await wait_until(lambda: sim.streams)
        await anyio.sleep(1.5)  # the first sweep, after which only the lease's connection is in use
        proxy.stall_after = statement
        await anyio.sleep(5)
        assert proxy.connection_count == 3
        assert service.health().ok
        assert execute_sql(postgres_url, "SELECT epoch FROM session_router_sessions") == [(1,)]


@pytest.mark.slow
async def test_running_tool_keeps_its_claim_when_its_connection_stalls(sim, client, proxy, postgres_url):
    harness = StoreHarness(sim, client, proxy.url)
    query = f"SELECT lease_until FROM {RECORDS_TABLE}"
    async with harness.attach(harness.create_router(anyio.sleep_forever)):
        harness.emit_call()
        await harness.wait_for_starts()
        await anyio.sleep(0.5)
        proxy.stall_connections()
        lease_until = execute_sql(postgres_url, query)
        await wait_until(lambda: execute_sql(postgres_url, query) > lease_until, timeout=14)
