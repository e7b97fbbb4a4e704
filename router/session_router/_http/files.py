"""The file routes. Uploads and downloads are streamed, and have their own rate limit."""

import contextlib
import io
import mimetypes
import re
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import anyio
import httpx

from ..errors import APIConnectionError
from . import bodies, error_mapping
from .client import Client, get_requester
from .deadline import FILE_CHUNK_BYTES, Deadline
from .listing import Listing, Page
from .options import RequestOptions
from .rate_limiter import PriorityLevel
from .requester import build_path

_UPLOAD_LIFETIME_SECONDS = 90 * 86_400
"""The API's maximum. A session has its own copy, and uploads that never expire would fill the organization's quota."""
_FORBIDDEN_CHARACTERS = re.compile(r'[\x00-\x1f\x7f-\x9f<>:"|?*\\/]')
_PAGE_SIZE = 1000


class _LocalFileError(Exception):
    """Carries an OSError of a local file past the requester, which would retry it as a connection error."""


class _MultipartBody:
    """The body of an upload. Each iteration rewinds the file, so that a retry sends all of it."""

    def __init__(self, name: str, file: BinaryIO) -> None:
        boundary = secrets.token_hex(16)
        media_type = mimetypes.guess_file_type(name)[0] or "application/octet-stream"
        self._name = name
        self._file = file
        self._file_size = file.seek(0, io.SEEK_END)
        self._prefix = (
            f'--{boundary}\r\nContent-Disposition: form-data; name="expires_in_seconds"\r\n\r\n'
            f"{_UPLOAD_LIFETIME_SECONDS}\r\n"
            f'--{boundary}\r\nContent-Disposition: form-data; name="file"; '
            f'filename="{_FORBIDDEN_CHARACTERS.sub("_", name)}"\r\nContent-Type: {media_type}\r\n\r\n'
        ).encode()
        self._suffix = f"\r\n--{boundary}--\r\n".encode()
        self.content_type = f"multipart/form-data; boundary={boundary}"
        self.size = len(self._prefix) + self._file_size + len(self._suffix)
        self.read_error: OSError | None = None

    def __iter__(self) -> Iterator[bytes]:
        yield self._prefix
        for offset in range(0, self._file_size, FILE_CHUNK_BYTES):
            yield self._read_chunk(offset, min(FILE_CHUNK_BYTES, self._file_size - offset))
        yield self._suffix

    def _read_chunk(self, offset: int, size: int) -> bytes:
        try:
            self._file.seek(offset)
            if len(chunk := self._file.read(size)) < size:
                raise OSError(f"The file {self._name!r} was truncated during its upload.")
        except OSError as error:
            self.read_error = error  # aiohttp replaces the exception of a request body
            raise _LocalFileError from error
        return chunk


async def upload_file(client: Client, name: str, source: Path | bytes) -> str:
    """Upload a file and return its id. It is retried even if it may have had an effect, because a duplicate expires."""

    async def receive_id(response: httpx.Response, deadline: Deadline) -> str:
        with contextlib.suppress(ValueError):
            if isinstance(file_id := bodies.parse_object(await bodies.receive_body(response, deadline)).get("id"), str):
                return file_id
        raise error_mapping.create_malformed_response_error(response)

    with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file:
        body = _MultipartBody(name, file)
        options = RequestOptions(headers={"content-type": body.content_type, "content-length": str(body.size)})
        try:
            return await get_requester(client).transfer_file("POST", build_path("files"), options, receive_id, body)
        except Exception:
            if body.read_error:
                raise body.read_error from None
            raise


async def download_file(client: Client, file_id: str, size_bytes: int | None, file: BinaryIO) -> None:
    """Write a file's content to `file`. Each attempt replaces what an earlier one wrote."""

    def run_file_operation(operation: Callable[[Any], object], argument: object) -> None:
        try:
            operation(argument)
        except OSError as error:
            raise _LocalFileError from error

    async def receive_content(response: httpx.Response, deadline: Deadline) -> None:
        chunks = response.aiter_bytes()
        received_bytes = 0
        buffer = bytearray()
        try:
            run_file_operation(file.seek, 0)
            run_file_operation(file.truncate, 0)
            async for chunk in chunks:
                received_bytes += len(chunk)
                if size_bytes is not None and received_bytes > size_bytes:
                    break
                deadline.record_download(len(chunk))
                buffer += chunk
                if len(buffer) > FILE_CHUNK_BYTES:
                    await anyio.to_thread.run_sync(run_file_operation, file.write, buffer)
                    buffer = bytearray()
            run_file_operation(file.write, buffer)
        finally:
            if not response.is_closed:
                await bodies.discard_response(response, chunks)
        # A response without a Content-Length can end early without an error.
        if size_bytes not in (None, received_bytes):
            raise APIConnectionError(
                f"The content of the file {file_id} does not have its listed size of {size_bytes:,} bytes. "
                "The response was truncated, or came from a proxy.",
                transient=True,
            )

    route = build_path("files", file_id, "content")
    try:
        await get_requester(client).transfer_file("GET", route, RequestOptions(), receive_content)
    except _LocalFileError as error:
        raise error.__cause__ or error from None


async def delete_file(client: Client, file_id: str) -> None:
    route = build_path("files", file_id)
    await get_requester(client).send_request("DELETE", route, PriorityLevel.FILE, bytes, RequestOptions())


def list_session_files(client: Client, session_id: str) -> Listing[dict[str, Any]]:
    def parse_page(body: bytes) -> Page[dict[str, Any]]:
        return Page(*bodies.parse_object_page(body), len(body), _PAGE_SIZE)

    async def fetch_page(cursor: str | None) -> Page[dict[str, Any]]:
        options = RequestOptions({"scope_id": session_id, "limit": _PAGE_SIZE, "page": cursor})
        return await get_requester(client).send_request(
            "GET", build_path("files"), PriorityLevel.FILE, parse_page, options
        )

    return Listing(fetch_page)
