"""Sends messages, outcome definitions and interrupts.

The API has no idempotency key, so a POST that may have been accepted is retried only after a check of the history.
"""

import itertools
from collections import deque
from collections.abc import Awaitable, Callable

import anyio
from attrs import define

from .._backoff import compute_backoff
from .._core.turn_state import SentEvent, compute_signature
from .._dispatch.deferral_waiter import Deferral
from .._handler_api.content import JsonObject
from .._http.bodies import encode_body
from .._timing import LISTING_LAG
from ..errors import APIError, BadRequestError, SessionError
from .agent_checker import AgentChecker
from .posting import compute_send_timeout, estimate_upload_seconds, post_events
from .protocols import SessionOwner
from .responder.message_rules import MessageRules
from .runtime import SessionRuntime

_RETRY_TIMEOUT = 300.0
# The server keeps rejecting messages briefly after the last answer.
_REJECTION_RETRY_TIMEOUT = 3.0
_HELD_RETRY_INTERVAL = 10.0

type BeforePost = Callable[[float], Awaitable[None]]
"""Awaited before each POST, with its maximum duration in seconds. An exception prevents the POST."""


class MessageReturnedError(SessionError):
    """A deferred call blocks a message of a service's queue, where it waits so that the session can be parked."""


@define(eq=False)
class OutgoingMessage:
    events: list[JsonObject]
    sent: SentEvent
    before_post: BeforePost | None = None
    is_held: bool = False
    """Whether open calls block the message. `send()` then returns, because its caller may have to answer them."""
    is_awaited: bool = True
    """False once the caller of `send()` has returned or was cancelled, and so cannot receive `error`."""
    is_done: bool = False
    error: Exception | None = None
    open_call_ids: frozenset[str] = frozenset()
    """The calls that were open when it was submitted. It cannot be the answer to a later one."""

    def may_answer(self, question: Deferral) -> bool:
        return question.job.call.id in self.open_call_ids and not (self.sent.is_posted or self.error or self.is_done)


