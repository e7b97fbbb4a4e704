"""The fields of a request other than `messages`.

A thread accepts `system` and `tools` only when it is created, and requires the fixed fields to stay the same.
"""

from functools import cached_property

import msgspec

from .._core.digest import compute_sha256
from .._handler_api.content import JsonObject
from .._handler_api.routes import Routes
from . import breakpoints

_FIXED_FIELDS = ("model", "tool_choice", "thinking", "output_config", "context_management", "cache_control")
_ALWAYS_ALLOW = {"permission_policy": {"type": "always_allow"}}


class RequestSettings:
    """Computed once from the request fields and the router's tools, and replaced when either changes."""

    def __init__(self, fields: JsonObject, routes: Routes) -> None:
        self.fields = fields
        self.routes = routes
        self._common_fields: JsonObject = msgspec.json.decode(msgspec.json.encode(fields)) | {"stream": True}
        self.betas: tuple[str, ...] = tuple(self._common_fields.pop("betas", ()))
        explicit_tools = self._common_fields.pop("tools", [])
        explicit_tool_names = {tool.get("name") for tool in explicit_tools}
        registered_tools = [
            handler.tool.build_messages_definition()
            for name, handler in routes.tools.items()
            if name not in explicit_tool_names
        ]
        create_fields = {"tools": registered_tools + explicit_tools, "system": self._common_fields.pop("system", None)}
        self._create_fields: JsonObject = {name: value for name, value in create_fields.items() if value}

        self.max_message_breakpoints = breakpoints.MAX_BREAKPOINTS - (breakpoints.BREAKPOINT_KEY in fields)
        """How many cache breakpoints remain for the messages."""
        self.max_message_breakpoints -= breakpoints.trim_breakpoints(
            list(self._create_fields.values()), self.max_message_breakpoints
        )
        self.fingerprint = compute_sha256(self._create_fields, self._get_fixed_values())
        """A thread can be continued only while this stays the same."""
        unmarked_fields = msgspec.to_builtins(list(self._create_fields.values()))
        breakpoints.trim_breakpoints(unmarked_fields, 0)
        self.prefix_hash = compute_sha256(unmarked_fields)

    @cached_property
    def unforced_settings(self) -> RequestSettings:
        """These settings with a forced `tool_choice` changed to `auto`, so that the model can end its turn."""
        choice = self.fields.get("tool_choice")
        if not (isinstance(choice, dict) and choice.get("type") in ("tool", "any")):
            return self
        auto_choice = {name: value for name, value in choice.items() if name != "name"} | {"type": "auto"}
        return RequestSettings(self.fields | {"tool_choice": auto_choice}, self.routes)

    @property
    def agent_definition(self) -> JsonObject:
        """The settings as an agent definition, for agent checks. Server tools run without approval."""
        tools: list[JsonObject] = [handler.tool.build_definition() for handler in self.routes.tools.values()]
        toolsets: dict[str, JsonObject] = {server["name"]: {} for server in self.fields.get("mcp_servers", ())}
        server_tools = []
        for tool in self.fields.get("tools", ()):
            if tool.get("type") == "mcp_toolset":
                toolsets[tool["mcp_server_name"]] = tool
            elif tool.get("type", "custom") != "custom" and tool.get("name") not in self.routes.tools:
                server_tools.append({"name": tool.get("name", tool["type"]), "enabled": True, **_ALWAYS_ALLOW})
        if server_tools:
            tools.append(
                {"type": "agent_toolset_20260401", "default_config": {"enabled": False}, "configs": server_tools}
            )
        for server, toolset in toolsets.items():
            configs = [{"name": name, **config} for name, config in (toolset.get("configs") or {}).items()]
            default_config = (toolset.get("default_config") or {}) | _ALWAYS_ALLOW
            tools.append(
                {"type": "mcp_toolset", "mcp_server_name": server, "default_config": default_config, "configs": configs}
            )
        return {
            "name": None,
            "model": {"id": self.fields["model"]},
            "system": self.fields.get("system"),
            "tools": tools,
        }

    def build_body(self, *, is_create: bool, container_id: str | None) -> JsonObject:
        body = self._common_fields | self._create_fields if is_create else self._common_fields.copy()
        configured = body.get("container")
        if container_id and not isinstance(configured, str):
            body["container"] = {"id": container_id} | configured if configured else container_id
        return body

    def _get_fixed_values(self) -> list[object]:
        fields = self._common_fields
        container = fields.get("container")
        return [
            [fields.get(name) for name in _FIXED_FIELDS],
            [server | {"authorization_token": None} for server in fields.get("mcp_servers", ())],
            container.get("skills") if isinstance(container, dict) else None,
            sorted(set(self.betas)),
            "fallbacks" in fields,
        ]
