"""Runs the routines that sleep for most of an attach. A sleeping task takes ten times the memory of a generator."""

import heapq
import itertools
import math
from collections.abc import AsyncGenerator
from functools import partial
from typing import NoReturn

import anyio

from .._dispatch.runtime import Runtime

type Routine = AsyncGenerator[float]
"""Yields the time at which to resume it. It has no task until then, so it must not yield inside a cancel scope."""


class Scheduler:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._step_scopes: dict[Routine, anyio.CancelScope | None] = {}
        """The routines that have not finished or been cancelled. The scope is None while a routine sleeps."""
        self._timers: list[tuple[float, int, Routine]] = []
        self._timer_ids = itertools.count()
        self._sleep_scope: anyio.CancelScope | None = None

    def start_routine(self, routine: Routine) -> None:
        """Run `routine` until it yields. If it raises, the attachment fails."""
        scope = anyio.CancelScope()
        self._step_scopes[routine] = scope
        self._runtime.spawn_scoped_task(partial(self._run_step, routine, scope), scope)

    def cancel_routine(self, routine: Routine) -> None:
        """Cancel the current step of `routine`, and run no further one."""
        if scope := self._step_scopes.pop(routine, None):
            scope.cancel()

    def wake_routine(self, routine: Routine) -> None:
        """Resume `routine` now if it is sleeping."""
        if routine in self._step_scopes and not self._step_scopes[routine]:
            self._timers = [timer for timer in self._timers if timer[2] is not routine]
            heapq.heapify(self._timers)
            self.start_routine(routine)

    async def run_timers(self) -> NoReturn:
        try:
            while True:
                deadline = self._timers[0][0] if self._timers else math.inf
                with anyio.CancelScope(deadline=deadline) as self._sleep_scope:
                    await anyio.sleep_forever()
                while self._timers and self._timers[0][0] <= anyio.current_time():
                    *_, routine = heapq.heappop(self._timers)
                    if routine in self._step_scopes:
                        self.start_routine(routine)
                    else:
                        await routine.aclose()
        finally:
            while self._timers:
                await self._timers.pop()[2].aclose()

    async def _run_step(self, routine: Routine, scope: anyio.CancelScope) -> None:
        wake_time = None
        with scope:
            wake_time = await anext(routine, None)
        if wake_time is None or scope.cancel_called or self._runtime.is_closed:
            self._step_scopes.pop(routine, None)
            await routine.aclose()
            return
        self._step_scopes[routine] = None
        heapq.heappush(self._timers, (wake_time, next(self._timer_ids), routine))
        if self._sleep_scope and wake_time < self._sleep_scope.deadline:
            self._sleep_scope.deadline = wake_time
