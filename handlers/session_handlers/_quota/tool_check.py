"""Checks that a quota's tool exists, and that the router sees each of its calls."""

import difflib
from collections.abc import Iterator
from typing import Any

from session_router import ConfigurationError, Context

from .._policy.agents import JsonObject, iter_agents
from .._policy.tools import BUILTIN_MAIN_FIELDS


def check_tool(tool: str, sum_field: str | None, ctx: Context) -> None:
    if (schema := ctx.get_input_schema(tool)) is not None:
        _check_field(tool, sum_field, schema)
        return
    agents = iter_agents(ctx.session.agent) if ctx.session else ()
    toolsets = [toolset for agent in agents for toolset in agent.get("tools") or ()]
    permissions = {permission for toolset in toolsets for permission in _iter_permissions(tool, toolset)}
    if not permissions:
        raise ConfigurationError(
            f"The quota names the tool {tool!r}, which neither the router nor the agent has. "
            "Use a name such as 'refund', 'bash' or 'mcp__server__tool'."
        )
    if permissions != {"always_ask"}:
        raise ConfigurationError(
            f"The quota on {tool!r} cannot be enforced, because the server may run that tool without asking. "
            "Set its permission_policy to {'type': 'always_ask'} in the agent's `tools`."
        )


def _check_field(tool: str, sum_field: str | None, schema: dict[str, Any]) -> None:
    names = schema.get("properties")
    if sum_field and names and sum_field not in names and sum_field.partition(".")[0] not in names:
        suggestion = "".join(f" Did you mean {name!r}?" for name in difflib.get_close_matches(sum_field, names, n=1))
        raise ConfigurationError(f"The quota has sum_field={sum_field!r}, which {tool!r} does not take.{suggestion}")


def _iter_permissions(tool: str, toolset: JsonObject) -> Iterator[str]:
    """Yield the permission policy of `tool`, if `toolset` has it."""
    toolset_type = str(toolset.get("type"))
    mcp_prefix = f"mcp__{toolset.get('mcp_server_name')}__"
    is_mcp = toolset_type == "mcp_toolset" and tool.startswith(mcp_prefix)
    if toolset_type == "custom" and toolset.get("name") == tool:
        layers = [toolset]
    elif is_mcp or (toolset_type.startswith("agent_toolset") and tool in BUILTIN_MAIN_FIELDS):
        configs = [config for config in toolset.get("configs") or () if config["name"] == tool.removeprefix(mcp_prefix)]
        layers = [toolset.get("default_config") or {}, *configs]
    else:
        return
    config = {key: value for layer in layers for key, value in layer.items() if value is not None}
    if config.get("enabled", True):
        yield config.get("permission_policy", {}).get("type", "always_ask" if is_mcp else "always_allow")
