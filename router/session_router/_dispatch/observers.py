"""Runs observers: sequentially within a thread, and concurrently across threads."""

import fnmatch
import math
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Protocol

import anyio
from anyio.lowlevel import checkpoint

from .. import events
from .._core.outcomes import Outcome
from .._core.threads import Thread, ThreadChange
from .._handler_api.context import Context
from .._handler_api.filters import Filter
from .._handler_api.reports import Answered, AuditRecord
from .._handler_api.routes import HandlerSkipped, Observer, Routes
from .._logging import describe_error
from .audit_queue import AuditQueue
from .call_closures import CallClosures
from .finish_retries import DeliveryStore, FinishRetries
from .isolation import convert_to_exception
from .runtime import Runtime
from .spool import Backlog, Spool, estimate_memory_bytes

type Item = events.Event | ThreadChange | Outcome | Answered

_TIME_SLICE = 0.001
"""Seconds between checkpoints, shared by all busy queues, because each step of an answer waits for all of them."""


class ItemCommitter(Protocol):
    """Records which items the observers have handled, so that another process can resume after them."""

    @property
    def is_revoked(self) -> bool:
        """Whether another process now observes the session. Only the local `Answered` is still dispatched."""

    def commit_item(self, item: Item, thread: Thread) -> None:
        """Record that all observers have handled `item`. The items of one thread are committed in order."""


class ThreadQueue:
    """The items of one thread that its observers have not handled."""

    def __init__(self, spool: Spool) -> None:
        self.backlog: Backlog[list[Item]] = Backlog(spool)
        self.added_count = 0
        self.handled_count = 0
        self.wakeup_event: anyio.Event | None = None
        self.barriers: list[tuple[int, anyio.Event]] = []
        self._selection_key: object = None
        self._selected_observers: dict[type, list[Observer]] = {}

    def select_observers(self, routes: Routes, thread: Thread) -> dict[type, list[Observer]]:
        """Return the observers by item class, without those that filter on other agents or threads."""
        if not routes.has_agent_or_thread_filters:
            return routes.observers
        if self._selection_key != (routes, thread.id, thread.agent_name):
            self._selection_key = routes, thread.id, thread.agent_name
            self._selected_observers = {
                item_class: [observer for observer in observers if _may_cover(observer.filter, thread)]
                for item_class, observers in routes.observers.items()
            }
        return self._selected_observers


