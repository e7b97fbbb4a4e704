"""OpenTelemetry spans, by the GenAI conventions. Nothing is imported or recorded unless the application uses it."""

import contextlib
import secrets
import sys
from collections.abc import Iterator, Mapping
from typing import Any

lazy from opentelemetry import context, trace
lazy from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from .errors import ToolError

type TraceContext = context.Context

_NO_SPAN = contextlib.nullcontext()


def get_tracer() -> trace.Tracer | None:
    """Return None unless the application has set a tracer provider."""
    if "opentelemetry.trace" not in sys.modules:
        return None
    tracer = trace.get_tracer("session_router")
    return None if isinstance(tracer, trace.ProxyTracer | trace.NoOpTracer) else tracer


def capture_context() -> TraceContext | None:
    return context.get_current() if "opentelemetry.trace" in sys.modules else None


def use_context(parent: TraceContext | None) -> contextlib.AbstractContextManager[None]:
    """Make `parent` current in the block. With None, the block's spans start new traces."""
    if "opentelemetry.trace" not in sys.modules or context.get_current() == (parent or {}):
        return _NO_SPAN
    return _attach_context(parent or context.Context())


@contextlib.contextmanager
def _attach_context(parent: TraceContext) -> Iterator[None]:
    token = context.attach(parent)
    try:
        yield
    finally:
        context.detach(token)


def create_traced_id() -> str:
    """Return a random id that ends in the current span's W3C traceparent, so that another process can continue it."""
    carrier: dict[str, str] = {}
    if "opentelemetry.trace" in sys.modules:
        TraceContextTextMapPropagator().inject(carrier)
    return ".".join(filter(None, [secrets.token_hex(16), carrier.get("traceparent")]))


def extract_context(traced_id: str) -> TraceContext | None:
    """Return the context in which `create_traced_id` returned `traced_id`."""
    traceparent = traced_id.partition(".")[2]
    if not (traceparent and "opentelemetry.trace" in sys.modules):
        return None
    return TraceContextTextMapPropagator().extract({"traceparent": traceparent})


@contextlib.contextmanager
def open_span(
    tracer: trace.Tracer, operation: str, target: str, attributes: Mapping[str, Any], *, is_remote: bool = False
) -> Iterator[trace.Span]:
    """Yield the current span for `operation`. Only an exception's type is recorded: its message may quote input."""
    attributes = {"gen_ai.operation.name": operation, "gen_ai.provider.name": "anthropic", **attributes}
    with tracer.start_as_current_span(
        f"{operation} {target}",
        kind=trace.SpanKind.CLIENT if is_remote else trace.SpanKind.INTERNAL,
        attributes={name: value for name, value in attributes.items() if value is not None},
        record_exception=False,
        set_status_on_exception=False,
    ) as span:
        try:
            yield span
        except Exception as error:
            record_error(span, _get_error_type(error))
            raise


def record_error(span: trace.Span, error_type: str) -> None:
    span.set_status(trace.StatusCode.ERROR)
    span.set_attribute("error.type", error_type)


def _get_error_type(error: Exception) -> str:
    while isinstance(error, ExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    # Private subclasses of ToolError are not part of the interface.
    return "ToolError" if isinstance(error, ToolError) else type(error).__qualname__
