"""The tasks that each call needs. On asyncio, a task group's task costs several times as much as a plain one."""

import asyncio
from collections.abc import Awaitable, Callable

import anyio


class ScopedTasks:
    """Owns plain asyncio tasks, each of which is cancelled through a scope that its function enters."""

    def __init__(self, on_error: Callable[[Exception], None]) -> None:
        self._on_error = on_error
        self._loop = asyncio.get_running_loop()
        self._tasks: dict[anyio.CancelScope, asyncio.Task[None]] = {}

    def start_task(self, function: Callable[[], Awaitable[object]], scope: anyio.CancelScope, is_eager: bool) -> None:
        task = asyncio.Task(self._run_task(function, scope), loop=self._loop, eager_start=is_eager)
        if not task.done():
            self._tasks[scope] = task

    def cancel_tasks(self) -> None:
        for scope in self._tasks:
            scope.cancel()

    async def wait_for_tasks(self) -> None:
        if self._tasks:
            with anyio.CancelScope(shield=True):
                await asyncio.wait(self._tasks.values())

    async def _run_task(self, function: Callable[[], Awaitable[object]], scope: anyio.CancelScope) -> None:
        try:
            await function()
        except Exception as error:
            self._on_error(error)
        finally:
            self._tasks.pop(scope, None)
