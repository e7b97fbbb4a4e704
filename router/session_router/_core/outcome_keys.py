"""Keys that identify an outcome, so that observers receive it once."""

from collections.abc import Mapping

from .digest import compute_digest
from .ordering import compute_event_key
from .outcomes import Blocked, Interrupted, Outcome, Terminated
from .turn_state import TurnState


def compute_local_key(result: Outcome | Exception, turn: TurnState, unhandled_since: Mapping[str, float]) -> object:
    """Return a key that is valid within one attachment: it depends on the order in which events arrived.

    `unhandled_since` maps the id of each call without a handler to the time at which that was detected.
    """
    match result:
        case Terminated():
            return Terminated
        case Blocked(awaits_message=True):
            return tuple(call.id for call in result.calls)
        case Blocked():
            return tuple((call.id, unhandled_since[call.id]) for call in result.calls)
        case Interrupted():
            return Interrupted, turn.last_input_key
    return type(result), turn.status.sort_key


def compute_stored_key(outcome: Outcome, turn: TurnState) -> str:
    """Return a key that is equal on all replicas. It is stored, and includes the name of the outcome's class."""
    cause: object
    match outcome:
        case Terminated():
            cause = None
        case Blocked():
            cause = sorted(call.id for call in outcome.calls)
        case Interrupted():
            cause = turn.last_input_key[0].isoformat()
        case _:
            cause = turn.status.value and compute_event_key(turn.status.value)
    return compute_digest(type(outcome).__name__, cause)
