"""Reads the streams of child threads. The primary stream omits their text, thinking and server-run calls."""

import math
from datetime import datetime

import anyio

from ..._core.ordering import MAX_TIMESTAMP, ReadPass
from ..._core.threads import Thread, ThreadState
from ..._http.client import create_priority_view
from ..._http.rate_limiter import PriorityLevel
from ..._timing import LISTING_LAG
from ...errors import APIError
from ..runtime import SessionRuntime
from .event_processor import EventProcessor
from .event_reader import STREAM_REJECTION_STATUSES, EventReader

_STREAM_LAG = 1.0
_INITIAL_SYNC_TIMEOUT = 5.0
_MAX_IDLE_REJECTIONS = 5


class ChildReader(EventReader):
    def __init__(self, runtime: SessionRuntime, processor: EventProcessor, thread: Thread, *, previews: bool) -> None:
        client = create_priority_view(runtime.client, PriorityLevel.FOLLOW)
        super().__init__(runtime, processor, thread.id, client, client)
        self._thread = thread
        self._has_previews_enabled = previews
        self._rejection_count = 0
        # The value of `thread.primary_stream_status_count` when `catch_up` last finished.
        self._synced_status_count = -1
        self.last_update_time = -math.inf
        """When the primary stream last reported a change of this thread."""

    async def catch_up(self) -> None:
        """Wait until all of the thread's events before its latest status have been applied."""
        thread = self._thread
        expected_status_count = thread.primary_stream_status_count
        if self._synced_status_count >= expected_status_count and not (thread.working or thread.ended):
            return

        def is_caught_up() -> bool:
            # The primary's count may be too low, and an ended thread is not read again, so require its end event.
            return thread.own_stream_status_count >= expected_status_count and (
                thread.has_ended_on_own_stream or not thread.ended
            )

        await self.notifier.wait_until(lambda: self.is_history_complete or not self.is_synced)
        with anyio.move_on_after(_STREAM_LAG):
            await self.notifier.wait_until(lambda: is_caught_up() or not self.is_synced)
        if not (self.is_synced and self.is_history_complete and is_caught_up()):
            await anyio.sleep_until(self.last_update_time + LISTING_LAG)
            await self.relist()
        self._synced_status_count = expected_status_count

    def _finish_listing(self, read_pass: ReadPass, start_time: float) -> None:
        if read_pass.has_turn_end and self.is_synced:
            self._schedule_relisting()
        super()._finish_listing(read_pass, start_time)

    async def _sync_history(self, open_time: float) -> None:
        self._require_relisting(open_time)
        await self.read_history(self._client)

    async def _probe_history(self) -> bool:
        return await self.read_history(self._client) > 0  # a thread's listing has no descending order

    async def _can_reconnect_after(self, error: APIError) -> bool:
        # A thread may reject a stream request just after its creation, and after it has ended.
        if error.transient or error.status not in STREAM_REJECTION_STATUSES:
            return error.transient
        self._rejection_count += 1
        if self._rejection_count >= _MAX_IDLE_REJECTIONS and not self._thread.working:
            last_update_time = self.last_update_time  # a grader's thread may never accept a stream request
            await self.notifier.wait_until(lambda: self.last_update_time != last_update_time)
        return True

    def _expects_events(self) -> bool:
        thread = self._thread
        is_behind_primary = thread.own_stream_status_count < thread.primary_stream_status_count
        return thread.working or (is_behind_primary and thread.primary_stream_status_count != self._synced_status_count)

    def _needs_previews(self) -> bool:
        return self._has_previews_enabled


