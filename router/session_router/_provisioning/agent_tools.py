"""Adds a router's tools to an agent's, and the permission policies that its approvers require."""

import itertools
from typing import Any

from .._handler_api.content import JsonObject
from .._handler_api.filters import BUILT_IN_TOOLS
from .._handler_api.reachability import find_config, find_unasked_tools, may_cover_session_tools
from .._handler_api.routes import Routes
from ..errors import WiringError

_MAX_TOOLS = 256
_POLICIES_BY_STRICTNESS = ("always_allow", "auto", "always_ask")


def convert_to_params(tool: JsonObject) -> JsonObject:
    """Return a copy of a tool as a request takes it. A response has nulls in fields where a request allows none."""
    return {
        key: _drop_null_fields(value) if key == "input_schema" else _drop_nulls(value)
        for key, value in _drop_null_fields(tool).items()
    }


def add_custom_tools(agent: JsonObject, definitions: list[JsonObject]) -> None:
    """Add `definitions` to the agent's tools. One that the agent already has keeps the stricter permission policy."""
    tools: list[JsonObject] = agent["tools"]
    indexes = {tool["name"]: index for index, tool in enumerate(tools) if tool.get("type") == "custom"}
    builtin_names = {name for tool in tools if _is_builtin_toolset(tool) for name in _list_enabled_names(tool)}
    for definition in definitions:
        name = definition["name"]
        index = indexes.get(name)
        if name in builtin_names or (index is not None and not _is_same_tool(tools[index], definition)):
            other = "a built-in tool" if name in builtin_names else "a custom tool with another description and schema"
            raise WiringError(
                f"The router's tool {name!r} clashes with {other} of the agent {agent.get('name')!r}. Rename the "
                "router's with @router.tool(name=...), or remove the agent's: each session gets the router's tools."
            )
        if index is None:
            tools.append(definition)
        elif _get_strictness(tools[index]) > _get_strictness(definition):
            tools[index] = definition | {"permission_policy": tools[index]["permission_policy"]}
        else:
            tools[index] = definition


def require_confirmations(agent: JsonObject, routes: Routes) -> None:
    """Make the server ask for each tool that an approver names, if it could otherwise allow a call by itself."""
    custom_tools = [tool for tool in agent["tools"] if tool["type"] == "custom"]
    # One toolset at a time, because a bare name must be guarded on each MCP server, even if another one asks.
    groups = [[tool, *custom_tools] for tool in agent["tools"] if tool["type"] != "custom"] or [custom_tools]
    for approver in routes.approvers:
        if not may_cover_session_tools(approver.filter, agent):
            continue
        for tool_name, group in itertools.product(sorted(approver.filter.tools or ()), groups):
            for toolset, name in find_unasked_tools(tool_name, group, routes.tools, trusts_auto=False):
                _check_can_be_allowed(toolset, name, routes)
                config = toolset if toolset["type"] == "custom" else _ensure_config(toolset, name)
                config["permission_policy"] = {"type": "always_ask"}


def check_tool_count(agent: JsonObject) -> None:
    """The tools that an MCP server has beyond its `configs` are unknown, and are not counted."""
    tool_count = sum(1 if tool.get("type") == "custom" else len(_list_enabled_names(tool)) for tool in agent["tools"])
    if tool_count > _MAX_TOOLS:
        raise WiringError(
            f"The router and the agent {agent.get('name')!r} have {tool_count} tools together. The limit is "
            f"{_MAX_TOOLS}. Remove some, or move them to a subagent."
        )


def _check_can_be_allowed(toolset: JsonObject, name: str, routes: Routes) -> None:
    """A call that asks is denied unless an approver allows it, so a quota alone would disable its tool."""
    full_name = f"mcp__{toolset['mcp_server_name']}__{name}" if toolset["type"] == "mcp_toolset" else name
    if all(approver.restrict_only for approver in routes.approvers if approver.filter.matches_tool(name, full_name)):
        raise WiringError(
            f"Every call of {full_name!r} would be denied: it must ask for a quota or a restrict_only approver, and "
            f"nothing can allow it. Add a policy, or an approver with tool={full_name!r} that returns Allow()."
        )


def _is_same_tool(stored: JsonObject, definition: JsonObject) -> bool:
    """Whether `stored` is a copy of `definition`, possibly from before a change, and not a tool of another client."""
    return any(stored.get(field) == definition[field] for field in ("description", "input_schema"))


def _is_builtin_toolset(tool: JsonObject) -> bool:
    return str(tool.get("type")).startswith("agent_toolset")


def _list_enabled_names(toolset: JsonObject) -> list[str]:
    default = (toolset.get("default_config") or {}).get("enabled", True)
    enabled = dict.fromkeys(BUILT_IN_TOOLS if _is_builtin_toolset(toolset) else (), default)
    enabled |= {config["name"]: config.get("enabled", default) for config in toolset.get("configs") or ()}
    return [name for name, is_enabled in enabled.items() if is_enabled]


def _ensure_config(toolset: JsonObject, name: str) -> JsonObject:
    if not find_config(toolset, name):
        toolset.setdefault("configs", []).append({"name": name})
    return find_config(toolset, name)


def _get_strictness(tool: JsonObject) -> int:
    """A policy that is newer than this library counts as the strictest, so that it is kept."""
    policy = tool.get("permission_policy", {}).get("type", "always_allow")
    return _POLICIES_BY_STRICTNESS.index(policy) if policy in _POLICIES_BY_STRICTNESS else len(_POLICIES_BY_STRICTNESS)


def _drop_null_fields(fields: JsonObject) -> JsonObject:
    return {key: value for key, value in fields.items() if value is not None}


def _drop_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _drop_nulls(item) for key, item in _drop_null_fields(value).items()}
    return [_drop_nulls(item) for item in value] if isinstance(value, list) else value
