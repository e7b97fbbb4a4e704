"""Numbers the changes to an inbox's requests, so that a poll reads only what has changed.

A writer only marks its row as unpublished. A reader gives the committed, unpublished rows the next revision while it
holds the lock on the inbox's counter. Revisions therefore become visible in order, however the writers' commits
interleave, and writers do not wait for each other. A change of state by an earlier release also unpublishes a row.
"""

import re
from typing import Self

from attrs import frozen

from session_router import Transaction

from ._request import Request
from ._request_schema import REQUESTS, REVISIONS

_MAX_ROWS_PER_REVISION = 1000


@frozen
class Changes:
    """One page of `Inbox.read_changes`."""

    requests: list[Request]
    """The current snapshot of each request that has changed."""
    cursor: str
    """The argument of the next call."""
    has_more: bool
    """Whether the next call may have more to return at once."""
    is_reset: bool
    """Whether the feed starts again with the pending requests, so that earlier snapshots must be discarded."""


@frozen
class FeedCursor:
    """The feed continues after `(revision, last_id)`, once the requests that were pending at its start are listed."""

    revision: int
    last_id: str = ""
    is_listing: bool = False
    """Whether the pending requests are still being listed. `last_id` is then the last of them."""

    @classmethod
    def parse_cursor(cls, text: str | None) -> Self | None:
        match = re.fullmatch(r"([0-9]{1,15})\.([0-9a-f]*)\.([01])", text or "")
        return cls(int(match[1]), match[2], match[3] == "1") if match else None

    def __str__(self) -> str:
        return f"{self.revision}.{self.last_id}.{self.is_listing:d}"


def publish_changes(tx: Transaction, inbox_name: str) -> tuple[int, bool]:
    """Publish one batch of changed rows. Return the next revision, and whether more rows may be unpublished."""
    # The order makes PostgreSQL use the partial index, although it expects nearly every row to match.
    query = f"SELECT id FROM {REQUESTS} WHERE inbox = ? AND published_state <> state ORDER BY asked_at LIMIT ?"
    ids = [id for (id,) in tx.execute(query, [inbox_name, _MAX_ROWS_PER_REVISION]).fetchall()]
    if not ids:
        row = tx.execute(f"SELECT revision FROM {REVISIONS} WHERE inbox = ?", [inbox_name]).fetchone()
        return (row[0] if row else 0) + 1, False
    ((revision,),) = tx.execute(
        f"INSERT INTO {REVISIONS} VALUES (?, 1) "
        f"ON CONFLICT (inbox) DO UPDATE SET revision = {REVISIONS}.revision + 1 RETURNING revision",
        [inbox_name],
    ).fetchall()
    # With a subquery in place of the list, PostgreSQL may scan the whole table.
    placeholders = ", ".join("?" * len(ids))
    tx.execute(
        f"UPDATE {REQUESTS} SET revision = ?, published_state = state WHERE id IN ({placeholders})", [revision, *ids]
    )
    return revision + 1, len(ids) == _MAX_ROWS_PER_REVISION
