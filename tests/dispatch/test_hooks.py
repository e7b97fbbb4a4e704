"""The hooks that policies, inboxes and audit logs use."""

import anyio
import pytest
import structlog

from session_router import Allow, Deny, Done, events

from ..session.support import allow_all_calls, build_builtin_call, build_custom_call, record_errors, register_work_tool

pytestmark = pytest.mark.anyio


def record_answers(router):
    """Return a list that gets (tool name, verdict, decided by, delivered) for each `on_answer` report."""
    reports = []

    @router.on_answer
    async def record_answer(answered, ctx):
        reports.append((answered.call.name, answered.verdict, answered.by.rpartition(".")[2], answered.delivered))

    return reports


async def test_on_answer_runs_after_the_decision_and_after_delivery(sim, client, router):
    reports = record_answers(router)
    sim_session = sim.session()
    register_work_tool(router)

    @router.approver(gate=True)
    async def decide_call(call, ctx):
        return Deny("No", by="rule 7") if call.name == "bash" else Allow()

    async with router.attach(client, sim_session.id):
        for call in (build_builtin_call(), build_custom_call()):
            sim_session.emit(call)
            await anyio.sleep(1)
    assert reports == [
        ("bash", "deny", "rule 7", None),
        ("bash", "deny", "rule 7", True),
        ("work", "allow", "decide_call", None),
        ("work", "result", "tool", None),
        ("work", "result", "tool", True),
    ]


@pytest.mark.parametrize("is_call_closed", [True, False])
async def test_on_answer_reports_an_undelivered_answer(sim, client, router, is_call_closed):
    reports = record_answers(router)
    sim_session = sim.session()
    allow_all_calls(router)
    sim.faults.fail("POST *", 503, times=1000)
    async with router.attach(client, sim_session.id):
        call = sim_session.emit(build_builtin_call())
        await anyio.sleep(5)
        if is_call_closed:
            sim_session.emit({"type": "agent.tool_result", "tool_use_id": call["id"], "is_error": True})
    assert [delivered for *_, delivered in reports] == [None, False]


@pytest.mark.parametrize(("decision", "verdict"), [(None, "deny"), (Allow(), "allow")])
async def test_fallback_approver_runs_only_when_other_approvers_abstain(sim, client, router, decision, verdict):
    @router.approver(fallback=True)
    async def deny_by_default(call, ctx):
        return Deny("By default")

    @router.approver
    async def return_decision(call, ctx):
        return decision

    sim_session = sim.session()
    async with router.attach(client, sim_session.id):
        sim_session.emit(build_builtin_call())
        (answer,) = await sim.until(lambda: sim_session.received)
    assert (answer["result"], answer.get("deny_message")) == (verdict, None if decision else "By default")


async def test_each_handler_gets_its_own_copy_of_the_call_input(sim, client, router):
    @router.on(events.ToolUse)
    async def mutate_event(event, ctx):
        event.input["paths"].clear()

    @router.on_answer
    async def mutate_report(report, ctx):
        report.call.input["paths"].clear()

    @router.approver
    async def mutate_call(call, ctx):
        await anyio.sleep(1)
        call.input["paths"].pop()

    approved_calls = allow_all_calls(router)

    @router.tool
    async def remove(paths: list[str]):
        return paths

    sim_session = sim.session()
    async with router.attach(client, sim_session.id):
        call = sim_session.emit(build_custom_call("remove", "ask", input={"paths": ["a", "b"]}))
        result = await sim.until(lambda: sim_session.calls[call["id"]].result)
    assert approved_calls[0].input == {"paths": ["a", "b"]}
    assert result["content"][0]["text"] == '["a","b"]'


async def test_on_attach_runs_after_the_history_is_read_and_before_any_answer(sim, client, router):
    allow_all_calls(router)
    sim_session = sim.session()
    snapshots = []

    @router.on_attach
    async def record_state(ctx):
        await anyio.sleep(5)
        snapshots.append((ctx.origin, len(ctx.session.open_calls), len(sim.posts)))

    sim_session.emit(build_builtin_call())
    async with router.attach(client, sim_session.id):
        await sim.until(lambda: sim_session.received)
    assert snapshots == [(sim_session.id, 1, 0)]


async def test_failed_agent_check_rejects_a_new_session_and_blocks_messages_to_a_started_one(sim, client, router):
    errors = record_errors(router)
    tool = {"type": "custom", "name": "risky", "description": "Risky", "input_schema": {"type": "object"}}

    @router.check_agent
    def reject_tools(agent):
        if agent["tools"]:
            raise PermissionError("No tools")

    async def run_primary(agent):
        await agent.say("Hello")

    with pytest.raises(PermissionError):
        async with router.attach(client, sim.session(run_primary, tools=[tool]).id):
            pytest.fail("attached")
    async with router.attach(client, sim.session(run_primary).id) as session:
        await session.run("Go")
        await client.update_session(session.id, agent={"tools": [tool]})
        await anyio.sleep(1)
        with pytest.raises(PermissionError):
            await session.send("More")
    async with router.attach(client, session.id) as session:
        assert isinstance(await session.wait(), Done)
        await client.update_session(session.id, agent={"tools": []})
        await anyio.sleep(1)
        assert isinstance(await session.run("More"), Done)
    assert [str(error) for error in errors] == ["No tools"] * 2


async def test_failure_log_is_compatible_with_structlog_console_renderer(sim, client, router, capsys):
    structlog.configure()

    @router.tool
    async def work():
        raise KeyError

    sim_session = sim.session()
    async with router.attach(client, sim_session.id):
        sim_session.emit(build_custom_call())
        await sim.until(lambda: sim_session.received)
    assert "a tool failed" in capsys.readouterr().out
