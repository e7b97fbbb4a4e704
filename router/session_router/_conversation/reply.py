"""Assembles a reply of the model from its stream, and selects the blocks that can be sent back."""

from collections.abc import Callable
from typing import Any

from attrs import field, frozen

from .._core.calls import Call
from .._core.usage import Usage
from .._handler_api.content import JsonObject
from ..events import _json_fallback
from .message_history import SERVER_CALL_TYPES, THINKING_BLOCK_TYPES, is_blank_text

TOKEN_COUNT_FIELDS = ("input_tokens", "output_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")
_DELTA_FIELDS = {"text_delta": "text", "thinking_delta": "thinking", "input_json_delta": "partial_json"}
_MODEL_BOUND_BLOCKS = (*THINKING_BLOCK_TYPES, "connector_text")
DISCARDED_STOP_REASONS = ("refusal", "schema_enforcement_failed")
FINAL_STOP_REASONS = ("end_turn", "stop_sequence")
PAUSED_STOP_REASONS = ("pause_turn", "compaction")


@frozen(kw_only=True)
class Reply[T = Any]:
    """A message from the model. `send` returns the last of its turn."""

    id: str
    """The id of the message."""
    model: str
    """The model that generated it, which may be a fallback model."""
    content: list[dict[str, Any]] = field(repr=False, hash=False)
    """The content blocks, in the API's form."""
    stop_reason: str
    """`end_turn`, `max_tokens`, `refusal` or another stop reason of the API."""
    raw: dict[str, Any] = field(repr=False, hash=False)
    """The whole message, unknown fields included."""
    output: T | None = field(default=None, repr=False, hash=False)
    """The turn's typed output. None without an `output_type`, or if the outcome of the turn is not `Done`."""
    deferred_calls: tuple[Call, ...] = ()
    """The calls whose tools returned `Defer`. Unless it is empty, the turn is unfinished: answer them, then resume."""

    @property
    def text(self) -> str:
        """The text blocks, joined."""
        return "".join([block.get("text") or "" for block in self.content if block["type"] == "text"])

    @property
    def usage(self) -> Usage:
        """The token counts of this message's request."""
        counts: JsonObject = {name: self.raw["usage"].get(name) or 0 for name in TOKEN_COUNT_FIELDS}
        return Usage(**counts)


