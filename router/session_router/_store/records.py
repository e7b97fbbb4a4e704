"""The SQL statements on records. Each function is idempotent, so it can be repeated after a lost commit response."""

import itertools
from collections.abc import Callable, Collection, Sequence
from enum import Enum
from typing import Literal, NamedTuple

from .databases import Database

_DAY_SECONDS = 86400.0
CLOSED_RECORD_LIFETIME = 30 * _DAY_SECONDS
OPEN_RECORD_LIFETIME = 365 * _DAY_SECONDS
TAKEOVER_GRACE_PERIOD = 5.0
"""Seconds that a holder has to renew an expired lease before a takeover. An outage or a suspend can expire one."""
_PRUNE_BATCH_SIZE = 5000
_MAX_BULK_ROWS = 1000
"""Keeps a statement under both databases' limits on parameters."""
DEFERRED_HOLDER = "deferred"
"""Holds the records of a deferred call. No process renews its lease, which is longer than the deferral."""


class RecordKey(NamedTuple):
    scope: str
    """The base URL and, unless the record applies across sessions, the session id."""
    name: str
    """A call's id, or the hash of a business key."""
    kind: Literal["decision", "escalation", "change", "progress", "result", "key", "reminder"]
    fingerprint: str = ""
    """A hash of the tool's name and input."""


class ClaimState(Enum):
    FRESH = "acquired, with no previous holder"
    LOST = "acquired from a holder that stopped without a result"
    BUSY = "held by another live holder"
    SAVED = "finished, with a saved value"
    DEFERRED = "held by a deferral, with a value if that has ended"


type ValueRow = tuple[RecordKey, str, float | None]
"""The arguments of `save_value`."""
type ClaimRow = tuple[RecordKey, str, float, float | None]
"""The arguments of `acquire_claim`."""

_TABLE = "session_router_records"
_MATCHES_KEY = "scope = ? AND name = ? AND kind = ? AND fingerprint = ?"
_MATCHES_HOLDER = f"{_MATCHES_KEY} AND holder IN (?, ?)"
_HAS_NO_LIVE_HOLDER = "(value IS NOT NULL OR holder IS NULL OR (overdue = 1 AND lease_until < {now}))"


def read_value(db: Database, key: RecordKey) -> str | None:
    row = db.execute(f"SELECT value FROM {_TABLE} WHERE {_MATCHES_KEY}", key).fetchone()
    value: str | None = row and row[0]
    return value


def save_value(db: Database, key: RecordKey, value: str, lifetime: float | None = None) -> tuple[str, bool]:
    """Save `value` unless the record has one. Return the effective value, and whether this call saved it."""
    if _insert_values(db, [(key, value, lifetime)]):
        return value, True
    return read_value(db, key) or value, False


def save_each_value(db: Database, rows: list[ValueRow]) -> list[tuple[str, bool]]:
    """`save_value` for each of `rows`, in one statement if all of them are new."""
    # PostgreSQL rejects a statement that updates one row twice.
    if 1 < len(rows) == len({key for key, _, _ in rows}) and _insert_all_or_none(db, _insert_values, rows):
        return [(value, True) for _, value, _ in rows]
    return [save_value(db, *row) for row in rows]


def _insert_values(db: Database, rows: Sequence[ValueRow]) -> int:
    placeholders = ", ".join(["(?, ?, ?, ?, ?, {now} + ?)"] * len(rows))
    return db.execute(
        f"INSERT INTO {_TABLE} (scope, name, kind, fingerprint, value, expires_at) "
        f"VALUES {placeholders} ON CONFLICT (scope, name, kind, fingerprint) "
        "DO UPDATE SET value = excluded.value, expires_at = excluded.expires_at "
        f"WHERE {_TABLE}.value IS NULL AND {_TABLE}.closed = 0",
        [column for key, value, lifetime in rows for column in (*key, value, lifetime or OPEN_RECORD_LIFETIME)],
    ).rowcount


def _insert_all_or_none[R](db: Database, insert_rows: Callable[[Database, Sequence[R]], int], rows: list[R]) -> bool:
    """Return whether every row was written. `insert_rows` returns the number of rows that it wrote."""
    db.execute("SAVEPOINT bulk_insert")  # the commit releases it
    chunks = itertools.batched(rows, _MAX_BULK_ROWS, strict=False)
    is_complete = all(insert_rows(db, chunk) == len(chunk) for chunk in chunks)
    if not is_complete:
        db.execute("ROLLBACK TO bulk_insert")
    return is_complete


