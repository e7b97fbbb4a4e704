"""Runs one side against one new session, times it, and verifies that it processed every event and call."""

import contextlib
import gc
import ssl
import time
from collections.abc import Awaitable, Callable
from typing import Self

import anyio
import attrs
import httpx

from .script import TrialConfig

API_KEY = "benchmark"
_DEFAULT_TIMEOUT = 150


class TrialTimeoutError(Exception):
    """A side did not finish within the `timeout` of `Trial.run`."""


class Trial:
    """The state and results of one trial.

    A side calls `start_timer`, then `record_event` for each event. The timer stops at the last expected event, or when
    the side calls `stop_timer`.
    """

    completed: anyio.Event
    """Set when the last expected event is recorded."""
    request_count: int
    open_stream_count: int
    """The number of streams that were open when the server received the first message."""

    def __init__(self, url: str, config: TrialConfig) -> None:
        self.url = url
        self.ssl_context = ssl.create_default_context() if url.startswith("https:") else None
        # verify=False avoids loading the CA certificates.
        self._control_client = httpx.Client(base_url=url, timeout=_DEFAULT_TIMEOUT, verify=False)
        session = self._control_client.post("/trials", json=attrs.asdict(config)).json()
        self.session_id: str = session["id"]
        self.call_ids: list[str] = session["call_ids"]
        self.expected_ids: list[str] = session["event_ids"]
        self.received_ids: list[str] = []
        self.latencies: list[float] = []
        """Seconds for each request that the side timed, or from each burst of calls to its last answer."""
        self.elapsed_seconds = 0.0
        self.cpu_seconds = 0.0
        self._history_length = len(self.expected_ids) if config.is_history_only else 0

    def start_timer(self) -> None:
        self._start_time = time.perf_counter()
        self._start_cpu_time = time.process_time()

    def stop_timer(self) -> None:
        self.elapsed_seconds = time.perf_counter() - self._start_time
        self.cpu_seconds = time.process_time() - self._start_cpu_time

    def record_event(self, event_id: str) -> None:
        self.received_ids.append(event_id)
        if len(self.received_ids) == len(self.expected_ids):
            self.stop_timer()
            self.completed.set()

    def run(
        self, job: Callable[[Trial], Awaitable[object]], backend: str = "asyncio", timeout: float = _DEFAULT_TIMEOUT
    ) -> Self:
        """Run `job` in a new event loop, then compare its results with the server's statistics.

        Raises:
            TrialTimeoutError: `job` took more than `timeout` seconds.
            RuntimeError: An event or answer was missing, duplicated or incorrect.
        """

        async def run_with_timeout() -> None:
            self.completed = anyio.Event()
            with anyio.move_on_after(timeout) as scope:
                await job(self)
            if scope.cancelled_caught:
                progress = f"{len(self.received_ids):,} of {len(self.expected_ids):,} events"
                raise TrialTimeoutError(f"{progress} after {timeout:g} s")

        with contextlib.closing(self._control_client):
            gc.collect()  # so that the previous trial's garbage is not collected during this one
            anyio.run(run_with_timeout, backend=backend)
            stats = self._control_client.get(f"/trials/{self.session_id}").json()
        check_requirement(sorted(self.received_ids) == sorted(self.expected_ids), "receive each event exactly once")
        check_requirement(sorted(stats["answered_ids"]) == sorted(self.call_ids), "answer each call once and correctly")
        check_requirement(stats["listed_event_count"] >= self._history_length, "read the whole history")
        self.latencies += stats["latencies"]
        self.request_count = stats["request_count"]
        self.open_stream_count = stats["open_stream_count"]
        return self


def check_requirement(is_met: bool, requirement: str) -> None:
    """Abort the benchmark unless `is_met`, so that incorrect behaviour never produces a measurement."""
    if not is_met:
        raise RuntimeError(f"A side did not {requirement}.")
