"""A person's change, a quota and a deferral together, on each kind of store."""

import pytest

from session_handlers import Inbox, Quota
from session_handlers.approvals import InvalidAnswerError
from session_router import Defer, DeferredCalls, Escalate, Router, Store

from ..clocks import wait_until
from ..session.support import build_custom_call, get_content_text, record_closed_calls

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


async def test_lowered_refund_is_reserved_deferred_and_reported(sim, client, location):
    router = Router()
    closed_calls = record_closed_calls(router)
    refunds = []
    requests = []

    @router.tool(key="order")
    async def refund(order: str, cents: int):
        refunds.append(cents)
        return Defer(timeout=60) if order == "A1" else "Refunded."

    @router.approver(gate=True)
    async def escalate_large_refund(call, ctx):
        return Escalate(approvers=["ana", "bo"], required_approvals=2) if call.input["cents"] >= 90 else None

    sim_session = sim.session()
    async with Store(location) as store:
        inbox = Inbox(store, poll=0.05)
        router.include(inbox, Quota("refund", limit=100, window=60, sum_field="cents"))

        @inbox.on_request
        async def record_request(request):
            requests.append(request)

        async with router.attach(client, sim_session.id, store=store):
            call = sim_session.emit(build_custom_call("refund", input={"order": "A1", "cents": 90}))
            await wait_until(lambda: requests, 10)
            with pytest.raises(InvalidAnswerError, match="quota"):
                await inbox.allow(requests[0].id, by="ana", updated_input={"order": "A1", "cents": 101})
            await inbox.allow(requests[0].id, by="ana", updated_input={"order": "A1", "cents": 20})
            await inbox.allow(requests[0].id, by="bo")
            await wait_until(lambda: refunds, 10)
            await DeferredCalls(store).answer_call(sim_session.id, call["id"], "Paid.")
            await wait_until(lambda: closed_calls, 10)
            for count, (order, cents) in enumerate([("B2", 81), ("B2", 80), ("B2", 80)], start=2):
                sim_session.emit(build_custom_call("refund", input={"order": order, "cents": cents}))
                await wait_until(lambda: len(closed_calls) == count, 10)  # noqa: B023
    assert refunds == [20, 80]
    assert "cents was changed from 90 to 20" in get_content_text(sim_session.received[0])
    assert [closed.status for closed in closed_calls] == ["completed", "denied", "completed", "completed"]
