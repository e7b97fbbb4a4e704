"""The asynchronous operations on an inbox's table that its API and its handlers share."""

import itertools
import os
from collections.abc import Callable

from anyio.lowlevel import RunVar

from session_router import ConfigurationError, Context, Store, Transaction

from ..inert import visible
from ._filters import RequestFilters, build_predicate
from ._request import Request
from ._request_poller import RequestPoller
from ._request_row import RequestRow
from ._request_schema import SCHEMA
from ._request_table import Listing, RequestTable

_MAX_ROWS_PER_TRANSACTION = 500


class RequestStore:
    def __init__(self, location: str | os.PathLike[str] | Store | None, name: str, poll_interval: float) -> None:
        self.location = location
        self.table = RequestTable(name)
        self.poll_interval = poll_interval
        self._pollers: RunVar[RequestPoller] = RunVar("session_handlers.inbox")

    @property
    def store(self) -> Store:
        return self.location if isinstance(self.location, Store) else Store.get_shared_store(self.location)

    def get_routing_store(self, ctx: Context) -> Store:
        """Return `ctx.store`, which must be the same database as the inbox's store."""
        if not ctx.store.is_same(self.store):
            raise ConfigurationError(
                f"The inbox uses the store {self.store.name}, but calls are routed with {ctx.store.name}, "
                "so its requests would not be listed. Give Inbox(store=) the same location or Store object."
            )
        return ctx.store

    async def write_row(
        self, store: Store, write: Callable[[Transaction], RequestRow | None], *, durable: bool = False
    ) -> RequestRow | None:
        """Commit `write`, and pass the row that it returns to this process's waiters without a poll."""
        row = await store.transact(SCHEMA, write, durable=durable)
        if row:
            self._poller.notify_waiters(row.id, row)
        return row

    async def update_row(self, store: Store, id: str, change: Callable[[RequestRow], object]) -> RequestRow | None:
        return await self.write_row(store, lambda tx: self.table.update_row(tx, id, change), durable=True)

    async def wait_for_change(self, store: Store, id: str, change_count: int) -> RequestRow | None:
        return await self._poller.wait_for_change(
            id, change_count, lambda counts: store.transact(SCHEMA, lambda tx: self.table.get_changed_rows(tx, counts))
        )

    async def list_requests(
        self, listing: Listing, limit: int | None, after: str | None, filters: RequestFilters
    ) -> list[Request]:
        """Read in short transactions, so that a long listing does not delay the router's commits."""
        if limit is not None:
            validate_limit(limit)
        matches_request = build_predicate(filters)
        session_id = filters.get("session_id")
        origin = session_id and visible(session_id)
        after_id = None if after is None else visible(after)
        has_predicate = bool(filters.keys() - {"session_id"})
        page_size = min(limit, _MAX_ROWS_PER_TRANSACTION) if limit and not has_predicate else _MAX_ROWS_PER_TRANSACTION
        requests: list[Request] = []

        def read_page(tx: Transaction) -> list[RequestRow] | None:
            return self.table.list_rows(tx, listing, origin, after_id, page_size)

        async with self.store as store:
            while True:
                rows = await store.transact(SCHEMA, read_page)
                if rows is None:
                    raise ValueError("after= must be the id of a request from the previous page.")
                matches = filter(matches_request, map(RequestRow.build_request, rows))
                requests += itertools.islice(matches, limit and limit - len(requests))
                if len(rows) < page_size or len(requests) == limit:
                    return requests
                after_id = rows[-1].id

    @property
    def _poller(self) -> RequestPoller:
        """The poller of the current event loop."""
        if self._pollers.get(None) is None:
            self._pollers.set(RequestPoller(self.poll_interval))
        return self._pollers.get()


def validate_limit(limit: int) -> None:
    if type(limit) is not int or limit < 1:
        raise ValueError(f"limit must be a positive integer, got {limit!r}.")
