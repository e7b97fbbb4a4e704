"""A handler's fault does not affect other handlers, and a cancelled handler can run its cleanup."""

import asyncio
import contextlib
import contextvars
import sys

import anyio
import pytest
import trio

from session_router import Allow, Done, ToolError, events

from ..session.support import build_custom_call, real_clock, record_errors, record_events, register_work_tool

pytestmark = pytest.mark.anyio


class Panic(BaseException):
    """Like pyo3's PanicException."""


@pytest.fixture
def asyncio_only(anyio_backend):
    if anyio_backend[0] != "asyncio":
        pytest.skip("uses asyncio's own cancellation")


async def cancel_own_task():
    asyncio.get_running_loop().call_later(2, asyncio.current_task().cancel)
    await asyncio.sleep(10)


async def raise_panic():
    await anyio.sleep(1)
    raise Panic


async def raise_panic_group():
    raise BaseExceptionGroup("panics", [Panic()])


async def call_exit():
    sys.exit(1)


@pytest.fixture(params=[cancel_own_task, raise_panic, raise_panic_group, call_exit])
def inject_fault(request):
    if request.param is cancel_own_task:
        request.getfixturevalue("asyncio_only")
    return request.param


async def run_calls(sim, client, router, *names, permission="allow"):
    results = []

    async def run_primary(agent):
        for name in names:
            results.append(await agent.call(name, {}, permission=permission))

    async with router.attach(client, sim.session(run_primary).id) as session:
        assert isinstance(await session.run("Go", timeout=600), Done)
    return results


async def test_faulty_tool_fails_only_its_call(sim, client, router, inject_fault):
    router.tool(name="faulty")(inject_fault)
    register_work_tool(router)
    errors = record_errors(router)
    faulty_result, healthy_result = await run_calls(sim, client, router, "faulty", "work")
    assert faulty_result.is_error
    assert healthy_result.text == "worked"
    assert len(errors) == 1


async def test_faulty_approver_denies_only_its_call(sim, client, router, inject_fault):
    @router.approver
    async def decide_call(call, ctx):
        if call.name == "bash":
            await inject_fault()
        return Allow()

    results = await run_calls(sim, client, router, "bash", "read", permission="ask")
    assert [result.allowed for result in results] == [False, True]


async def test_faulty_observer_and_error_handler_do_not_stop_other_handlers(sim, client, router, inject_fault):
    @router.on(events.AgentCustomToolUse)
    async def observe_call(event, ctx):
        await inject_fault()

    @router.on_error
    async def handle_error(error, ctx):
        await inject_fault()

    observed = record_events(router, events.AgentCustomToolUse)
    errors = record_errors(router)
    register_work_tool(router)
    await run_calls(sim, client, router, "work", "work")
    assert len(observed) == len(errors) == 2


async def test_system_exit_in_key_function_or_predicate_fails_the_call(sim, client, router):
    @router.tool(key=lambda invoice: sys.exit(1))
    async def pay(invoice: int = 1):
        return "paid"

    @router.tool
    async def ship():
        return "shipped"

    @router.approver(tool="ship", when=lambda call, ctx: sys.exit(1))
    async def decide_call(call, ctx):
        return Allow()

    register_work_tool(router)
    results = await run_calls(sim, client, router, "pay", "ship", "work")
    assert [result.is_error for result in results] == [True, True, False]


async def run_transaction(steps):
    try:
        await asyncio.sleep(100)
    finally:
        await asyncio.sleep(0.5)
        steps.append("rolled back")


async def run_in_gather(steps):
    await asyncio.gather(run_transaction(steps))


async def run_in_task_group(steps):
    try:
        async with anyio.create_task_group() as task_group:
            task_group.start_soon(anyio.sleep, 100)
        steps.append("committed")
    finally:
        await asyncio.sleep(0.5)
        steps.append("rolled back")


@pytest.mark.parametrize("operation", [run_transaction, run_in_gather, run_in_task_group])
@pytest.mark.parametrize("role", ["tool", "approver"])
async def test_cleanup_runs_after_timeout(sim, client, router, asyncio_only, operation, role):
    steps = []

    async def transfer():
        await operation(steps)

    async def decide_call(call, ctx):
        await operation(steps)

    router.tool(timeout=2)(transfer)
    if role == "approver":
        router.approver(tool="transfer", timeout=2)(decide_call)
    (result,) = await run_calls(sim, client, router, "transfer")
    assert result.is_error
    assert steps == ["rolled back"]


