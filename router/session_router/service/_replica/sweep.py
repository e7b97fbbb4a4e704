"""Polls parked sessions for activity, because webhooks can be lost and no webhook reports a tool call."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from ..._core.digest import compute_digest
from ..._http.client import create_priority_view
from ..._http.rate_limiter import PriorityLevel
from ..._logging import Log, describe_error
from ...errors import APIError, BadRequestError, NotFoundError
from .._storage.idempotency_keys import IdempotencyKeyTable
from .._storage.session_table import NOT_FOUND_MARKER, SCHEMA, SUSPENDED_MARKER_PREFIX
from .._storage.wake_key_table import WakeKeyTable
from .config import ServiceConfig

_PAGE_SIZE = 100


def compute_marker(session: Mapping[str, Any]) -> str:
    """Return a digest that changes with any activity. It covers usage, in case a turn does not change `updated_at`."""
    usage = session.get("usage") or {}
    values = (session.get(key) for key in ("status", "updated_at", "archived_at"))
    return compute_digest(*values, usage.get("input_tokens"), usage.get("output_tokens"))


class Sweep:
    """Each call wakes the parked sessions whose marker has changed."""

    def __init__(self, config: ServiceConfig) -> None:
        self._store = config.store
        self._table = config.table
        self._client = create_priority_view(config.client, PriorityLevel.SWEEP)
        self._page_size: int | None = _PAGE_SIZE

    async def __call__(self) -> None:
        await self._store.transact(SCHEMA, self._table.prune_sessions)
        await self._store.transact(SCHEMA, WakeKeyTable(self._table).prune_keys)
        await self._store.transact(SCHEMA, IdempotencyKeyTable(self._table).prune_keys)
        stored_markers = await self._store.transact(SCHEMA, self._table.get_markers)
        unchecked_markers = {
            session_id: marker.removeprefix(SUSPENDED_MARKER_PREFIX) for session_id, marker in stored_markers.items()
        }
        try:
            if await self._check_listed_sessions(unchecked_markers):
                unchecked_markers = {
                    session_id: marker for session_id, marker in unchecked_markers.items() if marker != NOT_FOUND_MARKER
                }
        except BadRequestError:
            if self._page_size is None:
                raise
            self._page_size = None  # the maximum page size is undocumented, so use the default
            await self()
            return
        for session_id, marker in unchecked_markers.items():
            if await self._fetch_marker(session_id) not in (marker, None):
                await self._wake_sessions([session_id])

    async def _check_listed_sessions(self, unchecked_markers: dict[str, str]) -> bool:
        """Check sessions through the list endpoint, and remove them from `unchecked_markers`.

        Stop once one request per session is cheaper. Return whether the listing reached its end.
        """
        listing = self._client.list_sessions(limit=self._page_size)
        page_count = 0
        while len(unchecked_markers) > page_count + 1:
            if (page := await listing.next_page()) is None:
                return True
            page_count += 1
            markers = {
                session["id"]: compute_marker(session) for session in page if session.get("id") in unchecked_markers
            }
            await self._wake_sessions(
                [session_id for session_id, marker in markers.items() if unchecked_markers.pop(session_id) != marker]
            )
        return False

    async def _fetch_marker(self, session_id: str) -> str | None:
        try:
            return compute_marker(await self._client.get_session(session_id))
        except NotFoundError:
            return NOT_FOUND_MARKER
        except APIError as error:  # the other sessions are still checked
            Log(session=session_id).warning("could not check a parked session", **describe_error(error))
            return None

    async def _wake_sessions(self, session_ids: list[str]) -> None:
        if session_ids:
            await self._store.transact(SCHEMA, partial(self._table.wake_sessions, session_ids=session_ids))
