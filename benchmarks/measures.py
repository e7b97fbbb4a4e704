"""The functions that measure one side once. Each takes the server's base URL, the side and the `--size` factor."""

import contextlib
import gc
import math
import multiprocessing
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import anyio
from anyio.abc import TaskStatus

from .harness import WARM_UP_SIZE, scale_count
from .script import TrialConfig
from .sides import Side
from .trial import Trial, check_requirement

_ASK_BURST_INTERVAL = 0.005  # seconds for a side to finish processing the previous burst
_REQUEST_TIMEOUT = 5  # seconds after which a side counts as blocked


class Measurement(NamedTuple):
    value: float
    """In the unit of the row's title. Infinite if the side blocked."""
    request_count: int


def measure_event_rate(
    url: str, side: Side, size: float, *, workload: str = "traffic", frames_per_chunk: int = 100
) -> Measurement:
    config = TrialConfig(workload, {"event_count": scale_count(20_000, size)}, frames_per_chunk)
    trial = Trial(url, config).run(side.process_stream)
    return Measurement(len(trial.received_ids) / trial.elapsed_seconds, trial.request_count)


def measure_cpu_per_event(url: str, side: Side, size: float) -> Measurement:
    config = TrialConfig("traffic", {"event_count": scale_count(600, size), "burst_size": 1}, burst_interval=0.001)
    trial = Trial(url, config).run(side.process_stream)
    return Measurement(1e6 * trial.cpu_seconds / len(trial.received_ids), trial.request_count)


def measure_confirmation_latency(
    url: str, side: Side, size: float, *, thread_count: int, burst_count: int
) -> Measurement:
    options = {"thread_count": thread_count, "burst_count": scale_count(burst_count, size)}
    trial = Trial(url, TrialConfig("calls", options, burst_interval=_ASK_BURST_INTERVAL)).run(side.process_stream)
    return _compute_median_latency(trial)


def measure_tool_call_rate(url: str, side: Side, size: float) -> Measurement:
    thread_count = 25
    options = {"thread_count": thread_count, "burst_count": 1 + scale_count(20, size), "is_custom": True}
    trial = Trial(url, TrialConfig("calls", options)).run(side.process_stream)
    # The first burst's latency includes the time that the SDK's tool runner takes to attach.
    return Measurement(thread_count / statistics.mean(trial.latencies[1:]), trial.request_count)


def measure_attach_time(
    url: str, side: Side, size: float, *, workload: str = "traffic", event_count: int = 100_000
) -> Measurement:
    config = TrialConfig(workload, {"event_count": scale_count(event_count, size)}, is_history_only=True)
    trial = Trial(url, config).run(side.read_history)
    return Measurement(1000 * trial.elapsed_seconds, trial.request_count)


def measure_first_large_event(url: str, side: Side, size: float) -> Measurement:
    """Use a new process, because malloc is much faster for a block size that the process has freed before."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        executor.submit(_measure_large_event, url, side, WARM_UP_SIZE * size).result()
        executor.submit(gc.freeze).result()
        return executor.submit(_measure_large_event, url, side, size).result()


def measure_repeated_large_event(url: str, side: Side, size: float) -> Measurement:
    _measure_large_event(url, side, size)
    return _measure_large_event(url, side, size)


def measure_post_with_open_streams(url: str, side: Side, size: float) -> Measurement:
    stream_count = scale_count(5000, size)

    async def time_posts(trial: Trial) -> None:
        async def hold_stream(session_id: str, *, task_status: TaskStatus[None]) -> None:
            async with open_stream(session_id):
                task_status.started()
                await posts_finished.wait()

        posts_finished = anyio.Event()
        async with side.open_client(trial) as (open_stream, post_message), anyio.create_task_group() as task_group:
            with contextlib.suppress(TimeoutError):
                for index in range(stream_count):
                    with anyio.fail_after(_REQUEST_TIMEOUT):
                        await task_group.start(hold_stream, f"{trial.session_id}-{index}")
            await anyio.sleep(3 * size)  # until the router has listed each history for the second time
            with contextlib.suppress(TimeoutError):
                for _ in range(scale_count(100, size)):
                    with anyio.fail_after(_REQUEST_TIMEOUT):
                        start_time = time.perf_counter()
                        await post_message()
                        trial.latencies.append(time.perf_counter() - start_time)
            posts_finished.set()

    trial = Trial(url, TrialConfig("empty", {})).run(time_posts)
    if not trial.latencies:
        return Measurement(math.inf, trial.request_count)
    check_requirement(trial.open_stream_count == stream_count, "hold every stream open")
    return _compute_median_latency(trial)


def measure_import_time(url: str, side: Side, size: float) -> Measurement:
    code = f"import time; start = time.perf_counter(); {side.import_statement}; print(time.perf_counter() - start)"
    return Measurement(1000 * float(subprocess.check_output([sys.executable, "-c", code])), 0)


def _measure_large_event(url: str, side: Side, size: float) -> Measurement:
    # 16 KiB is the maximum size of a TLS record.
    config = TrialConfig("large_event", {"byte_count": scale_count(10_000_000, size)}, max_chunk_bytes=16_384)
    trial = Trial(url, config).run(side.process_stream)
    return Measurement(1000 * trial.elapsed_seconds, trial.request_count)


def _compute_median_latency(trial: Trial) -> Measurement:
    return Measurement(1000 * statistics.median(trial.latencies), trial.request_count)
