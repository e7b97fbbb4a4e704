"""The request handlers of the file routes."""

import email.parser
import email.policy
import re

import attrs

from .._state.files import FileStore, SimFile
from .._state.protocol import JsonObject, Request, reject_malformed_input, require

UPLOAD_FIELDS = frozenset({"file", "expires_in_seconds"})
_MAX_FILE_BYTES = 500 * 2**20
_MAX_IDS = 100
_DEFAULT_LIMIT = "20"
_LIFETIMES = range(3600, 7_776_001)


class FileEndpoints:
    def __init__(self, store: FileStore) -> None:
        self._store = store

    @reject_malformed_input()
    def upload_file(self, request: Request) -> JsonObject:
        parts = _parse_multipart(request)
        require("file" in parts and parts.keys() <= UPLOAD_FIELDS, "the form takes file and expires_in_seconds")
        path, content = parts["file"]
        filename = path.rpartition("/")[2] or "unnamed"
        require(re.fullmatch(r'[^\x00-\x1f<>:"|?*\\]{1,255}', filename), "the filename is invalid")
        require(len(content) <= _MAX_FILE_BYTES, "the file is too large", 413)
        lifetime = int(parts["expires_in_seconds"][1]) if "expires_in_seconds" in parts else None
        require(lifetime is None or lifetime in _LIFETIMES, "expires_in_seconds must be 3600 to 7776000")
        return self._store.add_file(filename, content, lifetime=lifetime).fields

    def list_files(self, request: Request) -> JsonObject:
        scope_id = request.get_param("scope_id")
        file_ids = set(request.query.get("ids[]", ()))
        require(len(file_ids) <= _MAX_IDS, f"ids takes at most {_MAX_IDS} ids")
        require(not (file_ids and request.query.keys() & {"limit", "page"}), "ids excludes limit and page")

        def is_listed(_: float, file: SimFile) -> bool:
            return (
                self._store.is_listed(file)
                and scope_id in (None, (file.fields["scope"] or {}).get("id"))
                and (not file_ids or file.fields["id"] in file_ids)
            )

        if file_ids:
            return {
                "data": [file.fields for file in self._store.files.values() if is_listed(0, file)],
                "next_page": None,
            }
        request = attrs.evolve(request, query={"limit": [_DEFAULT_LIMIT], **request.query})
        return self._store.paginator.get_page(request, is_listed, lambda file: file.fields, order="desc")

    def get_file(self, request: Request, file_id: str) -> JsonObject:
        return self._store.get_file(file_id).fields

    def download_file(self, request: Request, file_id: str) -> bytes:
        file = self._store.get_file(file_id)
        require(file.fields["downloadable"], "an uploaded file cannot be downloaded", code="file_not_downloadable")
        return file.content

    def delete_file(self, request: Request, file_id: str) -> JsonObject:
        require(self._store.files.pop(file_id, None), "no such file", 404)
        return {"type": "file_deleted", "id": file_id}


def _parse_multipart(request: Request) -> dict[str, tuple[str, bytes]]:
    """Return the filename and content of each form field. The email package would change a content's line breaks."""
    match = re.fullmatch(r'multipart/form-data; *boundary="?([^"]+)"?', request.headers.get("content-type", ""))
    require(match, "the body must be multipart/form-data")
    assert match is not None
    _, *parts, epilogue = (b"\r\n" + request.content).split(b"\r\n--" + match[1].encode())
    require(epilogue.startswith(b"--"), "the multipart body is truncated")
    fields = {}
    for part in parts:
        header_bytes, _, content = part.partition(b"\r\n\r\n")
        headers = email.parser.HeaderParser(policy=email.policy.HTTP).parsestr(header_bytes.decode().lstrip())
        parameters = headers["content-disposition"].params
        fields[parameters["name"]] = parameters.get("filename", ""), content
    return fields
