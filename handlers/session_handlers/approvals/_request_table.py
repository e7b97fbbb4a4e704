"""SQL for the requests of one inbox. A row is locked, changed in Python and saved in one transaction."""

import json
from collections.abc import Callable, Collection, Mapping
from itertools import batched
from typing import Literal

from attrs import evolve, frozen

from session_router import Transaction

from ._answer_rules import apply_new_rule, resolve_if_approved
from ._change_feed import FeedCursor
from ._request import RequestState
from ._request_row import COLUMNS, PrivateDetails, RequestRow
from ._request_schema import NEEDS_CLOSING, REQUESTS

type Listing = Literal["pending", "resolved", "grants"]

ID_LENGTH = 20
"""Length of a call's first request id. The id of a replacement request starts with that id."""
_RETENTION_SECONDS = 30 * 86400
_MAX_IDS_PER_QUERY = 500
_IS_GRANT = "for_session = 1 AND state = 'allowed'"
_LISTINGS = {
    "pending": ("state = 'pending'", "asked_at", ">", "ASC"),
    "resolved": ("settled_at IS NOT NULL", "settled_at", "<", "DESC"),
    "grants": (_IS_GRANT, "asked_at", ">", "ASC"),
}
_ERASE_PRIVATE_DETAILS = "private_details = CASE WHEN keeps_input = 1 THEN private_details END"


