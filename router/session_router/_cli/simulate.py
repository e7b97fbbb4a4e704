"""The `simulate` command, which serves the simulator on the loopback interface."""

import contextlib

import anyio
import click

from ..testing import Agent, Run, Script, Simulator
from .output import print_json
from .release_scripts import ALWAYS_ASK_TOOLSET, spawn_release_subagents


async def serve_simulator(script: Script, port: int, as_json: bool) -> None:
    async with Simulator(enforce_definitions=False) as sim, contextlib.AsyncExitStack() as stack:
        try:
            base_url = await stack.enter_async_context(sim.serve(port))
        except ImportError:
            raise click.ClickException("simulate needs an extra: pip install 'session-router[server]'") from None
        except OSError as error:
            raise click.ClickException(f"Cannot listen on port {port}: {error.strerror}.") from None
        sim.agent(script, name="*")  # also run the script for agents that clients create
        variables = {
            "ANTHROPIC_BASE_URL": base_url,
            "ANTHROPIC_API_KEY": "simulated",
            "SESSION": sim.session(script, tools=[ALWAYS_ASK_TOOLSET]).id,
            "AGENT": sim.agent(script),
            "ENVIRONMENT": sim.environment(),
        }
        if as_json:
            print_json(variables)
        else:
            print("# Paste this into another terminal. Ctrl-C stops the simulator.")
            print(*(f"export {name}={value}" for name, value in variables.items()), sep="\n")
        await anyio.sleep_forever()


class ReleaseScript:
    """The default script. It has subagents, a workflow and three calls that need approval, to exercise each command."""

    def __init__(self, pace: float) -> None:
        self._pace = pace

    async def run_coordinator(self, agent: Agent) -> None:
        await self._stream_message(agent, "I will have the release tested and audited, and then push it.")
        subagents = await spawn_release_subagents(agent, test_seconds=2 * self._pace)
        await agent.workflow("audit", self._run_audit, phases=["scan", "review", "report"])
        reports = [await subagent.report() or "" for subagent in subagents]
        push_result = await agent.call("bash", {"command": "git push origin v2.4"}, permission="ask")
        await self._stream_message(
            agent, " ".join([*reports, "Release 2.4 is pushed." if push_result.allowed else "Nothing is pushed."])
        )

    async def _run_audit(self, run: Run) -> None:
        async with run.phase("scan"):
            await run.agents(self._review_input, "uv.lock", name="scanner")
        async with run.phase("review"):
            await run.agents(self._review_input, "auth.py", "billing.py", name="reviewer")
        async with run.phase("report"):
            await run.agents(self._review_input, "the findings", name="writer")

    async def _review_input(self, agent: Agent) -> None:
        await self._stream_message(
            agent, f"I have read {agent.message}, and found nothing that should hold up the release."
        )

    async def _stream_message(self, agent: Agent, text: str) -> None:
        await agent.spend(3)
        await agent.think(self._pace / 2)
        await agent.say(text, over=1.5 * self._pace)
