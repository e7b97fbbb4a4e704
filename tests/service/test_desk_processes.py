"""A job, a question and a changed refund survive a SIGKILL between each of their steps."""

import contextlib
import signal
import sys
from pathlib import Path

import anyio
import pytest

from session_handlers import Inbox
from session_router import DeferredCalls, Router, Service, Store
from session_router.testing import Simulator

from ..approvals.support import wait_for_result
from ..postgres import postgres_url  # noqa: F401

pytestmark = [pytest.mark.anyio, pytest.mark.slow, pytest.mark.parametrize("anyio_backend", ["asyncio"])]


async def handle_ticket(agent):
    report = await agent.call("start_job", {})
    reply = await agent.call("ask_user", {"question": "Refund?"})
    refund = await agent.call("refund", {"cents": 5000})
    await agent.say(f"{report.text}, {reply.text}, {refund.text}")


async def test_each_step_happens_once_across_sigkills(tmp_path, postgres_url):  # noqa: F811
    log_path = tmp_path / "log"

    @contextlib.asynccontextmanager
    async def run_worker(kill_point):
        program = Path(__file__).with_name("desk_worker.py")
        command = [sys.executable, program, base_url, sim_session.id, postgres_url, log_path, kill_point]
        async with await anyio.open_process(command, stdout=None, stderr=None) as process:
            try:
                yield
                if kill_point:
                    await process.wait()
            finally:
                if process.returncode is None:
                    process.kill()
        assert process.returncode == -signal.SIGKILL

    async with Simulator() as sim, sim.serve() as base_url, sim.client() as client, Store(postgres_url) as store:
        service = Service(Router(), client, store=store, name="desk")
        inbox = Inbox(store, name="desk")
        sim_session = sim.session(handle_ticket)
        with anyio.fail_after(60):
            async with run_worker("start_job"):
                pass
            async with run_worker("post"):
                (job,) = await wait_for_result(DeferredCalls(store).list_calls)
                await service.answer_call(sim_session.id, job.call.id, "Cracked")
            async with run_worker("ask_user"):
                pass
            (question,) = await inbox.pending()
            await inbox.answer(question.id, "Yes", by="ana")
            async with run_worker("hook"):
                pass
            (refund,) = await inbox.pending()
            async with run_worker(""):
                await inbox.allow(refund.id, by="ana", updated_input={"cents": 2000})
                while (await inbox.get(refund.id)).unchecked_by:
                    await anyio.sleep(0.05)
                await inbox.allow(refund.id, by="bo")
                (message,) = await sim.until(
                    lambda: [event for event in sim_session.history if event["type"] == "agent.message"]
                )
    assert message["content"][0]["text"].startswith("Cracked, Yes, Refunded 2000")
    assert log_path.read_text().split() == ["start_job", "post", "ask_user", "hook", "hook", "refund"]