class Observers:
    def __init__(
        self,
        runtime: Runtime,
        spool: Spool,
        *,
        committer: ItemCommitter | None = None,
        on_worker_start: Callable[[Thread], None] | None = None,
        delivery_store: DeliveryStore | None = None,
        complete_outcome: Callable[[Outcome], Awaitable[Outcome]] | None = None,
    ) -> None:
        """`complete_outcome` adds what must be fetched to an outcome that a replay enqueued among the events."""
        self._complete_outcome = complete_outcome
        self._runtime = runtime
        self._spool = spool
        self._queues: dict[Thread, ThreadQueue] = {}
        self._busy_count = 0
        self.audit = AuditQueue(runtime)
        self.closures = CallClosures(runtime)
        self.retries = FinishRetries(runtime, delivery_store)
        self._committer = committer
        self._on_worker_start = on_worker_start

    @property
    def pending_count(self) -> int:
        return (
            self.audit.pending_count
            + self.closures.pending_count
            + sum(queue.added_count - queue.handled_count for queue in self._queues.values())
        )

    def enqueue_item(self, item: Item, thread: Thread) -> None:
        self.enqueue_items([item], thread)

    def enqueue_items(self, items: list[Item], thread: Thread) -> None:
        queue = self._queues.get(thread)
        if queue is None:
            queue = ThreadQueue(self._spool)
            self._queues[thread] = queue
            self._runtime.spawn_task(self._run_worker, queue, thread)
        queue.backlog.put_item(items, estimate_memory_bytes(items))
        queue.added_count += len(items)
        if queue.wakeup_event:
            queue.wakeup_event.set()
            queue.wakeup_event = None

    def enqueue_if_observed(self, item: Item, thread: Thread) -> None:
        """Enqueue `item` if its class has an observer."""
        if type(item) in self._runtime.routes.observers:
            self.enqueue_item(item, thread)

    def report_answer(self, report: Answered, thread: Thread) -> None:
        self.enqueue_if_observed(report, thread)
        # Auditors received a new allow before it was saved.
        is_audited = report.verdict == "allow" and report.delivered is None and report.by != "store"
        if self.audit.is_enabled and not is_audited:
            record = AuditRecord(
                call=report.call,
                decision=report.verdict,
                reason=report.reason,
                by=report.by,
                delivered=report.delivered,
                updated_input=report.updated_input,
            )
            self.audit.submit_record(record, thread)

    async def wait_until_drained(self) -> None:
        """Wait until every item that was enqueued so far has been handled."""
        barriers = []
        for queue in self._queues.values():
            if queue.handled_count < queue.added_count:
                barriers.append(anyio.Event())
                queue.barriers.append((queue.added_count, barriers[-1]))
        for barrier in barriers:
            await barrier.wait()
        await self.closures.wait_until_drained()
        await self.audit.wait_until_drained()

    async def _run_worker(self, queue: ThreadQueue, thread: Thread) -> None:
        runtime = self._runtime
        backlog = queue.backlog
        runtime.enter_handlers()
        if self._on_worker_start:
            self._on_worker_start(thread)
        ctx = runtime.create_context(thread)
        while True:
            # Reading the clock is slow, and a single chunk needs no time slice.
            slice_start_time = anyio.current_time() if backlog.length > 1 else -math.inf
            self._busy_count += 1
            while backlog.length and not runtime.is_closed:  # the spool may have closed while an observer ran
                await self._handle_isolated(backlog.take_item(), queue, ctx)
                while queue.barriers and queue.barriers[0][0] <= queue.handled_count:
                    queue.barriers.pop(0)[1].set()
                if backlog.length and anyio.current_time() > slice_start_time + _TIME_SLICE / self._busy_count:
                    await checkpoint()  # handlers that never await would otherwise keep answers waiting
                    slice_start_time = anyio.current_time()
            self._busy_count -= 1
            if thread.ended:
                del self._queues[thread]
                return
            queue.wakeup_event = anyio.Event()
            await queue.wakeup_event.wait()

    async def _handle_isolated(self, items: list[Item], queue: ThreadQueue, ctx: Context) -> None:
        expected_count = queue.handled_count + len(items)
        try:
            await self._runtime.run_handler(partial(self._handle_items, items, queue, ctx))
        except RuntimeError as error:
            if queue.handled_count < expected_count:
                raise
            await self._runtime.report_error(error, ctx)  # on trio, an observer left a nursery or cancel scope open

    async def _handle_items(self, items: list[Item], queue: ThreadQueue, ctx: Context) -> None:
        runtime = self._runtime
        committer = self._committer
        observers = queue.select_observers(runtime.routes, ctx.thread)
        for item in items:
            if runtime.is_closed:
                return
            if self._complete_outcome and isinstance(item, Outcome):
                item = await self._complete_outcome(item)
            item_class = type(item)
            is_skipped = committer is not None and committer.is_revoked and item_class is not Answered
            for observer in () if is_skipped else observers.get(item_class, ()):
                try:
                    if item_class in observer.unconditional_classes:
                        await observer.function(item, ctx)
                    elif observer.retry_key and isinstance(item, Outcome):
                        await self.retries.deliver_outcome(observer, item, ctx)
                    elif self._matches_item(observer, item, ctx):
                        await observer.run_with_middleware(item, ctx, partial(observer.function, item, ctx))
                except HandlerSkipped:
                    pass
                except BaseException as raised:
                    if runtime.is_closed:  # the router cancels observers only after it has closed
                        raise
                    await self._report_failure(observer, convert_to_exception(raised), ctx)
            queue.handled_count += 1
            if committer is not None:
                committer.commit_item(item, ctx.thread)

    def stop_worker(self, thread: Thread) -> None:
        """Stop the worker of an ended thread. A late event starts a new one."""
        if (queue := self._queues.get(thread)) and queue.wakeup_event:
            queue.wakeup_event.set()

    def _matches_item(self, observer: Observer, item: Item, ctx: Context) -> bool:
        if type(item) not in observer.classes:  # a new type, which only a wildcard can match
            assert isinstance(item, events.Unknown)
            if not any(fnmatch.fnmatchcase(item.type, pattern) for pattern in observer.patterns):
                return False
        if isinstance(item, events.ClientEvent) and item.queued and not observer.queued:
            return False
        if observer.states and isinstance(item, ThreadChange) and item.new not in observer.states:
            return False
        item_filter = observer.filter
        if item_filter.is_empty:
            return True
        if not item_filter.matches_context(ctx, getattr(item, "workflow_run_id", None) or ctx.thread.run_id):
            return False
        if item_filter.tools:
            call_id = item.call_id if isinstance(item, events.Answer) else getattr(item, "id", "")
            tool_names = self._runtime.get_tool_names(call_id)
            if tool_names is None or not item_filter.matches_tool(*tool_names):
                return False
        return item_filter.matches_predicate(item, ctx)

    async def _report_failure(self, observer: Observer, error: Exception, ctx: Context) -> None:
        self._runtime.log.error(
            "an observer failed", handler=observer.name, thread=ctx.thread.id, **describe_error(error)
        )
        await self._runtime.report_error(error, ctx)


def _may_cover(item_filter: Filter, thread: Thread) -> bool:
    matches_agent = item_filter.agents is None or thread.agent_name is None or thread.agent_name in item_filter.agents
    return matches_agent and item_filter.matches_thread(thread)
