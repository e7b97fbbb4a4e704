"""Fault injection."""

from collections import Counter

import anyio
import httpx
import pytest

from session_router.testing import Simulator

from .support import (
    SessionClient,
    build_call_script,
    build_message,
    build_result,
    get_only_call,
    run_in_simulator,
    run_with_virtual_clock,
    start_session,
)

SEND = "POST */events"


@pytest.mark.parametrize("accepted", [False, True])
@run_in_simulator
async def test_only_the_next_matching_requests_fail(sim, accepted):
    client = start_session(sim)
    sim.faults.fail(SEND, 429, times=2, accepted=accepted, headers={"retry-after": "3"}, code="ramp")
    assert (await client.get()).status_code == 200
    response = await client.send(build_message())
    assert (response.headers["retry-after"], response.json()["error"]["details"]) == ("3", {"error_code": "ramp"})
    assert [await client.send_for_status(build_message()) for _ in range(2)] == [429, 200]
    assert len(client.session.received) == (3 if accepted else 1) and not sim.refusals


@pytest.mark.parametrize(
    ("fault", "options", "error"),
    [
        ("drop", {}, httpx.RemoteProtocolError),
        ("drop", {"accepted": True}, httpx.RemoteProtocolError),
        ("hang", {}, httpx.ReadTimeout),
        ("hang", {"accepted": True}, httpx.ReadTimeout),
        ("refuse_connection", {}, httpx.ConnectError),
    ],
)
@run_in_simulator
async def test_connection_faults_raise_transport_errors(sim, fault, options, error):
    client = SessionClient(sim, sim.session(), timeout=15)
    getattr(sim.faults, fault)(lambda request: bool(request.events), **options)
    with pytest.raises(error):
        await client.send(build_message())
    (request,) = sim.requests
    assert request.status is None and request.accepted == bool(client.session.history) == bool(options)
    assert sim.now == (15 if fault == "hang" else 0)


@run_in_simulator
async def test_hang_with_seconds_delays_the_response(sim):
    sim.faults.hang(seconds=7)
    assert (await start_session(sim).send_for_status(build_message()), sim.now) == (200, 7)


@run_in_simulator
async def test_stream_that_fails_after_opening_is_not_left_open(sim):
    sim.faults.fail(accepted=True)
    assert (await start_session(sim).get("/events/stream")).status_code == 500 and not sim.streams


@run_in_simulator
async def test_swallowed_answer_leaves_its_call_open(sim):
    client = start_session(sim, build_call_script("lookup"))
    sim.faults.swallow_answers()
    await client.send_and_collect(build_message())
    call = get_only_call(client.session)
    assert await client.send_and_collect(build_result(call.id)) == [] and call.open
    await client.send_and_collect(build_result(call.id))
    assert not call.open


@run_in_simulator
async def test_results_are_refused_by_size_or_content(sim):
    client = start_session(sim, build_call_script("lookup"))
    await client.send_and_collect(build_message())
    sim.faults.refuse_results(larger_than=500, status=413)
    sim.faults.refuse_results(containing="poison")
    call_id = get_only_call(client.session).id
    assert [
        await client.send_for_status(build_result(call_id, content)) for content in ("x" * 500, "poison", "ok")
    ] == [413, 400, 200]


@pytest.mark.parametrize(
    ("how", "expected_suffix", "is_dropped"),
    [
        ("clean", b"}\n\n", False),
        ("error", b'"request_id":null}\n\n', False),
        ("mid_frame", b'[{"te', True),
        ("reset", b"}\n\n", True),
    ],
)
@run_in_simulator
async def test_cut_stream_delivers_buffered_frames_first(sim, how, expected_suffix, is_dropped):
    client = start_session(sim)
    other_client = start_session(sim)
    async with client.open_stream() as stream, other_client.open_stream():
        client.session.emit({"type": "before"})
        assert sim.faults.cut_streams(how, of=client.session.id) == len(sim.streams) == 1
        client.session.emit({"type": "after"})
        if is_dropped:
            with pytest.raises(httpx.RemoteProtocolError):
                await stream.read_all()
        else:
            await stream.read_all()
    assert stream.has_ended != is_dropped and stream.raw.endswith(expected_suffix)
    assert b"before" in stream.raw and b"after" not in stream.raw
    assert (b"event: error" in stream.raw) == (how == "error")


@run_in_simulator
async def test_stalled_stream_causes_a_read_timeout(sim):
    client = SessionClient(sim, sim.session(), timeout=900)
    async with client.open_stream() as stream:
        await stream.read_events()
        sim.faults.stall_streams()
        client.session.emit({"type": "lost"})
        with pytest.raises(httpx.ReadTimeout):
            await stream.read_events()
    assert sim.now == 900


@pytest.mark.parametrize(("method_name", "expected"), [("archive", (200, "terminated")), ("delete", (404, None))])
@run_in_simulator
async def test_silent_archive_and_delete_emit_no_events(sim, method_name, expected):
    async def send_messages_forever(agent):
        while True:
            await agent.say("More", over=7)

    client = start_session(sim, send_messages_forever)
    await client.send_and_collect(build_message())
    async with client.open_stream() as stream:
        getattr(client.session, method_name)(silently=True)
        assert await stream.read_all() == [] and not stream.has_ended
    response = await client.get()
    assert (response.status_code, response.json().get("status")) == expected


def test_chaos_is_deterministic_per_seed_and_can_be_cleared():
    async def run_scenario(seed):
        async with Simulator(seed=seed) as sim:
            client = SessionClient(sim, sim.session(), timeout=1)
            sim.faults.chaos(errors=0.2, rate_limits=0.1, drops=0.1, hangs=0.1)
            outcomes = []
            for _ in range(200):
                try:
                    outcomes.append((await client.send_for_status(build_message()), sim.requests[-1].accepted))
                except httpx.TransportError as error:
                    outcomes.append((type(error).__name__, sim.requests[-1].accepted))
            sim.faults.clear()
            assert {await client.send_for_status(build_message()) for _ in range(20)} == {200}
            return outcomes

    outcomes = run_with_virtual_clock(run_scenario, 1)
    assert outcomes == run_with_virtual_clock(run_scenario, 1) != run_with_virtual_clock(run_scenario, 2)
    failures = [500, 503, 529, "ReadTimeout", "RemoteProtocolError"]
    assert set(outcomes) == {
        (200, True),
        (429, False),
        *((failure, is_accepted) for failure in failures for is_accepted in (True, False)),
    }
    assert 80 < Counter(outcomes)[200, True] < 150


@run_in_simulator
async def test_chaos_affects_streams_and_answers(sim):
    client = start_session(sim, build_call_script("lookup"))
    sim.faults.chaos(stalls=1, swallows=1)
    async with client.open_stream():
        await client.send_and_collect(build_message())
        assert (
            sim.streams[0].stalled
            and await client.send_and_collect(build_result(get_only_call(client.session).id)) == []
        )
    async with client.open_stream():
        sim.faults.chaos(cuts=1)
        await sim.until(lambda: not sim.streams)
    async with client.open_stream():
        sim.faults.clear()
        await anyio.sleep(100)
        assert len(sim.streams) == 1
