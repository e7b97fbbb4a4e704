"""Paginated listings, with limits for a server whose pagination does not terminate."""

from collections import deque
from collections.abc import Awaitable, Callable, Generator
from typing import Any, NamedTuple, Self

from .._logging import Log
from ..errors import APIConnectionError, LimitError

_MAX_PAGES = 10_000
_MAX_ITEMS = 1_000_000
_MAX_STALLED_PAGES = 500
_MAX_COLLECTED_BYTES = 2**30
_PAGES_PER_WARNING = 250


class Page[T](NamedTuple):
    items: list[T]
    next_cursor: str | None
    byte_count: int
    requested_size: int
    """The request's `limit`, or 0 if it had none."""


class Listing[T]:
    """A paginated list. `async for` fetches pages on demand, and `await` returns all remaining items.

    Both raise the exceptions of `next_page`. `await` also raises `LimitError` after 1 GiB of responses.
    """

    def __init__(self, fetch: Callable[[str | None], Awaitable[Page[T]]]) -> None:
        self._fetch_page = fetch
        self._cursor: str | None = None
        self._used_cursors: set[str | None] = set()
        self._has_next_page = True
        self._buffered_items: deque[T] = deque()
        self._last_item: T | None = None
        self._item_count = 0
        self._requested_count = 0
        self._byte_count = 0
        self._stalled_page_count = 0

    async def next_page(self) -> list[T] | None:
        """Return the next page, which may be empty, or None after the last. A failed page can be requested again.

        Raises:
            APIError: The request failed, or the server repeated a cursor.
            LimitError: The listing is over 10,000 pages or 1,000,000 items, 500 consecutive pages had no new item,
                or a page of one item is over 256 MiB.
        """
        if not self._has_next_page:
            return None
        self._check_limits()
        page = await self._fetch_page(self._cursor)
        self._record_page(page)
        return page.items

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        while not self._buffered_items:
            if (page := await self.next_page()) is None:
                raise StopAsyncIteration
            self._buffered_items.extend(page)
        return self._buffered_items.popleft()

    def __await__(self) -> Generator[Any, None, list[T]]:
        return self._collect_items().__await__()

    async def _collect_items(self) -> list[T]:
        items = list(self._buffered_items)
        self._buffered_items.clear()
        while (page := await self.next_page()) is not None:
            items += page
            if self._has_next_page and self._byte_count > _MAX_COLLECTED_BYTES:
                raise LimitError(
                    f"The listing is over the limit of {_MAX_COLLECTED_BYTES >> 30} GiB for `await`. Use `async for`."
                )
        return items

    def _record_page(self, page: Page[T]) -> None:
        self._used_cursors.add(self._cursor)
        self._cursor = page.next_cursor
        self._has_next_page = bool(page.next_cursor)
        self._item_count += len(page.items)
        # A short page counts as full, because reaching _MAX_PAGES would take 10 minutes at the default rate limit.
        self._requested_count += max(page.requested_size, len(page.items))
        self._byte_count += page.byte_count
        if page.items and page.items[-1] != self._last_item:
            self._last_item = page.items[-1]
            self._stalled_page_count = 0
        else:
            self._stalled_page_count += 1
        if self._has_next_page and len(self._used_cursors) % _PAGES_PER_WARNING == 0:
            Log().warning("a listing has not ended yet", pages=len(self._used_cursors), items=self._item_count)

    def _check_limits(self) -> None:
        if self._cursor in self._used_cursors:
            raise APIConnectionError("The server repeated a page cursor. Check base_url and any proxy.", transient=True)
        if self._stalled_page_count >= _MAX_STALLED_PAGES:
            raise LimitError(
                f"The server returned {_MAX_STALLED_PAGES} consecutive pages with a new cursor and no new item, "
                "which is the limit. Check base_url and any proxy."
            )
        if len(self._used_cursors) >= _MAX_PAGES or self._requested_count >= _MAX_ITEMS:
            raise LimitError(
                f"The listing has not ended after {len(self._used_cursors):,} pages and {self._item_count:,} items. "
                f"The limits are {_MAX_PAGES:,} pages and {_MAX_ITEMS:,} items, where a page counts as its `limit`. "
                "Add a filter, or check base_url and any proxy."
            )
