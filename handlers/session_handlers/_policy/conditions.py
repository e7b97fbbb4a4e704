"""The `input` conditions of a rule: which are valid, and which values they match."""

import json
import math
import operator
import posixpath
import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from fnmatch import fnmatchcase
from typing import Any, TypeIs

from .errors import PolicyError
from .typography import reject_invisible_characters

_MAX_NESTING_DEPTH = 16
_OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
}
WILDCARD = re.compile(r"[*?\[]")

_UNSUPPORTED_OPERATOR = re.compile(
    r"[gl]te?|[gl]e|eq|neq?|not|n?in|not_in|regexp?|between|contains|(?:starts|ends)_?with|min|max|minimum|maximum"
    r"|(?:less|greater)_?than|[$<>=!].*",
    re.IGNORECASE,
)
_COMPARISON = re.compile(
    r"^\s*(?:(?:[<>=]+|[≤≥]|[gl][te]e?[ :])\s*[-+$€£]?\.?\d|[!≠]|[<>=]=|<>|[\d.]+\s*\+\s*$|\d+\s*\.\.\s*\d+\s*$"
    r"|[\w.]+\s*(?:[<>]=?|[=!]=)\s*-?\d)"
)
_REGULAR_EXPRESSION = re.compile(
    r"^(?:re|regexp?):|^\^|\$$|\.\+|\]\+|\\[bdswDSW.]|[\w)]\|[\w(]|\(\?|\{\d+,?\d*\}|\{[\w.-]+(?:,[\w.-]+)+\}|^[^*]*(?<![\d*])\.\*"
)
_BRACKET_EXPRESSION = re.compile(r"\[[^\]]+\]")
_SHELL_FIELDS = ("cmd", "command", "script")
_SHELL_SYNTAX = re.compile(r"[;&|\n`$<>()]")
_PARENT_DIRECTORY = re.compile(r"(?:^|[/\\])\.\.(?:[/\\]|$)")
_SCALAR_TEXT = re.compile(r"true|false|-?(?:0|[1-9]\d{0,17})(?:\.\d+)?")


def is_number(value: object) -> TypeIs[int | float | Decimal]:
    """Whether `value` is a finite number. A boolean is not one."""
    if isinstance(value, Decimal):
        return value.is_finite()
    if isinstance(value, float):
        return math.isfinite(value)
    return isinstance(value, int) and not isinstance(value, bool)


def is_range(expected: object) -> bool:
    """Whether `expected` is a numeric condition, such as `{"le": 5000}`."""
    return isinstance(expected, Mapping) and not _OPERATORS.keys().isdisjoint(expected)


def validate_conditions(conditions: Mapping[str, Any]) -> None:
    """Raise `PolicyError` for a condition that would not mean what it appears to."""
    for name, expected in conditions.items():
        if isinstance(name, str) and "." in name:
            raise PolicyError(f"`input` has the dotted field {name!r}. Nest one table in another.", about=name)
        _validate_field(name, expected, depth=1)


def _validate_field(name: object, expected: object, depth: int) -> None:
    if not isinstance(name, str):
        raise PolicyError("the field names in `input` must be strings.", about="input")
    reject_invisible_characters(name)
    if depth > _MAX_NESTING_DEPTH:
        raise PolicyError(f"`input` is nested more than {_MAX_NESTING_DEPTH} levels deep. Use `when`.", about="input")
    match expected:
        case str():
            _validate_text(name, expected)
        case [] | {} if not expected:
            raise PolicyError(f"the condition on `{name}` is empty. Give it a value, or remove it.", about=name)
        case list() | tuple():
            for choice in expected:
                _validate_field(name, choice, depth + 1)
        case Mapping() if is_range(expected):
            _validate_range(name, expected)
        case Mapping():
            for key, nested in expected.items():
                if _UNSUPPORTED_OPERATOR.fullmatch(str(key)):
                    message = f"{key!r} in the condition on `{name}` is not an operator."
                    raise PolicyError(f"{message} Use lt, le, gt, ge, a list of values, or `when`.", about=key)
                _validate_field(key, nested, depth + 1)
        case _ if not (isinstance(expected, bool | None) or is_number(expected)):
            raise PolicyError(
                f"the condition on `{name}` is a {type(expected).__name__} that no JSON value equals. "
                "Use a string, a finite number, a boolean, a list, a table, or `when`.",
                about=name,
            )


