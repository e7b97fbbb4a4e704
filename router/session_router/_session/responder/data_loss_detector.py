"""Detects that earlier calls were answered using a store that is now lost, such as a container's disk."""

import itertools
from collections.abc import Awaitable, Callable

import anyio

from ..._core.call_tracker import RECENT_CALL_COUNT, OpenCall, RequiredAction
from ..._core.threads import Thread
from ..._dispatch.call_records import CallRecordStore
from ..runtime import SessionRuntime

_LATE_LISTING_SECONDS = 20.0


class DataLossDetector:
    """Created at attach time. A process that ran earlier calls with another store may have started open calls."""

    def __init__(
        self,
        runtime: SessionRuntime,
        call_records: CallRecordStore,
        verify_child_calls: Callable[[Thread], Awaitable[None]],
    ) -> None:
        self._runtime = runtime
        self._call_records = call_records
        self._verify_child_calls = verify_child_calls
        self._detection_lock = anyio.Lock()
        self._is_data_lost: bool | None = None
        call_tracker = runtime.state.calls
        self._was_runnable = {
            call_id: call_tracker.get_required_action(entry) is RequiredAction.RESULT
            for call_id, entry in call_tracker.open_calls.items()
        }
        self._late_listing_deadline = anyio.current_time() + (
            _LATE_LISTING_SECONDS if runtime.state.turn.has_started else 0
        )

    async def may_have_started(self, entry: OpenCall) -> bool:
        # An event can be listed late, so a call that is missing from the snapshot may still predate the attach.
        is_listed_late = entry.is_from_history and anyio.current_time() < self._late_listing_deadline
        if not self._was_runnable.get(entry.call.id, is_listed_late):
            return False
        async with self._detection_lock:
            if self._is_data_lost is None:
                self._is_data_lost = await self._detect_data_loss()
        return self._is_data_lost

    async def _detect_data_loss(self) -> bool:
        state = self._runtime.state
        call_tracker = state.calls
        handled_ids = (
            call_id
            for call_id in reversed(call_tracker.known_calls)
            if call_tracker.known_calls[call_id].name in self._runtime.routes.tools
        )
        recent_ids = list(itertools.islice(handled_ids, RECENT_CALL_COUNT + len(call_tracker.open_calls)))
        unrecorded_ids = [call_id for call_id in recent_ids if await self._call_records.is_record_missing(call_id)]
        # A child's result may appear only in the child's own history.
        unanswered_ids = (call_id for call_id in unrecorded_ids if call_id not in call_tracker.is_error_by_id)
        for thread in dict.fromkeys(
            state.threads.get_thread(call_tracker.known_calls[call_id].thread_id) for call_id in unanswered_ids
        ):
            if not thread.is_primary:
                await self._verify_child_calls(thread)
        # After an interrupt, the server may have written the error result itself.
        answered_ids = [call_id for call_id in unrecorded_ids if call_id in call_tracker.is_error_by_id]
        for call_id in answered_ids:
            may_be_from_server = call_tracker.is_error_by_id[call_id] and state.turn.has_seen_interrupt
            # Query again, because a process that shares the store may have answered in the meantime.
            if not may_be_from_server and await self._call_records.is_record_missing(call_id):
                return True
        return False