@frozen
class RequestTable:
    inbox_name: str

    def open_request(self, tx: Transaction, draft: RequestRow) -> RequestRow:
        """Return the call's request, and create it from `draft` if necessary. An existing deadline is never extended.

        The times in `draft` are relative to now. If a deploy changes the input's defaults, a request with a new id
        replaces the old one, so that an open page or a Slack message cannot allow input that it did not show.
        """
        now = tx.now()
        draft = evolve(draft, created_at=now + draft.created_at, deadline=now + draft.deadline, read_at=now)
        first_id = draft.id
        versions = self._list_versions(tx, draft.origin, draft.call_id, first_id)
        if versions:
            draft.id += draft.fingerprint[:ID_LENGTH]
        for id, fingerprint, _, deadline in versions:
            draft.deadline = min(draft.deadline, deadline)
            if fingerprint == draft.fingerprint:
                draft.id = id
                continue
            previous = self.update_row(tx, id, _withdraw_replaced_request)
            if previous and previous.state is not RequestState.WITHDRAWN:
                return previous  # a denial or an expiry applies whatever the defaults are
        row = draft if draft.is_restricted else self._apply_session_grant(tx, draft)
        if self._insert_row(tx, row):
            return row
        stored_row = self.update_row(tx, draft.id, lambda stored: _resume_request(stored, draft))
        assert stored_row
        return stored_row

    def update_row(self, tx: Transaction, id: str, change: Callable[[RequestRow], object]) -> RequestRow | None:
        """Lock a row, apply `change` and save the row unless that returns False. Return None if it is missing."""
        statement = f"UPDATE {REQUESTS} SET change_count = change_count WHERE id = ? AND inbox = ? RETURNING {COLUMNS}"
        locked = tx.execute(statement, [id, self.inbox_name]).fetchall()
        if not locked:
            return None
        row = RequestRow.decode_columns(locked[0])
        previous_state = row.state
        previous_vote_count = len(row.private_details.unchecked_votes)
        _expire_if_overdue(row)
        if change(row) is False and row.state is previous_state:
            return row
        _expire_if_overdue(row)
        row.change_count += 1
        columns = row.encode_columns()
        tx.execute(f"UPDATE {REQUESTS} SET {' = ?, '.join(columns)} = ? WHERE id = ?", [*columns.values(), id])
        if not row.is_pending:
            tx.scrub()
        was_resolved = previous_state is RequestState.PENDING and not row.is_pending
        if row.details.kind == "approval" and (
            was_resolved or len(row.private_details.unchecked_votes) > previous_vote_count
        ):
            tx.fire_wake_key(row.origin, id)
        return row

    def mark_hooks_finished(self, tx: Transaction, id: str) -> None:
        """Unlike `update_row`, this publishes no change, because no front end shows the flag."""
        if row := self.update_row(tx, id, lambda row: False):
            row.details.has_unfinished_hooks = False
            tx.execute(f"UPDATE {REQUESTS} SET details = ? WHERE id = ?", [row.encode_columns()["details"], id])

    def get_current_id(self, tx: Transaction, origin: str, call_id: str, first_id: str) -> str:
        """Return the id of the call's only request that is not withdrawn, or else its first id."""
        versions = self._list_versions(tx, origin, call_id, first_id)
        return next((id for id, _, state, _ in versions if state != RequestState.WITHDRAWN), first_id)

    def close_requests(self, tx: Transaction, origin: str, open_ids: Collection[str]) -> list[str]:
        """Close the approval requests of `origin` whose first ids are not in `open_ids`. Return the stored ones."""
        query = f"SELECT id FROM {REQUESTS} WHERE inbox = ? AND origin = ? AND {NEEDS_CLOSING}"
        for (id,) in tx.execute(query, [self.inbox_name, origin]).fetchall():
            if id[:ID_LENGTH] not in open_ids:
                self.update_row(tx, id, lambda row: row.details.kind == "approval" and close_request(row))
        stored_ids: list[str] = []
        for ids in batched(open_ids, _MAX_IDS_PER_QUERY, strict=False):
            query = f"SELECT id FROM {REQUESTS} WHERE id IN ({', '.join('?' * len(ids))})"
            stored_ids += [id for (id,) in tx.execute(query, ids).fetchall()]
        return stored_ids

    def withdraw_pending(self, tx: Transaction, origin: str) -> None:
        for row in self.list_pending(tx, origin):
            self.update_row(tx, row.id, close_request)

    def list_pending(self, tx: Transaction, origin: str) -> list[RequestRow]:
        return [row for row in self._select_rows(tx, "origin = ?", origin) if row.is_pending]

    def revoke_grants(self, tx: Transaction, grant: RequestRow, by: str) -> None:
        """Revoke every grant that covers the same calls as `grant`."""

        def revoke_grant(row: RequestRow) -> None:
            row.for_session = False
            row.details.revoked_by = by

        for row in self._select_grants(tx, grant):
            self.update_row(tx, row.id, revoke_grant)

    def get_row(self, tx: Transaction, id: str) -> RequestRow | None:
        self.expire_overdue(tx)
        return next(iter(self._select_rows(tx, "id = ?", id)), None)

    def list_rows(
        self, tx: Transaction, listing: Listing, origin: str | None, after_id: str | None, limit: int
    ) -> list[RequestRow] | None:
        """Return one page of `listing`, or None if `after_id` has no position in it."""
        self.expire_overdue(tx)
        condition, column, comparison, direction = _LISTINGS[listing]
        values: list[object] = []
        if origin is not None:
            # Without statistics, a planner would scan the whole inbox in the index that has the order.
            condition = f"origin = ? AND CASE WHEN {condition} THEN 1 END = 1"
            column = f"{column} + 0"
            values.append(origin)
        if after_id is not None:
            query = f"SELECT {column}, id FROM {REQUESTS} WHERE id = ? AND inbox = ? AND {column} IS NOT NULL"
            position = tx.execute(query, [after_id, self.inbox_name]).fetchone()
            if not position:
                return None
            condition += f" AND ({column}, id) {comparison} (?, ?)"
            values += position
        return self._select_rows(
            tx, f"{condition} ORDER BY {column} {direction}, id {direction} LIMIT ?", *values, limit
        )

    def list_published(self, tx: Transaction, cursor: FeedCursor, limit: int) -> tuple[list[RequestRow], FeedCursor]:
        """Return the rows that were published after `cursor`, and the cursor that follows them."""
        rows = tx.execute(
            f"SELECT revision, {COLUMNS} FROM {REQUESTS} WHERE inbox = ? AND revision IS NOT NULL "
            "AND (revision, id) > (?, ?) ORDER BY revision, id LIMIT ?",
            [self.inbox_name, cursor.revision, cursor.last_id, limit],
        ).fetchall()
        return [RequestRow.decode_columns(row[1:]) for row in rows], FeedCursor(*rows[-1][:2]) if rows else cursor

    def get_seconds_left(self, tx: Transaction, origins: Collection[str] | None = None) -> dict[str, float]:
        self.expire_overdue(tx)
        rows = tx.execute(
            f"SELECT id, origin, deadline - {{now}} FROM {REQUESTS} "
            "WHERE state = 'pending' AND inbox = ? ORDER BY asked_at, id",
            [self.inbox_name],
        ).fetchall()
        return {id: max(seconds, 0.0) for id, origin, seconds in rows if origins is None or origin in origins}

    def get_changed_rows(self, tx: Transaction, change_counts: Mapping[str, int]) -> dict[str, RequestRow | None]:
        """Return the rows that are no longer pending with the given change count. None stands for a missing row."""
        self.expire_overdue(tx)
        changed_rows: dict[str, RequestRow | None] = {}
        for ids in batched(change_counts, _MAX_IDS_PER_QUERY, strict=False):
            query = f"SELECT id, inbox, state, change_count FROM {REQUESTS} WHERE id IN ({', '.join('?' * len(ids))})"
            rows = tx.execute(query, ids).fetchall()
            counts = {id: count for id, inbox, state, count in rows if inbox == self.inbox_name and state == "pending"}
            for id in ids:
                if counts.get(id) != change_counts[id]:
                    changed_rows[id] = next(iter(self._select_rows(tx, "id = ?", id)), None)
        return changed_rows

    def expire_overdue(self, tx: Transaction) -> None:
        """Expire overdue requests, except those with an allow that came in time and that a router has yet to check."""
        now = tx.now()  # as a value, so that the planner can tell that few rows match
        if tx.execute(
            f"UPDATE {REQUESTS} SET state = 'expired', answer = NULL, private = NULL, {_ERASE_PRIVATE_DETAILS}, "
            "settled_at = deadline WHERE inbox = ? AND state = 'pending' AND deadline <= ? "
            "AND (unchecked_count = 0 OR deadline < ?)",
            [self.inbox_name, now, now - _RETENTION_SECONDS],
        ).rowcount:
            tx.scrub()

    def prune_resolved(self, tx: Transaction) -> None:
        if tx.execute(f"DELETE FROM {REQUESTS} WHERE settled_at < ?", [tx.now() - _RETENTION_SECONDS]).rowcount:
            tx.scrub()

    def _apply_session_grant(self, tx: Transaction, draft: RequestRow) -> RequestRow:
        grants = self._select_grants(tx, draft)
        if not grants:
            return draft
        row = evolve(draft)
        row.resolve_request(RequestState.ALLOWED, grants[0].by)
        return row

    def _select_grants(self, tx: Transaction, row: RequestRow) -> list[RequestRow]:
        return self._select_rows(tx, f"origin = ? AND fingerprint = ? AND {_IS_GRANT}", row.origin, row.fingerprint)

    def _insert_row(self, tx: Transaction, row: RequestRow) -> bool:
        columns = row.encode_columns() | {
            "id": row.id,
            "inbox": self.inbox_name,
            "origin": row.origin,
            "call_id": row.call_id,
            "fingerprint": row.fingerprint,
            "about": json.dumps(row.about),
            "asked_at": row.created_at,
            "keeps_input": int(row.keeps_input),
        }
        placeholders = ", ".join("?" * len(columns))
        statement = f"INSERT INTO {REQUESTS} ({', '.join(columns)}) VALUES ({placeholders}) ON CONFLICT DO NOTHING"
        return bool(tx.execute(statement, list(columns.values())).rowcount)

    def _list_versions(
        self, tx: Transaction, origin: str, call_id: str, first_id: str
    ) -> list[tuple[str, str, str, float]]:
        """Return the id, fingerprint, state and deadline of a call's first request and of its replacements."""
        query = (
            f"SELECT id, fingerprint, state, deadline FROM {REQUESTS} WHERE inbox = ? AND origin = ? AND call_id = ?"
        )
        rows = tx.execute(query, [self.inbox_name, origin, call_id]).fetchall()
        return [row for row in rows if row[0].startswith(first_id)]

    def _select_rows(self, tx: Transaction, condition: str, *values: object) -> list[RequestRow]:
        query = f"SELECT {COLUMNS} FROM {REQUESTS} WHERE inbox = ? AND {condition}"
        return [RequestRow.decode_columns(row) for row in tx.execute(query, [self.inbox_name, *values]).fetchall()]


