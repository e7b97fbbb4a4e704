"""A deferred call stays open in the store until it has an answer, passes its deadline or is cancelled."""

import math

import anyio
import pytest

from session_router import (
    Allow,
    Call,
    CallAnsweredError,
    CallCancelledError,
    CallExpiredError,
    Defer,
    DeferredCalls,
    Interrupted,
    Router,
    Schema,
    SessionError,
    Store,
    ToolError,
    UnknownCallError,
)

from ..clocks import (
    virtual_time,  # noqa: F401
    wait_until,
)
from ..store.virtual import inline_worker_threads  # noqa: F401
from .support import Cluster, call_work_tool
from .test_suspension import create_parked_session, virtual_store_clock  # noqa: F401

pytestmark = pytest.mark.anyio


@pytest.fixture
async def stored_cluster(sim, router, location):
    async with Store(location) as store, Cluster(sim, router, store) as cluster:
        yield cluster


def register_deferring_tool(router, defer=Defer(timeout=3600), *, delay=0, **options):  # noqa: B008
    """Register the tool `work`. Return the list that it appends each call's id to."""
    call_ids = []

    @router.tool(**options)
    async def work(call: Call, order: str = "", note: str = "") -> Defer:
        call_ids.append(call.id)
        await anyio.sleep(delay)
        return defer

    return call_ids


def list_results(sim_session):
    return [
        ("\n".join(block["text"] for block in event["content"]), event.get("is_error", False))
        for event in sim_session.received
        if event["type"] == "user.custom_tool_result"
    ]


async def start_session(sim, service, script=call_work_tool, **options):
    sim_session = sim.session(script, **options)
    await service.add(sim_session.id)
    await service.send(sim_session.id, "Go")
    await anyio.sleep(1)
    return sim_session


@pytest.mark.parametrize("idempotent", [False, True])
async def test_deferral_survives_a_deploy(sim, router, location, idempotent):
    call_ids = register_deferring_tool(router, idempotent=idempotent)
    async with Store(location) as store, Cluster(sim, router, store) as cluster:
        first = await cluster.start()
        sim_session = await start_session(sim, first)
        with anyio.fail_after(1):
            await cluster.stop(first)
        second = await cluster.start()
        await anyio.sleep(2)
        await second.answer_call(sim_session.id, call_ids[0], {"url": "a.mp4"})
        assert (await second.wait(sim_session.id, 2)).text == '{"url":"a.mp4"}'
        with pytest.raises(CallAnsweredError):
            await second.answer_call(sim_session.id, call_ids[0], "Again")
        with pytest.raises(UnknownCallError):
            await second.answer_call(sim_session.id, "sevt_other", "Done")
    assert len(call_ids) == len(list_results(sim_session)) == 1


async def test_first_answer_wins_before_the_tool_returns(sim, router, location):
    call_ids = register_deferring_tool(router, delay=3)
    async with Store(location) as store, Cluster(sim, router, store) as cluster:
        service = await cluster.start()
        sim_session = await start_session(sim, service)
        await service.answer_call(sim_session.id, call_ids[0], ToolError("No disk"))
        with pytest.raises(CallAnsweredError):
            await service.answer_call(sim_session.id, call_ids[0], "Second")
        await service.wait(sim_session.id, 3)
    assert list_results(sim_session) == [("No disk", True)]


async def test_parked_session_makes_no_request_until_it_is_answered(sim, router, cluster):
    call_ids = register_deferring_tool(router)
    service = await cluster.start(sweep_every=10**6)
    sim_session = await create_parked_session(sim, service, call_work_tool)
    request_count = len(sim.requests)
    await anyio.sleep(30)
    assert len(sim.requests) == request_count
    await DeferredCalls(cluster.store).answer_call(sim_session.id, call_ids[0], "Rendered")
    await wait_until(lambda: list_results(sim_session), 0.5)
    assert (await service.wait(sim_session.id, 10)).text == "Rendered"


@pytest.mark.usefixtures("virtual_store_clock")
@pytest.mark.parametrize("timeout", [3, 30], ids=["live", "parked"])
async def test_deadline_gives_an_error_result(sim, router, cluster, timeout):
    call_ids = register_deferring_tool(router, Defer(timeout=timeout), permission="ask")

    @router.approver
    async def allow_call(call, ctx):
        return Allow()

    async def call_with_confirmation(agent):
        await agent.call("work", {}, permission="ask")

    service = await cluster.start()
    sim_session = await start_session(sim, service, call_with_confirmation)
    await anyio.sleep(timeout - 1.1)
    assert bool(sim.streams) == (timeout == 3)
    assert not list_results(sim_session)
    await anyio.sleep(2)
    [(text, is_error)] = list_results(sim_session)
    assert is_error
    assert f"no result after {timeout} seconds" in text
    with pytest.raises(CallExpiredError):
        await service.answer_call(sim_session.id, call_ids[0], "Late")


