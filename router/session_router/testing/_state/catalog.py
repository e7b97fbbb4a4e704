"""Agents and environments, with the defaults that the service fills in."""

import re
from collections.abc import Collection
from typing import Any

from .protocol import HttpError, JsonObject, reject_malformed_input, require
from .runtime import SimRuntime

DEFAULT_MODEL = "claude-sonnet-5"
PACKAGE_MANAGERS = ("apt", "cargo", "gem", "go", "npm", "pip")
_OVERRIDABLE_FIELDS = ("model", "system", "tools", "mcp_servers", "skills")
_EDITABLE_FIELDS = (*_OVERRIDABLE_FIELDS, "name", "description", "execution_identity")
RESTRICTING_FIELDS = frozenset({"tools", "multiagent"})
"""The fields of an agent that restrict its script."""
_MAX_TOOLS = 256
_MAX_MCP_SERVERS = 20
_MAX_ROSTER_SIZE = 20
_MAX_SYSTEM_LENGTH = 100_000
_TOOLSET_POLICIES = {"agent_toolset_20260401": "always_allow", "mcp_toolset": "always_ask"}
_AGENT_DEFAULTS: JsonObject = {
    "description": None,
    "system": None,
    "model": {"id": DEFAULT_MODEL},
    "tools": [],
    "mcp_servers": [],
    "skills": [],
    "execution_identity": {"type": "service_account"},
}
DEFAULT_ADVISOR: JsonObject = {"type": "advisor", "model": "claude-opus-5"}


def build_inline_agent(name: str) -> JsonObject:
    return {**_AGENT_DEFAULTS, "type": "inline", "name": name}


def build_thread_agent(agent: JsonObject) -> JsonObject:
    return {key: agent[key] for key in (*_AGENT_DEFAULTS, "type", "id", "name", "version")}


@reject_malformed_input()
def patch_metadata(metadata: JsonObject, patch: JsonObject | None) -> JsonObject:
    patched = _drop_nulls(metadata | (patch or {}))
    is_within_limits = all(
        len(key) <= 64 and isinstance(value, str) and len(value) <= 512 for key, value in patched.items()
    )
    require(
        is_within_limits and len(patched) <= 16,
        "metadata must have at most 16 keys of at most 64 characters, with values of at most 512",
    )
    return patched


@reject_malformed_input()
def apply_agent_changes(agent: JsonObject, changes: JsonObject, allowed_fields: tuple[str, ...]) -> JsonObject:
    agent = agent | {key: changes[key] for key in allowed_fields if key in changes}
    model: JsonObject = {"id": agent["model"]} if isinstance(agent["model"], str) else _drop_nulls(agent["model"])
    if isinstance(model.get("effort"), str):
        model["effort"] = {"type": model["effort"]}
    agent |= {
        "model": model,
        "description": agent["description"] or None,
        "system": agent["system"] or None,
        "execution_identity": agent["execution_identity"] or _AGENT_DEFAULTS["execution_identity"],
        "tools": [_apply_tool_defaults(tool) for tool in agent["tools"] or ()],
        "mcp_servers": agent["mcp_servers"] or [],
        "skills": [{"version": "latest"} | _drop_nulls(skill) for skill in agent["skills"] or ()],
    }
    _validate_agent(agent)
    return agent


def find_tool_config(agent: JsonObject, name: str, *, is_custom: bool, server: str | None) -> JsonObject | None:
    """The definition of a custom tool, or the configuration that a toolset gives a built-in or MCP tool."""
    tools: list[JsonObject] = agent["tools"]
    for tool in tools:
        if is_custom and tool.get("name") == name:
            return tool
        if not is_custom and "configs" in tool and tool.get("mcp_server_name") == server:
            config: JsonObject = next(
                (entry for entry in tool["configs"] if entry["name"] == name), tool["default_config"]
            )
            return config
    return None


def list_roster_agents(multiagent: JsonObject | None) -> list[JsonObject]:
    """The predefined agents in all rosters of a resolved `multiagent` setting."""
    multiagent = multiagent or {}
    rosters = [multiagent.get(key, {}).get("predefined_agents", ()) for key in ("subagents", "workflows")]
    return [entry for roster in (multiagent.get("agents", ()), *rosters) for entry in roster if "id" in entry]


