"""Headers, credentials and transports."""

import logging
import subprocess
import sys
import traceback

import httpx
import pytest

from session_router import APIConnectionError, APIError, AuthenticationError, Client, ConfigurationError
from session_router.testing import Simulator

from ..clocks import virtual_time  # noqa: F401
from .support import KEY, MESSAGE, MockServer, build_agent_message, build_response, open_stream

pytestmark = pytest.mark.anyio


async def get_sent_headers(**options):
    server = MockServer()
    await server.create_client(**options).get_session("s")
    return server.requests[0].headers


async def test_every_request_has_the_default_headers():
    server = MockServer()
    client = server.create_client(workspace_id="wrkspc_1", headers={"X-Team": "blue"})
    await client.get_session("s")
    await client.send_events("s", [MESSAGE])
    await open_stream(client)
    expected = {
        "anthropic-version": "2026-10-21",
        "content-type": "application/json",
        "anthropic-beta": "managed-agents-2026-04-01",
        "authorization": f"Bearer {KEY}",
        "anthropic-workspace-id": "wrkspc_1",
        "x-team": "blue",
    }
    assert [{name: request.headers[name] for name in expected} for request in server.requests] == [expected] * 3
    assert not any(request.url.query for request in server.requests)


async def test_betas_are_joined(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", "Anthropic-Beta: one")
    headers = await get_sent_headers(headers={"Anthropic-Beta": "two, managed-agents-2026-04-01"})
    assert headers["anthropic-beta"] == "managed-agents-2026-04-01,one,two"


@pytest.mark.parametrize(
    ("options", "variables", "expected"),
    [
        ({"api_key": "a", "auth_token": "b"}, {"API_KEY": "c"}, "Bearer a"),
        ({"auth_token": "b"}, {"API_KEY": "c"}, "Bearer b"),
        ({}, {"API_KEY": "c\n", "AUTH_TOKEN": "d"}, "Bearer c"),
        ({}, {"API_KEY": "", "AUTH_TOKEN": "d"}, "Bearer d"),
        ({"api_key": "a"}, {"CUSTOM_HEADERS": "Authorization: Bearer e"}, "Bearer a"),
        ({}, {"API_KEY": "c", "CUSTOM_HEADERS": "Authorization: Bearer e"}, "Bearer e"),
        ({"headers": {"X-Api-Key": "f"}}, {"API_KEY": "c"}, None),
        ({"auth": httpx.Auth()}, {"API_KEY": "c"}, None),
    ],
)
async def test_credential_precedence_selects_the_authorization_header(monkeypatch, options, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(f"ANTHROPIC_{name}", value)
    assert (await get_sent_headers(**{"api_key": None} | options)).get("authorization") == expected


async def test_header_arguments_override_the_environment(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", "A: x: y\n\nB: old\nanthropic-workspace-id: old")
    headers = await get_sent_headers(headers={"b": " new "}, workspace_id="new")
    assert [headers["a"], headers["b"], headers["anthropic-workspace-id"]] == ["x: y", "new", "new"]


async def test_base_url_defaults_to_the_variable_then_the_public_api(monkeypatch):
    assert MockServer().create_client(base_url=None).base_url == "https://api.anthropic.com"
    monkeypatch.setenv("ANTHROPIC_BASE_URL", "https://gateway.invalid/v1/projects/p/invoke/")
    server = MockServer()
    await server.create_client(base_url=None).get_session("s")
    assert server.requests[0].url == "https://gateway.invalid/v1/projects/p/invoke/v1/sessions/s"


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"api_key": None}, "no API key"),
        ({"api_key": " "}, "no API key"),
        ({"api_key": f"{KEY}\nmore"}, "line break"),
        ({"api_key": f"{KEY}\u200b"}, "outside ASCII"),
        ({"headers": {f"x-api-key: {KEY}": ""}}, "header's name"),
        ({"base_url": "host.invalid"}, "base URL"),
        ({"base_url": f"https://host.invalid?key={KEY}"}, "base URL"),
        ({"base_url": f"https://me:{KEY}@host.invalid"}, "password"),
        ({"proxy": f"ftp://me:{KEY}@host.invalid"}, "proxy must"),
        ({"proxy": f"http://me:{KEY}"}, "proxy must"),
        ({"proxy": "http://host.invalid", "transport": MockServer()}, "your own transport"),
        ({"reads_per_minute": 0}, "above zero"),
        ({"creates_per_minute": float("nan")}, "above zero"),
        ({"timeout": 0}, "above zero"),
        ({"max_retries": -1}, "zero or more"),
    ],
)
def test_invalid_settings_raise_without_quoting_a_secret(options, expected_message):
    with pytest.raises(ConfigurationError, match=expected_message) as raised:
        Client(**{"api_key": KEY} | options)
    assert KEY not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    "failure",
    [
        build_response(f"Bad gateway for Authorization: Bearer {KEY}".encode(), status=502),
        build_response(b'{"error": {"message": "%b is wrong"}}' % KEY.encode(), status=401),
        build_response(b"", status=429),
        httpx.LocalProtocolError(f"Illegal header value b'Bearer {KEY}'"),
    ],
)
async def test_api_key_is_absent_from_errors_reprs_and_logs(failure, caplog):
    caplog.set_level(logging.DEBUG)
    client = MockServer(failure).create_client()
    with pytest.raises(APIError) as raised:
        await client.get_session("s")
    outputs = [*traceback.format_exception(raised.value), repr(vars(raised.value)), repr(vars(client)), caplog.text]
    assert KEY not in "".join(outputs)