@pytest.mark.parametrize("delay", [0, 14], ids=["live", "parked"])
@pytest.mark.slow
async def test_interrupt_cancels_the_deferral(sim, router, cluster, delay):
    call_ids = register_deferring_tool(router)
    service = await cluster.start()
    sim_session = await start_session(sim, service)
    await anyio.sleep(delay)
    async with service.watch(sim_session.id) as session:
        await session.interrupt()
    assert isinstance(await service.wait(sim_session.id, 10), Interrupted)
    assert not await service.list_deferred_calls()
    with pytest.raises(CallCancelledError):
        await service.answer_call(sim_session.id, call_ids[0], "Late")


async def test_answer_is_atomic_with_the_callers_transaction(sim, router, cluster):
    call_ids = register_deferring_tool(router)
    service = await cluster.start()
    sim_session = await start_session(sim, service)

    def answer_call(tx, result):
        DeferredCalls.answer_in_transaction(tx, sim_session.id, call_ids[0], result, by="ana", answer_id="1")
        if result == "Rolled back":
            raise KeyError
        return DeferredCalls.get_in_transaction(tx, sim_session.id, call_ids[0])

    with pytest.raises(KeyError):
        await cluster.store.transact(Schema("empty", []), lambda tx: answer_call(tx, "Rolled back"))
    for _ in range(2):
        deferred = await cluster.store.transact(Schema("empty", []), lambda tx: answer_call(tx, "Committed"))
    assert (deferred.status, deferred.by, deferred.call.input) == ("answered", "ana", {})
    assert (await service.wait(sim_session.id, 2)).text == "Committed"


async def test_deferred_call_frees_the_tool_queue_and_is_listed(sim, router, stored_cluster):
    cluster = stored_cluster
    call_ids = register_deferring_tool(router)

    async def make_three_calls(agent):
        await agent.gather(*(agent.call("work", {"order": str(index)}) for index in range(3)))

    service = await cluster.start()
    other_service = await cluster.start(name="other")
    sim_session = await start_session(sim, service, make_three_calls)
    await start_session(sim, service)
    first_page = await service.list_deferred_calls(sim_session.id, limit=2)
    second_page = await service.list_deferred_calls(sim_session.id, tool="work", after=first_page[-1].cursor)
    inputs = {deferred.call.id: deferred.call.input["order"] for deferred in first_page + second_page}
    assert (len(second_page), inputs) == (1, dict(zip(call_ids, "012", strict=False)))
    assert len(await service.list_deferred_calls()) == len(await DeferredCalls(cluster.store).list_calls()) == 4
    assert not await service.list_deferred_calls(tool="other")
    assert not await other_service.list_deferred_calls()


@pytest.mark.parametrize(
    ("answer", "expected_run_count", "expected_text"),
    [("Rendered", 1, "Rendered"), (ToolError("No disk"), 2, "No disk"), (None, 1, "outcome of this call is unknown")],
    ids=["result", "error", "interrupt"],
)
@pytest.mark.slow
async def test_business_key_covers_a_deferral(sim, router, location, answer, expected_run_count, expected_text):
    call_ids = register_deferring_tool(router, key="order", key_scope="store", key_lifetime=3600)

    async def call_for_order(agent):
        await agent.call("work", {"order": "A1"})

    async with Store(location) as store, Cluster(sim, router, store) as cluster:
        service = await cluster.start()
        first, duplicate = [await start_session(sim, service, call_for_order) for _ in range(2)]
        assert (await service.list_deferred_calls(duplicate.id))[0].duplicate_of == call_ids[0]
        if answer:
            await service.answer_call(first.id, call_ids[0], answer)
        else:
            async with service.watch(first.id) as session:
                await session.interrupt()
        await service.wait(duplicate.id, 5)
        later = await start_session(sim, service, call_for_order)
    assert expected_text in list_results(duplicate)[0][0]
    assert len(call_ids) == expected_run_count
    assert list_results(later) == ([] if expected_run_count == 2 else list_results(duplicate))


