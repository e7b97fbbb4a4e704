"""The public interface of a service, which routes many sessions on any number of replicas."""

import contextlib
import math
from collections.abc import AsyncIterator, Iterable
from functools import partial
from typing import Any, Self

import anyio

from ..._core.outcomes import AnyOutcome
from ..._dispatch.deferred_calls import DeferredCalls, list_pending_calls
from ..._handler_api.content import Content
from ..._handler_api.deferrals import DeferredCall
from ..._handler_api.event_selectors import EventType
from ..._handler_api.output_tool import restore_output
from ..._handler_api.registry import get_routes, list_routers
from ..._handler_api.session import Session, build_message_events
from ..._http.client import Client
from ..._provisioning.fields import parse_fields
from ..._provisioning.request import build_create_request
from ..._provisioning.uploads import Files
from ..._router import Router
from ..._session.attachment import AttachmentOptions, StoreLocation
from ..._store.extensions import Transaction
from ..._store.store import Store, create_dedicated_store
from ..._tasks import open_task_group
from ...errors import ConfigurationError, SessionError
from ...events import Event
from .._storage.external_ids import forget_external_id
from .._storage.session_table import SCHEMA, SESSIONS, RoutingState, SessionTable
from .._storage.stored_queue import StoredQueue
from .background_tasks import run_replica
from .config import ServiceConfig
from .event_broadcaster import EventBroadcaster
from .event_relay import EventRelay
from .external_sessions import CreateHandler, ExternalSession
from .final_events import open_final_events
from .health import Health, compute_health
from .replica import Replica, ReplicaState
from .shared_attachment import SharedAttachment, Subscription
from .telemetry import create_telemetry

_RESPONSE_TIMEOUT_RATIO = 0.3
"""The fraction of a lease after which an unresponsive connection is replaced, in time to renew on the new one."""


