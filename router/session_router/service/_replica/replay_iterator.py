"""Iterates over the replayed events of one reader, and then over its live events."""

from collections import deque
from collections.abc import AsyncIterator, Collection, Sequence
from itertools import batched
from typing import Self

from anyio.lowlevel import checkpoint

from ..._core.ordering import compute_event_key
from ..._dispatch.spool import Backlog, Spool, estimate_memory_bytes
from ..._session.consumer.subscribers import copy_event
from ...events import Event, PreviewEvent

_EVENTS_PER_CHUNK = 128


class ReplayIterator:
    """A cancelled `anext` loses no event. `known_keys` has the keys of the events that the replay covers."""

    def __init__(
        self, replayed: Sequence[Event], known_keys: Collection[object], live: AsyncIterator[Event], spool: Spool
    ) -> None:
        self._chunks: Backlog[Sequence[Event]] = Backlog(spool)
        for chunk in batched(replayed, _EVENTS_PER_CHUNK, strict=False):
            self._chunks.put_item(chunk, estimate_memory_bytes(chunk))
        self._current_chunk: deque[Event] = deque()
        self._known_keys = known_keys
        self._live = live

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        if self._chunks.length and not self._current_chunk:
            await checkpoint()
            if self._chunks.length:
                self._current_chunk.extend(self._chunks.take_item())
        if self._current_chunk:
            return copy_event(self._current_chunk.popleft())
        while True:
            event = await anext(self._live)
            if isinstance(event, PreviewEvent) or compute_event_key(event) not in self._known_keys:
                return event

    def discard_replay(self) -> None:
        self._chunks.clear()
        self._current_chunk.clear()
