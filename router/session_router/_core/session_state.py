"""The state of one session, and the reducer for each event class."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from .. import events
from ..events import Event
from ..events._decoding import convert_object
from .call_tracker import CallTracker, KnownCall
from .calls import CALL_KIND_BY_EVENT_TYPE, build_call, format_full_name
from .deduplicator import EventDeduplicator, EventRule, compute_answer_key, compute_key
from .missing_timestamps import EventWithoutTimestamp, MissingTimestampTracker, copy_as_processed
from .ordering import Latest, ReadPass, SortKey
from .outcomes import EndReason
from .output_tracker import OUTPUT_TOOL_NAME
from .runs import RunTracker
from .session_labels import SessionLabels
from .threads import Thread, ThreadState, ThreadTracker, ThreadTransition
from .turn_state import SentEvent, TurnState
from .usage import UsageMeter

_SESSION_EVENTS = (
    events.SessionStatusRunning,
    events.SessionStatusRescheduled,
    events.SessionStatusIdle,
    events.SessionStatusTerminated,
    events.SessionDeleted,
    events.SessionError,
    events.SessionUpdated,
    events.SpanOutcomeEvaluationEnd,
    events.RunEvent,
)


class StateChanges(msgspec.Struct, frozen=True):
    """What changed between two calls of `SessionState.take_changes`.

    Calls are not included: `CallTracker.take_changed_ids` is read after a whole batch, which may hold their answers.
    """

    inferred_events: list[tuple[Event, Thread]]
    """Client events that were inferred to be processed. Observers receive them before the event that implied them."""
    transitions: list[ThreadTransition]
    updated_threads: list[Thread]


class SessionState:
    def __init__(self) -> None:
        self.threads = ThreadTracker()
        self.calls = CallTracker()
        self.runs = RunTracker()
        self.turn = TurnState()
        self.missing_timestamps = MissingTimestampTracker(self.turn)
        self.inferred_events: list[tuple[Event, Thread]] = []
        self.meter = UsageMeter()
        self.agent: Latest[dict[str, Any]] = Latest()
        self.budget: Latest[events.Budget | None] = Latest()
        self.labels = SessionLabels()
        self.deduplicator = EventDeduplicator(self, self.threads, self.calls, self._build_rules())
        self.has_changes = False
        """Whether a thread or the outcome may have changed since `take_changes`. An attribute: it is read per event."""

    @property
    def is_busy(self) -> bool:
        """Whether more events are expected without further client input."""
        turn = self.turn
        pending_work = turn.sent_events or turn.queued_ids or self.calls.open_calls or self.runs.open_runs
        is_unfinished = (
            turn.is_running or turn.stop_reason == "requires_action" or turn.last_input_key > turn.status.sort_key
        )
        return not turn.end_reason and bool(pending_work or is_unfinished)

    @property
    def missing_call_ids(self) -> list[str]:
        """The ids that the session or a thread waits on, for which no call has arrived on the primary stream."""
        return self.calls.find_missing_ids(
            call_id for call_ids in self.calls.awaited_ids.values() for call_id in call_ids
        )

    def take_changes(self) -> StateChanges:
        changes = StateChanges(
            self.inferred_events, self.threads.take_transitions(), self.threads.take_updated_threads()
        )
        self.inferred_events = []
        self.has_changes = False
        return changes

    def record_session(self, session: Mapping[str, Any]) -> None:
        """Record the settings and usage in the API's `session` object."""
        self.calls.has_async_tools = (session.get("async_tools") or {}).get("type") == "enabled"
        self.meter.record_totals(convert_object(session.get("usage"), events.UsageSnapshot))
        self.labels.record_session(session)
        agent = session.get("agent") or {}
        self.agent.set_if_newer(agent, self.agent.sort_key)
        primary = self.threads.primary
        primary.agent_name = primary.agent_name or agent.get("name")
        self.budget.set_if_newer(convert_object(session.get("budget"), events.Budget), self.budget.sort_key)

    def record_threads(self, thread_objects: Iterable[dict[str, Any]]) -> None:
        for thread in self.threads.record_listing(thread_objects):
            self.archive_thread(thread)
        self.has_changes = True

    def record_accepted(self, sent: SentEvent, event_id: str) -> None:
        """Record that the server accepted `sent`. `event_id` is empty if the response had no id."""
        sent.id = sent.id or event_id
        sent.is_accepted = True
        if self.deduplicator.has_id(event_id):
            self.turn.record_processed(sent)

    def apply_as_processed(self, inferred: Iterable[tuple[EventWithoutTimestamp, SortKey]]) -> None:
        for item, sort_key in inferred:
            event = copy_as_processed(item.event, sort_key[0])
            if isinstance(event, events.UserMessage | events.UserDefineOutcome):
                self.turn.record_inferred_input(event, sort_key)
                self._record_if_turn_start(sort_key)
            elif isinstance(event, events.UserInterrupt) and item.thread.is_primary:
                self.turn.record_interrupt(event, sort_key)
            if self.deduplicator.mark_dispatched(item.event) and not item.is_silent:
                self.inferred_events.append((event, item.thread))
            self.has_changes = True

    def archive_thread(self, thread: Thread) -> None:
        self._end_thread(thread, ThreadState.ARCHIVED)

    def end_session(self, reason: EndReason) -> None:
        """End the session and terminate its threads, for which the server may send no status event."""
        self.turn.mark_ended(reason)
        for thread in (self.threads.primary, *self.threads.by_id.values()):
            if not thread.ended:
                self._end_thread(thread, ThreadState.TERMINATED)
        self.has_changes = True

    @classmethod
    @functools.cache
    def _build_rules(cls) -> dict[type[Event], EventRule]:
        rules_by_family: dict[Any, EventRule] = {
            (events.SpanModelRequestEnd,): EventRule(cls._apply_model_request),
            (events.AgentMessage,): EventRule(cls._apply_message, is_ordered=True),
            (events.ToolUse,): EventRule(cls._apply_call, cls._get_event_thread),
            (events.Answer,): EventRule(cls._apply_answer, cls._get_call_thread, compute_answer_key),
            (events.ThreadStatus,): EventRule(
                cls._apply_thread_status, cls._get_status_thread, is_ordered=True, is_primary_only=True
            ),
            (events.SessionThreadCreated,): EventRule(cls._apply_thread_created, cls._get_event_thread),
            (events.SessionUsage,): EventRule(cls._apply_usage),
            (events.UserMessage, events.UserDefineOutcome): EventRule(
                cls._apply_input, compute_key=compute_key, is_ordered=True
            ),
            (events.UserInterrupt,): EventRule(
                cls._apply_interrupt, cls._get_event_thread, compute_key, is_ordered=True, is_primary_only=True
            ),
            (events.SystemMessage,): EventRule(cls._apply_system_message, compute_key=compute_key),
            _SESSION_EVENTS: EventRule(cls._apply_session_event, is_ordered=True),
            (events.Unknown,): EventRule(cls._apply_unknown, cls._get_unknown_event_thread),
        }
        default_rule = EventRule()
        event_classes: list[type[Event]] = [*events.CLASSES.values(), events.Unknown]
        return {
            event_class: next(
                (rule for family, rule in rules_by_family.items() if issubclass(event_class, family)), default_rule
            )
            for event_class in event_classes
        }

    def _get_status_thread(self, event: events.ThreadStatus) -> Thread:
        return self.threads.get_status_thread(event)

    def _get_event_thread(self, event: Any) -> Thread:
        return self.threads.get_thread(event.session_thread_id)

    def _get_call_thread(self, event: events.Answer) -> Thread:
        call = self.calls.known_calls.get(event.call_id)
        return self.threads.get_thread(call.thread_id if call else event.session_thread_id)

    def _get_unknown_event_thread(self, event: events.Unknown) -> Thread:
        thread_id = event.raw.get("session_thread_id")
        return self.threads.get_thread(thread_id if isinstance(thread_id, str) else None)

    def _record_if_turn_start(self, input_key: SortKey) -> None:
        """Record an input that follows an outcome: it joins no turn, is no reminder, and no run is open."""
        turn = self.turn
        if turn.start_key == turn.output.request_key == input_key and not self.runs.open_runs:
            turn.reports.record_turn_start()

    def _end_thread(self, thread: Thread, state: ThreadState) -> None:
        now = self.deduplicator.allocate_sort_key()
        self.threads.set_state(thread, state, now)
        self.calls.close_thread_calls(thread, now)
        self.has_changes = True

    def _apply_call(self, event: events.ToolUse, thread: Thread, sort_key: SortKey, read_pass: ReadPass) -> None:
        server = getattr(event, "mcp_server_name", None)
        self.calls.known_calls[event.id] = KnownCall(event.name, format_full_name(event.name, server), thread.id)
        if event.evaluated_permission == "deny":
            self.calls.record_denial(event.id)
        if read_pass.thread_id is not None:
            return
        if event.name == OUTPUT_TOOL_NAME and thread.is_primary:
            self.turn.output.record_call(event, sort_key)
        if event.evaluated_permission == "allow" and type(event) is not events.AgentCustomToolUse:
            self.calls.mark_external(event.id)  # fast path: the server runs most calls
        else:
            self._open_call(event, thread, sort_key, read_pass)

    def _apply_unknown(self, event: events.Unknown, thread: Thread, sort_key: SortKey, read_pass: ReadPass) -> None:
        if event.type in CALL_KIND_BY_EVENT_TYPE and read_pass.thread_id is None:
            self._open_call(event, thread, sort_key, read_pass)

    def _open_call(self, event: Event, thread: Thread, sort_key: SortKey, read_pass: ReadPass) -> None:
        call = build_call(event, thread.id)
        if call.malformed:
            self.calls.known_calls.setdefault(call.id, KnownCall(call.name, call.full_name, thread.id))
        if not self.turn.end_reason:
            self.calls.record_call(call, thread, sort_key, is_live=read_pass.is_live)
            if not read_pass.is_live:
                read_pass.seen_open_call_ids.add(call.id)
        self.has_changes |= self.threads.has_updates

    def _apply_answer(self, event: events.Answer, thread: Thread, sort_key: SortKey, read_pass: ReadPass) -> None:
        self.calls.record_answer(event)
        if event.processed_at is None and isinstance(event, events.ClientEvent):
            self.missing_timestamps.record_event(event, thread, sort_key, read_pass)

    def _apply_system_message(
        self, event: events.SystemMessage, thread: Thread, sort_key: SortKey, read_pass: ReadPass
    ) -> None:
        self.missing_timestamps.record_event(event, thread, sort_key, read_pass)

    def _apply_message(
        self, event: events.AgentMessage, thread: Thread, sort_key: SortKey, read_pass: ReadPass
    ) -> None:
        if thread.is_primary:
            self.turn.message.set_if_newer(event, sort_key)
            self.turn.reports.record_message(event, sort_key, is_reordering=read_pass.is_reordering)
            self.turn.record_primary_activity(sort_key)
        elif not read_pass.is_reordering:
            thread.last_message = event

    def _apply_model_request(
        self, event: events.SpanModelRequestEnd, thread: Thread, sort_key: SortKey, read_pass: ReadPass
    ) -> None:
        thread.meter.add_request(event.model_usage)
        self.meter.add_request(event.model_usage)

    def _apply_usage(self, event: events.SessionUsage, thread: Thread, sort_key: SortKey, read_pass: ReadPass) -> None:
        self.meter.record_totals(event.usage)

    def _apply_thread_created(
        self, event: events.SessionThreadCreated, thread: Thread, sort_key: SortKey, read_pass: ReadPass
    ) -> None:
        self.threads.record_creation(event)
        self.has_changes = True

    def _apply_input(
        self,
        event: events.UserMessage | events.UserDefineOutcome,
        thread: Thread,
        sort_key: SortKey,
        read_pass: ReadPass,
    ) -> None:
        if read_pass.thread_id is None:
            if not read_pass.is_reordering:
                self.turn.record_client_event(event)
            self.turn.record_input(event, sort_key)
            if not read_pass.is_reordering:
                self._record_if_turn_start(sort_key)
            self.missing_timestamps.record_event(event, thread, sort_key, read_pass)
            self.has_changes = True

    def _apply_interrupt(
        self, event: events.UserInterrupt, thread: Thread, sort_key: SortKey, read_pass: ReadPass
    ) -> None:
        if not read_pass.is_reordering:
            self.turn.record_client_event(event)
        self.turn.mark_interrupt_seen()
        self.has_changes = True
        self.missing_timestamps.record_event(event, thread, sort_key, read_pass)
        if thread.is_primary:
            self.turn.record_interrupt(event, sort_key)
        elif not event.queued:
            self.turn.record_thread_stopped(thread.id)

    def _apply_thread_status(
        self, event: events.ThreadStatus, thread: Thread, sort_key: SortKey, read_pass: ReadPass
    ) -> None:
        self.has_changes = True
        thread.primary_stream_status_count += not read_pass.is_reordering
        if not (thread.is_primary or thread.is_advisor or read_pass.is_reordering):
            self.turn.reports.record_thread_status(thread, event)
        self.threads.record_status(thread, event, sort_key)
        reason = event.stop_reason if isinstance(event, events.SessionThreadStatusIdle) else None
        self.calls.record_awaited_ids(thread, reason.event_ids if reason else (), is_latest=thread.sort_key == sort_key)
        is_terminated = isinstance(event, events.SessionThreadStatusTerminated)
        if is_terminated or (reason and self.calls.should_close_calls(reason.type)):
            self.calls.close_thread_calls(thread, sort_key, read_pass)
            self.turn.record_thread_stopped(thread.id)
        elif thread.is_primary and not reason:
            self.turn.record_primary_activity(sort_key)

    def _apply_session_event(self, event: Event, thread: Thread, sort_key: SortKey, read_pass: ReadPass) -> None:
        if read_pass.thread_id is not None:
            return
        turn = self.turn
        self.has_changes = True
        match event:
            case events.SessionStatusRunning() | events.SessionStatusRescheduled():
                turn.record_status(event, sort_key, is_live=read_pass.is_live)
                self.calls.record_awaited_ids(None, (), is_latest=turn.status.value is event)
                if turn.status.value is event:
                    self.apply_as_processed(self.missing_timestamps.start_turn(sort_key))
            case events.SessionStatusIdle():
                turn.record_status(event, sort_key, is_live=read_pass.is_live)
                self.calls.record_awaited_ids(None, event.stop_reason.event_ids, is_latest=turn.idle_event is event)
                if event.stop_reason.type != "requires_action":
                    read_pass.has_turn_end |= turn.idle_event is event
                    self._apply_turn_end(event.stop_reason.type, sort_key, read_pass)
                    if turn.idle_event is event:
                        self.apply_as_processed(self.missing_timestamps.end_turn(event.stop_reason.type, sort_key))
            case events.RunEvent():
                self.runs.apply_event(event, sort_key)
                if isinstance(event, events.WorkflowRunStatusEnded):  # a run stops its threads before it ends
                    for run_thread in self.threads.by_run_id.get(event.workflow_run_id, ()):
                        self.calls.close_thread_calls(run_thread, sort_key, read_pass)
            case events.SpanOutcomeEvaluationEnd():
                turn.evaluation.set_if_newer(event, sort_key)
                if event.result != "needs_revision":
                    turn.verdict.set_if_newer(event, sort_key)
            case events.SessionError():
                turn.error.set_if_newer(event.error, sort_key)
            case events.SessionUpdated():
                self.labels.record_update(event, sort_key)
                if event.agent:
                    self.agent.set_if_newer(event.agent, sort_key)
                if "budget" in event.raw and self.budget.set_if_newer(event.budget, sort_key):
                    turn.record_budget_change(sort_key)
            case events.SessionStatusTerminated():
                self.end_session("terminated")
            case events.SessionDeleted():
                self.end_session("deleted")

    def _apply_turn_end(self, reason: str, sort_key: SortKey, read_pass: ReadPass) -> None:
        primary = self.threads.primary
        if primary.working or primary.stop_reason == "requires_action":
            # the thread's own idle event may be omitted
            self.threads.set_state(primary, ThreadState.IDLE, sort_key, reason)
        if self.calls.should_close_calls(reason):
            # A child that sends status events closes its calls with those: a workflow run's calls stay open after an
            # interrupt.
            waiting_threads = dict.fromkeys(open_call.thread for open_call in self.calls.open_calls.values())
            for thread in [primary, *(thread for thread in waiting_threads if not thread.primary_stream_status_count)]:
                self.calls.close_thread_calls(thread, sort_key, read_pass)
