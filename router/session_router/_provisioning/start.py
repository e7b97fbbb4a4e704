"""Creates a session and routes it for the duration of a block, which owns it."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable

import anyio
from attrs import evolve

from .._handler_api.registry import Registry, get_routes
from .._handler_api.session import Session
from .._http.client import Client
from .._http.requester import build_path
from .._logging import Log, describe_error
from .._session.attachment import Attachment, AttachmentOptions
from .._store.store import Store, get_backend
from .creation import create_session_once
from .request import CreateRequest

_INTERRUPT_TIMEOUT = 5.0


@contextlib.asynccontextmanager
async def route_new_session(
    router: Registry, client: Client, request: CreateRequest, store: Store, options: AttachmentOptions
) -> AsyncIterator[Session]:
    async with store:
        routes = get_routes(router)
        if routes.tools or routes.approvers:
            await get_backend(store).prune_records()  # a broken store fails here, before anything is created
        async with create_session_once(client, request) as created:
            if request.body.get("initial_events"):
                options = evolve(options, replay=True)  # observers would miss the events that precede the attach
            else:
                options = evolve(options, replay=False, new_session=created)
            async with _route_and_interrupt(
                Attachment(router, client, created["id"], store, options), client
            ) as session:
                yield session


@contextlib.asynccontextmanager
async def _route_and_interrupt(attachment: Attachment, client: Client) -> AsyncIterator[Session]:
    """Route the session, and interrupt it if the block, or the attach itself, raises or is cancelled."""
    session_id = attachment.session.id
    is_stopped = False

    async def post_interrupt() -> None:
        body = {"events": [{"type": "user.interrupt"}]}
        await client.request("POST", build_path("sessions", session_id, "events"), json=body, idempotent=True)

    try:
        async with attachment.route_session() as session:
            try:
                yield session
            except BaseException:
                # Before the attach ends, so that it cancels the running tools instead of waiting for them.
                if not (attachment.has_failed or attachment.state.turn.end_reason):
                    has_failed = await _try_interrupt(attachment.interrupt_session)
                    is_stopped = not (has_failed or attachment.has_unsent_messages)
                raise
    except BaseException as error:
        if not (is_stopped or attachment.state.turn.end_reason) and (failure := await _try_interrupt(post_interrupt)):
            Log().error("the session could not be interrupted", session=session_id, **describe_error(failure))
            error.add_note(f"The session {session_id} could not be interrupted, so it may still be working.")
        raise


async def _try_interrupt(send_interrupt: Callable[[], Awaitable[None]]) -> Exception | None:
    """Return the error instead of raising it, because the caller's own exception must propagate."""
    try:
        with anyio.fail_after(_INTERRUPT_TIMEOUT, shield=True):
            await send_interrupt()
    except Exception as error:
        return error
    return None
