"""The heartbeat loop of one replica, which maintains its lease and the sessions that it owns."""

import asyncio
import contextlib
import itertools
import math
import secrets
from collections.abc import Callable
from enum import Enum, auto

import anyio
from anyio.abc import TaskGroup
from attrs import define, field
lazy import trio

from ..._http.client import get_rate_limiter
from ..._logging import Log
from ..._session.attachment import Attachment
from ..._store.store import Store, get_backend
from ..._timing import STORE_TIMEOUT
from ...errors import SessionError, StoreError
from .._storage.session_table import SCHEMA, RoutingState, SessionRow
from .attach_scheduler import AttachRequest, AttachScheduler
from .config import ServiceConfig
from .heartbeat import BATCH_SIZE, Heartbeat, HeartbeatResult, release_leases
from .owned_session import OwnedSession

_LEASE_SAFETY_RATIO = 0.7
"""The fraction of a lease during which the replica routes sessions. The remainder is a margin for stopping."""
_REPLICA_ID_PREFIX = "w"
"""Marks the replicas that fire and consume wake keys. The ids of earlier releases are hexadecimal."""
_MIN_HEARTBEAT_INTERVAL = 0.01
_MAX_LOAD_RATIO = 1.25
"""A replica starts to shed sessions when it owns more than this multiple of its fair share."""
_MAX_SHED_PER_HEARTBEAT = 8


@define(eq=False)
class _Waiter:
    session_id: str
    condition: Callable[[SessionRow], object]
    keyed_message_id: str | None
    row: SessionRow | None = None
    done: anyio.Event = field(factory=anyio.Event)


class ReplicaState(Enum):
    JOINING = auto()
    """The first heartbeat has not finished."""
    ACTIVE = auto()
    LEAVING = auto()
    """The replica releases its sessions, and waits for their running tools."""
    LEFT = auto()


