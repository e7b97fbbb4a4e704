"""The stored deferrals. Each function is idempotent, so it can be repeated after a lost commit response.

A deferred call's result is the value of its record, as for any other call. Until it has one, `DEFERRED_HOLDER` holds
the record, so an earlier release waits for the value and never runs the tool. Every change locks that record first.
"""

import json
from collections.abc import Collection
from typing import NamedTuple

from .._core.calls import Call
from .._handler_api.content import JsonObject
from .._handler_api.deferrals import Defer, DeferralStatus, DeferredCall, OnMessage
from .._store.backend import Claim
from .._store.extensions import WAKE_KEY_SCHEMA, Schema, Transaction, include_schema
from .._store.records import CLOSED_RECORD_LIFETIME, DEFERRED_HOLDER, OPEN_RECORD_LIFETIME, RecordKey, get_holder_names
from .._store.wake_keys import WAKE_KEYS
from . import answers

DEFERRALS = "session_router_deferrals"
_RECORDS = "session_router_records"
_MATCHES_ROW = "scope = ? AND call_id = ? AND fingerprint = ?"
_MATCHES_RECORD = "scope = ? AND name = ? AND kind = ? AND fingerprint = ?"
_EXPIRED_TEXT = "The call timed out: it had no result after {:g} seconds. " + answers.TIMEOUT_UNKNOWN_TEXT

SCHEMA = Schema(
    "deferrals",
    [
        [
            f"""
            CREATE TABLE {DEFERRALS} (
                scope TEXT NOT NULL,
                call_id TEXT NOT NULL,
                fingerprint TEXT NOT NULL,
                origin TEXT NOT NULL,
                created_at DOUBLE PRECISION NOT NULL,
                deadline DOUBLE PRECISION NOT NULL,
                tool TEXT NOT NULL,
                thread_id TEXT NOT NULL,
                input TEXT NOT NULL,
                on_message TEXT NOT NULL,
                message_index BIGINT NOT NULL,
                key_scope TEXT NOT NULL,
                key_name TEXT NOT NULL,
                key_lifetime DOUBLE PRECISION NOT NULL,
                workspace TEXT,
                duplicate_of TEXT,
                status TEXT NOT NULL,
                answered_by TEXT NOT NULL,
                answer_id TEXT NOT NULL,
                is_taken INTEGER NOT NULL,
                PRIMARY KEY (scope, call_id, fingerprint)
            )
            """,
            f"CREATE INDEX {DEFERRALS}_origin ON {DEFERRALS} (origin, call_id)",
            f"CREATE INDEX {DEFERRALS}_deadline ON {DEFERRALS} (deadline)",
            f"CREATE INDEX {DEFERRALS}_pending ON {DEFERRALS} (created_at, call_id) WHERE status = 'pending'",
            f"CREATE INDEX {DEFERRALS}_key ON {DEFERRALS} (key_name) WHERE status = 'pending'",
        ]
    ],
)


class DeferralRow(NamedTuple):
    """A row of the table. An answer that precedes the tool's return inserts one without `tool`."""

    scope: str
    call_id: str
    fingerprint: str
    origin: str
    created_at: float
    deadline: float
    tool: str = ""
    thread_id: str = ""
    input: str = "{}"
    on_message: OnMessage = "queue"
    message_index: int = 0
    """The index of the last message in a service's queue when the tool started. Only later ones can answer."""
    key_scope: str = ""
    key_name: str = ""
    """The name of the business key's record, or an empty string."""
    key_lifetime: float = OPEN_RECORD_LIFETIME
    workspace: str | None = None
    duplicate_of: str | None = None
    status: DeferralStatus = "pending"
    answered_by: str = ""
    answer_id: str = ""
    is_taken: int = 0
    """Whether a process has read the result in order to send it."""

    @property
    def record_key(self) -> RecordKey:
        return RecordKey(self.scope, self.call_id, "result", self.fingerprint)

    @property
    def business_key(self) -> RecordKey:
        return RecordKey(self.key_scope, self.key_name, "key")

    @property
    def wake_key(self) -> str:
        return f"deferred {self.call_id!a}"[:200]

    def build_call(self) -> Call:
        return Call(id=self.call_id, name=self.tool, input=json.loads(self.input), thread_id=self.thread_id)

    def build_snapshot(self) -> DeferredCall:
        return DeferredCall(
            origin=self.origin,
            call=self.build_call(),
            status=self.status,
            by=self.answered_by,
            on_message=self.on_message,
            created_at=self.created_at,
            deadline=self.deadline,
            duplicate_of=self.duplicate_of,
            cursor=f"{self.created_at!r} {self.call_id}",
        )


