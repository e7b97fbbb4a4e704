"""Finds the allow rules that cover every part of a call."""

from collections.abc import Iterable
from itertools import islice

from attrs import evolve

from session_router import Call

from .coding import ProgramMatcher
from .errors import NotAllowedError, quote_text
from .paths import CandidatePath, Segments, resolve_path
from .policy_input import PolicyInput
from .rule_index import RuleIndex
from .rules import Caller, Rule, has_input_condition, matches_caller, matches_conditions
from .shell import Command, Script, Word
from .shell.programs import find_unsafe_indexes
from .shell.script import ASSIGNMENT, Directories, Redirect
from .shell.variables import is_harmless_assignment, is_public_variable, is_sensitive_variable

_MAX_SUGGESTED_RULES = 12


class AllowMatcher:
    """Matches one call. Each `require` method returns a rule, or raises `NotAllowedError` for the refused part."""

    def __init__(
        self, rule_index: RuleIndex, workdir: Segments, call: Call, caller: Caller, policy_input: PolicyInput
    ) -> None:
        self._rule_index = rule_index
        self._workdir = workdir
        self._call = call
        self._caller = caller
        self._input = policy_input
        self._coding_rule = rule_index.coding_rules.get(call.name) if call.kind == "builtin" else None
        self._dynamic_construct = policy_input.script.dynamic_construct if policy_input.script else ""

    def require_call_rule(self) -> Rule:
        rule_index = self._rule_index
        rule = self._select_rule(rule_index.find_tool_rules(self._call)) if rule_index.has_tool_rules else None
        if not rule and self._call.kind == "builtin":
            if self._input.script:
                rule = self._require_script_rule(self._input.script)
            elif self._input.host:
                rule = self._select_rule(rule_index.find_host_rules(self._input.host))
            elif self._input.files:
                rule = self._find_file_rule(self._call.name, self._input.files[0]) or self._find_coding_file_rule()
        if not rule:
            rules = rule_index.pattern_rules.get(self._call.name, ()) if self._call.kind == "builtin" else ()
            raise NotAllowedError(self._suggest_rules(rules), self._input.text or self._call.full_name)
        return rule

    def _select_rule(self, rules: Iterable[Rule]) -> Rule | None:
        """Return the first of `rules` whose conditions definitely hold."""
        for rule in rules:
            if matches_conditions(rule, self._call, self._caller, if_unknown=False):
                return rule
        return None

    def _find_file_rule(self, tool: str, file_path: str) -> Rule | None:
        """Return the rule that allows `tool` to access `file_path`."""
        if file_path.startswith("~"):
            return None
        path = CandidatePath(resolve_path(file_path, self._workdir))
        rules = [
            *self._rule_index.paths[tool].find_matches(path),
            *self._rule_index.find_tool_rules(evolve(self._call, kind="builtin", name=tool)),
        ]
        # Conditions on a file tool's input cannot be evaluated for a shell redirect.
        return self._select_rule(rule for rule in rules if tool == self._call.name or not has_input_condition(rule))

    def _find_coding_file_rule(self) -> Rule | None:
        if self._coding_rule and self._call.name != "glob":  # `glob` lists names only
            matcher = self._build_program_matcher(Directories(("/" + "/".join(self._workdir),), is_exact=True))
            try:
                matcher.check_file(Word(self._input.files[0]), is_write=self._call.name in ("write", "edit"))
            except NotAllowedError as error:
                raise NotAllowedError(error.advice, self._input.text) from None
        return self._coding_rule

    def _build_program_matcher(self, directories: Directories | None) -> ProgramMatcher:
        return ProgramMatcher(self._rule_index.coding_checker.workspace, directories)

    def _require_script_rule(self, script: Script) -> Rule:
        """Return the first command's rule, if every command, variable and redirect is allowed."""
        text = self._input.text
        if script.dynamic_construct and not self._coding_rule:
            raise NotAllowedError(f"It has {script.dynamic_construct}: write the values out.", text)
        rules = [
            self._require_command_rule(command)
            for command in script.commands
            if not (command.words[0].is_assignment and _sets_local_variables(command))
        ]
        for name in script.environment_variables:
            if not is_public_variable(name):
                raise NotAllowedError("The command does not set it, so it may hold a secret. Write it out.", f"${name}")
        for name in script.loop_variables:
            if is_sensitive_variable(name):
                raise NotAllowedError("Other programs read that variable. Use another name.", f"for {name}")
        for redirect in script.redirects:
            self._check_redirect(redirect)
        if rule := rules[0] if rules else self._coding_rule:
            return rule
        is_restart = self._call.input.get("restart") is True and not text
        if is_restart and (rule := self._select_rule(self._rule_index.pattern_rules.get("bash", ()))):
            return rule
        raise NotAllowedError("", text or "restart")

    def _check_redirect(self, redirect: Redirect) -> None:
        target, is_write, directories, _ = redirect
        # An earlier call may have changed the working directory, so a relative path needs a `cd` in this one.
        bases = (
            ("",) if target.text.startswith("/") else directories.paths if directories and directories.is_exact else ()
        )
        paths = [f"{base}/{target.text}" for base in bases] if target.is_literal and target.text[:1] != "~" else []
        if paths and all(self._find_file_rule("write" if is_write else "read", path) for path in paths):
            return
        part = f"{'>' if is_write else '<'} {target.text}"
        if not self._coding_rule:
            raise NotAllowedError("Leave the redirect out, or give the full path of a file that you may use.", part)
        try:
            self._build_program_matcher(directories).check_file(target, is_write=is_write)
        except NotAllowedError as error:
            raise NotAllowedError(error.advice, part) from None

    def _require_command_rule(self, command: Command) -> Rule:
        if not self._coding_rule:
            return self._require_pattern_rule(command)
        try:
            self._rule_index.coding_checker.check_command(command)
        except NotAllowedError as error:
            try:
                return self._require_pattern_rule(command)
            except NotAllowedError:
                raise NotAllowedError(error.advice, str(command)) from None
        if command.inner:
            try:
                self._require_command_rule(command.inner)
            except NotAllowedError:
                if not (rule := self._find_wrapper_rule(command)):
                    raise
                return rule
        return self._coding_rule

    def _find_wrapper_rule(self, command: Command) -> Rule | None:
        """Return a rule such as `Bash(CI=1 make deploy)`, which names a wrapper and its command together."""
        if not any(
            pattern.matches_literally(command) for pattern, _ in self._rule_index.commands.find_candidates(command)
        ):
            return None
        try:
            return self._require_pattern_rule(command)
        except NotAllowedError:
            return None

    def _require_pattern_rule(self, command: Command, matched_count: int = 0, rule: Rule | None = None) -> Rule:
        """For a wrapped command, `rule` is the wrapper's rule if it already matches the first `matched_count` words."""
        if self._dynamic_construct and any(word.is_unknown for word in command.words):
            raise NotAllowedError(f"It has {self._dynamic_construct}: write the values out.", str(command))
        for pattern, candidate in self._rule_index.commands.find_candidates(command):
            if pattern.matches_literally(command) and self._select_rule([candidate]):
                if not pattern.is_open_ended:
                    return candidate
                if len(pattern.words) > matched_count:
                    matched_count = len(pattern.words)
                    rule = candidate
        if not rule:
            return self._require_equivalent_rule(command)
        for index in find_unsafe_indexes(command):
            if index >= matched_count:  # the rule's `*` does not allow an unsafe argument
                word = command.words[index]
                fix = "Leave it out." if word.is_literal else "Name the files, or start a wildcard with ./"
                raise NotAllowedError(
                    f"{quote_text(word.text)} can run, delete or write something. {fix}", str(command)
                )
        if command.inner and matched_count > command.inner_index:
            self._require_pattern_rule(command.inner, matched_count - command.inner_index, rule)
        elif command.inner:
            self._require_command_rule(command.inner)
        return rule

    def _require_equivalent_rule(self, command: Command) -> Rule:
        """Match a command that no pattern names, without its harmless variable or its `git -C`."""
        first = command.words[0]
        if command.equivalent_commands:
            *cd_commands, git_command = command.equivalent_commands
            for cd_command in cd_commands:
                self._require_command_rule(cd_command)
            return self._require_pattern_rule(git_command)
        if first.is_assignment and is_harmless_assignment(first.text) and command.inner and not self._coding_rule:
            return self._require_pattern_rule(command.inner)
        if ASSIGNMENT.match(first.text):
            raise NotAllowedError("Leave the variable out.", str(command))
        bash_rules = self._rule_index.pattern_rules.get("bash", [])
        program_rules = [rule for rule in bash_rules if f"({command.program} " in rule.pattern]
        raise NotAllowedError(self._suggest_rules(program_rules or bash_rules), str(command))

    def _suggest_rules(self, rules: Iterable[Rule]) -> str:
        patterns = (rule.pattern for rule in rules if matches_caller(rule, self._caller, if_unknown=False))
        suggestions = ", ".join(islice(patterns, _MAX_SUGGESTED_RULES))
        return f"The rules that allow something include {suggestions}." if suggestions else "Try another way."


def _sets_local_variables(command: Command) -> bool:
    """Whether `command` only sets variables that no common program reads, and so needs no rule."""
    return all(word.is_assignment and not is_sensitive_variable(word.text.partition("=")[0]) for word in command.words)
