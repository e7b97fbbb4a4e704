"""Keeps the SDK's async context manager tools entered, from their first call until the attach or turn ends."""

from collections.abc import Callable
from functools import partial
from typing import Any

import anyio
from attrs import define, field
lazy import pydantic

from .._handler_api.tools.sdk_tool import SdkTool
from .._handler_api.tools.tool import Tool
from .._logging import describe_error
from .runtime import Runtime

_EXIT_TIMEOUT = 5.0


@define(eq=False)
class _ToolContext:
    function: Callable[..., Any] | None = None
    error: Exception = field(factory=lambda: RuntimeError("The tool's context manager was cancelled."))
    entered: anyio.Event = field(factory=anyio.Event)
    exit_requested: anyio.Event = field(factory=anyio.Event)
    scope: anyio.CancelScope = field(factory=lambda: anyio.CancelScope(shield=True))


class ToolContexts:
    """Enters and exits each context manager in a task of its own, as a task group inside it requires."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._contexts: dict[SdkTool, _ToolContext] = {}

    async def bind_arguments(self, tool: Tool, arguments: dict[str, Any]) -> Callable[[], Any]:
        assert isinstance(tool, SdkTool)
        return partial(tool.call_entered, await self._enter_tool(tool), arguments)

    async def _enter_tool(self, tool: SdkTool) -> Callable[..., Any]:
        """Return the function that the context manager yields. After a failure, the next call enters it again."""
        if tool not in self._contexts:
            self._contexts[tool] = _ToolContext()
            self._runtime.spawn_task(self._supervise_context, tool, self._contexts[tool])
        context = self._contexts[tool]
        await context.entered.wait()
        if context.function is None:
            raise context.error
        return context.function

    async def _supervise_context(self, tool: SdkTool, context: _ToolContext) -> None:
        """Convert the runtime's cancellation to a normal exit, so that the code after `yield` can await."""
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._hold_context, tool, context)
            try:
                await context.exit_requested.wait()
            finally:
                context.exit_requested.set()
                context.scope.deadline = anyio.current_time() + _EXIT_TIMEOUT

    async def _hold_context(self, tool: SdkTool, context: _ToolContext) -> None:
        assert tool.context_factory
        try:
            with context.scope:
                async with tool.context_factory() as function:
                    context.function = pydantic.validate_call(function)
                    context.entered.set()
                    await context.exit_requested.wait()
        except Exception as error:
            context.error = error
            if context.function:  # otherwise the waiting call reports it
                self._runtime.log.error("a tool's context manager failed", tool=tool.name, **describe_error(error))
        finally:
            del self._contexts[tool]
            context.entered.set()
            context.exit_requested.set()
