"""Determines from the history whether a thread's calls are still open, when the stream is insufficient."""

import contextlib
from collections.abc import Awaitable, Callable
from datetime import datetime
from functools import partial

import anyio

from ..._core.call_tracker import OpenCall
from ..._core.ordering import MAX_TIMESTAMP
from ..._core.threads import Thread
from ...errors import NotFoundError
from ...events import Event
from ..runtime import CoalescedRead, SessionRuntime


class CallVerifier:
    def __init__(
        self,
        runtime: SessionRuntime,
        relist_since: Callable[[datetime], Awaitable[None]],
        on_calls_changed: Callable[[], None],
    ) -> None:
        self._runtime = runtime
        self._relist_since = relist_since
        self._on_calls_changed = on_calls_changed
        self._child_reads: dict[Thread, CoalescedRead] = {}
        self._prefetches: dict[Thread, anyio.Event] = {}

    async def verify_calls(self, thread: Thread) -> None:
        """Update the calls of `thread` from the history, which cancels the jobs of closed calls."""
        if not thread.is_primary:
            await self.verify_child_calls(thread)
        # An answer follows its call. For a child's call, it can appear in either history.
        open_calls = self._runtime.state.calls.open_calls
        await self._relist_since(
            min((open_calls[call_id].sort_key[0] for call_id in thread.calls), default=MAX_TIMESTAMP)
        )
        await anyio.lowlevel.checkpoint_if_cancelled()

    def prefetch_child_histories(self) -> None:
        """Start to verify the children's open calls, so that the reads overlap the rest of the attach."""
        open_calls = self._runtime.state.calls.open_calls.values()
        for thread in dict.fromkeys(open_call.thread for open_call in open_calls if open_call.is_unverified):
            self._prefetches[thread] = self._get_child_read(thread).schedule_read()

    async def verify_child_call(self, open_call: OpenCall) -> None:
        """Verify `open_call`, unless a prefetch does."""
        if prefetch := self._prefetches.get(open_call.thread):
            await prefetch.wait()
        if open_call.is_unverified and open_call.call.id in open_call.thread.calls:
            await self.verify_child_calls(open_call.thread)

    async def verify_child_calls(self, thread: Thread) -> None:
        await self._get_child_read(thread)()
        await anyio.lowlevel.checkpoint_if_cancelled()

    def _get_child_read(self, thread: Thread) -> CoalescedRead:
        if thread not in self._child_reads:
            self._child_reads[thread] = CoalescedRead(self._runtime, partial(self._read_child_history, thread))
        return self._child_reads[thread]

    async def _read_child_history(self, thread: Thread) -> None:
        runtime = self._runtime
        calls_before_listing = list(thread.calls)
        history: list[Event] = []
        with contextlib.suppress(NotFoundError):  # a grader's thread may have no event listing
            history = await runtime.retry_read(
                "list a thread's events",
                lambda: runtime.client.list_events(runtime.session_id, thread_id=thread.id),
            )
        runtime.state.calls.verify_calls(thread, history, calls_before_listing)
        self._on_calls_changed()
