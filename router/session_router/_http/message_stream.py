"""Reads the stream of one Messages API reply."""

import contextlib
from collections.abc import Callable
from typing import Any

import anyio
import httpx

from ..errors import APIConnectionError, LimitError
from . import bodies, error_mapping
from .sse import FrameSplitter

type FrameHandler[T] = Callable[[dict[str, Any]], T | None]
"""Called with each frame. Returns the reply after the last frame, and raises ValueError for an invalid one."""

IDLE_TIMEOUT = 180.0
"""Seconds without a byte after which a stream has failed. The server sends pings while the model thinks."""
_TRAILING_BYTES_TIMEOUT = 1.0
_MAX_STREAM_BYTES = 2**27
_MAX_STREAM_SECONDS = 4 * 3600


async def receive_reply[T](response: httpx.Response, handle_frame: FrameHandler[T]) -> T:
    """Pass the frames of `response` to `handle_frame` until it returns the reply, and close `response`."""
    chunks = response.aiter_bytes()
    splitter = FrameSplitter()
    reply: T | None = None
    byte_count = 0
    start_time = anyio.current_time()
    try:
        with anyio.move_on_after(IDLE_TIMEOUT) as idle_scope, contextlib.ExitStack() as exit_stack:
            async for chunk in chunks:
                if reply is None:
                    byte_count += len(chunk)
                    now = anyio.current_time()
                    if byte_count > _MAX_STREAM_BYTES or now - start_time > _MAX_STREAM_SECONDS:
                        raise LimitError(
                            f"The reply's stream has not ended within the limits of {_MAX_STREAM_BYTES >> 20} MiB "
                            f"and {_MAX_STREAM_SECONDS // 3600} hours. Lower max_tokens, or check base_url."
                        )
                    reply = _dispatch_frames(response, splitter.split_frames(chunk), handle_frame)
                    idle_scope.deadline = now + (IDLE_TIMEOUT if reply is None else _TRAILING_BYTES_TIMEOUT)
                    if reply is not None:  # the remaining bytes are read only to make the connection reusable
                        exit_stack.enter_context(contextlib.suppress(httpx.RequestError, OSError))
    finally:
        if not response.is_closed:
            await bodies.discard_response(response, chunks)
    if reply is None:
        raise APIConnectionError(
            "The reply's stream ended or timed out before the message was complete.",
            request_id=response.headers.get("request-id"),
            transient=True,
        )
    return reply


def _dispatch_frames[T](
    response: httpx.Response, frames: list[tuple[bytes, bytes]], handle_frame: FrameHandler[T]
) -> T | None:
    for name, data in frames:
        if name == b"error":
            raise error_mapping.create_response_error(response, data)
        if name == b"ping" or not data.strip():
            continue
        try:
            reply = handle_frame(bodies.parse_object(data))
        except ValueError:
            raise error_mapping.create_malformed_response_error(response) from None
        if reply is not None:
            return reply
    return None
