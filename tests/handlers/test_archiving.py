"""`AutoArchive` frees the slots of finished subagents."""

import pytest

from session_handlers import AutoArchive
from session_router import Done

from ..clocks import virtual_time  # noqa: F401
from .support import reply_briefly

pytestmark = pytest.mark.anyio


async def test_auto_archive_lets_60_subagents_run_within_25_slots(sim, client, router):
    router.include(AutoArchive())

    async def think_slowly(agent):
        await agent.think(200)

    async def run_primary(agent):
        await agent.spawn("steady", think_slowly)
        for _ in range(20):
            children = [await agent.spawn("helper", reply_briefly) for _ in range(3)]
            assert [await child.report() for child in children] == ["Brief"] * 3

    async with router.attach(client, sim.session(run_primary).id) as session:
        assert isinstance(await session.run("Go"), Done)
        states = [str(thread.state) for thread in session.threads.values()]
    assert states[:41] == ["idle"] * 2 + ["archived"] * 39
    assert states.count("archived") == 41
    assert not sim.refusals


async def test_auto_archive_archives_nothing_while_enough_slots_are_free(sim, client, router):
    router.include(AutoArchive())

    async def run_primary(agent):
        for _ in range(20):
            await agent.delegate("helper", reply_briefly)
            await agent.consult("Go on")

    async with router.attach(client, sim.session(run_primary).id) as session:
        await session.run("Go")
    assert not [request for request in sim.requests if request.path.endswith("archive")]
