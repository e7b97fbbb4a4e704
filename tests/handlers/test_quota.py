"""`Quota` limits a tool's calls or amounts, and counts each run once."""

import anyio
import pytest

from session_handlers import Policy, Quota, Rule
from session_router import Allow, ConfigurationError, Defer, Deny, Escalate, Schema, Store, ToolError, WiringError
from session_router.testing import Says

from ..clocks import virtual_time  # noqa: F401
from ..service.test_suspension import virtual_store_clock  # noqa: F401
from ..session.support import (
    allow_all_calls,
    build_builtin_call,
    build_custom_call,
    get_content_text,
    record_closed_calls,
)

pytestmark = pytest.mark.anyio


class Shop:
    """A `refund` tool, and calls to it in one session."""

    def __init__(self, sim, router, sim_session, store):
        self.sim = sim
        self.router = router
        self.sim_session = sim_session
        self.store = store
        self.refunds = []

        @router.tool(key="order")
        async def refund(
            cents: int | float | str | bool | None = None, customer: str = "ana", order: str | None = None
        ):
            self.refunds.append(cents)
            if customer == "failing":
                raise ToolError("Failed.")
            return "Refunded."

    def add_quota(self, **options):
        self.router.include(Quota("refund", **{"limit": 100, "sum_field": "cents"} | options))

    async def send_calls(self, *inputs, permission="allow", is_parallel=False):
        """Return the text of each call's result or denial."""
        calls = []
        for input in inputs:
            input = input if isinstance(input, dict) else {"cents": input}
            event = self.sim_session.emit(build_custom_call("refund", permission, input=input))
            calls.append(self.sim_session.calls[event["id"]])
            if not is_parallel:
                await self.sim.until(lambda: not self.sim_session.open_calls)
        await self.sim.until(lambda: not self.sim_session.open_calls)
        return [call.answers[-1].get("deny_message") or get_content_text(call.answers[-1]) for call in calls]


@pytest.fixture
async def shop(sim, client, router):
    async with Store(":memory:") as store:
        shop = Shop(sim, router, sim.session(), store)
        async with router.attach(client, shop.sim_session.id, store=store):
            yield shop


def answer_escalations(router, *decisions):
    remaining_decisions = list(decisions)
    escalates = []

    @router.escalation
    async def answer_escalation(call, escalate, ctx):
        escalates.append(escalate)
        return remaining_decisions.pop(0)

    return escalates


async def test_total_is_exact_and_the_denial_gives_the_remainder(shop):
    shop.add_quota(limit=0.3)
    texts = await shop.send_calls(0.1, 0.1, 0.2, 0.1, 1e-300, 0)
    assert shop.refunds == [0.1, 0.1, 0.1, 0]
    assert "This call needs 0.2, and 0.1 remains. Waiting will not help." in texts[2]


async def test_invalid_amount_is_refused(shop):
    shop.add_quota(on_exceeded="escalate")
    texts = await shop.send_calls(-1, {}, None, True, "5", 10**500)
    assert not shop.refunds
    assert all("cents must be a number of 0 or more" in text for text in texts)


async def test_window_slides(shop, virtual_store_clock):  # noqa: F811
    shop.add_quota(limit=2, window=100, sum_field=None)
    texts = []
    for amount in range(5):
        texts += await shop.send_calls(amount)
        await anyio.sleep(30)
    assert shop.refunds == [0, 1, 4]
    assert "2 calls in any 100 seconds, and 0 remain. Enough is free again in 40 seconds." in texts[2]


@pytest.mark.parametrize(("key", "expected_count"), [(None, 2), (lambda call, ctx: call.input["customer"], 3)])
async def test_total_is_per_session_or_per_key(sim, client, shop, key, expected_count):
    shop.add_quota(key=key)
    await shop.send_calls(100, {"cents": 100, "customer": "bo"})
    shop.sim_session = sim.session()
    async with shop.router.attach(client, shop.sim_session.id, store=shop.store):
        await shop.send_calls(100, {"cents": 100, "customer": "cy"})
    assert len(shop.refunds) == expected_count


async def test_denied_call_is_released_and_failed_call_is_kept(shop):
    shop.add_quota()

    @shop.router.approver(gate=True)
    async def deny_customer(call, ctx):
        return Deny() if call.input["customer"] == "denied" else None

    await shop.send_calls({"cents": 100, "customer": "denied"}, {"cents": 60, "customer": "failing"}, 50, 40)
    assert shop.refunds == [60, 40]


@pytest.mark.parametrize("is_parallel", [False, True])
async def test_repeated_business_key_reserves_once(shop, is_parallel):
    shop.add_quota()
    texts = await shop.send_calls(*[{"cents": 60, "order": "A1"}] * 3, is_parallel=is_parallel)
    await shop.send_calls(40, 1)
    assert (texts, shop.refunds) == (["Refunded."] * 3, [60, 40])


