"""Network and server fault injection."""

import math
from collections.abc import Awaitable, Callable, Collection
from fnmatch import fnmatchcase
from functools import partial
from typing import get_args

import anyio
import attrs

from .._state.calls import ANSWER_TYPES, RESULT_TYPES
from .._state.protocol import (
    ConnectionLost,
    HttpError,
    JsonObject,
    Request,
    Unreachable,
    encode_json,
    get_text,
    require,
)
from .._state.runtime import SimRuntime
from .._state.streams import CutMode, Stream

type Match = str | Callable[[Request], bool]
"""A pattern for "METHOD /path", such as "POST */events", or a predicate on the request."""
type Injector = Callable[[], Awaitable[object]]


@attrs.define(eq=False)
class Fault:
    """A fault that is injected into matching requests.

    Attributes:
        match: A pattern for "METHOD /path", or a predicate on the request.
        accepted: Whether the server processes the request before the fault is injected.
    """

    match: Match
    remaining: float
    """How many more requests it affects. Set it to 0 to disable the fault."""
    accepted: bool
    inject: Injector = attrs.field(repr=False)

    def matches(self, request: Request) -> bool:
        """Return whether the fault applies to a request.

        Args:
            request: The request to compare with `match`.
        """
        if callable(self.match):
            return self.match(request)
        return fnmatchcase(f"{request.method} {request.path}", self.match)


def _build_raiser(error: Callable[[], Exception]) -> Injector:
    async def inject() -> None:
        raise error()

    return inject


def _build_http_failure(status: int, code: str | None = None, headers: dict[str, str] | None = None) -> Injector:
    return _build_raiser(lambda: HttpError(f"Simulated {status}.", status, code, headers))


