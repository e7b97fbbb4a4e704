"""Transfer of sessions between replicas."""

import anyio
import pytest

from session_router import Done, events
from session_router._store.store import get_backend

from ..clocks import (
    virtual_time,  # noqa: F401
    wait_until,
)
from ..http.support import build_agent_message
from ..session.support import allow_all_calls, record_events, register_work_tool
from .support import (
    call_work_tool,
    collect_outcomes,
    echo_after_delay,
    echo_message,
    list_received_messages,
    request_confirmation,
    send_external_message,
)

pytestmark = pytest.mark.anyio


async def test_sessions_are_balanced_and_reassigned_within_two_seconds(sim, cluster):
    first = await cluster.start(park_after=1000)
    for _ in range(30):
        await first.add(sim.session(echo_message).id)
    await wait_until(lambda: len(sim.streams) == 30)
    second = await cluster.start(park_after=1000)
    third = await cluster.start(park_after=1000)
    await anyio.sleep(10)
    assert all(7 <= service.health().sessions <= 13 for service in (first, second, third))
    assert len({stream.session_id for stream in sim.streams}) == len(sim.streams) == 30
    await cluster.stop(first, wait=False)
    await anyio.sleep(2)
    assert [(replica.health().sessions, replica.health().attaching) for replica in (second, third)] == [
        (15, 0),
        (15, 0),
    ]


async def test_replicas_share_one_rate_limit(sim, cluster):
    services = [await cluster.start(reads_per_minute=120) for _ in range(3)]
    await anyio.sleep(1)
    for _ in range(90):
        await services[0].add(sim.session(echo_message).id)
    await anyio.sleep(59)
    assert 90 < len(sim.requests) <= 120


async def test_running_tool_finishes_on_the_old_owner_without_delaying_the_handover(sim, router, cluster):
    tool_runs = register_work_tool(router, seconds=8)
    sim_session = sim.session(call_work_tool)
    old_owner = await cluster.start()
    await old_owner.add(sim_session.id)
    await old_owner.send(sim_session.id, "Go")
    await wait_until(lambda: tool_runs)
    new_owner = await cluster.start()
    await cluster.stop(old_owner, wait=False)
    await wait_until(lambda: new_owner.health().sessions, 2)
    assert (await new_owner.wait(sim_session.id, 60)).text == "worked"
    assert len(tool_runs) == 1


async def test_slow_observers_resume_from_stored_progress(sim, router, cluster):
    async def emit_many_messages(agent):
        for number in range(200):
            await agent.say(str(number))

    observed = []
    outcomes = collect_outcomes(router)
    sim_session = sim.session(emit_many_messages)

    @router.on(events.AgentMessage)
    async def observe_slowly(event, ctx):
        observed.append(int(event.text))
        await anyio.sleep(0.1)

    service = await cluster.start()
    await service.add(sim_session.id)
    await service.send(sim_session.id, "Go")
    for min_count in (30, 90):
        await wait_until(lambda: len(observed) >= min_count)  # noqa: B023
        old_owner = service
        service = await cluster.start()
        await cluster.stop(old_owner)
    await service.wait(sim_session.id, 60)
    assert list(dict.fromkeys(observed)) == list(range(200)) and observed == sorted(observed)
    assert len(observed) <= 202  # one event was in flight at each handover
    assert [outcome.text for outcome in outcomes] == ["199"]


async def test_idle_handover_replays_nothing_even_to_a_new_observer(sim, router, cluster):
    async def run_primary(agent):
        await agent.say(await agent.delegate("helper", echo_message, agent.message))

    changes = []
    observed = record_events(router, "agent.message")
    outcomes = collect_outcomes(router)

    @router.on_thread
    async def record_change(change, ctx):
        changes.append(change)

    service = await cluster.start(follow=True)
    sim_session = sim.session(run_primary)
    await service.add(sim_session.id)
    await service.run(sim_session.id, "one", timeout=60)
    initial_counts = len(observed), len(changes), len(outcomes)
    await cluster.stop(service)
    newly_observed = record_events(router, "session.status_idle")
    service = await cluster.start(follow=True)
    await anyio.sleep(30)
    assert (len(observed), len(changes), len(outcomes)) == initial_counts and not newly_observed
    await service.run(sim_session.id, "two", timeout=60)
    assert [event.text for event in observed] == ["Echo one"] * 2 + ["Echo two"] * 2
    assert len(changes) == 2 * initial_counts[1] and len(outcomes) == 2


