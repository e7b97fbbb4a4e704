"""The producer side of a session's message queue: stores a message and waits for its result."""

import contextlib
import json
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Protocol

import anyio

from ..._core.outcomes import Outcome
from ..._handler_api.content import JsonObject
from ..._session.attachment import Attachment
from ..._store.store import Store, get_backend
from ..._tasks import open_task_group
from ..._timing import CONFIRMATION_TIMEOUT, STORE_TIMEOUT, compute_poll_times
from ..._tracing import create_traced_id
from ...errors import PendingMessageError, SessionError, StoreError
from . import outcome_codec
from .idempotency_keys import IdempotencyKeyTable, KeyedMessage, KeyHolder
from .session_table import SCHEMA, OutcomeUse, RoutingState, SessionRow, SessionTable

_PENDING_MESSAGE_HINT = "The message is still queued, or has been sent. Do not send it again: use wait()."


class NotAddedError(SessionError):
    """The session has not been added to the service."""


class QueueHost(Protocol):
    """What a `StoredQueue` requires of the replica that it runs on."""

    def request_heartbeat(self) -> None:
        """Run the next heartbeat now."""

    async def wait_for_row(
        self, session_id: str, condition: Callable[[SessionRow], object], keyed_message_id: str | None = None
    ) -> SessionRow:
        """Return the session's row once a heartbeat reads one that meets `condition`.

        The row has the statuses of the pending messages and of `keyed_message_id`.
        """

    def get_serving_attachment(self, session_id: str) -> Attachment | None:
        """Return the session's attachment, if this replica is serving the session."""

    def get_local_error(self, session_id: str) -> Exception | None:
        """Return the error of this replica's last heartbeat or, without one, of its attempt to route the session."""


