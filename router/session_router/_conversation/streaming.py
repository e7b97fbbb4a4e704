"""The event stream that `Conversation.stream` returns."""

import contextlib
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, Self

import anyio

from .._tasks import open_task_group
from ..errors import SessionError
from ..events import Event
from .event_emitter import Listener
from .reply import Reply


class ReplyStream[T = Any]:
    """The events of one turn, previews included. The turn does not wait for its reader."""

    def __init__(self) -> None:
        # A turn's output is bounded by max_tokens and max_turns, and the history holds the same data.
        self._writer, self._reader = anyio.create_memory_object_stream[Event](math.inf)
        self._finished = anyio.Event()
        self._result: Reply | Exception | None = None
        self._unraised_error: Exception | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        with contextlib.suppress(anyio.EndOfStream):
            return await self._reader.receive()
        await self.reply()
        raise StopAsyncIteration

    async def reply(self) -> Reply[T]:
        """Wait for the end of the turn, and return its last reply.

        Raises:
            SessionError: The turn was cancelled, because the `async with` block was left before it ended.
            RouterError: The same subclasses as `Conversation.send`.
        """
        await self._finished.wait()
        self._unraised_error = None
        if isinstance(self._result, Reply):
            return self._result
        raise self._result or SessionError("The turn was cancelled, because its `async with` block exited early.")

    async def _run_turn(self, run_turn: Callable[[Listener], Awaitable[Reply]]) -> None:
        try:
            self._result = await run_turn(self._writer.send_nowait)
        except Exception as error:
            self._result = error
            self._unraised_error = error
        finally:
            self._writer.close()
            self._finished.set()


@contextlib.asynccontextmanager
async def open_reply_stream(run_turn: Callable[[Listener], Awaitable[Reply]]) -> AsyncIterator[ReplyStream]:
    """Run the turn in a task while the block is open. On exit, raise its error if the stream has not."""
    stream = ReplyStream()
    with stream._reader, stream._writer:
        async with open_task_group() as tasks:
            tasks.start_soon(stream._run_turn, run_turn)
            try:
                yield stream
            finally:
                tasks.cancel_scope.cancel()
    if stream._unraised_error:
        raise stream._unraised_error
