"""Implements `SessionController` on the components of an attachment."""

from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Collection

import anyio
from attrs import define, field

from .._core.outcomes import Outcome, awaits_message
from .._core.session_state import SessionState
from .._core.threads import Thread, ThreadState
from .._dispatch.runtime import ConditionNotifier
from .._handler_api.content import JsonObject
from .._handler_api.output_tool import restore_output
from .._handler_api.session import OnTimeout
from .._handler_api.session_files import SessionFile, list_output_files
from .._timing import CONFIRMATION_TIMEOUT
from .._tracing import capture_context
from ..errors import APIError
from ..events import Event
from .agent_checker import AgentChecker
from .consumer.event_processor import EventProcessor
from .consumer.primary_reader import PrimaryReader
from .consumer.subscribers import Subscribers
from .message_sender import MessageSender, OutgoingMessage
from .outcome_tracker import OutcomeTracker
from .protocols import MessageQueue
from .responder.manual_answers import ManualAnswers
from .runtime import SessionRuntime

_INTERRUPT_TIMEOUT = 20.0


@define(eq=False, kw_only=True)
class AttachmentController:
    _runtime: SessionRuntime
    _reader: PrimaryReader
    _processor: EventProcessor
    _subscribers: Subscribers
    _manual_answers: ManualAnswers
    _outcome_tracker: OutcomeTracker
    _sender: MessageSender
    _agent_checker: AgentChecker
    _message_queue: MessageQueue | None
    has_queued_messages: bool = field(default=False, init=False)
    _thread_notifiers: defaultdict[Thread, ConditionNotifier] = field(
        factory=lambda: defaultdict(ConditionNotifier), init=False
    )
    """One notifier per awaited thread, so that an event wakes only the waiters of its own thread."""

    @property
    def session_id(self) -> str:
        return self._runtime.session_id

    @property
    def state(self) -> SessionState:
        return self._runtime.state

    @property
    def receives_previews(self) -> bool:
        return self._reader.has_previews_enabled or bool(self._runtime.routes.preview_filters)

    @property
    def is_in_handler(self) -> bool:
        return self._runtime.is_in_handler or self._runtime.is_in_attach_handler

    @property
    def api_error(self) -> APIError | None:
        """The transient error with which the primary stream or a POST keeps failing."""
        return self._reader.error or self._runtime.send_error

    def check_attached(self) -> None:
        self._runtime.check_attached()

    async def send_message(self, events: list[JsonObject]) -> None:
        self._check_can_send()
        self._subscribers.record_send()
        self._runtime.trace_parent = capture_context()
        if self._message_queue:
            self.has_queued_messages = True
            await self._message_queue.send_message(events)
        else:
            await self._wait_until_posted(self._sender.submit_message(events))

    async def wait_for_outcome(
        self, events: list[JsonObject] | None, timeout: float | None, on_timeout: OnTimeout
    ) -> Outcome:
        start_time = anyio.current_time()
        if events:
            self._runtime.trace_parent = capture_context()
        outcome = None
        with anyio.move_on_after(timeout):
            outcome = await self._run_turn(events)
        if outcome is None and self._reader.is_confirming_outcome(start_time):
            with anyio.move_on_after(CONFIRMATION_TIMEOUT):
                outcome = await self._run_turn(None)
        if outcome is None:
            raise await self._handle_timeout(timeout, on_timeout)
        self._subscribers.discard_unread_events()
        return outcome

    async def send_interrupt(self, thread: Thread | None) -> None:
        await self._sender.send_interrupt(thread.id if thread else None, ends_turn=thread is None or thread.is_primary)
        await self._wake_session()

    async def answer_call(self, call_id: str, answer: object) -> None:
        await self._manual_answers.answer_manually(call_id, answer)
        await self._wake_session()

    async def wait_for_thread(
        self, thread: Thread, condition: Callable[[], bool], timeout: float | None
    ) -> ThreadState:
        matched_states: list[ThreadState] = []

        def has_matched() -> bool:
            if condition() or thread.ended:
                matched_states.append(thread.state)
            return bool(matched_states)

        with anyio.move_on_after(timeout):
            await self._runtime.wait_as_caller(has_matched, self._thread_notifiers[thread])
            return matched_states[0]
        raise TimeoutError(
            f"The thread {thread.id} is still {thread.state} after {timeout:g} seconds.{self._describe_api_error()}"
        )

    async def archive_thread(self, thread: Thread) -> None:
        await self._runtime.client.archive_thread(self.session_id, thread.id)
        self.state.archive_thread(thread)
        self._processor.flush_changes()

    async def archive_session(self) -> None:
        await self._runtime.client.archive_session(self.session_id)
        self.state.end_session("archived")
        self._processor.flush_changes()
        await self._wake_session()

    async def update_budget(self, budget: JsonObject | None) -> None:
        turn = self.state.turn
        paused_status_key = turn.status.sort_key if turn.stop_reason == "budget_reached" else None
        self.state.record_session(await self._runtime.client.update_session(self.session_id, budget=budget))
        turn.mark_status_stale(paused_status_key)
        self._runtime.on_progress()
        await self._wake_session()

    async def refresh_threads(self) -> None:
        self.state.record_threads(await self._runtime.client.list_threads(self.session_id))
        self._processor.flush_changes()

    async def list_files(self, names: Collection[str], timeout: float) -> list[SessionFile]:
        return await list_output_files(
            self._runtime.client,
            self.session_id,
            names,
            timeout=timeout,
            last_event_time=self._reader.last_activity_time,
        )

    def subscribe_to_events(
        self, is_selected: Callable[[Event, str | None], bool], *, until_outcome: bool
    ) -> AsyncIterator[Event]:
        tracker = self._outcome_tracker
        future = tracker.get_next_outcome() if until_outcome else None
        return self._subscribers.subscribe(
            is_selected,
            lambda: tracker.has_dispatched_termination or (future is not None and future.effective_future.is_resolved),
        )

    def notify_thread_waiters(self, thread: Thread) -> None:
        if notifier := self._thread_notifiers.get(thread):
            notifier.notify_waiters()

    def notify_all_thread_waiters(self) -> None:
        for notifier in self._thread_notifiers.values():
            notifier.notify_waiters()

    def _check_can_send(self) -> None:
        self.check_attached()
        self._agent_checker.raise_if_failed()

    async def _run_turn(self, events: list[JsonObject] | None) -> Outcome:
        queue = self._message_queue
        if events:
            self._check_can_send()
        if queue and (events or self.has_queued_messages):  # the stream does not show a message that is still queued
            self.has_queued_messages = True
            outcome = await (queue.run_turn(events) if events else queue.wait_for_outcome())
            return restore_output(outcome, self._runtime.routes.output_tool)
        message = self._sender.submit_message(events) if events else None
        future = self._outcome_tracker.get_next_outcome()
        if message:
            await self._wait_until_posted(message)
        outcome = await self._outcome_tracker.wait_for_outcome(future)
        while not events and awaits_message(outcome):  # only `run` returns it, so `wait` waits for the answer
            assert future.effective_future.next_future
            future = future.effective_future.next_future
            outcome = await self._outcome_tracker.wait_for_outcome(future)
        return outcome

    async def _wait_until_posted(self, message: OutgoingMessage) -> None:
        await self._sender.wait_until_posted(message)
        await self._wake_session()

    async def _wake_session(self) -> None:
        if self._message_queue:
            await self._message_queue.wake_session()

    async def _handle_timeout(self, timeout: float | None, on_timeout: OnTimeout) -> TimeoutError:
        """Interrupt the session if `on_timeout` requires it, and return the error to raise."""
        wait_reason = self._outcome_tracker.describe_wait()
        dropped_notice = ""
        if self.has_queued_messages:
            wait_reason = "a message that the service has queued or sent. Do not send it again"
        if on_timeout == "interrupt" and not self.state.turn.end_reason:
            if dropped_count := self._sender.discard_unsent("the session was interrupted on a timeout"):
                dropped_notice = f" {dropped_count} unsent message(s) were dropped."
            try:
                with anyio.fail_after(_INTERRUPT_TIMEOUT):
                    self.check_attached()
                    await self.send_interrupt(None)
            except (TimeoutError, APIError) as error:
                raise TimeoutError(
                    f"The session {self.session_id} had no outcome after {timeout:g} seconds, and could not be "
                    f"interrupted, so it may still be working. Interrupt it again.{dropped_notice}"
                ) from error
        return TimeoutError(
            f"The session {self.session_id} had no outcome after {timeout:g} seconds. "
            f"It waits for {wait_reason}.{dropped_notice}{self._describe_api_error()}"
        )

    def _describe_api_error(self) -> str:
        error = self.api_error
        return f" The last error was {type(error).__name__}: {str(error).rstrip('.')}." if error else ""
