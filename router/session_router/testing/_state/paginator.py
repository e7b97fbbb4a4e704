"""Cursor pagination for the list endpoints."""

import math
from base64 import urlsafe_b64decode, urlsafe_b64encode
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from datetime import datetime
from itertools import islice

from .protocol import HttpError, JsonObject, Request, require
from .runtime import SimRuntime

type SortKey = tuple[float, int]
"""A time, and a sequence number to break ties."""

_MAX_LIMIT = 1000
_HALF_MICROSECOND = 5e-7


def parse_timestamp(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp).timestamp()


def parse_time_window(request: Request) -> tuple[float, float]:
    """Return the open interval of times that the request's `created_at[...]` filters select."""

    def parse_bound(name: str, shift: float, default: float) -> float:
        value = request.get_param(f"created_at[{name}]")
        try:
            return default if value is None else parse_timestamp(value) + shift
        except ValueError:
            raise HttpError(f"created_at[{name}] is not an RFC 3339 time") from None

    return (
        max(parse_bound("gt", _HALF_MICROSECOND, -math.inf), parse_bound("gte", -_HALF_MICROSECOND, -math.inf)),
        min(parse_bound("lt", -_HALF_MICROSECOND, math.inf), parse_bound("lte", _HALF_MICROSECOND, math.inf)),
    )


def _encode_cursor(order: str, direction: str, key: SortKey) -> str:
    return urlsafe_b64encode(f"{order} {direction} {key[0]!r} {key[1]}".encode()).decode()


def _decode_cursor(cursor: str, order: str) -> tuple[str, SortKey]:
    try:
        cursor_order, direction, time, sequence_number = urlsafe_b64decode(cursor).decode().split()
        key = float(time), int(sequence_number)
    except ValueError:
        raise HttpError("page is not a cursor") from None
    require(cursor_order == order, "page was made for another order")
    return direction, key


class Paginator[T]:
    """Items in time order. A cursor is a sort key, so it skips items that are later inserted before it."""

    def __init__(self, runtime: SimRuntime) -> None:
        self._runtime = runtime
        self._keys: list[SortKey] = []
        self.items: list[T] = []

    def add_item(self, time: float, item: T) -> SortKey:
        key = time, next(self._runtime.sequence_numbers)
        index = bisect_right(self._keys, key)
        self._keys.insert(index, key)
        self.items.insert(index, item)
        return key

    def remove_item(self, key: SortKey) -> None:
        index = bisect_left(self._keys, key)
        del self._keys[index]
        del self.items[index]

    def get_page(
        self,
        request: Request,
        predicate: Callable[[float, T], bool],
        serialize: Callable[[T], JsonObject],
        *,
        order: str = "asc",
        is_bidirectional: bool = False,
    ) -> JsonObject:
        order = request.get_param("order") or order
        require(order in ("asc", "desc"), "order must be asc or desc")
        limit = request.get_param("limit") or str(_MAX_LIMIT)
        require(limit.isdecimal() and 1 <= int(limit) <= _MAX_LIMIT, f"limit must be 1 to {_MAX_LIMIT}")
        page_size = min(int(limit), self._runtime.quirks.page_size)
        cursor = request.get_param("page")
        direction, start = _decode_cursor(cursor, order) if cursor else ("next", None)

        indexes = self._get_indexes_after(start, ascending=(order == "asc") == (direction == "next"))
        page_indexes = list(islice((i for i in indexes if predicate(self._keys[i][0], self.items[i])), page_size + 1))
        has_next = len(page_indexes) > page_size
        has_previous = start is not None
        del page_indexes[page_size:]
        if direction != "next":
            page_indexes.reverse()
            has_next, has_previous = has_previous, has_next

        def build_cursor(direction: str, end: int, has_more: bool) -> str | None:
            return (
                _encode_cursor(order, direction, self._keys[page_indexes[end]]) if has_more and page_indexes else None
            )

        page = {
            "data": [serialize(self.items[i]) for i in page_indexes],
            "next_page": build_cursor("next", -1, has_next),
        }
        return {**page, "prev_page": build_cursor("prev", 0, has_previous)} if is_bidirectional else page

    def _get_indexes_after(self, key: SortKey | None, *, ascending: bool) -> range:
        if ascending:
            return range(bisect_right(self._keys, key) if key else 0, len(self._keys))
        return range(bisect_left(self._keys, key) if key else len(self._keys))[::-1]
