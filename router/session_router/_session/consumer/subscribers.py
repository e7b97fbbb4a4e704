"""Implements the iterators that `Session.events` returns."""

import weakref
from collections import deque
from collections.abc import Callable
from typing import Self

import anyio
from anyio.lowlevel import checkpoint
from attrs import define

from ..._core.threads import Thread
from ..._dispatch.observers import Item
from ..._dispatch.runtime import ConditionNotifier
from ..._dispatch.spool import Backlog, Spool, estimate_memory_bytes
from ...errors import LimitError, SessionError
from ...events import Event, PreviewEvent, decode
from ..runtime import SessionRuntime
from .event_buffer import Entry, EventBuffer, EventFetcher

_INITIAL_BUFFER_BYTES = 128 * 2**10
_MAX_BUFFER_BYTES = 8 * 2**20
_ITEMS_PER_CHECKPOINT = 256


def copy_event(event: Event) -> Event:
    """Return `event` as the server sent it. Its dictionaries are mutable, so two consumers cannot share them."""
    return decode(text) if (text := getattr(event, "_json", b"")) else event


class _SubscriberQueue:
    """Stores chunks of items with their thread ids, and returns one item at a time."""

    def __init__(self, spool: Spool, buffered_entries: deque[tuple[Entry, str]]) -> None:
        self.chunks: Backlog[tuple[list[Item], list[str]]] = Backlog(spool)
        self._current_chunk = buffered_entries

    def __bool__(self) -> bool:
        return bool(self._current_chunk or self.chunks.length)

    def peek_entry(self) -> tuple[Entry, str]:
        if not self._current_chunk:
            self._current_chunk.extend(zip(*self.chunks.take_item(), strict=True))
        return self._current_chunk[0]

    def pop_entry(self) -> None:
        self._current_chunk.popleft()

    def discard_chunk(self) -> int:
        item_count = len(self._current_chunk)
        self._current_chunk.clear()
        return item_count

    def clear(self) -> None:
        self._current_chunk.clear()
        self.chunks.clear()


@define
class _Cursor:
    """An index into the sequence of dispatched items, and the id of the task that set it."""

    index: int
    task_id: int


class EventIterator:
    """Iterates over a session's events. The subscription ends when the iterator is garbage collected."""

    def __init__(
        self,
        runtime: SessionRuntime,
        subscribers: Subscribers,
        queue: _SubscriberQueue,
        cursor: _Cursor,
        fetcher: EventFetcher,
        is_selected: Callable[[Event, str | None], bool],
        is_finished: Callable[[], bool],
    ) -> None:
        self._runtime = runtime
        self._subscribers = subscribers
        self._queue = queue
        self._cursor = cursor
        self._fetcher = fetcher
        self._is_selected = is_selected
        self._is_finished = is_finished
        self._iteration_count = 0
        self.is_exhausted = False

    def __aiter__(self) -> Self:
        self._cursor.task_id = anyio.get_current_task().id
        return self

    async def __anext__(self) -> Event:
        runtime = self._runtime
        queue = self._queue
        subscribers = self._subscribers
        while not (runtime.is_closed or self.is_exhausted or subscribers.is_closed):
            self._iteration_count += 1
            if not self._iteration_count % _ITEMS_PER_CHECKPOINT:
                await checkpoint()
            elif queue:
                event, thread_id = queue.peek_entry()
                if isinstance(event, str):
                    event = await self._fetch_event(event, thread_id)
                    if subscribers.is_closed:
                        break
                queue.pop_entry()  # after the fetch, so that a cancellation loses no event
                self._cursor.index += 1
                if isinstance(event, Event) and self._is_selected(event, thread_id):
                    return copy_event(event) if subscribers.is_view else event
            elif self._is_finished():
                self.is_exhausted = True
            else:
                await self._wait_for_items()
        if subscribers.failure and not self.is_exhausted:
            raise subscribers.failure
        raise StopAsyncIteration

    async def _fetch_event(self, event_id: str, thread_id: str) -> Event:
        try:
            return await self._fetcher.fetch_event(event_id, thread_id)
        except SessionError:
            self._cursor.index += self._queue.discard_chunk()  # so that a gap is reported once
            raise

    async def _wait_for_items(self) -> None:
        runtime = self._runtime
        subscribers = self._subscribers
        subscribers.waiting_iterator_count += 1
        try:
            await runtime.wait_as_caller(
                lambda: self._queue or subscribers.is_closed or self._is_finished(), subscribers.notifier
            )
        except Exception:
            if runtime.failure:  # a detach without a failure ends the iteration
                raise
        finally:
            subscribers.waiting_iterator_count -= 1


