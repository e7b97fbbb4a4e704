"""Applies a person's answer to a locked row. Every front end answers through these functions."""

from collections.abc import Mapping

from ..inert import visible
from ._errors import AnswerError, InputChangedError, InvalidAnswerError, NotEligibleError, NotPendingError
from ._input_check import find_schema_error
from ._names import SLACK_PREFIX, find_name
from ._request import Request, RequestState
from ._request_row import Details, RequestRow, Vote, compute_digest

_MAX_UNCHECKED_VOTES = 50


def apply_denial(row: RequestRow, by: str, reason: str) -> None:
    row.resolve_request(RequestState.DENIED, _authorize_answer(row, by), reason)


def apply_text_answer(row: RequestRow, by: str, text: str) -> None:
    by = _authorize_answer(row, by)
    request = row.build_request()
    if request.kind != "question":
        raise InvalidAnswerError(request, "That request is not a question. Allow or deny it.")
    answer = text.strip()
    if request.choices:
        answer = text if text in request.choices else find_name(text, request.choices) or ""
    if not answer:
        advice = "must be one of the question's choices" if request.choices else "is blank"
        raise InvalidAnswerError(request, f"The answer {advice}.")
    row.details.answer = answer
    row.resolve_request(RequestState.ANSWERED, by)


def apply_vote(row: RequestRow, vote: Vote) -> None:
    """Count `vote`, or queue it if it or an earlier vote changes the input, which only a router can check."""
    vote = vote.copy()
    vote["by"] = _authorize_answer(row, vote["by"])
    if row.details.kind == "question":
        raise InvalidAnswerError(row.build_request(), "That request is a question. Answer or deny it.")
    if not row.seconds_left:
        raise InvalidAnswerError(row.build_request(), "Too late: the deadline of that request has passed.")
    if vote["updated_input"] is None and vote["input_version"] is None:
        vote["input_version"] = row.details.input_version  # a queued change must not alter what this vote approves
    _validate_vote(row, vote)
    queue = row.private_details.unchecked_votes
    if not (queue or _has_different_input(row, vote)):
        _count_vote(row, vote)
    elif len(queue) < _MAX_UNCHECKED_VOTES:
        queue.append(vote)
    else:
        raise InvalidAnswerError(row.build_request(), f"{len(queue)} allows already wait for a router to check them.")


def apply_checked_votes(row: RequestRow, errors: Mapping[str, str | None]) -> None:
    """Count or reject the queued votes in order. `errors` has the router's error, or None, by the vote's nonce."""
    while row.is_pending and row.private_details.unchecked_votes:
        nonce = row.private_details.unchecked_votes[0]["nonce"]
        if nonce not in errors:
            return
        vote = row.private_details.unchecked_votes.pop(0)
        try:
            if error := errors[nonce]:
                raise InvalidAnswerError(None, f"The changed input is refused. {visible(error)}")
            vote["by"] = _authorize_answer(row, vote["by"])
            _validate_vote(row, vote)
        except AnswerError as rejection:
            row.private_details.rejections[nonce] = str(rejection)
        else:
            _count_vote(row, vote)


def check_vote_outcome(row: RequestRow | None, nonce: str) -> Request:
    """Return the request. Raise if the vote was rejected, or if the request was resolved without it."""
    if row is None:
        raise NotPendingError(None)
    request = row.build_request()
    if _format_counted_nonce(nonce) in row.details.nonces or is_vote_queued(row, nonce):
        return request
    if not row.is_pending:
        raise NotPendingError(request)
    raise InvalidAnswerError(request, row.private_details.rejections.get(nonce, "The allow was not recorded."))


def is_vote_queued(row: RequestRow, nonce: str) -> bool:
    return row.is_pending and any(vote["nonce"] == nonce for vote in row.private_details.unchecked_votes)


def apply_new_rule(details: Details, rule: Details) -> None:
    """Adopt the rule of a call that is escalated again, as after a deploy. The count is not lowered unless it must."""
    details.approvers = rule.approvers or details.approvers
    required_count = max(details.required_approvals, rule.required_approvals)
    details.required_approvals = min(required_count, len(details.approvers) or required_count)
    if details.approvers:
        approvals = ((find_name(by, details.approvers), at) for by, at in details.approvals.items())
        details.approvals = {by: at for by, at in approvals if by}


def resolve_if_approved(row: RequestRow) -> None:
    if row.is_pending and row.has_quorum:
        row.resolve_request(RequestState.ALLOWED, ", ".join(row.details.approvals))


def _authorize_answer(row: RequestRow, by: str) -> str:
    """Return `by` as `approvers` spells it."""
    if not row.is_pending:
        raise NotPendingError(row.build_request())
    approvers = row.details.approvers
    name = find_name(by, approvers) if approvers else by
    if name is None:
        message = f"{by} may not answer this request. Its approvers are {', '.join(approvers)}."
        raise NotEligibleError(row.build_request(), visible(message))
    return name


def _has_different_input(row: RequestRow, vote: Vote) -> bool:
    updated_input = vote["updated_input"]
    return updated_input is not None and compute_digest(updated_input) != compute_digest(row.current_input)


def _validate_vote(row: RequestRow, vote: Vote) -> None:
    details = row.details
    changes_input = _has_different_input(row, vote)
    is_stale = vote["input_version"] not in (None, details.input_version)
    if is_stale and (changes_input or vote["updated_input"] is None):
        raise InputChangedError(row.build_request(), "The input has changed since it was shown. Review it again.")
    if vote["for_session"] and (changes_input or details.changed_fields or row.is_restricted):
        raise InvalidAnswerError(
            row.build_request(),
            "A request with named approvers, several required approvals or changed input cannot be allowed for the "
            "session. Allow it once.",
        )
    if changes_input:
        schema = row.private_details.schema
        if schema is None:
            message = "Only the router's own tools can run on changed input. Allow this call as it is, or deny it."
            raise InvalidAnswerError(row.build_request(), message)
        if error := find_schema_error(vote["updated_input"], schema):
            message = f"The changed input does not fit the tool's schema: {visible(error)}."
            raise InvalidAnswerError(row.build_request(), message)
    elif (
        not details.approvers and len({name.startswith(SLACK_PREFIX) for name in (vote["by"], *details.approvals)}) > 1
    ):
        raise NotEligibleError(
            row.build_request(),
            "A Slack member id and a name may be the same person, so they cannot both count. Approve in the same way "
            "as the first approver, or map ids to names in SlackApprovals(approvers=).",
        )


def _count_vote(row: RequestRow, vote: Vote) -> None:
    if _has_different_input(row, vote):
        row.replace_input(vote["updated_input"])
    row.details.nonces.append(_format_counted_nonce(vote["nonce"]))
    if find_name(vote["by"], row.details.approvals) is None:
        row.details.approvals[vote["by"]] = row.read_at
    resolve_if_approved(row)
    row.for_session = vote["for_session"]


def _format_counted_nonce(nonce: str) -> str:
    return f"{nonce} counted"
