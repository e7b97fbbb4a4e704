"""Checks the agents, tools and input fields that rules name against an agent's configuration."""

import difflib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from session_router import Log

from .agents import JsonObject, allows_inline_agents, iter_agents
from .conditions import is_number, is_range, match_fields
from .errors import PolicyError
from .rules import Caller, Rule, Verdict, get_agent_names, matches_caller
from .tools import BUILTIN_MAIN_FIELDS, ToolName, split_pattern

AGENT_PREFIX = "agent:"


class ReferenceChecker:
    """Finds misspelled names in rules. A misspelled deny or escalate rule leaves the real tool unrestricted."""

    def __init__(self, rules: Mapping[Verdict, Sequence[Rule]], unenforced: Sequence[str]) -> None:
        rules_with_tools = (
            (verdict, split_pattern(rule.pattern)[0], rule) for verdict in rules for rule in rules[verdict]
        )
        # A built-in tool's name and input fields were validated when its rule was compiled.
        self._rules = [
            (verdict, tool, rule) for verdict, tool, rule in rules_with_tools if tool.kind != "builtin" or rule.agent
        ]
        self._exempt_agents = {name.removeprefix(AGENT_PREFIX) for name in unenforced if name.startswith(AGENT_PREFIX)}
        self._exempt_tools = {ToolName.parse_name(name) for name in unenforced if not name.startswith(AGENT_PREFIX)}
        self._reported_patterns: set[str] = set()

    def validate_references(self, agent: JsonObject) -> None:
        """Raise `PolicyError` for a rule that cannot match as written, unless `unenforced` lists the name."""
        if not self._rules:
            return
        members = [member for member in iter_agents(agent) if member.get("type") not in ("advisor", "self")]
        agent_names = {member["name"] for member in members if member.get("name")}
        are_all_named = all(member.get("name") for member in members)
        is_roster_known = bool(agent.get("multiagent")) and not allows_inline_agents(agent) and are_all_named
        tools = [tool for member in members for tool in member.get("tools") or ()]
        for verdict, tool_name, rule in self._rules:
            for name in get_agent_names(rule):
                if name not in agent_names and name not in self._exempt_agents:
                    _check_unknown_agent(rule, name, agent_names, is_required=is_roster_known and verdict != "allow")
            if tool_name.kind != "builtin" and tool_name not in self._exempt_tools:
                self._check_tool_name(verdict, tool_name, tools)
                if tool_name.kind == "custom" and rule.input:
                    _check_input_fields(rule, tool_name, tools)

    def warn_unmatched_rules(self, agent: JsonObject) -> None:
        """Log each deny or escalate pattern that names no tool of `agent`, once per pattern.

        This is not an error, because one policy may serve many agents with different tools.
        """
        members = list(iter_agents(agent))
        tool_names, server_names = _collect_tool_and_server_names(members)
        unmatched_patterns = {
            rule.pattern
            for verdict, tool_name, rule in self._rules
            if verdict != "allow"
            and any(matches_caller(rule, Caller(member.get("name"), None), if_unknown=True) for member in members)
            and not _may_match_configured_tool(tool_name, tool_names, server_names)
        }
        if new_patterns := unmatched_patterns - self._reported_patterns:
            self._reported_patterns |= new_patterns
            Log().warning(
                "deny or escalate rules name no tool or MCP server that this agent has; check their spelling",
                rules=sorted(new_patterns),
                agent=agent.get("name"),
                tools=sorted(tool_names),
                mcp_servers=sorted(server_names),
            )

    def _check_tool_name(self, verdict: Verdict, tool_name: ToolName, tools: list[JsonObject]) -> None:
        """Reject a name only if it resembles a tool with no rule: a shared policy may name other agents' tools."""
        name = _get_reference(tool_name)
        if tool_name.kind == "mcp":
            known_names = {tool["mcp_server_name"] for tool in tools if tool.get("mcp_server_name")}
        else:
            known_names = {tool["name"] for tool in tools if tool.get("type") == "custom"}
        if "*" in name or name in known_names or any(f"mcp__{known}__" in tool_name.name for known in known_names):
            return
        guarded_names = {
            _get_reference(other_tool)
            for other_verdict, other_tool, _ in self._rules
            if other_tool.kind == tool_name.kind and (other_verdict != "allow" or verdict == "allow")
        }
        if similar_name := _find_similar_name(name, known_names - guarded_names):
            raise PolicyError(
                f"A rule names {name!r}, which this agent does not have. Did you mean {similar_name!r}? "
                f'If the rule is for another agent\'s tool, add "{tool_name.name}" to unenforced=[...].'
            )


def _collect_tool_and_server_names(agents: list[JsonObject]) -> tuple[set[str], set[str]]:
    """Return the names of the custom and unrecognized built-in tools, and the names of the MCP servers."""
    tool_names: set[str] = set()
    server_names: set[str] = set()
    for agent in agents:
        for tool in agent.get("tools") or ():
            if server_name := tool.get("mcp_server_name"):
                server_names.add(server_name)
            elif tool.get("type") == "custom":
                tool_names.add(tool["name"])
            else:
                tool_names |= {config["name"] for config in tool.get("configs") or ()} - BUILTIN_MAIN_FIELDS.keys()
    return tool_names, server_names


