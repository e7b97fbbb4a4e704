"""`Policy`: a router whose approvers decide tool calls by rules, which it can read again from its files."""

import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from session_router import Context

from .claude import SettingsNotice
from .enforcement import BUILTIN_TOOLSET_TYPE
from .errors import PolicyError
from .evaluator import Explanation
from .loading import PolicyLoader, load_claude_settings
from .rule_router import RuleRouter
from .rule_set import Examples, Rules, RuleSet
from .rules import VERDICTS, Rule, Verdict
from .settings import validate_keys, validate_list

type _FileReader = Callable[[list[Any]], Policy]
"""Reads a policy's files. It takes the `extends` that was given in Python."""

_SETTINGS_OPTIONS = (*VERDICTS, "otherwise", "extends", "examples", "unenforced", "escalation_timeout")


class Policy(RuleRouter):
    """Rules that decide tool calls.

    Deny rules take precedence over escalate rules, and those over allow rules. A call whose input cannot be parsed
    is never allowed.

    Args:
        allow: Rules for the calls to allow, each a `"Tool(pattern)"` string, a `Rule` or a mapping of its fields.
        escalate: Rules for the calls to pass to an escalation handler.
        deny: Rules for the calls to deny.
        otherwise: The verdict on a call that no rule or other approver decides. It applies to calls that require
            confirmation, and to every call of a custom tool that a rule names.
        extends: Names of presets, and other policies, whose rules are added. Nothing else is inherited.
        examples: For each verdict, calls that must get it.
        unenforced: Tools that the server may run without confirmation despite the rules, or `"auto"` for all tools
            with the `auto` permission policy. Also names in rules that an agent may lack: a tool, or `"agent:NAME"`.
        workdir: The directory in the sandbox where relative paths start, by default `/workspace`.
        escalation_timeout: Seconds until an escalated call is denied.

    Raises:
        PolicyError: A setting is invalid, or an example fails.
    """

    def __init__(
        self,
        *,
        allow: Rules = (),
        escalate: Rules = (),
        deny: Rules = (),
        otherwise: Verdict = "deny",
        extends: Iterable[str | Policy] = (),
        examples: Examples | None = None,
        unenforced: Iterable[str] = (),
        workdir: str | None = None,
        escalation_timeout: float = 900,
    ) -> None:
        super().__init__()
        lists: dict[str, Iterable[Any]] = {"allow": allow, "escalate": escalate, "deny": deny, "unenforced": unenforced}
        self._settings: dict[str, Any] = {
            **{key: validate_list(key, value) for key, value in lists.items()},
            "otherwise": otherwise,
            "examples": examples,
            "workdir": workdir,
            "escalation_timeout": escalation_timeout,
        }
        self._bases: list[Any] = validate_list("extends", extends)
        self._read_files: _FileReader | None = None
        self._dependents: weakref.WeakSet[RuleRouter] = weakref.WeakSet()
        """The policies that extend this one, and the selectors that have returned it."""
        self._rule_set = self._build_rule_set({})
        for base in self._list_base_policies():
            base._dependents.add(self)
        self.check_agent(lambda agent: self._rule_set.check_agent(agent))
        self.before_create(lambda draft: self._rule_set.require_confirmations(draft))
        self._own_handler_count = self.count_handlers()
        self._update_handlers()

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Load a policy from a TOML file whose keys are this class's arguments.

        Args:
            path: The file. Its `extends` may name other `.toml` files, and Claude Code's `.json` settings,
                both relative to its directory.

        Raises:
            PolicyError: A file cannot be read, a setting is invalid, or an example fails.
        """
        absolute_path = Path(path).absolute()
        policy = PolicyLoader(cls, Policy).load_file(Path(path))
        policy._set_file_reader(lambda bases: PolicyLoader(cls, Policy).load_file(absolute_path), [])
        return policy

    @classmethod
    def from_claude_settings(
        cls,
        paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
        *more_paths: str | os.PathLike[str],
        workdir: str | None = None,
        home: str | None = None,
        **options: Any,
    ) -> Self:
        """Load the permissions in Claude Code's settings files, with Claude Code's meanings.

        `notices` lists each entry that is skipped or applied differently, and each is logged.

        Args:
            paths: One file or several, each a whole settings file or its `permissions` object. Their rules are
                merged, and the last `defaultMode` applies.
            *more_paths: Further files.
            workdir: The project's directory in the sandbox, by default `/workspace`.
            home: The value of `~` in the sandbox. Without it, only deny and ask rules can use `~`.
            **options: Other arguments of `Policy`. Rules are added, and `otherwise` replaces that of `defaultMode`.

        Raises:
            PolicyError: A file cannot be read, an option is invalid, or a deny or ask entry cannot be understood.
        """
        validate_keys(options, _SETTINGS_OPTIONS)
        given_paths = [paths] if isinstance(paths, str | os.PathLike) else validate_list("paths", paths)
        files = [Path(path).absolute() for path in (*given_paths, *more_paths)]
        if not files:
            raise PolicyError("`paths` is empty. Name at least one settings file.")
        options |= {key: validate_list(key, options.get(key, ())) for key in (*VERDICTS, "unenforced", "extends")}

        def read_files(bases: list[Any]) -> Any:
            rule_set = load_claude_settings(files, workdir, home)
            settings = {"otherwise": rule_set.otherwise, **options, "extends": [rule_set, *bases]}
            return cls(workdir=workdir, **settings)

        policy: Self = read_files(options["extends"])
        policy._set_file_reader(read_files, options["extends"])
        return policy

    def reload(self) -> None:
        """Read the files of this policy and of those that it extends again, and replace the rules in one step.

        Every policy that extends a reloaded one is updated too. Without files, nothing changes.

        Raises:
            PolicyError: A file cannot be read or is invalid, or an example fails. No policy is changed.
        """
        stale_routers: set[RuleRouter] = set()
        pending: list[RuleRouter] = [*self._list_file_policies()]
        while pending:
            if (router := pending.pop()) not in stale_routers:
                stale_routers.add(router)
                pending += router._dependents if isinstance(router, Policy) else ()
        rule_sets: dict[Policy, RuleSet] = {}

        def rebuild_policy(policy: Policy) -> None:
            if policy in stale_routers and policy not in rule_sets:
                for base in policy._list_base_policies():
                    rebuild_policy(base)
                rule_sets[policy] = policy._build_rule_set(rule_sets)

        for router in stale_routers:
            if isinstance(router, Policy):
                rebuild_policy(router)
        for policy, rule_set in rule_sets.items():
            policy._rule_set = rule_set
            policy._update_handlers()
            for selector in set(policy._dependents).difference(rule_sets):
                selector._add_optional_handlers(rule_set, can_change=True)
        for router in stale_routers:
            router.invalidate_checks()

    @property
    def notices(self) -> tuple[SettingsNotice, ...]:
        """The entries of Claude Code's settings that are skipped or applied differently, inherited ones included."""
        return self._rule_set.notices

    @property
    def rules(self) -> dict[Verdict, tuple[Rule, ...]]:
        """All the rules by verdict, inherited ones included."""
        return dict(self._rule_set.rules)

    def explain(self, tool: str, input: Mapping[str, Any], *, agent: str = "", run: bool = False) -> Explanation:
        """Evaluate a call that requires confirmation, without a session.

        Args:
            tool: The tool's name, as in a rule.
            input: The call's input.
            agent: The name of the calling agent.
            run: Whether the call is made in a workflow run.

        Raises:
            PolicyError: `tool` is not a valid name, or a rule's `when` returned a value that is not a bool.
        """
        return self._rule_set.explain_call(tool, input, agent, run)

    def test(self, examples: Examples) -> int:
        """Check that each example gets its expected verdict, and return the number of examples.

        Args:
            examples: For each verdict, the calls that must get it.

        Raises:
            PolicyError: An example is malformed, or some get another verdict. The message lists all of those.
        """
        return self._rule_set.check_examples(examples)

    def tool_config(
        self, tools: Sequence[dict[str, Any]] | None = None, *, agent: str | None = None
    ) -> list[dict[str, Any]]:
        """Return a copy of an agent's `tools` in which every tool that this policy restricts requires confirmation.

        Args:
            tools: The agent's tool configuration, by default the built-in toolset.
            agent: The agent's name. If it is given, rules for other agents are ignored.
        """
        tools = [{"type": BUILTIN_TOOLSET_TYPE}] if tools is None else tools
        return self._rule_set.enforcement_checker.configure_tools(tools, agent)

    async def _select_rule_set(self, ctx: Context) -> RuleSet:
        return self._rule_set

    def _build_rule_set(self, new_rule_sets: Mapping[Policy, RuleSet]) -> RuleSet:
        bases = [new_rule_sets.get(base, base._rule_set) if isinstance(base, Policy) else base for base in self._bases]
        return self._read_files(bases)._rule_set if self._read_files else RuleSet(extends=bases, **self._settings)

    def _set_file_reader(self, read_files: _FileReader, bases: list[Any]) -> None:
        self._read_files = read_files
        self._bases = bases
        self._update_handlers()

    def _update_handlers(self) -> None:
        previous_count = self.count_handlers()
        self._add_optional_handlers(self._rule_set, can_change=bool(self._list_file_policies()))
        self._own_handler_count += self.count_handlers() - previous_count

    def _list_base_policies(self) -> list[Policy]:
        return [base for base in self._bases if isinstance(base, Policy)]

    def _list_file_policies(self) -> list[Policy]:
        """Return those among this policy and its direct and indirect bases that were read from files."""
        policies = [self]
        for policy in policies:
            policies += [base for base in policy._list_base_policies() if base not in policies]
        return [policy for policy in policies if policy._read_files]
