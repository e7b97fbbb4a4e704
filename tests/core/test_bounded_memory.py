"""The memory of a session's state does not grow with the number of its events."""

import json
import tracemalloc
from datetime import UTC, datetime, timedelta

import pytest

from session_router import events
from session_router._core import deduplicator, report_tracker
from session_router._core.session_state import SessionState
from session_router._session.consumer.key_file import KeyFile

START_TIME = datetime(2026, 1, 1, tzinfo=UTC)


def build_event(index):
    fields = [
        {"type": "agent.custom_tool_use", "name": "work", "input": {}, "evaluated_permission": "allow"},
        {"type": "user.custom_tool_result", "custom_tool_use_id": f"sevt_{index - 1}"},
        {"type": "agent.message", "content": []},
    ][index % 3]
    timestamp = START_TIME + timedelta(milliseconds=index)
    return events.decode(json.dumps({"id": f"sevt_{index}", "processed_at": timestamp.isoformat(), **fields}).encode())


@pytest.mark.slow
def test_peak_memory_does_not_grow_once_events_are_evicted(monkeypatch):
    monkeypatch.setattr(deduplicator, "_MIN_RETAINED_KEYS", 600)
    monkeypatch.setattr(deduplicator, "_EVICTION_BATCH_SIZE", 200)
    monkeypatch.setattr(report_tracker, "MAX_MESSAGES", 100)
    state = SessionState()
    state.deduplicator.key_archive = KeyFile()
    read_pass = state.deduplicator.start_read_pass(None, is_live=True)

    def measure_peak_bytes(indexes):
        tracemalloc.reset_peak()
        for index in indexes:
            event = build_event(index)
            assert state.deduplicator.admit_event(event, read_pass)
            state.deduplicator.finish_batch([event], read_pass)
            state.calls.take_changed_ids()
        return tracemalloc.get_traced_memory()[1]

    tracemalloc.start()
    try:
        first_peak_bytes = measure_peak_bytes(range(2000))
        assert measure_peak_bytes(range(2000, 10_000)) < 1.3 * first_peak_bytes
    finally:
        tracemalloc.stop()
