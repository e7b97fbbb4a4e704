"""The passive attachment that the readers of one session share on one replica."""

import contextlib
import math
from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple

import anyio

from ..._core.ordering import compute_event_key
from ..._core.session_state import SessionState
from ..._dispatch.spool import MAX_QUEUE_BYTES, Spool
from ..._handler_api.event_selectors import EventType, resolve_event_classes
from ..._handler_api.registry import add_handler, get_routes
from ..._handler_api.routes import ToolHandler
from ..._handler_api.session import Session
from ..._router import Router
from ..._session.attachment import Attachment, AttachmentOptions
from ..._session.protocols import MessageQueue
from ..._session.runtime import AttachmentState
from ..._timing import BEST_EFFORT_TIMEOUT
from ...errors import SessionError
from ...events import Event
from .._storage.session_table import NOT_FOUND_MARKER, RoutingState
from .._storage.watched_rows import WatchedRow
from .config import ServiceConfig
from .event_relay import EventRelay, StreamMode, StreamSwitch
from .history_loader import HistoryLoader, TailRecorder
from .replay_iterator import ReplayIterator
from .replay_log import LogEntry, ReplayLog, precedes_tail, select_events_after
from .replica import Replica
from .supervision import run_supervised

_MAX_READER_BACKLOG_BYTES = 32 * 2**20
_MAX_LOG_BYTES = 32 * 2**20
_CHILD_VERIFICATION_INTERVAL = 20.0
"""Seconds after which a new `watch` checks the open calls of child threads against their histories again."""
_OWNER_TIMEOUT = 2.0
"""Seconds for which the readers of a live session wait for this replica to attach to it, before they open a stream."""


class Subscription(NamedTuple):
    """What a reader requires of the attachment. Readers with equal values share one."""

    session_id: str
    follow: bool = False
    previews: bool = False
    replays_children: bool = False


