"""`Session` methods raise immediately where they are not supported."""

import anyio
import pytest

from session_router import SessionError

pytestmark = pytest.mark.anyio


async def test_interrupting_a_workflow_thread_raises(sim, client, router):
    sim_session = sim.session()
    sim_session.emit({"type": "workflow_run.created", "workflow_run_id": "wrun_1", "name": "audit"})
    thread = sim_session.add_thread("worker", run_id="wrun_1")
    async with router.attach(client, sim_session.id) as session:
        with pytest.raises(SessionError, match="workflow run"):
            await session.interrupt(thread.id)
    assert not sim.posts


@pytest.mark.parametrize("method", ["wait", "run", "events"])
async def test_waiting_for_an_outcome_in_on_attach_raises(sim, client, router, method):
    @router.on_attach
    async def wait_for_outcome(ctx):
        match method:
            case "wait":
                await ctx.session.wait()
            case "run":
                await ctx.session.run("Go")
            case "events":
                await anext(ctx.session.events(until_outcome=True))

    with anyio.fail_after(1), pytest.raises(SessionError, match="on_finish"):
        async with router.attach(client, sim.session().id):
            pass
    assert not sim.posts
