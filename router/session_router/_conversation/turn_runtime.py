"""The tasks of one turn. A conversation has no `async with` of its own, so no task outlives the turn."""

import contextlib
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any, cast

import anyio
from anyio.lowlevel import checkpoint_if_cancelled

from .._core.threads import Thread
from .._dispatch.runtime import Runtime
from .._handler_api.context import Context
from .._handler_api.registry import Registry
from .._http.client import Client
from .._logging import Log
from .._store.store import Store
from .._tasks import open_task_group
from .last_messages import find_last_messages
from .message_history import MessageHistory

if TYPE_CHECKING:
    from .._handler_api.session import Session

_BUSINESS_KEY_PATTERN = "[0-9a-f]{64}"


def get_record_scope(conversation_id: str) -> str:
    """The scope has no base URL, because a history's calls stay the same calls behind another proxy."""
    return f"conversation {conversation_id}"


class TurnRuntime(Runtime):
    def __init__(
        self,
        router: Registry,
        client: Client,
        store: Store,
        conversation_id: str,
        log: Log,
        *,
        history: MessageHistory,
        provided: Sequence[object],
    ) -> None:
        super().__init__(router, client, store, get_record_scope(conversation_id), log)
        self.conversation_id = conversation_id
        self._history = history
        self._generation = history.generation
        self._provided = provided
        self._task_scopes: set[anyio.CancelScope] = set()
        self.body_scope = anyio.CancelScope()
        """Encloses the turn's own code, and is cancelled when one of its tasks fails."""
        self._tool_names: dict[str, str] = {}
        """The tool name of each call of this turn, by call id."""
        self._open_call_ids: Collection[str] = ()
        """The calls that had no result in the history when it was loaded."""

    def create_context(self, thread: Thread) -> Context:
        return Context(
            cast("Session", None),
            thread,
            self.store,
            self.conversation_id,
            self._provided,
            generation=self._generation,
            runtime=self,
        )

    async def read_last_messages(self, thread: Thread) -> tuple[str, str]:
        return find_last_messages(self._history)

    def get_tool_names(self, call_id: str) -> tuple[str, str] | None:
        name = self._tool_names.get(call_id)
        return None if name is None else (name, name)

    def is_record_obsolete(self, name: str) -> bool:
        return name not in self._open_call_ids and not re.fullmatch(_BUSINESS_KEY_PATTERN, name)

    def set_open_calls(self, call_ids: Iterable[str]) -> None:
        self._open_call_ids = set(call_ids)

    def record_tool_names(self, names_by_call_id: dict[str, str]) -> None:
        self._tool_names |= names_by_call_id

    @contextlib.asynccontextmanager
    async def open_tasks(self) -> AsyncIterator[None]:
        """Open the task group that `spawn_task` uses."""
        async with open_task_group() as self.tasks:
            try:
                yield
            finally:
                await self._close_scoped_tasks()

    def _handle_failure(self) -> None:
        self.body_scope.cancel()

    def cancel_tasks(self) -> None:
        super().cancel_tasks()
        for scope in self._task_scopes:
            scope.cancel()

    async def _run_task(self, function: Callable[..., Awaitable[object]], args: tuple[Any, ...]) -> None:
        # Shielded, so that a tool gets its grace period even when the caller is cancelled.
        with anyio.CancelScope(shield=True) as scope:
            if self.is_closed:
                scope.cancel()
            self._task_scopes.add(scope)
            try:
                await super()._run_task(function, args)
            finally:
                self._task_scopes.remove(scope)


async def run_in_child_task[T](function: Callable[[], Awaitable[T]]) -> T:
    """Await `function` in a child task, so that shields also hold against asyncio's native cancellation.

    The task group passes a native cancellation to its child as anyio's, which respects shields.
    """

    async def return_result_or_error() -> T | Exception:
        try:
            return await function()
        except Exception as error:  # the task group would wrap it in an ExceptionGroup
            return error

    async with anyio.create_task_group() as tasks:
        task = tasks.start_soon(return_result_or_error)
    if task.status is anyio.TaskHandle.Status.CANCELLED:
        await checkpoint_if_cancelled()
    if isinstance(task.return_value, Exception):
        raise task.return_value
    return task.return_value
