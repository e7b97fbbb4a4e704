"""Deleting a conversation invalidates its approvals."""

import anyio
import pytest

from session_handlers import Inbox
from session_router import Escalate
from session_router.testing import Says

from ..approvals.support import wait_for_result
from ..session.support import register_work_tool

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    """Real time, because a database runs in a thread."""
    return request.param


@pytest.mark.parametrize("next_call_id", ["toolu_1", "toolu_3"], ids=["same call id", "new call id"])
async def test_allow_does_not_apply_after_delete(sim, router, create_conversation, tmp_path, next_call_id):
    starts = register_work_tool(router, permission="ask")
    inbox = Inbox(tmp_path / "store.db", poll=0.01)
    router.include(inbox)

    @router.approver
    async def escalate_call(call, ctx):
        return Escalate()

    async def send_and_allow(*call_ids):
        sim.messages.reply(*[Says(Says.call("work") | {"id": call_id}) for call_id in call_ids], "Done")
        start_count = len(starts)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(create_conversation(id="case-3", store=inbox.store).send, "Go")
            (request,) = await wait_for_result(inbox.pending)
            assert len(starts) == start_count
            await inbox.allow(request.id, by="ana", for_session=True)

    await send_and_allow("toolu_1", "toolu_2")
    await create_conversation(id="case-3", store=inbox.store).delete()
    await send_and_allow(next_call_id)
    assert len(starts) == 3
