"""Typed output, messages, failed subagents and `on_finish` retries, across replicas, handovers and parking."""

import json

import anyio
import attrs
import msgspec
import pytest

from session_router import Done, LimitError, Router, Store, Unsatisfied, Usage
from session_router.service._storage import outcome_codec

from ..clocks import virtual_time, wait_until  # noqa: F401
from ..dispatch.test_finish_retries import register_failing_handler
from ..session.output_support import TOOL, Report, count_reminders, submit_report
from ..session.support import (
    RUNNING,
    build_agent_message,
    build_custom_call,
    build_idle_event,
    build_user_message,
    get_texts,
    record_errors,
)
from ..session.test_outcome_reports import EXPECTED_FAILURES, delegate_to_failing_subagents, describe_failures
from ..store.support import execute_sql as execute_sql_at
from .support import Cluster, collect_outcomes, echo_message, send_external_message
from .test_checkpoints import emit_filler, execute_sql, wait_until_parked

pytestmark = pytest.mark.anyio
with_output_type = pytest.mark.parametrize("router", [Report], indirect=True)


@pytest.fixture
def router(request):
    return Router(output_type=getattr(request, "param", None))


@with_output_type
async def test_every_replica_and_watcher_gets_the_typed_output(sim, router, cluster):
    first = await cluster.start()
    second = await cluster.start()
    sim_session = sim.session(submit_report, tools=router.tool_definitions())
    await first.add(sim_session.id)
    for service in (first, second):
        outcome = await service.run(sim_session.id, "Go", timeout=60, idempotency_key="delivery")
        assert (outcome.output, get_texts(outcome.messages)) == (Report("Go"), ["Submitted"])
    await anyio.sleep(60)
    await second.wake(sim_session.id)
    assert (await second.wait(sim_session.id, 60)).output == Report("Go")
    async with first.watch(sim_session.id) as session:
        assert (await session.wait(60)).output == Report("Go")
        assert (await session.run("Again", timeout=60)).output == Report("Again")


@with_output_type
@pytest.mark.slow
@pytest.mark.parametrize("is_finished_while_down", [False, True])
async def test_handover_recovers_the_output_and_messages_from_the_history(sim, router, cluster, is_finished_while_down):
    outcomes = collect_outcomes(router)

    async def script(agent):
        await agent.say("Private one")
        await agent.say("Private two")
        await agent.call(TOOL, {"title": "Private title"})
        emit_filler(sim_session, 1100)
        await agent.think(100)
        await agent.say("Three")

    first = await cluster.start()
    sim_session = sim.session(script, tools=router.tool_definitions())
    await first.add(sim_session.id)
    await first.send(sim_session.id, "Go")
    await anyio.sleep(50)
    await cluster.stop(first)
    [(data,)] = await execute_sql(cluster, "SELECT data FROM session_router_checkpoints")
    assert "Private" not in data
    if is_finished_while_down:
        await anyio.sleep(100)
        await send_external_message(sim, sim_session, "Next")
    await cluster.start()
    await wait_until(lambda: outcomes, 200)
    assert outcomes[0].output == Report("Private title")
    assert get_texts(outcomes[0].messages) == ["Private one", "Private two", "Three"]


@with_output_type
@pytest.mark.parametrize(
    "interval", [3, pytest.param(5.1, marks=pytest.mark.slow), pytest.param(7, marks=pytest.mark.slow)]
)
async def test_handovers_do_not_add_reminders(sim, router, cluster, interval):
    outcomes = collect_outcomes(router)
    service = await cluster.start()
    sim_session = sim.session(lambda agent: agent.think(5), tools=router.tool_definitions())
    await service.add(sim_session.id)
    await service.send(sim_session.id, "Go")
    for _ in range(6):
        await anyio.sleep(interval)
        await cluster.stop(service)
        service = await cluster.start()
    assert isinstance(await service.wait(sim_session.id, 200), Unsatisfied)
    assert (count_reminders(sim_session), [type(outcome) for outcome in outcomes]) == (2, [Unsatisfied])


async def test_each_replayed_outcome_has_its_own_messages_and_failures(sim, router, cluster):
    outcomes = collect_outcomes(router)
    sim_session = sim.session(delegate_to_failing_subagents)
    for text in ("Go", "Again"):
        await send_external_message(sim, sim_session, text)
        await anyio.sleep(10)
    service = await cluster.start()
    await service.add(sim_session.id)
    await service.wait(sim_session.id, 60)
    assert [get_texts(outcome.messages) for outcome in outcomes] == [["Summary"], ["Summary"]]
    assert [describe_failures(outcome) for outcome in outcomes] == [EXPECTED_FAILURES, []]


async def test_failed_threads_survive_parking(sim, cluster):
    service = await cluster.start()
    sim_session = sim.session(delegate_to_failing_subagents)
    await service.add(sim_session.id)
    assert describe_failures(await service.run(sim_session.id, "Go", timeout=60)) == EXPECTED_FAILURES
    await wait_until_parked(service)
    await service.wake(sim_session.id)
    assert describe_failures(await service.wait(sim_session.id, 60)) == EXPECTED_FAILURES


