"""The rows of the SDK comparison, each with its measurement function, its sides and their target speedups."""

import contextlib
from collections.abc import Callable
from functools import partial

from attrs import frozen

from . import measures
from .measures import Measurement
from .networks import Network, serve_with_latency, serve_with_tls
from .sides import Side
from .sides.bare_httpx import BareHttpxSide
from .sides.router import RouterSide
from .sides.sdk import SdkSide, ToolRunnerSide
from .workloads import TRACES_DIRECTORY


@frozen
class Row:
    title: str
    measure: Callable[[str, Side, float], Measurement]
    """Takes the server's base URL, a side and the `--size` factor."""
    targets: dict[Side, float | None]
    """The sides to measure, each with its target speedup over the first side, or None for no target."""
    is_rate: bool = False
    """Whether a higher value is better. Otherwise the value is a cost."""
    round_count: int = 5
    """Lower where the SDK is slow, and higher where the wake-up latency of an idle core adds variance."""
    skip_reason: str = ""
    """If not empty, the row is skipped and this text is printed."""
    network: Network = contextlib.nullcontext


SDK = SdkSide()
ROUTER = RouterSide()
BARE_HTTPX = BareHttpxSide()
SDK_AIOHTTP = SdkSide("SDK, aiohttp", uses_aiohttp=True)
SDK_SECOND_CLIENT = SdkSide("SDK, a second client for POSTs", uses_second_client=True)
ROUTER_AIOHTTP = RouterSide("Router, aiohttp", uses_aiohttp=True)
ROUTER_AIOHTTP_IN_MEMORY = RouterSide(
    "Router, aiohttp, `:memory:`", uses_aiohttp=True, attach_options={"store": ":memory:"}
)


def _build_stream_targets(target: float | None = None, aiohttp_target: float | None = None) -> dict[Side, float | None]:
    return {SDK: None, SDK_AIOHTTP: None, ROUTER: target, ROUTER_AIOHTTP: aiohttp_target, BARE_HTTPX: None}


def _build_network_row(title: str, measure: Callable, network: Network, *, is_rate: bool = False) -> Row:
    return Row(title, measure, dict.fromkeys([SDK, ROUTER, ROUTER_AIOHTTP, BARE_HTTPX]), is_rate, 3, network=network)


def _bind_ask_counts(thread_count: int, burst_count: int) -> Callable[[str, Side, float], Measurement]:
    return partial(measures.measure_confirmation_latency, thread_count=thread_count, burst_count=burst_count)


ROWS = {
    "large-chunks": Row(
        "Events a second, large chunks", measures.measure_event_rate, _build_stream_targets(14), is_rate=True
    ),
    "recordings": Row(
        "Events a second, recorded sessions, large chunks",
        partial(measures.measure_event_rate, workload="recordings"),
        _build_stream_targets(14),
        is_rate=True,
        skip_reason="" if TRACES_DIRECTORY.is_dir() else "../shared/traces is absent",
    ),
    "small-chunks": Row(
        "Events a second, an HTTP chunk each",
        partial(measures.measure_event_rate, frames_per_chunk=1),
        _build_stream_targets(5, 11),
        is_rate=True,
    ),
    "one-at-a-time": Row(
        "CPU per event, arriving one at a time, µs",
        measures.measure_cpu_per_event,
        _build_stream_targets(1.5, 2.5),
        round_count=25,
    ),
    "one-ask": Row(
        "One ask to its confirmation, ms",
        _bind_ask_counts(1, 50),
        {
            SDK: None,
            SDK_AIOHTTP: None,
            SDK_SECOND_CLIENT: None,
            ROUTER: 1,
            ROUTER_AIOHTTP_IN_MEMORY: None,
            BARE_HTTPX: None,
        },
        round_count=25,
    ),
    "many-asks": Row(
        "The last of 25 simultaneous asks, ms",
        _bind_ask_counts(25, 15),
        {
            SDK: None,
            SdkSide("SDK, batched by hand", batches_answers=True): None,
            SdkSide("SDK, aiohttp, batched by hand", uses_aiohttp=True, batches_answers=True): None,
            ROUTER: 10,
            ROUTER_AIOHTTP_IN_MEMORY: None,
            BARE_HTTPX: None,
        },
    ),
    "tool-calls": Row(
        "Tool calls a second, 25 threads at once",
        measures.measure_tool_call_rate,
        {
            ToolRunnerSide("SDK's tool runner"): None,
            ToolRunnerSide("SDK's tool runner, aiohttp, concurrent", uses_aiohttp=True, is_concurrent=True): None,
            ROUTER: 12,
            ROUTER_AIOHTTP_IN_MEMORY: None,
            BARE_HTTPX: None,
        },
        is_rate=True,
    ),
    "attach": Row(
        "Attach to a history of 100,000 events, ms",
        measures.measure_attach_time,
        {
            SDK: None,
            SDK_AIOHTTP: None,
            ROUTER: None,
            RouterSide("Router, `replay=True`", attach_options={"replay": True}): None,
            RouterSide("Router, until `wait()` returns", waits_for_outcome=True): 12,
            BARE_HTTPX: None,
        },
        round_count=3,
    ),
    "results-missing": Row(
        "The same, with children's results missing, ms",
        partial(measures.measure_attach_time, workload="results_missing"),
        {SDK: None, ROUTER: None, BARE_HTTPX: None},
        round_count=3,
    ),
    "large-event": Row(
        "One 10 MB event, a process's first, ms", measures.measure_first_large_event, _build_stream_targets(20)
    ),
    "large-event-again": Row(
        "The same, after others like it, ms", measures.measure_repeated_large_event, _build_stream_targets()
    ),
    "open-streams": Row(
        "A POST beside 5,000 open streams, ms",
        measures.measure_post_with_open_streams,
        {
            SdkSide("SDK, cap lifted", raises_connection_limit=True): None,
            SDK: None,
            SdkSide("SDK, aiohttp, cap lifted", uses_aiohttp=True, raises_connection_limit=True): None,
            SdkSide(
                "The same, with a second client for POSTs",
                uses_aiohttp=True,
                raises_connection_limit=True,
                uses_second_client=True,
            ): None,
            ROUTER: 8,
            BARE_HTTPX: None,
        },
        round_count=1,
    ),
    "tls-events": _build_network_row(
        "TLS: events a second, large chunks", measures.measure_event_rate, serve_with_tls, is_rate=True
    ),
    "tls-one-ask": _build_network_row("TLS: one ask, ms", _bind_ask_counts(1, 50), serve_with_tls),
    "tls-many-asks": _build_network_row("TLS: the last of 25 asks, ms", _bind_ask_counts(25, 15), serve_with_tls),
    "latency-one-ask": _build_network_row("50 ms of latency: one ask, ms", _bind_ask_counts(1, 7), serve_with_latency),
    "latency-many-asks": _build_network_row(
        "50 ms of latency: the last of 25 asks, ms", _bind_ask_counts(25, 3), serve_with_latency
    ),
    "latency-attach": _build_network_row(
        "50 ms of latency: attach to 10,000 events, ms",
        partial(measures.measure_attach_time, event_count=10_000),
        serve_with_latency,
    ),
    "import": Row("Import, ms", measures.measure_import_time, {SDK: None, ROUTER: 8, BARE_HTTPX: None}),
}
