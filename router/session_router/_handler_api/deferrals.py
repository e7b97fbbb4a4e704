"""`Defer`, with which a tool leaves its call open, and the snapshot of a deferred call."""

from typing import Literal, get_args

from attrs import field, frozen

from .._core.calls import Call

type OnMessage = Literal["queue", "answer", "interrupt"]
type DeferralStatus = Literal["pending", "answered", "expired", "cancelled"]

MAX_DEFERRAL_SECONDS = 300 * 86400


@frozen(kw_only=True)
class Defer:
    """Return this from a tool to leave its call open until `Service.answer_call` gives its result.

    The deferral is saved in the store, so it outlives the process, and the tool does not run again for the call.

    Args:
        timeout: Seconds after which the call gets an error result. At most 300 days.
        on_message: What a user's message does while the call is open. `"queue"` holds it until the call ends,
            `"answer"` makes it the call's result, and `"interrupt"` cancels the call and then sends it.

    Raises:
        ValueError: `timeout` is out of range, or `on_message` is not one of these values.
    """

    timeout: float = 3600
    on_message: OnMessage = "queue"

    def __attrs_post_init__(self) -> None:
        is_number = isinstance(self.timeout, int | float) and not isinstance(self.timeout, bool)
        if not (is_number and 0 < self.timeout <= MAX_DEFERRAL_SECONDS):
            raise ValueError(
                f"timeout must be a number of seconds above 0 and at most {MAX_DEFERRAL_SECONDS} (300 days), "
                f"got {self.timeout!r}."
            )
        if self.on_message not in get_args(OnMessage.__value__):
            raise ValueError(f"on_message must be 'queue', 'answer' or 'interrupt', got {self.on_message!r}.")


@frozen(kw_only=True)
class DeferredCall:
    """A snapshot of a call whose tool returned `Defer`."""

    origin: str
    """The id of the session or conversation."""
    call: Call
    """The call's id, name, thread and input. The input is erased when the deferral ends."""
    status: DeferralStatus
    """`pending`, `answered`, `expired` (its deadline passed) or `cancelled` (the call closed without an answer)."""
    by: str
    """The `by` of the answer, or `message` if a user's message ended the deferral."""
    on_message: OnMessage
    """As passed to `Defer`."""
    created_at: float
    """When the call was deferred, in Unix seconds."""
    deadline: float
    """When the call gets an error result, in Unix seconds."""
    duplicate_of: str | None
    """The id of the deferred call with the same business key. The tool ran only for that one, whose result applies."""
    cursor: str = field(repr=False)
    """Pass this as `after` to list the calls that follow this one."""
