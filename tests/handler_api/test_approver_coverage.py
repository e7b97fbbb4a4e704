"""A registered approver is consulted, on the input that the tool will run on, or registration or attach fails."""

import anyio
import pytest

from session_handlers import Inbox
from session_router import Allow, Deny, Done, Escalate, Router, Service, WiringError

from ..session.support import (
    allow_all_calls,
    build_builtin_call,
    build_custom_call,
    build_idle_event,
    register_work_tool,
)

pytestmark = pytest.mark.anyio

TOOLSET = {"type": "agent_toolset_20260401"}
ALWAYS_ASK = {"permission_policy": {"type": "always_ask"}}
ALWAYS_ALLOW = {"permission_policy": {"type": "always_allow"}}
GITHUB = {"type": "mcp_toolset", "mcp_server_name": "github"}


async def run_call(sim, client, router, name, input=None, permission="allow"):
    results = []

    async def call_tool(agent):
        results.append(await agent.call(name, input or {}, permission=permission))

    async with router.attach(client, sim.session(call_tool).id) as session:
        assert isinstance(await session.run("Go", timeout=600), Done)
    return results[0]


@pytest.mark.parametrize(("decision", "start_count"), [(Deny("No"), 0), (None, 0), (Escalate(), 0), (Allow(), 1)])
async def test_approver_that_names_own_tool_decides_it(sim, client, router, decision, start_count):
    starts = register_work_tool(router)

    @router.approver(tool="work")
    async def decide_call(call, ctx):
        return decision

    result = await run_call(sim, client, router, "work")
    assert len(starts) == start_count
    assert result.is_error == (start_count == 0)


async def test_approver_with_false_predicate_does_not_block_tool(sim, client, router):
    register_work_tool(router)
    calls = allow_all_calls(router, tool="work", when=lambda call, ctx: False)
    assert (await run_call(sim, client, router, "work")).text == "worked"
    assert calls == []


@pytest.mark.parametrize("permission", ["allow", "ask"])
async def test_approver_and_predicate_get_defaults(sim, client, router, permission):
    @router.tool
    async def deploy(target: str = "production"):
        return "deployed"

    @router.approver(tool="deploy", when=lambda call, ctx: call.input["target"] == "production")
    async def decide_call(call, ctx):
        return Deny(f"Not to {call.input['target']}")

    assert "Not to production" in (await run_call(sim, client, router, "deploy", permission=permission)).text


async def test_invalid_input_is_rejected_before_any_approver(sim, client, router):
    @router.tool
    async def refund(cents: int):
        return "refunded"

    calls = allow_all_calls(router)
    result = await run_call(sim, client, router, "refund", {"cents": "9000"}, permission="ask")
    assert "cents" in result.text
    assert not result.allowed
    assert calls == []


async def test_user_gets_input_with_defaults_and_request_survives_reattach(sim, client, router):
    @router.tool(permission="ask")
    async def deploy(target: str = "production"):
        return target

    @router.approver
    async def decide_call(call, ctx):
        return Escalate()

    inbox = Inbox()
    router.include(inbox)
    sim_session = sim.session()
    async with inbox.store:
        async with router.attach(client, sim_session.id):
            call = sim_session.emit(build_custom_call("deploy", "ask"))
            sim_session.emit(build_idle_event("requires_action", call))
            await anyio.sleep(1)
        async with router.attach(client, sim_session.id):
            await anyio.sleep(1)
            (request,) = await inbox.pending()
            assert request.input == {"target": "production"}
            await inbox.allow(request.id, by="ana")
            await sim.until(lambda: sim_session.calls[call["id"]].result)


async def test_allow_does_not_cover_default_that_changed_after_approval(sim, client):
    def create_router(default_target):
        router = Router()

        @router.tool(permission="ask")
        async def deploy(target: str = default_target):
            return target

        @router.approver
        async def decide_call(call, ctx):
            return Escalate()

        router.include(inbox)
        return router

    inbox = Inbox()
    sim_session = sim.session()
    call = emit_pending_call(sim_session, build_custom_call("deploy", "ask"))
    async with inbox.store:
        async with create_router("staging").attach(client, sim_session.id):
            await anyio.sleep(1)
        (request,) = await inbox.pending()
        await inbox.allow(request.id, by="ana", for_session=True)
        async with create_router("production").attach(client, sim_session.id):
            await anyio.sleep(10)
            assert [request.input for request in await inbox.pending()] == [{"target": "production"}]
    assert call.result is None


