"""With `aiohttp=True`, a stream over TLS does not keep asyncio's large receive buffer."""

import ssl
import tracemalloc

import pytest

from session_router import Client

from .servers import create_certificate, run_server
from .support import KEY, build_agent_message, encode_frame

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def test_stream_has_a_small_buffer_and_delivers_a_larger_event(tmp_path):
    certificate = create_certificate(tmp_path)
    text = "x" * 500_000

    async def send_stream(stream):
        await stream.receive()
        await stream.send(b"HTTP/1.1 200 OK\r\n\r\n" + encode_frame(build_agent_message(text)))

    context = ssl.create_default_context(cafile=certificate)
    async with (
        run_server(send_stream, certificate) as address,
        Client(KEY, base_url=f"https://{address}", verify=context, trust_env=False, aiohttp=True) as client,
    ):
        tracemalloc.start()
        try:
            async with client.stream_events("sesn_1") as stream:
                received_text = (await anext(stream)).text
                snapshot = tracemalloc.take_snapshot()
        finally:
            tracemalloc.stop()
    assert received_text == text
    assert not [trace for trace in snapshot.traces if 256 * 1024 <= trace.size < 257 * 1024]
