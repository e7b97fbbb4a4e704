"""Keeps the latest events of a shared attachment, so that its readers replay them without listing the history."""

import heapq
from collections import OrderedDict
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from ..._core.ordering import compute_event_key
from ..._core.outcomes import Outcome
from ..._core.threads import Thread
from ..._dispatch.observers import Item
from ..._dispatch.spool import estimate_memory_bytes
from ...events import Event

_MIN_DATETIME = datetime.min.replace(tzinfo=UTC)


class LogEntry(NamedTuple):
    event: Event
    is_followed: bool = False
    """Whether the event is a followed child thread's, and so has no position relative to the primary's events."""

    @property
    def timestamp(self) -> datetime:
        return self.event.processed_at or _MIN_DATETIME


class ReplayLog:
    """The newest events of a session. It is a `ProgressTracker` in order to receive them, and it skips none."""

    is_revoked = False

    def __init__(self, max_bytes: int, *, follow: bool, has_history: bool) -> None:
        """`has_history` is whether the attachment dispatches the session's events from the first one."""
        self._max_bytes = max_bytes
        self._follow = follow
        self._entries: OrderedDict[object, LogEntry] = OrderedDict()
        self._byte_count = 0
        self._is_complete = has_history
        self._is_contiguous = has_history
        """Whether the log has every event that follows its first entry."""

    def get_entries(self, after: str | None) -> list[LogEntry] | None:
        """Return all entries, or None if the log may lack an event that follows the id `after`."""
        entries = list(self._entries.values())
        if self._is_complete:
            # The reader may have received `after` from a replica that is ahead of this one.
            return entries if not after or any(entry.event.id == after for entry in reversed(entries)) else None
        index = find_entry_index(entries, after)
        if index is None or self._follow or not self._is_contiguous:
            return None
        return entries if entries[0].timestamp <= entries[index].timestamp else None

    def get_last_entry(self) -> LogEntry | None:
        return next(reversed(self._entries.values()), None)

    def merge_history(self, history: list[LogEntry], *, is_complete: bool) -> list[LogEntry]:
        """Add a listing that ends at the newest listable event. Return all entries, even if they exceed `max_bytes`."""
        listed_keys = {compute_event_key(entry.event) for entry in history}
        start_time = history[0].timestamp if history and not is_complete else _MIN_DATETIME
        unlisted = [
            entry for key, entry in self._entries.items() if key not in listed_keys and entry.timestamp >= start_time
        ]
        entries = list(heapq.merge(history, unlisted, key=lambda entry: entry.timestamp))
        self._entries.clear()
        self._byte_count = 0
        self._is_complete = is_complete
        self._is_contiguous = True
        for entry in entries:
            self._append_entry(entry)
        return entries

    def select_items(self, item: Item, thread: Thread, *, is_syncing: bool) -> Sequence[Item]:
        if isinstance(item, Event) and not item.queued:
            self._append_entry(LogEntry(item, self._follow and not thread.is_primary))
        return (item,)

    def get_outcome_key(self, outcome: Outcome) -> str:
        return ""

    def should_dispatch_outcome(self, outcome: Outcome, key: str) -> bool:
        return True

    def commit_item(self, item: Item, thread: Thread) -> None:
        pass

    def _append_entry(self, entry: LogEntry) -> None:
        if self._entries.setdefault(compute_event_key(entry.event), entry) is entry:
            self._byte_count += estimate_memory_bytes([entry.event])
        while self._byte_count > self._max_bytes:
            _, evicted = self._entries.popitem(last=False)
            self._byte_count -= estimate_memory_bytes([evicted.event])
            self._is_complete = False


def find_entry_index(entries: Sequence[LogEntry], event_id: str | None) -> int | None:
    """Return the index of the primary thread's event with `event_id`, or None if `entries` does not have it."""
    for index in reversed(range(len(entries) if event_id else 0)):
        if entries[index].event.id == event_id and not entries[index].is_followed:
            return index
    return None


def precedes_tail(entry: LogEntry, tail: Sequence[LogEntry]) -> bool:
    """Whether `entry` is older than the listing `tail`, so that events may lie between them."""
    return bool(tail) and entry.timestamp <= tail[0].timestamp and find_entry_index(tail, entry.event.id) is None


def select_events_after(entries: Sequence[LogEntry], after: str | None) -> list[Event]:
    """Return the events that a reader lacks if the last one that it received has the id `after`."""
    last_index = find_entry_index(entries, after)
    if last_index is None:
        return [entry.event for entry in entries]
    # If that event was listed late here, the reader may have received it elsewhere before the newer ones.
    last_time = entries[last_index].timestamp
    return [
        entry.event
        for index, entry in enumerate(entries)
        if index > last_index or entry.is_followed or entry.timestamp > last_time
    ]
