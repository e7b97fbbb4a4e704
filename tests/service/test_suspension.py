"""A session that waits only on suspended handlers is parked, and wakes on a wake key or a deadline."""

import time

import anyio
import pytest

from session_handlers import Inbox
from session_router import Allow, Deny, Escalate, Router, Schema, Store, WiringError
from session_router._store import databases

from ..clocks import (
    virtual_time,  # noqa: F401
    wait_until,
)
from ..session.support import register_work_tool
from ..store.virtual import inline_worker_threads  # noqa: F401
from .support import Cluster, call_work_tool, echo_message, list_received_messages, request_confirmation

pytestmark = pytest.mark.anyio

EMPTY_SCHEMA = Schema("empty", [])


@pytest.fixture
async def virtual_store_clock(anyio_backend, monkeypatch):
    """Make SQLite's clock and `time.time` follow the event loop's."""
    offset = time.time() - anyio.current_time()
    execute = databases.SQLite.execute
    with monkeypatch.context() as patch:
        patch.setattr("session_router._dispatch.approval.time", clock := type("Clock", (), {}))
        patch.setattr("session_router._dispatch.saved_escalation.time", clock)
        clock.time = lambda: offset + anyio.current_time()
        patch.setattr(
            databases.SQLite,
            "execute",
            lambda db, sql, values=(): execute(db, sql.replace("{now}", repr(clock.time())), values),
        )
        yield


def register_escalating_gate(router, timeout=900, later_decision=None):
    """Return the ids of the calls that the gate receives. From its second run, it returns any `later_decision`."""
    call_ids = []

    @router.approver(gate=True)
    async def escalate_call(call, ctx):
        call_ids.append(call.id)
        return later_decision if later_decision and len(call_ids) > 1 else Escalate("Review", timeout=timeout)

    return call_ids


async def create_parked_session(sim, service, script=request_confirmation):
    sim_session = sim.session(script)
    await service.add(sim_session.id)
    await service.send(sim_session.id, "Go")
    await anyio.sleep(14)
    assert not sim.streams
    return sim_session


async def start_inbox_service(router, cluster, **options):
    """Return a service that includes an inbox, and a separate inbox that shares only the store."""
    router.include(Inbox())
    return await cluster.start(name="shop", poll=0.5, **options), Inbox(cluster.store, name="shop")


async def test_waiting_sessions_cost_only_the_sweep(sim, router, cluster):
    call_ids = register_escalating_gate(router)
    service, _ = await start_inbox_service(router, cluster)
    for _ in range(10):
        sim_session = sim.session(request_confirmation)
        await service.add(sim_session.id)
        await service.send(sim_session.id, "Go")
    await anyio.sleep(20)
    start_time = sim.now
    await anyio.sleep(60)
    assert not sim.streams
    assert sim.count_reads(since=start_time) == 1
    assert len(call_ids) == 10


@pytest.mark.parametrize("is_allowed", [True, False])
async def test_answer_is_sent_within_2_seconds_after_a_restart(sim, router, location, is_allowed):
    register_escalating_gate(router)
    async with Store(location) as store, Cluster(sim, router, store) as cluster:
        service, _ = await start_inbox_service(router, cluster)
        sim_session = await create_parked_session(sim, service)
        await cluster.stop(service)
        service = await cluster.start(name="shop")
        await anyio.sleep(1)
        assert not sim.streams
        inbox = Inbox(store if location == ":memory:" else location, name="shop")
        (request,) = await inbox.pending()
        await (inbox.allow if is_allowed else inbox.deny)(request.id, by="ana")
        await wait_until(lambda: not sim_session.open_calls, 2)
        assert (await service.wait(sim_session.id, 10)).text == ("Allowed" if is_allowed else "Denied")


@pytest.mark.usefixtures("virtual_store_clock")
async def test_wakes_do_not_extend_the_deadline(sim, router, cluster):
    register_escalating_gate(router, timeout=50)
    service, _ = await start_inbox_service(router, cluster)
    start_time = anyio.current_time()
    sim_session = await create_parked_session(sim, service)
    await service.wake(sim_session.id)
    await anyio.sleep_until(start_time + 47)
    assert sim_session.open_calls
    assert not sim.streams
    assert (await service.wait(sim_session.id, 10)).text == "Denied"
    assert anyio.current_time() - start_time < 53


async def test_approver_that_now_allows_cannot_override_a_denial(sim, router, cluster):
    tool_runs = register_work_tool(router)
    register_escalating_gate(router, later_decision=Allow())
    service, inbox = await start_inbox_service(router, cluster)
    sim_session = await create_parked_session(sim, service, call_work_tool)
    (request,) = await inbox.pending()
    await inbox.deny(request.id, "Too risky", by="ana")
    assert "Too risky" in (await service.wait(sim_session.id, 10)).text
    assert not tool_runs


async def test_approver_that_now_denies_overrides_an_allow(sim, router, cluster):
    register_escalating_gate(router, later_decision=Deny())
    service, inbox = await start_inbox_service(router, cluster)
    sim_session = await create_parked_session(sim, service)
    (request,) = await inbox.pending()
    await inbox.allow(request.id, by="ana")
    assert (await service.wait(sim_session.id, 10)).text == "Denied"


