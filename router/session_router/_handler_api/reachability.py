"""Finds approvers and escalation handlers that would never be consulted."""

import difflib
from collections.abc import Collection, Iterator, Sequence

from ..errors import WiringError
from .content import JsonObject
from .filters import BUILT_IN_TOOLS, Filter
from .signature_checks import format_suggestion

_MISSPELLING_SIMILARITY = 0.82


def check_approver(
    approver_name: str, filter: Filter, router_tools: Collection[str], agent: JsonObject, *, trusts_auto: bool = True
) -> None:
    """Raise WiringError if `filter` has a misspelled name, or names a tool that the server runs without approval."""
    subagents = list(iter_subagents(agent))
    agents = [agent, *subagents]
    if subagents and not _defines_inline_agents(agent):
        _check_spelling(approver_name, "agent", filter.agents or (), [str(member.get("name")) for member in agents])
    toolsets = [toolset for member in agents for toolset in member.get("tools") or ()]
    _check_tool_spelling(approver_name, filter.tools or (), router_tools, toolsets)

    for member in agents:
        if not _covers_agent(filter, member, is_primary=member is agent):
            continue
        for tool in sorted(filter.tools or ()):
            if find_unasked_tools(tool, member.get("tools") or (), router_tools, trusts_auto=trusts_auto):
                frequency = "never" if trusts_auto else "not always"
                raise WiringError(
                    f"The approver {approver_name} would {frequency} be consulted: the agent {member.get('name')!r} "
                    f"runs {tool!r} without asking. Set that tool's permission_policy to "
                    "{'type': 'always_ask'} in the agent's `tools`, or limit the approver with agent=."
                )


def is_shadowed(later: Filter, earlier: Filter) -> bool:
    """Whether `earlier` matches every call that `later` does."""
    name_filters = (later.threads, earlier.threads), (later.agents, earlier.agents), (later.tools, earlier.tools)
    return (
        earlier.when in (None, later.when)
        and earlier.runs in (None, later.runs)
        and all(outer is None or (inner is not None and inner <= outer) for inner, outer in name_filters)
    )


def _check_tool_spelling(
    approver_name: str, names: Collection[str], router_tools: Collection[str], toolsets: Sequence[JsonObject]
) -> None:
    custom_tools = [toolset["name"] for toolset in toolsets if toolset.get("type") == "custom"]
    mcp_toolsets = [toolset for toolset in toolsets if toolset.get("type") == "mcp_toolset"]
    servers = [str(toolset.get("mcp_server_name")) for toolset in mcp_toolsets]
    known_names = [*router_tools, *custom_tools, *BUILT_IN_TOOLS]
    for name in sorted(set(names).difference(known_names)):
        if name.startswith("mcp__"):
            if not any(name.startswith(f"mcp__{server}__") for server in servers):
                _check_spelling(approver_name, "MCP server", [name.split("__")[1]], servers)
        elif not mcp_toolsets:
            _check_spelling(approver_name, "tool", [name], known_names)
        elif not any(find_config(toolset, name) for toolset in mcp_toolsets):
            # It may be an MCP tool, but if it is a misspelling then the router's tool would run unapproved.
            _check_spelling(
                approver_name, "tool", [name], [*router_tools], " For an MCP tool, write mcp__server__tool."
            )


def _check_spelling(
    approver_name: str, parameter: str, names: Collection[str], known_names: Sequence[str], advice: str = ""
) -> None:
    """One router can serve agents with different tools and rosters, so only a near match is an error."""
    lowercase_names = [name.lower() for name in known_names]
    for name in names:
        if name not in known_names and difflib.get_close_matches(
            name.lower(), lowercase_names, cutoff=_MISSPELLING_SIMILARITY
        ):
            raise WiringError(
                f"The approver {approver_name} has {parameter}={name!r}, which this session does not have."
                f"{format_suggestion(name.lower(), known_names)} It has {', '.join(sorted(set(known_names)))}.{advice}"
            )


