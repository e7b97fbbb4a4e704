"""Computes the outcome of a turn from the session state."""

from collections.abc import Collection
from typing import Any

from attrs import evolve

from ..errors import SessionError
from .calls import Call
from .outcome_keys import compute_stored_key
from .outcomes import Blocked, BudgetReached, Done, Failed, Interrupted, Outcome, Refused, Terminated, Unsatisfied
from .output_tracker import (
    MAX_REMINDERS,
    NO_OUTPUT_TEXT,
    OUTPUT_TOOL_NAME,
    add_output,
    build_unsatisfied,
    has_output_tool,
)
from .session_state import SessionState

_ABNORMAL_STOP_REASONS = ("budget_reached", "refusal", "retries_exhausted")


class MissingOutputError(SessionError):
    """The turn ended without the typed output, and has no outcome until the agent has been reminded."""


def compute_outcome(state: SessionState, *, is_overdue: bool = False) -> Outcome | SessionError | None:
    """Return the outcome of the turn, or None if the turn has not ended.

    `is_overdue` means that the session has been idle for so long that no further event is expected.
    """
    result = _compute_turn_result(state, is_overdue)
    if isinstance(result, Done) and state.turn.output.parse_output:
        result = _require_output(state, result)
    return _add_report(state, result) if isinstance(result, Outcome) else result


def _compute_turn_result(state: SessionState, is_overdue: bool) -> Outcome | SessionError | None:
    turn = state.turn
    stop_reason = turn.stop_reason
    if turn.end_reason:
        return _build_outcome(state, Terminated, reason=turn.end_reason, error=turn.latest_error)
    if turn.unconfirmed_idle_key == turn.status.sort_key:
        return None
    is_overdue = is_overdue and all(sent.is_accepted for sent in turn.sent_events)
    # Once overdue, another client's queued message counts as dropped, which an interrupt can cause.
    has_unread_input = bool(turn.sent_events) if is_overdue else bool(turn.sent_events or turn.queued_ids)
    if turn.is_interrupted and (is_overdue or not has_unread_input) and _has_interrupt_completed(state, is_overdue):
        has_stopped_since = (
            stop_reason in _ABNORMAL_STOP_REASONS
            and not turn.pending_interrupt
            and turn.status.sort_key > turn.interrupt.sort_key
        )
        if not has_stopped_since:
            return _build_outcome(state, Interrupted)
    if stop_reason in _ABNORMAL_STOP_REASONS and _is_idle_current(state, is_overdue):
        return _compute_abnormal_outcome(state, is_overdue)
    if has_unread_input:
        if is_overdue:
            return SessionError(
                "The server accepted the message, but the session has stayed idle without reading it. "
                "Check the session's history, then send the message again."
            )
        return None
    if stop_reason in (None, "requires_action") or not _is_idle_current(state, is_overdue):
        return None
    if stop_reason != "end_turn":  # an unknown stop reason may only pause the turn
        return _build_outcome(state, Failed, stop_reason=stop_reason, error=turn.latest_error) if is_overdue else None
    if (
        state.runs.open_runs
        or state.runs.last_end_key > turn.status.sort_key
        or state.calls.open_calls
        or turn.is_interrupted
    ):
        return None
    return _compute_graded_outcome(state)


def compute_blocked_outcome(state: SessionState, unhandled_ids: Collection[str], *, is_overdue: bool) -> Outcome | None:
    """Return `Blocked` if the session waits only on `unhandled_ids`, or if one of those calls `is_overdue`."""
    idle = state.turn.idle_event
    is_blocked = (
        idle is not None
        and state.turn.status.sort_key not in (state.turn.stale_status_key, state.turn.unconfirmed_idle_key)
        and len(unhandled_ids) == len(state.calls.open_calls)
        and not state.calls.is_waiting_on_worker(idle.stop_reason.event_ids)
    )
    if not unhandled_ids or not (is_blocked or is_overdue):
        return None
    calls = tuple(open_call.call for call_id, open_call in state.calls.open_calls.items() if call_id in unhandled_ids)
    return _add_report(state, _build_outcome(state, Blocked, calls=calls))


def build_question_outcome(state: SessionState, questions: Collection[Call]) -> Outcome:
    return _add_report(state, _build_outcome(state, Blocked, calls=tuple(questions), awaits_message=True))


