"""A correct client finishes a session with subagents and workflows under any random quirks."""

import anyio
import pytest

from session_router.testing import Quirks, Simulator

from .support import (
    IDLE,
    INTERRUPT,
    OUTCOME,
    SessionClient,
    advance_clock,
    build_allow,
    build_message,
    build_result,
    filter_by_type,
    run_with_virtual_clock,
)


async def run_worker(agent):
    await agent.think(1)
    await agent.gather(
        agent.call("bash", permission="ask"),
        agent.call("lookup", permission="ask"),
        agent.call("lookup", permission="deny"),
        agent.call("search", server="docs"),
    )
    await agent.retry()
    return "worked"


async def run_program(run):
    async with run.phase("all"):
        await run.agents(run_worker, "a", "b")


async def grade_outcome(agent):
    await agent.call("lookup")
    return "satisfied"


async def run_primary(agent):
    children = [await agent.spawn(name, run_worker) for name in "ab"]
    await agent.call("lookup", permission=None)
    advice = await agent.consult("Carry on")
    run_result = await agent.workflow("audit", run_program)
    await agent.say(" ".join([advice, run_result, *[await child.report() for child in children]]))


async def answer_open_calls(client):
    while True:
        for call in list(client.session.open_calls.values()):
            if call.open and call.reached_primary_at is not None:
                await client.send(build_allow(call.id) if call.needs == "confirmation" else build_result(call.id))
        await anyio.sleep(0.5)


def list_seeds(count):
    """Return `count` seeds, of which the first tenth are in the default run."""
    return [pytest.param(seed, marks=pytest.mark.slow if seed >= count // 10 else ()) for seed in range(count)]


@pytest.mark.parametrize("seed", list_seeds(40))
def test_session_completes_under_random_quirks(seed):
    async def run_scenario():
        async with Simulator(quirks=Quirks.random(seed), seed=seed) as sim:
            client = SessionClient(sim, sim.session(run_primary, grader=grade_outcome, async_tools=seed % 2 == 0))
            await client.send(OUTCOME)
            with anyio.move_on_after(200):
                await answer_open_calls(client)
            return client.session, await client.list_all()

    session, events = run_with_virtual_clock(run_scenario)
    assert filter_by_type(events, "agent.message")[-1]["content"][0]["text"] == "Carry on completed worked worked"
    assert session.outcomes[0]["result"] == "satisfied"
    assert events[-1]["type"] == IDLE and events[-1]["stop_reason"] == {"type": "end_turn"}
    assert all(call.result and not call.abandoned for call in session.calls.values())


@pytest.mark.parametrize("seed", list_seeds(60))
def test_session_recovers_from_an_interrupt_at_any_time(seed):
    async def run_scenario():
        async with Simulator(quirks=Quirks.random(seed), seed=seed) as sim:
            client = SessionClient(sim, sim.session(run_primary, grader=grade_outcome))
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(answer_open_calls, client)
                await client.send(OUTCOME)
                await anyio.sleep(seed / 4)
                assert await client.send_for_status(INTERRUPT) == 200
                await anyio.sleep(100)
                assert await client.send_for_status(build_message()) == 200
                await anyio.sleep(200)
                tasks.cancel_scope.cancel()
            await advance_clock()
            return client.session, client.session.status

    session, status = run_with_virtual_clock(run_scenario)
    assert (status, session.stop_reason) == ("idle", {"type": "end_turn"})
    assert not session.open_calls and not session.open_runs and not session.unfinished_outcome
    assert filter_by_type(session.history, "agent.message")[-1]["content"][0]["text"].endswith("worked worked")
    assert {thread.status for thread in session.threads.values()} <= {"idle", "terminated"}


def test_random_quirks_are_deterministic_and_accept_overrides():
    assert Quirks.random(1) == Quirks.random(1) != Quirks.random(2)
    assert {Quirks.random(seed, list_lag=9).list_lag for seed in range(9)} == {9}
