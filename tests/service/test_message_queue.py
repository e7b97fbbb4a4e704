"""Each message is sent once, and its sender receives that message's result."""

import anyio
import httpx
import pytest

from session_router import Client, Context, Done, PendingMessageError, Refused, Service, SessionError, StoreError
from session_router.testing import Quirks

from ..clocks import (
    virtual_time,  # noqa: F401
    wait_until,
)
from ..session.support import register_work_tool
from .support import (
    call_work_tool,
    echo_after_delay,
    echo_message,
    list_received_messages,
    send_external_message,
)

pytestmark = pytest.mark.anyio


class SlowPostTransport(httpx.AsyncBaseTransport):
    """Delivers each POST 8 seconds after it starts, even if the request was cancelled."""

    def __init__(self, sim, tasks):
        self._sim = sim
        self._tasks = tasks
        self.has_started = False

    async def handle_async_request(self, request):
        if request.method != "POST":
            return await self._sim.transport.handle_async_request(request)
        self.has_started = True
        responses = []

        async def forward_after_delay():
            await anyio.sleep(8)
            responses.append(await self._sim.transport.handle_async_request(request))

        self._tasks.start_soon(forward_after_delay)
        return (await wait_until(lambda: responses))[0]


@pytest.mark.parametrize("is_graceful", [True, False])
async def test_slow_post_is_not_repeated_by_the_next_owner(sim, router, cluster, is_graceful):
    sim_session = sim.session(echo_message)
    async with anyio.create_task_group() as tasks:
        transport = SlowPostTransport(sim, tasks)
        async with (
            Client(api_key="test", base_url=sim.base_url, transport=transport) as client,
            Service(router, client, store=cluster.store) as old_owner,
        ):
            await old_owner.add(sim_session.id)
            await old_owner.send(sim_session.id, "pay")
            await wait_until(lambda: transport.has_started)
            new_owner = await cluster.start()
            if not is_graceful:
                old_owner._replica._stop_sessions()
        assert (await new_owner.wait(sim_session.id, 60)).text == "Echo pay"
    await anyio.sleep(60)
    assert list_received_messages(sim_session) == ["pay"]


@pytest.mark.parametrize("queued", ["last", "hidden"])
async def test_message_is_distinguished_from_a_duplicate_sent_by_the_previous_owner(sim, cluster, queued):
    sim.quirks = Quirks(queued_in_lists=queued)
    old_owner = await cluster.start()
    sim_session = sim.session(echo_after_delay)
    await old_owner.add(sim_session.id)
    for text in ("one", "yes"):
        await old_owner.send(sim_session.id, text)
        await anyio.sleep(0.5)
    await cluster.stop(old_owner)
    new_owner = await cluster.start()
    sim.faults.drop("POST */events")
    await new_owner.run(sim_session.id, "yes", timeout=60)
    assert list_received_messages(sim_session) == ["one", "yes", "yes"]


async def test_session_with_unsent_messages_is_not_shed(sim, cluster):
    first = await cluster.start()
    sim_sessions = [sim.session(echo_message) for _ in range(8)]
    sim.faults.hang("POST */events", times=8)
    for sim_session in sim_sessions:
        await first.add(sim_session.id)
        await first.send(sim_session.id, "pay")
    await wait_until(lambda: len(sim.posts) == 8)
    await cluster.start()
    await anyio.sleep(10)
    assert not any(owned_session.is_leaving for owned_session in first._replica.owned_sessions.values())
    assert first.health().sessions == 8


async def test_run_does_not_raise_an_earlier_failure(sim, cluster):
    service = await cluster.start()
    sim_session = sim.session(echo_message)
    sim.faults.fail("GET *", 401, times=10**6)
    await service.add(sim_session.id)
    await anyio.sleep(5)
    sim.faults.clear()
    sim.faults.hang("GET */events", seconds=0.5)
    assert (await service.run(sim_session.id, "pay", timeout=60)).text == "Echo pay"


@pytest.mark.parametrize("request_pattern", ["GET *", "POST */events"])
async def test_message_whose_run_fails_is_never_sent(sim, cluster, request_pattern):
    service = await cluster.start()
    sim_session = sim.session(echo_message)
    sim.faults.fail(request_pattern, 401, times=10**6)
    await service.add(sim_session.id)
    with pytest.raises(SessionError, match="withdrawn"):
        await service.run(sim_session.id, "withdrawn", timeout=60)
    await service.send(sim_session.id, "kept")
    with pytest.raises(PendingMessageError, match="AuthenticationError"):
        await service.wait(sim_session.id, 60)
    sim.faults.clear()
    await anyio.sleep(600)
    assert list_received_messages(sim_session) == ["kept"]


