"""The next owner of a session resumes from its checkpoint, and needs only more reads without one."""

from types import SimpleNamespace

import anyio
import attrs
import pytest

from session_router import Done, Schema

from ..clocks import (
    virtual_time,  # noqa: F401
    wait_until,
)
from ..session.support import (
    RUNNING,
    allow_all_calls,
    build_agent_message,
    build_custom_call,
    build_idle_event,
    build_user_message,
    record_events,
    register_work_tool,
)
from .support import collect_outcomes, echo_message, list_received_messages

pytestmark = pytest.mark.anyio

CHECKPOINTS = "session_router_checkpoints"
DIGESTS = "session_router_message_digests"


async def execute_sql(cluster, statement):
    def run_statement(tx):
        cursor = tx.execute(statement)
        return cursor.fetchall() if statement.startswith("SELECT") else None

    return await cluster.store.transact(Schema("test", []), run_statement)


def emit_filler(sim_session, event_count):
    for _ in range(event_count):
        sim_session.emit({"type": "span.model_request_end", "model_usage": {"output_tokens": 1}})


def emit_turn(sim_session, text, filler_count=0, trailing_count=0):
    sim_session.emit(build_user_message("Private question"))
    sim_session.emit(RUNNING)
    emit_filler(sim_session, filler_count)
    sim_session.emit(build_agent_message(text))
    emit_filler(sim_session, trailing_count)
    sim_session.emit(build_idle_event())


def create_old_session(sim, event_count, age):
    """Create a session with a turn of `event_count` events, and a short turn `age` seconds later."""
    sim_session = sim.session(echo_message)
    emit_turn(sim_session, "Zero", event_count)
    sim.advance_timestamps(age)
    emit_turn(sim_session, "One")
    return sim_session


async def wait_until_parked(service):
    await wait_until(lambda: service.health().sessions)
    await wait_until(lambda: not service.health().sessions)
    await anyio.sleep(1)


async def create_parked_session(sim, service, trailing_count=0):
    sim_session = sim.session(echo_message)
    emit_turn(sim_session, "Private reply", trailing_count=trailing_count)
    await service.add(sim_session.id)
    await wait_until_parked(service)
    return sim_session


@pytest.mark.parametrize("age", [0, 86400])
@pytest.mark.parametrize("event_count", [pytest.param(20_000, marks=pytest.mark.slow), 1100])
async def test_run_on_a_parked_session_does_not_list_its_history(sim, router, cluster, event_count, age):
    outcomes = collect_outcomes(router)
    service = await cluster.start(sweep_every=1000)
    sim_session = create_old_session(sim, event_count, age)
    await service.add(sim_session.id)
    await wait_until_parked(service)
    start_time = sim.now
    outcome = await service.run(sim_session.id, "Go", timeout=60)
    await anyio.sleep(17 - (sim.now - start_time))
    assert sim.count_reads(since=start_time) <= 5
    assert outcome.usage.output_tokens >= event_count
    assert [outcome.text for outcome in outcomes] == ["Zero", "One", "Echo Go"]


@pytest.mark.slow
@pytest.mark.parametrize("age", [0, 86400])
@pytest.mark.parametrize("is_killed", [False, True])
async def test_takeover_does_not_list_the_history(sim, router, cluster, is_killed, age):
    observed = record_events(router, "agent.message")
    first = await cluster.start(park_after=1000)
    sim_session = create_old_session(sim, 20_000, age)
    await first.add(sim_session.id)
    await first.wait(sim_session.id, 60)
    await anyio.sleep(1)
    await execute_sql(cluster, f"CREATE TABLE periodic AS SELECT * FROM {CHECKPOINTS}")
    await cluster.stop(first)
    if is_killed:  # a killed replica leaves only its periodic checkpoint
        await execute_sql(cluster, f"REPLACE INTO {CHECKPOINTS} SELECT * FROM periodic")
    start_time = sim.now
    second = await cluster.start(sweep_every=1000)
    assert (await second.wait(sim_session.id, 60)).text == "One"
    await anyio.sleep(17 - (sim.now - start_time))
    assert sim.count_reads(since=start_time) <= 5
    assert [event.text for event in observed] == ["Zero", "One"]


