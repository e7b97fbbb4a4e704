"""The reasons for which an answer is not recorded."""

from session_router import RouterError

from ._request import Request


class AnswerError(RouterError):
    """An answer was not recorded. The message is meant for the person who answered.

    Args:
        request: The current request, or None if it does not exist. Available as the attribute `request`.
        message: The cause.
    """

    def __init__(self, request: Request | None, message: str) -> None:
        super().__init__(message)
        self.request = request


class NotPendingError(AnswerError):
    """The request is already resolved or does not exist.

    Args:
        request: The resolved request, or None if it does not exist. Available as the attribute `request`.
    """

    def __init__(self, request: Request | None) -> None:
        message = f"Too late: that request is already {request.status}." if request else "No such request."
        super().__init__(request, message)


class NotEligibleError(AnswerError):
    """The person may not answer this request."""


class InputChangedError(AnswerError):
    """The input was changed after the person saw it. `request` has the current input."""


class InvalidAnswerError(AnswerError, ValueError):
    """The answer does not fit the request, as with changed input that a deny rule matches."""
