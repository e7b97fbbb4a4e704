"""These tests run on asyncio and trio, in a session and in a conversation."""

from typing import NamedTuple

import pytest

from session_router.testing import Says

from ..clocks import virtual_time  # noqa: F401
from ..session.conftest import client, router, sim  # noqa: F401


class Result(NamedTuple):
    text: str
    is_error: bool


@pytest.fixture(params=["session", pytest.param("conversation", marks=pytest.mark.slow)])
def run_calls(request, sim, client, router):  # noqa: F811
    """Make calls, given as pairs of tool name and input, in one turn. Return their results."""

    async def run_in_session(*calls):
        results = []

        async def run_agent(agent):
            for name, input in calls:
                result = await agent.call(name, input)
                results.append(Result(result.text, result.is_error))

        sim_session = sim.session(run_agent, tools=router.tool_definitions())
        async with router.attach(client, sim_session.id, store=":memory:") as session:
            await session.run("Go")
        return results

    async def run_in_conversation(*calls):
        sim.messages.reply(Says(*(Says.call(name, input) for name, input in calls)), "Done")
        await router.conversation(client, model="claude-sonnet-5", max_tokens=100, store=":memory:").send("Go")
        results = sim.messages.prompts[-1].results
        return [Result(result["content"][0].get("text", ""), result.get("is_error", False)) for result in results]

    return run_in_session if request.param == "session" else run_in_conversation


@pytest.fixture
def approved_inputs(router):  # noqa: F811
    """The inputs that a gate for all tools has received."""
    inputs = []

    @router.approver(gate=True)
    async def record_input(call, ctx):
        inputs.append(call.input)

    return inputs