async def test_event_that_is_listed_late_is_not_skipped(sim, router, cluster):
    observed = record_events(router, "agent.message")
    sim_session = sim.session()
    old_owner = await cluster.start()
    await old_owner.add(sim_session.id)
    await wait_until(lambda: sim.streams)
    sim_session.emit(build_agent_message("late"), streamed=False, listed_after=2)
    await anyio.sleep(0.1)
    sim_session.emit(build_agent_message("prompt"))
    await wait_until(lambda: observed)
    await cluster.stop(old_owner)
    await cluster.start()
    await anyio.sleep(10)
    assert [event.text for event in observed] == ["prompt", "late"]


async def test_outcomes_of_turns_that_ended_without_an_owner_are_dispatched(sim, router, cluster):
    outcomes = collect_outcomes(router)
    sim_session = sim.session(echo_message)
    service = await cluster.start()
    await service.add(sim_session.id)
    await service.run(sim_session.id, "one", timeout=60)
    await cluster.stop(service)
    for text in ("two", "three"):
        await send_external_message(sim, sim_session, text)
        await anyio.sleep(5)
    service = await cluster.start()
    await service.run(sim_session.id, "four", timeout=60)
    assert [outcome.text for outcome in outcomes] == ["Echo one", "Echo two", "Echo three", "Echo four"]
    assert all(isinstance(outcome, Done) for outcome in outcomes)


async def test_queued_messages_keep_their_order_across_a_handover(sim, router, cluster):
    sim_session = sim.session(request_confirmation)
    old_owner = await cluster.start()
    await old_owner.add(sim_session.id)
    await old_owner.run(sim_session.id, "one", timeout=60)
    for text in ("two", "two", "three"):
        await old_owner.send(sim_session.id, text)
    await anyio.sleep(5)
    await cluster.stop(old_owner)
    allow_all_calls(router)
    new_owner = await cluster.start()
    await wait_until(lambda: len(list_received_messages(sim_session)) == 4)
    assert isinstance(await new_owner.wait(sim_session.id, 60), Done)
    assert list_received_messages(sim_session) == ["one", "two", "two", "three"]


@pytest.mark.parametrize("accepted", [True, False])
async def test_message_in_flight_at_a_handover_arrives_once(sim, cluster, accepted):
    sim_session = sim.session(echo_message)
    old_owner = await cluster.start()
    await old_owner.add(sim_session.id)
    await old_owner.run(sim_session.id, "yes", timeout=60)
    sim.faults.hang("POST */events", accepted=accepted)
    await old_owner.send(sim_session.id, "yes")
    await sim.until(lambda: len(sim.posts) == 2)
    new_owner = await cluster.start()
    await cluster.stop(old_owner)
    await new_owner.wait(sim_session.id, 60)
    await anyio.sleep(60)
    assert list_received_messages(sim_session) == ["yes", "yes"]


async def test_former_owner_does_not_retry_a_message(sim, cluster):
    sim_session = sim.session(echo_message)
    old_owner = await cluster.start()
    await old_owner.add(sim_session.id)
    sim.faults.fail("POST */events", 429, headers={"retry-after": "6"})
    await old_owner.send(sim_session.id, "once")
    await sim.until(lambda: sim.posts)
    await cluster.start()
    await cluster.stop(old_owner)
    await anyio.sleep(60)
    assert list_received_messages(sim_session) == ["once"]


async def test_session_with_a_running_tool_is_attached_first(sim, router, cluster):
    tool_runs = register_work_tool(router, seconds=100)
    old_owner = await cluster.start(park_after=1000, grace=0)
    sim_sessions = sorted((sim.session(call_work_tool) for _ in range(60)), key=lambda sim_session: sim_session.id)
    for sim_session in sim_sessions:
        await old_owner.add(sim_session.id)
    await old_owner.send(sim_sessions[30].id, "Go")
    await wait_until(lambda: tool_runs)
    await cluster.stop(old_owner)
    request_count = len(sim.requests)
    await cluster.start()
    await wait_until(lambda: len(sim.streams) == 60)
    assert any(sim_sessions[30].id in request.path for request in sim.requests[request_count : request_count + 16])