async def test_unconfirmed_withdrawal_raises_store_error(sim, cluster, monkeypatch):
    service = await cluster.start()
    sim_session = sim.session(echo_message)
    transact = cluster.store.transact

    async def raise_after_commit(schema, work, *, durable=False):
        result = await transact(schema, work, durable=durable)
        if durable:
            raise StoreError("The connection was lost.")
        return result

    async def inject_store_fault():
        await sim.until(lambda: sim.requests)
        await anyio.sleep(1)
        monkeypatch.setattr(cluster.store, "transact", raise_after_commit)
        await cluster.stop(service)

    sim.faults.hang("GET *")
    await service.add(sim_session.id)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(inject_store_fault)
        with pytest.raises(StoreError, match="unknown whether"):
            await service.run(sim_session.id, "pay")


@pytest.mark.parametrize(("status", "code"), [(401, None), (429, "enforced_spend_limit_reached")])
async def test_message_is_retried_after_an_account_error(sim, cluster, status, code):
    service = await cluster.start()
    sim_session = sim.session(echo_message)
    await service.add(sim_session.id)
    sim.faults.fail("POST */events", status, code=code, times=2)
    await service.send(sim_session.id, "one")
    await wait_until(lambda: list_received_messages(sim_session))
    assert (await service.wait(sim_session.id, 60)).text == "Echo one"


async def test_message_is_retried_after_an_auth_exception(sim, router):
    failures = [KeyError("token")]
    sim_session = sim.session(echo_message)

    class FailingAuth(httpx.Auth):
        def auth_flow(self, request):
            if request.method == "POST" and failures:
                raise failures.pop()
            yield request

    async with sim.client(auth=FailingAuth()) as client, Service(router, client, name="shop") as service:
        await service.add(sim_session.id)
        await service.send(sim_session.id, "one")
        await anyio.sleep(60)
    assert list_received_messages(sim_session) == ["one"]


async def test_run_that_fails_after_sending_warns_against_resending(sim, cluster):
    service = await cluster.start()
    sim_session = sim.session(echo_after_delay)
    await service.add(sim_session.id)
    with pytest.raises(TimeoutError, match="Do not send it again"):
        await service.run(sim_session.id, "one", timeout=1)

    async def stop_service():
        await wait_until(lambda: len(list_received_messages(sim_session)) == 2)
        await cluster.stop(service)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(stop_service)
        with pytest.raises(PendingMessageError, match="shutting down"):
            await service.run(sim_session.id, "two")


async def test_rejection_is_raised_only_by_its_own_run(sim, cluster):
    service = await cluster.start()
    sim_session = sim.session(echo_after_delay)
    await service.add(sim_session.id)

    async def run_rejected_message():
        await anyio.sleep(1)
        sim.faults.fail("POST */events", 413)
        with pytest.raises(SessionError, match="RequestTooLargeError"):
            await service.run(sim_session.id, "bad", timeout=60)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(run_rejected_message)
        assert (await service.run(sim_session.id, "good", timeout=60)).text == "Echo good"
    assert isinstance(await service.wait(sim_session.id, 60), Done)


async def test_wait_raises_a_rejection_after_later_messages(sim, cluster):
    service = await cluster.start()
    sim_session = sim.session(echo_message)
    await service.add(sim_session.id)
    sim.faults.fail("POST */events", 413)
    await service.send(sim_session.id, "one")
    await anyio.sleep(2)
    assert (await service.run(sim_session.id, "two", timeout=60)).text == "Echo two"
    with pytest.raises(SessionError, match="RequestTooLargeError"):
        await service.wait(sim_session.id, 60)
    assert (await service.wait(sim_session.id, 60)).text == "Echo two"
    assert list_received_messages(sim_session) == ["two"]


async def test_run_returns_its_own_outcome_when_another_turn_follows_immediately(sim, cluster):
    async def refuse_payment(agent):
        await (agent.refuse("other") if agent.message == "pay" else echo_message(agent))

    first = await cluster.start()
    second = await cluster.start()
    sim_session = sim.session(refuse_payment)
    await first.add(sim_session.id)

    async def run_next_turn():
        await sim.until(lambda: sim_session.stop_reason and sim_session.stop_reason["type"] == "refusal")
        assert (await second.run(sim_session.id, "hello", timeout=60)).text == "Echo hello"

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(run_next_turn)
        assert isinstance(await first.run(sim_session.id, "pay", timeout=60), Refused)


@pytest.mark.parametrize("has_later_turn", [False, True])
async def test_run_returns_its_own_outcome_across_a_handover(sim, cluster, has_later_turn):
    old_owner = await cluster.start()
    sim_session = sim.session(echo_after_delay)
    await old_owner.add(sim_session.id)
    await wait_until(lambda: sim.streams)
    new_owner = await cluster.start()

    async def stop_old_owner():
        await anyio.sleep(1)
        if has_later_turn:
            sim.faults.hang("GET */events", seconds=10)
        await cluster.stop(old_owner)
        if has_later_turn:
            await anyio.sleep(4)
            await send_external_message(sim, sim_session, "two")

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(stop_old_owner)
        assert (await new_owner.run(sim_session.id, "one", timeout=60)).text == "Echo one"