@pytest.mark.parametrize("trailing_count", [0, pytest.param(2500, marks=pytest.mark.slow)])
async def test_outcome_text_is_not_stored_and_is_recovered_from_the_history(sim, cluster, trailing_count):
    service = await cluster.start(sweep_every=1000)
    sim_session = await create_parked_session(sim, service, trailing_count=trailing_count)
    ((data,),) = await execute_sql(cluster, f"SELECT data FROM {CHECKPOINTS}")
    assert "Private" not in data
    await service.wake(sim_session.id)
    assert (await service.wait(sim_session.id, 60)).text == "Private reply"


@pytest.mark.parametrize(
    "statement",
    [
        "SELECT 1",
        f"DELETE FROM {CHECKPOINTS}",
        f"UPDATE {CHECKPOINTS} SET data = replace(data, 'end_turn', 'refusal')",
        pytest.param(f"UPDATE {CHECKPOINTS} SET version = version + 1", marks=pytest.mark.slow),
        pytest.param(f"DROP TABLE {CHECKPOINTS}", marks=pytest.mark.slow),
        pytest.param(f"DROP TABLE {DIGESTS}", marks=pytest.mark.slow),
    ],
)
async def test_turns_while_parked_are_dispatched_once_with_any_checkpoint(sim, router, cluster, statement):
    outcomes = collect_outcomes(router)
    observed = record_events(router, "agent.message")
    service = await cluster.start(sweep_every=1000, park_after=1)
    sim_session = await create_parked_session(sim, service)
    await execute_sql(cluster, statement)
    emit_turn(sim_session, "Two")
    emit_turn(sim_session, "Three")
    await service.run(sim_session.id, "Go", timeout=60)
    expected_texts = ["Private reply", "Two", "Three", "Echo Go"]
    assert [event.text for event in observed] == [outcome.text for outcome in outcomes] == expected_texts
    assert all(isinstance(outcome, Done) for outcome in outcomes)


async def test_checkpoint_covers_no_event_that_observers_have_not_handled(sim, router, cluster):
    handled_texts = []
    unblocked = anyio.Event()

    @router.on("agent.message")
    async def record_message(event, ctx):
        if event.text == "Two":
            await unblocked.wait()
        handled_texts.append(event.text)

    first = await cluster.start(grace=0)
    sim_session = sim.session()
    emit_turn(sim_session, "One")
    await first.add(sim_session.id)
    await first.wait(sim_session.id, 60)
    sim_session.emit(RUNNING)
    sim_session.emit(build_agent_message("Two"))
    await anyio.sleep(8)
    await cluster.stop(first)
    unblocked.set()
    await cluster.start()
    await wait_until(lambda: handled_texts == ["One", "Two"])


@pytest.mark.slow
@pytest.mark.parametrize("is_answered", [False, True])
async def test_an_old_call_runs_after_a_handover_unless_it_has_closed(sim, router, cluster, is_answered):
    first = await cluster.start()
    sim_session = sim.session()
    sim_session.emit(RUNNING)
    call = sim_session.emit(build_custom_call())
    emit_filler(sim_session, 3000)
    sim_session.emit(build_idle_event("requires_action", call))
    await first.add(sim_session.id)
    await anyio.sleep(10)
    await cluster.stop(first)
    assert await execute_sql(cluster, f"SELECT has_tool_input FROM {CHECKPOINTS}") == [(1,)]
    if is_answered:
        sim_session.emit({"type": "user.custom_tool_result", "custom_tool_use_id": call["id"], "content": []})
    tool_runs = register_work_tool(router)
    await cluster.start()
    await anyio.sleep(10)
    assert len(tool_runs) == (not is_answered)
    assert await execute_sql(cluster, f"SELECT has_tool_input FROM {CHECKPOINTS}") == [(0,)]


