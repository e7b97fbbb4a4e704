"""Interrupts a session that has reached a cost limit."""

from collections.abc import Awaitable, Callable
from decimal import Decimal
from weakref import WeakSet

from session_router import Context, Log, Router, Session, events


class CostGuard(Router):
    """Interrupts a session that continues to work after its reported cost has reached `cents`.

    The server reports the cost only around idle events, so a session can exceed the limit. For a hard limit,
    create the session with a budget.

    Args:
        cents: The limit, in cents.
        on_limit: Awaited as `on_limit(cents_spent, ctx)` instead of the interrupt, at most once per turn.

    Raises:
        ValueError: If `cents` is not a positive integer.
    """

    def __init__(self, cents: int, on_limit: Callable[[Decimal, Context], Awaitable[object]] | None = None) -> None:
        super().__init__()
        if type(cents) is not int or cents <= 0:
            raise ValueError(f"cents must be a positive integer, got {cents!r}.")
        self._limit_cents = cents
        self._on_limit = on_limit
        self._stopped_sessions: WeakSet[Session] = WeakSet()
        # Check when work starts, not on usage events: most of those directly precede the end of the turn.
        self.on(events.SessionThreadStatusRunning, events.SpanModelRequestStart)(self._check_cost)
        self.on(events.UserMessage, events.UserDefineOutcome)(self._rearm_limit)

    async def _rearm_limit(self, event: events.Event, ctx: Context) -> None:
        if ctx.session is not None:
            self._stopped_sessions.discard(ctx.session)

    async def _check_cost(self, event: events.Event, ctx: Context) -> None:
        session = ctx.session
        if session is None or session in self._stopped_sessions or session.status != "running":
            return
        cents_spent = convert_to_cents(session.usage.list_cost)
        if cents_spent < self._limit_cents:
            return
        self._stopped_sessions.add(session)
        Log(session=session.id).warning("the cost limit is reached", cents=float(cents_spent), limit=self._limit_cents)
        try:
            await (self._on_limit(cents_spent, ctx) if self._on_limit else session.interrupt())
        except BaseException:
            self._stopped_sessions.discard(session)  # retry at the next event that starts work
            raise


def convert_to_cents(cost: events.Money | None) -> Decimal:
    """Return `cost` in cents. The API documents whole cents, but has also sent dollars, such as "0.02"."""
    amount = cost.amount if cost else "0"
    return Decimal(amount) * (100 if "." in amount else 1)