class Faults:
    """Injects faults into one simulator's requests and streams. Available as `Simulator.faults`."""

    def __init__(self, runtime: SimRuntime, streams: Collection[Stream]) -> None:
        self._runtime = runtime
        self._streams = streams
        self._chaos_generation = 0  # Incremented to cancel the stream faults that `chaos` scheduled earlier.
        self._scheduled_faults: list[Fault] = []
        self._result_limits: list[tuple[Callable[[JsonObject], bool], int]] = []
        self._remaining_swallows = 0.0
        self._swallow_rate = 0.0
        self._random_failures: list[tuple[float, list[Fault]]] = []
        self._stream_rates = 0.0, 0.0

    def fail(
        self,
        match: Match = "*",
        status: int = 500,
        *,
        times: float = 1,
        accepted: bool = False,
        headers: dict[str, str] | None = None,
        code: str | None = None,
    ) -> Fault:
        """Return an error response to the next matching requests.

        Args:
            match: A pattern for "METHOD /path", such as "POST */events", or a predicate on the request.
            status: The response status.
            times: The number of requests to affect.
            accepted: Whether the server processes each request before it fails.
            headers: Additional response headers.
            code: The `error_code` in the error's details.
        """
        return self._schedule_fault(match, times, accepted, _build_http_failure(status, code, headers))

    def drop(self, match: Match = "*", *, times: float = 1, accepted: bool = False) -> Fault:
        """Drop the connection of the next matching requests.

        Args:
            match: A pattern for "METHOD /path", or a predicate on the request.
            times: The number of requests to affect.
            accepted: Whether the server processes each request before the connection drops.
        """
        return self._schedule_fault(match, times, accepted, _build_raiser(ConnectionLost))

    def refuse_connection(self, match: Match = "*", *, times: float = 1) -> Fault:
        """Fail the next matching requests with a connect error. On loopback this is a `drop`.

        Args:
            match: A pattern for "METHOD /path", or a predicate on the request.
            times: The number of requests to affect.
        """
        return self._schedule_fault(match, times, False, _build_raiser(Unreachable))

    def hang(self, match: Match = "*", *, times: float = 1, accepted: bool = False, seconds: float = math.inf) -> Fault:
        """Delay the next matching requests.

        Args:
            match: A pattern for "METHOD /path", or a predicate on the request.
            times: The number of requests to affect.
            accepted: Whether the server processes each request before the delay.
            seconds: The delay. Infinite by default.
        """
        return self._schedule_fault(match, times, accepted, partial(anyio.sleep, seconds))

    def swallow_answers(self, *, times: float = 1) -> None:
        """Return 200 to the next requests that contain answers, and discard those answers.

        Args:
            times: The number of requests to affect.
        """
        self._remaining_swallows += times

    def refuse_results(
        self, *, larger_than: float = math.inf, containing: str | None = None, status: int = 400
    ) -> None:
        """Reject tool results by size or content, until `clear` is called.

        Args:
            larger_than: Reject a result whose JSON has more bytes than this.
            containing: Reject a result whose text contains this string.
            status: The response status.
        """

        def is_rejected(result: JsonObject) -> bool:
            return len(encode_json(result)) > larger_than or (containing is not None and containing in get_text(result))

        self._result_limits.append((is_rejected, status))

    def cut_streams(self, how: CutMode = "clean", *, of: str | None = None) -> int:
        """End open streams, and return their count.

        Args:
            how: "clean", "mid_frame", "error" or "reset", as for `Stream.cut`.
            of: A session or thread id. With None, every stream is ended.
        """
        return self._apply_to_streams(of, lambda stream: stream.cut(how))

    def stall_streams(self, *, of: str | None = None) -> int:
        """Make open streams stop sending without closing them, and return their count.

        Args:
            of: A session or thread id. With None, every stream is stalled.
        """
        return self._apply_to_streams(of, Stream.stall)

    def chaos(
        self,
        *,
        errors: float = 0,
        rate_limits: float = 0,
        drops: float = 0,
        hangs: float = 0,
        swallows: float = 0,
        cuts: float = 0,
        stalls: float = 0,
    ) -> None:
        """Inject random faults, determined by the simulator's seed, until the next call of `chaos` or `clear`.

        Errors, drops and hangs are equally likely before and after the server processes a request.

        Args:
            errors: The probability that a request returns 500, 503 or 529.
            rate_limits: The probability that a request returns 429.
            drops: The probability that a request's connection drops.
            hangs: The probability that a request never returns.
            swallows: The probability that a request's answers are discarded.
            cuts: The mean number of cuts per stream per second.
            stalls: The mean number of stalls per stream per second.
        """

        def build_faults(*injectors: Injector) -> list[Fault]:
            return [Fault("*", math.inf, accepted, inject) for inject in injectors for accepted in (False, True)]

        self._random_failures = [
            (errors, build_faults(_build_http_failure(500), _build_http_failure(503), _build_http_failure(529))),
            (rate_limits, [Fault("*", math.inf, False, _build_http_failure(429, headers={"retry-after": "1"}))]),
            (drops, build_faults(_build_raiser(ConnectionLost))),
            (hangs, build_faults(anyio.sleep_forever)),
        ]
        self._swallow_rate = swallows
        self._stream_rates = cuts, stalls
        self._chaos_generation += 1
        for stream in list(self._streams):
            self.schedule_stream_fault(stream)

    def clear(self) -> None:
        """Remove every fault. Stalled streams stay stalled."""
        self._scheduled_faults.clear()
        self._result_limits.clear()
        self._remaining_swallows = 0
        self.chaos()

    def select_fault(self, request: Request) -> Fault | None:
        """Return the fault to inject into `request`, if any."""
        self._scheduled_faults = [fault for fault in self._scheduled_faults if fault.remaining > 0]
        for fault in self._scheduled_faults:
            if fault.matches(request):
                fault.remaining -= 1
                return fault
        for probability, faults in self._random_failures:
            if self._runtime.random.random() < probability:
                return self._runtime.random.choice(faults)
        return None

    def should_swallow_answers(self, events: list[JsonObject]) -> bool:
        """Return whether to discard the answers among `events`."""
        if not any(event["type"] in ANSWER_TYPES for event in events):
            return False
        if self._remaining_swallows > 0:
            self._remaining_swallows -= 1
            return True
        return self._runtime.random.random() < self._swallow_rate

    def validate_results(self, events: list[JsonObject]) -> None:
        """Raise `HttpError` if `events` contains a result that `refuse_results` rejects."""
        for is_rejected, status in self._result_limits:
            has_rejected_result = any(event["type"] in RESULT_TYPES and is_rejected(event) for event in events)
            require(not has_rejected_result, "a tool result was refused for its content", status)

    def schedule_stream_fault(self, stream: Stream) -> None:
        """Schedule a random cut or stall of `stream`, at the rates given to `chaos`."""
        random = self._runtime.random
        generation = self._chaos_generation
        cuts, stalls = self._stream_rates
        if not cuts + stalls:
            return
        how = random.choice(get_args(CutMode.__value__))
        inject = partial(stream.cut, how) if random.uniform(0, cuts + stalls) < cuts else stream.stall
        self._runtime.call_later(
            random.expovariate(cuts + stalls), lambda: inject() if generation == self._chaos_generation else None
        )

    def _schedule_fault(self, match: Match, times: float, accepted: bool, inject: Injector) -> Fault:
        self._scheduled_faults.append(Fault(match, times, accepted, inject))
        return self._scheduled_faults[-1]

    def _apply_to_streams(self, of: str | None, action: Callable[[Stream], None]) -> int:
        selected_streams = [stream for stream in self._streams if of in (None, stream.session_id, stream.thread_id)]
        for stream in selected_streams:
            action(stream)
        return len(selected_streams)
