"""Typed output and `Outcome.messages` in a conversation."""

import pytest

from session_router import Done, LimitError, Router, Store, Unsatisfied
from session_router.testing import Says

from ..service.support import collect_outcomes
from ..session.output_support import TOOL, Report
from ..session.support import get_texts
from .support import get_tool_results

pytestmark = pytest.mark.anyio


@pytest.fixture
def router():
    return Router(output_type=Report)


async def test_invalid_output_and_reminder_precede_a_typed_reply(sim, router, create_conversation):
    outcomes = collect_outcomes(router)
    sim.messages.reply(
        Says("Trying", Says.call(TOOL, {"title": 5})),
        Says("Prose"),
        Says(Says.call(TOOL, {"title": "Q3"})),
        Says("Submitted"),
    )
    reply = await create_conversation().send("Go")
    assert reply.output == Report("Q3")
    assert sim.messages.prompts[1].results[0]["is_error"]
    assert get_tool_results(sim) == [("The output was accepted. End your turn.", False)]
    [outcome] = outcomes
    assert (type(outcome), outcome.output) == (Done, Report("Q3"))
    assert get_texts(outcome.messages) == ["Trying", "Prose", "Submitted"]


async def test_earlier_output_does_not_satisfy_a_later_turn(sim, router, create_conversation):
    outcomes = collect_outcomes(router)
    sim.messages.reply(Says(Says.call(TOOL, {"title": "Q3"})), Says(), Says("One"), Says(), Says("Three"))
    conversation = create_conversation()
    assert (await conversation.send("First")).output == Report("Q3")
    assert (await conversation.send("Second")).output is None
    assert [(type(item), get_texts(item.messages)) for item in outcomes] == [
        (Done, []),
        (Unsatisfied, ["One", "Three"]),
    ]
    assert len(sim.messages.prompts) == 5


async def test_resumed_turn_keeps_its_output_and_its_reminder_count(sim, router, create_conversation):
    sim.messages.reply(Says("One"), Says("Two"), Says("Three"), Says(Says.call(TOOL, {"title": "Q3"})), Says("Four"))
    async with Store(":memory:") as store:
        with pytest.raises(LimitError):
            await create_conversation(id="first", store=store, max_turns=1).send("Go")
        assert (await create_conversation(id="first", store=store).resume()).text == "Three"
        with pytest.raises(LimitError):
            await create_conversation(id="second", store=store, max_turns=1).send("Go")
        assert (await create_conversation(id="second", store=store).resume()).output == Report("Q3")
