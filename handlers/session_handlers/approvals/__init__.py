"""Human approval: an inbox of escalated calls and questions, and the interfaces that answer them.

`web` and `slack` need optional dependencies, so this package does not import them.
"""

from ._change_feed import Changes
from ._errors import AnswerError, InputChangedError, InvalidAnswerError, NotEligibleError, NotPendingError
from ._filters import RequestFilters
from ._inbox import Inbox
from ._questions import Questions
from ._request import Approval, Request, RequestState
from ._terminal import prompt

__all__ = [
    "AnswerError",
    "Approval",
    "Changes",
    "Inbox",
    "InputChangedError",
    "InvalidAnswerError",
    "NotEligibleError",
    "NotPendingError",
    "Questions",
    "Request",
    "RequestFilters",
    "RequestState",
    "prompt",
]
