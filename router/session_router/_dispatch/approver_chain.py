"""Runs the approvers that match one version of a call's input. Every failure results in a denial."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import anyio
from attrs import evolve

from .._core.calls import Call, copy_call
from .._handler_api.context import Context
from .._handler_api.decisions import Allow, Decision, Deny, Escalate
from .._handler_api.routes import Approver, Escalation, Handler, HandlerSkipped
from .._logging import describe_error
from ..errors import ToolError, WiringError
from .escalation_requirements import merge_escalations
from .input_change import is_same_json
from .isolation import convert_to_exception
from .runtime import Runtime

_START_CHECK_TIMEOUT = 60.0
_CHECK_TYPES = Allow, Deny, type(None)


class ApproverChain:
    """A call that needs no approval is allowed unless a matching approver objects."""

    def __init__(self, runtime: Runtime, call: Call, ctx: Context, *, is_changed: bool = False) -> None:
        self._runtime = runtime
        self.given_input = call.input
        self.call = call
        """The call with its tool's defaults, as approvers receive it."""
        self._ctx = ctx
        self._forced_denial: Deny | None = None
        self._decisions: dict[Approver, Decision | None] = {}
        self.decided_by = "router"
        routes = runtime.routes
        asks = call.asks
        # The output has no effect to guard, so only an approver that names its tool can block it.
        is_gated = not (routes.output_tool and call.name == routes.output_tool.name)
        candidates = [
            approver
            for approver in routes.approvers
            if (approver.gate and is_gated) or asks or call.name in (approver.filter.tools or ())
        ]
        if candidates or is_changed:
            self._fill_defaults()
        self.approvers = list(filter(self._matches_call, candidates))
        # An approver that names the tool and is not a gate must allow the call explicitly.
        self.allows_by_default = not asks and all(approver.gate for approver in self.approvers)

    def has_input(self, input: dict[str, Any]) -> bool:
        return is_same_json(input, self.given_input) or is_same_json(input, self.call.input)

    def list_changes(self) -> dict[Approver, dict[str, Any]]:
        """Return the other input that each approver has allowed instead of this one."""
        return {
            approver: decision.updated_input
            for approver, decision in self._decisions.items()
            if isinstance(decision, Allow)
            and decision.updated_input is not None
            and not self.has_input(decision.updated_input)
        }

    def list_escalations(self) -> list[tuple[Approver, Escalate]]:
        return [
            (approver, decision) for approver, decision in self._decisions.items() if isinstance(decision, Escalate)
        ]

    def record_allow(self, approver: Approver) -> None:
        """Do not consult `approver`, because this is the input that it allowed."""
        self._decisions[approver] = Allow()

    async def consult_approvers(self) -> Decision | None:
        """Return the combined decision. On a second call, only approvers with `recheck` run again."""
        if self.call.malformed:
            return Deny("The call could not be read.")
        if self._forced_denial:
            return self._forced_denial
        combined: Decision | None = Allow() if self.allows_by_default else None
        has_primary_decision = False
        is_permitted = self.allows_by_default
        for approver in self.approvers:
            if approver.fallback and has_primary_decision:
                break
            if approver.recheck or approver not in self._decisions:
                self._decisions[approver] = await self._run_approver(approver)
            if (decision := self._decisions[approver]) is None:
                continue
            has_primary_decision |= not (approver.fallback or approver.restrict_only)
            is_permitted |= not approver.restrict_only
            combined = self.combine_decisions(combined, decision)
            if isinstance(combined, Deny):
                return combined
        return combined if is_permitted else None

    def combine_decisions(self, first: Decision | None, second: Decision) -> Decision:
        """`Deny` takes precedence over `Escalate`, and `Escalate` over `Allow`. `first` is not a denial."""
        if not isinstance(first, Escalate) or isinstance(second, Deny):
            return second
        if isinstance(second, Allow):
            return first
        return merge_escalations(first, second) or self.deny_conflicting_escalations()

    def deny_conflicting_escalations(self) -> Deny:
        return self.deny_with_error(
            "The call was escalated more than once, and too few people are in every `approvers` list for its "
            "required_approvals. Return one Escalate for such a call, or name the same people in each."
        )

    def deny_with_error(self, message: str) -> Deny:
        """Deny the call because of a fault in the application, and report `message` as a WiringError."""
        self.decided_by = "router"
        self._runtime.log.error("denied: the decision cannot be applied", call=self.call.id, reason=message)
        self._runtime.spawn_task(self._runtime.report_error, WiringError(message), self._ctx)
        return Deny("The call could not be approved, because its approval requirements were not met.")

    def find_escalation_handler(self) -> Escalation | Deny | None:
        """Return the first matching handler, or a denial if a filter failed."""
        handler = next(filter(self._matches_call, self._runtime.routes.escalations), None)
        return self._forced_denial or handler

    async def run_start_checks(self) -> Deny | None:
        self._fill_defaults()
        for check in filter(self._matches_call, self._runtime.routes.start_checks):
            invoke = partial(check.function, copy_call(self.call), self._ctx)
            denial = self._forced_denial or await self.run_handler(check, invoke, _START_CHECK_TIMEOUT, _CHECK_TYPES)
            if isinstance(denial, Deny):
                return denial
        return None

    def _fill_defaults(self) -> None:
        """Fill in the tool's defaults, so that approvers see the input that it will get. Deny invalid input."""
        handler = self._runtime.routes.tools.get(self.call.name)
        if handler is None or self.call.kind != "custom" or self.call.malformed:
            return
        try:
            self.call = handler.tool.fill_defaults(self.call)
        except ToolError as error:
            self._forced_denial = Deny(str(error))
        except BaseException as raised:  # from a validator or a default factory
            self._forced_denial = self._handle_failure(handler, convert_to_exception(raised))

    async def _run_approver(self, approver: Approver) -> Decision | None:
        invoke = partial(approver.function, copy_call(self.call), self._ctx)
        decision = await self.run_handler(approver, invoke, approver.timeout, (Allow, Deny, Escalate, type(None)))
        return None if isinstance(decision, Allow) and self._is_scope_unknown(approver) else decision

    async def run_handler(
        self,
        handler: Handler,
        invoke: Callable[[], Awaitable[object]],
        timeout: float,
        decision_types: tuple[type, ...],
    ) -> Decision | None:
        """Return the handler's decision. A timeout, an exception or an unexpected return type gives a denial."""
        decision = await self._run_with_timeout(handler, invoke, timeout, decision_types)
        if decision is not None:
            self.decided_by = decision.by or handler.name
        if isinstance(decision, Escalate):
            return evolve(decision, by=self.decided_by)
        return decision

    async def _run_with_timeout(
        self,
        handler: Handler,
        invoke: Callable[[], Awaitable[Any]],
        timeout: float,
        decision_types: tuple[type, ...],
    ) -> Decision | None:
        get_time = self._runtime.loop_backend.current_time
        deadline = get_time() + timeout
        if handler.middleware:
            invoke = partial(handler.run_with_middleware, copy_call(self.call), self._ctx, invoke)
        decision: Decision | None = None
        is_timed_out = False
        try:
            run = self._runtime.start_handler(invoke)
            if run.is_finished:
                decision = run.get_result()
            else:
                with anyio.move_on_at(deadline) as timeout_scope:
                    decision = await run.wait_for_result()
                is_timed_out = timeout_scope.cancel_called
            # Also covers a handler that ignored the cancellation, or blocked the event loop past the deadline.
            if is_timed_out or get_time() >= deadline:
                self._runtime.log.warning("denied: no decision in time", call=self.call.id, handler=handler.name)
                return Deny(f"The call was not approved within {timeout:g} seconds.")
            if not isinstance(decision, decision_types):
                raise WiringError(f"{handler.name} returned {type(decision).__name__}. Return Allow() or Deny(reason).")
        except HandlerSkipped:
            return Deny("The call was stopped before it could be approved.")
        except Exception as error:
            return self._handle_failure(handler, error)
        return decision

    def _matches_call(self, handler: Handler) -> bool:
        call = self.call
        ctx = self._ctx
        handler_filter = handler.filter
        if handler_filter.is_empty:
            return True
        is_in_scope = handler_filter.matches_context(ctx, ctx.thread.run_id) or (
            self._is_scope_unknown(handler) and handler_filter.matches_thread(ctx.thread)
        )
        if not (is_in_scope and handler_filter.matches_tool(call.name, call.full_name)):
            return False
        try:
            return call.malformed or self._forced_denial is not None or handler_filter.matches_predicate(call, ctx)
        except BaseException as raised:
            self._forced_denial = self._handle_failure(handler, convert_to_exception(raised))
            return True

    def _is_scope_unknown(self, handler: Handler) -> bool:
        """Whether an approver filters on an agent or run that is unknown for this thread. It then cannot allow."""
        thread = self._ctx.thread
        handler_filter = handler.filter
        needs_thread_details = (
            handler_filter.agents is not None and thread.agent_name is None
        ) or handler_filter.runs is not None
        return isinstance(handler, Approver) and needs_thread_details and not thread.announced

    def _handle_failure(self, handler: Handler, error: Exception) -> Deny:
        self._runtime.log.error(
            "denied: an approver failed", call=self.call.id, handler=handler.name, **describe_error(error)
        )
        self._runtime.spawn_task(self._runtime.report_error, error, self._ctx)
        return Deny("The call could not be approved, because an approver failed.")
