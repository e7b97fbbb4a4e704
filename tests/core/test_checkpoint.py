"""A state that is restored at any event, and then lists the rest with an overlap, equals the state from all events."""

import json
import random
from collections import Counter

import msgspec
import pytest

from session_router import events
from session_router._core.outcome_rules import compute_outcome
from session_router._core.session_state import SessionState
from session_router._core.state_checkpoint import StateCheckpoint, can_export_state, export_state, restore_state
from session_router._core.turn_checkpoint import recover_text

from ..session.test_recordings import EXPECTED_OUTCOMES, TRACES_DIRECTORY, load_recording
from .test_any_order import Scenario


def apply_listing(state, history):
    """Return the number of times that each event was dispatched."""
    read_pass = state.deduplicator.start_read_pass(None, is_live=False)
    recover_text(state.turn, history)
    dispatched = [
        (event.type, event.id, event.queued) for event in history if state.deduplicator.admit_event(event, read_pass)
    ]
    state.deduplicator.finish_batch(history, read_pass)
    state.deduplicator.finish_listing(read_pass)
    state.deduplicator.verified_until = state.deduplicator.latest_timestamp  # so that old keys are evicted
    return Counter(dispatched)


def encode_state(state):
    return json.dumps(msgspec.to_builtins(export_state(state, {"t"})))


def summarize_state(state):
    calls = state.calls
    return {
        "outcome": compute_outcome(state),
        "text": state.turn.text,
        "evaluation": state.turn.evaluation.value,
        "is_busy": state.is_busy,
        "usage": state.meter.get_usage(),
        "missing_call_ids": state.missing_call_ids,
        "open_calls": [(entry.call, calls.get_required_action(entry)) for entry in calls.open_calls.values()],
        "latest_results": [(call_id, calls.is_error_by_id.get(call_id)) for call_id in list(calls.known_calls)[-100:]],
        "threads": [
            (thread.id, thread.agent_name, thread.run_id, thread.state, thread.since, thread.open_calls, thread.usage)
            for thread in state.threads.by_id.values()
        ],
        "runs": [(run.id, run.name, run.state, run.phases, run.result) for run in state.runs.all_runs.values()],
        "open_run_ids": list(state.runs.open_runs),
    }


def check_restored_states(history, rng, restore_count):
    for index in rng.sample(range(len(history) + 1), min(restore_count, len(history) + 1)):
        state = SessionState()
        dispatch_counts = apply_listing(state, history[:index])
        if not can_export_state(state):
            continue
        encoded = encode_state(state)
        assert "from sthr_" not in encoded
        restored = restore_state(msgspec.convert(json.loads(encoded), StateCheckpoint))
        recover_text(restored.turn, history[:index])
        assert summarize_state(restored) == summarize_state(state)

        end_index = rng.choice([len(history), rng.randint(index, len(history))])
        # A listing has only the processed copy of an event that was queued.
        processed_ids = {event.id for event in history[:index] if not event.queued}
        overlap = [
            event
            for event in history[rng.randint(0, index) : index]
            if not (event.queued and event.id in processed_ids)
        ]
        dispatch_counts += apply_listing(restored, overlap + history[index:end_index])
        expected = SessionState()
        assert dispatch_counts == apply_listing(expected, history[:end_index])
        assert summarize_state(restored) == summarize_state(expected)


def generate_history(rng, max_call_count):
    def generate_call():
        return {
            "type": rng.choice(["agent.tool_use", "agent.mcp_tool_use", "agent.custom_tool_use"]),
            "permission": rng.choice(["ask", "allow", "deny", None]),
            "decision": rng.choice(["allow", "deny"]),
            "is_queued_first": rng.random() < 0.5,
            "is_mirrored": False,
        }

    specs = [[generate_call() for _ in range(rng.randint(0, max_call_count))] for _ in range(rng.randint(1, 3))]
    return [event for event, stream_ids in Scenario(specs).interleave_steps(rng) if None in stream_ids]


@pytest.mark.parametrize(
    ("seed_count", "max_call_count"), [(15, 4), (2, 200), pytest.param(40, 200, marks=pytest.mark.slow)]
)
def test_restored_state_equals_the_state_from_all_events(seed_count, max_call_count):
    for seed in range(seed_count):
        rng = random.Random(seed)
        check_restored_states(generate_history(rng, max_call_count), rng, restore_count=6)


@pytest.mark.skipif(not TRACES_DIRECTORY.is_dir(), reason="../shared/traces is absent")
@pytest.mark.parametrize("restore_count", [5, pytest.param(100, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", EXPECTED_OUTCOMES)
def test_restored_state_equals_the_state_from_a_recording(name, restore_count):
    history = [events.decode(json.dumps(event).encode()) for event in load_recording(name)]
    history = [event for event in history if not isinstance(event, events.PreviewEvent)]
    check_restored_states(history, random.Random(0), restore_count)


@pytest.mark.slow
def test_checkpoint_size_does_not_grow_with_the_history():
    call = {"type": "agent.custom_tool_use", "permission": "ask", "decision": "allow"}
    sizes = []
    for call_count in (500, 5000):
        scenario = Scenario([[call | {"is_queued_first": True, "is_mirrored": False}] * call_count])
        state = SessionState()
        apply_listing(state, [event for event, _ in scenario.interleave_steps(random.Random(0))])
        sizes.append(len(encode_state(state)))
    assert sizes[1] < 1.2 * sizes[0]
