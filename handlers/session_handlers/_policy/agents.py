"""Reads the subagents from an agent's configuration."""

from collections.abc import Iterator
from typing import Any

type JsonObject = dict[str, Any]


def iter_agents(agent: JsonObject) -> Iterator[JsonObject]:
    """Yield `agent` and each agent that its `multiagent` configuration lists."""
    yield agent
    yield from (agent.get("multiagent") or {}).get("agents") or ()
    for roster in _list_rosters(agent):
        yield from roster.get("predefined_agents") or ()


def allows_inline_agents(agent: JsonObject) -> bool:
    """Whether `agent` may define subagents at run time. The configuration does not list those."""
    return any((roster.get("inline_agents") or {}).get("type") == "enabled" for roster in _list_rosters(agent))


def _list_rosters(agent: JsonObject) -> list[JsonObject]:
    multiagent = agent.get("multiagent") or {}
    return [multiagent.get(key) or {} for key in ("subagents", "workflows")]
