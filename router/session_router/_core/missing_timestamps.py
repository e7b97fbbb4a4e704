"""Infers that client events were processed, for a server that never sets their `processed_at`."""

import json
from datetime import datetime

from attrs import frozen

from .. import events
from .checkpoint_types import MissingTimestampCheckpoint
from .ordering import MIN_SORT_KEY, ReadPass, SortKey
from .threads import Thread
from .turn_state import TurnState

_INPUT_TYPES = (events.UserMessage, events.UserDefineOutcome)
_NEXT_TURN_TIMEOUT = 5.0
"""Seconds within which an idle session starts a turn for a queued message."""
_FIRST_INFERENCE_TIMEOUT = 25.0
"""Replaces `_NEXT_TURN_TIMEOUT` until the first inference, while the server may still set `processed_at`."""


@frozen(eq=False)
class EventWithoutTimestamp:
    event: events.ClientEvent
    thread: Thread
    sort_key: SortKey
    """The earliest sort key at which the server can have received the event."""
    is_silent: bool
    """Whether the event precedes the attach, so that observers do not receive it."""
    is_live: bool
    is_owned: bool


def copy_as_processed(event: events.Event, processed_at: datetime) -> events.Event:
    return events.decode(json.dumps(event.raw | {"processed_at": processed_at.isoformat()}).encode())


class MissingTimestampTracker:
    """Every turn starts with an input. If none in a turn has `processed_at`, the oldest without it started the turn.

    Methods return the events that now count as processed, each with its sort key.
    """

    def __init__(self, turn: TurnState) -> None:
        self._turn = turn
        self._is_enabled = True
        self._has_inferred_input = False
        self._turn_start: SortKey | None = None
        self._last_read_turn_start = MIN_SORT_KEY
        self._other_events: list[EventWithoutTimestamp] = []
        self.inputs: list[EventWithoutTimestamp] = []

    @property
    def has_pending_events(self) -> bool:
        return bool(self.inputs or self._other_events)

    def export_checkpoint(self) -> MissingTimestampCheckpoint:
        """Export the state, which requires that `has_pending_events` is false: those events contain text."""
        return MissingTimestampCheckpoint(
            self._is_enabled, self._has_inferred_input, self._turn_start, self._last_read_turn_start
        )

    def restore_checkpoint(self, checkpoint: MissingTimestampCheckpoint) -> None:
        self._is_enabled = checkpoint.is_enabled
        self._has_inferred_input = checkpoint.has_inferred_input
        self._turn_start = checkpoint.turn_start
        self._last_read_turn_start = checkpoint.last_read_turn_start

    def record_event(self, event: events.ClientEvent, thread: Thread, sort_key: SortKey, read_pass: ReadPass) -> None:
        if not self._is_enabled or read_pass.thread_id is not None:
            return
        is_input = isinstance(event, _INPUT_TYPES)
        if event.queued:
            sent = next((sent for sent in self._turn.sent_events if sent.id == event.id), None)
            if sent:
                sort_key = sent.prior_status_key
            elif not read_pass.is_live:
                sort_key = read_pass.latest_timestamp, sort_key[1]
            is_silent = read_pass.silent_until is not None
            item = EventWithoutTimestamp(
                event, thread, sort_key, is_silent, read_pass.is_live, is_owned=sent is not None
            )
            (self.inputs if is_input else self._other_events).append(item)
        elif is_input:  # this server sets processed_at, so an event without it is queued
            self._is_enabled = False
            self.inputs.clear()
            self._other_events.clear()

    def start_turn(self, sort_key: SortKey) -> list[tuple[EventWithoutTimestamp, SortKey]]:
        if self._turn_start is not None or not self._is_enabled:
            return []
        self._turn_start = sort_key
        # An interrupt's echo can arrive after the idle event that it caused, and must not apply to this turn.
        return self._take_other_events((sort_key[0], sort_key[1] - 1))

    def end_turn(self, stop_reason: str, sort_key: SortKey) -> list[tuple[EventWithoutTimestamp, SortKey]]:
        start = self._turn_start
        if stop_reason != "budget_reached":  # which only pauses the turn
            self._turn_start = None
        if start is None or stop_reason == "retries_exhausted":  # a failed turn may have read nothing
            return []
        processed = []
        if start != self._last_read_turn_start:
            self._last_read_turn_start = start
            if self.inputs and self._has_started_turn(self.inputs[0], start):
                self._has_inferred_input = True
                processed.append((self.inputs.pop(0), start))
        return processed + self._take_other_events(sort_key)

    def get_joined_inputs(self) -> list[EventWithoutTimestamp]:
        """Return the additional inputs that the last turn may have processed. It did if no other turn follows."""
        if self._turn.stop_reason != "end_turn" or self._last_read_turn_start == MIN_SORT_KEY:
            return []
        return [item for item in self.inputs if item.sort_key < self._turn.status.sort_key]

    def take_joined_inputs(self, idle_seconds: float) -> list[tuple[EventWithoutTimestamp, SortKey]]:
        joined = self.get_joined_inputs()
        if idle_seconds < (_NEXT_TURN_TIMEOUT if self._has_inferred_input else _FIRST_INFERENCE_TIMEOUT):
            return []
        self._has_inferred_input |= bool(joined)
        self.inputs = [item for item in self.inputs if item not in joined]
        return [(item, self._last_read_turn_start) for item in joined]

    def _has_started_turn(self, item: EventWithoutTimestamp, start: SortKey) -> bool:
        if item.is_owned:
            return item.sort_key < start
        # Another client's input may be queued behind an input with `processed_at` that the stream omitted.
        return self._has_inferred_input or not item.is_live

    def _take_other_events(self, sort_key: SortKey) -> list[tuple[EventWithoutTimestamp, SortKey]]:
        processed = [(item, sort_key) for item in self._other_events]
        self._other_events.clear()
        return processed
