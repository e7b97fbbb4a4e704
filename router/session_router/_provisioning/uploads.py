"""Validates and uploads the files that a new session mounts."""

import contextlib
import os
import posixpath
import stat
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

import anyio
from attrs import field, frozen

from .._handler_api.content import JsonObject
from .._http.client import Client
from .._http.files import delete_file, upload_file
from .._timing import BEST_EFFORT_TIMEOUT
from ..errors import APIError
from .concurrency import run_concurrently

type FilePath = str | os.PathLike[str]
type Files = FilePath | Iterable[FilePath] | Mapping[str, FilePath | bytes]

_MAX_FILE_BYTES = 500 * 2**20
_MAX_FILES = 500
_MAX_NAME_BYTES = 255
_MAX_CONCURRENT_UPLOADS = 8


@frozen
class Upload:
    name: str
    """The path below the session's upload directory."""
    source: Path | bytes = field(repr=False)


def parse_files(files: Files, resources: Collection[JsonObject]) -> list[Upload]:
    """Return the uploads, or raise for a file that cannot be read, is too large, or has no usable name of its own."""
    entries: list[tuple[str, FilePath | bytes]]
    if isinstance(files, Mapping):
        entries = list(files.items())
    else:
        paths = [files] if isinstance(files, str | os.PathLike) else files
        entries = [(_parse_path(path).name, path) for path in paths]
    mounted_files = [resource for resource in resources if resource.get("type") == "file"]
    if (file_count := len(entries) + len(mounted_files)) > _MAX_FILES:
        raise ValueError(f"files and resources have {file_count} files. The limit is {_MAX_FILES}. Pack them into one.")
    used_names = {posixpath.normpath(resource.get("mount_path") or "").lstrip("/") for resource in mounted_files}
    uploads = []
    for name, content in entries:
        source = content if isinstance(content, bytes) else _parse_path(content)
        if (size_bytes := len(source) if isinstance(source, bytes) else _get_file_size(source)) > _MAX_FILE_BYTES:
            raise ValueError(f"The file {name!r} has {size_bytes:,} bytes. The limit is {_MAX_FILE_BYTES >> 20} MiB.")
        _check_name(name)
        if name in used_names:
            raise ValueError(f"Two files are named {name!r}. Name each one, as in files={{'a/{name}': path, ...}}.")
        used_names.add(name)
        uploads.append(Upload(name, source))
    return uploads


async def upload_files(client: Client, uploads: Sequence[Upload]) -> list[JsonObject]:
    """Upload the files, and return their items for `resources`. If one fails, the others are deleted."""
    resources: dict[str, JsonObject] = {}

    async def upload(item: Upload) -> None:
        file_id = await upload_file(client, posixpath.basename(item.name), item.source)
        # Without a mount_path, the agent would see the file under its id.
        resources[item.name] = {"type": "file", "file_id": file_id, "mount_path": f"/{item.name}"}

    try:
        await run_concurrently(upload, uploads, limit=min(len(uploads), _MAX_CONCURRENT_UPLOADS))
    except BaseException:
        await delete_uploads(client, list(resources.values()))
        raise
    return [resources[item.name] for item in uploads]


async def delete_uploads(client: Client, resources: Sequence[JsonObject]) -> None:
    """Delete the files of a session that was not created. Any that remain expire."""

    async def delete(resource: JsonObject) -> None:
        with contextlib.suppress(APIError):
            await delete_file(client, resource["file_id"])

    with anyio.move_on_after(BEST_EFFORT_TIMEOUT, shield=True):
        await run_concurrently(delete, resources, limit=min(len(resources), _MAX_CONCURRENT_UPLOADS))


def _parse_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"files takes paths, or a dict from name to path or bytes. Got a {type(path).__name__}.")
    return Path(path).absolute()


def _get_file_size(path: Path) -> int:
    status = path.stat()
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectoryError(f"{path} is a directory. List its files in files=, or pack them into one.")
    if not stat.S_ISREG(status.st_mode):  # a pipe has no size, and cannot be read again for a retry
        raise ValueError(f"{path} is not a regular file. Pass its content, as in files={{'name': data}}.")
    path.open("rb").close()
    return status.st_size


def _check_name(name: object) -> None:
    if not isinstance(name, str) or not all(map(_is_valid_segment, name.split("/"))):
        raise ValueError(
            f"{name!r} cannot be a file's name in the session. Use a relative path with no '..' or control character, "
            f"and at most {_MAX_NAME_BYTES} bytes in each part, as in files={{'data.csv': path}}."
        )


def _is_valid_segment(segment: str) -> bool:
    has_invalid_character = any(character < " " or "\ud800" <= character <= "\udfff" for character in segment)
    return not has_invalid_character and segment not in ("", ".", "..") and len(segment.encode()) <= _MAX_NAME_BYTES
