"""The authoritative list of a conversation's messages. A thread on the server is a copy of a prefix of it."""

import copy
import secrets
from collections.abc import Callable, Iterable, Mapping
from itertools import takewhile
from typing import Any, Self

import msgspec
from attrs import define, evolve, field, fields

from .._handler_api.content import JsonObject
from .._handler_api.content import build_blocks as build_blocks
from .._http.bodies import encode_body
from ..events import Block, _json_fallback
from . import breakpoints

THINKING_BLOCK_TYPES = ("thinking", "redacted_thinking")
SERVER_CALL_TYPES = ("server_tool_use", "mcp_tool_use")
_EXPORT_FORMAT = 1
_BREAKPOINT_KEY_JSON = f'"{breakpoints.BREAKPOINT_KEY}"'.encode()


class HistoryMetadata(msgspec.Struct):
    """State that is stored and exported with the messages. `name` is the JSON key."""

    is_paused: bool = msgspec.field(default=False, name="paused")
    """Whether the last reply must be continued before the API accepts a user message."""
    is_turn_ended: bool = msgspec.field(default=False, name="ended")
    """Whether the turn has ended although the last message is the user's, because the reply was discarded."""
    prefix_hash: str = msgspec.field(default="", name="prefix")
    """A hash of the system prompt and tools that the thinking blocks were generated with."""
    container_id: str | None = msgspec.field(default=None, name="container")
    malformed_call_ids: list[str] = msgspec.field(default_factory=list, name="malformed")
    """The open calls whose input could not be parsed."""
    maybe_started_call_ids: list[str] = msgspec.field(default_factory=list, name="suspects")
    """The open calls of an imported history, which may have run without a record in this store."""
    removed_tools: list[str] = msgspec.field(default_factory=list)
    """The tools that a `tool_removal` block in the history has removed."""


@define
class ThreadPosition:
    """The end of the server's thread. The field names are stored JSON keys."""

    message_id: str
    length: int
    """The number of messages in the thread."""
    fingerprint: str
    min_tokens: int = 0
    """A lower bound on the tokens that the thread was created with."""
    is_verified: bool = False
    """Whether a continue's token count has shown that the server reads the thread."""


