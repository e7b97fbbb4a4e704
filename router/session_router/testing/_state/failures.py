"""Collects the exceptions that must fail a test although the router or the simulator catches them."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import anyio


def find_failed_assertion(error: BaseException) -> BaseException | None:
    """The AssertionError or pytest failure that `error` is, contains as a group, or was explicitly raised from."""
    pytest = sys.modules.get("pytest")
    if isinstance(error, AssertionError) or (pytest and isinstance(error, pytest.fail.Exception)):
        return error
    if isinstance(error, BaseExceptionGroup):
        return next(filter(None, map(find_failed_assertion, error.exceptions)), None)
    # The router wraps a BaseException, such as pytest's, in a RuntimeError.
    cause = error.__cause__
    return find_failed_assertion(cause) if cause and not isinstance(cause, Exception) else None


class FailureCollector:
    def __init__(self, *, fail_fast: bool) -> None:
        self.fail_fast = fail_fast
        self.failures: list[BaseException] = []
        self.handler_errors: list[Exception] = []
        self._expected_failures: list[BaseException] | None = None

    def bind_cancel_scope(self, cancel_scope: anyio.CancelScope) -> None:
        self._cancel_scope = cancel_scope
        self._thread = threading.current_thread()

    def record_failure(self, error: BaseException) -> None:
        self.failures.append(error)
        # A router can run on another thread's event loop, and a cancel scope is not thread-safe.
        if self.fail_fast and threading.current_thread() is self._thread:
            self._cancel_scope.cancel()

    def record_handler_error(self, error: Exception) -> None:
        # Also called if the router has an on_error handler, which usually logs and must not hide an assertion.
        self.handler_errors.append(error)
        if (failure := find_failed_assertion(error)) is None:
            return
        if self._expected_failures is not None:
            self._expected_failures.append(failure)
            return
        failure.add_note("Raised in a router's handler. If it is intended, use `with sim.expect_failed_assertions():`.")
        self.record_failure(failure)

    @contextmanager
    def expect_failed_assertions(self) -> Iterator[list[BaseException]]:
        outer_failures = self._expected_failures
        failures: list[BaseException] = []
        self._expected_failures = failures
        try:
            yield failures
        finally:
            self._expected_failures = outer_failures
        if not failures:
            raise AssertionError("No assertion failed in a handler inside `with sim.expect_failed_assertions()`.")