class Service[T = Any](anyio.AsyncContextManagerMixin):
    """Routes the sessions that were added to it, inside an `async with` block or `lifespan`.

    Processes that use the same `store` and `name` are replicas of one service. They divide its sessions among
    themselves, and every method works on any replica.

    Args:
        router: The handlers for every session.
        client: The API client. The replicas divide its rate limits.
        store: A path, URL or `Store`, as for `Router.attach`.
        name: Separates this service's sessions and inbox from others in the store. Required without `store`.
        provide: Application objects, which handlers get with `ctx.get(cls)`.
        lease: Seconds without a heartbeat after which other replicas claim a replica's sessions.
        poll: Seconds between heartbeats, which read the store. At most `lease / 8`.
        park_after: Seconds for which an idle session keeps its stream.
        sweep_every: Seconds between checks of the parked sessions for activity.
        follow: Whether to open the streams of all child threads or of none. By default, those that observers select.
        shared: Whether other clients also answer calls. The outcome is then never `Blocked`.
        grace: Seconds that running tools and unsent answers, then observers, get at shutdown.

    Raises:
        ConfigurationError: Neither `store` nor `name` is given, or an interval is out of range.
        StoreError: On entering the block, if the store is unusable.
    """

    def __init__(
        self,
        router: Router[T],
        client: Client,
        *,
        store: StoreLocation = None,
        name: str | None = None,
        provide: Iterable[object] = (),
        lease: float = 10,
        poll: float = 0.25,
        park_after: float = 10,
        sweep_every: float = 60,
        follow: bool | None = None,
        shared: bool = False,
        grace: float = 10,
    ) -> None:
        if store is None and not name:
            raise ConfigurationError(
                "name= is required with the default store, so that the service claims no other application's sessions."
            )
        if not (0 < poll <= lease / 8 < math.inf and park_after >= 0 and sweep_every > 0):
            raise ConfigurationError(
                "Expected 0 < poll <= lease / 8, a finite lease, sweep_every > 0 and park_after >= 0, "
                f"got {poll=}, {lease=}, {sweep_every=} and {park_after=}."
            )
        self.name = name or ""
        self._provided = [*provide, self]
        self._replica: Replica | None = None
        self._broadcaster: EventBroadcaster | None = None
        self._relay = EventRelay()
        self._config = ServiceConfig(
            router=router,
            client=client,
            store=store if isinstance(store, Store) else Store(store),
            table=SessionTable(client.base_url, self.name),
            options=AttachmentOptions(
                replay=True, follow=follow, shared=shared, grace=grace, provided=self._provided, publisher=self._relay
            ),
            telemetry=create_telemetry(self.name),
            lease=lease,
            poll=poll,
            park_after=park_after,
            sweep_every=sweep_every,
        )
        self._register_with_routers()

    @contextlib.asynccontextmanager
    async def __asynccontextmanager__(self) -> AsyncIterator[Self]:
        self._register_with_routers()  # again, for routers that were included after __init__
        # Heartbeats use a separate connection, so that a burst of calls cannot delay the lease renewal.
        lease_store = create_dedicated_store(self._config.store, _RESPONSE_TIMEOUT_RATIO * self._config.lease)
        async with self._config.store, lease_store as store:
            await store.transact(SCHEMA, self._config.table.prune_sessions)  # a broken store fails here
            async with open_task_group() as tasks:
                replica = Replica(self._config, store)
                self._broadcaster = EventBroadcaster(self._config, replica, self._relay)
                tasks.start_soon(run_replica, self._config, replica, self._broadcaster)
                try:
                    await replica.joined.wait()
                    self._replica = replica
                    yield self
                finally:
                    replica.start_shutdown()

    @contextlib.asynccontextmanager
    async def lifespan(self, app: object = None) -> AsyncIterator[None]:
        """Run the service for the lifetime of an ASGI application: `FastAPI(lifespan=service.lifespan)`.

        Args:
            app: The application, which the framework passes. Unused.
        """
        async with self:
            yield

    def provide(self, *objects: object) -> None:
        """Add to the `provide` option. Call it before entering the service.

        Args:
            *objects: Application objects, which handlers get with `ctx.get(cls)`.
        """
        self._provided += objects

    async def add(self, session_id: str) -> None:
        """Start routing a session on one of the replicas. Observers receive its events from the first one.

        Args:
            session_id: The id of the session.

        Raises:
            ValueError: `session_id` is malformed.
            SessionError: The service is not running.
            StoreError: The store failed.
        """
        _validate_session_id(session_id)
        replica = self._get_running_replica()
        await self._config.store.transact(
            SCHEMA, partial(self._config.table.add_session, session_id=session_id), durable=True
        )
        replica.request_heartbeat()

    async def get_or_create_session(
        self,
        external_id: str,
        *,
        agent: object,
        environment_id: str,
        files: Files = (),
        on_create: CreateHandler | None = None,
        **fields: Any,
    ) -> str:
        """Return the id of the session for `external_id`. If there is none, or it has ended, create one and add it.

        Concurrent calls on any replicas return the same id. The other arguments apply only to a new session.

        Args:
            external_id: Your own id, such as a ticket's. It is stored in the session's metadata.
            agent: As for `Router.start_session`.
            environment_id: As for `Router.start_session`.
            files: As for `Router.start_session`.
            on_create: `async def on_create(previous_session_id)`, awaited before a session is created. Its argument
                is the id of the session to be replaced, or None. Content that it returns is the first message.
            **fields: The session's other fields, as for `Router.start_session`.

        Raises:
            ValueError: `external_id` or a field is malformed.
            WiringError: The handlers do not match the agent.
            APIError: The API rejected a request. Repeating the call never creates a second session.
            SessionError: The service is not running.
            StoreError: The store failed.
        """
        replica = self._get_running_replica()
        parse_fields(environment_id, fields)  # so that a mistake is also reported when the session exists
        build_request = partial(
            build_create_request,
            self._config.router,
            self._config.client,
            agent=agent,
            environment_id=environment_id,
            files=files,
            fields=fields,
            store=self._config.store,
            provided=self._provided,
            external_id=external_id,
        )
        session_id = await ExternalSession(self._config, external_id, build_request, on_create).get_or_create()
        replica.request_heartbeat()
        return session_id

    async def remove(self, session_id: str) -> None:
        """Stop routing a session, and delete its stored state, external id and unsent messages. Sends no interrupt.

        Args:
            session_id: The id of the session.

        Raises:
            ValueError: `session_id` is malformed.
            SessionError: The service is not running.
            StoreError: The store failed.
        """
        _validate_session_id(session_id)
        replica = self._get_running_replica()

        def remove_session(tx: Transaction) -> None:
            forget_external_id(tx, self._config.table, session_id)
            self._config.table.remove_session(tx, session_id)

        await self._config.store.transact(SCHEMA, remove_session, durable=True)
        if not self._is_in_handler(session_id):
            await replica.wait_for_row(
                session_id, lambda row: row.state is not RoutingState.REMOVED or not row.has_owner
            )

    async def wake(self, session_id: str) -> bool:
        """Resume routing a parked session that may have new events.

        Args:
            session_id: The id of the session.

        Returns:
            False if the session was not added or has ended.

        Raises:
            ValueError: `session_id` is malformed.
            SessionError: The service is not running.
            StoreError: The store failed.
        """
        _validate_session_id(session_id)
        replica = self._get_running_replica()
        is_woken = await self._config.store.transact(
            SCHEMA, partial(self._config.table.wake_sessions, session_ids=[session_id])
        )
        if is_woken:
            replica.request_heartbeat()
        return is_woken

    async def send(
        self, session_id: str, *content: Content, system: str | None = None, idempotency_key: str | None = None
    ) -> None:
        """Queue a message in the store. The session's owner sends it once, in order, when the session can accept it.

        If the session has reached its budget, the message stays queued until the budget is raised. If the API rejects
        it for another reason, the `on_error` handlers receive the error, and the next `wait()` raises.

        Args:
            session_id: The id of the session.
            *content: The message's text or content blocks.
            system: A system message to send with it.
            idempotency_key: Identifies the message in this session for 7 days. A repeat of the key sends nothing.

        Raises:
            ValueError: `session_id` or `idempotency_key` is malformed.
            IdempotencyError: `idempotency_key` was used with other content.
            SessionError: The service is not running, or the session was not added or has ended.
            StoreError: The store failed.
        """
        _validate_session_id(session_id)
        queue = self._create_queue(session_id)
        events = build_message_events(content, system)
        await (queue.send_message(events) if idempotency_key is None else queue.send_once(events, idempotency_key))

    async def wait(self, session_id: str, timeout: float | None = None) -> AnyOutcome[T]:
        """Return the outcome that follows all messages sent so far, once observers have processed it.

        Args:
            session_id: The id of the session.
            timeout: The maximum wait in seconds, or None for no limit.

        Raises:
            ValueError: `session_id` is malformed.
            SessionError: A `send` was rejected, the session was not added or cannot be routed, the service is not
                running, or the caller is one of the session's handlers.
            PendingMessageError: The session cannot be routed, and a message is still queued.
            TimeoutError: There is no outcome after `timeout` seconds.
        """
        self._check_may_wait(session_id)
        outcome = await self._create_queue(session_id).wait_for_outcome(timeout)
        return restore_output(outcome, get_routes(self._config.router).output_tool)

    async def run(
        self,
        session_id: str,
        *content: Content,
        system: str | None = None,
        timeout: float | None = None,
        idempotency_key: str | None = None,
    ) -> AnyOutcome[T]:
        """Send a message, and return the outcome of the turn that processes it.

        After `PendingMessageError`, `TimeoutError` or the outcome `Blocked`, the message is still queued or has been
        sent: call `wait`, or repeat the call with its `idempotency_key`.

        Args:
            session_id: The id of the session.
            *content: The message's text or content blocks.
            system: A system message to send with it.
            timeout: The maximum wait in seconds, or None for no limit.
            idempotency_key: As for `send`. A repeat of the key returns the outcome of the first message.

        Raises:
            ValueError: `session_id` or `idempotency_key` is malformed.
            IdempotencyError: `idempotency_key` was used with other content.
            SessionError: The API rejected the message, or it was withdrawn because the session cannot be routed or
                this replica is stopping. Also raised as for `send`, and in one of the session's handlers.
            PendingMessageError: The wait failed, and the message could not be withdrawn.
            TimeoutError: There is no outcome after `timeout` seconds.
            StoreError: The store failed.
        """
        self._check_may_wait(session_id)
        queue = self._create_queue(session_id)
        events = build_message_events(content, system)
        if idempotency_key is None:
            outcome = await queue.run_turn(events, timeout)
        else:
            outcome = await queue.run_once(events, idempotency_key, timeout)
        return restore_output(outcome, get_routes(self._config.router).output_tool)

    async def answer_call(self, session_id: str, call_id: str, result: object, *, by: str = "") -> None:
        """Answer a call whose tool returned `Defer`. It returns when the result is stored, and the owner sends it.

        The first answer wins, even one that precedes the tool's return. The service does not need to be running.

        Args:
            session_id: The id of the session.
            call_id: The id of the call.
            result: Any value that a tool can return, or a `ToolError`.
            by: Who answered, for `on_answer` observers and auditors.

        Raises:
            DeferredCallError: The call is unknown, answered, expired or cancelled. Each case has a subclass.
            TypeError: `result` cannot be a tool's result.
            ValueError: An id or `by` is malformed.
            LimitError: `result` exceeds 32 MiB.
            StoreError: The store failed.
        """
        _validate_session_id(session_id)
        await DeferredCalls(self._config.store).answer_call(session_id, call_id, result, by=by)

    async def list_deferred_calls(
        self, session_id: str | None = None, *, tool: str | None = None, after: str | None = None, limit: int = 100
    ) -> list[DeferredCall]:
        """Return the deferred calls of this service's sessions that wait for an answer, oldest first.

        Args:
            session_id: Only the calls of this session.
            tool: Only the calls of the tool with this name.
            after: The `cursor` of the last call of the previous page.
            limit: The maximum number of calls, from 1 to 10,000.

        Raises:
            ValueError: An argument is malformed or out of range.
            StoreError: The store failed.
        """
        is_added = f"EXISTS (SELECT 1 FROM {SESSIONS} WHERE service = ? AND id = origin AND state <> 'removed')"
        conditions: dict[str, tuple[object, ...]] = {is_added: (self._config.table.service,)}
        return await self._config.store.transact(
            SCHEMA, lambda tx: list_pending_calls(tx, session_id, tool, after, limit, conditions)
        )

    @contextlib.asynccontextmanager
    async def watch(self, session_id: str) -> AsyncIterator[Session[T]]:
        """Yield a live `Session` that runs only auditors, to inspect or interrupt it or to answer calls manually.

        The readers of a session on one replica share one stream, which is closed while the session is parked.

        Args:
            session_id: The id of the session.

        Raises:
            ValueError: `session_id` is malformed.
            SessionError: The service is not running, or the session was not added.
            StoreError: The store failed.
        """
        async with self._subscribe_reader(Subscription(session_id)) as attachment, attachment.open_session() as session:
            yield session

    @contextlib.asynccontextmanager
    async def events(
        self,
        session_id: str,
        *types: EventType,
        replay: bool = False,
        after: str | None = None,
        follow: bool = False,
        previews: bool = False,
    ) -> AsyncIterator[AsyncIterator[Event]]:
        """Yield an iterator over a session's events, which stops when the session ends.

        The readers of a session on one replica share one stream, which is closed while the session is parked.

        Args:
            session_id: The id of the session.
            *types: The event types to include. By default, all.
            replay: Whether to start with the events in the history.
            after: With `replay`, skip the events up to and including this id, if the history contains it.
            follow: Whether to include the events of child threads.
            previews: Whether to request previews.

        Raises:
            ValueError: `session_id` is malformed.
            SessionError: The service is not running, or the session was not added.
            StoreError: The store failed.
        """
        if replay and after and not follow and await self._has_ended(session_id):
            async with open_final_events(self._config.client, session_id, types, after) as events:
                yield events
            return
        subscription = Subscription(session_id, follow, previews, replays_children=follow and replay)
        async with (
            self._subscribe_reader(subscription, needs_history=replay and not after) as attachment,
            attachment.open_events(types, replay=replay, after=after) as events,
        ):
            yield events

    def health(self) -> Health:
        """Return this replica's health, without a request or a query. It can be called from any thread."""
        return compute_health(self._replica)

    async def counts(self) -> dict[str, int]:
        """Return the numbers of `live`, `parked` and `ended` sessions on all replicas.

        Raises:
            StoreError: The store failed.
        """
        return await self._config.store.transact(SCHEMA, self._config.table.count_sessions)

    def _register_with_routers(self) -> None:
        for router in list_routers(self._config.router):
            if isinstance(router, Router):
                router.join_service(self.name, self._config.store)

    def _get_running_replica(self) -> Replica:
        if self._replica is None or self._replica.lifecycle_state is ReplicaState.LEFT:
            raise SessionError("The service is not running. Use it inside `async with service`, or its lifespan.")
        if anyio.lowlevel.current_token() != self._replica.loop_token:
            raise SessionError(
                "The service runs on another event loop. From a thread, call it with anyio.from_thread.run() "
                "or asyncio.run_coroutine_threadsafe()."
            )
        return self._replica

    def _create_queue(self, session_id: str) -> StoredQueue:
        return StoredQueue(self._get_running_replica(), self._config.store, self._config.table, session_id, self.wake)

    def _is_in_handler(self, session_id: str) -> bool:
        owned_session = self._get_running_replica().owned_sessions.get(session_id)
        return bool(owned_session and owned_session.attachment and owned_session.attachment.is_in_handler)

    def _check_may_wait(self, session_id: str) -> None:
        _validate_session_id(session_id)
        if self._is_in_handler(session_id):
            raise SessionError(
                "A handler cannot wait for its own session: the outcome follows the handlers, so it would never come. "
                "Use send() here, and @router.on_finish for the outcome."
            )

    async def _has_ended(self, session_id: str) -> bool:
        _validate_session_id(session_id)
        self._get_running_replica()
        get_state = partial(self._config.table.get_state, session_id=session_id)
        return await self._config.store.transact(SCHEMA, get_state) is RoutingState.ENDED

    def _subscribe_reader(
        self, subscription: Subscription, *, needs_history: bool = False
    ) -> contextlib.AbstractAsyncContextManager[SharedAttachment]:
        _validate_session_id(subscription.session_id)
        queue = self._create_queue(subscription.session_id)
        assert self._broadcaster is not None
        return self._broadcaster.subscribe_reader(subscription, queue, needs_history=needs_history)


def _validate_session_id(session_id: str) -> None:
    if not (isinstance(session_id, str) and session_id.isprintable() and 0 < len(session_id.strip(".")) <= 200):
        raise ValueError("session_id must be a printable string of 1 to 200 characters. Pass the session's `id`.")
