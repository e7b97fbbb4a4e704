"""Proposes repairs to a history that the API rejects. Otherwise every later request would be rejected too."""

import re
from collections.abc import Iterator

from .._handler_api.content import JsonObject
from .._http.bodies import encode_body
from ..errors import APIError
from .message_history import MessageHistory, find_blocks, is_blank_text, is_thinking

_MAX_SINGLE_RESULT_ATTEMPTS = 8
_MAX_ERROR_CHARACTERS = 300
_TEXT_RESULT_ERROR_PATTERN = r"tool_result|too (long|large|many)|exceed"


def propose_repairs(original: MessageHistory, error: APIError) -> Iterator[MessageHistory]:
    """Yield changed copies, the least changed first. The caller keeps one only if the API accepts it."""
    if error.status not in (400, 404, 413) or error.code:
        return
    base = original.copy()
    base.discard_thread("repaired")
    if "container" in error.message.lower():  # it has expired
        base.metadata.container_id = None
    if error.status == 400:
        base.remove_blocks(is_blank_text)
        if "thinking" in error.message:  # it is bound to another model, system prompt or history
            base.remove_blocks(is_thinking)
    if base.messages != original.messages or base.metadata != original.metadata:
        yield base.copy()
    if error.status == 404 or not base.has_trailing_results:
        return
    message = base.decode_messages(-1)[0]
    may_be_caused_by_text = error.status == 413 or re.search(_TEXT_RESULT_ERROR_PATTERN, error.message)
    results = [result for result in find_blocks(message, "tool_result") if may_be_caused_by_text or _has_media(result)]
    results.sort(key=lambda result: (_has_media(result), len(encode_body(result))), reverse=True)
    selections = [[result] for result in results[:_MAX_SINGLE_RESULT_ATTEMPTS]]
    if len(results) > 1:
        media_results = list(filter(_has_media, results))
        selections += [media_results, results] if 1 < len(media_results) < len(results) else [results]
    for selection in selections:
        content = [_replace_result(block, error) if block in selection else block for block in message["content"]]
        repaired = base.copy()
        repaired.replace_messages(len(base.messages) - 1, [message | {"content": content}])
        yield repaired


def _has_media(result: JsonObject) -> bool:
    content = result.get("content")
    return isinstance(content, list) and any(block.get("type") != "text" for block in content)


def _replace_result(result: JsonObject, error: APIError) -> JsonObject:
    """Keep the start of the text, which may identify what the tool did."""
    content = result.get("content") or []
    text = content if isinstance(content, str) else " ".join(block.get("text") or "" for block in content).strip()
    notice = f"The tool ran, but the API rejected its result: {error.message[:_MAX_ERROR_CHARACTERS]}"
    if text:
        notice += f"\nThe result's text began: {text[:_MAX_ERROR_CHARACTERS]}"
    fields = {name: value for name, value in result.items() if name != "status"}  # not allowed with is_error
    return fields | {"content": [{"type": "text", "text": notice}], "is_error": True}
