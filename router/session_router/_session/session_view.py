"""One caller's `Session` on an attachment that several callers share."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Self

import anyio
from attrs import define, field, fields

from .._core.outcomes import Outcome
from .._core.threads import Thread, ThreadState
from .._handler_api.content import JsonObject
from .._handler_api.session import OnTimeout
from .consumer.subscribers import Subscribers
from .controller import AttachmentController


@define(eq=False, kw_only=True)
class SessionView(AttachmentController):
    """Shares the attachment's state and senders. It has its own event iterators, backlog, lifetime and failure."""

    body_scope: anyio.CancelScope = field(factory=anyio.CancelScope, init=False)
    """Encloses the caller's block. It is cancelled on a failure that no waiting caller can raise."""
    has_answered: bool = field(default=False, init=False)
    _waiting_caller_count: int = field(default=0, init=False)

    @classmethod
    def create_view(cls, controller: AttachmentController, subscribers: Subscribers) -> Self:
        arguments = {
            attribute.alias: getattr(controller, attribute.name)
            for attribute in fields(AttachmentController)
            if attribute.init
        }
        arguments["subscribers"] = subscribers
        view = cls(**arguments)
        view._thread_notifiers = controller._thread_notifiers
        return view

    def handle_failure(self, error: Exception) -> None:
        if not (self._waiting_caller_count or self._subscribers.waiting_iterator_count):
            self.body_scope.cancel()
        self._subscribers.close_iterators(error)

    def check_attached(self) -> None:
        self._subscribers.check_open()
        super().check_attached()

    async def wait_for_outcome(
        self, events: list[JsonObject] | None, timeout: float | None, on_timeout: OnTimeout
    ) -> Outcome:
        with self._count_waiting_caller():
            return await super().wait_for_outcome(events, timeout, on_timeout)

    async def answer_call(self, call_id: str, answer: object) -> None:
        self.has_answered = True
        with self._count_waiting_caller():
            await super().answer_call(call_id, answer)

    async def wait_for_thread(
        self, thread: Thread, condition: Callable[[], bool], timeout: float | None
    ) -> ThreadState:
        self.check_attached()
        with self._count_waiting_caller():
            return await super().wait_for_thread(thread, condition, timeout)

    @contextlib.contextmanager
    def _count_waiting_caller(self) -> Iterator[None]:
        self._waiting_caller_count += 1
        try:
            yield
        finally:
            self._waiting_caller_count -= 1
