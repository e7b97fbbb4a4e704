"""Following a workflow run: its phases, and what each of its threads says."""

import anyio
from stage import create_session

from session_router import Context, Router, events

router = Router()


@router.on(events.WorkflowRunPhaseStarted)
async def print_phase(event: events.WorkflowRunPhaseStarted, ctx: Context):
    run = ctx.session.runs[event.workflow_run_id]
    print(f"{run.name}: {next(phase.name for phase in run.phases if phase.id == event.workflow_run_phase_id)}")


@router.on(events.AgentMessage, run=True)  # run=True opens the streams of the run's threads
async def print_message(event: events.AgentMessage, ctx: Context):
    print(f"  {ctx.thread.agent_name}: {event.text}")


async def main():
    async with (
        create_session(script, multiagent={"type": "multiagent_20261001"}) as (client, session_id),
        router.attach(client, session_id) as session,
    ):
        outcome = await session.run("Run a workflow that has one agent each describe Oslo, Lima and Pune in a line.")
        print(outcome.text, [run.result.type for run in session.runs.values() if run.result])


async def script(agent):
    async def describe_city(worker):
        await worker.say(f"{worker.message} is a city.")

    async def run_workflow(run):
        async with run.phase("describe"):
            await run.agents(describe_city, "Oslo", "Lima", "Pune")

    await agent.workflow("cities", run_workflow, phases=["describe"])
    await agent.say("All three are described.")


if __name__ == "__main__":
    anyio.run(main)
