"""Recordings of the live service, replayed through the router."""

import json
from pathlib import Path
from typing import Any

import anyio
import pytest

from session_router import Allow, BudgetReached, Call, Deny, Done, Failed, Terminated, Unsatisfied

from .support import record_events

TRACES_DIRECTORY = Path(__file__).parents[3] / "shared" / "traces"

pytestmark = [pytest.mark.anyio, pytest.mark.skipif(not TRACES_DIRECTORY.is_dir(), reason="../shared/traces is absent")]

EXPECTED_OUTCOMES = {
    "custom-tool.jsonl": [Done],
    "announced-twice.jsonl": [Done],
    "announced-twice.history.jsonl": [Done],
    "time-goes-back.jsonl": [Done],
    "short-timestamp.jsonl": [Unsatisfied],
    "billing-error.jsonl": [Done, Failed],
    "budget-then-terminated.jsonl": [Done, Done, *[BudgetReached] * 3, Done, BudgetReached, Terminated],
    "subagent.jsonl": [Done],
    "session-bash.sse": [Done],
    "opened-late.sse": [Done],
    "asks/confirmation-allow.jsonl": [Done],
    "asks/confirmation-deny.jsonl": [Done],
}


def load_recording(name):
    lines = (line.removeprefix("data:").strip() for line in (TRACES_DIRECTORY / name).read_text().splitlines())
    return [json.loads(line) for line in lines if line.startswith("{")]


def load_child_recordings(recording):
    thread_ids = [event["session_thread_id"] for event in recording if event["type"] == "session.thread_created"]
    return {thread_id: load_recording("subagent.child.jsonl") for thread_id in thread_ids}


def register_tools(router, calls):
    """Register a tool for each name in `calls`, whose input values were elided. Return the list of started call ids."""
    started_call_ids = []
    for name in {call["name"] for call in calls}:
        fields = sorted({field for call in calls if call["name"] == name for field in call["input"]})
        namespace = {"Any": Any, "Call": Call, "started_call_ids": started_call_ids}
        parameters = "".join(f"{field}: Any = None, " for field in fields)
        exec(f"async def tool(call: Call, {parameters}): started_call_ids.append(call.id)", namespace)
        router.tool(name=name)(namespace["tool"])
    return started_call_ids


def get_confirmations(recording):
    """Return each confirmation in `recording`, without the fields that the server sets."""
    return [
        {name: value for name, value in event.items() if name not in ("id", "processed_at")}
        for event in recording
        if event["type"] == "user.tool_confirmation"
    ]


def register_approver(router, recording):
    confirmations = {event["tool_use_id"]: event for event in get_confirmations(recording)}

    @router.approver
    async def repeat_recorded_decision(call, ctx):
        confirmation = confirmations[call.id]
        return Allow() if confirmation["result"] == "allow" else Deny(confirmation["deny_message"])


def test_every_session_recording_has_expected_outcomes():
    names = {
        path.relative_to(TRACES_DIRECTORY).as_posix()
        for path in TRACES_DIRECTORY.rglob("*")
        if path.suffix in (".jsonl", ".sse")
    }
    # tests/conversation replays the message-thread recordings.
    assert {name for name in names if not name.startswith("message-thread")} == {
        *EXPECTED_OUTCOMES,
        "subagent.child.jsonl",
    }


@pytest.mark.parametrize("name", EXPECTED_OUTCOMES)
async def test_live_replay_dispatches_each_event_once_and_runs_each_call_once(sim, client, router, name):
    recording = load_recording(name)
    children = load_child_recordings(recording)
    calls = [event for event in recording if event["type"] == "agent.custom_tool_use"]
    started_call_ids = register_tools(router, calls)
    observed = record_events(router)
    outcomes = []

    @router.on_finish
    async def record_outcome(outcome, ctx):
        outcomes.append(type(outcome))

    register_approver(router, recording)
    sim_session = sim.play(recording, children=children)
    starts_mid_turn = name == "opened-late.sse"  # It plays without waiting for a message.
    async with router.attach(client, sim_session.id, follow=True, replay=starts_mid_turn) as session:
        await anyio.sleep(1)
        for event in recording:
            if event["type"] == "user.message":
                await session.send("Go")
            elif event["type"] == "user.define_outcome":
                await session.define_outcome("Go", "Well")
            else:
                continue
            await anyio.sleep(10)  # Let the recording advance to its next input.
        assert sim_session.played
        assert type(await session.wait()) is EXPECTED_OUTCOMES[name][-1]

    primary_event_ids = [event["id"] for event in recording]
    all_event_ids = set(primary_event_ids) | {event["id"] for events in children.values() for event in events}
    assert sorted(event.id for event in observed) == sorted(all_event_ids)
    if not children:
        assert [event.id for event in observed] == primary_event_ids
    assert started_call_ids == [call["id"] for call in calls]
    assert outcomes == EXPECTED_OUTCOMES[name]
    assert get_confirmations(sim_session.received) == get_confirmations(recording)
    assert not sim.refusals


@pytest.mark.parametrize("name", EXPECTED_OUTCOMES)
async def test_recording_read_as_history_returns_its_last_outcome_and_runs_no_tool(sim, client, router, name):
    recording = load_recording(name)
    calls = [event for event in recording if event["type"] == "agent.custom_tool_use"]
    started_call_ids = register_tools(router, calls)
    observed = record_events(router)
    register_approver(router, recording)
    async with router.attach(client, sim.play(recording, live=False).id, replay=True) as session:
        assert type(await session.wait()) is EXPECTED_OUTCOMES[name][-1]
    assert sorted(event.id for event in observed) == sorted(event["id"] for event in recording)
    assert not started_call_ids
    assert not sim.posts
