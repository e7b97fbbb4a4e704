"""Adds ids to handlers' log lines and, if OpenTelemetry is installed, records spans and metrics.

The cost is per call and per sample, never per event.
"""

import contextlib
import math
from collections.abc import Iterable, Iterator

import anyio
from attrs import frozen
lazy from opentelemetry import context, metrics, trace
lazy from structlog import contextvars

from ..._core.threads import Thread
from ..._http.rate_limiter import RateLimiter
from ..._session.attachment import Attachment
from ..._session.session_call_job import SessionCallJob

_NAMESPACE = "session_router"
_HISTOGRAM_BUCKETS_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 900)
_GAUGES = {
    "sessions.live": ("{session}", "Sessions that this replica routes"),
    "calls.open": ("{call}", "Unanswered calls"),
    "calls.oldest_age": ("s", "Age of the oldest unanswered call on this replica"),
    "observers.lag": ("{event}", "Events that observers have not processed"),
    "budget.left": ("{request}", "Reads that this replica may make at once"),
}


class Telemetry:
    """The fallback without OpenTelemetry, which only binds the log context."""

    has_metrics = False

    def record_reconnect(self) -> None:
        """Count a reopened stream."""

    def record_gauges(self, attachments: Iterable[Attachment], rate_limiter: RateLimiter) -> None:
        """Set the gauges."""

    @contextlib.contextmanager
    def trace_job(self, session_id: str, job: SessionCallJob) -> Iterator[None]:
        _bind_log_context(session=session_id, thread=job.open_call.thread.id, call=job.open_call.call.id)
        yield

    def bind_thread_context(self, session_id: str, thread: Thread) -> None:
        _bind_log_context(session=session_id, thread=thread.id)


class _OpenTelemetry(Telemetry):
    has_metrics = True

    def __init__(self, service_name: str) -> None:
        self._tracer = trace.get_tracer(_NAMESPACE)
        meter = metrics.get_meter(_NAMESPACE)
        self._labels = {f"{_NAMESPACE}.service": service_name}
        self._job_start_times: dict[SessionCallJob, float] = {}
        self._gauges = {
            name: meter.create_gauge(f"{_NAMESPACE}.{name}", *metadata) for name, metadata in _GAUGES.items()
        }
        self._reconnect_counter = meter.create_counter(f"{_NAMESPACE}.reconnects", "{reconnect}", "Stream reconnects")
        self._answer_durations = meter.create_histogram(
            f"{_NAMESPACE}.calls.time_to_answer",
            "s",
            "Time from when a call required an answer until the server confirmed the answer",
            explicit_bucket_boundaries_advisory=_HISTOGRAM_BUCKETS_SECONDS,
        )

    def record_reconnect(self) -> None:
        self._reconnect_counter.add(1, self._labels)

    def record_gauges(self, attachments: Iterable[Attachment], rate_limiter: RateLimiter) -> None:
        now = anyio.current_time()
        lags = [attachment.unobserved_item_count for attachment in attachments]
        values = {
            "sessions.live": len(lags),
            "calls.open": len(self._job_start_times),
            "calls.oldest_age": now - next(iter(self._job_start_times.values()), now),
            "observers.lag": sum(lags),
            "budget.left": rate_limiter.available_reads,
        }
        for name, value in values.items():
            if value < math.inf:
                self._gauges[name].set(value, self._labels)

    @contextlib.contextmanager
    def trace_job(self, session_id: str, job: SessionCallJob) -> Iterator[None]:
        call = job.open_call.call
        action_name = job.required_action.name.lower()
        attributes = {"session": session_id, "thread": job.open_call.thread.id, "call": call.id, "tool": call.full_name}
        self._job_start_times[job] = anyio.current_time()
        # Exceptions may contain tool input.
        span_context = self._tracer.start_as_current_span(
            f"{_NAMESPACE}.{action_name}",
            attributes=self._labels | {f"{_NAMESPACE}.{key}": value for key, value in attributes.items()},
            record_exception=False,
            set_status_on_exception=False,
        )
        with super().trace_job(session_id, job), span_context as span:
            try:
                yield
            finally:
                start_time = self._job_start_times.pop(job)
                span.set_attribute(f"{_NAMESPACE}.answered", job.is_posted)
                if job.is_posted:
                    self._answer_durations.record(
                        anyio.current_time() - start_time, self._labels | {f"{_NAMESPACE}.answer": action_name}
                    )

    def bind_thread_context(self, session_id: str, thread: Thread) -> None:
        super().bind_thread_context(session_id, thread)
        context.attach(context.Context())  # this task outlives the span of the call that started it


@frozen
class SessionInstrumentation:
    """Implements `Instrumentation` for one session."""

    _telemetry: Telemetry
    _session_id: str

    def trace_job(self, job: SessionCallJob) -> contextlib.AbstractContextManager[object]:
        return self._telemetry.trace_job(self._session_id, job)

    def bind_thread_context(self, thread: Thread) -> None:
        self._telemetry.bind_thread_context(self._session_id, thread)

    def record_reconnect(self) -> None:
        self._telemetry.record_reconnect()


def create_telemetry(service_name: str) -> Telemetry:
    try:
        return _OpenTelemetry(service_name)
    except ImportError:
        return Telemetry()


def _bind_log_context(**ids: str) -> None:
    """Bind `ids` to the log context for the rest of this task."""
    contextvars.unbind_contextvars("call")
    contextvars.bind_contextvars(**ids)
