"""Reads the primary stream, and refreshes the session and thread objects."""

import contextlib
import itertools
import math
from collections.abc import Callable
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

import anyio

from ..._backoff import compute_backoff
from ..._core.ordering import MAX_TIMESTAMP, MIN_SORT_KEY, ReadPass, SortKey
from ..._core.outcome_rules import compute_outcome
from ..._core.outcomes import EndReason
from ..._http.client import Client, create_priority_view
from ..._http.error_mapping import MAX_RETRY_AFTER
from ..._http.rate_limiter import PriorityLevel
from ..._tasks import open_task_group
from ..._timing import LISTING_LAG, MAX_LISTING_LAG
from ...errors import APIError, NotFoundError
from ...events import Event
from ..runtime import AttachmentState, CoalescedRead, SessionRuntime
from ..scheduler import Routine
from .event_processor import EventProcessor
from .event_reader import PROBE_INTERVAL, STREAM_REJECTION_STATUSES, EventReader
from .history_lister import HistoryLister

_ATTACH_TIMEOUT = 30.0
_PROBE_TIMEOUT = 8.0
_MIN_SILENCE_BEFORE_POLL = 0.5
_VERIFICATION_DELAY = 20.0
"""Seconds from a connection until a long history is searched for events that were listed late."""
_MAX_VERIFICATION_DELAY = 60.0


class _TurnKeys(NamedTuple):
    """The sort keys of the latest status, input and agent message."""

    status: SortKey
    input: SortKey
    message: SortKey | None


