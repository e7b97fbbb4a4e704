"""An escalation's approvers and count are kept and checked, and its allow is checked against the current rules."""

import pytest

from session_handlers import Policy, Rule
from session_router import Allow, Deny, Escalate, WiringError

from ..session.support import allow_all_calls, build_builtin_call, record_errors, register_work_tool

pytestmark = pytest.mark.anyio


def register_handlers(router, escalates, allow):
    """Return the escalations that the handler receives."""
    received = []
    for escalate in escalates:

        async def escalate_call(call, ctx, escalate=escalate):
            return escalate

        router.approver(gate=True)(escalate_call)

    @router.escalation
    async def answer_escalation(call, escalate, ctx):
        received.append(escalate)
        return allow

    return received


@pytest.mark.parametrize(
    "options",
    [
        {"approvers": "ana"},
        {"approvers": []},
        {"approvers": ["ana", "ana"]},
        {"approvers": ["ana", " "]},
        {"approvers": [1]},
        {"approvers": ["ana"], "required_approvals": 2},
        {"required_approvals": 0},
        {"required_approvals": True},
        {"required_approvals": 1.5},
    ],
)
def test_invalid_requirement_is_an_error(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        Escalate(**options)


@pytest.mark.parametrize(
    ("allow", "is_run"),
    [
        (Allow(approved_by=["bo", "cy"]), True),
        (Allow(), False),
        (Allow(by="bo"), False),
        (Allow(approved_by=["bo", "bo"]), False),
        (Allow(approved_by=["ana", "bo"]), False),
    ],
)
async def test_allow_must_satisfy_every_escalation(router, call_tool, allow, is_run):
    started_ids = register_work_tool(router)
    errors = record_errors(router)
    escalates = [
        Escalate("Large.", approvers=["ana", "bo", "cy"]),
        Escalate(required_approvals=2, timeout=60),
        Escalate("Foreign.", approvers=["cy", "bo", "di"]),
    ]
    received = register_handlers(router, escalates, allow)
    await call_tool("work")
    assert received == [Escalate("Large.\nForeign.", approvers=["bo", "cy"], required_approvals=2, timeout=60)]
    assert (len(started_ids), list(map(type, errors))) == ((1, []) if is_run else (0, [WiringError]))


async def test_unsatisfiable_escalations_are_denied(router, call_tool):
    started_ids = register_work_tool(router)
    errors = record_errors(router)
    received = register_handlers(router, [Escalate(approvers=["ana"]), Escalate(approvers=["bo"])], Allow(by="ana"))
    await call_tool("work")
    assert (started_ids, received, list(map(type, errors))) == ([], [], [WiringError])


@pytest.mark.parametrize(
    ("second_decision", "is_run"),
    [(None, True), (Escalate("Again"), True), (Deny(), False), (Escalate(required_approvals=2), False)],
)
async def test_only_recheck_approvers_are_consulted_after_the_allow(router, call_tool, second_decision, is_run):
    started_ids = register_work_tool(router)
    approved_calls = allow_all_calls(router, gate=True)
    decisions = [Escalate(), second_decision]

    @router.approver(gate=True, recheck=True)
    async def apply_current_rules(call, ctx):
        return decisions.pop(0)

    register_handlers(router, [], Allow())
    await call_tool("work")
    assert (len(started_ids), len(approved_calls), decisions) == (is_run, 1, [])


async def test_policy_is_consulted_again_before_a_builtin_call_is_allowed(sim, client, router):
    frozen_tools = []
    rule = Rule("Bash", when=lambda input: bool(frozen_tools))
    router.include(Policy(deny=[rule], otherwise="escalate"))

    @router.escalation
    async def allow_after_freeze(call, escalate, ctx):
        frozen_tools.append(call.name)
        return Allow()

    sim_session = sim.session()
    async with router.attach(client, sim_session.id):
        sim_session.emit(build_builtin_call(input={"command": "make"}))
        await sim.until(lambda: sim_session.received)
    assert (frozen_tools, sim_session.received[0]["result"]) == (["bash"], "deny")
