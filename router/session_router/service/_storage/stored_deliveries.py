"""Stores the outcomes that `on_finish` handlers with `max_attempts` have yet to process, and counts their attempts."""

from ..._core.outcomes import Outcome
from ..._dispatch.finish_retries import Delivery
from ..._handler_api.output_tool import OutputTool, restore_output
from ..._store.extensions import Schema, Transaction
from ..._store.store import Store, get_backend
from ...errors import StoreError
from . import outcome_codec
from .session_table import SESSIONS, FencingToken, SessionTable

DELIVERIES = "session_router_finish_deliveries"
_COMPLETED_RETENTION_SECONDS = 86400.0
"""A completed row stops the next owner from starting again, if a crash lost the outcome's dispatched key."""
_SESSION_FILTER = "service = ? AND session = ?"

# The database deletes the rows with their session, so that a release without this table deletes them too.
_CREATE_TABLE = f"""
    CREATE TABLE {DELIVERIES} (
        service TEXT NOT NULL,
        session TEXT NOT NULL,
        handler TEXT NOT NULL,
        outcome_key TEXT NOT NULL,
        position BIGINT NOT NULL,
        attempt_count INTEGER NOT NULL,
        outcome TEXT,
        completed_at DOUBLE PRECISION,
        PRIMARY KEY (service, session, handler, outcome_key),
        FOREIGN KEY (service, session) REFERENCES {SESSIONS} (service, id) ON DELETE CASCADE
    )
"""
_CREATE_TRIGGER = f"""
    CREATE TRIGGER {DELIVERIES}_delete AFTER DELETE ON {SESSIONS} BEGIN
        DELETE FROM {DELIVERIES} WHERE service = old.service AND session = old.id;
    END
"""
_POSTGRESQL_SCHEMA = Schema("finish_deliveries", [[_CREATE_TABLE]])
_SQLITE_SCHEMA = Schema("finish_deliveries", [[_CREATE_TABLE, _CREATE_TRIGGER]])  # foreign keys are off by default


class StoredDeliveries:
    """Implements `DeliveryStore` for the owner of a session. The service's own tables must already exist."""

    def __init__(self, store: Store, table: SessionTable, fencing_token: FencingToken) -> None:
        self._store = store
        self._table = table
        self._fencing_token = fencing_token
        self._schema = _POSTGRESQL_SCHEMA if get_backend(store).is_remote else _SQLITE_SCHEMA
        self._key = [table.service, fencing_token.session_id]
        self.inherited_deliveries: list[Delivery] = []

    async def load_deliveries(self, output_tool: OutputTool | None) -> None:
        query = (
            f"SELECT handler, attempt_count, outcome FROM {DELIVERIES} "
            f"WHERE {_SESSION_FILTER} AND outcome IS NOT NULL ORDER BY position"
        )
        rows = await self._store.transact(self._schema, lambda tx: tx.execute(query, self._key).fetchall())
        for handler_key, attempt_count, outcome_json in rows:
            outcome = outcome_codec.decode_result(outcome_json)
            assert isinstance(outcome, Outcome)
            self.inherited_deliveries.append(Delivery(handler_key, restore_output(outcome, output_tool), attempt_count))

    async def save_delivery(self, delivery: Delivery) -> bool:
        upsert = (
            f"INSERT INTO {DELIVERIES} AS d (service, session, handler, outcome_key, attempt_count, outcome, position) "
            f"VALUES (?, ?, ?, ?, ?, ?, (SELECT coalesce(max(position), 0) + 1 FROM {DELIVERIES} "
            f"WHERE {_SESSION_FILTER})) ON CONFLICT (service, session, handler, outcome_key) "
            "DO UPDATE SET attempt_count = excluded.attempt_count WHERE d.outcome IS NOT NULL"
        )
        outcome_json = outcome_codec.encode_result(delivery.outcome)

        def write_row(tx: Transaction) -> bool:
            if not self._table.lock_session(tx, self._fencing_token):
                raise StoreError("Another replica owns the session.")  # so that the outcome stays undispatched
            values = [*self._get_row_key(delivery), delivery.attempt_count, outcome_json, *self._key]
            return tx.execute(upsert, values).rowcount > 0

        return await self._store.transact(self._schema, write_row, durable=True)

    async def complete_delivery(self, delivery: Delivery) -> None:
        """It needs no fencing: an attempt that outlasts the handover has still processed the outcome."""

        def write_rows(tx: Transaction) -> None:
            tx.execute(
                f"UPDATE {DELIVERIES} SET outcome = NULL, completed_at = {{now}} "
                f"WHERE {_SESSION_FILTER} AND handler = ? AND outcome_key = ?",
                self._get_row_key(delivery),
            )
            tx.execute(
                f"DELETE FROM {DELIVERIES} WHERE {_SESSION_FILTER} AND completed_at < {{now}} - ?",
                [*self._key, _COMPLETED_RETENTION_SECONDS],
            )
            tx.scrub()

        await self._store.transact(self._schema, write_rows)

    def _get_row_key(self, delivery: Delivery) -> list[str]:
        return [*self._key, delivery.handler_key, delivery.outcome._key]
