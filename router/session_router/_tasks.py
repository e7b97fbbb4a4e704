"""Task group and error reporting helpers that preserve the caller's exceptions."""

import contextlib
from collections.abc import AsyncIterator, Callable
from contextvars import ContextVar

import anyio
from anyio.abc import TaskGroup

handler_error_listener: ContextVar[Callable[[Exception], None] | None] = ContextVar(
    "session_router.handler_error_listener", default=None
)
"""Set by the simulator. Called with each handler's exception.

A BaseException, such as pytest's `Failed`, is the `__cause__` of a RuntimeError.
"""


@contextlib.asynccontextmanager
async def open_task_group() -> AsyncIterator[TaskGroup]:
    """Open a task group that raises an exception of the `async with` body without wrapping it in a group."""
    body_error: BaseException | None = None
    async with anyio.create_task_group() as tasks:
        try:
            yield tasks
        except anyio.get_cancelled_exc_class():
            raise
        except BaseException as error:
            body_error = error
    if body_error is not None:
        raise body_error
