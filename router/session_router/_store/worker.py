"""The thread that runs a store's blocking calls."""

import contextlib
import contextvars
import queue
import threading
from collections.abc import Callable

from anyio import RunFinishedError
from anyio.lowlevel import EventLoopToken

_IDLE_INTERVAL = 0.5
_MAX_IDLE_INTERVALS = 20

type _Job = tuple[Callable[[], None], EventLoopToken, Callable[[], None]]


class Worker:
    """Runs jobs in order, in a thread that starts on demand.

    `anyio.to_thread` would cost three more iterations of the event loop for each commit.
    """

    def __init__(self, on_idle: Callable[[], None]) -> None:
        """The thread calls `on_idle`, which must not raise, after each `_IDLE_INTERVAL` without a job."""
        self._on_idle = on_idle
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._thread_lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def submit_job(self, function: Callable[[], None], token: EventLoopToken, on_done: Callable[[], None]) -> None:
        """Call `function`, which must not raise, in the thread. Then call `on_done` in the event loop of `token`."""
        with self._thread_lock:
            if not (self._thread and self._thread.is_alive()):  # a thread does not survive a fork
                self._thread = threading.Thread(
                    target=self._run_jobs, name="session-router store", daemon=True, context=contextvars.Context()
                )
                self._thread.start()
            self._jobs.put((function, token, on_done))

    def stop_thread(self) -> None:
        """Make the thread exit without waiting for its idle timeout, unless another job follows."""
        with self._thread_lock:
            if self._thread:
                self._jobs.put(None)

    def _run_jobs(self) -> None:
        while True:
            if not self._run_next_job():
                with self._thread_lock:
                    if self._jobs.empty():
                        self._thread = None
                        return

    def _run_next_job(self) -> bool:
        job = self._wait_for_job()
        if job is None:
            return False
        function, token, on_done = job
        function()
        with contextlib.suppress(RunFinishedError):
            token.try_run_sync_soon(on_done)
        return True

    def _wait_for_job(self) -> _Job | None:
        for _ in range(_MAX_IDLE_INTERVALS):
            with contextlib.suppress(queue.Empty):
                return self._jobs.get(timeout=_IDLE_INTERVAL)
            self._on_idle()
        return None
