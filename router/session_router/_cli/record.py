"""The `record` command, which saves a session's events as JSON Lines."""

import contextlib
import json
import os
import sys
from typing import TextIO

import click

from .. import Context, Router, events
from .._core.session_labels import SessionLabels
from ..testing._replay.formats import SESSION_KEY
from .sessions import attach_observer, find_thread, open_client, wait_for_outcome


async def record_session(session_id: str, file: str, thread: str | None, wait: bool, stay: bool, force: bool) -> None:
    async with open_client(session_id) as client:
        labels = SessionLabels()
        session_object = await client.get_session(session_id)  # fail on an invalid id before replacing the file
        labels.record_session(session_object)
        agent_name = (session_object.get("agent") or {}).get("name")
        if thread is not None:
            async with attach_observer(session_id) as session:
                selected_thread = find_thread(session, thread)
                thread = selected_thread.id
                agent_name = selected_thread.agent_name
        fields = {"id": session_id, "title": labels.title, "metadata": labels.metadata}
        header = {SESSION_KEY: fields | {"external_id": labels.external_id, "agent": {"name": agent_name}}}
        with _create_output_file(file, force) as output:

            async def write_event(event: events.Event, ctx: Context | None = None) -> None:
                output.write(json.dumps({**event.raw, **header}, separators=(",", ":")) + "\n")
                header.clear()

            if wait or stay:
                router = Router()
                router.on("*")(write_event)
                async with attach_observer(session_id, router, replay=True) as session:
                    await wait_for_outcome(session, stay=stay)
            else:
                async for event in client.list_events(session_id, thread_id=thread):
                    await write_event(event)


def _create_output_file(file: str, force: bool) -> contextlib.AbstractContextManager[TextIO]:
    """Create a file with mode 0600, line-buffered so that an interrupted recording contains only complete events."""
    if file == "-":
        return contextlib.nullcontext(sys.stdout)
    if force and os.path.isfile(file):
        os.remove(file)  # truncating it would keep its permissions
    try:
        return open(file, "x", buffering=1, encoding="utf-8", opener=lambda path, flags: os.open(path, flags, 0o600))
    except FileExistsError:
        advice = "" if force else ", or pass --force to overwrite it"
        raise click.ClickException(f"{file} exists. Choose another name{advice}.") from None
