"""The rules of one verdict, compiled and indexed."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from session_router import Call

from .coding import CommandChecker, Workspace
from .commands import CommandIndex, CommandPattern
from .conditions import WILDCARD
from .errors import PolicyError, build_unknown_name_error
from .hosts import HostPattern
from .paths import NameFilter, PathIndex, PathPattern, Segments
from .policy_input import ACCESS_BY_TOOL
from .rules import CodingRule, Rule
from .settings_rules import RestrictedText, SettingsRule, Target
from .tools import BUILTIN_MAIN_FIELDS, BUILTIN_NAMES_BY_TITLE, INPUT_FIELDS, ToolName, split_pattern
from .typography import reject_invisible_characters

_SAMPLE_PATTERNS = {"bash": "make check *", "web_fetch": "domain:example.com"}
_CATCH_ALL_TOOLS = ("bash", "web_fetch", "web_search")  # `Tool(*)` matches every call; in a path, `*` is one segment


class RuleIndex:
    """Indexes rules by tool, command, host and path. A restricted path applies to every tool that can access it."""

    def __init__(self, *, is_allow_rule: bool) -> None:
        self._is_allow_rule = is_allow_rule
        self._rules_by_tool: dict[ToolName, list[Rule]] = defaultdict(list)
        self._wildcard_rules: list[tuple[ToolName, Rule]] = []
        self._host_rules: list[tuple[HostPattern, Rule]] = []
        self.rules: list[Rule] = []
        self.commands: CommandIndex[Rule] = CommandIndex()
        self.paths: dict[str, PathIndex[Rule]] = {tool: PathIndex() for tool in ACCESS_BY_TOOL}
        """Keyed by tool. For deny and escalate rules, `read` and `write` mean that access mode by any tool."""
        self.restricted_texts: list[tuple[RestrictedText, Rule]] = []
        self.path_names = NameFilter()
        self.pattern_rules: dict[str, list[Rule]] = defaultdict(list)
        """The rules with a pattern that apply to each built-in tool."""
        self.coding_rules: dict[str, Rule] = {}
        self.coding_checker = CommandChecker(Workspace(()))

    def add_rule(self, rule: Rule, workdirs: Collection[Segments]) -> None:
        """Compile a rule whose relative path starts in each of `workdirs`. Raises `PolicyError` if it is invalid."""
        if isinstance(rule, SettingsRule):
            self.rules.append(rule)
            for name in {name for target in rule.targets for name in self._add_target(target, rule)}:
                self.pattern_rules[name].append(rule)
            return
        tool, argument = split_pattern(rule.pattern)
        reject_invisible_characters(argument or "")
        if tool.kind == "builtin":
            self._check_input(tool.name, rule)
        self.rules.append(rule)
        if isinstance(rule, CodingRule):
            self.coding_rules[tool.name] = rule
            all_workdirs = dict.fromkeys([*self.coding_checker.workspace.workdirs, *workdirs])
            self.coding_checker = CommandChecker(Workspace(all_workdirs))
        elif argument is not None and not (
            tool.kind == "builtin" and argument == "*" and tool.name in _CATCH_ALL_TOOLS
        ):
            targets = self._parse_targets(tool, argument.strip(), workdirs)
            for name in {name for target in targets for name in self._add_target(target, rule)}:
                self.pattern_rules[name].append(rule)
        else:
            self._add_target(tool, rule)

    def _check_input(self, tool: str, rule: Rule) -> None:
        """Reject a condition that matches a command, path or URL as text, where a pattern would parse it."""
        title = tool.title().replace("_", "")
        for name, expected in rule.input.items():
            if name not in INPUT_FIELDS[tool]:
                raise build_unknown_name_error(f"an input field of {title}", name, INPUT_FIELDS[tool])
            if tool == "web_search" or name not in (BUILTIN_MAIN_FIELDS[tool], "path"):
                continue
            for text in map(str, expected if isinstance(expected, list | tuple) else [expected]):
                is_substring_test = text.startswith("*") and text.endswith("*")
                if WILDCARD.search(text) if self._is_allow_rule else not is_substring_test:
                    raise PolicyError(
                        f"`input` would compare `{name}` as text, so the rule would not hold for another spelling or "
                        f"a compound command. Use a pattern, as in {title}({_SAMPLE_PATTERNS.get(tool, 'src/**')})."
                    )

    def _parse_targets(self, tool: ToolName, text: str, workdirs: Collection[Segments]) -> Sequence[Target]:
        if tool.kind != "builtin" or tool.name == "web_search":
            titles = ", ".join(title for title in BUILTIN_NAMES_BY_TITLE if title != "WebSearch")
            raise PolicyError(f"only {titles} take a pattern. Check the name, or test the tool's fields with `input`.")
        if not text:
            raise PolicyError("the pattern is empty. Leave the parentheses out to mean every call.")
        if tool.name == "bash":
            command = CommandPattern.parse_pattern(text)
            return [command] if self._is_allow_rule else command.list_equivalents()
        if tool.name == "web_fetch":
            return [HostPattern.parse_pattern(text, is_allow_rule=self._is_allow_rule)]
        key = "write" if tool.name == "edit" and not self._is_allow_rule else tool.name
        patterns = (
            pattern
            for workdir in workdirs
            for pattern in PathPattern.parse_pattern(text, workdir, is_allow_rule=self._is_allow_rule)
        )
        return [(key, pattern) for pattern in dict.fromkeys(patterns)]

    def _add_target(self, target: Target, rule: Rule) -> list[str]:
        """Index `target` and, if it is a pattern, return the names of the built-in tools that it applies to."""
        match target:
            case ToolName() if "*" in target.name:
                self._wildcard_rules.append((target, rule))
            case ToolName():
                self._rules_by_tool[target].append(rule)
            case CommandPattern():
                self.commands.add_pattern(target, rule)
                return ["bash"]
            case RestrictedText():
                self.restricted_texts.append((target, rule))
                return ["bash"]
            case HostPattern():
                self._host_rules.append((target, rule))
                return ["web_fetch"]
            case (key, pattern):
                self.paths[key].add_pattern(pattern, rule)
                self.path_names.add_pattern(pattern)
                return [
                    name
                    for name, modes in ACCESS_BY_TOOL.items()
                    if name == key or (key in modes and not self._is_allow_rule)
                ]
        return []

    @property
    def has_tool_rules(self) -> bool:
        return bool(self._rules_by_tool or self._wildcard_rules)

    def find_tool_rules(self, call: Call) -> Iterator[Rule]:
        """Yield the rules that name the tool of `call` and have no pattern."""
        if not self.has_tool_rules:
            return
        yield from self._rules_by_tool.get(ToolName(call.kind, call.full_name), ())
        if call.kind == "builtin" and call.name not in BUILTIN_MAIN_FIELDS and not self._is_allow_rule:
            # An unrecognized built-in tool's name, such as `code_execution`, was parsed as a custom tool's.
            yield from self._rules_by_tool.get(ToolName("custom", call.name), ())
        yield from (
            rule for tool, rule in self._wildcard_rules if tool.matches_call(call, is_allow_rule=self._is_allow_rule)
        )

    def find_host_rules(self, host: str) -> Iterator[Rule]:
        return (rule for pattern, rule in self._host_rules if pattern.matches_host(host))

    def iter_mcp_rules(self) -> Iterator[tuple[str, Rule]]:
        """Yield each rule for an MCP tool, with the tool name in it."""
        exact_rules = ((tool, rule) for tool, rules in self._rules_by_tool.items() for rule in rules)
        return ((tool.name, rule) for tool, rule in (*exact_rules, *self._wildcard_rules) if tool.kind == "mcp")
