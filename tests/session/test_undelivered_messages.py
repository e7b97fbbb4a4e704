"""Errors for messages that were not sent because of a cancellation or an API outage."""

import math

import anyio
import pytest

from session_router import SessionError

from .support import create_blocked_session

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("message_count", [0, 2])
async def test_cancelled_block_passes_unsent_messages_to_error_handlers(sim, client, router, message_count):
    errors = []

    @router.on_error
    async def record_error(error, ctx):
        await anyio.sleep(0.1)
        errors.append(error)

    with anyio.move_on_after(10) as scope:
        async with router.attach(client, create_blocked_session(sim).id) as session:
            for index in range(message_count):
                await session.send(f"Message {index}")
            await anyio.sleep_forever()
    assert scope.cancelled_caught
    assert [type(error) for error in errors] == ([SessionError] if message_count else [])
    assert all("last 2 message(s) were not sent" in str(error) for error in errors)


async def test_timeout_names_the_api_error_that_is_being_retried(sim, client, router):
    async def think_slowly(agent):
        await agent.think(100)

    async with router.attach(client, sim.session(think_slowly).id) as session:
        await session.send("Go")
        sim.faults.refuse_connection(times=math.inf)
        sim.faults.cut_streams()
        with pytest.raises(TimeoutError, match=r"The last error was \w*Error"):
            await session.wait(timeout=10)
        sim.faults.clear()