@pytest.mark.parametrize("permission", ["allow", pytest.param("ask", marks=pytest.mark.slow)])
async def test_restored_call_is_not_handled_if_its_answer_was_listed_late(sim, router, cluster, permission):
    sim.quirks = attrs.evolve(sim.quirks, page_size=150, refuse_late_answers=False)
    first = await cluster.start()
    sim_session = sim.session()
    sim_session.emit(RUNNING)
    call = sim_session.emit(build_custom_call(permission=permission))
    result = {"type": "user.custom_tool_result", "custom_tool_use_id": call["id"], "content": []}
    denial = {"type": "user.tool_confirmation", "tool_use_id": call["id"], "result": "deny"}
    sim_session.emit(denial if permission == "ask" else result, streamed=False, listed_after=5)
    emit_filler(sim_session, 600)
    await first.add(sim_session.id)
    await anyio.sleep(4)
    await cluster.stop(first)
    assert await execute_sql(cluster, f"SELECT has_tool_input FROM {CHECKPOINTS}") == [(1,)]
    await anyio.sleep(2)
    tool_runs = register_work_tool(router)
    allow_all_calls(router)
    await cluster.start()
    await anyio.sleep(5)
    assert tool_runs == []
    assert sim_session.received == []


async def test_checkpoint_omits_the_text_of_an_event_without_an_id(sim, cluster):
    service = await cluster.start(sweep_every=1000, park_after=1)
    sim_session = sim.session()
    sim_session.emit(build_agent_message("Private reply") | {"id": ""})
    emit_turn(sim_session, "One")
    await service.add(sim_session.id)
    await wait_until_parked(service)
    ((data,),) = await execute_sql(cluster, f"SELECT data FROM {CHECKPOINTS}")
    assert "Private" not in data


async def test_duplicate_count_includes_the_messages_before_the_checkpoint(sim, cluster):
    service = await cluster.start(sweep_every=1000, park_after=1)
    sim_session = sim.session(echo_message)
    for _ in range(40):
        emit_turn(sim_session, "Reply")
    await service.add(sim_session.id)
    await wait_until_parked(service)
    await service.run(sim_session.id, "Private question", timeout=60)
    assert await execute_sql(cluster, "SELECT alike FROM session_router_letters") == [(40,)]
    assert list_received_messages(sim_session) == ["Private question"]


async def test_streamed_event_is_not_repeated_if_it_is_listed_after_a_takeover_and_a_wake(sim, router, cluster):
    observed = record_events(router, "agent.message")
    first = await cluster.start(sweep_every=1000)
    sim_session = sim.session(echo_message)
    await first.add(sim_session.id)
    await anyio.sleep(1)
    sim_session.emit(build_agent_message("Late"), listed_after=100)
    emit_turn(sim_session, "One")
    await anyio.sleep(1)
    await cluster.stop(first)
    await execute_sql(cluster, f"DELETE FROM {CHECKPOINTS}")
    second = await cluster.start(sweep_every=1000, park_after=1)
    await wait_until_parked(second)
    await anyio.sleep(100)
    await second.run(sim_session.id, "Go", timeout=60)
    assert [event.text for event in observed] == ["Late", "One", "Echo Go"]