class MessageSender:
    def __init__(
        self,
        runtime: SessionRuntime,
        relist: Callable[[], Awaitable[None]],
        on_error: Callable[[Exception], None],
        agent_checker: AgentChecker,
        owner: SessionOwner | None,
        rules: MessageRules,
    ) -> None:
        self._runtime = runtime
        self._turn = runtime.state.turn
        self._relist = relist
        self._on_error = on_error
        self._messages: deque[OutgoingMessage] = deque()
        self._agent_checker = agent_checker
        self._owner = owner
        self._rules = rules

    @property
    def has_answer(self) -> bool:
        """Whether an unsent message is about to answer a deferred call."""
        questions = self._rules.list_questions()
        return any(message.may_answer(question) for question in questions for message in self._messages)

    @property
    def unsent_count(self) -> int:
        return len(self._messages)

    @property
    def is_flushed(self) -> bool:
        """Whether no message can be sent now: the queue is empty, or its first message is blocked."""
        return not self._messages or (self._must_hold(self._messages[0]) and not self.has_answer)

    def build_unsent_error(self) -> SessionError | None:
        """Return an error for the messages that would be lost if the attachment closed now, if there are any."""
        unsent_inputs = [message.sent for message in self._messages if not (message.error or message.sent.is_echoed)]
        if not unsent_inputs:
            return None
        if unsent_inputs[0].is_posted:
            advice = "The request for the first had no response, so check the history before you send them again."
        else:
            advice = "Open calls or the budget blocked them. Call wait() before leaving, or attach and send them again."
        return SessionError(
            f"The attach to {self._runtime.session_id} ended, "
            f"and its last {len(unsent_inputs)} message(s) were not sent. {advice}"
        )

    def submit_message(self, events: list[JsonObject], before_post: BeforePost | None = None) -> OutgoingMessage:
        is_held = bool(self._messages and self._messages[0].is_held)
        message = OutgoingMessage(events, self._turn.expect_echo(events[0]), before_post, is_held)
        if not self._owner:  # a service's queue finds its own answers
            message.open_call_ids = frozenset(self._runtime.state.calls.open_calls)
        self._messages.append(message)
        if len(self._messages) == 1:
            self._runtime.spawn_task(self._send_queued)
        self._runtime.on_progress()
        return message

    async def wait_until_posted(self, message: OutgoingMessage) -> None:
        """Wait until `message` is accepted or held, and raise its error if it fails before that."""
        try:
            await self._runtime.wait_as_caller(lambda: message.is_done or message.is_held)
        finally:
            message.is_awaited = False
        if message.error and not message.is_held:
            raise message.error

    def find_unread_duplicates(self, events: list[JsonObject]) -> list[SentEvent]:
        """Return the submitted messages that the session may still read, and whose echo would match `events`."""
        expected_signature = compute_signature(events[0])
        return [sent for sent in self._turn.sent_events if sent.signature == expected_signature and not sent.is_lost]

    def discard_unsent(self, reason: str) -> int:
        """Drop the messages that were not posted, so that they start no new turn. Return their count."""
        dropped_messages = [message for message in self._messages if not (message.sent.is_posted or message.error)]
        for message in dropped_messages:
            message.error = SessionError(f"The message was dropped, because {reason}.")
            self._runtime.log.warning("a held message was dropped", reason=reason)
        self._runtime.notifier.notify_waiters()
        return len(dropped_messages)

    async def send_interrupt(self, thread_id: str | None, *, ends_turn: bool) -> None:
        """Send an interrupt immediately, ahead of any held message."""
        turn = self._turn
        event = {"type": "user.interrupt"} | ({"session_thread_id": thread_id} if thread_id else {})
        sent = turn.expect_echo(event)
        blocked_status_key = turn.status.sort_key if turn.stop_reason == "requires_action" else None
        try:
            await self._post_with_retries([event], sent)
            turn.mark_status_stale(blocked_status_key)
            if sent in turn.sent_events:
                turn.record_accepted_interrupt(thread_id, ends_turn=ends_turn)
        finally:
            turn.discard_sent_event(sent)
            self._runtime.on_progress()

    async def _send_queued(self) -> None:
        while self._messages:
            message = self._messages[0]
            try:
                await self._send_message(message)
            except Exception as error:  # reported to the caller; routing continues
                self._turn.discard_sent_event(message.sent)
                if (message.is_held or not message.is_awaited) and not message.error:
                    self._on_error(error)  # `send()` has already returned
                message.error = error
            message.is_done = True
            self._messages.popleft()
            self._runtime.on_progress()

    async def _send_message(self, message: OutgoingMessage) -> None:
        runtime = self._runtime
        turn = self._turn
        last_blocked_time = anyio.current_time()
        for rejection_count in itertools.count():
            await self._apply_rules(message)
            if self._must_hold(message):
                await self._wait_until_unblocked(message)
                last_blocked_time = anyio.current_time()
            session_error = await self._agent_checker.run_session_checks()
            if message.sent.is_echoed or message.is_done:
                return  # an earlier attempt was accepted, or the message answered a deferred call
            if failure := message.error or session_error:
                raise failure
            self._agent_checker.raise_if_failed()
            if turn.end_reason:
                raise SessionError(f"The session is {turn.end_reason} and takes no more messages. Create a new one.")
            pending_interrupt = turn.take_pending_interrupt()
            try:
                await self._post_with_retries(message.events, message.sent, message.before_post)
                return
            except APIError as error:
                turn.restore_pending_interrupt(pending_interrupt)
                if not isinstance(error, BadRequestError) or self._can_bypass_open_calls(message):
                    raise
                if turn.stop_reason == "requires_action" or "waiting on" in error.message:
                    self._mark_all_held()
                    last_blocked_time = anyio.current_time()
                elif (
                    not (runtime.state.calls.known_calls or turn.is_running)
                    or anyio.current_time() - last_blocked_time > _REJECTION_RETRY_TIMEOUT
                ):
                    raise
                elif not rejection_count:  # the stream may have missed events
                    with anyio.move_on_after(_REJECTION_RETRY_TIMEOUT):
                        await self._relist()
            await anyio.sleep(compute_backoff(rejection_count, initial_delay=0.2, max_delay=5))

    async def _apply_rules(self, first_message: OutgoingMessage) -> None:
        """Let the unsent messages answer or interrupt the deferred calls."""
        rules = self._rules
        await rules.wait_until_loaded()
        if not rules.pending_call_ids:
            return
        for message in list(self._messages):
            if await rules.answer_question(message.events, message.may_answer):
                self._turn.discard_sent_event(message.sent)
                message.is_done = True
                if message is not first_message:
                    self._messages.remove(message)
                self._runtime.on_progress()
        if not (first_message.is_done or first_message.error):
            await rules.interrupt_calls(lambda thread_id: self.send_interrupt(thread_id, ends_turn=thread_id is None))
        if self._must_return(first_message):
            first_message.error = MessageReturnedError("A deferred call blocks the message.")

    def _must_return(self, message: OutgoingMessage) -> bool:
        is_returnable = bool(self._owner and self._rules.pending_call_ids) and not message.sent.is_posted
        return is_returnable and self._must_hold(message)

    def _must_hold(self, message: OutgoingMessage) -> bool:
        turn = self._turn
        if turn.end_reason or message.error or message.is_done:
            return False
        if turn.stop_reason == "budget_reached":
            return (
                message.is_held
                and turn.budget_change_key < turn.status.sort_key
                and turn.stale_status_key != turn.status.sort_key
            )
        return turn.stop_reason == "requires_action" and not self._can_bypass_open_calls(message)

    def _can_bypass_open_calls(self, message: OutgoingMessage) -> bool:
        """Whether the server accepts `message` while calls are open: a plain `user.message` with async tools."""
        return self._runtime.state.calls.has_async_tools and [event["type"] for event in message.events] == [
            "user.message"
        ]

    async def _wait_until_unblocked(self, message: OutgoingMessage) -> None:
        self._mark_all_held()
        while self._must_hold(message):
            with anyio.move_on_after(_HELD_RETRY_INTERVAL):
                await self._runtime.notifier.wait_until(
                    lambda: (
                        not self._must_hold(message)
                        or self._rules.requires_interrupt
                        or self._must_return(message)
                        or self.has_answer
                    )
                )
            await self._apply_rules(message)
            if self._turn.stop_reason == "requires_action" and not self._runtime.state.calls.open_calls:
                return  # no known call blocks the message, so retry the POST

    def _mark_all_held(self) -> None:
        for message in self._messages:
            message.is_held = True
        self._runtime.notifier.notify_waiters()

    async def _post_with_retries(
        self, events: list[JsonObject], sent: SentEvent, before_post: BeforePost | None = None
    ) -> None:
        runtime = self._runtime
        size_bytes = len(encode_body(events))
        upload_seconds = estimate_upload_seconds(size_bytes)
        retry_seconds = _RETRY_TIMEOUT + 3 * upload_seconds
        deadline = anyio.current_time() + retry_seconds
        may_be_accepted = False
        for failure_count in itertools.count():
            if before_post:
                await before_post(compute_send_timeout(failure_count) + 2 * upload_seconds)
            if sent.is_echoed:
                return
            if self._owner:
                self._owner.check_ownership()
            sent.is_posted = True
            sent.prior_status_key = self._turn.status.sort_key
            try:
                echoes = await post_events(
                    runtime,
                    events,
                    size_bytes=size_bytes,
                    failure_count=failure_count,
                    is_resolved=lambda: sent.is_echoed,
                )
            except APIError as error:
                may_be_accepted = may_be_accepted or not error.refused
                sent.is_posted = may_be_accepted
                delay = error.retry_after or compute_backoff(failure_count)
                if not error.refused:
                    # After a timeout, the socket's buffer may still be delivering the body.
                    drain_seconds = upload_seconds if isinstance(error.__cause__, TimeoutError) else 0
                    # Check twice, because the event may be processed late and then listed late.
                    for echo_timeout in (max(delay, LISTING_LAG, drain_seconds), LISTING_LAG):
                        if await self._check_accepted(sent, echo_timeout, deadline, error):
                            return
                    while error.transient and self._may_be_queued(sent):
                        self._mark_all_held()
                        await runtime.notifier.wait_until(lambda: sent.is_echoed or not self._may_be_queued(sent))
                        deadline = anyio.current_time() + retry_seconds
                        if await self._check_accepted(sent, 2 * LISTING_LAG, deadline, error):
                            return
                if not error.transient or anyio.current_time() + delay > deadline:
                    raise
                if error.refused:
                    runtime.notifier.notify_waiters()
                    await anyio.sleep(delay)
            else:
                runtime.state.record_accepted(sent, echoes[0].id if echoes else "")
                return

    def _may_be_queued(self, sent: SentEvent) -> bool:
        """A history may omit queued messages, so only the end of the turn proves that one did not arrive."""
        turn = self._turn
        is_blocked = turn.stop_reason == "requires_action" and not self._runtime.state.calls.has_async_tools
        return not (sent.is_interrupt or turn.end_reason) and (turn.is_running or is_blocked)

    async def _check_accepted(self, sent: SentEvent, delay: float, deadline: float, error: APIError) -> bool:
        """Return whether the server accepted `sent` despite `error`. Wait `delay` for its echo, then list events.

        Raises `error` if the listing does not finish by `deadline`.
        """
        with anyio.move_on_after(delay):
            await self._runtime.notifier.wait_until(lambda: sent.is_echoed)
        if not sent.is_echoed:
            # An interrupt stops billing and a duplicate is harmless, so its retry does not wait for a slow listing.
            with anyio.move_on_at(
                anyio.current_time() + LISTING_LAG if sent.is_interrupt else deadline
            ) as listing_scope:
                await self._relist()
            if listing_scope.cancelled_caught and not (sent.is_echoed or sent.is_interrupt):
                error.add_note(
                    "It may or may not have been accepted. Check the session's history before sending it again."
                )
                raise error
        return sent.is_echoed
