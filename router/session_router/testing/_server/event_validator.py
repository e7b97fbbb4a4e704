"""Accepts or refuses the events sent to one session."""

from collections import deque

from .._state.calls import ANSWER_TYPES, CONFIRMATION_TYPE, CUSTOM_TOOL_USE, RESULT_TYPES, get_call_id
from .._state.protocol import HttpError, JsonObject, require
from .._state.session import SimSession
from .._state.threads import SimCall
from .event_rules import validate_event_rules

_NEVER_QUEUED_TYPES = (*RESULT_TYPES, "user.define_outcome")


def _find_confirmation(answers: list[JsonObject]) -> JsonObject | None:
    return next((answer for answer in answers if answer["type"] == CONFIRMATION_TYPE), None)


class EventValidator:
    def __init__(self, session: SimSession) -> None:
        self._session = session
        self._runtime = session.runtime
        self._pending_batches: deque[list[JsonObject]] = deque()
        self._last_batch_time = 0.0

    def validate_events(self, events: list[JsonObject]) -> None:
        """Refuse the whole request if any of its events is refused."""
        session = self._session
        validate_event_rules(events, self._runtime.quirks.max_events_per_send)
        require(not session.fields["archived_at"], "Cannot send events to archived session")
        require(session.status != "terminated", "Cannot send events to terminated session")
        answers_by_call: dict[str, list[JsonObject]] = {}
        for event in events:
            if call_id := get_call_id(event):
                self._check_answer(event, call_id, answers_by_call.setdefault(call_id, []))
                answers_by_call[call_id].append(event)
            elif event["type"] == "user.interrupt":
                self._check_target(event.get("session_thread_id"))
            else:
                require(event["type"] not in ANSWER_TYPES, "an answer needs the id of a call")
                require(not session.is_over_budget, "the session has reached its budget")
        event_types = [event["type"] for event in events]
        outcome_count = event_types.count("user.define_outcome")
        require(outcome_count <= (0 if session.unfinished_outcome else 1), "an outcome is already being worked on")
        if outcome_count or "user.message" in event_types:
            self._check_not_blocked(event_types, answers_by_call)

    def accept_events(self, events: list[JsonObject], *, swallow: bool = False) -> list[JsonObject]:
        """Queue validated events, and return them for the response. With `swallow`, discard the answers."""
        quirks = self._runtime.quirks
        response_events = []
        effective_events = []
        for client_event in events:
            if swallow and client_event["type"] in ANSWER_TYPES:
                response_events.append(client_event | {"id": self._runtime.generate_id("sevt")})
                continue
            event = self._add_server_fields(client_event)
            response_events.append(event)
            self._session.received.append(event)
            if self._record_event(event):
                effective_events.append(event)
                self._publish_queued_event(event)
        has_interrupt = any(event["type"] == "user.interrupt" for event in effective_events)
        self._process_after(quirks.echo_delay + (quirks.interrupt_delay if has_interrupt else 0), effective_events)
        # Results and outcomes have `processed_at` in the response, although their echo can come later.
        return [
            event | {"processed_at": self._runtime.generate_timestamp()}
            if event["type"] in _NEVER_QUEUED_TYPES
            else event
            for event in response_events
        ]

    def _check_target(self, thread_id: str | None) -> None:
        if thread_id:
            thread = self._session.threads.get(thread_id)
            require(thread and thread.status != "terminated", f"thread {thread_id} cannot be interrupted")

    def _check_not_blocked(self, event_types: list[str], answers: dict[str, list[JsonObject]]) -> None:
        session = self._session
        if session.status != "idle" or not session.open_calls:
            return
        has_interrupt = "user.interrupt" in event_types
        if session.async_tools:
            is_blocked = has_interrupt or "user.define_outcome" in event_types
        elif has_interrupt:
            is_blocked = self._runtime.quirks.refuse_blocked_redirect
        else:
            is_blocked = any(call_id not in answers for call_id in session.open_calls)
        if is_blocked:
            raise HttpError(f"waiting on responses to events [{', '.join(session.open_calls)}]")

    def _check_answer(self, event: JsonObject, call_id: str, request_answers: list[JsonObject]) -> None:
        quirks = self._runtime.quirks
        # Early, late and invalid answers get the same message, so a client cannot distinguish them by text.
        error_message = f"no thread is waiting on {call_id}"
        call = self._session.calls.get(call_id)
        if call is None:
            require(not quirks.refuse_unknown_answers, error_message)
            return
        if event["type"] == CONFIRMATION_TYPE:
            require(call.asks, f"{call_id} does not ask for confirmation")
            earlier_confirmation = call.confirmation or _find_confirmation(call.answers + request_answers)
            # A confirmation for the abandoned call of a workflow's thread is accepted and ignored.
            is_late = not call.thread.run_id if call.abandoned else bool(earlier_confirmation or call.result)
        else:
            expected_type = "user.custom_tool_result" if call.event["type"] == CUSTOM_TOOL_USE else "user.tool_result"
            is_matching_type = call.is_client_executed and event["type"] == expected_type
            require(is_matching_type, f"{call_id} does not take a {event['type']}")
            is_late = call.abandoned  # A duplicate result, or one for a denied call, is accepted and ignored.
            require(not call.open or self._can_accept_result(call, request_answers), error_message)
        require(not (is_late and quirks.refuse_late_answers), error_message)
        is_early = call.open and call.reached_primary_at is None
        require(not (is_early and quirks.refuse_early_answers), error_message)

    def _can_accept_result(self, call: SimCall, request_answers: list[JsonObject]) -> bool:
        quirks = self._runtime.quirks
        arrival_time = call.reached_primary_at
        if (
            call.thread.parent_id
            and arrival_time is not None
            and self._runtime.get_time() < arrival_time + quirks.child_result_delay
        ):
            return False
        answers_by_stage = {"sent": call.answers + request_answers, "accepted": call.answers, "processed": []}
        confirmation = call.confirmation or _find_confirmation(answers_by_stage[quirks.result_needs_allow])
        return not call.asks or confirmation is not None

    def _add_server_fields(self, client_event: JsonObject) -> JsonObject:
        session = self._session
        event = client_event | {"id": session.driver.generate_event_id(client_event)}
        if self._runtime.quirks.queued_time_is_null:
            event["processed_at"] = None
        if call := session.calls.get(get_call_id(event) or ""):
            event.pop("session_thread_id", None)
            if call.thread.parent_id:
                event["session_thread_id"] = call.thread.id
        elif event["type"] == "user.define_outcome":
            event["outcome_id"] = self._runtime.generate_id("outc")
            event["max_iterations"] = event.get("max_iterations") or 3
            state = {"result": "pending", "iteration": 0, "explanation": None, "completed_at": None}
            outcome_fields = {"outcome_id": event["outcome_id"], "description": event["description"]}
            session.outcomes.append({"type": "outcome_evaluation", **outcome_fields, **state})
        return event

    def _record_event(self, event: JsonObject) -> bool:
        """Record an answer on its call. Return whether the driver must process `event`."""
        session = self._session
        if event["type"] not in ANSWER_TYPES:
            return True
        call = session.calls.get(get_call_id(event) or "")
        if call is None:
            return False
        is_duplicate = any(answer["type"] == event["type"] for answer in call.answers)
        call.answers.append(event)
        if call.answered_at is None:
            call.answered_at = self._runtime.get_time()
        return call.open and not is_duplicate

    def _publish_queued_event(self, event: JsonObject) -> None:
        primary = self._session.primary
        if event["type"] not in _NEVER_QUEUED_TYPES:
            primary.enqueue_event(event)
            if self._runtime.quirks.queued_echo:
                primary.broadcast_event(event)

    def _process_after(self, delay: float, events: list[JsonObject]) -> None:
        self._pending_batches.append(events)
        if delay or len(self._pending_batches) > 1:  # Requests are processed in arrival order.
            self._last_batch_time = max(self._last_batch_time, self._runtime.get_time() + delay)
            self._runtime.call_at(self._last_batch_time, self._process_next)
        else:
            self._process_next()

    def _process_next(self) -> None:
        events = self._pending_batches.popleft()
        if self._session.status != "terminated":
            self._session.driver.process_events(events)
