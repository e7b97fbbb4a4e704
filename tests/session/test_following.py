"""Reading the streams of child threads, which carry events that the primary stream omits."""

import anyio
import pytest

from session_router import Done, events
from session_router.testing import Quirks

from .support import RUNNING, build_agent_message, build_idle_event, count_busiest_minute, get_texts, record_events

pytestmark = pytest.mark.anyio


def list_thread_requests(sim, thread):
    """Return the last path segment (`stream` or `events`) of each request for `thread`."""
    return [request.path.rpartition("/")[2] for request in sim.requests if f"/threads/{thread.id}/" in request.path]


async def send_three_messages(agent):
    for number in range(3):
        await agent.say(f"{agent.message} {number}")
        await agent.think(1)


async def start_subagents(agent):
    await agent.spawn("reviewer", send_three_messages, "review")
    await agent.spawn("writer", send_three_messages, "write")
    await agent.workflow("audit", lambda run: run.agents(send_three_messages, "work"))


@pytest.mark.parametrize(
    ("event_type", "filters", "follow", "expected_agents"),
    [
        (events.AgentMessage, {}, None, ""),
        (events.AgentMessage, {"thread": "primary"}, None, ""),
        (events.AgentMessage, {"agent": "reviewer"}, None, "reviewer"),
        (events.AgentMessage, {"run": "audit"}, None, "worker"),
        ("*", {"thread": "children"}, None, "reviewer writer worker"),
        (events.ThreadStatus, {"thread": "children"}, None, ""),
        ("workflow_run.*", {"run": True}, None, ""),
        (events.AgentMessage, {}, True, "reviewer writer worker"),
        (events.AgentMessage, {"agent": "reviewer"}, False, ""),
    ],
)
async def test_threads_are_followed_only_if_an_observer_requires_them(
    sim, client, router, event_type, filters, follow, expected_agents
):
    observed = record_events(router, event_type, **filters)
    sim_session = sim.session(start_subagents)
    async with router.attach(client, sim_session.id, follow=follow) as session:
        await session.run("Go")
        assert sum(event.type == "agent.message" for event in observed) == 3 * len(expected_agents.split())
    assert [
        thread.name for thread in sim_session.threads.values() if list_thread_requests(sim, thread)
    ] == expected_agents.split()


@pytest.mark.parametrize("seed", range(12))
async def test_wait_returns_after_all_events_of_followed_threads_are_observed(sim, client, router, seed):
    sim.quirks = Quirks.random(seed)
    observed = {}

    @router.on(events.AgentMessage, thread="children")
    async def record_slowly(event, ctx):
        await anyio.sleep(0.3)
        observed.setdefault(ctx.thread.agent_name, []).append(event.text)

    async with router.attach(client, sim.session(start_subagents).id) as session:
        assert isinstance(await session.run("Go"), Done)
        assert {name: sorted(messages) for name, messages in observed.items()} == {
            name: [f"{word} {number}" for number in range(3)]
            for name, word in [("reviewer", "review"), ("writer", "write"), ("worker", "work")]
        }


@pytest.mark.parametrize("fault", ["cut_streams", "stall_streams"])
async def test_broken_child_stream_loses_no_events(sim, client, router, fault):
    observed = record_events(router, events.AgentMessage, agent="helper")

    async def run_subagent(agent):
        await agent.think(10)
        await agent.say("before")
        getattr(sim.faults, fault)(of=agent.thread.id)
        await agent.say("after")

    async def run_primary(agent):
        await agent.delegate("helper", run_subagent)

    async with router.attach(client, sim.session(run_primary).id) as session:
        await session.run("Go")
        assert get_texts(observed) == ["before", "after"]


@pytest.mark.parametrize("replay", [True, False])
async def test_child_history_is_observed_only_with_replay(sim, client, router, replay):
    observed = record_events(router, events.AgentMessage, thread="children")
    sim_session = sim.session()
    sim_session.emit(RUNNING)
    ended_thread = sim_session.add_thread("ended")
    running_thread = sim_session.add_thread("live")
    sim_session.emit(build_agent_message("ended"), to=ended_thread)
    sim_session.announce(ended_thread, "terminated")
    sim_session.announce(running_thread, "running")
    sim_session.emit(build_agent_message("earlier"), to=running_thread)
    async with router.attach(client, sim_session.id, replay=replay) as session:
        sim_session.emit(build_agent_message("later"), to=running_thread)
        sim_session.announce(running_thread, "idle", stop_reason={"type": "end_turn"})
        sim_session.emit(build_idle_event())
        await session.wait()
        assert sorted(get_texts(observed)) == ["earlier", "ended"] * replay + ["later"]
    assert list_thread_requests(sim, ended_thread) == ["events"] * replay


async def test_thread_that_ends_before_it_is_followed_is_listed_once(sim, client, router):
    observed = record_events(router, events.AgentMessage, thread="children")
    sim_session = sim.session()
    async with router.attach(client, sim_session.id):
        child = sim_session.add_thread("brief")
        sim_session.announce(child, "running")
        sim_session.emit(build_agent_message("Hello"), to=child, listed_after=2)
        sim_session.announce(child, "terminated")
        await anyio.sleep(1000)
    assert (get_texts(observed), list_thread_requests(sim, child)) == (["Hello"], ["events"])


async def test_stream_closes_when_its_thread_ends_and_reopens_if_it_runs_again(sim, client, router):
    observed = record_events(router, events.AgentMessage, thread="children")
    sim_session = sim.session()
    async with router.attach(client, sim_session.id):
        child = sim_session.add_thread("restarted")
        for text in "first", "second":
            sim_session.announce(child, "running")
            await anyio.sleep(1)
            assert child.streams
            sim_session.emit(build_agent_message(text), to=child)
            sim_session.announce(child, "terminated")
            await anyio.sleep(30)
            assert not child.streams
    assert get_texts(observed) == ["first", "second"]


async def test_stream_closes_when_its_thread_ends_during_the_first_listing(sim, client, router):
    sim_session = sim.session()
    async with router.attach(client, sim_session.id, follow=True):
        sim.faults.hang("GET */threads/*/events", seconds=10)
        child = sim_session.add_thread("brief")
        await anyio.sleep(1)
        assert child.streams
        sim_session.announce(child, "terminated")
        await anyio.sleep(30)
        assert not child.streams


@pytest.mark.slow
async def test_thousand_followed_threads_use_at_most_half_of_the_read_rate_limit(sim, client, router):
    observed = record_events(router, events.AgentMessage, run=True)
    sim_session = sim.session()
    async with router.attach(client, sim_session.id) as session:
        sim_session.emit(RUNNING)
        workers = [sim_session.add_thread("worker", run_id="wrun_1") for _ in range(1000)]
        for worker in workers:
            sim_session.announce(worker, "running")
        await anyio.sleep(30)
        for worker in workers:
            sim_session.emit(build_agent_message(worker.id), to=worker)
            sim_session.announce(worker, "terminated")
        sim_session.emit(build_idle_event())
        await session.wait()
        assert sorted(get_texts(observed)) == sorted(worker.id for worker in workers)
    assert count_busiest_minute(request.time for request in sim.requests if "/threads/" in request.path) <= 600
