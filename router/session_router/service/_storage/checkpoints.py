"""Stores each session's latest checkpoint. It is a cache: without it, an attach lists the whole history."""

import hashlib
import json
from collections.abc import Collection, Mapping

import msgspec

from ..._core.checkpoint_types import VERSION
from ..._core.session_state import SessionState
from ..._core.state_checkpoint import StateCheckpoint, restore_state
from ..._core.turn_checkpoint import recover_text
from ..._logging import Log
from ..._store.extensions import Schema, Transaction
from ..._store.store import Store, get_backend
from ...errors import StoreError
from . import outcome_codec
from .dispatched_keys import FIRST_MARK, PositionMark
from .session_table import SESSIONS, FencingToken, SessionTable, format_placeholders, format_values
from .stored_progress import ProgressCheckpoint

CHECKPOINTS = "session_router_checkpoints"
MESSAGE_DIGESTS = "session_router_message_digests"
"""A row for each input event that a checkpoint covers. `QueuedMessage.duplicate_count` refers to the whole history."""

_INSERT_BATCH_SIZE = 1000
_SESSION_FILTER = "service = ? AND session = ?"
_DIGEST_COUNT = f"(SELECT count(*) FROM {MESSAGE_DIGESTS} WHERE {_SESSION_FILTER})"

# The database deletes the rows with their session, so that a release without checkpoints deletes them too.
_FOREIGN_KEY = f"FOREIGN KEY (service, session) REFERENCES {SESSIONS} (service, id) ON DELETE CASCADE"
_CREATE_TABLES = [
    f"""
    CREATE TABLE {CHECKPOINTS} (
        service TEXT NOT NULL,
        session TEXT NOT NULL,
        version INTEGER NOT NULL,
        has_tool_input INTEGER NOT NULL,
        checksum TEXT NOT NULL,
        data TEXT NOT NULL,
        digest_count BIGINT NOT NULL,
        PRIMARY KEY (service, session),
        {_FOREIGN_KEY}
    )
    """,
    f"""
    CREATE TABLE {MESSAGE_DIGESTS} (
        service TEXT NOT NULL,
        session TEXT NOT NULL,
        digest TEXT NOT NULL,
        event TEXT NOT NULL,
        PRIMARY KEY (service, session, digest, event),
        {_FOREIGN_KEY}
    )
    """,
]
_CREATE_TRIGGER = f"""
    CREATE TRIGGER {CHECKPOINTS}_delete AFTER DELETE ON {SESSIONS} BEGIN
        DELETE FROM {CHECKPOINTS} WHERE service = old.service AND session = old.id;
        DELETE FROM {MESSAGE_DIGESTS} WHERE service = old.service AND session = old.id;
    END
"""
_POSTGRESQL_SCHEMA = Schema("checkpoints", [_CREATE_TABLES])
_SQLITE_SCHEMA = Schema("checkpoints", [[*_CREATE_TABLES, _CREATE_TRIGGER]])  # foreign keys are off by default


class UncoveredKeys(msgspec.Struct, frozen=True):
    """Locates the dispatched keys of items that a checkpoint may not cover. The next owner loads no others."""

    after_position: str
    takeover_time: float | None = None
    """The Unix time of a takeover, while an event that the previous owner dispatched may still be unlisted."""
    marks: list[PositionMark] = msgspec.field(default_factory=lambda: [FIRST_MARK])
    """Oldest first. The keys of the events in the unverified period follow the first mark."""


class Checkpoint(msgspec.Struct, frozen=True):
    state: StateCheckpoint
    progress: ProgressCheckpoint
    final_epoch: int | None
    """The epoch of the owner that saved it, if that owner dispatched nothing afterwards."""
    uncovered_keys: UncoveredKeys