class ChildReaders:
    def __init__(
        self, runtime: SessionRuntime, processor: EventProcessor, *, follow: bool | None, replay: bool, previews: bool
    ) -> None:
        self._runtime = runtime
        self._processor = processor
        self._follow = follow
        self._replay = replay
        self._has_previews_enabled = previews
        self._readers: dict[Thread, ChildReader] = {}
        self._closed_events: dict[Thread, anyio.Event] = {}
        self._finished_threads: set[Thread] = set()
        self._attached_at: datetime | None = None
        self._initial_threads: set[Thread] = set()
        self._restored_status_counts = {
            thread: thread.primary_stream_status_count
            for thread in runtime.state.threads.by_id.values()
            if 0 < thread.primary_stream_status_count <= thread.own_stream_status_count
        }
        """The threads that a checkpoint's owner had read up to their latest status."""

    async def start_readers(self) -> None:
        """Open readers for the threads in the history."""
        state = self._runtime.state
        self._attached_at = state.deduplicator.latest_timestamp
        self._initial_threads = set(state.threads.by_id.values())
        self._finished_threads = {
            thread
            for thread in self._initial_threads
            # A state that was restored from a checkpoint has threads that were read to their end.
            if thread.ended
            and (not self._replay or 0 < thread.primary_stream_status_count <= thread.own_stream_status_count)
        }
        verified_until = state.deduplicator.restored_verified_until
        for thread in state.threads.by_id.values():
            self.update_reader(thread)
            if (
                self._is_idle_since_checkpoint(thread)
                and thread.sort_key[0] > verified_until
                and self._should_follow(thread)
            ):
                # One listing finds the events that became listable after the previous owner read the thread.
                ChildReader(self._runtime, self._processor, thread, previews=False).relist.schedule_read()
        readers = list(self._readers.items())
        if self._replay or not readers:
            return
        # Events from before `attach` returns are history, and are not dispatched. If rate limiting delays a listing
        # beyond the timeout, the timestamp of the primary's last event is the boundary instead.
        for _, reader in readers:
            reader.silent_until = MAX_TIMESTAMP
        with anyio.move_on_after(_INITIAL_SYNC_TIMEOUT):
            for thread, reader in readers:
                await reader.notifier.wait_until(lambda: reader.is_synced or thread.ended)  # noqa: B023
        for _, reader in readers:
            reader.silent_until = self._attached_at

    def update_reader(self, thread: Thread) -> None:
        """Open or close the reader of `thread`, after the primary stream reported a change of it."""
        if self._attached_at is None or thread.is_primary or (thread.ended and thread in self._finished_threads):
            return
        reader = self._readers.get(thread)
        if reader is None:
            if self._is_idle_since_checkpoint(thread) or not self._should_follow(thread):
                return
            reader = self._open_reader(thread)
        reader.last_update_time = anyio.current_time()
        reader.notifier.notify_waiters()
        if thread.ended and thread not in self._closed_events:
            self._closed_events[thread] = anyio.Event()
            if not reader.is_synced:
                reader.stop_reading()  # one listing is cheaper than a stream
            self._runtime.spawn_task(self._close_reader, thread, reader)

    async def catch_up(self) -> None:
        async with anyio.create_task_group() as tasks:
            for thread, reader in self._readers.items():
                closed_event = self._closed_events.get(thread)
                tasks.start_soon(closed_event.wait if closed_event else reader.catch_up)

    def stop_readers(self) -> None:
        self._attached_at = None
        for reader in self._readers.values():
            reader.stop_reading()

    def _is_idle_since_checkpoint(self, thread: Thread) -> bool:
        """Whether `thread` was read to the end of its last turn. It needs no stream until it starts another."""
        is_idle = thread.state is ThreadState.IDLE and thread.stop_reason == "end_turn" and not thread.calls
        return is_idle and self._restored_status_counts.get(thread) == thread.primary_stream_status_count

    def _should_follow(self, thread: Thread) -> bool:
        if self._follow is not None:
            return self._follow
        ctx = self._runtime.create_context(thread)
        return any(
            event_filter.matches_context(ctx, thread.run_id)
            for event_filter in self._runtime.routes.child_stream_filters
        )

    def _open_reader(self, thread: Thread) -> ChildReader:
        runtime = self._runtime
        ctx = runtime.create_context(thread)
        previews = self._has_previews_enabled or any(
            event_filter.matches_context(ctx, thread.run_id) for event_filter in runtime.routes.preview_filters
        )
        reader = ChildReader(runtime, self._processor, thread, previews=previews)
        self._readers[thread] = reader
        if thread in self._initial_threads and not self._replay:
            reader.silent_until = self._attached_at
        self._finished_threads.discard(thread)
        if not thread.ended:
            runtime.spawn_task(reader.consume_events)
        return reader

    async def _close_reader(self, thread: Thread, reader: ChildReader) -> None:
        await reader.catch_up()
        reader.stop_reading()
        del self._readers[thread]
        self._finished_threads.add(thread)
        self._closed_events.pop(thread).set()
        self.update_reader(thread)  # the thread may have resumed in the meantime
