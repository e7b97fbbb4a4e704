"""A message that the API rejects is sent later, or the program is notified."""

import anyio
import pytest

from session_router import BudgetReached, RequestTooLargeError, Router, SessionError

from ..clocks import (
    virtual_time,  # noqa: F401
    wait_until,
)
from ..session.support import record_errors
from .support import collect_outcomes, echo_message, list_received_messages

pytestmark = pytest.mark.anyio


async def exceed_budget(agent):
    if agent.message == "start":
        await agent.spend(80)
    await echo_message(agent)


async def end_turn_over_budget(agent):
    await echo_message(agent)
    if agent.message == "start":
        await agent.spend(80)


async def start_session(sim, service, script=exceed_budget):
    sim_session = sim.session(script, budget=50)
    await service.add(sim_session.id)
    await service.run(sim_session.id, "start", timeout=60)
    return sim_session


@pytest.mark.parametrize("script", [exceed_budget, end_turn_over_budget])
@pytest.mark.parametrize("park_after", [0, 1000])
async def test_messages_are_sent_in_order_once_the_budget_is_raised(sim, router, cluster, script, park_after):
    outcomes = collect_outcomes(router)
    service = await cluster.start(park_after=park_after, sweep_every=5, poll=1)
    sim_session = await start_session(sim, service, script)
    await service.send(sim_session.id, "one")
    await service.send(sim_session.id, "two")
    await anyio.sleep(20)
    assert (await service.counts())["parked"] == (park_after == 0)
    assert len(sim.posts) <= 3
    assert len(outcomes) == 1
    async with sim.client() as client, Router().attach(client, sim_session.id) as session:
        await session.set_budget(cents=500)
    await wait_until(lambda: outcomes[-1].text == "Echo two")
    assert list_received_messages(sim_session) == ["start", "one", "two"]


async def test_run_raises_at_the_budget_while_send_survives_a_restart(sim, cluster):
    service = await cluster.start()
    sim_session = await start_session(sim, service)
    await service.send(sim_session.id, "queued")
    with pytest.raises(SessionError, match="budget"):
        await service.run(sim_session.id, "rejected", timeout=60)
    assert isinstance(await service.wait(sim_session.id, 60), BudgetReached)
    await cluster.stop(service)
    service = await cluster.start()
    async with service.watch(sim_session.id) as session:
        await session.set_budget(cents=500)
    assert (await service.wait(sim_session.id, 60)).text == "Echo queued"
    assert list_received_messages(sim_session) == ["start", "queued"]


async def test_on_error_gets_a_deferred_message_of_a_session_that_ends(sim, router, cluster):
    errors = record_errors(router)
    service = await cluster.start(park_after=1000, poll=1)
    sim_session = await start_session(sim, service)
    await service.send(sim_session.id, "queued")
    await anyio.sleep(5)
    assert not errors
    sim_session.archive()
    (error,) = await wait_until(lambda: errors, 200)
    assert "takes no more messages" in str(error)


async def test_on_error_gets_a_rejected_message(sim, router, cluster):
    errors = record_errors(router)
    service = await cluster.start()
    sim_session = sim.session(echo_message)
    await service.add(sim_session.id)
    sim.faults.fail("POST */events", 413)
    await service.send(sim_session.id, "too large")
    assert (await service.run(sim_session.id, "next", timeout=60)).text == "Echo next"
    assert [type(error) for error in errors] == [RequestTooLargeError]
