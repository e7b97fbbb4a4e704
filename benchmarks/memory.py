"""Measures the memory of a live session over TLS, beside a bare stream on the same transport."""

import contextlib
import gc
import multiprocessing
import ssl
import tempfile
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import anyio
import attrs
import click
import httpx
from anyio.abc import TaskStatus
from httpx_aiohttp import HttpxAiohttpClient

from session_router import Allow, Call, Client, Context, Router, events
from tests.http.servers import create_certificate

from .harness import isolate_environment, print_header, print_row, run_server, scale_count, size_option
from .script import TrialConfig
from .trial import API_KEY
from .workloads import USER_MESSAGE

_TURN = TrialConfig("traffic", {"event_count": 20, "thread_count": 0, "delegation_probability": 0})
_LISTING_DELAY = 3  # seconds until the router has listed each history for the second time in a full-size run

type OpenSession = Callable[[str], contextlib.AbstractAsyncContextManager[None]]


@attrs.frozen
class Case:
    name: str
    uses_aiohttp: bool
    runs_turn: bool


_CASES = [
    Case("httpx, no events", uses_aiohttp=False, runs_turn=False),
    Case("httpx, after a turn", uses_aiohttp=False, runs_turn=True),
    Case("aiohttp, no events", uses_aiohttp=True, runs_turn=False),
    Case("aiohttp, after a turn", uses_aiohttp=True, runs_turn=True),
]


@contextlib.asynccontextmanager
async def open_router(url: str, context: ssl.SSLContext, case: Case) -> AsyncIterator[OpenSession]:
    router = Router()

    @router.on("*")
    async def ignore_event(event: events.Event, ctx: Context) -> None:
        pass

    @router.approver
    async def allow_call(call: Call, ctx: Context) -> Allow:
        return Allow()

    @contextlib.asynccontextmanager
    async def open_session(session_id: str) -> AsyncIterator[None]:
        async with router.attach(client, session_id) as session:
            if case.runs_turn:
                await session.run(*USER_MESSAGE["content"])
            yield

    async with Client(
        API_KEY, base_url=url, verify=context, reads_per_minute=None, aiohttp=case.uses_aiohttp
    ) as client:
        yield open_session


@contextlib.asynccontextmanager
async def open_bare_client(url: str, context: ssl.SSLContext, case: Case) -> AsyncIterator[OpenSession]:
    @contextlib.asynccontextmanager
    async def open_session(session_id: str) -> AsyncIterator[None]:
        path = f"/v1/sessions/{session_id}/events"
        async with client.stream("GET", f"{path}/stream") as response:
            chunks = response.aiter_bytes()
            if case.runs_turn:
                await client.post(path, json={"events": [USER_MESSAGE]})
                while b"session.status_idle" not in await anext(chunks):
                    pass
            yield

    client_class = HttpxAiohttpClient if case.uses_aiohttp else httpx.AsyncClient
    async with client_class(base_url=url, verify=context, limits=httpx.Limits(max_connections=None)) as client:
        yield open_session


async def measure_session_kilobytes(
    url: str, certificate: Path, session_count: int, case: Case, *, is_router: bool
) -> float:
    """Open `session_count` sessions twice, and return the growth per session the second time."""
    context = ssl.create_default_context(cafile=certificate)
    async with httpx.AsyncClient(base_url=url, verify=context) as control_client:
        create_session = partial(control_client.post, "/trials", json=attrs.asdict(_TURN))
        session_ids = [(await create_session()).json()["id"] for _ in range(2 * session_count)]

    async def hold_session(session_id: str, *, task_status: TaskStatus[None]) -> None:
        async with open_session(session_id):
            task_status.started()
            await anyio.sleep_forever()

    open_client = open_router if is_router else open_bare_client
    resident_sizes = []
    async with open_client(url, context, case) as open_session, anyio.create_task_group() as tasks:
        for group in (session_ids[:session_count], session_ids[session_count:]):
            for session_id in group:
                await tasks.start(hold_session, session_id)
            await anyio.sleep(min(_LISTING_DELAY, session_count / 50))
            gc.collect()
            resident_sizes.append(read_resident_kilobytes())
        tasks.cancel_scope.cancel()
    return (resident_sizes[1] - resident_sizes[0]) / session_count


def read_resident_kilobytes() -> int:
    return int(Path("/proc/self/status").read_text().partition("VmRSS:")[2].split()[0])


@click.command()
@size_option
def main(size: float) -> None:
    """Print the resident memory of a live session. Requires Linux."""
    print_header(
        ["session-router", "httpx", "httpx-aiohttp"],
        "A turn has about 25 events.",
        ["Case", "Bare stream, KB", "Session, KB", "Difference, KB", "Target"],
    )
    with tempfile.TemporaryDirectory() as directory, isolate_environment():
        certificate = create_certificate(Path(directory))
        context = multiprocessing.get_context("spawn")
        with (
            run_server("benchmarks.server", str(certificate)) as url,
            ProcessPoolExecutor(1, context, max_tasks_per_child=1) as executor,
        ):
            for case in _CASES:
                measure = partial(measure_session_kilobytes, url, certificate, scale_count(600, size), case)
                bare = executor.submit(anyio.run, partial(measure, is_router=False)).result()
                routed = executor.submit(anyio.run, partial(measure, is_router=True)).result()
                verdict = "met" if routed - bare <= 40 else "**missed**"
                print_row(case.name, f"{bare:.0f}", f"{routed:.0f}", f"{routed - bare:.0f}", f"40: {verdict}")


if __name__ == "__main__":
    main()