class Subscribers:
    """Publishes items to each open iterator, and tracks the index at which the next iterator starts.

    That index does not depend on whether the last iterator was freed, as a suspended generator can keep it alive.
    """

    def __init__(
        self, runtime: SessionRuntime, spool: Spool, *, previews: bool, parent: Subscribers | None = None
    ) -> None:
        self._runtime = runtime
        self.notifier: ConditionNotifier = parent.notifier if parent else ConditionNotifier()
        self.is_view = parent is not None
        self.views: dict[Subscribers, Callable[[Exception], None]] = {}
        """The subscribers that get the same items, each with the function that handles the overflow of its spool."""
        self.is_closed = False
        self.failure: Exception | None = None
        self.waiting_iterator_count = 0
        self._spool = spool
        self._max_buffer_bytes = min(_MAX_BUFFER_BYTES, spool.free_memory_bytes)
        # Most attachments never iterate. With `previews`, one is expected, and previews cannot be refetched.
        self._buffer = EventBuffer(
            min(_MAX_BUFFER_BYTES if previews else _INITIAL_BUFFER_BYTES, spool.free_memory_bytes)
        )
        self._queues: list[tuple[weakref.ref[EventIterator], _SubscriberQueue]] = []
        self._last_iterator: weakref.ref[EventIterator] | None = None
        self._cursor = _Cursor(0, 0)
        self._last_send: _Cursor | None = None

    def publish_items(self, items: list[Item], threads: list[Thread]) -> None:
        thread_ids = [thread.id for thread in threads]
        if self._queues:
            self._discard_read_events()
        self._buffer.append_events(items, thread_ids)
        for iterator_ref, queue in self._queues.copy():
            if _is_live(iterator_ref):
                queue.chunks.put_item((items, thread_ids), estimate_memory_bytes(items))
            else:
                queue.clear()
                self._queues.remove((iterator_ref, queue))
        for view, handle_overflow in self.views.items():
            try:
                view._publish_shared_items(items, threads)
            except LimitError as error:
                handle_overflow(error)

    def close_iterators(self, failure: Exception | None = None) -> None:
        """End the iterators, which raise `failure` if there is one, and free their backlogs."""
        if not self.is_closed:
            self.is_closed = True
            self.failure = failure
            for _, queue in self._queues:
                queue.clear()
            self._spool.close()
            self.notifier.notify_waiters()

    def check_open(self) -> None:
        if self.is_closed:
            raise self.failure or SessionError("The session is detached. Use it inside its `async with` block.")

    def subscribe(
        self, is_selected: Callable[[Event, str | None], bool], is_finished: Callable[[], bool]
    ) -> EventIterator:
        self._discard_read_events()
        self._buffer.max_bytes = self._max_buffer_bytes
        self._last_send = None
        self._cursor = _Cursor(self._buffer.start_index, anyio.get_current_task().id)
        entries = self._buffer.copy_entries()
        queue = _SubscriberQueue(self._spool, entries)
        iterator = EventIterator(
            self._runtime,
            self,
            queue,
            self._cursor,
            EventFetcher(self._runtime, entries),
            is_selected,
            is_finished,
        )
        self._last_iterator = weakref.ref(iterator)
        self._queues.append((self._last_iterator, queue))
        return iterator

    def record_send(self) -> None:
        self._last_send = _Cursor(self._buffer.end_index, anyio.get_current_task().id)

    def discard_unread_events(self) -> None:
        self._last_send = None
        if not self._is_other_task_iterating(anyio.get_current_task().id):
            self._buffer.discard_before(self._buffer.end_index)

    def _publish_shared_items(self, items: list[Item], threads: list[Thread]) -> None:
        if self._spool.available_bytes <= 0 and any(map(_is_droppable_preview, items)):
            threads = [thread for item, thread in zip(items, threads, strict=True) if not _is_droppable_preview(item)]
            items = [item for item in items if not _is_droppable_preview(item)]
        if items and not self.is_closed:
            self.publish_items(items, threads)

    def _discard_read_events(self) -> None:
        index = self._cursor.index
        # Events that another task's iterator has read are still unread for the task that sent the message.
        if self._last_send and self._is_other_task_iterating(self._last_send.task_id):
            index = min(index, self._last_send.index)
        self._buffer.discard_before(index)

    def _is_other_task_iterating(self, task_id: int) -> bool:
        """Whether a task other than `task_id` has the most recent iterator open."""
        return self._cursor.task_id != task_id and _is_live(self._last_iterator)


def _is_droppable_preview(item: Item) -> bool:
    """Whether `item` is a preview that does not report the end of one."""
    return isinstance(item, PreviewEvent) and getattr(item, "state", "streaming") == "streaming"


def _is_live(reference: weakref.ref[EventIterator] | None) -> bool:
    iterator = reference() if reference else None
    return iterator is not None and not iterator.is_exhausted
