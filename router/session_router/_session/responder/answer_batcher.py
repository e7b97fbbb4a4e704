"""Batches answers. One POST is in flight at a time, and contains the answers that were ready."""

import heapq
import itertools
from functools import partial

import anyio
from attrs import define

from ..._core.ordering import SortKey
from ..._handler_api.content import JsonObject
from ...errors import APIError
from ..posting import post_events
from ..runtime import SessionRuntime

_MAX_BATCH_EVENTS = 500
_MAX_BATCH_BYTES = 8 * 2**20
REJECTION_STATUSES = (400, 404, 413, 422)
"""HTTP statuses that a single invalid answer in a batch can cause."""


@define(eq=False)
class PendingAnswer:
    event: JsonObject
    size_bytes: int
    sort_key: SortKey
    failure_count: int
    send_unbatched: bool
    finished: anyio.Event
    is_awaited: bool = True
    is_accepted: bool = False
    post_error: APIError | None = None

    def withdraw(self) -> None:
        """End the wait for the POST, and omit the answer if it has not been sent."""
        self.is_awaited = False
        self.finished.set()


class AnswerBatcher:
    def __init__(self, runtime: SessionRuntime) -> None:
        self._runtime = runtime
        self._pending_answers: list[tuple[bool, SortKey, int, PendingAnswer]] = []
        """A heap: answers that can share a POST come first, in the order of their calls."""
        self._sequence = itertools.count()
        self._is_sending = False

    async def post_answer(self, answer: PendingAnswer) -> None:
        """Post `answer` once, and set its `is_accepted` or `post_error`. The caller is responsible for retries."""
        heapq.heappush(self._pending_answers, (answer.send_unbatched, answer.sort_key, next(self._sequence), answer))
        if not self._is_sending:
            self._is_sending = True
            scope = self._runtime.loop_backend.create_cancel_scope()
            # With other open calls the task is not eager, so that the answers of the ready tasks join the batch.
            is_only_call = len(self._runtime.state.calls.open_calls) == 1
            self._runtime.spawn_scoped_task(partial(self._send_queued, scope), scope, is_eager=is_only_call)
        try:
            await answer.finished.wait()
        finally:
            answer.is_awaited = False

    async def _send_queued(self, scope: anyio.CancelScope) -> None:
        with scope:
            while self._pending_answers and not scope.cancel_called:
                await self._send_batch(self._take_batch())
        self._is_sending = False

    def _take_batch(self) -> list[PendingAnswer]:
        batch = [heapq.heappop(self._pending_answers)[-1]]
        size_bytes = batch[0].size_bytes
        while self._pending_answers and len(batch) < _MAX_BATCH_EVENTS:
            answer = self._pending_answers[0][-1]
            size_bytes += answer.size_bytes
            if answer.send_unbatched or size_bytes > _MAX_BATCH_BYTES:
                break
            batch.append(heapq.heappop(self._pending_answers)[-1])
        return batch

    async def _send_batch(self, batch: list[PendingAnswer]) -> None:
        batch = [answer for answer in batch if answer.is_awaited]
        if not batch:
            return
        post_error = None
        try:
            await post_events(
                self._runtime,
                [answer.event for answer in batch],
                size_bytes=sum(answer.size_bytes for answer in batch),
                failure_count=max(answer.failure_count for answer in batch),
                is_resolved=lambda: not any(answer.is_awaited for answer in batch),
            )
        except APIError as error:
            post_error = error
        if post_error and post_error.status in REJECTION_STATUSES and len(batch) > 1:
            # One invalid event fails the whole POST, so bisect the batch to isolate it.
            await self._send_batch(batch[: len(batch) // 2])
            await self._send_batch(batch[len(batch) // 2 :])
            return
        for answer in batch:
            answer.is_accepted = post_error is None
            answer.post_error = post_error
            answer.finished.set()
