"""Retries the `on_finish` handlers that have `max_attempts`. Each has its own queue, so it delays no other handler."""

import itertools
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Protocol

import anyio
from attrs import define

from .._backoff import compute_backoff
from .._core.outcomes import Outcome
from .._handler_api.context import Context
from .._handler_api.routes import HandlerSkipped, Observer
from .._logging import describe_error
from .._timing import BEST_EFFORT_TIMEOUT
from ..errors import LimitError, StoreError
from .runtime import Runtime

_INITIAL_DELAY = 0.5
_MAX_DELAY = 30.0


@define(eq=False)
class Delivery:
    """An outcome that one handler has yet to process."""

    handler_key: str
    outcome: Outcome
    attempt_count: int = 0
    """The number of attempts that have started, in any process."""
    error: Exception | None = None


class DeliveryStore(Protocol):
    """Keeps deliveries for the session's next owner."""

    @property
    def inherited_deliveries(self) -> Sequence[Delivery]:
        """The deliveries that earlier owners left, oldest first."""

    async def save_delivery(self, delivery: Delivery) -> bool:
        """Return False if it is already complete."""

    async def complete_delivery(self, delivery: Delivery) -> None: ...


class FinishRetries:
    def __init__(self, runtime: Runtime, store: DeliveryStore | None) -> None:
        self._runtime = runtime
        self._store = store
        self._queues: dict[str, deque[Delivery]] = {}
        """By handler key. A queue is never empty, and only its first delivery is attempted."""
        self._running_count = 0
        self._is_stopped = False
        for delivery in store.inherited_deliveries if store else ():
            observer = runtime.routes.retried_observers.get(delivery.handler_key)
            if observer and type(delivery.outcome) in observer.classes:
                self._queues.setdefault(delivery.handler_key, deque()).append(delivery)
            else:
                runtime.log.error("no on_finish handler matches a stored retry", handler=delivery.handler_key)
        self._inherited_keys = list(self._queues)

    @property
    def has_deliveries(self) -> bool:
        return bool(self._queues)

    def resume_deliveries(self, ctx: Context) -> None:
        for handler_key in self._inherited_keys:
            self._runtime.spawn_task(self._run_queue, self._runtime.routes.retried_observers[handler_key], ctx)

    async def deliver_outcome(self, observer: Observer, outcome: Outcome, ctx: Context) -> None:
        """Make the first attempt now, unless the handler has yet to process an earlier outcome."""
        delivery = Delivery(observer.retry_key, outcome)
        if queue := self._queues.get(observer.retry_key):
            if not (self._store and any(queued.outcome._key == outcome._key for queued in queue)):
                queue.append(delivery)
                await self._save_delivery(delivery)
            return
        self._queues[observer.retry_key] = deque([delivery])
        if await self._attempt_delivery(observer, delivery, ctx):
            del self._queues[observer.retry_key]
            self._runtime.notifier.notify_waiters()
        else:
            self._runtime.spawn_task(self._run_queue, observer, ctx)

    async def finish_deliveries(self, ctx: Context, grace: float, *, has_failed: bool) -> None:
        """Wait for the retries before the runtime closes, and report those that are lost.

        Stored deliveries are left to the next owner. After a failure or a cancellation, the wait is `grace` seconds.
        """
        if not self._queues:
            return
        notifier = self._runtime.notifier
        self._is_stopped = self._store is not None
        try:
            if not (self._store or has_failed):
                await notifier.wait_until(lambda: not self._queues)
        finally:
            with anyio.move_on_after(grace, shield=True):
                await notifier.wait_until(lambda: not (self._running_count if self._store else self._queues))
            self._is_stopped = True
            with anyio.move_on_after(BEST_EFFORT_TIMEOUT, shield=True):
                for delivery in [] if self._store else list(itertools.chain(*self._queues.values())):
                    await self._report_failure(delivery, ctx, "its attach or turn ended")

    async def _run_queue(self, observer: Observer, ctx: Context) -> None:
        self._runtime.enter_handlers()
        queue = self._queues[observer.retry_key]
        while queue:
            if attempt_count := queue[0].attempt_count:
                delay = compute_backoff(attempt_count - 1, initial_delay=_INITIAL_DELAY, max_delay=_MAX_DELAY)
                await anyio.sleep(delay)
            if self._is_stopped:
                return
            if await self._attempt_delivery(observer, queue[0], ctx):
                queue.popleft()
        del self._queues[observer.retry_key]
        self._runtime.notifier.notify_waiters()

    async def _attempt_delivery(self, observer: Observer, delivery: Delivery, ctx: Context) -> bool:
        """Return whether the delivery requires no further attempt by this process."""
        self._running_count += 1
        try:
            has_succeeded = False
            if delivery.attempt_count < observer.max_attempts:  # otherwise a crash ended the last attempt
                delivery.attempt_count += 1
                if not await self._save_delivery(delivery):  # first, so that an attempt that crashes counts
                    return True
                has_succeeded = await self._run_handler(observer, delivery, ctx)
            if not has_succeeded:
                if delivery.attempt_count < observer.max_attempts:
                    return False
                await self._report_failure(delivery, ctx, f"max_attempts is {observer.max_attempts}")
            if self._store:
                await self._retry_write(partial(self._store.complete_delivery, delivery))
            return True
        finally:
            self._running_count -= 1
            self._runtime.notifier.notify_waiters()

    async def _run_handler(self, observer: Observer, delivery: Delivery, ctx: Context) -> bool:
        invoke = partial(observer.function, delivery.outcome, ctx)
        try:
            await self._runtime.run_handler(partial(observer.run_with_middleware, delivery.outcome, ctx, invoke))
        except HandlerSkipped:
            pass
        except Exception as error:
            delivery.error = error
            fields = {"handler": observer.name, "attempt": delivery.attempt_count, **describe_error(error)}
            self._runtime.log.warning("an attempt of an on_finish handler failed", **fields)
            return False
        return True

    async def _report_failure(self, delivery: Delivery, ctx: Context, reason: str) -> None:
        text = f"The on_finish handler {delivery.handler_key} had {delivery.attempt_count} attempt(s), and {reason}."
        error = delivery.error or LimitError("An outcome was not processed.")
        error.add_note(text)
        self._runtime.log.error("an on_finish handler is not retried again", detail=text, **describe_error(error))
        await self._runtime.report_error(error, ctx)

    async def _save_delivery(self, delivery: Delivery) -> bool:
        return self._store is None or await self._retry_write(partial(self._store.save_delivery, delivery))

    async def _retry_write[T](self, write: Callable[[], Awaitable[T]]) -> T:
        """Retry for as long as the store fails, because the outcome would otherwise count as dispatched."""
        for failure_count in itertools.count():
            try:
                return await write()
            except StoreError as error:
                self._runtime.log.warning("could not save an on_finish attempt; retrying", reason=str(error))
            await anyio.sleep(compute_backoff(failure_count))
        raise AssertionError
