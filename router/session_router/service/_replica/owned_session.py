"""A replica's ownership of one session, from the claim until the handover or parking."""

from enum import Enum, auto
from functools import partial
from typing import Any, Protocol

import anyio
from attrs import evolve

from ..._backoff import compute_backoff
from ..._core.outcomes import Blocked, awaits_message
from ..._core.session_state import SessionState
from ..._handler_api.registry import get_routes
from ..._http.read_priority import Urgency, current_read_priority
from ..._logging import Log, describe_error
from ..._session.attachment import Attachment
from ..._session.outcome_tracker import OutcomeOrError
from ..._session.protocols import OwnershipLostError
from ..._tasks import open_task_group
from ...errors import APIError, StoreError
from .._storage import outcome_codec
from .._storage.checkpoints import CheckpointStore
from .._storage.session_table import SCHEMA, SUSPENDED_MARKER_PREFIX, RoutingState, format_position
from .._storage.stored_deliveries import StoredDeliveries
from .._storage.stored_progress import StoredProgress
from .._storage.stored_queue import QueueHost, StoredQueue
from .._storage.wake_key_table import WakeKeyTable
from . import parking
from .attach_scheduler import AttachRequest, AttachScheduler
from .checkpointer import Checkpointer, load_resumable_checkpoint
from .config import ServiceConfig
from .heartbeat import Assignment, SessionReport
from .key_inheritance import KeyInheritance
from .queue_consumer import QueueConsumer
from .supervision import run_supervised
from .sweep import compute_marker
from .telemetry import SessionInstrumentation

_OBSERVER_DRAIN_TIMEOUT = 0.5
"""Seconds that observers get before a handover. The next owner dispatches the remaining items."""
_MAX_RETRY_DELAY = 300.0
_BACKOFF_RESET_INTERVAL = 60.0
"""An attempt that lasts this many seconds resets the failure count."""


class OwnedSessionState(Enum):
    ATTACHING = auto()
    RETRYING = auto()
    """The last attempt to route the session failed, and no later one has succeeded."""
    SERVING = auto()
    STOPPING = auto()
    """The session is still attached, while observers finish before a handover."""
    RELEASED = auto()
    """Final. The next heartbeat releases the session, and tools that have started run to completion."""


class SessionHost(QueueHost, Protocol):
    """What an `OwnedSession` requires of its replica."""

    attach_scheduler: AttachScheduler
    has_workspace_access: bool
    """Whether the replica has attached a session, so that a 404 response does not indicate a wrong API key."""

    @property
    def supports_wake_keys(self) -> bool: ...

    @property
    def holds_lease(self) -> bool: ...

    @property
    def is_leaving(self) -> bool: ...

    def schedule_report(self, owned_session: OwnedSession, *, is_urgent: bool = False) -> None:
        """Include the session's report in the next heartbeat, which runs now if `is_urgent`."""

    async def acquire_attach_slot(self, request: AttachRequest) -> None:
        """Wait for one of the limited slots for attaching. Setting `request.finished` frees it."""