def _validate_agent(agent: JsonObject) -> None:
    require(agent["name"] and agent["model"]["id"], "name and model must not be empty")
    require(
        len(agent["system"] or "") <= _MAX_SYSTEM_LENGTH, f"system must have at most {_MAX_SYSTEM_LENGTH} characters"
    )
    tool_names = [tool["name"] for tool in agent["tools"] if tool["type"] == "custom"]
    require(len(set(tool_names)) == len(tool_names), "custom tool names must be unique")
    are_valid = all(re.fullmatch(r"[\w-]{1,128}", name, re.ASCII) for name in tool_names)
    require(are_valid, "a custom tool name must be 1 to 128 letters, digits, underscores or hyphens")
    server_names = {server["name"] for server in agent["mcp_servers"]}
    require(len(server_names) == len(agent["mcp_servers"]), "names in mcp_servers must be unique")
    require(_get_toolset_servers(agent) <= server_names, "each mcp_server_name must be a name in mcp_servers")


def _validate_stored_agent(agent: JsonObject) -> None:
    """The rules that are documented for creating and updating an agent, but not for a session's overrides."""
    require(len(agent["tools"]) <= _MAX_TOOLS, f"tools must have at most {_MAX_TOOLS} items")
    server_count = len(agent["mcp_servers"])
    require(server_count <= _MAX_MCP_SERVERS, f"mcp_servers must have at most {_MAX_MCP_SERVERS} items")
    require(server_count == len(_get_toolset_servers(agent)), "each item of mcp_servers needs an mcp_toolset in tools")


def _get_toolset_servers(agent: JsonObject) -> set[str]:
    return {tool["mcp_server_name"] for tool in agent["tools"] if tool["type"] == "mcp_toolset"}


def _merge_multiagent(stored: Any, update: Any) -> Any:
    """An update merges into a stored object of the same `type`, level by level, and replaces anything else."""
    if isinstance(stored, dict) and isinstance(update, dict) and stored["type"] == update["type"]:
        return stored | {key: _merge_multiagent(stored.get(key), value) for key, value in update.items()}
    return update


def _drop_nulls(fields: JsonObject | None) -> JsonObject:
    return {key: value for key, value in (fields or {}).items() if value is not None}


def _apply_tool_defaults(tool: JsonObject) -> JsonObject:
    if tool["type"] == "custom":
        return tool
    default = {"enabled": True, "permission_policy": {"type": _TOOLSET_POLICIES[tool["type"]]}}
    default |= _drop_nulls(tool.get("default_config"))
    configs = [default | _drop_nulls(config) for config in tool.get("configs") or ()]
    if tool["type"] != "mcp_toolset":
        configs = [config | {"type": config["name"]} for config in configs]
    return tool | {"default_config": default, "configs": configs}


