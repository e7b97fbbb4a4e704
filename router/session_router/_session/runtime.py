"""The state and the wait and retry helpers that the tasks of one attachment share."""

import contextlib
import itertools
from collections.abc import Awaitable, Callable, Iterator, Sequence
from enum import IntEnum, auto
from functools import cached_property

import anyio

from .._backoff import compute_backoff
from .._core.session_state import SessionState
from .._core.threads import Thread
from .._dispatch.runtime import ConditionNotifier, Runtime
from .._handler_api.context import Context
from .._handler_api.registry import Registry
from .._handler_api.session import Session
from .._http.client import Client
from .._logging import Log, describe_error
from .._store.store import Store
from .._timing import compute_poll_times
from .._tracing import capture_context
from ..errors import APIError, SessionError
from .last_messages import LastMessageReader
from .protocols import EventPublisher, Instrumentation, StreamSource
from .scheduler import Scheduler


class AttachmentState(IntEnum):
    """The lifecycle of an attachment. It only advances, and a failure or cancellation can skip states."""

    SYNCING = auto()
    """The history is being listed for the first time."""
    STARTING = auto()
    """Agent checks and `on_attach` handlers run, and the streams of child threads open."""
    ROUTING = auto()
    DRAINING = auto()
    """No new call job starts. Running tools, unsent answers and observers finish."""
    CLOSED = auto()


