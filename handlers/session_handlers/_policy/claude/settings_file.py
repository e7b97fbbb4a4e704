"""Reads one settings file, and validates its structure."""

import difflib
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from ..errors import PolicyError
from ..files import read_text
from ..rules import Verdict
from .notices import SettingsNotice

_VERDICTS_BY_KEY: dict[str, Verdict] = {"allow": "allow", "ask": "escalate", "deny": "deny"}
_LEGACY_DENY_KEYS = ("deniedTools", "disallowedTools", "blockedTools", "ignorePatterns")
_SCALAR_KEYS = (
    *("defaultMode", "disableBypassPermissionsMode", "disableAutoMode", "blockReadsOutsideWorkingDirectories"),
    "allowManagedPermissionRulesOnly",
)
_RESTRICTIVE_KEYS = ("ask", "deny", "denied", "denylist", "block", "blocked", "disallow", "escalate", "permissions")
_UNSUPPORTED_KEYS = {
    "hooks": "Hooks do not run here. Write a hook that decides calls as an approver.",
    "sandbox": "A policy does not configure the sandbox. Set its limits on the environment.",
    **dict.fromkeys(
        ("allowedMcpServers", "deniedMcpServers", "disabledMcpjsonServers"),
        "The agent decides which MCP servers a session has. To stop one, add mcp__NAME to permissions.deny.",
    ),
    "allowedTools": "Claude Code does not read this key. Move its entries to permissions.allow.",
}


class SettingsFile:
    """A whole settings file, or only its `permissions` object."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.notices: list[SettingsNotice] = []
        settings = _parse_json(path)
        if not isinstance(settings, dict) or not isinstance(settings.get("permissions", {}), dict):
            raise PolicyError(f'{path}: expected a JSON object such as {{"permissions": {{"deny": ["Read(.env)"]}}}}.')
        permissions = settings.get("permissions", settings)
        self._permissions: dict[str, Any] = permissions
        self._tables: list[dict[str, Any]] = [settings] if permissions is settings else [settings, permissions]
        for table in self._tables:
            self._check_keys(table, is_whole_file=table is settings)

    @property
    def is_user_file(self) -> bool:
        return self.path.parent == Path("~/.claude").expanduser()

    @property
    def is_project_file(self) -> bool:
        return self.path.parent.name == ".claude" and not self.is_user_file

    def get_value(self, key: str) -> Any:
        return self._permissions.get(key)

    def is_enabled(self, key: str) -> bool:
        """Whether a restrictive flag is set, at either level."""
        return any(table.get(key) not in (None, False) for table in self._tables)

    def iter_strings(self, key: str, table: dict[str, Any] | None = None) -> Iterator[tuple[str, str]]:
        """Yield the location and text of each item of a list."""
        items = (self._permissions if table is None else table).get(key)
        if not isinstance(items, list | None):
            raise PolicyError(f'{self.path}: "{key}" must be a list of strings.')
        for index, item in enumerate(items or ()):
            if isinstance(item, str):
                yield f"{key}[{index}]", item
            elif key == "allow":
                self.add_notice(f"{key}[{index}]", "", "skipped", "It is not a string.")
            else:
                raise PolicyError(f'{self.path}: {key}[{index}] must be a string, such as "Read(.env)".')

    def iter_entries(self) -> Iterator[tuple[Verdict, str, str]]:
        """Yield each rule's verdict, location and text. Restrictions apply even where Claude Code misses them."""
        yield from (("allow", *item) for item in self.iter_strings("allow"))
        for table in self._tables:
            for key in ("ask", "deny", *_LEGACY_DENY_KEYS):
                for location, text in self.iter_strings(key, table):
                    entry = f"Read({text})" if key == "ignorePatterns" and not text.startswith("Read(") else text
                    yield _VERDICTS_BY_KEY.get(key, "deny"), location, entry

    def add_notice(self, key: str, entry: str, effect: Literal["skipped", "changed"], reason: str) -> None:
        self.notices.append(SettingsNotice(str(self.path), key, entry, effect, reason))

    def _check_keys(self, table: dict[str, Any], *, is_whole_file: bool) -> None:
        is_permissions = table is self._permissions
        for key, value in table.items():
            if not value or (key == "permissions" and not is_permissions) or key.startswith(("$", "_", "//")):
                continue
            if key in _LEGACY_DENY_KEYS or (key in ("ask", "deny") and not is_permissions):
                self.add_notice(key, "", "changed", "Claude Code may not read this key here, but its rules apply.")
            elif key in (*_VERDICTS_BY_KEY, "additionalDirectories", *_SCALAR_KEYS):
                if key in ("allow", "additionalDirectories", "defaultMode") and not is_permissions:
                    self.add_notice(key, "", "skipped", 'Move it into "permissions".')
            elif key in _UNSUPPORTED_KEYS:
                self.add_notice(key, "", "skipped", _UNSUPPORTED_KEYS[key])
            elif isinstance(value, list | dict) and difflib.get_close_matches(key.lower(), _RESTRICTIVE_KEYS, 1, 0.72):
                raise PolicyError(
                    f'{self.path}: the key {key!r} is not valid here. Put its rules under "deny" or "ask", '
                    'directly in "permissions".'
                )
            elif _has_restrictions(value):
                reason = 'Claude Code does not read its deny or ask list. Move the rules directly into "permissions".'
                self.add_notice(key, "", "skipped", reason)
            elif not is_whole_file or difflib.get_close_matches(key.lower(), ["allow", "defaultmode"], 1, 0.8):
                self.add_notice(key, "", "skipped", "It is not a known permission setting.")


def _has_restrictions(value: object) -> bool:
    """Whether a nested object has a `deny` or `ask` list."""
    values = [value]
    for item in values:
        if isinstance(item, dict):
            if any(item.get(key) and isinstance(item[key], list) for key in ("ask", "deny")):
                return True
            values += item.values()
    return False


def _parse_json(path: Path) -> object:
    def build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1 and key in ("permissions", *_VERDICTS_BY_KEY, *_LEGACY_DENY_KEYS, *_SCALAR_KEYS):
                raise PolicyError(f'{path}: the key "{key}" occurs twice, so one would be lost. Merge them.')
        return dict(pairs)

    try:
        return json.loads(read_text(path), object_pairs_hook=build_object)
    except PolicyError:
        raise
    except json.JSONDecodeError as error:
        raise PolicyError(
            f"{path}:{error.lineno}: this is not valid JSON ({error.msg} at column {error.colno}). "
            "A settings file has no comments or trailing commas."
        ) from None
    except RecursionError, ValueError:
        raise PolicyError(f"{path}: a value is nested too deeply, or a number is too long.") from None
