"""The consumer side of a session's message queue: sends each message once and in order, even across a handover."""

import json
from collections.abc import Callable
from functools import partial

import anyio

from ..._core.digest import compute_digest
from ..._core.outcomes import Blocked, awaits_message
from ..._core.turn_state import compute_signature
from ..._handler_api.content import JsonObject
from ..._logging import Log, describe_error
from ..._session.attachment import Attachment
from ..._session.message_sender import MessageReturnedError, OutgoingMessage
from ..._session.outcome_tracker import OutcomeFuture
from ..._session.protocols import OwnershipLostError
from ..._store.store import Store
from ..._timing import LISTING_LAG, STORE_TIMEOUT
from ...errors import (
    APIError,
    AuthenticationError,
    BadRequestError,
    BillingError,
    PermissionDeniedError,
    RateLimitError,
    StoreError,
)
from .._storage import outcome_codec
from .._storage.checkpoints import CheckpointStore
from .._storage.session_table import SCHEMA, FencingToken, QueuedMessage, SessionTable
from .._storage.stored_progress import StoredProgress
from .supervision import run_supervised

_ACCOUNT_ERRORS = (AuthenticationError, BillingError, PermissionDeniedError, RateLimitError)
_ERROR_HANDLER_TIMEOUT = 30.0


