"""Orders the reads that wait for the rate limit."""

from contextvars import ContextVar
from enum import IntEnum, auto

import anyio
from attrs import define, field

_FIFO_GRANT_INTERVAL = 5
"""Every fifth grant goes to the oldest waiter, whatever its urgency, so that no waiter starves."""


class Urgency(IntEnum):
    """A lower value is served first."""

    INTERACTIVE = auto()
    """A user waits for the session: it has a message to send, or an answer to deliver."""
    BLOCKED = auto()
    """The session is idle, so its agent may be waiting on a call."""
    NORMAL = auto()
    BACKGROUND = auto()


@define(eq=False)
class ReadPriority:
    """The urgency of a group of reads. A change also applies to the reads that are already waiting."""

    urgency: Urgency


current_read_priority: ContextVar[ReadPriority | None] = ContextVar("session_router.read_priority", default=None)
"""The priority of the reads of this task and of the tasks that it starts."""


@define(eq=False)
class _Waiter:
    priority: ReadPriority
    granted: anyio.Event = field(factory=anyio.Event)


class PriorityLock:
    """A lock that is granted by urgency, and in arrival order among waiters of equal urgency."""

    def __init__(self) -> None:
        self._is_locked = False
        self._waiters: list[_Waiter] = []
        self._grant_count = 0

    async def acquire_lock(self, priority: ReadPriority) -> None:
        await anyio.lowlevel.checkpoint_if_cancelled()
        if not self._is_locked:
            self._is_locked = True
            return
        waiter = _Waiter(priority)
        self._waiters.append(waiter)
        try:
            await waiter.granted.wait()
        except BaseException:
            if waiter.granted.is_set():
                self.release_lock()
            else:
                self._waiters.remove(waiter)
            raise

    def release_lock(self) -> None:
        if not self._waiters:
            self._is_locked = False
            return
        self._grant_count += 1
        if self._grant_count % _FIFO_GRANT_INTERVAL:
            next_waiter = min(self._waiters, key=lambda waiter: waiter.priority.urgency)
        else:
            next_waiter = self._waiters[0]
        self._waiters.remove(next_waiter)
        next_waiter.granted.set()