def _may_match_configured_tool(tool_name: ToolName, tool_names: set[str], server_names: set[str]) -> bool:
    reference = _get_reference(tool_name)
    if tool_name.kind == "builtin" or reference == "*":
        return True
    if tool_name.kind == "custom":
        return any(fnmatchcase(name, reference) for name in tool_names)
    return any(fnmatchcase(name, reference) or tool_name.name.startswith(f"mcp__{name}__") for name in server_names)


def _get_reference(tool_name: ToolName) -> str:
    """Return the part of the name that a configuration lists. It lists MCP servers, but not their tools."""
    return tool_name.server if tool_name.kind == "mcp" else tool_name.name


def _find_similar_name(name: str, known_names: Iterable[str]) -> str | None:
    by_lowercase = {known.lower(): known for known in known_names}
    matches = difflib.get_close_matches(name.lower(), by_lowercase, n=1, cutoff=0.8)
    return by_lowercase[matches[0]] if matches else None


def _check_unknown_agent(rule: Rule, name: str, agent_names: Collection[str], *, is_required: bool) -> None:
    if is_required or _find_similar_name(name, agent_names):
        raise PolicyError(
            f"The rule {rule.pattern} is for the agent {name!r}, but the agents are "
            f"{', '.join(map(repr, sorted(agent_names)))}. Correct the name or, if the agent belongs to other "
            f'sessions, add "{AGENT_PREFIX}{name}" to unenforced=[...].'
        )


def _check_input_fields(rule: Rule, tool_name: ToolName, tools: list[JsonObject]) -> None:
    schemas = [
        tool.get("input_schema") or {}
        for tool in tools
        if tool.get("type") == "custom" and tool["name"] == tool_name.name
    ]
    errors = [_find_mismatch("input", rule.input, schema, schema) for schema in schemas]
    if errors and all(errors):
        raise PolicyError(f"The rule {rule.pattern} does not fit the tool's input_schema: {errors[0]}")


def _find_mismatch(path: str, expected: Any, schema: object, root: JsonObject) -> str | None:
    """Describe why no value that `schema` accepts is comparable with `expected`."""
    if expected is None:
        return None
    if isinstance(expected, list | tuple):
        return next(filter(None, (_find_mismatch(path, choice, schema, root) for choice in expected)), None)
    variants = list(_iter_variants(schema, root, set()))
    mismatches = [_find_value_mismatch(path, expected, variant) for variant in variants]
    if mismatches and all(mismatches):
        return mismatches[0]
    objects = [variant for variant, mismatch in zip(variants, mismatches, strict=True) if not mismatch]
    names = [name for variant in objects for name in variant.get("properties") or ()]
    if not (names and _get_json_type(expected) == "object"):
        return None
    for name, nested in expected.items():
        children = [variant["properties"][name] for variant in objects if name in (variant.get("properties") or ())]
        if not children and not any(map(_accepts_other_fields, objects)):
            return f"{path} has no field {name!r}. Its fields are {', '.join(dict.fromkeys(names))}."
        if mismatch := _find_mismatch(f"{path}.{name}", nested, {"anyOf": children}, root):
            return mismatch
    return None


def _iter_variants(schema: object, root: JsonObject, visited: set[int]) -> Iterator[Mapping[str, Any]]:
    """Yield the schemas that may describe a value other than null, through references and combinations."""
    if not isinstance(schema, Mapping):
        yield {}
    elif id(schema) not in visited and schema.get("type") != "null":
        visited.add(id(schema))
        parts = [part for keyword in ("allOf", "anyOf", "oneOf") for part in schema.get(keyword) or ()]
        if isinstance(ref := schema.get("$ref"), str):
            target: Any = root
            for key in ref.split("/")[1:]:
                target = target.get(key) if isinstance(target, Mapping) else None
            parts.append(target if ref == "#" or ref.startswith("#/") else None)
        if not parts or "properties" in schema:
            yield schema
        for part in parts + [schema[keyword] for keyword in ("then", "else") if keyword in schema]:
            yield from _iter_variants(part, root, visited)


def _accepts_other_fields(schema: Mapping[str, Any]) -> bool:
    is_free_form = not (schema.get("properties") or schema.get("required"))
    return is_free_form or "patternProperties" in schema or schema.get("additionalProperties", False) is not False


def _find_value_mismatch(path: str, expected: Any, schema: Mapping[str, Any]) -> str | None:
    schema_type = schema.get("type")
    if schema_type in ("string", "boolean", "integer", "number", "object"):
        expected_type = _get_json_type(expected)
        if expected_type != ("number" if schema_type == "integer" else schema_type) and expected != "*":
            return f"{path} has the type {schema_type}, but its condition is for the type {expected_type}."
    values = schema.get("enum")
    if values and not any(match_fields({path: value}, {path: expected}, is_restrictive=True) for value in values):
        return f"{path} is one of {', '.join(map(repr, values))}, and its condition matches none of them."
    return None


def _get_json_type(expected: object) -> str:
    if is_number(expected) or is_range(expected):
        return "number"
    if isinstance(expected, Mapping):
        return "object"
    return "boolean" if isinstance(expected, bool) else "string"
