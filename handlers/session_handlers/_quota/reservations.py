"""The reservations of all quotas, and the running total of each bucket. Every function can be repeated."""

import decimal
from decimal import Decimal
from typing import Literal, NamedTuple

from attrs import frozen

from session_router import Schema, Transaction

EXACT = decimal.Context(prec=decimal.MAX_PREC)
"""Adds and subtracts without rounding, whatever the thread's own context is."""

_ROW_RETENTION = 30 * 86400.0
"""Seconds for which a reservation that no window needs is kept, to recognize a repeated call or business key."""
_PRUNE_BATCH_SIZE = 1000
_MAX_SCANNED_ROWS = 1000
_LOCK = "session_router_quota_lock"
_BUCKETS = "session_router_quota_buckets"
_ROWS = "session_router_quota_reservations"

SCHEMA = Schema(
    "quotas",
    [
        [
            f"CREATE TABLE {_LOCK} (id INTEGER PRIMARY KEY)",
            f"INSERT INTO {_LOCK} VALUES (1)",
            f"CREATE TABLE {_BUCKETS} (bucket TEXT PRIMARY KEY, total TEXT NOT NULL, prune_at DOUBLE PRECISION)",
            f"CREATE INDEX {_BUCKETS}_prune ON {_BUCKETS} (prune_at)",
            f"""
            CREATE TABLE {_ROWS} (
                call_key TEXT NOT NULL,
                bucket TEXT NOT NULL,
                business_key TEXT,
                amount TEXT NOT NULL,
                state TEXT NOT NULL,
                has_started INTEGER NOT NULL,
                reserved_at DOUBLE PRECISION NOT NULL,
                prune_at DOUBLE PRECISION,
                PRIMARY KEY (call_key, bucket)
            )
            """,
            f"CREATE INDEX {_ROWS}_window ON {_ROWS} (bucket, state, reserved_at)",
            f"CREATE INDEX {_ROWS}_business_key ON {_ROWS} (business_key, bucket)",
            f"CREATE INDEX {_ROWS}_prune ON {_ROWS} (prune_at)",
        ]
    ],
)

type State = Literal["counted", "escalated", "expired"]
"""Only a `counted` reservation is in its bucket's total."""


class Shortfall(NamedTuple):
    remaining: Decimal
    retry_after: float | None
    """Seconds until the amount fits, or None if it never will."""


class _Row(NamedTuple):
    amount: Decimal
    state: State | None
    has_started: bool


@frozen(kw_only=True)
class Reservation:
    """What one call needs from one bucket: the usage of one quota by one key."""

    call_key: str
    bucket: str
    business_key: str | None
    amount: Decimal
    limit: Decimal
    window: float | None
    bucket_lifetime: float | None
    """Seconds without use after which the bucket is deleted."""
    can_escalate: bool

    def reserve_for_approval(self, tx: Transaction, *, is_dry_run: bool) -> Shortfall | None:
        _lock_quotas(tx)
        total, own = self._read_usage(tx)
        if own.state is None and self._is_repeated(tx):
            return None  # it should get the earlier result; if its tool starts after all, that reserves the amount
        shortfall = self._find_shortfall(tx, total)
        if not is_dry_run and (shortfall is None or self.can_escalate):
            is_counted = shortfall is None or (own.state == "counted" and own.amount >= self.amount)
            self._save_row(tx, total, "counted" if is_counted else "escalated", has_started=own.has_started)
        return shortfall

    def reserve_for_start(self, tx: Transaction) -> Shortfall | None:
        """This call holds its business key, so other calls with that key no longer need their reservations."""
        _lock_quotas(tx)
        duplicates = (
            "business_key = ? AND bucket = ? AND call_key <> ?",
            [self.business_key, self.bucket, self.call_key],
        )
        if self.business_key:
            _delete_rows(tx, f"{duplicates[0]} AND has_started = 0", duplicates[1])
            tx.execute(f"UPDATE {_ROWS} SET business_key = NULL WHERE {duplicates[0]}", duplicates[1])
        total, own = self._read_usage(tx)
        is_approved = self.can_escalate and own.state in ("counted", "escalated") and own.amount >= self.amount
        if not is_approved and (shortfall := self._find_shortfall(tx, total)):
            return shortfall
        self._save_row(tx, total, "counted", has_started=True)
        return None

    def _read_usage(self, tx: Transaction) -> tuple[Decimal, _Row]:
        """Return the bucket's total without this call, and this call's own row. The caller holds the lock."""
        if self.window is not None:
            now = tx.now()
            expired_rows = tx.execute(
                f"UPDATE {_ROWS} SET state = 'expired', prune_at = ? "
                "WHERE bucket = ? AND state = 'counted' AND reserved_at <= ? RETURNING amount",
                [now + _ROW_RETENTION, self.bucket, now - self.window],
            ).fetchall()
            _add_to_total(tx, self.bucket, [Decimal(amount).copy_negate() for (amount,) in expired_rows])
        row = tx.execute(
            f"SELECT amount, state, has_started FROM {_ROWS} WHERE call_key = ? AND bucket = ?",
            [self.call_key, self.bucket],
        ).fetchone()
        own = _Row(Decimal(row[0]), row[1], bool(row[2])) if row else _Row(Decimal(0), None, has_started=False)
        total = _read_total(tx, self.bucket)
        return EXACT.subtract(total, own.amount) if own.state == "counted" else total, own

    def _is_repeated(self, tx: Transaction) -> bool:
        query = (
            f"SELECT 1 FROM {_ROWS} WHERE business_key = ? AND bucket = ? AND (has_started = 1 OR state = 'counted')"
        )
        return bool(self.business_key and tx.execute(query, [self.business_key, self.bucket]).fetchone())

    def _find_shortfall(self, tx: Transaction, total: Decimal) -> Shortfall | None:
        remaining = EXACT.subtract(self.limit, total)
        if self.amount <= remaining:
            return None
        return Shortfall(max(remaining, Decimal(0)), self._compute_retry_after(tx, remaining))

    def _compute_retry_after(self, tx: Transaction, remaining: Decimal) -> float | None:
        if self.window is None or self.amount > self.limit:
            return None
        oldest_rows = tx.execute(
            f"SELECT amount, reserved_at FROM {_ROWS} WHERE bucket = ? AND state = 'counted' AND call_key <> ? "
            f"ORDER BY reserved_at LIMIT {_MAX_SCANNED_ROWS}",
            [self.bucket, self.call_key],
        )
        for amount, reserved_at in oldest_rows.fetchall():
            remaining = EXACT.add(remaining, Decimal(amount))
            if self.amount <= remaining:
                return float(reserved_at) + self.window - tx.now()
        return self.window

    def _save_row(self, tx: Transaction, total: Decimal, state: State, *, has_started: bool) -> None:
        now = tx.now()
        is_counted = state == "counted"
        tx.execute(
            f"INSERT INTO {_BUCKETS} VALUES (?, ?, ?) "
            "ON CONFLICT (bucket) DO UPDATE SET total = excluded.total, prune_at = excluded.prune_at",
            [
                self.bucket,
                str(EXACT.add(total, self.amount) if is_counted else total),
                self.bucket_lifetime and now + self.bucket_lifetime + _ROW_RETENTION,
            ],
        )
        # A row that a window counts is not pruned before it expires, because its amount must leave the total.
        prune_at = None if self.window else now + _ROW_RETENTION
        tx.execute(
            f"INSERT INTO {_ROWS} VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (call_key, bucket) DO UPDATE SET "
            "business_key = excluded.business_key, amount = excluded.amount, state = excluded.state, "
            "has_started = excluded.has_started, reserved_at = excluded.reserved_at, prune_at = excluded.prune_at",
            [self.call_key, self.bucket, self.business_key, str(self.amount), state, int(has_started), now, prune_at],
        )


