"""Lists the end of the primary thread's history, newest page first, at a cost that its length does not affect."""

from collections.abc import Callable

from ..._http.client import Client
from ...errors import BadRequestError
from ...events import Event

_MAX_BUFFERED_BYTES = 32 * 2**20


async def list_tail(
    client: Client, session_id: str, is_boundary: Callable[[Event], bool], boundary_count: int = 1
) -> list[Event] | None:
    """Return the newest pages' events, oldest first, back to where `boundary_count` of them satisfy `is_boundary`.

    Return None if the caller must list from the start instead: the timestamps do not show that the server applied
    `order`, or the events are too large to buffer.
    """
    listing = client.list_events(session_id, order="desc")
    tail: list[Event] = []
    byte_count = 0
    try:
        while (page := await listing.next_page()) is not None:
            tail += page
            boundary_count -= sum(map(is_boundary, page))
            order = _compare_end_timestamps(tail)
            if order > 0 and boundary_count <= 0:
                break
            byte_count += sum(event.size for event in page)
            if order < 0 or byte_count > _MAX_BUFFERED_BYTES:
                return None
    except BadRequestError:
        return None
    return tail[::-1] if len(tail) < 2 or _compare_end_timestamps(tail) > 0 else None


def _compare_end_timestamps(events: list[Event]) -> float:
    """Return the first timestamp of `events` minus the last, in seconds. It is positive for a descending order."""
    first = next((event.processed_at for event in events if event.processed_at), None)
    last = next((event.processed_at for event in reversed(events) if event.processed_at), None)
    return (first - last).total_seconds() if first and last else 0
