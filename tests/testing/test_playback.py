"""Playback of recorded events."""

from .support import (
    IDLE,
    SessionClient,
    advance_clock,
    build_message,
    build_result,
    build_text,
    run_in_simulator,
    summarize_events,
)


def build_recording(events, offset=0):
    return [
        {"id": f"sevt_{offset + index}", "processed_at": f"2026-08-04T13:00:{offset + index:02}Z", **event}
        for index, event in enumerate(events)
    ]


RECORDING = build_recording(
    [
        {"type": "session.status_running"},
        {"type": "session.thread_status_running", "session_thread_id": "sthr_main", "agent_name": "lead"},
        build_message("Recorded"),
        {"type": "session.thread_created", "session_thread_id": "sthr_child", "agent_name": "helper"},
        {"type": "agent.custom_tool_use", "name": "lookup", "input": {}},
        {"type": IDLE, "stop_reason": {"type": "requires_action", "event_ids": ["sevt_4"]}},
        build_result("sevt_4"),
        {"type": "session.status_running"},
        {"type": IDLE, "stop_reason": {"type": "end_turn"}},
    ]
)
CHILD_RECORDING = build_recording([{"type": "agent.thinking"}], offset=4)


@run_in_simulator
async def test_recording_pauses_at_each_user_event(sim):
    client = SessionClient(sim, sim.play(RECORDING, children={"sthr_child": CHILD_RECORDING}))
    await advance_clock()
    assert not client.session.history
    assert (await client.send(build_message("Live"))).json()["data"][0]["id"] == "sevt_2"
    await advance_clock()
    assert summarize_events(client.session.history)[-1] == "status_idle:requires_action" and not client.session.played
    assert client.session.history[2]["content"] == build_text("Live")
    assert await client.send_for_status(build_message()) == 400
    assert await client.list_all("/threads/sthr_child/events") == CHILD_RECORDING

    await client.send(build_result("sevt_4"))
    await sim.until(lambda: client.session.played)
    assert [event["id"] for event in await client.list_all()] == [event["id"] for event in RECORDING]
    assert [thread["id"] for thread in await client.list_all("/threads")] == ["sthr_main", "sthr_child"]


@run_in_simulator
async def test_recording_is_stored_immediately_when_not_live(sim):
    client = SessionClient(sim, sim.play(RECORDING, live=False))
    assert await client.list_all() == RECORDING and not client.session.open_calls
    assert summarize_events(await client.send_and_collect(build_message())) == ["message"]
