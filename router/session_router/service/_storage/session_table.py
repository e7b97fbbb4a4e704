"""The service's schema and queries. Every statement is idempotent, because a commit's response can be lost."""

from collections.abc import Collection, Sequence
from enum import IntEnum, StrEnum
from typing import NamedTuple

from attrs import frozen

from ..._store.extensions import Schema, Transaction

_ENDED_RETENTION_SECONDS = 7 * 86400.0
NOT_FOUND_MARKER = "gone"
"""The marker of a session for which the API returns 404."""
SUSPENDED_MARKER_PREFIX = "suspended:"
"""Starts the marker of a session that is parked with open calls.

An earlier release does not consume wake keys. To its sweep the marker has changed, so it routes the session again.
"""

REPLICAS = "session_router_replicas"
SESSIONS = "session_router_sessions"
MESSAGES = "session_router_letters"
PROGRESS = "session_router_seen"
IS_PENDING = "(body IS NOT NULL OR awaited = 1 OR refusal IS NOT NULL)"
"""Matches a message that is unsent, or whose outcome or rejection no caller has read yet."""

# Released stores fix the column names. These differ from the Python names, or are not self-explanatory:
#
# REPLICAS  willing_until  Until then, the replica counts when the sessions are divided among the replicas.
# SESSIONS  epoch          Incremented by each claim, to fence the previous owner.
#           asked          requested_generation: incremented by each add, send, wake, poll request or removal.
#           noticed        received_generation: the last generation that the owner has read.
#           served         served_generation: the last generation that the owner has completed.
#           verdict        result: the encoded outcome or error.
#           marker         The digest of the session object when the session was parked.
# MESSAGES  place          The sort key: the requested_generation at which the message was queued.
#           body           The events to send. NULL once the message is sent, rejected or withdrawn.
#           awaited        An OutcomeUse.
#           alike          duplicate_count: see QueuedMessage.
#           patience       post_timeout: see QueuedMessage.
#           event          event_id: the id that the API assigned to the message.
#           refusal        rejection: the encoded error with which the message was rejected.
# PROGRESS  names          The row's position, if any, then dispatched_keys, separated by spaces: see StoredProgress.
SCHEMA = Schema(
    "service",
    [
        [
            f"""
            CREATE TABLE {REPLICAS} (
                id TEXT PRIMARY KEY,
                service TEXT NOT NULL,
                lease_until DOUBLE PRECISION NOT NULL,
                willing_until DOUBLE PRECISION NOT NULL
            )
            """,
            f"""
            CREATE TABLE {SESSIONS} (
                service TEXT NOT NULL,
                id TEXT NOT NULL,
                state TEXT NOT NULL DEFAULT 'live',
                owner TEXT,
                epoch BIGINT NOT NULL DEFAULT 0,
                asked BIGINT NOT NULL DEFAULT 1,
                noticed BIGINT NOT NULL DEFAULT 0,
                served BIGINT NOT NULL DEFAULT 0,
                verdict TEXT,
                marker TEXT NOT NULL DEFAULT '',
                changed_at DOUBLE PRECISION NOT NULL DEFAULT 0,
                PRIMARY KEY (service, id)
            )
            """,
            # Partial indexes, so that parked sessions add no cost to a heartbeat.
            f"CREATE INDEX {SESSIONS}_live ON {SESSIONS} (service, owner) WHERE state = 'live'",
            f"CREATE INDEX {SESSIONS}_owned ON {SESSIONS} (owner) WHERE owner IS NOT NULL",
            f"CREATE INDEX {SESSIONS}_news ON {SESSIONS} (owner) WHERE noticed < asked",
            f"""
            CREATE TABLE {MESSAGES} (
                id TEXT PRIMARY KEY,
                service TEXT NOT NULL,
                session TEXT NOT NULL,
                place BIGINT NOT NULL,
                body TEXT,
                awaited INTEGER NOT NULL,
                alike INTEGER,
                patience DOUBLE PRECISION NOT NULL DEFAULT 0,
                event TEXT NOT NULL DEFAULT '',
                refusal TEXT,
                outcome TEXT
            )
            """,
            f"CREATE INDEX {MESSAGES}_session ON {MESSAGES} (service, session)",
            f"CREATE INDEX {MESSAGES}_open ON {MESSAGES} (service, session) WHERE {IS_PENDING}",
            f"CREATE TABLE {PROGRESS} (service TEXT NOT NULL, session TEXT NOT NULL, names TEXT NOT NULL)",
            f"CREATE INDEX {PROGRESS}_session ON {PROGRESS} (service, session)",
        ]
    ],
)


