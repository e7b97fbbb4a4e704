"""The inbox's handlers, which create a request for each escalated call and keep it consistent with the call."""

import itertools
import secrets
from collections.abc import Callable
from functools import partial
from weakref import WeakValueDictionary

import anyio

from session_router import (
    Allow,
    Answered,
    Call,
    Context,
    Deny,
    Escalate,
    Log,
    Outcome,
    StoreError,
    Thread,
    Transaction,
    events,
)

from ._answer_rules import apply_checked_votes
from ._request import RequestKind, RequestState
from ._request_hooks import RequestHooks
from ._request_row import Details, PrivateDetails, RequestRow, compute_digest
from ._request_schema import SCHEMA
from ._request_store import RequestStore
from ._request_table import ID_LENGTH, close_request

_DEADLINE_MARGIN_SECONDS = 2.0
"""A request expires this long before the router's escalation timeout, so that a last answer reaches the router."""
_MAX_REQUEST_TIMEOUT = 365 * 86400.0
_WITHDRAW_TIMEOUT = 5.0


class RequestHandlers:
    def __init__(self, requests: RequestStore, *, keep_inputs: bool) -> None:
        self.hooks = RequestHooks(requests)
        self._requests = requests
        self._keep_inputs = keep_inputs
        self._creation_counter = itertools.count()
        # Both map an origin and a call id to the call's thread. They are weak, so entries end with the attach.
        self._requesting_threads: WeakValueDictionary[tuple[str, str], Thread] = WeakValueDictionary()
        """The calls that have a request."""
        self._allowed_threads: WeakValueDictionary[tuple[str, str], Thread] = WeakValueDictionary()
        """The calls whose request needs no further write if the router allows them."""

    async def request_approval(self, call: Call, escalate: Escalate, ctx: Context) -> Allow | Deny:
        # `call.input` includes the tool's defaults. Request ids are derived from the model's original input,
        # because `_reconcile_requests` has only that.
        original_call = ctx.thread.calls.get(call.id, call)
        key = ctx.origin, call.id
        is_resumed = key in self._requesting_threads
        self._requesting_threads[key] = ctx.thread
        margin = min(_DEADLINE_MARGIN_SECONDS, escalate.timeout / 10)
        timeout = min(escalate.timeout - margin, _MAX_REQUEST_TIMEOUT)
        row: RequestRow | None = None
        try:
            with anyio.move_on_after(timeout):
                while True:
                    draft = await self.build_draft(original_call, call, ctx, timeout, reads_messages=not is_resumed)
                    _apply_escalation(draft, call, escalate, ctx)
                    row = await self.open_request(draft, ctx)
                    while row and row.is_pending:
                        row = await self._process_next_change(row, ctx)
                    if not row or row.state is not RequestState.WITHDRAWN:
                        break
                    # If the call has closed, the router cancels this task before it reopens the request.
                    await anyio.sleep(4 * self._requests.poll_interval)
            if row and row.is_pending:
                row = await self._requests.update_row(ctx.store, row.id, _expire_request)
            if row and row.state is RequestState.ALLOWED and not row.details.changed_fields:
                self._allowed_threads[key] = ctx.thread
            return _build_decision(row)
        finally:
            if call.id not in ctx.thread.calls:  # at shutdown the call is still open, so its request stays pending
                await self._close_request(ctx, original_call)

    async def build_draft(
        self,
        original_call: Call,
        call: Call,
        ctx: Context,
        timeout: float,
        *,
        kind: RequestKind = "approval",
        reads_messages: bool = True,
    ) -> RequestRow:
        """Return a new row for `RequestTable.open_request`, which shows the input of `call`."""
        details = Details(kind=kind, nonces=[secrets.token_hex(8)], has_unfinished_hooks=bool(self.hooks.functions))
        if ctx.session:
            details.title = ctx.session.title
            details.external_id = ctx.session.external_id
            details.metadata = ctx.session.metadata
        user_message, agent_message = await ctx.read_last_messages() if reads_messages else ("", "")
        return RequestRow(
            id=self.compute_first_id(ctx, original_call, kind),
            origin=ctx.origin,
            call_id=call.id,
            fingerprint=_compute_fingerprint(call, ctx),
            # SQLite's clock has a resolution of 1 ms, so this keeps the requests of one commit in order.
            created_at=next(self._creation_counter) % 1000 * 1e-6,
            deadline=timeout,
            read_at=0,
            about={
                "thread_id": ctx.thread.id,
                "agent": ctx.thread.agent_name or "",
                "tool": call.full_name,
                "rule": "",
            },
            private={"input": call.input, "why": ""},
            details=details,
            private_details=PrivateDetails(user_message=user_message, agent_message=agent_message),
            keeps_input=self._keep_inputs or kind == "question",
        )

    async def open_request(self, draft: RequestRow, ctx: Context) -> RequestRow:
        """Store `draft` unless its call has a request, and start the hooks if it is new and pending."""
        store = self._requests.get_routing_store(ctx)
        row = await store.transact(SCHEMA, lambda tx: self._requests.table.open_request(tx, draft))
        if row.details.nonces[:1] == draft.details.nonces:
            self.hooks.start_hooks(row, ctx)
        return row

    def compute_first_id(self, ctx: Context, call: Call, kind: RequestKind = "approval") -> str:
        """Return the id of the call's first request of a kind."""
        identity = _compute_fingerprint(call, ctx) if kind == "approval" else [kind, ctx.generation]
        return compute_digest(self._requests.table.inbox_name, ctx.origin, call.id, identity)[:ID_LENGTH]

    async def handle_router_answer(self, answered: Answered, ctx: Context) -> None:
        """Make the request match the router's answer, which is final.

        The two can differ after `Session.answer`, a timeout, or a restart with new rules.
        """
        key = ctx.origin, answered.call.id
        was_allowed = self._allowed_threads.pop(key, None)
        if not self._requesting_threads.pop(key, None):
            return
        if answered.verdict == "deny":
            await self._update_current_row(ctx, answered.call, partial(_record_denial, answered))
        elif not was_allowed:
            await self._close_request(ctx, answered.call)

    async def handle_confirmation(self, event: events.UserToolConfirmation, ctx: Context) -> None:
        """Withdraw the request of a custom call that another client allowed: the call stays open until its result."""
        thread = self._requesting_threads.get((ctx.origin, event.call_id))
        if thread and event.call_id in thread.calls:
            await self._close_request(ctx, thread.calls[event.call_id])

    async def handle_attach(self, ctx: Context) -> None:
        if await self._reconcile_requests(ctx) and self.hooks.functions:
            for row in await ctx.store.transact(SCHEMA, partial(self._requests.table.list_pending, origin=ctx.origin)):
                if row.details.kind == "approval":
                    self.hooks.start_hooks(row, ctx)

    async def handle_outcome(self, outcome: Outcome, ctx: Context) -> None:
        await self._reconcile_requests(ctx)

    async def _reconcile_requests(self, ctx: Context) -> bool:
        """Prune old requests, withdraw those of closed calls, and track those of open calls. Return if any is open."""
        table = self._requests.table
        threads = ctx.session.threads.values() if ctx.session else [ctx.thread]
        open_calls = {
            self.compute_first_id(ctx, call): (call, thread) for thread in threads for call in thread.open_calls
        }

        def update_table(tx: Transaction) -> list[str]:
            table.prune_resolved(tx)
            return table.close_requests(tx, ctx.origin, open_calls)

        request_ids = await self._requests.get_routing_store(ctx).transact(SCHEMA, update_table)
        for request_id in request_ids:
            call, thread = open_calls[request_id]
            self._requesting_threads[ctx.origin, call.id] = thread
        return bool(request_ids)

    async def _process_next_change(self, row: RequestRow, ctx: Context) -> RequestRow | None:
        """Check the changed inputs that are queued, or else wait for an answer."""
        votes = row.private_details.unchecked_votes
        if not votes:
            with ctx.suspend_handler(row.id, timeout=row.seconds_left):
                return await self._requests.wait_for_change(ctx.store, row.id, row.change_count)
        errors: dict[str, str | None] = {}
        for vote in votes:
            updated_input = vote["updated_input"]
            denial = None if updated_input is None else await ctx.check_updated_input(updated_input)
            errors[vote["nonce"]] = (denial.reason or "An approver denies it.") if denial else None
        return await self._requests.update_row(ctx.store, row.id, partial(apply_checked_votes, errors=errors))

    async def _close_request(self, ctx: Context, call: Call) -> None:
        with anyio.move_on_after(_WITHDRAW_TIMEOUT, shield=True):
            try:
                await self._update_current_row(ctx, call, close_request)
            except StoreError as error:  # `_reconcile_requests` withdraws it at the next attach or outcome
                Log().warning("could not withdraw an approval request", call=call.id, reason=str(error))

    async def _update_current_row(self, ctx: Context, call: Call, change: Callable[[RequestRow], bool]) -> None:
        table = self._requests.table
        first_id = self.compute_first_id(ctx, call)
        await self._requests.write_row(
            ctx.store, lambda tx: table.update_row(tx, table.get_current_id(tx, ctx.origin, call.id, first_id), change)
        )


