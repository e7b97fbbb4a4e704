"""Keeps a question's request consistent with its deferred call, which is what the agent's result comes from."""

from session_router import DeferredCallError, DeferredCalls, ToolError, Transaction

from ..inert import shortened, visible
from ._request import RequestState
from ._request_row import RequestRow

_MAX_NAME_LENGTH = 200
_MAX_COPIED_ANSWER_LENGTH = 4000
_STATE_BY_STATUS = {"answered": RequestState.ANSWERED, "expired": RequestState.EXPIRED}


def deliver_answer(tx: Transaction, row: RequestRow) -> bool:
    """Save the resolution of `row` as its call's result. If the call has ended, record how, and return False."""
    declined = ToolError(f"The person declined to answer. {row.reason}".strip())
    result = row.details.answer if row.state is RequestState.ANSWERED else declined
    try:
        DeferredCalls.answer_in_transaction(tx, row.origin, row.call_id, result, by=visible(row.by)[:_MAX_NAME_LENGTH])
    except DeferredCallError:
        row.details.answer = ""
        _copy_call_status(tx, row)
        return False
    return True


def close_question(tx: Transaction, row: RequestRow) -> bool:
    """Record how the call ended, unless a person answered it in the inbox. Return whether `row` has changed."""
    if row.state in (RequestState.ANSWERED, RequestState.DENIED):
        return False
    _copy_call_status(tx, row)
    return True


def record_answer_text(tx: Transaction, row: RequestRow, text: str) -> bool:
    """Record an answer that did not pass through the inbox, such as the user's message."""
    has_changed = close_question(tx, row)
    if row.state is not RequestState.ANSWERED or row.details.answer:
        return has_changed
    row.details.answer = shortened(text, _MAX_COPIED_ANSWER_LENGTH)
    return True


def restore_question(tx: Transaction, row: RequestRow) -> bool:
    """Reopen a withdrawn question whose call still waits, as when a session returns after a 404."""
    call = DeferredCalls.get_in_transaction(tx, row.origin, row.call_id)
    if not (row.state is RequestState.WITHDRAWN and call and call.status == "pending"):
        return False
    row.restore_pending_state(row.private)
    return True


def _copy_call_status(tx: Transaction, row: RequestRow) -> None:
    call = DeferredCalls.get_in_transaction(tx, row.origin, row.call_id)
    state = _STATE_BY_STATUS.get(call.status if call else "", RequestState.WITHDRAWN)
    row.resolve_request(state, call.by if call and state is RequestState.ANSWERED else "")
