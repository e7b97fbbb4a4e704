"""Measures the memory and time of one upload and one download: `python -m benchmarks.files [MEGABYTES]`."""

import asyncio
import multiprocessing
import resource
import socket
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from aiohttp import web

from session_router import Client, SessionFile
from session_router._http.files import upload_file

_CHUNK = bytes(1_000_000)


def serve_files(listener: socket.socket, megabytes: int) -> None:
    async def receive_upload(request: web.Request) -> web.Response:
        async for _ in request.content.iter_any():
            pass
        return web.json_response({"id": "file_1"})

    async def send_content(request: web.Request) -> web.StreamResponse:
        response = web.StreamResponse()
        await response.prepare(request)
        for _ in range(megabytes):
            await response.write(_CHUNK)
        return response

    app = web.Application()
    app.add_routes([web.post("/v1/files", receive_upload), web.get("/v1/files/{id}/content", send_content)])
    web.run_app(app, sock=listener, print=None)


def measure_transfers(port: int, megabytes: int, aiohttp: bool) -> tuple[float, float, float]:
    """Return the growth of the peak resident memory in MB, and the seconds of the upload and of the download."""

    async def run_transfers(directory: Path) -> tuple[float, float, float]:
        size_bytes = megabytes * len(_CHUNK)
        path = directory / "input.bin"
        with path.open("wb") as file:
            file.truncate(size_bytes)
        async with Client("key", base_url=f"http://127.0.0.1:{port}", aiohttp=aiohttp, trust_env=False) as client:
            await upload_file(client, "warm-up", b"")
            initial_kilobytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            start_time = time.perf_counter()
            await upload_file(client, path.name, path)
            upload_time = time.perf_counter()
            await SessionFile(client, "file_1", "output.bin", "output.bin", size_bytes, None).save_to(directory)
            growth_kilobytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - initial_kilobytes
            return growth_kilobytes / 1000, upload_time - start_time, time.perf_counter() - upload_time

    with tempfile.TemporaryDirectory() as directory:
        return asyncio.run(run_transfers(Path(directory)))


def run_benchmark(megabytes: int) -> dict[str, tuple[float, float, float]]:
    """Each client has its own process, so that the peak is its own."""
    context = multiprocessing.get_context("forkserver")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        server = context.Process(target=serve_files, args=(listener, megabytes))
        server.start()
        try:
            with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
                return {
                    name: pool.submit(measure_transfers, port, megabytes, name == "aiohttp").result()
                    for name in ("httpx", "aiohttp")
                }
        finally:
            server.kill()
            server.join()


if __name__ == "__main__":
    for name, (growth, upload, download) in run_benchmark(int(sys.argv[1]) if sys.argv[1:] else 500).items():
        print(f"{name}: peak memory +{growth:.1f} MB, upload {upload:.1f} s, download {download:.1f} s")
