"""Formats output, escaping control characters so that agent text cannot control the terminal."""

import io
import json
from collections.abc import Callable, Sequence

import click

from session_handlers._cost import convert_to_cents
from session_handlers.inert import shortened, visible

from .. import Blocked, Call, Outcome, Usage
from .process import OUTCOME_STATUSES


class LineWriter(io.StringIO):
    """A text file that passes each line to `write_line`, to redirect a `Transcript`."""

    def __init__(self, write_line: Callable[[str], None]) -> None:
        super().__init__()
        self._write_line = write_line

    def write(self, text: str) -> int:
        for line in filter(None, text.split("\n")):
            self._write_line(line)
        return len(text)


def print_json(value: object) -> None:
    print(json.dumps(value, default=str))  # ASCII, so control characters are escaped


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    cells = [[visible(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for index, row in enumerate(cells):
        click.secho("  ".join(map(str.ljust, row, widths, strict=False)).rstrip(), bold=index == 0)


def format_dollars(cents: float | None) -> str:
    return f"${cents / 100:.2f}" if cents else ""


def format_call(name: str, input: object, max_length: int = 200) -> str:
    """Format a call on one line. An input with a single string value, such as a command, is shown without JSON."""
    values = list(input.values()) if isinstance(input, dict) else []
    is_single_string = len(values) == 1 and isinstance(values[0], str)
    return f"{name}({shortened(values[0] if is_single_string else json.dumps(input, ensure_ascii=False), max_length)})"


def serialize_call(call: Call) -> dict[str, object]:
    return {"id": call.id, "tool": call.full_name, "input": call.input}


def serialize_outcome(session_id: str, outcome: Outcome) -> dict[str, object]:
    return {
        "session": session_id,
        "outcome": type(outcome).__name__,
        "text": outcome.text,
        "cents": get_cost_cents(outcome.usage),
        "open_calls": [serialize_call(call) for call in (outcome.calls if isinstance(outcome, Blocked) else ())],
    }


def get_cost_cents(usage: Usage) -> float | None:
    return float(convert_to_cents(usage.list_cost)) if usage.list_cost else None


def get_exit_status(outcome: Outcome) -> int:
    return OUTCOME_STATUSES[type(outcome).__name__]