@pytest.mark.parametrize(
    ("filters", "tools"),
    [
        ({"tool": "bash"}, [TOOLSET]),
        ({"tool": "Write", "gate": True}, [TOOLSET | {"configs": [{"name": "bash"} | ALWAYS_ASK]}]),
        ({"tool": "mcp__github__merge"}, [GITHUB | {"default_config": ALWAYS_ALLOW}]),
        ({"tool": "merge"}, [GITHUB | {"configs": [{"name": "merge"} | ALWAYS_ALLOW]}]),
    ],
)
async def test_attach_is_rejected_if_named_tool_never_asks(sim, client, router, filters, tools):
    allow_all_calls(router, **filters)
    with pytest.raises(WiringError, match=r"never be consulted.*always_ask"):
        async with router.attach(client, sim.session(tools=tools).id):
            pass


@pytest.mark.parametrize(
    ("filters", "tools"),
    [
        ({"tool": "bash"}, [TOOLSET | {"default_config": ALWAYS_ASK}]),
        ({"tool": "bash"}, [TOOLSET | {"configs": [{"name": "bash", "enabled": False}]}]),
        ({"tool": "bash", "thread": "children"}, [TOOLSET]),
        ({"tool": "merge"}, [TOOLSET, GITHUB]),
    ],
)
async def test_attach_is_accepted_if_no_covered_tool_runs_without_asking(sim, client, router, filters, tools):
    allow_all_calls(router, **filters)
    async with router.attach(client, sim.session(tools=tools).id) as session:
        assert session.status == "idle"


async def test_misspelled_tool_is_rejected(sim, client, router):
    register_work_tool(router)
    allow_all_calls(router, tool="Work")
    with pytest.raises(WiringError, match="Did you mean 'work'"):
        await run_call(sim, client, router, "work")


async def test_policy_spelling_matches_built_in_tool(sim, client, router):
    allow_all_calls(router)

    @router.approver(tool="WebFetch")
    async def decide_call(call, ctx):
        return Deny()

    assert not (await run_call(sim, client, router, "web_fetch", permission="ask")).allowed


@pytest.mark.parametrize("tool", ["Bash(git status)", "mcp__github", "custom:deploy", "bash, read", "bash "])
def test_filter_that_cannot_match_is_rejected(tool):
    with pytest.raises(WiringError, match="not a tool's name"):
        Router().approver(tool=tool)


def test_unreachable_escalation_handler_is_rejected():
    async def decide_call(call, escalate, ctx):
        return Allow()

    router = Router()
    router.escalation(tool="bash")(decide_call)
    nested = Router()
    router.include(nested, Inbox())
    with pytest.raises(WiringError, match="unreachable"):
        router.include(Inbox(name="second"))
    with pytest.raises(WiringError, match="unreachable"):
        nested.escalation(tool="bash", agent="reviewer")(decide_call)


def emit_pending_call(sim_session, event):
    call = sim_session.emit(event)
    sim_session.emit(build_idle_event("requires_action", call))
    return sim_session.calls[call["id"]]


@pytest.mark.parametrize("event", [build_builtin_call(), build_custom_call()], ids=["builtin", "custom"])
async def test_attach_handler_can_answer(sim, client, router, event):
    starts = register_work_tool(router)
    sim_session = sim.session()
    call = emit_pending_call(sim_session, event)

    @router.on_attach
    async def deny_open_calls(ctx):
        await ctx.session.answer(ctx.session.open_calls[0], Deny("No"))

    with anyio.fail_after(5):
        async with router.attach(client, sim_session.id):
            assert not call.open
            await anyio.sleep(3)
    assert starts == []


async def test_watcher_answers_without_delay(sim, client, router):
    sim_session = sim.session()
    call = emit_pending_call(sim_session, build_custom_call())
    async with Service(router, client, name="shop") as service:
        await service.add(sim_session.id)
        async with service.watch(sim_session.id) as session:
            with anyio.fail_after(1):
                await session.answer(call.id, "17 in stock")
    assert call.result["content"][0]["text"] == "17 in stock"


MCP_TOOLSETS = [{"type": "mcp_toolset", "mcp_server_name": "github", "configs": [{"name": "works"}]}]


@pytest.mark.parametrize(("tool", "expected"), [("worrk", "work"), ("mcp__githb__merge", "github")])
async def test_misspelling_is_rejected_on_agent_with_mcp_server(sim, client, router, tool, expected):
    register_work_tool(router)
    allow_all_calls(router, tool=tool)
    with pytest.raises(WiringError, match=f"Did you mean '{expected}'"):
        async with router.attach(client, sim.session(tools=MCP_TOOLSETS).id):
            pass


@pytest.mark.parametrize("tool", ["works", "credit", "mcp__github__worrk", "mcp__linear__create"])
async def test_possible_mcp_tool_is_accepted(sim, client, router, tool):
    register_work_tool(router)
    allow_all_calls(router, tool=tool)
    async with router.attach(client, sim.session(tools=MCP_TOOLSETS).id) as session:
        assert session.status == "idle"