class OwnedSession:
    """Implements `SessionOwner` for each attachment that it creates, and `WakeKeyRegistry` for parking."""

    def __init__(self, replica: SessionHost, config: ServiceConfig, assignment: Assignment) -> None:
        self._replica = replica
        self._config = config
        self._log = Log(session=assignment.fencing_token.session_id)
        self.fencing_token = assignment.fencing_token
        self._attach_request = AttachRequest(self.fencing_token.session_id, assignment.has_result)
        self._first_assignment = assignment
        self._requested_generation = 0
        self._served_generation = 0
        self._has_messages = False
        self._is_first_attempt = True
        self._result: OutcomeOrError | None = None
        self._marker = ""
        self._unsaved_keys: list[str] = []
        self._key_count = 0
        self._unsaved_outcomes: list[tuple[str, str]] = []
        self._cancel_scope = anyio.CancelScope()
        self._wait_scope = anyio.CancelScope()
        self.lifecycle_state = OwnedSessionState.ATTACHING
        self.attachment: Attachment | None = None
        self._progress: StoredProgress | None = None
        self._consumer: QueueConsumer | None = None
        self._release_state: RoutingState | None = None
        self.error: Exception | None = None
        """The error of the last attempt to route the session, or None if it succeeded."""

    @property
    def is_serving(self) -> bool:
        return self.lifecycle_state in (OwnedSessionState.SERVING, OwnedSessionState.STOPPING)

    @property
    def is_leaving(self) -> bool:
        return self.lifecycle_state in (OwnedSessionState.STOPPING, OwnedSessionState.RELEASED)

    @property
    def is_released(self) -> bool:
        return self.lifecycle_state is OwnedSessionState.RELEASED

    @property
    def current_error(self) -> Exception | None:
        """The error of the last attempt to attach, or the API error that the attachment is retrying."""
        return self.error or (self.attachment.api_error if self.attachment else None)

    @property
    def is_idle(self) -> bool:
        """Whether the session has no call in flight and no message to send."""
        is_sending = self._has_messages or (self.is_serving and self._served_generation < self._requested_generation)
        return not (is_sending or (self.attachment and self.attachment.has_call_jobs))

    def apply_assignment(self, assignment: Assignment) -> None:
        if assignment.requested_generation > self._requested_generation:
            self._requested_generation = assignment.requested_generation
            self._has_messages |= assignment.has_messages
            if assignment.has_messages or assignment.was_suspended:
                self._replica.attach_scheduler.promote_request(self._attach_request, Urgency.INTERACTIVE)
            if self.error is not None:
                self._result = None  # a new request must not fail with the previous attempt's error
            self._wait_scope.cancel()
            self._replica.schedule_report(self)
            if assignment.is_removed:
                self.start_handover()
            elif self.attachment and not assignment.has_messages:  # a wake, or a deadline on another replica
                self.attachment.poll_before_deadline(anyio.current_time())

    def start_handover(self) -> None:
        """Start a handover. Running tools finish here, and their claims stop the next owner from repeating them."""
        self._cancel_scope.cancel()
        if self.attachment:
            self.attachment.start_draining()
        if self.is_serving:
            self._set_state(OwnedSessionState.STOPPING)
        else:
            self._release_session(RoutingState.LIVE)

    def stop_routing(self) -> None:
        """Stop routing immediately, because another replica may already own the session."""
        self.start_handover()
        self._release_session(RoutingState.LIVE)
        if self.attachment:
            self.attachment.stop_routing()

    def build_report(self) -> SessionReport:
        if self.attachment:
            self.attachment.discard_unread_events()  # buffered for `Session.events`, which a service never iterates
        result = None if self._result is None else outcome_codec.encode_result(self._result)
        # Queued messages cannot change the result while an error or open calls block them.
        is_blocked = self.lifecycle_state is OwnedSessionState.RETRYING or isinstance(self._result, Blocked)
        served_generation = (
            self._requested_generation if is_blocked and not self.is_released else self._served_generation
        )
        return SessionReport(
            self.fencing_token,
            self._requested_generation,
            served_generation,
            result,
            self._release_state or "",
            self._marker,
            self._unsaved_keys.copy(),
            format_position(self.fencing_token.epoch, self._key_count),
            self._unsaved_outcomes.copy(),
        )

    def acknowledge_report(self, report: SessionReport) -> None:
        """Discard the keys and outcomes that a heartbeat has stored from `report`."""
        del self._unsaved_keys[: len(report.dispatched_keys)]
        del self._unsaved_outcomes[: len(report.outcomes)]

    async def run(self) -> None:
        """Route the session until it is released. Errors are retried, and never propagate."""
        failure_count = 0
        with self._cancel_scope:
            while not self.is_released:
                start_time = anyio.current_time()
                request = self._attach_request
                await self._replica.acquire_attach_slot(request)
                try:
                    await run_supervised(partial(self._route_session, request))
                except Exception as error:
                    self._attach_request = AttachRequest(request.session_id)
                    is_consecutive = anyio.current_time() - start_time < _BACKOFF_RESET_INTERVAL
                    failure_count = failure_count + 1 if is_consecutive else 1
                    await self._handle_failure(error, failure_count)

    async def _route_session(self, request: AttachRequest) -> None:
        config = self._config
        current_read_priority.set(request.priority)
        try:
            session_id = self.fencing_token.session_id
            table = config.table
            # Copied before the read, because a heartbeat may store and discard them meanwhile.
            unsaved_keys = self._unsaved_keys.copy()
            unsaved_outcomes = dict(self._unsaved_outcomes)
            awaited_event_ids, last_event_id = await config.store.transact(
                SCHEMA,
                lambda tx: (
                    table.get_awaited_event_ids(tx, session_id),
                    table.get_last_event_id(tx, session_id),
                ),
            )
            awaited_event_ids = {
                message_id: event_id
                for message_id, event_id in awaited_event_ids.items()
                if message_id not in unsaved_outcomes
            }
            checkpoints = CheckpointStore(config.store, table, session_id)
            checkpoint = await load_resumable_checkpoint(checkpoints, awaited_event_ids.values())
            state = checkpoints.restore_state(checkpoint) if checkpoint else SessionState()
            inheritance = KeyInheritance(state.deduplicator, checkpoint)
            is_final = checkpoint is not None and checkpoint.final_epoch == self.fencing_token.epoch - 1
            is_wake = self._is_first_attempt and is_final
            self._is_first_attempt = False
            await inheritance.load_keys(config, session_id, unsaved_keys, is_wake=is_wake)
            progress = StoredProgress(
                state,
                inheritance.keys,
                self._save_key,
                awaited_event_ids.values(),
                lambda item: attachment.is_observed(item),
            )
            if checkpoint:
                progress.restore_checkpoint(checkpoint.progress)
            # Had the session stayed live on its open calls, a 404 response would have ended it.
            assumes_deletion = self._first_assignment.was_suspended and self._replica.has_workspace_access
            attachment: Attachment = Attachment(
                config.router,
                config.client,
                session_id,
                config.store,
                evolve(config.options, assumes_deletion=assumes_deletion and checkpoint is not None),
                state=state,
                progress_tracker=progress,
                message_queue=StoredQueue(self._replica, config.store, table, session_id),
                owner=self,
                delivery_store=await self._load_deliveries(),
                instrumentation=SessionInstrumentation(config.telemetry, session_id),
            )
            consumer = QueueConsumer(
                config.store,
                table,
                self.fencing_token,
                attachment,
                progress,
                self.notify_change,
                checkpoints if checkpoint else None,
            )
            checkpointer = Checkpointer(
                checkpoints,
                self.fencing_token,
                attachment,
                progress,
                get_routes(config.router).tools,
                lambda: inheritance.locate_uncovered_keys(format_position(self.fencing_token.epoch, self._key_count)),
            )
            self.attachment = attachment
            self._progress = progress
            self._consumer = consumer
            attachment.continue_trace(next(reversed(awaited_event_ids), ""))
            async with attachment.route_session():
                request.finished.set()
                self._replica.has_workspace_access = True
                self._set_state(OwnedSessionState.SERVING)
                self.error = None
                try:
                    consumer.resume_messages(awaited_event_ids, last_event_id)
                    self._update_result(consumer)
                    async with open_task_group() as tasks:
                        tasks.start_soon(checkpointer.save_periodically)
                        try:
                            self._apply_release(await self._serve_requests(attachment, progress, consumer))
                        finally:
                            tasks.cancel_scope.cancel()
                        await checkpointer.save_after_release()
                finally:
                    if self.lifecycle_state is OwnedSessionState.STOPPING:
                        with anyio.move_on_after(_OBSERVER_DRAIN_TIMEOUT, shield=True):
                            await attachment.drain_observers()
                        await checkpointer.save_before_handover()
                        self._release_session(RoutingState.LIVE)
                    self._set_state(OwnedSessionState.ATTACHING)
                    await self._wait_for_tools(attachment)
        finally:
            request.finished.set()
            self.attachment = None
            self._progress = None
            self._consumer = None

    async def _load_deliveries(self) -> StoredDeliveries:
        routes = get_routes(self._config.router)
        deliveries = StoredDeliveries(self._config.store, self._config.table, self.fencing_token)
        if routes.retried_observers:
            await deliveries.load_deliveries(routes.output_tool)
        return deliveries

    async def _wait_for_tools(self, attachment: Attachment) -> None:
        """Wait for running tools. `grace` applies only once the replica leaves; until then, their own timeouts do."""
        attachment.start_draining()
        with anyio.CancelScope(shield=True):
            while attachment.has_running_tools and not self._replica.is_leaving:
                await anyio.sleep(self._config.poll)

    async def _handle_failure(self, error: Exception, failure_count: int) -> None:
        if self.is_released:
            return
        if release := await parking.check_missing_session(self._config.client, self.fencing_token.session_id, error):
            self._log.error("the API returned 404 for this session; parking it")
            await parking.report_missing_session(self._config.router, self.fencing_token.session_id)
            self._result = error
            self._served_generation = self._requested_generation
            self._apply_release(release)
            return
        self._set_state(OwnedSessionState.RETRYING)
        self._result = error
        self.error = error
        self._replica.schedule_report(self)
        delay = compute_backoff(
            failure_count, initial_delay=0.5, max_delay=10 if outcome_codec.is_transient(error) else _MAX_RETRY_DELAY
        )
        if isinstance(error, APIError) and error.retry_after:
            delay = max(delay, error.retry_after)
        fields = describe_error(error) | ({"reason": str(error)} if isinstance(error, StoreError) else {})
        self._log.error("could not route a session; trying again", seconds=round(delay, 1), **fields)
        with anyio.move_on_after(delay) as self._wait_scope:  # a new request cancels the delay
            await anyio.sleep_forever()
        self._served_generation = 0
        self._has_messages = True

    async def _serve_requests(
        self, attachment: Attachment, progress: StoredProgress, consumer: QueueConsumer
    ) -> parking.Release:
        """Serve requests until the session has ended or has been idle for `park_after` seconds."""
        while True:
            while self._served_generation < self._requested_generation:
                requested_generation = self._requested_generation
                if self._has_messages:
                    self._has_messages = False
                    await consumer.send_messages()
                self._served_generation = requested_generation
                self._replica.schedule_report(self)
                self._retry_deferred_messages(consumer)
            with anyio.CancelScope() as self._wait_scope:
                if release := await parking.wait_for_release(attachment, progress, self._config.park_after, self):
                    return release

    @property
    def last_message_index(self) -> int:
        return self._requested_generation

    async def read_last_message_index(self) -> int:
        read = partial(self._config.table.get_last_message_index, session_id=self.fencing_token.session_id)
        return await self._config.store.transact(SCHEMA, read)

    @property
    def supports_wake_keys(self) -> bool:
        return self._replica.supports_wake_keys

    async def register_wake_keys(self, timeouts: dict[str, float]) -> None:
        table = WakeKeyTable(self._config.table)
        await self._config.store.transact(SCHEMA, lambda tx: table.register_keys(tx, self.fencing_token, timeouts))

    def is_unchanged_since_parking(self, session: dict[str, Any]) -> bool:
        return self._first_assignment.marker == SUSPENDED_MARKER_PREFIX + compute_marker(session)

    def _set_state(self, state: OwnedSessionState) -> None:
        if not self.is_released:
            self.lifecycle_state = state

    def _apply_release(self, release: parking.Release) -> None:
        self._marker = release.marker
        self._release_session(release.state)

    def _release_session(self, state: RoutingState) -> None:
        if self._progress:
            self._progress.revoke()
        if not self.is_released:
            self._set_state(OwnedSessionState.RELEASED)
            self._release_state = state
            self._replica.schedule_report(self, is_urgent=True)

    def _save_key(self, key: str) -> None:
        self._unsaved_keys.append(key)
        self._key_count += 1
        self._replica.schedule_report(self)

    def notify_change(self) -> None:
        if self._consumer:
            self._update_result(self._consumer)
            self._retry_deferred_messages(self._consumer)

    def _retry_deferred_messages(self, consumer: QueueConsumer) -> None:
        if consumer.should_retry and not self.is_released:
            self._served_generation = 0
            self._has_messages = True
            self._wait_scope.cancel()
            self._replica.schedule_report(self)

    def _update_result(self, consumer: QueueConsumer) -> None:
        if self.attachment and self.is_serving:
            if outcomes := consumer.take_outcomes():
                self._unsaved_outcomes += outcomes
                self._replica.schedule_report(self)
            future = self.attachment.get_next_outcome()
            result = future.result if future.is_resolved and not future.is_superseded else self.attachment.api_error
            if awaits_message(result):  # only `run` returns it, so `wait` waits for the answer
                result = self.attachment.api_error
            if result is not self._result:
                self._result = result
                self._replica.schedule_report(self)

    def check_ownership(self) -> None:
        if self.is_released or not self._replica.holds_lease:
            raise OwnershipLostError("This replica no longer routes the session. Use service.watch().")