class RoutingState(StrEnum):
    LIVE = "live"
    PARKED = "parked"
    ENDED = "ended"
    REMOVED = "removed"
    """The row is deleted once its owner has released it."""


class OutcomeUse(IntEnum):
    """Why the owner stores the outcome of a message's turn."""

    NONE = 0
    AWAITED = 1
    """A `run` call waits for it."""
    RETAINED = 2
    """No call waits for it, but one may repeat the message's idempotency key."""


def format_position(epoch: int, key_count: int) -> str:
    """Return the sortable position of an owner's `key_count`-th key. No key starts with "p": they are hexadecimal."""
    return f"p{epoch:012}{key_count:012}"


FIRST_POSITION = format_position(0, 0)


class FencingToken(NamedTuple):
    """Identifies one period of ownership of a session. A write with an outdated token has no effect."""

    session_id: str
    owner: str
    epoch: int


class QueuedMessage(NamedTuple):
    """A stored message that the session's owner has yet to send."""

    id: str
    body: str
    duplicate_count: int | None
    """The number of equal messages that the session had before this one. None unless a POST may have been sent."""
    post_timeout: float
    """The timeout of the last POST, in seconds."""
    outcome_use: int
    queue_index: int

    @property
    def is_awaited(self) -> bool:
        return self.outcome_use == OutcomeUse.AWAITED


def format_placeholders(values: Collection[object]) -> str:
    return ", ".join("?" * len(values))


def format_values(values: Sequence[Sequence[object]]) -> tuple[str, list[object]]:
    """Return the SQL and the parameters of a VALUES list."""
    return ", ".join(f"({format_placeholders(row)})" for row in values), [value for row in values for value in row]


class MessageStatus(NamedTuple):
    """The delivery status of a stored message."""

    is_unsent: bool
    outcome_use: int
    rejection: str | None
    outcome: str | None


class SessionRow(NamedTuple):
    """A session's stored state, as a heartbeat reads it for waiting callers."""

    state: RoutingState
    result: str | None
    """The encoded outcome or error. None until the owner has served the requested generation."""
    has_owner: bool
    message_statuses: dict[str, MessageStatus]
    """The statuses of the pending messages by id, in queue order."""
    transient_error: str | None = None
    """The transient error that the owner is retrying."""


