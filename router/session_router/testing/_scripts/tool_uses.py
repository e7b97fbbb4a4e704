"""Tool calls as a script sees them."""

from collections.abc import Awaitable, Callable, Generator
from typing import Any

import attrs

from .._state.protocol import JsonObject, get_text
from .._state.threads import SimCall

BUILTIN_TOOLS = ("bash", "edit", "read", "write", "glob", "grep", "web_fetch", "web_search")


def build_permission_fields(permission: str | None) -> JsonObject:
    if permission is None:
        return {}
    high_risk = {"type": "auto", "evaluated_permission": {"type": "deny", "reason_code": "high_risk"}}
    evaluations = {"allow": {"type": "always_allow"}, "ask": {"type": "always_ask"}, "deny": high_risk}
    return {"evaluated_permission": permission, "evaluation": evaluations.get(permission)}


@attrs.frozen
class Result:
    """The result of a tool call, as a script receives it.

    Attributes:
        call_id: The id of the tool use event.
        allowed: False if the server's policy or the client denied the call.
        text: The result's text, or the reason for a denial.
        is_error: Whether the result is an error.
        content: The result's content blocks.
    """

    call_id: str
    allowed: bool
    text: str
    is_error: bool
    content: list[JsonObject] = attrs.field(repr=False)


@attrs.define(eq=False)
class ToolUse:
    """A call that a script can await, or pass to `Agent.gather` or `Agent.start`. `Agent.call` creates it.

    Attributes:
        event: The tool use event to emit.
        output: The result text, if the server runs the tool.
        is_error: Whether that result is an error.
    """

    event: JsonObject
    output: str
    is_error: bool
    _gather: Callable[[ToolUse], Awaitable[list[Result]]] = attrs.field(repr=False)
    call: SimCall | None = None
    """The server's record of it, once it has been made."""
    is_awaited: bool = attrs.field(default=False, init=False, repr=False)

    def __await__(self) -> Generator[Any, None, Result]:
        (result,) = yield from self._gather(self).__await__()
        return result


def build_result(call: SimCall) -> Result:
    event = call.result or {"is_error": True}
    return Result(call.id, not call.denied, get_text(event), bool(event.get("is_error")), event.get("content") or [])
