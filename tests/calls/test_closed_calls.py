"""`on_call_closed` reports each call that an approver or a tool received, once, however the call ends."""

import anyio
import attrs
import pytest

from session_router import Allow, Call, Deny, Escalate, NotFoundError, Store, ToolError
from session_router.testing import Says

from ..clocks import wait_until
from ..conversation.support import WORK_REPLY, cancel_after
from ..session.support import (
    allow_all_calls,
    build_builtin_call,
    build_custom_call,
    record_closed_calls,
    record_errors,
    register_work_tool,
)

pytestmark = pytest.mark.anyio


@pytest.fixture
async def store(anyio_backend):
    async with Store(":memory:") as store:
        yield store


def get_statuses(closed_calls):
    return [(closed.status, closed.has_started) for closed in closed_calls]


def escalate_forever(router):
    escalated_calls = []

    @router.approver(gate=True)
    async def escalate_call(call, ctx):
        return Escalate()

    @router.escalation
    async def wait_forever(call, escalate, ctx):
        escalated_calls.append(call)
        await anyio.sleep_forever()

    return escalated_calls


def create_session(sim, name, permission):
    async def call_tool(agent):
        await agent.call(name, {}, permission=permission)

    return sim.session(call_tool)


@pytest.mark.parametrize("permission", ["allow", "ask"])
async def test_status_of_each_answer_precedes_the_outcome(sim, client, router, permission):
    closed_calls = record_closed_calls(router)

    @router.tool(timeout=5)
    async def work(mode: str):
        if mode == "error":
            raise ToolError("The call was denied, so the tool did not run.")
        await anyio.sleep(10 if mode == "timeout" else 0)

    @router.approver(gate=True)
    async def decide_call(call, ctx):
        return Deny() if call.input["mode"] == "deny" else Allow()

    async def call_tools(agent):
        for mode in "result", "error", "timeout", "deny":
            await agent.call("work", {"mode": mode}, permission=permission)
        for mode in "allow", "deny":
            await agent.call("bash", {"mode": mode}, permission="ask")
        await agent.call("bash", {"mode": "unasked"}, permission="allow")

    async with router.attach(client, sim.session(call_tools).id) as session:
        await session.run("Go")
        assert [(closed.call.input["mode"], closed.status, closed.has_started) for closed in closed_calls] == [
            ("result", "completed", True),
            ("error", "failed", True),
            ("timeout", "unknown", True),
            ("deny", "denied", False),
            ("allow", "allowed", False),
            ("deny", "denied", False),
        ]


@pytest.mark.slow
@pytest.mark.parametrize("is_attached", [True, False], ids=["attached", "detached"])
@pytest.mark.parametrize("action", ["interrupt", "archive", "delete"])
@pytest.mark.parametrize("stage", ["escalated", "running"])
async def test_call_that_the_server_closes(sim, client, router, store, stage, action, is_attached):
    closed_calls = record_closed_calls(router)
    started_ids = register_work_tool(router, seconds=100)
    received = escalate_forever(router) if stage == "escalated" else started_ids
    sim_session = create_session(sim, "work", "allow")

    async def close_call():
        if action == "interrupt":
            await client.send_events(sim_session.id, [{"type": "user.interrupt"}])
        else:
            getattr(sim_session, action)()
        await anyio.sleep(10)

    async with router.attach(client, sim_session.id, store=store, grace=0) as session:
        await session.send("Go")
        await sim.until(lambda: received)
        if is_attached:
            await close_call()
    assert len(closed_calls) == is_attached
    if not is_attached:
        await close_call()
    for _ in range(2):
        with pytest.raises(NotFoundError) if action == "delete" else anyio.CancelScope():
            async with router.attach(client, sim_session.id, store=store):
                await anyio.sleep(30)
    assert get_statuses(closed_calls) == [("cancelled", False) if stage == "escalated" else ("unknown", True)]