@frozen
class SessionTable:
    """The queries on one service's sessions and their messages."""

    base_url: str
    name: str

    @property
    def service(self) -> str:
        """The value of the `service` column. It has the base URL, so that a simulator run claims no real session."""
        return f"{self.base_url} {self.name}"

    def add_session(self, tx: Transaction, session_id: str) -> None:
        tx.execute(
            f"INSERT INTO {SESSIONS} (service, id) VALUES (?, ?) "
            f"ON CONFLICT (service, id) DO UPDATE SET state = 'live', asked = {SESSIONS}.asked + 1",
            [self.service, session_id],
        )

    def remove_session(self, tx: Transaction, session_id: str) -> None:
        parameters = [self.service, session_id]
        tx.execute(
            f"UPDATE {SESSIONS} SET state = 'removed', asked = asked + 1 WHERE service = ? AND id = ?", parameters
        )
        tx.execute(f"DELETE FROM {MESSAGES} WHERE service = ? AND session = ?", parameters)
        self.delete_sessions(tx, "id = ?", session_id)
        tx.scrub()

    def delete_sessions(self, tx: Transaction, where: str, *values: object) -> None:
        """Delete the unowned sessions that match `where`, with their messages and progress."""
        cursor = tx.execute(
            f"DELETE FROM {SESSIONS} WHERE service = ? AND owner IS NULL AND {where} RETURNING id",
            [self.service, *values],
        )
        for (session_id,) in cursor.fetchall():
            for table in (MESSAGES, PROGRESS):
                tx.execute(f"DELETE FROM {table} WHERE service = ? AND session = ?", [self.service, session_id])

    def prune_sessions(self, tx: Transaction) -> None:
        condition = "state = 'removed' OR ((state = 'ended' OR (state = 'parked' AND marker = ?)) AND changed_at < ?)"
        self.delete_sessions(tx, f"({condition})", NOT_FOUND_MARKER, tx.now() - _ENDED_RETENTION_SECONDS)

    def wake_sessions(self, tx: Transaction, session_ids: Collection[str]) -> bool:
        cursor = tx.execute(
            f"UPDATE {SESSIONS} SET state = 'live', asked = asked + 1 "
            f"WHERE service = ? AND id IN ({format_placeholders(session_ids)}) AND state IN ('live', 'parked')",
            [self.service, *session_ids],
        )
        return cursor.rowcount > 0

    def request_poll(self, tx: Transaction, session_id: str) -> None:
        """Make the owner list the history, unless the session has a result or an unread generation."""
        tx.execute(
            f"UPDATE {SESSIONS} SET asked = asked + 1 "
            "WHERE service = ? AND id = ? AND state = 'live' AND verdict IS NULL AND noticed = asked",
            [self.service, session_id],
        )

    def get_state(self, tx: Transaction, session_id: str) -> RoutingState:
        query = f"SELECT state FROM {SESSIONS} WHERE service = ? AND id = ?"
        row = tx.execute(query, [self.service, session_id]).fetchone()
        return RoutingState(row[0]) if row else RoutingState.REMOVED

    def count_sessions(self, tx: Transaction) -> dict[str, int]:
        query = f"SELECT state, count(*) FROM {SESSIONS} WHERE service = ? GROUP BY state"
        state_counts = dict(tx.execute(query, [self.service]).fetchall())
        return {state.value: state_counts.get(state, 0) for state in RoutingState if state is not RoutingState.REMOVED}

    def get_markers(self, tx: Transaction) -> dict[str, str]:
        """Return the marker of each parked session by id."""
        query = f"SELECT id, marker FROM {SESSIONS} WHERE service = ? AND state = 'parked'"
        return dict(tx.execute(query, [self.service]).fetchall())

    def enqueue_message(
        self, tx: Transaction, session_id: str, message_id: str, body: str, outcome_use: OutcomeUse
    ) -> RoutingState:
        """Queue a message and return the session's state. The message is queued only if that is LIVE."""
        if tx.execute(f"SELECT 1 FROM {MESSAGES} WHERE id = ?", [message_id]).fetchone():
            return RoutingState.LIVE
        row = tx.execute(
            f"UPDATE {SESSIONS} SET state = 'live', asked = asked + 1 "
            "WHERE service = ? AND id = ? AND state IN ('live', 'parked') RETURNING asked",
            [self.service, session_id],
        ).fetchall()
        if not row:
            return RoutingState.ENDED if self.get_state(tx, session_id) is RoutingState.ENDED else RoutingState.REMOVED
        tx.execute(
            f"INSERT INTO {MESSAGES} (id, service, session, place, body, awaited) VALUES (?, ?, ?, ?, ?, ?)",
            [message_id, self.service, session_id, *row[0], body, int(outcome_use)],
        )
        return RoutingState.LIVE

    def list_queued_messages(self, tx: Transaction, session_id: str) -> list[QueuedMessage]:
        cursor = tx.execute(
            f"SELECT id, body, alike, patience, awaited, place FROM {MESSAGES} "
            "WHERE service = ? AND session = ? AND body IS NOT NULL ORDER BY place",
            [self.service, session_id],
        )
        return [QueuedMessage(*row) for row in cursor.fetchall()]

    def get_awaited_event_ids(self, tx: Transaction, session_id: str) -> dict[str, str]:
        """Return the event id of each sent message whose outcome must be stored, by message id."""
        cursor = tx.execute(
            f"SELECT id, event FROM {MESSAGES} WHERE service = ? AND session = ? "
            "AND awaited <> 0 AND body IS NULL AND refusal IS NULL AND outcome IS NULL",
            [self.service, session_id],
        )
        return dict(cursor.fetchall())

    def get_last_message_index(self, tx: Transaction, session_id: str) -> int:
        """Return an index that only the messages that are queued later exceed."""
        query = f"SELECT asked FROM {SESSIONS} WHERE service = ? AND id = ?"
        row = tx.execute(query, [self.service, session_id]).fetchone()
        return int(row[0]) if row else 0

    def get_last_event_id(self, tx: Transaction, session_id: str) -> str:
        """Return the event id of the last sent message, or an empty string."""
        query = f"SELECT event FROM {MESSAGES} WHERE service = ? AND session = ? AND event <> '' ORDER BY place DESC"
        row = tx.execute(f"{query} LIMIT 1", [self.service, session_id]).fetchone()
        return str(row[0]) if row else ""

    def record_attempt(
        self,
        tx: Transaction,
        fencing_token: FencingToken,
        message_id: str,
        duplicate_count: int | None,
        post_timeout: float,
    ) -> bool:
        """Record that a POST of the message may be in flight or, if `duplicate_count` is None, that none was accepted.

        Return False if the message is no longer queued or `fencing_token` is outdated.
        """
        update = f"UPDATE {MESSAGES} SET alike = ?, patience = ? WHERE id = ? AND body IS NOT NULL"
        return (
            self.lock_session(tx, fencing_token)
            and tx.execute(update, [duplicate_count, post_timeout, message_id]).rowcount > 0
        )

    def complete_message(
        self,
        tx: Transaction,
        fencing_token: FencingToken,
        message_id: str,
        event_id: str = "",
        rejection: str | None = None,
    ) -> None:
        if self.lock_session(tx, fencing_token):
            # The row is kept, so that a retry of `enqueue_message` does not insert it again.
            update = f"UPDATE {MESSAGES} SET body = NULL, event = ?, refusal = ? WHERE id = ? AND body IS NOT NULL"
            tx.execute(update, [event_id, rejection, message_id])
            tx.scrub()

    def consume_message(self, tx: Transaction, fencing_token: FencingToken, message_id: str, event_id: str) -> bool:
        """Complete a message that answers a deferred call. Return False as `record_attempt` does.

        It has no event of its own, so `event_id` is that of the input whose turn it continues.
        """
        is_queued = self.record_attempt(tx, fencing_token, message_id, 0, 0)  # so that it cannot be withdrawn
        if is_queued:
            self.complete_message(tx, fencing_token, message_id, event_id)
        return is_queued

    def withdraw_message(self, tx: Transaction, message_id: str) -> bool:
        """Dequeue a message. Return False if a POST of it may have been sent."""
        tx.scrub()
        update = f"UPDATE {MESSAGES} SET body = NULL, awaited = 0 WHERE id = ? AND alike IS NULL"
        return tx.execute(update, [message_id]).rowcount > 0

    def stop_awaiting(self, tx: Transaction, message_id: str, read_rejection: str | None) -> None:
        """Erase a message's outcome, and its rejection if that equals `read_rejection`. Others are kept for `wait`."""
        update = f"UPDATE {MESSAGES} SET awaited = 0, outcome = NULL, refusal = nullif(refusal, ?) WHERE id = ?"
        tx.execute(update, [read_rejection, message_id])
        tx.scrub()

    def retain_outcome(self, tx: Transaction, message_id: str) -> None:
        """Stop awaiting a message, but keep its outcome."""
        update = f"UPDATE {MESSAGES} SET awaited = {OutcomeUse.RETAINED} WHERE id = ? AND awaited = 1"
        tx.execute(update, [message_id])

    def lock_row(self, tx: Transaction, session_id: str) -> None:
        """Lock the session's row until the commit, whichever replica owns it."""
        tx.execute(f"UPDATE {SESSIONS} SET epoch = epoch WHERE service = ? AND id = ?", [self.service, session_id])

    def lock_session(self, tx: Transaction, fencing_token: FencingToken) -> bool:
        """Lock the session's row until the commit. Return False if `fencing_token` is outdated."""
        query = f"UPDATE {SESSIONS} SET epoch = epoch WHERE service = ? AND id = ? AND owner = ? AND epoch = ?"
        return tx.execute(query, [self.service, *fencing_token]).rowcount > 0
