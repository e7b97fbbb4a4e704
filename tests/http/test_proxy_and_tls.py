"""Proxy and certificate settings, from arguments and variables."""

import ssl
import traceback

import anyio
import pytest

from session_router import Client, ConfigurationError

from .servers import create_certificate, run_server
from .support import KEY

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("source", ["argument", "variable"])
async def test_verify_applies_to_an_https_proxy_with_no_new_ssl_context(source, tmp_path, monkeypatch):
    certificate = create_certificate(tmp_path)
    context = ssl.create_default_context(cafile=certificate)
    async with run_server(certificate=certificate) as address:
        proxy = f"https://{address}"
        if source == "variable":
            monkeypatch.setenv("ALL_PROXY", proxy)
        monkeypatch.delattr(ssl, "create_default_context")
        options = {"proxy": proxy} if source == "argument" else {}
        async with Client(KEY, base_url="http://api.invalid", verify=context, max_retries=0, **options) as client:
            async with anyio.create_task_group() as tasks:
                for _ in range(3):
                    tasks.start_soon(client.get_session, "s")
            assert await client.get_session("s") == {}


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("SSL_CERT_FILE", "missing.pem"),
        ("SSL_CERT_FILE", __file__),
        ("SSL_CERT_DIR", "missing"),
        ("HTTPS_PROXY", "http://ada:hush#hush@127.0.0.1:1"),
        ("https_proxy", "http://ada:12/hush@127.0.0.1:1"),
        ("ALL_PROXY", "ftp://ada:hush@127.0.0.1:1"),
        ("ANTHROPIC_BASE_URL", "https://ada:hush#hush@127.0.0.1"),
        ("ANTHROPIC_CUSTOM_HEADERS", "x-key: hush\u00e9"),
    ],
    ids=range(8),
)
def test_invalid_variable_is_named_and_not_quoted(variable, value, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    monkeypatch.setenv(variable, value)
    with pytest.raises(ConfigurationError, match=variable) as raised:
        Client(KEY)
    assert "hush" not in "".join(traceback.format_exception(raised.value))
