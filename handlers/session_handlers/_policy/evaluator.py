"""Decides one call: deny rules, then escalate rules, then allow rules, then `otherwise`."""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import NamedTuple

from attrs import evolve, frozen

from session_router import Call

from .allow_matcher import AllowMatcher
from .errors import InputTooLargeError, NotAllowedError, quote_text
from .file_access import list_file_accesses
from .paths import Segments
from .policy_input import PolicyInput, parse_input
from .rule_index import RuleIndex
from .rules import Caller, Rule, Verdict, matches_conditions
from .search_exposure import SEARCH_ADVICE, find_exposed_rules
from .secret_rules import LenientSecretRule, ignores_access
from .settings_rules import CommandTexts, SettingsRule
from .shell import Script
from .shell.canonical import list_equivalent_commands, list_equivalent_programs
from .shell.launchers import Candidate, find_launched_commands
from .tools import BUILTIN_MAIN_FIELDS

_MAX_COMPARISON_COUNT = 4000
"""The limit on comparisons between one call's commands and the patterns of one verdict."""
_EMPTY_INPUT = PolicyInput()
_DENIAL_ADVICE = "Go on without that part, or ask the user to do it."


@frozen
class Explanation:
    """A policy's verdict on a call, and its cause.

    Args:
        verdict: `"allow"`, `"escalate"` or `"deny"`.
        rule: The pattern of the deciding rule, or None if no rule decided. For an allowed list of commands, it is
            the pattern that allows the first command.
        part: The command, path or URL that caused the verdict, as it is spelled in the call's input.
        reason: The cause as a sentence, for the model or the approver.
    """

    verdict: Verdict
    rule: str | None
    part: str
    reason: str

    def __str__(self) -> str:
        return f"{self.verdict}: {self.reason}"


class _Match(NamedTuple):
    """A deny or escalate rule whose pattern matches `part` of a call or, if not `is_definite`, may match it."""

    rule: Rule
    part: str
    is_definite: bool = True
    advice: str = "Write it out with full paths, and with no wildcards, variables or abbreviations."


