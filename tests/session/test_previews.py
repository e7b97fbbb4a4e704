"""Previews: the partial text of a message while the model generates it."""

import anyio
import pytest

from session_router import events
from session_router.testing import Quirks

from .support import PREVIEW_START, build_delta, build_final_message, record_events

pytestmark = pytest.mark.anyio

REQUEST_END = {"type": "span.model_request_end", "model_request_start_id": "sevt_0", "model_usage": {}}


def summarize_events(observed):
    return [(event.state, event.delta, event.text) if event.type == "preview" else event.text for event in observed]


async def stream_message(agent):
    await agent.think(5)
    await agent.say("One two three", over=1)


async def test_preview_accumulates_deltas_and_ends_before_its_message(sim, client, router):
    observed = record_events(router, events.Preview, events.AgentMessage)
    all_events = record_events(router)
    async with router.attach(client, sim.session(stream_message).id) as session:
        await session.run("Go")
    assert summarize_events(observed) == [
        ("streaming", "One", "One"),
        ("streaming", " two", "One two"),
        ("streaming", " three", "One two three"),
        ("final", "", "One two three"),
        "One two three",
    ]
    assert len({event.id for event in observed}) == 1
    assert not any(isinstance(event, events.PreviewEvent) for event in all_events)


async def test_previews_are_not_requested_unless_an_observer_selects_them(sim, client, router):
    record_events(router)
    async with router.attach(client, sim.session().id):
        assert [list(stream.previews) for stream in sim.streams] == [[]]


async def test_child_previews_are_read_from_the_child_stream(sim, client, router):
    observed = record_events(router, events.Preview, agent="writer")

    async def run_primary(agent):
        await agent.delegate("writer", stream_message)
        await agent.say("Not this")

    async with router.attach(client, sim.session(run_primary).id) as session:
        await session.run("Go")
    assert [preview.delta for preview in observed] == ["One", " two", " three", ""]


async def test_final_preview_includes_dropped_deltas(sim, client, router):
    sim.quirks = Quirks(max_deltas=1)
    observed = record_events(router, events.Preview)
    async with router.attach(client, sim.session(stream_message).id) as session:
        await session.run("Go")
    assert summarize_events(observed) == [("streaming", "One", "One"), ("final", " two three", "One two three")]


@pytest.mark.parametrize(
    ("frames", "expected"),
    [
        (
            [PREVIEW_START, build_delta("b", index=1), build_delta("a")],
            ("streaming", "a", "ab"),
        ),  # Blocks are joined by index.
        (
            [PREVIEW_START, build_delta("Draft"), build_final_message("Other")],
            ("final", "", "Other"),
        ),  # The message replaces the deltas.
        ([PREVIEW_START, build_delta("Half"), REQUEST_END, build_delta(" more")], ("abandoned", "", "Half")),
        ([PREVIEW_START, build_final_message("Whole"), REQUEST_END, build_delta("late")], ("final", "Whole", "Whole")),
    ],
)
async def test_frames_are_reconciled(sim, client, router, frames, expected):
    observed = record_events(router, events.Preview)
    sim_session = sim.session()
    async with router.attach(client, sim_session.id):
        for frame in frames:
            sim_session.emit(frame)
        await anyio.sleep(1)
    assert summarize_events(observed)[-1] == expected


async def test_reconnect_abandons_the_preview_and_dispatches_the_message(sim, client, router):
    observed = record_events(router, events.Preview, events.AgentMessage)
    sim_session = sim.session()
    async with router.attach(client, sim_session.id):
        sim_session.emit(PREVIEW_START)
        sim_session.emit(build_delta("One"))
        sim.faults.cut_streams()
        await anyio.sleep(10)
        sim_session.emit(build_delta(" three"))
        sim_session.emit(build_final_message("One two three"))
        await anyio.sleep(1)
    assert summarize_events(observed) == [("streaming", "One", "One"), ("abandoned", "", "One"), "One two three"]


@pytest.mark.parametrize("is_preview_started", [True, False])
async def test_deltas_are_ignored_after_the_message_was_listed(sim, client, router, is_preview_started):
    observed = record_events(router, events.Preview, events.AgentMessage)
    sim_session = sim.session()
    async with router.attach(client, sim_session.id):
        if is_preview_started:
            sim_session.emit(PREVIEW_START)
        message = sim_session.emit(build_final_message("Whole"), streamed=False)
        await anyio.sleep(5)
        for frame in [PREVIEW_START] * (not is_preview_started) + [build_delta("Who"), message]:
            sim.streams[0].send(frame)
        await anyio.sleep(1)
    assert summarize_events(observed) == [("final", "Whole", "Whole")] * is_preview_started + ["Whole"]
