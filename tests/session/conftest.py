"""These tests run on asyncio and trio in virtual time, against the simulator in process."""

import pytest

from session_router import Router
from session_router.testing import Simulator

from ..clocks import virtual_time  # noqa: F401
from .support import build_custom_call


@pytest.fixture
async def sim(anyio_backend):
    async with Simulator(fail_fast=False) as simulator:
        yield simulator


@pytest.fixture
async def client(sim):
    async with sim.client() as client:
        yield client


@pytest.fixture
def router():
    return Router()


@pytest.fixture
def call_tool(sim, client, router):
    """Call a tool of `router` in a new session, and return its result event."""

    async def call_in_new_session(tool_name, /, **input):
        sim_session = sim.session()
        async with router.attach(client, sim_session.id, store=":memory:"):
            sim_session.emit(build_custom_call(tool_name, input=input))
            await sim.until(lambda: not sim_session.open_calls, timeout=1000)
        [result] = sim_session.received
        return result

    return call_in_new_session