async def test_reservation_follows_changed_input(shop):
    shop.add_quota(key=lambda call, ctx: call.input["customer"])

    @shop.router.approver(gate=True)
    async def escalate_large_refund(call, ctx):
        return Escalate() if call.input["cents"] == 90 else None

    changes = [{"cents": 101}, {"cents": 100, "customer": "bo"}, {"cents": 20}]
    answer_escalations(shop.router, *(Allow(updated_input=change) for change in changes))
    await shop.send_calls(90, 90, 90, 81, 80, {"cents": 1, "customer": "bo"})
    assert shop.refunds == [100, 20, 80]


async def test_checking_a_change_reserves_nothing(shop):
    shop.add_quota()
    checks = []

    @shop.router.approver(gate=True)
    async def escalate_first_refund(call, ctx):
        return Escalate() if call.input["cents"] == 10 else None

    @shop.router.escalation
    async def check_changes(call, escalate, ctx):
        checks.extend([await ctx.check_updated_input({"cents": cents}) is None for cents in (101, 100)])
        await anyio.sleep(10)
        return Allow()

    shop.sim_session.emit(build_custom_call("refund", input={"cents": 10}))
    await anyio.sleep(1)
    await shop.send_calls(91, 90, is_parallel=True)
    assert (checks, shop.refunds) == ([False, True], [90, 10])


async def test_escalated_call_counts_only_if_allowed(shop):
    shop.add_quota(on_exceeded=Escalate("Over.", approvers=["ana"]))
    escalates = answer_escalations(shop.router, Deny(), Allow(by="ana"), Deny())
    await shop.send_calls(101, 50, 70, 1)
    assert shop.refunds == [50, 70]
    assert escalates[2].reason.endswith("This call needs 1, and 0 remains. Waiting will not help.")


async def test_quota_allows_nothing(shop):
    shop.add_quota(on_exceeded="escalate")
    escalates = answer_escalations(shop.router)
    assert await shop.send_calls(1, 101, permission="ask") == ["No approver allowed this call."] * 2
    shop.router.include(Policy(allow=[Rule("refund", input={"customer": "bo"})], otherwise="deny"))
    await shop.send_calls(101)
    assert (escalates, shop.refunds) == ([], [])


async def test_interrupted_deferral_keeps_its_reservation(sim, client, router):
    router.include(Quota("export", limit=1))
    closed_calls = record_closed_calls(router)

    @router.tool
    async def export():
        return Defer(timeout=100)

    async def call_export(agent):
        await agent.call("export", {})

    async with router.attach(client, sim.session(call_export).id) as session:
        await session.send("Go")
        await anyio.sleep(5)
        await session.interrupt()
        await session.wait()
        await session.run("Again")
    assert [(closed.status, closed.has_started) for closed in closed_calls] == [("cancelled", True), ("denied", False)]


@pytest.mark.slow
async def test_started_session_runs_calls_within_the_limit(sim, client, router):
    shop = Shop(sim, router, None, None)
    shop.add_quota()

    async def call_refund(agent):
        for cents in 60, 60, 40:
            await agent.call("refund", {"cents": cents})

    async with router.start_session(client, agent=sim.agent(call_refund), environment_id=sim.environment()) as session:
        await session.run("Go")
    assert shop.refunds == [60, 40]


async def test_call_that_another_client_allowed_is_limited(sim, client, router):
    shop = Shop(sim, router, sim.session(), ":memory:")
    shop.add_quota()
    for _ in range(2):
        call = shop.sim_session.emit(build_custom_call("refund", "ask", input={"cents": 60}))
        allow = {"type": "user.tool_confirmation", "tool_use_id": call["id"], "result": "allow"}
        await client.send_events(shop.sim_session.id, [allow])
    async with router.attach(client, shop.sim_session.id):
        await sim.until(lambda: not shop.sim_session.open_calls)
    assert shop.refunds == [60]


@pytest.mark.slow
@pytest.mark.parametrize(("seconds_in_approver", "expected_run_count"), [(50, 2), (0, 1)], ids=["unstarted", "unknown"])
async def test_restart_and_interrupt(sim, client, router, seconds_in_approver, expected_run_count):
    """Only a call whose tool started keeps its reservation, and a restart adds none."""
    router.include(Quota("work", limit=2))
    finished_runs = []

    @router.approver(gate=True)
    async def delay_call(call, ctx):
        await anyio.sleep(seconds_in_approver * call.input["is_slow"])

    @router.tool(idempotent=True)
    async def work(is_slow: bool):
        await anyio.sleep(50 * is_slow)
        finished_runs.append(is_slow)

    async def call_work(agent):
        for _ in range(3):
            await agent.call("work", {"is_slow": agent.message == "Slow"})

    session_id = sim.session(call_work).id
    async with Store(":memory:") as store:
        async with router.attach(client, session_id, store=store, grace=0) as session:
            await session.send("Slow")
            await anyio.sleep(5)
        async with router.attach(client, session_id, store=store) as session:
            await anyio.sleep(20)
            await session.interrupt()
            await session.wait()
            await session.run("Fast")
    assert len(finished_runs) == expected_run_count


