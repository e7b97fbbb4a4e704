"""Stores the history of a conversation that has an id, and locks it for one turn at a time."""

import contextlib
import secrets
from collections.abc import AsyncIterator
from functools import cache, partial
from typing import NamedTuple

import anyio
import msgspec

from .._dispatch.call_closures import get_progress_scope
from .._logging import Log
from .._store.databases import Database
from .._store.extensions import Schema, Transaction, run_in_savepoint
from .._store.records import RecordKey
from .._store.store import Store, get_backend
from ..errors import SessionError
from .identity import ClientIdentity, check_identity
from .message_cache import MessageCache
from .message_history import HistoryMetadata, MessageHistory, ThreadPosition
from .turn_runtime import get_record_scope

_HEADS_TABLE = "session_router_conversations"
_MESSAGES_TABLE = "session_router_conversation_messages"
_SCHEMA = Schema(
    "conversations",
    [
        [
            f"CREATE TABLE {_HEADS_TABLE} (id TEXT PRIMARY KEY, writer TEXT NOT NULL, version TEXT NOT NULL, "
            "head TEXT NOT NULL, saved_at DOUBLE PRECISION NOT NULL)",
            f"CREATE TABLE {_MESSAGES_TABLE} (id TEXT NOT NULL, place INTEGER NOT NULL, body TEXT NOT NULL, "
            "PRIMARY KEY (id, place))",
        ]
    ],
)
_RECORDS_TABLE = "session_router_records"
_NEVER_SAVED = ""


class _ConversationHead(msgspec.Struct):
    """The stored state of a conversation, other than its messages. `name` is the stored JSON key."""

    metadata: HistoryMetadata = msgspec.field(name="notes")
    position: ThreadPosition | None
    replay_reason: str = msgspec.field(name="lapse")
    position_age: float = msgspec.field(name="age")
    """Seconds since the thread was renewed, as of the save. Processes share only the database's clock."""
    generation: str = ""
    identity: ClientIdentity | None = None
    unmarked_count: int = 0


class _StoredRows(NamedTuple):
    writer: str
    version: str
    head: _ConversationHead | None
    """None if the history is unchanged or was never saved."""
    messages: list[bytes]


