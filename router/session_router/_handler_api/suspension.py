"""A handler's declaration that it only waits, so that a service may park its session."""

import contextlib
import math
from collections.abc import Callable, Iterator

import anyio
from attrs import define, field


@define(eq=False)
class Suspension:
    """The wake keys on which one run of a handler is suspended."""

    deadline: float
    """The time on the event loop's clock at which the handler times out."""
    _on_change: Callable[[], None]
    _entries: list[tuple[str, float]] = field(factory=list, init=False)

    @property
    def wake_times(self) -> dict[str, float]:
        """The earliest wake time of each key, on the event loop's clock. Empty unless the handler is suspended."""
        return dict(sorted(self._entries, reverse=True))

    @contextlib.contextmanager
    def suspend_handler(self, wake_key: str, timeout: float | None) -> Iterator[None]:
        wake_time = math.inf if timeout is None else anyio.current_time() + timeout
        entry = wake_key, min(wake_time, self.deadline)
        self._entries.append(entry)
        self._on_change()
        try:
            yield
        finally:
            self._entries.remove(entry)
            self._on_change()
