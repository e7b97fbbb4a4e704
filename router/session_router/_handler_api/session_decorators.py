"""The decorators that register observers, and the hooks of a session's lifecycle."""

from collections.abc import Awaitable, Callable
from typing import Any, Unpack, overload

from ..errors import WiringError
from .registry import Registry
lazy from .. import events
lazy from .._core.outcomes import Outcome
lazy from .._core.threads import ThreadChange, ThreadState
lazy from .context import Context
lazy from .event_selectors import EventType, parse_thread_state, resolve_event_classes
lazy from .filters import Filter, Where
lazy from .reports import Answered
lazy from .routes import (
    AgentCheck,
    AttachHandler,
    CreateHook,
    ErrorHandler,
    Observer,
    SessionCheck,
)
lazy from .session_draft import SessionDraft
lazy from .signature_checks import check_handler, is_async

# Bounds of the decorators' type parameters. Each decorator returns its function unchanged, which preserves its type.
type EventFunction = Callable[[Any, Context], Awaitable[object]]
type ThreadFunction = Callable[[ThreadChange, Context], Awaitable[object]]
type AnswerFunction = Callable[[Answered, Context], Awaitable[object]]
type AttachFunction = Callable[[Context], Awaitable[object]]
type AgentCheckFunction = Callable[[dict[str, Any]], object]
type SessionCheckFunction = Callable[[dict[str, Any], Context], Awaitable[object]]
type CreateFunction = Callable[[SessionDraft], object] | Callable[[SessionDraft, Context], Awaitable[object]]
type ErrorFunction = Callable[[Exception, Context], Awaitable[object]]


