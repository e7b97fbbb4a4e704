"""An output type, and agent scripts that submit it."""

from dataclasses import dataclass

from .support import get_content_text

TOOL = "submit_output"


@dataclass
class Report:
    title: str
    score: int = 0


async def submit_report(agent):
    await agent.call(TOOL, {"title": agent.message})
    await agent.say("Submitted")


async def omit_output(agent):
    await agent.say("Prose")


async def submit_when_reminded(agent):
    if TOOL in agent.message:
        await agent.call(TOOL, {"title": "Reminded"})
    else:
        await agent.say("Prose")


def count_reminders(sim_session):
    return sum(event["type"] == "user.message" and TOOL in get_content_text(event) for event in sim_session.received)
