"""A quota's window passes while a session is parked."""

import anyio
import pytest

from session_handlers import Policy, Quota, Rule
from session_router import Call, Defer

from ..clocks import virtual_time  # noqa: F401
from ..store.virtual import inline_worker_threads  # noqa: F401
from .test_suspension import create_parked_session, start_inbox_service, virtual_store_clock  # noqa: F401

pytestmark = [pytest.mark.anyio, pytest.mark.slow, pytest.mark.usefixtures("virtual_store_clock")]


@pytest.mark.parametrize("wait_kind", ["approval", "deferral"])
async def test_woken_call_neither_passes_the_limit_nor_counts_twice(sim, router, cluster, wait_kind):
    router.include(
        Quota("refund", limit=1, window=30, key=lambda call, ctx: "all"),
        Policy(otherwise="allow", escalate=[Rule("refund", input={"mode": "approval"})]),
    )
    call_ids = []

    @router.tool
    async def refund(mode: str, call: Call) -> str | Defer:
        call_ids.append(call.id)
        return Defer(timeout=600) if mode == "deferral" else "Refunded."

    async def request_refund(agent):
        result = await agent.call("refund", {"mode": wait_kind if agent.message == "Go" else "direct"})
        await agent.say(result.text)

    service, inbox = await start_inbox_service(router, cluster)
    parked_session = await create_parked_session(sim, service, request_refund)
    other_session = sim.session(request_refund)
    await service.add(other_session.id)
    assert "The quota" in (await service.run(other_session.id, "Early")).text
    await anyio.sleep(20)
    assert (await service.run(other_session.id, "Late")).text == "Refunded."
    if wait_kind == "approval":
        await inbox.allow((await inbox.pending())[0].id, by="ana")
        assert "The quota" in (await service.wait(parked_session.id, 10)).text
    else:
        await service.answer_call(parked_session.id, call_ids[0], "Refunded later.")
        assert (await service.wait(parked_session.id, 10)).text == "Refunded later."
    assert len(call_ids) == (1 if wait_kind == "approval" else 2)