class CheckpointStore:
    """The checkpoint of one session. The service's own tables must already exist."""

    def __init__(self, store: Store, table: SessionTable, session_id: str) -> None:
        self._store = store
        self._schema = _POSTGRESQL_SCHEMA if get_backend(store).is_remote else _SQLITE_SCHEMA
        self._key = [table.service, session_id]
        self._log = Log(session=session_id)
        self._last_result: str | None = None

    async def load_checkpoint(self) -> Checkpoint | None:
        """Return None if the checkpoint is missing, unreadable, damaged or of another version."""
        query = (
            f"SELECT checksum, data, (SELECT verdict FROM {SESSIONS} WHERE service = c.service AND id = c.session) "
            f"FROM {CHECKPOINTS} AS c "
            f"WHERE {_SESSION_FILTER} AND version = ? AND digest_count = {_DIGEST_COUNT}"
        )
        try:
            row = await self._store.transact(
                self._schema, lambda tx: tx.execute(query, [*self._key, VERSION, *self._key]).fetchone()
            )
            if row is None:
                return None
            checksum, data, self._last_result = row
            if checksum != self._compute_checksum(data):
                raise ValueError("checksum mismatch")
            return msgspec.convert(json.loads(data), Checkpoint)
        except (StoreError, ValueError) as error:
            self._log.warning("could not load the checkpoint; listing the whole history", error=type(error).__name__)
            return None

    def restore_state(self, checkpoint: Checkpoint) -> SessionState:
        """Restore the loaded `checkpoint`. The messages that the session's stored outcome has need not be listed."""
        state = restore_state(checkpoint.state)
        recover_text(state.turn, outcome_codec.decode_messages(self._last_result or "{}"))
        return state

    async def save_checkpoint(
        self, fencing_token: FencingToken, checkpoint: Checkpoint, message_digests: Mapping[str, str]
    ) -> None:
        """Replace the checkpoint and add `message_digests`, by event id, unless the session has had a later owner."""
        # The standard encoder preserves the lone surrogates and large integers that tool input can contain.
        data = json.dumps(msgspec.to_builtins(checkpoint), separators=(",", ":"))
        calls = checkpoint.state.calls
        has_tool_input = bool(calls.open_calls or calls.unevaluated_calls)
        row = [*self._key, VERSION, int(has_tool_input), self._compute_checksum(data), data]
        digest_rows = [(*self._key, digest, event_id) for event_id, digest in message_digests.items()]

        def write_rows(tx: Transaction) -> None:
            if not self._lock_session(tx, fencing_token):
                return
            for start in range(0, len(digest_rows), _INSERT_BATCH_SIZE):
                values_sql, values = format_values(digest_rows[start : start + _INSERT_BATCH_SIZE])
                tx.execute(f"INSERT INTO {MESSAGE_DIGESTS} VALUES {values_sql} ON CONFLICT DO NOTHING", values)
            self._delete_row(tx)
            insert = f"INSERT INTO {CHECKPOINTS} VALUES ({format_placeholders(row)}, {_DIGEST_COUNT})"
            tx.execute(insert, [*row, *self._key])

        await self._store.transact(self._schema, write_rows)

    async def delete_checkpoint(self) -> None:
        await self._store.transact(self._schema, self._delete_row)

    async def list_message_ids(self, digest: str) -> list[str]:
        """Return the ids of the covered input events whose signature has `digest`, in no particular order."""
        query = f"SELECT event FROM {MESSAGE_DIGESTS} WHERE {_SESSION_FILTER} AND digest = ?"
        rows = await self._store.transact(self._schema, lambda tx: tx.execute(query, [*self._key, digest]).fetchall())
        return [event_id for (event_id,) in rows]

    async def covers_any_message(self, event_ids: Collection[str]) -> bool:
        """Whether a checkpoint has covered one of the input events with `event_ids`."""
        if not event_ids:
            return False
        query = (
            f"SELECT 1 FROM {MESSAGE_DIGESTS} WHERE {_SESSION_FILTER} AND event IN ({format_placeholders(event_ids)})"
        )
        values = [*self._key, *event_ids]
        return bool(await self._store.transact(self._schema, lambda tx: tx.execute(query, values).fetchall()))

    def _compute_checksum(self, data: object) -> str:
        return hashlib.sha256(repr((self._key, data)).encode()).hexdigest()

    def _lock_session(self, tx: Transaction, fencing_token: FencingToken) -> bool:
        """Lock the session's row. It may already be released, because parking does not wait for the checkpoint."""
        query = (
            f"UPDATE {SESSIONS} SET epoch = epoch "
            "WHERE service = ? AND id = ? AND (owner = ? OR owner IS NULL) AND epoch = ?"
        )
        return tx.execute(query, [*self._key, fencing_token.owner, fencing_token.epoch]).rowcount > 0

    def _delete_row(self, tx: Transaction) -> None:
        query = f"DELETE FROM {CHECKPOINTS} WHERE {_SESSION_FILTER} RETURNING has_tool_input"
        if any(has_tool_input for (has_tool_input,) in tx.execute(query, self._key).fetchall()):
            tx.scrub()


async def load_state(store: Store, table: SessionTable, session_id: str) -> SessionState | None:
    """Return the state for a passive `Attachment`, or None if the session has no usable checkpoint.

    The attachment dispatches only the events that the checkpoint does not cover, even with `replay`.
    """
    checkpoints = CheckpointStore(store, table, session_id)
    checkpoint = await checkpoints.load_checkpoint()
    return checkpoints.restore_state(checkpoint) if checkpoint else None
