"""Logging that uses the application's structlog configuration, and never configures structlog."""

import errno
import logging
import traceback
from typing import Any

lazy import structlog  # slow to import, and a session without errors may never log

from .errors import APIConnectionError, APIError, ConfigurationError, LimitError, SessionError, WiringError

_LOGGER_NAME = "session_router"


class Log:
    """A logger with bound fields. It resolves the logger on each call, because an application may configure it late.

    Args:
        **fields: Added to every log record.
    """

    __slots__ = ("_fields",)

    def __init__(self, **fields: object) -> None:
        self._fields = fields

    def info(self, message: str, **fields: object) -> None:
        """Log at INFO level.

        Args:
            message: The log event.
            **fields: Added to this record.
        """
        _get_logger().info(message, **self._fields, **fields)

    def warning(self, message: str, **fields: object) -> None:
        """Log at WARNING level.

        Args:
            message: The log event.
            **fields: Added to this record.
        """
        _get_logger().warning(message, **self._fields, **fields)

    def error(self, message: str, **fields: object) -> None:
        """Log at ERROR level.

        Args:
            message: The log event.
            **fields: Added to this record.
        """
        _get_logger().error(message, **self._fields, **fields)


def _get_logger() -> Any:
    if structlog.is_configured():
        return structlog.get_logger(_LOGGER_NAME)
    render_text = structlog.processors.KeyValueRenderer(key_order=["event"])

    def render_record(logger: Any, level: str, fields: Any) -> dict[str, Any]:
        # The CLI filters on these fields. The prefix avoids a collision with the application's record attributes.
        return {"extra": {"session_router_fields": dict(fields)}, "msg": render_text(logger, level, fields)}

    # Unconfigured, structlog would print to stdout.
    return structlog.wrap_logger(
        logging.getLogger(_LOGGER_NAME),
        wrapper_class=structlog.stdlib.BoundLogger,
        processors=[
            structlog.stdlib.filter_by_level,
            structlog.contextvars.merge_contextvars,
            render_record,
        ],
    )


def describe_error(error: BaseException) -> dict[str, object]:
    """Return log fields for `error`, without a message or local variables that could quote a tool's input."""
    name = type(error).__name__
    if isinstance(error, APIConnectionError):  # has no status, and its message quotes neither request nor response
        return {"error": name, "reason": error.message, "request_id": error.request_id}
    if isinstance(error, APIError):
        return {"error": name, "status": error.status, "code": error.code, "request_id": error.request_id}
    stack = [f"{frame.filename}:{frame.lineno} in {frame.name}" for frame in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, WiringError | ConfigurationError | SessionError | LimitError):  # these quote no input
        return {"error": name, "reason": str(error), "frames": stack}
    if isinstance(error, OSError) and (code := errno.errorcode.get(error.errno or 0)):
        return {"error": name, "errno": code, "frames": stack}
    return {"error": name, "frames": stack}
