"""Keeps events for an `events()` loop that has not started. Past a memory limit it keeps only their ids, on disk."""

import contextlib
import marshal
import sys
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import anyio

from ... import events
from ..._core.missing_timestamps import copy_as_processed
from ..._dispatch.observers import Item
from ..._dispatch.spool import ITEM_OVERHEAD_BYTES, Spool, estimate_memory_bytes
from ..._http.listing import Listing
from ..._timing import LISTING_LAG
from ...errors import LimitError, NotFoundError, SessionError
from ..runtime import SessionRuntime

type Entry = Item | str | None
"""An item, the id of an event to fetch from the history, or None for an item that no loop needs."""

_FINAL_TYPES = (events.SessionStatusTerminated, events.SessionDeleted)
_UNLISTED_TYPES = (events.SessionUsage, events.Unknown, *_FINAL_TYPES)
_LISTED_TYPES = frozenset(
    cls
    for cls in events.CLASSES.values()
    if not issubclass(cls, (events.ClientEvent, events.PreviewEvent, *_UNLISTED_TYPES))
)
"""The classes whose events the history always has. It may omit a client's event while that is queued."""
_MAX_LISTING_LAG = 15.0
_MAX_MEMORY_ENTRIES = 60_000
"""The deduplicator keeps as many ids in memory, so an entry adds only two references."""


class _Block(NamedTuple):
    """Consecutive entries. Their ids and thread ids are on disk."""

    end_index: int
    items_by_offset: dict[int, Item]
    pages: Sequence[int]


class EventBuffer:
    """A window on the sequence of dispatched items, from `start_index` up to `end_index`."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.start_index = 0
        self.end_index = 0
        self._entries: deque[Entry] = deque()
        self._thread_ids: deque[str] = deque()
        self._byte_count = 0
        self._blocks: list[_Block] = []
        """The entries that precede `_entries`. The first block may start before `start_index`."""
        self._spool: Spool | None = None
        self._is_disk_writable = True

    def append_events(self, items: list[Item], thread_ids: list[str]) -> None:
        self.end_index += len(items)
        self._thread_ids += thread_ids
        free_bytes = self.max_bytes - self._byte_count
        may_fit = free_bytes >= ITEM_OVERHEAD_BYTES * len(items)  # a full buffer needs no estimate
        if may_fit and (size_bytes := estimate_memory_bytes(items)) <= free_bytes:
            self._byte_count += size_bytes
            self._entries += items
        else:
            self._entries += [
                item.id if type(item) in _LISTED_TYPES and item.id else self._compact_item(item)  # type: ignore[union-attr]
                for item in items
            ]
        if len(self._entries) > _MAX_MEMORY_ENTRIES and self._is_disk_writable:
            self._write_block()

    def discard_before(self, index: int) -> None:
        while self._spool and self._blocks and self._blocks[0].end_index <= index:
            block = self._blocks.pop(0)
            self._byte_count -= estimate_memory_bytes(list(block.items_by_offset.values()))
            self._spool.free_pages(block.pages)
        if index >= self.end_index:
            self._entries.clear()
            self._thread_ids.clear()
            self._byte_count = 0
        else:
            for _ in range(index - (self.end_index - len(self._entries))):
                self._thread_ids.popleft()
                entry = self._entries.popleft()
                if entry is not None and not isinstance(entry, str):
                    self._byte_count -= estimate_memory_bytes([entry])
        self.start_index = max(self.start_index, index)

    def copy_entries(self) -> deque[tuple[Entry, str]]:
        self._read_blocks()
        return deque(zip(self._entries, self._thread_ids, strict=True))

    def _write_block(self) -> None:
        if self._spool is None:
            # Not the session's spool, which drops previews while its file is in use.
            self._spool = Spool(0, sys.maxsize)
            weakref.finalize(self, self._spool.close)
        entries = list(self._entries)
        # `max_bytes` bounds the items, and pickling them is slow.
        items_by_offset = {
            offset: entry for offset, entry in enumerate(entries) if entry is not None and not isinstance(entry, str)
        }
        for offset in items_by_offset:
            entries[offset] = None
        try:
            pages = self._spool.write_items(marshal.dumps((entries, list(self._thread_ids))))
        except LimitError:  # as in a read-only container
            self._is_disk_writable = False
            return
        self._blocks.append(_Block(self.end_index, items_by_offset, pages))
        self._entries.clear()
        self._thread_ids.clear()

    def _read_blocks(self) -> None:
        while self._spool and self._blocks:
            block = self._blocks.pop()
            entries, thread_ids = marshal.loads(self._spool.read_items(block.pages))
            for offset, item in block.items_by_offset.items():
                entries[offset] = item
            self._entries.extendleft(reversed(entries))
            self._thread_ids.extendleft(reversed(thread_ids))
        self.discard_before(self.start_index)

    def _compact_item(self, item: Item) -> Entry:
        if not isinstance(item, events.Event) or item.queued or isinstance(item, events.PreviewEvent):
            return None
        if item.id and not isinstance(item, _UNLISTED_TYPES):
            return item.id
        # The history may omit these events, so they are kept up to twice `max_bytes`.
        size_bytes = estimate_memory_bytes([item])
        if self._byte_count + size_bytes > 2 * self.max_bytes and not isinstance(item, _FINAL_TYPES):
            return item.id if isinstance(item, events.Unknown) and item.id else None
        self._byte_count += size_bytes
        return item


class EventFetcher:
    """Fetches events by id, a page at a time. A cancelled fetch can be repeated."""

    def __init__(self, runtime: SessionRuntime, entries: Iterable[tuple[Entry, str]]) -> None:
        self._runtime = runtime
        self._required_ids = {entry for entry, _ in entries if isinstance(entry, str)}
        self._fetched_events: dict[str, events.Event] = {}
        self._listings: dict[str | None, Listing[events.Event]] = {}
        self._listing_time = anyio.current_time()
        self._deadline = self._listing_time + _MAX_LISTING_LAG

    async def fetch_event(self, event_id: str, thread_id: str) -> events.Event:
        state = self._runtime.state
        # The primary's history has some events of child threads too.
        sources = [None] if state.threads.get_thread(thread_id).is_primary else [None, thread_id]
        while True:
            for source in sources:
                await self._read_until_found(event_id, source)
            event = self._fetched_events.pop(event_id, None)
            if event:
                return copy_as_processed(event, state.deduplicator.latest_timestamp) if event.queued else event
            if self._listing_time >= self._deadline or state.turn.end_reason == "deleted":
                raise SessionError(
                    f"events() cannot resume: the event {event_id} is no longer buffered, and the session's history "
                    "does not have it. The events from before this loop were skipped. Call events() before send()."
                )
            await anyio.sleep_until(self._listing_time + LISTING_LAG)
            self._listings.clear()
            self._listing_time = anyio.current_time()

    async def _read_until_found(self, event_id: str, thread_id: str | None) -> None:
        runtime = self._runtime
        if thread_id not in self._listings:
            self._listings[thread_id] = runtime.client.list_events(runtime.session_id, thread_id=thread_id)
        with contextlib.suppress(NotFoundError):
            while event_id not in self._fetched_events:
                page = await runtime.retry_read("list events", self._listings[thread_id].next_page)
                if page is None:
                    return
                for event in page:
                    if event.id in self._required_ids:
                        self._required_ids.remove(event.id)
                        self._fetched_events[event.id] = event
