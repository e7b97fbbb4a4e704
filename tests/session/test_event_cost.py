"""The operations that a streamed event costs, and the tasks that a silent session keeps."""

import asyncio
import contextlib
import sys
from collections import Counter
from pathlib import Path

import anyio
import pytest

import session_router
from benchmarks.workloads import generate_traffic

from ..clocks import VirtualLoop
from .support import RUNNING, build_idle_event, record_events

pytestmark = pytest.mark.anyio

PACKAGE_DIRECTORY = Path(session_router.__file__).parent


@pytest.fixture
def anyio_backend():
    return "asyncio", {"loop_factory": VirtualLoop}


@contextlib.contextmanager
def count_operations():
    """Count the function calls of the router without the simulator, and the tasks that start."""
    counts = Counter()
    package_prefix = str(PACKAGE_DIRECTORY)
    simulator_prefix = str(PACKAGE_DIRECTORY / "testing")

    def count_call(code, offset):
        if not code.co_filename.startswith(package_prefix) or code.co_filename.startswith(simulator_prefix):
            return sys.monitoring.DISABLE
        counts["calls"] += 1
        counts["tasks"] += code.co_name in ("_run_task", "_run_in_scopes")
        return None

    monitoring = sys.monitoring
    monitoring.use_tool_id(monitoring.PROFILER_ID, "operation counter")
    try:
        monitoring.register_callback(monitoring.PROFILER_ID, monitoring.events.PY_START, count_call)
        monitoring.set_events(monitoring.PROFILER_ID, monitoring.events.PY_START)
        yield counts
    finally:
        monitoring.free_tool_id(monitoring.PROFILER_ID)
        monitoring.restart_events()


async def measure_event_cost(sim, router, client, traffic, *, interval=None):
    """Return the operations per event of `traffic`, emitted `interval` seconds apart or, if None, at once."""
    observed = record_events(router)
    sim_session = sim.session()
    async with router.attach(client, sim_session.id):
        await anyio.sleep(16)  # after the listings that follow a connection
        with count_operations() as counts:
            for event in traffic:
                sim_session.emit(event)
                if interval:
                    await anyio.sleep(interval)
            await anyio.sleep(0.5)
    assert len(observed) == len(traffic)
    return {name: count / len(traffic) for name, count in counts.items()}


def build_traffic(event_count):
    return [
        event for burst in generate_traffic(event_count, thread_count=0, delegation_probability=0) for event in burst
    ]


async def test_events_that_arrive_together_share_their_dispatch(sim, router, client):
    cost = await measure_event_cost(sim, router, client, build_traffic(1000))
    assert cost["calls"] < 9
    assert cost["tasks"] < 0.03


async def test_single_event_starts_one_task(sim, router, client):
    cost = await measure_event_cost(sim, router, client, build_traffic(100), interval=0.01)
    assert cost["calls"] < 56
    assert cost["tasks"] < 1.1


async def test_outcomes_that_arrive_together_share_one_task(sim, router, client):
    cost = await measure_event_cost(sim, router, client, [RUNNING, build_idle_event()] * 100)
    assert cost["tasks"] < 0.1


async def test_silent_session_has_only_a_reader_and_a_timer_task(sim, router, client):
    initial_tasks = asyncio.all_tasks()
    async with router.attach(client, sim.session().id):
        await anyio.sleep(100)
        assert len(asyncio.all_tasks() - initial_tasks) == 2