class QueueConsumer:
    """Sends the queued messages of one attached session, and collects the outcomes that `run` calls await."""

    def __init__(
        self,
        store: Store,
        table: SessionTable,
        fencing_token: FencingToken,
        attachment: Attachment,
        progress: StoredProgress,
        on_message_sent: Callable[[], None],
        checkpoints: CheckpointStore | None,
    ) -> None:
        """`checkpoints` is None unless `attachment` was restored from a checkpoint."""
        self._store = store
        self._table = table
        self._fencing_token = fencing_token
        self._attachment = attachment
        self._turn = attachment.state.turn
        self._log = Log(session=fencing_token.session_id)
        self._on_message_sent = on_message_sent
        self._progress = progress
        self._checkpoints = checkpoints
        self._covered_duplicate_ids: list[str] = []
        """The ids of the events that equal the current message, and that a checkpoint covers."""
        self._outcome_futures: dict[str, OutcomeFuture] = {}
        self._inherited_event_id = ""
        self._post_timeout = 0.0
        self._is_stopped = False
        self._blocking_state: object = None
        self._blocked_run_ids: list[str] = []
        """The ids of the messages that a deferred call blocks and that a `run` call awaits."""

    @property
    def should_retry(self) -> bool:
        """Whether messages were left in the queue, and the budget, status or deferred calls have changed since."""
        return self._blocking_state is not None and self._blocking_state != self._get_blocking_state()

    def resume_messages(self, awaited_event_ids: dict[str, str], last_event_id: str) -> None:
        """Track the messages that were sent before this attach. `last_event_id` is the event id of the last one."""
        self._inherited_event_id = last_event_id
        # A listing may omit queued messages. Register them, so that an earlier outcome is not assigned to them.
        if unlisted_ids := set(awaited_event_ids.values()) - self._progress.message_digests.keys() - {""}:
            self._attachment.add_queued_inputs(unlisted_ids)
        for message_id, event_id in awaited_event_ids.items():
            past_outcome = self._progress.past_outcomes[event_id]
            self._outcome_futures[message_id] = (
                OutcomeFuture(past_outcome, is_resolved=True) if past_outcome else self._attachment.get_next_outcome()
            )

    def take_outcomes(self) -> list[tuple[str, str]]:
        """Return the id and encoded outcome of each awaited message whose turn has ended since the last call."""
        outcomes = []
        if self._blocked_run_ids and not self.should_retry:
            future = self._attachment.get_next_outcome()
            # These messages precede the question, so their callers must show it before the messages can be sent.
            if future.is_resolved and not future.is_superseded and awaits_message(future.result):
                self._outcome_futures |= dict.fromkeys(self._blocked_run_ids, future)
                self._blocked_run_ids = []
        for message_id, future in list(self._outcome_futures.items()):
            if future.effective_future.is_resolved and (outcome := future.effective_future.result):
                outcomes.append((message_id, outcome_codec.encode_result(outcome)))
                del self._outcome_futures[message_id]
        return outcomes

    async def send_messages(self) -> None:
        """Send the queued messages in order. Those that the session's budget blocks stay queued."""
        self._blocking_state = None
        self._blocked_run_ids = []
        blocked_run_ids = []
        blocking_state = self._get_blocking_state()
        messages = await self._store.transact(
            SCHEMA, partial(self._table.list_queued_messages, session_id=self._fencing_token.session_id)
        )
        is_blocked = False
        for index, message in enumerate(messages):
            events = json.loads(message.body)
            if await self._answer_question(message, events):
                continue
            # After a blocked message, a later one may still answer a deferred call.
            is_blocked = is_blocked or not await self._deliver_message(message, events, messages[index:])
            if is_blocked and message.is_awaited:
                blocked_run_ids.append(message.id)
        if is_blocked:
            self._blocking_state = blocking_state
            self._blocked_run_ids = blocked_run_ids
            self._on_message_sent()

    async def _deliver_message(
        self, message: QueuedMessage, events: list[JsonObject], unsent_messages: list[QueuedMessage]
    ) -> bool:
        """Send or reject `message`. Return False if a deferred call or the budget blocks it."""
        if self._checkpoints:
            digest = compute_digest(compute_signature(events[0]))
            self._covered_duplicate_ids = await self._checkpoints.list_message_ids(digest)
        if (event_id := await self._find_accepted_event(message, events)) is not None:
            await self._complete_sent_message(message, event_id, self._attachment.get_next_outcome())
        elif error := await self._send_message(message, events):
            if isinstance(error, MessageReturnedError):
                return False
            if self._is_budget_error(error):
                await self._defer_messages(unsent_messages, error)
                return False
            await self._reject_message(message, error)
        return True

    async def _answer_question(self, message: QueuedMessage, events: list[JsonObject]) -> bool:
        """Return whether the message became the result of a deferred call, which dequeues it atomically."""
        rules = self._attachment.message_rules
        await rules.wait_until_loaded()
        is_answer = message.duplicate_count is None and await rules.answer_question(
            events,
            lambda question: message.queue_index > question.row.message_index,
            partial(
                self._table.consume_message,
                fencing_token=self._fencing_token,
                message_id=message.id,
                event_id=self._progress.turn_input_id,
            ),
        )
        if is_answer:
            self._track_outcome(message, self._attachment.get_next_outcome())
        return is_answer

    def _get_blocking_state(self) -> object:
        turn = self._turn
        return (
            turn.budget_change_key,
            turn.status.sort_key,
            turn.end_reason,
            self._attachment.message_rules.pending_call_ids,
        )

    def _is_budget_error(self, error: Exception) -> bool:
        # A turn can also end normally with its budget spent, and then only the error's text shows it.
        turn = self._turn
        return (
            isinstance(error, BadRequestError)
            and not turn.end_reason
            and (turn.stop_reason == "budget_reached" or "budget" in error.message.lower())
        )

    async def _defer_messages(self, messages: list[QueuedMessage], error: Exception) -> None:
        self._log.warning("the session is at its budget; messages stay queued until it is raised")
        for message in messages:
            if message.is_awaited:  # its `run` raises, so that the caller can raise the budget
                await self._reject_message(message, error)

    async def _reject_message(self, message: QueuedMessage, error: Exception) -> None:
        self._log.error("a message was rejected", **describe_error(error))
        await self._complete_message(message, rejection=outcome_codec.encode_result(error))
        if not message.is_awaited:  # no `run` call raises the error, and the program may never call `wait`
            with anyio.move_on_after(_ERROR_HANDLER_TIMEOUT):
                await run_supervised(partial(self._attachment.report_error, error))

    async def _find_accepted_event(self, message: QueuedMessage, events: list[JsonObject]) -> str | None:
        """Return the message's event id if an earlier POST was accepted. The API has no idempotency key to check."""
        if (duplicate_count := message.duplicate_count) is None:
            return None

        def list_new_event_ids() -> list[str]:
            return self._list_duplicate_ids(events)[duplicate_count:]

        with anyio.move_on_after(message.post_timeout + LISTING_LAG):  # the POST may be in flight
            await self._attachment.wait_until(list_new_event_ids)
        while not list_new_event_ids():
            was_idle = not self._may_process_queue()
            await self._attachment.relist_events()
            if was_idle and not self._may_process_queue():
                break
            # A listing may omit queued messages, so only the end of the turn proves that the POST was lost.
            await self._attachment.wait_until(lambda: list_new_event_ids() or not self._may_process_queue())
            with anyio.move_on_after(LISTING_LAG):
                await self._attachment.wait_until(list_new_event_ids)
        return next(iter(list_new_event_ids()), None)

    def _may_process_queue(self) -> bool:
        """Whether the session may still process a message that is queued on the server."""
        future = self._attachment.get_next_outcome()
        return self._turn.has_started and (not future.is_resolved or isinstance(future.result, Blocked))

    def _list_duplicate_ids(self, events: list[JsonObject]) -> list[str]:
        expected_digest = compute_digest(compute_signature(events[0]))
        digests = self._progress.message_digests
        older_ids = [event_id for event_id in self._covered_duplicate_ids if event_id not in digests]
        return older_ids + self._progress.message_ids.get(expected_digest, [])

    def _count_duplicates(self, events: list[JsonObject]) -> int:
        unechoed_count = sum(not sent.is_echoed for sent in self._attachment.find_unread_duplicates(events))
        return unechoed_count + len(self._list_duplicate_ids(events))

    def _has_unprocessed_duplicate(self, events: list[JsonObject]) -> bool:
        """Whether an equal message is still unprocessed, so that its echo could be mistaken for this message's."""
        digests = self._progress.message_digests
        return self._may_process_queue() and (
            bool(self._attachment.find_unread_duplicates(events))
            or any(
                digests.get(event_id) == compute_digest(compute_signature(events[0]))
                for event_id in self._turn.queued_ids
            )
            # The content of a message that is not listed yet is unknown.
            or bool(self._inherited_event_id and self._inherited_event_id not in digests)
        )

    def _is_outcome_pending(self) -> bool:
        next_outcome = self._attachment.get_next_outcome()
        return self._progress.has_undelivered_outcome(next_outcome, is_awaited=bool(self._outcome_futures))

    async def _send_message(self, message: QueuedMessage, events: list[JsonObject]) -> Exception | None:
        """Send a message. Return the error if it was rejected."""
        attachment = self._attachment
        await attachment.wait_until(lambda: not (self._has_unprocessed_duplicate(events) or self._is_outcome_pending()))
        self._inherited_event_id = ""
        duplicate_count = self._count_duplicates(events) if message.duplicate_count is None else message.duplicate_count
        outgoing = attachment.submit_message(events, partial(self._begin_attempt, message, duplicate_count))
        future = attachment.get_next_outcome()
        try:
            await attachment.wait_until(lambda: outgoing.is_done)
        finally:
            # Shielded during a handover, because the next owner cannot observe the result of an in-flight request.
            self._is_stopped = not outgoing.is_done
            with anyio.move_on_after(self._post_timeout + LISTING_LAG, shield=True):
                await attachment.wait_until(
                    lambda: outgoing.is_done or outgoing.sent.is_echoed or not outgoing.sent.is_posted
                )
            with anyio.move_on_after(STORE_TIMEOUT, shield=True) if self._is_stopped else anyio.CancelScope():
                # If open calls held the message back, the earlier future is for those calls.
                await self._record_delivery(
                    message, outgoing, attachment.get_next_outcome() if outgoing.is_held else future
                )
        return _get_rejection(outgoing)

    async def _begin_attempt(self, message: QueuedMessage, duplicate_count: int, post_timeout: float) -> None:
        self._post_timeout = post_timeout
        self._attachment.continue_trace(message.id)
        is_recorded = not self._is_stopped and await self._record_attempt(message, duplicate_count, post_timeout)
        if not is_recorded or self._is_stopped:  # a handover may have started during the transaction
            raise OwnershipLostError("The message was withdrawn, or this replica no longer owns the session.")

    async def _record_delivery(self, message: QueuedMessage, outgoing: OutgoingMessage, future: OutcomeFuture) -> None:
        """Store the result of a POST. Raise an error that is not a rejection, and keep the message queued."""
        sent = outgoing.sent
        error = outgoing.error
        if sent.is_echoed or (outgoing.is_done and error is None):
            await self._complete_sent_message(message, sent.id, future)
        else:
            # If no POST was accepted, clear the attempt, so that the message can be withdrawn or resent at once.
            is_withdrawn = not sent.is_posted and not await self._record_attempt(message, None, 0)
            if error and not (is_withdrawn or self._is_stopped or _get_rejection(outgoing)):
                raise error

    async def _record_attempt(self, message: QueuedMessage, duplicate_count: int | None, post_timeout: float) -> bool:
        record = partial(
            self._table.record_attempt,
            fencing_token=self._fencing_token,
            message_id=message.id,
            duplicate_count=duplicate_count,
            post_timeout=post_timeout,
        )
        return await self._store.transact(SCHEMA, record, durable=True)

    def _track_outcome(self, message: QueuedMessage, future: OutcomeFuture) -> None:
        if message.outcome_use:
            self._outcome_futures[message.id] = future
            self._on_message_sent()  # the turn may be over already

    async def _complete_sent_message(self, message: QueuedMessage, event_id: str, future: OutcomeFuture) -> None:
        self._track_outcome(message, future)
        await self._complete_message(message, event_id)

    async def _complete_message(self, message: QueuedMessage, event_id: str = "", rejection: str | None = None) -> None:
        complete = partial(
            self._table.complete_message,
            fencing_token=self._fencing_token,
            message_id=message.id,
            event_id=event_id,
            rejection=rejection,
        )
        await self._store.transact(SCHEMA, complete)


def _get_rejection(outgoing: OutgoingMessage) -> Exception | None:
    error = outgoing.error
    sent = outgoing.sent
    return error if error and not sent.is_echoed and _is_rejection(error, is_posted=sent.is_posted) else None


def _is_rejection(error: Exception, *, is_posted: bool) -> bool:
    """Whether `error` rejects the message permanently."""
    if isinstance(error, APIError):
        return error.refused and not (error.transient or isinstance(error, _ACCOUNT_ERRORS))
    # An error from inside a request, such as an `auth` that fails to get a token, is unrelated to the message.
    return not (is_posted or isinstance(error, OwnershipLostError | StoreError))