async def test_run_and_send_wait_for_the_answer(sim, router, cluster):
    tool_runs = register_work_tool(router)
    register_escalating_gate(router)
    service, inbox = await start_inbox_service(router, cluster)

    async def call_tool_in_first_turn(agent):
        await (call_work_tool if agent.message == "First" else echo_message)(agent)

    sim_session = sim.session(call_tool_in_first_turn)
    await service.add(sim_session.id)

    async def allow_when_parked():
        await anyio.sleep(20)
        assert not sim.streams
        await service.send(sim_session.id, "Second")
        await anyio.sleep(5)
        assert list_received_messages(sim_session) == ["First"]
        (request,) = await inbox.pending()
        await inbox.allow(request.id, by="ana")

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(allow_when_parked)
        await service.run(sim_session.id, "First", timeout=40)
    assert len(tool_runs) == 1
    await wait_until(lambda: list_received_messages(sim_session) == ["First", "Second"], 5)


@pytest.mark.parametrize("action", ["interrupt", "archive", "delete"])
async def test_call_that_closes_while_parked_is_withdrawn(sim, router, cluster, action):
    register_escalating_gate(router)
    service, inbox = await start_inbox_service(router, cluster, sweep_every=20)
    sim_session = await create_parked_session(sim, service)
    (request,) = await inbox.pending()
    if action == "interrupt":
        async with sim.client() as client:
            await client.send_events(sim_session.id, [{"type": "user.interrupt"}])
    else:
        getattr(sim_session, action)()
    await anyio.sleep(12)
    assert (await inbox.get(request.id)).state == "withdrawn"


async def test_request_reopens_when_a_missing_session_returns(sim, router, cluster):
    register_escalating_gate(router)
    service, inbox = await start_inbox_service(router, cluster, sweep_every=20)
    sim_session = await create_parked_session(sim, service)
    (request,) = await inbox.pending()
    await cluster.stop(service)
    fault_end_time = sim.now + 10
    sim.faults.fail(lambda request: sim.now < fault_end_time, 404, times=100)
    service = await cluster.start(name="shop", sweep_every=20)  # as with the API key of another workspace
    await service.wake(sim_session.id)
    await anyio.sleep(10)
    assert not await inbox.pending()
    await anyio.sleep(20)
    assert [pending.id for pending in await inbox.pending()] == [request.id]


async def test_undeclared_escalation_handler_keeps_the_session_live(sim, router, cluster):
    register_escalating_gate(router)

    @router.escalation
    async def wait_forever(call, escalate, ctx):
        await anyio.sleep_forever()

    service = await cluster.start()
    sim_session = sim.session(request_confirmation)
    await service.add(sim_session.id)
    await service.send(sim_session.id, "Go")
    await anyio.sleep(20)
    assert sim.streams


@pytest.mark.usefixtures("virtual_store_clock")
async def test_key_that_is_fired_before_parking_wakes_once_and_the_timeout_applies(sim, router, cluster):
    register_escalating_gate(router, timeout=50)
    start_times = []

    @router.escalation
    async def wait_for_key(call, escalate, ctx):
        start_times.append(anyio.current_time())
        if len(start_times) == 1:
            await ctx.store.transact(EMPTY_SCHEMA, lambda tx: tx.fire_wake_key(ctx.origin, "job"))
        with ctx.suspend_handler("job"):
            await anyio.sleep_forever()

    service = await cluster.start()
    sim_session = sim.session(request_confirmation)
    await service.add(sim_session.id)
    assert (await service.run(sim_session.id, "Go", timeout=60)).text == "Denied"
    assert [round(start_time - start_times[0], -1) for start_time in start_times] == [0, 10, 50]


async def test_session_stays_live_beside_a_replica_of_an_earlier_release(sim, router, cluster):
    register_escalating_gate(router)
    service, _ = await start_inbox_service(router, cluster)
    sim_session = sim.session(request_confirmation)
    await service.add(sim_session.id)
    await service.send(sim_session.id, "Go")
    await anyio.sleep(1)
    insert = "INSERT INTO session_router_replicas SELECT '0a', service, 1e12, 1e12 FROM session_router_replicas"
    await cluster.store.transact(EMPTY_SCHEMA, lambda tx: tx.execute(insert))
    await anyio.sleep(20)
    assert sim.streams


async def test_suspend_handler_rejects_other_handlers_and_invalid_arguments(sim):
    router = Router()
    contexts = []

    @router.on_attach
    async def record_context(ctx):
        contexts.append(ctx)

    async with sim.client() as client, router.attach(client, sim.session().id):
        with pytest.raises(WiringError, match="escalation"):
            contexts[0].suspend_handler("job")
        with pytest.raises(ValueError, match="wake_key"):
            contexts[0].suspend_handler("")
        with pytest.raises(ValueError, match="timeout"):
            contexts[0].suspend_handler("job", timeout=-1)
