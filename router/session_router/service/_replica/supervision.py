"""Keeps a failure of user code, such as a client's `auth` or `transport`, from ending a replica's tasks."""

from collections.abc import Awaitable, Callable

import anyio

from ..._dispatch.isolation import convert_to_exception


async def run_supervised(function: Callable[[], Awaitable[object]]) -> None:
    """Await `function()` in a child task. It raises only Exception, unless the caller is cancelled.

    Unlike `run_isolated`, it keeps anyio's level cancellation and never abandons the task, as library code requires.
    """
    error: BaseException | None = None

    async def capture_error() -> None:
        nonlocal error
        try:
            await function()
        except BaseException as raised:
            error = raised

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(capture_error)
    await anyio.lowlevel.checkpoint_if_cancelled()
    if error is not None:
        raise convert_to_exception(error)