def release_call(tx: Transaction, call_key: str) -> None:
    _lock_quotas(tx)
    _delete_rows(tx, "call_key = ?", [call_key])


def keep_started_rows(tx: Transaction, call_key: str, *, has_freed_key: bool) -> None:
    """Release what a call reserved for input that did not run. Usually nothing changes, and it takes no lock."""
    rows = tx.execute(f"SELECT has_started FROM {_ROWS} WHERE call_key = ?", [call_key]).fetchall()
    has_unused_rows = {has_started for (has_started,) in rows} == {0, 1}
    if has_unused_rows or has_freed_key:
        _lock_quotas(tx)
    if has_unused_rows:
        _delete_rows(tx, "call_key = ? AND has_started = 0", [call_key])
    if has_freed_key:
        tx.execute(f"UPDATE {_ROWS} SET business_key = NULL WHERE call_key = ?", [call_key])


def count_escalated_rows(tx: Transaction, call_key: str) -> None:
    """Count a call that a person allowed past the limit, and whose tool runs elsewhere."""
    _lock_quotas(tx)
    rows = tx.execute(
        f"UPDATE {_ROWS} SET state = 'counted', reserved_at = {{now}} "
        "WHERE call_key = ? AND state = 'escalated' RETURNING bucket, amount",
        [call_key],
    )
    for bucket, amount in rows.fetchall():
        _add_to_total(tx, bucket, [Decimal(amount)])


def prune_rows(tx: Transaction) -> bool:
    """Delete one batch of old buckets and reservations. Return whether it was the last batch."""
    _lock_quotas(tx)
    now = tx.now()
    buckets = tx.execute(
        f"SELECT bucket FROM {_BUCKETS} WHERE prune_at < ? LIMIT {_PRUNE_BATCH_SIZE}", [now]
    ).fetchall()
    for bucket in buckets:
        for table in _ROWS, _BUCKETS:
            tx.execute(f"DELETE FROM {table} WHERE bucket = ?", bucket)
    deleted_count = tx.execute(
        f"DELETE FROM {_ROWS} WHERE (call_key, bucket) IN "
        f"(SELECT call_key, bucket FROM {_ROWS} WHERE prune_at < ? LIMIT {_PRUNE_BATCH_SIZE})",
        [now],
    ).rowcount
    return max(len(buckets), deleted_count) < _PRUNE_BATCH_SIZE


def _lock_quotas(tx: Transaction) -> None:
    """One lock for all buckets: a commit batches many calls, so locks on each bucket would deadlock across replicas."""
    tx.execute(f"UPDATE {_LOCK} SET id = id")


def _delete_rows(tx: Transaction, condition: str, values: list[str | None]) -> None:
    rows = tx.execute(f"DELETE FROM {_ROWS} WHERE {condition} RETURNING bucket, amount, state", values)
    for bucket, amount, state in rows.fetchall():
        if state == "counted":
            _add_to_total(tx, bucket, [Decimal(amount).copy_negate()])


def _read_total(tx: Transaction, bucket: str) -> Decimal:
    row = tx.execute(f"SELECT total FROM {_BUCKETS} WHERE bucket = ?", [bucket]).fetchone()
    return Decimal(row[0] if row else 0)


def _add_to_total(tx: Transaction, bucket: str, amounts: list[Decimal]) -> None:
    if amounts:
        with decimal.localcontext(EXACT):
            total = sum(amounts, _read_total(tx, bucket))
        tx.execute(f"UPDATE {_BUCKETS} SET total = ? WHERE bucket = ?", [str(total), bucket])
