"""The transaction in which a replica renews its lease, reports on its sessions and claims unowned ones.

The number of statements does not grow with each session, and locked rows are skipped instead of awaited.
"""

import math
from collections.abc import Sequence
from itertools import batched
from typing import NamedTuple

from attrs import frozen

from ..._store.extensions import Transaction
from ..._store.records import CLOSED_RECORD_LIFETIME
from .._storage.outcome_codec import get_transient_error
from .._storage.session_table import (
    IS_PENDING,
    MESSAGES,
    PROGRESS,
    REPLICAS,
    SESSIONS,
    SUSPENDED_MARKER_PREFIX,
    FencingToken,
    MessageStatus,
    RoutingState,
    SessionRow,
    SessionTable,
    format_placeholders,
    format_values,
)
from .._storage.wake_key_table import WakeKeyTable

BATCH_SIZE = 1000
"""The maximum number of sessions in one statement."""


class SessionReport(NamedTuple):
    """The changes to a session that its owner writes in a heartbeat."""

    fencing_token: FencingToken
    received_generation: int
    served_generation: int
    result: str | None
    release_state: str
    """The state in which the owner releases the session. Empty if it keeps the session."""
    marker: str
    dispatched_keys: Sequence[str]
    position: str
    """The position of the last of `dispatched_keys`."""
    outcomes: Sequence[tuple[str, str]]
    """Pairs of a message id and the encoded outcome of its turn."""


class Assignment(NamedTuple):
    """A session that the replica has just claimed, or whose requested generation has increased."""

    fencing_token: FencingToken
    requested_generation: int
    has_messages: bool
    is_removed: bool
    has_result: bool
    marker: str

    @property
    def was_suspended(self) -> bool:
        """Whether the session was parked with suspended handlers, so that one of them may now have an answer."""
        return self.marker.startswith(SUSPENDED_MARKER_PREFIX)


@frozen
class HeartbeatResult:
    is_renewed: bool
    """False if the lease had to be created, in which case the replica owned no session."""
    written_tokens: set[FencingToken]
    lost_tokens: set[FencingToken]
    """The outdated tokens. A report that is neither written nor lost met a locked row, and must be retried."""
    replica_ids: list[str]
    fair_share: int
    """The number of sessions that each replica should own."""
    assignments: list[Assignment]
    rows: dict[str, SessionRow]


