"""Deduplicates events. Streams and listings, after reconnects and restarts too, all pass through `admit`."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any

import msgspec
from attrs import frozen

from .. import events
from ..events import Event
from .call_tracker import CallTracker
from .digest import compute_digest
from .key_window import (
    DISPATCHED,
    PINNED,
    QUEUED_PREFIX,
    SEEN_ON_CHILD,
    SEEN_ON_PRIMARY,
    UNTIMED,
    KeyArchive,
    KeyWindow,
)
from .ordering import MIN_SORT_KEY, ReadPass, SortKey, compute_event_key
from .threads import Thread, ThreadTracker

type Reducer = Callable[[Any, Any, Thread, SortKey, ReadPass], None]
"""Takes the session's state first, so that all sessions share one table of rules."""

_MIN_RETAINED_KEYS = 60_000
_EVICTION_BATCH_SIZE = 20_000
_MIN_CHECKPOINT_KEYS = 200
_MAX_CHECKPOINT_KEYS = 25_000
_MAX_SHORT_HISTORY_KEYS = 500


@frozen
class EventRule:
    """How the events of one class are identified and applied to the state."""

    reducer: Reducer | None = None
    get_thread: Callable[[Any, Any], Thread] | None = None
    """Returns the thread of an event on the primary stream. If None, an event belongs to its stream's thread."""
    compute_key: Callable[[Any], str] | None = None
    """Set if the id is insufficient to identify the event, or if the event can be queued."""
    is_ordered: bool = False
    """Whether `reducer` depends on the order of events. It can then be called again with a corrected sort key."""
    is_primary_only: bool = False
    """Whether to skip the copy on a child's stream, which may have a different id."""


class DeduplicatorCheckpoint(msgspec.Struct, frozen=True):
    """What an `EventDeduplicator` needs to resume. It has the keys of the events after `verified_until`."""

    keys: list[tuple[str, int]]
    positions: dict[str, tuple[SortKey, bool]]
    read_until: dict[str, datetime]
    evicted_until: dict[str, datetime]
    latest_timestamp: datetime
    verified_until: datetime | None
    arrival_index: int


