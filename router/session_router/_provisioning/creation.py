"""Sends a create-session request.

The API has no idempotency key. The request therefore carries a mark in its metadata, by which its session is found if
the response is lost.
"""

import contextlib
import math
import uuid
from collections.abc import AsyncIterator, Sequence
from datetime import datetime

import anyio
from attrs import evolve

from .._core.session_labels import MARK_KEY, format_mark
from .._handler_api.content import JsonObject
from .._http.bodies import parse_object
from .._http.client import Client, get_requester
from .._http.rate_limiter import PriorityLevel
from .._http.requester import build_path
from .._logging import Log, describe_error
from ..errors import APIError
from .fields import MAX_METADATA_KEYS
from .request import CreateRequest
from .uploads import delete_uploads, upload_files

_MAX_ATTEMPTS = 3
_SEARCH_DELAYS = (0, 1, 2, 3)
"""Seconds before each search for a mark. A request can be processed late, and its session listed late."""
_SEARCH_MARGIN = 60.0
_SEARCH_PAGE_SIZE = 100
_CLEANUP_TIMEOUT = 15.0


async def _post_create_request(
    client: Client, request: CreateRequest, resources: Sequence[JsonObject], mark: str | None
) -> JsonObject:
    """Return the new session. The request is retried only if it had no effect, which `APIError.refused` also tells."""
    body = dict(request.body)
    if resources:
        body["resources"] = [*body.get("resources", ()), *resources]
    if mark:
        body["metadata"] = {**body.get("metadata", {}), MARK_KEY: mark}
    options = evolve(request.options, body=body)
    return await get_requester(client).send_request(
        "POST", build_path("sessions"), PriorityLevel.CREATE, _parse_session, options, is_idempotent=False
    )


async def _find_marked_sessions(client: Client, agent_id: str, mark: str, max_age: float) -> list[JsonObject]:
    """Return the agent's unarchived sessions with `mark`, oldest first, from the last `max_age` seconds at least."""
    sessions = []
    oldest_time = -math.inf
    async for session in client.list_sessions(agent_id=agent_id, limit=_SEARCH_PAGE_SIZE):
        # The newest session gives a lower bound of the server's time, so the local clock may be wrong.
        created_time = datetime.fromisoformat(session["created_at"]).timestamp()
        oldest_time = max(oldest_time, created_time - max_age - _SEARCH_MARGIN)
        if created_time < oldest_time:
            break
        if (session.get("metadata") or {}).get(MARK_KEY) == mark:
            sessions.append(session)
    return sessions[::-1]


@contextlib.asynccontextmanager
async def create_session_once(client: Client, request: CreateRequest) -> AsyncIterator[JsonObject]:
    """Upload the files, and yield the new session. On exit, delete any other session that a lost response hid."""
    resources = await upload_files(client, request.uploads)
    has_free_key = len(request.body.get("metadata", ())) < MAX_METADATA_KEYS
    creator = SessionCreator(client, request, format_mark(uuid.uuid4().hex) if has_free_key else None)
    try:
        yield await creator.create_session(resources)
    finally:
        await creator.delete_unused_sessions()
        if creator.session_id is None:
            await delete_uploads(client, resources)


class SessionCreator:
    """Creates one session with `mark`. If another process has sent that mark, `attempt_age` is the seconds since."""

    def __init__(
        self, client: Client, request: CreateRequest, mark: str | None, attempt_age: float | None = None
    ) -> None:
        self.session_id: str | None = None
        self._client = client
        self._request = request
        self._mark = mark
        self._start_time = anyio.current_time() - (attempt_age or 0)
        self._was_cancelled = False
        self._unresolved_count = int(attempt_age is not None)
        """The number of requests that may have created a session that is not known."""

    @property
    def has_created_nothing(self) -> bool:
        return self.session_id is None and not self._unresolved_count

    async def recover_session(self) -> str | None:
        """Return the id of the session that the other process created, if there is one."""
        if self._unresolved_count and (session := await self._poll_for_session()):
            self.session_id = session["id"]
        return self.session_id

    async def create_session(self, resources: Sequence[JsonObject]) -> JsonObject:
        # A duplicate with initial events would start to work before it could be deleted.
        can_repeat = self._mark is not None and not self._request.body.get("initial_events")
        session = None
        while session is None:
            self._unresolved_count += 1
            try:
                session = await _post_create_request(self._client, self._request, resources, self._mark)
            except anyio.get_cancelled_exc_class():
                self._was_cancelled = True
                raise
            except APIError as error:
                if error.refused:
                    self._unresolved_count -= 1
                    raise
                session = await self._find_after_error(error)
                if not (session or (can_repeat and error.transient and self._unresolved_count < _MAX_ATTEMPTS)):
                    raise
        self._unresolved_count -= 1
        self.session_id = session["id"]
        return session

    async def delete_unused_sessions(self) -> None:
        if not (self._unresolved_count and self._mark):
            return
        try:
            with anyio.fail_after(_CLEANUP_TIMEOUT, shield=True):
                if self._was_cancelled:  # the server may still be processing the request
                    await self._poll_for_session()
                for session in await self._find_sessions():
                    if session["id"] != self.session_id:
                        await self._delete_session(session)
        except (APIError, TimeoutError) as error:
            Log().warning("an unused session may remain", mark=self._mark.partition(" ")[0], **describe_error(error))

    async def _find_after_error(self, error: APIError) -> JsonObject | None:
        if self._mark is None:
            error.add_note(
                f"The session may have been created. With fewer than {MAX_METADATA_KEYS} metadata keys, "
                "it would have a mark by which to find it."
            )
            return None
        try:
            return await self._poll_for_session()
        except APIError as search_error:
            error.add_note(f"The session may have been created, with the metadata {MARK_KEY}={self._mark}.")
            raise error from search_error

    async def _poll_for_session(self) -> JsonObject | None:
        """Raise the error of the last search, since only that one can show that there is no session."""
        for delay in _SEARCH_DELAYS:
            await anyio.sleep(delay)
            try:
                if sessions := await self._find_sessions():
                    return sessions[0]
            except APIError:
                if delay == _SEARCH_DELAYS[-1]:
                    raise
        return None

    async def _find_sessions(self) -> list[JsonObject]:
        assert self._mark is not None
        max_age = anyio.current_time() - self._start_time
        return await _find_marked_sessions(self._client, self._request.body["agent"]["id"], self._mark, max_age)

    async def _delete_session(self, session: JsonObject) -> None:
        if self._request.body.get("initial_events"):
            await self._client.send_events(session["id"], [{"type": "user.interrupt"}])
        await self._client.delete_session(session["id"])


def _parse_session(body: bytes) -> JsonObject:
    session = parse_object(body)
    if not isinstance(session.get("id"), str):
        raise ValueError("A session must have an `id`.")
    return session