async def test_second_takeover_retains_the_keys_of_unlisted_events(sim, router, cluster, monkeypatch):
    clock = SimpleNamespace(time=lambda: 1.0)
    monkeypatch.setattr("session_router.service._replica.key_inheritance.time", clock)
    observed = record_events(router, "agent.message")
    sim_session = sim.session(echo_message)
    emit_turn(sim_session, "Covered")
    for text, listing_delay in [("Listed", 0), ("Late", 100)]:
        owner = await cluster.start(sweep_every=1000, park_after=1000)
        await owner.add(sim_session.id)
        await anyio.sleep(10)
        await execute_sql(cluster, f"CREATE TABLE saved_{text} AS SELECT * FROM {CHECKPOINTS}")
        sim_session.emit(build_agent_message(text), listed_after=listing_delay)
        await anyio.sleep(1)
        await cluster.stop(owner)
        await execute_sql(cluster, f"REPLACE INTO {CHECKPOINTS} SELECT * FROM saved_{text}")
    clock.time = lambda: 7200.0
    emit_filler(sim_session, 1)
    service = await cluster.start(sweep_every=1000, park_after=1)
    await wait_until_parked(service)
    await anyio.sleep(100)
    await service.run(sim_session.id, "Go", timeout=60)
    assert [event.text for event in observed] == ["Covered", "Listed", "Late", "Echo Go"]


async def test_takeover_loads_only_the_keys_after_its_checkpoint(sim, router, cluster):
    observed = record_events(router, "agent.message")
    first = await cluster.start(park_after=1000)
    sim_session = sim.session(echo_message)
    emit_turn(sim_session, "Covered")
    await first.add(sim_session.id)
    await anyio.sleep(20)
    await execute_sql(cluster, f"CREATE TABLE periodic AS SELECT * FROM {CHECKPOINTS}")
    # Invalid UTF-8 after each position, so that loading one of these rows would fail the attach.
    await execute_sql(cluster, "UPDATE session_router_seen SET names = substr(names, 1, 26) || CAST(x'ff' AS TEXT)")
    sim_session.emit(build_agent_message("Not covered"))
    await anyio.sleep(1)
    await cluster.stop(first)
    await execute_sql(cluster, f"REPLACE INTO {CHECKPOINTS} SELECT * FROM periodic")
    second = await cluster.start(sweep_every=1000)
    await second.run(sim_session.id, "Go", timeout=60)
    assert [event.text for event in observed] == ["Covered", "Not covered", "Echo Go"]


async def test_wake_reads_no_dispatched_keys(sim, router, cluster):
    outcomes = collect_outcomes(router)
    service = await cluster.start(sweep_every=1000, park_after=1)
    sim_session = await create_parked_session(sim, service)
    await execute_sql(cluster, "ALTER TABLE session_router_seen RENAME COLUMN names TO unreadable")
    await service.run(sim_session.id, "Go", timeout=60)
    assert [outcome.text for outcome in outcomes] == ["Private reply", "Echo Go"]


@pytest.mark.slow
@pytest.mark.parametrize("park_after", [1, 1000])
async def test_an_event_that_is_listed_after_the_wake_is_dispatched(sim, router, cluster, park_after):
    observed = record_events(router, "agent.message")
    first = await cluster.start(sweep_every=1000)
    sim_session = create_old_session(sim, 1100, age=86400)
    await first.add(sim_session.id)
    await wait_until_parked(first)
    await cluster.stop(first)
    second = await cluster.start(sweep_every=1000, park_after=park_after)
    sim_session.emit(build_agent_message("Late"), listed_after=2)
    assert (await second.run(sim_session.id, "Go", timeout=60)).text == "Echo Go"
    await anyio.sleep(21)
    assert [event.text for event in observed] == ["Zero", "One", "Echo Go", "Late"]


async def test_new_session_saves_no_checkpoint_in_its_first_seconds(sim, cluster):
    service = await cluster.start()
    session_id = sim.session(echo_message).id
    await service.add(session_id)
    await service.run(session_id, "Hello")
    await anyio.sleep(3)
    assert await execute_sql(cluster, f"SELECT 1 FROM {CHECKPOINTS}") == []
    await anyio.sleep(3)
    assert await execute_sql(cluster, f"SELECT 1 FROM {CHECKPOINTS}") == [(1,)]
