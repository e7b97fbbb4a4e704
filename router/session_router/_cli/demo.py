"""The `demo` command: routes scripted agents on the simulator, and prints a timeline of the session."""

import textwrap
import time
from collections import Counter

import click

from .. import Allow, Call, Context, Deny, Outcome, Router, Session, ThreadChange, ThreadState, events
from ..testing import Agent, Script, SimSession, Simulator
from .release_scripts import ALWAYS_ASK_TOOLSET, spawn_release_subagents

_LINE_WIDTH = 80
_COLOURS_BY_SOURCE = {"you": "blue", "router": "green", "network": "red"}


class Timeline:
    """Prints entries with the elapsed time."""

    def __init__(self) -> None:
        self._start_time = time.monotonic()

    def print_entry(self, source: str | None, text: str) -> None:
        elapsed = f"{time.monotonic() - self._start_time:4.1f}s"
        name = source or "agent"
        _print_row(f"{elapsed}  {click.style(f'{name:<11}', fg=_COLOURS_BY_SOURCE.get(name, 'cyan'))}", text)


async def run_demo() -> None:
    _print_heading("A coordinator and three subagents prepare a release")
    click.echo("The agents are scripts on a simulated server. The router is the real one.\n")
    timeline = Timeline()
    observed_counts = Counter[str]()
    router = Router()
    router.include(_create_timeline_router(timeline, observed_counts), _create_application_router())

    async with Simulator() as sim, sim.client() as client:
        tools = [ALWAYS_ASK_TOOLSET, *router.tool_definitions()]
        sim_session = sim.session(_create_coordinator_script(sim, timeline), name="coordinator", tools=tools)
        async with router.attach(client, sim_session.id, store=":memory:") as session:
            outcome = await session.run("Get release 2.4 ready.", timeout=60)
            timeline.print_entry("router", "returns the outcome, after waiting for late events")
            _print_summary(outcome, session, observed_counts, sim_session, sim)


def _create_application_router() -> Router:
    """Create the handlers that an application would write."""
    router = Router()

    @router.approver(tool="bash")
    async def allow_only_tests(call: Call, ctx: Context) -> Allow | Deny:
        return Allow() if call.input["command"] == "pytest" else Deny("Only the tests may be run.")

    @router.tool
    async def open_tickets(release: str) -> str:
        """List the tickets that block a release."""
        return {"2.4": "REL-7 (update the changelog)"}.get(release, "none")

    @router.on(events.AgentThreadMessageReceived)
    async def archive_cleaner(report: events.AgentThreadMessageReceived, ctx: Context) -> None:
        if report.from_agent_name == "cleaner":
            await ctx.session.wait_for_thread(report.from_session_thread_id, ThreadState.IDLE)
            await ctx.session.archive_thread(report.from_session_thread_id)

    return router


def _create_timeline_router(timeline: Timeline, observed_counts: Counter[str]) -> Router:
    """Create observers that print events, so an answer appears only after the server has echoed it."""
    router = Router()

    @router.on("*")
    async def print_event(event: events.Event, ctx: Context) -> None:
        observed_counts[event.id] += 1
        agent = ctx.thread.agent_name
        match event:
            case events.UserMessage():
                timeline.print_entry("you", f'"{event.text}"')
            case events.AgentMessage():
                timeline.print_entry(agent, f'"{event.text}"')
            case events.AgentThreadMessageSent():
                timeline.print_entry(agent, f'starts {event.to_agent_name}: "{event.text}"')
            case events.AgentThreadMessageReceived():
                timeline.print_entry(event.from_agent_name, f'reports: "{event.text}"')
            case events.ToolUse():
                verb = "asks to run" if event.evaluated_permission == "ask" else "calls the custom tool"
                arguments = ", ".join(f"{name}={value!r}" for name, value in event.input.items())
                timeline.print_entry(agent, f"{verb} {event.name}({arguments})")
            case events.UserToolConfirmation(result="allow"):
                timeline.print_entry("router", f"allows {agent}'s call")
            case events.UserToolConfirmation():
                timeline.print_entry("router", f'denies {agent}\'s call: "{event.deny_message}"')
            case events.UserCustomToolResult():
                timeline.print_entry("router", f'runs the tool for {agent}: "{event.text}"')

    @router.on_thread(ThreadState.ARCHIVED)
    async def print_archival(change: ThreadChange, ctx: Context) -> None:
        timeline.print_entry("router", f"archives {ctx.thread.agent_name}'s thread, to free its slot")

    return router


def _create_coordinator_script(sim: Simulator, timeline: Timeline) -> Script:
    async def run_coordinator(agent: Agent) -> None:
        subagents = await spawn_release_subagents(agent, cleanup_delay_seconds=0.3)
        subagents.append(await agent.spawn("researcher", _find_blockers, "Find what blocks the release."))
        reports = [await subagent.report() for subagent in subagents]
        await agent.think(0.2)

        initial_event_count = len(agent.session.history)
        sim.faults.cut_streams("reset")
        timeline.print_entry("network", "drops the event stream, while the agents continue")
        await agent.say("All three have reported. I will sum up.")
        await sim.until(lambda: sim.streams)
        missed_count = len(agent.session.history) - initial_event_count
        timeline.print_entry("router", f"reconnects, and reads the {missed_count} missed events from history")

        await agent.think(0.2)
        await agent.say(" ".join(filter(None, reports)))

    return run_coordinator


async def _find_blockers(agent: Agent) -> str:
    await agent.think(0.6)
    result = await agent.call("open_tickets", {"release": "2.4"})
    return f"Blockers: {result.text}."


def _print_summary(
    outcome: Outcome, session: Session, observed_counts: Counter[str], sim_session: SimSession, sim: Simulator
) -> None:
    stored_ids = [event["id"] for event in sim_session.history]
    lost_count = sum(event_id not in observed_counts for event_id in stored_ids)
    repeated_count = observed_counts.total() - len(observed_counts)
    answer_count = sum(len(call.answers) for call in sim_session.calls.values())
    rows = {
        "Outcome": type(outcome).__name__,
        "Threads": ", ".join(f"{thread.agent_name} {thread.state}" for thread in session.threads.values()),
        "Events": (
            f"{len(stored_ids)} on the server, {len(observed_counts)} observed, "
            f"{lost_count} lost, {repeated_count} repeated"
        ),
        "Calls": f"{len(sim_session.calls)} made, {answer_count} answers, {len(sim_session.open_calls)} left open",
        "Requests": f"{len(sim.requests)} made, {len(sim.refusals)} refused",
    }
    click.echo()
    _print_heading("Summary")
    for label, text in rows.items():
        _print_row(f"{label:<8}", text)


def _print_heading(text: str) -> None:
    click.secho(text, bold=True)


def _print_row(label: str, text: str) -> None:
    indent = len(click.unstyle(label)) + 2
    click.echo(f"{label}  " + ("\n" + " " * indent).join(textwrap.wrap(text, _LINE_WIDTH - indent)))
