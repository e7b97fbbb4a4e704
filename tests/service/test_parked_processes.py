"""A parked call survives a SIGKILL of the service, and the command line answers it from another process."""

import json
import sys

import anyio
import pytest

from session_router.testing import Simulator

from .support import call_work_tool

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

SERVICE_PROGRAM = """
import sys, anyio
from session_handlers import Inbox
from session_router import Client, Escalate, Router, Service

base_url, store, session_id, runs_path = sys.argv[1:]
router = Router()
router.include(Inbox())

@router.approver(gate=True)
async def escalate_call(call, ctx):
    return Escalate("Review")

@router.tool
async def work():
    with open(runs_path, "a") as file:
        file.write("run;")
    return "worked"

async def run_service():
    async with (
        Client(api_key="test", base_url=base_url) as client,
        Service(router, client, store=store, name="shop", park_after=0.1, lease=2) as service,
    ):
        if not any((await service.counts()).values()):
            await service.add(session_id)
            await service.send(session_id, "Go")
        while not (await service.counts())["parked"]:
            await anyio.sleep(0.1)
        print("parked", flush=True)
        print((await service.wait(session_id)).text, flush=True)

anyio.run(run_service)
"""


async def test_command_line_wakes_a_parked_session_after_a_sigkill(tmp_path):
    store_path = str(tmp_path / "store.db")
    runs_path = tmp_path / "runs"

    async def run_approvals_command(*arguments):
        command = [sys.executable, "-m", "session_router", "approvals", *arguments]
        return (await anyio.run_process([*command, "--store", store_path, "--name", "shop"])).stdout

    async with Simulator() as sim, sim.serve() as base_url:
        sim_session = sim.session(call_work_tool)
        command = [sys.executable, "-c", SERVICE_PROGRAM, base_url, store_path, sim_session.id, str(runs_path)]
        with anyio.fail_after(60):
            async with await anyio.open_process(command, stderr=None) as process:
                assert (await process.stdout.receive()).strip() == b"parked"
                process.kill()
            async with await anyio.open_process(command, stderr=None) as process:
                assert (await process.stdout.receive()).strip() == b"parked"
                assert not sim.streams
                request = json.loads(await run_approvals_command("list", "--json"))
                await run_approvals_command("allow", request["id"], "--by", "ana")
                assert b"".join([chunk async for chunk in process.stdout]).strip() == b"worked"
    assert runs_path.read_text() == "run;"
