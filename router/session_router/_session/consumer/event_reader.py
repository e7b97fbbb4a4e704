"""Reads one thread's events without loss.

Streams do not replay, so a reader opens the stream, lists the history, and then consumes the stream.
"""

import math
from contextlib import AbstractAsyncContextManager, aclosing
from datetime import datetime

import anyio

from ..._backoff import compute_backoff
from ..._core.ordering import ReadPass
from ..._core.previews import PreviewTracker
from ..._dispatch.runtime import ConditionNotifier
from ..._http.client import Client
from ..._logging import describe_error
from ..._timing import LISTING_LAG
from ...errors import APIError, NotFoundError
from ...events import Event
from ..protocols import DrainableStream
from ..runtime import CoalescedRead, SessionRuntime
from ..scheduler import Routine
from .event_processor import EventProcessor

PROBE_INTERVAL = 20.0
"""Seconds of silence, while work is expected, after which the stream is checked against the history."""
STREAM_REJECTION_STATUSES = (400, 404, 409, 410)
"""HTTP statuses with which an inactive session or thread may reject a stream request."""
_SLOW_PROBE_SECONDS = 9.0  # with slower probes, detecting a dead stream takes over 30 seconds
_IDLE_PROBE_INTERVAL = 300.0
_TIMER_TOLERANCE = 0.02
"""Seconds by which a timer may fire early, because of rounding or the resolution of the event loop's clock."""
_THIRD_LISTING_DELAY = 15.0
_BACKOFF_RESET_INTERVAL = 60.0
_PREVIEW_EVENT_TYPES = ("agent.message", "agent.thinking")


