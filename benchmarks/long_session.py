"""Measure the memory and CPU time of one attach as up to ten million events pass through it."""

import json
import resource
import time
from collections.abc import AsyncIterator
from datetime import UTC, datetime, timedelta
from typing import Any

import anyio
import click
import httpx

from session_router import Client, Context, Outcome, Router, events

from .harness import format_number, isolate_environment, print_header, print_row, scale_count, size_option

_EVENT_COUNTS = (100_000, 1_000_000, 10_000_000)
_EVENTS_PER_TURN = 100
_START_TIME = datetime(2026, 1, 1, tzinfo=UTC)
_CALL = {"name": "bash", "input": {"command": "ls"}, "evaluated_permission": "allow"}
_CONTENT = [{"type": "text", "text": "Hello"}]
_ERROR = {"type": "unknown_error", "message": "Failed", "retry_status": {"type": "retrying"}}
_THREADS = [{"id": "sthr_primary", "parent_thread_id": None}, {"id": "sthr_child", "parent_thread_id": "sthr_primary"}]


def build_turn_template() -> str:
    """Return the frames of one turn, with the placeholders TURN and TIMESTAMP."""
    turn: list[dict[str, Any]] = [{"type": "user.message", "content": _CONTENT}, {"type": "session.status_running"}]
    while len(turn) < _EVENTS_PER_TURN - 2:
        call_id = f"sevt_TURN_{len(turn)}"
        turn += [
            {"type": "agent.tool_use", **_CALL},
            {"type": "agent.tool_result", "tool_use_id": call_id, "content": _CONTENT},
            {"type": "agent.message", "content": _CONTENT},
        ]
    turn += [
        {"type": "session.error", "error": _ERROR},
        {"type": "session.status_idle", "stop_reason": {"type": "end_turn"}},
    ]
    turn = [event | {"id": f"sevt_TURN_{index}", "processed_at": "TIMESTAMP"} for index, event in enumerate(turn)]
    return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in turn)


async def measure_session(event_counts: list[int]) -> None:
    """Print a row when the observer has received each of `event_counts`. The server keeps no history."""
    router = Router()
    observed_count = 0
    finished = anyio.Event()
    turn_permits = anyio.Semaphore(0)
    interval_start = 0, time.process_time()

    @router.on("*")
    async def count_event(event: events.Event, ctx: Context) -> None:
        nonlocal observed_count, interval_start
        observed_count += 1
        if observed_count in event_counts:
            start_count, start_time = interval_start
            interval_start = observed_count, time.process_time()
            microseconds = 1e6 * (time.process_time() - start_time) / (observed_count - start_count)
            megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            print_row(f"{observed_count:,}", format_number(megabytes), format_number(microseconds))
            if observed_count == event_counts[-1]:
                finished.set()

    @router.on_finish
    async def allow_next_turn(outcome: Outcome, ctx: Context) -> None:
        turn_permits.release()

    async def generate_frames() -> AsyncIterator[bytes]:
        template = build_turn_template()
        for turn_index in range(event_counts[-1] // _EVENTS_PER_TURN + 1):
            await turn_permits.acquire()  # a backlog would count as memory
            timestamp = _START_TIME + timedelta(seconds=turn_index)
            yield template.replace("TURN", f"{turn_index:020}").replace("TIMESTAMP", timestamp.isoformat()).encode()
        await anyio.sleep_forever()

    def handle_request(request: httpx.Request) -> httpx.Response:
        match request.url.path.rpartition("/")[2]:
            case "stream":
                return httpx.Response(200, content=generate_frames(), headers={"content-type": "text/event-stream"})
            case "events":
                return httpx.Response(200, json={"data": [], "next_page": None})
            case "threads":
                return httpx.Response(200, json={"data": _THREADS, "next_page": None})
        return httpx.Response(200, json={"id": "sesn_long", "status": "idle"})

    async with (
        Client(api_key="dummy", base_url="http://127.0.0.1", transport=httpx.MockTransport(handle_request)) as client,
        router.attach(client, "sesn_long", follow=False),
    ):
        turn_permits.release()
        await finished.wait()


@click.command(help=__doc__)
@size_option
def main(size: float) -> None:
    with isolate_environment():
        print_header(
            ["session-router"],
            "The CPU time is for the events since the previous row.",
            ["Events", "Peak resident size, MB", "CPU per event, µs"],
        )
        anyio.run(measure_session, [scale_count(count, size) for count in _EVENT_COUNTS])


if __name__ == "__main__":
    main()
