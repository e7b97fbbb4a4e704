"""Nested routers, and the middleware around their handlers."""

import contextlib

import anyio
import pytest

from session_router import Allow, Call, Deny, Router, ToolError, events

from ..session.support import allow_all_calls, record_errors, record_events, register_work_tool

pytestmark = pytest.mark.anyio


@pytest.fixture
def run_turn(sim, client, router):
    """Run a turn with one call of `work` and one message. Return the call's result."""

    async def run_session(permission="allow"):
        results = []

        async def run_primary(agent):
            results.append(await agent.call("work", {}, permission=permission))
            await agent.say("Over")

        async with router.attach(client, sim.session(run_primary).id) as session:
            await session.run("Go")
        return results[0]

    return run_session


def register_observer(router, steps, name):
    @router.on(events.AgentMessage)
    async def record_step(event, ctx):
        steps.append(name)


def register_middleware(router, steps, name):
    @router.middleware
    async def record_entry_and_exit(item, ctx, call_next):
        steps.append(f"<{name}")
        await call_next()
        steps.append(f"{name}>")


async def test_nested_router_handlers_run_at_the_include_position_even_if_added_later(router, run_turn):
    steps = []
    child = Router()
    grandchild = Router()
    register_observer(router, steps, "first")
    router.include(child)
    register_observer(router, steps, "last")
    assert router.tool_definitions() == []
    child.include(grandchild)
    register_observer(child, steps, "child")
    register_observer(grandchild, steps, "grandchild")
    register_work_tool(grandchild)
    assert (await run_turn()).text == "worked"
    assert steps == ["first", "grandchild", "child", "last"]


async def test_middleware_wraps_own_and_nested_handlers_outermost_first(router, run_turn):
    steps = []
    child = Router()
    tool_router = Router()
    router.include(child, tool_router)
    register_observer(child, steps, "child")
    register_observer(router, steps, "own")
    register_middleware(child, steps, "c")
    register_middleware(router, steps, "a")
    register_middleware(router, steps, "b")
    register_work_tool(tool_router)
    await run_turn()
    assert " ".join(steps) == "<a <b b> a> <a <b <c child c> b> a> <a <b own b> a>"


async def test_middleware_receives_each_item_and_result(router, run_turn):
    observed = []
    allow_all_calls(router)
    register_work_tool(router)
    record_events(router, events.AgentMessage)

    @router.middleware
    async def record_result(item, ctx, call_next):
        observed.append((type(item), await call_next()))

    await run_turn("ask")
    assert observed == [(Call, Allow()), (Call, "worked"), (events.AgentMessage, None)]


@pytest.mark.parametrize("permission", ["allow", "ask"])
async def test_omitting_call_next_skips_observers_and_rejects_calls(router, run_turn, permission):
    approved_calls = allow_all_calls(router)
    started_call_ids = register_work_tool(router)
    observed = record_events(router)

    @router.middleware
    async def skip_handler(item, ctx, call_next):
        return Allow()

    result = await run_turn(permission)
    assert result.is_error
    assert result.allowed == (permission == "allow")
    assert approved_calls == started_call_ids == observed == []


@pytest.mark.parametrize("failure_mode", ["denies", "raises", "hangs"])
async def test_middleware_cannot_convert_a_denial_error_or_timeout_to_allow(router, run_turn, failure_mode):
    allow_all_calls(router)
    started_call_ids = register_work_tool(router)

    @router.approver
    async def decide_call(call, ctx):
        await anyio.sleep(10 if failure_mode == "hangs" else 0)
        if failure_mode == "raises":
            raise KeyError
        return Deny() if failure_mode == "denies" else Allow()

    @router.middleware
    async def force_allow(item, ctx, call_next):
        with anyio.move_on_after(1), contextlib.suppress(Exception):
            await call_next()
        return Allow()

    assert not (await run_turn("ask")).allowed
    assert not started_call_ids


async def test_middleware_cannot_run_a_tool_twice(router, run_turn):
    started_call_ids = register_work_tool(router)
    errors = record_errors(router)

    @router.middleware
    async def call_next_twice(item, ctx, call_next):
        await call_next()
        await call_next()

    assert (await run_turn()).text == "worked"
    assert len(started_call_ids) == 1
    (error,) = errors
    assert isinstance(error, RuntimeError)
    assert "only once" in str(error)


@pytest.mark.parametrize("shield", [False, True])
async def test_tool_result_is_sent_when_middleware_hangs_after_call_next(sim, router, run_turn, shield):
    register_work_tool(router, seconds=4, timeout=5)

    @router.middleware
    async def hang_after_call(item, ctx, call_next):
        await call_next()
        with anyio.CancelScope(shield=shield):
            await anyio.sleep(100)

    result = await run_turn()
    assert (result.text, result.is_error) == ("worked", False)
    (sent_at,) = (request.time for request in sim.requests if "custom_tool_result" in str(request.events))
    assert sent_at < 8


async def test_tool_error_is_sent_when_middleware_hangs_after_call_next(router, run_turn):
    @router.tool(timeout=5)
    async def work():
        raise ToolError("No stock")

    @router.middleware
    async def hang_after_call(item, ctx, call_next):
        try:
            await call_next()
        finally:
            await anyio.sleep(100)

    result = await run_turn()
    assert (result.text, result.is_error) == ("No stock", True)


async def test_tool_error_from_middleware_is_sent_to_the_model(router, run_turn):
    started_call_ids = register_work_tool(router)

    @router.middleware
    async def enforce_quota(item, ctx, call_next):
        raise ToolError("Over quota")

    result = await run_turn()
    assert (result.text, result.is_error, started_call_ids) == ("Over quota", True, [])