async def test_redirect_is_not_followed():
    server = MockServer(build_response(status=307, headers={"location": "http://elsewhere.invalid/"}))
    with pytest.raises(APIError, match="307"):
        await server.create_client().get_session("s")
    assert len(server.requests) == 1


class RotatingTokenAuth(httpx.Auth):
    """Uses each token until a response is a 401."""

    def __init__(self, *tokens):
        self.tokens = list(tokens)

    def auth_flow(self, request):
        request.headers["authorization"] = f"Bearer {self.tokens[0]}"
        if (yield request).status_code == 401:
            self.tokens.pop(0)


@pytest.mark.parametrize(
    "send_request", [open_stream, lambda client, id: client.send_events(id, [MESSAGE], retry=False)]
)
async def test_first_401_is_retried_with_a_new_token(send_request):
    async with Simulator(api_key="new") as sim:
        await send_request(
            sim.client(api_key=None, auth=RotatingTokenAuth("old", "new"), max_retries=0), sim.session().id
        )
        assert [request.credential for request in sim.requests] == ["old", "new"]


async def test_second_401_raises():
    server = MockServer(build_response(status=401))
    with pytest.raises(AuthenticationError):
        await server.create_client(auth=RotatingTokenAuth(*"abc")).get_session("s")
    assert len(server.requests) == 2


async def test_token_refresh_does_not_count_as_a_retry():
    server = MockServer(build_response(status=401), build_response(status=500), {"id": "s"})
    assert await server.create_client(auth=RotatingTokenAuth(*"ab"), max_retries=1).get_session("s") == {"id": "s"}


async def test_signature_can_cover_the_body():
    class BodySigningAuth(httpx.Auth):
        requires_request_body = True

        def auth_flow(self, request):
            request.headers["signature"] = request.content[::-1].decode()
            yield request

    server = MockServer()
    await server.create_client(auth=BodySigningAuth()).update_session("s", title="T")
    assert server.requests[0].headers["signature"] == '{"title":"T"}'[::-1]


async def test_auth_that_reads_response_bodies_does_not_consume_a_stream(sim):
    session = sim.session(title="fetched-token")

    class TokenFetchingAuth(httpx.Auth):
        requires_response_body = True

        def auth_flow(self, request):
            token_response = yield httpx.Request("GET", f"{sim.base_url}/v1/sessions/{session.id}", headers=sim.headers)
            request.headers["authorization"] = f"Bearer {token_response.json()['title']}"
            yield request

    async with sim.client(auth=TokenFetchingAuth()).stream_events(session.id) as stream:
        session.emit(build_agent_message("Hello"))
        assert (await anext(stream)).text == "Hello"
    assert sim.requests[-1].credential == "fetched-token"


async def test_shared_transport_is_closed_once_with_the_client():
    server = MockServer()
    async with server.create_client() as client:
        await client.get_session("s")
        await open_stream(client)
        assert server.close_count == 0
    assert server.close_count == 1


async def test_transport_factory_is_called_per_connection_and_a_stream_closes_its_transport():
    transports = []

    def create_transport():
        transports.append(MockServer())
        return transports[-1]

    async with MockServer().create_client(transport=create_transport) as client:
        for _ in range(2):
            await client.get_session("s")
            await client.send_events("s", [MESSAGE])
            await open_stream(client)
    assert [[request.method for request in transport.requests] for transport in transports] == [
        ["GET", "POST", "GET"]
    ] * 2
    assert [transport.close_count for transport in transports] == [1] * 2


async def test_pool_timeout_error_names_the_fix():
    with pytest.raises(APIConnectionError, match="function that makes a transport") as raised:
        await MockServer(httpx.PoolTimeout("")).create_client().send_events("s", [MESSAGE])
    assert raised.value.refused


IMPORT_SCRIPT = """
import logging, signal, sys, threading

def get_process_state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    return handlers, logging.root.handlers[:], logging.root.level, threading.active_count(), sys.excepthook

before = get_process_state()
import session_router
assert get_process_state() == before
extras = {"anthropic", "psycopg", "pytest", "starlette", "trio", "uvicorn", "session_router.testing"}
assert not extras & sys.modules.keys(), extras & sys.modules.keys()
import structlog
assert not structlog.is_configured()
assert not logging.getLogger("session_router").handlers
"""


def test_importing_configures_nothing_and_needs_no_extra():
    process = subprocess.run([sys.executable, "-c", IMPORT_SCRIPT], capture_output=True, text=True)
    assert (process.returncode, process.stdout, process.stderr) == (0, "", "")
