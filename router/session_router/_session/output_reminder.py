"""Reminds the agent when a turn has ended without its typed output. The history counts the reminders."""

from collections.abc import Awaitable, Callable
from typing import Literal

import anyio

from .._core.digest import compute_digest
from .._core.ordering import SortKey, compute_event_key
from .._core.output_tracker import REMINDER_TEXT
from .._handler_api.content import JsonObject
from .._handler_api.session import build_message_events
from .._store.records import RecordKey
from .._store.store import get_backend
from .._timing import LISTING_LAG
from ..errors import APIError, BadRequestError
from .message_sender import OutgoingMessage
from .posting import compute_send_timeout
from .protocols import OwnershipLostError
from .runtime import AttachmentState, SessionRuntime

type ReminderMode = Literal["always", "new_turns", "on_wait", "never"]
"""`new_turns` skips a turn that ended before the attach, and `on_wait` every turn, until a caller waits."""


class OutputReminder:
    def __init__(
        self,
        runtime: SessionRuntime,
        submit_message: Callable[[list[JsonObject]], OutgoingMessage],
        relist: Callable[[], Awaitable[None]],
        *,
        mode: ReminderMode,
    ) -> None:
        self._runtime = runtime
        self._turn = runtime.state.turn
        self._submit_message = submit_message
        self._relist = relist
        self._mode = mode
        self._initial_key: SortKey | None = None
        self._required_key: SortKey | None = None
        """The sort key of the idle event that requires a reminder."""
        self._is_sending = False

    def record_attach(self) -> None:
        self._initial_key = self._turn.status.sort_key

    def record_waiting_caller(self) -> None:
        if self._mode != "never":
            self._mode = "always"
            self._start_sending()

    def set_required(self, is_required: bool) -> None:
        self._required_key = self._turn.status.sort_key if is_required else None
        self._start_sending()

    def _start_sending(self) -> None:
        key = self._required_key
        is_enabled = self._mode == "always" or (self._mode == "new_turns" and key != self._initial_key)
        if key and is_enabled and not self._is_sending and self._runtime.lifecycle_state is AttachmentState.ROUTING:
            self._is_sending = True
            self._runtime.spawn_task(self._send_reminder, key)

    async def _send_reminder(self, idle_key: SortKey) -> None:
        runtime = self._runtime
        await self._wait_for_other_sender(idle_key)
        if self._required_key == idle_key and runtime.lifecycle_state is AttachmentState.ROUTING:
            message = self._submit_message(build_message_events((REMINDER_TEXT,), None))
            await runtime.notifier.wait_until(lambda: message.is_done)
            if isinstance(message.error, APIError) and not isinstance(message.error, BadRequestError):
                raise message.error
            if message.error and not isinstance(message.error, OwnershipLostError):
                reason = message.error.message if isinstance(message.error, APIError) else type(message.error).__name__
                self._turn.output.rejection = idle_key, reason
            elif message.error:
                await anyio.sleep(LISTING_LAG)  # the lease may still be renewed
        self._is_sending = False
        runtime.on_progress()

    async def _wait_for_other_sender(self, idle_key: SortKey) -> None:
        """Claim the reminder. If another process has, wait until its request has been read or must have been lost."""
        runtime = self._runtime
        idle_event = self._turn.idle_event
        if idle_event is None or self._required_key != idle_key:
            return
        record_key = RecordKey(runtime.record_scope, compute_digest(compute_event_key(idle_event)), "reminder")
        _, is_new = await get_backend(runtime.store).save_value(record_key, "sent")
        if not is_new:
            with anyio.move_on_after(compute_send_timeout(0) + LISTING_LAG):
                await runtime.notifier.wait_until(lambda: self._required_key != idle_key)
            if self._required_key == idle_key:
                await self._relist()
