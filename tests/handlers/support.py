"""Helpers for the stock handlers' tests."""

import json

from session_handlers import AuditLog
from session_router import Allow, Deny


async def reply_briefly(agent):
    await agent.think(1)
    await agent.say("Brief")


async def run_audited_session(sim, client, router, path, *tool_inputs, **options):
    """Have a subagent call bash with each input, and return the log's entries. Inputs with a `command` are denied."""
    router.include(AuditLog(path, **options))

    @router.approver
    async def deny_commands(call, ctx):
        return Deny(f"Not {call.input['command']}", by="ada") if "command" in call.input else Allow(by="rule 1")

    async def call_bash(agent):
        for tool_input in tool_inputs:
            await agent.call("bash", tool_input, permission="ask")

    async def run_primary(agent):
        await agent.delegate("helper", call_bash)

    async with router.attach(client, sim.session(run_primary).id) as session:
        await session.run("Go")
    return [json.loads(line) for line in path.read_text().splitlines()]
