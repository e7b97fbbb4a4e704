"""An orchestrator: reviewers that finish are archived, and one that takes too long is interrupted first."""

import anyio
from stage import IS_LIVE, create_session

from session_router import Context, Router, ThreadState, events

REVIEW_TIMEOUT = 300 if IS_LIVE else 1
router = Router()


@router.on(events.AgentThreadMessageReceived, thread="primary")
async def handle_report(event: events.AgentThreadMessageReceived, ctx: Context):
    print(f"{event.from_agent_name} reports: {event.text}")
    if not ctx.session.threads[event.from_session_thread_id].working:
        await ctx.session.archive_thread(event.from_session_thread_id)


@router.on_thread(ThreadState.RUNNING, thread="children", run=False, when=lambda change, ctx: change.old == "idle")
async def enforce_review_timeout(change, ctx: Context):
    try:
        await ctx.session.wait_for_thread(ctx.thread, "idle", "terminated", "archived", timeout=REVIEW_TIMEOUT)
    except TimeoutError:
        # An interrupted subagent sends no report, so notify the coordinator first, or its turn ends with no reply.
        await ctx.session.send(f"I am stopping {ctx.thread.agent_name}, which takes too long. Finish without it.")
        await ctx.session.archive_thread(ctx.thread, interrupt=True)


async def main():
    agent_fields = {"tools": [{"type": "agent_toolset_20260401"}], "multiagent": {"type": "multiagent_20261001"}}
    async with (
        create_session(script, **agent_fields) as (client, session_id),
        router.attach(client, session_id) as session,
    ):
        outcome = await session.run("Have one subagent review `eval(input())` for security, and one for style.")
        print(outcome.text)
        print({thread.agent_name: str(thread.state) for thread in session.threads.values()})


async def script(agent):
    async def review_security(reviewer):
        return "It runs whatever the user types."

    async def review_style(reviewer):
        await reviewer.think(3600)

    if agent.message.startswith("I am stopping"):
        await agent.think(0.5)
        await agent.say("Do not merge: it is unsafe.")
    else:
        await agent.spawn("style", review_style)
        await agent.delegate("security", review_security)


if __name__ == "__main__":
    anyio.run(main)
