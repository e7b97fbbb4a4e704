"""Lists the events that a reader replays, when the `ReplayLog` does not have them."""

import contextlib
import math
from collections.abc import Callable, Iterable, Sequence

from ..._core.ordering import ReadPass, compute_event_key
from ..._core.session_state import SessionState
from ..._dispatch.spool import MAX_QUEUE_BYTES, estimate_memory_bytes
from ..._http.client import Client
from ..._http.listing import Listing
from ..._session.consumer.history_tail import list_tail
from ...errors import LimitError, NotFoundError
from ...events import Event
from .replay_log import LogEntry

_MAX_HISTORY_BYTES = 128 * 2**20


class TailRecorder:
    """An `EventPublisher` that keeps the first listing of a restored attachment, from which most readers resume."""

    def __init__(self, is_syncing: Callable[[], bool]) -> None:
        """A listing after `is_syncing()` is ignored: it may be unfinished at `take_events`, and so leave a gap."""
        self._is_syncing = is_syncing
        self._events: dict[object, Event] = {}
        self._free_bytes = MAX_QUEUE_BYTES

    def publish_events(self, session_id: str, batch: Sequence[Event], *, is_live: bool) -> None:
        if self._free_bytes >= 0 and not is_live and self._is_syncing():
            self._free_bytes -= estimate_memory_bytes(batch)
            for event in batch:
                key = event.id or compute_event_key(event), event.queued
                self._events.pop(key, None)  # a repeated listing may start earlier, so its order applies
                self._events[key] = event

    def needs_previews(self, session_id: str) -> bool:
        return False

    def take_events(self) -> list[Event]:
        """Stop recording. Return the listed events, or none if they exceeded the memory limit."""
        events = list(self._events.values()) if self._free_bytes >= 0 else []
        self._events = {}
        self._free_bytes = -1
        return events


class HistoryLoader:
    """Passes listings through a separate `SessionState`, which yields the events that an attachment would dispatch."""

    def __init__(self, client: Client, session_id: str, *, follow: bool) -> None:
        self._client = client
        self._session_id = session_id
        self._follow = follow
        self._state = SessionState()
        self._byte_count = 0
        self.entries: list[LogEntry] = []
        self.is_complete = True
        """Whether `entries` starts at the session's first event."""

    async def load_history(self, after: str | None) -> None:
        """List the history back to the page that has the id `after`, or else all of it."""

        def is_last_received(event: Event) -> bool:
            return event.id == after and not event.queued

        tail = await list_tail(self._client, self._session_id, is_last_received) if after and not self._follow else None
        if tail is None:
            await self._admit_listing(None)
            self._infer_joined_inputs()
        else:
            self.is_complete = not any(map(is_last_received, tail))
            self.admit_tail(tail)
        for thread in list(self._state.threads.by_id.values()) if self._follow else ():
            if not thread.is_primary:
                with contextlib.suppress(NotFoundError):  # a grader's thread may have no event listing
                    await self._admit_listing(thread.id)

    def admit_tail(self, events: Iterable[Event]) -> None:
        """Add the newest events of the primary's history, oldest first."""
        self._admit_events(events, self._start_read_pass(None))
        self._infer_joined_inputs()

    async def _admit_listing(self, thread_id: str | None) -> None:
        read_pass = self._start_read_pass(thread_id)
        listing = self._client.list_events(self._session_id, thread_id=thread_id)
        while (page := await self._fetch_page(listing)) is not None:
            self._admit_events(page, read_pass)

    async def _fetch_page(self, listing: Listing[Event]) -> list[Event] | None:
        page = await listing.next_page()
        self._byte_count += estimate_memory_bytes(page or ())
        if self._byte_count > _MAX_HISTORY_BYTES:
            raise LimitError(
                f"The events to replay exceed {_MAX_HISTORY_BYTES >> 20} MiB. Pass a later event id as `after`, "
                "or use client.list_events()."
            )
        return page

    def _start_read_pass(self, thread_id: str | None) -> ReadPass:
        return self._state.deduplicator.start_read_pass(thread_id, is_live=False)

    def _admit_events(self, events: Iterable[Event], read_pass: ReadPass) -> None:
        for event in events:
            thread = self._state.deduplicator.admit_event(event, read_pass)
            self._take_inferred_events()
            if thread and not event.queued:
                self.entries.append(LogEntry(event, self._follow and not thread.is_primary))

    def _infer_joined_inputs(self) -> None:
        self._state.apply_as_processed(self._state.missing_timestamps.take_joined_inputs(math.inf))
        self._take_inferred_events()

    def _take_inferred_events(self) -> None:
        if self._state.inferred_events:
            self.entries += [LogEntry(event) for event, _ in self._state.take_changes().inferred_events]
