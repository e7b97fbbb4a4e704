"""Constructs the components of one attached session, starts their tasks, and shuts them down in order."""

import contextlib
import os
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial

import anyio
from attrs import field, frozen, validators

from .._core.calls import Call
from .._core.ordering import MIN_SORT_KEY
from .._core.session_state import SessionState, StateChanges
from .._core.turn_state import SentEvent
from .._dispatch.call_records import CallRecordStore
from .._dispatch.finish_retries import DeliveryStore
from .._dispatch.observers import Item, Observers
from .._dispatch.spool import MAX_BACKLOG_BYTES, MAX_QUEUE_BYTES, Spool
from .._handler_api.content import JsonObject
from .._handler_api.registry import Registry
from .._handler_api.session import Session
from .._http.client import Client, create_priority_view
from .._http.rate_limiter import PriorityLevel
from .._store.store import Store, get_backend
from .._tasks import open_task_group
from .._timing import BEST_EFFORT_TIMEOUT, MAX_LISTING_LAG
from .._tracing import extract_context
from ..errors import APIError, NotFoundError
from ..events import Event
from .agent_checker import AgentChecker
from .consumer.child_readers import ChildReaders
from .consumer.event_processor import EventProcessor
from .consumer.primary_reader import PrimaryReader
from .consumer.subscribers import Subscribers
from .controller import AttachmentController
from .failure_causes import add_failure_causes
from .message_sender import BeforePost, MessageSender, OutgoingMessage
from .outcome_tracker import OutcomeFuture, OutcomeTracker
from .output_reminder import OutputReminder
from .protocols import EventPublisher, Instrumentation, MessageQueue, ProgressTracker, SessionOwner, StreamSource
from .responder.call_reconciler import CallReconciler
from .responder.manual_answers import ManualAnswers
from .responder.message_rules import MessageRules
from .runtime import AttachmentState, SessionRuntime
from .session_view import SessionView

type StoreLocation = str | os.PathLike[str] | Store | None

_OBSERVER_STALL_TIMEOUT = 2.0
_IN_FLIGHT_TIMEOUT = 1.0


@frozen(kw_only=True)
class AttachmentOptions:
    replay: bool = False
    follow: bool | None = field(validator=validators.optional(validators.instance_of(bool)))
    shared: bool = False
    previews: bool = False
    grace: float = field(validator=validators.ge(0))
    max_queue_bytes: int = field(default=MAX_QUEUE_BYTES, validator=validators.gt(0))
    max_backlog_bytes: int = field(default=MAX_BACKLOG_BYTES, validator=validators.ge(0))
    provided: Sequence[object] = ()
    passive: bool = False
    """Whether to send only manual answers, and run no approver or tool."""
    publisher: EventPublisher | None = None
    assumes_deletion: bool = False
    """Whether a 404 response ends the session as deleted even before the first sync. Requires a restored state."""
    new_session: JsonObject | None = None
    """The object of a session that was just created with no events. It replaces the first reads."""


