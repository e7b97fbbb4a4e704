"""A rule: a pattern, and the conditions under which it holds."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from attrs import Factory, field, frozen

from session_router import Call

from .conditions import match_fields, validate_conditions
from .errors import PolicyError
from .typography import reject_invisible_characters

type Verdict = Literal["allow", "escalate", "deny"]
VERDICTS: tuple[Verdict, ...] = ("allow", "escalate", "deny")


class Caller(NamedTuple):
    """The agent that makes a call. A field is None if it is unknown, as for a thread with no creation event."""

    agent: str | None
    in_run: bool | None


@frozen
class Rule:
    """A `Tool(pattern)` with conditions, all of which must hold. A string is a rule without conditions.

    Args:
        pattern: A tool's name, or `Tool(pattern)` for a built-in tool.
        agent: Limits the rule to the agents with these names.
        run: True limits the rule to calls in workflow runs, and False to calls outside them.
        input: The required value of each input field, or a list of alternatives. A string may contain wildcards.
            A mapping tests a nested object or, with the keys `lt`, `le`, `gt` and `ge`, a number.
        when: A synchronous function that takes the `Call` and returns whether the rule applies.
        reason: The text that the model or the approver receives when the rule denies or escalates a call.

    Raises:
        PolicyError: An argument has the wrong type, or a condition in `input` is invalid.
    """

    pattern: str
    agent: str | Sequence[str] = field(default=(), kw_only=True)
    run: bool | None = field(default=None, kw_only=True)
    input: Mapping[str, Any] = field(default=Factory(dict), kw_only=True, hash=False)
    when: Callable[[Call], bool] | None = field(default=None, kw_only=True)
    reason: str = field(default="", kw_only=True)

    def __attrs_post_init__(self) -> None:
        has_string_agents = isinstance(self.agent, str | list | tuple) and all(
            isinstance(name, str) for name in self.agent
        )
        is_when_valid = self.when is None or _is_predicate(self.when)
        for key, is_valid, expected in (
            ("pattern", isinstance(self.pattern, str), 'a string, such as "Bash(ls *)"'),
            ("agent", has_string_agents and self.agent not in ("", []), "a name or a list of names"),
            ("run", isinstance(self.run, bool | None), "true or false"),
            ("input", isinstance(self.input, Mapping), "a table of fields and their values"),
            ("when", is_when_valid, "a synchronous Python function of one argument, as in `lambda call: ...`"),
            ("reason", isinstance(self.reason, str), "a string"),
        ):
            if not is_valid:
                raise PolicyError(f"`{key}` must be {expected}.", about=key)
        validate_conditions(self.input)
        for name in get_agent_names(self):
            reject_invisible_characters(name)
            if "*" in name:
                raise PolicyError("`agent` takes no wildcards. List the names, or leave it out.", about=name)


@frozen
class CodingRule(Rule):
    """A rule of the `coding` preset, which allows the routine calls of one built-in tool."""


def get_agent_names(rule: Rule) -> Sequence[str]:
    """Return `rule.agent` as a sequence, which is empty if the rule is for every agent."""
    return [rule.agent] if isinstance(rule.agent, str) else rule.agent


def has_input_condition(rule: Rule) -> bool:
    return bool(rule.input or rule.when)


def matches_caller(rule: Rule, caller: Caller, *, if_unknown: bool) -> bool:
    """Whether `caller` satisfies `rule.agent` and `rule.run`. A field that is None evaluates to `if_unknown`."""
    agent_names = get_agent_names(rule)
    if agent_names and not (if_unknown if caller.agent is None else caller.agent in agent_names):
        return False
    return rule.run is None or (if_unknown if caller.in_run is None else caller.in_run == rule.run)


def matches_conditions(rule: Rule, call: Call, caller: Caller, *, if_unknown: bool) -> bool:
    """Whether all conditions of `rule` are satisfied. One that cannot be evaluated counts as `if_unknown`."""
    if not matches_caller(rule, caller, if_unknown=if_unknown):
        return False
    if not match_fields(call.input, rule.input, is_restrictive=if_unknown):
        return False
    result = rule.when is None or rule.when(call)
    if not isinstance(result, bool):
        raise PolicyError(f"The `when` of {rule.pattern} returned {type(result).__name__}. Return True or False.")
    return result


def _is_predicate(function: Callable[..., object]) -> bool:
    """Whether `function` can be called with one argument, and is neither async nor a generator."""
    if not callable(function):
        return False
    kind_checks = inspect.iscoroutinefunction, inspect.isasyncgenfunction, inspect.isgeneratorfunction
    if any(is_kind(target) for is_kind in kind_checks for target in (function, type(function).__call__)):
        return False
    try:
        inspect.signature(function, follow_wrapped=False, annotation_format=Format.FORWARDREF).bind(None)
    except TypeError:
        return False
    except ValueError:  # some built-in functions have no signature
        pass
    return True
