"""The simulator on a loopback port."""

import asyncio
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from functools import partial
from typing import Any
from urllib.parse import parse_qs

import anyio
import anyio.to_thread
from anyio.from_thread import BlockingPortal

from .._state.protocol import ConnectionLost, JsonObject, Request
from .._state.runtime import unwrap_first_exception
from .._state.streams import Stream
from .gateway import Gateway, HttpResponse

try:
    import uvicorn
except ImportError as error:
    raise ImportError("Simulator.serve needs an extra: pip install 'session-router[server]'") from error

type Bridge = Callable[[Callable[[], Awaitable[Any]]], Awaitable[Any]]
"""Runs a function on the simulator's event loop, from the web server's."""
type Receive = Callable[[], Coroutine[Any, Any, JsonObject]]
type Send = Callable[[JsonObject], Awaitable[None]]


class _Server(uvicorn.Server):
    def __init__(self, gateway: Gateway, bridge: Bridge) -> None:
        config = uvicorn.Config(
            self._serve_request,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=3600,
        )
        super().__init__(config)
        self._gateway = gateway
        self._bridge = bridge

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await super().shutdown(sockets)

    async def _serve_request(self, scope: JsonObject, receive: Receive, send: Send) -> None:
        if (request := await _read_request(scope, receive)) is None:
            return
        # Creating and cancelling a task group costs more than most routes do, so this uses a plain task.
        disconnect_task = asyncio.create_task(
            receive()
        )  # Ends when the response is complete or the client disconnects.
        with anyio.CancelScope() as response_scope:
            disconnect_task.add_done_callback(lambda _: response_scope.cancel())
            try:
                await self._send_response(request, send)
            except ConnectionLost:
                self._drop_connection(scope["client"])
        await disconnect_task

    async def _send_response(self, request: Request, send: Send) -> None:
        response: HttpResponse = await self._bridge(partial(self._gateway.handle_request, request))
        headers = [
            (name.lower().encode("latin-1"), value.encode("latin-1")) for name, value in response.headers.items()
        ]
        start = {"type": "http.response.start", "status": response.status, "headers": headers}
        if isinstance(response.body, Stream):
            await self._relay_stream(start, response.body, send)
        else:
            headers.append((b"content-length", b"%d" % len(response.body)))
            await send(start)
            await send({"type": "http.response.body", "body": response.body})

    async def _relay_stream(self, start: JsonObject, stream: Stream, send: Send) -> None:
        async def close_stream() -> None:
            stream.close()

        try:
            await send(start)
            while chunk := await self._bridge(stream.read):
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
            await send({"type": "http.response.body"})
        finally:
            with anyio.CancelScope(shield=True):
                await self._bridge(close_stream)

    def _drop_connection(self, client: tuple[str, int]) -> None:
        # ASGI has no way to drop a connection, short of an exception that would be logged.
        for connection in self.server_state.connections:
            if connection.transport.get_extra_info("peername") == client:
                connection.transport.close()


async def _read_request(scope: JsonObject, receive: Receive) -> Request | None:
    """Read the complete request. Return None if the client disconnects first."""
    chunks = []
    has_more_body = True
    while has_more_body:
        message = await receive()
        if message["type"] == "http.disconnect":
            return None
        chunks.append(message.get("body", b""))
        has_more_body = message.get("more_body", False)
    headers: dict[str, str] = {}
    for raw_name, raw_value in scope["headers"]:
        name = raw_name.decode("latin-1")
        value = raw_value.decode("latin-1")
        headers[name] = f"{headers[name]}, {value}" if name in headers else value
    query = parse_qs(scope["query_string"].decode())
    return Request(scope["method"], scope["path"], query, headers, b"".join(chunks))


def _is_asyncio_backend() -> bool:
    return anyio.get_cancelled_exc_class() is asyncio.CancelledError


@asynccontextmanager
async def serve_on_loopback(gateway: Gateway, port: int) -> AsyncIterator[str]:
    async with AsyncExitStack() as stack:
        listener = stack.enter_context(socket.socket(proto=socket.IPPROTO_TCP))  # asyncio then sets NODELAY
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(("127.0.0.1", port))
        listener.listen(2048)
        run: Callable[[], Awaitable[None]]
        if _is_asyncio_backend():
            server = _Server(gateway, lambda function: function())
            run = partial(server.serve, [listener])
        else:  # uvicorn needs asyncio, so it gets a thread
            stack.enter_context(unwrap_first_exception())
            portal = await stack.enter_async_context(BlockingPortal())
            server = _Server(gateway, lambda function: asyncio.wrap_future(portal.start_task_soon(function)))
            run = partial(anyio.to_thread.run_sync, lambda: asyncio.run(server.serve([listener])))

        async def run_until_stopped() -> None:
            with anyio.CancelScope(shield=True):
                await run()

        stack.enter_context(unwrap_first_exception())
        tasks = await stack.enter_async_context(anyio.create_task_group())
        tasks.start_soon(run_until_stopped)
        stack.callback(setattr, server, "should_exit", True)
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
