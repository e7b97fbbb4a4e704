"""The event types of tool calls and their answers."""

from .protocol import JsonObject

BUILTIN_TOOL_USE = "agent.tool_use"
MCP_TOOL_USE = "agent.mcp_tool_use"
CUSTOM_TOOL_USE = "agent.custom_tool_use"
CONFIRMATION_TYPE = "user.tool_confirmation"
RESULT_TYPES = ("user.custom_tool_result", "user.tool_result")
ANSWER_TYPES = (CONFIRMATION_TYPE, *RESULT_TYPES)
CALL_ID_FIELDS = {
    CONFIRMATION_TYPE: "tool_use_id",
    "user.custom_tool_result": "custom_tool_use_id",
    "user.tool_result": "tool_use_id",
    "agent.tool_result": "tool_use_id",
    "agent.mcp_tool_result": "mcp_tool_use_id",
}


def get_call_id(event: JsonObject) -> str | None:
    """Return the id of the call that a confirmation or result refers to, or None for any other event."""
    call_id = event.get(CALL_ID_FIELDS.get(str(event.get("type")), ""))
    return call_id if isinstance(call_id, str) else None
