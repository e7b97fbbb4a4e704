"""Selects the stored keys that a new owner needs in addition to its checkpoint."""

import time

from ..._core.deduplicator import EventDeduplicator
from ..._core.ordering import MIN_SORT_KEY
from ..._timing import MAX_LISTING_LAG
from ...events import Event
from .._storage.checkpoints import Checkpoint, UncoveredKeys
from .._storage.dispatched_keys import DispatchedKeys, PositionMark, advance_marks
from .._storage.session_table import FIRST_POSITION
from .._storage.stored_progress import compute_progress_key
from .config import ServiceConfig


class KeyInheritance:
    """Loads the keys for one attach, and tells its checkpoints where the next owner finds those that it needs."""

    def __init__(self, deduplicator: EventDeduplicator, checkpoint: Checkpoint | None) -> None:
        self._deduplicator = deduplicator
        self._location = checkpoint.uncovered_keys if checkpoint else UncoveredKeys(FIRST_POSITION)
        self._marks = self._location.marks
        self._takeover_time: float | None = None
        self.keys = DispatchedKeys()

    async def load_keys(
        self, config: ServiceConfig, session_id: str, unsaved_keys: list[str], *, is_wake: bool
    ) -> None:
        """`is_wake` is whether the previous owner dispatched nothing after its checkpoint."""
        deduplicator = self._deduplicator
        location = self._location
        after_position = None if is_wake and location.takeover_time is None else location.after_position
        if any(timestamp > deduplicator.restored_verified_until for timestamp in deduplicator.omitted_until.values()):
            # The unverified period has more events than a checkpoint holds, so the stored keys identify a late one.
            after_position = min(location.after_position, self._marks[0].position)
            deduplicator.was_never_dispatched = self._was_never_dispatched
        if after_position:
            await self.keys.load_keys(config.store, config.table.service, session_id, after_position)
        self.keys.add_keys(unsaved_keys)
        if self.keys:
            self._takeover_time = location.takeover_time if is_wake else time.time()

    def locate_uncovered_keys(self, position: str) -> UncoveredKeys:
        """Return the location for a checkpoint that covers this owner's keys up to `position`."""
        deduplicator = self._deduplicator
        current_mark = PositionMark(position, deduplicator.latest_timestamp, time.time())
        self._marks = advance_marks(self._marks, current_mark, deduplicator.verified_until or MIN_SORT_KEY[0])
        # After `MAX_LISTING_LAG`, the history has every event that the previous owner received from a stream.
        if self._takeover_time is None or current_mark.unix_time >= self._takeover_time + MAX_LISTING_LAG:
            return UncoveredKeys(position, None, self._marks)
        after_position = max(self._location.after_position, self._marks[0].position)
        return UncoveredKeys(after_position, self._takeover_time, self._marks)

    def _was_never_dispatched(self, event: Event) -> bool:
        is_unverified = (event.processed_at or MIN_SORT_KEY[0]) > self._deduplicator.restored_verified_until
        return is_unverified and compute_progress_key(event) not in self.keys
