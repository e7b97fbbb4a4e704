"""The `run` command, which routes sessions from a terminal."""

import contextlib
import os
import sys
from collections.abc import Collection
from typing import NoReturn

import anyio
import click

from session_handlers import Inbox, Transcript
from session_handlers.approvals import prompt
from session_handlers.approvals._terminal import format_request

from .. import Client, Router, WiringError
from .._handler_api.registry import list_routers
from .approvals import format_advice
from .output import LineWriter, get_exit_status, print_json, serialize_outcome
from .process import EXPECTED_ERRORS, report_error
from .sessions import open_client, wait_for_outcome


async def route_sessions(
    app_router: Router,
    session_ids: list[str],
    *,
    message: str | None,
    store: str | None,
    name: str,
    no_prompt: bool,
    shared: bool,
    stay: bool,
    timeout: float | None,
    as_json: bool,
) -> int:
    inbox = find_or_add_inbox(app_router, store, name)
    statuses = dict.fromkeys(session_ids, 0)

    async def route_session(client: Client, session_id: str) -> None:
        router = Router()
        prefix = f"{session_id}  " if len(session_ids) > 1 else ""
        router.include(app_router)
        if not as_json:
            router.include(Transcript(LineWriter(lambda line: print(prefix + line))))
        try:
            async with router.attach(client, session_id, store=store or inbox.store, shared=shared) as session:
                if message:
                    await session.send(message)
                outcome = await wait_for_outcome(session, stay=stay, timeout=timeout)
        except EXPECTED_ERRORS as error:  # continue routing the other sessions
            statuses[session_id] = report_error(error, subject=session_id)
            return
        statuses[session_id] = get_exit_status(outcome)
        if as_json:
            print_json(serialize_outcome(session_id, outcome))
        else:
            print(f"{session_id}: {type(outcome).__name__}")

    async with open_client() as client, inbox.store, anyio.create_task_group() as prompt_tasks:
        prompt_tasks.start_soon(prompt_for_approvals, inbox, session_ids, not no_prompt)
        async with anyio.create_task_group() as routing_tasks:
            for session_id in session_ids:
                routing_tasks.start_soon(route_session, client, session_id)
        prompt_tasks.cancel_scope.cancel()
    return next(filter(None, statuses.values()), 0)


def find_or_add_inbox(app_router: Router, store: str | None, name: str) -> Inbox:
    if store:
        os.environ["SESSION_ROUTER_STORE"] = store  # an Inbox() in the application reads this variable
    inbox = next((router for router in list_routers(app_router) if isinstance(router, Inbox)), None)
    if inbox is None:
        inbox = Inbox(name=name)
        with contextlib.suppress(WiringError):  # the application's escalation handler already matches every call
            app_router.include(inbox)
    return inbox


async def prompt_for_approvals(inbox: Inbox, session_ids: list[str], may_prompt: bool) -> NoReturn:
    """Prompt while a terminal is available. Otherwise print each pending request and the command that answers it."""
    if may_prompt and os.name == "posix" and sys.stdin and sys.stdin.isatty():
        await prompt(inbox, sessions=session_ids)
    store_description = f"{inbox.store.name}, name: {inbox.name}" if inbox.name else inbox.store.name
    reported_ids: Collection[str] = ()
    while True:
        pending_ids = await inbox.seconds_left(session_ids)
        for request_id in pending_ids:
            if request_id not in reported_ids and (request := await inbox.get(request_id)):
                advice = f"{format_advice(request)} Store: {store_description}"
                click.echo(f"{format_request(request)}\n{advice}", err=True)
        reported_ids = pending_ids
        await anyio.sleep(inbox.poll)
