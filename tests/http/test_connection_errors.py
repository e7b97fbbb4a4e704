"""A connection failure names its cause in the error and in the log, and quotes no secret."""

import socket

import anyio
import pytest

from session_router import APIConnectionError, Client, Router

from .servers import create_certificate, run_server
from .support import KEY

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["asyncio", "trio", "aiohttp"])
def backend(request):
    return request.param


@pytest.fixture
def anyio_backend(backend):
    return "trio" if backend == "trio" else "asyncio"


@pytest.fixture
def get_error_message(backend):
    async def get_error_message(base_url, **options):
        async with Client(KEY, base_url=base_url, max_retries=0, aiohttp=backend == "aiohttp", **options) as client:
            with pytest.raises(APIConnectionError) as raised:
                await client.get_session("s")
        assert KEY not in str(raised.value)
        return str(raised.value)

    return get_error_message


async def test_untrusted_certificate_error_names_the_fix(get_error_message, tmp_path):
    async with run_server(certificate=create_certificate(tmp_path)) as address:
        message = await get_error_message(f"https://{address}")
    assert "not trusted (self-signed certificate)" in message
    assert "SSL_CERT_FILE" in message


async def test_https_to_a_plain_http_port_reports_a_tls_failure(get_error_message):
    async with run_server() as address:
        assert "TLS failed" in await get_error_message(f"https://{address}")


async def test_refused_connection_is_named_in_the_error(get_error_message):
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        assert "refused the connection" in await get_error_message(f"http://127.0.0.1:{bound.getsockname()[1]}")


async def test_dns_failure_is_named_in_the_error(get_error_message, monkeypatch):
    def fail_lookup(*args, **kwargs):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", fail_lookup)
    assert "DNS lookup" in await get_error_message("http://api.invalid")


async def test_rejected_proxy_tunnel_reports_the_status(get_error_message):
    async def reject_tunnel(stream):
        await stream.receive()
        await stream.send(b"HTTP/1.1 407 Denied %b\r\ncontent-length: 0\r\n\r\n" % KEY.encode())

    async with run_server(reject_tunnel) as address:
        message = await get_error_message(f"https://{address}", proxy=f"http://me:{KEY}@{address}")
    assert "proxy refused the tunnel with status 407" in message


async def test_malformed_response_is_not_quoted(get_error_message):
    async def echo_key(stream):
        await stream.receive()
        await stream.send(b"Bearer %b\r\n\r\n" % KEY.encode())

    async with run_server(echo_key) as address:
        assert "not HTTP" in await get_error_message(f"http://{address}")


@pytest.mark.parametrize("backend", ["asyncio"])
async def test_log_names_the_cause(sim, caplog):
    session = sim.session()
    async with sim.client(max_retries=0) as client, Router().attach(client, session.id, store=":memory:"):
        sim.faults.refuse_connection("*", times=100)
        sim.faults.cut_streams()
        with anyio.fail_after(10):
            while "reconnecting" not in caplog.text:
                await anyio.sleep(0.02)
    assert "no connection could be established" in caplog.text
    assert "status=None" not in caplog.text
