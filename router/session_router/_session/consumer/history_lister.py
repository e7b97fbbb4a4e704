"""Lists as little of the primary thread's history as is needed.

An event can become listable after later ones, so no cursor or timestamp is a safe point to resume from. A listing of
the tail overlaps the known events, and a later listing of the unverified period finds the events that are further back.
"""

from collections.abc import Awaitable, Callable
from datetime import datetime, timedelta

import anyio

from ..._core.ordering import MAX_TIMESTAMP, MIN_SORT_KEY, ReadPass
from ..._core.turn_checkpoint import recover_text
from ..._http.client import Client
from ..._timing import MAX_LISTING_LAG
from ...errors import BadRequestError
from ...events import AgentMessage, Event
from ..runtime import SessionRuntime
from .history_tail import list_tail

_OVERLAP_EVENT_COUNT = 100
_TIMESTAMP_MARGIN = timedelta(milliseconds=1)
"""Allows for a server that rounds timestamps."""
_FIRST_AUDIT_DELAY = 2 * MAX_LISTING_LAG
"""Seconds from the attach until the verified period is listed again. Each further audit is due at twice the age."""

type PageHandler = Callable[[list[Event]], Awaitable[None]]


class HistoryLister:
    """Each method passes the events to `on_page`, oldest first, and records on `read_pass` whether it omitted any."""

    def __init__(self, runtime: SessionRuntime) -> None:
        self._session_id = runtime.session_id
        self._deduplicator = runtime.state.deduplicator
        self._turn = runtime.state.turn
        self._is_shared_reader = runtime.stream_source is not None
        self._reference_timestamp = MIN_SORT_KEY[0]
        self._reference_time = anyio.current_time()
        """A local time at which the server's clock had reached `_reference_timestamp`."""
        self._attach_time = anyio.current_time()
        self._audit_delay = _FIRST_AUDIT_DELAY
        self.has_unverified_gap = False
        """Whether no listing since the stream last opened has covered the unverified period."""

    @property
    def _can_omit_events(self) -> bool:
        # An aborted listing may have returned a call without its answer, anywhere in the history.
        return self._deduplicator.has_long_history and not self._deduplicator.has_unfinished_listing

    def record_gap(self) -> None:
        self.has_unverified_gap = True

    async def list_recent(self, client: Client, read_pass: ReadPass, on_page: PageHandler, since: datetime) -> None:
        """List the newest events, back to where they overlap the known events that precede `since`."""

        def is_overlap(event: Event) -> bool:
            timestamp = event.processed_at
            return timestamp is not None and timestamp <= since and self._deduplicator.was_read_on_primary(event)

        server_time = self._estimate_server_time()
        tail = None
        if self._can_omit_events and since > MIN_SORT_KEY[0]:
            tail = await list_tail(client, self._session_id, is_overlap, _OVERLAP_EVENT_COUNT)
        if tail is None or not await self._recover_text(client, tail):
            await self._list_ascending(client, on_page)
            return
        read_pass.is_partial = True
        await on_page(tail)
        oldest_timestamp = next((event.processed_at for event in tail if event.processed_at), None)
        verified_until = self._deduplicator.verified_until
        if oldest_timestamp and verified_until and oldest_timestamp <= verified_until:
            self._record_verified(server_time)

    async def list_unverified(
        self, client: Client, read_pass: ReadPass, on_page: PageHandler, since: datetime = MAX_TIMESTAMP
    ) -> None:
        """List the period in which an event may have become listable since it was last listed, and from `since`."""
        since = min(since, self._deduplicator.verified_until or MIN_SORT_KEY[0])
        if self._can_omit_events and since > MIN_SORT_KEY[0]:
            read_pass.is_partial = True
            await self._list_ascending(client, on_page, created_at_gte=since)
        else:
            await self._list_ascending(client, on_page)

    async def list_late_events(self, client: Client, read_pass: ReadPass, on_page: PageHandler) -> None:
        """List the unverified period. If an audit is due, also find the events that exceeded `MAX_LISTING_LAG`."""
        if anyio.current_time() < self._attach_time + self._audit_delay:
            await self.list_unverified(client, read_pass, on_page)
            return
        # An earlier event cannot be identified as new, because the checkpoint omits the keys.
        await self.list_unverified(
            client, read_pass, on_page, self._deduplicator.omitted_until.get("", MIN_SORT_KEY[0])
        )
        self._audit_delay = 2 * (anyio.current_time() - self._attach_time)

    async def _list_ascending(self, client: Client, on_page: PageHandler, **filters: datetime) -> None:
        server_time = self._estimate_server_time()
        listing = client.list_events(self._session_id, thread_id=None, **filters)
        start_time = anyio.current_time()
        while (page := await listing.next_page()) is not None:
            recover_text(self._turn, page)
            await on_page(page)
        # The listing started no earlier than its duration before the newest event.
        duration = timedelta(seconds=anyio.current_time() - start_time)
        self._record_verified(max(server_time, _subtract_duration(self._estimate_server_time(), duration)))

    async def _recover_text(self, client: Client, tail: list[Event]) -> bool:
        """Recover the text that a checkpoint omits from `tail`, or else by listing from the event's timestamp.

        Return False if the server rejects the filters of that listing.
        """
        recover_text(self._turn, tail)
        for event in list(filter(self._requires_text, self._turn.events_without_text.values())):
            filters = {"created_at_gte": event.processed_at - _TIMESTAMP_MARGIN} if event.processed_at else {}
            listing = client.list_events(self._session_id, thread_id=None, types=[event.type], **filters)
            try:
                while event.id in self._turn.events_without_text and (page := await listing.next_page()) is not None:
                    recover_text(self._turn, page)
            except BadRequestError:
                return False
        return True

    def _requires_text(self, event: Event) -> bool:
        """Whether `event` justifies a listing. An earlier message does only if this attachment has yet to report it."""
        turn = self._turn
        if not isinstance(event, AgentMessage) or (turn.message.value and turn.message.value.id == event.id):
            return True
        return event.id in turn.reports.pending.messages and not self._is_shared_reader

    def _record_verified(self, server_time: datetime) -> None:
        """Record that a listing which started at `server_time` has covered the unverified period."""
        self.has_unverified_gap = False
        verified_until = _subtract_duration(server_time, timedelta(seconds=MAX_LISTING_LAG))
        self._deduplicator.verified_until = max(verified_until, self._deduplicator.verified_until or verified_until)

    def _estimate_server_time(self) -> datetime:
        """Return a lower bound of the server's clock. The local wall clock may differ from it by any amount."""
        now = anyio.current_time()
        if self._deduplicator.latest_timestamp > self._reference_timestamp:
            self._reference_timestamp = self._deduplicator.latest_timestamp
            self._reference_time = now
        elapsed = timedelta(seconds=now - self._reference_time)
        return self._reference_timestamp + min(elapsed, MAX_TIMESTAMP - self._reference_timestamp)


def _subtract_duration(timestamp: datetime, duration: timedelta) -> datetime:
    return timestamp - min(duration, timestamp - MIN_SORT_KEY[0])
