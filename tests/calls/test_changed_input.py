"""A tool runs on the input that was allowed, and never on the model's once that was changed."""

import json

import anyio
import pytest

from session_handlers import AuditLog, Policy, Rule
from session_router import Allow, Deny, Escalate, Schema, SessionError, Store, WiringError
from session_router.testing import Says

from ..session.support import (
    build_builtin_call,
    build_custom_call,
    get_content_text,
    record_closed_calls,
    record_errors,
)

pytestmark = pytest.mark.anyio

ORIGINAL = {"order": "A1", "cents": 9000}
LOWERED = {"order": "A1", "cents": 2000}


@pytest.fixture
def refunds(router):
    refunds = []

    @router.tool(key="order")
    async def refund(order: str, cents: int, note: str = ""):
        refunds.append((order, cents))
        return f"Refunded {cents}."

    @router.approver(tool=["refund", "bash"])
    async def review_refund(call, ctx):
        cents = call.input.get("cents", 9000)
        if cents > 50_000:
            return Deny("Too large.")
        if cents > 10_000:
            return Escalate(required_approvals=2)
        return Escalate() if cents > 5000 else Allow()

    return refunds


def allow_with_input(router, updated_input):
    escalated_calls = []

    @router.escalation
    async def change_input(call, escalate, ctx):
        escalated_calls.append(call)
        return Allow(by="ana", updated_input=updated_input)

    return escalated_calls


async def answer_call(sim, client, router, event, **options):
    """Return the last answer to a call in a new session."""
    sim_session = sim.session()
    async with router.attach(client, sim_session.id, **options):
        sim_session.emit(event)
        await sim.until(lambda: not sim_session.open_calls)
    return sim_session.received[-1]


@pytest.mark.parametrize("permission", ["allow", "ask"])
async def test_tool_model_and_reports_get_the_change(sim, client, router, refunds, permission):
    allow_with_input(router, LOWERED)
    closed_calls = record_closed_calls(router)
    records = []

    @router.auditor
    async def save_record(record, ctx):
        records.append((record.decision, record.call.input["cents"], record.updated_input["cents"]))

    result = await answer_call(sim, client, router, build_custom_call("refund", permission, input=ORIGINAL))
    assert refunds == [("A1", 2000)]
    assert get_content_text(result).startswith("Refunded 2000.")
    assert get_content_text(result).endswith(": cents was changed from 9000 to 2000.")
    assert set(records) == {(decision, 9000, 2000) for decision in ("allow", "start", "result")}
    assert [(closed.call.input, closed.updated_input) for closed in closed_calls] == [(ORIGINAL, LOWERED)]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_audit_log_has_both_versions(sim, client, router, refunds, tmp_path):
    allow_with_input(router, LOWERED)
    router.include(AuditLog(tmp_path / "audit.jsonl", inputs=True))
    await answer_call(sim, client, router, build_custom_call("refund", input=ORIGINAL))
    entry = json.loads((tmp_path / "audit.jsonl").read_text().splitlines()[0])
    assert (entry["by"], entry["input"]["cents"], entry["updated_input"]["cents"]) == ("ana", 9000, 2000)


@pytest.mark.parametrize(
    ("tool", "updated_input", "expected_text"),
    [
        ("refund", {"order": "A1", "cents": "2000"}, "Invalid input"),
        ("refund", {"cents": 2000}, "Invalid input"),
        ("refund", {}, "Invalid input"),
        ("refund", {"order": "A1", "cents": 60_000}, "Too large."),
        ("refund", {"order": "A1", "cents": 20_000}, "other or more people"),
        ("bash", {"command": "ls"}, "cannot be changed"),
    ],
)
async def test_bad_change_is_refused(sim, client, router, refunds, tool, updated_input, expected_text):
    denials = []

    @router.escalation
    async def change_input(call, escalate, ctx):
        denials.append(await ctx.check_updated_input(updated_input))
        assert (ctx.get_input_schema(call.full_name) is None) == (tool == "bash")
        return Allow(updated_input=updated_input)

    event = build_builtin_call() if tool == "bash" else build_custom_call(tool, "ask", input=ORIGINAL)
    answer = await answer_call(sim, client, router, event)
    assert (answer["result"], refunds) == ("deny", [])
    assert expected_text in answer["deny_message"]
    assert denials == [Deny(answer["deny_message"])]


async def test_change_that_another_escalation_handler_would_get_is_refused(sim, client, router, refunds):
    @router.escalation(when=lambda call, ctx: call.input["order"] == "VIP")
    async def ask_director(call, escalate, ctx):
        return Deny()

    allow_with_input(router, ORIGINAL | {"order": "VIP"})
    answer = await answer_call(sim, client, router, build_custom_call("refund", "ask", input=ORIGINAL))
    assert (answer["result"], refunds) == ("deny", [])


async def test_equal_input_is_a_plain_allow(sim, client, router, refunds):
    allow_with_input(router, ORIGINAL | {"note": ""})
    result = await answer_call(sim, client, router, build_custom_call("refund", input=ORIGINAL))
    assert get_content_text(result) == "Refunded 9000."


