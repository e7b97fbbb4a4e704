"""Exports a `SessionState` to plain data whose size does not depend on the number of events, and restores it."""

from collections.abc import Container

from msgspec import Struct

from .checkpoint_types import (
    CallTrackerCheckpoint,
    MissingTimestampCheckpoint,
    RunCheckpoint,
    ThreadCheckpoint,
    TurnCheckpoint,
    UsageCheckpoint,
)
from .deduplicator import DeduplicatorCheckpoint
from .ordering import Latest, SortKey
from .session_state import SessionState
from .turn_checkpoint import can_export_turn, export_turn, restore_turn
from .usage import UsageMeter


class StateCheckpoint(Struct, frozen=True):
    deduplicator: DeduplicatorCheckpoint
    threads: list[ThreadCheckpoint]
    calls: CallTrackerCheckpoint
    runs: list[RunCheckpoint]
    last_run_end_key: SortKey
    turn: TurnCheckpoint
    missing_timestamps: MissingTimestampCheckpoint
    usage: UsageCheckpoint
    agent_key: SortKey
    budget_key: SortKey


def can_export_state(state: SessionState) -> bool:
    """Whether `export_state` would lose nothing. The conditions that prevent it are transient, or end the session."""
    is_incomplete = state.deduplicator.has_unfinished_listing or state.missing_timestamps.has_pending_events
    return not is_incomplete and can_export_turn(state.turn)


def export_state(state: SessionState, tool_names: Container[str]) -> StateCheckpoint:
    """Export `state`. Recent calls to `tool_names` are retained for data loss detection."""
    return StateCheckpoint(
        deduplicator=state.deduplicator.export_checkpoint(),
        threads=state.threads.export_checkpoint(),
        calls=state.calls.export_checkpoint(tool_names),
        runs=state.runs.export_checkpoint(),
        last_run_end_key=state.runs.last_end_key,
        turn=export_turn(state.turn),
        missing_timestamps=state.missing_timestamps.export_checkpoint(),
        usage=state.meter.export_checkpoint(),
        agent_key=state.agent.sort_key,
        budget_key=state.budget.sort_key,
    )


def restore_state(checkpoint: StateCheckpoint) -> SessionState:
    """Return a new state. Its agent and budget are empty until `SessionState.record_session` is called."""
    state = SessionState()
    state.deduplicator.restore_checkpoint(checkpoint.deduplicator)
    state.threads.restore_checkpoint(checkpoint.threads)
    state.calls.restore_checkpoint(checkpoint.calls, state.threads)
    state.runs.restore_checkpoint(checkpoint.runs, checkpoint.last_run_end_key)
    restore_turn(state.turn, checkpoint.turn)
    state.missing_timestamps.restore_checkpoint(checkpoint.missing_timestamps)
    state.meter = UsageMeter.from_checkpoint(checkpoint.usage)
    state.agent = Latest(None, checkpoint.agent_key)
    state.budget = Latest(None, checkpoint.budget_key)
    return state
