"""Replicas in separate processes share one quota."""

import contextlib
import sys
from collections import Counter
from pathlib import Path

import anyio
import pytest

from ..clocks import wait_until
from ..session.support import build_custom_call
from ..store.test_processes import Worker

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


@pytest.mark.parametrize("location", ["sqlite", "postgresql"], indirect=True)
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_parallel_calls_on_three_replicas_never_pass_the_limit(sim, location):
    sim_sessions = [sim.session() for _ in range(6)]
    async with sim.serve() as base_url, contextlib.AsyncExitStack() as stack:
        tasks = await stack.enter_async_context(anyio.create_task_group())
        workers = []
        for index in range(3):
            command = [sys.executable, Path(__file__).with_name("quota_worker.py"), base_url, location]
            command += [sim_session.id for sim_session in sim_sessions[index::3]]
            process = await stack.enter_async_context(await anyio.open_process(command, stderr=None, env={}))
            stack.callback(process.kill)
            workers.append(Worker(process))
            tasks.start_soon(workers[-1].read_output)
        stack.callback(tasks.cancel_scope.cancel)
        await wait_until(lambda: len(sim.streams) == len(sim_sessions))
        for index in range(60):
            input = {"customer": ["ana", "bo"][index // 6 % 2], "cents": 70}
            sim_sessions[index % 6].emit(build_custom_call("refund", input=input))
        await wait_until(lambda: sum(worker.output.count("closed ") for worker in workers) == 60)
    assert all("closed" in worker.output for worker in workers)
    assert Counter(line for worker in workers for line in worker.output.splitlines()) == {
        "run ana": 14,
        "run bo": 14,
        "closed completed": 28,
        "closed denied": 32,
    }
