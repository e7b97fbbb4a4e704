"""The state of one attempt to run a tool."""

from typing import Any

import anyio
from attrs import define, field

from .._core.calls import Call
from .._handler_api.content import JsonObject
from .._handler_api.context import Context
from .._handler_api.deferrals import Defer
from .._handler_api.routes import ToolHandler
from .._store.backend import Claim
from .answers import SavedAnswer
from .call_job import CallJob


@define(eq=False)
class ToolRun:
    """One attempt to run the tool of a call, with the claims that it holds."""

    job: CallJob
    handler: ToolHandler
    call: Call
    ctx: Context
    scope: anyio.CancelScope
    timeout_scope: anyio.CancelScope
    """Limits the wait for the answer: first to the tool's timeout, then to that of the save."""
    finished: anyio.Event
    arguments: dict[str, Any] = field(factory=dict)
    claim: Claim | None = None
    business_claim: Claim | None = None
    event: JsonObject | None = None
    """The result event, once it is known. Middleware cannot change it after the tool has returned."""
    defer: Defer | None = None
    """What the tool or its recover hook returned instead of a result."""
    is_deferred: bool = False
    """Whether the store has a deferral of the call, from this run or an earlier one."""
    has_succeeded: bool = False
    is_in_thread: bool = False
    is_cancelled: bool = False
    saved: SavedAnswer | None = None
    shield_scope: anyio.CancelScope | None = None
    """Shields the worker thread, then the save, from cancellation of the call. Cancelled when the runtime closes."""
    save_deadline: float | None = None

    @property
    def claims(self) -> list[Claim]:
        return [claim for claim in (self.claim, self.business_claim) if claim]

    def cancel(self) -> None:
        """Cancel the run. A worker thread cannot be cancelled, so its middleware is cancelled after it ends."""
        self.is_cancelled = True
        if not self.is_in_thread:
            self.scope.cancel()

    def mark_claims_spent(self) -> None:
        for claim in self.claims:
            claim.may_have_side_effects = True

    def free_business_key(self) -> None:
        """Let another call use the key, as the tool had no effect. The call's own claim remains spent."""
        if self.business_claim:
            self.business_claim.may_have_side_effects = False
