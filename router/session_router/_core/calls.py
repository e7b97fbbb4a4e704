"""A tool call, as passed to approvers and tools."""

from decimal import Decimal
from typing import Any, Literal

import msgspec
from attrs import Factory, evolve, field, frozen

from .. import events

type CallKind = Literal["builtin", "mcp", "custom"]

_MAX_EXPANDED_EXPONENT = 100

CALL_KIND_BY_EVENT_TYPE: dict[str, CallKind] = {
    events.AgentToolUse.type: "builtin",
    events.AgentMCPToolUse.type: "mcp",
    events.AgentCustomToolUse.type: "custom",
}


@frozen(kw_only=True)
class Call:
    """An agent's request to use a tool."""

    id: str
    """The id of the tool use event."""
    name: str
    """The tool's name, without an MCP server prefix."""
    input: dict[str, Any] = field(repr=False, hash=False)
    """The tool's arguments, as decoded JSON."""
    kind: CallKind = "custom"
    """`builtin`, `mcp` or `custom`."""
    server: str | None = None
    """The MCP server's name, or None if `kind` is not `mcp`."""
    permission: str | None = None
    """The server's `evaluated_permission`: `allow`, `ask` or `deny`. None in older sessions."""
    evaluation: dict[str, Any] | None = field(default=None, repr=False, hash=False)
    """The server's details of the permission evaluation, if any."""
    thread_id: str = ""
    """The id of the thread that made the call."""
    malformed: bool = False
    """Whether the event could not be decoded. If so, `input` is empty and the call is never allowed or run."""
    idempotency_key: str = field(default=Factory(lambda call: call.id, takes_self=True), repr=False)
    """Stays the same across restarts, and across the model's retries if the tool has a business key."""

    @property
    def full_name(self) -> str:
        """`mcp__server__tool` for an MCP tool, otherwise `name`."""
        return format_full_name(self.name, self.server or "" if self.kind == "mcp" else None)

    @property
    def asks(self) -> bool:
        """Whether the call requires a confirmation: `permission` is `ask` or an unknown value."""
        return self.permission not in (None, "allow", "deny")


def copy_call(call: Call) -> Call:
    """Copy `call` for a handler, so that mutating `input` affects neither later approvers nor the tool."""
    return evolve(call, input=msgspec.to_builtins(call.input))


def normalize_numbers(value: Any) -> Any:
    """Normalize the numbers in a JSON value, so that 5, 5.0 and 5.00 produce the same key."""
    if isinstance(value, str):
        return value
    if isinstance(value, dict):
        return {name: normalize_numbers(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [normalize_numbers(item) for item in value]
    if isinstance(value, Decimal):
        digits = f"{value:f}" if value.is_finite() and abs(value.adjusted()) < _MAX_EXPANDED_EXPONENT else str(value)
        return digits.rstrip("0").rstrip(".") if "." in digits and "E" not in digits else digits
    return int(value) if isinstance(value, float) and value.is_integer() else value


def format_full_name(name: str, server: str | None) -> str:
    return name if server is None else f"mcp__{server}__{name}"


def build_call(event: events.Event, thread_id: str) -> Call:
    kind = CALL_KIND_BY_EVENT_TYPE[event.type]
    if isinstance(event, events.ToolUse):
        return Call(
            id=event.id,
            name=event.name,
            input=msgspec.to_builtins(event.input),  # a copy, because observers may redact the event
            kind=kind,
            server=getattr(event, "mcp_server_name", None),
            permission=event.evaluated_permission,
            evaluation=event.evaluation,
            thread_id=thread_id,
        )
    raw = event.raw
    name = raw.get("name")
    permission = raw.get("evaluated_permission")
    return Call(
        id=event.id,
        name=name if isinstance(name, str) else "",
        input={},
        kind=kind,
        permission=permission if isinstance(permission, str | None) else "unreadable",
        thread_id=thread_id,
        malformed=True,
    )
