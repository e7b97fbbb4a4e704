"""The clock, random numbers, timers and task group that all sessions of one simulator share."""

import heapq
import math
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from itertools import count
from random import Random
from uuid import uuid4

import anyio
from anyio.abc import TaskGroup

from .failures import FailureCollector
from .quirks import Quirks


@contextmanager
def unwrap_first_exception() -> Iterator[None]:
    """Raise the first exception of a task group's exception group.

    Unlike `open_task_group`, this also unwraps the exception of a child task, such as a script.
    """
    try:
        yield
    except BaseExceptionGroup as group:
        error = group.exceptions[0]
    else:
        return
    raise error


class ChangeNotifier:
    """A reusable event: `notify` wakes every task that is currently waiting."""

    def __init__(self) -> None:
        self._event: anyio.Event | None = None

    def notify_waiters(self) -> None:
        if self._event:
            self._event.set()
            self._event = None

    async def wait_for_change(self) -> None:
        self._event = self._event or anyio.Event()
        await self._event.wait()

    async def wait_until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self.wait_for_change()


class SimRuntime:
    def __init__(self, quirks: Quirks, seed: int, failure_collector: FailureCollector) -> None:
        self.quirks = quirks
        self.random = Random(seed)
        self.changed = ChangeNotifier()
        self.sequence_numbers = count()
        self.is_running = False
        self.failure_collector = failure_collector
        self._id_random = Random(seed)
        self._instance_id = uuid4().hex[:10]
        self._epoch = datetime.now(UTC).replace(microsecond=0)
        self._microseconds = 0
        self._stop_time: float | None = None
        self._timers: list[tuple[float, int, Callable[[], object]]] = []
        self._timer_added = ChangeNotifier()

    def start_timers(self, tasks: TaskGroup) -> None:
        self._tasks = tasks
        self.failure_collector.bind_cancel_scope(tasks.cancel_scope)
        self._start_time = anyio.current_time()
        self.is_running = True
        self.spawn_task(self._run_timers)

    def stop_tasks(self) -> None:
        self._stop_time = self.get_time()
        self.is_running = False
        self._tasks.cancel_scope.cancel()

    def spawn_task(self, function: Callable[[], Awaitable[object]]) -> None:
        async def run_function() -> None:
            await function()

        self._tasks.start_soon(run_function)

    def get_time(self) -> float:
        if self.is_running:
            return anyio.current_time() - self._start_time
        if self._stop_time is None:
            raise RuntimeError("The simulator has not started: use `async with Simulator() as sim`.")
        return self._stop_time

    def generate_id(self, prefix: str) -> str:
        return f"{prefix}_{self._instance_id}{self._id_random.getrandbits(56):014x}"

    def generate_timestamp(self, *, seconds_ago: float = 0) -> str:
        self._microseconds = max(self._microseconds + 1, round(self.get_time() * 1e6))
        event_time = self._epoch + timedelta(seconds=-seconds_ago, microseconds=self._microseconds)
        # As in the API, whole milliseconds get three decimals, so timestamps do not sort as strings.
        use_milliseconds = self.quirks.timestamps == "tied" or event_time.microsecond % 1000 == 0
        return event_time.isoformat(timespec="milliseconds" if use_milliseconds else "microseconds")[:-6] + "Z"

    def advance_timestamps(self, seconds: float) -> None:
        self._epoch += timedelta(seconds=seconds)

    def call_later(self, delay: float, callback: Callable[[], object]) -> None:
        """Call `callback` after `delay` seconds, or synchronously if `delay` is 0."""
        if delay > 0:
            self.call_at(self.get_time() + delay, callback)
        else:
            callback()

    def call_at(self, time: float, callback: Callable[[], object]) -> None:
        heapq.heappush(self._timers, (time, next(self.sequence_numbers), callback))
        self._timer_added.notify_waiters()

    async def _run_timers(self) -> None:
        # One task for all timers, so that those due together fire in the order they were set.
        while True:
            deadline = self._timers[0][0] if self._timers else math.inf
            with anyio.move_on_at(self._start_time + deadline) as scope:
                await self._timer_added.wait_for_change()
            current_time = max(deadline, self.get_time()) if scope.cancelled_caught else self.get_time()
            while self._timers and self._timers[0][0] <= current_time:
                heapq.heappop(self._timers)[2]()
                self.changed.notify_waiters()
