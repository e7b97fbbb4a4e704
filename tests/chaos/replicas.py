"""In-process replicas that can be killed, and faults in their stored checkpoints."""

from contextvars import ContextVar

import anyio
import httpx

from session_router import Schema, Store, StoreError

_EMPTY_SCHEMA = Schema("chaos", [])
current_replica = ContextVar("current_replica", default=None)


class Replica(httpx.AsyncBaseTransport):
    """The state of one replica, and its transport. Once killed, it reaches neither the API nor the service's tables."""

    def __init__(self, transport):
        self._transport = transport
        self.service = None
        self.reader_tasks = None
        self.is_killed = False
        self.stop_requested = anyio.Event()

    async def handle_async_request(self, request):
        if self.is_killed:
            raise httpx.ConnectError("The replica was killed.", request=request)
        return await self._transport.handle_async_request(request)


class SharedStore(Store):
    """Rejects a killed replica's transactions, so that it neither releases its lease nor saves its progress."""

    async def transact(self, schema, work, *, durable=False):
        replica = current_replica.get()
        if replica and replica.is_killed:
            raise StoreError("The replica was killed.")
        return await super().transact(schema, work, durable=durable)


class CheckpointFaults:
    """Deletes, damages or rolls back the rows of each table that has "checkpoint" in its name."""

    def __init__(self, store, rng):
        self._store = store
        self._rng = rng
        self._snapshots = {}
        """Earlier contents of each table, by table name."""

    async def inject_fault(self):
        await self._store.transact(_EMPTY_SCHEMA, self._rewrite_tables)

    def _rewrite_tables(self, tx):
        query = "SELECT name FROM sqlite_master WHERE type = 'table' AND name LIKE '%checkpoint%' ORDER BY name"
        for (table_name,) in tx.execute(query).fetchall():
            if rows := tx.execute(f"SELECT * FROM {table_name}").fetchall():
                snapshots = self._snapshots.setdefault(table_name, [])
                snapshots.append(rows)
                tx.execute(f"DELETE FROM {table_name}")
                for row in self._select_faulty_rows(rows, snapshots):
                    tx.execute(f"INSERT INTO {table_name} VALUES ({', '.join('?' * len(row))})", row)

    def _select_faulty_rows(self, rows, snapshots):
        match self._rng.choice(["deleted", "damaged", "stale", "stale"]):
            case "deleted":
                return []
            case "damaged":
                return [self._damage_row(row) for row in rows]
        return self._rng.choice(snapshots)

    def _damage_row(self, row):
        """Truncate the row's longest value, or remove one character from it."""
        payload = max((value for value in row if isinstance(value, str | bytes)), key=len)
        index = int(self._rng.random() * len(payload))
        damaged_payload = payload[:index] + self._rng.choice([payload[:0], payload[index + 1 :]])
        return [damaged_payload if value is payload else value for value in row]
