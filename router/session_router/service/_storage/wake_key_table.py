"""A service's queries on the wake keys of its parked sessions."""

from collections.abc import Mapping

from attrs import frozen

from ..._store.extensions import WAKE_KEY_SCHEMA, Transaction, include_schema
from ..._store.wake_keys import WAKE_KEYS
from .session_table import SESSIONS, FencingToken, SessionTable, format_values

_MAX_WAKES_PER_HEARTBEAT = 1000


@frozen
class WakeKeyTable:
    _sessions: SessionTable

    def register_keys(self, tx: Transaction, fencing_token: FencingToken, timeouts: Mapping[str, float]) -> None:
        """Replace the session's keys that are not due with those in `timeouts`, which maps each key to seconds."""
        include_schema(tx, WAKE_KEY_SCHEMA)
        if not self._sessions.lock_session(tx, fencing_token):
            return
        service = self._sessions.service
        session_id = fencing_token.session_id
        tx.execute(
            f"DELETE FROM {WAKE_KEYS} WHERE session = ? AND service = ? AND wake_at > {{now}}", [session_id, service]
        )
        for key, timeout in timeouts.items():
            tx.execute(
                f"INSERT INTO {WAKE_KEYS} VALUES (?, ?, ?, {{now}} + ?) "
                "ON CONFLICT (session, name) DO UPDATE SET service = excluded.service",
                [session_id, key, service, timeout],
            )

    def wake_due_sessions(self, tx: Transaction, lock_clause: str) -> None:
        """Wake each parked session that has a due key, and consume those keys."""
        include_schema(tx, WAKE_KEY_SCHEMA)
        due_keys = tx.execute(
            f"SELECT k.session, k.name FROM {WAKE_KEYS} AS k "
            f"JOIN {SESSIONS} AS s ON s.service = k.service AND s.id = k.session "
            "WHERE k.service = ? AND k.wake_at <= (SELECT {now}) AND s.state = 'parked' "
            f"LIMIT {_MAX_WAKES_PER_HEARTBEAT} {lock_clause}",
            [self._sessions.service],
        ).fetchall()
        if due_keys:
            values_sql, values = format_values(due_keys)
            tx.execute(f"DELETE FROM {WAKE_KEYS} WHERE (session, name) IN (VALUES {values_sql})", values)
            self._sessions.wake_sessions(tx, {session_id for session_id, _ in due_keys})

    def prune_keys(self, tx: Transaction) -> None:
        """Delete the keys of the sessions that have ended or were removed."""
        include_schema(tx, WAKE_KEY_SCHEMA)
        tx.execute(
            f"DELETE FROM {WAKE_KEYS} AS k WHERE service = ? AND NOT EXISTS (SELECT 1 FROM {SESSIONS} AS s "
            "WHERE s.service = k.service AND s.id = k.session AND s.state IN ('live', 'parked'))",
            [self._sessions.service],
        )
