"""Lets a passive attachment read the events of this replica's own attachment, instead of opening a stream."""

import contextlib
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from enum import Enum, auto

import anyio

from ..._dispatch.runtime import ConditionNotifier
from ..._dispatch.spool import MAX_QUEUE_BYTES, estimate_memory_bytes
from ..._session.consumer.subscribers import copy_event
from ..._session.protocols import DrainableStream
from ...events import Event


class StreamMode(Enum):
    DIRECT = auto()
    """Every stream is opened at the API."""
    RELAYED = auto()
    """The primary's events come from the owner on this replica. The streams of child threads are opened at the API."""
    PARKED = auto()
    """No stream is open. If this replica claims the session, the primary's events are relayed from the start."""


class RelayedStream:
    """A stream that makes no request. Like a connection, it buffers events until it is drained."""

    def __init__(self, apply_page: Callable[[list[Event]], None], *, needs_previews: bool) -> None:
        self._apply_page = apply_page
        self.needs_previews = needs_previews
        self._batches: deque[tuple[list[Event], bool]] = deque()
        self._free_bytes = MAX_QUEUE_BYTES
        self._notifier = ConditionNotifier()

    def put_batch(self, batch: list[Event], *, is_live: bool) -> None:
        if self._free_bytes >= 0:
            self._free_bytes -= estimate_memory_bytes(batch)
            self._batches.append((batch, is_live))
            self._notifier.notify_waiters()

    async def drain(self, take: Callable[[list[Event]], None]) -> None:
        """Pass the batches on. Return if the buffer has overflowed, so that the reader lists what it missed."""
        while self._free_bytes >= 0:
            await self._notifier.wait_until(lambda: self._batches)
            while self._batches:
                batch, is_live = self._batches.popleft()
                events = [copy_event(event) for event in batch]  # the owner's observers may modify theirs
                (take if is_live else self._apply_page)(events)
            if self._free_bytes >= 0:
                self._free_bytes = MAX_QUEUE_BYTES


class EventRelay:
    """Implements `EventPublisher` for the attachments that own a session on one replica."""

    def __init__(self) -> None:
        self._streams: dict[str, list[RelayedStream]] = {}

    def publish_events(self, session_id: str, batch: Sequence[Event], *, is_live: bool) -> None:
        for stream in self._streams.get(session_id, ()):
            stream.put_batch(list(batch), is_live=is_live)

    def needs_previews(self, session_id: str) -> bool:
        return any(stream.needs_previews for stream in self._streams.get(session_id, ()))

    @contextlib.asynccontextmanager
    async def subscribe_stream(self, session_id: str, stream: RelayedStream) -> AsyncIterator[RelayedStream]:
        streams = self._streams.setdefault(session_id, [])
        streams.append(stream)
        try:
            yield stream
        finally:
            streams.remove(stream)
            if not streams:
                del self._streams[session_id]


class StreamSwitch:
    """Implements `StreamSource` for one passive attachment. A reader whose stream it closes lists what it missed."""

    def __init__(
        self, relay: EventRelay, session_id: str, apply_page: Callable[[list[Event]], None], *, needs_previews: bool
    ) -> None:
        self._relay = relay
        self._session_id = session_id
        self._apply_page = apply_page
        self._needs_previews = needs_previews
        self._thread_ids_by_scope: dict[anyio.CancelScope, str | None] = {}
        self.mode = StreamMode.PARKED
        self.switch_count = 0

    def is_relayed(self, thread_id: str | None) -> bool:
        return self.mode is StreamMode.PARKED or (self.mode is StreamMode.RELAYED and thread_id is None)

    def set_mode(self, mode: StreamMode, *, has_gap: bool) -> None:
        """Close the streams that `mode` replaces and, if the relay may have missed events, the relayed ones."""
        was_relayed = {scope: self.is_relayed(thread_id) for scope, thread_id in self._thread_ids_by_scope.items()}
        self.mode = mode
        for scope, thread_id in self._thread_ids_by_scope.items():
            if was_relayed[scope] != self.is_relayed(thread_id) or (has_gap and was_relayed[scope]):
                self.switch_count += 1
                scope.cancel()

    @contextlib.asynccontextmanager
    async def open_stream(
        self,
        thread_id: str | None,
        api_stream: AbstractAsyncContextManager[DrainableStream],
        connection_scope: anyio.CancelScope,
    ) -> AsyncIterator[DrainableStream]:
        stream_context = api_stream
        if self.is_relayed(thread_id):
            relayed = RelayedStream(self._apply_page, needs_previews=self._needs_previews)
            is_primary = thread_id is None
            stream_context = (
                self._relay.subscribe_stream(self._session_id, relayed)
                if is_primary
                else contextlib.nullcontext(relayed)
            )
        self._thread_ids_by_scope[connection_scope] = thread_id
        try:
            async with stream_context as stream:
                yield stream
        finally:
            del self._thread_ids_by_scope[connection_scope]
