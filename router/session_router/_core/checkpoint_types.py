"""The plain data to which the session state is exported. It is stored, so any change requires a new `VERSION`."""

from datetime import datetime
from typing import Any

from msgspec import Struct

from .. import events
from .failed_thread import FailedThread
from .ordering import SortKey

VERSION = 2

type EventJson = dict[str, Any]
type ThreadId = str
"""Empty for the primary thread, whose id may be unknown."""
type EventReference = tuple[str, datetime | None, int, datetime | None]
"""An event's id, `processed_at`, arrival index, and the timestamp of its sort key if that is another one."""


class UsageCheckpoint(Struct, frozen=True, array_like=True):
    input_tokens: int
    output_tokens: int
    cache_creation_tokens: int
    cache_read_tokens: int
    reported_totals: events.UsageSnapshot


class ThreadCheckpoint(Struct, frozen=True, array_like=True):
    id: str
    is_primary: bool
    agent_name: str | None
    parent_id: str | None
    run_id: str | None
    state: str
    stop_reason: str | None
    usage: UsageCheckpoint
    sort_key: SortKey
    primary_stream_status_count: int
    own_stream_status_count: int
    has_ended_on_own_stream: bool
    is_announced: bool


class RunCheckpoint(Struct, frozen=True, array_like=True):
    id: str
    name: str
    description: str | None
    declared_phases: tuple[events.DeclaredPhase, ...]
    result: events.RunResult | None
    is_running: tuple[bool | None, SortKey]
    phase_starts: dict[str, tuple[SortKey, str]]
    ended_start_ids: set[str]


class CallCheckpoint(Struct, frozen=True):
    call_fields: dict[str, Any]
    thread_id: ThreadId
    sort_key: SortKey


class CallTrackerCheckpoint(Struct, frozen=True):
    open_calls: list[CallCheckpoint]
    unevaluated_calls: list[CallCheckpoint]
    known_calls: dict[str, tuple[str, str, str]]
    is_error_by_id: dict[str, bool]
    awaited_ids: list[tuple[ThreadId | None, tuple[str, ...]]]
    early_answer_ids: list[str]
    has_async_tools: bool
    closed_ids: set[str]
    allowed_at: dict[str, datetime | None]
    denied_ids: set[str]
    listed_ids: set[str]
    external_ids: set[str]
    closed_before: dict[ThreadId, SortKey]


class ReportCheckpoint(Struct, frozen=True):
    messages: list[EventReference]
    failed_threads: list[FailedThread]
    omitted_count: int


class TurnCheckpoint(Struct, frozen=True):
    status: tuple[EventJson | None, SortKey]
    message: tuple[EventJson | None, SortKey]
    verdict: tuple[EventJson | None, SortKey]
    evaluation: tuple[EventJson | None, SortKey]
    interrupt: tuple[EventJson | None, SortKey]
    error: tuple[events.ErrorDetail | None, SortKey]
    pending_interrupt: EventJson | None
    has_seen_interrupt: bool
    definition_key: SortKey
    start_key: SortKey
    last_input_key: SortKey
    last_turn_end_key: SortKey
    budget_change_key: SortKey
    primary_activity_key: SortKey
    queued_ids: set[str]
    pending_report: ReportCheckpoint
    last_report: ReportCheckpoint
    last_report_key: str
    request_key: SortKey
    reminder_keys: dict[str, SortKey]
    output_calls: list[EventReference]


class MissingTimestampCheckpoint(Struct, frozen=True):
    is_enabled: bool
    has_inferred_input: bool
    turn_start: SortKey | None
    last_read_turn_start: SortKey
