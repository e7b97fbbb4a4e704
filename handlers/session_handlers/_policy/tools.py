"""The names of tools. A name matches tools of one kind only, so a custom tool cannot impersonate a built-in one."""

import re
from fnmatch import fnmatchcase
from typing import Any, Literal

from msgspec import Struct

from session_router import Call

from .errors import PolicyError
from .typography import reject_invisible_characters, reject_lookalike_characters

BUILTIN_MAIN_FIELDS = {
    "bash": "command",
    "edit": "file_path",
    "glob": "pattern",
    "grep": "path",
    "read": "file_path",
    "web_fetch": "url",
    "web_search": "query",
    "write": "file_path",
}
"""The main input field of each built-in tool."""

INPUT_FIELDS = {
    "bash": ("command", "restart", "timeout_ms"),
    "edit": ("file_path", "old_string", "new_string", "replace_all"),
    "glob": ("pattern", "path"),
    "grep": ("pattern", "path"),
    "read": ("file_path", "view_range"),
    "web_fetch": ("url",),
    "web_search": ("query",),
    "write": ("file_path", "content"),
}

BUILTIN_NAMES_BY_TITLE = {name.title().replace("_", ""): name for name in BUILTIN_MAIN_FIELDS}
_RULE_SYNTAX = re.compile(r"\s*([^\s()]+)(?:\((.*)\))?\s*", re.DOTALL)


def split_pattern(text: str) -> tuple[ToolName, str | None]:
    """Split `Tool(argument)` into the tool name and the argument, which is None without parentheses."""
    match = _RULE_SYNTAX.fullmatch(text)
    if not match:
        raise PolicyError("write a tool's name, or Tool(pattern) with both parentheses and no space before them.")
    return ToolName.parse_name(match[1]), match[2]


class ToolName(Struct, frozen=True):
    """A tool's full name, in which `*` matches any text."""

    kind: Literal["builtin", "mcp", "custom"]
    name: str

    @classmethod
    def parse_name(cls, text: str) -> ToolName:
        name = BUILTIN_NAMES_BY_TITLE.get(text, text)
        if name in BUILTIN_MAIN_FIELDS:
            return cls("builtin", name)
        reject_invisible_characters(text)
        reject_lookalike_characters(text)
        if re.fullmatch(r"mcp__[^\[\]?,|]+", text):
            return cls("mcp", text if "__" in text.removeprefix("mcp__") else f"{text}__*")
        if re.match(r"(?i)mcp__", text) and not text.startswith("mcp__"):
            raise PolicyError("write the prefix mcp__ in lower case.")
        if text == "*":
            raise PolicyError("set `otherwise` to decide every tool, or write custom:* or mcp__* for one kind.")
        if title := next(
            (title for title in BUILTIN_NAMES_BY_TITLE if title.lower() == text.lower().replace("_", "")), None
        ):
            raise PolicyError(f"write {title} for the built-in tool, or custom:{text} for a custom one.")
        name = text.removeprefix("custom:")
        if not re.fullmatch(r"[\w*.-]+", name):
            raise PolicyError(f"{text!r} is not a tool's name. Give each tool a rule of its own.")
        return cls("custom", name)

    @property
    def server(self) -> str:
        """An MCP tool's server name, which is assumed to end at the first `__`."""
        return self.name.removeprefix("mcp__").partition("__")[0]

    def matches_call(self, call: Call, *, is_allow_rule: bool) -> bool:
        if call.kind != self.kind or not fnmatchcase(call.full_name, self.name):
            return False
        # `mcp__git__*` must not allow the tools of a server named `git__other`.
        has_literal_server = "*" not in self.server
        return not (is_allow_rule and self.kind == "mcp" and has_literal_server) or self.name.startswith(
            f"mcp__{call.server}__"
        )

    def build_call(self, input: dict[str, Any]) -> Call:
        """Build a call of this tool that requires confirmation."""
        server = self.server if self.kind == "mcp" else None
        name = self.name if server is None else self.name.removeprefix(f"mcp__{server}__")
        return Call(id="", name=name, input=input, kind=self.kind, server=server, permission="ask")