def select_rows(tx: Transaction, condition: str, *values: object) -> list[DeferralRow]:
    return [DeferralRow(*row) for row in tx.execute(f"SELECT * FROM {DEFERRALS} WHERE {condition}", values).fetchall()]


def lock_row(tx: Transaction, key: RecordKey) -> tuple[DeferralRow | None, str | None]:
    """Lock the record `key` until the commit. Return its deferral, if it has one, and its value."""
    records = tx.execute(f"UPDATE {_RECORDS} SET overdue = overdue WHERE {_MATCHES_RECORD} RETURNING value", key)
    value = next((value for (value,) in records.fetchall()), None)
    return next(iter(select_rows(tx, _MATCHES_ROW, key.scope, key.name, key.fingerprint)), None), value


def find_started_call(tx: Transaction, origin: str, call_id: str) -> RecordKey | None:
    """Return the record of a call whose tool has started and has no result."""
    # The scope's prefix is unknown. The index on expiry limits the search to open records, which expire later.
    rows = tx.execute(
        f"SELECT scope, name, kind, fingerprint FROM {_RECORDS} "
        "WHERE expires_at > ? AND name = ? AND kind = 'result' AND value IS NULL AND closed = 0",
        [tx.now() + CLOSED_RECORD_LIFETIME, call_id],
    )
    return next((RecordKey(*row) for row in rows.fetchall() if row[0].partition(" ")[2] == origin), None)


def find_key_holder(tx: Transaction, business_key: RecordKey) -> DeferralRow | None:
    """Return the pending deferral whose tool ran with `business_key`."""
    condition = "status = 'pending' AND key_name = ? AND key_scope = ? AND duplicate_of IS NULL"
    return next(iter(select_rows(tx, condition, business_key.name, business_key.scope)), None)


def insert_row(tx: Transaction, row: DeferralRow) -> None:
    """Insert `row`, in place of an earlier one of its call, and delete the rows that are past their retention."""
    tx.execute(f"DELETE FROM {DEFERRALS} WHERE {_MATCHES_ROW}", row[:3])
    tx.execute(f"DELETE FROM {DEFERRALS} WHERE deadline < ?", [tx.now() - CLOSED_RECORD_LIFETIME])
    tx.execute(f"INSERT INTO {DEFERRALS} VALUES ({', '.join('?' * len(row))})", row)


def defer_call(tx: Transaction, row: DeferralRow, defer: Defer, claims: Collection[Claim]) -> None:
    """Save the deferral `row`, and transfer `claims` to it. The first of them is the call's own."""
    existing_row, value = lock_row(tx, row.record_key)
    if not all(_transfer_claim(tx, claim) or claim.key.kind == "key" for claim in claims):
        return  # this transaction is a repeat, or another process has taken the call over
    now = tx.now()
    row = row._replace(created_at=now, deadline=now + defer.timeout, on_message=defer.on_message)
    insert_row(tx, row)
    if tx.execute(f"SELECT 1 FROM {_RECORDS} WHERE {_MATCHES_RECORD} AND closed = 1", row.record_key).fetchone():
        cancel_deferrals(tx, row.scope, [row.call_id])
    elif value and existing_row:  # the answer came before the tool returned
        event = answers.decode_answer(value)
        end_deferral(tx, row, "answered", event, existing_row.answered_by, existing_row.answer_id)
    elif value:  # the tool timed out before it returned
        end_deferral(tx, row, "expired", answers.decode_answer(value))


def defer_duplicate(tx: Transaction, row: DeferralRow, claim: Claim) -> bool:
    """Make `row` wait for the deferral that holds its business key. Return False if that has ended."""
    holder = find_key_holder(tx, row.business_key)
    holder = holder and refresh_row(tx, holder.record_key)[0]
    if holder is None or holder.status != "pending":
        return False
    defer = Defer(timeout=max(holder.deadline - tx.now(), 0.001), on_message=holder.on_message)
    defer_call(tx, row._replace(duplicate_of=holder.call_id), defer, [claim])
    return True


def refresh_row(tx: Transaction, key: RecordKey, *, is_due: bool = False) -> tuple[DeferralRow | None, str | None]:
    """Like `lock_row`, but first end a pending deferral if its deadline has passed, or if `is_due`."""
    row, value = lock_row(tx, key)
    if row is None or row.status != "pending" or not (is_due or row.deadline <= tx.now()):
        return row, value
    text = _EXPIRED_TEXT.format(round(row.deadline - row.created_at, 3))
    end_deferral(tx, row, "expired", answers.build_error_result(row.build_call(), text))
    return lock_row(tx, key)


