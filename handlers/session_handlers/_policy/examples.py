"""Example calls, which test a policy's rules."""

from collections.abc import Mapping
from typing import Any

from attrs import Factory, field, frozen

from .errors import PolicyError
from .tools import BUILTIN_MAIN_FIELDS, split_pattern


@frozen
class Example:
    """A call. In `Bash(git status)`, the parentheses hold the literal value of the tool's main input field."""

    call: str
    input: Mapping[str, Any] = field(default=Factory(dict), kw_only=True, hash=False)
    agent: str = field(default="", kw_only=True)
    run: bool = field(default=False, kw_only=True)

    def __attrs_post_init__(self) -> None:
        has_strings = isinstance(self.call, str) and isinstance(self.agent, str)
        if not (has_strings and isinstance(self.input, Mapping) and isinstance(self.run, bool)):
            raise PolicyError("`call` and `agent` must be strings, `input` a table, and `run` true or false.")

    def parse_call(self) -> tuple[str, dict[str, Any]]:
        """Return the `tool` and `input` arguments for `Policy.explain`."""
        tool, argument = split_pattern(self.call)
        if argument is None:
            return self.call.strip(), dict(self.input)
        if tool.kind != "builtin":
            raise PolicyError("only a built-in tool takes parentheses. Check the name, or give `input` in a table.")
        return tool.name, {BUILTIN_MAIN_FIELDS[tool.name]: argument, **self.input}