class EventDeduplicator:
    def __init__(
        self, state: object, threads: ThreadTracker, calls: CallTracker, rules: Mapping[type[Event], EventRule]
    ) -> None:
        self._state = state
        self._calls = calls
        self._threads = threads
        self._rules = rules
        self._window = KeyWindow()
        self._eviction_size = _MIN_RETAINED_KEYS + _EVICTION_BATCH_SIZE
        self.key_archive: KeyArchive | None = None
        """Receives the keys that are evicted from memory. Without one, none is evicted."""
        self._archived_until: datetime | None = None
        """No event in `key_archive` has a later timestamp. None while it is empty."""
        self.omitted_until: dict[str, datetime] = {}
        """By thread id, the timestamp up to which the restored checkpoint omits keys. No archive has those."""
        self.was_never_dispatched: Callable[[Event], bool] = lambda _: False
        """Whether a record outside the state shows that no observer has received an event in the omitted range."""
        self._positions: dict[str, tuple[SortKey, bool]] = {}
        """The sort key of each order-dependent event, and whether it came from a stream."""
        self._arrival_counter = itertools.count(1)
        self._unfinished_listings: set[ReadPass] = set()
        self.latest_timestamp = MIN_SORT_KEY[0]
        self.verified_until: datetime | None = None
        """No event up to this timestamp can still be listed late. None until the history has been listed once."""
        self.restored_verified_until = MIN_SORT_KEY[0]
        """The value of `verified_until` in the restored checkpoint."""

    @property
    def has_long_history(self) -> bool:
        """Whether the history has been listed, and is long enough that listing only its end saves requests."""
        window = self._window
        return self.verified_until is not None and (
            bool(window.evicted_until) or len(window.flags_by_key) > _MAX_SHORT_HISTORY_KEYS
        )

    @property
    def has_unfinished_listing(self) -> bool:
        """Whether an unfinished listing has returned new events, so that its next page may change the outcome."""
        return bool(self._unfinished_listings)

    def export_checkpoint(self) -> DeduplicatorCheckpoint:
        # An unfinished listing must be repeated from the start.
        verified_until = None if self._unfinished_listings else self.verified_until
        window = self._window.copy_newest(_MIN_CHECKPOINT_KEYS, _MAX_CHECKPOINT_KEYS, verified_until or MIN_SORT_KEY[0])
        newest_keys = itertools.islice(reversed(window.flags_by_key), _MIN_CHECKPOINT_KEYS)
        return DeduplicatorCheckpoint(
            list(window.flags_by_key.items()),
            {key: self._positions[key] for key in newest_keys if key in self._positions},
            window.read_until,
            window.evicted_until,
            self.latest_timestamp,
            verified_until,
            next(self._arrival_counter),
        )

    def restore_checkpoint(self, checkpoint: DeduplicatorCheckpoint) -> None:
        """Load `checkpoint`, before any event is admitted."""
        self._window.flags_by_key = dict(checkpoint.keys)
        self._window.read_until = dict(checkpoint.read_until)
        self._window.evicted_until = dict(checkpoint.evicted_until)
        self.omitted_until = dict(checkpoint.evicted_until)
        self._positions = dict(checkpoint.positions)
        self.latest_timestamp = checkpoint.latest_timestamp
        self.verified_until = checkpoint.verified_until
        self.restored_verified_until = checkpoint.verified_until or MIN_SORT_KEY[0]
        self._arrival_counter = itertools.count(checkpoint.arrival_index)

    def allocate_sort_key(self) -> SortKey:
        return self.latest_timestamp, next(self._arrival_counter)

    def start_read_pass(
        self, thread_id: str | None, *, is_live: bool, silent_until: datetime | None = None
    ) -> ReadPass:
        return ReadPass(thread_id, is_live, next(self._arrival_counter), silent_until)

    def finish_listing(self, listing: ReadPass) -> None:
        """Record that `listing` is complete. Unless partial, it supersedes earlier listings that were aborted."""
        if listing.is_partial:
            self._unfinished_listings.discard(listing)
        elif listing.thread_id is None:
            self._unfinished_listings = {
                other for other in self._unfinished_listings if other.start_index > listing.start_index
            }

    def finish_batch(self, batch: Sequence[Event], read_pass: ReadPass) -> None:
        """Record how far `read_pass` has read, and evict the oldest keys if there are too many."""
        window = self._window
        thread_id = read_pass.thread_id or ""
        timestamp = read_pass.latest_timestamp
        if timestamp > window.read_until.get(thread_id, MIN_SORT_KEY[0]):
            window.read_until[thread_id] = timestamp
            window.boundary_keys[thread_id] = set()
        if thread_id in window.boundary_keys and timestamp == window.read_until[thread_id]:
            window.boundary_keys[thread_id] |= {compute_key(item) for item in batch if item.processed_at == timestamp}
        if len(window.flags_by_key) >= self._eviction_size and self.key_archive:
            self._evict_keys(self.key_archive)

    def _evict_keys(self, archive: KeyArchive) -> None:
        self._window, self._archived_until = self._window.evict_oldest(
            _MIN_RETAINED_KEYS, self.latest_timestamp, archive
        )
        retained_keys = self._window.flags_by_key
        self._positions = {key: position for key, position in self._positions.items() if key in retained_keys}
        self._calls.evict_calls(retained_keys)
        self._eviction_size = len(retained_keys) + _EVICTION_BATCH_SIZE

    def has_event(self, event: Event) -> bool:
        key = compute_key(event)
        flags_by_key = self._window.flags_by_key
        return key in flags_by_key or (event.queued and QUEUED_PREFIX + key in flags_by_key) or self._is_evicted(event)

    def was_read_on_primary(self, event: Event) -> bool:
        return bool(self._window.flags_by_key.get(compute_key(event), 0) & SEEN_ON_PRIMARY) or self._is_evicted(event)

    def has_id(self, event_id: str) -> bool:
        return event_id in self._window.flags_by_key

    def mark_dispatched(self, event: Event) -> bool:
        """Record that observers receive `event` as processed. Return False if they already have."""
        key = compute_key(event)
        flags = self._window.flags_by_key.get(key, UNTIMED)
        self._window.flags_by_key[key] = flags | DISPATCHED
        return not flags & DISPATCHED

    def admit_event(self, event: Event, read_pass: ReadPass) -> Thread | None:
        """Apply `event` to the state. Return its thread if it must be dispatched, which happens once per event."""
        window = self._window
        flags_by_key = window.flags_by_key
        processed_at = event.processed_at
        if processed_at is not None and processed_at > read_pass.latest_timestamp:
            read_pass.latest_timestamp = processed_at
            if processed_at > self.latest_timestamp:
                if len(flags_by_key) >= window.next_marker_size:
                    window.add_marker(self.latest_timestamp)
                self.latest_timestamp = processed_at
                read_pass.has_latest_event = True
        rule = self._rules[type(event)]
        reducer = rule.reducer
        is_ordered = rule.is_ordered
        key = event.id
        if rule.compute_key or not key:
            key = (rule.compute_key or compute_key)(event)
            if processed_at is None and event.queued:
                if key in flags_by_key:
                    return None  # the processed copy has already arrived, so this queued copy is stale
                key = QUEUED_PREFIX + key

        flags = flags_by_key.get(key, 0)
        source = SEEN_ON_PRIMARY if read_pass.thread_id is None else SEEN_ON_CHILD
        if processed_at is None:
            flags = flags or UNTIMED
        elif window.evicted_until and not flags & source:
            flags = flags or self._read_archived_flags(key, processed_at, read_pass)
            if flags & source and (flags & DISPATCHED or not read_pass.is_live):
                self._apply_evicted_event(event, rule, read_pass)
                return None
            if (
                self.omitted_until
                and not read_pass.is_live
                and _is_covered(event, self.omitted_until, read_pass.thread_id)
            ):
                return self._admit_omitted_event(event, key, flags, read_pass)
        if read_pass.thread_id is None:
            thread = rule.get_thread(self._state, event) if rule.get_thread else self._threads.primary
        else:
            thread = self._threads.get_thread(read_pass.thread_id)
            is_ordered = False
            if rule.is_primary_only:
                if not flags & source:
                    flags_by_key.pop(key, None)
                    flags_by_key[key] = flags | source
                if isinstance(event, events.ThreadStatus) and not flags & source:
                    thread.own_stream_status_count += 1
                    thread.has_ended_on_own_stream |= isinstance(event, events.SessionThreadStatusTerminated)
                    read_pass.new_event_count += 1
                    read_pass.has_turn_end |= not isinstance(event, events.SessionThreadStatusRunning)
                return None

        if flags & source:
            if is_ordered and processed_at and reducer:
                self._reorder_event(event, key, thread, reducer, read_pass)
            elif reducer and (
                isinstance(event, events.UserToolConfirmation)
                or (isinstance(event, events.Answer) and event.call_id in self._calls.open_calls)
            ):
                # An earlier confirmation from another client takes precedence, and a recovered call needs its result.
                reducer(self._state, event, thread, self.allocate_sort_key(), read_pass)
            elif isinstance(event, events.ToolUse) and event.id in thread.calls:
                read_pass.seen_open_call_ids.add(event.id)
            if not read_pass.is_live:
                return None
        else:
            if flags:  # this copy may have a later timestamp, so the key moves after the latest marker
                flags_by_key.pop(key, None)
            read_pass.new_event_count += 1
            if not read_pass.is_live and source == SEEN_ON_PRIMARY:
                self._unfinished_listings.add(read_pass)
            if reducer:
                sort_key = (
                    read_pass.latest_timestamp if processed_at else self.latest_timestamp,
                    next(self._arrival_counter),
                )
                if is_ordered and processed_at:
                    read_pass.last_position = sort_key, read_pass.is_live
                    self._positions[key] = read_pass.last_position
                elif source == SEEN_ON_PRIMARY:
                    flags &= ~PINNED
                elif not flags and _is_cross_posted(event) and not _is_covered(event, self.omitted_until):
                    flags |= PINNED
                reducer(self._state, event, thread, sort_key, read_pass)
        # `silent_until` applies to listings only: an event that also arrives on the stream is newer than the attach.
        if flags & DISPATCHED or (read_pass.silent_until and read_pass.latest_timestamp <= read_pass.silent_until):
            flags_by_key[key] = flags | source
            return None
        flags_by_key[key] = flags | source | DISPATCHED
        return thread

    def _is_evicted(self, event: Event) -> bool:
        return _is_covered(event, self._window.evicted_until)

    def _read_archived_flags(self, key: str, timestamp: datetime, read_pass: ReadPass) -> int:
        if self.key_archive is None or self._archived_until is None:
            return 0
        # The copies of an event on two threads can differ in timestamp.
        may_have_copy = read_pass.thread_id is not None or len(self._window.read_until) > 1
        return self.key_archive.read_flags(key) if may_have_copy or timestamp <= self._archived_until else 0

    def _admit_omitted_event(self, event: Event, key: str, flags: int, read_pass: ReadPass) -> Thread | None:
        """Admit a listed event whose key the checkpoint may omit. The state may include it, so it is not reduced."""
        rule = self._rules[type(event)]
        self._apply_evicted_event(event, rule, read_pass)
        is_skipped_copy = rule.is_primary_only and read_pass.thread_id is not None
        if flags & DISPATCHED or is_skipped_copy or not self.was_never_dispatched(event):
            return None
        self._window.flags_by_key[key] = flags | DISPATCHED
        if rule.get_thread and read_pass.thread_id is None:
            return rule.get_thread(self._state, event)
        return self._threads.get_thread(read_pass.thread_id)

    def _apply_evicted_event(self, event: Event, rule: EventRule, read_pass: ReadPass) -> None:
        """Apply an event from the evicted range if it is an unknown call that is awaited, or answers an open call."""
        if isinstance(event, events.Answer):
            if event.call_id in self._calls.open_calls:
                self._calls.record_answer(event)
        elif (
            isinstance(event, events.ToolUse | events.Unknown)
            and read_pass.thread_id is None
            and not read_pass.is_live
            and rule.reducer
            and rule.get_thread
            and any(event.id in call_ids for call_ids in self._calls.awaited_ids.values())
            and self._calls.find_missing_ids([event.id])
        ):
            self._unfinished_listings.add(read_pass)  # a later page may have its answer
            sort_key = read_pass.latest_timestamp, next(self._arrival_counter)
            rule.reducer(self._state, event, rule.get_thread(self._state, event), sort_key, read_pass)

    def _reorder_event(self, event: Event, key: str, thread: Thread, reducer: Reducer, read_pass: ReadPass) -> None:
        """Correct the sort key of a duplicate if `read_pass` shows it after an event with an equal timestamp."""
        if key not in self._positions:  # a checkpoint has only the newest positions
            return
        (time, arrival), _ = self._positions[key]
        if read_pass.last_position:
            (previous_time, previous_arrival), is_previous_live = read_pass.last_position
            # A listing may order equal timestamps differently, so it does not override a stream's order.
            if previous_time == time and previous_arrival > arrival and (read_pass.is_live or not is_previous_live):
                sort_key = time, next(self._arrival_counter)
                self._positions[key] = sort_key, read_pass.is_live
                if not read_pass.is_live:
                    self._unfinished_listings.add(read_pass)
                read_pass.is_reordering = True
                reducer(self._state, event, thread, sort_key, read_pass)
                read_pass.is_reordering = False
        read_pass.last_position = self._positions[key]


def compute_answer_key(event: events.Answer) -> str:
    """Return `compute_key(event)`, without the `repr` of a tuple, which costs as much as the rest of `admit_event`."""
    return f"('{event.type}', {event.call_id!r})"


def compute_key(event: Event) -> str:
    key = compute_event_key(event)
    if isinstance(key, str):
        return event.id or compute_digest(key)  # without an id, `key` is the event's content, which must not be stored
    return repr(key)


def _is_covered(event: Event, limits: Mapping[str, datetime], thread_id: str | None = None) -> bool:
    """Whether the timestamp of `event` is at most the limit for `thread_id`, which is None for the primary thread."""
    limit = limits.get(thread_id or "")
    return limit is not None and event.processed_at is not None and event.processed_at <= limit


def _is_cross_posted(event: Event) -> bool:
    """Whether `event` is a call that a client must answer, which every server copies to the primary thread."""
    permission = getattr(event, "evaluated_permission", None)
    return permission == "ask" or (isinstance(event, events.AgentCustomToolUse) and permission != "deny")