def _validate_text(name: str, text: str) -> None:
    reject_invisible_characters(text)
    if _COMPARISON.search(text):
        raise PolicyError(
            f"the condition on `{name}` looks like a comparison, but strings are matched as text. "
            f"Compare numbers with lt, le, gt or ge, as in {name} = {{ ge = 50 }}, or use `when`.",
            about=text,
        )
    if _REGULAR_EXPRESSION.search(_BRACKET_EXPRESSION.sub("[]", text)):
        raise PolicyError(
            f"the condition on `{name}` looks like a regular expression, but only *, ? and [...] are wildcards. "
            "Use a list for alternatives, and brackets for a literal character, as in report[.]*",
            about=text,
        )


def _validate_range(name: str, bounds: Mapping[str, Any]) -> None:
    if not (bounds.keys() <= _OPERATORS.keys() and all(map(is_number, bounds.values()))):
        message = f"the numeric condition on `{name}` takes only lt, le, gt and ge, each with a finite number."
        raise PolicyError(message, about=name)
    for lower in bounds.keys() & {"gt", "ge"}:
        for upper in bounds.keys() & {"lt", "le"}:
            if bounds[lower] > bounds[upper] or (bounds[lower] == bounds[upper] and (lower, upper) != ("ge", "le")):
                message = f"no number satisfies both bounds on `{name}`. To match either, give a list of two tables."
                raise PolicyError(message, about=name)


def match_fields(fields: Mapping[str, Any], conditions: Mapping[str, Any], *, is_restrictive: bool) -> bool:
    """Whether `fields` meets every condition.

    `is_restrictive` is True for a deny or escalate rule, which also matches a value that cannot be compared.
    """
    return all(_match_value(name, fields.get(name), expected, is_restrictive) for name, expected in conditions.items())


def _match_value(name: str, value: object, expected: Any, is_restrictive: bool) -> bool:
    """A missing field and a null are both None, because an optional parameter's default is filled in as null."""
    if isinstance(expected, list | tuple):
        return any(_match_value(name, value, choice, is_restrictive) for choice in expected)
    if is_range(expected):
        return (
            all(_OPERATORS[key](_convert_float(value), _convert_float(bound)) for key, bound in expected.items())
            if is_number(value)
            else is_restrictive
        )
    if isinstance(value, list):
        return is_restrictive and any(
            isinstance(item, list) or _match_value(name, item, expected, True) for item in value
        )
    if isinstance(expected, Mapping):
        if isinstance(value, Mapping | None):
            return match_fields(value or {}, expected, is_restrictive=is_restrictive)
        return is_restrictive
    if value is None or expected is None:
        return value is expected
    if isinstance(expected, str) and isinstance(value, str):
        return _match_restricted_text(value, expected) if is_restrictive else _match_allowed_text(name, value, expected)
    if isinstance(expected, str) and isinstance(value, int | float) and _SCALAR_TEXT.fullmatch(expected):
        return is_restrictive and value == json.loads(expected)
    # A tool may read "1" as 1, so a value of another type cannot be compared.
    is_comparable = type(value) is type(expected) or (is_number(value) and is_number(expected))
    return _convert_float(value) == _convert_float(expected) if is_comparable else is_restrictive


def _convert_float(value: object) -> object:
    """Return a float as it was written, so that 49.99 equals `Decimal("49.99")`."""
    return Decimal(repr(value)) if type(value) is float else value


def _match_restricted_text(value: str, pattern: str) -> bool:
    return fnmatchcase(value, pattern) or ("/" in pattern and fnmatchcase(posixpath.normpath(value), pattern))


def _match_allowed_text(name: str, value: str, pattern: str) -> bool:
    """A wildcard after a fixed part matches neither `..` in a path nor a second shell command."""
    if pattern != "*" and value != pattern:
        if "/" in pattern and _PARENT_DIRECTORY.search(value):
            return False
        if name in _SHELL_FIELDS and _SHELL_SYNTAX.findall(value) != _SHELL_SYNTAX.findall(pattern):
            return False
    return fnmatchcase(value, pattern)
