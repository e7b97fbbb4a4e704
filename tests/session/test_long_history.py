"""The reads, round trips and memory that a long history costs, and the backstops for events that are listed late."""

from collections import Counter
from datetime import datetime, timedelta

import anyio
import attrs
import httpx
import pytest

from session_router import Done
from session_router._core import deduplicator
from session_router.testing import Simulator

from .support import (
    RUNNING,
    allow_all_calls,
    build_agent_message,
    build_builtin_call,
    build_custom_call,
    build_idle_event,
    create_blocked_session,
    cross_post,
    get_texts,
    record_events,
    register_work_tool,
)

pytestmark = pytest.mark.anyio

PAGE_SIZE = 150
LONG_EVENT_COUNT = 4 * PAGE_SIZE


@pytest.fixture(autouse=True)
def small_pages(sim):
    sim.quirks = attrs.evolve(sim.quirks, page_size=PAGE_SIZE)


@pytest.fixture
def small_key_window(monkeypatch):
    monkeypatch.setattr(deduplicator, "_MIN_RETAINED_KEYS", 100)
    monkeypatch.setattr(deduplicator, "_EVICTION_BATCH_SIZE", 50)


def emit_messages(sim_session, count=LONG_EVENT_COUNT, **options):
    return [sim_session.emit(build_agent_message(str(index)), **options) for index in range(count)]


def backdate_event(event, reference_event, seconds):
    timestamp = datetime.fromisoformat(reference_event["processed_at"]) - timedelta(seconds=seconds)
    return event | {"processed_at": timestamp.isoformat()}


