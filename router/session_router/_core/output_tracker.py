"""Tracks the calls that submit a typed output, and the reminders to make one. Both are part of the history."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import msgspec
from attrs import evolve

from .. import events
from .ordering import MIN_SORT_KEY, SortKey
from .outcomes import Done, Outcome, Unsatisfied, get_base_fields

OUTPUT_TOOL_NAME = "submit_output"
REMINDER_TEXT = f"You ended your turn without an accepted output. Call the {OUTPUT_TOOL_NAME} tool with your result."
"""Reminders are recognized in the history by this text, so it is a stored format."""
MAX_REMINDERS = 2
NO_OUTPUT_TEXT = f"The agent made no valid call to {OUTPUT_TOOL_NAME}, even after {MAX_REMINDERS} reminders."
_MAX_RETAINED_CALLS = 100

type OutputParser = Callable[[dict[str, Any]], object]


class Output(NamedTuple):
    value: object
    input: dict[str, Any]


class OutputTracker:
    """Only what follows the latest request counts: an earlier output cannot reflect a message that joined the turn."""

    def __init__(self) -> None:
        self.parse_output: OutputParser | None = None
        """None if the router has no output type."""
        self.request_key = MIN_SORT_KEY
        """The sort key of the latest input that is not a reminder."""
        self.calls: dict[str, tuple[SortKey, events.AgentCustomToolUse]] = {}
        self.reminder_keys: dict[str, SortKey] = {}
        self.rejection: tuple[SortKey, str] | None = None
        """The sort key of the idle event after which the API rejected a reminder, and the reason."""

    def record_input(self, event: events.UserMessage | events.UserDefineOutcome, sort_key: SortKey) -> None:
        if is_reminder(event):
            if sort_key > self.request_key:
                self.reminder_keys[event.id] = sort_key
        elif sort_key > self.request_key:
            self.request_key = sort_key
            self.calls = {call_id: entry for call_id, entry in self.calls.items() if entry[0] > sort_key}
            self.reminder_keys = {event_id: key for event_id, key in self.reminder_keys.items() if key > sort_key}

    def record_call(self, event: events.ToolUse, sort_key: SortKey) -> None:
        """Record a call of the primary agent to `OUTPUT_TOOL_NAME`."""
        if self.parse_output and isinstance(event, events.AgentCustomToolUse) and sort_key > self.request_key:
            # A copy, because observers may redact the event.
            self.calls[event.id] = sort_key, msgspec.structs.replace(event, input=event.raw["input"])
            if len(self.calls) > _MAX_RETAINED_CALLS:
                del self.calls[next(iter(self.calls))]

    def find_latest_output(self, is_accepted: Callable[[str], bool]) -> Output | None:
        assert self.parse_output
        calls = [event for _, event in sorted(self.calls.values(), key=lambda entry: entry[0], reverse=True)]
        return find_output((event.input for event in calls if is_accepted(event.id)), self.parse_output)


def is_reminder(event: events.Event) -> bool:
    return isinstance(event, events.UserMessage) and event.text == REMINDER_TEXT


def has_output_tool(agent: Mapping[str, Any]) -> bool:
    return any(tool.get("name") == OUTPUT_TOOL_NAME for tool in agent.get("tools") or ())


def find_output(inputs: Iterable[dict[str, Any]], parse_output: OutputParser) -> Output | None:
    """Return the first valid one of `inputs`. Another client or release may have accepted an invalid one."""
    for input in inputs:
        with contextlib.suppress(Exception):  # a validator can raise anything
            return Output(parse_output(input), input)
    return None


def add_output(outcome: Done, output: Output) -> Done:
    return evolve(outcome, output=output.value, output_input=output.input)


def build_unsatisfied(outcome: Outcome, explanation: str) -> Unsatisfied:
    return Unsatisfied(**get_base_fields(outcome), result="no_output", explanation=explanation)
