"""Reads the current turn from the history, which is all that remains of it after a crash."""

from collections.abc import Iterator

from .._core.output_tracker import REMINDER_TEXT, Output, find_output
from .._handler_api.content import JsonObject
from .._handler_api.output_tool import OutputTool
from ..events import _json_fallback
from .message_history import MessageHistory, find_blocks


def find_turn_output(history: MessageHistory, tool: OutputTool) -> Output | None:
    """Return the output of the turn's last call to `tool` that has a result without an error."""
    messages = list(_iter_turn_messages(history))
    results = [block for message in messages for block in find_blocks(message, "tool_result")]
    accepted_ids = {result["tool_use_id"] for result in results if not result.get("is_error")}
    calls = (block for message in messages for block in reversed(find_blocks(message, "tool_use")))
    inputs = (call["input"] for call in calls if call["name"] == tool.name and call["id"] in accepted_ids)
    return find_output(inputs, tool.parse_output)


def count_reminders(history: MessageHistory) -> int:
    return sum(map(_is_reminder, _iter_turn_messages(history)))


def list_reply_contents(history: MessageHistory) -> list[list[JsonObject]]:
    """Return the text blocks of each of the turn's replies that has any, oldest first."""
    replies = [message for message in _iter_turn_messages(history) if message["role"] == "assistant"]
    return [blocks for reply in reversed(replies) if (blocks := find_blocks(reply, "text"))]


def _iter_turn_messages(history: MessageHistory) -> Iterator[JsonObject]:
    """Yield the messages after the caller's last one, newest first."""
    for message_json in reversed(history.messages):
        message = _json_fallback.parse_json(message_json)
        if message["role"] == "user" and not (find_blocks(message, "tool_result") or _is_reminder(message)):
            return
        yield message


def _is_reminder(message: JsonObject) -> bool:
    return message == {"role": "user", "content": REMINDER_TEXT}
