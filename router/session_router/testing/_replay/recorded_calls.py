"""Reads the calls in recordings and audit logs, each with its session and thread."""

import contextlib
import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, BinaryIO

from attrs import frozen

from ... import events
from ..._core.calls import CALL_KIND_BY_EVENT_TYPE, Call, CallKind, build_call
from ..._core.session_labels import MARK_KEY, format_mark
from ..._core.session_state import SessionState
from ..._core.threads import Thread
from ..._handler_api.content import JsonObject
from ..._handler_api.detached_session import create_detached_session
from ..._handler_api.filters import BUILT_IN_TOOLS
from ..._handler_api.session import Session
from ..._logging import Log
from ...errors import ConfigurationError
from .formats import Record, add_event, iter_records

type Source = str | os.PathLike[str] | BinaryIO

_STATE_EVENT_PREFIXES = ("session.thread_created", "session.thread_status_", "session.updated", "workflow_run.")
_RECORDED_BY_AUDIT_DECISION = {"allow": "allow", "deny": "deny", "cancelled": "unanswered"}


@frozen(kw_only=True)
class RecordedCall:
    """A call in a recording or an audit log.

    Attributes:
        call: The call. Its `input` is empty unless `has_input`.
        session: Its session, with the recorded id, title and metadata. Only its properties can be read.
        thread: The thread that made it.
        recorded: `allow` or `deny` from a client, `unasked` or `refused` from the server, or `unanswered`.
        has_input: False for a call in an audit log that was written without `inputs=True`.
        timestamp: When the call was made, in Unix seconds, or None if that was not recorded.
    """

    call: Call
    session: Session
    thread: Thread
    recorded: str
    has_input: bool = True
    timestamp: float | None = None

    def differs_from(self, verdict: str) -> bool:
        """Return whether the call was allowed or denied, and `verdict` decides it otherwise.

        Args:
            verdict: The verdict of a `ReplayDecision`.
        """
        return is_changed_decision(self.recorded, verdict)


def is_changed_decision(recorded: str, verdict: str) -> bool:
    recorded_verdict = "allow" if recorded == "unasked" else recorded
    return recorded_verdict in ("allow", "deny") and verdict not in (recorded_verdict, "left alone", "undecided")


def read_recorded_calls(
    sources: Source | Iterable[Source],
    *,
    metadata: Mapping[str, str] | None = None,
    on_warning: Callable[[str], object] | None = None,
) -> Iterator[RecordedCall]:
    """Yield each call in recordings and audit logs once. One recorded session is in memory at a time.

    Args:
        sources: Paths of files or directories, or binary files. Directories are searched recursively. A session
            whose id was not recorded has its file's name, without the extension, as its id.
        metadata: Default values for keys that a session's recorded metadata lacks.
        on_warning: Receives a message for each truncated line, and each file in a directory that is skipped.
            By default they are logged.

    Raises:
        ConfigurationError: A file is malformed, or a source has no recording.
        OSError: A file cannot be read.
    """
    on_warning = on_warning or Log().warning
    reader = _CallReader(dict(metadata or {}), on_warning)
    is_single = isinstance(sources, str | os.PathLike) or hasattr(sources, "read")
    source_list: Any = [sources] if is_single else sources
    for source in source_list:
        if isinstance(source, str | os.PathLike) and os.path.isdir(source):
            yield from reader.read_directory(Path(source))
        elif isinstance(source, str | os.PathLike):
            with open(source, "rb") as file:
                yield from reader.read_records(iter_records(file, os.fspath(source), on_warning), os.fspath(source))
        else:
            name = str(getattr(source, "name", "recording"))
            yield from reader.read_records(iter_records(source, name, on_warning), name)


