"""Orders the events from several streams and listings."""

from datetime import UTC, datetime

from attrs import define, field

from ..events import Answer, Event

type SortKey = tuple[datetime, int]
"""An event's timestamp, then its arrival index."""

MIN_SORT_KEY: SortKey = (datetime.min.replace(tzinfo=UTC), 0)
MAX_TIMESTAMP = datetime.max.replace(tzinfo=UTC)


@define(eq=False)
class ReadPass:
    """One pass over a thread's events: a connection to its stream, or a listing of its history.

    Within a pass, arrival order is authoritative even if timestamps decrease. Between passes, timestamps decide, so an
    event that is listed late still sorts correctly.
    """

    thread_id: str | None
    """None for the primary thread."""
    is_live: bool
    """True for a stream, False for a listing."""
    start_index: int
    """The arrival index at which the pass started."""
    silent_until: datetime | None = None
    """Events up to this time precede the attach, so observers do not receive them."""
    is_partial: bool = False
    """Whether it is a listing that omits the start of the history."""
    latest_timestamp: datetime = MIN_SORT_KEY[0]
    new_event_count: int = 0
    last_position: tuple[SortKey, bool] | None = None
    """The sort key of the last order-dependent event of this pass, and whether it came from a stream."""
    seen_open_call_ids: set[str] = field(factory=set)
    is_reordering: bool = False
    """Whether the current event is being applied again with a corrected sort key."""
    has_latest_event: bool = False
    """Whether the pass returned an event with a later timestamp than all earlier events."""
    has_turn_end: bool = False
    """Whether the pass was the first to return an event that ends a turn."""


@define
class Latest[T]:
    """The value with the greatest sort key, regardless of the order of the calls to `offer`."""

    value: T | None = None
    sort_key: SortKey = MIN_SORT_KEY

    def set_if_newer(self, value: T, sort_key: SortKey) -> bool:
        if sort_key < self.sort_key:
            return False
        self.value = value
        self.sort_key = sort_key
        return True


def compute_event_key(event: Event) -> object:
    """Return a key that is equal only for copies of one event. Its `repr` is hashed and stored."""
    if isinstance(event, Answer):
        return event.type, event.call_id  # the copies of an answer on two streams have different ids
    if event.id:
        return event.id
    if event.type == "user.interrupt":  # its id can be empty
        return event.type, event.processed_at, getattr(event, "session_thread_id", None) or None
    return repr(sorted(event.raw.items()))
