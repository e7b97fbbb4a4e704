"""Creates files under names that come from an agent, without leaving the directory or replacing anything."""

import contextlib
import itertools
import ntpath
import os
import re
import secrets
import unicodedata
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import BinaryIO

_MAX_STEM_BYTES = 220
_MAX_SUFFIX_BYTES = 24
"""With the stem and a number for a duplicate, a name stays within the usual limit of 255 bytes."""
_UNSAFE_CATEGORIES = ("Cc", "Cf", "Cs", "Zl", "Zp")


def sanitize_file_name(name: str) -> str:
    """Return the last component of `name`, changed if necessary to be an ordinary file name on every platform."""
    name = re.split(r"[/\\]", name.rstrip("/\\"))[-1]
    name = "".join("_" if c in '<>:"|?*' or unicodedata.category(c) in _UNSAFE_CATEGORIES else c for c in name)
    stem, suffix = os.path.splitext(name)
    if len(name.encode()) > _MAX_STEM_BYTES + _MAX_SUFFIX_BYTES:
        name = _truncate_text(stem, _MAX_STEM_BYTES) + _truncate_text(suffix, _MAX_SUFFIX_BYTES)
    name = name.rstrip(". ") or "unnamed"
    return f"_{name}" if ntpath.isreserved(name) else name


async def write_new_file(directory: Path, name: str, write_content: Callable[[BinaryIO], Awaitable[None]]) -> Path:
    """Write to a temporary file, and rename it when it is complete. Return its path."""
    directory.mkdir(parents=True, exist_ok=True)  # noqa: ASYNC240 (a thread could not be cancelled)
    temporary_path = directory / f".{secrets.token_hex(8)}.part"
    try:
        with temporary_path.open("xb") as file:
            await write_content(file)
        path = _reserve_path(directory, name)
        try:
            return temporary_path.replace(path)
        except BaseException:
            path.unlink()
            raise
    finally:
        temporary_path.unlink(missing_ok=True)


def _reserve_path(directory: Path, name: str) -> Path:
    """Create an empty file with an unused name. An exclusive create follows no symlink, not even a dangling one."""
    stem, suffix = os.path.splitext(name)
    path = directory / name
    numbers = itertools.count(2)
    while True:
        with contextlib.suppress(FileExistsError):
            path.open("xb").close()
            return path
        path = directory / f"{stem}-{next(numbers)}{suffix}"


def _truncate_text(text: str, max_bytes: int) -> str:
    return text.encode()[:max_bytes].decode(errors="ignore")