def _covers_agent(filter: Filter, member: JsonObject, *, is_primary: bool) -> bool:
    if filter.agents is not None and member.get("name") not in filter.agents:
        return False
    if is_primary and filter.runs:
        return False
    return filter.threads is None or ("primary" if is_primary else "children") in filter.threads


def may_cover_session_tools(filter: Filter, agent: JsonObject) -> bool:
    """Whether `filter` may match an agent that has the session's tools: the primary, a copy of it or an inline one."""
    subagents = list(iter_subagents(agent))
    has_copy = any(member.get("id") == agent["id"] for member in subagents)
    if _covers_agent(filter, agent, is_primary=True) or (has_copy and _covers_agent(filter, agent, is_primary=False)):
        return True
    predefined_names = {member.get("name") for member in subagents}
    may_name_inline = filter.agents is None or not filter.agents <= predefined_names
    return _defines_inline_agents(agent) and may_name_inline and filter.threads != frozenset({"primary"})


def find_unasked_tools(
    tool: str, toolsets: Sequence[JsonObject], router_tools: Collection[str], *, trusts_auto: bool
) -> list[tuple[JsonObject, str]]:
    """Return each toolset that allows `tool` without asking, with the tool's name in it."""
    policies = ("always_allow",) if trusts_auto else ("always_allow", "auto")
    is_custom = tool in router_tools
    unasked: list[tuple[JsonObject, str]] = []
    candidate_servers: list[tuple[JsonObject, bool]] = []
    for toolset in toolsets:
        toolset_type = str(toolset.get("type"))
        if toolset_type == "custom" and toolset.get("name") == tool:
            is_custom = True
            # The router consults the approver itself before it runs one of its own tools.
            if tool not in router_tools and _resolve_policy([toolset], "always_allow") in policies:
                unasked.append((toolset, tool))
        elif toolset_type.startswith("agent_toolset") and (tool in BUILT_IN_TOOLS or find_config(toolset, tool)):
            if _resolve_policy(_get_config_layers(toolset, tool), "always_allow") in policies:
                unasked.append((toolset, tool))
        elif toolset_type == "mcp_toolset" and tool not in BUILT_IN_TOOLS:
            short_name = tool.removeprefix(f"mcp__{toolset.get('mcp_server_name')}__")
            is_allowed = _resolve_policy(_get_config_layers(toolset, short_name), "always_ask") in policies
            if is_allowed and (short_name != tool or find_config(toolset, tool)):
                unasked.append((toolset, short_name))
            elif not tool.startswith("mcp__"):
                candidate_servers.append((toolset, is_allowed))
    # A bare name may belong to any MCP server, so it is unreachable only if none of them asks.
    if not is_custom and all(is_allowed for _, is_allowed in candidate_servers):
        unasked += [(toolset, tool) for toolset, _ in candidate_servers]
    return unasked


def find_config(toolset: JsonObject, tool: str) -> JsonObject:
    return next((config for config in toolset.get("configs") or () if config.get("name") == tool), {})


def _get_config_layers(toolset: JsonObject, tool: str) -> list[JsonObject]:
    return [toolset.get("default_config") or {}, find_config(toolset, tool)]


def _resolve_policy(config_layers: list[JsonObject], default_policy: str) -> str | None:
    """Return the type of a tool's permission policy, or None if the tool is disabled."""
    config = {key: value for layer in config_layers for key, value in layer.items() if value is not None}
    return config.get("permission_policy", {}).get("type", default_policy) if config.get("enabled", True) else None


def iter_subagents(agent: JsonObject) -> Iterator[JsonObject]:
    yield from (agent.get("multiagent") or {}).get("agents") or ()
    for roster in _get_rosters(agent):
        yield from roster.get("predefined_agents") or ()


def _defines_inline_agents(agent: JsonObject) -> bool:
    return any((roster.get("inline_agents") or {}).get("type") == "enabled" for roster in _get_rosters(agent))


def _get_rosters(agent: JsonObject) -> list[JsonObject]:
    multiagent = agent.get("multiagent") or {}
    return [multiagent.get(part) or {} for part in ("subagents", "workflows")]
