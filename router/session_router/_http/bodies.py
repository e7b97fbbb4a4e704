"""Encodes request bodies, and reads and parses response bodies within a size limit."""

import contextlib
import json
from collections.abc import AsyncIterator, Iterator
from typing import Any

import anyio
import httpx
import msgspec

from ..errors import LimitError
from ..events import Event, _json_fallback, decode
from ..events._decoding import MAX_EVENT_BYTES
from .deadline import Deadline
from .options import convert_to_builtins

_MAX_RESPONSE_BYTES = 2 * MAX_EVENT_BYTES
_MAX_ERROR_BYTES = 2**20
_MAX_BUFFERED_CHUNKS = 20_000
_MESSAGES_CHUNK_BYTES = 2**19
_EMPTY_STREAM = httpx.ByteStream(b"")


class ResponseTooLargeError(LimitError):
    """A response body is over the size limit. A listing retries with a smaller `limit`."""


class _Page(msgspec.Struct):
    data: list[msgspec.Raw] | None = None
    next_page: str | None = None


def encode_body(body: object) -> bytes:
    try:
        return _encode_builtins(body)
    except TypeError:  # converting every body first would cost more than encoding it
        return _encode_builtins(convert_to_builtins(body))


def _encode_builtins(body: object) -> bytes:
    try:
        return msgspec.json.encode(body)
    except UnicodeEncodeError:  # a lone surrogate, which JSON can hold only as an escape
        return json.dumps(msgspec.to_builtins(body)).encode()


class MessagesBody:
    """A Messages API request body, yielded in chunks because copying megabytes costs more than sending them."""

    def __init__(self, fields: dict[str, Any], messages: list[bytes]) -> None:
        self._prefix = encode_body(fields)[:-1] + b',"messages":['
        self._messages = messages
        self.size = len(self._prefix) + sum(map(len, messages)) + max(len(messages) - 1, 0) + len(b"]}")

    def __iter__(self) -> Iterator[bytes]:
        messages = self._messages
        batch_size = max(len(messages) * _MESSAGES_CHUNK_BYTES // self.size, 1)
        for start in range(0, len(messages) or 1, batch_size):
            end = start + batch_size
            prefix = b"" if start else self._prefix
            suffix = b"," if end < len(messages) else b"]}"
            yield b"".join([prefix, b",".join(messages[start:end]), suffix])


async def receive_body(response: httpx.Response, deadline: Deadline | None = None) -> bytes:
    """Return the body, truncated if it is a long error page, and close `response`."""
    chunks = response.aiter_bytes()
    received_chunks = []
    size = 0
    try:
        async for chunk in chunks:
            received_chunks.append(chunk)
            size += len(chunk)
            if deadline:
                deadline.record_download(len(chunk))
            if size > _MAX_ERROR_BYTES and not response.is_success:
                break
            if size > _MAX_RESPONSE_BYTES:
                raise ResponseTooLargeError(f"The response body is over the limit of {_MAX_RESPONSE_BYTES >> 20} MiB.")
    finally:
        if not response.is_closed:  # httpx closes a response that is read to the end
            await discard_response(response, chunks)
    response.stream = _EMPTY_STREAM  # breaks httpx's reference cycle, so that no garbage collection is needed
    return b"".join(received_chunks)


async def discard_response(response: httpx.Response, chunks: AsyncIterator[bytes]) -> None:
    """Close a response whose `chunks` were not read to the end."""
    # httpx nests async generators, and closing the outermost leaves the others to the garbage collector.
    # A cancelled read finalizes all of them, after it has consumed the buffered chunks.
    try:
        with anyio.CancelScope() as cancel_scope, contextlib.suppress(httpx.RequestError, OSError):
            cancel_scope.cancel()
            for _ in range(_MAX_BUFFERED_CHUNKS):
                if await anext(chunks, None) is None:
                    break
    finally:
        with anyio.CancelScope(shield=True):
            await response.aclose()


def parse_object(body: bytes) -> dict[str, Any]:
    value = _json_fallback.parse_json(body)
    if not isinstance(value, dict):
        raise ValueError("The body is not a JSON object.")
    return value


def parse_object_page(body: bytes) -> tuple[list[dict[str, Any]], str | None]:
    page = parse_object(body)
    items = page.get("data")
    cursor = page.get("next_page")
    if not (isinstance(items, list | None) and isinstance(cursor, str | None)):
        raise ValueError("A page's `data` must be a list, and its `next_page` a string.")
    return [item for item in items or () if isinstance(item, dict)], cursor


def parse_event_page(body: bytes) -> tuple[list[Event], str | None]:
    try:
        page = msgspec.json.decode(body, type=_Page)
        return [decode(bytes(item)) for item in page.data or ()], page.next_page
    except _json_fallback.DECODE_ERRORS:  # one malformed event must not fail the whole page
        items, cursor = parse_object_page(body)
        return [decode(json.dumps(item).encode()) for item in items], cursor
