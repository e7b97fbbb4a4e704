"""The library's exception classes."""


class RouterError(Exception):
    """The base class of the exceptions that this library raises."""


class WiringError(RouterError, TypeError, ValueError):
    """A handler, filter or router is defined incorrectly. Raised at registration."""


class ConfigurationError(RouterError, ValueError):
    """The client's settings are invalid, for example because there is no API key."""


class SessionError(RouterError, RuntimeError):
    """The operation is not possible in the session's current state."""


class DeferredCallError(SessionError):
    """An answer to a deferred call was not accepted. The subclass gives the reason."""


class UnknownCallError(DeferredCallError):
    """The store has no deferred or running call with these ids."""


class CallAnsweredError(DeferredCallError):
    """The call already has an answer. The first answer wins."""


class CallExpiredError(DeferredCallError):
    """The call's deadline passed before the answer."""


class CallCancelledError(DeferredCallError):
    """The call was closed without an answer, by an interrupt or the end of its session."""


class PendingMessageError(RouterError):
    """A service has no outcome for a message that is still queued or was already sent. Do not send it again."""


class IdempotencyError(RouterError, ValueError):
    """An idempotency key was repeated with other content. Nothing was sent."""


class LimitError(RouterError):
    """An event, response, listing or backlog exceeds the limit that the message states."""


class StoreError(RouterError):
    """The store cannot be read or written. No tool starts without it."""


class ToolError(Exception):
    """Raise this from a tool to give the model an error result with this text.

    It also declares that the tool had no effect, so a later call with the same business key runs the tool again.
    """


class APIError(RouterError):
    """A request failed. Each argument is also an attribute.

    Args:
        message: The server's error message, or a description of the failure.
        status: The HTTP status, or None if the failure has none.
        type: The API's error type, such as `rate_limit_error`.
        code: The API's `error_code`.
        request_id: The id that the server assigned to the request.
        retry_after: Seconds to wait before a retry, from the response headers. At most 300.
        transient: Whether the same request may succeed later.
        refused: Whether the request is known to have had no effect.
    """

    def __init__(
        self,
        message: str,
        *,
        status: int | None = None,
        type: str | None = None,
        code: str | None = None,
        request_id: str | None = None,
        retry_after: float | None = None,
        transient: bool = False,
        refused: bool = False,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.status = status
        self.type = type
        self.code = code
        self.request_id = request_id
        self.retry_after = retry_after
        self.transient = transient
        self.refused = refused

    def __str__(self) -> str:
        details = (self.status, self.type, self.code, self.request_id and f"request {self.request_id}")
        suffix = ", ".join(str(detail) for detail in details if detail)
        return f"{self.message} ({suffix})" if suffix else self.message


class APIConnectionError(APIError):
    """The connection failed or timed out, or the response is not from the API.

    `message` names the cause, such as an untrusted certificate. It quotes no credential or body, so it is safe to log.
    """


class BadRequestError(APIError):
    """400: the request is invalid, or not allowed in the session's current state."""


class AuthenticationError(APIError):
    """401: the key or token is invalid."""


class BillingError(APIError):
    """402: the organization cannot be billed."""


class PermissionDeniedError(APIError):
    """403: the credentials do not permit this request."""


class NotFoundError(APIError):
    """404: no such session, thread, agent or environment."""


class ConflictError(APIError):
    """409: the resource was modified concurrently."""


class RequestTooLargeError(APIError):
    """413: the request's body is too large."""


class RateLimitError(APIError):
    """429: too many requests."""


class SpendLimitError(RateLimitError):
    """429: the organization has reached its spend limit. The request is not retried."""


class ServerError(APIError):
    """500 and up: the service failed or is overloaded."""
