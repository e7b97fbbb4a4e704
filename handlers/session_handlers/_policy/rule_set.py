"""`RuleSet`: the compiled form of a policy's settings. It never changes, so a reload replaces it in one step."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from attrs import evolve

from session_router import Allow, Call, Context, Decision, Deny, Escalate, SessionDraft

from .agents import JsonObject, allows_inline_agents
from .claude import ForeignToolRule, SettingsNotice, check_subagent_rules
from .enforcement import EnforcementChecker
from .errors import PolicyError, build_unknown_name_error, prefix_errors
from .evaluator import Explanation, PolicyEvaluator
from .examples import Example
from .paths import DEFAULT_WORKDIR, Segments, resolve_path
from .presets import PRESETS
from .references import ReferenceChecker
from .rule_index import RuleIndex
from .rules import VERDICTS, Caller, Rule, Verdict
from .settings import parse_entry, validate_directory, validate_keys, validate_list
from .tools import BUILTIN_MAIN_FIELDS, ToolName, split_pattern

type Rules = Iterable[str | Rule | Mapping[str, Any]]
type Examples = Mapping[Verdict, Iterable[str | Example | Mapping[str, Any]]]

OUTPUT_TOOL = "submit_output"


class _ScopedRule(NamedTuple):
    """A rule, and the directories where its relative path starts. None is the `workdir` of an extending policy."""

    rule: Rule
    workdirs: frozenset[Segments | None]


class RuleSet:
    """The arguments are those of `Policy`."""

    def __init__(
        self,
        *,
        allow: Rules = (),
        escalate: Rules = (),
        deny: Rules = (),
        otherwise: Verdict = "deny",
        extends: Iterable[str | RuleSet] = (),
        examples: Examples | None = None,
        unenforced: Iterable[str] = (),
        workdir: str | None = None,
        escalation_timeout: float = 900,
        notices: Iterable[SettingsNotice] = (),
    ) -> None:
        if otherwise not in VERDICTS:
            with prefix_errors("otherwise"):
                raise build_unknown_name_error("a verdict", otherwise, VERDICTS)
        validate_directory("workdir", workdir)
        if type(escalation_timeout) not in (int, float) or not escalation_timeout > 0:
            raise PolicyError("`escalation_timeout` must be a number of seconds above 0.", about="escalation_timeout")
        self.otherwise = otherwise
        self.workdir = DEFAULT_WORKDIR if workdir is None else resolve_path(workdir)
        self.notices = tuple(notices)
        self._escalation_timeout = escalation_timeout
        self._rule_indexes = {verdict: RuleIndex(is_allow_rule=verdict == "allow") for verdict in VERDICTS}
        self._scoped_rules: dict[tuple[Verdict, int], _ScopedRule] = {}
        own_workdir = None if workdir is None else self.workdir
        self._add_rules({"allow": allow, "escalate": escalate, "deny": deny}, own_workdir)
        for base in extends:
            if isinstance(base, RuleSet):
                self._inherit_rules(base, own_workdir)
            elif isinstance(base, str) and base in PRESETS:
                self._add_rules(PRESETS[base], own_workdir)
            else:
                with prefix_errors("extends"):
                    raise build_unknown_name_error("a preset", base, PRESETS)
        self._compile_rules()
        self.rules = {verdict: tuple(rule_index.rules) for verdict, rule_index in self._rule_indexes.items()}
        tools = {split_pattern(scoped.rule.pattern)[0] for scoped in self._scoped_rules.values()}
        self._named_builtins = {tool.name for tool in tools if tool.kind == "builtin"}
        self.has_output_rule = any(tool.name == OUTPUT_TOOL for tool in tools)
        self._has_output_allow_rule = any(
            split_pattern(rule.pattern)[0].name == OUTPUT_TOOL for rule in self.rules["allow"] if self.has_output_rule
        )
        self._unenforced = validate_list("unenforced", unenforced, str)
        self.enforcement_checker = EnforcementChecker(self._rule_indexes, otherwise, self._unenforced)
        local_rules = {
            verdict: [rule for rule in rules if not isinstance(rule, ForeignToolRule)]
            for verdict, rules in self.rules.items()
        }
        self._reference_checker = ReferenceChecker(local_rules, self._unenforced)
        if examples is not None:
            self.check_examples(examples)

    def add_allow_rule(self, rule: str) -> RuleSet:
        """Return a copy that also has `rule`."""
        return RuleSet(allow=[rule], extends=[self], otherwise=self.otherwise, workdir="/" + "/".join(self.workdir))

    def evaluate_call(self, call: Call, caller: Caller) -> Explanation:
        return PolicyEvaluator(self._rule_indexes, self.workdir, call, caller).evaluate_call(self.otherwise)

    def explain_call(self, tool: str, input: Mapping[str, Any], agent: str = "", run: bool = False) -> Explanation:
        call = ToolName.parse_name(tool).build_call(dict(input))
        explanation = self.evaluate_call(call, Caller(agent, run))
        if _is_output(call) and not (self.has_output_rule if explanation.rule else self._has_output_allow_rule):
            return evolve(explanation, verdict="allow", rule=None, reason="No rule restricts the typed output.")
        return explanation

    def check_examples(self, examples: Examples) -> int:
        if not isinstance(examples, Mapping):
            raise PolicyError("`examples` must be a table with lists under allow, escalate or deny.", about="examples")
        with prefix_errors("examples"):
            validate_keys(examples, VERDICTS)
        example_count = 0
        failures = []
        for verdict, calls in examples.items():
            for index, entry in enumerate(validate_list(f"examples.{verdict}", calls)):
                location = f"examples.{verdict}[{index}]"
                with prefix_errors(location, entry if isinstance(entry, str) else ""):
                    example: Example = parse_entry(Example, entry, "call")
                    explanation = self.explain_call(*example.parse_call(), example.agent, example.run)
                example_count += 1
                if explanation.verdict != verdict:
                    failures.append((example.call, f"{location}: {example.call} gets {explanation}"))
        if failures:
            lines = [*(line for _, line in failures), "Change the rules or the examples."]
            raise PolicyError("\n".join(lines), about=failures[0][0])
        return example_count

    def check_agent(self, agent: JsonObject) -> None:
        self._reference_checker.validate_references(agent)
        self._reference_checker.warn_unmatched_rules(agent)
        check_subagent_rules((*self.rules["deny"], *self.rules["escalate"]), agent, self._unenforced)
        self.enforcement_checker.check_agent(agent)

    def require_confirmations(self, draft: SessionDraft) -> None:
        agent = dict(draft.agent)
        # Inline agents have the session's tools, and can have any name.
        agent_name = None if allows_inline_agents(agent) else agent.get("name")
        draft.tools[:] = self.enforcement_checker.configure_tools(draft.tools, agent_name)

    def decide_by_rule(self, call: Call, ctx: Context) -> Decision | None:
        if _is_output(call) and not (self.has_output_rule or call.asks):
            return None
        explanation = self.evaluate_call(call, get_caller(ctx))
        return self._build_decision(explanation) if explanation.rule else None

    def decide_by_default(self, call: Call, ctx: Context) -> Decision | None:
        if call.asks or (self._has_output_allow_rule if _is_output(call) else self._has_rule_for_tool(call)):
            return self._build_decision(self.evaluate_call(call, get_caller(ctx)))
        return None

    def _add_rules(self, rules: Mapping[Verdict, Rules], workdir: Segments | None) -> None:
        for verdict, entries in rules.items():
            for index, entry in enumerate(validate_list(verdict, entries)):
                with prefix_errors(f"{verdict}[{index}]"):
                    self._add_scoped_rule(verdict, parse_entry(Rule, entry, "pattern"), {workdir})

    def _inherit_rules(self, base: RuleSet, workdir: Segments | None) -> None:
        """A base with no `workdir` adopts this policy's, and still restricts the files that it did on its own."""
        self.notices = tuple(dict.fromkeys((*self.notices, *base.notices)))
        for (verdict, _), (rule, base_workdirs) in base._scoped_rules.items():
            workdirs = {workdir if directory is None else directory for directory in base_workdirs}
            if None in base_workdirs and verdict != "allow":
                workdirs.add(DEFAULT_WORKDIR)
            self._add_scoped_rule(verdict, rule, workdirs)

    def _add_scoped_rule(self, verdict: Verdict, rule: Rule, workdirs: set[Segments | None]) -> None:
        key = verdict, id(rule)  # a rule that is inherited along several paths is added once
        previous = self._scoped_rules.get(key)
        self._scoped_rules[key] = _ScopedRule(rule, frozenset(workdirs).union(previous.workdirs if previous else ()))

    def _compile_rules(self) -> None:
        for (verdict, _), (rule, workdirs) in self._scoped_rules.items():
            rule_index = self._rule_indexes[verdict]
            directories = sorted({DEFAULT_WORKDIR if directory is None else directory for directory in workdirs})
            with prefix_errors(f"{verdict}[{len(rule_index.rules)}]"), prefix_errors(repr(rule.pattern), rule.pattern):
                rule_index.add_rule(rule, directories)

    def _has_rule_for_tool(self, call: Call) -> bool:
        """Whether a rule names this call's tool, or the built-in tool whose name and main input field it has."""
        if call.name in self._named_builtins and BUILTIN_MAIN_FIELDS[call.name] in call.input:
            return True
        return any(any(rule_index.find_tool_rules(call)) for rule_index in self._rule_indexes.values())

    def _build_decision(self, explanation: Explanation) -> Decision:
        by = explanation.rule or "otherwise"
        if explanation.verdict == "escalate":
            return Escalate(explanation.reason, timeout=self._escalation_timeout, by=by, part=explanation.part)
        return Allow(by=by) if explanation.verdict == "allow" else Deny(explanation.reason, by=by)


def _is_output(call: Call) -> bool:
    """Rules apply to the typed output only if one names its tool, and `otherwise` only if an allow rule does."""
    return call.name == OUTPUT_TOOL and call.kind == "custom"


def get_caller(ctx: Context) -> Caller:
    thread = ctx.thread
    is_known = thread.is_primary or thread.agent_name or thread.run_id
    return Caller(thread.agent_name, thread.run_id is not None if is_known else None)
