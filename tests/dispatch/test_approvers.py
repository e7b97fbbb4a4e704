"""How the decisions of approvers and escalation handlers become a tool confirmation."""

import contextlib
import itertools

import anyio
import pytest

from session_router import Allow, Blocked, Deny, Escalate, Router

from ..clocks import advance_clock
from ..session.support import (
    allow_all_calls,
    build_builtin_call,
    build_custom_call,
    cross_post,
    get_content_text,
    record_errors,
    register_work_tool,
)

pytestmark = pytest.mark.anyio


def register_approver(router, decision, seconds=0, **options):
    """Register an approver that returns `decision` after `seconds`, or raises it if it is an exception."""

    @router.approver(**options)
    async def decide_call(call, ctx):
        await anyio.sleep(seconds)
        if isinstance(decision, BaseException):
            raise decision
        return decision


def register_escalation_handler(router, decision, seconds=0, **filters):
    """Register a handler that returns `decision` after `seconds`. Return the list of escalation reasons."""
    reasons = []

    @router.escalation(**filters)
    async def decide_escalation(call, escalate, ctx):
        reasons.append(escalate.reason)
        await anyio.sleep(seconds)
        return decision

    return reasons


@pytest.fixture
def get_answer(sim, client, router):
    """Emit a call in a new session. Return its only answer, or None if it is not answered."""

    async def emit_call(call):
        sim_session = sim.session()
        async with router.attach(client, sim_session.id):
            sim_session.emit(call)
            with contextlib.suppress(TimeoutError):
                await sim.until(lambda: sim_session.received, timeout=1000)
            await anyio.sleep(1)
        assert len(sim_session.received) <= 1
        return next(iter(sim_session.received), None)

    return emit_call


@pytest.mark.parametrize(
    "decisions", list(itertools.product([Allow(), Escalate("Risky"), Deny("No"), None], repeat=2)), ids=str
)
async def test_deny_overrides_escalate_and_escalate_overrides_allow_across_routers(router, get_answer, decisions):
    nested_router = Router()
    register_approver(router, decisions[0])
    register_approver(nested_router, decisions[1])
    router.include(nested_router)
    reasons = register_escalation_handler(router, Deny("Denied by the user"))
    answer = await get_answer(build_builtin_call())
    if Deny("No") in decisions:
        assert (answer["deny_message"], reasons) == ("No", [])
    elif Escalate("Risky") in decisions:
        assert (answer["deny_message"], reasons) == ("Denied by the user", ["Risky"])
    elif Allow() in decisions:
        assert answer["result"] == "allow"
    else:
        assert answer["deny_message"] == "No approver allowed this call."


@pytest.mark.parametrize("decision", [KeyError("secret"), SystemExit(), True, "allow", Allow], ids=repr)
async def test_approver_exception_or_invalid_return_value_denies(router, get_answer, decision):
    errors = record_errors(router)
    allow_all_calls(router)
    register_approver(router, decision)
    assert (await get_answer(build_builtin_call()))[
        "deny_message"
    ] == "The call could not be approved, because an approver failed."
    assert len(errors) == 1


async def is_safe(call):
    return False


@pytest.mark.parametrize("predicate", [lambda call, ctx: call.input["absent"], lambda call, ctx: is_safe(call)])
async def test_predicate_that_raises_or_returns_a_coroutine_denies(router, get_answer, predicate):
    allow_all_calls(router, when=predicate)
    assert (await get_answer(build_builtin_call()))["result"] == "deny"


@pytest.mark.parametrize(
    ("options", "seconds", "expected"),
    [({}, 59, "allow"), ({}, 61, "deny"), ({"timeout": 5}, 6, "deny"), ({"timeout": 100}, 99, "allow")],
)
async def test_approver_timeout_denies(router, get_answer, options, seconds, expected):
    register_approver(router, Allow(), seconds, **options)
    assert (await get_answer(build_builtin_call()))["result"] == expected


async def test_allow_returned_after_the_timeout_denies(router, get_answer):
    @router.approver(timeout=1)
    async def allow_after_timeout(call, ctx):
        with anyio.CancelScope(shield=True):
            await anyio.sleep(2)
        return Allow()

    assert "within 1 seconds" in (await get_answer(build_builtin_call()))["deny_message"]


async def test_allow_after_blocking_the_loop_past_the_timeout_denies(router, get_answer):
    @router.approver(timeout=1)
    async def allow_without_suspending(call, ctx):
        advance_clock(2)
        return Allow()

    assert "within 1 seconds" in (await get_answer(build_builtin_call()))["deny_message"]


@pytest.mark.parametrize(
    ("escalate", "decision", "seconds", "expected"),
    [
        (Escalate(), Allow(), 899, "allow"),
        (Escalate(), Allow(), 901, "deny"),
        (Escalate(timeout=5), Allow(), 6, "deny"),
        (Escalate(), None, 0, "deny"),
        (Escalate(), Escalate(), 0, "deny"),
    ],
)
async def test_escalation_denies_on_timeout_or_without_a_decision(
    router, get_answer, escalate, decision, seconds, expected
):
    register_approver(router, escalate)
    register_escalation_handler(router, decision, seconds)
    assert (await get_answer(build_builtin_call()))["result"] == expected


async def test_first_matching_escalation_handler_decides_and_no_match_denies(router, get_answer):
    register_approver(router, Escalate("Risky"))
    first_reasons = register_escalation_handler(router, Allow(), tool="write")
    second_reasons = register_escalation_handler(router, Deny(), tool=["write", "edit"])
    assert (await get_answer(build_builtin_call("write")))["result"] == "allow"
    assert (await get_answer(build_builtin_call("bash")))["deny_message"].endswith("not configured. Risky")
    assert (first_reasons, second_reasons) == (["Risky"], [])


