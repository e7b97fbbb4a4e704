"""A quota and a selected policy on three replicas of one service."""

import anyio
import pytest

from session_handlers import Inbox, Policy, PolicySelector, Quota, Rule
from session_router import Call, Context, Defer, Deny, Store

from ..clocks import wait_until
from ..session.support import build_custom_call, get_content_text
from ..store.support import execute_sql
from .support import Cluster

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.slow,
    pytest.mark.parametrize("location", ["sqlite", "postgresql"], indirect=True),
    pytest.mark.parametrize("anyio_backend", ["asyncio"]),
]


async def test_total_is_exact_across_handovers_changes_deferrals_and_denials(sim, router, location):
    policies = {
        "acme": Policy(otherwise="allow", escalate=[Rule("refund", input={"cents": {"gt": 100}})]),
        "globex": Policy(otherwise="allow", deny=["refund"]),
    }
    router.include(
        Quota("refund", limit=1000, window=3600, sum_field="cents", key=lambda call, ctx: "all"),
        PolicySelector(lambda ctx: policies[ctx.session.metadata["tenant"]]),
    )
    refunds = []
    deferred_calls = []
    closed_ids = set()

    @router.tool
    async def refund(cents: int, mode: str, call: Call, ctx: Context) -> str | Defer:
        refunds.append(cents)
        if mode == "defer":
            deferred_calls.append((ctx.session.id, call.id))
            return Defer(timeout=600)
        return "Refunded."

    @router.approver(gate=True)
    async def deny_fraud(call, ctx):
        return Deny("Fraud.") if call.input["mode"] == "fraud" else None

    @router.on_call_closed
    async def record_closure(closed, ctx):
        closed_ids.add(closed.call.id)

    def emit_call(sim_session, cents, mode="direct"):
        event = sim_session.emit(build_custom_call("refund", input={"cents": cents, "mode": mode}))
        return sim_session.calls[event["id"]]

    async def wait_until_closed(*calls):
        await wait_until(lambda: closed_ids >= {call.id for call in calls})

    async with Store(location) as store, Cluster(sim, router, location, poll=0.05, park_after=0) as cluster:
        inbox = Inbox(store)
        router.include(inbox)
        services = [await cluster.start() for _ in range(3)]
        sim_sessions = [sim.session(metadata={"tenant": tenant}) for tenant in ["acme"] * 5 + ["globex"]]
        denied_calls = [emit_call(sim_sessions[0], 50, "fraud"), emit_call(sim_sessions[5], 50)]
        open_calls = [emit_call(sim_sessions[1], 100, "defer"), *(emit_call(sim_sessions[i], 300) for i in (2, 3))]
        for sim_session in sim_sessions:
            await services[0].add(sim_session.id)
        await wait_until_closed(*denied_calls)
        while len(requests := await inbox.pending()) < 2 or not deferred_calls:
            await anyio.sleep(0.05)

        for service in services:
            await cluster.stop(service)
        services = [await cluster.start(park_after=600) for _ in range(3)]
        await inbox.allow(requests[0].id, by="ana", updated_input={"cents": 200, "mode": "direct"})
        await inbox.deny(requests[1].id, by="ana")
        await services[2].answer_call(*deferred_calls[0], "Refunded.")
        await wait_until_closed(*open_calls)
        assert refunds == [100, 200]

        new_sessions = [sim.session(metadata={"tenant": "acme"}) for _ in range(10)]
        for index, sim_session in enumerate(new_sessions):
            await services[index % 3].add(sim_session.id)
        await wait_until(lambda: len(execute_sql(location, "SELECT DISTINCT owner FROM session_router_sessions")) > 2)
        calls = [emit_call(new_sessions[index % 10], 20) for index in range(50)]
        await wait_until_closed(*calls)
    assert sum(refunds) == 1000
    assert sum("The quota" in get_content_text(call.answers[-1]) for call in calls) == 15
