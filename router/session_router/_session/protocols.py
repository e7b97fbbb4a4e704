"""The optional collaborators of an `Attachment`. A service implements them, and `Router.attach` passes none."""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, Protocol

import anyio

from .._core.outcomes import Outcome
from .._core.threads import Thread
from .._dispatch.observers import Item, ItemCommitter
from .._handler_api.content import JsonObject
from ..errors import SessionError
from ..events import Event
from .session_call_job import SessionCallJob


class OwnershipLostError(SessionError):
    """Another replica may own the session, or the message was withdrawn."""


class ProgressTracker(ItemCommitter, Protocol):
    """Selects the items to dispatch, so that a replay omits those that were dispatched before."""

    def select_items(self, item: Item, thread: Thread, *, is_syncing: bool) -> Sequence[Item]:
        """Return the items to dispatch instead of `item`, an event or thread change that was just applied.

        `is_syncing` is true during the first listing of the history.
        """

    def get_outcome_key(self, outcome: Outcome) -> str:
        """Return the key of an outcome that was just reached. The state may change before it is dispatched."""

    def should_dispatch_outcome(self, outcome: Outcome, key: str) -> bool:
        """Return whether observers receive `outcome`, now that they have handled the events before it."""


class MessageQueue(Protocol):
    """Sends messages instead of the attachment, whose unsent messages would be lost when it closes."""

    async def send_message(self, events: list[JsonObject]) -> None: ...

    async def run_turn(self, events: list[JsonObject]) -> Outcome:
        """Send a message, and return the outcome of the turn that reads it."""

    async def wait_for_outcome(self) -> Outcome:
        """Return the outcome that follows all queued messages."""

    async def wake_session(self) -> None:
        """Called after a request that bypassed the queue, such as an answer, which a parked session would miss."""


class SessionOwner(Protocol):
    """Holds the exclusive right to send messages to the session."""

    @property
    def last_message_index(self) -> int:
        """The index of the last queued message as of the last heartbeat."""

    async def read_last_message_index(self) -> int:
        """Like `last_message_index`, but include the messages that other replicas have queued since."""

    def check_ownership(self) -> None:
        """Raise if another replica may own the session. Called before each POST of a message or interrupt."""

    def notify_change(self) -> None:
        """Called when the state or the outcome may have changed."""

    def is_unchanged_since_parking(self, session: dict[str, Any]) -> bool:
        """Whether the `session` object shows no activity since the session was parked with suspended handlers."""


class EventPublisher(Protocol):
    """Receives the events that an attachment reads on the primary thread, duplicates included."""

    def publish_events(self, session_id: str, batch: Sequence[Event], *, is_live: bool) -> None:
        """`is_live` is True for a batch of the stream, and False for a page of a listing."""

    def needs_previews(self, session_id: str) -> bool:
        """Whether a new attachment should request the previews of its primary thread."""


class DrainableStream(Protocol):
    async def drain(self, take: Callable[[list[Event]], None]) -> None:
        """Pass each batch of events to `take`, until the stream ends."""


class StreamSource(Protocol):
    """Can replace an attachment's streams with ones that make no request. `thread_id` is None for the primary."""

    @property
    def switch_count(self) -> int:
        """The number of connections that it has cancelled."""

    def is_relayed(self, thread_id: str | None) -> bool:
        """Whether the thread's stream is replaced, so that its silence needs no probe."""

    def open_stream(
        self,
        thread_id: str | None,
        api_stream: AbstractAsyncContextManager[DrainableStream],
        connection_scope: anyio.CancelScope,
    ) -> AbstractAsyncContextManager[DrainableStream]:
        """Open `api_stream` or its replacement. To switch between them, the source cancels `connection_scope`."""


class Instrumentation(Protocol):
    """Adds log context, spans and metrics."""

    def trace_job(self, job: SessionCallJob) -> AbstractContextManager[object]:
        """Return a context manager that encloses the job, in the job's task."""

    def bind_thread_context(self, thread: Thread) -> None:
        """Called at the start of the task that runs the observers of `thread`."""

    def record_reconnect(self) -> None: ...
