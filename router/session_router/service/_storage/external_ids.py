"""Maps each external id to its session, and lets one caller at a time create that session."""

import secrets
from typing import NamedTuple

from attrs import frozen

from ..._store.extensions import Schema, Transaction, include_schema
from .idempotency_keys import IdempotencyKeyTable
from .session_table import OutcomeUse, RoutingState, SessionTable

EXTERNAL_IDS = "session_router_external_ids"
# session       The current session, or empty before the first one is created.
# token         Marks the next session's create requests. Empty unless a creation has started and not finished.
# holder        The call that is creating the session, until `lease_until`.
# attempted_at  The time of the first create request with `token`.
EXTERNAL_ID_SCHEMA = Schema(
    "external_ids",
    [
        [
            f"""
            CREATE TABLE {EXTERNAL_IDS} (
                service TEXT NOT NULL,
                id TEXT NOT NULL,
                session TEXT NOT NULL DEFAULT '',
                token TEXT NOT NULL DEFAULT '',
                holder TEXT NOT NULL DEFAULT '',
                lease_until DOUBLE PRECISION NOT NULL DEFAULT 0,
                attempted_at DOUBLE PRECISION,
                PRIMARY KEY (service, id)
            )
            """,
            f"CREATE INDEX {EXTERNAL_IDS}_session ON {EXTERNAL_IDS} (service, session)",
        ]
    ],
)


class CreationClaim(NamedTuple):
    token: str
    attempt_age: float | None
    """Seconds since an earlier holder first sent a create request, which may have been accepted."""


@frozen
class ExternalIdRow:
    """The queries of one `get_or_create_session` call."""

    _sessions: SessionTable
    external_id: str
    _lease: float
    _holder: str

    def get_session(self, tx: Transaction) -> tuple[str, RoutingState]:
        """Return the id of the current session, which is empty if there is none, and its state."""
        include_schema(tx, EXTERNAL_ID_SCHEMA)
        row = tx.execute(f"SELECT session FROM {EXTERNAL_IDS} WHERE service = ? AND id = ?", self._key).fetchone()
        session_id = row[0] if row else ""
        return session_id, self._sessions.get_state(tx, session_id)

    def claim_creation(self, tx: Transaction, previous_session_id: str) -> CreationClaim | None:
        """Return None if another call holds the claim, or has already replaced `previous_session_id`."""
        include_schema(tx, EXTERNAL_ID_SCHEMA)
        tx.execute(f"INSERT INTO {EXTERNAL_IDS} (service, id) VALUES (?, ?) ON CONFLICT DO NOTHING", self._key)
        rows = tx.execute(
            f"UPDATE {EXTERNAL_IDS} SET holder = ?, lease_until = {{now}} + ?, token = coalesce(nullif(token, ''), ?) "
            "WHERE service = ? AND id = ? AND session = ? AND (holder = ? OR lease_until < {now}) "
            "RETURNING token, {now} - attempted_at",
            [self._holder, self._lease, secrets.token_hex(16), *self._key, previous_session_id, self._holder],
        ).fetchall()
        return CreationClaim(*rows[0]) if rows else None

    def renew_claim(self, tx: Transaction) -> bool:
        return self._update_claim(tx, "lease_until = {now} + ?", self._lease)

    def record_attempt(self, tx: Transaction) -> bool:
        """Record that a create request may be in flight. Return False if the claim is lost."""
        return self.renew_claim(tx) and self._update_claim(tx, "attempted_at = coalesce(attempted_at, {now})")

    def release_claim(self, tx: Transaction, *, is_unused: bool) -> None:
        """`is_unused` means that no session has the token, so that the next holder need not search for one."""
        self._update_claim(tx, "holder = '', lease_until = 0" + (", attempted_at = NULL" if is_unused else ""))

    def publish_session(
        self, tx: Transaction, token: str, previous_session_id: str, session_id: str, first_message: str | None
    ) -> str:
        """Make `session_id` current and add it, unless another call was first. Return the current session's id."""
        cursor = tx.execute(
            f"UPDATE {EXTERNAL_IDS} SET session = ?, token = '', holder = '', lease_until = 0, attempted_at = NULL "
            "WHERE service = ? AND id = ? AND token = ?",
            [session_id, *self._key, token],
        )
        if not cursor.rowcount:
            return self.get_session(tx)[0]
        self._sessions.add_session(tx, session_id)
        if previous_session_id:
            IdempotencyKeyTable(self._sessions).copy_keys(tx, previous_session_id, session_id)
        if first_message is not None:
            self._sessions.enqueue_message(tx, session_id, token, first_message, OutcomeUse.NONE)
        return session_id

    @property
    def _key(self) -> list[str]:
        return [self._sessions.service, self.external_id]

    def _update_claim(self, tx: Transaction, assignments: str, *values: object) -> bool:
        update = f"UPDATE {EXTERNAL_IDS} SET {assignments} WHERE service = ? AND id = ? AND holder = ?"
        return tx.execute(update, [*values, *self._key, self._holder]).rowcount > 0


def forget_external_id(tx: Transaction, sessions: SessionTable, session_id: str) -> None:
    """Delete the mapping to `session_id`, unless its replacement is being created."""
    include_schema(tx, EXTERNAL_ID_SCHEMA)
    tx.execute(
        f"DELETE FROM {EXTERNAL_IDS} WHERE service = ? AND session = ? AND token = ''", [sessions.service, session_id]
    )
