"""A policy that allows read-only commands, and asks you before any installation. Run it in a terminal."""

import sys

import anyio
from stage import create_session

from session_handlers import Inbox, Policy, Transcript
from session_handlers.approvals import prompt
from session_router import Router

policy = Policy(extends=["read_only_shell", "workspace_reads", "secrets"], escalate=["Bash(pip install *)"])
router = Router()
inbox = Inbox()
router.include(policy, inbox, Transcript())


async def main():
    async with (
        create_session(script, tools=policy.tool_config()) as (client, session_id),
        router.attach(client, session_id) as session,
        anyio.create_task_group() as tasks,
    ):
        tasks.start_soon(lambda: prompt(inbox, sessions=[session.id]))  # ignore other sessions' requests
        await session.run("List the workspace, show .env, then run `pip install cowsay`.")
        tasks.cancel_scope.cancel()


async def script(agent):
    results = [await agent.call("bash", {"command": command}) for command in ("ls", "cat .env", "pip install cowsay")]
    await agent.say("Installed." if results[-1].allowed else "Not installed.")


if __name__ == "__main__":
    if not sys.stdin.isatty():
        sys.exit("This example asks you a question, so run it in a terminal.")
    anyio.run(main)