def read_values(db: Database, scope: str, name: str, kind: str) -> dict[str, str]:
    """Return the values of the records of one `kind`, by fingerprint."""
    query = f"SELECT fingerprint, value FROM {_TABLE} WHERE scope = ? AND name = ? AND kind = ? AND value IS NOT NULL"
    return dict(db.execute(query, [scope, name, kind]).fetchall())


def save_values(db: Database, values: dict[RecordKey, str], fallback: str) -> tuple[str, bool]:
    """Like `save_value` for the first of `values`. The others are saved with it, and only if all of them are new.

    If another of the records exists, only the first is saved, with the value `fallback`.
    """
    (key, value), *other_values = values.items()
    db.execute("SAVEPOINT save_values")
    result = save_value(db, key, value)
    insert = (
        f"INSERT INTO {_TABLE} (scope, name, kind, fingerprint, value, expires_at) "
        "VALUES (?, ?, ?, ?, ?, {now} + ?) ON CONFLICT DO NOTHING"
    )
    if result[1] and not all(
        db.execute(insert, [*other_key, other_value, OPEN_RECORD_LIFETIME]).rowcount
        for other_key, other_value in other_values
    ):
        db.execute("ROLLBACK TO save_values")
        result = save_value(db, key, fallback)
    db.execute("RELEASE save_values")
    return result


def acquire_claim(
    db: Database, key: RecordKey, holder: str, lease: float, lifetime: float | None
) -> tuple[ClaimState, str | None]:
    """Try to acquire the claim on `key`. Return its state, and the record's value if the state is SAVED."""
    if lifetime is not None:
        db.execute(f"DELETE FROM {_TABLE} WHERE {_MATCHES_KEY} AND expires_at < {{now}} AND {_HAS_NO_LIVE_HOLDER}", key)
    if _insert_claims(db, [(key, holder, lease, lifetime)]):
        return ClaimState.FRESH, None
    row = db.execute(f"SELECT holder, value FROM {_TABLE} WHERE {_MATCHES_KEY}", key).fetchone()
    if row is None:
        return ClaimState.BUSY, None  # deleted since the INSERT; the caller retries
    current_holder, value = row
    if current_holder == DEFERRED_HOLDER:
        return ClaimState.DEFERRED, value
    if value is not None:
        return ClaimState.SAVED, value
    # A takeover uses its own holder name, so that a retry after a lost commit can distinguish FRESH from LOST.
    if current_holder in get_holder_names(holder):
        renew_lease(db, key, holder, lease)
        return ClaimState.FRESH if current_holder == holder else ClaimState.LOST, None
    db.execute(
        f"UPDATE {_TABLE} SET overdue = 1, lease_until = {{now}} + ? "
        f"WHERE {_MATCHES_KEY} AND holder IS NOT NULL AND overdue = 0 AND lease_until < {{now}}",
        [TAKEOVER_GRACE_PERIOD, *key],
    )
    takeover = db.execute(
        f"UPDATE {_TABLE} SET holder = ?, overdue = 0, lease_until = {{now}} + ? "
        f"WHERE {_MATCHES_KEY} AND value IS NULL AND {_HAS_NO_LIVE_HOLDER}",
        [_get_takeover_holder(holder), lease, *key],
    )
    return ClaimState.LOST if takeover.rowcount else ClaimState.BUSY, None


def acquire_each_claim(db: Database, rows: list[ClaimRow]) -> list[tuple[ClaimState, str | None]]:
    """`acquire_claim` for each of `rows`, in one statement if none of them has a record."""
    if len(rows) > 1 and _insert_all_or_none(db, _insert_claims, rows):
        return [(ClaimState.FRESH, None)] * len(rows)
    return [acquire_claim(db, *row) for row in rows]


def _insert_claims(db: Database, rows: Sequence[ClaimRow]) -> int:
    placeholders = ", ".join(["(?, ?, ?, ?, ?, {now} + ?, {now} + ?)"] * len(rows))
    return db.execute(
        f"INSERT INTO {_TABLE} (scope, name, kind, fingerprint, holder, lease_until, expires_at) "
        f"VALUES {placeholders} ON CONFLICT DO NOTHING",
        [
            column
            for key, holder, lease, lifetime in rows
            for column in (*key, holder, lease, lifetime or OPEN_RECORD_LIFETIME)
        ],
    ).rowcount


def _get_takeover_holder(holder: str) -> str:
    return holder + "+"


