"""Reads one page of the change feed."""

from functools import partial

from session_router import Transaction

from ._change_feed import Changes, FeedCursor, publish_changes
from ._request_row import RequestRow
from ._request_schema import SCHEMA
from ._request_store import RequestStore, validate_limit
from ._request_table import RequestTable


async def read_changes(requests: RequestStore, cursor_text: str | None, limit: int) -> Changes:
    validate_limit(limit)
    table = requests.table
    cursor = FeedCursor.parse_cursor(cursor_text)
    async with requests.store as store:
        while True:
            changes = await store.transact(SCHEMA, partial(_read_page, table=table, cursor=cursor, limit=limit))
            if changes:
                return changes


def _read_page(tx: Transaction, table: RequestTable, cursor: FeedCursor | None, limit: int) -> Changes | None:
    """Return None if a reset must first publish more rows, which would otherwise be reported as later changes."""
    table.expire_overdue(tx)
    next_revision, has_unpublished = publish_changes(tx, table.inbox_name)
    is_reset = cursor is None or cursor.revision > next_revision
    if cursor is None or is_reset:
        if has_unpublished:
            return None
        cursor = FeedCursor(next_revision, is_listing=True)
    if cursor.is_listing:
        rows = table.list_rows(tx, "pending", None, cursor.last_id or None, limit)
        if rows is None:
            return _read_page(tx, table, None, limit)
        cursor = FeedCursor(cursor.revision, rows[-1].id, True) if len(rows) == limit else FeedCursor(cursor.revision)
    else:
        rows, cursor = table.list_published(tx, cursor, limit)
    requests = list(map(RequestRow.build_request, rows))
    return Changes(requests, str(cursor), has_more=has_unpublished or len(rows) == limit, is_reset=is_reset)
