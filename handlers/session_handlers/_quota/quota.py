"""`Quota`: a router that reserves each call's amount in the store before the call is allowed."""

import hashlib
import inspect
import json
import math
import time
from collections.abc import Callable
from decimal import Decimal
from functools import partial
from typing import Any, Literal
from uuid import UUID

from attrs import evolve

from session_router import Call, CallClosed, Context, Deny, Escalate, Router, SessionDraft

from .._policy.tools import BUILTIN_NAMES_BY_TITLE
from . import reservations
from .reservations import EXACT, SCHEMA, Reservation, Shortfall
from .tool_check import check_tool

_SESSION_TOTAL_LIFETIME = 365 * 86400.0
_PRUNE_INTERVAL = 3600.0
_MAX_EXPONENT = 400
"""Covers every float. A larger number would make exact sums slow."""


class Quota(Router):
    """Limits the number of a tool's calls, or the sum of one of their input fields, among all that share the store.

    A call's amount is reserved when it is approved. It is released if the call is denied or its tool never starts.
    A quota never allows a call: one that needs approval still needs an approver. If the tool does not exist, or the
    server may run it without asking, attaching to or creating a session raises `ConfigurationError`.

    Args:
        tool: The tool's name, such as `"refund"`, `"bash"` or `"mcp__server__tool"`.
        limit: The largest total.
        window: The seconds for which a call counts. By default it always counts.
        sum_field: The input field that holds a call's amount, with dots for a nested field. By default each call
            counts as 1. A call is denied unless its amount is a number of 0 or more.
        key: `key(call, ctx)`, which returns a string, a number, a UUID or a tuple of those. Each value has its own
            total. By default each session or conversation has one.
        on_exceeded: For a call past the limit, `"deny"`, `"escalate"`, or the `Escalate` to use.
        name: Separates the totals of quotas that have the same `tool`, `window` and `sum_field`, and equal keys.

    Raises:
        ValueError: An argument is invalid.
    """

    def __init__(
        self,
        tool: str,
        *,
        limit: float | Decimal,
        window: float | None = None,
        sum_field: str | None = None,
        key: Callable[[Call, Context], object] | None = None,
        on_exceeded: Literal["deny", "escalate"] | Escalate = "deny",
        name: str = "",
    ) -> None:
        super().__init__()
        if not (isinstance(tool, str) and tool) or "*" in tool:
            raise ValueError(f"tool must be the name of one tool, got {tool!r}.")
        if (exact_limit := _convert_amount(limit)) is None or (sum_field is None and limit != int(limit)):
            raise ValueError(f"limit must be a number of 0 or more, and whole unless sum_field is set, got {limit!r}.")
        if window is not None and not (type(window) in (int, float) and 0 < window < math.inf):
            raise ValueError(f"window must be a number of seconds above 0, or None, got {window!r}.")
        if sum_field is not None and not (isinstance(sum_field, str) and sum_field):
            raise ValueError(f"sum_field must be the name of an input field, or None, got {sum_field!r}.")
        if key is not None and not _is_key_function(key):
            raise ValueError("key must be a plain function, not async, such as `lambda call, ctx: call.input['id']`.")
        if not isinstance(on_exceeded, Escalate) and on_exceeded not in ("deny", "escalate"):
            raise ValueError(f'on_exceeded must be "deny", "escalate" or an Escalate, got {on_exceeded!r}.')
        if not isinstance(name, str):
            raise ValueError(f"name must be a string, got {name!r}.")
        self._tool = tool
        self._limit = exact_limit
        self._window = window and float(window)
        self._sum_field = sum_field
        self._key = key
        self._escalate = None if on_exceeded == "deny" else Escalate() if on_exceeded == "escalate" else on_exceeded
        self._name = name
        self._decided_by = f"quota {name or tool}"
        self._last_prune_time = -math.inf
        self.on_attach(self._check_tool)
        self.before_create(self._check_draft)
        self.approver(gate=True, recheck=True, restrict_only=True, tool=tool)(self._reserve_for_approval)
        self.check_tool_start(tool=tool)(self._reserve_for_start)
        self.on_call_closed(tool=tool)(self._resolve_reservation)

    async def _check_tool(self, ctx: Context) -> None:
        is_own_tool = ctx.get_input_schema(self._tool) is not None
        tool = self._tool if is_own_tool else BUILTIN_NAMES_BY_TITLE.get(self._tool, self._tool)
        check_tool(tool, self._sum_field, ctx)

    async def _check_draft(self, draft: SessionDraft, ctx: Context) -> None:
        await self._check_tool(ctx)

    async def _reserve_for_approval(self, call: Call, ctx: Context) -> Deny | Escalate | None:
        reservation = self._build_reservation(call, ctx)
        if isinstance(reservation, Deny):
            return reservation
        reserve = partial(reservation.reserve_for_approval, is_dry_run=ctx.is_dry_run)
        # A tool of ours reserves again, durably, when it starts.
        if (shortfall := await ctx.store.transact(SCHEMA, reserve, durable=not _is_own_tool(call, ctx))) is None:
            return None
        reason = self._describe_shortfall(reservation, shortfall)
        if self._escalate is None:
            return Deny(reason, by=self._decided_by)
        reason = f"{self._escalate.reason} {reason}".strip()
        return evolve(self._escalate, reason=reason, by=self._escalate.by or self._decided_by)

    async def _reserve_for_start(self, call: Call, ctx: Context) -> Deny | None:
        """Another client may have allowed the call, or its reservation may have left the window."""
        reservation = self._build_reservation(call, ctx)
        if isinstance(reservation, Deny):
            return reservation
        shortfall = await ctx.store.transact(SCHEMA, reservation.reserve_for_start, durable=True)
        return shortfall and Deny(self._describe_shortfall(reservation, shortfall), by=self._decided_by)

    async def _resolve_reservation(self, closed: CallClosed, ctx: Context) -> None:
        call_key = _compute_call_key(closed.call, ctx)
        if closed.has_started:
            has_freed_key = closed.status == "failed"
            resolve = partial(reservations.keep_started_rows, call_key=call_key, has_freed_key=has_freed_key)
        elif _is_own_tool(closed.call, ctx) or closed.status in ("denied", "cancelled"):
            resolve = partial(reservations.release_call, call_key=call_key)
        else:
            resolve = partial(reservations.count_escalated_rows, call_key=call_key)
        await ctx.store.transact(SCHEMA, resolve)
        if time.monotonic() >= self._last_prune_time + _PRUNE_INTERVAL and await ctx.store.transact(
            SCHEMA, reservations.prune_rows
        ):
            self._last_prune_time = time.monotonic()

    def _build_reservation(self, call: Call, ctx: Context) -> Reservation | Deny:
        amount = Decimal(1) if self._sum_field is None else _convert_amount(_get_field(call.input, self._sum_field))
        if amount is None:
            return Deny(f"{self._sum_field} must be a number of 0 or more, as it has a quota.", by=self._decided_by)
        owner = ["key", _normalize_key(self._key(call, ctx))] if self._key else ["origin", ctx.origin, ctx.generation]
        return Reservation(
            call_key=_compute_call_key(call, ctx),
            # Without the limit, so that changing it keeps the usage.
            bucket=_compute_hash(self._name, self._tool, self._sum_field, self._window, owner),
            business_key=ctx.compute_business_key(call),
            amount=amount,
            limit=self._limit,
            window=self._window,
            bucket_lifetime=self._window or (None if self._key else _SESSION_TOTAL_LIFETIME),
            can_escalate=self._escalate is not None,
        )

    def _describe_shortfall(self, reservation: Reservation, shortfall: Shortfall) -> str:
        period = f"in any {_format_number(Decimal(repr(self._window)))} seconds" if self._window else "in total"
        limit = _format_number(self._limit)
        remaining = _format_number(shortfall.remaining)
        text = f"The quota for {self._tool} is {limit} calls {period}, and {remaining} remain."
        if self._sum_field:
            text = (
                f"The quota for {self._tool} limits the sum of {self._sum_field} to {limit} {period}. "
                f"This call needs {_format_number(reservation.amount)}, and {remaining} remains."
            )
        if shortfall.retry_after is None:
            return f"{text} Waiting will not help."
        return f"{text} Enough is free again in {max(math.ceil(shortfall.retry_after), 1)} seconds."


