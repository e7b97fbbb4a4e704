"""The public methods of `Service`, on the session's owner and on other replicas."""

import anyio
import attrs
import pytest

from session_handlers import Inbox
from session_router import (
    Allow,
    Blocked,
    BudgetReached,
    ConfigurationError,
    Context,
    Done,
    Escalate,
    Failed,
    Service,
    SessionError,
    Terminated,
    WiringError,
    events,
)

from ..clocks import (
    virtual_time,  # noqa: F401
    wait_until,
)
from ..session.support import record_events, register_work_tool
from .support import (
    call_work_tool,
    collect_outcomes,
    echo_message,
    list_received_messages,
    request_confirmation,
)

pytestmark = pytest.mark.anyio


async def start_owner_and_peer(cluster, sim_session):
    owner = await cluster.start()
    await owner.add(sim_session.id)
    await wait_until(lambda: owner.health().sessions)
    return owner, await cluster.start()


async def test_non_owner_runs_a_turn_without_opening_a_stream(sim, router, cluster):
    tool_runs = register_work_tool(router)
    sim_session = sim.session(call_work_tool)
    _, peer = await start_owner_and_peer(cluster, sim_session)
    outcome = await peer.run(sim_session.id, "Go", timeout=60)
    assert isinstance(outcome, Done) and outcome.text == "worked" and outcome.usage.output_tokens
    assert len(tool_runs) == 1 and peer.health().sessions == 0
    assert sum(request.path.endswith("/stream") for request in sim.requests) == 1


async def test_each_run_gets_the_outcome_of_its_own_message_after_observers(sim, router, cluster):
    observed = []
    sim_session = sim.session(echo_message)

    @router.on(events.AgentMessage)
    async def observe_slowly(event, ctx):
        await anyio.sleep(3)
        observed.append(event.text)

    _, peer = await start_owner_and_peer(cluster, sim_session)
    for text, delay in [("one", 0), ("two", 100), ("three", 0)]:
        assert (await peer.run(sim_session.id, text, timeout=60)).text == f"Echo {text}" == observed[-1]
        await anyio.sleep(delay)


async def test_blocked_calls_are_read_and_answered_from_another_replica(sim, cluster):
    sim_session = sim.session(request_confirmation)
    _, peer = await start_owner_and_peer(cluster, sim_session)
    blocked = await peer.run(sim_session.id, "Go", timeout=60)
    assert isinstance(blocked, Blocked)
    async with peer.watch(sim_session.id) as session:
        assert session.open_calls == blocked.calls and session.primary.state == "requires_action"
        await session.answer(blocked.calls[0], Allow())
    assert (await peer.wait(sim_session.id, 60)).text == "Allowed"


async def test_events_iterator_runs_no_handler(sim, router, cluster):
    tool_runs = register_work_tool(router, seconds=5)
    agent_messages = record_events(router, "agent.message")
    sim_session = sim.session(call_work_tool)
    _, peer = await start_owner_and_peer(cluster, sim_session)
    async with peer.events(sim_session.id, "agent.message") as event_stream:
        await peer.send(sim_session.id, "Go")
        assert (await anext(event_stream)).text == "worked"
    await peer.wait(sim_session.id, 60)
    assert len(tool_runs) == len(agent_messages) == 1


async def test_set_budget_through_watch_wakes_a_parked_session(sim, cluster):
    async def exceed_budget(agent):
        await agent.spend(80)
        await agent.say("Built")

    service = await cluster.start(sweep_every=10**6)
    sim_session = sim.session(exceed_budget, budget=50)
    await service.add(sim_session.id)
    assert isinstance(await service.run(sim_session.id, "Go", timeout=60), BudgetReached)
    await wait_until(lambda: not sim.streams)
    async with service.watch(sim_session.id) as session:
        await session.set_budget(cents=200)
    assert (await service.wait(sim_session.id, 60)).text == "Built"


async def test_failed_turn_keeps_its_error(sim, cluster):
    async def fail_with_billing_error(agent):
        await agent.fail("billing_error")

    service = await cluster.start()
    sim_session = sim.session(fail_with_billing_error)
    await service.add(sim_session.id)
    outcome = await service.run(sim_session.id, "Go", timeout=60)
    assert isinstance(outcome, Failed) and outcome.error.type == "billing_error"


async def test_ended_session_keeps_its_outcome_and_rejects_messages(sim, router, cluster):
    outcomes = collect_outcomes(router)
    service = await cluster.start()
    sim_session = sim.session(echo_message)
    await service.add(sim_session.id)
    await service.run(sim_session.id, "Go", timeout=60)
    sim_session.archive()
    await wait_until(lambda: len(outcomes) == 2, 600)
    await anyio.sleep(1)
    assert isinstance(await service.wait(sim_session.id, 1), Terminated)
    assert await service.counts() == {"live": 0, "parked": 0, "ended": 1}
    with pytest.raises(SessionError, match="has ended"):
        await service.send(sim_session.id, "More")