class ReplyAssembler:
    """Consumes the frames of one attempt. It returns a `Reply` at `message_stop`, when its id becomes usable."""

    def __init__(self, on_start: Callable[[str], None], on_text: Callable[[str, int, str], None]) -> None:
        self._on_start = on_start
        self._on_text = on_text
        self._message: JsonObject = {}
        self._blocks: dict[int, JsonObject] = {}
        self._chunks: dict[tuple[int, str], list[str]] = {}
        self._open_block_indexes: set[int] = set()
        self.malformed_call_ids: set[str] = set()
        """The calls whose input is not a complete JSON object."""
        self.initial_usage: JsonObject = {}
        """The usage in `message_start`."""
        self.has_incomplete_block = False

    def __call__(self, frame: JsonObject) -> Reply | None:
        try:
            return self._apply_frame(frame)
        except KeyError, TypeError, AttributeError:
            raise ValueError("A frame is out of order, or a required field is missing.") from None

    def select_reusable_blocks(self, reply: Reply) -> list[JsonObject]:
        """Return the blocks that the API accepts in a later request, without truncated or superseded calls."""
        content = reply.content
        fallback_index = max((index for index, block in enumerate(content) if block["type"] == "fallback"), default=0)
        answered_call_ids = {block.get("tool_use_id") for block in content}
        has_client_call = reply.stop_reason == "tool_use" and any(
            block["type"] == "tool_use" for block in content[fallback_index:]
        )

        def is_reusable(index: int, block: JsonObject) -> bool:
            if block["type"] == "tool_use":  # truncated input can be valid JSON, so check the stop reason
                return reply.stop_reason == "tool_use" and index >= fallback_index
            if block["type"] in SERVER_CALL_TYPES:
                may_continue = index >= fallback_index and (has_client_call or reply.stop_reason in PAUSED_STOP_REASONS)
                return block.get("id") in answered_call_ids or may_continue
            if block["type"] in _MODEL_BOUND_BLOCKS and index < fallback_index:
                return False
            return bool(block.get("signature")) if block["type"] == "thinking" else not is_blank_text(block)

        reusable_blocks = [block for index, block in enumerate(content) if is_reusable(index, block)]
        # A message cannot end with thinking.
        while (
            reusable_blocks
            and reusable_blocks[-1]["type"] in THINKING_BLOCK_TYPES
            and reply.stop_reason != "pause_turn"
        ):
            reusable_blocks.pop()
        return reusable_blocks if any(block["type"] != "fallback" for block in reusable_blocks) else []

    def _apply_frame(self, frame: JsonObject) -> Reply | None:
        match frame["type"]:
            case "content_block_delta":
                self._apply_delta(frame["index"], frame["delta"])
            case "message_start":
                self._message = frame["message"]
                self._blocks = dict(enumerate(self._message.get("content") or ()))
                self.initial_usage = self._message.get("usage") or {}
                self._on_start(self._message["id"])
            case "content_block_start":
                self._blocks[frame["index"]] = frame["content_block"]
                self._open_block_indexes.add(frame["index"])
                if self.has_incomplete_block:  # only the last block of a reply is reported
                    self._message["incomplete_content"] = []
                if frame["content_block"]["type"] == "fallback":
                    fallback_model = (frame["content_block"].get("to") or {}).get("model")
                    self._message["model"] = fallback_model or self._message["model"]
            case "content_block_stop":
                self._open_block_indexes.discard(frame["index"])
                if frame.get("incomplete"):
                    self._remove_incomplete_block(frame["index"])
            case "message_delta":
                usage = (self._message.get("usage") or {}) | _remove_nulls(frame.get("usage") or {})
                self._message |= (
                    _remove_nulls(frame) | _remove_nulls(frame["delta"]) | {"usage": usage, "type": "message"}
                )
                del self._message["delta"]
            case "message_stop":
                return self._build_reply()
        return None

    def _remove_incomplete_block(self, index: int) -> None:
        """Move the block to `incomplete_content`, in the API's form. The next block may reuse its index."""
        block = self._blocks.pop(index)
        item = {name: value for name, value in block.items() if name not in ("id", "input", "signature")}
        for name in _DELTA_FIELDS.values():
            if chunks := self._chunks.pop((index, name), None):
                item[name] = (item.get(name) or "") + "".join(chunks)
        if "input" in block:
            item = {"tool_use_id": block["id"], "partial_json": ""} | item
        self._message["incomplete_content"] = [item | {"type": f"incomplete_{block['type']}"}]
        self.has_incomplete_block = True

    def _apply_delta(self, index: int, delta: JsonObject) -> None:
        block = self._blocks[index]
        delta_type = delta["type"]
        if name := _DELTA_FIELDS.get(delta_type):
            self._chunks.setdefault((index, name), []).append(delta[name])
            if name == "text":
                self._on_text(self._message["id"], index, delta[name])
        elif delta_type == "citations_delta":
            block["citations"] = [*(block.get("citations") or ()), delta["citation"]]
        elif delta_type == "signature_delta":
            block["signature"] = (block.get("signature") or "") + delta["signature"]
        elif delta_type == "compaction_delta":
            block |= delta | {"type": block["type"]}

    def _build_reply(self) -> Reply:
        for (index, name), chunks in self._chunks.items():
            block = self._blocks[index]
            text = "".join(chunks)
            if name != "partial_json":
                block[name] = (block.get(name) or "") + text
            elif text.strip():
                block["input"] = _parse_tool_input(text)
        for index, block in self._blocks.items():
            if block["type"] in ("tool_use", *SERVER_CALL_TYPES):
                if not (isinstance(block["id"], str) and isinstance(block["name"], str)):
                    raise ValueError("A call has no id or name.")
                if index in self._open_block_indexes or not isinstance(block.get("input"), dict):
                    block["input"] = {}
                    self.malformed_call_ids.add(block["id"])
        message = self._message
        message["content"] = [self._blocks[index] for index in sorted(self._blocks)]
        if not (message["stop_reason"] and isinstance(message["usage"], dict)):
            raise ValueError("The message has no stop_reason or no usage.")
        return Reply(raw=message, **{name: message[name] for name in ("id", "model", "content", "stop_reason")})


def _remove_nulls(fields: JsonObject) -> JsonObject:
    return {name: value for name, value in fields.items() if value is not None}


def _parse_tool_input(text: str) -> object:
    """Return None if `text` is invalid or too deeply nested: with truncated input it would be a different call."""
    data = text.encode(errors="backslashreplace")
    try:
        return _json_fallback.parse_json(data) if _json_fallback.limit_depth(data) == data else None
    except ValueError:
        return None
