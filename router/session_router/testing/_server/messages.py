"""`POST /v1/messages`, with message threads."""

import json
import math
from collections import OrderedDict, deque
from typing import Any

import attrs

from .._scripts.model import Model, Prompt, Says, get_blocks, iter_stream_events
from .._state.protocol import HttpError, JsonObject, Request, encode_json, reject_malformed_input, require
from .._state.runtime import SimRuntime
from .._state.streams import Stream, encode_frame

_BETA = "message-threads-2026-08-12"
_THREAD_TTL_SECONDS = 300
_MAX_CACHE_BREAKPOINTS = 4
_FINGERPRINT_FIELDS = ("model", "tool_choice", "thinking", "output_config", "context_management", "cache_control")
_KEEP_THINKING = {"type": "clear_thinking_20251015", "keep": "all"}


@attrs.define
class _StoredTurn:
    """The state of a message thread after one reply."""

    prompt: Prompt
    reply: JsonObject
    fingerprint: JsonObject
    credential: str
    expiry_time: float
    is_continued: bool = False
    is_in_flight: bool = False


class Messages:
    """The simulated Messages API. Replies come from those queued with `reply`, and then from `model`."""

    def __init__(self, runtime: SimRuntime) -> None:
        self._runtime = runtime
        self._queued_replies: deque[Says | str] = deque()
        self._turns: OrderedDict[str, _StoredTurn] = OrderedDict()  # in the order in which they expire
        self._signed_content: dict[str, object] = {}
        self.model: Model = lambda prompt: "OK"
        """Produces a reply from a `Prompt` when no reply is queued."""
        self.prompts: list[Prompt] = []
        """The prompt of each reply that the model started."""
        self.unsupported: list[str] = []
        """Reasons, such as `hipaa`, for which every request with a thread is refused."""
        self.max_stored_bytes = math.inf
        """Larger conversations are silently not stored."""
        self.broken_stream_uses_id = True
        """Whether a `continue` whose stream is cut consumes its `previous_message_id`. Unspecified by the API."""

    def reply(self, *replies: Says | str) -> None:
        """Queue the model's next replies.

        Args:
            *replies: Each reply, as text or as a `Says`.
        """
        self._queued_replies += replies

    def forget(self) -> None:
        """Delete every stored message thread."""
        self._turns.clear()

    def create_message(self, request: Request) -> JsonObject | Stream:
        """Handle a `POST /v1/messages` request."""
        with reject_malformed_input():
            prompt, previous = self._validate_request(request)
        self.prompts.append(prompt)
        next_reply = self._queued_replies.popleft() if self._queued_replies else self.model(prompt)
        says = Says(next_reply) if isinstance(next_reply, str) else next_reply
        message = self._build_message(prompt, says)
        stream = Stream(self._runtime, "", "", (), lambda stream: None) if request.body.get("stream") else None
        encoded_frames = [encode_frame(event["type"], event) for event in iter_stream_events(message)] if stream else []
        immediate_frame_count = max(len(encoded_frames) - (says.short_by if says.cut else 1), 0)

        def finish_response() -> None:
            if previous:
                previous.is_in_flight = False
                previous.is_continued = not says.cut or self.broken_stream_uses_id
            if "thread" in request.body and not (says.cut or says.fallback):
                self._store_turn(request, prompt, message)
            if stream and says.cut == "stall":
                stream.stall()
            elif stream:
                stream.write(b"" if says.cut else encoded_frames[-1])
                stream.cut(says.cut if says.cut and says.cut != "stall" else "clean")

        if previous:
            previous.is_in_flight = True
        if stream:
            stream.write(b"".join(encoded_frames[:immediate_frame_count]))
        self._runtime.call_later(says.seconds if stream else 0, finish_response)
        return stream or message

    def _validate_request(self, request: Request) -> tuple[Prompt, _StoredTurn | None]:
        body = request.body
        require(isinstance(body["model"], str) and body["max_tokens"] > 0, "model or max_tokens is not valid")
        sampling_fields = body.keys() & {"temperature", "top_p", "top_k"}
        require(not sampling_fields or request.headers["anthropic-version"] == "2023-06-01", "sampling is fixed")
        prompt = Prompt(list(body["messages"]), body.get("system"), body.get("tools") or [], body)
        thread = body.get("thread")
        previous = None
        if thread is not None:
            require(_BETA in request.betas, f"thread needs the beta {_BETA}")
            require(thread["type"] in ("create", "continue"), "unknown type of thread")
            edits = (body.get("context_management") or {}).get("edits") or ()
            unsupported_edits = ["context_management"] if any(edit != _KEEP_THINKING for edit in edits) else []
            _refuse_unsupported(self.unsupported + unsupported_edits)
            if thread["type"] == "continue":
                previous = self._get_previous_turn(request)
                prompt = _build_continued_prompt(previous, prompt)
        breakpoint_count = _count_breakpoints([prompt.system, prompt.tools, body["messages"]])
        breakpoint_count += bool(body.get("cache_control"))
        if breakpoint_count > _MAX_CACHE_BREAKPOINTS:
            _refuse_unsupported(["cache_control"] if thread else [])
            raise HttpError(f"at most {_MAX_CACHE_BREAKPOINTS} blocks may have cache_control")
        self._check_messages(prompt, start=len(previous.prompt.messages) if previous else 0)
        return prompt, previous

    def _get_previous_turn(self, request: Request) -> _StoredTurn:
        body = request.body
        require(not body.keys() & {"system", "tools"}, "system and tools can be sent only with a create")
        turn = self._turns.get(body["thread"]["previous_message_id"])
        if turn is None or turn.expiry_time <= self._runtime.get_time() or turn.credential != request.credential:
            raise HttpError("no such thread", 404, "thread_not_found")
        require(not turn.is_in_flight, "that message is being continued", code="thread_continue_in_flight")
        require(not turn.is_continued, "that message was already continued", code="thread_already_continued")
        for name, value in _compute_fingerprint(request).items():
            require(
                value == turn.fingerprint[name], f"{name} differs from the thread's", code="thread_fingerprint_mismatch"
            )
        return turn

    def _check_messages(self, prompt: Prompt, start: int) -> None:
        require(prompt.messages, "at least one message is needed")
        open_call_ids: list[str] = []
        for message in prompt.messages[start:]:
            blocks = get_blocks(message)
            require(message["role"] in ("user", "assistant", "system") and blocks, "a message has no role or content")
            result_ids = [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
            require(
                sorted(result_ids) == sorted(open_call_ids), "each tool_use needs one tool_result in the next message"
            )
            open_call_ids = [block["id"] for block in blocks if block["type"] == "tool_use"]
            for block in blocks:
                require(block["type"] != "text" or block["text"], "text blocks must not be empty")
                require(block["type"] != "tool_use" or isinstance(block["input"], dict), "input must be an object")
                if block["type"] == "thinking":
                    signed_content = self._signed_content.get(block["signature"])
                    require(
                        signed_content == _get_signed_content(block, prompt),
                        "a thinking block was changed, or its system or tools",
                    )
        require(not open_call_ids, "each tool_use needs one tool_result in the next message")

    def _build_message(self, prompt: Prompt, says: Says) -> JsonObject:
        content = [{"type": "text", "text": part} if isinstance(part, str) else dict(part) for part in says.content]
        for block in content:
            if "input" in block:
                block.setdefault("id", self._runtime.generate_id("toolu"))
            elif block["type"] == "thinking":
                signature = block.setdefault("signature", self._runtime.generate_id("sig"))
                self._signed_content[signature] = _get_signed_content(block, prompt)
        usage: JsonObject = {"input_tokens": 10 * len(prompt.messages), "output_tokens": 10 * len(content)}
        if says.fallback:
            cache_usage = {"cache_creation_input_tokens": 0, "cache_read_input_tokens": 0}
            usage["iterations"] = [{"type": "fallback_message", "model": "fallback-model", **usage, **cache_usage}]
        has_calls = any(block["type"] == "tool_use" for block in content)
        return {
            "type": "message",
            "id": self._runtime.generate_id("msg"),
            "role": "assistant",
            "model": prompt.request["model"],
            "content": content,
            "container": says.container and {"id": says.container, "expires_at": "2999-01-01T00:00:00Z"},
            "stop_reason": says.stop_reason or ("tool_use" if has_calls else "end_turn"),
            "stop_sequence": None,
            "usage": usage,
        }

    def _store_turn(self, request: Request, prompt: Prompt, message: JsonObject) -> None:
        now = self._runtime.get_time()
        while self._turns and next(iter(self._turns.values())).expiry_time <= now:
            self._turns.popitem(last=False)
        if message["stop_reason"] == "max_tokens" and any("input" in block for block in message["content"][-1:]):
            return  # A reply that is truncated inside a tool call is not stored.
        if self.max_stored_bytes == math.inf or len(encode_json(prompt.messages)) <= self.max_stored_bytes:
            self._turns[message["id"]] = _StoredTurn(
                prompt, message, _compute_fingerprint(request), request.credential, now + _THREAD_TTL_SECONDS
            )


def _build_continued_prompt(turn: _StoredTurn, new_prompt: Prompt) -> Prompt:
    is_paused = turn.reply["stop_reason"] == "pause_turn"
    require(is_paused != bool(new_prompt.messages), "a paused turn takes no messages, and any other needs some")
    if _has_image(new_prompt.messages) and not _has_image(turn.prompt.messages):
        raise HttpError("the thread cannot take its first image", 404, "thread_not_found")
    content = [_parse_block_input(block) for block in turn.reply["content"]]
    messages = [*turn.prompt.messages, {"role": "assistant", "content": content}, *new_prompt.messages]
    return attrs.evolve(turn.prompt, messages=messages, request=new_prompt.request)


def _parse_block_input(block: JsonObject) -> JsonObject:
    return block | {"input": json.loads(block["input"])} if isinstance(block.get("input"), str) else block


def _refuse_unsupported(unsupported: list[str]) -> None:
    if unsupported:
        error = HttpError("threads do not support this request", code="thread_unsupported_request")
        error.details["unsupported"] = unsupported
        raise error


def _compute_fingerprint(request: Request) -> JsonObject:
    body = request.body
    container = body.get("container")
    return {name: body.get(name) for name in _FINGERPRINT_FIELDS} | {
        "mcp_servers": [server | {"authorization_token": None} for server in body.get("mcp_servers") or ()],
        "container.skills": container.get("skills") if isinstance(container, dict) else None,
        "anthropic-beta": set(request.betas),
        "fallbacks": "fallbacks" in body,
    }


def _get_signed_content(thinking: JsonObject, prompt: Prompt) -> object:
    return thinking["thinking"], _strip_cache_control(prompt.system), _strip_cache_control(prompt.tools)


def _strip_cache_control(blocks: Any) -> object:
    return [block | {"cache_control": None} for block in blocks] if isinstance(blocks, list) else blocks


def _count_breakpoints(tree: object) -> int:
    if isinstance(tree, dict):
        return bool(tree.get("cache_control")) + _count_breakpoints([tree.get("content"), tree.get("source")])
    return sum(map(_count_breakpoints, tree)) if isinstance(tree, list) else 0


def _has_image(messages: list[JsonObject]) -> bool:
    return any(block["type"] == "image" for message in messages for block in get_blocks(message))
