"""A deferral survives a SIGKILL of the process whose tool started the job."""

import sys

import anyio
import pytest

from session_router import Client, DeferredCallError, DeferredCalls, Router, Service, Store
from session_router.testing import Simulator

from ..postgres import postgres_url  # noqa: F401
from .support import call_work_tool

pytestmark = [pytest.mark.anyio, pytest.mark.slow, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

SERVICE_PROGRAM = """
import sys, anyio
from session_router import Client, Defer, Router, Service

base_url, store, session_id = sys.argv[1:]
router = Router()

@router.tool(idempotent=True)
def work() -> Defer:
    return Defer(timeout=600)

async def run_service():
    async with (
        Client(api_key="test", base_url=base_url) as client,
        Service(router, client, store=store, lease=2) as service,
    ):
        await service.add(session_id)
        await service.send(session_id, "Go")
        await anyio.sleep_forever()

anyio.run(run_service)
"""


@pytest.mark.parametrize("store_kind", ["sqlite", "postgresql"])
async def test_one_of_many_answers_wins_after_a_sigkill(request, tmp_path, store_kind):
    location = str(tmp_path / "store.db") if store_kind == "sqlite" else request.getfixturevalue("postgres_url")
    router = Router()
    second_runs = []
    accepted_answers = []

    @router.tool(idempotent=True)
    def work():
        second_runs.append(True)

    async def answer_on_new_connection(call_id, text):
        try:
            await DeferredCalls(Store(location)).answer_call(sim_session.id, call_id, text)
        except DeferredCallError:
            return
        accepted_answers.append(text)

    async with Simulator() as sim, sim.serve() as base_url, Store(location) as store:
        sim_session = sim.session(call_work_tool)
        with anyio.fail_after(60):
            command = [sys.executable, "-c", SERVICE_PROGRAM, base_url, location, sim_session.id]
            async with await anyio.open_process(command, stderr=None) as process:
                while not (deferred_calls := await DeferredCalls(store).list_calls()):
                    await anyio.sleep(0.05)
                process.kill()
            async with (
                Client(api_key="test", base_url=base_url) as client,
                Service(router, client, store=store) as service,
            ):
                while not service.health().sessions or service.health().attaching:
                    await anyio.sleep(0.05)
                async with anyio.create_task_group() as tasks:
                    for index in range(6):
                        tasks.start_soon(answer_on_new_connection, deferred_calls[0].call.id, f"Answer {index}")
                assert [(await service.wait(sim_session.id)).text] == accepted_answers
    assert not second_runs
