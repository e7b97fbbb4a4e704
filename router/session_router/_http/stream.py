"""An open event stream."""

import types
from collections.abc import Callable, Coroutine, Generator, Iterator
from typing import Any, Self

import anyio
import httpx

from ..errors import RouterError
from ..events import Event, decode
from . import bodies, error_mapping
from .sse import FrameSplitter

_BATCH_BYTES = 64 * 1024
_CONTROL_FRAME_NAMES = frozenset({b"error", b"ping"})


class EventStream:
    """The events of one connection: `async for event in stream`. It neither reconnects nor replays."""

    def __init__(self, response: httpx.Response) -> None:
        self._response = response
        self._chunks = response.aiter_bytes()
        self._splitter = FrameSplitter()
        self._buffered_events: Iterator[Event] = iter(())
        self._error: RouterError | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        while (event := next(self._buffered_events, None)) is None:
            if not (batch := await self.receive()):
                raise StopAsyncIteration
            self._buffered_events = iter(batch)
        return event

    async def receive(self) -> list[Event]:
        """Return the next batch of events that arrived together, or an empty list at the end of the stream.

        Raises:
            APIError: The connection failed, or the server sent an error frame or invalid JSON.
            LimitError: An event is over 128 MiB.
        """
        batch = list(self._buffered_events)
        while not batch:
            if self._error:  # raised only after the events that precede it
                raise self._error
            if (chunk := await self._read_chunk()) is not None:
                batch = self._decode_chunk(chunk)
            elif not self._error:
                break
        return batch

    async def drain(self, take: Callable[[list[Event]], None]) -> None:
        """Pass all events to a callback until the stream ends.

        Args:
            take: Called with each batch of the events that have already arrived. Its exceptions propagate.

        Raises:
            APIError: The connection failed, or the server sent an error frame or invalid JSON.
            LimitError: An event is over 128 MiB.
        """
        chunks: list[bytes] = []
        callback_errors: list[Exception] = []

        def flush_chunks() -> None:
            # The reading coroutine is about to suspend, so an error stops it by cancellation and is raised later.
            try:
                if chunks and (batch := self._decode_chunk(b"".join(chunks))):
                    take(batch)
            except Exception as error:
                callback_errors.append(error)
            chunks.clear()
            if (callback_errors or self._error) and not read_scope.cancel_called:
                read_scope.cancel()

        async def read_chunks() -> None:
            batch_bytes = 0
            while not read_scope.cancel_called and (chunk := await self._read_chunk()) is not None:
                batch_bytes = batch_bytes + len(chunk) if chunks else len(chunk)
                chunks.append(chunk)
                if batch_bytes >= _BATCH_BYTES:
                    flush_chunks()
            flush_chunks()

        # One packet can contain hundreds of HTTP chunks, and httpx yields them one at a time.
        with anyio.CancelScope() as read_scope:
            await _await_with_suspend_hook(read_chunks(), flush_chunks)
        if error := (callback_errors[0] if callback_errors else self._error):
            raise error

    async def _read_chunk(self) -> bytes | None:
        """Return None at the end of the stream, or after recording a failure in `_error`."""
        try:
            return await anext(self._chunks, None)
        except (httpx.RequestError, OSError) as error:
            self._error = error_mapping.create_connection_error(error)
            self._error.__cause__ = error
            return None

    async def aclose(self) -> None:
        """Close the connection."""
        await bodies.discard_response(self._response, self._chunks)

    def _decode_chunk(self, chunk: bytes) -> list[Event]:
        batch = []
        try:
            for name, data in self._splitter.split_frames(chunk):
                if name in _CONTROL_FRAME_NAMES:
                    if name == b"ping":
                        continue
                    raise error_mapping.create_response_error(self._response, data, is_event_stream=True)
                try:
                    event = decode(data)
                except ValueError:
                    if not data.strip():
                        continue
                    raise error_mapping.create_malformed_response_error(self._response) from None
                if event.type != "ping":
                    batch.append(event)
        except RouterError as error:
            self._error = error
        return batch


@types.coroutine
def _await_with_suspend_hook(
    coroutine: Coroutine[Any, Any, None], on_suspend: Callable[[], None]
) -> Generator[Any, Any]:
    """Await `coroutine`, and call `on_suspend` each time it is about to yield to the event loop.

    Values and exceptions are forwarded unchanged in both directions, so this works on asyncio and on trio.
    """
    resume: Callable[[Any], Any] = coroutine.send
    resume_value = None
    while True:
        try:
            yielded_value = resume(resume_value)
        except StopIteration:
            return
        on_suspend()
        try:
            resume_value = yield yielded_value
            resume = coroutine.send
        except BaseException as error:
            resume_value = error
            resume = coroutine.throw
