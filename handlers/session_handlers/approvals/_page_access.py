"""Reads an inbox on behalf of one user of the page. Every route reads through this module."""

import inspect
from collections.abc import Awaitable, Callable, Iterable

from attrs import define, evolve

from session_router import Log

from ._change_feed import Changes, FeedCursor
from ._filters import RequestFilters
from ._inbox import Inbox
from ._request import Request

type Authorize = Callable[[str, Request], Awaitable[object] | object]

_HISTORY_BATCH_SIZE = 200
_FIRST_FEED_PAGE_SIZE = 100
_FEED_PAGE_SIZE = 500


@define
class UserAccess:
    """Lasts for one HTTP request. A request that `authorize` refuses is treated as one that does not exist."""

    inbox: Inbox
    user_name: str
    _authorize: Authorize | None
    _has_logged_error: bool = False

    @property
    def is_restricted(self) -> bool:
        return self._authorize is not None

    async def get_request(self, id: str) -> Request | None:
        request = await self.inbox.get(id)
        return request if request and await self._is_authorized(request) else None

    async def list_pending(self, search: str | None) -> list[Request]:
        return await self._filter_requests(await self.inbox.pending(search=search))

    async def list_grants(self, filters: RequestFilters) -> list[Request]:
        return await self._filter_requests(await self.inbox.list_grants(**filters))

    async def list_history(self, limit: int, after: str | None, filters: RequestFilters) -> list[Request]:
        if after is not None and await self.get_request(after) is None:
            raise ValueError("after= must be the id of a request from the previous page.")
        requests: list[Request] = []
        while len(requests) < limit:
            batch = await self.inbox.list_resolved(limit=_HISTORY_BATCH_SIZE, after=after, **filters)
            requests += await self._filter_requests(batch)
            if len(batch) < _HISTORY_BATCH_SIZE:
                break
            after = batch[-1].id
        return requests[:limit]

    async def read_changes(self, cursor: str | None) -> Changes:
        """Return one page of the pending requests, or all later changes. The cursor never has a refused id."""
        requests: dict[str, Request] = {}
        is_reset = False
        async with self.inbox.store:
            while True:
                changes = await self.inbox.read_changes(
                    cursor, limit=_FEED_PAGE_SIZE if cursor else _FIRST_FEED_PAGE_SIZE
                )
                if changes.is_reset:
                    is_reset = True
                    requests.clear()
                authorized_requests = await self._filter_requests(changes.requests)
                requests |= {request.id: request for request in authorized_requests}
                cursor = changes.cursor
                position = FeedCursor.parse_cursor(cursor)
                if position and position.is_listing and authorized_requests:
                    cursor = str(evolve(position, last_id=authorized_requests[-1].id))
                    break
                if not changes.has_more:
                    if position and position.last_id:  # the last id of its revision
                        cursor = str(FeedCursor(position.revision + 1))
                    break
        return Changes(list(requests.values()), cursor, has_more=changes.has_more, is_reset=is_reset)

    async def _filter_requests(self, requests: Iterable[Request]) -> list[Request]:
        return [request for request in requests if await self._is_authorized(request)]

    async def _is_authorized(self, request: Request) -> bool:
        if self._authorize is None:
            return True
        try:
            result = self._authorize(self.user_name, request)
            while inspect.isawaitable(result):  # an awaitable is truthy
                result = await result
            return bool(result)
        except Exception as error:
            if not self._has_logged_error:  # only the type, because the message may quote the request
                Log().warning("authorize= raised, so the request is hidden", error=type(error).__name__, id=request.id)
            self._has_logged_error = True
            return False
