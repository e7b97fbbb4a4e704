"""Posts a message for each pending request, and updates it whenever the request changes."""

from collections.abc import Callable
from functools import partial

import anyio
from attrs import evolve

from session_router import Log, Schema, StoreError, Transaction

from . import _slack_blocks as blocks
from ._inbox import Inbox
from ._request import RequestState
from ._request_row import compute_digest
from ._request_table import RequestTable
from ._slack_api import SlackApi, SlackCallError
from ._slack_posts import LEASE_SECONDS, SCHEMA, Post, PostTable
from ._slack_rate_limit import RATE_LIMIT_SCHEMA, RateLimit

POST = "chat.postMessage"
UPDATE = "chat.update"
_MIN_INTERVALS = {POST: 1.0, UPDATE: 1.2}  # Slack allows one post a second in a channel, and 50 updates a minute
_MAX_ORDERED_RETRIES = 3
"""After this many retries a message is postponed, so that it cannot block the later ones."""
_CREDENTIAL_ERRORS = {
    "invalid_auth",
    "not_authed",
    "token_expired",
    "token_revoked",
    "account_inactive",
    "missing_scope",
}


class Publisher:
    """Makes the calls to one Slack method, `POST` or `UPDATE`, oldest request first."""

    def __init__(self, inbox: Inbox, api: SlackApi, channel: str, method: str) -> None:
        self._inbox = inbox
        self._api = api
        self._channel = channel
        self._method = method
        self._rate_limit = RateLimit(channel, method)
        self._rejected_ids: set[str] = set()
        self._failure_count = 0
        self._queued_writes: list[tuple[Schema, Callable[[Transaction], None]]] = []
        """Kept through a store outage: a message that is posted and not recorded would be posted again."""

    async def publish_forever(self) -> None:
        while True:
            try:
                await self._flush_writes()
                delay = await self._publish_next()
            except StoreError as error:
                Log().warning("could not read the requests for Slack", reason=str(error))
                delay = self._inbox.poll
            await anyio.sleep(min(delay, self._inbox.poll))

    @property
    def _posts(self) -> PostTable:
        return PostTable(self._inbox.name, self._channel)  # an inbox may get its name from a service

    async def _publish_next(self) -> float:
        """Make at most one call, and return the seconds to wait before the next attempt."""
        store = self._inbox.store
        ids = await store.transact(SCHEMA, self._list_due_ids)
        if self._method == POST and self._rejected_ids:
            self._rejected_ids.intersection_update(await self._inbox.seconds_left())
        id = next((id for id in ids if id not in self._rejected_ids), None)
        if id is None:
            return self._inbox.poll
        await anyio.lowlevel.checkpoint()
        with anyio.CancelScope(shield=True):  # cancellation must not separate a call from its record
            lease_delay = await store.transact(RATE_LIMIT_SCHEMA, self._rate_limit.acquire_lease)
            if lease_delay is not None:
                return lease_delay
            delay = 0.0
            try:
                delay = await self._publish_request(id)
            finally:
                self._queued_writes.append((RATE_LIMIT_SCHEMA, partial(self._rate_limit.release_lease, delay=delay)))
            await self._flush_writes()
        return delay

    def _list_due_ids(self, tx: Transaction) -> list[str]:
        RequestTable(self._inbox.name).expire_overdue(tx)
        return self._posts.list_unposted(tx) if self._method == POST else self._posts.list_outdated(tx)

    async def _publish_request(self, id: str) -> float:
        """Post or update one message, and return the seconds until the method may be called again."""
        post = await self._inbox.store.transact(SCHEMA, partial(self._posts.acquire_lease, id=id))
        if post is None:
            return 0
        try:
            request = await self._inbox.get(id)
        except StoreError:
            self._queue_write(self._posts.release_lease, id=id)
            raise
        if request is None or (post.ts is None and request.state is not RequestState.PENDING):
            self._queue_write(self._posts.delete_message, id=id)
            return 0
        if (post.ts is None) != (self._method == POST):  # another replica acted after the listing
            self._queue_write(self._posts.release_lease, id=id)
            return 0
        message = blocks.build_request_message(request)
        digest = compute_digest(message)
        if digest == post.digest:
            self._record_post(id, post, request.state)
            return 0
        try:
            if post.ts is None:
                options = {"channel": self._channel, "unfurl_links": False, "unfurl_media": False}
                response = await self._api.call_method(POST, **options, **message)
                post = evolve(post, channel=response["channel"], ts=response["ts"])
            else:
                await self._api.call_method(UPDATE, channel=post.channel, ts=post.ts, **message)
        except SlackCallError as error:
            return max(self._handle_error(id, error, post, request.state), _MIN_INTERVALS[self._method])
        self._record_post(id, evolve(post, digest=digest), request.state)
        self._failure_count = 0
        return _MIN_INTERVALS[self._method]

    def _record_post(self, id: str, post: Post, state: RequestState) -> None:
        if state in (RequestState.PENDING, RequestState.ALLOWED):  # the router can overrule an allow
            self._queue_write(self._posts.record_message, id=id, post=post)
        else:
            self._queue_write(self._posts.delete_message, id=id)

    def _handle_error(self, id: str, error: SlackCallError, post: Post, state: RequestState) -> float:
        """Return the backoff in seconds. A request whose lease is not released is retried when the lease expires."""
        log_fields = {"method": self._method, "request": id, "reason": error.code}
        if error.is_transient:
            Log().warning("a call to Slack failed; will retry", **log_fields)
            if error.retry_after is not None:
                self._queue_write(self._posts.release_lease, id=id)
                return error.retry_after
            self._failure_count += 1
            if self._failure_count <= _MAX_ORDERED_RETRIES:
                self._queue_write(self._posts.release_lease, id=id)
            return min(2 ** (self._failure_count - 1), LEASE_SECONDS)
        if self._method == POST and error.code == "not_in_channel":
            Log().error("invite the Slack app to the channel; will retry while the request is pending", **log_fields)
            return 0
        Log().error("Slack refused a message; will not retry", **log_fields)
        if self._method == POST or error.code in _CREDENTIAL_ERRORS:
            self._rejected_ids.add(id)  # only in memory, so that a process with corrected settings tries again
        elif state is RequestState.PENDING:  # without its row, it would be posted again
            self._record_post(id, post, state)
        else:
            self._queue_write(self._posts.delete_message, id=id)
        return 0

    def _queue_write(self, write: Callable[..., None], **arguments: object) -> None:
        self._queued_writes.append((SCHEMA, partial(write, **arguments)))

    async def _flush_writes(self) -> None:
        while self._queued_writes:
            await self._inbox.store.transact(*self._queued_writes[0])
            del self._queued_writes[0]