@pytest.mark.parametrize(
    ("call", "answer", "expected_status"),
    [
        (build_builtin_call(), {"type": "user.tool_confirmation", "result": "allow"}, "allowed"),
        (build_builtin_call(), {"type": "user.tool_confirmation", "result": "deny"}, "denied"),
        (build_custom_call(), {"type": "user.custom_tool_result", "content": []}, "completed"),
        (build_custom_call(), {"type": "user.custom_tool_result", "content": [], "is_error": True}, "failed"),
    ],
)
async def test_answer_of_another_client(sim, client, router, call, answer, expected_status):
    closed_calls = record_closed_calls(router)
    register_work_tool(router)
    escalated_calls = escalate_forever(router)
    sim_session = sim.session()
    async with router.attach(client, sim_session.id):
        call_id = sim_session.emit(call)["id"]
        await sim.until(lambda: escalated_calls)
        id_field = "tool_use_id" if "result" in answer else "custom_tool_use_id"
        await client.send_events(sim_session.id, [answer | {id_field: call_id}])
        await wait_until(lambda: closed_calls)
    assert get_statuses(closed_calls) == [(expected_status, False)]


async def test_two_attaches_that_share_a_store_report_once(sim, client, router, store):
    closed_calls = record_closed_calls(router)
    allow_all_calls(router)
    register_work_tool(router, seconds=1)
    session_id = create_session(sim, "work", "ask").id
    async with (
        router.attach(client, session_id, store=store) as session,
        router.attach(client, session_id, store=store),
    ):
        await session.run("Go")
        await anyio.sleep(10)
    assert get_statuses(closed_calls) == [("completed", True)]


async def test_handler_that_a_shutdown_cancels_is_called_by_the_next_attach(sim, client, router, store):
    register_work_tool(router)
    statuses = []

    @router.on_call_closed
    async def block_first_report(closed, ctx):
        statuses.append(closed.status)
        if len(statuses) == 1:
            await anyio.sleep_forever()

    session_id = create_session(sim, "work", "allow").id
    async with router.attach(client, session_id, store=store) as session:
        await session.send("Go")
        await sim.until(lambda: statuses)
    for _ in range(2):
        async with router.attach(client, session_id, store=store):
            await anyio.sleep(1)
    assert statuses == ["completed", "completed"]


async def test_failing_handler_does_not_stop_the_others(router, call_tool):
    errors = record_errors(router)
    register_work_tool(router)

    @router.on_call_closed
    async def raise_error(closed, ctx):
        raise KeyError

    closed_calls = record_closed_calls(router, tool="work")
    filtered_calls = record_closed_calls(router, when=lambda call, ctx: call.name != "work")
    await call_tool("work")
    assert (len(closed_calls), filtered_calls, list(map(type, errors))) == (1, [], [KeyError])


async def test_conversation_reports_results_denials_and_cancelled_calls(sim, client, router, store):
    closed_calls = record_closed_calls(router)

    @router.tool(permission="ask")
    async def work(call: Call, mode: str = "wait"):
        return "worked"

    @router.approver
    async def decide_call(call, ctx):
        if call.input["mode"] == "wait":
            await anyio.sleep(50)
        return Allow() if call.input["mode"] == "allow" else Deny()

    calls = Says(Says.call("work", {"mode": "allow"}), Says.call("work", {"mode": "deny"}), Says.call("absent"))
    sim.messages.reply(calls, "Done", WORK_REPLY)
    conversation = router.conversation(client, model="claude-sonnet-5", max_tokens=100, store=store)
    await conversation.send("Go")
    await cancel_after(5, conversation.send("Again"))
    assert get_statuses(closed_calls) == [("completed", True), ("denied", False)]
    await conversation.delete()
    assert get_statuses(closed_calls[2:]) == [("cancelled", False)]


@pytest.mark.parametrize("is_external", [False, True])
@pytest.mark.parametrize(("result", "expected_status"), [("allow", "allowed"), ("deny", "denied")])
async def test_status_of_a_call_whose_confirmation_is_only_on_the_child(
    sim, client, router, is_external, result, expected_status
):
    sim.quirks = attrs.evolve(sim.quirks, child_answers_on="child")
    closed_calls = record_closed_calls(router)

    @router.approver
    async def decide_call(call, ctx):
        if not is_external:
            return Allow() if result == "allow" else Deny()
        confirmation = {"type": "user.tool_confirmation", "tool_use_id": call.id, "result": result}
        await client.send_events(sim_session.id, [confirmation])
        return await anyio.sleep_forever()

    async def call_bash(agent):
        await agent.call("bash", {}, permission="ask")

    async def delegate_call(agent):
        await agent.delegate("helper", call_bash)

    sim_session = sim.session(delegate_call)
    async with router.attach(client, sim_session.id) as session:
        await session.run("Go", timeout=60)
    assert get_statuses(closed_calls) == [(expected_status, False)]
