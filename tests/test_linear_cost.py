"""The operations for one turn do not grow with the number of earlier or concurrent turns.

The turns are those of the scaling benchmark, in virtual time and on an in-memory store.
"""

import collections
import contextlib
import functools
import json
import sqlite3
import sys

import anyio
import pytest

from benchmarks.scenarios import SCENARIOS, Setup
from benchmarks.service_processes import SimulatorCommands, reply_to_prompt
from session_handlers import Inbox
from session_router import Router, Service, Store
from session_router.testing import Simulator
from tests.clocks import VirtualLoop

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

COUNT = 4
MAX_GROWTH = 1.25
CASES = [
    (name, interface)
    for name, scenario in SCENARIOS.items()
    for interface in scenario.interfaces
    if interface != "postgres"
]


@pytest.fixture
def anyio_backend():
    return "asyncio", {"loop_factory": VirtualLoop}


class OperationCounter:
    """Counts SQLite's steps, and the function calls and loop iterations in the router and in the simulator."""

    def __init__(self, monkeypatch):
        self.counts = collections.Counter()
        connect = sqlite3.connect

        def connect_with_handler(*arguments, **options):
            connection = connect(*arguments, **options)
            connection.set_progress_handler(self.count_steps, 10)
            return connection

        monkeypatch.setattr(sqlite3, "connect", connect_with_handler)

    def count_steps(self):
        self.counts["sqlite"] += 10

    def count_operation(self, code, *offsets):
        if not (component := get_component(code.co_filename)):
            return sys.monitoring.DISABLE
        self.counts[component] += 1
        return None

    @contextlib.contextmanager
    def count_operations(self):
        """Yield a dict that has the block's counts after it ends."""
        monitoring = sys.monitoring
        block_counts = {}
        self.counts.clear()
        monitoring.use_tool_id(monitoring.PROFILER_ID, "operation counter")
        try:
            for event in monitoring.events.PY_START, monitoring.events.JUMP:
                monitoring.register_callback(monitoring.PROFILER_ID, event, self.count_operation)
            monitoring.set_events(monitoring.PROFILER_ID, monitoring.events.PY_START | monitoring.events.JUMP)
            yield block_counts
        finally:
            monitoring.free_tool_id(monitoring.PROFILER_ID)
        block_counts.update(self.counts)


@functools.cache
def get_component(filename):
    if "/session_router/testing/" in filename:
        return "simulator"
    return "router" if "/session_router/" in filename or "/session_handlers/" in filename else None


@pytest.fixture
def counter(monkeypatch):
    return OperationCounter(monkeypatch)


@contextlib.asynccontextmanager
async def open_setup(scenario, interface, session_count):
    async with (
        Simulator() as sim,
        sim.client(reads_per_minute=None) as client,
        Store(":memory:") as store,
        contextlib.AsyncExitStack() as exit_stack,
    ):
        sim.messages.model = reply_to_prompt
        router = Router(output_type=scenario.output_type)
        setup = Setup(router, client, store, {}, json.dumps(scenario.call), Inbox(store=store))
        scenario.configure_router(setup)
        setup.ids = await SimulatorCommands(sim, "").create_scripted_sessions(session_count, router.tool_definitions())
        if interface == "sqlite":
            setup.service = await exit_stack.enter_async_context(Service(router, client, store=store, park_after=600))
        async with anyio.create_task_group() as tasks:
            if scenario.answer_calls:
                tasks.start_soon(scenario.answer_calls, setup)
            yield setup
            tasks.cancel_scope.cancel()


def find_growth(small_counts, large_counts, expected_ratio):
    """Return the growth of the cost per turn, for each component in which it exceeds `MAX_GROWTH`."""
    assert small_counts.keys() == {"router", "simulator", "sqlite"}
    growth = {name: large_counts[name] / count / expected_ratio for name, count in small_counts.items()}
    return {name: round(ratio, 2) for name, ratio in growth.items() if ratio > MAX_GROWTH}


@pytest.mark.parametrize(("name", "interface"), CASES)
async def test_cost_of_a_turn_is_independent_of_concurrent_sessions(counter, name, interface):
    async def count_turns(session_count):
        async with open_setup(SCENARIOS[name], interface, 1 + session_count) as setup:
            await run_turn(setup, setup.ids["sessions"].pop())
            with counter.count_operations() as counts:
                async with anyio.create_task_group() as tasks:
                    for session_id in setup.ids["sessions"]:
                        tasks.start_soon(run_turn, setup, session_id)
        return counts

    run_turn = SCENARIOS[name].interfaces[interface]
    assert find_growth(await count_turns(COUNT), await count_turns(10 * COUNT), 10) == {}


@pytest.mark.parametrize(("name", "interface"), [case for case in CASES if case[0] != "start"])
async def test_cost_of_a_turn_is_independent_of_earlier_turns(counter, name, interface):
    async def run_turns(turn_count):
        for _ in range(turn_count):
            await run_turn()
        await anyio.sleep(2)  # until the closed calls' records are erased

    async with open_setup(SCENARIOS[name], interface, 1) as setup, contextlib.AsyncExitStack() as exit_stack:
        (session_id,) = setup.ids["sessions"]
        run_turn = functools.partial(SCENARIOS[name].interfaces[interface], setup, session_id)
        if interface == "attach":
            attach = setup.router.attach(setup.client, session_id, store=setup.store)
            run_turn = functools.partial((await exit_stack.enter_async_context(attach)).run, setup.message)
        await run_turns(1)
        await anyio.sleep(25)  # until the listings that follow a connection are over
        with counter.count_operations() as early_counts:
            await run_turns(COUNT)
        await run_turns(9 * COUNT)
        with counter.count_operations() as late_counts:
            await run_turns(COUNT)
    assert find_growth(early_counts, late_counts, 1) == {}
