"""Compares the names of people."""

import unicodedata
from collections.abc import Iterable

from ..inert import visible

SLACK_PREFIX = "slack:"
"""Starts the name of a Slack member whose name in the other front ends is unknown."""


def normalize_name(name: str) -> str:
    """Return a key that ignores case, spacing, Unicode composition and invisible characters."""
    if not (name.isascii() and name.isprintable()):
        name = "".join(character for character in name if character.isspace() or visible(character) == character)
        name = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", name).casefold())
    return " ".join(name.casefold().split())


def find_name(name: str, names: Iterable[str]) -> str | None:
    """Return the entry of `names` that is the same person as `name`."""
    key = normalize_name(name)
    return next((candidate for candidate in names if normalize_name(candidate) == key), None)


def validate_name(by: str) -> str:
    if not (isinstance(by, str) and normalize_name(by)):
        raise ValueError("by= is blank. Pass the name of the person who answers.")
    return by.strip()
