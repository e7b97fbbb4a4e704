"""Exponential backoff with jitter."""

import random

_jitter = random.SystemRandom()  # does not use the global random state, and differs between forked processes


def compute_backoff(failure_count: int, *, initial_delay: float = 0.25, max_delay: float = 10.0) -> float:
    """Return a delay in seconds that doubles with each failure. Jitter keeps sessions from retrying simultaneously."""
    return min(initial_delay * 2.0 ** min(failure_count, 30), max_delay) * _jitter.uniform(0.5, 1.0)