async def test_call_that_matches_no_approver_is_not_answered(sim, client, router):
    approved_calls = allow_all_calls(router, tool="bash", agent="reviewer")

    async def run_primary(agent):
        await agent.call("bash", {}, permission="ask")

    async with router.attach(client, sim.session(run_primary).id) as session:
        assert isinstance(await session.run("Go"), Blocked)
    assert (approved_calls, len(sim.posts)) == ([], 1)


async def test_builtin_tool_filter_does_not_match_an_mcp_tool(router, get_answer):
    allow_all_calls(router, tool="read")
    assert (await get_answer(build_builtin_call("read")))["result"] == "allow"
    assert await get_answer(build_builtin_call("read", type="agent.mcp_tool_use", mcp_server_name="files")) is None


@pytest.mark.parametrize("permission", ["allow", "deny"])
async def test_call_allowed_or_denied_by_the_server_skips_approvers(router, get_answer, permission):
    approved_calls = allow_all_calls(router, gate=True)
    assert await get_answer(build_builtin_call(permission=permission)) is None
    assert not approved_calls


@pytest.mark.parametrize("thread_kind", ["primary", "subagent", "run"])
async def test_builtin_mcp_and_custom_calls_are_answered_in_any_thread(sim, client, router, thread_kind):
    approved_calls = allow_all_calls(router)
    started_call_ids = []
    results = []

    @router.tool
    async def work(n: int):
        started_call_ids.append(n)

    async def call_tools(agent):
        for name, server in ("bash", None), ("merge", "github"), ("work", None):
            results.append((await agent.call(name, {"n": 1}, server=server, permission="ask")).allowed)

    async def run_primary(agent):
        if thread_kind == "run":
            await agent.workflow("audit", lambda run: run.agents(call_tools, "Go"))
        else:
            await (call_tools(agent) if thread_kind == "primary" else agent.delegate("helper", call_tools))

    sim_session = sim.session(run_primary)
    async with router.attach(client, sim_session.id) as session:
        await session.run("Go")
    assert [(call.kind, call.full_name, call.input) for call in approved_calls] == [
        ("builtin", "bash", {"n": 1}),
        ("mcp", "mcp__github__merge", {"n": 1}),
        ("custom", "work", {"n": 1}),
    ]
    assert [call.thread_id for call in approved_calls] == [call.thread.id for call in sim_session.calls.values()]
    assert (results, started_call_ids, sim.refusals) == ([True] * 3, [1], [])


async def test_answers_that_are_ready_together_share_one_post(sim, client, router):
    allow_all_calls(router)
    sim_session = sim.session()
    async with router.attach(client, sim_session.id):
        for index in range(25):
            cross_post(sim_session, sim_session.add_thread(f"helper {index}"), build_builtin_call())
        await sim.until(lambda: not sim_session.open_calls)
    assert [len(post) for post in sim.posts] == [25]


async def test_slow_approver_does_not_delay_other_calls(sim, client, router):
    register_approver(router, Allow(), 50, tool="bash")
    allow_all_calls(router)
    sim_session = sim.session()
    async with router.attach(client, sim_session.id):
        call_ids = [sim_session.emit(build_builtin_call(name))["id"] for name in ("bash", "read")]
        await sim.until(lambda: not sim_session.open_calls)
    assert [answer["tool_use_id"] for answer in sim_session.received] == call_ids[::-1]


@pytest.mark.parametrize(
    "invalid_fields", [{"input": "rm -rf"}, {"name": 7}, {"evaluated_permission": ["allow"]}], ids=str
)
@pytest.mark.parametrize("call", [build_builtin_call(), build_custom_call(permission="ask")], ids=["builtin", "custom"])
async def test_malformed_call_is_denied(router, get_answer, call, invalid_fields):
    approved_calls = allow_all_calls(router)
    started_call_ids = register_work_tool(router)
    assert (await get_answer(call | invalid_fields))["deny_message"] == "The call could not be read."
    assert (approved_calls, started_call_ids) == ([], [])


@pytest.mark.parametrize(
    ("decision", "gate", "should_run"),
    [
        (Deny("No"), False, True),
        (None, True, True),
        (Allow(), True, True),
        (Deny("No"), True, False),
        (Escalate(), True, False),
        (KeyError(), True, False),
    ],
)
async def test_gate_decides_custom_calls_that_the_server_allowed(router, get_answer, decision, gate, should_run):
    started_call_ids = register_work_tool(router)
    register_approver(router, decision, gate=gate)
    result = await get_answer(build_custom_call())
    assert (len(started_call_ids), not result.get("is_error")) == (should_run, should_run)
    assert get_content_text(result).startswith("worked" if should_run else "The call was denied")


async def test_gate_runs_once_for_a_call_that_requires_confirmation(sim, client, router):
    approved_calls = allow_all_calls(router, gate=True)
    started_call_ids = register_work_tool(router)
    sim_session = sim.session()
    async with router.attach(client, sim_session.id):
        sim_session.emit(build_custom_call(permission="ask"))
        await sim.until(lambda: not sim_session.open_calls)
    assert len(approved_calls) == len(started_call_ids) == 1


async def test_denied_custom_call_never_runs(router, get_answer):
    started_call_ids = register_work_tool(router)
    register_approver(router, Deny("No"))
    assert (await get_answer(build_custom_call(permission="ask")))["result"] == "deny"
    assert not started_call_ids


async def test_detach_does_not_deny_a_pending_escalation(sim, client, router):
    register_approver(router, Escalate())
    reasons = register_escalation_handler(router, Allow(), 100)
    sim_session = sim.session()
    async with router.attach(client, sim_session.id):
        sim_session.emit(build_builtin_call())
        await anyio.sleep(1)
    assert (len(reasons), sim.posts) == (1, [])