class PolicyEvaluator:
    """Evaluates one call against a policy's rules."""

    def __init__(
        self, rule_indexes: Mapping[Verdict, RuleIndex], workdir: Segments, call: Call, caller: Caller
    ) -> None:
        self._rule_indexes = rule_indexes
        self._workdir = workdir
        self._call = call
        self._caller = caller
        # Deny and escalate rules for a built-in tool also apply to a custom tool with its name and main input
        # field. Allow rules do not.
        resembles_builtin = call.kind == "custom" and BUILTIN_MAIN_FIELDS.get(call.name) in call.input
        self._builtin_name = call.name if call.kind == "builtin" or resembles_builtin else ""
        self._input = _EMPTY_INPUT

    def evaluate_call(self, otherwise: Verdict) -> Explanation:
        """Decide the call. Input that cannot be fully checked is never allowed, even if `otherwise` is "allow"."""
        fail_closed_verdict: Verdict = "escalate" if otherwise == "escalate" else "deny"
        try:
            self._input = parse_input(self._builtin_name, self._call.input, self._workdir)
            restriction = self._find_restriction(fail_closed_verdict)
        except InputTooLargeError as error:
            return self._explain_oversized_input(error)
        if restriction:
            return restriction
        if self._input.unsupported_construct and self._call.kind == "builtin":
            return Explanation(fail_closed_verdict, None, self._input.text, self._describe_unsupported_input())
        matcher = AllowMatcher(self._rule_indexes["allow"], self._workdir, self._call, self._caller, self._input)
        try:
            rule = matcher.require_call_rule()
        except NotAllowedError as error:
            part = self._input.locate_part(error.part)
            if otherwise == "allow":
                return Explanation("allow", None, part, f"No rule stops {quote_text(part)}.")
            return Explanation(otherwise, None, part, f"No rule allows {quote_text(part)}. {error.advice}".strip())
        part = self._input.text or self._call.full_name
        return Explanation("allow", rule.pattern, part, f"The rule {rule.pattern} allows {quote_text(part)}.")

    def _find_restriction(self, fail_closed_verdict: Verdict) -> Explanation | None:
        """Return the verdict of the deny and escalate rules, or None if none of them can match."""
        deny_match = self._find_best_match("deny")
        if deny_match and deny_match.is_definite:
            return self._explain_match("deny", deny_match)
        escalate_match = self._find_best_match("escalate")
        if escalate_match and escalate_match.is_definite and not (deny_match and fail_closed_verdict == "deny"):
            return self._explain_match("escalate", escalate_match)
        possible_match = deny_match or escalate_match
        return self._explain_match(fail_closed_verdict, possible_match) if possible_match else None

    def _explain_match(self, verdict: Verdict, match: _Match) -> Explanation:
        rule = match.rule
        part = self._input.locate_part(match.part)
        quoted_part = quote_text(part)
        if match.is_definite:
            action = "denies" if verdict == "deny" else "needs approval for"
            advice = rule.reason or (_DENIAL_ADVICE if verdict == "deny" else "")
            reason = f"The rule {rule.pattern} {action} {quoted_part}. {advice}".strip()
        elif self._input.unsupported_construct:
            reason = self._describe_unsupported_input()
        else:
            reason = f"{quoted_part} might come under the rule {rule.pattern}. {match.advice}"
        return Explanation(verdict, rule.pattern, part, reason)

    def _explain_oversized_input(self, error: InputTooLargeError) -> Explanation:
        """Deny the call, citing a rule that might have matched so that no other approver can allow it."""
        rules = (
            rule
            for rule_index in (self._rule_indexes["deny"], self._rule_indexes["escalate"])
            for rule in chain(self._iter_tool_rules(rule_index), rule_index.pattern_rules.get(self._builtin_name, ()))
        )
        pattern = next(
            (rule.pattern for rule in rules if matches_conditions(rule, self._call, self._caller, if_unknown=True)),
            None,
        )
        return Explanation("deny", pattern, "", f"The call is too large to check: {error}. Split it up.")

    def _describe_unsupported_input(self) -> str:
        return f"The call cannot be checked, because it has {self._input.unsupported_construct}. Use simpler syntax."

    def _find_best_match(self, verdict: Verdict) -> _Match | None:
        """Return the first definite match whose rule's conditions hold, or else the first possible one."""
        if not self._rule_indexes[verdict].rules:
            return None
        possible_match = None
        for match in self._iter_matches(self._rule_indexes[verdict]):
            if (match.is_definite or not possible_match) and matches_conditions(
                match.rule, self._call, self._caller, if_unknown=True
            ):
                if match.is_definite:
                    return match
                possible_match = match
        return possible_match

    def _iter_matches(self, rule_index: RuleIndex) -> Iterator[_Match]:
        text = self._input.text
        script = self._input.script
        has_tool_rules = rule_index.has_tool_rules
        for rule in self._iter_tool_rules(rule_index) if has_tool_rules else ():
            yield _Match(rule, text or self._call.full_name)
        for target, is_write, *_ in script.redirects if script and has_tool_rules else ():
            file_call = self._build_builtin_call("write" if is_write else "read")
            yield from (_Match(rule, target.text) for rule in rule_index.find_tool_rules(file_call))
        pattern_rules = rule_index.pattern_rules.get(self._builtin_name)
        if not pattern_rules:
            return
        if script and rule_index.commands:
            yield from _iter_command_matches(rule_index, script)
        if script and rule_index.restricted_texts:
            texts = CommandTexts(text, script)
            for pattern, rule in rule_index.restricted_texts:
                if match := pattern.find_match(texts):
                    yield _Match(rule, *match)
        if self._input.host:
            yield from (_Match(rule, text) for rule in rule_index.find_host_rules(self._input.host))
        if rule_index.path_names:
            yield from self._iter_path_matches(rule_index)
        if self._input.unsupported_construct:
            rules = (rule for rule in pattern_rules if not isinstance(rule, LenientSecretRule))
            yield from (_Match(rule, text, is_definite=False) for rule in rules)

    def _iter_path_matches(self, rule_index: RuleIndex) -> Iterator[_Match]:
        accesses = list_file_accesses(self._builtin_name, self._input, self._workdir, rule_index.path_names)
        script = self._input.script
        exhausted_keys = set()  # all rules under these keys were already yielded for an unknown path
        for modes, path, text, program, is_estimate in accesses:
            for key in (*modes, self._builtin_name) if self._builtin_name in ("glob", "grep") else modes:
                path_index = rule_index.paths[key]
                if not path_index.entries:
                    continue
                if path:
                    is_definite = not (path.is_glob or path.has_unknown_base or is_estimate)
                    for rule in path_index.find_matches(path):
                        if script and isinstance(rule, SettingsRule) and rule.ignores_word(text, script):
                            continue
                        if not ignores_access(rule, path, text, program):
                            yield _Match(rule, text, is_definite)
                elif (key, is_estimate) not in exhausted_keys:
                    exhausted_keys.add((key, is_estimate))
                    for _, rule in path_index.entries:
                        if not isinstance(rule, LenientSecretRule) or not is_estimate:
                            yield _Match(rule, text, is_definite=False)
        if rule_index.paths["read"].entries:
            for rule, text in find_exposed_rules(self._input, rule_index.paths["read"], self._workdir):
                yield _Match(rule, text, is_definite=False, advice=SEARCH_ADVICE)

    def _iter_tool_rules(self, rule_index: RuleIndex) -> Iterator[Rule]:
        """Yield the rules without a pattern that name the call's tool, or the built-in tool that it resembles."""
        yield from rule_index.find_tool_rules(self._call)
        if self._builtin_name and self._call.kind != "builtin":
            yield from rule_index.find_tool_rules(self._build_builtin_call(self._builtin_name))

    def _build_builtin_call(self, tool: str) -> Call:
        return evolve(self._call, kind="builtin", name=tool)


def _iter_command_matches(rule_index: RuleIndex, script: Script) -> Iterator[_Match]:
    comparison_count = 0
    candidates = chain(map(Candidate, script.possible_commands), find_launched_commands(script, rule_index.commands))
    for command, min_specificity in candidates:
        if not any(program in rule_index.commands for program in list_equivalent_programs(command.program)):
            continue
        cost = 1 + len(command.words) // 8
        comparison_count += cost - 1  # the cost of canonicalizing the command
        for equivalent in list_equivalent_commands(command):
            for pattern, rule in rule_index.commands.find_candidates(equivalent):
                comparison_count += cost
                if comparison_count > _MAX_COMPARISON_COUNT:
                    break
                is_specific = pattern.specificity >= min_specificity
                if is_specific and pattern.matches_loosely(equivalent, include_possible=True):
                    yield _Match(rule, str(command), pattern.matches_loosely(equivalent, include_possible=False))
        if comparison_count > _MAX_COMPARISON_COUNT:
            raise InputTooLargeError("it would take too many comparisons with the rules")