async def test_message_from_a_tool_survives_a_handover(sim, router, cluster):
    sent = []

    @router.tool
    async def work(ctx: Context) -> str:
        await anyio.sleep(0.3)
        sent.append(await ctx.session.send("receipt"))
        await anyio.sleep(2)
        return "paid"

    async def pay_or_echo(agent):
        await (call_work_tool if agent.message == "pay" else echo_message)(agent)

    old_owner = await cluster.start()
    sim_session = sim.session(pay_or_echo)
    await old_owner.add(sim_session.id)
    await old_owner.send(sim_session.id, "pay")
    await wait_until(lambda: sent)
    new_owner = await cluster.start()
    await cluster.stop(old_owner)
    assert (await new_owner.wait(sim_session.id, 60)).text == "Echo receipt"
    assert list_received_messages(sim_session) == ["pay", "receipt"]


async def test_messages_queued_in_a_watch_are_sent_after_it_exits(sim, router, cluster):
    tool_runs = register_work_tool(router, seconds=4)
    service = await cluster.start()
    sim_session = sim.session(call_work_tool)
    await service.add(sim_session.id)
    await service.send(sim_session.id, "one")
    await wait_until(lambda: tool_runs)
    async with service.watch(sim_session.id) as session:
        await session.send("two")
        await session.define_outcome("Write a report", "The report exists")
    await wait_until(lambda: any(event["type"] == "user.define_outcome" for event in sim_session.received))
    assert list_received_messages(sim_session) == ["one", "two"]


async def test_wait_covers_messages_sent_through_watch(sim, cluster):
    service = await cluster.start()
    sim_session = sim.session(echo_message)
    await service.add(sim_session.id)
    async with service.watch(sim_session.id) as session:
        assert (await session.run("one", timeout=60)).text == "Echo one"
        await session.send("two")
        with pytest.raises(SessionError, match="may still be queued"):
            session.events(until_outcome=True)
        with pytest.raises(TimeoutError, match="Do not send it again"):
            await session.wait(0)
        assert (await session.wait(60)).text == "Echo two"
    sim.faults.stall_streams()
    async with service.watch(sim_session.id) as session:
        await session.send("three")
    assert (await service.wait(sim_session.id, 200)).text == "Echo three"


@pytest.mark.slow
async def test_post_waiting_for_a_connection_is_not_sent_after_its_timeout(sim, cluster):
    old_owner = await cluster.start()
    sim_sessions = [sim.session(echo_message) for _ in range(200)]
    for sim_session in sim_sessions:
        await old_owner.add(sim_session.id)
    await wait_until(lambda: len(sim.streams) == 200)
    sim.faults.hang("POST */events", seconds=11, times=180)
    for sim_session in sim_sessions:
        await old_owner.send(sim_session.id, "pay")
    await anyio.sleep(1)
    await cluster.start()
    old_owner._replica._stop_sessions()
    await cluster.stop(old_owner)
    await anyio.sleep(120)
    assert all(list_received_messages(sim_session) == ["pay"] for sim_session in sim_sessions)


async def echo_after_long_delay(agent):
    await agent.think(60)
    await echo_message(agent)


@pytest.mark.parametrize("is_accepted", [True, False])
async def test_unconfirmed_message_is_sent_once_when_listings_omit_queued_events(sim, cluster, is_accepted):
    sim.quirks = Quirks(queued_in_lists="hidden", messages_join_turn=False)
    old_owner = await cluster.start()
    sim_session = sim.session(echo_after_long_delay)
    await old_owner.add(sim_session.id)
    await old_owner.send(sim_session.id, "one")
    await anyio.sleep(1)
    sim.faults.hang("POST */events", seconds=0.2 if is_accepted else 1000)
    await old_owner.send(sim_session.id, "pay")
    await wait_until(lambda: len(sim.posts) == 2)
    old_owner._replica._stop_sessions()
    await cluster.stop(old_owner, wait=False)
    await anyio.sleep(1)
    assert (await (await cluster.start()).wait(sim_session.id, 300)).text == "Echo pay"
    assert list_received_messages(sim_session) == ["one", "pay"]


async def test_run_returns_its_own_outcome_across_a_handover_when_listings_omit_queued_events(sim, cluster):
    sim.quirks = Quirks(queued_in_lists="hidden", messages_join_turn=False)
    old_owner = await cluster.start()
    sim_session = sim.session(echo_after_long_delay)
    await old_owner.add(sim_session.id)
    await old_owner.send(sim_session.id, "one")
    await anyio.sleep(1)
    new_owner = await cluster.start()

    async def stop_old_owner():
        await wait_until(lambda: len(sim.posts) == 2)
        await anyio.sleep(1)
        await cluster.stop(old_owner)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(stop_old_owner)
        assert (await new_owner.run(sim_session.id, "pay", timeout=300)).text == "Echo pay"
