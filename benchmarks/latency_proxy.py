"""`python -m benchmarks.latency_proxy PORT SECONDS`: a TCP proxy that adds a round-trip time to a loopback server."""

import asyncio
import contextlib
import sys
from functools import partial

from .harness import serve_until_stdin_closes


async def forward_bytes(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, delay: float) -> None:
    loop = asyncio.get_running_loop()
    with contextlib.suppress(ConnectionError):
        while chunk := await reader.read(2**20):
            loop.call_later(delay, lambda chunk=chunk: writer.is_closing() or writer.write(chunk))
    loop.call_later(delay, writer.close)


async def handle_connection(
    port: int, round_trip_seconds: float, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    with contextlib.suppress(asyncio.CancelledError):
        await asyncio.sleep(round_trip_seconds)  # the TCP handshake
        server_reader, server_writer = await asyncio.open_connection("127.0.0.1", port)
        delay = round_trip_seconds / 2
        await asyncio.gather(forward_bytes(reader, server_writer, delay), forward_bytes(server_reader, writer, delay))


async def main(port: str, round_trip_seconds: str) -> None:
    handler = partial(handle_connection, int(port), float(round_trip_seconds))
    await serve_until_stdin_closes(await asyncio.start_server(handler, "127.0.0.1", 0))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
