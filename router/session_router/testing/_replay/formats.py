"""Parses JSON Lines, a JSON array, pages of the API's event list, an export, raw SSE or an audit log."""

import io
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, Literal, TextIO

from ..._handler_api.content import JsonObject
from ...errors import ConfigurationError

type Record = tuple[Literal["event", "session", "audit"], JsonObject]

SESSION_KEY = "recorded_session"
"""`record` adds the session's fields to its first event under this key, so that every line is still an event."""

# No line of JSON matches. Replacing matches with spaces leaves each frame's JSON at its original line and column.
_SSE_FRAMING_PATTERN = re.compile(r"^(?:data:|(?:event|id|retry)?:.*)", re.MULTILINE)
_NON_WHITESPACE_PATTERN = re.compile(r"\S")
_AUDIT_LINE_START = '{"time": "'
_WRAPPER_KEYS = ("events", "data", "event")  # of an export, a page, and a line of `watch --json`
_SUPPORTED_FORMATS = (
    'A recording is JSON Lines, a JSON array, an object with the events under "events" or "data", or SSE, '
    "with no comments or trailing commas."
)


def iter_records(file: BinaryIO, name: str, warn: Callable[[str], object]) -> Iterator[Record]:
    """Yield the records in `file`, without pings and previews. Raises `ConfigurationError` if it has none."""
    buffer: io.BufferedReader[Any] = io.BufferedReader(file)
    text_file = io.TextIOWrapper(buffer, json.detect_encoding(buffer.peek(4)[:4]))
    has_records = False
    try:
        for line_number, value in _iter_json_values(text_file, name, warn):
            for record in _unwrap_records(value):
                if record is None:
                    raise ConfigurationError(
                        f'{name}:{line_number}: this is not an event, which is an object with a "type". '
                        + _SUPPORTED_FORMATS
                    )
                has_records = True
                yield record
    except UnicodeDecodeError:
        raise ConfigurationError(f"{name} is not UTF-8. Save it as UTF-8.") from None
    finally:
        if not file.closed:  # the caller owns `file`
            text_file.detach()
            buffer.detach()
    if not has_records:
        raise ConfigurationError(
            f"{name} holds no session events. {_SUPPORTED_FORMATS} Make one with `session-router record`."
        )


def add_event(events_by_id: dict[object, JsonObject], event: JsonObject) -> None:
    """Add `event` unless it is a duplicate. A processed event replaces its queued version."""
    key = str(event.get("id") or "") or len(events_by_id)
    if key in events_by_id and not events_by_id[key].get("processed_at"):
        del events_by_id[key]
    events_by_id.setdefault(key, event)


def _unwrap_records(value: object) -> Iterator[Record | None]:
    """Yield the records in nested arrays and wrapper objects, and None for any other value."""
    stack: list[Any] = [value]
    while stack:
        match stack.pop():
            case list(items):
                stack += reversed(items)
            case {"type": str(event_type)} as event if "." in event_type:
                if isinstance(session := event.pop(SESSION_KEY, None), dict):
                    yield "session", session
                yield "event", event
            case {"session": str(), "call": str(), "tool": str(), "decision": str()} as entry:
                yield "audit", entry
            case {"type": "session", "id": str()} as session_object:
                if isinstance(session_events := session_object.get("events"), list):
                    stack.append(session_events)
                yield "session", session_object
            case dict(fields) if keys := [key for key in _WRAPPER_KEYS if isinstance(fields.get(key), list | dict)]:
                if isinstance(session := fields.get("session"), dict | str):
                    yield "session", session if isinstance(session, dict) else {"id": session}
                stack.append(fields[keys[0]])
            case {"session": _, "outcome": _} | {"type": str()}:  # the last line of `watch --json`, or a ping
                pass
            case _:
                yield None


def _iter_json_values(file: TextIO, name: str, warn: Callable[[str], object]) -> Iterator[tuple[int, object]]:
    """Yield each top-level value and its line number. Only a value that spans lines is read with all that follows."""
    has_values = False
    for line_number, raw_line in enumerate(file, 1):
        line = raw_line if raw_line.startswith("{") else _remove_sse_framing(raw_line)
        if line.isspace():
            continue
        try:
            value = json.loads(line)
        except ValueError, RecursionError:
            is_partial_entry = line.startswith(_AUDIT_LINE_START) or (has_values and _AUDIT_LINE_START.startswith(line))
            if is_partial_entry or (has_values and line.lstrip().startswith("{") and not line.endswith("\n")):
                warn(f"{name}:{line_number}: the line is truncated, so it is ignored.")  # the writer was killed
                continue
            yield from _parse_text(line + _remove_sse_framing(file.read()), name, line_number)
            return
        has_values = True
        yield line_number, value


def _parse_text(text: str, name: str, line_number: int) -> Iterator[tuple[int, object]]:
    decode = json.JSONDecoder().raw_decode
    first_line_number = line_number
    start = end = 0
    while next_value := _NON_WHITESPACE_PATTERN.search(text, end):
        line_number += text.count("\n", start, next_value.start())
        start = next_value.start()
        try:
            value, end = decode(text, start)
        except (ValueError, RecursionError) as error:
            reason = "too large"
            if isinstance(error, json.JSONDecodeError):
                line_number = first_line_number + error.lineno - 1
                reason = f"{error.msg} at column {error.colno}"
            message = f"{name}:{line_number}: this is not valid JSON ({reason}). {_SUPPORTED_FORMATS}"
            raise ConfigurationError(message) from None
        yield line_number, value


def _remove_sse_framing(text: str) -> str:
    return _SSE_FRAMING_PATTERN.sub(lambda framing: " " * len(framing[0]), text)
