"""Finds the last messages of a conversation's user and model."""

from ..events import _json_fallback
from .message_history import MessageHistory, find_blocks

_MAX_SCANNED_MESSAGES = 200


def find_last_messages(history: MessageHistory) -> tuple[str, str]:
    """Return the text of the user's last message, and the model's last text since then."""
    model_text = ""
    for encoded_message in reversed(history.messages[-_MAX_SCANNED_MESSAGES:]):
        message = _json_fallback.parse_json(encoded_message)
        content = message["content"]
        text = content if isinstance(content, str) else "".join(block["text"] for block in find_blocks(message, "text"))
        if text and message["role"] == "user":
            return text, model_text
        if message["role"] == "assistant":
            model_text = model_text or text
    return "", model_text