def create_bash_session(sim, permission_policy):
    config = {"permission_policy": {"type": permission_policy}}
    return sim.session(tools=[{"type": "agent_toolset_20260401", "default_config": config}])


async def test_builtin_tool_is_limited(sim, client, router):
    router.include(Quota("bash", limit=2))
    allow_all_calls(router)
    sim_session = create_bash_session(sim, "always_ask")
    async with router.attach(client, sim_session.id):
        for _ in range(4):
            sim_session.emit(build_builtin_call())
        await sim.until(lambda: len(sim_session.received) == 4)
    assert sorted(event["result"] for event in sim_session.received) == ["allow", "allow", "deny", "deny"]


@pytest.mark.parametrize(
    ("tool", "sum_field", "permission_policy", "expected_text"),
    [
        ("payout", None, "always_ask", "neither the router nor the agent"),
        ("mcp__crm__update", None, "always_ask", "neither the router nor the agent"),
        ("refund", "cent", "always_ask", "Did you mean 'cents'"),
        ("bash", None, "always_allow", "without asking"),
        ("bash", None, "auto", "without asking"),
    ],
)
async def test_unenforceable_quota_fails_the_attach(
    sim, client, router, tool, sum_field, permission_policy, expected_text
):
    Shop(sim, router, None, None)
    router.include(Quota(tool, limit=1, sum_field=sum_field))
    with pytest.raises((ConfigurationError, WiringError), match=expected_text):
        async with router.attach(client, create_bash_session(sim, permission_policy).id):
            pass


@pytest.mark.parametrize(("tool", "sum_field"), [("payout", None), ("refund", "cent")])
async def test_invalid_quota_creates_no_session(sim, client, router, tool, sum_field):
    Shop(sim, router, None, None)
    router.include(Quota(tool, limit=1, sum_field=sum_field))
    agent = await client.create_agent(name="shop", model="claude-sonnet-5")
    with pytest.raises(ConfigurationError, match="The quota"):
        async with router.start_session(client, agent=agent["id"], environment_id=sim.environment()):
            pass
    assert not sim.sessions


@pytest.mark.parametrize("tool", ["bash", "Bash"])
async def test_started_session_asks_for_a_builtin_tool_with_a_quota(sim, client, router, tool):
    router.include(Quota(tool, limit=1), Policy(otherwise="allow"))

    async def run_commands(agent):
        await agent.say(str([(await agent.call("bash", {"command": "ls"})).allowed for _ in range(2)]))

    agent = sim.agent(run_commands, tools=[{"type": "agent_toolset_20260401"}])
    async with router.start_session(client, agent=agent, environment_id=sim.environment()) as session:
        assert (await session.run("Go")).text == "[True, False]"


@pytest.mark.parametrize(
    "options",
    [
        {"limit": -1},
        {"limit": True},
        {"limit": float("nan")},
        {"limit": 1.5},
        {"window": 0},
        {"sum_field": ""},
        {"key": "customer"},
        {"key": lambda call: 1},
        {"on_exceeded": "allow"},
    ],
)
def test_invalid_argument_is_an_error(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Quota("refund", **{"limit": 1} | options)


async def test_conversation_is_limited_across_turns(sim, client, router):
    shop = Shop(sim, router, None, None)
    shop.add_quota()
    conversation = router.conversation(client, model="claude-sonnet-5", max_tokens=100)
    for cents in 60, 60, 40:
        sim.messages.reply(Says(Says.call("refund", {"cents": cents})), "Done")
        await conversation.send("Go")
    assert shop.refunds == [60, 40]


async def test_old_rows_are_pruned_and_totals_are_kept(shop, virtual_store_clock):  # noqa: F811
    shop.add_quota(key=lambda call, ctx: "all")
    shop.add_quota(window=60, key=lambda call, ctx: call.input["customer"])
    await shop.send_calls(60)
    await anyio.sleep(1)

    def age_rows(tx):
        for table in "buckets", "reservations":
            tx.execute(f"UPDATE session_router_quota_{table} SET prune_at = prune_at - 31 * 86400")

    await shop.store.transact(Schema("test", []), age_rows)
    shop.add_quota(name="restarted", limit=0)
    await shop.send_calls({"cents": 1, "customer": "bo"})
    await anyio.sleep(1)
    queries = "SELECT * FROM session_router_quota_reservations", "SELECT total FROM session_router_quota_buckets"
    rows, totals = await shop.store.transact(
        Schema("test", []), lambda tx: [tx.execute(query).fetchall() for query in queries]
    )
    assert (rows, sorted(totals)) == ([], [("0",), ("60",)])
