"""A wait polls the history before its timeout, in case the stream has stalled."""

import anyio
import pytest

from session_router import Done, Terminated, ThreadState

pytestmark = pytest.mark.anyio


def create_stalling_session(sim, turn_seconds):
    """Create a session whose streams stall early in a turn that lasts `turn_seconds`."""

    async def run_primary(agent):
        await agent.think(0.1)
        sim.faults.stall_streams()
        await agent.think(turn_seconds)
        await agent.say("Finished")

    return sim.session(run_primary)


@pytest.mark.parametrize(("turn_seconds", "timeout"), [(3, 12), (10, 12), (1, 3), (25, 30)])
async def test_turn_that_ends_on_a_stalled_stream_returns_done(sim, client, router, turn_seconds, timeout):
    async with router.attach(client, create_stalling_session(sim, turn_seconds).id) as session:
        await anyio.sleep(20)
        outcome = await session.run("Go", timeout=timeout, on_timeout="interrupt")
    assert (type(outcome), outcome.text) == (Done, "Finished")


async def test_enclosing_cancel_scope_counts_as_the_deadline(sim, client, router):
    async with router.attach(client, create_stalling_session(sim, 3).id) as session:
        await anyio.sleep(20)
        with anyio.fail_after(12):
            assert isinstance(await session.run("Go"), Done)


@pytest.mark.parametrize("method", ["archive", "delete"])
async def test_archive_or_delete_without_an_event_is_detected_before_the_timeout(sim, client, router, method):
    sim_session = create_stalling_session(sim, 100)
    async with router.attach(client, sim_session.id) as session:
        await anyio.sleep(20)
        await session.send("Go")
        await anyio.sleep(1)
        getattr(sim_session, method)(silently=True)
        assert isinstance(await session.wait(timeout=8), Terminated)


async def test_wait_for_thread_polls_before_the_timeout(sim, client, router):
    async with router.attach(client, create_stalling_session(sim, 3).id) as session:
        await anyio.sleep(20)
        await session.send("Go")
        await anyio.sleep(1)
        assert await session.wait_for_thread(session.primary, "idle", timeout=8) is ThreadState.IDLE


async def test_repeated_short_timeouts_expire_on_time_and_share_polls(sim, client, router):
    async def think_slowly(agent):
        await agent.think(100)

    async with router.attach(client, sim.session(think_slowly).id) as session:
        await anyio.sleep(21)
        await session.send("Go")
        start_time = anyio.current_time()
        request_count = len(sim.requests)
        for _ in range(50):
            with pytest.raises(TimeoutError):
                await session.wait(timeout=0.2)
        assert anyio.current_time() - start_time == pytest.approx(10, abs=0.01)
        assert len(sim.requests) - request_count <= 8
