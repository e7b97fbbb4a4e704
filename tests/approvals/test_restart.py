"""Pending approval requests survive a killed process."""

import contextlib
import sys
from pathlib import Path

import anyio
import pytest

from session_handlers.approvals import NotPendingError

from ..store.support import execute_sql
from .support import REQUESTS_TABLE, asyncio_only, on_each_database


@contextlib.asynccontextmanager
async def run_worker(approval_harness, base_url):
    command = [
        sys.executable,
        Path(__file__).with_name("worker.py"),
        base_url,
        approval_harness.sim_session.id,
        approval_harness.location,
    ]
    async with await anyio.open_process(command, stdout=None, stderr=None, env={}) as process:
        try:
            yield
        finally:
            process.kill()


@pytest.mark.slow
@pytest.mark.anyio
@asyncio_only
@on_each_database
async def test_requests_keep_their_deadlines_and_are_answered_once_after_restart(approval_harness):
    async with approval_harness.sim.serve() as base_url:
        async with run_worker(approval_harness, base_url):
            denied_call, denied_request = await approval_harness.create_request()
            allowed_call, allowed_request = await approval_harness.create_request()
            expired_call, expired_request = await approval_harness.create_request()
        await approval_harness.inbox.deny(denied_request.id, "While it was down", by="bo")

        async with run_worker(approval_harness, base_url):
            assert await approval_harness.wait_for_decision(denied_call) == ("deny", "While it was down")
            (
                _,
                new_request,
            ) = await approval_harness.create_request()  # after this, the older calls have been escalated again
            assert await approval_harness.inbox.pending() == [
                allowed_request,
                expired_request,
                new_request,
            ]  # same deadlines
            await approval_harness.inbox.allow(allowed_request.id, by="ana")
            assert await approval_harness.wait_for_decision(allowed_call) == ("allow", None)

            # The new process's 900 s timeout has just started, so only the stored deadline can expire the request.
            execute_sql(
                approval_harness.location,
                f"UPDATE {REQUESTS_TABLE} SET deadline = deadline - 900 WHERE id = '{expired_request.id}'",
            )
            assert await approval_harness.wait_for_decision(expired_call) == (
                "deny",
                "Nobody approved this call before its deadline.",
            )
            with pytest.raises(NotPendingError, match="expired"):
                await approval_harness.inbox.allow(expired_request.id, by="ana")
    assert [len(call.answers) for call in (denied_call, allowed_call, expired_call)] == [1, 1, 1]
    assert not approval_harness.sim.refusals
