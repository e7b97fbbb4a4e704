"""Streams a session's events to a browser as server-sent events. Requires the `web` extra."""

import contextlib
import json
from collections.abc import AsyncIterator

import anyio

from .._handler_api.event_selectors import EventType, resolve_event_classes
from .._logging import Log, describe_error
from .._tasks import open_task_group
from ..errors import NotFoundError
from ..events import Event, PreviewEvent
from ._replica.service import Service
from ._storage.stored_queue import NotAddedError

try:
    from starlette.datastructures import Headers
    from starlette.responses import Response
    from starlette.types import Receive, Scope, Send
except ImportError as error:
    raise ImportError("EventFeed needs an extra: pip install 'session-router[web]'") from error

_KEEP_ALIVE_INTERVAL = 15.0
_END_EVENT_ID = "end"


class EventFeed(Response):
    """A response that streams a session's events, from the first one, to an `EventSource`.

    Each message's data is an event's JSON. A browser that reconnects resumes after its `Last-Event-ID`. The response
    performs no authorization: check that the user may read the session before returning it.

    Args:
        service: The running service to which the session was added.
        session_id: The id of the session.
        *types: The event types to send. `"*"` selects all, including tool inputs.
        follow: Whether to include the events of child threads.

    Raises:
        ValueError: `types` is empty.
    """

    media_type = "text/event-stream"

    def __init__(self, service: Service, session_id: str, *types: EventType, follow: bool = False) -> None:
        if not types:
            raise ValueError('types is empty. Pass the event types to send, or "*" for all, including tool inputs.')
        self.status_code = 200
        self.background = None
        self.init_headers({"Cache-Control": "no-store", "X-Accel-Buffering": "no"})
        self._service = service
        self._session_id = session_id
        self._types = types
        self._follow = follow
        self._previews = any(issubclass(cls, PreviewEvent) for cls in resolve_event_classes(types))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with anyio.create_task_group() as tasks:

            async def respond_and_cancel() -> None:
                with contextlib.suppress(OSError):  # some servers raise it when the client disconnects
                    await self._send_response(scope, receive, send)
                tasks.cancel_scope.cancel()

            tasks.start_soon(respond_and_cancel)
            while (await receive())["type"] != "http.disconnect":
                pass
            tasks.cancel_scope.cancel()
        if self.background:
            await self.background()

    async def _send_response(self, scope: Scope, receive: Receive, send: Send) -> None:
        """An `EventSource` reconnects after a 200 response ends, and stops permanently on any other status."""
        last_event_id = Headers(scope=scope).get("last-event-id")
        if last_event_id == _END_EVENT_ID:
            await Response(status_code=204, headers={"Cache-Control": "no-store"})(scope, receive, send)
            return
        response_start = {"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers}
        has_started = False
        try:
            async with self._service.events(
                self._session_id,
                *self._types,
                replay=True,
                after=last_event_id,
                follow=self._follow,
                previews=self._previews,
            ) as events:
                await send(response_start)
                has_started = True
                await _send_events(events, send)
            last_chunk = f"event: end\nid: {_END_EVENT_ID}\ndata: {{}}\n\n".encode()
        except Exception as error:
            if has_started and isinstance(error, OSError):
                raise
            Log(session=self._session_id).warning("an event feed failed", **describe_error(error))
            if not has_started:
                if isinstance(error, NotFoundError | NotAddedError | ValueError):
                    await Response(status_code=404)(scope, receive, send)
                    return
                await send(response_start)
            last_chunk = b""
        await send({"type": "http.response.body", "body": last_chunk})


async def _send_events(events: AsyncIterator[Event], send: Send) -> None:
    read_scope = anyio.CancelScope()

    # A separate task, because a deadline on `read_scope` would make the attachment poll the history before it expires.
    async def interrupt_reads() -> None:
        while True:
            await anyio.sleep(_KEEP_ALIVE_INTERVAL)
            read_scope.cancel()

    async with open_task_group() as tasks:
        tasks.start_soon(interrupt_reads)
        try:
            while True:
                chunk = b": keep-alive\n\n"
                with anyio.CancelScope() as read_scope:
                    if (event := await anext(events, None)) is None:
                        return
                    chunk = _encode_event(event)
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
        finally:
            tasks.cancel_scope.cancel()


def _encode_event(event: Event) -> bytes:
    # A replay cannot resume from a preview, and an unprintable id would corrupt the frame.
    is_resumable = event.id and event.id.isprintable() and not isinstance(event, PreviewEvent)
    id_line = f"id: {event.id}\n" if is_resumable else ""
    return f"{id_line}data: {json.dumps(event.raw)}\n\n".encode()
