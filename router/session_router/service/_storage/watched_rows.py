"""Reads the routing state of the sessions that have readers on a replica."""

from collections.abc import Iterable
from itertools import batched
from typing import NamedTuple

from ..._store.extensions import Transaction
from .session_table import SESSIONS, RoutingState, SessionTable, format_placeholders

_MAX_IDS_PER_QUERY = 10_000


class WatchedRow(NamedTuple):
    state: RoutingState
    owner: str | None
    epoch: int
    marker: str


def read_watched_rows(tx: Transaction, table: SessionTable, session_ids: Iterable[str]) -> dict[str, WatchedRow]:
    """Return the row of each session by id, except those that were removed."""
    rows = {}
    for batch in batched(session_ids, _MAX_IDS_PER_QUERY, strict=False):
        cursor = tx.execute(
            f"SELECT id, state, owner, epoch, marker FROM {SESSIONS} "
            f"WHERE service = ? AND state <> 'removed' AND id IN ({format_placeholders(batch)})",
            [table.service, *batch],
        )
        for session_id, state, owner, epoch, marker in cursor.fetchall():
            rows[session_id] = WatchedRow(RoutingState(state), owner, epoch, marker)
    return rows
