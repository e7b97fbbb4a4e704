"""Exports and restores a `TurnState` without the text of its events, which is recovered from the history."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from .. import events
from .checkpoint_types import EventJson, EventReference, ReportCheckpoint, TurnCheckpoint
from .ordering import MIN_SORT_KEY, Latest, SortKey
from .output_tracker import OUTPUT_TOOL_NAME
from .report_tracker import Report
from .turn_state import TurnState


def can_export_turn(turn: TurnState) -> bool:
    """Whether `turn` depends on nothing that only its own attachment can resolve, such as an unechoed message."""
    texts: tuple[events.Event | None, ...] = (turn.message.value, turn.verdict.value, turn.evaluation.value)
    return not (
        turn.end_reason
        or turn.sent_events
        or turn.overridden_status
        or turn.unconfirmed_idle_key == turn.status.sort_key
        or any(event and not event.id for event in texts)
    )


def export_turn(turn: TurnState) -> TurnCheckpoint:
    return TurnCheckpoint(
        status=_export_event(turn.status),
        message=_export_without_text(turn.message, content=[]),
        verdict=_export_without_text(turn.verdict, explanation=""),
        evaluation=_export_without_text(turn.evaluation, explanation=""),
        interrupt=_export_event(turn.interrupt),
        error=(turn.error.value, turn.error.sort_key),
        pending_interrupt=turn.pending_interrupt.raw if turn.pending_interrupt else None,
        has_seen_interrupt=turn.has_seen_interrupt,
        definition_key=turn.definition.sort_key,
        start_key=turn.start_key,
        last_input_key=turn.last_input_key,
        last_turn_end_key=turn.last_turn_end_key,
        budget_change_key=turn.budget_change_key,
        primary_activity_key=turn.primary_activity_key,
        queued_ids=set(turn.queued_ids),
        pending_report=_export_report(turn.reports.pending),
        # The last outcome cannot be reached again once a new turn is running.
        last_report=_export_report(Report() if turn.is_running and not turn.is_interrupted else turn.reports.reported),
        last_report_key=turn.reports.reported_key,
        request_key=turn.output.request_key,
        reminder_keys=dict(turn.output.reminder_keys),
        output_calls=_export_references(turn.output.calls.values()),
    )


def restore_turn(turn: TurnState, checkpoint: TurnCheckpoint) -> None:
    turn.status = _restore_event(*checkpoint.status)
    turn.message = _restore_event(*checkpoint.message)
    turn.verdict = _restore_event(*checkpoint.verdict)
    turn.evaluation = _restore_event(*checkpoint.evaluation)
    turn.interrupt = _restore_event(*checkpoint.interrupt)
    turn.error = Latest(*checkpoint.error)
    turn.pending_interrupt = _decode_event(checkpoint.pending_interrupt)
    turn.has_seen_interrupt = checkpoint.has_seen_interrupt
    turn.definition = Latest(None, checkpoint.definition_key)  # only the sort key is ever read
    turn.start_key = checkpoint.start_key
    turn.last_input_key = checkpoint.last_input_key
    turn.last_turn_end_key = checkpoint.last_turn_end_key
    turn.budget_change_key = checkpoint.budget_change_key
    turn.primary_activity_key = checkpoint.primary_activity_key
    turn.queued_ids = set(checkpoint.queued_ids)
    current_texts: list[Latest[Any]] = [turn.message, turn.verdict]
    readable_texts = [turn.evaluation, *(latest for latest in current_texts if latest.sort_key >= turn.start_key)]
    turn.reports.pending = _restore_report(checkpoint.pending_report)
    turn.reports.reported = _restore_report(checkpoint.last_report)
    turn.reports.reported_key = checkpoint.last_report_key
    turn.output.request_key = checkpoint.request_key
    turn.output.reminder_keys = dict(checkpoint.reminder_keys)
    turn.output.calls = dict(
        _restore_references(checkpoint.output_calls, events.AgentCustomToolUse, name=OUTPUT_TOOL_NAME, input={})
    )
    # Oldest first, so that the listing which recovers one also recovers the later ones.
    entries = [*turn.reports.reported.messages.values(), *turn.reports.pending.messages.values()]
    placeholders: list[events.Event] = [event for _, event in (*entries, *turn.output.calls.values())]
    placeholders += [latest.value for latest in readable_texts if latest.value]
    turn.events_without_text = {event.id: event for event in placeholders}


def recover_text(turn: TurnState, history: Iterable[events.Event]) -> None:
    """Replace each of `turn.events_without_text` with its complete copy, if `history` has one."""
    if not turn.events_without_text:
        return
    texts: list[Latest[Any]] = [turn.message, turn.verdict, turn.evaluation]
    for event in history:
        if type(turn.events_without_text.get(event.id)) is type(event):  # a malformed copy has no text
            del turn.events_without_text[event.id]
            for latest in texts:
                if latest.value and latest.value.id == event.id:
                    latest.value = event
            for report in (turn.reports.reported, turn.reports.pending):
                if isinstance(event, events.AgentMessage) and event.id in report.messages:
                    report.set_message(event.id, event, report.messages[event.id][0])
            if isinstance(event, events.ToolUse) and event.id in turn.output.calls:
                turn.output.record_call(event, turn.output.calls[event.id][0])


def _export_report(report: Report) -> ReportCheckpoint:
    messages = _export_references(report.messages.values())
    return ReportCheckpoint(messages, list(report.failed_threads.values()), report.omitted_count)


def _restore_report(checkpoint: ReportCheckpoint) -> Report:
    messages = dict(_restore_references(checkpoint.messages, events.AgentMessage, content=()))
    return Report(messages, {thread.id: thread for thread in checkpoint.failed_threads}, checkpoint.omitted_count)


def _export_references(entries: Iterable[tuple[SortKey, events.Event]]) -> list[EventReference]:
    return [
        (event.id, event.processed_at, index, None if timestamp == event.processed_at else timestamp)
        for (timestamp, index), event in entries
        if event.id
    ]


def _restore_references[E: events.Event](
    references: list[EventReference], event_class: type[E], **empty_fields: Any
) -> Iterator[tuple[str, tuple[SortKey, E]]]:
    for event_id, processed_at, index, timestamp in references:
        sort_key = timestamp or processed_at or MIN_SORT_KEY[0], index
        yield event_id, (sort_key, event_class(id=event_id, processed_at=processed_at, **empty_fields))


def _export_event(latest: Latest[Any]) -> tuple[EventJson | None, SortKey]:
    return latest.value and latest.value.raw, latest.sort_key


def _export_without_text(latest: Latest[Any], **empty_fields: object) -> tuple[EventJson | None, SortKey]:
    if latest.value is None:
        return None, latest.sort_key
    # Unknown fields are omitted, because they may contain text.
    known_fields = {name: value for name, value in latest.value.raw.items() if hasattr(latest.value, name)}
    return known_fields | empty_fields, latest.sort_key


def _restore_event(event_json: EventJson | None, sort_key: SortKey) -> Latest[Any]:
    return Latest(_decode_event(event_json), sort_key)


def _decode_event(event_json: EventJson | None) -> Any:
    return event_json and events.decode(json.dumps(event_json).encode())