class SessionRuntime(Runtime):
    def __init__(
        self,
        router: Registry,
        client: Client,
        session_id: str,
        store: Store,
        *,
        state: SessionState,
        provided: Sequence[object],
        instrumentation: Instrumentation | None,
        publisher: EventPublisher | None,
        stream_source: StreamSource | None,
        get_session: Callable[[], Session],
        on_progress: Callable[[], None],
        on_failure: Callable[[], None],
        on_deadline_near: Callable[[float], None],
    ) -> None:
        super().__init__(router, client, store, f"{client.base_url} {session_id}", Log(session=session_id))
        self.session_id = session_id
        self.state = state
        self.instrumentation = instrumentation
        self.trace_parent = None if instrumentation else capture_context()
        """The context of the last message's sender. A service's sessions are unrelated to the span that started it."""
        self.publisher = publisher
        self.stream_source = stream_source
        self._provided = provided
        self._get_session = get_session
        self.on_progress = on_progress
        self._on_failure = on_failure
        self._on_deadline_near = on_deadline_near
        """Called with the deadline of a waiting caller, shortly before it expires."""
        self.scheduler = Scheduler(self)
        self.has_raised_failure = False
        self.waiting_caller_count = 0
        self.send_error: APIError | None = None
        """The transient error of the POST that is being retried."""
        self._entered_states = {AttachmentState.SYNCING}
        self._has_task_group = False
        self._contexts: dict[Thread, Context] = {}
        self._attach_handler_task_id: int | None = None

    @property
    def lifecycle_state(self) -> AttachmentState:
        return max(self._entered_states)

    @property
    def is_synced(self) -> bool:
        """Whether the first listing of the history has finished."""
        return AttachmentState.STARTING in self._entered_states

    @property
    def has_started(self) -> bool:
        """Whether the startup has finished. It stays true during the shutdown."""
        return AttachmentState.ROUTING in self._entered_states

    @property
    def is_in_attach_handler(self) -> bool:
        return self._attach_handler_task_id == anyio.get_current_task().id

    def enter_state(self, state: AttachmentState) -> None:
        self._entered_states.add(state)
        if state is AttachmentState.CLOSED:
            self.cancel_tasks()

    def cancel_tasks(self) -> None:
        super().cancel_tasks()
        if self._has_task_group:
            self.tasks.cancel_scope.cancel()

    async def run_task_group(self, opened: anyio.Event) -> None:
        """Keep the task group of `spawn_task` open until the state is CLOSED. Set `opened` once it can be used."""
        if self.is_closed:
            return
        # Shielded, so that a tool gets its grace period even when the caller is cancelled.
        with anyio.CancelScope(shield=True):
            async with anyio.create_task_group() as self.tasks:
                self._has_task_group = True
                opened.set()
                try:
                    await self.scheduler.run_timers()
                finally:
                    await self._close_scoped_tasks()

    async def call_attach_handler(self, function: Callable[[Context], Awaitable[object]]) -> None:
        self._attach_handler_task_id = anyio.get_current_task().id
        try:
            await function(self.create_context(self.state.threads.primary))
        finally:
            self._attach_handler_task_id = None

    def set_send_error(self, error: APIError | None) -> None:
        self.send_error = error

    def create_context(self, thread: Thread) -> Context:
        if (ctx := self._contexts.get(thread)) is None:
            ctx = Context(self._get_session(), thread, self.store, self.session_id, self._provided, runtime=self)
            self._contexts[thread] = ctx
        return ctx

    async def read_last_messages(self, thread: Thread) -> tuple[str, str]:
        return await self._last_message_reader.read_last_messages(thread)

    @cached_property
    def _last_message_reader(self) -> LastMessageReader:
        return LastMessageReader(self.client, self.session_id, self.state.turn)

    def _handle_failure(self) -> None:
        self._on_failure()

    def get_tool_names(self, call_id: str) -> tuple[str, str] | None:
        call = self.state.calls.known_calls.get(call_id)
        return (call.name, call.full_name) if call else None

    def is_record_obsolete(self, name: str) -> bool:
        return bool(self.state.turn.end_reason) or self.state.calls.is_closed(name)

    def check_attached(self) -> None:
        if self.failure:
            self.has_raised_failure |= not self.is_in_handler
            raise self.failure
        if self.is_closed:
            raise SessionError("The session is detached. Use it inside its `async with router.attach(...)` block.")

    async def wait_as_caller(self, condition: Callable[[], object], notifier: ConditionNotifier | None = None) -> None:
        """Wait for `condition` on behalf of user code, and raise if the attachment fails or closes first."""
        notifier = notifier or self.notifier
        deadline = anyio.current_effective_deadline()

        def is_ready() -> object:
            return self.failure or self.is_closed or condition()

        with self._count_waiting_caller():
            for poll_time in compute_poll_times(deadline):
                with anyio.move_on_at(poll_time):
                    await notifier.wait_until(is_ready)
                    break
                self._on_deadline_near(deadline)
            else:
                await notifier.wait_until(is_ready)
        if self.failure or self.is_closed:
            self.check_attached()

    async def retry_read[T](self, action: str, request: Callable[[], Awaitable[T]]) -> T:
        """Return the result of `request()`, retrying transient errors indefinitely. `action` names it in the log."""
        for failure_count in itertools.count():
            try:
                return await request()
            except APIError as error:
                if not error.transient:
                    raise
                self.log.warning(f"could not {action}; retrying", **describe_error(error))
                delay = error.retry_after or compute_backoff(failure_count)
            await anyio.sleep(delay)
        raise AssertionError

    @contextlib.contextmanager
    def _count_waiting_caller(self) -> Iterator[None]:
        """Count the current task in `waiting_caller_count`, unless it runs a handler."""
        is_caller = not self.is_in_handler
        self.waiting_caller_count += is_caller
        try:
            yield
        finally:
            self.waiting_caller_count -= is_caller


class CoalescedRead:
    """Coalesces concurrent requests for a read. Each request is served by a read that starts after it."""

    def __init__(self, runtime: SessionRuntime, read: Callable[[], Awaitable[None]]) -> None:
        self._runtime = runtime
        self._read = read
        self._next_read_finished: anyio.Event | None = None
        self._is_running = False

    def schedule_read(self) -> anyio.Event:
        """Return an event that is set when the read has finished."""
        self._next_read_finished = self._next_read_finished or anyio.Event()
        if not self._is_running:
            self._is_running = True
            # A separate task, because the read may close a call and thereby cancel the requesting job.
            self._runtime.spawn_task(self._run_reads)
        return self._next_read_finished

    async def __call__(self) -> None:
        await self.schedule_read().wait()

    async def _run_reads(self) -> None:
        while self._next_read_finished:
            read_finished = self._next_read_finished
            self._next_read_finished = None
            await self._read()
            read_finished.set()
        self._is_running = False