def describe_wait_reason(state: SessionState) -> str:
    """Describe why there is no outcome yet, for logs and timeout errors."""
    turn = state.turn
    if state.calls.open_calls:
        return f"{len(state.calls.open_calls)} open call(s)"
    if missing_ids := state.missing_call_ids:
        return f"calls that a status event lists but that have not arrived: {', '.join(missing_ids)}"
    if turn.sent_events or turn.queued_ids:
        return "the session to read a message"
    if state.runs.open_runs:
        return f"workflow runs to end: {', '.join(state.runs.open_runs)}"
    if turn.status.value is None:
        return "a first turn: nothing has been sent to this session"
    if turn.definition.sort_key > turn.verdict.sort_key:
        return "the graded outcome's verdict"
    if isinstance(compute_outcome(state), MissingOutputError):
        return "the agent to be reminded of its output"
    return f"the session to resume after {turn.stop_reason}" if turn.idle_event else "the turn to end"


def _is_idle_current(state: SessionState, is_overdue: bool) -> bool:
    """Whether the idle event follows every input and answer. The API does not link it to its cause."""
    turn = state.turn
    idle_key = turn.status.sort_key
    if idle_key < turn.last_input_key or any(sent.prior_status_key >= idle_key for sent in turn.sent_events):
        return False
    is_resumed = turn.stop_reason == "budget_reached" and turn.budget_change_key > idle_key
    return is_overdue or not (is_resumed or turn.stale_status_key == idle_key)


def _has_interrupt_completed(state: SessionState, is_overdue: bool) -> bool:
    turn = state.turn
    interrupt = turn.pending_interrupt or turn.interrupt.value
    if state.runs.open_runs:
        return True  # an interrupt ends no workflow run, so the session may never become idle
    if interrupt and interrupt.session_thread_id and not turn.pending_interrupt:
        primary = state.threads.primary  # child threads keep running
        if not primary.working and not primary.calls:
            return True
    if turn.is_running or (turn.stop_reason == "requires_action" and not is_overdue):
        return False
    return is_overdue or turn.status.sort_key >= turn.last_input_key


def _compute_abnormal_outcome(state: SessionState, is_overdue: bool) -> Outcome | None:
    turn = state.turn
    assert turn.idle_event is not None
    if turn.stop_reason == "budget_reached":
        return _build_outcome(state, BudgetReached)
    if turn.stop_reason == "refusal":
        details = turn.idle_event.stop_details
        return _build_outcome(
            state, Refused, category=details and details.category, explanation=details and details.explanation
        )
    # The server starts a new turn automatically to process a workflow run's result.
    if any(run.state == "running" for run in state.runs.open_runs.values()):
        return None
    if not is_overdue and (state.runs.open_runs or state.runs.last_end_key > turn.primary_activity_key):
        return None
    return _build_outcome(state, Failed, error=turn.latest_error)


def _compute_graded_outcome(state: SessionState) -> Outcome | None:
    """Return the outcome after `end_turn`. A graded outcome also requires a verdict before the idle event."""
    turn = state.turn
    verdict = turn.verdict.value
    if turn.definition.sort_key > turn.verdict.sort_key or turn.verdict.sort_key > turn.status.sort_key:
        return None
    if verdict is None or verdict.result == "satisfied" or turn.verdict.sort_key < turn.start_key:
        return _build_outcome(state, Done)
    if verdict.result == "interrupted":
        return _build_outcome(state, Interrupted if turn.verdict.sort_key > turn.last_input_key else Done)
    return _build_outcome(state, Unsatisfied, result=verdict.result, explanation=verdict.explanation)


def _require_output(state: SessionState, outcome: Done) -> Outcome | MissingOutputError:
    turn = state.turn
    tracker = turn.output

    def is_accepted(call_id: str) -> bool:
        return state.calls.is_error_by_id.get(call_id) is False and call_id not in turn.events_without_text

    if output := tracker.find_latest_output(is_accepted):
        return add_output(outcome, output)
    if len(tracker.reminder_keys) >= MAX_REMINDERS:
        return build_unsatisfied(outcome, NO_OUTPUT_TEXT)
    if not has_output_tool(state.agent.value or {}):
        return build_unsatisfied(outcome, f"The session's agent has no {OUTPUT_TOOL_NAME} tool.")
    if tracker.rejection and tracker.rejection[0] == turn.status.sort_key:
        return build_unsatisfied(outcome, f"The agent could not be reminded of its output. {tracker.rejection[1]}")
    return MissingOutputError()


def _add_report(state: SessionState, outcome: Outcome) -> Outcome:
    turn = state.turn
    key = compute_stored_key(outcome, turn)
    fields = turn.reports.get_report(key).build_fields(turn.events_without_text)
    if turn.output.reminder_keys and fields["messages"]:  # a reminder continues the turn, so it keeps its text
        fields["text"] = fields["messages"][-1].text
    return evolve(outcome, key=key, **fields)


def _build_outcome(state: SessionState, outcome_class: type[Outcome], **fields: Any) -> Outcome:
    return outcome_class(text=state.turn.text, usage=state.meter.get_usage(), **fields)
