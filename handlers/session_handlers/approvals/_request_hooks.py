"""Calls the hooks of each new request at least once, even if a process stops while they run."""

import contextlib
from collections.abc import Awaitable, Callable
from functools import partial

import anyio

from session_router import Context, StoreError

from ._request import Request
from ._request_row import RequestRow
from ._request_schema import SCHEMA
from ._request_store import RequestStore

type RequestHook = Callable[[Request], Awaitable[object]]

_HOOK_TIMEOUT = 30.0


class RequestHooks:
    def __init__(self, requests: RequestStore) -> None:
        self.functions: list[RequestHook] = []
        self._requests = requests

    def start_hooks(self, row: RequestRow | None, ctx: Context) -> None:
        """Start a task for each hook, if `row` is pending and its hooks have not all finished in some process."""
        if not (row and row.is_pending and row.details.has_unfinished_hooks):
            return
        unfinished_count = len(self.functions)

        async def record_completion() -> None:
            nonlocal unfinished_count
            unfinished_count -= 1
            if not unfinished_count:
                with contextlib.suppress(StoreError):  # the next attach repeats the hooks
                    await ctx.store.transact(SCHEMA, partial(self._requests.table.mark_hooks_finished, id=row.id))

        async def call_hook(hook: RequestHook) -> None:
            """A hook that fails or times out has finished. One that a detach cancels has not."""
            try:
                with anyio.fail_after(_HOOK_TIMEOUT):
                    await hook(row.build_request())
            except Exception:
                await record_completion()
                raise
            await record_completion()

        for hook in self.functions:
            ctx.start_task(partial(call_hook, hook), timeout=2 * _HOOK_TIMEOUT)
