"""The handler types, and the routing table that is built from a router and its nested routers."""

import difflib
from collections.abc import Awaitable, Callable
from functools import cached_property
from typing import Any

from attrs import evolve, field, frozen

from .. import events
from .._core.calls import Call
from ..errors import WiringError
from .context import Context
from .filters import BUILT_IN_TOOLS, Filter
from .output_tool import OutputTool
from .reachability import check_approver
from .signature_checks import format_suggestion, get_function_name
from .tools.tool import Tool

type CallNext = Callable[[], Awaitable[Any]]
"""The function that middleware awaits to run the wrapped handler."""
type Middleware = Callable[[Any, Context, CallNext], Awaitable[object]]

# A child thread emits these events on its own stream. The server does not always copy them to the primary stream.
_CHILD_STREAM_EVENT_CLASSES = (
    events.AgentMessage,
    events.AgentThinking,
    events.ToolUse,
    events.Answer,
    events.AgentThreadMessageSent,
    events.AgentThreadMessageReceived,
    events.AgentThreadContextCompacted,
    events.SessionError,
    events.SpanModelRequestStart,
    events.SpanModelRequestEnd,
    events.PreviewEvent,
    events.Unknown,
)


class HandlerSkipped(Exception):
    """Middleware returned without calling the handler."""


@frozen(eq=False)
class Handler:
    """A registered function, with its filter and the middleware that wraps it."""

    function: Callable[..., Any]
    filter: Filter = Filter()
    middleware: tuple[Middleware, ...] = field(default=(), kw_only=True)

    @cached_property
    def name(self) -> str:
        return get_function_name(self.function)

    async def run_with_middleware(self, item: object, ctx: Context, handle: CallNext) -> Any:
        """Run `handle` inside the middleware, which can observe or skip it but cannot change its result.

        Otherwise a missing `return` or a broad `except` in middleware would discard a denial.
        """
        if not self.middleware:
            return await handle()
        results: list[Any] = []
        errors: list[Exception] = []
        has_started = False

        async def call_middleware(depth: int) -> Any:
            nonlocal has_started
            if depth < len(self.middleware):
                await self.middleware[depth](item, ctx, lambda: call_middleware(depth + 1))
                return results[0] if results else None
            if has_started:
                raise RuntimeError("Middleware may await call_next() only once.")
            has_started = True
            try:
                results.append(await handle())
            except Exception as error:
                errors.append(error)
                raise
            return results[0]

        await call_middleware(0)
        if errors:
            raise errors[0]
        if not results:
            raise RuntimeError("Middleware cancelled the handler.") if has_started else HandlerSkipped()
        return results[0]


@frozen(eq=False, kw_only=True)
class Observer(Handler):
    classes: frozenset[type]
    """The event, thread change or outcome classes to observe."""
    queued: bool = False
    patterns: tuple[str, ...] = ()
    """Wildcard patterns, which also match event types that are newer than this library."""
    states: frozenset[str] = frozenset()
    max_attempts: int = 1
    retry_key: str = ""
    """Identifies the handler in the store, if `max_attempts` is above 1."""
    unconditional_classes: frozenset[type] = field(init=False)
    """The classes that need no filter check and no middleware, so dispatch can call `function` directly."""

    @unconditional_classes.default
    def _compute_unconditional_classes(self) -> frozenset[type]:
        if self.states or self.middleware or self.retry_key or not self.filter.is_empty:
            return frozenset()
        return frozenset(cls for cls in self.classes if self.queued or not issubclass(cls, events.ClientEvent))


@frozen(eq=False, kw_only=True)
class Approver(Handler):
    timeout: float
    gate: bool
    fallback: bool
    recheck: bool = False
    restrict_only: bool = False


@frozen(eq=False)
class StartCheck(Handler):
    """Can deny a call directly before its tool starts."""


@frozen(eq=False)
class CloseHandler(Handler):
    """Receives each call that has closed."""


@frozen(eq=False)
class Escalation(Handler):
    """Decides the calls that an approver escalated."""


@frozen(eq=False)
class AttachHandler(Handler):
    """Runs once per attach, after the history is read."""


@frozen(eq=False)
class AgentCheck(Handler):
    """Validates the agent's configuration."""


@frozen(eq=False)
class SessionCheck(Handler):
    """Validates the agent's configuration for one session or conversation."""


