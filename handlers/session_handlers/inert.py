"""Escapes text that an agent wrote, so that it can neither hide content nor control a terminal."""

import json
import re
from collections.abc import Mapping
from typing import Any

# A zero-width non-joiner between two Arabic letters is ordinary spelling in Persian and Urdu.
_ESCAPE_CANDIDATE = re.compile(r"(?!(?<=[\u0620-\u06d3])\u200c[\u0620-\u06d3])[^ -~]")
# Printable according to `str.isprintable`, but rendered as nothing. The last one is the opening bracket of the
# escape sequence, which is escaped so that the text cannot forge one.
_PRINTABLE_BUT_UNSAFE = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\ufffc\U000e0100-\U000e01ef\u27e8]"
)
_JSON_STRING = r'"(?:[^"\\]++|\\.)*+"'
_JSON_STRING_LINE = re.compile(rf"^( *+)((?:{_JSON_STRING}: )?)({_JSON_STRING})(?=,?$)", re.MULTILINE)
_LINE_PREFIX = "│"


def visible(text: str, *, multiline: bool = False) -> str:
    """Return `text` with each control, direction or invisible character escaped, as in `⟨U+202E⟩`.

    Markup is not escaped, so display the result as plain text.

    Args:
        text: The untrusted text.
        multiline: Whether to keep newlines and tabs.
    """

    def escape_character(match: re.Match[str]) -> str:
        character = match[0]
        is_safe = character.isprintable() and not _PRINTABLE_BUT_UNSAFE.match(character)
        return character if is_safe or (multiline and character in "\n\t") else f"⟨U+{ord(character):04X}⟩"

    return _ESCAPE_CANDIDATE.sub(escape_character, text)


def shortened(text: str, limit: int) -> str:
    """Return `text`, truncated if it is too long and then followed by the number of characters omitted.

    Args:
        text: The text to truncate.
        limit: The maximum number of characters of `text` to keep.
    """
    return text if len(text) <= limit else f"{text[:limit]}… [{len(text) - limit:,} more characters not shown]"


def fields(input: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Return a tool's whole input as escaped `(name, value)` pairs. Text is unquoted, and other values are JSON.

    A JSON string with line breaks is split into lines, each prefixed with `│` so that it cannot imitate JSON syntax.

    Args:
        input: The input of a tool call.
    """
    return [
        (visible(name), visible(value if _is_plain_text(value) else _format_json(value), multiline=True))
        for name, value in input.items()
    ]


def _format_json(value: object) -> str:
    return _JSON_STRING_LINE.sub(_expand_string, json.dumps(value, indent=2, ensure_ascii=False))


def _expand_string(match: re.Match[str]) -> str:
    indent, key, literal = match.groups()
    lines = json.loads(literal).split("\n")
    if len(lines) == 1:
        return match[0]
    body = "".join(f"{indent}{_LINE_PREFIX} {line}\n" for line in lines)
    return f'{indent}{key}"""\n{body}{indent}"""'


def _is_plain_text(value: object) -> bool:
    """Return whether `value` is unambiguous without quotes. Indented lines are; `"5"` and `" rm"` are not."""
    if not isinstance(value, str) or not value.strip() or _LINE_PREFIX in value:
        return False
    if "\n" not in value and value != value.strip(" "):
        return False
    try:
        json.loads(value)
    except ValueError, RecursionError:
        return True
    return False
