"""The files in a session's output directory."""

import io
import os
from collections.abc import Collection
from functools import partial
from pathlib import Path

import anyio
from attrs import field, frozen

from .._http.client import Client
from .content import JsonObject
lazy from .._http.files import download_file, list_session_files
lazy from .safe_files import sanitize_file_name, write_new_file

_POLL_INTERVAL = 1.0
_LISTING_LAG = 5.0
"""Seconds after a turn by which its outputs are assumed to be listed. The API documents "a few seconds"."""
_EMPTY_LISTING_LAG = 10.0
"""The same for a listing that is empty, which does not show that the outputs have been processed."""


@frozen
class SessionFile:
    """A file that an agent wrote to `/mnt/session/outputs`. It can be read while the client is open.

    Attributes:
        id: The file's id.
        name: A name that is safe to use in a directory on any platform. Several files can have the same one.
        raw_name: The name that the API reports. The agent chose it, so do not use it as a path.
        size_bytes: The size, if the API reports it.
        mime_type: The media type, if the API reports it.
    """

    _client: Client = field(repr=False, eq=False)
    id: str
    name: str
    raw_name: str = field(repr=False)
    size_bytes: int | None
    mime_type: str | None

    async def read_bytes(self) -> bytes:
        """Download the file into memory.

        Raises:
            APIError: The download failed.
        """
        buffer = io.BytesIO()
        await download_file(self._client, self.id, self.size_bytes, buffer)
        return buffer.getvalue()

    async def save_to(self, output_directory: str | os.PathLike[str]) -> Path:
        """Download the file into a directory, and return its path. A download that fails leaves no file.

        Nothing is replaced: if `report.csv` exists, the file is saved as `report-2.csv`.

        Args:
            output_directory: The directory. It is created if necessary.

        Raises:
            APIError: The download failed.
            OSError: The file could not be written.
        """
        write_content = partial(download_file, self._client, self.id, self.size_bytes)
        return await write_new_file(Path(output_directory), self.name, write_content)


async def list_output_files(
    client: Client, session_id: str, names: Collection[str], *, timeout: float, last_event_time: float
) -> list[SessionFile]:
    """Poll until `names` are listed or, if there are none, until the listing is stable after its usual lag."""
    deadline = anyio.current_time() + timeout
    if not names:
        await anyio.sleep_until(min(last_event_time + _LISTING_LAG - _POLL_INTERVAL, deadline))
    previous_files = None
    while True:
        start_time = anyio.current_time()
        files = await _fetch_files(client, session_id)
        missing_names = set(names).difference(*((file.name, file.raw_name) for file in files))
        if names:
            is_complete = not missing_names
        elif start_time >= last_event_time + _EMPTY_LISTING_LAG:
            is_complete = previous_files in (None, files)
        else:
            is_complete = bool(files) and files == previous_files
        if is_complete or anyio.current_time() >= deadline:
            break
        previous_files = files
        await anyio.sleep_until(min(anyio.current_time() + _POLL_INTERVAL, deadline))
    if missing_names:
        raise TimeoutError(
            f"The session {session_id} lists no output named {', '.join(map(repr, sorted(missing_names)))} after "
            f"{timeout:g} seconds. The agent must write its files to /mnt/session/outputs."
        )
    return files


async def _fetch_files(client: Client, session_id: str) -> list[SessionFile]:
    # The listing can include the session's copies of uploads, and repeat an entry if it changes between pages.
    entries = {entry["id"]: entry for entry in await list_session_files(client, session_id) if "id" in entry}
    if any(entry.get("downloadable") is None for entry in entries.values()):  # the field is optional
        for resource in (await client.get_session(session_id)).get("resources") or ():
            entries.pop(resource.get("file_id"), None)
    return [_build_file(client, entry) for entry in entries.values() if entry.get("downloadable") is not False]


def _build_file(client: Client, entry: JsonObject) -> SessionFile:
    raw_name = str(entry.get("filename") or "")
    name = sanitize_file_name(raw_name)
    return SessionFile(client, entry["id"], name, raw_name, entry.get("size_bytes"), entry.get("mime_type"))
