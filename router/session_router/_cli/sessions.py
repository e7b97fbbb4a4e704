"""Client and session helpers that the commands share."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

import anyio
import click

from .. import (
    APIConnectionError,
    Client,
    ConfigurationError,
    Context,
    NotFoundError,
    Outcome,
    Router,
    Session,
    Thread,
    events,
)
from .process import suppress_logs


@contextlib.asynccontextmanager
async def open_client(session_id: str = "") -> AsyncIterator[Client]:
    """Open a client, converting its most common errors to messages for a command-line user."""
    try:
        client = Client()
    except ConfigurationError as error:
        if "no API key" not in str(error):
            raise
        advice = "Set ANTHROPIC_API_KEY, or try `session-router simulate`, which needs none."
        raise click.ClickException(f"There is no API key. {advice}") from None
    try:
        async with client:
            yield client
    except (NotFoundError, APIConnectionError) as error:
        raise click.ClickException(f"{session_id} at {client.base_url}: {error}") from None


@contextlib.asynccontextmanager
async def attach_observer(session_id: str, router: Router | None = None, **options: Any) -> AsyncIterator[Session]:
    """Attach with an in-memory store, leaving all calls to other clients. An observer's error cancels the block."""
    # Warnings about unanswered calls and long waits do not apply to a client that only observes.
    suppress_logs(lambda fields: "call" in fields or "waiting_for" in fields)
    router = router or Router()
    errors: list[Exception] = []

    @router.on_error
    async def cancel_on_error(error: Exception, ctx: Context) -> None:
        errors.append(error)
        scope.cancel()

    with anyio.CancelScope() as scope:
        async with (
            open_client(session_id) as client,
            router.attach(client, session_id, store=":memory:", shared=True, **options) as session,
        ):
            yield session
    if errors:
        raise errors[0]


async def wait_for_outcome(session: Session, *, stay: bool = False, timeout: float | None = None) -> Outcome:
    """Return the outcome of the current turn or, with `stay`, the outcome that terminates the session."""
    if not stay:
        return await session.wait(timeout)
    with anyio.move_on_after(timeout):
        async for _ in session.events(events.SessionStatusTerminated):
            pass
        return await session.wait()
    raise TimeoutError(f"The session {session.id} has not ended after {timeout:g} seconds.")


def find_thread(session: Session, name: str) -> Thread:
    """Return the only thread whose id or agent name is `name`."""
    matches = [thread for thread in session.threads.values() if name in (thread.id, thread.agent_name)]
    if len(matches) != 1:
        reason = f"{len(matches)} threads are named {name!r}" if matches else f"There is no thread {name!r}"
        raise click.ClickException(f"{reason}. Use an id from `session-router threads {session.id}`.")
    return matches[0]