class Catalog:
    """Stores the agents, with all their versions, and the environments."""

    def __init__(self, runtime: SimRuntime) -> None:
        self._runtime = runtime
        self._agents: dict[str, list[JsonObject]] = {}
        self._environments: dict[str, JsonObject] = {}
        self._unspecified_fields: dict[tuple[str, int], set[str]] = {}

    @reject_malformed_input()
    def create_agent(self, body: JsonObject, unspecified_fields: Collection[str] = ()) -> JsonObject:
        defaults = {**_AGENT_DEFAULTS, **self._create_record("agent", "agent"), "version": 0, "multiagent": None}
        return self._add_version(defaults, body, unspecified_fields)

    @reject_malformed_input()
    def update_agent(self, agent_id: str, body: JsonObject) -> JsonObject:
        agent = self.get_agent(agent_id)
        require(body.get("version", 1) >= 1, "version must be at least 1")
        require(body.get("version") in (None, agent["version"]), "the agent has a newer version", 409)
        return self._add_version(agent, body, self._unspecified_fields[agent_id, agent["version"]])

    def get_unspecified_fields(self, snapshot: JsonObject) -> dict[str, set[str]]:
        """For a session's agent and its predefined agents, by id: the restricting fields that were never defined."""
        agents = [snapshot, *list_roster_agents(snapshot["multiagent"])]
        return {agent["id"]: set(self._unspecified_fields[agent["id"], agent["version"]]) for agent in agents}

    def get_agent(self, agent_id: str, version: int | None = None) -> JsonObject:
        require(version is None or version >= 1, "version must be at least 1")
        versions = self._agents.get(agent_id, [])
        require(0 < (version or len(versions)) <= len(versions), f"no agent {agent_id} at that version", 404)
        return versions[(version or 0) - 1]

    def build_snapshot(self, reference: Any) -> JsonObject:
        """Resolve an agent reference, with its overrides, to the `agent` field of a session."""
        agent = self._resolve_reference(reference)
        if isinstance(reference, dict) and reference["type"] == "agent_with_overrides":
            agent = apply_agent_changes(agent, reference, _OVERRIDABLE_FIELDS)
            clears_tools = "tools" in reference and not agent["tools"]
            require(not (clears_tools and agent["skills"]), "tools cannot be cleared while the agent has skills")
        return build_thread_agent(agent) | {
            "multiagent": self._resolve_multiagent(agent["multiagent"], agent, expand=True)
        }

    @reject_malformed_input()
    def create_environment(self, body: JsonObject) -> JsonObject:
        require(body.get("name"), "an environment needs a name")
        require(body.get("scope") != "account", "an API organization supports only the scope organization")
        config = _drop_nulls(body.get("config")) or {"type": "cloud"}
        if config["type"] == "cloud":
            network = _drop_nulls(config.get("networking")) or {"type": "unrestricted"}
            if network["type"] == "limited":
                network = {
                    "allow_mcp_servers": False,
                    "allow_package_managers": False,
                    "allowed_hosts": [],
                } | network
            packages: JsonObject = {manager: [] for manager in PACKAGE_MANAGERS}
            config |= {"networking": network, "packages": packages | _drop_nulls(config.get("packages"))}
        environment: JsonObject = self._create_record("environment", "env") | {
            "name": body["name"],
            "description": body.get("description"),
            "metadata": patch_metadata({}, body.get("metadata")),
            "config": config,
            "scope": "organization",
        }
        self._environments[environment["id"]] = environment
        return environment

    def get_environment(self, environment_id: str) -> JsonObject:
        if environment_id not in self._environments:
            raise HttpError(f"no environment {environment_id}", 404)
        return self._environments[environment_id]

    def _create_record(self, type_name: str, prefix: str) -> JsonObject:
        now = self._runtime.generate_timestamp()
        times = {"created_at": now, "updated_at": now, "archived_at": None}
        return {"type": type_name, "id": self._runtime.generate_id(prefix), "metadata": {}, **times}

    def _add_version(
        self, previous: JsonObject, changes: JsonObject, unspecified_fields: Collection[str]
    ) -> JsonObject:
        agent: JsonObject = apply_agent_changes(previous, changes, _EDITABLE_FIELDS) | {
            "version": previous["version"] + 1,
            "metadata": patch_metadata(previous["metadata"], changes.get("metadata")),
            "updated_at": self._runtime.generate_timestamp(),
        }
        _validate_stored_agent(agent)
        multiagent = _merge_multiagent(previous["multiagent"], changes.get("multiagent", previous["multiagent"]))
        agent["multiagent"] = self._resolve_multiagent(multiagent, agent, expand=False)
        self._unspecified_fields[agent["id"], agent["version"]] = {*unspecified_fields} - changes.keys()
        self._agents.setdefault(agent["id"], []).append(agent)
        return agent

    def _resolve_reference(self, reference: Any) -> JsonObject:
        if isinstance(reference, str):
            return self.get_agent(reference)
        return self.get_agent(reference["id"], reference.get("version"))

    def _resolve_multiagent(
        self, multiagent: JsonObject | None, owner: JsonObject, *, expand: bool
    ) -> JsonObject | None:
        """Resolve each member of `multiagent` to a versioned reference, or with `expand` to its full definition."""

        def resolve_member(reference: Any) -> JsonObject:
            type_name = None if isinstance(reference, str) else reference["type"]
            if type_name == "advisor":
                return dict(reference)
            # A stored `self` is a reference to the owner's id.
            is_self = type_name == "self" or (type_name == "agent" and reference["id"] == owner["id"])
            agent = owner if is_self else self._resolve_reference(reference)
            is_nested = not is_self and agent["multiagent"] and multiagent and multiagent["type"] == "coordinator"
            require(not is_nested, "an agent in a coordinator's roster must not have multiagent")
            return build_thread_agent(agent) if expand else {key: agent[key] for key in ("type", "id", "version")}

        def resolve_members(references: list[Any], *, min_count: int) -> list[JsonObject]:
            is_within_limit = min_count <= len(references) <= _MAX_ROSTER_SIZE
            require(is_within_limit, f"this multiagent roster must have {min_count} to {_MAX_ROSTER_SIZE} agents")
            members = [resolve_member(reference) for reference in references]
            require(len({entry.get("id") for entry in members}) == len(members), "a roster's agents must be distinct")
            return members

        def resolve_roster(setting: JsonObject | None) -> JsonObject:
            setting = {"type": "enabled"} | _drop_nulls(setting)
            if setting["type"] == "disabled":
                return setting
            setting.setdefault("inline_agents", {"type": "enabled"})
            min_count = 1 if setting["inline_agents"]["type"] == "disabled" else 0
            members = resolve_members(setting.get("predefined_agents", []), min_count=min_count)
            return setting | {"predefined_agents": members}

        if not multiagent:
            return None
        if multiagent["type"] == "coordinator":
            return multiagent | {"agents": resolve_members(multiagent["agents"], min_count=1)}
        rosters = {key: resolve_roster(multiagent.get(key)) for key in ("subagents", "workflows")}
        return multiagent | rosters | {"advisor": multiagent.get("advisor") or {"type": "disabled"}}
