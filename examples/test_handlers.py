"""Testing your own handlers, with no key: `pytest examples/test_handlers.py`."""

import pytest

from session_router import Allow, Deny, Router

router = Router()
pytestmark = pytest.mark.anyio


@router.approver(tool="refund")
async def allow_small_refunds(call, ctx):
    return Allow() if call.input["cents"] <= 5000 else Deny("Too large")


@router.tool
async def refund(cents: int) -> str:
    return f"Refunded {cents}"


@pytest.mark.parametrize(("cents", "expected_text"), [(100, "Refunded 100"), (9000, "Too large")])
async def test_refunds_survive_a_dropped_stream(simulator, cents, expected_text):
    async def script(agent):
        simulator.faults.cut_streams()
        await agent.say((await agent.call("refund", {"cents": cents}, permission="ask")).text)

    async with simulator.client() as client, router.attach(client, simulator.session(script).id) as session:
        assert expected_text in (await session.run("Refund me")).text
