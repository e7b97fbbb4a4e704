"""Detects a gateway that ignores the `thread` field, so that the model reads only a continue's new messages.

The evidence is the count of input tokens: a continue that includes the thread exceeds the thread's own count.
"""

import math
import re

from .._handler_api.content import JsonObject
from ..events import _json_fallback
from .reply import Reply, ReplyAssembler

_INPUT_TOKENS = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")
_CONTENT_FIELDS = ("content", "text", "source", "data", "context", "title")
_REQUEST_OVERHEAD_TOKENS = 8
_TOKEN_PATTERN = re.compile(r"[A-Za-z][a-z]{0,3}|[^ ]| {2,4}")
"""Overestimates: a token for at most 4 letters, and one for each digit, symbol or non-ASCII character."""


def count_input_tokens(reply: Reply, assembler: ReplyAssembler) -> int:
    """Return the size of the prompt, including cached tokens."""
    usage = reply.raw["usage"]
    # With server tools, the final usage is the sum over several model calls.
    is_cumulative = len(usage.get("iterations") or ()) > 1 or any("tool_use_id" in block for block in reply.content)
    return (is_cumulative and _sum_input_tokens(assembler.initial_usage)) or _sum_input_tokens(usage)


def count_thread_tokens(reply: Reply, assembler: ReplyAssembler) -> int:
    """Return a lower bound on the tokens of the thread that `reply` created, or 0 if it reports no input tokens."""
    input_tokens = count_input_tokens(reply, assembler)
    if input_tokens and [block["type"] for block in reply.content] == ["text"]:
        return input_tokens + reply.usage.output_tokens * 9 // 10  # as input, it may be tokenized differently
    return input_tokens  # other blocks, such as thinking, are not always read again


def is_verifiable(messages: list[bytes], thread_tokens: int) -> bool:
    """Whether `messages` by themselves have fewer tokens than the thread, so that the count is conclusive."""
    return (
        _REQUEST_OVERHEAD_TOKENS + _estimate_max_tokens(list(map(_json_fallback.parse_json, messages))) < thread_tokens
    )


def _estimate_max_tokens(value: object) -> float:
    match value:
        case str():
            return _TOKEN_PATTERN.subn("", value)[1]
        case list():
            return sum(map(_estimate_max_tokens, value))
        case {"type": "url" | "file" | "base64"}:  # the size of a source does not bound its tokens
            return math.inf
        case dict():
            return sum(_estimate_max_tokens(value.get(name)) for name in _CONTENT_FIELDS)
    return 0


def _sum_input_tokens(usage: JsonObject) -> int:
    return sum(usage.get(name) or 0 for name in _INPUT_TOKENS)
