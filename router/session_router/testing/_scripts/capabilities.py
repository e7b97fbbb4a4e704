"""Restricts a script to what its agent's definition allows."""

from typing import Literal

from .._state.catalog import DEFAULT_ADVISOR, build_inline_agent, find_tool_config, list_roster_agents
from .._state.protocol import JsonObject
from .._state.session import SimSession
from .._state.threads import SimThread


def resolve_permission(
    session: SimSession, thread: SimThread, name: str, *, is_custom: bool, server: str | None
) -> str:
    """The `evaluated_permission` of a call. Raises RuntimeError if the thread's agent does not have the tool."""
    agent = session.fields["agent"]
    # Inline agents and copies of the primary agent use the session's tools. A predefined agent has its own.
    if thread.agent.get("id", agent["id"]) != agent["id"]:
        agent = thread.agent
    config = find_tool_config(agent, name, is_custom=is_custom, server=server)
    if session.is_specified(agent, "tools") and not (config and config.get("enabled", True)):
        if is_custom:
            fix = "Add its definition to `tools`, for example from router.tool_definitions()"
        elif config:
            fix = "Its toolset has `enabled` false for it. Enable it"
        elif server:
            fix = f"Add an mcp_toolset with mcp_server_name {server!r} to `tools`"
        else:
            fix = 'Add {"type": "agent_toolset_20260401"} to `tools`'
        raise RuntimeError(f"The script calls the tool {name!r}, which the agent {agent['name']!r} cannot use. {fix}.")
    policy = (config or {}).get("permission_policy") or {"type": "always_ask" if server else "always_allow"}
    return "allow" if policy["type"] == "always_allow" else "ask"


def get_roster(session: SimSession, feature: Literal["subagents", "workflows"]) -> JsonObject | None:
    """The enabled `multiagent` member, or None if `multiagent` is unspecified. Raises RuntimeError if disabled."""
    agent = session.fields["agent"]
    multiagent = agent["multiagent"] or {}
    roster: JsonObject = multiagent.get(feature) or {"type": "disabled"}
    if feature == "subagents" and multiagent.get("type") == "coordinator":
        return {"predefined_agents": list_roster_agents(multiagent), "inline_agents": {"type": "disabled"}}
    if roster["type"] == "enabled":
        return roster
    if not session.is_specified(agent, "multiagent"):
        return None
    raise RuntimeError(
        f"The script starts {feature}, but `multiagent` of the agent {agent['name']!r} does not enable them. "
        f'Create the agent with multiagent={{"type": "multiagent_20261001"}}.'
    )


def resolve_child_agent(session: SimSession, feature: Literal["subagents", "workflows"], name: str) -> JsonObject:
    """The predefined agent with this name, or else an inline agent. Raises RuntimeError if neither is allowed."""
    agent = session.fields["agent"]
    if roster := get_roster(session, feature):
        predefined_agents: dict[str, JsonObject] = {member["name"]: member for member in roster["predefined_agents"]}
        if name in predefined_agents:
            return predefined_agents[name]
        if roster["inline_agents"]["type"] == "disabled" and session.is_specified(agent, "multiagent"):
            raise RuntimeError(
                f"The script starts the agent {name!r}, but `multiagent` of the agent {agent['name']!r} allows only "
                f"{list(predefined_agents)} for {feature}. Use one of those names, or add the agent to `multiagent`."
            )
    return build_inline_agent(name) | {key: agent[key] for key in ("model", "tools", "mcp_servers", "skills")}


def resolve_advisor(session: SimSession) -> JsonObject:
    """The agent of an advisor thread. Raises RuntimeError if the session's agent has no advisor."""
    agent = session.fields["agent"]
    multiagent = agent["multiagent"] or {}
    for entry in [*multiagent.get("agents", ()), multiagent.get("advisor")]:
        if entry and entry["type"] in ("advisor", "enabled"):
            return DEFAULT_ADVISOR | {"model": entry["model"]}
    if session.is_specified(agent, "multiagent"):
        raise RuntimeError(
            f"The script consults the advisor, but the agent {agent['name']!r} has none. Add one to its `multiagent`."
        )
    return DEFAULT_ADVISOR