class _CallReader:
    def __init__(self, default_metadata: dict[str, str], warn: Callable[[str], object]) -> None:
        self._default_metadata = default_metadata
        self._warn = warn
        self._seen_calls: set[tuple[str, str]] = set()

    def read_directory(self, directory: Path) -> Iterator[RecordedCall]:
        has_recording = False
        for path in sorted(directory.rglob("[!.]*")):
            if not path.is_file() or any(name.startswith(".") for name in path.relative_to(directory).parts):
                continue
            with path.open("rb") as file:
                records = iter_records(file, str(path), self._warn)
                try:
                    first_record = next(records)
                except ConfigurationError:
                    self._warn(f"{path} is skipped, because it does not start like a recording or an audit log.")
                    continue
                has_recording = True
                yield from self.read_records(itertools.chain([first_record], records), str(path))
        if not has_recording:
            raise ConfigurationError(f"{directory} has no recording. Make one with `session-router record`.")

    def read_records(self, records: Iterable[Record], name: str) -> Iterator[RecordedCall]:
        fields: JsonObject = {}
        events_by_id: dict[object, JsonObject] = {}
        for kind, record in records:
            if kind == "audit":
                if self._is_new(record["session"], record["call"]):
                    yield self._convert_audit_entry(record)
            elif kind == "session" and record.get("id") != fields.get("id"):
                yield from self._convert_events(fields, events_by_id.values(), name)
                fields = record
                events_by_id = {}
            elif kind == "event" and _is_relevant(record["type"]):
                add_event(events_by_id, record)
        yield from self._convert_events(fields, events_by_id.values(), name)

    def _is_new(self, scope: str, call_id: str) -> bool:
        previous_count = len(self._seen_calls)
        self._seen_calls.add((scope, call_id))
        return not call_id or len(self._seen_calls) > previous_count

    def _create_state(self, fields: JsonObject) -> SessionState:
        metadata = self._default_metadata | _get_object(fields, "metadata")
        if isinstance(external_id := fields.get("external_id"), str):
            metadata[MARK_KEY] = format_mark("", external_id)
        state = SessionState()
        state.record_session(
            {"title": fields.get("title"), "metadata": metadata, "agent": _get_object(fields, "agent")}
        )
        return state

    def _convert_events(self, fields: JsonObject, recording: Iterable[JsonObject], name: str) -> Iterator[RecordedCall]:
        decisions: dict[str, str] = {}
        for raw in recording:
            if raw["type"] == events.UserToolConfirmation.type:
                decisions.setdefault(str(raw.get("tool_use_id")), str(raw.get("result")))
        state = self._create_state(fields)
        session = create_detached_session(str(fields.get("id") or Path(name).stem), state)
        read_pass = state.deduplicator.start_read_pass(None, is_live=False)
        for raw in recording:
            event = events.decode(json.dumps(raw).encode())
            if raw["type"].startswith(_STATE_EVENT_PREFIXES):
                state.deduplicator.admit_event(event, read_pass)
                state.take_changes()
            elif raw["type"] in CALL_KIND_BY_EVENT_TYPE and self._is_new(str(fields.get("id") or name), event.id):
                thread = state.threads.get_thread(str(raw.get("session_thread_id") or ""))
                call = build_call(event, thread.id)
                recorded = decisions.get(call.id, "unanswered" if call.asks else "unasked")
                recorded = "refused" if call.permission == "deny" else recorded
                timestamp = _parse_timestamp(raw.get("processed_at"))
                yield RecordedCall(call=call, session=session, thread=thread, recorded=recorded, timestamp=timestamp)

    def _convert_audit_entry(self, entry: JsonObject) -> RecordedCall:
        """Lines from earlier releases, and those without inputs, have no `context`."""
        context = _get_object(entry, "context")
        name: str = entry["tool"]
        server = None
        kind: CallKind = "builtin" if name in BUILT_IN_TOOLS else "custom"
        with contextlib.suppress(ValueError):
            if name.startswith("mcp__"):
                server, name = name.removeprefix("mcp__").split("__", 1)
                kind = "mcp"
        thread = Thread(
            str(entry.get("thread") or ""),
            is_primary=context.get("primary", not entry.get("run")),
            agent_name=entry.get("agent"),
            run_id=entry.get("run"),
            announced=bool(entry.get("agent")),
        )
        call = Call(
            id=entry["call"],
            name=name,
            input=_get_object(entry, "input"),
            kind=context.get("kind", kind),
            server=server,
            permission=context.get("permission"),
            thread_id=thread.id,
        )
        return RecordedCall(
            call=call,
            session=create_detached_session(entry["session"], self._create_state(context)),
            thread=thread,
            recorded=_RECORDED_BY_AUDIT_DECISION.get(entry["decision"], "unasked"),
            has_input=isinstance(entry.get("input"), dict),
            timestamp=_parse_timestamp(entry.get("time")),
        )


def _is_relevant(event_type: str) -> bool:
    is_call = event_type in CALL_KIND_BY_EVENT_TYPE or event_type == events.UserToolConfirmation.type
    return is_call or event_type.startswith(_STATE_EVENT_PREFIXES)


def _parse_timestamp(text: Any) -> float | None:
    try:
        return datetime.fromisoformat(text).timestamp()
    except TypeError, ValueError:
        return None


def _get_object(fields: JsonObject, key: str) -> JsonObject:
    value = fields.get(key)
    return value if isinstance(value, dict) else {}
