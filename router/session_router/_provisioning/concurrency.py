"""Runs the independent requests of a session's creation concurrently."""

from collections.abc import Awaitable, Callable, Iterable

import anyio


async def run_concurrently[T](function: Callable[[T], Awaitable[None]], items: Iterable[T], *, limit: int) -> None:
    """Call `function` for each item, `limit` at a time. The first exception cancels the rest, and is raised as is."""
    remaining_items = iter(items)
    errors: list[Exception] = []

    async def run_worker() -> None:
        try:
            for item in remaining_items:
                await function(item)
        except Exception as error:
            errors.append(error)
            tasks.cancel_scope.cancel()

    async with anyio.create_task_group() as tasks:
        for _ in range(limit):
            tasks.start_soon(run_worker)
    if errors:
        raise errors[0]
