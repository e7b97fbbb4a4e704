"""Removes secrets from tool inputs before they are logged."""

import re
from collections.abc import Iterable
from typing import Any

from ._secret_search import find_secrets, is_secret_name

_REDACTED = "[redacted]"
_MAX_DEPTH = 100
_NAME_FIELDS = frozenset({"name", "key", "header", "variable", "parameterkey", "label", "field", "selector"})
_VALUE_FIELDS = frozenset({"value", "parametervalue", "text"})
_SHELL_SYNTAX = re.compile(r"""[\s'"\\;&|<>()`$]""")


class Redactor:
    """Replaces recognized secrets, and the values of the fields named in `extra_names`, with `[redacted]`."""

    def __init__(self, extra_names: Iterable[str]) -> None:
        names = [extra_names] if isinstance(extra_names, str) else extra_names
        self._extra_names = {name.casefold() for name in names}

    def redact_value(self, value: Any, depth: int = 0) -> Any:
        """Return a copy of the JSON `value` with each secret replaced."""
        if isinstance(value, str):
            return _replace_secrets(value, find_secrets(value))
        if not isinstance(value, dict | list):
            return value
        if depth >= _MAX_DEPTH:
            return _REDACTED
        if isinstance(value, dict):
            return self._redact_object(value, depth + 1)
        if len(value) == 2 and self._is_secret_field(value[0]):  # a header or variable as a pair
            return [self.redact_value(value[0]), _REDACTED]
        if all(isinstance(item, str) for item in value):
            return _redact_arguments(value)
        return [self.redact_value(item, depth + 1) for item in value]

    def _redact_object(self, fields: dict[str, Any], depth: int) -> dict[str, Any]:
        # As in {"name": "DB_PASSWORD", "value": "..."}.
        has_secret_name = any(
            self._is_secret_field(item) for key, item in fields.items() if key.lower() in _NAME_FIELDS
        )
        return {
            key: _REDACTED
            if self._is_secret_field(key) or (has_secret_name and key.lower() in _VALUE_FIELDS)
            else self.redact_value(item, depth)
            for key, item in fields.items()
        }

    def _is_secret_field(self, name: object) -> bool:
        return isinstance(name, str) and (name.casefold() in self._extra_names or is_secret_name(name))


def _redact_arguments(arguments: list[str]) -> list[str]:
    """Redact each string, and also treat the list as a command line, in which an option precedes its secret."""
    command = " ".join(_SHELL_SYNTAX.sub("*", argument) for argument in arguments)  # preserves each offset
    mask = bytearray(len(command))
    for start, end in find_secrets(command):
        mask[start:end] = b"\1" * (end - start)
    redacted = []
    offset = 0
    for argument in arguments:
        spans = [run.span() for run in re.finditer(b"\1+", mask[offset : offset + len(argument)])]
        argument_spans = list(find_secrets(argument))
        # An argument such as a `sh -c` script has its own syntax, so its secret can end before the argument does.
        if argument_spans and spans and spans[0][0] > 0:
            spans = []
        redacted.append(_replace_secrets(argument, spans + argument_spans))
        offset += len(argument) + 1
    return redacted


def _replace_secrets(text: str, spans: Iterable[tuple[int, int]]) -> str:
    chunks: list[str] = []
    offset = 0
    for start, end in sorted(spans):
        if start > offset or not chunks:
            chunks += [text[offset:start], _REDACTED]
        offset = max(offset, end)
    return "".join(chunks) + text[offset:]
