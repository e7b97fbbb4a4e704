"""Parses a built-in tool's input into the script, files or host that it refers to."""

import re
from collections.abc import Mapping
from itertools import chain
from typing import Any, Literal

from msgspec import Struct

from .errors import InputTooLargeError
from .hosts import parse_host
from .paths import Segments
from .shell import Script, parse_script
from .tools import BUILTIN_MAIN_FIELDS

MAX_PATH_CHARACTERS = 4096

type AccessMode = Literal["read", "write"]
ACCESS_BY_TOOL: dict[str, tuple[AccessMode, ...]] = {
    "bash": ("read", "write"),
    "edit": ("read", "write"),
    "glob": ("read",),
    "grep": ("read",),
    "read": ("read",),
    "write": ("write",),
}
"""The access modes of each tool, which determine the path rules that can restrict it."""


class PolicyInput(Struct, frozen=True):
    """The parsed input of one call."""

    text: str = ""
    """The value of the tool's main input field."""
    unsupported_construct: str = ""
    """A description of the first construct that cannot be parsed, or "" if there is none."""
    script: Script | None = None
    files: tuple[str, ...] = ()
    host: str | None = None
    search_pattern: str | None = None
    """The regular expression of a `grep` call."""

    def locate_part(self, part: str) -> str:
        """Return the source text of `part`, which is a command, a word or a redirect of `script` after expansion."""
        if not self.script or part in self.text:
            return part
        commands = self.script.possible_commands
        sources = chain(
            (command.source for command in commands if str(command) == part or part in (w.text for w in command.words)),
            (redirect.source for redirect in self.script.redirects if redirect.target.text in (part, part[2:])),
            (command.source for command in commands if part in str(command)),
        )
        return next((source for source in sources if source and source in self.text), self.text)


def parse_input(tool: str, input: Mapping[str, Any], workdir: Segments) -> PolicyInput:
    """Parse a built-in tool's input. Raises `InputTooLargeError` if it exceeds a size limit."""
    if tool not in ACCESS_BY_TOOL and tool != "web_fetch":
        return PolicyInput()
    main_field = BUILTIN_MAIN_FIELDS[tool]
    text = input.get(main_field)
    if tool == "bash" and not text and input.get("restart") is True:
        return PolicyInput(script=Script())
    if tool == "grep" and text in (None, ""):
        text = "."
    if not isinstance(text, str) or not text.strip():
        return PolicyInput(unsupported_construct=f"no text in `{main_field}`")
    if tool == "bash":
        script = parse_script(text, "/" + "/".join(workdir))
        is_empty = not (script.commands or script.redirects)
        return PolicyInput(text, script.unsupported_construct or ("no command" if is_empty else ""), script)
    if tool == "web_fetch":
        host = parse_host(text)
        return PolicyInput(text, "" if host else "a URL that is not plain HTTP or HTTPS", host=host)
    files = [text]
    if tool == "glob":
        root = input.get("path") or "."
        if not isinstance(root, str) or re.search(r"\.\.|[{,][/~]|\\", text):
            return PolicyInput(text, "a pattern that may leave its directory")
        files = [text] if text.startswith(("/", "~")) else [f"{root}/{text}"]
        files += [root] if input.get("path") else []
    if any(len(file) > MAX_PATH_CHARACTERS for file in files):
        raise InputTooLargeError(f"its path has more than {MAX_PATH_CHARACTERS:,} characters")
    has_unusual_path = any(re.search(r"[\x00-\x1f]|^~[^/]|^\s|\s$", file) for file in files)
    search_pattern = str(input["pattern"]) if tool == "grep" and "pattern" in input else None
    return PolicyInput(
        text, "an unusual path" if has_unusual_path else "", files=tuple(files), search_pattern=search_pattern
    )
