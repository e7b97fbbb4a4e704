"""Tracks which items observers have processed, so that the next owner can resume.

Each owner replays the history that its checkpoint does not cover, and skips the items whose keys are stored. A
cursor would be smaller, but would lose events: an event can become listable after the events that follow it.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence

import anyio
from msgspec import Struct

from ... import events
from ..._core.digest import compute_digest
from ..._core.ordering import compute_event_key
from ..._core.outcome_rules import compute_outcome
from ..._core.outcomes import Blocked, Outcome
from ..._core.session_state import SessionState
from ..._core.threads import Thread, ThreadChange
from ..._core.turn_state import compute_signature
from ..._dispatch.observers import Item
from ..._handler_api.reports import Answered
from ..._session.outcome_tracker import OutcomeFuture
from .dispatched_keys import DispatchedKeys

_INPUT_EVENTS = (events.UserMessage, events.UserDefineOutcome)
_UNREPLAYED_ITEMS = (events.PreviewEvent, Answered)
"""Items that a replay never yields, and that therefore need no key."""
_RECENT_ITEM_COUNT = 32


def compute_progress_key(event: events.Event) -> str:
    return compute_digest(compute_event_key(event), event.queued)


class ProgressCheckpoint(Struct, frozen=True):
    """The part of a `StoredProgress` that only the events before a checkpoint could rebuild."""

    last_event_key: str
    outcome_keys: list[str]
    """The keys of the latest outcomes. A restored state can reach them again."""
    message_digests: dict[str, str]
    """The digests of the latest, queued and current input events, in order."""
    turn_input_ids: list[str]


class StoredProgress:
    """Implements `ProgressTracker` for the owner of a session. It calls `save_key` for each processed item."""

    def __init__(
        self,
        state: SessionState,
        dispatched_keys: DispatchedKeys,
        save_key: Callable[[str], None],
        awaited_event_ids: Iterable[str],
        is_observed: Callable[[Item], bool],
    ) -> None:
        self._state = state
        self._is_observed = is_observed
        self.is_revoked = False
        self._dispatched_keys = dispatched_keys
        self._save_key = save_key
        self._selected_outcome_keys: set[str] = set()
        self._pending_keys: dict[Thread, deque[str]] = {}
        self._replayed_outcome: tuple[Outcome, str] | None = None
        self.last_event_key = ""
        self.message_digests: dict[str, str] = {}
        """The digest of each input event's signature, by event id."""
        self.message_ids: dict[str, list[str]] = {}
        """The inverse of `message_digests`, in the order of the events."""
        self.past_outcomes: dict[str, Outcome | None] = dict.fromkeys(awaited_event_ids)
        """By event id, the outcome of each awaited message, if a later turn follows it in the history."""
        self._turn_event_ids: list[str] = []
        self._turn_input_ids: deque[str] = deque(maxlen=_RECENT_ITEM_COUNT)
        """The ids of the input events that were processed since the last turn ended."""
        self._reached_outcome_keys: set[str] = set()
        """The keys of the outcomes that `OutcomeTracker` has computed and not dispatched yet."""
        self._recent_outcome_keys: deque[str] = deque(maxlen=_RECENT_ITEM_COUNT)
        self._has_skipped_items = False
        self.change_count = 0
        """The number of events and outcomes so far."""
        self._awaited_change_count = math.inf
        self._count_reached = anyio.Event()

    async def wait_for_changes(self, change_count: int) -> None:
        """Wait until there have been `change_count` changes. Only one task may wait at a time."""
        if self.change_count < change_count:
            self._awaited_change_count = change_count
            self._count_reached = anyio.Event()
            await self._count_reached.wait()

    def _count_change(self) -> None:
        self.change_count += 1
        if self.change_count == self._awaited_change_count:
            self._count_reached.set()

    @property
    def has_pending_items(self) -> bool:
        """Whether observers have yet to handle an item that was selected."""
        return bool(self._pending_keys)

    @property
    def turn_input_id(self) -> str:
        """The id of the current turn's last input event, or an empty string."""
        return self._turn_input_ids[-1] if self._turn_input_ids else ""

    def can_export(self) -> bool:
        """Whether every item so far has been selected or was handled before. A checkpoint would lose any other."""
        is_replay_pending = self._replayed_outcome is not None and not self._is_selected(self._replayed_outcome[1])
        return not (self._has_skipped_items or self._reached_outcome_keys or is_replay_pending)

    def export_checkpoint(self) -> ProgressCheckpoint:
        retained_ids = {*list(self.message_digests)[-_RECENT_ITEM_COUNT:], *self._turn_input_ids}
        retained_ids |= self._state.turn.queued_ids
        return ProgressCheckpoint(
            self.last_event_key,
            list(self._recent_outcome_keys),
            {event_id: digest for event_id, digest in self.message_digests.items() if event_id in retained_ids},
            list(self._turn_input_ids),
        )

    def restore_checkpoint(self, checkpoint: ProgressCheckpoint) -> None:
        self.last_event_key = checkpoint.last_event_key
        self._recent_outcome_keys += checkpoint.outcome_keys
        self._dispatched_keys.add_keys(checkpoint.outcome_keys)
        for event_id, digest in checkpoint.message_digests.items():
            self._record_message(event_id, digest)
        self._turn_input_ids += checkpoint.turn_input_ids
        self._turn_event_ids = [event_id for event_id in checkpoint.turn_input_ids if event_id in self.past_outcomes]

    def revoke(self) -> None:
        """Stop dispatching and recording items, because the next owner resumes from what is recorded now."""
        self.is_revoked = True

    def has_undelivered_outcome(self, next_outcome: OutcomeFuture, *, is_awaited: bool) -> bool:
        """Whether a turn has ended, and observers (or a `run`, if `is_awaited`) have yet to process its outcome."""
        outcome = compute_outcome(self._state)
        if not isinstance(outcome, Outcome) or next_outcome.is_resolved:
            return False
        return is_awaited or (self._is_observed(outcome) and outcome._key not in self._dispatched_keys)

    def select_items(self, item: Item, thread: Thread, *, is_syncing: bool) -> Sequence[Item]:
        if isinstance(item, ThreadChange):
            cause_key = None if thread.ended else self.last_event_key  # an archive has no event
            key = compute_digest(thread.is_primary or thread.id, item.new.value, cause_key)
            return self._select_item(item, thread, key)
        assert isinstance(item, events.Event)
        self._count_change()
        self.last_event_key = compute_progress_key(item)
        selected_items = (
            *self._select_replayed_outcome(item, thread),
            *self._select_item(item, thread, self.last_event_key),
        )
        if isinstance(item, _INPUT_EVENTS):
            self._record_message(item.id, compute_digest(compute_signature(item.raw)))
            if not item.queued:
                self._turn_input_ids.append(item.id)
                if item.id in self.past_outcomes:
                    self._turn_event_ids.append(item.id)
        elif isinstance(item, events.SessionStatusIdle):
            if item.stop_reason.type != "requires_action":
                self._turn_input_ids.clear()
            self._record_idle(is_syncing=is_syncing)
        return selected_items

    def _record_message(self, event_id: str, digest: str) -> None:
        previous_digest = self.message_digests.get(event_id)
        if previous_digest != digest:
            if previous_digest:  # the processed copy differs from the queued one
                self.message_ids[previous_digest].remove(event_id)
            self.message_digests[event_id] = digest
            self.message_ids.setdefault(digest, []).append(event_id)

    def _record_idle(self, *, is_syncing: bool) -> None:
        turn = self._state.turn
        no_outcome_key = compute_digest("no outcome", self.last_event_key)
        outcome = None if no_outcome_key in self._dispatched_keys else compute_outcome(self._state)
        self._replayed_outcome = (outcome, outcome._key) if isinstance(outcome, Outcome) else None
        if not is_syncing and (turn.sent_events or turn.queued_ids) and outcome is None and not self.is_revoked:
            self._save_key(no_outcome_key)  # a replay cannot show that a message was pending at this event

    def _select_replayed_outcome(self, event: events.Event, thread: Thread) -> Sequence[Item]:
        """Return the previous turn's outcome when a turn starts, if a listing made `OutcomeTracker` skip it."""
        if self._replayed_outcome and isinstance(event, _INPUT_EVENTS) and not event.queued:
            outcome, key = self._replayed_outcome
            self._replayed_outcome = None
            if thread.is_primary:
                self._state.turn.reports.mark_reported(outcome)
                self.past_outcomes |= dict.fromkeys(self._turn_event_ids, outcome)
                self._turn_event_ids.clear()
                return self._select_item(outcome, thread, key)
        return ()

    def get_outcome_key(self, outcome: Outcome) -> str:
        key = outcome._key
        if not isinstance(outcome, Blocked):  # it can be superseded, and a restored state reaches it again
            self._replayed_outcome = None
            self._turn_input_ids.clear()
            if not self._is_selected(key):
                self._reached_outcome_keys.add(key)
        return key

    def should_dispatch_outcome(self, outcome: Outcome, key: str) -> bool:
        return bool(self._select_item(outcome, self._state.threads.primary, key))

    def _is_selected(self, key: str) -> bool:
        return key in self._dispatched_keys or key in self._selected_outcome_keys

    def _select_item(self, item: Item, thread: Thread, key: str) -> Sequence[Item]:
        if self.is_revoked:
            self._has_skipped_items = True
            return ()
        if isinstance(item, Outcome):
            self._reached_outcome_keys.discard(key)
            if key not in self._recent_outcome_keys:
                self._recent_outcome_keys.append(key)
                self._count_change()
        if self._is_selected(key):
            return ()
        if isinstance(item, Outcome):
            self._selected_outcome_keys.add(key)
        if self._is_observed(item):
            self._pending_keys.setdefault(thread, deque()).append(key)
        else:
            self._save_key(key)  # otherwise an observer that is added later would receive the whole history
        return (item,)

    def commit_item(self, item: Item, thread: Thread) -> None:
        if not (self.is_revoked or isinstance(item, _UNREPLAYED_ITEMS)):
            pending_keys = self._pending_keys[thread]
            self._save_key(pending_keys.popleft())
            if not pending_keys:
                del self._pending_keys[thread]
