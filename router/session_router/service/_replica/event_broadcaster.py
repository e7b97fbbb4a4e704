"""Gives all the readers of a session on one replica one attachment, and tracks its parking and ownership."""

import contextlib
from collections.abc import AsyncIterator
from functools import partial
from weakref import WeakValueDictionary

import anyio

from ..._dispatch.runtime import ConditionNotifier
from ..._session.protocols import MessageQueue
from ...errors import SessionError, StoreError
from .._storage.checkpoints import load_state
from .._storage.session_table import SCHEMA
from .._storage.stored_queue import build_not_added_error
from .._storage.watched_rows import WatchedRow, read_watched_rows
from .config import ServiceConfig
from .event_relay import EventRelay
from .replica import Replica
from .shared_attachment import SharedAttachment, Subscription


class EventBroadcaster:
    """Owns the shared attachments. Each is open from its first reader's entry until its last reader's exit."""

    def __init__(self, config: ServiceConfig, replica: Replica, relay: EventRelay) -> None:
        self._config = config
        self._replica = replica
        self._relay = relay
        self._attachments: dict[Subscription, SharedAttachment] = {}
        self._unstarted: list[SharedAttachment] = []
        self._locks: WeakValueDictionary[Subscription, anyio.Lock] = WeakValueDictionary()
        self._notifier = ConditionNotifier()
        self._is_stopped = False

    async def run_attachments(self) -> None:
        """Run the attachments until cancelled. They start here, so that they inherit no reader's context variables."""
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._poll_rows)
            try:
                while True:
                    await self._notifier.wait_until(lambda: self._unstarted)
                    tasks.start_soon(self._unstarted.pop().run_attachment)
            finally:
                self._is_stopped = True
                for attachment in self._attachments.values():
                    attachment.stop_attachment()
                for attachment in self._unstarted:
                    tasks.start_soon(attachment.run_attachment)  # returns immediately, and wakes its readers

    @contextlib.asynccontextmanager
    async def subscribe_reader(
        self, subscription: Subscription, message_queue: MessageQueue, *, needs_history: bool = False
    ) -> AsyncIterator[SharedAttachment]:
        """Yield the attachment for `subscription`. `needs_history` is whether the reader replays every event."""
        # The lock makes concurrent readers load one checkpoint.
        async with self._locks.setdefault(subscription, anyio.Lock(fast_acquire=True)):
            attachment = await self._get_or_create_attachment(subscription, message_queue, needs_history=needs_history)
        attachment.reader_count += 1
        try:
            yield attachment
        finally:
            attachment.reader_count -= 1
            if not attachment.reader_count:
                await self._close_attachment(attachment)

    async def _get_or_create_attachment(
        self, subscription: Subscription, message_queue: MessageQueue, *, needs_history: bool
    ) -> SharedAttachment:
        config = self._config
        session_id = subscription.session_id
        state = None
        if not (needs_history or subscription.follow or self._find_attachment(subscription)):
            state = await load_state(config.store, config.table, session_id)
        row = (await self._read_rows([session_id])).get(session_id)
        if row is None:
            raise build_not_added_error(session_id)
        if self._is_stopped:
            raise SessionError("This replica is shutting down. Retry on another replica.")
        attachment = self._find_attachment(subscription)
        if attachment is None:
            attachment = SharedAttachment(config, self._replica, self._relay, subscription, message_queue, state)
            self._attachments[subscription] = attachment
            self._unstarted.append(attachment)
            self._notifier.notify_waiters()
        attachment.apply_row(row)  # the session may have woken since the last poll
        return attachment

    def _find_attachment(self, subscription: Subscription) -> SharedAttachment | None:
        attachment = self._attachments.get(subscription)
        return attachment if attachment and attachment.is_usable else None

    async def _close_attachment(self, attachment: SharedAttachment) -> None:
        if self._attachments.get(attachment.subscription) is attachment:
            del self._attachments[attachment.subscription]
        attachment.stop_attachment()
        with anyio.CancelScope(shield=True):
            await attachment.closed.wait()

    async def _poll_rows(self) -> None:
        while True:
            await self._notifier.wait_until(lambda: self._attachments)
            await anyio.sleep(self._config.poll)
            attachments = list(self._attachments.values())
            rows: dict[str, WatchedRow] = {}
            # Without the rows, the attachments open their own streams. The heartbeat reports the store's failure.
            with anyio.move_on_after(self._config.lease / 2), contextlib.suppress(StoreError):
                rows = await self._read_rows(list({item.subscription.session_id for item in attachments}))
            for attachment in attachments:
                attachment.apply_row(rows.get(attachment.subscription.session_id))

    async def _read_rows(self, session_ids: list[str]) -> dict[str, WatchedRow]:
        query = partial(read_watched_rows, table=self._config.table, session_ids=session_ids)
        return await self._config.store.transact(SCHEMA, query)
