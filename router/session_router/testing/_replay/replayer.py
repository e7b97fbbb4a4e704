"""`Replayer`: decides recorded calls with the approver chain that live calls pass through."""

import contextlib
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any, Literal, cast

import anyio
from attrs import evolve, frozen

from ..._core.threads import Thread
from ..._dispatch.approver_chain import ApproverChain
from ..._dispatch.runtime import Runtime
from ..._handler_api.context import Context
from ..._handler_api.decisions import Deny, Escalate
from ..._handler_api.registry import Registry
from ..._http.client import Client
from ..._logging import Log
from ..._router import Router
from ..._store.store import Store, get_backend
from .recorded_calls import RecordedCall

type ReplayVerdict = Literal["allow", "escalate", "deny", "left alone", "undecided"]


@frozen(kw_only=True)
class ReplayDecision:
    """How a router would decide a recorded call.

    Attributes:
        verdict: `allow`, `escalate` or `deny`; `left alone` if no handler would answer; `undecided` after the timeout.
        by: The rule or handler that decided.
        reason: The reason of a denial or an escalation.
        error: The exception of an approver that failed, which denies the call.
        escalations: Each approver that escalated the call, with its decision.
        ctx: The context that the approvers received.
    """

    verdict: ReplayVerdict
    by: str = ""
    reason: str = ""
    error: Exception | None = None
    escalations: tuple[tuple[Callable[..., Any], Escalate], ...] = ()
    ctx: Context


class Replayer:
    """Runs a router's approvers and their middleware, and no other handler. Create one with `Replayer.open`."""

    def __init__(self, runtime: _ReplayRuntime, provided: tuple[object, ...], timeout: float) -> None:
        self._runtime = runtime
        self._provided = provided
        self._timeout = timeout

    @classmethod
    @contextlib.asynccontextmanager
    async def open(
        cls, router: Router, *, provide: Iterable[object] = (), timeout: float = math.inf
    ) -> AsyncIterator[Replayer]:
        """Open a replayer whose approvers share a new in-memory store.

        Args:
            router: The router or policy.
            provide: The objects for `ctx.get`.
            timeout: Seconds after which a call is `undecided`. Each approver's own timeout also applies.

        Raises:
            TypeError: `router` is not a router.
        """
        if not isinstance(router, Router):
            raise TypeError(f"Expected a Router or a Policy to replay, got {type(router).__name__}.")
        async with Store(":memory:") as store:
            yield cls(_ReplayRuntime(router, store), tuple(provide), timeout)

    @property
    def approvers(self) -> list[Callable[..., Any]]:
        """The approver functions of the router and of those that it includes."""
        return [approver.function for approver in self._runtime.routes.approvers]

    async def decide_call(self, recorded: RecordedCall) -> ReplayDecision:
        """Decide one call, with the store's clock at its recorded time.

        A call that the server ran without asking is decided as if it had asked.

        Args:
            recorded: The call.
        """
        await anyio.lowlevel.checkpoint()
        runtime = self._runtime
        get_backend(runtime.store).freeze_clock(recorded.timestamp)
        session = recorded.session
        ctx = Context(session, recorded.thread, runtime.store, session.id, self._provided, runtime=runtime)
        call = recorded.call
        if call.permission == "deny":
            return ReplayDecision(verdict="left alone", ctx=ctx)
        is_own_tool = runtime.routes.has_tool(call)
        if call.kind != "custom" or (is_own_tool and runtime.routes.tools[call.name].tool.permission == "ask"):
            call = evolve(call, permission="ask")
        runtime.error = None
        chain = ApproverChain(runtime, call, ctx)
        if call.asks and not chain.approvers:
            return ReplayDecision(verdict="left alone", reason="No approver matches it.", ctx=ctx)
        with anyio.move_on_after(self._timeout) as timeout_scope:
            decision = await chain.consult_approvers() or Deny("No approver allowed this call.")
        if timeout_scope.cancelled_caught:
            return ReplayDecision(verdict="undecided", ctx=ctx)
        by = chain.decided_by
        if isinstance(decision, Deny):
            return ReplayDecision(verdict="deny", by=by, reason=decision.reason, error=runtime.error, ctx=ctx)
        if isinstance(decision, Escalate):
            escalations = tuple((approver.function, escalate) for approver, escalate in chain.list_escalations())
            by = decision.by or by
            return ReplayDecision(verdict="escalate", by=by, reason=decision.reason, escalations=escalations, ctx=ctx)
        if by != "router":
            return ReplayDecision(verdict="allow", by=by, ctx=ctx)
        if is_own_tool:
            return ReplayDecision(verdict="allow", ctx=ctx)
        return ReplayDecision(verdict="left alone", reason="There is no such tool here.", ctx=ctx)


class _SilentLog(Log):
    """A failure is part of the decision, instead of one log record for each call."""

    def error(self, message: str, **fields: object) -> None:
        pass


class _ReplayClient:
    base_url = "replay"  # the scope of business keys


class _ReplayRuntime(Runtime):
    def __init__(self, router: Registry, store: Store) -> None:
        super().__init__(router, cast(Client, _ReplayClient()), store, "replay", _SilentLog())
        self.error: Exception | None = None

    async def run_handler[T](self, function: Callable[[], Awaitable[T]], cleanup_timeout: float = 0) -> T:
        return await function()  # no live call needs protection from it, so it needs no task of its own

    def spawn_task(self, function: Callable[..., Awaitable[object]], *args: Any) -> None:
        """Keep an approver's error. Neither `on_error` handlers nor the tasks of `ctx.start_task` run."""
        if function == self.report_error:
            self.error = args[0]

    def compute_business_key(self, call: Any, ctx: Context) -> str | None:
        self.record_scope = ctx.origin
        return super().compute_business_key(call, ctx)

    def create_context(self, thread: Thread) -> Context:
        raise AssertionError("only a recorded call has a context")

    async def read_last_messages(self, thread: Thread) -> tuple[str, str]:
        return "", ""

    def get_tool_names(self, call_id: str) -> tuple[str, str] | None:
        return None

    def is_record_obsolete(self, name: str) -> bool:
        return False

    def _handle_failure(self) -> None:
        pass