@frozen(eq=False)
class CreateHook(Handler):
    """Adjusts a session before it is created."""


@frozen(eq=False)
class Auditor(Handler):
    """Records each step in the handling of a call."""


@frozen(eq=False)
class ErrorHandler(Handler):
    """Receives the exceptions of other handlers."""


@frozen(eq=False, kw_only=True)
class ToolHandler(Handler):
    tool: Tool


class Routes:
    """The routing table: handlers grouped by type, each list in registration order."""

    def __init__(self, handlers: list[Handler]) -> None:
        tool_names = {handler.tool.name for handler in _select_handlers(handlers, ToolHandler)}
        handlers = [
            evolve(handler, filter=handler.filter.resolve_policy_names(tool_names)) if handler.filter.tools else handler
            for handler in handlers
        ]
        self.observers: dict[type, list[Observer]] = {}
        self.retried_observers: dict[str, Observer] = {}
        self.approvers = sorted(_select_handlers(handlers, Approver), key=lambda handler: handler.fallback)
        self.attach_handlers = _select_handlers(handlers, AttachHandler)
        self.agent_checks = _select_handlers(handlers, AgentCheck)
        if any(approver.filter.tools or approver.filter.agents for approver in self.approvers):
            self.agent_checks.append(AgentCheck(self._check_approvers))
        self.session_checks = _select_handlers(handlers, SessionCheck)
        self.create_hooks = _select_handlers(handlers, CreateHook)
        self.auditors = _select_handlers(handlers, Auditor)
        self.escalations = _select_handlers(handlers, Escalation)
        self.start_checks = _select_handlers(handlers, StartCheck)
        self.close_handlers = _select_handlers(handlers, CloseHandler)
        self.error_handlers = _select_handlers(handlers, ErrorHandler)
        self.tools = {handler.tool.name: handler for handler in _select_handlers(handlers, ToolHandler)}
        tools = (handler.tool for handler in self.tools.values())
        self.output_tool = next((tool for tool in tools if isinstance(tool, OutputTool)), None)
        if self.output_tool:
            self.agent_checks.append(AgentCheck(self.output_tool.check_agent))
        self.has_agent_or_thread_filters = any(handler.filter.agents or handler.filter.threads for handler in handlers)
        self.child_stream_filters: list[Filter] = []
        """The filters of observers that need the streams of child threads."""
        self.preview_filters: list[Filter] = []
        """The filters of observers of preview events."""
        for observer in _select_handlers(handlers, Observer):
            self._add_observer(observer)

    def has_tool(self, call: Call) -> bool:
        return call.kind == "custom" and call.name in self.tools

    def check_gates(self) -> None:
        """Raise WiringError for a gate with a misspelled tool name, since the intended tool would run unchecked."""
        for approver in self.approvers:
            if not (approver.gate and approver.filter.tools):
                continue
            for name in approver.filter.tools - BUILT_IN_TOOLS:
                if name not in self.tools and difflib.get_close_matches(name, self.tools, cutoff=0.8):
                    raise WiringError(
                        f"The gate {approver.name} names no tool of this router: {name!r}."
                        f"{format_suggestion(name, self.tools)} For an MCP tool, write mcp__server__tool."
                    )

    def _check_approvers(self, agent: dict[str, Any]) -> None:
        for approver in self.approvers:
            check_approver(approver.name, approver.filter, self.tools, agent)

    def _add_observer(self, observer: Observer) -> None:
        if observer.max_attempts > 1:
            duplicate_count = sum(other.name == observer.name for other in self.retried_observers.values())
            observer = evolve(
                observer, retry_key=observer.name + (f"#{duplicate_count + 1}" if duplicate_count else "")
            )
            self.retried_observers[observer.retry_key] = observer
        for cls in observer.classes | ({events.Unknown} if observer.patterns else set()):
            self.observers.setdefault(cls, []).append(observer)
        if observer.filter.has_child_selector and any(
            issubclass(cls, _CHILD_STREAM_EVENT_CLASSES) for cls in observer.classes
        ):
            self.child_stream_filters.append(observer.filter)
        if any(issubclass(cls, events.PreviewEvent) for cls in observer.classes):
            self.preview_filters.append(observer.filter)


def _select_handlers[H: Handler](handlers: list[Handler], cls: type[H]) -> list[H]:
    return [handler for handler in handlers if isinstance(handler, cls)]