async def test_business_key_uses_the_changed_input(sim, client, router, refunds):
    allow_with_input(router, {"order": "B2", "cents": 2000})

    async def call_refunds(agent):
        for input in ORIGINAL, {"order": "B2", "cents": 2000}, {"order": "A1", "cents": 1}:
            results.append((await agent.call("refund", input)).text)

    results = []
    async with router.attach(client, sim.session(call_refunds).id) as session:
        await session.run("Go")
    assert refunds == [("B2", 2000), ("A1", 1)]
    assert results[1:] == ["Refunded 2000.", "Refunded 1."]


@pytest.mark.slow
@pytest.mark.parametrize("lost_records", ["none", "decision", "change", "all"])
async def test_next_attach_never_runs_the_original_input(sim, client, router, refunds, lost_records):
    escalated_calls = allow_with_input(router, LOWERED)
    sim_session = sim.session()
    is_blocked = True

    @router.check_tool_start
    async def block_start(call, ctx):
        if is_blocked:
            await anyio.sleep_forever()

    async with Store(":memory:") as store:
        async with router.attach(client, sim_session.id, store=store):
            sim_session.emit(build_custom_call("refund", "ask", input=ORIGINAL))
            await anyio.sleep(5)
        assert [event["result"] for event in sim_session.received] == ["allow"]
        statement = "DELETE FROM session_router_records WHERE ? IN (kind, 'all')"
        await store.transact(Schema("test", []), lambda tx: tx.execute(statement, [lost_records]))
        is_blocked = False
        async with router.attach(client, sim_session.id, store=store):
            await sim.until(lambda: not sim_session.open_calls)
    assert refunds == ([] if lost_records == "change" else [("A1", 2000)])
    assert len(escalated_calls) == 1 + (lost_records == "all")


async def test_change_by_an_approver_passes_the_other_approvers(router, call_tool):
    router.include(Policy(deny=[Rule("greet", input={"name": "Dr. No"})], otherwise="allow"))

    @router.tool
    async def greet(name: str):
        return f"Hello {name}."

    @router.approver(tool="greet")
    async def add_title(call, ctx):
        return Allow(updated_input={"name": f"Dr. {call.input['name']}"})

    assert get_content_text(await call_tool("greet", name="Who")).startswith("Hello Dr. Who.")
    assert get_content_text(await call_tool("greet", name="No")).startswith("The call was denied")


async def test_conflicting_changes_are_denied(router, refunds, call_tool):
    errors = record_errors(router)
    for cents in 1, 2:

        async def set_cents(call, ctx, cents=cents):
            return Allow(updated_input={"order": "A1", "cents": cents})

        router.approver(tool="refund")(set_cents)
    assert (await call_tool("refund", **LOWERED))["is_error"]
    assert (refunds, list(map(type, errors))) == ([], [WiringError])


async def test_manual_answer_cannot_change_input(sim, client, router):
    sim_session = sim.session()
    call = sim_session.emit(build_builtin_call())
    async with router.attach(client, sim_session.id) as session:
        with pytest.raises(SessionError, match="cannot change input"):
            await session.answer(call["id"], Allow(updated_input={"command": "ls"}))
    assert not sim_session.received


async def test_conversation_runs_the_changed_input(sim, client, router, refunds):
    allow_with_input(router, LOWERED)
    sim.messages.reply(Says(Says.call("refund", ORIGINAL)), "Done")
    await router.conversation(client, model="claude-sonnet-5", max_tokens=100).send("Go")
    assert refunds == [("A1", 2000)]
    assert "from 9000 to 2000" in get_content_text(sim.messages.prompts[-1].results[0])


@pytest.mark.parametrize("updated_input", [[1], "text", {"a": float("nan")}, {"a": object()}, {"a": "\ud800"}])
def test_updated_input_must_be_a_json_object(updated_input):
    with pytest.raises((TypeError, ValueError), match="updated_input"):
        Allow(updated_input=updated_input)


@pytest.mark.parametrize(("has_failed", "expected_cents"), [(False, [2000]), (True, [])])
async def test_approvers_change_is_not_lost_with_the_store(sim, client, router, has_failed, expected_cents):
    paid_cents = []
    is_first_attach = True

    @router.tool
    async def refund(order: str, cents: int):
        paid_cents.append(cents)

    @router.approver
    async def lower_amount(call, ctx):
        if has_failed and not is_first_attach:
            raise ConnectionError
        return Allow(updated_input=LOWERED)

    @router.check_tool_start
    async def block_start(call, ctx):
        if is_first_attach:
            await anyio.sleep_forever()

    sim_session = sim.session()
    async with Store(":memory:") as store, router.attach(client, sim_session.id, store=store):
        sim_session.emit(build_custom_call("refund", "ask", input=ORIGINAL))
        await anyio.sleep(5)
    assert [event["result"] for event in sim_session.received] == ["allow"]
    is_first_attach = False
    async with Store(":memory:") as store, router.attach(client, sim_session.id, store=store):
        await sim.until(lambda: not sim_session.open_calls)
    assert paid_cents == expected_cents
