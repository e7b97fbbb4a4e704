"""The decorators that register the handlers of tool calls."""

from collections.abc import Awaitable, Callable
from typing import Any, Unpack, overload

from ..errors import WiringError
from .registry import Registry
lazy from .._core.calls import Call
lazy from .context import Context
lazy from .decisions import Allow, Decision, Deny, Escalate
lazy from .filters import Filter, Where
lazy from .reports import AuditRecord, CallClosed
lazy from .routes import (
    Approver,
    Auditor,
    CloseHandler,
    Escalation,
    StartCheck,
    ToolHandler,
)
lazy from .signature_checks import check_duration, check_handler
lazy from .tools.factory import RunnableTool, create_tool
lazy from .tools.tool import ToolOptions

# Bounds of the decorators' type parameters. Each decorator returns its function unchanged, which preserves its type.
type CloseFunction = Callable[[CallClosed, Context], Awaitable[object]]
type StartCheckFunction = Callable[[Call, Context], Awaitable[Deny | None]]
type AuditorFunction = Callable[[AuditRecord, Context], Awaitable[object]]
type ApproverFunction = Callable[[Call, Context], Awaitable[Decision | None]]
type EscalationFunction = Callable[[Call, Escalate, Context], Awaitable[Allow | Deny]]
type ToolFunction = Callable[..., object]


