"""Reads one whole recording, for a replay that also runs tools or observers."""

from typing import BinaryIO

import click

from session_handlers.inert import visible

from .._handler_api.content import JsonObject
from ..testing._replay.formats import add_event, iter_records


def read_recording(file: BinaryIO) -> tuple[JsonObject, list[JsonObject]]:
    """Return the fields of the recorded session, and its deduplicated events."""
    session: JsonObject = {}
    events_by_id: dict[object, JsonObject] = {}
    for kind, record in iter_records(file, file.name, print_warning):
        if kind == "audit":
            raise click.UsageError("--run-tools and --run-observers need a recording, not an audit log.")
        if kind == "session":
            session = record
        else:
            add_event(events_by_id, record)
    return session, list(events_by_id.values())


def print_warning(message: str) -> None:
    click.echo(f"Warning: {visible(message)}", err=True)
