"""The simulated model's prompts and replies, and the stream events that encode a reply."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import attrs

from .._state.protocol import JsonObject
from .._state.streams import CutMode


@attrs.frozen
class Prompt:
    """The model's complete input for one reply, including what a message thread stored.

    Attributes:
        messages: The conversation so far.
        system: The system prompt.
        tools: The tool definitions.
        request: The request body.
    """

    messages: list[JsonObject]
    system: object
    tools: list[JsonObject]
    request: JsonObject = attrs.field(repr=False)

    @property
    def results(self) -> list[JsonObject]:
        """The tool results after the last assistant message."""
        tool_results: list[JsonObject] = []
        for message in reversed(self.messages):
            if message["role"] == "assistant":
                break
            tool_results[:0] = [block for block in get_blocks(message) if block["type"] == "tool_result"]
        return tool_results


@attrs.frozen(init=False)
class Says:
    """A reply of the simulated model.

    Args:
        *content: Text, or content blocks as dicts. A `tool_use` block gets an id if it has none, and a str as its
            `input` is streamed unchanged.
        **options: Values for the attributes below.

    Attributes:
        stop_reason: Defaults to `tool_use` if there is a tool call, and otherwise to `end_turn`.
        fallback: Whether a fallback model produced the reply, so that no thread stores it.
        container: The id of the reply's container.
        seconds: The delay before the last frame of a stream.
        cut: How the stream fails: a mode of `Stream.cut`, or "stall".
        short_by: How many frames before its end the stream fails.
    """

    content: Sequence[str | JsonObject]
    stop_reason: str | None = None
    fallback: bool = False
    container: str | None = None
    seconds: float = 0
    cut: CutMode | Literal["stall"] | None = None
    short_by: int = 1

    def __init__(self, *content: str | JsonObject, **options: Any) -> None:
        self.__attrs_init__(content, **options)

    @staticmethod
    def call(name: str, input: JsonObject | str | None = None) -> JsonObject:
        """Return a `tool_use` block.

        Args:
            name: The tool's name.
            input: The tool's input, or a str to stream as its raw JSON.
        """
        return {"type": "tool_use", "name": name, "input": {} if input is None else input}


type Model = Callable[[Prompt], Says | str]


def get_blocks(message: JsonObject) -> list[JsonObject]:
    content = message["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content)


def iter_stream_events(message: JsonObject) -> Iterator[JsonObject]:
    usage = message["usage"]
    initial_usage = {"input_tokens": usage["input_tokens"], "output_tokens": 1}
    yield {"type": "message_start", "message": message | {"content": [], "stop_reason": None, "usage": initial_usage}}
    yield {"type": "ping"}
    for index, block in enumerate(message["content"]):
        empty_fields, deltas = _split_into_deltas(block)
        yield {"type": "content_block_start", "index": index, "content_block": block | empty_fields}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    stop_fields = {name: message[name] for name in ("stop_reason", "stop_sequence", "container")}
    yield {"type": "message_delta", "delta": stop_fields, "usage": usage}
    yield {"type": "message_stop"}


def _split_into_deltas(block: JsonObject) -> tuple[JsonObject, list[JsonObject]]:
    def split_text(delta_type: str, name: str, text: str) -> list[JsonObject]:
        middle = len(text) // 2
        return [{"type": delta_type, name: half} for half in (text[:middle], text[middle:]) if half]

    if block["type"] == "text":
        citation_deltas = [
            {"type": "citations_delta", "citation": citation} for citation in block.get("citations") or ()
        ]
        return {"text": ""} | ({"citations": []} if citation_deltas else {}), citation_deltas + split_text(
            "text_delta", "text", block["text"]
        )
    if block["type"] == "thinking":
        signature_delta = {"type": "signature_delta", "signature": block["signature"]}
        return {"thinking": "", "signature": ""}, [
            *split_text("thinking_delta", "thinking", block["thinking"]),
            signature_delta,
        ]
    if "input" in block:
        text = block["input"] if isinstance(block["input"], str) else json.dumps(block["input"])
        return {"input": {}}, split_text("input_json_delta", "partial_json", text)
    return {}, []