class CallDecorators(Registry):
    @overload
    def approver[F: ApproverFunction](self, function: F, /) -> F: ...
    @overload
    def approver[F: ApproverFunction](
        self,
        /,
        *,
        timeout: float = 60,
        gate: bool = False,
        fallback: bool = False,
        recheck: bool = False,
        restrict_only: bool = False,
        **where: Unpack[Where],
    ) -> Callable[[F], F]: ...
    def approver(
        self,
        function: Any = None,
        /,
        *,
        timeout: float = 60,
        gate: bool = False,
        fallback: bool = False,
        recheck: bool = False,
        restrict_only: bool = False,
        **where: Unpack[Where],
    ) -> Any:
        """Register an approver of calls that need permission: `async def approver(call, ctx)`.

        It returns `Allow`, `Deny` or `Escalate`, or None to abstain. `Deny` takes precedence over `Escalate`, and
        `Escalate` over `Allow`. The call is denied if an approver raises or times out, or if all of them abstain.
        If `tool=` names one of the router's tools, that tool requires an `Allow` regardless of its permission.

        Args:
            function: The handler, when the decorator is used without arguments.
            timeout: Seconds to wait for the approver.
            gate: Also receive the custom tool calls that the server allowed. For those, None lets the tool run.
            fallback: Consult this approver only if all other approvers abstain.
            recheck: Consult this approver again after an escalation handler allows the call, because its rules may
                have changed meanwhile. Every approver is consulted again on changed input.
            restrict_only: This approver only adds denials and escalations. Fallback approvers are still consulted,
                and a call that needs an `Allow` is denied unless another approver allows or escalates it.
            **where: Filters, all of which must match: `thread`, `agent`, `run`, `tool` and `when`.

        Raises:
            WiringError: `timeout` or a filter is invalid, or the handler has the wrong signature.
        """
        filter = _build_call_filter("approver", function, where)
        check_duration("timeout", timeout)

        def register_handler[F: ApproverFunction](function: F) -> F:
            check_handler(function, "approver", {"call": [Call], "ctx": [Context]})
            self._add_entry(
                Approver(
                    function,
                    filter,
                    timeout=timeout,
                    gate=gate,
                    fallback=fallback,
                    recheck=recheck,
                    restrict_only=restrict_only,
                )
            )
            return function

        return register_handler if function is None else register_handler(function)

    @overload
    def escalation[F: EscalationFunction](self, function: F, /) -> F: ...
    @overload
    def escalation[F: EscalationFunction](self, /, **where: Unpack[Where]) -> Callable[[F], F]: ...
    def escalation(self, function: Any = None, /, **where: Unpack[Where]) -> Any:
        """Register a handler of escalated calls: `async def handler(call, escalate, ctx)`.

        It returns `Allow` or `Deny`. The first matching handler receives the call, and is cancelled if the call closes
        or its deadline passes.

        Args:
            function: The handler, when the decorator is used without arguments.
            **where: Filters, all of which must match: `thread`, `agent`, `run`, `tool` and `when`.

        Raises:
            WiringError: A filter is invalid, the handler has the wrong signature, or an earlier escalation handler
                matches all of its calls.
        """
        filter = _build_call_filter("escalation", function, where)

        def register_handler[F: EscalationFunction](function: F) -> F:
            check_handler(function, "escalation handler", {"call": [Call], "escalate": [Escalate], "ctx": [Context]})
            self._add_entry(Escalation(function, filter))
            return function

        return register_handler if function is None else register_handler(function)

    @overload
    def tool[F: ToolFunction | RunnableTool](self, function: F, /, **options: Unpack[ToolOptions]) -> F: ...
    @overload
    def tool[F: ToolFunction | RunnableTool](self, /, **options: Unpack[ToolOptions]) -> Callable[[F], F]: ...
    def tool(self, function: Any = None, /, **options: Unpack[ToolOptions]) -> Any:
        """Register a function as a custom tool, with a schema derived from its signature and docstring.

        Parameters annotated `Call` or `Context` are injected. A sync function runs in a worker thread.

        Args:
            function: The tool, when the decorator is used without arguments. It can also be a tool object of the
                official SDK, such as one from `@beta_tool` or `async_mcp_tool`.
            **options: Any of the following.

                - `name`: The tool's name. Defaults to the function's name.
                - `description`: The description for the model. Defaults to the docstring.
                - `input_schema`: A JSON Schema to publish and check input against. The function can take `**input`.
                - `permission`: `"allow"`, `"ask"` or `"auto"`, the permission policy in `tool_definitions()`.
                - `timeout`: Seconds that a call may run. Defaults to 300.
                - `idempotent`: Whether an interrupted call is safe to run again. Defaults to False.
                - `recover`: `async def recover(call, ctx)`, which returns the result of an interrupted call, or
                  None if it is unknown.
                - `key`: The business key, which identifies duplicate requests. One or more parameter names, or a
                  function of some of the parameters, the `Call` or the `Context`.
                - `key_scope`: `"session"` (the default) or `"store"`, the scope in which `key` is unique.
                - `key_lifetime`: Seconds for which a key is valid. Required with `key_scope="store"`.

        Raises:
            WiringError: An option is invalid, the name is in use, or a parameter or schema cannot be enforced.
        """

        def register_handler[F](function: F) -> F:
            tool = create_tool(function, options)
            self._add_entry(ToolHandler(tool.function, tool=tool))
            return function

        return register_handler if function is None else register_handler(function)

    @overload
    def on_call_closed[F: CloseFunction](self, function: F, /) -> F: ...
    @overload
    def on_call_closed[F: CloseFunction](self, /, **where: Unpack[Where]) -> Callable[[F], F]: ...
    def on_call_closed(self, function: Any = None, /, **where: Unpack[Where]) -> Any:
        """Register a handler of each call that an approver or tool received: `async def handler(closed, ctx)`.

        It receives a `CallClosed` once, when the call closes for any reason. If no process is attached then, or the
        process stops before the handler returns, the next one that attaches with the same store calls it.

        Args:
            function: The handler, when the decorator is used without arguments.
            **where: Filters, all of which must match: `thread`, `agent`, `run`, `tool` and `when`, which gets the call.

        Raises:
            WiringError: A filter is invalid, or the handler has the wrong signature.
        """
        filter = _build_call_filter("on_call_closed", function, where)

        def register_handler[F: CloseFunction](function: F) -> F:
            check_handler(function, "closed call handler", {"closed": [CallClosed], "ctx": [Context]})
            self._add_entry(CloseHandler(function, filter))
            return function

        return register_handler if function is None else register_handler(function)

    @overload
    def check_tool_start[F: StartCheckFunction](self, function: F, /) -> F: ...
    @overload
    def check_tool_start[F: StartCheckFunction](self, /, **where: Unpack[Where]) -> Callable[[F], F]: ...
    def check_tool_start(self, function: Any = None, /, **where: Unpack[Where]) -> Any:
        """Register a check that runs directly before a tool of the router starts: `async def check(call, ctx)`.

        It receives the input that will run, whoever allowed the call, and returns `Deny` or None. It does not run for
        a call that gets a saved result. The call is denied if the check raises or takes longer than 60 seconds.

        Args:
            function: The handler, when the decorator is used without arguments.
            **where: Filters, all of which must match: `thread`, `agent`, `run`, `tool` and `when`.

        Raises:
            WiringError: A filter is invalid, or the handler has the wrong signature.
        """
        filter = _build_call_filter("check_tool_start", function, where)

        def register_handler[F: StartCheckFunction](function: F) -> F:
            check_handler(function, "tool start check", {"call": [Call], "ctx": [Context]})
            self._add_entry(StartCheck(function, filter))
            return function

        return register_handler if function is None else register_handler(function)

    def auditor[F: AuditorFunction](self, function: F) -> F:
        """Register an auditor of each call that this router handles: `async def auditor(record, ctx)`.

        An allow is sent, and a tool starts, only after the auditor returns. If it raises or takes longer than
        30 seconds, the call is denied.

        Args:
            function: The handler. It receives an `AuditRecord` for each step.

        Raises:
            WiringError: `function` is not async or has the wrong signature.
        """
        check_handler(function, "auditor", {"record": [AuditRecord], "ctx": [Context]})
        self._add_entry(Auditor(function))
        return function


def _build_call_filter(decorator: str, function: object, where: Where) -> Filter:
    if isinstance(function, str):
        raise WiringError(f"For one tool's calls, write @router.{decorator}(tool={function!r}).")
    return Filter.parse_options(where)