async def test_timeout_does_not_interrupt_shielded_scope(sim, client, router):
    steps = []

    @router.tool(timeout=1)
    async def transfer():
        with anyio.CancelScope(shield=True):
            await anyio.sleep(3)
            steps.append("committed")
        await anyio.sleep(1)
        steps.append("continued")

    register_work_tool(router, seconds=10)
    await run_calls(sim, client, router, "transfer", "work")
    assert steps == ["committed"]


@real_clock  # On trio the loop below never blocks, so a virtual clock would not advance.
@pytest.mark.parametrize("role", ["tool", "observer"])
async def test_detach_completes_although_handler_ignores_cancellation(sim, client, router, role):
    started = anyio.Event()
    steps = []

    async def retry_forever():
        started.set()
        try:
            while True:
                with contextlib.suppress(anyio.get_cancelled_exc_class()):
                    await anyio.sleep(100)
        finally:
            steps.append("closed")

    async def observe_call(event, ctx):
        await retry_forever()

    if role == "tool":
        router.tool(retry_forever)
    else:
        router.on(events.AgentCustomToolUse)(observe_call)

    async def run_primary(agent):
        await agent.call("retry_forever", {}, permission="allow")

    async with router.attach(client, sim.session(run_primary).id, grace=0.05) as session:
        await session.send("Go")
        await started.wait()
    await anyio.wait_all_tasks_blocked()
    assert steps == ["closed"]


async def test_tool_can_keep_client_that_holds_task_group(sim, client, router):
    stack = contextlib.AsyncExitStack()
    task_groups = []

    @router.tool
    async def connect():
        task_groups.append(await stack.enter_async_context(anyio.create_task_group()))
        task_groups[0].start_soon(anyio.sleep, 5)
        return "connected"

    register_work_tool(router, seconds=10)
    results = await run_calls(sim, client, router, "connect", "work")
    assert [result.text for result in results] == ["connected", "worked"]


async def test_tool_error_from_task_group_reaches_model_and_keeps_key(sim, client, router):
    @router.tool(key=lambda call: call.name)
    async def reserve():
        async with anyio.create_task_group(), anyio.create_task_group():
            raise ToolError("Out of stock")

    first, second = await run_calls(sim, client, router, "reserve", "reserve")
    assert first.text == "Out of stock"
    assert "unknown" in second.text


async def test_handlers_that_never_suspend_have_their_own_task_and_context(sim, client, router, anyio_backend):
    tenant = contextvars.ContextVar("tenant", default=None)
    tasks = []
    inherited_values = []

    def record_state():
        is_trio = anyio_backend[0] == "trio"
        tasks.append(trio.lowlevel.current_task() if is_trio else asyncio.current_task())
        inherited_values.append(tenant.get())
        tenant.set("acme")

    @router.approver
    async def decide_first(call, ctx):
        record_state()
        return Allow()

    @router.approver
    async def decide_second(call, ctx):
        record_state()
        return Allow()

    @router.tool
    async def work():
        record_state()

    await run_calls(sim, client, router, "work", permission="ask")
    assert inherited_values == [None] * 3
    assert len(set(tasks)) == 3


async def test_tool_that_cancels_an_open_scope_and_returns_does_not_cancel_others(sim, client, router):
    @router.tool
    async def faulty():
        anyio.CancelScope().__enter__().cancel()
        return "returned"

    register_work_tool(router)
    _, healthy_result = await run_calls(sim, client, router, "faulty", "work")
    assert healthy_result.text == "worked"


async def test_no_task_outlives_the_attach(sim, client, router, asyncio_only):
    started = anyio.Event()

    @router.tool
    async def work():
        started.set()
        try:
            await anyio.sleep_forever()
        finally:
            await anyio.sleep(0.5)

    sim_session = sim.session()
    initial_tasks = asyncio.all_tasks()
    async with router.attach(client, sim_session.id, grace=0):
        sim_session.emit(build_custom_call())
        await started.wait()
    assert asyncio.all_tasks() <= initial_tasks