class SharedAttachment:
    """It outlives parking and handovers, so that its de-duplicator gives each reader every event once."""

    def __init__(
        self,
        config: ServiceConfig,
        replica: Replica,
        relay: EventRelay,
        subscription: Subscription,
        message_queue: MessageQueue,
        restored_state: SessionState | None,
    ) -> None:
        self._config = config
        self._replica = replica
        self.subscription = subscription
        self.reader_count = 0
        self._started = anyio.Event()
        self.closed = anyio.Event()
        self._run_scope = anyio.CancelScope()
        self._error: Exception | None = None
        self._epoch: int | None = None
        self._owner_deadline = math.inf
        self._verification_time = -math.inf
        self._history_lock = anyio.Lock()
        has_history = subscription.replays_children or not (subscription.follow or restored_state)
        self._log = ReplayLog(_MAX_LOG_BYTES, follow=subscription.follow, has_history=has_history)
        self._switch = StreamSwitch(
            relay,
            subscription.session_id,
            lambda page: self._attachment.apply_listed_events(page),
            needs_previews=subscription.previews,
        )
        self._tail_recorder = TailRecorder(self._is_syncing) if restored_state else None
        self._lists_only_tail = bool(restored_state and restored_state.deduplicator.has_long_history)
        router = Router()
        for auditor in get_routes(config.router).auditors:  # a manual answer is audited like any other
            router.auditor(auditor.function)
        if output_tool := get_routes(config.router).output_tool:  # it never runs here, but outcomes depend on it
            add_handler(router, ToolHandler(output_tool.function, tool=output_tool))
        options = AttachmentOptions(
            passive=True,
            replay=has_history,
            follow=subscription.follow,
            previews=subscription.previews,
            grace=config.options.grace,
            max_backlog_bytes=_MAX_READER_BACKLOG_BYTES,
            provided=config.options.provided,
            publisher=self._tail_recorder,
        )
        self._attachment: Attachment = Attachment(
            router,
            config.client,
            subscription.session_id,
            config.store,
            options,
            state=restored_state,
            progress_tracker=self._log,
            message_queue=message_queue,
            stream_source=self._switch,
        )

    @property
    def is_usable(self) -> bool:
        return not (self._run_scope.cancel_called or self._error or self._attachment.has_failed)

    async def run_attachment(self) -> None:
        """Keep the attachment open until `stop_attachment`. Its errors go to the readers, and never propagate."""
        try:
            with self._run_scope:
                await run_supervised(self._route_session)
        except Exception as error:
            self._error = error
        finally:
            self._started.set()
            self.closed.set()

    def stop_attachment(self) -> None:
        """Close the attachment. A reader that is still open gets `SessionError`."""
        self._error = self._error or SessionError("This replica is shutting down. Retry on another replica.")
        self._attachment.fail_views(self._error)
        self._run_scope.cancel()

    def apply_row(self, row: WatchedRow | None) -> None:
        """Select the source of the events. `row` is None if the session was removed or the store cannot be read."""
        self._attachment.discard_unread_events()  # each reader has its own buffer
        has_gap = False
        if row:
            # Each claim increments the epoch. The events that another owner received were not relayed.
            local_claim_count = int(row.owner == self._replica.id)
            has_gap = self._epoch is not None and row.epoch not in (self._epoch, self._epoch + local_claim_count)
            self._epoch = row.epoch
        self._switch.set_mode(self._select_mode(row), has_gap=has_gap)

    @contextlib.asynccontextmanager
    async def open_session(self) -> AsyncIterator[Session]:
        await self._wait_until_started()
        async with self._attachment.open_view() as session:
            with anyio.move_on_after(BEST_EFFORT_TIMEOUT):
                await self._attachment.wait_until_connected()
                await self._verify_child_calls()
            yield session

    @contextlib.asynccontextmanager
    async def open_events(
        self, types: Sequence[EventType], *, replay: bool, after: str | None
    ) -> AsyncIterator[AsyncIterator[Event]]:
        await self._wait_until_started()
        async with self._attachment.open_view() as session:
            live_events = session.events(*types)  # before the replay is read, so that no event falls between them
            if not replay:
                yield live_events
                return
            with contextlib.closing(Spool(MAX_QUEUE_BYTES, _MAX_READER_BACKLOG_BYTES)) as spool:
                iterator = await self._create_replay_iterator(types, after, live_events, spool)
                try:
                    yield iterator
                finally:
                    iterator.discard_replay()

    async def _route_session(self) -> None:
        async with self._attachment.route_session():
            if self._tail_recorder and (tail := self._tail_recorder.take_events()):
                loader = self._create_loader()
                loader.admit_tail(tail)
                self._log.merge_history(loader.entries, is_complete=not self._lists_only_tail)
            self._verification_time = anyio.current_time()
            self._started.set()
            await self._attachment.wait_until(lambda: self._attachment.has_failed)

    def _is_syncing(self) -> bool:
        return self._attachment.lifecycle_state is AttachmentState.SYNCING

    async def _wait_until_started(self) -> None:
        await self._started.wait()
        if self._error:
            raise self._error

    async def _verify_child_calls(self) -> None:
        now = anyio.current_time()
        if now >= self._verification_time + _CHILD_VERIFICATION_INTERVAL:
            self._verification_time = now
            await self._attachment.verify_child_calls()

    async def _create_replay_iterator(
        self, types: Sequence[EventType], after: str | None, live_events: AsyncIterator[Event], spool: Spool
    ) -> ReplayIterator:
        classes = resolve_event_classes(types or ["*"])
        entries = await self._read_entries(after)
        return ReplayIterator(
            [event for event in select_events_after(entries, after) if type(event) in classes],
            {compute_event_key(event) for event, _ in entries if type(event) in classes},
            live_events,
            spool,
        )

    async def _read_entries(self, after: str | None) -> list[LogEntry]:
        if (entries := self._log.get_entries(after)) is not None:
            return entries
        last_entry = self._log.get_last_entry()
        async with self._history_lock:  # the listing of one reader may serve those that wait here
            if (entries := self._log.get_entries(after)) is not None:
                return entries
            loader = self._create_loader()
            await loader.load_history(after)
            # The reader's live events start after `last_entry`, and it skips only those that the listing has.
            if last_entry and not loader.is_complete and precedes_tail(last_entry, loader.entries):
                loader = self._create_loader()
                await loader.load_history(last_entry.event.id)
            return self._log.merge_history(loader.entries, is_complete=loader.is_complete)

    def _create_loader(self) -> HistoryLoader:
        return HistoryLoader(self._config.client, self.subscription.session_id, follow=self.subscription.follow)

    def _select_mode(self, row: WatchedRow | None) -> StreamMode:
        owner_deadline = self._owner_deadline
        self._owner_deadline = math.inf
        if row and row.state is RoutingState.PARKED and row.marker != NOT_FOUND_MARKER:
            return StreamMode.PARKED
        if not (row and row.state is RoutingState.LIVE and row.owner in (None, self._replica.id)):
            return StreamMode.DIRECT
        owned_session = self._replica.owned_sessions.get(self.subscription.session_id)
        owner = owned_session.attachment if owned_session else None
        # An open stream is kept until the owner has attached, which can fail repeatedly.
        min_state = AttachmentState.ROUTING if self._switch.mode is StreamMode.DIRECT else AttachmentState.SYNCING
        if owner and min_state <= owner.lifecycle_state < AttachmentState.DRAINING:
            return StreamMode.RELAYED if owner.has_previews or not self.subscription.previews else StreamMode.DIRECT
        now = anyio.current_time()
        self._owner_deadline = min(owner_deadline, now + _OWNER_TIMEOUT)
        if self._switch.mode is StreamMode.DIRECT or now >= self._owner_deadline:
            return StreamMode.DIRECT
        return StreamMode.RELAYED