def close_request(row: RequestRow) -> bool:
    """Withdraw the request of a call that needs no more decisions, and erase what was stored for the router."""
    if row.is_pending:
        row.resolve_request(RequestState.WITHDRAWN)
        return True
    if row.keeps_input or row.private_details == PrivateDetails():
        return False
    row.private_details = PrivateDetails()
    return True


def _expire_if_overdue(row: RequestRow) -> None:
    if row.is_pending and not (row.seconds_left or row.private_details.unchecked_votes):
        row.resolve_request(RequestState.EXPIRED)


def _withdraw_replaced_request(row: RequestRow) -> bool:
    is_replaceable = row.state in (RequestState.PENDING, RequestState.ALLOWED)
    if is_replaceable:
        row.resolve_request(RequestState.WITHDRAWN)
    return is_replaceable


def _resume_request(row: RequestRow, draft: RequestRow) -> bool:
    """Bring a stored request up to date with a new escalation of its call. Return whether it has changed."""
    if row.state not in (RequestState.PENDING, RequestState.ALLOWED, RequestState.WITHDRAWN):
        return False
    previous_columns = row.encode_columns()
    apply_new_rule(row.details, draft.details)
    is_invalid_allow = row.state is RequestState.ALLOWED and (
        row.has_erased_change or (row.is_restricted and not row.has_quorum)
    )
    # A withdrawn request reopens, because a process can attach before the history lists its call.
    if is_invalid_allow or row.state is RequestState.WITHDRAWN:
        row.restore_pending_state(draft.private)
    if row.is_pending:
        row.deadline = min(row.deadline, draft.deadline)
        row.details.title = draft.details.title
        row.details.external_id = draft.details.external_id
        row.details.metadata = draft.details.metadata
        stored = row.private_details
        stored.schema = draft.private_details.schema
        stored.part = draft.private_details.part
        stored.user_message = stored.user_message or draft.private_details.user_message
        stored.agent_message = stored.agent_message or draft.private_details.agent_message
        if row.is_restricted:
            resolve_if_approved(row)
    return row.encode_columns() != previous_columns