class HistoryStore:
    """Stores one row per message, so that a turn writes only what it adds."""

    def __init__(
        self,
        conversation_id: str,
        log: Log,
        identity: ClientIdentity,
        max_client_changes: int,
        message_cache: MessageCache,
    ) -> None:
        self._conversation_id = conversation_id
        self._log = log
        self._identity = identity
        self._max_client_changes = max_client_changes
        self._message_cache = message_cache
        self._writer = ""
        self._version: str | None = _NEVER_SAVED
        """The stored version that the in-memory history matches, or None after a write that may have failed."""
        self._was_stored = False

    @contextlib.asynccontextmanager
    async def hold_lock(self, store: Store) -> AsyncIterator[MessageHistory | None]:
        """Lock the conversation, fence out earlier writers, and yield what `load_history` would return."""
        log_wait_once = cache(partial(self._log.info, "waiting for another owner's turn to end"))
        key = RecordKey("conversations", self._conversation_id, "key")

        def read_rows(db: Database, holder: str) -> _StoredRows | BaseException:
            return run_in_savepoint(db, _SCHEMA, partial(self._read_rows, store, writer=holder))

        async with get_backend(store).hold_lock(key, read_rows, log_wait_once) as rows:
            self._writer = rows.writer
            try:
                yield self._build_history(store, rows)
            finally:
                self._writer = ""

    async def load_history(self, store: Store) -> MessageHistory | None:
        """Return the stored history, or None if it is unchanged."""
        return self._build_history(store, await store.transact(_SCHEMA, partial(self._read_rows, store)))

    def _read_rows(self, store: Store, tx: Transaction, writer: str = "") -> _StoredRows:
        conversation_id = self._conversation_id
        if writer:
            tx.execute(
                f"INSERT INTO {_HEADS_TABLE} VALUES (?, ?, ?, '', 0) ON CONFLICT (id) DO UPDATE SET writer = ?",
                [conversation_id, writer, _NEVER_SAVED, writer],
            )
        else:  # locks the row, so that the head and the messages have the same version
            tx.execute(f"UPDATE {_HEADS_TABLE} SET writer = writer WHERE id = ?", [conversation_id])
        row = tx.execute(
            f"SELECT version, head, {{now}} - saved_at FROM {_HEADS_TABLE} WHERE id = ?", [conversation_id]
        ).fetchone()
        version = row[0] if row else _NEVER_SAVED
        if version in (self._version, _NEVER_SAVED):
            return _StoredRows(writer, version, None, [])
        head = msgspec.json.decode(row[1], type=_ConversationHead)
        head.position_age += row[2]
        cached = self._message_cache.get_entry((store.name, conversation_id))
        if cached and cached.version == version:
            return _StoredRows(writer, version, head, list(cached.messages))
        bodies = tx.execute(f"SELECT body FROM {_MESSAGES_TABLE} WHERE id = ? ORDER BY place", [conversation_id])
        return _StoredRows(writer, version, head, [body.encode() for (body,) in bodies.fetchall()])

    def _build_history(self, store: Store, rows: _StoredRows) -> MessageHistory | None:
        _, version, head, messages = rows
        cache_key = (store.name, self._conversation_id)
        if (cached := self._message_cache.get_entry(cache_key)) and cached.version != version:
            self._message_cache.remove_entry(cache_key)
        if head and head.identity and head.identity != self._identity:
            check_identity(head.identity, self._identity, self._max_client_changes)
            head.position = None  # a thread belongs to one credential, and another proxy may ignore it
            head.replay_reason = "changed"
        self._version = version
        was_deleted = self._was_stored and self._version == _NEVER_SAVED
        self._was_stored = self._version != _NEVER_SAVED
        if head is None:
            return MessageHistory() if was_deleted else None
        return MessageHistory(
            messages=messages,
            metadata=head.metadata,
            position=head.position,
            renewed_at=anyio.current_time() - head.position_age,
            replay_reason=head.replay_reason,
            saved_count=len(messages),
            generation=head.generation,
            unmarked_count=head.unmarked_count,
        )

    async def save_history(self, store: Store, history: MessageHistory) -> None:
        conversation_id = self._conversation_id
        writer = self._writer
        version = secrets.token_hex(16)
        start_index = history.saved_count
        head = msgspec.json.encode(
            _ConversationHead(
                metadata=history.metadata,
                position=history.position,
                replay_reason=history.replay_reason,
                position_age=anyio.current_time() - history.renewed_at,
                generation=history.generation,
                identity=self._identity,
                unmarked_count=history.unmarked_count,
            )
        ).decode()
        messages = tuple(history.messages)
        new_messages = messages[start_index:]

        def write_rows(tx: Transaction) -> None:
            if not tx.execute(
                f"UPDATE {_HEADS_TABLE} SET version = ?, head = ?, saved_at = {{now}} WHERE id = ? AND writer = ?",
                [version, head, conversation_id, writer],
            ).rowcount:
                raise SessionError("Another process took this conversation over while this one was stalled.")
            if tx.execute(
                f"DELETE FROM {_MESSAGES_TABLE} WHERE id = ? AND place >= ?", [conversation_id, start_index]
            ).rowcount:
                tx.scrub()
            for index, body in enumerate(new_messages, start_index):
                tx.execute(f"INSERT INTO {_MESSAGES_TABLE} VALUES (?, ?, ?)", [conversation_id, index, body.decode()])

        previous_version = self._version
        self._version = None
        with anyio.CancelScope(shield=True):
            await store.transact(_SCHEMA, write_rows, durable=True)
        self._version = version
        self._was_stored = True
        history.saved_count = start_index + len(new_messages)
        self._message_cache.put_messages(
            (store.name, conversation_id), version, messages, previous_version, start_index
        )

    async def delete_history(self, store: Store) -> None:
        def delete_rows(tx: Transaction) -> None:
            for table in _HEADS_TABLE, _MESSAGES_TABLE:
                tx.execute(f"DELETE FROM {table} WHERE id = ?", [self._conversation_id])
            _delete_records(tx, self._conversation_id)
            tx.scrub()

        self._version = None
        self._message_cache.remove_entry((store.name, self._conversation_id))
        await store.transact(_SCHEMA, delete_rows, durable=True)


async def delete_call_records(store: Store, conversation_id: str) -> None:
    """Delete the decisions, results and business keys of a conversation that has no stored history."""
    await store.transact(_SCHEMA, lambda tx: _delete_records(tx, conversation_id), durable=True)


def _delete_records(tx: Transaction, conversation_id: str) -> None:
    scope = get_record_scope(conversation_id)
    if tx.execute(f"DELETE FROM {_RECORDS_TABLE} WHERE scope IN (?, ?)", [scope, get_progress_scope(scope)]).rowcount:
        tx.scrub()
