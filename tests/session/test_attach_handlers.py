"""Each `on_attach` handler runs in a task of its own."""

import contextlib

import anyio
import pytest

from session_router import Done

pytestmark = pytest.mark.anyio


async def say_hello(agent):
    await agent.say("Hello")


@pytest.mark.parametrize("anyio_backend", ["asyncio"])  # trio forbids a task to exit with an open task group.
async def test_handler_can_keep_a_client_that_holds_a_task_group(sim, client, router):
    exit_stack = contextlib.AsyncExitStack()
    request = anyio.Event()
    response = anyio.Event()

    async def serve_request():
        await request.wait()
        response.set()

    @router.on_attach
    async def open_client(ctx):
        task_group = await exit_stack.enter_async_context(anyio.create_task_group())
        task_group.start_soon(serve_request)

    async with router.attach(client, sim.session(say_hello).id) as session:
        assert isinstance(await session.run("Go", timeout=10), Done)
        request.set()
        with anyio.fail_after(1):
            await response.wait()


async def test_task_started_by_a_handler_can_wait_for_an_outcome(sim, client, router):
    outcomes = []

    async def run_turn(session):
        outcomes.append(await session.run("Go"))

    async with anyio.create_task_group() as task_group:

        @router.on_attach
        async def start_turn(ctx):
            task_group.start_soon(run_turn, ctx.session)
            await anyio.sleep(1)

        async with router.attach(client, sim.session(say_hello).id):
            await anyio.sleep(10)
    assert [outcome.text for outcome in outcomes] == ["Hello"]
