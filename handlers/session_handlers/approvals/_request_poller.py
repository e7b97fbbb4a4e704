"""Waits for changes to any number of requests with one store transaction per interval."""

from collections.abc import Awaitable, Callable, Mapping

import anyio
from attrs import define, field

from session_router import Log, StoreError

from ._request_row import RequestRow

type ChangedRows = Mapping[str, RequestRow | None]
"""Rows by id. None means that the request does not exist."""
type FetchChanged = Callable[[Mapping[str, int]], Awaitable[ChangedRows]]


@define(eq=False)
class _Waiter:
    request_id: str
    change_count: int
    wakeup: anyio.Event = field(factory=anyio.Event)
    is_done: bool = False
    row: RequestRow | None = None


class RequestPoller:
    """The oldest waiter polls for all waiters, so there is no background task and no query without a waiter."""

    def __init__(self, interval: float) -> None:
        self._interval = interval
        self._waiters: dict[_Waiter, None] = {}  # an ordered set
        self._waiters_by_id: dict[str, set[_Waiter]] = {}
        self._next_poll_time = 0.0

    async def wait_for_change(self, id: str, change_count: int, fetch_changed: FetchChanged) -> RequestRow | None:
        """Return the row once it is resolved, or has a greater change count. Return None if it does not exist."""
        waiter = _Waiter(id, change_count)
        if not self._waiters:
            self._next_poll_time = anyio.current_time() + self._interval
        self._waiters[waiter] = None
        self._waiters_by_id.setdefault(id, set()).add(waiter)
        try:
            if self._oldest_waiter is not waiter:
                await waiter.wakeup.wait()  # until the request changes or this waiter is the oldest
            while not waiter.is_done:
                waiter.wakeup = anyio.Event()
                with anyio.move_on_at(self._next_poll_time):
                    await waiter.wakeup.wait()
                if not waiter.is_done:
                    await self._poll_store(fetch_changed)
            return waiter.row
        finally:
            was_polling = self._oldest_waiter is waiter
            del self._waiters[waiter]
            self._waiters_by_id[id].remove(waiter)
            if not self._waiters_by_id[id]:
                del self._waiters_by_id[id]
            if was_polling and self._oldest_waiter:
                self._oldest_waiter.wakeup.set()

    def notify_waiters(self, id: str, row: RequestRow | None) -> None:
        for waiter in self._waiters_by_id.get(id, ()):
            # Expiry and the writes of earlier releases change the state, but not the count.
            if row is None or row.change_count >= waiter.change_count + row.is_pending:
                waiter.is_done = True
                waiter.row = row
                waiter.wakeup.set()

    @property
    def _oldest_waiter(self) -> _Waiter | None:
        return next(iter(self._waiters), None)

    async def _poll_store(self, fetch_changed: FetchChanged) -> None:
        counts = {id: min(waiter.change_count for waiter in waiters) for id, waiters in self._waiters_by_id.items()}
        try:
            for id, row in (await fetch_changed(counts)).items():
                self.notify_waiters(id, row)
        except StoreError as error:  # keep waiting: an outage resolves nothing, and each request has a deadline
            Log().warning("could not poll the store for resolved approval requests", reason=str(error))
        self._next_poll_time = anyio.current_time() + self._interval
