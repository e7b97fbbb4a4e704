"""Calls a tool or its recover hook, and converts what it returns or raises to a result."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import anyio

from .._core.calls import copy_call
from .._handler_api.content import JsonObject
from .._handler_api.deferrals import Defer
from .._handler_api.reports import AuditRecord
from .._handler_api.routes import HandlerSkipped
from .._handler_api.tools.sdk_errors import convert_tool_error, unwrap_exception_group
from .._logging import describe_error
from .._store.store import get_backend
from .._tracing import get_tracer, open_span, record_error
from ..errors import LimitError, ToolError
from . import answers
from .audit_queue import AuditQueue
from .isolation import HandlerAbandoned
from .runtime import Runtime
from .tool_run import ToolRun
lazy from .tool_contexts import ToolContexts


class ToolInvoker:
    def __init__(self, runtime: Runtime, audit: AuditQueue) -> None:
        self._runtime = runtime
        self._audit = audit
        self._thread_limiter: anyio.CapacityLimiter | None = None
        self._tool_contexts: ToolContexts | None = None

    async def trace_tool(self, run: ToolRun) -> object:
        if (tracer := get_tracer()) is None:
            return await self._invoke_tool(run)
        attributes = {
            "gen_ai.tool.name": run.call.name,
            "gen_ai.tool.type": "function",
            "gen_ai.tool.call.id": run.call.id,
            "gen_ai.conversation.id": run.ctx.origin,
            "gen_ai.agent.name": run.ctx.thread.agent_name,
        }
        with open_span(tracer, "execute_tool", run.call.name, attributes) as span:
            try:
                return await self._invoke_tool(run)
            finally:
                if run.is_cancelled:
                    record_error(span, "timeout" if run.timeout_scope.cancelled_caught else "cancelled")
                elif run.event and run.event.get("is_error"):  # an exception then replaces this type
                    record_error(span, "invalid_result")

    async def run_recover_hook(self, run: ToolRun) -> JsonObject | None:
        tool = run.handler.tool
        if tool.recover is None:
            return None
        try:
            with anyio.move_on_after(tool.timeout):
                value = await self._runtime.run_handler(partial(tool.recover, run.call, run.ctx))
                return None if value is None else self._build_result(run, value)
        except ToolError as error:
            run.free_business_key()
            return self.handle_failure(run, error)
        except Exception as error:
            self.handle_failure(run, error)
        return None

    def handle_failure(self, run: ToolRun, error: Exception) -> JsonObject:
        """Return the error result for `error`. Log and report it unless it is a ToolError or a skip."""
        if (tool_error := convert_tool_error(unwrap_exception_group(error))) is not None:
            return answers.convert_to_error_result(run.call, tool_error)
        if isinstance(error, HandlerSkipped):
            return answers.build_error_result(run.call, answers.format_denial(""))
        self._runtime.log.error("a tool failed", call=run.call.id, tool=run.call.name, **describe_error(error))
        self._runtime.spawn_task(self._runtime.report_error, error, run.ctx)
        return answers.build_error_result(run.call, run.handler.tool.describe_failure(error))

    async def _invoke_tool(self, run: ToolRun) -> object:
        tool = run.handler.tool
        if tool.context_factory:
            self._tool_contexts = self._tool_contexts or ToolContexts(self._runtime)
            function = await self._tool_contexts.bind_arguments(tool, run.arguments)
        else:
            function = tool.bind_arguments(run.arguments, run.call, run.ctx)
        await self._runtime.loop_backend.checkpoint_if_cancelled()
        run.mark_claims_spent()
        try:
            value = await self._call_function(run, function)
        except ToolError as error:  # means no effect only if the tool raised it, not its middleware
            run.free_business_key()
            run.event = self.handle_failure(run, error)
            raise
        run.event = self._build_result(run, value)
        run.has_succeeded = True
        if run.is_cancelled and run.event and self._audit.is_enabled:
            record = AuditRecord(call=copy_call(run.call), decision="result", by="tool", delivered=False)
            self._audit.submit_record(record, run.ctx.thread)
        return value

    async def _call_function(self, run: ToolRun, function: Callable[[], Any]) -> object:
        if run.handler.tool.is_async:
            return await function()

        def call_with_pinned_claims() -> object:
            with get_backend(self._runtime.store).pin_claims(run.claims):
                return function()

        # A thread cannot be cancelled, so wait for it: a business key can still use its result.
        self._thread_limiter = self._thread_limiter or anyio.CapacityLimiter(math.inf)
        run.is_in_thread = True
        try:
            with anyio.CancelScope(shield=True) as run.shield_scope:
                value = await anyio.to_thread.run_sync(
                    call_with_pinned_claims, abandon_on_cancel=True, limiter=self._thread_limiter
                )
        finally:
            run.is_in_thread = False
            if run.is_cancelled:
                run.scope.cancel()
        if run.shield_scope.cancelled_caught:
            raise HandlerAbandoned
        return await value if inspect.isawaitable(value) else value

    def _build_result(self, run: ToolRun, value: object) -> JsonObject | None:
        """Return the result event for `value`, or None if it defers the call."""
        if isinstance(value, Defer):
            run.defer = value
            return None
        try:
            return answers.build_result(run.call, value)
        except LimitError as error:
            self.handle_failure(run, error)
            return answers.build_error_result(
                run.call, f"The tool ran, but its result is too large to deliver. {error}"
            )
        except Exception as error:
            self.handle_failure(run, error)
            return answers.build_error_result(run.call, "The tool ran, but what it returned cannot be written as JSON.")
