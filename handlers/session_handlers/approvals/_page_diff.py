"""Computes the diff that the page shows for an edit."""

from collections.abc import Mapping, Sequence
from difflib import SequenceMatcher
from typing import Any, NamedTuple

from ..inert import visible

_EDIT_FIELDS = (("old_string", "new_string"), ("old_str", "new_str"), ("old_text", "new_text"))
_MAX_COMPARED_LINE_PAIRS = 250_000
"""SequenceMatcher is at least quadratic. A larger change is shown as one removed and one added block."""


class DiffLine(NamedTuple):
    sign: str
    """`-`, `+` or a space."""
    start: str
    changed: str = ""
    """The characters between `start` and `end` that differ from the line's counterpart."""
    end: str = ""


def find_edit_fields(input: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the names of the old and the new text, or nothing if `input` is not an edit."""
    return next((names for names in _EDIT_FIELDS if all(isinstance(input.get(name), str) for name in names)), ())


def compute_diff(old_text: str, new_text: str) -> list[DiffLine]:
    """Return every line of both texts, escaped."""
    old_lines = old_text.split("\n") if old_text else []
    new_lines = new_text.split("\n") if new_text else []
    start, old_lines, new_lines, end = _split_common_ends(old_lines, new_lines)
    lines = [DiffLine(" ", line) for line in start]
    if len(old_lines) * len(new_lines) > _MAX_COMPARED_LINE_PAIRS:
        lines += _compare_blocks(old_lines, new_lines)
    else:
        for tag, old_start, old_end, new_start, new_end in SequenceMatcher(None, old_lines, new_lines).get_opcodes():
            if tag == "equal":
                lines += [DiffLine(" ", line) for line in old_lines[old_start:old_end]]
            else:
                lines += _compare_blocks(old_lines[old_start:old_end], new_lines[new_start:new_end])
    lines += [DiffLine(" ", line) for line in end]
    return [DiffLine(sign, *(visible(text, multiline=True) for text in texts)) for sign, *texts in lines]


def _compare_blocks(old_lines: list[str], new_lines: list[str]) -> list[DiffLine]:
    if len(old_lines) != len(new_lines):
        return [DiffLine("-", line) for line in old_lines] + [DiffLine("+", line) for line in new_lines]
    pairs = list(map(_split_common_ends, old_lines, new_lines, strict=True))
    removed_lines = [DiffLine("-", start, old, end) for start, old, _, end in pairs]
    return removed_lines + [DiffLine("+", start, new, end) for start, _, new, end in pairs]


def _split_common_ends[T: (str, list[str])](old: T, new: T) -> tuple[T, T, T, T]:
    """Return the common prefix, the rest of `old`, the rest of `new` and the common suffix."""
    start = _count_common_items(old, new)
    suffix_length = _count_common_items(old[start:][::-1], new[start:][::-1])
    old_end = len(old) - suffix_length
    return old[:start], old[start:old_end], new[start : len(new) - suffix_length], old[old_end:]


def _count_common_items(old: Sequence[str], new: Sequence[str]) -> int:
    differences = (index for index, (first, second) in enumerate(zip(old, new, strict=False)) if first != second)
    return next(differences, min(len(old), len(new)))
