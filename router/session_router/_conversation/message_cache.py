"""Caches the messages of recently saved conversations, so that reopening one does not read every row again."""

import threading
from collections import OrderedDict
from typing import NamedTuple

_MAX_BYTES = 32 * 2**20
_MIN_MESSAGE_COUNT = 100  # reading fewer rows is a negligible part of a turn


type CacheKey = tuple[str, str]
"""The store's name and the conversation's id."""


class CacheEntry(NamedTuple):
    version: str
    """Random for each save, so a match with the stored version proves that the messages are current."""
    messages: tuple[bytes, ...]
    byte_count: int


class MessageCache:
    """Past `_MAX_BYTES`, the least recently saved entries are evicted."""

    def __init__(self) -> None:
        self._entries: OrderedDict[CacheKey, CacheEntry] = OrderedDict()
        self._byte_count = 0
        self._lock = threading.RLock()  # a router may serve several event loops

    def get_entry(self, key: CacheKey) -> CacheEntry | None:
        return self._entries.get(key)

    def put_messages(
        self, key: CacheKey, version: str, messages: tuple[bytes, ...], base_version: str | None, unchanged_count: int
    ) -> None:
        """The first `unchanged_count` of `messages` are those of `base_version`."""
        base = self.get_entry(key)
        if base and base.version == base_version:
            byte_count = base.byte_count - sum(map(len, base.messages[unchanged_count:]))
        else:
            byte_count = sum(map(len, messages[:unchanged_count]))
        entry = CacheEntry(version, messages, byte_count + sum(map(len, messages[unchanged_count:])))
        with self._lock:
            self.remove_entry(key)
            if len(messages) < _MIN_MESSAGE_COUNT or entry.byte_count > _MAX_BYTES:
                return
            self._entries[key] = entry
            self._byte_count += entry.byte_count
            while self._byte_count > _MAX_BYTES:
                self.remove_entry(next(iter(self._entries)))

    def remove_entry(self, key: CacheKey) -> None:
        with self._lock:
            if entry := self._entries.pop(key, None):
                self._byte_count -= entry.byte_count
