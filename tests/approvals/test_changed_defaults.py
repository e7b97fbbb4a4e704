"""A deploy changes a tool's default while its call has a request."""

import pytest

from session_handlers.approvals import NotPendingError

from ..session.support import build_custom_call, get_content_text
from .support import asyncio_only, create_refund_router, on_each_database, wait_for_result

pytestmark = [pytest.mark.anyio, asyncio_only]


async def create_refund_request(approval_harness):
    async with approval_harness.attach_router(create_refund_router(approval_harness, 500)):
        return await approval_harness.create_request(build_custom_call("refund", input={"order": "A1"}))


async def wait_for_refund_request(approval_harness, cents):
    async def find_request():
        return next(
            (request for request in await approval_harness.inbox.pending() if request.input["cents"] == cents), None
        )

    return await wait_for_result(find_request)


@on_each_database
@pytest.mark.parametrize("is_allowed", [False, True], ids=["pending", "allowed"])
async def test_old_request_id_cannot_allow_the_new_default(approval_harness, is_allowed):
    call, old_request = await create_refund_request(approval_harness)
    if is_allowed:
        await approval_harness.inbox.allow(old_request.id, by="ana", for_session=True)
    async with approval_harness.attach_router(create_refund_router(approval_harness, 900)):
        new_request = await wait_for_refund_request(approval_harness, 900)
        with pytest.raises(NotPendingError, match="withdrawn"):
            await approval_harness.inbox.allow(old_request.id, by="ana")
        assert new_request.deadline == old_request.deadline
    async with approval_harness.attach_router(create_refund_router(approval_harness, 900)):
        assert await approval_harness.inbox.pending() == [new_request]
        await approval_harness.inbox.allow(new_request.id, by="ana")
        assert get_content_text(await approval_harness.sim.until(lambda: call.result, timeout=30)) == "Refunded 900"


async def test_rollback_reopens_the_first_request(approval_harness):
    _, old_request = await create_refund_request(approval_harness)
    async with approval_harness.attach_router(create_refund_router(approval_harness, 900)):
        await wait_for_refund_request(approval_harness, 900)
    async with approval_harness.attach_router(create_refund_router(approval_harness, 500)):
        await wait_for_refund_request(approval_harness, 500)
        assert await approval_harness.inbox.pending() == [old_request]


async def test_denial_applies_to_the_new_default(approval_harness):
    call, request = await create_refund_request(approval_harness)
    await approval_harness.inbox.deny(request.id, "Frozen", by="ana")
    async with approval_harness.attach_router(create_refund_router(approval_harness, 900)):
        assert "Frozen" in get_content_text(await approval_harness.sim.until(lambda: call.result, timeout=30))