@frozen
class Heartbeat:
    """The inputs of one heartbeat. Calling it runs the statements in a transaction."""

    table: SessionTable
    has_row_locks: bool
    replica_id: str
    lease: float
    is_leaving: bool
    reports: Sequence[SessionReport]
    awaited_session_ids: Sequence[str]
    keyed_message_ids: Sequence[str]
    """The awaited messages that have an idempotency key. They are read even if they are no longer pending."""

    def __call__(self, tx: Transaction) -> HeartbeatResult:
        is_renewed = self._renew_lease(tx)
        written_tokens, lost_tokens = self._submit_reports(tx) if self.reports else (set(), set())
        query = f"SELECT id FROM {REPLICAS} WHERE service = ? AND lease_until < {{now}} {self._lock_clause}"
        expired_ids = [replica_id for (replica_id,) in tx.execute(query, [self.table.service]).fetchall()]
        release_leases(tx, self.table, expired_ids)
        query = f"SELECT id FROM {REPLICAS} WHERE service = ? AND willing_until > {{now}} ORDER BY id"
        replica_ids = [replica_id for (replica_id,) in tx.execute(query, [self.table.service]).fetchall()]
        WakeKeyTable(self.table).wake_due_sessions(tx, self._lock_clause)
        fair_share = 0 if self.is_leaving else self._claim_sessions(tx, len(replica_ids) or 1)
        return HeartbeatResult(
            is_renewed,
            written_tokens,
            lost_tokens,
            replica_ids,
            fair_share,
            self._read_assignments(tx),
            self._read_awaited_rows(tx),
        )

    @property
    def _lock_clause(self) -> str:
        return "FOR UPDATE SKIP LOCKED" if self.has_row_locks else ""

    def _renew_lease(self, tx: Transaction) -> bool:
        # After a quarter of a lease without a heartbeat, a replica keeps its sessions but counts for no share.
        values = [self.lease, -1.0 if self.is_leaving else self.lease / 4, self.replica_id]
        if tx.execute(
            f"UPDATE {REPLICAS} SET lease_until = {{now}} + ?, willing_until = {{now}} + ? WHERE id = ?", values
        ).rowcount:
            return True
        tx.execute(
            f"INSERT INTO {REPLICAS} (lease_until, willing_until, id, service) VALUES ({{now}} + ?, {{now}} + ?, ?, ?)",
            [*values, self.table.service],
        )
        return False

    def _submit_reports(self, tx: Transaction) -> tuple[set[FencingToken], set[FencingToken]]:
        """Write the reports whose rows are not locked. Return the written tokens and the outdated tokens."""
        tokens = {report.fencing_token for report in self.reports}
        query = f"SELECT id, owner, epoch FROM {SESSIONS} WHERE service = ? AND id IN ({format_placeholders(tokens)})"
        parameters = [self.table.service, *(token.session_id for token in tokens)]
        current_tokens = {FencingToken(*row) for row in tx.execute(query, parameters).fetchall()}
        locked_tokens = current_tokens
        if self.has_row_locks:
            locked_rows = tx.execute(f"{query} {self._lock_clause}", parameters).fetchall()
            locked_tokens = {FencingToken(*row) for row in locked_rows}
        if writable_reports := [report for report in self.reports if report.fencing_token in locked_tokens]:
            self._write_reports(tx, writable_reports)
        return tokens & locked_tokens, tokens - current_tokens

    def _write_reports(self, tx: Transaction, reports: list[SessionReport]) -> None:
        service = self.table.service
        values_sql, values = format_values(
            [
                (
                    report.fencing_token.session_id,
                    report.received_generation,
                    report.served_generation,
                    report.result,
                    report.release_state,
                    report.marker,
                )
                for report in reports
            ]
        )
        # A session with an unserved generation stays live, so that another replica claims it.
        tx.execute(
            f"WITH r (id, noticed, served, verdict, release_state, marker) AS (VALUES {values_sql}) "
            f"UPDATE {SESSIONS} AS s SET noticed = r.noticed, served = r.served, "
            # Until it has attached, an owner still needs the previous result, for its messages.
            "verdict = CASE WHEN r.served = 0 THEN coalesce(r.verdict, s.verdict) ELSE r.verdict END, "
            "marker = r.marker, changed_at = {now}, owner = CASE WHEN r.release_state = '' THEN s.owner END, "
            "state = CASE WHEN r.release_state <> '' AND s.state = 'live' AND s.asked = r.served "
            "THEN r.release_state ELSE s.state END FROM r WHERE s.service = ? AND s.id = r.id",
            [*values, service],
        )
        progress_rows = [
            (service, report.fencing_token.session_id, " ".join([report.position, *report.dispatched_keys]))
            for report in reports
            if report.dispatched_keys
        ]
        if progress_rows:
            values_sql, values = format_values(progress_rows)
            tx.execute(f"INSERT INTO {PROGRESS} VALUES {values_sql}", values)
        if outcomes := [pair for report in reports for pair in report.outcomes]:
            values_sql, values = format_values(outcomes)
            tx.execute(
                f"WITH r (id, outcome) AS (VALUES {values_sql}) UPDATE {MESSAGES} AS m SET outcome = r.outcome "
                "FROM r WHERE m.id = r.id AND m.awaited <> 0 AND m.outcome IS NULL",
                values,
            )
        if released_ids := [report.fencing_token.session_id for report in reports if report.release_state]:
            self.table.delete_sessions(
                tx, f"state = 'removed' AND id IN ({format_placeholders(released_ids)})", *released_ids
            )

    def _claim_sessions(self, tx: Transaction, replica_count: int) -> int:
        service = self.table.service
        live_sessions_sql = f"FROM {SESSIONS} WHERE service = ? AND state = 'live'"
        owner_counts = dict(
            tx.execute(f"SELECT owner, count(*) {live_sessions_sql} GROUP BY owner", [service]).fetchall()
        )
        fair_share = math.ceil(sum(owner_counts.values()) / replica_count)
        claim_count = min(fair_share - owner_counts.get(self.replica_id, 0), owner_counts.get(None, 0), BATCH_SIZE)
        if claim_count > 0:
            cursor = tx.execute(
                f"SELECT id {live_sessions_sql} AND owner IS NULL LIMIT {claim_count} {self._lock_clause}", [service]
            )
            if session_ids := [session_id for (session_id,) in cursor.fetchall()]:
                tx.execute(
                    f"UPDATE {SESSIONS} SET owner = ?, epoch = epoch + 1, noticed = 0 "
                    f"WHERE service = ? AND id IN ({format_placeholders(session_ids)})",
                    [self.replica_id, service, *session_ids],
                )
        return int(fair_share)

    def _read_assignments(self, tx: Transaction) -> list[Assignment]:
        unsent_messages_sql = (
            f"SELECT 1 FROM {MESSAGES} AS m WHERE m.service = s.service AND m.session = s.id AND body IS NOT NULL"
        )
        # Sessions with an open call come first: an interrupted tool's claim must still expire after the attach.
        # Closed records expire sooner, so the index on expiry skips them.
        open_calls_sql = (
            "SELECT 1 FROM session_router_records WHERE scope = ? || s.id AND closed = 0 "
            f"AND expires_at > (SELECT {{now}} + {CLOSED_RECORD_LIFETIME})"
        )
        cursor = tx.execute(
            f"SELECT id, epoch, asked, EXISTS ({unsent_messages_sql}), state, verdict IS NOT NULL, marker "
            f"FROM {SESSIONS} AS s WHERE owner = ? AND noticed < asked ORDER BY EXISTS ({open_calls_sql}) DESC",
            [self.replica_id, f"{self.table.base_url} "],
        )
        return [
            Assignment(
                FencingToken(session_id, self.replica_id, epoch),
                requested_generation,
                bool(has_messages),
                state == RoutingState.REMOVED,
                bool(has_result),
                marker,
            )
            for session_id, epoch, requested_generation, has_messages, state, has_result, marker in cursor.fetchall()
        ]

    def _read_awaited_rows(self, tx: Transaction) -> dict[str, SessionRow]:
        rows: dict[str, SessionRow] = {}
        for session_ids in batched(self.awaited_session_ids, BATCH_SIZE, strict=False):
            cursor = tx.execute(
                f"SELECT id, state, verdict, served = asked, owner IS NOT NULL "
                f"FROM {SESSIONS} WHERE service = ? AND id IN ({format_placeholders(session_ids)})",
                [self.table.service, *session_ids],
            )
            for session_id, state, result, is_served, has_owner in cursor.fetchall():
                error = get_transient_error(result)
                rows[session_id] = SessionRow(
                    RoutingState(state), result if is_served and not error else None, has_owner, {}, error
                )
            self._read_message_statuses(
                tx, rows, f"session IN ({format_placeholders(session_ids)}) AND {IS_PENDING}", session_ids
            )
        for message_ids in batched(self.keyed_message_ids, BATCH_SIZE, strict=False):
            self._read_message_statuses(tx, rows, f"id IN ({format_placeholders(message_ids)})", message_ids)
        return rows

    def _read_message_statuses(
        self, tx: Transaction, rows: dict[str, SessionRow], where: str, values: Sequence[str]
    ) -> None:
        """Add statuses to `rows`, which were read first so that a result is never newer than the statuses."""
        cursor = tx.execute(
            f"SELECT session, id, body IS NOT NULL, awaited, refusal, outcome FROM {MESSAGES} "
            f"WHERE service = ? AND {where} ORDER BY place",
            [self.table.service, *values],
        )
        for session_id, message_id, *status in cursor.fetchall():
            if session_id in rows:
                rows[session_id].message_statuses[message_id] = MessageStatus(*status)


def release_leases(tx: Transaction, table: SessionTable, replica_ids: Sequence[str]) -> None:
    """Delete the leases of `replica_ids`, and make their sessions unowned."""
    for replica_id in replica_ids:
        tx.execute(f"DELETE FROM {REPLICAS} WHERE id = ?", [replica_id])
        tx.execute(f"UPDATE {SESSIONS} SET owner = NULL WHERE owner = ?", [replica_id])
        table.delete_sessions(tx, "state = 'removed'")
