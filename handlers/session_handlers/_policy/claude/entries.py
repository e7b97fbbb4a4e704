"""Translates the entries of one file's `allow`, `ask` and `deny` lists."""

import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase

from attrs import evolve

from session_router import Call

from ..errors import PolicyError
from ..hosts import HostPattern
from ..paths import CandidatePath, PathPattern, Segments
from ..rules import Rule, Verdict
from ..settings_rules import ExcludingPathPattern, SettingsRule, Target, WildcardHostPattern
from ..tools import BUILTIN_NAMES_BY_TITLE, ToolName
from ..typography import reject_invisible_characters, reject_lookalike_characters
from .commands import confine_pattern, parse_allowed_command, parse_restricted_command
from .foreign_tools import FOREIGN_TOOLS, SUBAGENT_TOOLS, ForeignToolRule
from .notices import InapplicableEntryError
from .paths import Anchors, is_protected

READ_TOOLS = ("read", "glob", "grep")

_ENTRY_SYNTAX = re.compile(r"([^\s()]+)\s*(?:\((.*)\))?", re.DOTALL)
_JOINED_ENTRIES = re.compile(r"[^()]*\)[\s,;|]*(?:[A-Z][A-Za-z]+|mcp__[\w*-]+)\(")
_ALIASES = {"LS": "Glob", "MultiEdit": "Edit", "NotebookEdit": "Edit", "NotebookRead": "Read"}
_TITLES_BY_FOLDED_NAME = {title.lower(): title for title in (*BUILTIN_NAMES_BY_TITLE, *_ALIASES, *FOREIGN_TOOLS)}
_MAIN_PARAMETER = re.compile(r"(?:command|file_path|notebook_path|path|url)\s*:\s*(?!\*\Z)")
_PARAMETER = re.compile(
    r"(run_in_background|dangerouslyDisableSandbox|description|replace_all|old_string|new_string|content|prompt|query"
    r"|timeout(?=\s*:\s*\d))\s*:\s*(.*)",
    re.DOTALL,
)


def build_path_rule(pattern: str, tools: Sequence[str], paths: Sequence[PathPattern]) -> Rule:
    """Return an allow rule for `tools`, which leaves out the protected paths if a tool writes."""
    write_paths = [ExcludingPathPattern(path.segments, path.includes_contents, excludes=is_protected) for path in paths]
    targets = [(tool, path) for tool in tools for path in (paths if tool in READ_TOOLS else write_paths)]
    return SettingsRule(pattern, targets=tuple(targets))


