"""Translates the Anthropic SDK's ToolError to `session_router.ToolError`."""

import inspect
import sys
from collections.abc import Awaitable, Callable
from typing import Any

lazy import anthropic.tools

from ...errors import ToolError


class ContentToolError(ToolError):
    """A ToolError whose result is `content`: text, or a list of content blocks."""

    def __init__(self, message: str, content: object = None) -> None:
        super().__init__(message)
        self.content = content


def convert_tool_error(value: object) -> ToolError | None:
    """Return `value` as a ToolError if it is this library's or the SDK's, and otherwise None."""
    if isinstance(value, ToolError):
        return value
    if isinstance(value, Exception) and "anthropic" in sys.modules and isinstance(value, anthropic.tools.ToolError):
        return ContentToolError(str(value), getattr(value, "content", None))
    return None


def unwrap_exception_group(error: Exception) -> Exception:
    """Return the single exception in nested groups, as a task group or MCP client raises, or else `error`."""
    while isinstance(error, ExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error


class ToolErrorTranslator:
    """Raises the SDK's ToolError as this library's. A class is cheaper than `contextlib.contextmanager`."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_class: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and (translated := convert_tool_error(error)) is not None and translated is not error:
            raise translated from error


async def call_async(function: Callable[..., Awaitable[Any]], /, *arguments: Any) -> Any:
    with ToolErrorTranslator():
        return await function(*arguments)


def call_sync(function: Callable[[], Any], /) -> Any:
    with ToolErrorTranslator():
        value = function()
    return call_async(lambda: value) if inspect.isawaitable(value) else value