class PrimaryReader(EventReader):
    def __init__(
        self,
        runtime: SessionRuntime,
        processor: EventProcessor,
        *,
        replay: bool,
        previews: bool,
        assumes_deletion: bool,
        new_session: dict[str, Any] | None,
        on_first_listing: Callable[[], None],
    ) -> None:
        super().__init__(
            runtime, processor, None, runtime.client, create_priority_view(runtime.client, PriorityLevel.RECHECK)
        )
        self._probe_client = create_priority_view(runtime.client, PriorityLevel.PROBE, timeout=_PROBE_TIMEOUT)
        self.has_previews_enabled = previews
        self.session_object: dict[str, Any] = {}
        """The session object that was read after the stream last opened."""
        self._assumes_deletion = assumes_deletion
        self._new_session = new_session
        self._attach_deadline = anyio.current_time() + _ATTACH_TIMEOUT
        self._keys_at_attach: _TurnKeys | None = None
        self._is_polling_for_missing = False
        self._poll_time = -math.inf
        self._poll_deadline = -math.inf
        self._poll_hit_time = -math.inf
        """When a poll last found events that the stream had not delivered."""
        self.silent_until = None if replay else MAX_TIMESTAMP
        self.refresh_threads = CoalescedRead(runtime, self._refresh_threads)
        self._on_first_listing = on_first_listing
        self._lister = HistoryLister(runtime)
        self._is_restored = runtime.state.deduplicator.verified_until is not None
        self._resumed_session: dict[str, Any] | None = None
        """The session object, if this connection found the session idle and unchanged since its checkpoint."""
        self._checkpoint_timestamp = runtime.state.deduplicator.latest_timestamp
        self._open_time = -math.inf
        self._gap_end = MAX_TIMESTAMP
        """The latest timestamp when the stream last opened, until the events before it have been listed again."""
        self._requested_since = MAX_TIMESTAMP
        self._gap_verifier: Routine | None = None

    @property
    def is_history_complete(self) -> bool:
        turn = self._runtime.state.turn
        initial_keys = self._keys_at_attach
        if initial_keys is None or turn.status.sort_key == initial_keys.status:
            return super().is_history_complete
        # A gap before the attach cannot change the outcome once the stream has delivered a new input or message.
        has_new_message = initial_keys.message is not None and turn.message.sort_key != initial_keys.message
        return has_new_message or turn.last_input_key != initial_keys.input or super().is_history_complete

    @property
    def last_activity_time(self) -> float:
        """The local time at which the latest event arrived or the stream last opened."""
        return max(self._last_event_time, self._poll_hit_time)

    def get_unchanged_session(self) -> dict[str, Any] | None:
        """Return the session object that the attach read, if no event has followed the checkpoint."""
        is_unchanged = self._runtime.state.deduplicator.latest_timestamp == self._checkpoint_timestamp
        return self._resumed_session if is_unchanged else None

    def _needs_second_listing(self) -> bool:
        # If nothing preceded the new turn and no outcome waits for the listing, the verification replaces it.
        return not (self._resumed_session and self.is_history_complete)

    async def relist_after_verification(self) -> None:
        """Relist once the gap before this connection has been searched for events that were listed late."""
        await self.notifier.wait_until(lambda: not self._lister.has_unverified_gap or self._has_session_ended())
        await self.relist()

    async def relist_since(self, since: datetime) -> None:
        """Relist at least the events from `since`, even if later events are known."""
        self._requested_since = min(self._requested_since, since)
        await self.relist()

    async def _relist_events(self) -> None:
        since = self._requested_since
        self._requested_since = MAX_TIMESTAMP
        try:
            await self._runtime.retry_read("list events", partial(self.read_history, self._client, since))
        except NotFoundError:
            self._relist_time = None
            self._handle_not_found()

    async def read_history(self, client: Client, since: datetime = MAX_TIMESTAMP) -> int:
        start_time = anyio.current_time()
        read_pass = self._start_listing()
        on_page = partial(self._handle_page, read_pass)
        await self._lister.list_recent(client, read_pass, on_page, min(since, self._find_oldest_uncertain_timestamp()))
        self._finish_listing(read_pass, start_time)
        return read_pass.new_event_count

    async def _handle_page(self, read_pass: ReadPass, page: list[Event]) -> None:
        self._process_page(page, read_pass)

    def _find_oldest_uncertain_timestamp(self) -> datetime:
        """Return the timestamp that a listing must reach: that of a recent gap, or of a message without an echo."""
        sent_events = self._runtime.state.turn.sent_events
        unechoed = (sent.prior_status_key[0] for sent in sent_events if sent.is_posted and not sent.is_echoed)
        return min([self._gap_end, *unechoed])

    def _schedule_verification(self, open_time: float) -> None:
        self._open_time = open_time
        self._gap_end = min(self._gap_end, self._runtime.state.deduplicator.latest_timestamp)
        if self._gap_verifier:
            self._runtime.scheduler.wake_routine(self._gap_verifier)
        else:
            self._gap_verifier = self._verify_gaps()
            self._runtime.scheduler.start_routine(self._gap_verifier)

    async def _verify_gaps(self) -> Routine:
        """List the events that were listed late, soon after each connection and `MAX_LISTING_LAG` after the last."""
        deduplicator = self._runtime.state.deduplicator
        verified_open_time = -math.inf
        while True:
            open_time = self._open_time
            if open_time != verified_open_time:
                deadline = anyio.current_time() + _MAX_VERIFICATION_DELAY  # a burst of reconnects shares one listing
                while anyio.current_time() < (listing_time := min(self._open_time + _VERIFICATION_DELAY, deadline)):
                    yield listing_time + 0.001
                open_time = self._open_time
                if deduplicator.has_long_history:  # a short history is always listed in full
                    await self._list_unverified()
                if open_time == self._open_time:
                    self._gap_end = MAX_TIMESTAMP
                else:
                    self._gap_end = deduplicator.latest_timestamp
                verified_open_time = open_time
            if self._open_time == verified_open_time:
                yield open_time + MAX_LISTING_LAG
            if self._open_time != verified_open_time:
                continue
            await self._list_unverified()
            if open_time == self._open_time:
                self._gap_verifier = None
                return

    async def _list_unverified(self) -> None:
        async def list_events() -> None:
            if self._run_scope.cancel_called or self._has_session_ended():
                return
            start_time = anyio.current_time()
            read_pass = self._start_listing()
            await self._lister.list_late_events(
                self._background_client, read_pass, partial(self._handle_page, read_pass)
            )
            self._finish_listing(read_pass, start_time)

        try:
            await self._runtime.retry_read("list events", list_events)
        except APIError:  # the reconnect handles a permanent error
            self._connection_scope.cancel()

    def is_confirming_outcome(self, start_time: float) -> bool:
        """Whether a poll since `start_time` found the turn's end, so that only its confirmation is outstanding."""
        return self._poll_hit_time >= start_time and compute_outcome(self._runtime.state) is not None

    def poll_for_missing_events(self) -> None:
        """Relist while a referenced call or the processed copy of an input is missing. Events can be listed late."""
        state = self._runtime.state
        if not self._is_polling_for_missing and (
            state.turn.sent_events or state.calls.awaited_ids or state.missing_timestamps.inputs
        ):
            self._is_polling_for_missing = True
            self._runtime.spawn_task(self._relist_while_missing)

    def _find_missing_events(self) -> set[object]:
        state = self._runtime.state
        unread_inputs = [sent for sent in state.turn.sent_events if sent.is_accepted and not sent.is_lost]
        joined_ids = [item.event.id for item in state.missing_timestamps.get_joined_inputs()]
        return {*state.missing_call_ids, *joined_ids, *(unread_inputs if state.turn.stop_reason == "end_turn" else ())}

    async def _relist_while_missing(self) -> None:
        delay = LISTING_LAG
        previously_missing = self._find_missing_events()
        state = self._runtime.state
        status_key = state.turn.status.sort_key
        status_time = anyio.current_time()
        while True:
            await anyio.sleep(delay)
            if status_key != state.turn.status.sort_key:
                status_key = state.turn.status.sort_key
                status_time = anyio.current_time()
            missing = self._find_missing_events()
            if not missing or self._runtime.state.turn.end_reason:
                break
            if missing & previously_missing:  # missing on two consecutive checks, so not in transit
                delay = min(2 * delay, PROBE_INTERVAL)
                with contextlib.suppress(APIError):  # the connection loop handles API errors
                    # An unknown call can be anywhere in the history.
                    since = MIN_SORT_KEY[0] if state.missing_call_ids else MAX_TIMESTAMP
                    await self.read_history(self._background_client, since)
                    if status_key == state.turn.status.sort_key:
                        state.apply_as_processed(
                            state.missing_timestamps.take_joined_inputs(anyio.current_time() - status_time)
                        )
                        self._processor.flush_changes()
            previously_missing = missing
        self._is_polling_for_missing = False

    def poll_before_deadline(self, deadline: float) -> None:
        """Check a silent stream against the history now, as a caller's `deadline` may precede the next probe."""
        now = anyio.current_time()
        silent_seconds = now - self._last_event_time
        if not (self._runtime.is_synced and self._runtime.state.is_busy) or silent_seconds < _MIN_SILENCE_BEFORE_POLL:
            return
        # A loop of short waits shares polls, at intervals that grow with the silence.
        interval = 1.0 if deadline == self._poll_deadline else min(max(silent_seconds / 4, LISTING_LAG), PROBE_INTERVAL)
        if now >= self._poll_time + interval:
            self._poll_time = now
            self._poll_deadline = deadline
            self._runtime.spawn_task(self._poll_history, self._last_event_time)

    async def _poll_history(self, last_event_time: float) -> None:
        try:
            if not await self._probe_history():
                return
            self._poll_hit_time = anyio.current_time()
            await self.read_history(self._probe_client)
        except NotFoundError:
            self._handle_not_found()
        except APIError:  # the connection loop handles API errors
            return
        await self._disconnect_if_silent_since(last_event_time)

    async def _sync_history(self, open_time: float) -> None:
        runtime = self._runtime
        state = runtime.state
        turn = state.turn
        status_key = turn.status.sort_key if runtime.is_synced else MIN_SORT_KEY
        had_outcome = compute_outcome(state) is not None
        start_time = anyio.current_time()
        read_pass = self._start_listing()
        self._lister.record_gap()
        session = await self._read_session_and_events(read_pass)
        self.session_object = session
        if _get_end_reason(session):  # the listing may have been served before the session's last events
            state.deduplicator.finish_listing(read_pass)
            read_pass = self._start_listing()
            await self._lister.list_unverified(self._client, read_pass, partial(self._handle_page, read_pass))
        if not runtime.is_synced:
            self._on_first_listing()
            if self._needs_thread_listing(read_pass):
                await self._read_threads()
        if reason := _get_end_reason(session):
            state.end_session(reason)
        elif session.get("status") != "idle" and state.turn.idle_event and state.turn.status.sort_key != status_key:
            state.turn.mark_idle_unconfirmed()
            runtime.spawn_task(self._confirm_idle)

        if not self._runtime.is_synced:
            if read_pass.new_event_count or session.get("status") != "idle" or not self.silent_until:
                self._require_relisting(open_time)
            message = turn.message.sort_key if self.silent_until else None
            self._keys_at_attach = _TurnKeys(turn.status.sort_key, turn.last_input_key, message)
        elif read_pass.new_event_count or not had_outcome:
            self._require_relisting(open_time)
            self._keys_at_attach = None
        self._finish_listing(read_pass, start_time)
        is_resumed = not runtime.is_synced and self._is_restored and state.deduplicator.has_long_history
        self._needs_third_listing = not is_resumed  # the verification replaces it
        has_activity = read_pass.new_event_count or state.calls.open_calls or turn.end_reason
        is_unchanged = session.get("status") == "idle" and not has_activity
        self._resumed_session = session if is_resumed and is_unchanged else None
        self._schedule_verification(open_time)
        self.silent_until = None
        runtime.enter_state(AttachmentState.STARTING)
        runtime.on_progress()

    async def _read_session_and_events(self, read_pass: ReadPass) -> dict[str, Any]:
        """Request both concurrently, and return the session object. It is recorded before any event is applied."""
        if self._new_session and not self._runtime.is_synced:
            self._runtime.state.record_session(self._new_session)
            return self._new_session
        session: dict[str, Any] = {}
        errors: list[Exception] = []
        session_recorded = anyio.Event()

        async def read_session() -> None:
            try:
                session.update(await self._client.get_session(self._runtime.session_id))
                self._runtime.state.record_session(session)
            except Exception as error:  # raised below, without an exception group
                errors.append(error)
            session_recorded.set()

        async def handle_page(page: list[Event]) -> None:
            await session_recorded.wait()
            if errors:
                raise errors[0]
            self._process_page(page, read_pass)

        async with open_task_group() as tasks:
            tasks.start_soon(read_session)
            await self._lister.list_recent(self._client, read_pass, handle_page, self._find_oldest_restored_timestamp())
        return session

    def _find_oldest_restored_timestamp(self) -> datetime:
        """Return the timestamp that the first listing must reach, as any later event may close a restored call."""
        open_calls = () if self._runtime.is_synced else self._runtime.state.calls.open_calls.values()
        return min((open_call.sort_key[0] for open_call in open_calls), default=MAX_TIMESTAMP)

    def _needs_thread_listing(self, read_pass: ReadPass) -> bool:
        state = self._runtime.state
        if not state.threads.primary.id:
            return True
        has_child_calls = any(not open_call.thread.is_primary for open_call in state.calls.open_calls.values())
        may_have_changed = not self._is_restored or bool(read_pass.new_event_count) or has_child_calls
        return len(state.threads.by_id) != 1 and may_have_changed

    def _finish_listing(self, read_pass: ReadPass, start_time: float) -> None:
        if read_pass.has_turn_end and self._runtime.is_synced:
            self._keys_at_attach = None
            self._schedule_relisting()
        if read_pass.has_latest_event and self.is_synced and self._last_event_time <= start_time:
            # A later probe would not detect the dead stream, because these events are now known.
            self._runtime.spawn_task(self._disconnect_if_silent_since, self._last_event_time)
        super()._finish_listing(read_pass, start_time)

    async def _confirm_idle(self) -> None:
        """Poll until the session object is idle. The history can end in a stale idle event, and the object can lag."""
        runtime = self._runtime
        turn = runtime.state.turn
        idle_key = turn.unconfirmed_idle_key
        for failure_count in itertools.count():
            if turn.status.sort_key != idle_key or turn.end_reason:
                return
            with contextlib.suppress(APIError):  # the connection loop handles API errors
                if (await self._background_client.get_session(runtime.session_id)).get("status") == "idle":
                    break
            await anyio.sleep(compute_backoff(failure_count, max_delay=20))
        if turn.unconfirmed_idle_key == idle_key:
            turn.confirm_idle()
            runtime.on_progress()

    async def _probe_history(self) -> bool:
        runtime = self._runtime
        state = runtime.state
        if state.turn.end_reason:
            return False
        session = await self._probe_client.get_session(runtime.session_id)
        if _get_end_reason(session):
            return True  # archiving emits no event
        if state.turn.overridden_status and state.turn.is_running and session.get("status") == "idle":
            # The ignored idle event was current: its timestamp was earlier than that of the preceding status.
            state.turn.record_status(state.turn.overridden_status, state.deduplicator.allocate_sort_key(), is_live=True)
            runtime.on_progress()
        newest_events = await self._probe_client.list_events(runtime.session_id, order="desc", limit=20).next_page()
        return not all(map(state.deduplicator.has_event, newest_events or ()))

    async def _can_reconnect_after(self, error: APIError) -> bool:
        runtime = self._runtime
        if error.transient:
            if (error.retry_after or 0) >= MAX_RETRY_AFTER:
                return self._runtime.is_synced
            # Retries are limited before the first sync, so that a wrong base URL raises instead of hanging.
            return self._runtime.is_synced or (
                error.status is not None and anyio.current_time() < self._attach_deadline
            )
        if error.status not in STREAM_REJECTION_STATUSES:
            return False
        # An ended session may reject a stream request.
        try:
            if not _get_end_reason(await self._client.get_session(runtime.session_id)):
                return False
            await self._sync_history(anyio.current_time())
        except NotFoundError:
            if not (self._runtime.is_synced or self._assumes_deletion):
                raise
            self._handle_not_found()
            self._runtime.enter_state(AttachmentState.STARTING)  # no listing can succeed, so the attach continues
            self._runtime.on_progress()
        except APIError as sync_error:
            return sync_error.transient and await self._can_reconnect_after(sync_error)
        return True

    def _handle_not_found(self) -> None:
        self._runtime.state.end_session("deleted")
        self._processor.flush_changes()
        super()._handle_not_found()

    async def _refresh_threads(self) -> None:
        await self._runtime.retry_read("list threads", self._read_threads)
        self._processor.flush_changes()

    async def _read_threads(self) -> None:
        with contextlib.suppress(NotFoundError):
            self._runtime.state.record_threads(await self._client.list_threads(self._runtime.session_id))

    def _expects_events(self) -> bool:
        return self._runtime.state.is_busy or self._runtime.waiting_caller_count > 0

    def _needs_previews(self) -> bool:
        primary = self._runtime.state.threads.primary
        return self.has_previews_enabled or any(
            event_filter.matches_thread(primary) for event_filter in self._runtime.routes.preview_filters
        )


def _get_end_reason(session: dict[str, Any]) -> EndReason | None:
    if session.get("archived_at"):
        return "archived"
    return "terminated" if session.get("status") == "terminated" else None