@pytest.mark.slow
async def test_handlers_see_a_deferral_with_changed_input_across_a_deploy(sim, router, cluster):
    register_deferring_tool(router)
    seen = []

    @router.approver(gate=True)
    async def change_input(call, ctx):
        return Allow(updated_input={"order": "B2"})

    @router.middleware
    async def record_result(item, ctx, call_next):
        if isinstance(result := await call_next(), Defer):
            seen.append(result.timeout)

    @router.auditor
    async def record_decision(record, ctx):
        seen.append((record.decision, record.delivered))

    @router.on_call_closed
    async def record_status(closed, ctx):
        seen.append((closed.status, closed.updated_input))

    @router.on_answer
    async def record_source(answered, ctx):
        sources.add(answered.by)

    sources = set()
    service = await cluster.start()
    sim_session = await start_session(sim, service)
    await cluster.stop(service)
    service = await cluster.start()
    [deferred] = await service.list_deferred_calls()
    await service.answer_call(sim_session.id, deferred.call.id, "Rendered", by="worker")
    await service.wait(sim_session.id, 10)
    assert deferred.call.input["order"] == "B2"
    assert "approved with changed input" in list_results(sim_session)[0][0]
    assert seen[:5] == [("allow", None), ("start", None), 3600, ("defer", None), ("result", None)]
    assert sorted(seen[5:], key=str) == [("completed", {"order": "B2"}), ("result", True)]
    assert "worker" in sources


@pytest.mark.usefixtures("virtual_store_clock")
@pytest.mark.parametrize(("is_interrupted", "expected_status"), [(True, "cancelled"), (False, "failed")])
@pytest.mark.slow
async def test_parked_call_is_reported_when_it_closes(sim, router, cluster, is_interrupted, expected_status):
    register_deferring_tool(router, Defer(timeout=30))
    statuses = []

    @router.on_call_closed
    async def record_status(closed, ctx):
        statuses.append(closed.status)

    service = await cluster.start(sweep_every=5)
    sim_session = await create_parked_session(sim, service, call_work_tool)
    if is_interrupted:
        async with sim.client() as client:
            await client.send_events(sim_session.id, [{"type": "user.interrupt"}])
    await service.wait(sim_session.id, 30)
    assert statuses == [expected_status]


@pytest.mark.parametrize("delay", [0, 3], ids=["deferred", "running"])
async def test_attach_answers_its_own_deferred_call(sim, router, delay):
    call_ids = register_deferring_tool(router, delay=delay)
    sim_session = sim.session(call_work_tool)
    async with sim.client() as client, router.attach(client, sim_session.id) as session:
        await session.send("Go")
        await anyio.sleep(1)
        await session.answer(call_ids[0], "Rendered")
        with pytest.raises(SessionError):
            await session.answer(call_ids[0], "Again")
        assert (await session.wait(5)).text == "Rendered"


async def test_later_attach_sends_the_answer_without_the_tool(sim, router, cluster):
    call_ids = register_deferring_tool(router)
    sim_session = sim.session(call_work_tool)
    async with sim.client() as client:
        async with router.attach(client, sim_session.id, store=cluster.store) as session:
            await session.send("Go")
            await anyio.sleep(1)
        await DeferredCalls(cluster.store).answer_call(sim_session.id, call_ids[0], "Rendered")
        async with Router().attach(client, sim_session.id, store=cluster.store) as session:
            assert (await session.wait(5)).text == "Rendered"


@pytest.mark.parametrize("options", [{"timeout": 0}, {"timeout": math.inf}, {"timeout": "9"}, {"on_message": "drop"}])
def test_invalid_defer_options_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Defer(**options)


async def test_invalid_answer_leaves_the_call_deferred(sim, router, cluster):
    call_ids = register_deferring_tool(router)
    service = await cluster.start()
    sim_session = await start_session(sim, service)
    for result in Allow(), Defer(), KeyError("order"), object():
        with pytest.raises(TypeError):
            await service.answer_call(sim_session.id, call_ids[0], result)
    with pytest.raises(ValueError, match="call_id"):
        await service.answer_call(sim_session.id, "\0", "Rendered")
    assert len(await service.list_deferred_calls()) == 1


@pytest.mark.usefixtures("virtual_store_clock")
@pytest.mark.slow
async def test_parked_subagent_call_meets_its_deadline(sim, router, cluster):
    register_deferring_tool(router, Defer(timeout=30))
    service = await cluster.start()
    sim_session = await create_parked_session(sim, service, lambda agent: agent.delegate("worker", call_work_tool))
    await wait_until(lambda: list_results(sim_session), 30 - 14 + 2)


@pytest.mark.slow
async def test_recover_hook_defers_a_call_whose_job_has_started(sim, router, cluster):
    async def find_job(call, ctx):
        return Defer(timeout=60)

    call_ids = register_deferring_tool(router, delay=1000, recover=find_job)
    service = await cluster.start(grace=0)
    sim_session = await start_session(sim, service)
    await cluster.stop(service)
    service = await cluster.start()
    await anyio.sleep(5)
    assert len(await service.list_deferred_calls()) == 1
    await service.answer_call(sim_session.id, call_ids[0], "Rendered")
    assert (await service.wait(sim_session.id, 10)).text == "Rendered"
    assert len(call_ids) == 1
