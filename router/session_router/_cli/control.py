"""The `threads`, `send`, `interrupt` and `archive` commands."""

import click

from session_handlers.inert import visible

from .. import BadRequestError, Done, Thread
from .output import (
    format_dollars,
    get_cost_cents,
    get_exit_status,
    print_json,
    print_table,
    serialize_call,
    serialize_outcome,
)
from .sessions import attach_observer, find_thread, open_client

_STOP_TIMEOUT = 60


async def list_threads(session_id: str, as_json: bool) -> None:
    async with attach_observer(session_id) as session:
        threads = list(session.threads.values())
    if as_json:
        for thread in threads:
            print_json(_serialize_thread(thread))
    else:
        print_table(
            ["THREAD", "AGENT", "STATE", "COST", "OPEN CALLS"], [_format_thread_row(thread) for thread in threads]
        )


def _format_thread_row(thread: Thread) -> list[str]:
    calls = ", ".join(call.full_name for call in thread.open_calls)
    return [thread.id, thread.agent_name or "", thread.state, format_dollars(get_cost_cents(thread.usage)), calls]


def _serialize_thread(thread: Thread) -> dict[str, object]:
    return {
        "id": thread.id,
        "agent": thread.agent_name,
        "parent": thread.parent_id,
        "run": thread.run_id,
        "state": thread.state,
        "stop_reason": thread.stop_reason,
        "cents": get_cost_cents(thread.usage),
        "open_calls": [serialize_call(call) for call in thread.open_calls],
    }


async def send_message(session_id: str, text: str, wait: bool, timeout: float | None, as_json: bool) -> int:
    if not wait:
        # Use the client directly: an attachment would queue a rejected message, then discard it on detach.
        async with open_client(session_id) as client:
            message = {"type": "user.message", "content": [{"type": "text", "text": text}]}
            try:
                accepted_events = await client.send_events(session_id, [message])
            except BadRequestError as error:
                if "waiting on responses" not in error.message:
                    raise
                advice = "Answer its open calls with `run` or `approvals`, or drop them with `interrupt`."
                raise click.ClickException(f"{session_id} is {error}. {advice}") from None
        if as_json:
            for event in accepted_events:
                print_json(event.raw)
        return 0
    async with attach_observer(session_id) as session:
        outcome = await session.run(text, timeout=timeout)
    if as_json:
        print_json(serialize_outcome(session_id, outcome))
    else:
        print(visible(outcome.text, multiline=True))
        if not isinstance(outcome, Done):
            click.echo(f"{session_id}: {type(outcome).__name__}", err=True)
    return get_exit_status(outcome)


async def interrupt_session(session_id: str, thread: str | None) -> None:
    async with attach_observer(session_id) as session:
        await session.interrupt(None if thread is None else find_thread(session, thread))


async def archive_session(session_id: str, thread: str | None, interrupt: bool) -> None:
    async with attach_observer(session_id) as session:
        target_thread = None if thread is None else find_thread(session, thread)
        if target_thread and target_thread.is_primary:
            raise click.ClickException("--thread names the primary thread. To archive the session, omit --thread.")
        is_working = target_thread.working if target_thread else session.status in ("running", "rescheduling")
        if is_working and not interrupt:
            raise click.ClickException(f"{thread or session_id} is working. Wait for it, or pass --interrupt.")
        if target_thread:
            await session.archive_thread(target_thread, interrupt=interrupt, timeout=_STOP_TIMEOUT)
            return
        if is_working:
            await session.interrupt()
            await session.wait(_STOP_TIMEOUT)
        await session.archive()