@pytest.mark.parametrize(
    ("event_count", "page_size"),
    [(100, 1000), (LONG_EVENT_COUNT, PAGE_SIZE), pytest.param(20_000, 1000, marks=pytest.mark.slow)],
)
async def test_attach_and_reconnect_reads_do_not_depend_on_history_length(sim, client, router, event_count, page_size):
    sim.quirks = attrs.evolve(sim.quirks, page_size=page_size)
    sim_session = sim.session()
    sim_session.emit(RUNNING)
    emit_messages(sim_session, event_count - 1)
    async with router.attach(client, sim_session.id):
        await anyio.sleep(17)
        assert sim.count_reads() == -(-event_count // page_size) + 5
        start_time = sim.now
        sim.faults.cut_streams()
        await anyio.sleep(17)
        assert sim.count_reads(since=start_time) == 5


@pytest.mark.parametrize(("is_child_call", "expected_round_trips"), [(False, 3), (True, 4)])
async def test_round_trips_until_a_pending_call_is_confirmed(router, is_child_call, expected_round_trips):
    allow_all_calls(router)
    async with Simulator(latency=0.2) as sim, sim.client() as client:
        if is_child_call:
            sim_session = sim.session()
            cross_post(sim_session, sim_session.add_thread("worker"), build_builtin_call())
        else:
            sim_session = create_blocked_session(sim)
            sim_session.announce(sim_session.primary, "running")  # identifies the primary thread
        start_time = sim.now
        async with router.attach(client, sim_session.id):
            await sim.until(lambda: sim_session.received)
            assert sim.now - start_time == pytest.approx(0.2 * expected_round_trips - 0.1, abs=0.05)


async def test_outcome_of_own_message_does_not_wait_for_the_second_listing(sim, client, router):
    sim_session = sim.session()
    sim_session.emit(build_idle_event())
    async with router.attach(client, sim_session.id, replay=True) as session:
        await session.send("Go")
        sim_session.emit(RUNNING)
        sim_session.emit(build_idle_event())
        assert isinstance(await session.wait(timeout=0.5), Done)


class OrderIgnoringTransport(httpx.AsyncBaseTransport):
    def __init__(self, sim):
        self._sim = sim

    async def handle_async_request(self, request):
        request.url = request.url.copy_remove_param("order")
        return await self._sim.transport.handle_async_request(request)


@pytest.mark.parametrize("is_order_ignored", [False, True])
async def test_gap_of_several_pages_is_delivered_in_order(sim, router, is_order_ignored):
    observed = record_events(router, "agent.message")
    sim_session = sim.session()
    emit_messages(sim_session)
    transport = OrderIgnoringTransport(sim) if is_order_ignored else sim.transport
    async with sim.client(transport=transport) as client, router.attach(client, sim_session.id):
        sim.faults.cut_streams()
        missed_events = emit_messages(sim_session, 2 * PAGE_SIZE, streamed=False)
        await anyio.sleep(1)
    assert [event.id for event in observed] == [event["id"] for event in missed_events]


@pytest.mark.parametrize(("backdated_seconds", "listed_after"), [(3000, 0), (1, 3500)])
async def test_late_listed_event_is_delivered_once(sim, client, router, backdated_seconds, listed_after):
    observed = record_events(router, "agent.message")
    sim_session = sim.session()
    first_event, *_ = emit_messages(sim_session)
    sim_session.emit(build_idle_event())
    async with router.attach(client, sim_session.id):
        await anyio.sleep(30)
        sim.faults.cut_streams()
        late_event = backdate_event(build_agent_message("Late"), first_event, backdated_seconds)
        sim_session.emit(late_event, streamed=False, listed_after=listed_after)
        await anyio.sleep(3630 if listed_after else 30)
    assert get_texts(observed) == ["Late"]


@pytest.mark.parametrize("is_evicted", [False, True])
async def test_old_call_is_found_when_an_idle_event_names_it(sim, client, router, request, is_evicted):
    if is_evicted:
        request.getfixturevalue("small_key_window")
    started_call_ids = register_work_tool(router)
    sim_session = sim.session()
    first_event, *_ = emit_messages(sim_session)
    async with router.attach(client, sim_session.id):
        call = sim_session.emit(backdate_event(build_custom_call(), first_event, 86_400), streamed=False)
        sim_session.emit(build_idle_event("requires_action", call))
        await anyio.sleep(10)
    assert started_call_ids == [call["id"]]


async def test_late_listed_denial_of_an_old_call_prevents_the_tool_from_running(sim, client, router):
    sim.quirks = attrs.evolve(sim.quirks, refuse_late_answers=False)
    started_call_ids = register_work_tool(router)
    allow_all_calls(router)
    sim_session = sim.session()
    call = sim_session.emit(build_custom_call(permission="ask"))
    sim_session.emit({"type": "user.tool_confirmation", "tool_use_id": call["id"], "result": "deny"}, listed_after=2)
    emit_messages(sim_session)
    async with router.attach(client, sim_session.id):
        await anyio.sleep(30)
    assert started_call_ids == []


@pytest.mark.usefixtures("small_key_window")
async def test_evicted_events_are_not_dispatched_or_applied_again(sim, client, router):
    observed = record_events(router)
    started_call_ids = register_work_tool(router)
    sim_session = sim.session()
    async with router.attach(client, sim_session.id) as session:
        call = sim_session.emit(build_custom_call())
        await sim.until(lambda: sim_session.received)
        emit_messages(sim_session)
        await anyio.sleep(1)
        sim_session.emit(build_idle_event("requires_action", call))  # stale, and causes a full listing
        await anyio.sleep(30)
        assert not session.open_calls
    assert started_call_ids == [call["id"]]
    assert len(sim_session.received) == 1
    assert set(Counter(event.id for event in observed).values()) == {1}


@pytest.mark.usefixtures("small_key_window")
async def test_child_listing_does_not_repeat_events_that_were_evicted_from_the_primary(sim, client, router):
    observed = record_events(router)
    sim_session = sim.session()
    child = sim_session.add_thread("worker")
    sim_session.announce(child, "running")
    call = cross_post(sim_session, child, build_builtin_call())
    cross_post(sim_session, child, {"type": "agent.tool_result", "tool_use_id": call["id"]})
    error = {"type": "unknown_error", "message": "Failed", "retry_status": {"type": "retrying"}}
    sim_session.emit({"type": "session.error", "error": error}, to=[child, sim_session.primary])
    confirmation = {"type": "user.tool_confirmation", "tool_use_id": call["id"], "result": "allow"}
    uncopied_answer = sim_session.emit(confirmation, to=child)
    sim_session.emit(build_agent_message("Only on the child"), to=child)
    emit_messages(sim_session)
    async with router.attach(client, sim_session.id, replay=True, follow=True):
        await anyio.sleep(30)
    assert set(Counter(event.id for event in observed).values()) == {1}
    assert any(event.type == "agent.message" and event.text == "Only on the child" for event in observed)
    assert uncopied_answer["id"] in {event.id for event in observed}