class Attachment:
    """Owns the components and tasks of one attached session. Its public members are all that a service may use."""

    def __init__(
        self,
        router: Registry,
        client: Client,
        session_id: str,
        store: Store,
        options: AttachmentOptions,
        *,
        state: SessionState | None = None,
        progress_tracker: ProgressTracker | None = None,
        message_queue: MessageQueue | None = None,
        owner: SessionOwner | None = None,
        instrumentation: Instrumentation | None = None,
        stream_source: StreamSource | None = None,
        delivery_store: DeliveryStore | None = None,
    ) -> None:
        self.state = state or SessionState()
        """Read-only outside the attachment."""
        self._options = options
        self._message_queue = message_queue
        self._owner = owner
        self._body_scope = anyio.CancelScope()
        self._spool = Spool(options.max_queue_bytes, options.max_backlog_bytes)
        runtime = SessionRuntime(
            router,
            client,
            session_id,
            store,
            state=self.state,
            provided=options.provided,
            instrumentation=instrumentation,
            publisher=options.publisher,
            stream_source=stream_source,
            get_session=lambda: self.session,
            on_progress=self._handle_progress,
            on_failure=self._handle_failure,
            on_deadline_near=self.poll_before_deadline,
        )
        self._runtime = runtime
        self._observers = Observers(
            runtime,
            self._spool,
            committer=progress_tracker,
            delivery_store=delivery_store,
            complete_outcome=partial(add_failure_causes, runtime) if owner else None,
            on_worker_start=instrumentation.bind_thread_context if instrumentation else None,
        )
        self._subscribers = Subscribers(runtime, self._spool, previews=options.previews)
        processor = EventProcessor(
            runtime,
            self._spool,
            self._observers,
            self._subscribers,
            progress_tracker=progress_tracker,
            on_changes=self._handle_changes,
            on_calls_changed=self._reconcile_calls,
        )
        self._reader = PrimaryReader(
            runtime,
            processor,
            replay=options.replay,
            previews=options.previews or bool(options.publisher and options.publisher.needs_previews(session_id)),
            assumes_deletion=options.assumes_deletion,
            new_session=options.new_session,
            on_first_listing=self._prefetch_child_histories,
        )
        self._child_readers = ChildReaders(
            runtime, processor, follow=options.follow, replay=options.replay, previews=options.previews
        )
        self._call_records = CallRecordStore(runtime, store)
        self._reconciler = CallReconciler(runtime, self._call_records, self._observers, self._reader, owner)
        self.state.turn.reports.infers_outcomes = owner is None  # an owner computes each outcome of the history
        self.state.turn.reports.max_listing_lag = MAX_LISTING_LAG if owner else 0
        self.state.turn.reports.max_bytes = options.max_queue_bytes // 2  # an event takes twice its JSON in memory
        if output_tool := runtime.routes.output_tool:
            self.state.turn.output.parse_output = output_tool.parse_output
        reminder = OutputReminder(
            runtime,
            lambda events: self._sender.submit_message(events),
            self._reader.relist,
            mode="never" if options.passive else "always" if owner else "on_wait" if options.shared else "new_turns",
        )
        self.message_rules = MessageRules(runtime, self._reconciler)
        self._outcome_tracker = OutcomeTracker(
            runtime,
            self._reader,
            self._reconciler,
            self._observers,
            self._sync_threads,
            shared=options.shared,
            progress_tracker=progress_tracker,
            on_ready=self._wake_callers,
            list_questions=self._list_unanswered_questions,
            reminder=reminder,
        )
        self._agent_checker = AgentChecker(runtime)
        self._sender = MessageSender(
            runtime,
            self._reader.relist,
            self._outcome_tracker.record_send_error,
            self._agent_checker,
            owner,
            self.message_rules,
        )
        self._controller = AttachmentController(
            runtime=runtime,
            reader=self._reader,
            processor=processor,
            subscribers=self._subscribers,
            manual_answers=ManualAnswers(runtime, self._call_records, self._observers.audit, self._reconciler),
            outcome_tracker=self._outcome_tracker,
            sender=self._sender,
            agent_checker=self._agent_checker,
            message_queue=message_queue,
        )
        self.session: Session = Session(self._controller)
        self._views: set[SessionView] = set()
        self._uses_store = bool(runtime.routes.tools or runtime.routes.approvers)
        self._has_child_updates = False
        self._last_run_end = MIN_SORT_KEY
        self._send_errors: list[Exception] = []

    @property
    def lifecycle_state(self) -> AttachmentState:
        return self._runtime.lifecycle_state

    @property
    def is_in_handler(self) -> bool:
        """Whether the current task runs an observer, approver, tool or error handler of this session."""
        return self._runtime.is_in_handler

    @property
    def api_error(self) -> APIError | None:
        """The transient error with which the primary stream or a POST keeps failing."""
        return self._controller.api_error

    @property
    def unobserved_item_count(self) -> int:
        return self._observers.pending_count

    @property
    def has_handler_tasks(self) -> bool:
        return bool(self._runtime.handler_task_count)

    @property
    def has_unsent_messages(self) -> bool:
        return bool(self._sender.unsent_count)

    @property
    def has_finish_retries(self) -> bool:
        return self._observers.retries.has_deliveries

    @property
    def has_call_jobs(self) -> bool:
        return bool(self._reconciler.jobs)

    @property
    def has_running_tools(self) -> bool:
        return self._reconciler.has_running_tools

    @property
    def has_dispatched_termination(self) -> bool:
        return self._outcome_tracker.has_dispatched_termination

    @property
    def has_failed(self) -> bool:
        return self._runtime.failure is not None

    @property
    def has_previews(self) -> bool:
        """Whether the primary stream was requested with previews."""
        return self._reader.has_previews_enabled

    def is_observed(self, item: Item) -> bool:
        return type(item) in self._runtime.routes.observers

    def get_next_outcome(self) -> OutcomeFuture:
        """Return the future of the current turn's outcome, which may already be resolved."""
        return self._outcome_tracker.get_next_outcome()

    def get_wake_times(self) -> dict[str, float]:
        """Return the time at which each wake key is due. Empty unless every open call's handler is suspended."""
        return self._reconciler.get_wake_times()

    async def save_escalations(self) -> None:
        """Store the pending escalations, so that the next attachment resumes them."""
        await self._reconciler.save_escalations()

    def is_confirming_outcome(self, start_time: float) -> bool:
        return self._reader.is_confirming_outcome(start_time)

    def submit_message(self, events: list[JsonObject], before_post: BeforePost) -> OutgoingMessage:
        """Send a message directly, bypassing `message_queue`."""
        return self._sender.submit_message(events, before_post)

    async def interrupt_session(self) -> None:
        """Interrupt the session, and drop the unsent messages, which would start another turn."""
        self._sender.discard_unsent("the session was interrupted")
        with anyio.move_on_after(_IN_FLIGHT_TIMEOUT):  # the interrupt could overtake a message
            await self.wait_until(lambda: not self._sender.unsent_count)
        await self._sender.send_interrupt(None, ends_turn=True)

    def continue_trace(self, message_id: str) -> None:
        """Trace later calls under the span that queued the message, which may be on another replica."""
        self._runtime.trace_parent = extract_context(message_id)

    def find_unread_duplicates(self, events: list[JsonObject]) -> list[SentEvent]:
        return self._sender.find_unread_duplicates(events)

    def add_queued_inputs(self, event_ids: set[str]) -> None:
        """Delay the outcome until the session has read these messages, which an earlier attachment sent."""
        self.state.turn.add_queued_inputs(event_ids)
        self._handle_progress()

    def poll_before_deadline(self, deadline: float) -> None:
        self._reader.poll_before_deadline(deadline)

    def discard_unread_events(self) -> None:
        """Free the events that are buffered for a `Session.events` loop that has not started."""
        self._subscribers.discard_unread_events()

    def apply_listed_events(self, page: list[Event]) -> None:
        """Apply a page that another attachment listed on the primary thread."""
        self._reader.apply_relayed_page(page)

    async def wait_until_connected(self) -> None:
        await self._reader.wait_until_connected()

    async def verify_child_calls(self) -> None:
        """Close the calls of child threads whose answers are only in the child's history."""
        for thread in {open_call.thread for open_call in self.state.calls.open_calls.values()}:
            if not thread.is_primary:
                await self._reconciler.verifier.verify_child_calls(thread)

    async def relist_events(self) -> None:
        """List the missed events. In a long and dense history, this waits until 20 seconds after a connection."""
        await self._reader.relist_after_verification()

    async def fetch_session(self) -> JsonObject:
        """Return the session object as of its last event or later. A read retries transient errors."""
        if session := self._reader.get_unchanged_session():
            return session
        client = create_priority_view(self._runtime.client, PriorityLevel.RECHECK)
        return await self._runtime.retry_read("read the session", partial(client.get_session, self._runtime.session_id))

    async def wait_until(self, condition: Callable[[], object]) -> None:
        """Wait until `condition()` is true. It is evaluated after each change of the state."""
        await self._runtime.notifier.wait_until(condition)

    async def drain_observers(self) -> None:
        await self._observers.wait_until_drained()

    async def report_error(self, error: Exception) -> None:
        """Pass `error` to the `on_error` handlers, if there are any."""
        runtime = self._runtime
        if runtime.routes.error_handlers:
            await runtime.report_error(error, runtime.create_context(self.state.threads.primary))

    def start_draining(self) -> None:
        """Start no new call job. The streams stay open, so that running tools can deliver their results."""
        self._runtime.enter_state(AttachmentState.DRAINING)
        self._reconciler.stop_routing()

    def stop_routing(self) -> None:
        """Start no new call job, and close the streams."""
        self.start_draining()
        self._reader.stop_reading()
        self._child_readers.stop_readers()

    @contextlib.asynccontextmanager
    async def route_session(self) -> AsyncIterator[Session]:
        """Route the session for the duration of the block. On exit, raise any failure that no caller received."""
        try:
            async with self._call_records.store, open_task_group() as tasks:
                opened = anyio.Event()
                tasks.start_soon(self._runtime.run_task_group, opened)
                is_cancelled = False
                has_failed = True
                try:
                    with self._body_scope:
                        await opened.wait()
                        await self._start()
                        yield self.session
                        has_failed = False
                except anyio.get_cancelled_exc_class():
                    is_cancelled = True
                    raise
                finally:
                    await self._shut_down(is_cancelled=is_cancelled, has_failed=has_failed)
            if self._runtime.failure and not self._runtime.has_raised_failure:
                raise self._runtime.failure
            if self._send_errors and not self._runtime.failure:
                raise self._send_errors.pop(0)
        except BaseException as error:
            for send_error in self._send_errors:
                error.add_note(f"A message was not delivered. {type(send_error).__name__}: {send_error}")
            raise

    @contextlib.asynccontextmanager
    async def open_view(self) -> AsyncIterator[Session]:
        """Yield a `Session` for one of the callers that share this attachment, while `route_session` is open."""
        self._runtime.check_attached()
        spool = Spool(self._options.max_queue_bytes, self._options.max_backlog_bytes)
        subscribers = Subscribers(self._runtime, spool, previews=self._options.previews, parent=self._subscribers)
        view = SessionView.create_view(self._controller, subscribers)
        self._views.add(view)
        self._subscribers.views[subscribers] = view.handle_failure
        try:
            with view.body_scope:
                yield Session(view)
            if view.body_scope.cancel_called:
                subscribers.check_open()
        finally:
            self._views.remove(view)
            del self._subscribers.views[subscribers]
            subscribers.close_iterators()
            if view.has_answered:
                await self._flush_manual_answers()

    def fail_views(self, error: Exception) -> None:
        for view in self._views:
            view.handle_failure(error)

    async def _flush_manual_answers(self) -> None:
        """Wait until the committed answers are accepted, and auditors have their records."""
        runtime = self._runtime
        with anyio.move_on_after(self._options.grace, shield=True):
            await runtime.notifier.wait_until(lambda: self._reconciler.is_flushed or runtime.is_closed)
            self._reconciler.report_accepted_answers()
            if not runtime.is_closed:
                await self._observers.wait_until_drained()

    async def _start(self) -> None:
        runtime = self._runtime
        if self._uses_store:
            await get_backend(
                self._call_records.store
            ).prune_records()  # a broken store fails here, before anything is sent
        runtime.spawn_task(self._reader.consume_events)
        try:
            await runtime.wait_as_caller(lambda: self._runtime.is_synced)
        except NotFoundError:
            if not self._options.passive:
                await self._reconciler.closed_calls.close_recorded_calls(is_session_missing=True)
            raise
        self._has_child_updates = False
        self._last_run_end = self.state.runs.last_end_key
        await self._agent_checker.check_initial_agent()
        for handler in runtime.routes.attach_handlers:
            await runtime.run_handler(partial(runtime.call_attach_handler, handler.function))
        if not self._options.passive:
            await self._reconciler.closed_calls.close_recorded_calls()
        self._reconciler.start_routing()
        if self._options.passive:
            self._reconciler.stop_routing()
            for open_call in list(self.state.calls.open_calls.values()):
                await self._reconciler.verifier.verify_child_call(open_call)
        if self._uses_store and self.state.calls.known_calls:
            runtime.spawn_task(self._call_records.prune_records)
        await self._child_readers.start_readers()
        runtime.enter_state(AttachmentState.ROUTING)
        self._observers.retries.resume_deliveries(runtime.create_context(self.state.threads.primary))
        self._outcome_tracker.start_tracking(replay=self._options.replay)

    async def _shut_down(self, *, is_cancelled: bool, has_failed: bool) -> None:
        runtime = self._runtime
        try:
            self.start_draining()
            self._child_readers.stop_readers()
            with anyio.move_on_after(self._options.grace, shield=True):
                await runtime.notifier.wait_until(
                    lambda: (
                        self._reconciler.is_flushed and self._sender.is_flushed and not self._is_releasing_messages()
                    )
                )
            self._reader.stop_reading()
            self._reconciler.report_pending_answers()
            with anyio.move_on_after(self._options.grace, shield=True):
                await self._drain_observers_until_stalled()
            await runtime.wait_for_handler_tasks(self._options.grace)
            if self._sender.unsent_count or self._observers.pending_count or not self._reconciler.is_flushed:
                runtime.log.warning(
                    "detached with work unfinished",
                    unsent_messages=self._sender.unsent_count,
                    unobserved_events=self._observers.pending_count,
                    tools_and_answers_done=self._reconciler.is_flushed,
                )
            with anyio.move_on_after(BEST_EFFORT_TIMEOUT, shield=True):
                if self._uses_store and self.state.turn.end_reason:
                    await self._call_records.prune_records()
                else:
                    await self._call_records.erase_closed_records()
            if is_cancelled and runtime.routes.error_handlers:
                await self._report_send_errors()
            ctx = runtime.create_context(self.state.threads.primary)
            await self._observers.retries.finish_deliveries(ctx, self._options.grace, has_failed=has_failed)
        finally:
            runtime.enter_state(AttachmentState.CLOSED)
            self._send_errors = self._send_errors or self._take_send_errors()
            self._reconciler.abandon_tool_threads()
            self._wake_callers()
            self._spool.close()

    def _take_send_errors(self) -> list[Exception]:
        if self._message_queue:  # a service keeps its messages in the store
            return []
        unsent_error = self._sender.build_unsent_error()
        return self._outcome_tracker.take_send_errors() + ([unsent_error] if unsent_error else [])

    async def _report_send_errors(self) -> None:
        """Pass the errors to the `on_error` handlers, because a cancelled block cannot raise them."""
        self._send_errors = self._take_send_errors()
        if self._send_errors:
            self._sender.discard_unsent("the attach was cancelled")
        with anyio.move_on_after(BEST_EFFORT_TIMEOUT, shield=True):
            async with anyio.create_task_group() as tasks:
                for error in self._send_errors:
                    tasks.start_soon(self.report_error, error)

    def _is_releasing_messages(self) -> bool:
        """Whether every call that blocks a held message has an answer, so that the message will soon be accepted."""
        state = self.state
        jobs = self._reconciler.jobs
        if (
            self._message_queue
            or self._runtime.failure
            or not self._sender.unsent_count
            or state.turn.stop_reason != "requires_action"
        ):
            return False
        return not self._reconciler.unhandled_calls and all(
            call_id in jobs and jobs[call_id].is_committed for call_id in state.calls.open_calls
        )

    async def _drain_observers_until_stalled(self) -> None:
        previous_count = None
        while self._observers.pending_count not in (0, previous_count):
            previous_count = self._observers.pending_count
            with anyio.move_on_after(_OBSERVER_STALL_TIMEOUT):
                await self._observers.wait_until_drained()

    def _handle_progress(self) -> None:
        runs = self.state.runs
        if self._runtime.is_synced and runs.last_end_key != self._last_run_end:
            self._last_run_end = runs.last_end_key
            # No event reports that the threads of an ended workflow run are archived.
            self._reader.refresh_threads.schedule_read()
        self._agent_checker.check_updated_agent()
        if self._runtime.is_synced:
            self._reader.poll_for_missing_events()
        if self._runtime.send_error and not (
            self._sender.unsent_count or any(job.is_committed for job in self._reconciler.jobs.values())
        ):
            self._runtime.set_send_error(None)  # the failed POST was accepted after all, or is no longer needed
        self.message_rules.check_accepted_messages()
        self._outcome_tracker.update_outcome()
        self._notify_change()

    def _handle_changes(self, changes: StateChanges) -> None:
        for thread in changes.updated_threads:
            self._has_child_updates |= not thread.is_primary
            self._child_readers.update_reader(thread)
            self._controller.notify_thread_waiters(thread)
        self._handle_progress()

    def _list_unanswered_questions(self) -> list[Call]:
        questions = self.message_rules.list_blocking_questions()
        return [] if questions and self._sender.has_answer else questions

    def _reconcile_calls(self) -> None:
        self._reconciler.reconcile_calls()

    def _prefetch_child_histories(self) -> None:
        self._reconciler.verifier.prefetch_child_histories()

    async def _sync_threads(self) -> None:
        """Fetch the events and thread data that must be applied before an outcome is dispatched."""
        state = self.state
        await self._child_readers.catch_up()
        with anyio.move_on_after(BEST_EFFORT_TIMEOUT):
            if state.turn.end_reason and state.runs.open_runs:
                await self._reader.relist()  # the end events of open runs are listed but not streamed
            if self._has_child_updates:
                await self._reader.refresh_threads()  # updates the usage of each thread
                self._has_child_updates = False

    def _handle_failure(self) -> None:
        self.stop_routing()
        assert self._runtime.failure is not None
        self.fail_views(self._runtime.failure)
        if not self._runtime.waiting_caller_count:
            self._body_scope.cancel()  # no waiting caller can raise the failure
        self._wake_callers()

    def _notify_change(self) -> None:
        if self._owner:
            self._owner.notify_change()
        self._runtime.notifier.notify_waiters()

    def _wake_callers(self) -> None:
        self._notify_change()
        self._subscribers.notifier.notify_waiters()
        self._controller.notify_all_thread_waiters()
