"""The `watch` command, which displays a session and sends it no events."""

import contextlib
import sys
from collections.abc import Callable

import anyio

from session_handlers import Transcript
from session_handlers.inert import visible

from .. import APIError, Context, Outcome, Router, Session, ThreadChange, events
from .output import LineWriter, get_exit_status, print_json, serialize_outcome
from .sessions import attach_observer, wait_for_outcome
from .tree import build_tree, get_printable_spans, iter_rows
lazy from .live import LiveView

_COST_REFRESH_INTERVAL = 3


async def watch_session(session_id: str, stay: bool, plain: bool, timeout: float | None, as_json: bool) -> int:
    router = Router()
    view = None
    if as_json:
        router.on("*")(_print_event)
        router.on_finish(_print_outcome)
    elif plain or not sys.stdout.isatty():
        router.include(_create_transcript(print))
        router.on_thread(_print_change)
        router.on(events.WorkflowRunPhaseStarted)(_print_phase)
    else:
        view = LiveView(_track_previews(router))
        router.include(_create_transcript(view.append_line))

    async with (
        attach_observer(session_id, router, replay=True, follow=True) as session,
        anyio.create_task_group() as tasks,
    ):
        if view:
            tasks.start_soon(view.draw_forever, session)
            tasks.start_soon(_refresh_costs, session)
        outcome = await wait_for_outcome(session, stay=stay, timeout=timeout)
        tasks.cancel_scope.cancel()
    if not (view or as_json):
        _print_tree(session)
    return get_exit_status(outcome)


async def _refresh_costs(session: Session) -> None:
    """Poll the session, since no event reports the cost of a running thread."""
    while True:
        await anyio.sleep(_COST_REFRESH_INTERVAL)
        if session.status == "running":
            with contextlib.suppress(APIError):  # the attachment handles persistent errors
                await session.refresh()


def _create_transcript(write_line: Callable[[str], None]) -> Router:
    """Create a transcript that also shows the tool confirmations of any client."""
    router = Transcript(LineWriter(write_line), children=True)

    @router.on(events.UserToolConfirmation)
    async def print_decision(event: events.UserToolConfirmation, ctx: Context) -> None:
        verb = "allows" if event.result == "allow" else "denies"
        reason = f": {event.deny_message}" if event.deny_message else ""
        write_line(_format_line("client", f"{verb} {ctx.thread.agent_name or 'an agent'}'s call{reason}"))

    return router


def _track_previews(router: Router) -> dict[str, events.Preview]:
    """Return a dict, updated by an observer, of the message that each thread is streaming."""
    previews: dict[str, events.Preview] = {}

    @router.on(events.Preview)
    async def update_preview(preview: events.Preview, ctx: Context) -> None:
        if preview.state == "streaming":
            previews[ctx.thread.id] = preview
        else:
            previews.pop(ctx.thread.id, None)

    return previews


async def _print_event(event: events.Event, ctx: Context) -> None:
    print_json({"thread": ctx.thread.id, "agent": ctx.thread.agent_name, "event": event.raw})


async def _print_outcome(outcome: Outcome, ctx: Context) -> None:
    print_json(serialize_outcome(ctx.session.id, outcome))


async def _print_change(change: ThreadChange, ctx: Context) -> None:
    print(_format_line(ctx.thread.agent_name or "a thread", f"[{change.new}]"))


async def _print_phase(event: events.WorkflowRunPhaseStarted, ctx: Context) -> None:
    run = ctx.session.runs[event.workflow_run_id]
    name = next(phase.name or phase.id for phase in run.phases if phase.id == event.workflow_run_phase_id)
    print(_format_line("server", f"the workflow {run.name} enters the phase {name}"))


def _print_tree(session: Session) -> None:
    print()
    for prefix, node in iter_rows(build_tree(session, {})):
        print(prefix + "  ".join(text for text, _ in get_printable_spans(node)))


def _format_line(source: str, text: str) -> str:
    return f"{visible(source):<12}  {visible(text)}"
