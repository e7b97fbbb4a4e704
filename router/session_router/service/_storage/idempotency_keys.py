"""Maps each idempotency key of a session to the message that first used it."""

import json
from typing import NamedTuple, Self

from attrs import frozen

from ..._core.digest import compute_sha256
from ..._handler_api.content import JsonObject
from ..._store.extensions import Schema, Transaction, include_schema
from ..._tracing import create_traced_id
from ...errors import IdempotencyError
from .session_table import MESSAGES, OutcomeUse, RoutingState, SessionTable

_KEY_LIFETIME = 7 * 86400.0
_MAX_KEY_LENGTH = 1000
KEYS = "session_router_idempotency_keys"
KEY_SCHEMA = Schema(
    "idempotency_keys",
    [
        [
            f"""
            CREATE TABLE {KEYS} (
                service TEXT NOT NULL,
                session TEXT NOT NULL,
                key_digest TEXT NOT NULL,
                content_digest TEXT NOT NULL,
                message TEXT NOT NULL,
                expires_at DOUBLE PRECISION NOT NULL,
                PRIMARY KEY (service, session, key_digest)
            )
            """,
            f"CREATE INDEX {KEYS}_expiry ON {KEYS} (service, expires_at)",
        ]
    ],
)


class KeyedMessage(NamedTuple):
    id: str
    session_id: str
    key_digest: str
    content_digest: str
    body: str
    outcome_use: OutcomeUse

    @classmethod
    def from_events(cls, session_id: str, key: str, events: list[JsonObject], outcome_use: OutcomeUse) -> Self:
        if not (isinstance(key, str) and key.strip() and len(key) <= _MAX_KEY_LENGTH):
            raise ValueError(f"idempotency_key must be a non-blank str of at most {_MAX_KEY_LENGTH:,} characters.")
        body = json.dumps(events)
        return cls(create_traced_id(), session_id, compute_sha256(key), compute_sha256(events), body, outcome_use)


class KeyHolder(NamedTuple):
    """The message that has a key. It belongs to an earlier session if that one was replaced."""

    message_id: str
    session_id: str
    outcome: str | None = None


@frozen
class IdempotencyKeyTable:
    _sessions: SessionTable

    def enqueue_once(self, tx: Transaction, message: KeyedMessage) -> KeyHolder | RoutingState:
        """Queue `message` unless another has its key. Return the session's state if it accepts no message."""
        include_schema(tx, KEY_SCHEMA)
        self._sessions.lock_row(tx, message.session_id)
        if holder := self._find_holder(tx, message):
            needs_outcome = message.outcome_use is OutcomeUse.AWAITED and not holder.outcome
            if needs_outcome and self._sessions.get_state(tx, holder.session_id) is RoutingState.PARKED:
                self._sessions.wake_sessions(tx, [holder.session_id])  # an earlier release may have parked it
            return holder
        state = self._sessions.enqueue_message(tx, message.session_id, message.id, message.body, message.outcome_use)
        if state is not RoutingState.LIVE:
            return state
        tx.execute(
            f"INSERT INTO {KEYS} VALUES (?, ?, ?, ?, ?, {{now}} + ?) ON CONFLICT (service, session, key_digest) "
            "DO UPDATE SET content_digest = excluded.content_digest, message = excluded.message, "
            "expires_at = excluded.expires_at",
            [
                self._sessions.service,
                message.session_id,
                message.key_digest,
                message.content_digest,
                message.id,
                _KEY_LIFETIME,
            ],
        )
        return KeyHolder(message.id, message.session_id)

    def copy_keys(self, tx: Transaction, previous_session_id: str, session_id: str) -> None:
        """Keep a replaced session's keys, so that a redelivery does not repeat its work in the new session."""
        include_schema(tx, KEY_SCHEMA)
        self._sessions.lock_row(tx, previous_session_id)
        tx.execute(
            f"INSERT INTO {KEYS} SELECT service, ?, key_digest, content_digest, message, expires_at FROM {KEYS} "
            "WHERE service = ? AND session = ? ON CONFLICT DO NOTHING",
            [session_id, self._sessions.service, previous_session_id],
        )

    def prune_keys(self, tx: Transaction) -> None:
        """Delete the expired keys and their outcomes. A key does not expire before its message has an outcome."""
        include_schema(tx, KEY_SCHEMA)
        cursor = tx.execute(
            f"DELETE FROM {KEYS} AS k WHERE service = ? AND expires_at < (SELECT {{now}}) AND NOT EXISTS "
            f"(SELECT 1 FROM {MESSAGES} AS m WHERE m.id = k.message AND m.refusal IS NULL AND m.outcome IS NULL "
            f"AND m.awaited <> {OutcomeUse.NONE}) RETURNING message",
            [self._sessions.service],
        )
        for (message_id,) in cursor.fetchall():
            self._sessions.stop_awaiting(tx, message_id, read_rejection=None)

    def _find_holder(self, tx: Transaction, message: KeyedMessage) -> KeyHolder | None:
        """Return None if the key is unused, or its message will never reach an agent."""
        row = tx.execute(
            f"SELECT k.content_digest, m.id, m.session, m.outcome FROM {KEYS} AS k "
            f"JOIN {MESSAGES} AS m ON m.id = k.message WHERE k.service = ? AND k.session = ? AND k.key_digest = ? "
            f"AND m.refusal IS NULL AND m.awaited <> {OutcomeUse.NONE}",
            [self._sessions.service, message.session_id, message.key_digest],
        ).fetchone()
        if row is None:
            return None
        content_digest, *fields = row
        holder = KeyHolder(*fields)
        if holder.session_id != message.session_id and self._sessions.withdraw_message(tx, holder.message_id):
            return None
        if content_digest != message.content_digest:
            raise IdempotencyError(
                f"idempotency_key was already used for another message to the session {holder.session_id}. "
                "Nothing was sent. Give each message its own key, and repeat a key only with the same content."
            )
        return holder
