"""A stub of the Messages API on loopback. It returns fixed replies and does not parse or keep request bodies.

A GET request returns the size in bytes of the last POST body.
"""

import asyncio
import contextlib
import json

from session_router.testing._scripts.model import iter_stream_events
from session_router.testing._state.streams import encode_frame

from .harness import serve_until_stdin_closes
from .workloads import JsonObject

MODEL = "claude-sonnet-5"
LOSE_THREAD_PROMPT = "Lose the thread."
"""A request that continues a thread with this text gets a `thread_not_found` error."""

_EXCERPT_BYTES = 300
_REPLY = {
    "type": "message",
    "id": "msg_0",
    "role": "assistant",
    "model": MODEL,
    "content": [{"type": "text", "text": "OK"}],
    "container": None,
    "stop_reason": "end_turn",
    "stop_sequence": None,
    "usage": {"input_tokens": 1000, "output_tokens": 1},
}
# If input_tokens does not grow when a thread is continued, the router concludes that the server ignores threads.
_CONTINUE_REPLY = _REPLY | {"usage": {"input_tokens": 2000, "output_tokens": 1}}
_THREAD_NOT_FOUND = {
    "type": "error",
    "error": {"type": "not_found_error", "details": {"error_code": "thread_not_found"}},
}


class MessagesServer:
    def __init__(self) -> None:
        self._create_stream = _encode_stream(_REPLY)
        self._continue_stream = _encode_stream(_CONTINUE_REPLY)
        self._last_body_bytes = 0

    async def handle_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                headers = (await reader.readuntil(b"\r\n\r\n")).lower()
                content_length = int(headers.partition(b"content-length:")[2].partition(b"\r")[0] or 0)
                self._last_body_bytes = content_length or self._last_body_bytes
                writer.write(self._build_response(await _read_body_excerpt(reader, content_length)))

    def _build_response(self, body_excerpt: bytes) -> bytes:
        if not body_excerpt:
            return _encode_response(b"%d" % self._last_body_bytes)
        is_continue = b'"continue"' in body_excerpt
        if is_continue and LOSE_THREAD_PROMPT.encode() in body_excerpt:
            return _encode_response(json.dumps(_THREAD_NOT_FOUND).encode(), status=404)
        if b'"stream":true' in body_excerpt:
            stream = self._continue_stream if is_continue else self._create_stream
            return _encode_response(stream, content_type=b"text/event-stream")
        return _encode_response(json.dumps(_REPLY).encode())


async def _read_body_excerpt(reader: asyncio.StreamReader, content_length: int) -> bytes:
    """Consume a body and return its first and last bytes, which contain all fields except `messages`."""
    prefix = await reader.readexactly(min(content_length, _EXCERPT_BYTES))
    suffix = b""
    remaining_bytes = content_length - len(prefix)
    while remaining_bytes and (chunk := await reader.read(remaining_bytes)):
        remaining_bytes -= len(chunk)
        suffix = (suffix + chunk[-_EXCERPT_BYTES:])[-_EXCERPT_BYTES:]
    return prefix + suffix


def _encode_stream(reply: JsonObject) -> bytes:
    return b"".join(encode_frame(event["type"], event) for event in iter_stream_events(reply))


def _encode_response(body: bytes, status: int = 200, content_type: bytes = b"application/json") -> bytes:
    return b"HTTP/1.1 %d \r\ncontent-type: %b\r\ncontent-length: %d\r\n\r\n%b" % (status, content_type, len(body), body)


async def main() -> None:
    listener = await asyncio.start_server(MessagesServer().handle_connection, "127.0.0.1", 0, limit=2**20)
    await serve_until_stdin_closes(listener)


if __name__ == "__main__":
    asyncio.run(main())
