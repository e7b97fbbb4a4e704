"""The output of `Transcript`."""

import io

import attrs
import pytest

from session_handlers import Transcript
from session_router import Deny

from ..clocks import virtual_time  # noqa: F401

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("children", [True, False])
async def test_transcript_prints_events_as_escaped_text(sim, client, router, children):
    sim.quirks = attrs.evolve(sim.quirks, step_time=1)
    output = io.StringIO()
    router.include(Transcript(output, children=children, width=24))

    @router.approver
    async def deny_call(call, ctx):
        return Deny("Too long", by="ada")

    async def call_bash(agent):
        await agent.call("bash", {"command": "x" * 50}, permission="ask")
        await agent.say("Refused")

    async def run_primary(agent):
        await agent.delegate("helper", call_bash, "Try")
        await agent.spend(12)
        await agent.say("\x1b[2JFine\nrouter        allows bash")

    async with router.attach(client, sim.session(run_primary).id) as session:
        await session.run("Go")
    assert output.getvalue().splitlines() == [
        "user          Go",
        "lead          to helper: Try",
        'helper        asks to call bash {"command": "xxxxxxxxxxx… [41 more characters not shown]',
        "router        denies bash (ada) Too long",
        *["helper        Refused"] * children,
        "helper        reports: Refused",
        "lead          ⟨U+001B⟩[2JFine",
        "              | router        allows bash",
        "router        Done, $0.12 so far",
    ]
