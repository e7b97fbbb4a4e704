"""External ids and idempotency keys hold across processes and a SIGKILL, on SQLite and PostgreSQL."""

import sys

import anyio
import pytest

from session_router.testing import Simulator

from ..clocks import wait_until
from .support import echo_message

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.slow,
    pytest.mark.parametrize("anyio_backend", ["asyncio"]),
    pytest.mark.parametrize("location", ["sqlite", "postgresql"], indirect=True),
]

PROGRAM = """
import sys, anyio
from session_router import Client, Router, Service

base_url, store, agent_id, environment_id = sys.argv[1:]

async def deliver_message(service):
    session_id = await service.get_or_create_session("ticket-42", agent=agent_id, environment_id=environment_id)
    outcome = await service.run(session_id, "hi", idempotency_key="d1", timeout=50)
    print("result:", session_id, outcome.text)

async def main():
    async with (
        Client(api_key="test", base_url=base_url) as client,
        Service(Router(), client, store=store, name="shop", lease=2) as service,
        anyio.create_task_group() as tasks,
    ):
        for _ in range(5):
            tasks.start_soon(deliver_message, service)

anyio.run(main)
"""


async def test_processes_that_race_after_a_sigkill_share_one_session_and_one_turn(location):
    async with Simulator() as sim, sim.serve() as base_url, sim.client() as client:
        command = [sys.executable, "-c", PROGRAM, base_url, str(location), sim.agent(echo_message), sim.environment()]
        fault = sim.faults.hang("POST /v1/sessions", accepted=True)
        async with await anyio.open_process(command) as process:
            await wait_until(lambda: not fault.remaining)
            process.kill()
        lines = []

        async def run_replica():
            lines.extend((await anyio.run_process(command, stderr=None)).stdout.decode().splitlines())

        async with anyio.create_task_group() as tasks:
            for _ in range(3):
                tasks.start_soon(run_replica)
        [session] = [session async for session in client.list_sessions()]
        assert [line for line in lines if line.startswith("result:")] == [f"result: {session['id']} Echo hi"] * 15
        assert len(sim.posts) == 1