def _apply_escalation(draft: RequestRow, call: Call, escalate: Escalate, ctx: Context) -> None:
    draft.about["rule"] = escalate.by
    draft.private = {"input": call.input, "why": escalate.reason}
    draft.details.approvers = list(escalate.approvers or ())
    draft.details.required_approvals = escalate.required_approvals
    draft.private_details.part = escalate.part
    draft.private_details.schema = ctx.get_input_schema(call.name) if call.kind == "custom" else None


def _expire_request(row: RequestRow) -> None:
    if row.is_pending:
        row.resolve_request(RequestState.EXPIRED)


def _record_denial(answered: Answered, row: RequestRow) -> bool:
    """Replace any allow, so that it covers no later call."""
    is_overruled = row.state not in (RequestState.DENIED, RequestState.EXPIRED)
    if is_overruled:
        row.resolve_request(RequestState.DENIED, answered.by, answered.reason)
    return is_overruled


def _build_decision(row: RequestRow | None) -> Allow | Deny:
    if row and row.state is RequestState.ALLOWED and not row.has_erased_change:
        updated_input = row.private_details.updated_input
        return Allow(by=row.by, updated_input=updated_input, approved_by=row.details.approvals)
    if row and row.state is RequestState.DENIED:
        return Deny(row.reason or "A person denied this call.", by=row.by)
    return Deny("Nobody approved this call before its deadline.", by="deadline")


def _compute_fingerprint(call: Call, ctx: Context) -> str:
    """Hash the call with the conversation's generation, so that no allow applies after its id is reused."""
    call_digest = compute_digest(call.kind, call.server, call.name, call.input)
    return compute_digest(call_digest, ctx.generation) if ctx.generation else call_digest
