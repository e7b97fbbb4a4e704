"""Reads a TOML policy file and the files that it extends, each once and within limits."""

import inspect
import os
import re
import tomllib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from .claude import translate_settings
from .errors import PolicyError
from .files import MAX_FILE_COUNT, read_text
from .paths import DEFAULT_WORKDIR, resolve_path
from .rule_set import RuleSet
from .settings import validate_directory, validate_keys, validate_list

MAX_EXTENDS_DEPTH = 64
MAX_VALUE_DEPTH = 32
_VALUE_LIMITS_MESSAGE = f"values may be nested {MAX_VALUE_DEPTH} levels deep, and integers may have 64 bits."


class PolicyLoader[T]:
    """Holds the file cache of one `Policy.load` call. A file may set the parameters of `signature_source`."""

    def __init__(self, create_policy: Callable[..., T], signature_source: Callable[..., object]) -> None:
        self._create_policy = create_policy
        self._valid_keys = inspect.signature(signature_source).parameters
        self._policies: dict[tuple[str, str], T] = {}
        self._file_count = 0

    def load_file(self, path: Path, ancestors: tuple[str, ...] = ()) -> T:
        if "\0" in str(path):
            raise PolicyError("a file name has a NUL character. Remove it.")
        real_path = os.path.realpath(path)
        # A symlink's `extends` is relative to the link's directory.
        cache_key = real_path, os.path.realpath(path.parent)
        if real_path in ancestors:
            raise PolicyError(f"{path} extends itself. Remove it from `extends`.")
        if cache_key not in self._policies:
            self._file_count += 1
            if len(ancestors) >= MAX_EXTENDS_DEPTH or self._file_count > MAX_FILE_COUNT:
                raise PolicyError(
                    f"`extends` is limited to {MAX_FILE_COUNT} files in total, and {MAX_EXTENDS_DEPTH} in a chain. "
                    "Merge some of the files."
                )
            self._policies[cache_key] = self._build_policy(path, (*ancestors, real_path))
        return self._policies[cache_key]

    def _build_policy(self, path: Path, ancestors: tuple[str, ...]) -> T:
        settings, text = _read_toml(path)
        if not settings:
            raise PolicyError(f'{path}: the file sets nothing. To deny every call, write otherwise = "deny".')
        try:
            validate_keys(settings, self._valid_keys)
            settings["extends"] = [
                self._load_base(name, path.parent, ancestors, settings.get("workdir"))
                for name in validate_list("extends", settings.get("extends", ()), str)
            ]
            return self._create_policy(**settings)
        except PolicyError as error:
            raise PolicyError(f"{_format_location(path, text, error.about)}: {error}") from None

    def _load_base(self, name: str, directory: Path, ancestors: tuple[str, ...], workdir: Any) -> T | RuleSet | str:
        if name.endswith(".json"):
            return load_claude_settings([directory / name], workdir, home=None)
        return self.load_file(directory / name, ancestors) if name.endswith(".toml") else name


def load_claude_settings(paths: Sequence[Path], workdir: str | None, home: str | None) -> RuleSet:
    validate_directory("workdir", workdir)
    validate_directory("home", home)
    workdir_segments = DEFAULT_WORKDIR if workdir is None else resolve_path(workdir)
    home_segments = None if home is None else resolve_path(home)
    return RuleSet(workdir=workdir, **translate_settings(paths, workdir_segments, home_segments))


def _format_location(path: Path, text: str, about: str) -> str:
    """Return `path`, with a line number if exactly one line has `about`. tomllib does not report positions."""
    mention = re.compile(rf"""^[^#]*?(?:["']{re.escape(about)}["']|\b{re.escape(about)}\s*[=\]])""")
    line_numbers = [number for number, line in enumerate(text.split("\n"), 1) if about and mention.search(line)]
    return f"{path}:{line_numbers[0]}" if len(line_numbers) == 1 else str(path)


def _read_toml(path: Path) -> tuple[dict[str, Any], str]:
    """Return the file's settings and its text."""
    text = read_text(path)
    try:
        settings = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise PolicyError(f"{path}: {error}. Check the quotes, commas and brackets at that position.") from None
    except RecursionError, ValueError:
        raise PolicyError(f"{path}: {_VALUE_LIMITS_MESSAGE}") from None
    if not _is_within_limits(settings, depth=0):
        raise PolicyError(f"{path}: {_VALUE_LIMITS_MESSAGE}")
    return settings, text


def _is_within_limits(value: object, depth: int) -> bool:
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return depth < MAX_VALUE_DEPTH and all(_is_within_limits(item, depth + 1) for item in items)
    return not isinstance(value, int) or value.bit_length() <= 64