class Replica:
    """Implements `SessionHost` for the sessions that it claims."""

    _tasks: TaskGroup
    _background_tasks: TaskGroup

    def __init__(self, config: ServiceConfig, store: Store) -> None:
        self._config = config
        self._store = store
        self.id = _REPLICA_ID_PREFIX + secrets.token_hex(8)
        self._log = Log(replica=self.id)
        self.owned_sessions: dict[str, OwnedSession] = {}
        self.replica_ids: list[str] = []
        self.has_workspace_access = False
        self.joined = anyio.Event()
        self.lifecycle_state = ReplicaState.JOINING
        self._is_shedding = False
        self._lease_deadline = -math.inf
        self._unreported_sessions: dict[OwnedSession, None] = {}
        self._waiters: set[_Waiter] = set()
        self.attach_scheduler = AttachScheduler(config.client)
        self._heartbeat_requested = anyio.Event()
        self._get_time = _get_loop_clock()
        self.loop_token = anyio.lowlevel.current_token()
        self.heartbeat_error: StoreError | None = None
        """The error of the last heartbeat, or None if it succeeded."""

    @property
    def is_leaving(self) -> bool:
        return self.lifecycle_state in (ReplicaState.LEAVING, ReplicaState.LEFT)

    @property
    def holds_lease(self) -> bool:
        return self._get_time() < self._lease_deadline

    @property
    def is_leader(self) -> bool:
        """Whether this replica runs the service-wide sweep."""
        return self.holds_lease and self.replica_ids[:1] == [self.id]

    @property
    def supports_wake_keys(self) -> bool:
        """False while the service has a replica of an earlier release, whose inbox would wake no parked session."""
        return all(replica_id.startswith(_REPLICA_ID_PREFIX) for replica_id in self.replica_ids)

    def get_serving_attachment(self, session_id: str) -> Attachment | None:
        owned_session = self.owned_sessions.get(session_id)
        return owned_session.attachment if owned_session and owned_session.is_serving else None

    def get_local_error(self, session_id: str) -> Exception | None:
        owned_session = self.owned_sessions.get(session_id)
        return self.heartbeat_error or (owned_session.current_error if owned_session else None)

    def request_heartbeat(self) -> None:
        """Run the next heartbeat now instead of after `poll` seconds."""
        self._heartbeat_requested.set()

    def schedule_report(self, owned_session: OwnedSession, *, is_urgent: bool = False) -> None:
        if self.owned_sessions.get(owned_session.fencing_token.session_id) is owned_session:
            self._unreported_sessions[owned_session] = None
            if is_urgent:
                self.request_heartbeat()

    async def acquire_attach_slot(self, request: AttachRequest) -> None:
        await self.attach_scheduler.wait_for_slot(request)
        if not self._background_tasks.cancel_scope.cancel_called:
            self._background_tasks.start_soon(self.attach_scheduler.release_slot, request)

    async def wait_for_row(
        self, session_id: str, condition: Callable[[SessionRow], object], keyed_message_id: str | None = None
    ) -> SessionRow:
        """Return the session's row once a later heartbeat reads one that meets `condition`."""
        waiter = _Waiter(session_id, condition, keyed_message_id)
        self._waiters.add(waiter)
        self.request_heartbeat()
        if self.is_leaving:
            waiter.done.set()
        try:
            await waiter.done.wait()
        finally:
            self._waiters.remove(waiter)
        if waiter.row is None:
            raise SessionError("This replica is shutting down. Retry on another replica.")
        return waiter.row

    async def run(self) -> None:
        """Run heartbeats until `start_shutdown` has released every session, then wait for running tools."""
        async with anyio.create_task_group() as self._tasks, anyio.create_task_group() as self._background_tasks:
            self._background_tasks.start_soon(self._watch_lease)
            self._background_tasks.start_soon(self.attach_scheduler.promote_idle_sessions)
            while self.owned_sessions or not self.is_leaving:
                self._heartbeat_requested = anyio.Event()
                if not await self._try_heartbeat() and self.is_leaving:
                    break
                if self.lifecycle_state is ReplicaState.JOINING:
                    self.lifecycle_state = ReplicaState.ACTIVE
                    self.joined.set()
                await anyio.sleep(_MIN_HEARTBEAT_INTERVAL)
                with anyio.move_on_after(self._config.poll if self.owned_sessions or not self.is_leaving else 0):
                    await self._heartbeat_requested.wait()
            self._background_tasks.cancel_scope.cancel()
            with anyio.CancelScope(shield=True):
                await self._release_lease()
        self.lifecycle_state = ReplicaState.LEFT

    async def _try_heartbeat(self) -> bool:
        try:
            with anyio.move_on_after(STORE_TIMEOUT if self.is_leaving else self._config.lease / 2):
                await self._run_heartbeat()
                self.heartbeat_error = None
                return True
            raise StoreError(get_backend(self._store).describe_delay())
        except StoreError as error:
            self.heartbeat_error = error
            self._log.error("could not renew the lease", reason=str(error))
        return False

    def start_shutdown(self) -> None:
        if not self.is_leaving:
            self.lifecycle_state = ReplicaState.LEAVING
        for owned_session in self.owned_sessions.values():
            owned_session.start_handover()
        for waiter in self._waiters:
            waiter.done.set()
        self.request_heartbeat()

    async def _run_heartbeat(self) -> None:
        config = self._config
        start_time = anyio.current_time()
        reports = {
            owned_session: owned_session.build_report()
            for owned_session in itertools.islice(self._unreported_sessions, BATCH_SIZE)
        }
        for owned_session in reports:
            del self._unreported_sessions[owned_session]
        waiters = list(self._waiters)
        result = None
        awaited_session_ids = list({waiter.session_id for waiter in waiters})
        try:
            heartbeat = Heartbeat(
                config.table,
                get_backend(self._store).is_remote,
                self.id,
                config.lease,
                self.is_leaving,
                [*reports.values()],
                awaited_session_ids,
                [waiter.keyed_message_id for waiter in waiters if waiter.keyed_message_id],
            )
            result = await self._store.transact(SCHEMA, heartbeat)
        finally:
            for owned_session, report in reports.items():
                token = report.fencing_token
                if result is None or not (token in result.written_tokens or token in result.lost_tokens):
                    self.schedule_report(owned_session)
        if not (result.is_renewed and self.holds_lease):
            self._stop_sessions()
        # Measured from before the transaction, so that the lease expires here no later than in the database.
        self._lease_deadline = start_time + _LEASE_SAFETY_RATIO * config.lease
        for owned_session, report in reports.items():
            is_written = report.fencing_token in result.written_tokens
            if is_written:
                owned_session.acknowledge_report(report)
            if report.fencing_token in result.lost_tokens or (is_written and report.release_state):
                self._drop_session(owned_session)
        self._apply_assignments(result)
        for waiter in waiters:
            row = result.rows.get(
                waiter.session_id, SessionRow(RoutingState.REMOVED, None, has_owner=False, message_statuses={})
            )
            if waiter.condition(row):
                waiter.row = row
                waiter.done.set()
        if len(self._unreported_sessions) >= BATCH_SIZE:
            self.request_heartbeat()

    def _apply_assignments(self, result: HeartbeatResult) -> None:
        if len(result.replica_ids) != len(self.replica_ids) and result.replica_ids:
            self._log.info("replicas changed", replicas=len(result.replica_ids))
        self.replica_ids = result.replica_ids
        get_rate_limiter(self._config.client).divide_limits(len(self.replica_ids) or 1)
        if self.is_leaving or not self.holds_lease:
            return
        claimed_sessions = []
        for assignment in result.assignments:
            owned_session = self.owned_sessions.get(assignment.fencing_token.session_id)
            if owned_session is None or owned_session.fencing_token != assignment.fencing_token:
                if owned_session:
                    self._drop_session(owned_session)
                owned_session = OwnedSession(self, self._config, assignment)
                self.owned_sessions[assignment.fencing_token.session_id] = owned_session
                claimed_sessions.append(owned_session)
            owned_session.apply_assignment(assignment)
        if claimed_sessions:
            self._tasks.start_soon(self._start_sessions, claimed_sessions)
        # Once started, shed down to the fair share: stopping at the threshold would leave a new replica underloaded.
        max_sessions = result.fair_share if self._is_shedding else _MAX_LOAD_RATIO * result.fair_share + 1
        self._is_shedding = len(self.owned_sessions) > max_sessions
        if self._is_shedding:
            self._shed_sessions(result.fair_share)

    async def _start_sessions(self, owned_sessions: list[OwnedSession]) -> None:
        for owned_session in owned_sessions:
            self._tasks.start_soon(owned_session.run)
            await anyio.lowlevel.checkpoint()  # trio otherwise starts the tasks in random order

    def _shed_sessions(self, fair_share: int) -> None:
        """Release a few idle sessions. The number is limited, because each attach costs the next owner API reads."""
        if not get_rate_limiter(self._config.client).has_free_capacity:
            return
        active_sessions = [session for session in self.owned_sessions.values() if not session.is_leaving]
        idle_sessions = (session for session in reversed(active_sessions) if session.is_idle)
        excess_count = max(len(active_sessions) - fair_share, 0)
        for owned_session in itertools.islice(idle_sessions, min(excess_count, _MAX_SHED_PER_HEARTBEAT)):
            owned_session.start_handover()

    def _drop_session(self, owned_session: OwnedSession) -> None:
        del self.owned_sessions[owned_session.fencing_token.session_id]
        self._unreported_sessions.pop(owned_session, None)
        if not owned_session.is_released:
            owned_session.stop_routing()

    def _stop_sessions(self) -> None:
        active_sessions = [session for session in self.owned_sessions.values() if not session.is_released]
        if active_sessions:
            self._log.error("the lease was not renewed in time; releasing all sessions", sessions=len(active_sessions))
        for owned_session in active_sessions:
            owned_session.stop_routing()

    async def _watch_lease(self) -> None:
        """Stop all sessions when the lease expires. A separate task, because a heartbeat can outlive the lease."""
        while True:
            if self.holds_lease:
                await anyio.sleep_until(self._lease_deadline + 0.001)
            else:
                self._stop_sessions()
                await anyio.sleep(self._config.poll)

    async def _release_lease(self) -> None:
        self._stop_sessions()
        self._lease_deadline = -math.inf
        get_rate_limiter(self._config.client).divide_limits(1)
        with anyio.move_on_after(STORE_TIMEOUT), contextlib.suppress(StoreError):
            await self._store.transact(SCHEMA, lambda tx: release_leases(tx, self._config.table, [self.id]))
            return
        self._log.warning("could not release the lease; other replicas claim its sessions when it expires")


def _get_loop_clock() -> Callable[[], float]:
    """The running event loop's clock. Unlike `anyio.current_time`, it can be read from any thread."""
    if anyio.get_cancelled_exc_class() is asyncio.CancelledError:
        return asyncio.get_running_loop().time
    return trio.lowlevel.current_clock().current_time
