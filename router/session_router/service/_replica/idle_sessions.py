"""Finds the idle sessions with a few reads of the workspace's session list. The result only orders attaches."""

from datetime import datetime

from attrs import Factory, frozen

from ..._handler_api.content import JsonObject
from ..._http.client import Client
from ...errors import BadRequestError

_PAGE_SIZE = 100
_MAX_IDLE_PAGES = 5
_MAX_WORKING_PAGES = 50
_WORKING_STATUSES = ("running", "rescheduling")


@frozen
class SessionStatuses:
    update_times: dict[str, float] = Factory(dict)
    """The `updated_at` of each listed idle session by id, in Unix seconds."""
    working_ids: set[str] | None = None
    """The ids of all working sessions, or None if they were not listed."""

    def is_idle(self, session_id: str) -> bool:
        return session_id in self.update_times or (self.working_ids is not None and session_id not in self.working_ids)


class IdleSessionFinder:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._page_size: int | None = _PAGE_SIZE
        self._has_many_idle_sessions = False
        self.read_count = 0

    async def find_idle_sessions(self) -> SessionStatuses:
        """List the idle sessions or, in a workspace that has too many of those, the working ones."""
        update_times = {}
        if not self._has_many_idle_sessions:
            sessions, is_complete = await self._list_sessions(("idle",), _MAX_IDLE_PAGES)
            update_times = {session["id"]: _parse_update_time(session) for session in sessions}
            if is_complete:
                return SessionStatuses(update_times)
            self._has_many_idle_sessions = True
        sessions, is_complete = await self._list_sessions(_WORKING_STATUSES, _MAX_WORKING_PAGES)
        return SessionStatuses(update_times, {session["id"] for session in sessions} if is_complete else None)

    async def _list_sessions(self, statuses: tuple[str, ...], max_pages: int) -> tuple[list[JsonObject], bool]:
        """Return the sessions that have one of `statuses`, and whether the listing ended within `max_pages`."""
        listing = self._client.list_sessions(statuses=statuses, limit=self._page_size)
        sessions: list[JsonObject] = []
        try:
            for _ in range(max_pages):
                if (page := await listing.next_page()) is None:
                    return sessions, True
                self.read_count += 1
                sessions += [session for session in page if session.get("status") in statuses]
        except BadRequestError:
            if self._page_size is None:
                raise
            self._page_size = None  # the maximum page size is undocumented, so use the default
            return await self._list_sessions(statuses, max_pages)
        return sessions, False


def _parse_update_time(session: JsonObject) -> float:
    try:
        return datetime.fromisoformat(session.get("updated_at", "")).timestamp()
    except TypeError, ValueError:
        return 0