@pytest.mark.slow
async def test_waking_after_a_long_turn_lists_none_of_its_messages(sim, cluster):
    service = await cluster.start(sweep_every=1000)
    sim_session = sim.session(echo_message)
    messages = [build_agent_message(str(index)) for index in range(1200)]
    for event in (build_user_message("Go"), RUNNING, *messages, build_idle_event()):
        sim_session.emit(event)
    await service.add(sim_session.id)
    await wait_until_parked(service)
    request_count = len(sim.requests)
    await service.wake(sim_session.id)
    assert get_texts((await service.wait(sim_session.id, 60)).messages) == [str(index) for index in range(1200)]
    assert len((await service.run(sim_session.id, "Next", timeout=60)).messages) == 1
    assert not any("types[]" in request.query for request in sim.requests[request_count:])


def test_stored_outcomes_are_readable_in_both_directions():
    @attrs.frozen
    class EarlierDone:
        text: str
        usage: Usage

    outcome = Done(text="Hi", output=Report("Q3"), output_input={"title": "Q3"})
    fields = json.loads(outcome_codec.encode_result(outcome))
    assert (fields["kind"], msgspec.convert(fields, EarlierDone).text) == ("Done", "Hi")
    earlier_json = json.dumps({"kind": "Done", **msgspec.to_builtins(EarlierDone("Hi", Usage()))})
    assert outcome_codec.decode_result(earlier_json) == Done(text="Hi")


@with_output_type
async def test_attempts_are_counted_across_restarts(sim, router, cluster):
    attempts = register_failing_handler(router, 100, 6)
    errors = record_errors(router)
    service = await cluster.start()
    sim_session = sim.session(submit_report, tools=router.tool_definitions())
    await service.add(sim_session.id)
    await service.run(sim_session.id, "A", timeout=60)
    await service.run(sim_session.id, "B", timeout=60)
    for _ in range(5):
        await cluster.stop(service)
        service = await cluster.start()
        await anyio.sleep(9)
    await anyio.sleep(100)
    assert len(errors) == 2
    assert [outcome.output.title for outcome in attempts] == ["A"] * 6 + ["B"] * 6
    assert get_texts(attempts[-1].messages) == ["Submitted"]
    assert await execute_sql(cluster, "SELECT outcome FROM session_router_finish_deliveries") == [(None,), (None,)]


async def test_attempts_that_handovers_interrupt_are_counted(sim, router, cluster):
    attempts = []
    errors = record_errors(router)

    @router.on_finish(max_attempts=2)
    async def hang_forever(outcome, ctx):
        attempts.append(outcome)
        await anyio.sleep_forever()

    service = await cluster.start()
    sim_session = sim.session(echo_message)
    await service.add(sim_session.id)
    await service.send(sim_session.id, "A")
    for _ in range(3):
        await anyio.sleep(30)
        await cluster.stop(service)
        service = await cluster.start()
    await service.wait(sim_session.id, 60)
    assert (len(attempts), [type(error) for error in errors]) == (2, [LimitError])


@pytest.mark.slow
@pytest.mark.parametrize("is_archived", [False, True])
async def test_session_is_released_only_after_its_retries(sim, router, cluster, is_archived):
    attempts = register_failing_handler(router, 8, 10)
    service = await cluster.start(park_after=0)
    sim_session = sim.session(echo_message)
    await service.add(sim_session.id)
    await service.run(sim_session.id, "A", timeout=60)
    if is_archived:
        async with sim.client() as client:
            await client.archive_session(sim_session.id)
    await wait_until(lambda: not service.health().sessions, 300)
    assert [type(outcome) for outcome in attempts[:9]] == [Done] * 9


@pytest.mark.slow
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("location", ["sqlite", "postgresql"], indirect=True)
@with_output_type
async def test_retries_resume_on_each_database(sim, router, location):
    attempts = register_failing_handler(router, 2, 5)
    sim_session = sim.session(submit_report, tools=router.tool_definitions())
    async with Store(location) as store, Cluster(sim, router, store, poll=0.05) as cluster:
        service = await cluster.start()
        await service.add(sim_session.id)
        await service.run(sim_session.id, "A", timeout=30)
        await cluster.stop(service)
        service = await cluster.start()
        query = "SELECT attempt_count, outcome FROM session_router_finish_deliveries"
        await wait_until(lambda: execute_sql_at(location, query) == [(3, None)], 30)
        assert [outcome.output for outcome in attempts] == [Report("A")] * 3
        await service.remove(sim_session.id)
        await wait_until(lambda: not execute_sql_at(location, query), 30)


@with_output_type
@pytest.mark.slow
@pytest.mark.parametrize(
    ("listing_delay", "expected_texts"), [(30, [["Early", "Late"], []]), (100, [["Late"], ["Early"]])]
)
async def test_message_that_is_not_listable_at_a_handover_is_reported(
    sim, router, cluster, listing_delay, expected_texts
):
    outcomes = collect_outcomes(router)

    async def script(agent):
        if agent.message != "Go":
            await agent.call(TOOL, {"title": "Next"})
            return
        sim_session.emit(build_agent_message("Early"), listed_after=listing_delay)
        sim_session.emit(build_custom_call(TOOL, "allow", input={"title": "First"}), listed_after=30)
        await agent.think(60)
        await agent.say("Late")

    first = await cluster.start()
    sim_session = sim.session(script, tools=router.tool_definitions())
    await first.add(sim_session.id)
    await first.send(sim_session.id, "Go")
    await anyio.sleep(2)
    await cluster.stop(first)
    second = await cluster.start()
    await anyio.sleep(120)
    await second.run(sim_session.id, "Next", timeout=60)
    assert [outcome.output for outcome in outcomes] == [Report("First"), Report("Next")]
    assert [get_texts(outcome.messages) for outcome in outcomes] == expected_texts
