"""Tells `CallClosures` which of a session's calls have closed, and what the history shows about them."""

import contextlib
from functools import partial
from typing import NamedTuple

import anyio

from ..._core.threads import Thread
from ..._dispatch.call_closures import CallClosures
from ..._handler_api.reports import CallStatus
from ..._timing import LISTING_LAG
from ...errors import APIError
from ...events import UserToolConfirmation
from ..runtime import SessionRuntime

_LATE_LISTING_SECONDS = 20.0
_CHILD_LISTING_TIMEOUT = 30.0


class _ChildListing(NamedTuple):
    thread: Thread
    time: float
    decisions: dict[str, CallStatus]


class ClosedCallDetector:
    def __init__(self, runtime: SessionRuntime, closures: CallClosures) -> None:
        self._runtime = runtime
        self._call_tracker = runtime.state.calls
        self._closures = closures
        self._is_session_missing = False
        self._child_listing: _ChildListing | None = None

    @property
    def _has_ended(self) -> bool:
        return self._is_session_missing or bool(self._runtime.state.turn.end_reason)

    def close_call(self, call_id: str) -> None:
        if self._closures.is_watched(call_id):
            threads = self._runtime.state.threads
            known_call = self._call_tracker.known_calls.get(call_id)
            thread = threads.get_thread(known_call.thread_id) if known_call else threads.primary
            self._closures.close_call(
                call_id, thread, partial(self._read_status, call_id, thread, anyio.current_time())
            )

    async def close_recorded_calls(self, *, is_session_missing: bool = False) -> None:
        """Report the calls that closed while no process was attached."""
        call_ids = await self._closures.watch_recorded_calls()
        self._is_session_missing = is_session_missing
        if self._has_ended:
            for call_id in call_ids:
                self.close_call(call_id)
            return
        missing_ids = set(self._call_tracker.find_missing_ids(call_ids))
        self._close_unless_open([call_id for call_id in call_ids if call_id not in missing_ids])
        if missing_ids:
            self._runtime.spawn_task(self._close_missing_calls, list(missing_ids))

    async def _close_missing_calls(self, call_ids: list[str]) -> None:
        """A call that is not in the state is either listed late, or closed long ago and evicted."""
        await anyio.sleep(_LATE_LISTING_SECONDS)
        self._close_unless_open(call_ids)

    def _close_unless_open(self, call_ids: list[str]) -> None:
        for call_id in call_ids:
            if call_id not in self._call_tracker.open_calls:
                self.close_call(call_id)

    async def _read_status(
        self, call_id: str, thread: Thread, close_time: float, decision: CallStatus | None
    ) -> CallStatus:
        """A call can close before the echo of its confirmation, and a child's echo may be only in its own history."""
        status = self._get_history_status(call_id)
        if status in ("allowed", "completed", "denied"):
            return status
        is_stopped = self._has_ended or self._may_be_interrupted(thread.id)
        if decision == "allowed" and status == "cancelled" and is_stopped and thread.is_primary:
            return status  # the server did not accept the allow in time
        if decision == "denied" or (decision and status != "failed"):
            return decision
        if not is_stopped and status != "unknown":
            close_time += LISTING_LAG  # for another client's confirmation or interrupt
            await anyio.sleep_until(close_time)
            status = self._get_history_status(call_id)
        if decision or thread.is_primary or self._has_ended or status not in ("cancelled", "failed"):
            return status
        decisions = await self._list_child_decisions(thread, close_time)
        decision = "unknown" if decisions is None else decisions.get(call_id)
        return decision if decision == "denied" or (decision and status == "cancelled") else status

    async def _list_child_decisions(self, thread: Thread, since_time: float) -> dict[str, CallStatus] | None:
        """Return the child's confirmations by call id, from a listing after `since_time`, or None if it fails."""
        runtime = self._runtime
        if self._child_listing and self._child_listing.thread is thread and self._child_listing.time >= since_time:
            return self._child_listing.decisions
        listing = _ChildListing(thread, anyio.current_time(), {})
        with anyio.move_on_after(_CHILD_LISTING_TIMEOUT), contextlib.suppress(APIError):
            async for event in runtime.client.list_events(runtime.session_id, thread_id=thread.id):
                if isinstance(event, UserToolConfirmation):
                    listing.decisions.setdefault(event.call_id, "allowed" if event.result == "allow" else "denied")
            self._child_listing = listing
            return listing.decisions
        return None

    def _may_be_interrupted(self, thread_id: str) -> bool:
        turn = self._runtime.state.turn
        return turn.has_seen_interrupt or turn.has_pending_interrupt(thread_id)

    def _get_history_status(self, call_id: str) -> CallStatus:
        call_tracker = self._call_tracker
        known_call = call_tracker.known_calls.get(call_id)
        is_error = call_tracker.is_error_by_id.get(call_id)
        if known_call is None:
            return "unknown"
        if call_tracker.was_denied(call_id):
            return "denied"
        if is_error is False:
            return "completed"
        # After an interrupt, the server may have written the error result itself.
        if is_error and not self._may_be_interrupted(known_call.thread_id):
            return "failed"
        return "allowed" if call_tracker.was_allowed(call_id) else "cancelled"