def _is_own_tool(call: Call, ctx: Context) -> bool:
    return call.kind == "custom" and ctx.get_input_schema(call.name) is not None


async def resolve_replayed_call(call: Call, ctx: Context, *, is_denied: bool) -> None:
    """Release or count the reservations of a call in a replay, where no `on_call_closed` handler runs."""
    resolve = reservations.release_call if is_denied else reservations.count_escalated_rows
    await ctx.store.transact(SCHEMA, partial(resolve, call_key=_compute_call_key(call, ctx)))


def _convert_amount(value: object) -> Decimal | None:
    """Return the number as it was written, so that 0.1 is exactly a tenth. None unless it is a valid amount."""
    if isinstance(value, bool) or not isinstance(value, int | float | Decimal):
        return None
    amount = Decimal(repr(value) if isinstance(value, float) else value)
    return amount if amount.is_finite() and amount >= 0 and abs(amount.adjusted()) <= _MAX_EXPONENT else None


def _format_number(number: Decimal) -> str:
    return f"{EXACT.normalize(number):f}"


def _get_field(input: dict[str, Any], path: str) -> object:
    value: object = input
    for name in [path] if path in input else path.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    return value


def _is_key_function(key: Callable[..., object]) -> bool:
    try:
        inspect.signature(key).bind(None, None)
    except TypeError:
        return False
    return not inspect.iscoroutinefunction(key)


def _normalize_key(key: object) -> object:
    """Give 7, 7.0 and "7" one total, so that the model cannot get another by changing a value's type."""
    if isinstance(key, tuple | list):
        return [_normalize_key(part) for part in key]
    if isinstance(key, str | int | float | Decimal | UUID):
        return str(int(key) if isinstance(key, float) and key.is_integer() else key)
    raise TypeError(f"A quota's key must return a string, number, UUID or tuple of those, got {type(key).__name__}.")


def _compute_call_key(call: Call, ctx: Context) -> str:
    return _compute_hash(ctx.origin, ctx.generation, call.id)


def _compute_hash(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()
