"""Finds the tools that the server would run without confirmation although the policy restricts them."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase

from session_router import Call

from .agents import JsonObject, allows_inline_agents, iter_agents
from .errors import PolicyError, prefix_errors
from .references import AGENT_PREFIX
from .rule_index import RuleIndex
from .rules import Caller, Verdict, has_input_condition, matches_caller
from .tools import BUILTIN_MAIN_FIELDS, ToolName

BUILTIN_TOOLSET_TYPE = "agent_toolset_20260401"
_ALWAYS_ASK = "always_ask"


class EnforcementChecker:
    """Checks and sets the `permission_policy` of each tool that a policy restricts."""

    def __init__(
        self, rule_indexes: Mapping[Verdict, RuleIndex], otherwise: Verdict, unenforced: Sequence[str]
    ) -> None:
        self._allow_index = rule_indexes["allow"]
        self._restrictive_indexes = rule_indexes["deny"], rule_indexes["escalate"]
        self._otherwise = otherwise
        self._trusts_auto = "auto" in unenforced
        self._unenforced_patterns = []
        for index, name in enumerate(unenforced):
            with prefix_errors(f"unenforced[{index}]", name):
                if not name.startswith(AGENT_PREFIX):
                    self._unenforced_patterns.append(ToolName.parse_name(name).name)

    def check_agent(self, agent: JsonObject) -> None:
        """Raise `PolicyError` if `agent` or a subagent can run a restricted tool without confirmation."""
        violations = []
        for member in iter_agents(agent):
            if tool_names := self._format_unenforced_tools(member, member.get("name")):
                violations.append(f"{tool_names} for the agent {member.get('name')!r}")
        # An inline agent can have any name, and is assumed to have the tools of the agent that defines it.
        should_check_inline = not violations and allows_inline_agents(agent)
        if should_check_inline and (tool_names := self._format_unenforced_tools(agent, None)):
            violations.append(f"{tool_names} for agents that {agent.get('name')!r} defines inline")
        if violations:
            raise PolicyError(
                f"The policy cannot be enforced: the server may run {'; '.join(violations)} without asking. "
                f"Set their permission_policy to {_ALWAYS_ASK}, as policy.tool_config(tools) does, or accept the gap "
                'by naming the tools, or "auto", in unenforced=[...].'
            )

    def configure_tools(self, tools: Sequence[JsonObject], agent_name: str | None) -> list[JsonObject]:
        """Return a copy of `tools` in which every restricted tool requires confirmation."""
        configured_tools = copy.deepcopy(list(tools))
        for toolset in configured_tools:
            for _, name in list(self._iter_unenforced_tools(toolset, agent_name)):
                _ensure_tool_config(toolset, name)["permission_policy"] = {"type": _ALWAYS_ASK}
        return configured_tools

    def _format_unenforced_tools(self, agent: JsonObject, agent_name: str | None) -> str:
        toolsets = agent.get("tools") or ()
        return ", ".join(label for toolset in toolsets for label, _ in self._iter_unenforced_tools(toolset, agent_name))

    def _iter_unenforced_tools(self, toolset: JsonObject, agent_name: str | None) -> Iterator[tuple[str, str | None]]:
        """Yield each unenforced tool's name in a rule and its name in `configs`, or None for `default_config`."""
        kind = str(toolset.get("type"))
        if kind == "custom":  # the router runs custom tools, so it applies the policy itself
            return
        server = toolset.get("mcp_server_name")
        caller = Caller(agent_name, None)
        configs = {config["name"]: config for config in toolset.get("configs") or ()}
        if server:
            prefix = f"mcp__{server}__"
            rule_names = [name for name in self._iter_restricted_mcp_names(caller) if name.startswith(prefix)]
            tool_names = (name.removeprefix(prefix) for name in rule_names)
            names = [*configs, *(name for name in tool_names if "*" not in name), "*"]
        else:
            names = [*BUILTIN_MAIN_FIELDS, *configs] if kind.startswith("agent_toolset") else [*configs, "*"]
        for name in dict.fromkeys(names):
            call = Call(id="", name=name, input={}, kind="mcp" if server else "builtin", server=server)
            label = kind if call.full_name == "*" else call.full_name
            default = {"permission_policy": {"type": _ALWAYS_ASK if server else "always_allow"}}
            layers = default, toolset.get("default_config") or {}, configs.get(name, {})
            config: JsonObject = {key: value for layer in layers for key, value in layer.items() if value is not None}
            permission = config["permission_policy"].get("type")
            is_gated = permission == _ALWAYS_ASK or (permission == "auto" and self._trusts_auto)
            is_exempt = any(fnmatchcase(label, pattern) for pattern in self._unenforced_patterns)
            if config.get("enabled", True) and not (is_gated or is_exempt) and self._may_restrict(call, caller):
                yield label, None if name == "*" else name

    def _may_restrict(self, call: Call, caller: Caller) -> bool:
        """Whether the policy may deny or escalate some call of this tool."""
        for rule_index in self._restrictive_indexes:
            rules = [*rule_index.find_tool_rules(call), *rule_index.pattern_rules.get(call.full_name, ())]
            if any(matches_caller(rule, caller, if_unknown=True) for rule in rules):
                return True
        if call.kind == "mcp" and call.name == "*":  # the tools that the configuration does not list
            server_prefix = call.full_name[:-1]
            prefixes = (name.partition("*")[0] for name in self._iter_restricted_mcp_names(caller) if "*" in name)
            if any(prefix.startswith(server_prefix) or server_prefix.startswith(prefix) for prefix in prefixes):
                return True
        if self._otherwise == "allow":
            return False
        allow_rules = self._allow_index.find_tool_rules(call)
        return not any(
            matches_caller(rule, caller, if_unknown=False) for rule in allow_rules if not has_input_condition(rule)
        )

    def _iter_restricted_mcp_names(self, caller: Caller) -> Iterator[str]:
        for rule_index in self._restrictive_indexes:
            yield from (
                name for name, rule in rule_index.iter_mcp_rules() if matches_caller(rule, caller, if_unknown=True)
            )


def _ensure_tool_config(toolset: JsonObject, name: str | None) -> JsonObject:
    """Return the config of the tool `name`, or `default_config` if `name` is None. A missing one is added."""
    if name is None:
        default: JsonObject = toolset.get("default_config") or {}
        toolset["default_config"] = default
        return default
    configs: list[JsonObject] = list(toolset.get("configs") or ())
    if all(config["name"] != name for config in configs):
        configs.append({"name": name})
    toolset["configs"] = configs
    return next(config for config in configs if config["name"] == name)
