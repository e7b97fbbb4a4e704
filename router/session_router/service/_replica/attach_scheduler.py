"""Limits concurrent attaches, and admits those that a user or an agent waits for ahead of the others.

Without a limit, concurrent attaches would share the rate limit, and none would finish before the last.
"""

import anyio
from attrs import define, field

from ..._http.client import Client, get_rate_limiter
from ..._http.read_priority import ReadPriority, Urgency, current_read_priority
from ..._logging import Log, describe_error
from .idle_sessions import IdleSessionFinder
from .supervision import run_supervised

_SLOTS_PER_URGENCY = 16
"""Each urgency has its own slots, so that no backlog excludes the attaches of another urgency."""
_SLOT_TIMEOUT = 10.0
"""Seconds after which a stalled attach frees its slot."""
_URGENCY_RETENTION = 10.0
"""Seconds for which a session keeps its urgency after its slot is freed. Its first answer may need more reads."""
_READS_PER_ATTACH = 4
_MIN_LISTING_INTERVAL = 2.0
_LISTING_BUDGET_RATIO = 0.1
"""The maximum fraction of the read limit that listings of the sessions use."""


@define(eq=False)
class AttachRequest:
    """One attempt to attach a session."""

    session_id: str
    has_result: bool = False
    """Whether the session's last known turn has ended, which makes an open call unlikely."""
    priority: ReadPriority = field(factory=lambda: ReadPriority(Urgency.NORMAL))
    admitted: anyio.Event = field(factory=anyio.Event)
    finished: anyio.Event = field(factory=anyio.Event)
    """Set when the attach has succeeded, failed or been cancelled."""


class AttachScheduler:
    def __init__(self, client: Client) -> None:
        self._rate_limiter = get_rate_limiter(client)
        self._idle_session_finder = IdleSessionFinder(client)
        self._queues: dict[Urgency, dict[AttachRequest, None]] = {urgency: {} for urgency in Urgency}
        self._slots: dict[Urgency, set[AttachRequest]] = {urgency: set() for urgency in Urgency}
        self._backlog_detected = anyio.Event()

    async def wait_for_slot(self, request: AttachRequest) -> None:
        """Return once `request` has a slot. The caller must then run `release_slot`."""
        self._queues[request.priority.urgency][request] = None
        self._admit_requests()
        if self._has_backlog:
            self._backlog_detected.set()
        try:
            await request.admitted.wait()
        except BaseException:
            self._remove_request(request)
            raise

    async def release_slot(self, request: AttachRequest) -> None:
        """Free the slot of `request` when its attach has finished, and later reset its urgency."""
        with anyio.move_on_after(_SLOT_TIMEOUT):
            await request.finished.wait()
        self._remove_request(request)
        await request.finished.wait()
        if request.priority.urgency < Urgency.NORMAL:
            await anyio.sleep(_URGENCY_RETENTION)
            request.priority.urgency = Urgency.NORMAL

    def promote_request(self, request: AttachRequest, urgency: Urgency) -> None:
        """Raise the urgency of `request` and of its reads, unless its attach has finished."""
        if request.finished.is_set() or urgency >= request.priority.urgency:
            return
        previous_queue = self._queues[request.priority.urgency]
        request.priority.urgency = urgency
        if request in previous_queue:
            del previous_queue[request]
            self._queues[urgency][request] = None
            self._admit_requests()

    async def promote_idle_sessions(self) -> None:
        """While attaches wait for the rate limit, list the sessions and promote the idle ones. Runs until cancelled."""
        current_read_priority.set(ReadPriority(Urgency.INTERACTIVE))
        finder = self._idle_session_finder
        while True:
            while not self._has_backlog:
                self._backlog_detected = anyio.Event()
                await self._backlog_detected.wait()
            previous_read_count = finder.read_count
            try:
                await run_supervised(self._promote_listed_sessions)
            except Exception as error:  # the attaches continue in arrival order
                Log().warning("could not list the idle sessions", **describe_error(error))
            read_seconds = (finder.read_count - previous_read_count) * self._rate_limiter.seconds_per_read
            await anyio.sleep(max(_MIN_LISTING_INTERVAL, read_seconds / _LISTING_BUDGET_RATIO))

    @property
    def _has_backlog(self) -> bool:
        """Whether the queued attaches outnumber the slots, and need more reads than are available now."""
        queued_count = len(self._queues[Urgency.NORMAL]) + len(self._queues[Urgency.BLOCKED])
        return (
            queued_count > _SLOTS_PER_URGENCY and queued_count * _READS_PER_ATTACH > self._rate_limiter.available_reads
        )

    async def _promote_listed_sessions(self) -> None:
        statuses = await self._idle_session_finder.find_idle_sessions()
        normal_queue = self._queues[Urgency.NORMAL]
        idle_requests = [request for request in normal_queue if statuses.is_idle(request.session_id)]
        for request in idle_requests:
            del normal_queue[request]
            request.priority.urgency = Urgency.BLOCKED
        blocked_requests = [*self._queues[Urgency.BLOCKED], *idle_requests]
        blocked_requests.sort(
            key=lambda request: (request.has_result, -statuses.update_times.get(request.session_id, 0))
        )
        self._queues[Urgency.BLOCKED] = dict.fromkeys(blocked_requests)
        for request in self._slots[Urgency.NORMAL]:
            if statuses.is_idle(request.session_id):
                self.promote_request(request, Urgency.BLOCKED)
        self._admit_requests()

    def _admit_requests(self) -> None:
        for urgency, queue in self._queues.items():
            slots = self._slots[urgency]
            while queue and len(slots) < _SLOTS_PER_URGENCY:
                request = next(iter(queue))
                del queue[request]
                slots.add(request)
                request.admitted.set()

    def _remove_request(self, request: AttachRequest) -> None:
        self._queues[request.priority.urgency].pop(request, None)
        for slots in self._slots.values():
            slots.discard(request)
        self._admit_requests()