class StoredQueue:
    """Implements `MessageQueue`. `wake` is for a caller that does not own the session, which may be parked."""

    def __init__(
        self,
        replica: QueueHost,
        store: Store,
        table: SessionTable,
        session_id: str,
        wake: Callable[[str], Awaitable[object]] | None = None,
    ) -> None:
        self._replica = replica
        self._store = store
        self._table = table
        self._session_id = session_id
        self._wake = wake

    async def wake_session(self) -> None:
        if self._wake:
            await self._wake(self._session_id)

    async def send_message(self, events: list[JsonObject]) -> None:
        await self._enqueue_message(events, OutcomeUse.NONE)

    async def run_turn(self, events: list[JsonObject], timeout: float | None = None) -> Outcome:
        """Send a message, and return the outcome of its own turn."""
        return await self._wait_for_message(await self._enqueue_message(events, OutcomeUse.AWAITED), timeout)

    async def send_once(self, events: list[JsonObject], idempotency_key: str) -> None:
        await self._enqueue_once(events, idempotency_key, OutcomeUse.RETAINED)

    async def run_once(self, events: list[JsonObject], idempotency_key: str, timeout: float | None) -> Outcome:
        """Return the outcome of the first message with `idempotency_key`, which may be this one."""
        holder = await self._enqueue_once(events, idempotency_key, OutcomeUse.AWAITED)
        if holder.outcome and isinstance(outcome := outcome_codec.decode_result(holder.outcome), Outcome):
            return outcome
        queue = StoredQueue(self._replica, self._store, self._table, holder.session_id)
        return await queue._wait_for_message(holder.message_id, timeout, is_keyed=True)

    async def _wait_for_message(self, message_id: str, timeout: float | None, *, is_keyed: bool = False) -> Outcome:
        rejection = None
        transient_errors: list[str] = []
        try:
            try:
                row = await self._wait_for_row(
                    partial(_is_run_finished, message_id), timeout, transient_errors, message_id if is_keyed else None
                )
            except SessionError as error:
                raise await self._withdraw_message(message_id, error, is_keyed=is_keyed) from None
            if row is None:
                raise TimeoutError(f"{await self._describe_timeout(timeout, transient_errors)} {_PENDING_MESSAGE_HINT}")
            if (status := row.message_statuses.get(message_id)) is None:
                raise SessionError(
                    f"The session {self._session_id} was removed. The message may have been sent before."
                )
            rejection = status.rejection
            if not (rejection or status.outcome_use):
                raise SessionError("The message was not sent. Another call with its idempotency_key has the cause.")
            message_result = rejection or status.outcome
            result = outcome_codec.decode_result(message_result or row.result or "")
            if isinstance(result, Outcome):
                return result
            raise result if message_result else await self._withdraw_message(message_id, result, is_keyed=is_keyed)
        finally:
            await self._stop_awaiting(message_id, rejection, retains_outcome=is_keyed and not rejection)

    async def wait_for_outcome(self, timeout: float | None = None) -> Outcome:
        """Return the outcome that follows all messages, or raise the oldest rejection that no caller has read."""
        transient_errors: list[str] = []
        row = await self._wait_for_row(
            lambda row: row.result or _find_unread_rejection(row) or row.state is RoutingState.REMOVED,
            timeout,
            transient_errors,
        )
        if row is None:
            raise TimeoutError(await self._describe_timeout(timeout, transient_errors))
        if row.state is RoutingState.REMOVED:
            raise build_not_added_error(self._session_id)
        message_id, rejection = _find_unread_rejection(row) or ("", None)
        if rejection:
            await self._stop_awaiting(message_id, rejection)
        result = outcome_codec.decode_result(rejection or row.result or "")
        if isinstance(result, Outcome):
            return result
        if not rejection and any(status.is_unsent for status in row.message_statuses.values()):
            raise _build_pending_error(result)
        raise result

    async def _wait_for_row(
        self,
        condition: Callable[[SessionRow], object],
        timeout: float | None,
        transient_errors: list[str],
        keyed_message_id: str | None = None,
    ) -> SessionRow | None:
        """Return None after `timeout`. Keep the session's current transient error, if it has one, in `errors`."""

        def check_row(row: SessionRow) -> object:
            transient_errors[:] = [row.transient_error] if row.transient_error else []
            return condition(row)

        start_time = anyio.current_time()
        row = None
        async with open_task_group() as tasks:
            try:
                with anyio.move_on_after(timeout):
                    tasks.start_soon(self._request_polls, anyio.current_effective_deadline())
                    row = await self._replica.wait_for_row(self._session_id, check_row, keyed_message_id)
            finally:
                tasks.cancel_scope.cancel()
        attachment = self._replica.get_serving_attachment(self._session_id)
        if row is None and attachment and attachment.is_confirming_outcome(start_time):
            with anyio.move_on_after(CONFIRMATION_TIMEOUT):
                row = await self._replica.wait_for_row(self._session_id, check_row, keyed_message_id)
        return row

    async def _request_polls(self, deadline: float) -> None:
        """Make the owner list the history shortly before `deadline`, in case its stream has stalled."""
        for poll_time in compute_poll_times(deadline):
            await anyio.sleep_until(poll_time)
            if attachment := self._replica.get_serving_attachment(self._session_id):
                attachment.poll_before_deadline(deadline)
            else:
                with contextlib.suppress(StoreError):  # the heartbeat reports a failing store
                    await self._store.transact(SCHEMA, partial(self._table.request_poll, session_id=self._session_id))

    async def _describe_timeout(self, timeout: float | None, transient_errors: list[str]) -> str:
        # Local errors take precedence, because a failing store cannot record them.
        error = self._replica.get_local_error(self._session_id)
        cause = outcome_codec.format_error(error) if error else "".join(transient_errors)
        message = f"The session {self._session_id} had no outcome after {timeout:g} seconds."
        if cause:
            return f"{message} The last error was {cause.rstrip('.')}."
        with anyio.move_on_after(STORE_TIMEOUT), contextlib.suppress(StoreError):
            scope = f"{self._table.base_url} {self._session_id}"
            if call_ids := await get_backend(self._store).list_deferred_names(scope):
                return f"{message} It waits for an answer to the deferred call(s) {', '.join(call_ids)}."
        return message

    async def _enqueue_message(self, events: list[JsonObject], outcome_use: OutcomeUse) -> str:
        message_id = create_traced_id()
        enqueue = partial(
            self._table.enqueue_message,
            session_id=self._session_id,
            message_id=message_id,
            body=json.dumps(events),
            outcome_use=outcome_use,
        )
        state = await self._store.transact(SCHEMA, enqueue, durable=True)
        if state is not RoutingState.LIVE:
            raise self._build_refusal(state)
        self._replica.request_heartbeat()
        return message_id

    async def _enqueue_once(self, events: list[JsonObject], key: str, outcome_use: OutcomeUse) -> KeyHolder:
        message = KeyedMessage.from_events(self._session_id, key, events, outcome_use)
        enqueue = partial(IdempotencyKeyTable(self._table).enqueue_once, message=message)
        result = await self._store.transact(SCHEMA, enqueue, durable=True)
        if isinstance(result, RoutingState):
            raise self._build_refusal(result)
        self._replica.request_heartbeat()
        return result

    def _build_refusal(self, state: RoutingState) -> SessionError:
        if state is RoutingState.REMOVED:
            return build_not_added_error(self._session_id)
        return SessionError(f"The session {self._session_id} has ended and takes no more messages. Create a new one.")

    async def _withdraw_message(self, message_id: str, error: SessionError, *, is_keyed: bool) -> Exception:
        """Try to withdraw the message, and return the exception to raise.

        Callers retry after a plain `error`, so it is returned only if the message will never be sent.
        """
        if is_keyed:  # another call with the key may have returned, and relies on the message
            return _build_pending_error(error)
        with anyio.move_on_after(STORE_TIMEOUT, shield=True), contextlib.suppress(StoreError):
            if await self._store.transact(
                SCHEMA, partial(self._table.withdraw_message, message_id=message_id), durable=True
            ):
                error.add_note("The message was not sent, and has been withdrawn.")
                return error
            return _build_pending_error(error)
        # The withdrawal may have been committed even though the transaction raised.
        return StoreError(
            f"The store failed, so it is unknown whether the message is still queued. The earlier error was: {error}"
        )

    async def _stop_awaiting(
        self, message_id: str, read_rejection: str | None, *, retains_outcome: bool = False
    ) -> None:
        if retains_outcome:
            update = partial(self._table.retain_outcome, message_id=message_id)
        else:
            update = partial(self._table.stop_awaiting, message_id=message_id, read_rejection=read_rejection)
        # A failed cleanup must not replace the message's result.
        with anyio.move_on_after(STORE_TIMEOUT, shield=True), contextlib.suppress(StoreError):
            await self._store.transact(SCHEMA, update)


def build_not_added_error(session_id: str) -> SessionError:
    return NotAddedError(f"The session {session_id} has not been added to this service. Call service.add() first.")


def _build_pending_error(error: SessionError) -> PendingMessageError:
    return PendingMessageError(f"{_PENDING_MESSAGE_HINT} The outcome is delayed by this error: {error}")


def _is_run_finished(message_id: str, row: SessionRow) -> bool:
    status = row.message_statuses.get(message_id)
    if status is None or status.rejection or status.outcome or not status.outcome_use:
        return True
    # The session's result applies only if it blocks the message: an error, or open calls while the message is unsent.
    is_blocked = status.is_unsent or row.state is RoutingState.ENDED
    return bool(row.result and (is_blocked or isinstance(outcome_codec.decode_result(row.result), Exception)))


def _find_unread_rejection(row: SessionRow) -> tuple[str, str] | None:
    """Return the id and the rejection of the first rejected message that no `run` call awaits."""
    for message_id, status in row.message_statuses.items():
        if status.rejection and status.outcome_use != OutcomeUse.AWAITED:
            return message_id, status.rejection
    return None