async def test_session_is_not_routed_after_remove_returns(sim, router, cluster):
    async def call_tool_after_delay(agent):
        await agent.think(5)
        await call_work_tool(agent)

    tool_runs = register_work_tool(router)
    sim_session = sim.session(call_tool_after_delay)
    owner, peer = await start_owner_and_peer(cluster, sim_session)
    await peer.send(sim_session.id, "Go")
    await sim.until(lambda: sim_session.status == "running")
    await peer.remove(sim_session.id)
    assert not sim.streams
    await anyio.sleep(100)
    assert sim_session.open_calls and not tool_runs and not any((await peer.counts()).values())
    await owner.add(sim_session.id)
    assert (await peer.wait(sim_session.id, 60)).text == "worked"


async def test_unknown_and_malformed_session_ids_are_rejected(sim, cluster):
    service = await cluster.start(name="shop")
    external_session = sim.session(echo_message)
    await (await cluster.start(name="other")).add(external_session.id)
    for operation in (
        service.send(external_session.id, "Hi"),
        service.wait(external_session.id),
        service.watch(external_session.id).__aenter__(),
    ):
        with pytest.raises(SessionError, match="add"):
            await operation
    assert not await service.wake(external_session.id) and not external_session.received
    for invalid_id in ("", "..", "a\0b", None, "x" * 500):
        with pytest.raises(ValueError, match="session_id must be"):
            await service.add(invalid_id)


async def test_failing_sessions_do_not_block_other_sessions(sim, router, cluster):
    broken = sim.session(echo_message)
    healthy = sim.session(echo_message)
    hung = [sim.session(echo_message) for _ in range(20)]
    is_fixed = False

    @router.on_attach
    async def fail_or_hang(ctx):
        if ctx.origin == broken.id and not is_fixed:
            raise KeyError("private")
        if ctx.origin in [sim_session.id for sim_session in hung]:
            await anyio.sleep_forever()

    service = await cluster.start()
    for session_id in (broken.id, "sesn_unknown", *[sim_session.id for sim_session in hung], healthy.id):
        await service.add(session_id)
    assert (await service.run(healthy.id, "Go", timeout=60)).text == "Echo Go"
    with pytest.raises(SessionError, match=r"^KeyError\nThe message was not sent"):
        await service.run(broken.id, "Later", timeout=60)
    with pytest.raises(SessionError, match="NotFoundError"):
        await service.wait("sesn_unknown", 60)
    assert service.health().ok and service.health().failing == 1
    is_fixed = True
    await service.run(broken.id, "Again", timeout=60)
    assert list_received_messages(broken) == ["Again"]


async def test_handlers_get_provided_objects_and_the_service(sim, router, cluster):
    @attrs.define
    class Shop:
        stock: int

    @router.tool
    async def work(ctx: Context) -> int:
        with pytest.raises(WiringError, match="No dict was provided"):
            ctx.get(dict)
        with pytest.raises(SessionError, match="never"):
            await ctx.get(Service).wait(ctx.origin)
        return ctx.get(Shop).stock

    service = await cluster.start(provide=[Shop(7)])
    sim_session = sim.session(call_work_tool)
    await service.add(sim_session.id)
    assert (await service.run(sim_session.id, "Go", timeout=60)).text == "7"


async def test_inbox_inherits_the_name_and_store_of_its_service(sim, router, cluster):
    inbox = Inbox()
    router.include(inbox)

    @router.approver
    async def escalate_call(call, ctx):
        return Escalate()

    service = await cluster.start(name="shop")
    sim_session = sim.session(request_confirmation)
    await service.add(sim_session.id)
    await service.send(sim_session.id, "Go")
    await anyio.sleep(5)
    (request,) = await inbox.pending()
    assert not await Inbox(cluster.store).pending()
    await Inbox(cluster.store, name="shop").allow(request.id, by="ana")
    assert (await service.wait(sim_session.id, 60)).text == "Allowed"
    with pytest.raises(ConfigurationError, match="two services"):
        Service(router, sim.client(), name="other")


async def test_wait_raises_on_timeout_and_on_shutdown(sim, cluster):
    service = await cluster.start()
    sim_session = sim.session(echo_message)
    await service.add(sim_session.id)
    with pytest.raises(TimeoutError, match="after 30 seconds"):
        await service.wait(sim_session.id, 30)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(cluster.stop, service)
        with pytest.raises(SessionError, match="shutting down"):
            await service.wait(sim_session.id)
    assert not service.health().ok
    with pytest.raises(SessionError, match="not running"):
        await service.add(sim_session.id)


async def test_invalid_options_raise_and_body_exceptions_propagate_unwrapped(sim, router):
    async with sim.client() as client:
        with pytest.raises(ConfigurationError, match="name="):
            Service(router, client)
        with pytest.raises(ConfigurationError, match="poll"):
            Service(router, client, name="shop", lease=1)
        with pytest.raises(KeyError):
            async with Service(router, client, name="shop").lifespan():
                raise KeyError
