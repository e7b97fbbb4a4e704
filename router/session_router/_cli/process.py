"""Process-level behaviour of a command: signals, a closed stdout, error reporting and the exit status."""

import io
import os
import signal
import sys
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn
lazy import asyncio
lazy import logging
lazy import threading

import click
lazy import anyio

lazy from session_handlers.inert import visible

from ..errors import RouterError, WiringError

EXIT_FAILURE = 1
EXIT_DECISIONS_DIFFER = 10
EXIT_FAILED_THREAD = 11
EXIT_TIMEOUT = 124
EXIT_BROKEN_PIPE = 141
OUTCOME_STATUSES = {
    "Done": 0,
    "Unsatisfied": 3,
    "Interrupted": 4,
    "BudgetReached": 5,
    "Refused": 6,
    "Failed": 7,
    "Terminated": 8,
    "Blocked": 9,
}
EXPECTED_ERRORS = (RouterError, OSError, click.ClickException)
"""The errors that are reported in one line. Any other error is a bug, so its traceback is printed."""

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_SHUTDOWN_TIMEOUT = 20.0
"""Seconds from a signal to a forced exit: the grace period of tools, and as long again to deliver their results."""


def run_command(
    command: Callable[..., Awaitable[int | None]],
    *args: Any,
    until_stopped: bool = False,
    graceful: bool = True,
    **kwargs: Any,
) -> NoReturn:
    """Run `command` and exit with the status that it returns. A signal or a broken pipe cancels it.

    Args:
        command: The command's implementation, which receives `args` and `kwargs`.
        until_stopped: The command runs until it is signalled, so a signal exits with status 0.
        graceful: Cancel the command on a signal. Pass False for a CPU-bound command, which cannot be cancelled,
            so that a signal raises `SystemExit` instead.
    """
    stop_statuses: list[int] = []

    async def run_until_stopped() -> int | None:
        loop = asyncio.get_running_loop()
        scope = anyio.CancelScope()

        def stop_command(status: int) -> None:
            stop_statuses.append(status)
            if not loop.is_closed():
                loop.call_soon_threadsafe(scope.cancel)

        def handle_signal(signal_number: int, frame: object) -> None:
            _set_signal_handler(signal.SIG_DFL)  # a second signal exits without waiting for running tools
            # Use a thread, since a handler may be blocking the event loop.
            watchdog = threading.Timer(_SHUTDOWN_TIMEOUT, os._exit, [128 + signal_number])
            watchdog.daemon = True
            watchdog.start()
            stop_command(0 if until_stopped else 128 + signal_number)

        if graceful:
            _set_signal_handler(handle_signal)
        if not sys.stdout.isatty():
            pipe = io.BufferedWriter(_StdoutPipe(stop_command))
            sys.stdout.flush()
            sys.stdout = io.TextIOWrapper(pipe, sys.stdout.encoding, "backslashreplace", line_buffering=True)
        with scope:
            return await command(*args, **kwargs)
        return None

    # The error that stops routing is also raised and reported, so its log line is redundant.
    suppress_logs(lambda fields: fields.get("event") == "routing has stopped")
    status = anyio.run(run_until_stopped)
    sys.exit(stop_statuses[0] if stop_statuses else status)


def _set_signal_handler(handler: Callable[[int, Any], None] | signal.Handlers) -> None:
    for signal_number in _SIGNALS:
        signal.signal(signal_number, handler)


class _StdoutPipe(io.FileIO):
    """Stops the command on a write error. Most writes come from observers, whose exceptions are only logged."""

    def __init__(self, stop_command: Callable[[int], None]) -> None:
        super().__init__(sys.stdout.fileno(), "w", closefd=False)
        self._stop_command: Callable[[int], None] | None = stop_command

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if stop_command := self._stop_command:
                self._stop_command = None
                stop_command(EXIT_BROKEN_PIPE if isinstance(error, BrokenPipeError) else report_error(error))
            return len(data)


def suppress_logs(is_suppressed: Callable[[dict[str, object]], bool]) -> None:
    """Drop the library's log records whose fields satisfy `is_suppressed`."""

    def should_log(record: logging.LogRecord) -> bool:
        return not is_suppressed(getattr(record, "session_router_fields", {}))

    logging.getLogger("session_router").addFilter(should_log)


class ErrorReportingGroup(click.Group):
    """A command group that reports expected errors in one line, without a traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        # Exit immediately on a signal until `run_command` installs its own handler.
        _set_signal_handler(lambda signal_number, frame: sys.exit(128 + signal_number))
        try:
            return super().invoke(ctx)
        except click.UsageError:
            raise
        except Exception as raised_error:
            error = raised_error
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            if not isinstance(error, EXPECTED_ERRORS):
                raise
            sys.exit(report_error(error))


def report_error(error: Exception, subject: str = "") -> int:
    """Print an error, and return its exit status."""
    text = str(error)
    if isinstance(error, OSError) and error.strerror:
        text = f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    if subject not in text:
        text = f"{subject}: {text}"
    # Keep the newlines of a WiringError, which lists failing examples. Other errors may quote untrusted text.
    click.echo(f"Error: {visible(text, multiline=isinstance(error, WiringError))}", err=True)
    return EXIT_TIMEOUT if isinstance(error, TimeoutError) else EXIT_FAILURE