def end_deferral(
    tx: Transaction, row: DeferralRow, status: DeferralStatus, event: JsonObject, by: str = "", answer_id: str = ""
) -> None:
    """Save `event` as the result of the pending deferral `row`, whose record is locked, and wake its session."""
    if not tx.execute(
        f"UPDATE {DEFERRALS} SET status = ?, answered_by = ?, answer_id = ?, input = '{{}}' "
        f"WHERE {_MATCHES_ROW} AND status = 'pending'",
        [status, by, answer_id, *row[:3]],
    ).rowcount:
        return  # a duplicate that has ended with the holder of its business key
    tx.scrub()
    tx.execute(
        f"UPDATE {_RECORDS} SET value = coalesce(value, ?), lease_until = 0 WHERE {_MATCHES_RECORD} AND closed = 0",
        [answers.encode_answer(event), *row.record_key],
    )
    tx.fire_wake_key(row.origin, row.wake_key)
    if row.key_name and row.duplicate_of is None:
        _release_business_key(tx, row, event if status == "answered" else None)


def take_result(tx: Transaction, row: DeferralRow) -> bool:
    """Return whether no process has read the result before, so that it cannot have been sent."""
    return (
        tx.execute(f"UPDATE {DEFERRALS} SET is_taken = 1 WHERE {_MATCHES_ROW} AND is_taken = 0", row[:3]).rowcount > 0
    )


def cancel_row(tx: Transaction, row: DeferralRow, by: str = "") -> None:
    event = answers.build_error_result(row.build_call(), answers.DEFERRAL_CANCELLED_TEXT)
    end_deferral(tx, row, "cancelled", event, by)


def cancel_deferrals(tx: Transaction, scope: str, call_ids: Collection[str]) -> None:
    """End the pending deferrals of closed calls, and release their records and wake keys."""
    include_schema(tx, SCHEMA)
    include_schema(tx, WAKE_KEY_SCHEMA)
    for call_id in call_ids:
        for listed_row in select_rows(tx, "scope = ? AND call_id = ?", scope, call_id):
            row, _ = lock_row(tx, listed_row.record_key)
            if row and row.status == "pending":
                cancel_row(tx, row)
            tx.execute(
                f"UPDATE {_RECORDS} SET holder = NULL, lease_until = 0 WHERE {_MATCHES_RECORD} AND closed = 1",
                listed_row.record_key,
            )
            tx.execute(
                f"DELETE FROM {WAKE_KEYS} WHERE session = ? AND name = ?", [listed_row.origin, listed_row.wake_key]
            )


def _transfer_claim(tx: Transaction, claim: Claim) -> bool:
    cursor = tx.execute(
        f"UPDATE {_RECORDS} SET holder = ?, overdue = 0, lease_until = {{now}} + ? "
        f"WHERE {_MATCHES_RECORD} AND holder IN (?, ?)",
        [DEFERRED_HOLDER, OPEN_RECORD_LIFETIME, *claim.key, *get_holder_names(claim.holder)],
    )
    return cursor.rowcount > 0


def _release_business_key(tx: Transaction, row: DeferralRow, answer: JsonObject | None) -> None:
    """Save `answer` under the key, and pass it to the duplicates. Without one, the key's outcome is unknown."""
    is_held = f"{_MATCHES_RECORD} AND holder = '{DEFERRED_HOLDER}'"
    record = answers.build_business_record(
        answer or answers.build_error_result(row.build_call(), answers.UNKNOWN_OUTCOME_TEXT),
        row.fingerprint,
        row.workspace,
    )
    if answer and answer.get("is_error"):  # a ToolError declares that the job had no effect
        tx.execute(f"DELETE FROM {_RECORDS} WHERE {is_held} AND closed = 0", row.business_key)
    tx.execute(
        f"UPDATE {_RECORDS} SET holder = NULL, lease_until = 0, value = ?, expires_at = {{now}} + ? WHERE {is_held}",
        [answer and answers.encode_answer(record), row.key_lifetime, *row.business_key],
    )
    for listed_row in select_rows(
        tx, "status = 'pending' AND key_name = ? AND key_scope = ?", row.key_name, row.key_scope
    ):
        duplicate, _ = lock_row(tx, listed_row.record_key)
        if duplicate and duplicate.status == "pending":
            event = answers.build_repeated_result(duplicate.call_id, duplicate.fingerprint, record)
            end_deferral(tx, duplicate, "answered" if answer else "cancelled", event)
