"""The `approvals` commands, which list and answer the requests in an inbox."""

import getpass
from datetime import datetime
from typing import Any

import attrs
import click

from session_handlers import Inbox
from session_handlers.approvals import InputChangedError, NotPendingError, Request, RequestState
from session_handlers.approvals._terminal import format_request, parse_input_changes
from session_handlers.inert import shortened

from .output import format_call, print_json, print_table

_MAX_CELL_LENGTH = 60


async def print_requests(store: str | None, name: str, as_json: bool, **filters: Any) -> None:
    inbox = Inbox(store, name=name)
    requests = await inbox.pending(**filters)
    for request in requests:
        if as_json:
            _print_request_json(request)
        else:
            print(f"{format_request(request)}\n  Expires in {request.seconds_left:.0f} s. {format_advice(request)}")
    if not (requests or as_json):
        click.echo(f"No request is pending in {inbox.store.name}.", err=True)


async def print_history(store: str | None, name: str, as_json: bool, limit: int | None, **filters: Any) -> None:
    _print_resolved(await Inbox(store, name=name).list_resolved(limit=limit or 100, **filters), as_json)


async def print_grants(store: str | None, name: str, as_json: bool, **filters: Any) -> None:
    _print_resolved(await Inbox(store, name=name).list_grants(**filters), as_json)


async def allow_request(
    request_id: str,
    for_session: bool,
    changes: str | None,
    input_version: int,
    by: str | None,
    store: str | None,
    name: str,
) -> None:
    inbox = Inbox(store, name=name)
    updated_input = None
    if changes is not None:
        changed_fields = parse_input_changes(changes)
        request = await inbox.get(request_id)
        if not request or request.state is not RequestState.PENDING:
            raise NotPendingError(request)
        updated_input = (request.input or {}) | changed_fields
    try:
        request = await inbox.allow(
            request_id,
            by=_get_approver_name(by),
            for_session=for_session,
            updated_input=updated_input,
            input_version=input_version,
        )
    except InputChangedError as error:
        advice = f"Review it with `session-router approvals list --search {request_id}`, and pass its --input-version."
        raise InputChangedError(error.request, f"Someone has changed the input. {advice}") from None
    _print_status(request)


async def deny_request(request_id: str, reason: str, by: str | None, store: str | None, name: str) -> None:
    _print_status(await Inbox(store, name=name).deny(request_id, reason, by=_get_approver_name(by)))


async def answer_question(request_id: str, text: str, by: str | None, store: str | None, name: str) -> None:
    _print_status(await Inbox(store, name=name).answer(request_id, text, by=_get_approver_name(by)))


async def revoke_grant(request_id: str, by: str | None, store: str | None, name: str) -> None:
    _print_status(await Inbox(store, name=name).revoke_grant(request_id, by=_get_approver_name(by)))


def format_advice(request: Request) -> str:
    """Return the command that answers `request`."""
    if request.kind == "question":
        return f"Answer with `session-router approvals answer {request.id} TEXT`, or deny."
    version_option = f" --input-version {request.input_version}" if request.input_version else ""
    return f"Answer with `session-router approvals allow {request.id}{version_option}`, or deny."


def _print_status(request: Request) -> None:
    print(f"The request is {request.status}.")


def _print_resolved(requests: list[Request], as_json: bool) -> None:
    if as_json:
        for request in requests:
            _print_request_json(request)
        return
    rows = [
        (
            request.id,
            f"{request.resolved_at:%Y-%m-%d %H:%M:%S}",
            shortened(request.external_id or request.title or request.origin, _MAX_CELL_LENGTH),
            _format_subject(request),
            request.status,
            shortened(request.reason or request.answer or request.why or request.rule, _MAX_CELL_LENGTH),
        )
        for request in requests
    ]
    print_table(("REQUEST", "RESOLVED (UTC)", "SESSION", "CALL", "STATUS", "REASON"), rows)


def _format_subject(request: Request) -> str:
    """Return the tool's name, with the question or the input if the store has kept it."""
    if request.input is None:
        return request.tool
    return format_call(request.tool, {"": request.question} if request.question else request.input, _MAX_CELL_LENGTH)


def _print_request_json(request: Request) -> None:
    def encode_time(instance: object, field: object, value: object) -> object:
        return value.isoformat() if isinstance(value, datetime) else value

    print_json(attrs.asdict(request, value_serializer=encode_time))


def _get_approver_name(by: str | None) -> str:
    return (by or "").strip() or getpass.getuser()
