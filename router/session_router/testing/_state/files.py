"""Uploaded files, the copies that sessions mount, and the outputs that sessions produce."""

import math
import mimetypes
from datetime import datetime, timedelta

import attrs

from .paginator import Paginator, parse_timestamp
from .protocol import JsonObject, require
from .runtime import SimRuntime

UPLOAD_DIRECTORY = "/mnt/session/uploads"


@attrs.define(eq=False)
class SimFile:
    fields: JsonObject
    """The file object, as the API returns it."""
    content: bytes
    listed_at: float = -math.inf


class FileStore:
    def __init__(self, runtime: SimRuntime) -> None:
        self._runtime = runtime
        self.files: dict[str, SimFile] = {}
        self.paginator: Paginator[SimFile] = Paginator(runtime)

    def add_file(
        self,
        filename: str,
        content: bytes,
        *,
        session_id: str | None = None,
        is_output: bool = False,
        lifetime: int | None = None,
    ) -> SimFile:
        now = self._runtime.generate_timestamp()
        fields: JsonObject = {
            "type": "file",
            "id": self._runtime.generate_id("file"),
            "filename": filename,
            "mime_type": mimetypes.guess_file_type(filename)[0] or "application/octet-stream",
            "size_bytes": len(content),
            "created_at": now,
            "downloadable": is_output,
            "expires_at": lifetime and (datetime.fromisoformat(now) + timedelta(seconds=lifetime)).isoformat(),
            "scope": session_id and {"type": "session", "id": session_id},
        }
        file = SimFile(fields, content)
        self.files[fields["id"]] = file
        self.paginator.add_item(parse_timestamp(now), file)
        return file

    def get_file(self, file_id: str) -> SimFile:
        require(file_id in self.files, "no such file", 404)
        file = self.files[file_id]
        expires_at = file.fields["expires_at"]
        has_expired = expires_at and parse_timestamp(expires_at) <= parse_timestamp(self._runtime.generate_timestamp())
        require(not has_expired, "the file has expired", 404, "file_expired")
        return file

    def is_listed(self, file: SimFile) -> bool:
        return file.fields["id"] in self.files and file.listed_at <= self._runtime.get_time()


class SessionFiles:
    """The files of one session."""

    def __init__(self, store: FileStore, runtime: SimRuntime, session_id: str) -> None:
        self._store = store
        self._runtime = runtime
        self._session_id = session_id
        self._files: list[SimFile] = []
        self._unlisted_outputs: list[SimFile] = []
        self.uploads: dict[str, bytes] = {}

    def mount_file(self, resource: JsonObject) -> None:
        """Give `resource` the id of the session's own copy. An id that was not uploaded mounts nothing."""
        if resource["file_id"] in self._store.files:
            source = self._store.get_file(resource["file_id"])
            copy = self._store.add_file(source.fields["filename"], source.content, session_id=self._session_id)
            self._files.append(copy)
            resource["file_id"] = copy.fields["id"]
            self.uploads[resource["mount_path"].removeprefix(UPLOAD_DIRECTORY).lstrip("/")] = source.content

    def add_output(self, name: str, content: bytes) -> None:
        file = self._store.add_file(name, content, session_id=self._session_id, is_output=True)
        file.listed_at = math.inf
        self._files.append(file)
        self._unlisted_outputs.append(file)

    def publish_outputs(self) -> None:
        while self._unlisted_outputs:
            self._unlisted_outputs.pop().listed_at = self._runtime.get_time() + self._runtime.quirks.output_lag

    def delete_files(self) -> None:
        for file in self._files:
            self._store.files.pop(file.fields["id"], None)
