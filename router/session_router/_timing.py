"""Timeouts and delays that several packages share. All values are in seconds."""

import math

import anyio

LISTING_LAG = 2.5
"""The delay after which an event is assumed to be listable. The longest observed is 2 seconds."""
MAX_LISTING_LAG = 3600.0
"""The longest time from the timestamp of an event until it is listable, for which the event is still found."""
CONFIRMATION_TIMEOUT = 2 * LISTING_LAG
"""The time for a reconnect and a second listing, which confirm an outcome that a poll has found."""
STORE_TIMEOUT = 3.0
"""The limit on a store transaction that runs during cancellation or shutdown."""
BEST_EFFORT_TIMEOUT = 5.0
"""The limit on an optional step, such as deleting call records when an attach or a turn ends."""


def compute_poll_times(deadline: float) -> list[float]:
    """Return the times at which to poll the history before `deadline`.

    The first leaves `CONFIRMATION_TIMEOUT` to confirm its result. The second is the latest that can get a response.
    """
    if not math.isfinite(deadline):
        return []
    remaining_seconds = deadline - anyio.current_time()
    return [
        deadline - margin
        for margin in (CONFIRMATION_TIMEOUT, min(1.0, remaining_seconds / 4))
        if 0 < margin < remaining_seconds
    ]