class SessionDecorators(Registry):
    def on[F: EventFunction](self, *types: EventType, queued: bool = False, **where: Unpack[Where]) -> Callable[[F], F]:
        """Register an event observer: `async def handler(event, ctx)`.

        Args:
            *types: Event classes, names such as `"agent.message"`, or patterns such as `"workflow_run.*"`.
            queued: Also deliver a client event while it is queued, before the server processes it.
            **where: Filters, all of which must match: `thread`, `agent`, `run`, `tool` and `when`.

        Raises:
            WiringError: `types` is empty, a type or filter is invalid, or the handler has the wrong signature.
        """
        if not types:
            raise WiringError('Name the event types to observe, or use @router.on("*") for all.')
        classes = resolve_event_classes(types)
        filter = Filter.parse_options(where)
        patterns = tuple(event_type for event_type in types if isinstance(event_type, str) and "*" in event_type)
        if filter.tools:
            classes = frozenset(cls for cls in classes if issubclass(cls, events.ToolUse | events.Answer))
            if not classes:
                raise WiringError("tool= filters calls and their answers. Observe events.ToolUse, for instance.")

        def register_handler(function: F) -> F:
            check_handler(function, "observer", {"event": list(classes), "ctx": [Context]})
            self._add_entry(Observer(function, filter, classes=classes, queued=queued, patterns=patterns))
            return function

        return register_handler

    @overload
    def on_thread[F: ThreadFunction](self, function: F, /) -> F: ...
    @overload
    def on_thread[F: ThreadFunction](self, *states: ThreadState | str, **where: Unpack[Where]) -> Callable[[F], F]: ...
    def on_thread(self, *states: Any, **where: Unpack[Where]) -> Any:
        """Register an observer of thread state changes: `async def handler(change, ctx)`.

        Args:
            *states: The new states to observe. Defaults to all states.
            **where: Filters, all of which must match: `thread`, `agent`, `run` and `when`.

        Raises:
            WiringError: A state or filter is invalid, or the handler has the wrong signature.
        """
        if len(states) == 1 and callable(states[0]):
            return self.on_thread(**where)(states[0])
        thread_states = frozenset(map(parse_thread_state, states))
        filter = _build_thread_filter(where)

        def register_handler[F: ThreadFunction](function: F) -> F:
            check_handler(function, "thread observer", {"change": [ThreadChange], "ctx": [Context]})
            self._add_entry(Observer(function, filter, classes=frozenset([ThreadChange]), states=thread_states))
            return function

        return register_handler

    @overload
    def on_finish[F: EventFunction](self, *kinds: type[Outcome], max_attempts: int = 1) -> Callable[[F], F]: ...
    @overload
    def on_finish[F: EventFunction](self, function: F, /, *, max_attempts: int = 1) -> F: ...
    def on_finish(self, *kinds: Any, max_attempts: int = 1) -> Any:
        """Register an observer that is called once per outcome: `async def handler(outcome, ctx)`.

        Args:
            *kinds: The `Outcome` subclasses to observe. Defaults to all outcomes.
            max_attempts: How often to call the handler for one outcome while it raises. Retries have a backoff, and
                a `Service` continues them after a restart or a handover.

        Raises:
            WiringError: An argument is not an outcome class, `max_attempts` is not a positive integer, or the
                handler has the wrong signature.
        """
        if len(kinds) == 1 and callable(kinds[0]) and not isinstance(kinds[0], type):
            return self.on_finish(max_attempts=max_attempts)(kinds[0])
        if type(max_attempts) is not int or max_attempts < 1:
            raise WiringError(f"max_attempts must be a positive integer, got {max_attempts!r}.")
        if not all(isinstance(kind, type) and issubclass(kind, Outcome) for kind in kinds):
            raise WiringError("on_finish takes outcome classes, as in @router.on_finish(Done, Failed).")
        # This may include classes that attrs replaced with a slotted copy. They have no instances, so never match.
        classes = frozenset(cls for cls in Outcome.__subclasses__() if issubclass(cls, kinds or Outcome))

        def register_handler[F: EventFunction](function: F) -> F:
            check_handler(function, "outcome observer", {"outcome": kinds or [Outcome], "ctx": [Context]})
            self._add_entry(Observer(function, classes=classes, max_attempts=max_attempts))
            return function

        return register_handler

    def on_answer[F: AnswerFunction](self, function: F) -> F:
        """Register an observer of this router's answers and their delivery: `async def handler(answered, ctx)`.

        Args:
            function: The handler. It receives an `Answered`.

        Raises:
            WiringError: `function` is not async or has the wrong signature.
        """
        check_handler(function, "answer observer", {"answered": [Answered], "ctx": [Context]})
        self._add_entry(Observer(function, classes=frozenset([Answered])))
        return function

    def on_attach[F: AttachFunction](self, function: F) -> F:
        """Register a handler that runs after the history is read, before any call is handled.

        Args:
            function: `async def handler(ctx)`. An exception that it raises propagates from `attach`.

        Raises:
            WiringError: `function` is not async or has the wrong signature.
        """
        check_handler(function, "attach handler", {"ctx": [Context]})
        self._add_entry(AttachHandler(function))
        return function

    def check_agent[F: AgentCheckFunction](self, function: F) -> F:
        """Register a check of the agent's configuration, which runs on attach and when the configuration changes.

        If the check raises and the session has not started, the attach fails. A session that has started is still
        routed, but the error is reported, and is raised by each attempt to send a message.

        Args:
            function: `def check(agent)`, which raises an exception to reject the configuration.

        Raises:
            WiringError: `function` is async or is not callable.
        """
        if not callable(function) or is_async(function):
            raise WiringError("An agent check is a plain function. Write it as `def check(agent)`.")
        self._add_entry(AgentCheck(function))
        return function

    def check_session[F: SessionCheckFunction](self, function: F) -> F:
        """Register an agent check that depends on the session: `async def check(agent, ctx)`.

        It runs when `check_agent` hooks do, and also before each message and when the session's metadata changes.
        An exception has the same effect as there, and so does taking longer than 60 seconds.

        Args:
            function: The check, which raises an exception to reject the configuration.

        Raises:
            WiringError: `function` is not async or has the wrong signature.
        """
        check_handler(function, "session check", {"agent": [], "ctx": [Context]})
        self._add_entry(SessionCheck(function))
        return function

    def invalidate_checks(self) -> None:
        """Run the agent and session checks again, because the rules that they apply have changed.

        Each session that this router, or one that includes it, routes is checked at its next event or message.
        """
        self._propagate_change({})

    def count_handlers(self) -> int:
        """Return the number of handlers, middleware and routers that were added directly to this router."""
        return len(self._entries) + len(self._middleware)

    def before_create[F: CreateFunction](self, function: F) -> F:
        """Register a hook that adjusts the tools of each session that this router creates, before the agent checks.

        Args:
            function: `def hook(draft)`, which changes `draft.tools` in place. If it raises, nothing is created.
                `async def hook(draft, ctx)` also gets a context, whose session has the draft's fields and no id.

        Raises:
            WiringError: `function` has neither signature.
        """
        if not callable(function):
            raise WiringError("A before_create hook is a function. Write it as `def hook(draft)`.")
        if is_async(function):
            check_handler(function, "before_create hook", {"draft": [SessionDraft], "ctx": [Context]})
        self._add_entry(CreateHook(function))
        return function

    def on_error[F: ErrorFunction](self, function: F) -> F:
        """Register a handler of exceptions from observers, approvers and tools: `async def handler(error, ctx)`.

        Args:
            function: The handler.

        Raises:
            WiringError: `function` is not async or has the wrong signature.
        """
        check_handler(function, "error handler", {"error": [Exception], "ctx": [Context]})
        self._add_entry(ErrorHandler(function))
        return function


def _build_thread_filter(where: Where) -> Filter:
    if "tool" in where:
        raise WiringError("tool= does not apply to a thread state change. Filter by thread=, agent=, run= or when=.")
    return Filter.parse_options(where)
