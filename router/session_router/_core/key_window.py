"""The keys of the most recent events. Older keys move to an archive, and a checkpoint has only a timestamp for them."""

import itertools
from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Protocol

# Bit flags that are recorded per key.
SEEN_ON_PRIMARY = 1
SEEN_ON_CHILD = 2
DISPATCHED = 4
UNTIMED = 8
"""The event has no timestamp, so only its key can identify it as a duplicate."""
_MARKER = 16
PINNED = 32
"""The event is a child's call whose copy on the primary thread has not arrived. Its state is retained until then."""

QUEUED_PREFIX = "queued "
_KEYS_PER_MARKER = 50


class KeyArchive(Protocol):
    """The flags of the keys that were evicted from memory."""

    def read_flags(self, key: str) -> int:
        """Return 0 if `key` is unknown."""

    def write_flags(self, flags_by_key: Mapping[str, int]) -> None: ...


class KeyWindow:
    """Keys in arrival order, with markers between them.

    A marker's key is a timestamp that no event before it exceeds. This saves storing a timestamp for each key.
    """

    def __init__(self) -> None:
        self.flags_by_key: dict[str, int] = {}
        self.next_marker_size = _KEYS_PER_MARKER
        """The size of `flags_by_key` at which a marker is due."""
        self.read_until: dict[str, datetime] = {}
        """The latest timestamp that was read from each thread, by thread id. The primary thread's id is empty."""
        self.boundary_keys: dict[str, set[str]] = {}
        """The keys of the events at `read_until`, by thread id. They are kept, as unread events may tie with them."""
        self.evicted_until: dict[str, datetime] = {}
        """The timestamp up to which each thread's events may have been evicted, by thread id."""

    def add_marker(self, timestamp: datetime) -> None:
        self.flags_by_key[timestamp.isoformat()] = _MARKER
        self.next_marker_size = len(self.flags_by_key) + _KEYS_PER_MARKER

    def copy_newest(self, min_count: int, max_count: int, since: datetime) -> KeyWindow:
        """Return a window of the keys from `since`, extended to `min_count` keys or cut to about `max_count`."""
        for count, (key, flags) in enumerate(reversed(self.flags_by_key.items())):
            if flags == _MARKER and count >= min_count:
                timestamp = datetime.fromisoformat(key)
                if count >= max_count or timestamp < since:
                    return self._copy_without_oldest(len(self.flags_by_key) - count, timestamp)
        return self._copy_without_oldest(0, since)

    def evict_oldest(
        self, retained_count: int, latest_timestamp: datetime, archive: KeyArchive
    ) -> tuple[KeyWindow, datetime]:
        """Write the older keys to `archive`. Return a window of the rest, and the latest timestamp of those evicted."""
        entries = iter(self.flags_by_key.items())
        evicted = dict(itertools.islice(entries, len(self.flags_by_key) - retained_count))
        archive.write_flags(evicted)
        # A listing of a child's older events adds no marker.
        timestamp = next((datetime.fromisoformat(key) for key, flags in entries if flags == _MARKER), latest_timestamp)
        return self._copy_without_oldest(len(evicted), timestamp), timestamp

    def _copy_without_oldest(self, evicted_count: int, timestamp: datetime) -> KeyWindow:
        """Return a window without the first `evicted_count` keys, none of whose events is later than `timestamp`."""
        window = KeyWindow()
        window.read_until = self.read_until.copy()
        window.boundary_keys = self.boundary_keys.copy()
        window.evicted_until = self.evicted_until.copy()
        if evicted_count:
            window._record_eviction(timestamp)
        boundary_keys = set[str]().union(*self.boundary_keys.values())
        entries = iter(self.flags_by_key.items())
        window.flags_by_key = {
            key: flags
            for key, flags in itertools.islice(entries, evicted_count)
            if key in boundary_keys or (flags & (UNTIMED | PINNED) and not self._has_processed_copy(key))
        }
        window.flags_by_key.update(entries)
        window.next_marker_size = len(window.flags_by_key) + _KEYS_PER_MARKER
        return window

    def _record_eviction(self, timestamp: datetime) -> None:
        for thread_id, read_until in self.read_until.items():
            margin = timedelta.resolution if thread_id in self.boundary_keys else timedelta()
            self.evicted_until[thread_id] = min(timestamp, read_until - margin)

    def _has_processed_copy(self, key: str) -> bool:
        return key.startswith(QUEUED_PREFIX) and not (
            self.flags_by_key.get(key.removeprefix(QUEUED_PREFIX), UNTIMED) & UNTIMED
        )
