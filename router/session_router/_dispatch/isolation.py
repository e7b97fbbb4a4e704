"""Runs a handler in a task of its own, so that what it does to that task cannot affect other handlers.

A handler may cancel its task, raise any BaseException, leave a cancel scope open or ignore a cancellation.
"""

import asyncio
import math
import types
from collections.abc import Awaitable, Callable, Generator
from typing import Any

import anyio
from anyio.abc import AsyncBackend
from anyio.lowlevel import current_token

_CLEANUP_INTERVAL = 1.0
"""Seconds between checks of whether to abandon a cancelled handler, and the minimum time for its cleanup."""
_CANCEL_REASON = "the router cancelled this handler"


class HandlerAbandoned(Exception):
    """The runtime closed while the handler was still running."""


def is_asyncio(loop_backend: type[AsyncBackend]) -> bool:
    return loop_backend.cancelled_exception_class() is asyncio.CancelledError


def convert_to_exception(raised: BaseException) -> Exception:
    """Wrap a handler's BaseException, such as SystemExit, in an Exception. KeyboardInterrupt is raised again."""
    if isinstance(raised, Exception):
        return raised
    if isinstance(raised, KeyboardInterrupt):
        raise raised
    error = RuntimeError(f"The handler raised {type(raised).__name__}.")
    error.__cause__ = raised
    return error


async def run_isolated[T](
    function: Callable[[], Awaitable[T]], is_closed: Callable[[], bool], cleanup_timeout: float = math.inf
) -> T:
    """Await `function()` in a new task. It raises only Exception, unless the caller is cancelled.

    The caller's cancellation is passed on, and the task is awaited until `is_closed()` or `cleanup_timeout`.
    """
    return await IsolatedRun(function, is_closed, cleanup_timeout, current_token().backend_class).wait_for_result()


class _EdgeCancelledTask(asyncio.Task[None]):
    """Turns anyio's repeated cancellation into one native one, so that `finally: await ...` runs to its end.

    The request still goes through a cancel scope, which defers it while the handler is in a shielded scope.
    """

    shield_scope: anyio.CancelScope

    def cancel(self, msg: Any = None) -> bool:
        if isinstance(msg, str) and msg.endswith(_CANCEL_REASON):
            self.shield_scope.shield = True
            msg = None  # with anyio's message, a task group in the handler would treat it as its own cancellation
        return super().cancel(msg)


class IsolatedRun[T]:
    """`run_isolated` in two steps, so that a handler that never suspends costs its caller no timer or cancel scope.

    On asyncio, the constructor runs the handler until it suspends. Unless it `is_finished`, the caller must then await
    `wait_for_result`. On trio, which has no eager tasks, that starts the handler.
    """

    _result: T
    _cancel_scope: anyio.CancelScope
    _shield_scope: anyio.CancelScope
    _error: BaseException | None = None
    _task: _EdgeCancelledTask | None = None
    _is_abandoned = False
    is_finished = False

    def __init__(
        self,
        function: Callable[[], Awaitable[T]],
        is_closed: Callable[[], bool],
        cleanup_timeout: float,
        loop_backend: type[AsyncBackend],
    ) -> None:
        self._function = function
        self._is_closed = is_closed
        self._cleanup_timeout = cleanup_timeout
        if is_asyncio(loop_backend):
            task = _EdgeCancelledTask(self._run_in_scopes(loop_backend.create_cancel_scope), eager_start=True)
            self.is_finished = task.done()
            self._task = task

    def get_result(self) -> T:
        if self._error:
            raise convert_to_exception(self._error)
        return self._result

    async def wait_for_result(self) -> T:
        if not self.is_finished:
            await (self._wait_on_asyncio(self._task) if self._task else self._run_on_trio())
        return self.get_result()

    async def _wait_on_asyncio(self, task: _EdgeCancelledTask) -> None:
        task.shield_scope = self._shield_scope
        finished = anyio.Event()
        task.add_done_callback(lambda _: finished.set())
        try:
            await finished.wait()
        except asyncio.CancelledError:
            self._cancel_scope.cancel(_CANCEL_REASON)
            try:
                await self._wait_for_cleanup(finished)
            finally:
                task.cancel()  # resumes an abandoned handler's task, which then ends
            raise

    async def _run_on_trio(self) -> None:
        finished = anyio.Event()

        async def run_and_notify() -> None:
            await self._step_until_abandoned()
            finished.set()

        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(run_and_notify)
                try:
                    await finished.wait()
                finally:
                    if not finished.is_set():
                        await self._wait_for_cleanup(finished)
        except ExceptionGroup as group:  # trio does not let a task end with a nursery or cancel scope open
            self._error = group.exceptions[0]
        if isinstance(self._error, BaseException) and not isinstance(self._error, Exception):
            await anyio.lowlevel.checkpoint_if_cancelled()  # the error may be the caller's own cancellation

    async def _wait_for_cleanup(self, finished: anyio.Event) -> None:
        deadline = anyio.current_time() + self._cleanup_timeout
        try:
            while not finished.is_set():
                with anyio.move_on_after(_CLEANUP_INTERVAL, shield=True):
                    await finished.wait()
                if self._is_closed() or anyio.current_time() >= deadline:
                    return
        finally:
            self._is_abandoned = True

    async def _run_in_scopes(self, create_scope: Callable[[], anyio.CancelScope]) -> None:
        try:
            with create_scope() as self._cancel_scope, create_scope() as self._shield_scope:
                await self._step_until_abandoned()
        except RuntimeError:
            pass  # from exiting the scopes if the handler left one open, as a cached MCP client does

    async def _store_outcome(self) -> None:
        try:
            self._result = await self._function()
        except BaseException as error:
            self._error = error

    @types.coroutine
    def _step_until_abandoned(self) -> Generator[Any, Any]:
        """Await `_store_outcome`, but possibly stop resuming it: the only way to end one that ignores cancellation."""
        coroutine = self._store_outcome()
        resume: Callable[[Any], Any] = coroutine.send
        value = None
        while not self._is_abandoned:
            try:
                request = resume(value)
            except StopIteration:
                return
            try:
                value = yield request
                resume = coroutine.send
            except BaseException as error:
                value = error
                resume = coroutine.throw
        coroutine.close()
        self._error = HandlerAbandoned()