class EventReader:
    """The connection loop. Subclasses define how their kind of thread is synchronized and probed."""

    def __init__(
        self,
        runtime: SessionRuntime,
        processor: EventProcessor,
        thread_id: str | None,
        client: Client,
        background_client: Client,
    ) -> None:
        self._runtime = runtime
        self._processor = processor
        self._thread_id = thread_id
        self._client = client
        self._background_client = background_client
        self.relist = CoalescedRead(runtime, self._relist_events)
        self.notifier = ConditionNotifier()
        self.is_synced = False
        """Whether the stream is open and the history has been listed since it opened."""
        self.error: APIError | None = None
        """The transient error of the last reconnect, until one succeeds."""
        self.silent_until: datetime | None = None
        self._relist_time: float | None = None
        """The history is incomplete until a listing starts at or after this time."""
        self._needs_third_listing = False
        self._last_event_time = -math.inf
        self._new_event_count = 0
        self._run_scope = anyio.CancelScope()
        self._connection_scope = anyio.CancelScope()
        self._open_previews: PreviewTracker | None = None

    @property
    def is_history_complete(self) -> bool:
        """Whether the events emitted while no stream was open have been listed, allowing for `LISTING_LAG`."""
        return self._relist_time is None

    async def wait_until_connected(self) -> None:
        """Wait for the end of a reconnect that is in progress, including its first listing."""
        await self.notifier.wait_until(
            lambda: self._has_session_ended() or (self.is_synced and not self._connection_scope.cancel_called)
        )

    def stop_reading(self) -> None:
        self.is_synced = False
        self._run_scope.cancel()

    async def consume_events(self) -> None:
        with self._run_scope:
            failure_count = 0
            while not self._has_session_ended():
                start_time = anyio.current_time()
                previous_event_count = self._new_event_count
                delay = None
                switch_count = self._get_switch_count()
                try:
                    await self._read_stream()
                    if switch_count != self._get_switch_count():
                        continue  # not a failure, so no backoff
                    max_delay = 2.0 if self._expects_events() else 10.0
                except APIError as error:
                    if not await self._can_reconnect_after(error):
                        raise
                    if failure_count:
                        self._runtime.log.warning(
                            "stream connection failed; reconnecting", thread=self._thread_id, **describe_error(error)
                        )
                    if error.transient and (failure_count or error.retry_after):
                        self._set_error(error)
                    max_delay = 10.0
                    delay = error.retry_after
                if (
                    self._new_event_count > previous_event_count
                    or anyio.current_time() - start_time > _BACKOFF_RESET_INTERVAL
                ):
                    failure_count = 0
                await anyio.sleep(delay or compute_backoff(failure_count, initial_delay=0.1, max_delay=max_delay))
                failure_count += 1
                if self._runtime.instrumentation and not self._has_session_ended():
                    self._runtime.instrumentation.record_reconnect()

    def apply_relayed_page(self, page: list[Event]) -> None:
        """Apply one page of another attachment's listing."""
        read_pass = self._start_listing()
        read_pass.is_partial = True
        self._process_page(page, read_pass)
        self._runtime.state.deduplicator.finish_listing(read_pass)
        if read_pass.has_turn_end:
            self._schedule_relisting()
        self._processor.flush_changes()

    def _get_switch_count(self) -> int:
        source = self._runtime.stream_source
        return source.switch_count if source else 0

    def _publish_events(self, batch: list[Event], *, is_live: bool) -> None:
        if self._runtime.publisher and self._thread_id is None:
            self._runtime.publisher.publish_events(self._runtime.session_id, batch, is_live=is_live)

    def _set_error(self, error: APIError | None) -> None:
        if error is not self.error:
            self.error = error
            self._runtime.on_progress()

    async def read_history(self, client: Client) -> int:
        """List the events that the stream may have missed, and return the number of new events."""
        start_time = anyio.current_time()
        read_pass = await self._read_pages(client)
        self._finish_listing(read_pass, start_time)
        return read_pass.new_event_count

    async def _read_pages(self, client: Client) -> ReadPass:
        read_pass = self._start_listing()
        listing = client.list_events(self._runtime.session_id, thread_id=self._thread_id)
        while (page := await listing.next_page()) is not None:
            self._process_page(page, read_pass)
        return read_pass

    def _start_listing(self) -> ReadPass:
        return self._runtime.state.deduplicator.start_read_pass(
            self._thread_id, is_live=False, silent_until=self.silent_until
        )

    def _process_page(self, page: list[Event], read_pass: ReadPass) -> None:
        # The listing may contain a previewed message before the stream does.
        if self._open_previews:
            self._processor.dispatch_previews(self._open_previews.finish_previews(page), read_pass)
        self._processor.process_events(page, read_pass)
        self._publish_events(page, is_live=False)

    def _finish_listing(self, read_pass: ReadPass, start_time: float) -> None:
        self._runtime.state.deduplicator.finish_listing(read_pass)
        self._new_event_count += read_pass.new_event_count
        if self._relist_time is not None and start_time + _TIMER_TOLERANCE >= self._relist_time:
            self._relist_time = None
        self._processor.flush_changes(is_silent=read_pass.silent_until is not None)
        self.notifier.notify_waiters()

    def _require_relisting(self, gap_end_time: float) -> None:
        self._relist_time = max(gap_end_time + LISTING_LAG, self._relist_time or -math.inf)

    def _schedule_relisting(self) -> None:
        """Call this when a listing found an idle event before the stream did: earlier events may be listed late."""
        self._require_relisting(anyio.current_time())
        self._runtime.spawn_task(self._relist_until_complete)

    async def _relist_until_complete(self) -> None:
        while self._relist_time is not None and not self._run_scope.cancel_called:
            await anyio.sleep_until(self._relist_time + 0.1)  # a reconnect may relist in the meantime
            if self._relist_time is not None:
                await self.relist()

    async def _relist_events(self) -> None:
        try:
            await self._runtime.retry_read("list events", lambda: self.read_history(self._client))
        except NotFoundError:
            self._relist_time = None
            self._handle_not_found()

    async def _read_stream(self) -> None:
        runtime = self._runtime
        previews = PreviewTracker(runtime.state.deduplicator.has_id) if self._needs_previews() else None
        self._open_previews = previews
        stream_context: AbstractAsyncContextManager[DrainableStream] = self._client.stream_events(
            runtime.session_id, thread_id=self._thread_id, previews=_PREVIEW_EVENT_TYPES if previews else ()
        )
        read_pass = runtime.state.deduplicator.start_read_pass(self._thread_id, is_live=True)
        monitor = None

        def process_batch(batch: list[Event]) -> None:
            self._last_event_time = anyio.current_time()
            self._processor.process_events(batch, read_pass, previews)
            self._publish_events(batch, is_live=True)
            self.notifier.notify_waiters()

        try:
            with anyio.CancelScope() as self._connection_scope:
                if source := runtime.stream_source:
                    stream_context = source.open_stream(self._thread_id, stream_context, self._connection_scope)
                async with stream_context as stream:
                    open_time = anyio.current_time()
                    self._last_event_time = open_time
                    await self._sync_history(open_time)
                    self.is_synced = True
                    self._set_error(None)
                    self.notifier.notify_waiters()
                    monitor = self._monitor_stream(open_time)
                    runtime.scheduler.start_routine(monitor)
                    await stream.drain(process_batch)
        finally:
            self.is_synced = False
            self._new_event_count += read_pass.new_event_count
            if monitor:
                runtime.scheduler.cancel_routine(monitor)
            self.notifier.notify_waiters()
            if previews and not runtime.is_closed:
                self._processor.dispatch_previews(previews.abandon_previews(), read_pass)
                self._processor.flush_changes()

    async def _monitor_stream(self, open_time: float) -> Routine:
        """While a stream is open, relist for events that were listed late, then probe for a dead connection."""
        try:
            was_busy = self._relist_time is not None and self._expects_events()
            yield max(open_time + LISTING_LAG, self._relist_time or open_time)
            if self._needs_second_listing():
                await self._runtime.retry_read("list events", lambda: self.read_history(self._background_client))
            yield open_time + _THIRD_LISTING_DELAY
            if was_busy and self._needs_third_listing and self._expects_events():
                await self.read_history(self._background_client)
            async with aclosing(self._probe_when_silent()) as wake_times:
                async for wake_time in wake_times:
                    yield wake_time
        except APIError as error:  # a permanent error is raised by the reconnect
            self._runtime.log.warning("stream probe failed", thread=self._thread_id, **describe_error(error))
        self._connection_scope.cancel()

    def _needs_second_listing(self) -> bool:
        return True

    async def _probe_when_silent(self) -> Routine:
        """Probe the history while the stream is silent. Heartbeats are optional, so silence alone is not a fault."""
        last_probe_time = self._last_event_time
        last_check_time = self._last_event_time
        is_slow = False
        while True:
            yield max(self._last_event_time, last_check_time) + PROBE_INTERVAL
            now = anyio.current_time()
            last_event_time = self._last_event_time
            if now < last_event_time + PROBE_INTERVAL:
                continue
            last_check_time = now
            if (source := self._runtime.stream_source) and source.is_relayed(self._thread_id):
                continue
            if not self._expects_events() and now < max(last_event_time, last_probe_time) + _IDLE_PROBE_INTERVAL:
                continue
            last_probe_time = now
            has_missed_events = await self._probe_history()
            probe_seconds = anyio.current_time() - now
            was_slow = is_slow
            is_slow = probe_seconds > _SLOW_PROBE_SECONDS
            if is_slow:
                last_check_time = anyio.current_time()
            if is_slow and not was_slow:
                self._runtime.log.warning(
                    "probes are delayed by rate limiting; detecting a dead stream takes longer",
                    thread=self._thread_id,
                    seconds=round(probe_seconds),
                )
            if has_missed_events:
                await self._disconnect_if_silent_since(last_event_time)

    async def _disconnect_if_silent_since(self, last_event_time: float) -> None:
        """Close the stream if it has received nothing since `last_event_time`, although the history has new events."""
        await anyio.sleep(1)  # the events may be in transit
        if self._last_event_time == last_event_time and self.is_synced and not self._connection_scope.cancel_called:
            self._runtime.log.warning("stream missed events; reconnecting", thread=self._thread_id)
            self._connection_scope.cancel()

    async def _sync_history(self, open_time: float) -> None:
        raise NotImplementedError

    async def _probe_history(self) -> bool:
        """Return whether the server has an event or status that the stream did not deliver."""
        raise NotImplementedError

    async def _can_reconnect_after(self, error: APIError) -> bool:
        raise NotImplementedError

    def _expects_events(self) -> bool:
        raise NotImplementedError

    def _needs_previews(self) -> bool:
        raise NotImplementedError

    def _handle_not_found(self) -> None:
        """Handle a 404 response to a listing."""
        self.notifier.notify_waiters()

    def _has_session_ended(self) -> bool:
        return self._runtime.state.turn.end_reason is not None
