"""The tasks, store and client that the handlers of one attachment or one conversation turn share."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import anyio
from anyio.abc import TaskGroup
from anyio.lowlevel import current_token

from .._core.calls import Call
from .._core.digest import compute_sha256
from .._core.threads import Thread
from .._handler_api.context import Context
from .._handler_api.registry import Registry, get_routes
from .._handler_api.routes import Routes
from .._http.client import Client
from .._logging import Log, describe_error
from .._store.store import Store
from .._tasks import handler_error_listener
from ..errors import WiringError
from .isolation import IsolatedRun, is_asyncio
from .scoped_tasks import ScopedTasks

_CLEANUP_TIMEOUT = 5.0
_SESSION_CHECK_TIMEOUT = 60.0

_handler_runtimes: ContextVar[tuple[Runtime, ...]] = ContextVar("session_router.handling", default=())


class ConditionNotifier:
    """Wakes only the waiters whose condition is true."""

    def __init__(self) -> None:
        self._conditions: dict[anyio.Event, Callable[[], object]] = {}

    def notify_waiters(self) -> None:
        for wakeup_event, condition in self._conditions.items():
            if condition():
                wakeup_event.set()

    async def wait_until(self, condition: Callable[[], object]) -> None:
        if condition():
            return
        wakeup_event = anyio.Event()
        self._conditions[wakeup_event] = condition
        try:
            await wakeup_event.wait()
        finally:
            del self._conditions[wakeup_event]


class Runtime(ABC):
    """The base of `SessionRuntime` and `TurnRuntime`."""

    tasks: TaskGroup

    def __init__(self, router: Registry, client: Client, store: Store, scope: str, log: Log) -> None:
        self._router = router
        self.client = client
        self.store = store
        self.record_scope = scope
        """The scope of its call records in the store."""
        self.log = log
        self.notifier = ConditionNotifier()
        self.on_progress: Callable[[], None] = self.notifier.notify_waiters
        """Call this after changing anything that the outcome or a waiter depends on."""
        self.failure: Exception | None = None
        self.is_closed = False
        self.handler_task_count = 0
        """The number of running tasks from `Context.start_task`."""
        self.loop_backend = current_token().backend_class
        """anyio's primitives for the per-call path. `anyio.Event()` and the like detect the event loop on each call."""
        self._scoped_tasks = ScopedTasks(self.record_failure) if is_asyncio(self.loop_backend) else None

    @abstractmethod
    def create_context(self, thread: Thread) -> Context:
        """Return the context that handlers receive for `thread`."""

    @abstractmethod
    async def read_last_messages(self, thread: Thread) -> tuple[str, str]:
        """Return the text of the user's last message and of the last message of `thread`."""

    @abstractmethod
    def get_tool_names(self, call_id: str) -> tuple[str, str] | None:
        """Return the name and full name of a call's tool, or None if the call is unknown."""

    @abstractmethod
    def is_record_obsolete(self, name: str) -> bool:
        """Whether the record of this call or business key will never be needed again."""

    @abstractmethod
    def _handle_failure(self) -> None:
        """Stop the attach or turn. Called once, after `failure` is set."""

    @property
    def routes(self) -> Routes:
        return get_routes(self._router)

    def get_input_schema(self, tool: str) -> dict[str, Any] | None:
        handler = self.routes.tools.get(tool)
        return handler.tool.copy_input_schema() if handler else None

    def compute_business_key(self, call: Call, ctx: Context) -> str | None:
        if not self.routes.has_tool(call):
            return None
        tool = self.routes.tools[call.name].tool
        forms = tool.compute_key_forms(tool.parse_arguments(call), call, ctx)
        scope = self.record_scope + ctx.generation if tool.key_lifetime is None else self.client.base_url
        return compute_sha256(scope, tool.name, forms[-1]) if forms else None

    def spawn_task(self, function: Callable[..., Awaitable[object]], *args: Any) -> None:
        """Start a task. If it raises, the attachment or turn fails."""
        if not self.is_closed:
            self.tasks.start_soon(self._run_task, function, args)

    def spawn_scoped_task(
        self, function: Callable[[], Awaitable[object]], scope: anyio.CancelScope, *, is_eager: bool = False
    ) -> None:
        """A cheaper `spawn_task`, for a `function` that ends once `scope` is cancelled.

        If it `is_eager`, it may run until it suspends before this returns.
        """
        if not self._scoped_tasks:
            self.spawn_task(function)
        elif not self.is_closed:
            self._scoped_tasks.start_task(function, scope, is_eager)

    def cancel_tasks(self) -> None:
        """Start no more tasks, and cancel the scoped ones. Subclasses cancel those of the task group."""
        self.is_closed = True
        if self._scoped_tasks:
            self._scoped_tasks.cancel_tasks()

    async def _close_scoped_tasks(self) -> None:
        """Await this before the task group exits."""
        self.cancel_tasks()
        if self._scoped_tasks:
            await self._scoped_tasks.wait_for_tasks()

    def start_handler_task(self, function: Callable[[], Awaitable[object]], timeout: float, ctx: Context) -> None:
        if not self.is_closed:
            self.handler_task_count += 1
            self.spawn_task(self._run_handler_task, function, timeout, ctx)

    async def wait_for_handler_tasks(self, grace: float) -> None:
        with anyio.move_on_after(min(grace, _CLEANUP_TIMEOUT), shield=True):
            await self.notifier.wait_until(lambda: not self.handler_task_count)

    def record_failure(self, error: Exception) -> None:
        if self.failure is None:
            self.failure = error
            self.log.error("routing has stopped", **describe_error(error))
            self._handle_failure()

    @property
    def is_in_handler(self) -> bool:
        return self in _handler_runtimes.get()

    def enter_handlers(self) -> None:
        """Mark this task, and those that it starts, as running this runtime's handlers."""
        if not self.is_in_handler:
            _handler_runtimes.set((*_handler_runtimes.get(), self))

    async def run_handler[T](
        self, function: Callable[[], Awaitable[T]], cleanup_timeout: float = _CLEANUP_TIMEOUT
    ) -> T:
        """Await user code in a task of its own. Once cancelled, it has `cleanup_timeout` seconds to end."""
        return await self.start_handler(function, cleanup_timeout).wait_for_result()

    def start_handler[T](
        self, function: Callable[[], Awaitable[T]], cleanup_timeout: float = _CLEANUP_TIMEOUT
    ) -> IsolatedRun[T]:
        """`run_handler` for a caller that needs a timeout only if the handler suspends."""
        return IsolatedRun(function, lambda: self.is_closed, cleanup_timeout, self.loop_backend)

    async def run_session_checks(self, agent: dict[str, Any], thread: Thread) -> None:
        for check in self.routes.session_checks:
            with anyio.move_on_after(_SESSION_CHECK_TIMEOUT) as timeout_scope:
                await self.run_handler(partial(check.function, agent, self.create_context(thread)))
            if timeout_scope.cancelled_caught:
                raise WiringError(f"The session check {check.name} took more than {_SESSION_CHECK_TIMEOUT:g} seconds.")

    async def report_error(self, error: Exception, ctx: Context) -> None:
        """Pass a handler's exception to the `on_error` handlers."""
        self.enter_handlers()
        if listener := handler_error_listener.get():
            listener(error)
        for handler in self.routes.error_handlers:
            try:
                await self.run_handler(partial(handler.function, error, ctx))
            except Exception as raised:
                if listener and raised is not error:
                    listener(raised)
                self.log.error("an error handler failed", handler=handler.name, **describe_error(raised))

    async def _run_handler_task(self, function: Callable[[], Awaitable[object]], timeout: float, ctx: Context) -> None:
        self.enter_handlers()
        try:
            with anyio.fail_after(timeout):
                await self.run_handler(function)
        except Exception as error:
            self.log.error("a handler's task failed", **describe_error(error))
            await self.report_error(error, ctx)
        finally:
            self.handler_task_count -= 1
            self.notifier.notify_waiters()

    async def _run_task(self, function: Callable[..., Awaitable[object]], args: tuple[Any, ...]) -> None:
        try:
            await function(*args)
        except Exception as error:
            self.record_failure(error)
