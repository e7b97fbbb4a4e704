"""Loads the stored keys of the items that earlier owners dispatched, in bounded memory."""

from collections.abc import Collection
from datetime import datetime
from functools import partial

from msgspec import Struct

from ..._core.key_window import DISPATCHED
from ..._core.ordering import MIN_SORT_KEY
from ..._session.consumer.key_file import KeyFile
from ..._store.extensions import Transaction
from ..._store.store import Store
from ..._timing import MAX_LISTING_LAG
from .session_table import FIRST_POSITION, PROGRESS, SCHEMA

_MAX_MEMORY_KEYS = 60_000
_PAGE_BYTES = 2**20
_MARK_INTERVAL = 300.0
_MAX_RECENT_MARKS = 24

_POSITION = f"substr(names, 1, {len(FIRST_POSITION)})"
"""A row's position. For a row that an earlier release wrote without one, it is the start of the keys."""
_ROWS = f"{PROGRESS} WHERE service = ? AND session = ? AND (substr(names, 1, 1) <> 'p' OR {_POSITION} > ?)"


class PositionMark(Struct, frozen=True, array_like=True):
    """The position that the stored keys had reached at one moment."""

    position: str
    latest_timestamp: datetime
    """The keys of all later events follow `position`."""
    unix_time: float


FIRST_MARK = PositionMark(FIRST_POSITION, MIN_SORT_KEY[0], 0)


def advance_marks(marks: list[PositionMark], current: PositionMark, verified_until: datetime) -> list[PositionMark]:
    """Return `marks` and `current`, from the last mark before which no key is of an event that may be listed late."""
    start_index = max(
        index
        for index, mark in enumerate(marks)
        if not index
        or (mark.latest_timestamp <= verified_until and mark.unix_time + MAX_LISTING_LAG <= current.unix_time)
    )
    first_mark, *recent_marks = marks[start_index:]
    if current.unix_time >= marks[-1].unix_time + _MARK_INTERVAL:
        recent_marks.append(current)
    return [first_mark, *recent_marks[-_MAX_RECENT_MARKS:]]


class DispatchedKeys:
    """A set that moves its keys to a temporary file when they exceed `_MAX_MEMORY_KEYS`."""

    def __init__(self) -> None:
        self._keys: set[str] = set()
        self._file: KeyFile | None = None

    def __bool__(self) -> bool:
        return bool(self._keys or self._file)

    def __contains__(self, key: str) -> bool:
        return key in self._keys or bool(self._file and self._file.read_flags(key))

    def add_keys(self, keys: Collection[str]) -> None:
        self._keys.update(keys)
        if len(self._keys) > _MAX_MEMORY_KEYS:
            self._file = self._file or KeyFile()
            self._file.write_flags(dict.fromkeys(self._keys, DISPATCHED))
            self._keys = set()

    async def load_keys(self, store: Store, service: str, session_id: str, after_position: str) -> None:
        """Add the keys in the rows after `after_position`, and in rows that have no position."""
        row_filter = [service, session_id, after_position]
        # Each page has its own transaction, so that a long history does not delay the renewal of the lease.
        for page_range in await store.transact(SCHEMA, partial(_list_page_ranges, row_filter=row_filter)):
            self.add_keys(await store.transact(SCHEMA, partial(_read_page, parameters=[*row_filter, *page_range])))


def _list_page_ranges(tx: Transaction, row_filter: list[str]) -> list[tuple[str, str]]:
    """Return the first and last position of each group of rows that has about `_PAGE_BYTES`."""
    query = (
        "SELECT min(row_position), max(row_position) FROM ("
        f"SELECT row_position, sum(row_size) OVER (ORDER BY row_position) / {_PAGE_BYTES} AS page FROM ("
        f"SELECT {_POSITION} AS row_position, length(names) AS row_size FROM {_ROWS}"
        ") AS sizes) AS pages GROUP BY page"
    )
    return list(tx.execute(query, row_filter).fetchall())


def _read_page(tx: Transaction, parameters: list[str]) -> list[str]:
    rows = tx.execute(f"SELECT names FROM {_ROWS} AND {_POSITION} BETWEEN ? AND ?", parameters).fetchall()
    return [key for (keys,) in rows for key in keys.split() if not key.startswith("p")]
