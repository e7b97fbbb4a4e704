"""An attached session's dead stream is polled before a deadline, and a persistent API error is reported."""

import math

import anyio
import pytest

from session_router import Done

from ..clocks import virtual_time  # noqa: F401
from ..session.test_deadlines import create_stalling_session
from .support import echo_message, list_received_messages

pytestmark = pytest.mark.anyio


async def start_replicas(cluster, sim_session):
    owner = await cluster.start(park_after=1000)
    await owner.add(sim_session.id)
    await anyio.sleep(20)
    return owner, await cluster.start()


@pytest.mark.parametrize(("turn_seconds", "timeout"), [(3, 12), (10, 12), (1, 3)])
async def test_run_on_the_owner_finds_the_outcome_on_a_dead_stream(sim, cluster, turn_seconds, timeout):
    sim_session = create_stalling_session(sim, turn_seconds)
    owner, _ = await start_replicas(cluster, sim_session)
    outcome = await owner.run(sim_session.id, "Go", timeout=timeout)
    assert (type(outcome), outcome.text) == (Done, "Finished")


async def test_wait_on_another_replica_finds_the_outcome_on_a_dead_stream(sim, cluster):
    sim_session = create_stalling_session(sim, 3)
    _, peer = await start_replicas(cluster, sim_session)
    await peer.send(sim_session.id, "Go")
    assert (await peer.wait(sim_session.id, 12)).text == "Finished"
    assert peer.health().sessions == 0


@pytest.mark.parametrize("request_pattern", ["*", "POST */events"])
async def test_outage_after_attach_is_reported_until_it_ends(sim, cluster, request_pattern):
    sim_session = sim.session(echo_message)
    owner, peer = await start_replicas(cluster, sim_session)
    sim.faults.refuse_connection(request_pattern, times=math.inf)
    sim.faults.cut_streams()
    with pytest.raises(TimeoutError, match=r"The last error was \w*Error"):
        await owner.run(sim_session.id, "Go", timeout=8)
    with pytest.raises(TimeoutError, match=r"The last error was \w*Error"):
        await peer.wait(sim_session.id, 2)
    health = owner.health()
    assert (health.ok, health.failing) == (False, 1)
    assert "connect" in health.error.lower()
    sim.faults.clear()
    assert (await peer.wait(sim_session.id, 60)).text == "Echo Go"
    assert (owner.health().ok, owner.health().error) == (True, None)
    assert list_received_messages(sim_session) == ["Go"]
