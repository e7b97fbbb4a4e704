"""Logs, spans and metrics."""

import subprocess
import sys

import anyio
import pytest
import structlog
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from session_router import Allow

from ..clocks import (
    virtual_time,  # noqa: F401
    wait_until,
)
from .support import request_confirmation


@pytest.fixture
def telemetry_readers(monkeypatch):
    """Patch in providers for one test, because OpenTelemetry allows setting the global ones only once."""
    spans = InMemorySpanExporter()
    reader = InMemoryMetricReader()
    tracer_provider = TracerProvider(shutdown_on_exit=False)
    tracer_provider.add_span_processor(SimpleSpanProcessor(spans))
    monkeypatch.setattr(trace, "get_tracer", tracer_provider.get_tracer)
    monkeypatch.setattr(metrics, "get_meter", MeterProvider([reader], shutdown_on_exit=False).get_meter)

    def read_data_points():
        (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
        return {metric.name.removeprefix("session_router."): metric.data.data_points[0] for metric in scope.metrics}

    return spans.get_finished_spans, read_data_points


async def run_primary(agent):
    await agent.say("private words")
    await agent.call("work", {"card": "private input"})


@pytest.mark.anyio
async def test_call_is_recorded_in_a_span_and_in_metrics(telemetry_readers, sim, router, cluster):
    get_spans, read_data_points = telemetry_readers

    @router.tool
    async def work(card: str):
        with trace.get_tracer("shop").start_as_current_span("charge"):
            await anyio.sleep(30)
        raise KeyError(card)

    @router.on("agent.message")
    async def observe_slowly(event, ctx):
        await anyio.sleep(25)

    service = await cluster.start(reads_per_minute=1200, name="shop")
    sim_session = sim.session(run_primary)
    await service.add(sim_session.id)
    await service.send(sim_session.id, "Go")
    await wait_until(lambda: sim_session.open_calls)
    sim.faults.cut_streams("clean")
    await anyio.sleep(20)
    values = {name: point.value for name, point in read_data_points().items()}
    assert 14 <= values.pop("calls.oldest_age") <= 21 and 190 <= values.pop("budget.left") <= 200
    assert values == {"sessions.live": 1, "calls.open": 1, "observers.lag": 1, "reconnects": 1}

    await service.wait(sim_session.id, 60)
    await anyio.sleep(6)
    final_points = read_data_points()
    assert final_points["calls.open"].value == 0 and 30 <= final_points["calls.time_to_answer"].sum < 32
    charge, tool, call = get_spans()
    assert (charge.parent, tool.parent, call.parent) == (tool.context, call.context, None)
    assert call.name == "session_router.result"
    assert call.attributes["session_router.call"] in sim_session.calls and "private" not in call.to_json()


@pytest.mark.anyio
async def test_confirmation_span_keeps_its_released_name(telemetry_readers, sim, router, cluster):
    get_spans, _ = telemetry_readers

    @router.approver
    async def allow_call(call, ctx):
        return Allow()

    service = await cluster.start()
    sim_session = sim.session(request_confirmation)
    await service.add(sim_session.id)
    await service.run(sim_session.id, "Go", timeout=60)
    assert [span.name for span in get_spans()] == ["session_router.confirmation"]


@pytest.mark.anyio
async def test_handler_log_entries_include_session_thread_and_call_ids(sim, router, cluster):
    log = structlog.get_logger()

    @router.tool
    async def work(card: str):
        log.info("tool")

    @router.on_answer
    async def log_answer(answer, ctx):
        log.info("observer")

    with structlog.testing.capture_logs([structlog.contextvars.merge_contextvars]) as log_entries:
        service = await cluster.start()
        sim_session = sim.session(run_primary)
        await service.add(sim_session.id)
        await service.run(sim_session.id, "Go", timeout=60)
    by_event = {line["event"]: line for line in log_entries}
    ids = {"session": sim_session.id, "thread": sim_session.primary.id, "log_level": "info"}
    assert by_event["tool"] == ids | {"event": "tool", "call": next(iter(sim_session.calls))}
    assert by_event["observer"] == ids | {"event": "observer"}


SCRIPT_WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys(["opentelemetry", "starlette", "standardwebhooks", "psycopg"]))
import anyio
from session_router import Router, Service
from session_router.testing import Simulator

router = Router()
router.tool(lambda: "worked", name="work")

async def run_primary(agent):
    await agent.say((await agent.call("work", {})).text)

async def main():
    async with Simulator() as sim, sim.client() as client, Service(router, client, name="bare") as service:
        session_id = sim.session(run_primary).id
        await service.add(session_id)
        print((await service.run(session_id, "Go", timeout=30)).text)

anyio.run(main)
"""


@pytest.mark.slow
def test_service_runs_without_optional_dependencies():
    process = subprocess.run([sys.executable, "-c", SCRIPT_WITHOUT_EXTRAS], capture_output=True, text=True, timeout=60)
    assert (process.stdout, process.stderr) == ("worked\n", "")


@pytest.mark.anyio
async def test_calls_are_traced_under_a_caller_on_another_replica(telemetry_readers, sim, router, cluster):
    get_spans, _ = telemetry_readers
    tracer = trace.get_tracer("shop")

    @router.tool
    async def work(card: str):
        pass

    with tracer.start_as_current_span("startup"):
        owner = await cluster.start()
        sim_session = sim.session(run_primary)
        await owner.add(sim_session.id)
    await anyio.sleep(1)
    other = await cluster.start()
    with tracer.start_as_current_span("first") as first:
        await other.run(sim_session.id, "Go", timeout=60)
    with tracer.start_as_current_span("second") as second:
        await owner.run(sim_session.id, "Go", timeout=60, idempotency_key="key")
    await owner.run(sim_session.id, "Go", timeout=60)
    parents = [span.parent and span.parent.span_id for span in get_spans() if span.name == "session_router.result"]
    assert parents == [first.context.span_id, second.context.span_id, None]