@define(eq=False)
class MessageHistory:
    """Messages are kept as JSON, so that a replay only concatenates them, and they cannot be mutated."""

    messages: list[bytes] = field(factory=list)
    metadata: HistoryMetadata = field(factory=HistoryMetadata)
    position: ThreadPosition | None = None
    renewed_at: float = 0.0
    """When the server's thread was last renewed, by the event loop's clock."""
    replay_reason: str = ""
    """Why `position` is None, for `Traffic.replays`. Empty if the history has a position or no messages."""
    saved_count: int = 0
    """How many leading messages are identical in the store."""
    generation: str = field(factory=lambda: secrets.token_hex(8))
    """Distinguishes this conversation from a deleted one with the same id."""
    unmarked_count: int = 0
    """How many leading messages are known to have no cache breakpoint."""

    @classmethod
    def from_messages(cls, messages: Iterable[Mapping[str, Any]], notes: HistoryMetadata | None = None) -> Self:
        """Build a history from a caller's `messages`. Raise ValueError if they are not a valid conversation."""
        history = cls([encode_body(_convert_models(message)) for message in messages], notes or HistoryMetadata())
        decoded = history.decode_messages()
        _validate_messages(decoded)
        history.remove_blocks(is_blank_text)
        history.metadata.removed_tools = _find_removed_tools(decoded)
        history.metadata.maybe_started_call_ids = [tool_use["id"] for tool_use in history.open_tool_uses]
        history.replay_reason = "history" if history.messages else ""
        return history

    @classmethod
    def from_export(cls, text: str | bytes) -> Self:
        exported = _json_fallback.parse_json(text.encode() if isinstance(text, str) else text)
        if not (isinstance(exported, dict) and exported.get("format") == _EXPORT_FORMAT and "messages" in exported):
            raise ValueError("exported= must be the result of Conversation.export(), from this or an older release.")
        return cls.from_messages(exported["messages"], msgspec.convert(exported.get("notes"), HistoryMetadata))

    def export_json(self) -> str:
        return encode_body(
            {"format": _EXPORT_FORMAT, "notes": self.metadata, "messages": self.decode_messages()}
        ).decode()

    def copy_with_messages(self, messages: Iterable[Mapping[str, Any]]) -> MessageHistory:
        """Return a history with `messages` in the same generation, or `self` if they are unchanged."""
        edited_history = MessageHistory.from_messages(messages, copy.copy(self.metadata))
        if edited_history.messages == self.messages:
            return self
        if edited_history.messages[-1:] == self.messages[-1:]:  # the open calls are unchanged, so not imported
            edited_history.metadata.maybe_started_call_ids = self.metadata.maybe_started_call_ids
        else:
            edited_history.metadata.is_paused = False
            edited_history.metadata.is_turn_ended = False
        # A thinking block is valid only after the messages that it was written for.
        pairs = zip(self.messages, edited_history.messages, strict=False)
        unchanged = takewhile(lambda pair: _is_same_message(*pair), pairs)
        edited_history.remove_blocks(is_thinking, start=sum(1 for _ in unchanged))
        edited_history.replay_reason = "edited"
        edited_history.generation = self.generation
        return edited_history

    def copy(self) -> MessageHistory:
        return evolve(self, messages=self.messages.copy(), metadata=copy.copy(self.metadata))

    def restore_from(self, other: MessageHistory) -> None:
        """Replace every attribute with that of `other`."""
        for attribute in fields(MessageHistory):
            setattr(self, attribute.name, getattr(other, attribute.name))

    def decode_messages(self, start: int = 0) -> list[JsonObject]:
        return [_json_fallback.parse_json(message) for message in self.messages[start:]]

    @property
    def open_tool_uses(self) -> list[JsonObject]:
        """The `tool_use` blocks that have no results yet."""
        if not self.messages or b'"tool_use"' not in self.messages[-1]:
            return []
        return find_blocks(self.decode_messages(-1)[0], "tool_use")

    @property
    def has_trailing_results(self) -> bool:
        """Whether the last message has tool results, which the model has not replied to."""
        if not self.messages or b'"tool_result"' not in self.messages[-1]:
            return False
        return bool(find_blocks(self.decode_messages(-1)[0], "tool_result"))

    @property
    def is_unfinished(self) -> bool:
        needs_reply = (
            self.messages and not self.metadata.is_turn_ended and self.decode_messages(-1)[0]["role"] == "user"
        )
        return bool(self.metadata.is_paused or self.open_tool_uses or needs_reply)

    def add_message(self, role: str, content: str | list[JsonObject]) -> None:
        self.messages.append(encode_body({"role": role, "content": content}))

    def replace_messages(self, start: int, messages: list[JsonObject]) -> None:
        self.messages[start:] = map(encode_body, messages)
        self.saved_count = min(self.saved_count, start)
        self.unmarked_count = min(self.unmarked_count, start)

    def remove_blocks(self, predicate: Callable[[JsonObject], bool], start: int = 0) -> None:
        """Remove the matching blocks from index `start` on, and any message that has no others."""
        original = self.decode_messages(start)
        filtered = [remaining for message in original if (remaining := _filter_blocks(message, predicate))]
        if filtered != original:
            self.replace_messages(start, filtered)

    def cancel_server_calls(self) -> None:
        """Remove the last turn's server calls that have no result: the API accepts no user message after one."""
        start = len(self.messages)
        while start and not _is_user_prompt(self.messages[start - 1]):
            start -= 1
        if not any(b'_tool_use"' in message for message in self.messages[start:]):
            return
        messages = self.decode_messages(start)
        blocks = [block for message in messages for block in _get_blocks(message)]
        pending_ids = {block.get("id") for block in blocks if block["type"] in SERVER_CALL_TYPES}
        pending_ids -= {block.get("tool_use_id") for block in blocks}
        if not pending_ids:
            return
        for block in blocks:
            if (block.get("caller") or {}).get("tool_id") in pending_ids:  # a call made by the removed call's code
                del block["caller"]
        self.replace_messages(start, messages)
        first_changed = next(
            index
            for index, message in enumerate(messages, start)
            if any(block.get("id") in pending_ids for block in _get_blocks(message))
        )
        self.remove_blocks(is_thinking, first_changed + 1)
        self.remove_blocks(lambda block: block.get("id") in pending_ids, first_changed)
        if self.messages and (last_blocks := _get_blocks(self.decode_messages(-1)[0])) and is_thinking(last_blocks[-1]):
            self.remove_blocks(is_thinking, len(self.messages) - 1)  # a message cannot end with thinking
        self.discard_thread("cancelled_call")

    def discard_thread(self, reason: str) -> None:
        self.position = None
        self.replay_reason = reason

    def build_request_messages(self, new_messages: list[bytes], start: int, max_breakpoints: int) -> list[bytes]:
        """Return the messages from `start` on and `new_messages`, with only the last `max_breakpoints` breakpoints."""
        tail_start = max(start, self.unmarked_count)
        tail = self.messages[tail_start:] + new_messages
        for index in reversed(range(len(tail))):
            tail[index], kept_count = _trim_breakpoints(tail[index], max_breakpoints)
            max_breakpoints -= kept_count
        return self.messages[start:tail_start] + tail

    def remove_sent_breakpoints(self) -> None:
        """Remove the breakpoints of messages that were sent: in a replay they would count against the limit."""
        for index in range(self.unmarked_count, len(self.messages)):
            unmarked_message, _ = _trim_breakpoints(self.messages[index], 0)
            if unmarked_message != self.messages[index]:
                self.messages[index] = unmarked_message
                self.saved_count = min(self.saved_count, index)
        self.unmarked_count = len(self.messages)

    def update_prefix_hash(self, prefix: str) -> None:
        """Remove thinking blocks if the system prompt or tools have changed, because the API may reject them."""
        if self.metadata.prefix_hash not in ("", prefix):
            self.remove_blocks(is_thinking)
            self.discard_thread("changed")
        self.metadata.prefix_hash = prefix

    def drop_paused_reply(self) -> None:
        """Remove a paused reply that will not be continued."""
        while self.metadata.is_paused and self.messages and self.decode_messages(-1)[0]["role"] == "assistant":
            self.messages.pop()
        self.metadata.is_paused = False
        self.replace_messages(len(self.messages), [])


