"""Replaces the jsonschema keywords whose Python semantics differ from JSON Schema's, or whose cost is quadratic."""

import functools
import re
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import msgspec
from jsonschema import ValidationError

from ...._core.calls import normalize_numbers

_PATTERN_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|\$")
_PATTERN_REPLACEMENTS = {"$": r"\Z", r"\d": "[0-9]"}


@functools.lru_cache(maxsize=1024)
def _compile_pattern(pattern: str) -> re.Pattern[str]:
    """In Python, `$` also matches before a final newline, and `\\d` matches the digits of every script."""
    return re.compile(_PATTERN_TOKEN.sub(lambda match: _PATTERN_REPLACEMENTS.get(match[0], match[0]), pattern))


def _check_pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[ValidationError]:
    if isinstance(value, str) and not _compile_pattern(pattern).search(value):
        yield ValidationError("The string does not match the pattern.")


def _check_multiple(validator: Any, divisor: float, value: Any, schema: Any) -> Iterator[ValidationError]:
    """Compares decimal values, because in binary 19.99 is not a multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(divisor)):
        yield ValidationError("The number is not a multiple.")


def _check_unique_items(validator: Any, is_enabled: bool, value: Any, schema: Any) -> Iterator[ValidationError]:
    if is_enabled and isinstance(value, list):
        encodings = {repr(msgspec.to_builtins(item, order="sorted")) for item in normalize_numbers(value)}
        if len(encodings) < len(value):
            yield ValidationError("The array has duplicate items.")


KEYWORD_CHECKS = {"multipleOf": _check_multiple, "pattern": _check_pattern, "uniqueItems": _check_unique_items}
