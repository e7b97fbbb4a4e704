"""The exceptions of the policy package, and helpers that build their messages."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from session_router import WiringError

_MAX_QUOTED_CHARACTERS = 200


class PolicyError(WiringError):
    """A policy is malformed, fails one of its examples, or cannot be enforced on an agent.

    Args:
        message: The cause and the fix.
        about: The invalid key or value. `Policy.load` searches the file for it to report a line number.
    """

    def __init__(self, message: str, *, about: str = "") -> None:
        super().__init__(message)
        self.about = about


class InputTooLargeError(Exception):
    """A call's input exceeds a size limit, so the rules cannot be checked against all of it."""


@contextmanager
def prefix_errors(location: str, about: str = "") -> Iterator[None]:
    """Prefix the message of a `PolicyError` with `location`, and set its `about` if it has none."""
    try:
        yield
    except PolicyError as error:
        raise PolicyError(f"{location}: {error}", about=error.about or about) from None


def build_unknown_name_error(description: str, name: object, known_names: Iterable[str]) -> PolicyError:
    """Build the error for a `name` that is not in `known_names`, with the closest match as a suggestion."""
    names = list(known_names)
    close_matches = difflib.get_close_matches(str(name).lower(), names, n=1)
    fix = f"Did you mean {close_matches[0]!r}?" if close_matches else f"Use one of: {', '.join(names)}."
    return PolicyError(f"{name!r} is not {description}. {fix}", about=str(name))


class NotAllowedError(Exception):
    """No allow rule matches `part` of a call. `advice` tells the model what it may do instead."""

    def __init__(self, advice: str, part: str = "") -> None:
        self.advice = advice
        self.part = part


def quote_text(text: str) -> str:
    """Return `text` in backticks for a reason, shortened if it is long."""
    excess_count = len(text) - _MAX_QUOTED_CHARACTERS
    if excess_count <= 0:
        return f"`{text}`"
    return f"`{text[:_MAX_QUOTED_CHARACTERS]}` (and {excess_count:,} more characters)"