def find_blocks(message: JsonObject, block_type: str) -> list[JsonObject]:
    return [block for block in _get_blocks(message) if block["type"] == block_type]


def is_thinking(block: JsonObject) -> bool:
    return block["type"] in THINKING_BLOCK_TYPES


def is_blank_text(block: JsonObject) -> bool:
    return block["type"] == "text" and not (block.get("text") or "").strip()


def _get_blocks(message: JsonObject) -> list[JsonObject]:
    content = message.get("content", []) if message["role"] == "system" else message["content"]
    return [] if isinstance(content, str) else content


def _filter_blocks(message: JsonObject, predicate: Callable[[JsonObject], bool]) -> JsonObject | None:
    if message["role"] != "system" and isinstance(text := message["content"], str):
        return None if predicate({"type": "text", "text": text}) else message
    if not (blocks := _get_blocks(message)):
        return message if message["role"] == "system" else None
    remaining = [block for block in blocks if not predicate(block)]
    return message | {"content": remaining} if remaining else None


def _is_user_prompt(message: bytes) -> bool:
    return message.startswith(b'{"role":"user"') and b'"tool_result"' not in message


def _is_same_message(first: bytes, second: bytes) -> bool:
    """Ignore key order and cache breakpoints, which the model does not read."""
    if first == second:
        return True
    first_unmarked, _ = _trim_breakpoints(first, 0)
    second_unmarked, _ = _trim_breakpoints(second, 0)
    return bool(_json_fallback.parse_json(first_unmarked) == _json_fallback.parse_json(second_unmarked))


def _convert_models(parent: object) -> object:
    """Accept strings, `Block` objects and the SDK's blocks in the `content` list of a message or a tool result."""
    if not (isinstance(parent, Mapping) and isinstance(parent.get("content"), list | tuple)):
        return parent
    content: list[object] = []
    for part in parent["content"]:
        if isinstance(part, str | Block):
            content += build_blocks([part])
        elif hasattr(part, "to_dict"):
            content.append(part.to_dict(mode="json", exclude_none=True))
        else:
            content.append(_convert_models(part))
    return {**parent, "content": content}


def _find_removed_tools(messages: list[JsonObject]) -> list[str]:
    removed: set[str] = set()
    for message in messages:
        changes = _get_blocks(message) if message["role"] == "system" else []
        summarized = [
            change for block in find_blocks(message, "compaction") for change in block.get("tool_changes") or ()
        ]
        for change in changes + summarized:
            match change:
                case {"type": "tool_removal", "tool": {"type": "tool_reference", "name": str(name)}}:
                    removed.add(name)
                case {"type": "tool_addition", "tool": {"name": str(name)} | {"definition": {"name": str(name)}}}:
                    removed.discard(name)
    return sorted(removed)


def _trim_breakpoints(message: bytes, max_count: int) -> tuple[bytes, int]:
    if _BREAKPOINT_KEY_JSON not in message:
        return message, 0
    decoded = _json_fallback.parse_json(message)
    kept_count = breakpoints.trim_breakpoints(decoded, max_count)
    return encode_body(decoded), kept_count


def _validate_messages(messages: list[JsonObject]) -> None:
    open_call_ids: set[str] = set()
    for index, message in enumerate(messages):
        try:
            # Each field is read only so that a missing field, or an input that is not an object, raises here.
            tool_uses = {block["id"]: (block["name"], {**block["input"]}) for block in find_blocks(message, "tool_use")}
            results = [block["tool_use_id"] for block in find_blocks(message, "tool_result")]
            role = message["role"]
        except KeyError, TypeError:
            raise ValueError(
                f"Message {index} needs a role, and text or a list of complete blocks as content."
            ) from None
        if sorted(results) != sorted(open_call_ids) or (tool_uses and role != "assistant"):
            raise ValueError(
                f"Message {index} must hold one result for each call of the reply before it, and no other."
            )
        open_call_ids = set(tool_uses)
