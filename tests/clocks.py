"""Event loops on a virtual clock, which advances to the next timer whenever all tasks are blocked."""

import asyncio
import selectors

import anyio
import pytest
import trio
from trio.testing import MockClock


class _VirtualTimeSelector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        if timeout is None:
            return super().select()
        self.now += timeout
        return super().select(0)


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._virtual_selector = _VirtualTimeSelector()
        super().__init__(self._virtual_selector)
        self._clock_resolution = 1e-6

    def time(self):
        return self._virtual_selector.now + 1e-6  # so that rounding never leaves a fired timer in the future


def advance_clock(seconds):
    """Advance the virtual clock without running other tasks, as code that blocks the event loop does."""
    if anyio.get_cancelled_exc_class() is asyncio.CancelledError:
        asyncio.get_running_loop()._virtual_selector.now += seconds
    else:
        trio.lowlevel.current_clock().jump(seconds)


def build_virtual_time_options(backend):
    return {"clock": MockClock(autojump_threshold=0)} if backend == "trio" else {"loop_factory": VirtualLoop}


@pytest.fixture(params=["asyncio", "trio"], name="anyio_backend")
def virtual_time(request, monkeypatch):
    """Import this into a test module to run it on both backends in virtual time.

    The clock would advance while worker threads run, so the default store is in memory.
    """
    monkeypatch.setenv("SESSION_ROUTER_STORE", ":memory:")
    return request.param, build_virtual_time_options(request.param)


async def wait_until(condition, timeout=60):
    """Poll a condition that has no notification, such as one that another thread or process changes."""
    with anyio.fail_after(timeout):
        while not (value := condition()):
            await anyio.sleep(0.02)
    return value