def get_holder_names(holder: str) -> tuple[str, str]:
    return holder, _get_takeover_holder(holder)


def renew_lease(db: Database, key: RecordKey, holder: str, lease: float) -> None:
    db.execute(
        f"UPDATE {_TABLE} SET overdue = 0, lease_until = {{now}} + ? WHERE {_MATCHES_HOLDER}",
        [lease, *key, *get_holder_names(holder)],
    )


def release_claim(db: Database, key: RecordKey, holder: str, *, should_delete: bool) -> None:
    """Release a claim. The next holder gets FRESH if `should_delete`, and LOST otherwise."""
    values = [*key, *get_holder_names(holder)]
    if should_delete:
        db.execute(f"DELETE FROM {_TABLE} WHERE {_MATCHES_HOLDER} AND value IS NULL AND closed = 0", values)
    db.execute(f"UPDATE {_TABLE} SET holder = NULL, lease_until = 0 WHERE {_MATCHES_HOLDER}", values)


def has_live_lease(db: Database, key: RecordKey) -> bool:
    return bool(db.execute(f"SELECT 1 FROM {_TABLE} WHERE {_MATCHES_KEY} AND lease_until > {{now}}", key).fetchone())


def find_deferred_key(db: Database, scope: str, name: str) -> RecordKey | None:
    query = f"SELECT fingerprint FROM {_TABLE} WHERE scope = ? AND name = ? AND holder = ? AND closed = 0"
    row = db.execute(query, [scope, name, DEFERRED_HOLDER]).fetchone()
    return RecordKey(scope, name, "result", row[0]) if row else None


def list_deferred_names(db: Database, scope: str) -> list[str]:
    query = f"SELECT name FROM {_TABLE} WHERE scope = ? AND kind = 'result' AND holder = ? AND value IS NULL"
    return [name for (name,) in db.execute(query, [scope, DEFERRED_HOLDER]).fetchall()]


def has_record(db: Database, scope: str, name: str) -> bool:
    return bool(db.execute(f"SELECT 1 FROM {_TABLE} WHERE scope = ? AND name = ?", [scope, name]).fetchone())


def list_open_names(db: Database, scope: str) -> list[str]:
    rows = db.execute(f"SELECT DISTINCT name FROM {_TABLE} WHERE scope = ? AND closed = 0", [scope])
    return [name for (name,) in rows.fetchall()]


def close_records(db: Database, scope: str, names: Collection[str]) -> list[str]:
    """Erase results, and return the names of the deferred ones.

    The rows remain until they expire, so that a lagging process cannot run the tool again.
    """
    deferred_names = []
    update_clause = f"UPDATE {_TABLE} SET closed = 1, expires_at = {{now}} + ?"
    for chunk in itertools.batched(sorted(names), _MAX_BULK_ROWS, strict=False):
        where_clause = f"WHERE scope = ? AND name IN ({', '.join('?' * len(chunk))}) AND closed = 0"
        values = [CLOSED_RECORD_LIFETIME, scope, *chunk]
        erase = f"{update_clause}, value = NULL {where_clause} AND kind <> 'decision' RETURNING name, holder"
        for name, holder in db.execute(erase, values).fetchall():
            db.has_erased_data = True
            if holder == DEFERRED_HOLDER:
                deferred_names.append(name)
        db.execute(f"{update_clause} {where_clause}", values)
    return sorted(deferred_names)


def prune_records(db: Database) -> bool:
    """Delete one batch of expired records, and return whether it was the last batch."""
    # The clock is read once, so that the index on expiry can be used.
    now = db.execute("SELECT {now}").fetchone()[0]
    columns = "scope, name, kind, fingerprint"
    expired = "expires_at < ? AND lease_until < ?"
    # An active session keeps its closed records, because their absence would be detected as data loss.
    live_scope_query = f"SELECT 1 FROM {_TABLE} WHERE scope = old.scope AND expires_at >= ? AND closed = 1"
    deleted_count = db.execute(
        f"DELETE FROM {_TABLE} WHERE {expired} AND ({columns}) IN (SELECT {columns} FROM {_TABLE} AS old "
        f"WHERE {expired} AND (closed = 0 OR NOT EXISTS ({live_scope_query})) LIMIT {_PRUNE_BATCH_SIZE})",
        [now] * 5,
    ).rowcount
    db.has_erased_data |= deleted_count > 0
    return deleted_count < _PRUNE_BATCH_SIZE
