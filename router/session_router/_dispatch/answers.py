"""Builds the events that answer a call. They have no thread id, because the server routes them by call id."""

import contextlib
from typing import Any, NamedTuple

import msgspec

from .._core.call_tracker import RequiredAction
from .._core.calls import Call, copy_call
from .._handler_api.content import JsonObject, build_blocks, build_result_blocks, sanitize_text
from .._handler_api.decisions import Allow, Deny, Escalate
from .._handler_api.deferrals import Defer
from .._handler_api.reports import Answered, CallStatus
from .._handler_api.tools.sdk_errors import ContentToolError, convert_tool_error
from ..errors import LimitError, SessionError, ToolError

MAX_RESULT_BYTES = 32 * 2**20
"""The API returns 413 for a larger request."""

UNKNOWN_OUTCOME_TEXT = (
    "The outcome of this call is unknown: the tool was started, but no result was recorded. "
    "It may or may not have had its effect. Check before trying it again."
)
CANCELLED_TEXT = "The call was cancelled, so the tool did not run."
TIMEOUT_UNKNOWN_TEXT = "Its outcome is unknown: it may have had its effect, or still have it. Check before retrying."
DEFERRAL_CANCELLED_TEXT = "The call was cancelled before it had a result. It may or may not have had its effect."
_DIFFERENT_INPUT_NOTICE = (
    "The tool did not run: this is the result of an earlier call with the same key but other input."
)
_ANSWER_DECODER = msgspec.json.Decoder(dict)


class SavedAnswer(NamedTuple):
    event_json: str
    is_new: bool
    """Whether this process just produced the answer, so that no other process can have sent it."""

    def decode_event(self) -> JsonObject:
        return decode_answer(self.event_json)


def build_confirmation(call: Call, decision: Allow | Deny) -> JsonObject:
    event = {"type": "user.tool_confirmation", "tool_use_id": call.id, "result": "allow"}
    if isinstance(decision, Deny):
        event["result"] = "deny"
        if decision.reason.strip():
            event["deny_message"] = sanitize_text(decision.reason)
    return event


def build_result(call: Call, value: object) -> JsonObject:
    """Raise LimitError if `value` exceeds `MAX_RESULT_BYTES`, or the encoder's error if it has no JSON form."""
    return build_result_event(call, build_result_blocks(value))


def build_error_result(call: Call, text: str) -> JsonObject:
    try:
        event = build_result_event(call, build_blocks([text]) or build_blocks(["The tool failed."]))
    except LimitError as limit_error:
        event = build_result_event(
            call, build_blocks([f"The call ended in an error whose text was not delivered. {limit_error}"])
        )
    return event | {"is_error": True}


def convert_to_error_result(call: Call, tool_error: ToolError) -> JsonObject:
    if isinstance(tool_error, ContentToolError) and isinstance(tool_error.content, list | tuple):
        with contextlib.suppress(Exception):  # the message has the text of blocks that cannot be sent
            if content := build_blocks(tool_error.content):
                return build_result_event(call, content) | {"is_error": True}
    return build_error_result(call, str(tool_error))


def format_denial(reason: str) -> str:
    return f"The call was denied, so the tool did not run. {reason}".strip()


def build_manual_answer(call: Call, required_action: RequiredAction, answer: object) -> JsonObject:
    """Validate the argument of `Session.answer` against `required_action`, and build its event."""
    if isinstance(answer, Escalate | Defer) or (isinstance(answer, type) and answer in (Allow, Deny)):
        raise TypeError("Answer with Allow(), Deny(reason), a result or a ToolError.")
    if isinstance(answer, Allow) and answer.updated_input is not None:
        raise SessionError("Session.answer cannot change input. Return this Allow from an approver or an escalation.")
    if required_action is RequiredAction.CONFIRMATION:
        if not isinstance(answer, Allow | Deny):
            raise SessionError(f"The call {call.id} waits for a confirmation. Answer it with Allow() or Deny(reason).")
        if call.malformed and isinstance(answer, Allow):
            raise SessionError(f"The call {call.id} could not be read, so it can only be denied.")
        return build_confirmation(call, answer)
    if isinstance(answer, Allow):
        raise SessionError(f"The call {call.id} needs no confirmation. Answer it with its result, or a ToolError.")
    if isinstance(answer, Deny):
        return build_error_result(call, format_denial(answer.reason))
    return _build_result_or_error(call, answer)


def build_deferred_result(call: Call, result: object) -> JsonObject:
    """Validate the argument of `answer_call`, and build its event."""
    if isinstance(result, Allow | Deny | Escalate | Defer | BaseException) and convert_tool_error(result) is None:
        raise TypeError(f"result must be a tool's result or a ToolError, not {type(result).__name__}.")
    return _build_result_or_error(call, result)


def _build_result_or_error(call: Call, result: object) -> JsonObject:
    tool_error = convert_tool_error(result)
    return build_result(call, result) if tool_error is None else convert_to_error_result(call, tool_error)


def build_business_record(event: JsonObject, fingerprint: str, workspace_id: str | None) -> JsonObject:
    return {"result": event, "input": fingerprint, "workspace": workspace_id}


def build_repeated_result(call_id: str, fingerprint: str, business_record: JsonObject) -> JsonObject:
    """Build the result of a call from the record of an earlier call with the same business key."""
    event: JsonObject = business_record["result"] | {"custom_tool_use_id": call_id}
    if business_record["input"] != fingerprint:
        event["content"] = event["content"] + build_blocks([_DIFFERENT_INPUT_NOTICE])
    return event


def convert_to_result_block(event: JsonObject) -> JsonObject:
    """Convert a result event to a `tool_result` block of the Messages API."""
    block = {"type": "tool_result", "tool_use_id": event["custom_tool_use_id"], "content": event["content"]}
    return block | {"is_error": True} if event.get("is_error") else block


def build_report(call: Call, event: JsonObject, by: str) -> Answered:
    verdict: Any = event.get("result") or ("error" if event.get("is_error") else "result")
    text = "".join(block.get("text", "") for block in event.get("content", ()))
    return Answered(call=copy_call(call), verdict=verdict, reason=event.get("deny_message", ""), by=by, text=text)


def classify_result(event: JsonObject) -> CallStatus | None:
    """Return the status that a result stands for, or None for a confirmation. A saved result has only its text."""
    if "content" not in event:
        return None
    if not event.get("is_error"):
        return "completed"
    text = event["content"][0].get("text", "")
    if text.startswith(UNKNOWN_OUTCOME_TEXT) or text.endswith(TIMEOUT_UNKNOWN_TEXT):
        return "unknown"
    if text.startswith(format_denial("")):
        return "denied"
    return "cancelled" if text == CANCELLED_TEXT else "failed"


def encode_answer(event: JsonObject) -> str:
    return msgspec.json.encode(event).decode()


def decode_answer(text: str) -> JsonObject:
    return _ANSWER_DECODER.decode(text)


def build_result_event(call: Call, content: list[JsonObject]) -> JsonObject:
    # The first check avoids encoding a copy of a very large text.
    text_length = sum(len(block.get("text", "")) for block in content)
    if text_length > MAX_RESULT_BYTES or len(msgspec.json.encode(content)) > MAX_RESULT_BYTES:
        raise LimitError(f"The result exceeds the limit of {MAX_RESULT_BYTES // 2**20} MiB of JSON.")
    return {"type": "user.custom_tool_result", "custom_tool_use_id": call.id, "content": content}