class EntryTranslator:
    """Translates one list. `remarks` describe how the last entry differs from its meaning in Claude Code."""

    def __init__(self, verdict: Verdict, anchors: Anchors, directories: Sequence[Segments]) -> None:
        self._verdict = verdict
        self._is_allow = verdict == "allow"
        self._anchors = anchors
        self._directories = directories
        self._negations: list[tuple[str, list[PathPattern]]] = []
        self.remarks: list[str] = []

    def translate_entry(self, entry: str) -> list[Rule]:
        """Return the entry's rules, or raise `InapplicableEntryError`."""
        self.remarks = []
        try:
            if not self._is_allow:
                reject_invisible_characters(entry.strip())
                reject_lookalike_characters(entry)
            return self._translate_entry(entry.strip())
        except PolicyError as error:
            raise InapplicableEntryError(f"{str(error)[:1].upper()}{str(error)[1:]}") from None

    def _translate_entry(self, entry: str) -> list[Rule]:
        match = _ENTRY_SYNTAX.fullmatch(entry)
        if not match:
            raise InapplicableEntryError("Write a tool's name, or Tool(pattern) with both parentheses.")
        if _JOINED_ENTRIES.match(match[2] or ""):
            raise InapplicableEntryError("It has more than one rule. Write each as its own string.")
        name = match[1]
        argument = re.sub(r"\\([()\\])", r"\1", match[2] or "").strip()
        if match[2] is not None and argument in ("", ":*"):
            self._require_restriction("Claude Code rejects an empty pattern.", "The rule applies to every call.")
            argument = ""
        title = _TITLES_BY_FOLDED_NAME.get(name.lower().replace("_", ""), name)
        if title != name:
            self._require_restriction(f"Claude Code spells this tool {title}.", "The rule applies to it.")
        if name.startswith("mcp__"):
            return self._translate_mcp_tool(name, argument)
        if "*" in name:
            return self._translate_tool_glob(name)
        if title in _ALIASES:
            self._require_restriction(f"A session has no tool {title}.", f"The rule applies to {_ALIASES[title]}.")
            title = _ALIASES[title]
        if title in BUILTIN_NAMES_BY_TITLE:
            return self._translate_builtin_tool(title, argument)
        return self._translate_other_tool(title, argument)

    def _require_restriction(self, problem: str, restriction: str) -> None:
        """Skip an allow entry that has `problem`. A deny or ask entry applies as `restriction` describes."""
        if self._is_allow:
            raise InapplicableEntryError(problem)
        self.remarks.append(f"{problem} {restriction}")

    def _translate_builtin_tool(self, title: str, argument: str) -> list[Rule]:
        tool = BUILTIN_NAMES_BY_TITLE[title]
        pattern = f"{title}({argument})" if argument else title
        if not self._is_allow and (parameter := _PARAMETER.fullmatch(argument)):
            condition = _build_parameter_condition(parameter[1], parameter[2])
            return [SettingsRule(pattern, when=condition, targets=(ToolName("builtin", tool),))]
        if main_parameter := _MAIN_PARAMETER.match(argument):
            self._require_restriction("Claude Code ignores a rule on the main parameter.", "It applies as a pattern.")
            argument = argument[main_parameter.end() :]
        if title == "WebSearch" and argument.strip("*"):
            self._require_restriction("WebSearch takes no pattern.", "The rule applies to every search.")
        if title == "WebSearch" or argument in ("", "*") or (title, argument) == ("WebFetch", "domain:*"):
            return self._translate_whole_tool(pattern, tool)
        if title == "Bash":
            return [self._translate_command(pattern, argument)]
        if title == "WebFetch":
            return [SettingsRule(pattern, targets=(self._parse_host(argument),))]
        return self._translate_path(pattern, tool, argument)

    def _translate_whole_tool(self, pattern: str, tool: str) -> list[Rule]:
        tools = {"read": READ_TOOLS, "edit": ("edit", "write")}.get(tool, (tool,))
        if self._is_allow and "write" in tools:
            return [build_path_rule(pattern, tools, [PathPattern(("**",))])]
        return [SettingsRule(pattern, targets=tuple(ToolName("builtin", name) for name in tools))]

    def _translate_command(self, pattern: str, text: str) -> Rule:
        if not self._is_allow:
            return SettingsRule(pattern, targets=tuple(parse_restricted_command(text, self.remarks)))
        command = parse_allowed_command(text)
        if command is None:
            targets = (ToolName("builtin", "bash"),)
            return SettingsRule(pattern, when=lambda call: call.input.get("command") == text, targets=targets)
        if command.program == "tee" and command.is_open_ended:
            command = confine_pattern(command, self._directories, is_write=True)
        return SettingsRule(pattern, targets=(command,))

    def _translate_path(self, pattern: str, tool: str, text: str) -> list[Rule]:
        if tool in ("write", "glob"):
            replacement = "Edit" if tool == "write" else "Read"
            self._require_restriction(
                f"Claude Code consults only {replacement}(...) for this tool's path.", "Here this rule applies."
            )
        if ":*" in text:
            self._require_restriction("Claude Code accepts `:*` only in a Bash rule.", "Here it is a wildcard.")
            text = re.sub(r"(?<!\*):\*", "*", text).replace(":*", "")
        if self._is_allow:
            tools = {"read": READ_TOOLS, "edit": ("edit", "write", *READ_TOOLS)}.get(tool, (tool,))
            return [build_path_rule(pattern, tools, self._anchors.parse_allowed_path(text, self.remarks))]
        if text.startswith("!"):
            if text[1:2] in ("/", "~", ""):
                self.remarks.append("As in Claude Code, `!` exempts only a relative path.")
            else:
                self._negations.append((tool, self._anchors.parse_allowed_path(text[1:], self.remarks)))
            return []
        keys = ["write" if tool == "edit" else tool]
        if tool == "read" and self._verdict == "deny":
            keys.append("write")
        paths = self._anchors.parse_restricted_path(text, self.remarks)
        if text[0] not in "/~":
            paths = [self._apply_later_negations(tool, path) for path in paths]
        targets: list[Target] = [(key, path) for key in keys for path in paths]
        return [SettingsRule(pattern, targets=tuple(targets))]

    def _apply_later_negations(self, tool: str, pattern: PathPattern) -> PathPattern:
        negations = self._negations
        start = len(negations)

        def is_exempt(path: CandidatePath) -> bool:
            later_patterns = (negation for name, paths in negations[start:] if name == tool for negation in paths)
            return (
                not path.is_glob
                and any(evolve(negation, includes_contents=False).matches_path(path) for negation in later_patterns)
                # A negation cannot reopen a file in a restricted directory.
                and not pattern.matches_path(path._replace(segments=path.segments[:-1]))
            )

        return ExcludingPathPattern(pattern.segments, pattern.includes_contents, excludes=is_exempt)

    def _parse_host(self, argument: str) -> HostPattern:
        match = re.fullmatch(r"(domain: *)?(\w+://)?(\*\.)?([^/:@?#\s]+|\[[^/]+\])([:/].*)?", argument)
        if not match or match[4] == "domain":
            raise InapplicableEntryError("Write a host name, as in WebFetch(domain:example.com).")
        if not match[1] or match[2] or match[5]:
            self._require_restriction("WebFetch takes only `domain:` and a host.", "The rule applies to that host.")
        if "*" in match[4]:
            host = match[4].lower().removesuffix(".")
            return WildcardHostPattern(host, not match[3], bool(match[3]) or not self._is_allow)
        return HostPattern.parse_pattern(f"domain:{match[3] or ''}{match[4]}", is_allow_rule=self._is_allow)

    def _translate_mcp_tool(self, name: str, argument: str) -> list[Rule]:
        if argument:
            self._require_restriction("An MCP rule takes no pattern.", "It applies to every call of the tool.")
        tool = ToolName.parse_name(name)
        if self._is_allow and "*" in tool.server:
            raise InapplicableEntryError("An allow rule must name its MCP server in full.")
        # Claude Code writes `_` for the other characters of a server's name.
        servers = [tool.server.replace("_", character) for character in ("_" if self._is_allow else "_. ")]
        names = dict.fromkeys(tool.name.replace(f"mcp__{tool.server}", f"mcp__{server}", 1) for server in servers)
        return [SettingsRule(name, targets=tuple(ToolName("mcp", name) for name in names))]

    def _translate_tool_glob(self, glob: str) -> list[Rule]:
        if self._is_allow:
            raise InapplicableEntryError("An allow rule can have a wildcard in a tool's name only after mcp__server__.")
        rules = [Rule(title) for title in BUILTIN_NAMES_BY_TITLE if fnmatchcase(title, glob)]
        if fnmatchcase("mcp__", glob) or glob.startswith("*"):
            rules.append(Rule(f"mcp__{glob}" if glob.startswith("*") else "mcp__*"))
        return [*rules, ForeignToolRule(f"custom:{ToolName.parse_name(f'custom:{glob}').name}")]

    def _translate_other_tool(self, name: str, argument: str) -> list[Rule]:
        if not re.fullmatch(r"[\w-]+", name):
            raise InapplicableEntryError("It does not start with a tool's name. Write Bash(...) or Read(...).")
        if name in SUBAGENT_TOOLS:
            self._require_restriction(
                "The server starts subagents without asking.", "An agent that has such a subagent is refused."
            )
            return [ForeignToolRule(name, subagent_glob="*" if ":" in argument else argument or "*")]
        if name not in FOREIGN_TOOLS and not argument:
            self.remarks.append("It is not a tool of Claude Code, so the rule applies to a custom tool of that name.")
            return [Rule(name)]
        self._require_restriction(
            f"A session has no tool {name}.", "The rule applies to every call of a custom tool of that name."
        )
        if name != "PowerShell":
            return [ForeignToolRule(name)]
        self.remarks.append("It also applies to the programs pwsh and powershell.")
        return [ForeignToolRule(name), Rule("Bash(pwsh *)"), Rule("Bash(powershell *)")]


def _build_parameter_condition(parameter: str, glob: str) -> Callable[[Call], bool]:
    field_name = "timeout_ms" if parameter == "timeout" else parameter
    glob = re.sub(r"[?\[]", r"[\g<0>]", glob)

    def matches_call(call: Call) -> bool:
        value = call.input.get(field_name)
        return value is not None and fnmatchcase(str(value).lower() if isinstance(value, bool) else str(value), glob)

    return matches_call
