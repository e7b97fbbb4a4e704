"""Parses JSON that msgspec rejects: lone surrogates, very long integers and very deep nesting."""

import json
import re
from typing import Any

import msgspec

MAX_DEPTH = 200
"""The maximum nesting depth of an event's objects and arrays."""

DECODE_ERRORS = (msgspec.DecodeError, ValueError, RecursionError)
"""What msgspec raises for invalid input. `DecodeError` subclasses ValueError only in later versions."""

_STRING_OR_BRACKET = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]', re.DOTALL)


def parse_json(text: bytes) -> Any:
    """Parse JSON, or raise ValueError. Values that are nested far beyond MAX_DEPTH become null."""
    try:
        return msgspec.json.decode(text)
    except DECODE_ERRORS:
        # The margin lets `decode` still detect that an event inside a page exceeds MAX_DEPTH.
        return json.loads(_prune_nesting(text, MAX_DEPTH + 10).decode(errors="replace"), parse_int=_parse_integer)


def limit_depth(text: bytes) -> bytes:
    """Return `text` with null for each value that is nested beyond MAX_DEPTH."""
    # `replace` searches with memchr, which makes it several times faster than `count`.
    bracket_count = len(text) - len(text.replace(b"{", b"").replace(b"[", b""))
    if bracket_count > MAX_DEPTH and not _is_within_max_depth(text):
        return _prune_nesting(text, MAX_DEPTH)
    return text


def _is_within_max_depth(text: bytes) -> bool:
    """A high bracket count usually means source code in a string, and parsing detects that faster than pruning."""
    try:
        level = [msgspec.json.decode(text)]
    except DECODE_ERRORS:
        return False
    for _ in range(MAX_DEPTH):
        parts = (part for value in level for part in (value.values() if isinstance(value, dict) else value))
        level = [part for part in parts if isinstance(part, dict | list)]
        if not level:
            return True
    return False


def _parse_integer(digits: str) -> float:
    try:
        return int(digits)
    except ValueError:  # over sys.get_int_max_str_digits()
        return float(digits)


def _prune_nesting(text: bytes, limit: int) -> bytes:
    chunks: list[bytes] = []
    depth = 0
    start = 0
    for token in _STRING_OR_BRACKET.finditer(text):
        first_byte = text[token.start()]
        if first_byte in b"[{":
            depth += 1
            if depth == limit + 1:
                chunks += text[start : token.start()], b"null"
        elif first_byte in b"]}":
            depth -= 1
            if depth == limit:
                start = token.end()
    if depth <= limit:
        chunks.append(text[start:])
    return b"".join(chunks)