async def test_former_owner_does_not_post_a_result_for_an_answered_call(sim, router, cluster):
    tool_runs = register_work_tool(router, seconds=2)
    sim_session = sim.session(call_work_tool)
    old_owner = await cluster.start()
    await old_owner.add(sim_session.id)
    await old_owner.send(sim_session.id, "Go")
    (call_id,) = await wait_until(lambda: tool_runs)
    sim.faults.stall_streams()
    sim.faults.hang("GET */events", times=100)
    await cluster.stop(old_owner, wait=False)
    # Act as a new owner while the old one is paused: answer the call and erase its record.
    async with sim.client() as client:
        error_result = {"type": "user.custom_tool_result", "custom_tool_use_id": call_id, "is_error": True}
        await client.send_events(sim_session.id, [error_result])
        await get_backend(cluster.store).close_records(f"{client.base_url} {sim_session.id}", [call_id])
    await anyio.sleep(30)
    assert len(sim.posts) == 2


@pytest.mark.parametrize("is_external", [False, True])
@pytest.mark.parametrize("slow_handler", ["agent.message", "on_finish"])
async def test_undelivered_outcome_survives_the_next_message_and_a_handover(
    sim, router, cluster, slow_handler, is_external
):
    finished = []
    sim_session = sim.session(echo_message)

    @router.on("agent.message")
    async def observe_message(event, ctx):
        await anyio.sleep(4 if slow_handler == "agent.message" else 0)

    @router.on_finish
    async def record_outcome(outcome, ctx):
        await anyio.sleep(4 if slow_handler == "on_finish" else 0)
        finished.append(outcome.text)

    old_owner = await cluster.start(grace=0)
    await old_owner.add(sim_session.id)
    await old_owner.send(sim_session.id, "one")
    await anyio.sleep(1)
    await (send_external_message(sim, sim_session, "two") if is_external else old_owner.send(sim_session.id, "two"))
    await anyio.sleep(0.6)
    new_owner = await cluster.start()
    await cluster.stop(old_owner)
    await new_owner.wait(sim_session.id, 60)
    assert finished == ["Echo one", "Echo two"]


async def test_handover_adds_no_outcome_between_messages_that_shared_one(sim, router, cluster):
    outcomes = collect_outcomes(router)
    sim_session = sim.session(echo_after_delay)
    old_owner = await cluster.start()
    await old_owner.add(sim_session.id)
    await old_owner.send(sim_session.id, "one")
    await anyio.sleep(1)
    await old_owner.run(sim_session.id, "two", timeout=60)
    await cluster.stop(old_owner)
    await cluster.start()
    await anyio.sleep(30)
    assert [outcome.text for outcome in outcomes] == ["Echo two"]


async def test_tool_keeps_running_after_the_lease_expires(sim, router, cluster, monkeypatch):
    tool_runs = register_work_tool(router, seconds=60)
    service = await cluster.start()
    sim_session = sim.session(call_work_tool)
    await service.add(sim_session.id)
    await service.send(sim_session.id, "Go")
    await wait_until(lambda: tool_runs)
    with monkeypatch.context() as stalled:
        stalled.setattr(service._replica, "_run_heartbeat", anyio.sleep_forever)
        await wait_until(lambda: not service.health().ok)
    assert (await service.wait(sim_session.id, 120)).text == "worked"
    assert len(tool_runs) == 1


async def test_tool_with_an_expired_lease_is_cancelled_after_grace_at_shutdown(sim, router, cluster):
    tool_runs = register_work_tool(router, seconds=200)
    service = await cluster.start()
    sim_session = sim.session(call_work_tool)
    await service.add(sim_session.id)
    await service.send(sim_session.id, "Go")
    await wait_until(lambda: tool_runs)
    service._replica._stop_sessions()
    await anyio.sleep(20)
    with anyio.fail_after(15):
        await cluster.stop(service)
