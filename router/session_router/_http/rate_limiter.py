"""Keeps a client's requests within the organization's rate limits."""

import math
from enum import Enum

import anyio

from .._logging import Log
from ..errors import ConfigurationError
from .read_priority import PriorityLock, ReadPriority, Urgency, current_read_priority

_TIMER_TOLERANCE = 1e-6  # seconds; a timer may fire early by a rounding error
_MAX_PROBES_PER_MINUTE = 3000
"""Applies when `reads_per_minute` is None, so that probes of thousands of idle streams cannot delay answers."""
_FILE_REQUESTS_PER_MINUTE = 500
_NORMAL_PRIORITY = ReadPriority(Urgency.NORMAL)
_BACKGROUND_PRIORITY = ReadPriority(Urgency.BACKGROUND)


class PriorityLevel(Enum):
    """The purpose of a request, which selects its rate limit and its queue."""

    READ = "read"
    FOLLOW = "follow"
    RECHECK = "recheck"
    PROBE = "probe"
    SWEEP = "sweep"
    CREATE = "create"
    FILE = "file"
    UNMETERED = "unmetered"


class _TokenBucket:
    """Allows a burst of a sixth of the limit and spreads the rest evenly, so that no minute exceeds the limit."""

    def __init__(self, per_minute: float | None, *, allows_bursts: bool = True) -> None:
        self._limit_per_minute = per_minute
        self._allows_bursts = allows_bursts
        self.refill_interval = 0.0
        self._burst_seconds = 0.0
        self._full_at = -math.inf
        self.paused_until = -math.inf
        self.lock = PriorityLock()
        self.divide_limit(1)

    def divide_limit(self, replica_count: int) -> None:
        if self._limit_per_minute is not None:
            per_minute = self._limit_per_minute / replica_count
            burst = max(per_minute / 6, 1) if self._allows_bursts else 1
            self.refill_interval = 60 / max(per_minute - burst, per_minute / 2)
            self._burst_seconds = (burst - 1) * self.refill_interval

    @property
    def available_tokens(self) -> float:
        if self._limit_per_minute is None:
            return math.inf
        refill_seconds = max(self._full_at - anyio.current_time(), 0)
        return max(math.floor((self._burst_seconds - refill_seconds) / self.refill_interval + _TIMER_TOLERANCE) + 1, 0)

    @property
    def is_half_full(self) -> bool:
        return self._full_at - anyio.current_time() <= self._burst_seconds / 2

    @property
    def ready_at(self) -> float:
        return max(self._full_at - self._burst_seconds, self.paused_until)

    def consume_token(self) -> None:
        self._full_at = max(self._full_at, anyio.current_time()) + self.refill_interval


class RateLimiter:
    def __init__(self, reads_per_minute: float | None, creates_per_minute: float | None) -> None:
        if any(limit is not None and not 0 < limit < math.inf for limit in (reads_per_minute, creates_per_minute)):
            raise ConfigurationError("reads_per_minute and creates_per_minute must be numbers above zero, or None.")
        self._read_bucket = _TokenBucket(reads_per_minute)
        self._separate_buckets = {
            PriorityLevel.CREATE: _TokenBucket(creates_per_minute),
            PriorityLevel.FILE: _TokenBucket(reads_per_minute and _FILE_REQUESTS_PER_MINUTE),
        }
        self._background_buckets = {
            PriorityLevel.FOLLOW: _TokenBucket(reads_per_minute and reads_per_minute / 2),
            PriorityLevel.RECHECK: _TokenBucket(None),  # outcomes wait for these, so they do not queue behind probes
            PriorityLevel.PROBE: _TokenBucket(
                None if reads_per_minute else _MAX_PROBES_PER_MINUTE, allows_bursts=False
            ),
            PriorityLevel.SWEEP: _TokenBucket(reads_per_minute and reads_per_minute / 4),
        }

    @property
    def available_reads(self) -> float:
        """The number of reads that could start without waiting."""
        return 0 if self._read_bucket.paused_until > anyio.current_time() else self._read_bucket.available_tokens

    @property
    def seconds_per_read(self) -> float:
        """The interval between reads once the burst is spent."""
        return self._read_bucket.refill_interval

    @property
    def has_free_capacity(self) -> bool:
        """Whether there is capacity for optional reads."""
        return self._read_bucket.is_half_full and self.available_reads > 0

    def divide_limits(self, replica_count: int) -> None:
        """Use an equal share of each limit, because `replica_count` replicas share the organization's limits."""
        for bucket in (
            self._read_bucket,
            *self._separate_buckets.values(),
            self._background_buckets[PriorityLevel.FOLLOW],
            self._background_buckets[PriorityLevel.SWEEP],
        ):
            bucket.divide_limit(replica_count)

    async def acquire_permit(self, priority: PriorityLevel) -> None:
        if priority is PriorityLevel.UNMETERED:
            return
        task_priority = current_read_priority.get() or _NORMAL_PRIORITY
        is_interactive_recheck = priority is PriorityLevel.RECHECK and task_priority.urgency is Urgency.INTERACTIVE
        if bucket := self._separate_buckets.get(priority):
            await self._acquire_token(bucket, _NORMAL_PRIORITY)
        elif priority is PriorityLevel.READ or is_interactive_recheck:
            await self._acquire_token(self._read_bucket, task_priority)
        else:
            await self._acquire_background_token(self._background_buckets[priority])

    def pause_requests(self, priority: PriorityLevel, seconds: float) -> None:
        """Pause the requests that share a rate limit with `priority`. Reads, creates and files each have their own."""
        if priority is PriorityLevel.UNMETERED:
            return
        bucket = self._separate_buckets.get(priority, self._read_bucket)
        now = anyio.current_time()
        if bucket.paused_until <= now:
            kind = {PriorityLevel.CREATE: "creates", PriorityLevel.FILE: "file requests"}.get(priority, "reads")
            Log().warning(f"rate limited; {kind} are paused", seconds=round(seconds, 1))
        bucket.paused_until = max(bucket.paused_until, now + seconds)

    async def _acquire_background_token(self, bucket: _TokenBucket) -> None:
        """Only the first waiter of `bucket` joins the main queue, so that a backlog delays no other priority level."""
        await bucket.lock.acquire_lock(_BACKGROUND_PRIORITY)
        try:
            await self._wait_for_token(bucket)
            await self._acquire_token(self._read_bucket, _BACKGROUND_PRIORITY)
            bucket.consume_token()
        finally:
            bucket.lock.release_lock()

    async def _acquire_token(self, bucket: _TokenBucket, read_priority: ReadPriority) -> None:
        await bucket.lock.acquire_lock(read_priority)
        try:
            await self._wait_for_token(bucket)
            bucket.consume_token()  # after the wait, or a delayed request would be sent in addition to a full burst
        finally:
            bucket.lock.release_lock()

    async def _wait_for_token(self, bucket: _TokenBucket) -> None:
        while (delay := bucket.ready_at - anyio.current_time()) > _TIMER_TOLERANCE:
            await anyio.sleep(delay)
