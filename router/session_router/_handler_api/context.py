"""The context that is passed to every handler."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol, cast

from attrs import field, frozen

from .._core.calls import Call
from .._core.threads import Thread
from .._core.turn_state import MAX_LAST_MESSAGE_LENGTH
from .._store.wake_keys import validate_wake_key
from ..errors import WiringError
from .decisions import Allow, Deny
from .suspension import Suspension

if TYPE_CHECKING:
    from .._store.store import Store
    from .session import Session


class ContextRuntime(Protocol):
    """What a `Context` needs from the attachment or the conversation turn."""

    async def read_last_messages(self, thread: Thread) -> tuple[str, str]: ...

    def start_handler_task(self, function: Callable[[], Awaitable[object]], timeout: float, ctx: Context) -> None: ...

    def get_input_schema(self, tool: str) -> dict[str, Any] | None: ...

    def compute_business_key(self, call: Call, ctx: Context) -> str | None: ...


@frozen
class Context:
    """The source of an event or call. `session` and `thread` are live views, so they may be ahead of the event."""

    session: Session
    """The attached session. None in a conversation, but not typed as optional, so session handlers need no check."""
    thread: Thread
    """The thread that the event or call belongs to."""
    store: Store
    """The store in which calls are claimed."""
    origin: str
    """The id of the session or conversation."""
    _provided: Sequence[object] = field(default=(), repr=False, eq=False)
    generation: str = field(default="", kw_only=True)
    """Changes when a conversation is deleted, so key your state by `origin` and `generation`. Empty in a session."""
    is_dry_run: bool = field(default=False, kw_only=True)
    """Whether an approver is consulted only for `check_updated_input`, so that it must reserve or record nothing."""
    _suspension: Suspension | None = field(default=None, kw_only=True, repr=False, eq=False)
    _runtime: ContextRuntime | None = field(default=None, kw_only=True, repr=False, eq=False)
    _draft_schemas: Mapping[str, dict[str, Any]] | None = field(default=None, kw_only=True, repr=False, eq=False)
    _check_input: Callable[[dict[str, Any]], Awaitable[Deny | None]] | None = field(
        default=None, kw_only=True, repr=False, eq=False
    )

    # `kind` is not annotated `type[T]`, because type checkers would then reject an abstract class.
    def get[T](self, kind: Callable[..., T]) -> T:
        """Return the first instance of `kind` in `provide=`. A service also provides the `Service` itself.

        Args:
            kind: The class to look up. Instances of its subclasses also match.

        Raises:
            WiringError: No instance of `kind` was provided.
        """
        expected_class = cast(type[T], kind)
        for provided in self._provided:
            if isinstance(provided, expected_class):
                return provided
        raise WiringError(f"No {expected_class.__name__} was provided. Pass one in provide=[...] with the router.")

    def get_input_schema(self, tool: str) -> dict[str, Any] | None:
        """Return the JSON Schema of a tool's input, or None if the router does not run that tool.

        Args:
            tool: The tool's name, such as `call.full_name`.
        """
        return self._runtime.get_input_schema(tool) if self._runtime else (self._draft_schemas or {}).get(tool)

    def compute_business_key(self, call: Call) -> str | None:
        """Return a hash that is equal for calls with the same business key, or None if the call has no key.

        Args:
            call: A call of this session or conversation.

        Raises:
            ToolError: The call's input does not fit its tool.
        """
        return self._runtime.compute_business_key(call, self) if self._runtime else None

    async def check_updated_input(self, updated_input: Mapping[str, Any]) -> Deny | None:
        """Return the denial that `Allow(updated_input=...)` would get now, or None. The call stays escalated.

        Args:
            updated_input: The whole input, which is checked against the tool's schema and the approvers.

        Raises:
            WiringError: This is not the context of an escalation handler.
        """
        if self._check_input is None:
            raise WiringError("ctx.check_updated_input() requires the context of a @router.escalation handler.")
        try:
            checked_input = Allow(updated_input=updated_input).updated_input
        except (TypeError, ValueError) as error:
            return Deny(str(error))
        return None if checked_input is None else await self._check_input(checked_input)

    async def read_last_messages(self) -> tuple[str, str]:
        """Return the text of the user's last message and of the thread's last one, each at most 2,000 characters.

        A text is empty if it is unknown, as for a child thread that is not followed. It takes one API read only if a
        service has resumed the session from a checkpoint since the user's message.
        """
        user_text, agent_text = await self._runtime.read_last_messages(self.thread) if self._runtime else ("", "")
        if len(user_text) > MAX_LAST_MESSAGE_LENGTH:
            user_text = f"{user_text[: MAX_LAST_MESSAGE_LENGTH - 1]}…"
        if len(agent_text) > MAX_LAST_MESSAGE_LENGTH:
            agent_text = f"…{agent_text[1 - MAX_LAST_MESSAGE_LENGTH :]}"
        return user_text, agent_text

    def start_task(self, function: Callable[[], Awaitable[object]], *, timeout: float = 30) -> None:
        """Run a function in a task that may outlive this handler. Its exception or timeout goes to `on_error`.

        A service does not park the session while it runs. A detach, or the end of a conversation's turn, cancels it
        after 5 seconds.

        Args:
            function: An async function without arguments.
            timeout: The seconds after which it is cancelled.

        Raises:
            WiringError: This context was not created by a router.
        """
        if self._runtime is None:
            raise WiringError("ctx.start_task() requires a context that a router has passed to a handler.")
        self._runtime.start_handler_task(function, timeout, self)

    def suspend_handler(self, wake_key: str, *, timeout: float | None = None) -> AbstractContextManager[None]:
        """Declare that the escalation handler only waits during a `with` block, so that a service may park the session.

        Parking cancels the handler. It is called again, from its start and on any replica, when the session wakes,
        so it must keep its state in the store. The block must still wait for the answer, as the session may stay live.

        Args:
            wake_key: `Transaction.fire_wake_key` with this key wakes the session.
            timeout: The seconds after which the session wakes anyway. At most, and by default, the time that remains
                of the escalation's timeout.

        Raises:
            ValueError: `wake_key` is malformed, or `timeout` is negative.
            WiringError: This is not the context of an escalation handler.
        """
        validate_wake_key(wake_key)
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout must be zero or more seconds, or None, got {timeout!r}.")
        if self._suspension is None:
            raise WiringError("ctx.suspend_handler() requires the context of a @router.escalation handler.")
        return self._suspension.suspend_handler(wake_key, timeout)
