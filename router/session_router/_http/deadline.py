"""A request's timeout, extended while a large body makes progress."""

from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from functools import partial

import anyio
import httpx

UPLOAD_CHUNK_BYTES = 2**16
"""A request body up to this size is written in one chunk, and does not extend the timeout."""
FILE_CHUNK_BYTES = 2**18
"""A larger file is read and written in chunks of this size in a worker thread, so that a slow disk blocks no task."""
MIN_UPLOAD_BYTES_PER_SECOND = 2**14
_MIN_DOWNLOAD_BYTES_PER_SECOND = 2**10
_MAX_SOCKET_BUFFER_BYTES = 2**22


class Deadline:
    """Moves the deadline of `scope` as bytes are transferred."""

    __slots__ = ("_scope", "_timeout")

    def __init__(self, scope: anyio.CancelScope, timeout: float) -> None:
        self._scope = scope
        self._timeout = timeout

    def reset_timeout(self, in_flight_bytes: int = 0) -> None:
        """Set the deadline to the timeout plus the time to upload `in_flight_bytes`, whose progress is unobservable."""
        self._scope.deadline = anyio.current_time() + self._timeout + in_flight_bytes / MIN_UPLOAD_BYTES_PER_SECOND

    def record_download(self, byte_count: int) -> None:
        """Extend in proportion to `byte_count`, so that a response that arrives byte by byte still times out."""
        extended = self._scope.deadline + byte_count / _MIN_DOWNLOAD_BYTES_PER_SECOND
        self._scope.deadline = min(extended, anyio.current_time() + self._timeout)


class UploadStream(httpx.AsyncByteStream):
    """A request body that restarts `deadline` whenever the transport reads a chunk, in a thread if `is_blocking`."""

    def __init__(self, chunks: Iterable[bytes], size: int, deadline: Deadline, *, is_blocking: bool = False) -> None:
        self.chunks = chunks
        self._is_blocking = is_blocking
        self._deadline = deadline
        deadline.reset_timeout(size)  # for a transport that reads `request.content` and does not iterate

    def __aiter__(self) -> AsyncIterator[bytes]:
        return _ChunkIterator(iter(self.chunks), self._deadline, self._is_blocking)


class _ChunkIterator(AsyncIterator[bytes]):
    # An iterator and not a generator, which would need closing when a request is cancelled.
    def __init__(self, chunks: Iterator[bytes], deadline: Deadline, is_blocking: bool) -> None:
        self._read_chunk: Callable[[], bytes] = partial(next, chunks, b"")
        self._is_blocking = is_blocking
        self._deadline = deadline
        self._written_bytes = 0

    async def __anext__(self) -> bytes:
        chunk = await anyio.to_thread.run_sync(self._read_chunk) if self._is_blocking else self._read_chunk()
        if not chunk:
            raise StopAsyncIteration
        # A write returns once the kernel has the bytes, which may be long before the server does.
        self._deadline.reset_timeout(min(self._written_bytes, _MAX_SOCKET_BUFFER_BYTES) + len(chunk))
        self._written_bytes += len(chunk)
        return chunk


class ChunkedBytes:
    """`content` in chunks. It can be iterated again, as an `httpx.Auth` may send a request twice."""

    def __init__(self, content: bytes) -> None:
        self._content = content

    def __iter__(self) -> Iterator[bytes]:
        for start in range(0, len(self._content), UPLOAD_CHUNK_BYTES):
            yield self._content[start : start + UPLOAD_CHUNK_BYTES]
